//! What a PMIx host and the keeper's protocol say to each other, in order and without loss.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The most bytes of one piece of a fence.
pub const PIECE_BYTES: usize = 128 << 10;

/// Whether the host serves, or else a clause that says why it cannot.
pub type Started = Result<(), String>;

/// From the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromHost {
    /// This rank has begun to use PMIx.
    Connected(u32),
    /// This rank is done with it, and waits for [`ToHost::Finalized`].
    Finalizing(u32),
    /// A rank wants the job ended. It is left waiting until then.
    Abort {
        /// The rank.
        rank: u32,
        /// The status for the job.
        code: i32,
        /// Its reason, or empty.
        message: String,
    },
    /// More of what this node brings to the next fence.
    Piece(Bytes),
    /// All of this node's ranks wait in a fence. The next one comes only after [`ToHost::Fenced`].
    Fence,
    /// The host cannot go on, for the reason in this clause.
    Failed(String),
}

/// To the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    /// More of what all nodes have brought, one node after another.
    Piece(Bytes),
    /// The fence is complete.
    Fenced,
    /// The answer to [`FromHost::Finalizing`], after which the rank may exit as it likes.
    Finalized(u32),
}
