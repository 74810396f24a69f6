//! The receiving end of many nodes' output streams: ordering, acknowledgements and flow control.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_base::NodeId;

use super::{Chunk, Receipt, StreamSegment};

/// How many bytes past its last receipt a node may send without asking for credit, which is the receiver's
/// permission to send up to some offset.
pub const FREE_CREDIT_BYTES: u64 = 4 << 10;
/// How much credit all nodes together may hold.
const TOTAL_CREDIT_BYTES: u64 = 4 << 20;
/// Credit that a node leaves unused this long is taken back, as the node may be dead.
const CREDIT_LIFETIME: Duration = Duration::from_secs(2);

/// New output from one node, in order. Once it is written, pass `node` and `end` to
/// [`OutputCollector::written`].
#[derive(Debug)]
pub struct Delivery {
    /// The node that sent the output.
    pub node: NodeId,
    /// The offset in the node's stream at which the output begins.
    pub offset: u64,
    /// The offset at which the output ends.
    pub end: u64,
    /// The output.
    pub chunks: Vec<Chunk>,
}

/// Delivers each node's output once and in order, and slows the senders to the pace at which the caller
/// writes that output.
///
/// Pass each incoming segment to [`Self::receive`], write the [`Delivery`] that it returns, and then call
/// [`Self::written`]. After each call, send the receipts from [`Self::poll_receipt`] to their nodes.
#[derive(Default)]
pub struct OutputCollector {
    sources: BTreeMap<NodeId, Source>,
    /// Nodes that hold credit, and when they last used it.
    credit_used_at: BTreeMap<NodeId, Instant>,
    /// Nodes that wait for credit, first come first served.
    queue: VecDeque<NodeId>,
    owed_receipts: BTreeSet<NodeId>,
}

/// The state of one node's stream.
#[derive(Default)]
struct Source {
    receipt: Receipt,
    /// The offset up to which the node has asked for credit.
    wanted: u64,
    /// Whether the node is in the queue for credit.
    queued: bool,
}

impl OutputCollector {
    /// Records that the first `written` bytes from `node` were written before this collector existed.
    pub fn resume(&mut self, node: NodeId, written: u64) {
        let receipt = Receipt {
            written,
            received: written,
            limit: written,
            gap: false,
        };
        self.sources.entry(node).or_insert(Source {
            receipt,
            ..Source::default()
        });
    }

    /// Handles a segment from `node`, and returns the chunks in it that come next in the stream, if any.
    pub fn receive(
        &mut self,
        now: Instant,
        node: NodeId,
        segment: StreamSegment,
    ) -> Option<Delivery> {
        let source = self.sources.entry(node).or_default();
        let offset = source.receipt.received;
        let mut position = segment.offset;
        let mut chunks = segment.chunks;
        chunks.retain(|chunk| {
            let is_next = position == source.receipt.received;
            position = position.saturating_add(chunk.bytes.len() as u64);
            if is_next {
                source.receipt.received = position;
            }
            is_next
        });
        source.receipt.gap = segment.offset > offset;
        source.wanted = source.wanted.max(segment.wanted);
        let end = source.receipt.received;
        if source.wanted > source.receipt.limit.max(end) && !source.queued {
            source.queued = true;
            self.queue.push_back(node);
        }
        if chunks.is_empty() {
            self.owed_receipts.insert(node);
        } else if let Some(used) = self.credit_used_at.get_mut(&node) {
            *used = now;
        }
        self.grant_credit(now);
        (!chunks.is_empty()).then_some(Delivery {
            node,
            offset,
            end,
            chunks,
        })
    }

    /// Records that `node`'s output has been written up to the offset `end`.
    pub fn written(&mut self, now: Instant, node: NodeId, end: u64) {
        let receipt = &mut self.sources.entry(node).or_default().receipt;
        receipt.written = receipt.written.max(end);
        receipt.received = receipt.received.max(end);
        self.owed_receipts.insert(node);
        self.grant_credit(now);
    }

    /// How many bytes the nodes have announced that have not arrived.
    pub fn missing_bytes(&self) -> u64 {
        let missing = |source: &Source| source.wanted.saturating_sub(source.receipt.received);
        self.sources
            .values()
            .map(missing)
            .fold(0, u64::saturating_add)
    }

    /// The next receipt to send. Call it after every other method until it gives `None`.
    pub fn poll_receipt(&mut self) -> Option<(NodeId, Receipt)> {
        let node = self.owed_receipts.pop_first()?;
        let receipt = &mut self.sources.get_mut(&node)?.receipt;
        let sent = *receipt;
        receipt.gap = false;
        Some((node, sent))
    }

