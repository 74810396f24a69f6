//! A job's output and input, end to end between its keepers and their receiver.
//!
//! Output is one byte stream for each attempt, node and [`Sink`], numbered by offset. The sender keeps every
//! byte until it is acknowledged, so losing or repeating a message does no harm. For flow control, the
//! receiver grants *credit*: the offset up to which the sender may send.

mod collector;
mod fanout;
mod input_sender;
mod label;

use banyan_sched::{AttemptId, WindowSize};
use bytes::Bytes;
pub use collector::{Delivery, FREE_CREDIT_BYTES, OutputCollector};
pub use fanout::InputFanout;
pub use input_sender::InputSender;
pub use label::Labeller;
use serde::{Deserialize, Serialize};

use crate::message::CallId;

/// One of a task's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum OutputChannel {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// A piece of one task's output, which is never split in transit. It has whole lines, unless the task paused
/// within a line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// The task's rank.
    pub task: u32,
    /// The stream that the task wrote to.
    pub channel: OutputChannel,
    /// The output, which is never empty.
    pub bytes: Bytes,
}

/// The final receiver of output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sink {
    /// The client of a foreground job.
    Client,
    /// The keeper that writes the job's output files: the first node's keeper, unless that node is lost.
    File,
    /// The job's stored output in the replicated state, which `banyan logs` reads.
    Store,
    /// The client of an [`Await::Observe`](crate::message::Await::Observe), which gets a copy of the output.
    Observer {
        /// The id of the client's call.
        call: CallId,
        /// A keeper that has given the observer up starts a new stream if it returns, with a higher serial.
        serial: u32,
    },
}

/// A piece of one node's output stream, together with a request for credit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamSegment {
    /// Where in the stream the chunks begin.
    pub offset: u64,
    /// The output. It is empty if the sender only asks for credit.
    pub chunks: Vec<Chunk>,
    /// The offset up to which the sender has output, and so wants credit.
    pub wanted: u64,
    /// For [`Sink::File`], whose offsets restart at 0 for each new writer: how many bytes earlier writers
    /// have confirmed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<u64>,
    /// For [`Sink::File`]: the sender has no more output, and knows that all of it is written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_closed: bool,
}

/// The receiver's acknowledgement and credit for one node's stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Everything before this offset is written, and the sender may drop it.
    pub written: u64,
    /// Everything before this offset has arrived.
    pub received: u64,
    /// The sender has credit to send up to this offset.
    pub limit: u64,
    /// A segment arrived out of order, so the sender should send again from `received`.
    pub gap: bool,
}

/// A message of one attempt's streams.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamMessage {
    /// The attempt that the streams belong to.
    pub attempt: AttemptId,
    /// The content of the message.
    pub body: StreamBody,
}

/// The kinds of [`StreamMessage`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StreamBody {
    /// Output, from a keeper to a sink.
    Output(Sink, StreamSegment),
    /// An acknowledgement of output, from a sink to a keeper.
    Receipt(Sink, Receipt),
    /// Standard input, from the client to a keeper whose tasks read it.
    Input {
        /// Where in the stream the bytes begin.
        offset: u64,
        /// The bytes.
        bytes: Bytes,
        /// Whether the input ends after these bytes.
        end: bool,
    },
    /// An acknowledgement of input, from a keeper to the client.
    InputReceipt {
        /// The task has been given everything before this offset.
        written: u64,
        /// Everything before this offset has arrived.
        received: u64,
        /// The task takes no more: the input has ended, or the task has closed its standard input.
        closed: bool,
    },
    /// From the client to the keeper of rank 0: how many times the terminal has been resized, and its size
    /// now.
    Resize(u32, WindowSize),
    /// The keeper's acknowledgement of the `Resize` with this count.
    Resized(u32),
}
