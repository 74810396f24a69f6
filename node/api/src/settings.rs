//! What holds for a whole instance.

use std::time::Duration;

use banyan_sched::{Rules, User};
use serde::{Deserialize, Serialize};

use crate::quota::Quotas;

/// See the module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Proper children of each node, from 2 to [`Self::MAX_FANOUT`].
    pub fanout: u32,
    /// Voters, once there are that many nodes: 1, 3 or 5.
    pub council: u32,
    /// The hostlist of the nodes that may vote or own services; `None` is all.
    pub council_nodes: Option<String>,
    /// The names or uids of those who may control any job, and drain nodes.
    pub operators: Vec<String>,
    /// How long a node may take to return from a reboot.
    pub reboot_timeout: Duration,
    /// The longest that a job waits for a lost node.
    pub node_grace: Duration,
    /// How many bytes of one job's output are stored.
    pub output_limit: u64,
    /// What each user may store.
    #[serde(skip_serializing_if = "Quotas::is_default")]
    pub quotas: Quotas,
    /// How many of the jobs that ended last stay in memory. A simulation lowers it to reach the history.
    pub recent_jobs: u32,
    /// How jobs are scheduled.
    pub rules: Rules,
}

impl Settings {
    /// The largest `fanout`.
    pub const MAX_FANOUT: u32 = 1024;
    /// The values of `council`.
    pub const COUNCILS: [u32; 3] = [1, 3, 5];

    /// Whether `operators` names the user.
    pub fn has_operator(&self, user: &User) -> bool {
        self.operators.iter().any(|it| user.is_called(it))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fanout: 16,
            council: 3,
            council_nodes: None,
            operators: Vec::new(),
            reboot_timeout: Duration::from_secs(900),
            node_grace: Duration::from_secs(300),
            output_limit: 10 << 20,
            quotas: Quotas::default(),
            recent_jobs: 1024,
            rules: Rules::default(),
        }
    }
}
