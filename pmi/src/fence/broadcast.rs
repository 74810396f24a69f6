//! The second half of a fence on the gatherer, which is the job's first node: sending the result to every
//! node, in chunks.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;

use super::{Body, Outbox, Output, Retry, WINDOW};
use crate::table::total_bytes;

pub(super) struct Broadcast {
    pub number: u32,
    pub retry: Retry,
    /// The total size of `chunks`.
    pub bytes: u64,
    chunks: Vec<Bytes>,
    /// How many chunks each node has acknowledged, by position.
    acked: Vec<u32>,
    /// How many chunks have been sent at least once.
    sent: u32,
}

impl Broadcast {
    pub fn new(now: Instant, number: u32, chunks: Vec<Bytes>, node_count: u32) -> Self {
        Self {
            number,
            retry: Retry::new(now),
            bytes: total_bytes(&chunks),
            chunks,
            acked: vec![0; node_count as usize],
            sent: 0,
        }
    }

    pub fn handle_chunk_ack(&mut self, now: Instant, from: u32, count: u32) {
        let count = count.min(self.total());
        if let Some(acked) = self.acked.get_mut(from as usize)
            && *acked < count
        {
            (*acked, self.retry) = (count, Retry::new(now));
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        if !self.retry.poll_due(now) {
            return;
        }
        self.send(self.min_acked()..self.sent, out);
        if self.retry.has_waited_long() {
            let awaited = self.nodes_missing(self.total() - 1);
            out.push(Output::CheckEnded(awaited.collect()));
        }
    }

    /// Sends new chunks, up to `WINDOW` ahead of the slowest node. Returns whether every node has
    /// acknowledged all chunks.
    pub fn flush(&mut self, out: &mut Outbox) -> bool {
        let slowest = self.min_acked();
        let end = self.total().min(slowest + WINDOW);
        self.send(self.sent..end, out);
        self.sent = end;
        slowest == self.total()
    }

    fn total(&self) -> u32 {
        self.chunks.len() as u32
    }

    fn min_acked(&self) -> u32 {
        self.acked.iter().copied().fold(self.total(), u32::min)
    }

    /// The nodes that have not acknowledged the chunk at `index`.
    fn nodes_missing(&self, index: u32) -> impl Iterator<Item = u32> {
        let nodes = (0..).zip(&self.acked);
        nodes.filter_map(move |(node, &acked)| (acked <= index).then_some(node))
    }

    fn send(&self, indices: Range<u32>, out: &mut Outbox) {
        for index in indices {
            let chunk = Body::Chunk {
                index,
                total: self.total(),
                bytes: self.chunks[index as usize].clone(),
            };
            out.send(self.nodes_missing(index), self.number, chunk);
        }
    }
}
