//! The first message on a connection. It lets an agent refuse agents of other instances, other generations
//! and incompatible releases.

use banyan_base::NodeId;
use serde::{Deserialize, Serialize};

use crate::{Generation, InstanceId, RecoverySource};

/// The oldest and the newest version of the agents' protocol that this release speaks.
pub const PROTOCOL_VERSIONS: (u32, u32) = (1, 1);

/// An agent's description of itself. It is sent first on each connection, and again when the agent's instance
/// or generation changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    /// The oldest and the newest protocol version that the agent speaks: its [`PROTOCOL_VERSIONS`].
    pub protocols: (u32, u32),
    /// The node's name, for log messages.
    pub name: String,
    /// The agent's boot number.
    pub boot: u64,
    /// The agent's instance, or `None` if it has yet to join one.
    pub instance: Option<InstanceId>,
    /// The agent's generation of that instance.
    pub generation: Generation,
    /// The replica from which that generation was recovered, if the agent knows it.
    #[serde(rename = "origin", default, skip_serializing_if = "Option::is_none")]
    pub recovery_source: Option<RecoverySource>,
    /// An earlier generation that an administrator has given up in favour of `generation`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abandoned: Option<Generation>,
    /// A number that is drawn at random at each start. It tells processes apart, as two copies of one state
    /// directory can reach the same boot number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nonce: Option<u64>,
    /// The agent's node id, if it had one when it sent this greeting.
    #[serde(rename = "rank", default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeId>,
}

/// Tells apart the processes that have run with one peer id, by their boot number and nonce.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProcessId(u64, Option<u64>);

impl ProcessId {
    pub const MIN: Self = Self(0, None);
    pub const MAX: Self = Self(u64::MAX, Some(u64::MAX));
}

impl Greeting {
    pub(super) fn process_id(&self) -> ProcessId {
        ProcessId(self.boot, self.nonce)
    }

    /// Whether both agents are of the same instance, but of different generations.
    pub(super) fn has_generation_conflict(&self, theirs: &Self) -> bool {
        self.instance.is_some()
            && self.instance == theirs.instance
            && self.generation != theirs.generation
    }

    /// Why the two agents must not talk, as text for a log message. `None` if they may.
    pub(super) fn incompatibility_with(&self, theirs: &Self) -> Option<String> {
        let (ours, name) = (self, &theirs.name);
        let ((our_oldest, our_newest), (oldest, newest)) = (ours.protocols, theirs.protocols);
        if oldest > our_newest || newest < our_oldest {
            return Some(format!(
                "{name:?} speaks versions {oldest} to {newest} of the protocol, and this agent {our_oldest} to {our_newest}"
            ));
        }
        if let Some((our, their)) = ours.instance.zip(theirs.instance).filter(|(a, b)| a != b) {
            return Some(format!(
                "{name:?} belongs to instance {their} and this agent to {our}; to move a node, empty its state directory"
            ));
        }
        self.has_generation_conflict(theirs)
            .then(|| format!("{name:?} is on the other side of a recovery; see `banyan doctor`"))
    }
}
