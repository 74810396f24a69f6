//! The sending end of one node's output stream to one sink, with flow control and retransmission.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use banyan_api::stream::{Chunk, FREE_CREDIT_BYTES, Receipt, StreamSegment};

/// While the sink has yet to confirm this many bytes as written, the keeper stops reading the tasks' pipes.
const CAPACITY_BYTES: u64 = 1 << 20;
/// Reading also stops at this many chunks, as each one has an overhead in memory and on the wire.
const CAPACITY_CHUNKS: usize = 4096;
/// A segment, which is one message of consecutive chunks, takes no further chunk once it has this many bytes.
const SEGMENT_BYTES: u64 = 128 << 10;
const RESEND_AFTER: Duration = Duration::from_secs(1);

/// Keeps output until the sink confirms that it is written. Offsets count bytes from the stream's start.
#[derive(Default)]
pub struct SendBuffer {
    /// The unwritten chunks, each with its offset.
    chunks: VecDeque<(u64, Chunk)>,
    /// How many bytes earlier sinks have confirmed. The offsets do not count these.
    pub base: u64,
    /// The offset after the last chunk.
    end: u64,
    /// The offset at which the next segment begins.
    sent: u64,
    /// The value of `end` that the sink was last told.
    announced: u64,
    /// The sink's progress, merged from all its receipts.
    receipt: Receipt,
    /// The offset to which `sent` was last rewound because the sink reported a gap. The sink reports the same
    /// gap for every segment after a lost one, and only the first report should cause a resend.
    rewound_to: Option<u64>,
    resend_at: Option<Instant>,
}

impl SendBuffer {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Whether the current sink was given output, and has written all of it.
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

    /// Returns whether the receipt shows that the sink has written more.
    pub fn handle_receipt(&mut self, receipt: Receipt) -> bool {
        let previous = self.receipt;
        let written = receipt.written.min(self.end).max(previous.written);
        // After a gap, `received` may go down: a sink that took over has less than its predecessor had.
        let received = if receipt.gap {
            receipt.received
        } else {
            receipt.received.max(previous.received)
        };
        let received = received.clamp(written, self.end);
        self.receipt = Receipt {
            written,
            received,
            limit: receipt.limit.max(previous.limit),
            gap: false,
        };
        let written_chunks = self.chunks.partition_point(|(start, _)| *start < written);
        self.chunks.drain(..written_chunks);
        if receipt.gap && self.rewound_to.replace(received) != Some(received) {
            self.sent = received;
        }
        self.sent = self.sent.max(received);
        if self.receipt != previous {
            self.resend_at = None;
        }
        written > previous.written
    }

    /// Starts a new stream for a new sink. The unwritten chunks are renumbered from offset 0.
    pub fn restart(&mut self) {
        let confirmed = self.chunks.front().map_or(self.end, |(offset, _)| *offset);
        let Self { chunks, base, .. } = std::mem::take(self);
        self.base = base + confirmed;
        chunks.into_iter().for_each(|(_, chunk)| self.push(chunk));
    }

    /// Rewinds to what the sink is known to have received. The next poll yields a segment, so that the sink
    /// answers. That segment has no chunks if flow control allows none.
    pub fn resend(&mut self) {
        (self.sent, self.announced) = (self.receipt.received, 0);
        (self.rewound_to, self.resend_at) = (None, None);
    }

    pub fn poll_segment(&mut self, now: Instant) -> Option<StreamSegment> {
        if self.is_empty() {
            self.resend_at = None;
            return None;
        }
        if self.resend_at.is_some_and(|at| at <= now) {
            self.resend();
        }
        self.resend_at.get_or_insert(now + RESEND_AFTER);
        let (offset, receipt) = (self.sent, self.receipt);
        let limit = receipt.limit.max(receipt.written + FREE_CREDIT_BYTES);
        let first_unsent = self.chunks.partition_point(|(start, _)| *start < offset);
        let mut chunks = Vec::new();
        for (start, chunk) in self.chunks.range(first_unsent..) {
            let end = start + chunk.bytes.len() as u64;
            if end > limit || start - offset >= SEGMENT_BYTES {
                break;
            }
            chunks.push(chunk.clone());
            self.sent = end;
        }
        let has_unannounced = std::mem::replace(&mut self.announced, self.end) < self.end;
        (has_unannounced || !chunks.is_empty()).then_some(StreamSegment {
            offset,
            chunks,
            wanted: self.end,
            ..StreamSegment::default()
        })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.resend_at
    }
}

#[cfg(test)]
mod tests {
    use banyan_api::stream::{OutputChannel, OutputCollector};
    use banyan_base::NodeId;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Each number in `copies` says how many times one message arrives.
        #[test]
        fn output_arrives_once_and_in_order_whatever_is_lost_or_repeated(
            sizes in vec(prop_oneof![1..50_usize, 1..100_000_usize], 1..20),
            copies in vec(0..3_usize, 0..60),
        ) {
            let (mut send_buffer, mut collector, mut now) =
                (SendBuffer::default(), OutputCollector::default(), Instant::now());
            let chunk = |(task, size)| Chunk {
                task,
                channel: OutputChannel::Stdout,
                bytes: vec![0; size].into(),
            };
            let (written, mut arrived): (Vec<_>, _) =
                ((0..).zip(sizes).map(chunk).collect(), Vec::new());
            written.iter().for_each(|chunk| send_buffer.push(chunk.clone()));
            let mut copies = copies.into_iter();
            for _ in 0..100 {
                while let Some(segment) = send_buffer.poll_segment(now) {
                    for segment in vec![segment; copies.next().unwrap_or(1)] {
                        if let Some(delivery) = collector.receive(now, NodeId(0), segment) {
                            collector.written(now, delivery.node, delivery.end);
                            arrived.extend(delivery.chunks);
                        }
                    }
                }
                while let Some((_, receipt)) = collector.poll_receipt() {
                    (0..copies.next().unwrap_or(1)).for_each(|_| _ = send_buffer.handle_receipt(receipt));
                }
                now += RESEND_AFTER;
            }
            prop_assert!(send_buffer.is_empty());
            prop_assert_eq!(arrived, written);
        }
    }
}
