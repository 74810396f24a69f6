//! The stages of a node's reboot, and the steps between them.

use std::time::Duration;

use banyan_overlay::PeerId;
use serde::{Deserialize, Serialize};

use crate::NodeReason;

/// The stage of one node's reboot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reboot {
    /// The reboot begins once fewer than this many reboots are in progress.
    Waiting(u32),
    /// The node's jobs are finishing, and its vote and services are moving to other nodes.
    Draining,
    /// The node's agent has been told to run its reboot command.
    #[serde(rename = "Ordered")]
    Issued {
        /// The peer id and boot number of that agent.
        agent: (PeerId, u64),
        /// The index of the log entry that issued the reboot.
        #[serde(rename = "order")]
        index: u64,
        /// The instance's uptime at that entry.
        at: Duration,
    },
    /// The reboot has failed or was cancelled.
    Failed(NodeReason),
}

/// One step of a node's reboot, as the leader has decided it. Part of
/// [`Command::Reboots`](crate::Command::Reboots).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RebootStep {
    /// The node is next to reboot, so it is drained.
    Drain,
    /// The node is idle and the council can do without it, so its agent is told to reboot.
    #[serde(rename = "Order")]
    Issue,
    /// The node is back, and healthy.
    Done,
    /// The node is back, but its health script fails for this reason.
    #[serde(rename = "Sick")]
    Unhealthy(String),
    /// The reboot has failed for this reason.
    Fail(String),
}

impl Reboot {
    /// Whether the reboot has begun, and has not ended.
    pub fn is_in_progress(&self) -> bool {
        matches!(self, Self::Draining | Self::Issued { .. })
    }
}
