//! What the leaders of two instances say to each other. Any message may be lost or come twice.

use std::net::SocketAddr;

use banyan_api::federation::Secret;
use banyan_api::stream::StreamBody;
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::Generation;
use banyan_overlay::net::LinkKey;
use banyan_pmi::{PeerMessage, fence};
use banyan_protocol::{ChildAnswer, ChildCall};
use banyan_sched::DelegationId;
use banyan_state::federation::{LinkRequest, NodeStatus};
use banyan_state::links::MessageBatch;
use banyan_store::Hash;
use serde::{Deserialize, Serialize};

/// What a connection is for. Each purpose has its own connection key, so that a connection for one purpose
/// cannot be used for another.
#[derive(Clone, Copy)]
pub enum KeyPurpose {
    Applying,
    ToParent,
    ToChild,
}

impl KeyPurpose {
    pub fn key(self, secret: Secret) -> LinkKey {
        LinkKey(Hash::of(&[&b"banyan kin"[..], &[self as u8], &secret.0].concat()).0)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WireMessage {
    /// Asks to become a child, on a connection with an invitation's key. Answered by `ApplyResponse`.
    Apply(LinkRequest),
    /// The parent's acceptance, or its reason for refusing.
    #[serde(rename = "Verdict")]
    ApplyResponse(Result<(), String>),
    /// Sent by both ends on each tick, and whenever there are new messages or acknowledgements.
    #[serde(rename = "Post")]
    Sync(Box<SyncMessage>),
    /// Sent by the child when its nodes change, and repeated one page on each tick.
    #[serde(rename = "Vacancy")]
    ResourceUpdate(ResourceUpdate),
    /// A packet for the job at this offset in the delegation.
    #[serde(rename = "Parcel")]
    Relay(DelegationId, u64, RelayPacket),
    /// Sent by the parent, only to a child that allows calls.
    Call(Box<ChildCall>),
    /// Sent by the child, for the agent on this node of the parent.
    CallAnswer(NodeId, ChildAnswer),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SyncMessage {
    pub status: SyncStatus,
    /// The sender's generation, if its council has ever been recovered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<Generation>,
    /// The addresses of the sender's voters. Only the sync on each tick has them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<SocketAddr>,
    /// Messages from the sender's outbox. The next batch is sent once this one is acknowledged, so the
    /// busier the receiver is, the larger the batches are.
    #[serde(rename = "mail")]
    pub batch: Option<MessageBatch>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SyncStatus {
    /// An acknowledgement: how many messages from the receiver's outbox the sender has committed to its log.
    pub read: u64,
    /// Set if the sender has disconnected the link: the number of messages that it has ever put into its
    /// outbox.
    pub ends_after: Option<u64>,
    /// From the parent: output is stalled for the jobs whose origin is at least this many levels above the
    /// receiver.
    pub stalled: Option<usize>,
    /// From the child: it allows calls. This is no message of the outbox, because a parent of release 0.1 ends
    /// the link at a message that it cannot read.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub allows_calls: bool,
}

/// One page of the statuses of the child's nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceUpdate {
    /// The version of the child's inventory that the page refers to, as in `Link::inventory_version`.
    #[serde(rename = "census")]
    pub inventory_version: u64,
    /// How many jobs wait in the child. Only the first page has the count.
    pub queued: u64,
    /// The index of the page's first node in that inventory.
    pub first: usize,
    /// The statuses, run-length encoded as `(number of nodes, status)`.
    pub runs: Vec<(usize, NodeStatus)>,
}

/// A message between two ends of a running job. Nodes are named by their
/// [positions](NodeId::from_position) in the job, and the client by [`NodeId::REMOTE_CLIENT`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RelayPacket {
    pub from: NodeId,
    pub to: NodeSet,
    pub content: RelayContent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RelayContent {
    Fence(fence::Message),
    Peer(PeerMessage),
    Stream(StreamBody),
    /// A PMI fence has waited a long time for the nodes that receive this packet. Their leader answers with
    /// `Departed`.
    Awaiting,
    /// The tasks at these positions have ended.
    Departed(NodeSet),
}

impl RelayContent {
    pub fn is_bulk(&self) -> bool {
        match self {
            Self::Fence(message) => message.is_bulk(),
            Self::Peer(message) => message.is_bulk(),
            Self::Stream(body) => matches!(body, StreamBody::Output(..) | StreamBody::Input { .. }),
            Self::Awaiting | Self::Departed(_) => false,
        }
    }
}
