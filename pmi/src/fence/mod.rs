//! The fence: every node of an attempt gets what all have brought, once all have come.
//!
//! Nodes are known by their positions in the job. The first gathers: the others offer what they
//! have, it pulls a window of pieces at a time, and then multicasts a window of chunks at a time.
//! Fences are numbered from 1, and any message may be lost, repeated or late.

mod gather;
mod member;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::gather::Gathering;
use self::member::Member;
use self::spread::Spreading;

/// The most that all nodes may bring to one fence, and that a node keeps of all PMI fences.
pub const MAX_BYTES: u64 = 2 << 30;
/// How many pieces or chunks are on their way at once. As many fit the queue of a link.
const WINDOW: u32 = 32;
const GATHERER: u32 = 0;

/// Which interface a node's tasks use. They cannot read each other's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// PMI-1 or PMI-2.
    Pmi,
    /// PMIx.
    Pmix,
}

/// From one node of an attempt to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    number: u32,
    body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Body {
    /// All of the sender's tasks wait. It is repeated until the gatherer shows that it has heard.
    Offer(Offer),
    Heard,
    /// Others wait for the receiver.
    Call,
    Pull(u32),
    Piece(u32, Bytes),
    Chunk {
        index: u32,
        total: u32,
        bytes: Bytes,
    },
    /// The sender has all chunks before this one.
    Got(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Offer {
    kind: Kind,
    pieces: u32,
    bytes: u64,
    /// The only piece, if all nodes can send one like it at once.
    only: Option<Bytes>,
}

impl Message {
    /// Whether it should yield to other traffic.
    pub fn is_bulk(&self) -> bool {
        match &self.body {
            Body::Piece(..) | Body::Chunk { .. } => true,
            Body::Offer(offer) => offer.only.is_some(),
            Body::Heard | Body::Call | Body::Pull(_) | Body::Got(_) => false,
        }
    }
}

/// What a [`Fence`] asks of its owner, or tells it.
#[derive(Debug, PartialEq)]
pub enum Output {
    /// Send this to each of these nodes, or lose it.
    Send(Vec<u32>, Message),
    /// These nodes have long been awaited. Answer with [`Fence::handle_ended`] if any has ended.
    Inquire(Vec<u32>),
    /// What all nodes have brought, in their order. No piece has been split.
    Done(Kind, Vec<Bytes>),
    /// The fence can never be complete.
    Broken(Break),
}

/// Why a fence can never be complete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Break {
    /// The tasks of this node have ended without it.
    Ended(u32),
    /// This node's tasks use another interface than the others.
    Mixed(u32),
    /// The nodes bring more than [`MAX_BYTES`].
    TooLarge,
}

/// When to repeat what has drawn no answer: ever more slowly, as a fence may wait for hours.
#[derive(Clone, Copy)]
struct Retry {
    at: Instant,
    pause: Duration,
}

impl Retry {
    const FIRST_PAUSE: Duration = Duration::from_millis(400);
    const LONGEST_PAUSE: Duration = Duration::from_millis(3200);

    fn new(now: Instant) -> Self {
        Self {
            at: now + Self::FIRST_PAUSE,
            pause: Self::FIRST_PAUSE,
        }
    }

    /// If it is due: whether the silence has lasted long enough to inquire.
    fn fire(&mut self, now: Instant) -> Option<bool> {
        (self.at <= now).then(|| {
            self.pause = Self::LONGEST_PAUSE.min(self.pause * 2);
            self.at = now + self.pause;
            self.pause == Self::LONGEST_PAUSE
        })
    }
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

/// One node's part in the fences of an attempt.
pub struct Fence {
    position: u32,
    nodes: u32,
    member: Member,
    /// On the first node: how many fences it has gathered. The next may begin while the last spreads.
    gathered: u32,
    gathering: Option<Gathering>,
    spreading: Option<Spreading>,
    out: Outbox,
}

impl Fence {
    /// For the node at `position` among `nodes`.
    pub fn new(position: u32, nodes: u32) -> Self {
        Self {
            position,
            nodes,
            member: Member::default(),
            gathered: 0,
            gathering: None,
            spreading: None,
            out: Outbox::default(),
        }
    }

    /// Enters the next fence, unless this node is in one. No piece may be larger than
    /// [`PIECE_BYTES`](crate::pmix::PIECE_BYTES).
    pub fn enter(&mut self, now: Instant, kind: Kind, pieces: Vec<Bytes>) {
        (self.member).enter(now, kind, pieces, self.nodes, &mut self.out);
    }

    /// Whether this node is in a fence, or others are known to wait for it.
    pub fn is_open(&self) -> bool {
        self.member.is_open()
    }

    /// Whether other nodes have yet to get a fence from this one.
    pub fn is_spreading(&self) -> bool {
        self.spreading.is_some()
    }

    /// Takes a message from the node at the position `from`.
    pub fn handle_message(&mut self, now: Instant, from: u32, Message { number, body }: Message) {
        match body {
            _ if from >= self.nodes => {}
            Body::Offer(offer) if self.position == GATHERER && number == self.gathered + 1 => {
                self.handle_got(now, from, self.gathered, u32::MAX);
                let begin = || Gathering::new(now, number, offer.kind, self.nodes);
                let gathering = self.gathering.get_or_insert_with(begin);
                gathering.handle_offer(now, from, offer, &mut self.out);
            }
            Body::Offer(_) => {}
            Body::Piece(index, bytes) => {
                if let Some(gathering) = self.gathering.as_mut().filter(|it| it.number == number) {
                    gathering.handle_piece(now, from, index, bytes);
                }
            }
            Body::Got(count) => self.handle_got(now, from, number, count),
            body => self.member.handle(now, number, body, &mut self.out),
        }
    }

    /// Takes the word that the tasks of this node have ended, and that it has nothing to spread.
    pub fn handle_ended(&mut self, now: Instant, node: u32) {
        self.handle_got(now, node, self.gathered, u32::MAX);
        let is_awaited = self.gathering.as_ref().is_some_and(|it| it.awaits(node));
        if is_awaited || (node == GATHERER && self.member.is_waiting()) {
            self.out.push(Output::Broken(Break::Ended(node)));
        }
    }

    /// Messages may have been lost: repeats them soon.
    pub fn resend(&mut self, now: Instant) {
        let gathering = self.gathering.as_mut().map(|it| &mut it.retry);
        let spreading = self.spreading.as_mut().map(|it| &mut it.retry);
        for retry in [self.member.retry_mut(), gathering, spreading]
            .into_iter()
            .flatten()
        {
            *retry = Retry::new(now);
            retry.at = now;
        }
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.member.handle_timeout(now, &mut self.out);
        if let Some(gathering) = &mut self.gathering {
            gathering.handle_timeout(now, &mut self.out);
        }
        if let Some(spreading) = &mut self.spreading {
            spreading.handle_timeout(now, &mut self.out);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let gathering = self.gathering.as_ref().map(|it| it.retry.at);
        let spreading = self.spreading.as_ref().map(|it| it.retry.at);
        let deadlines = [self.member.poll_timeout(), gathering, spreading];
        deadlines.into_iter().flatten().min()
    }

    /// The next thing to do. What a node sends to itself never leaves.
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

    fn handle_got(&mut self, now: Instant, from: u32, number: u32, count: u32) {
        if let Some(spreading) = self.spreading.as_mut().filter(|it| it.number == number) {
            spreading.handle_got(now, from, count);
        }
    }

    /// Sends what many inputs can share.
    fn flush(&mut self, now: Instant) {
        self.member.flush(&mut self.out);
        if let Some(gathering) = self.gathering.take_if(|it| it.flush(&mut self.out)) {
            self.gathered = gathering.number;
            let chunks = gathering.into_chunks();
            self.spreading = Some(Spreading::new(now, self.gathered, chunks, self.nodes));
        }
        self.spreading.take_if(|it| it.flush(&mut self.out));
    }
}
