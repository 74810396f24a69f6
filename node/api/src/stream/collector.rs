//! The receiving end of many nodes' output: order, acknowledgements and credit.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_sched::NodeId;

use super::{Chunk, Receipt, Segment};

/// How far past its last receipt any node may send without asking.
pub const ALLOWANCE_BYTES: u64 = 4 << 10;
/// How much credit all nodes together may hold.
const BUDGET_BYTES: u64 = 4 << 20;
/// Credit that a node leaves unused this long returns to the budget, as the node may be dead.
const CREDIT_LIFETIME: Duration = Duration::from_secs(2);

/// New output of one node, in order. Pass `node` and `end` to [`Collector::written`] once it is safe.
#[derive(Debug)]
pub struct Delivery {
    /// Whose it is.
    pub node: NodeId,
    /// Where it begins in that node's stream.
    pub offset: u64,
    /// Where it ends.
    pub end: u64,
    /// The output.
    pub chunks: Vec<Chunk>,
}

/// Puts each node's output in order, once, and holds the senders to the pace of the writer.
#[derive(Default)]
pub struct Collector {
    sources: BTreeMap<NodeId, Source>,
    /// Nodes that hold credit, and when they last used it.
    creditors: BTreeMap<NodeId, Instant>,
    /// Nodes that wait for credit, first come first served.
    queue: VecDeque<NodeId>,
    owed_receipts: BTreeSet<NodeId>,
}

#[derive(Default)]
struct Source {
    receipt: Receipt,
    wanted: u64,
    queued: bool,
}

impl Collector {
    /// Says that the first `written` bytes of `node` were written before this collector existed.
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

    /// Takes a segment, and gives what is new in it.
    pub fn receive(&mut self, now: Instant, node: NodeId, segment: Segment) -> Option<Delivery> {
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
        } else {
            self.creditors.entry(node).and_modify(|used| *used = now);
        }
        self.grant(now);
        (!chunks.is_empty()).then_some(Delivery {
            node,
            offset,
            end,
            chunks,
        })
    }

    /// Says that `node`'s output is safe up to `end`.
    pub fn written(&mut self, now: Instant, node: NodeId, end: u64) {
        let receipt = &mut self.sources.entry(node).or_default().receipt;
        receipt.written = receipt.written.max(end);
        receipt.received = receipt.received.max(end);
        self.owed_receipts.insert(node);
        self.grant(now);
    }

    /// The next receipt to send. Call it after every other method until it gives `None`.
    pub fn poll_receipt(&mut self) -> Option<(NodeId, Receipt)> {
        let node = self.owed_receipts.pop_first()?;
        let receipt = &mut self.sources.get_mut(&node)?.receipt;
        let sent = *receipt;
        receipt.gap = false;
        Some((node, sent))
    }

    /// Senders that wait keep asking, so no timer is needed to take back a dead node's credit.
    fn grant(&mut self, now: Instant) {
        let mut held = 0;
        self.creditors.retain(|node, used| {
            let Receipt {
                written,
                received,
                limit,
                ..
            } = self.sources[node].receipt;
            let unused = now >= *used + CREDIT_LIFETIME && written == received;
            let holds = if unused {
                0
            } else {
                limit.saturating_sub(written)
            };
            held += holds;
            holds > 0
        });
        while let Some(&node) = self.queue.front() {
            let source = self.sources.entry(node).or_default();
            let extra = source
                .wanted
                .saturating_sub(source.receipt.limit.max(source.receipt.written));
            if held > 0 && held.saturating_add(extra) > BUDGET_BYTES {
                break;
            }
            held = held.saturating_add(extra);
            source.receipt.limit = source.wanted;
            source.queued = false;
            self.queue.pop_front();
            self.creditors.insert(node, now);
            self.owed_receipts.insert(node);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::stream::Channel;

    const A: NodeId = NodeId(0);
    const B: NodeId = NodeId(1);

    /// One chunk for each byte of a stream whose bytes are their own offsets.
    fn segment(offsets: std::ops::Range<u8>) -> Segment {
        let chunk = |offset| Chunk {
            task: 0,
            channel: Channel::Stdout,
            bytes: vec![offset].into(),
        };
        Segment {
            offset: offsets.start.into(),
            wanted: offsets.end.into(),
            chunks: offsets.map(chunk).collect(),
            ..Segment::default()
        }
    }

    fn request(wanted: u64) -> Segment {
        Segment {
            wanted,
            ..Segment::default()
        }
    }

    fn receipts(collector: &mut Collector) -> BTreeMap<NodeId, Receipt> {
        std::iter::from_fn(|| collector.poll_receipt()).collect()
    }

    #[test]
    fn output_is_acknowledged_only_once_it_is_written() {
        let (mut collector, now) = (Collector::default(), Instant::now());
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
    fn a_gap_is_reported_and_nothing_past_it_delivered() {
        let (mut collector, now) = (Collector::default(), Instant::now());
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
        let (mut collector, now) = (Collector::default(), Instant::now());
        collector.receive(
            now,
            A,
            Segment {
                wanted: BUDGET_BYTES,
                ..segment(0..100)
            },
        );
        // However long the writer takes, credit that is in use does not lapse.
        let later = now + 10 * CREDIT_LIFETIME;
        collector.receive(later, B, request(100));
        let granted = receipts(&mut collector);
        assert_eq!((granted[&A].limit, granted[&B].limit), (BUDGET_BYTES, 0));
        collector.written(later, A, 100);
        assert_eq!(receipts(&mut collector)[&B].limit, 100);
    }

    #[test]
    fn a_dead_nodes_credit_returns_to_the_budget() {
        let (mut collector, now) = (Collector::default(), Instant::now());
        collector.receive(now, A, request(BUDGET_BYTES));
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
            let (mut collector, now) = (Collector::default(), Instant::now());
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
            let (mut collector, now) = (Collector::default(), Instant::now());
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
                prop_assert!(credit <= BUDGET_BYTES);
                served += credit;
                for (node, receipt) in granted {
                    collector.written(now, node, receipt.limit);
                }
            }
            prop_assert_eq!(served, wants.iter().sum::<u64>());
        }
    }
}
