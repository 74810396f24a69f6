//! Who an agent is, and which instance it belongs to.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// An agent's lasting identity: the Ed25519 public key that its libp2p peer id wraps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerId(#[serde(with = "serde_bytes")] pub [u8; 32]);

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[..4]
            .iter()
            .try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Where an agent listened in one of its boots. The latest boot wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// Who it is.
    pub peer: PeerId,
    /// Grows with each start.
    pub boot: u64,
    /// Its UDP address.
    pub address: SocketAddr,
}

/// Drawn at random when an instance is founded. Agents of different instances never talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceId(pub u64);

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Raised by each forced recovery of the council. Agents of different generations never talk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    /// How many recoveries there have been.
    pub count: u32,
    /// Decides between two survivors that recovered without knowing of each other.
    pub tiebreak: u32,
}

/// The copy of the log from which a generation was recovered. It tells an agent of the generation
/// before whether any log holds something that the recovery has left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The generation of that copy.
    pub generation: Generation,
    /// The agent that recovered it.
    pub holder: Contact,
    /// The member of the log that the copy was.
    pub member: u64,
    /// The term of its last entry.
    pub term: u64,
    /// The index of that entry.
    pub index: u64,
}
