//! Who makes a call, and with what rights.

use banyan_sched::User;
use serde::{Deserialize, Serialize};

/// A user's level of privilege in an instance, from lowest to highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Privilege {
    /// A user of the parent instance, who is no operator even if this instance names the user as one.
    Guest,
    /// Any other user. Only an agent that runs as root serves such users.
    #[default]
    User,
    /// A user whom the setting `operators` names.
    Operator,
    /// The user who runs the agents.
    Administrator,
}

/// The user who makes a call, as the client's agent has identified them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// The user's name, uid and groups.
    pub user: User,
    /// A lower bound on the user's privilege, because only the leader knows who the operators are.
    #[serde(rename = "clearance")]
    pub privilege: Privilege,
}

impl Caller {
    /// Whether the caller is the administrator.
    pub fn is_administrator(&self) -> bool {
        self.privilege == Privilege::Administrator
    }

    /// The uid whose keys, jobs and quotas the caller is limited to, or `None` for the administrator.
    pub fn restricted_uid(&self) -> Option<u32> {
        (!self.is_administrator()).then_some(self.user.uid)
    }
}
