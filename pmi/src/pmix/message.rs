//! The messages between a PMIx host and the keeper. They arrive in order, and none is lost. The host runs as the
//! job's user, so the keeper trusts nothing that it says.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::helper::Answer;

/// A node's data for a fence is split into pieces of at most this many bytes. It also limits the data of one rank
/// in a fetch.
pub const PIECE_BYTES: usize = 128 << 10;

/// The host's first message: `Ok` if its server has started, or else an error message that says why not.
pub type StartResult = Result<(), String>;

/// A message from the host to the keeper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromHost {
    /// This rank has begun to use PMIx.
    Connected(u32),
    /// A rank asks for the job to be ended. Its call never returns.
    Abort {
        /// The rank.
        rank: u32,
        /// The exit status that the rank wants for the job.
        code: i32,
        /// The rank's reason, which may be empty.
        message: String,
    },
    /// The next piece of this node's data for the fence whose request follows.
    Piece(Bytes),
    /// A request, with the id for its [`ToHost::Answer`].
    Request(u64, Request),
    /// The answer to [`ToHost::Supply`]: the rank's data, if it has any.
    Supplied(FetchId, Option<Bytes>),
    /// A line for the job's standard error.
    Warning(String),
    /// The host cannot continue, for the reason in this error message.
    Failed(String),
}

/// What the host asks of the keeper. Nodes are known by their positions in the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// This rank is finalizing PMIx. After the answer it may exit with any status without ending the job.
    Finalize(u32),
    /// All of this node's ranks wait in a fence of the whole job. The host asks for one at a time.
    Fence,
    /// A fence of only some nodes.
    SubsetFence {
        /// All nodes give the fence this id, which no other fence of the job has.
        id: u64,
        /// The nodes, in ascending order.
        nodes: Vec<u32>,
    },
    /// Answered with the data that a rank on another node has committed.
    Fetch {
        /// The rank's node.
        node: u32,
        /// The rank.
        rank: u32,
    },
    /// A [call](crate::helper::Call) for the helper, as CBOR. The keeper does not decode it, as that could take far more
    /// memory than the frame has.
    Call(Bytes),
}

/// Identifies a [`Request::Fetch`] on all nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FetchId {
    /// The node that asks.
    pub node: u32,
    /// The id of its request.
    pub request: u64,
}

/// A message from the keeper to the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    /// The next chunk of the result of the fence whose answer follows. The result is the data of all nodes in order.
    Piece(Bytes),
    /// The answer to the request with this id.
    Answer(u64, Answer),
    /// Another node wants the data of this local rank, once the rank has committed any.
    Supply(FetchId, u32),
    /// The job goes on without these ranks.
    Lost(Vec<u32>),
}

impl ToHost {
    /// How many bytes of data it carries.
    pub fn data_len(&self) -> usize {
        match self {
            Self::Piece(data) | Self::Answer(_, Answer::Done(data)) => data.len(),
            Self::Lost(ranks) => size_of_val(&ranks[..]),
            Self::Answer(..) | Self::Supply(..) => 0,
        }
    }
}
