//! The messages between a PMIx host and the keeper. They arrive in order, and none is lost.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A node's data for a fence is split into pieces of at most this many bytes.
pub const PIECE_BYTES: usize = 128 << 10;

/// The host's first message: `Ok` if its server has started, or else an error message that says why not.
pub type StartResult = Result<(), String>;

/// A message from the host to the keeper.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromHost {
    /// This rank has begun to use PMIx.
    Connected(u32),
    /// This rank is finalizing PMIx, and waits for [`ToHost::Finalized`].
    Finalizing(u32),
    /// A rank asks for the job to be ended. Its call never returns.
    Abort {
        /// The rank.
        rank: u32,
        /// The exit status that the rank wants for the job.
        code: i32,
        /// The rank's reason, which may be empty.
        message: String,
    },
    /// The next piece of this node's data for the coming fence.
    Piece(Bytes),
    /// All of this node's ranks wait in a fence. The host sends the next `Fence` only after
    /// [`ToHost::Fenced`].
    Fence,
    /// The host cannot continue, for the reason in this error message.
    Failed(String),
}

/// A message from the keeper to the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    /// The next chunk of the fence's result, which is the data of all nodes in order.
    Piece(Bytes),
    /// The fence is complete.
    Fenced,
    /// The answer to [`FromHost::Finalizing`]. After it the rank may exit with any status without ending the
    /// job.
    Finalized(u32),
}
