//! The reasons why a node is drained or down, why its reboot failed, or why an event in the event log
//! happened, and the text that users see for each.

use banyan_sched::{ClusterVersion, Reason};
use serde::{Deserialize, Serialize};

use crate::{MailTrouble, Service};

/// Why something happened to a node.
pub type NodeReason = Reason<NodeFact>;

/// A reason in structured form, which is turned into text for display. Nodes and users are given by their
/// names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the wording describes each variant")]
pub enum NodeFact {
    #[error("by {user}")]
    By { user: String },
    #[error("by {user}: {comment}")]
    ByWithComment { user: String, comment: String },
    #[error("marked down by {user}")]
    MarkedDown { user: String },
    #[error("not responding")]
    NotResponding,
    #[error("it is attached to the tree")]
    Attached,
    #[error("its health script passes again")]
    HealthyAgain,
    #[error("its agent has asked for the first time")]
    FirstJoin,
    #[error("its agent has started again")]
    AgentRestarted,
    #[error("an agent with a new state has taken its name")]
    TakenOver,
    #[error("another node has taken its name")]
    Displaced,

    // About the whole instance.
    #[error("applied by {user}")]
    Configured { user: String },
    #[error("the cluster version is now {0}")]
    Upgraded(ClusterVersion),
    #[error("the council was rebuilt from its log")]
    Recovered,
    #[error("{} comes from {from}, as the administrator has asked", .service.name())]
    ServicePinned { service: Service, from: String },
    #[error("{} comes from {from}, which was lost, or may own it no more", .service.name())]
    ServiceUnpinned { service: Service, from: String },
    #[error("{} comes from {from}, as it follows the leader", .service.name())]
    ServiceFollowsLeader { service: Service, from: String },
    #[error("mail for {user} {}", .trouble.describe())]
    Mail { user: String, trouble: MailTrouble },

    // The steps of a reboot.
    #[error("asked for by {user}")]
    RebootRequested { user: String },
    #[error("it is to reboot")]
    RebootDue,
    #[error("rebooting")]
    Rebooting,
    #[error("it is idle, and runs its reboot command")]
    RebootIssued,
    #[error("it is back from its reboot")]
    Rebooted,
    #[error("its reboot was called off")]
    RebootCancelled,
    #[error("{user} undrained the node")]
    Undrained { user: String },
    #[error("failed: {0}")]
    Failed(String),
    #[error("called off, as {0}")]
    Cancelled(NodeReason),
    #[error("the reboot of {node} failed: {error}")]
    RebootOfFailed { node: String, error: String },
    #[error("the reboot of {node} was called off, as {reason}")]
    RebootOfCancelled { node: String, reason: NodeReason },
}