    /// Takes back expired credit, and grants credit to waiting nodes up to a total of `TOTAL_CREDIT_BYTES`.
    /// Waiting nodes keep asking for credit, and each request calls this function, so no timer is needed to
    /// take back a dead node's credit.
    fn grant_credit(&mut self, now: Instant) {
        let mut total_credit = 0;
        self.credit_used_at.retain(|node, used| {
            let receipt = self.sources[node].receipt;
            if now >= *used + CREDIT_LIFETIME && receipt.written == receipt.received {
                return false;
            }
            let credit = receipt.limit.saturating_sub(receipt.written);
            total_credit += credit;
            credit > 0
        });
        while let Some(&node) = self.queue.front() {
            let source = self.sources.entry(node).or_default();
            let granted = source.receipt.limit.max(source.receipt.written);
            let extra = source.wanted.saturating_sub(granted);
            if total_credit > 0 && total_credit.saturating_add(extra) > TOTAL_CREDIT_BYTES {
                break;
            }
            total_credit = total_credit.saturating_add(extra);
            source.receipt.limit = source.wanted;
            source.queued = false;
            self.queue.pop_front();
            self.credit_used_at.insert(node, now);
            self.owed_receipts.insert(node);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::stream::OutputChannel;

    const A: NodeId = NodeId(0);
    const B: NodeId = NodeId(1);

    /// One chunk for each byte of a stream whose bytes are their own offsets.
    fn segment(offsets: std::ops::Range<u8>) -> StreamSegment {
        let chunk = |offset| Chunk {
            task: 0,
            channel: OutputChannel::Stdout,
            bytes: vec![offset].into(),
        };
        StreamSegment {
            offset: offsets.start.into(),
            wanted: offsets.end.into(),
            chunks: offsets.map(chunk).collect(),
            ..StreamSegment::default()
        }
    }

    fn request(wanted: u64) -> StreamSegment {
        StreamSegment {
            wanted,
            ..StreamSegment::default()
        }
    }

    fn receipts(collector: &mut OutputCollector) -> BTreeMap<NodeId, Receipt> {
        std::iter::from_fn(|| collector.poll_receipt()).collect()
    }

    #[test]
    fn output_is_acknowledged_only_once_it_is_written() {
        let (mut collector, now) = (OutputCollector::default(), Instant::now());
        let delivery = collector.receive(now, A, segment(0..3)).unwrap();
        assert!(collector.receive(now, A, segment(0..3)).is_none());
        assert_eq!(
            receipts(&mut collector)[&A],
            Receipt {
                received: 3,
                ..Receipt::default()
            }
        );
        collector.written(now, A, delivery.end);
        assert_eq!(receipts(&mut collector)[&A].written, 3);
    }

    #[test]
    fn announced_output_is_missing_until_it_arrives() {
        let (mut collector, now) = (OutputCollector::default(), Instant::now());
        collector.receive(now, A, request(5));
        collector.receive(now, A, segment(0..3));
        assert_eq!(collector.missing_bytes(), 2);
        collector.receive(now, A, segment(3..5));
        assert_eq!(collector.missing_bytes(), 0);
    }

    #[test]
    fn a_gap_is_reported_and_nothing_past_it_delivered() {
        let (mut collector, now) = (OutputCollector::default(), Instant::now());
        collector.resume(A, 2);
        assert!(collector.receive(now, A, segment(4..6)).is_none());
        let receipt = receipts(&mut collector)[&A];
        assert!(receipt.gap && receipt.received == 2);
        let delivery = collector.receive(now, A, segment(0..6)).unwrap();
        assert_eq!(
            (delivery.offset, delivery.chunks),
            (2, segment(2..6).chunks)
        );
    }

    #[test]
    fn credit_waits_for_the_writer() {
        let (mut collector, now) = (OutputCollector::default(), Instant::now());
        collector.receive(
            now,
            A,
            StreamSegment {
                wanted: TOTAL_CREDIT_BYTES,
                ..segment(0..100)
            },
        );
        // However long the writer takes, credit that is in use does not lapse.
        let later = now + 10 * CREDIT_LIFETIME;
        collector.receive(later, B, request(100));
        let granted = receipts(&mut collector);
        assert_eq!(
            (granted[&A].limit, granted[&B].limit),
            (TOTAL_CREDIT_BYTES, 0)
        );
        collector.written(later, A, 100);
        assert_eq!(receipts(&mut collector)[&B].limit, 100);
    }

    #[test]
    fn a_dead_nodes_credit_returns_to_the_budget() {
        let (mut collector, now) = (OutputCollector::default(), Instant::now());
        collector.receive(now, A, request(TOTAL_CREDIT_BYTES));
        collector.receive(now, B, request(100));
        assert_eq!(receipts(&mut collector)[&B].limit, 0);
        collector.receive(now + CREDIT_LIFETIME, B, request(100));
        assert_eq!(receipts(&mut collector)[&B].limit, 100);
    }

    proptest! {
        #[test]
        fn segments_in_any_order_give_each_stream_once(
            sent in vec((0..3u32, 0..20u8, 0..8u8), 0..60),
        ) {
            let (mut collector, now) = (OutputCollector::default(), Instant::now());
            let mut streams = vec![Vec::new(); 3];
            let last_tries = (0..3).map(|node| (node, 0, 30));
            for (node, start, length) in sent.into_iter().chain(last_tries) {
                if let Some(delivery) =
                    collector.receive(now, NodeId(node), segment(start..start + length))
                {
                    let stream = &mut streams[node as usize];
                    prop_assert_eq!(delivery.offset, stream.len() as u64);
                    stream.extend(delivery.chunks);
                    prop_assert_eq!(delivery.end, stream.len() as u64);
                }
            }
            prop_assert_eq!(streams, vec![segment(0..30).chunks; 3]);
        }

        #[test]
        fn credit_stays_within_the_budget_and_reaches_everyone(wants in vec(1..1u64 << 20, 1..40)) {
            let (mut collector, now) = (OutputCollector::default(), Instant::now());
            for (node, &wanted) in wants.iter().enumerate() {
                collector.receive(now, NodeId(node as u32), request(wanted));
            }
            let mut served = 0;
            for _ in &wants {
                let granted = receipts(&mut collector);
                let credit: u64 = granted
                    .values()
                    .map(|receipt| receipt.limit - receipt.written)
                    .sum();
                prop_assert!(credit <= TOTAL_CREDIT_BYTES);
                served += credit;
                for (node, receipt) in granted {
                    collector.written(now, node, receipt.limit);
                }
            }
            prop_assert_eq!(served, wants.iter().sum::<u64>());
        }
    }
}
