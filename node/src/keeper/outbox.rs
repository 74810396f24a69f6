//! The sending end of one node's output for one sink.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use banyan_api::stream::{ALLOWANCE_BYTES, Chunk, Receipt, Segment};

/// With this much unwritten, the keeper stops reading the tasks' pipes.
const CAPACITY_BYTES: u64 = 1 << 20;
/// Or with this many chunks, each of which costs memory and an envelope.
const CAPACITY_CHUNKS: usize = 4096;
/// A segment takes no further chunk once it has this much.
const SEGMENT_BYTES: u64 = 128 << 10;
const RESEND_AFTER: Duration = Duration::from_secs(1);

/// Holds output until the sink has written it.
#[derive(Default)]
pub struct Outbox {
    /// With their offsets.
    chunks: VecDeque<(u64, Chunk)>,
    /// How many bytes earlier sinks have confirmed, which the offsets do not count.
    base: u64,
    end: u64,
    sent: u64,
    /// How far the sink knows that there is output.
    announced: u64,
    receipt: Receipt,
    /// Where sending last went back to for a gap. Every segment after a lost one reports the same.
    rewound_to: Option<u64>,
    resend_at: Option<Instant>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    /// Whether the present sink was given output, and has written all of it.
    pub fn is_confirmed(&self) -> bool {
        self.end > 0 && self.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.end - self.receipt.written >= CAPACITY_BYTES || self.chunks.len() >= CAPACITY_CHUNKS
    }

    pub fn push(&mut self, chunk: Chunk) {
        let offset = self.end;
        self.end += chunk.bytes.len() as u64;
        self.chunks.push_back((offset, chunk));
    }

    /// Says whether the sink has written more.
    pub fn handle_receipt(&mut self, receipt: Receipt) -> bool {
        let known = self.receipt;
        let written = receipt.written.min(self.end).max(known.written);
        // A sink that has taken over from another has received less than that one had.
        let received = if receipt.gap {
            receipt.received
        } else {
            receipt.received.max(known.received)
        };
        let received = received.clamp(written, self.end);
        self.receipt = Receipt {
            written,
            received,
            limit: receipt.limit.max(known.limit),
            gap: false,
        };
        while self
            .chunks
            .pop_front_if(|(offset, _)| *offset < written)
            .is_some()
        {}
        if receipt.gap && self.rewound_to.replace(received) != Some(received) {
            self.sent = received;
        }
        self.sent = self.sent.max(received);
        if self.receipt != known {
            self.resend_at = None;
        }
        written > known.written
    }

    /// Makes a new stream, from offset 0, of what it holds.
    pub fn restart(&mut self) {
        let confirmed = self.chunks.front().map_or(self.end, |(offset, _)| *offset);
        let Self { chunks, base, .. } = std::mem::take(self);
        self.base = base + confirmed;
        chunks.into_iter().for_each(|(_, chunk)| self.push(chunk));
    }

    /// Goes back to what the sink is known to have, and makes it answer.
    pub fn resend(&mut self) {
        (self.sent, self.announced) = (self.receipt.received, 0);
        (self.rewound_to, self.resend_at) = (None, None);
    }

    pub fn poll_segment(&mut self, now: Instant) -> Option<Segment> {
        if self.is_empty() {
            self.resend_at = None;
            return None;
        }
        if self.resend_at.is_some_and(|at| at <= now) {
            self.resend();
        }
        self.resend_at.get_or_insert(now + RESEND_AFTER);
        let (offset, limit) = (
            self.sent,
            self.receipt
                .limit
                .max(self.receipt.written + ALLOWANCE_BYTES),
        );
        let mut chunks = Vec::new();
        for (start, chunk) in self
            .chunks
            .range(self.chunks.partition_point(|(start, _)| *start < offset)..)
        {
            let end = start + chunk.bytes.len() as u64;
            if end > limit || start - offset >= SEGMENT_BYTES {
                break;
            }
            chunks.push(chunk.clone());
            self.sent = end;
        }
        let is_news = std::mem::replace(&mut self.announced, self.end) < self.end;
        (is_news || !chunks.is_empty()).then_some(Segment {
            offset,
            chunks,
            wanted: self.end,
            ..Segment::default()
        })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.resend_at
    }
}

#[cfg(test)]
mod tests {
    use banyan_api::stream::{Channel, Collector};
    use banyan_sched::NodeId;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Each fate says how often one message arrives.
        #[test]
        fn output_arrives_once_and_in_order_whatever_is_lost_or_repeated(
            sizes in vec(prop_oneof![1..50_usize, 1..100_000_usize], 1..20),
            fates in vec(0..3_usize, 0..60),
        ) {
            let (mut outbox, mut collector, mut now) =
                (Outbox::default(), Collector::default(), Instant::now());
            let chunk = |(task, size)| Chunk {
                task,
                channel: Channel::Stdout,
                bytes: vec![0; size].into(),
            };
            let (written, mut arrived): (Vec<_>, _) =
                ((0..).zip(sizes).map(chunk).collect(), Vec::new());
            written.iter().for_each(|chunk| outbox.push(chunk.clone()));
            let mut fates = fates.into_iter();
            for _ in 0..100 {
                while let Some(segment) = outbox.poll_segment(now) {
                    for segment in vec![segment; fates.next().unwrap_or(1)] {
                        if let Some(delivery) = collector.receive(now, NodeId(0), segment) {
                            collector.written(now, delivery.node, delivery.end);
                            arrived.extend(delivery.chunks);
                        }
                    }
                }
                while let Some((_, receipt)) = collector.poll_receipt() {
                    (0..fates.next().unwrap_or(1)).for_each(|_| _ = outbox.handle_receipt(receipt));
                }
                now += RESEND_AFTER;
            }
            prop_assert!(outbox.is_empty());
            prop_assert_eq!(arrived, written);
        }
    }
}
