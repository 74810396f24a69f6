//! The names of accounts, QOS and users.

use crate::console;

const MAX_NAME_BYTES: usize = 64;

/// Fails unless an instance accepts `name` for an account, a QOS or a user.
pub fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.@$+".contains(letter);
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.chars().all(is_allowed)
        && !name.starts_with(['-', '+']);
    is_valid.then_some(()).ok_or_else(|| {
        format!("\"{name:.64}\" is not a name of 1 to {MAX_NAME_BYTES} ASCII letters, digits and any of _-.@$+ that begins with no sign")
    })
}

/// The uid, if `user` is one and no login name.
pub fn parse_uid(user: &str) -> Option<u32> {
    user.parse().ok().filter(|_| !user.starts_with('+'))
}

/// The login name, if this node knows it. An instance knows uid 0 only as `root`.
pub fn login_name(uid: u32) -> Option<String> {
    match uid {
        0 => Some("root".into()),
        _ => console::user_name(uid),
    }
}
