//! What the nodes of an attempt say to each other beside the fences of the whole job. Only PMIx needs any of it.
//!
//! Nodes are known by their positions in the job. Any message may be lost, repeated or late, and a node keeps state
//! only for what its own ranks wait for, or have been asked for.

mod fetches;
mod losses;
mod subset_fences;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::fetches::Fetches;
use self::losses::Losses;
use self::subset_fences::SubsetFences;
use crate::fence::{self, FenceError};
use crate::pmix::FetchId;

/// A message from one node of an attempt to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerMessage(Body);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Body {
    /// A message of the subset fence with this id.
    Fence(u64, fence::Message),
    /// The sender's request with this id asks for the data of this rank. Repeated until `Fetched` comes.
    Fetch(u64, u32),
    Fetched(u64, Option<Bytes>),
    /// All the ranks that the sender has lost. Repeated until `LostAck` comes.
    Lost(Vec<u32>),
    /// The sender knows of `count` lost ranks of the receiver.
    LostAck {
        count: usize,
        has_survivor: bool,
    },
}

impl PeerMessage {
    /// Whether the message carries data, and so should have a lower priority than other traffic.
    pub fn is_bulk(&self) -> bool {
        match &self.0 {
            Body::Fence(_, message) => message.is_bulk(),
            Body::Fetched(..) => true,
            Body::Fetch(..) | Body::Lost(_) | Body::LostAck { .. } => false,
        }
    }
}

/// A request or a result from [`Peers`] to its caller.
#[derive(Debug, PartialEq)]
pub enum Output {
    /// Send the message to these nodes. Delivery need not be reliable.
    Send(Vec<u32>, PeerMessage),
    /// These nodes have long been silent. Call [`Peers::handle_ended`] for any that has ended.
    CheckEnded(Vec<u32>),
    /// The subset fence of this request has ended.
    Fenced(u64, Result<Vec<Bytes>, FenceError>),
    /// The fetch of this request has ended.
    Fetched(u64, Option<Bytes>),
    /// Another node wants the data of this local rank. Pass it to [`Fetches::supply`].
    Supply(FetchId, u32),
    /// These ranks are lost, which is news.
    Lost(Vec<u32>),
    /// The rank that this node has lost last was the last of the job.
    NoSurvivor,
}

type Outputs = VecDeque<Output>;

fn send(to: impl IntoIterator<Item = u32>, body: Body, out: &mut Outputs) {
    let to = Vec::from_iter(to);
    out.extend((!to.is_empty()).then_some(Output::Send(to, PeerMessage(body))));
}

/// One node's part in these exchanges. It does no I/O. The caller passes `out` to the methods of the parts.
pub struct Peers {
    pub fences: SubsetFences,
    pub fetches: Fetches,
    pub losses: Losses,
    pub out: Outputs,
}

impl Peers {
    pub fn new(position: u32, node_count: u32, local_tasks: usize) -> Self {
        Self {
            fences: SubsetFences::new(position),
            fetches: Fetches::default(),
            losses: Losses::new(position, node_count, local_tasks),
            out: Outputs::new(),
        }
    }

    pub fn handle_message(&mut self, now: Instant, from: u32, PeerMessage(body): PeerMessage) {
        let out = &mut self.out;
        match body {
            Body::Fence(id, message) => self.fences.handle_message(now, from, id, message, out),
            Body::Fetch(request, rank) => self.fetches.handle_fetch(
                FetchId {
                    node: from,
                    request,
                },
                rank,
                out,
            ),
            Body::Fetched(request, data) => self.fetches.handle_fetched(request, data, out),
            Body::Lost(ranks) => self.losses.handle_lost(from, ranks, out),
            Body::LostAck {
                count,
                has_survivor,
            } => self.losses.handle_ack(from, count, has_survivor, out),
        }
    }

    /// Handles the news that the tasks of this node have ended.
    pub fn handle_ended(&mut self, now: Instant, node: u32) {
        self.fences.handle_ended(now, node, &mut self.out);
        self.fetches.handle_ended(node, &mut self.out);
        self.losses.handle_ended(node, &mut self.out);
    }

    /// Whether other nodes still need something from this one, even if its own tasks have ended.
    pub fn is_needed(&self) -> bool {
        self.fences.is_broadcasting() || self.losses.poll_timeout().is_some()
    }

    /// Makes all retries due at once, because messages may have been lost.
    pub fn resend(&mut self, now: Instant) {
        self.fences.resend(now);
        self.fetches.resend(now);
        self.losses.resend(now);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.fences.handle_timeout(now, &mut self.out);
        self.fetches.handle_timeout(now, &mut self.out);
        self.losses.handle_timeout(now, &mut self.out);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadlines = [
            self.fences.poll_timeout(),
            self.fetches.poll_timeout(),
            self.losses.poll_timeout(),
        ];
        deadlines.into_iter().flatten().min()
    }
}
