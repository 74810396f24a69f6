//! The first words on a connection, which keep instances and unlike releases apart.

use serde::{Deserialize, Serialize};

use crate::{Generation, InstanceId, Origin, Rank};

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
    /// What that generation was recovered from, if the agent knows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// An earlier generation that an administrator has given up for this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abandoned: Option<Generation>,
    /// Drawn at each start, as two copies of one state directory can reach the same boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nonce: Option<u64>,
    /// The agent's rank, if it had one when it said this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<Rank>,
}

/// Tells apart the agents that have run with one identity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Process(u64, Option<u64>);

impl Process {
    pub const MIN: Self = Self(0, None);
    pub const MAX: Self = Self(u64::MAX, Some(u64::MAX));
}

impl Greeting {
    pub(super) fn process(&self) -> Process {
        Process(self.boot, self.nonce)
    }

    /// Whether the two are of one instance, and on different sides of a recovery.
    pub(super) fn is_rival_of(&self, theirs: &Self) -> bool {
        self.instance.is_some()
            && self.instance == theirs.instance
            && self.generation != theirs.generation
    }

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
        self.is_rival_of(theirs)
            .then(|| format!("{name:?} is on the other side of a recovery; see `banyan doctor`"))
    }
}
