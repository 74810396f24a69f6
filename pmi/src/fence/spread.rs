//! The second half of a fence on the first node: bringing the chunks to every node.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, Outbox, Output, Retry, WINDOW};

pub(super) struct Spreading {
    pub number: u32,
    pub retry: Retry,
    chunks: Vec<Bytes>,
    /// How many chunks each node is known to have, and how many have been sent.
    got: Vec<u32>,
    sent: u32,
}

impl Spreading {
    pub fn new(now: Instant, number: u32, chunks: Vec<Bytes>, nodes: u32) -> Self {
        Self {
            number,
            retry: Retry::new(now),
            chunks,
            got: vec![0; nodes as usize],
            sent: 0,
        }
    }

    pub fn handle_got(&mut self, now: Instant, from: u32, count: u32) {
        let count = count.min(self.total());
        if let Some(got) = self.got.get_mut(from as usize).filter(|got| **got < count) {
            (*got, self.retry) = (count, Retry::new(now));
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        let Some(is_long) = self.retry.fire(now) else {
            return;
        };
        self.send(self.slowest()..self.sent, out);
        if is_long {
            out.push(Output::Inquire(self.lacking(self.total() - 1).collect()));
        }
    }

    /// Says whether every node has everything.
    pub fn flush(&mut self, out: &mut Outbox) -> bool {
        let slowest = self.slowest();
        let end = self.total().min(slowest + WINDOW);
        self.send(self.sent..end, out);
        self.sent = end;
        slowest == self.total()
    }

    fn total(&self) -> u32 {
        self.chunks.len() as u32
    }

    fn slowest(&self) -> u32 {
        self.got.iter().copied().fold(self.total(), u32::min)
    }

    fn lacking(&self, index: u32) -> impl Iterator<Item = u32> {
        let nodes = (0..).zip(&self.got);
        nodes.filter_map(move |(node, &got)| (got <= index).then_some(node))
    }

    fn send(&self, indices: Range<u32>, out: &mut Outbox) {
        for index in indices {
            let chunk = Body::Chunk {
                index,
                total: self.total(),
                bytes: self.chunks[index as usize].clone(),
            };
            out.send(self.lacking(index), self.number, chunk);
        }
    }
}
