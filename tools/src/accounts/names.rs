//! The two ways to name a user: by login name and by uid.

use crate::console;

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
