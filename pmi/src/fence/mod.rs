//! The fence: a barrier among the nodes of an attempt, at which each node gets the data of all nodes.
//!
//! Nodes are known by their positions in the job, and the first node is the *gatherer*. Each node splits its
//! data into *pieces*, and offers them to the gatherer. The gatherer pulls the pieces, joins them into
//! *chunks*, and multicasts the chunks. Pulling and multicasting each keep at most `WINDOW` pieces or chunks
//! in flight.
//!
//! Fences are numbered from 1, and any message may be lost, repeated or late.

mod broadcast;
mod gather;
mod participant;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::broadcast::Broadcast;
use self::gather::Gathering;
use self::participant::Participant;
use crate::retry::Retry;

/// The most data that all nodes together may bring to one fence. It also limits the PMI values that a node
/// keeps over all fences.
pub const MAX_BYTES: u64 = 2 << 30;
/// How many pieces or chunks may be in flight at once. A full window fits in the send queue of a connection.
const WINDOW: u32 = 32;
/// The position of the node that gathers and broadcasts.
const GATHERER: u32 = 0;

/// The interface that a node's tasks use. Tasks that use one interface cannot read data that was put through
/// the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interface {
    /// PMI-1 or PMI-2.
    Pmi,
    /// PMIx.
    Pmix,
}

/// A fence message from one node of an attempt to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The number of the fence that the message belongs to.
    number: u32,
    body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Body {
    /// All of the sender's tasks are in the fence. Repeated until an `OfferAck`, `Pull` or `Chunk` comes.
    Offer(Offer),
    /// The gatherer already has the receiver's offer. Sent only in answer to a repeated offer.
    #[serde(rename = "Heard")]
    OfferAck,
    /// The gatherer asks for the receiver's offer, because other nodes are waiting in the fence.
    #[serde(rename = "Call")]
    OfferRequest,
    /// The gatherer asks for the receiver's piece with this index.
    Pull(u32),
    /// The answer to `Pull`.
    Piece(u32, Bytes),
    /// One of the `total` chunks of the result.
    Chunk {
        index: u32,
        total: u32,
        bytes: Bytes,
    },
    /// The sender has all chunks below this index. `u32::MAX` means that it has them all.
    #[serde(rename = "Got")]
    ChunkAck(u32),
}

/// What a node brings to a fence: the number of its pieces, and their total size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Offer {
    kind: Interface,
    pieces: u32,
    bytes: u64,
    /// The node's data, if that is a single piece of at most `WINDOW × PIECE_BYTES / node count` bytes.
    /// Sending the piece with the offer saves a pull.
    #[serde(rename = "only")]
    inline_piece: Option<Bytes>,
}

impl Message {
    /// The answer of a node that has completed this message's fence and forgotten it, if one is needed.
    pub(crate) fn late_answer(&self) -> Option<Self> {
        matches!(self.body, Body::Chunk { .. }).then_some(Self {
            number: self.number,
            body: Body::ChunkAck(u32::MAX),
        })
    }

    /// Whether the message carries data, and so should have a lower priority than other traffic.
    pub fn is_bulk(&self) -> bool {
        match &self.body {
            Body::Piece(..) | Body::Chunk { .. } => true,
            Body::Offer(offer) => offer.inline_piece.is_some(),
            Body::OfferAck | Body::OfferRequest | Body::Pull(_) | Body::ChunkAck(_) => false,
        }
    }
}

/// A request or a result from a [`Fence`] to its caller.
#[derive(Debug, PartialEq)]
pub enum Output {
    /// Send the message to the nodes at these positions. Delivery need not be reliable.
    Send(Vec<u32>, Message),
    /// The fence has waited long for these nodes. Call [`Fence::handle_ended`] for any that has ended.
    CheckEnded(Vec<u32>),
    /// The fence is complete. The chunks contain the pieces of all nodes in order, and no piece spans two
    /// chunks.
    Done(Interface, Vec<Bytes>),
    /// The fence can never complete.
    Failed(FenceError),
}

/// Why a fence can never complete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FenceError {
    /// The tasks of the node at this position have ended without completing the fence.
    NodeEnded(u32),
    /// The tasks of the node at this position use a different interface from those of the other nodes.
    MixedInterfaces(u32),
    /// The nodes bring more than [`MAX_BYTES`].
    TooLarge,
}

#[derive(Default)]
struct Outbox(VecDeque<Output>);

impl Outbox {
    fn send(&mut self, to: impl IntoIterator<Item = u32>, number: u32, body: Body) {
        let to = Vec::from_iter(to);
        if !to.is_empty() {
            self.push(Output::Send(to, Message { number, body }));
        }
    }

    fn push(&mut self, output: Output) {
        self.0.push_back(output);
    }
}

/// One node's part in the fences of an attempt. It does no I/O.
///
/// Call [`Self::enter`] once all local tasks are in a fence. Pass in other nodes' messages and the timeouts,
/// and after each input call [`Self::poll_output`] until it gives `None`. [`Output::Done`] has the result.
pub struct Fence {
    position: u32,
    node_count: u32,
    participant: Participant,
    /// On the gatherer: the number of the last fence that it has gathered in full. Gathering the next one may
    /// begin while that one is still being broadcast.
    gathered: u32,
    gathering: Option<Gathering>,
    broadcast: Option<Broadcast>,
    out: Outbox,
}

impl Fence {
    /// The fence state of the node at `position`, in a job of `node_count` nodes.
    pub fn new(position: u32, node_count: u32) -> Self {
        Self {
            position,
            node_count,
            participant: Participant::default(),
            gathered: 0,
            gathering: None,
            broadcast: None,
            out: Outbox::default(),
        }
    }

