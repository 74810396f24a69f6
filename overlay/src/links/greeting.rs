//! The first words on a connection, which keep instances and unlike releases apart.

use serde::{Deserialize, Serialize};

use crate::{Generation, InstanceId};

/// The oldest and the newest version of the agents' protocol that this release speaks.
pub const PROTOCOLS: (u32, u32) = (1, 1);

/// What an agent says of itself: first on each connection, and again whenever it changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    /// See [`PROTOCOLS`].
    pub protocols: (u32, u32),
    /// The node's name, for the log.
    pub name: String,
    /// The agent's boot.
    pub boot: u64,
    /// Its instance, unless it has yet to join one.
    pub instance: Option<InstanceId>,
    /// The generation of that instance.
    pub generation: Generation,
}

impl Greeting {
    /// Why the two agents must not talk, as a clause for the log.
    pub(super) fn objection_to(&self, theirs: &Self) -> Option<String> {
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
        None
    }
}
