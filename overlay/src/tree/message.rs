//! The messages between a parent and a child. Statuses give the current state and not a change to it, and are
//! repeated, so the tree survives the loss of any message.

use banyan_base::{NodeId, NodeSet};
use serde::{Deserialize, Serialize};

use super::routing::Packet;
use crate::member_list::MemberListDelta;
use crate::net::Channel;
use crate::tick::TickPhase;
use crate::{LeaderHint, WireMessage};

/// Identifies an edge. The child chooses it, and does not reuse it until the child's agent restarts. An edge
/// exists only while both ends hold its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EdgeId(pub u64);

/// A node's path to the root.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RootPath {
    /// Changes whenever any edge on the path does.
    pub id: u64,
    pub leader: LeaderHint,
}

/// A node's request to become the receiver's child.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttachRequest {
    #[serde(rename = "rank")]
    pub node: NodeId,
    /// The node promises to have no children, so any node may be its parent without risk of a loop.
    pub leaf: bool,
    /// The node has found no parent with room, and asks the receiver to make room by dropping an adopted
    /// child with a higher id. That child has more possible parents, as any node with a lower id can be one.
    #[serde(rename = "insistent")]
    pub may_displace: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    #[serde(rename = "Ask")]
    AttachRequest(AttachRequest),
    /// `node` would accept `request`. This reserves no place: `node` decides again when the first
    /// `ChildStatus` arrives.
    Offer {
        #[serde(rename = "rank")]
        node: NodeId,
        #[serde(rename = "claim")]
        request: AttachRequest,
    },
    /// Refuses an `AttachRequest`, and names the latest leader that the sender knows of.
    Decline(LeaderHint),
    /// Makes or confirms the edge. Answered by `ParentStatus` or `Detach`.
    #[serde(rename = "Up")]
    ChildStatus(ChildStatus),
    #[serde(rename = "Down")]
    ParentStatus(ParentStatus),
    /// From a parent: the sender does not hold this edge, or no longer does.
    #[serde(rename = "Cut")]
    Detach(EdgeId),
    /// From a child: the sender does not hold this edge, or no longer does.
    Leave(EdgeId),
    #[serde(rename = "Roster")]
    MemberList(MemberListDelta),
    #[serde(rename = "Carry")]
    Packets {
        upward: bool,
        bulk: bool,
        packets: Vec<Packet>,
    },
}

/// What a child tells its parent, on each tick and whenever its subtree changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChildStatus {
    pub edge: EdgeId,
    /// Grows with each status, so that one which arrives late is ignored.
    pub serial: u64,
    #[serde(rename = "claim")]
    pub request: AttachRequest,
    pub subtree: NodeSet,
    #[serde(rename = "roster")]
    pub member_list_version: u64,
}

/// What a parent tells a child, in answer to each [`ChildStatus`] and whenever its path changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParentStatus {
    pub edge: EdgeId,
    pub serial: u64,
    /// The child's path to the root, or `None` if the parent has none.
    pub path: Option<RootPath>,
    pub phase: TickPhase,
    /// Whether the instance is stopping.
    pub halting: bool,
}

impl WireMessage for Message {
    fn channel(&self) -> Channel {
        if matches!(self, Self::Packets { bulk: true, .. }) {
            Channel::Bulk
        } else {
            Channel::Control
        }
    }

    fn expects_answer(&self) -> bool {
        matches!(self, Self::AttachRequest(_) | Self::ChildStatus(_))
    }
}
