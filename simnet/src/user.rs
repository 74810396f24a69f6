//! The users of a simulated instance. The agents run as root, so they serve every user.

use banyan_sched::User;

/// A user id. Any number is valid, and `Settings::operators` takes it in decimal.
pub type Uid = u32;

/// Root, who runs the agents.
pub const ADMINISTRATOR: Uid = 0;

/// What each [`private_text`] starts with.
pub(crate) const PRIVATE_MARK: &str = "private-of-";

/// The credentials that the kernel would report to an agent for this user's client.
pub(crate) fn user_of(uid: Uid) -> User {
    User {
        uid,
        name: match uid {
            ADMINISTRATOR => "root".to_owned(),
            _ => format!("user{uid}"),
        },
        gid: uid,
        ..User::default()
    }
}

/// Text that only this user and the administrator may see. It is in the command, the directory, the
/// environment, the mail address and the burst buffer's directives of each of the user's jobs.
pub fn private_text(uid: Uid) -> String {
    format!("{PRIVATE_MARK}{uid}.")
}

/// The prefix under which the administrator finds the user's keys.
pub(crate) fn key_prefix(uid: Uid) -> String {
    match uid {
        ADMINISTRATOR => String::new(),
        _ => format!("user/{uid}/"),
    }
}