    /// Enters the next fence, unless this node is in one. No piece may be larger than
    /// [`PIECE_BYTES`](crate::pmix::PIECE_BYTES).
    pub fn enter(&mut self, now: Instant, interface: Interface, pieces: Vec<Bytes>) {
        self.participant
            .enter(now, interface, pieces, self.node_count, &mut self.out);
    }

    /// Whether this node is in a fence, or knows that other nodes wait for it to enter one.
    pub fn is_open(&self) -> bool {
        self.participant.is_open()
    }

    /// Whether this node is the gatherer, and some node has yet to acknowledge the last fence's result.
    pub fn is_broadcasting(&self) -> bool {
        self.broadcast.is_some()
    }

    /// On the gatherer: asks at once for the offers that it lacks.
    pub(crate) fn request_offers(&mut self) {
        if let Some(gathering) = &self.gathering {
            gathering.request_offers(&mut self.out);
        }
    }

    /// The most memory that the data of the current fence can take on this node, as far as that is known.
    pub(crate) fn bytes(&self) -> u64 {
        let gathering = self
            .gathering
            .as_ref()
            .map_or(0, |gathering| gathering.bytes);
        let broadcast = self
            .broadcast
            .as_ref()
            .map_or(0, |broadcast| broadcast.bytes);
        self.participant.bytes() + gathering + broadcast
    }

    /// Handles a message from the node at the position `from`.
    pub fn handle_message(&mut self, now: Instant, from: u32, Message { number, body }: Message) {
        match body {
            _ if from >= self.node_count => {}
            Body::Offer(offer) if self.position == GATHERER && number == self.gathered + 1 => {
                // A node that offers for the next fence must have all chunks of the last one.
                self.handle_chunk_ack(now, from, self.gathered, u32::MAX);
                let begin = || Gathering::new(now, number, offer.kind, self.node_count);
                let gathering = self.gathering.get_or_insert_with(begin);
                gathering.handle_offer(now, from, offer, &mut self.out);
            }
            Body::Offer(_) => {}
            Body::Piece(index, bytes) => {
                if let Some(gathering) = &mut self.gathering
                    && gathering.number == number
                {
                    gathering.handle_piece(now, from, index, bytes);
                }
            }
            Body::ChunkAck(count) => self.handle_chunk_ack(now, from, number, count),
            body => self.participant.handle(now, number, body, &mut self.out),
        }
    }

    /// Handles the news that the tasks of the node at position `node` have ended, and that the node has
    /// nothing left to broadcast. The fence fails if it still needs that node.
    pub fn handle_ended(&mut self, now: Instant, node: u32) {
        self.handle_chunk_ack(now, node, self.gathered, u32::MAX);
        let gathering = self.gathering.as_ref();
        let is_awaited = gathering.is_some_and(|gathering| gathering.is_waiting_for(node));
        if is_awaited || (node == GATHERER && self.participant.is_waiting()) {
            self.out.push(Output::Failed(FenceError::NodeEnded(node)));
        }
    }

    /// Makes all retries due at once, because messages may have been lost.
    pub fn resend(&mut self, now: Instant) {
        let due = Retry::due(now);
        if let Some(retry) = self.participant.retry_mut() {
            *retry = due;
        }
        if let Some(gathering) = &mut self.gathering {
            gathering.retry = due;
        }
        if let Some(broadcast) = &mut self.broadcast {
            broadcast.retry = due;
        }
    }

    /// Repeats the messages whose retry is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.participant.handle_timeout(now, &mut self.out);
        if let Some(gathering) = &mut self.gathering {
            gathering.handle_timeout(now, &mut self.out);
        }
        if let Some(broadcast) = &mut self.broadcast {
            broadcast.handle_timeout(now, &mut self.out);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let gathering = self.gathering.as_ref().map(|gathering| gathering.retry.at);
        let broadcast = self.broadcast.as_ref().map(|broadcast| broadcast.retry.at);
        let deadlines = [self.participant.poll_timeout(), gathering, broadcast];
        deadlines.into_iter().flatten().min()
    }

    /// The next thing for the caller to do. Messages from this node to itself are handled here.
    pub fn poll_output(&mut self, now: Instant) -> Option<Output> {
        loop {
            if self.out.0.is_empty() {
                self.flush(now);
            }
            let output = self.out.0.pop_front()?;
            let Output::Send(mut to, message) = output else {
                return Some(output);
            };
            if to.extract_if(.., |node| *node == self.position).count() > 0 {
                self.handle_message(now, self.position, message.clone());
            }
            if !to.is_empty() {
                return Some(Output::Send(to, message));
            }
        }
    }

    fn handle_chunk_ack(&mut self, now: Instant, from: u32, number: u32, count: u32) {
        if let Some(broadcast) = &mut self.broadcast
            && broadcast.number == number
        {
            broadcast.handle_chunk_ack(now, from, count);
        }
    }

    /// Sends the acknowledgements, pulls and chunks that are due, and starts the broadcast once the gathering
    /// is complete. This runs only when `out` is empty, so that one message can answer many inputs.
    fn flush(&mut self, now: Instant) {
        let out = &mut self.out;
        self.participant.flush(out);
        if let Some(gathering) = self.gathering.take_if(|gathering| gathering.flush(out)) {
            self.gathered = gathering.number;
            let chunks = gathering.into_chunks();
            self.broadcast = Some(Broadcast::new(now, self.gathered, chunks, self.node_count));
        }
        self.broadcast.take_if(|broadcast| broadcast.flush(out));
    }
}
