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

/// An agent's identity and its address in one boot, which lasts from a start of the agent to its exit. Of two
/// contacts for a peer, the one with the higher boot number is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// The agent's peer id.
    pub peer: PeerId,
    /// The agent's boot number, which grows with each start.
    pub boot: u64,
    /// The UDP address at which the agent listens.
    pub address: SocketAddr,
}

/// Identifies an instance. It is drawn at random when the instance is founded. Agents of different
/// instances refuse each other, except over a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceId(pub u64);

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Grows with each forced recovery of the council. Agents of different generations refuse each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    /// How many recoveries there have been.
    pub count: u32,
    /// Orders two generations of equal `count`, made by separate recoveries on replicas that did not know of
    /// each other.
    pub tiebreak: u32,
}

/// The replica from whose log a generation was recovered. An agent of the previous generation uses this to
/// find out whether any replica has entries that the recovery left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoverySource {
    /// The generation that the replica was in before the recovery.
    pub generation: Generation,
    /// The agent that ran the recovery.
    #[serde(rename = "holder")]
    pub agent: Contact,
    /// The replica's member id in the Raft log.
    pub member: u64,
    /// The term of the replica's last log entry.
    pub term: u64,
    /// The index of the replica's last log entry.
    pub index: u64,
}
