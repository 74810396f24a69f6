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
        let receipt = Receipt { written, received: written, limit: written, gap: false };
        self.sources.entry(node).or_insert(Source { receipt, ..Source::default() });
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
        (!chunks.is_empty()).then_some(Delivery { node, offset, end, chunks })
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
            let Receipt { written, received, limit, .. } = self.sources[node].receipt;
            let unused = now >= *used + CREDIT_LIFETIME && written == received;
            let holds = if unused { 0 } else { limit.saturating_sub(written) };
            held += holds;
            holds > 0
        });
        while let Some(&node) = self.queue.front() {
            let source = self.sources.entry(node).or_default();
            let extra = source.wanted.saturating_sub(source.receipt.limit.max(source.receipt.written));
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
