//! A job's output and input, end to end between its keepers and their receiver.
//!
//! Output is one byte stream for each attempt, node and [`Sink`], numbered by offset. The sender
//! keeps every byte until it is acknowledged, so any message may be lost or repeated.

mod collector;
mod fanout;
mod feeder;
mod label;

use banyan_sched::{AttemptId, Window};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use collector::{ALLOWANCE_BYTES, Collector, Delivery};
pub use fanout::Fanout;
pub use feeder::Feeder;
pub use label::Labeller;

/// One of a task's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Channel {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// Bytes of one task that are never split: whole lines, unless the task paused within one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// The task's rank.
    pub task: u32,
    /// Where it wrote them.
    pub channel: Channel,
    /// Never empty.
    pub bytes: Bytes,
}

/// The final receiver of output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sink {
    /// The client of a foreground job.
    Client,
    /// The keeper that writes the job's files: that of its first node, unless that is lost.
    File,
    /// The replicated state.
    Store,
}

/// Some of one node's output, and a request for credit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    /// Where in the stream the chunks begin.
    pub offset: u64,
    /// None if the sender only asks for credit.
    pub chunks: Vec<Chunk>,
    /// The offset up to which the sender has output.
    pub wanted: u64,
    /// For [`Sink::File`], whose stream begins anew for each writer: how many bytes came before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<u64>,
    /// For [`Sink::File`]: the sender has no more output, and knows that all of it is written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_closed: bool,
}

/// The receiver's side of one node's stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Everything before this offset is written, and the sender may drop it.
    pub written: u64,
    /// Everything before this offset has arrived.
    pub received: u64,
    /// The sender may go up to this offset.
    pub limit: u64,
    /// A segment came out of turn: the sender should go back to `received`.
    pub gap: bool,
}

/// A message of one attempt's streams.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamMessage {
    /// Whose streams.
    pub attempt: AttemptId,
    /// What it says.
    pub body: Body,
}

/// See [`StreamMessage`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// From a keeper to a sink.
    Output(Sink, Segment),
    /// From a sink to a keeper.
    Receipt(Sink, Receipt),
    /// Standard input, from the client to a keeper whose tasks read it.
    Input {
        /// Where in the stream the bytes begin.
        offset: u64,
        /// The bytes.
        bytes: Bytes,
        /// Whether they are the last.
        end: bool,
    },
    /// From that keeper to the client.
    InputReceipt {
        /// The task has been given everything before this offset.
        written: u64,
        /// Everything before this offset has arrived.
        received: u64,
        /// The task takes no more: its input has ended, or it has closed it.
        closed: bool,
    },
    /// From the client to the keeper of rank 0: its terminal has this size, after so many changes.
    Resize(u32, Window),
    /// That keeper has heard of so many changes.
    Resized(u32),
}
