//! The users of a simulated instance. Root runs the agents, so that they serve everyone.

use banyan_sched::User;

/// A user. Any number will do, and `Settings::operators` takes it in decimal.
pub type Uid = u32;

/// Root, who runs the agents.
pub const ADMINISTRATOR: Uid = 0;

/// What each [`private_text`] starts with.
pub(crate) const PRIVATE_MARK: &str = "private-of-";

/// What the kernel tells an agent of the user's processes.
pub(crate) fn account(uid: Uid) -> User {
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

/// Text that only this user and the administrator may see. It is in the command, the directory and
/// the environment of each of the user's jobs.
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
