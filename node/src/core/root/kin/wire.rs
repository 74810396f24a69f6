//! What the leaders of two instances say to each other. Any message may be lost or come twice.

use std::net::SocketAddr;

use banyan_api::kin::Secret;
use banyan_api::stream::Body;
use banyan_overlay::net::KinKey;
use banyan_overlay::{Generation, RankSet};
use banyan_pmi::fence;
use banyan_sched::{LoanId, NodeId};
use banyan_store::Hash;
use serde::{Deserialize, Serialize};

use crate::state::kin::{Application, Mail, Sight};

/// What a connection is for. Each has a key of its own, so that none can stand in for another.
#[derive(Clone, Copy)]
pub enum Errand {
    Applying,
    ToParent,
    ToChild,
}

impl Errand {
    pub fn key(self, secret: Secret) -> KinKey {
        KinKey(Hash::of(&[&b"banyan kin"[..], &[self as u8], &secret.0].concat()).0)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Under an invitation's key. Answered by `Verdict`.
    Apply(Application),
    Verdict(Result<(), String>),
    /// On each beat, and whenever it has news.
    Post(Box<Post>),
    /// From the child, like `Post`.
    Vacancy(Vacancy),
    /// For the member of a loan at this offset.
    Parcel(LoanId, u64, Parcel),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Post {
    pub status: Status,
    /// The sender's, if it has been recovered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<Generation>,
    /// Where the sender's voters are, if this is the post of a beat.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<SocketAddr>,
    /// The next is sent once this is read, so the busier the reader, the more each carries.
    pub mail: Option<Mail>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// How many of the receiver's letters are in the sender's log.
    pub read: u64,
    /// The sender has severed the link, after writing so many letters.
    pub ends_after: Option<u64>,
    /// From the parent: the output of jobs whose home is at least this far up cannot get there now.
    pub stalled: Option<usize>,
}

/// How some of the child's nodes stand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vacancy {
    /// See [`Link::census`](crate::state::kin::Link::census).
    pub census: u64,
    /// How many jobs wait in the child.
    pub queued: u64,
    /// The place of the first node.
    pub first: usize,
    /// Each for so many nodes.
    pub runs: Vec<(usize, Sight)>,
}

/// A message between two ends of a running job, which are known by their [positions](NodeId::at).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parcel {
    pub from: NodeId,
    pub to: RankSet,
    pub content: Content,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    Fence(fence::Message),
    Stream(Body),
    /// A fence has long waited for the receivers. Their root answers for those that have ended.
    Awaiting,
    Departed(RankSet),
}

impl Content {
    pub fn is_bulk(&self) -> bool {
        match self {
            Self::Fence(message) => message.is_bulk(),
            Self::Stream(body) => matches!(body, Body::Output(..) | Body::Input { .. }),
            Self::Awaiting | Self::Departed(_) => false,
        }
    }
}
