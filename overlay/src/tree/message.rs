//! What a parent and a child say. Each message states how things stand, so any may be lost.

use serde::{Deserialize, Serialize};

use super::routing::Packet;
use crate::beat::Phase;
use crate::net::Lane;
use crate::roster::Delta;
use crate::{Leader, Rank, RankSet, Wire};

/// Chosen by the child, and never again in its boot. An edge exists while both ends hold its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EdgeId(pub u64);

/// A way to the root.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// Changes whenever any edge on the way does.
    pub id: u64,
    pub leader: Leader,
}

/// On what terms a node seeks a parent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub rank: Rank,
    /// It will have no children, and so may hang anywhere.
    pub leaf: bool,
    /// It has found no room, and would displace an adopted child that has more choice.
    pub insistent: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Ask(Claim),
    /// Reserves nothing: the first `Up` is judged again.
    Offer {
        rank: Rank,
        claim: Claim,
    },
    Decline(Leader),
    /// Makes or confirms the edge. Answered by `Down` or `Cut`.
    Up(Up),
    Down(Down),
    /// The sender does not hold this edge as a parent.
    Cut(EdgeId),
    /// The sender does not hold this edge as a child.
    Leave(EdgeId),
    Roster(Delta),
    Carry {
        upward: bool,
        bulk: bool,
        packets: Vec<Packet>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Up {
    pub edge: EdgeId,
    /// Grows with each message, so that a late one is ignored.
    pub serial: u64,
    pub claim: Claim,
    pub subtree: RankSet,
    pub roster: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Down {
    pub edge: EdgeId,
    pub serial: u64,
    pub path: Option<Path>,
    pub phase: Phase,
    pub halting: bool,
}

impl Wire for Message {
    fn lane(&self) -> Lane {
        if matches!(self, Self::Carry { bulk: true, .. }) {
            Lane::Bulk
        } else {
            Lane::Control
        }
    }

    fn expects_answer(&self) -> bool {
        matches!(self, Self::Ask(_) | Self::Up(_))
    }
}
