//! The fences that the libpmix server asks for. The host passes them to the keeper one at a time.

use std::collections::{BTreeSet, VecDeque};

use banyan_pmi::MpiJob;
use banyan_pmi::pmix::{FromHost, PIECE_BYTES};
use bytes::Bytes;

use crate::upcalls::FenceCall;

/// Queues the fences that libpmix asks for, and collects the result of the one that the keeper is running.
pub struct FenceQueue {
    /// The number of ranks in the job.
    size: u32,
    local_ranks: BTreeSet<u32>,
    /// The unfinished fences in which all ranks take part. Only the first has been sent to the keeper.
    waiting: VecDeque<FenceCall>,
    /// The result of the first fence, as far as it has arrived.
    gathered: Vec<u8>,
}

impl FenceQueue {
    pub fn new(job: &MpiJob) -> Self {
        Self {
            size: job.rank_map.size(),
            local_ranks: job.rank_map.ranks_of(job.position).into_iter().collect(),
            waiting: VecDeque::new(),
            gathered: Vec::new(),
        }
    }

    /// Takes a fence from the server, and returns the messages for the keeper. A fence of only some ranks
    /// ends at once: it succeeds if they are all on this node, and is unsupported otherwise.
    pub fn enter(&mut self, fence: FenceCall) -> Vec<FromHost> {
        if let Some(ranks) = &fence.ranks {
            let ranks: BTreeSet<_> = ranks.iter().copied().collect();
            if !ranks.iter().copied().eq(0..self.size) {
                (fence.finish)(ranks.is_subset(&self.local_ranks).then_some(fence.data));
                return Vec::new();
            }
        }
        self.waiting.push_back(fence);
        match self.waiting.len() {
            1 => self.announce_first(),
            _ => Vec::new(),
        }
    }

    pub fn gather(&mut self, piece: &[u8]) {
        self.gathered.extend_from_slice(piece);
    }

    /// Completes the first fence, and returns the messages that start the next one, if there is one.
    pub fn complete(&mut self) -> Vec<FromHost> {
        let gathered = std::mem::take(&mut self.gathered);
        if let Some(fence) = self.waiting.pop_front() {
            (fence.finish)(Some(gathered));
        }
        self.announce_first()
    }

    fn announce_first(&mut self) -> Vec<FromHost> {
        let Some(fence) = self.waiting.front_mut() else {
            return Vec::new();
        };
        let data = Bytes::from(std::mem::take(&mut fence.data));
        let pieces = data.chunks(PIECE_BYTES).map(|piece| data.slice_ref(piece));
        let pieces = pieces.map(FromHost::Piece);
        pieces.chain([FromHost::Fence]).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use banyan_sched::{Distribution, RankMap};

    use super::*;

    /// The queue of the node that has ranks 0 and 1, in a job of four ranks.
    fn fences() -> FenceQueue {
        FenceQueue::new(&MpiJob {
            name: "job".into(),
            rank_map: RankMap {
                tasks: vec![2, 2],
                distribution: Distribution::Block,
            },
            nodelist: "n[0-1]".into(),
            position: 0,
        })
    }

    fn fence(ranks: Option<&[u32]>, data: &[u8]) -> (FenceCall, Receiver<Option<Vec<u8>>>) {
        let (sender, outcome) = channel();
        let fence = FenceCall {
            ranks: ranks.map(Vec::from),
            data: data.into(),
            finish: Box::new(move |all| sender.send(all).unwrap()),
        };
        (fence, outcome)
    }

    #[test]
    fn a_second_fence_of_the_whole_job_waits_for_the_first() {
        let mut fence_queue = fences();
        let (first, outcome) = fence(None, b"a");
        let (second, later) = fence(Some(&[3, 2, 1, 0]), b"b");
        let said = |data: &'static str| [FromHost::Piece(data.into()), FromHost::Fence];
        assert_eq!(fence_queue.enter(first), said("a"));
        assert_eq!(fence_queue.enter(second), []);
        fence_queue.gather(b"a");
        fence_queue.gather(b"z");
        assert_eq!(fence_queue.complete(), said("b"));
        assert_eq!(outcome.try_recv(), Ok(Some(b"az".into())));
        assert!(later.try_recv().is_err());
    }

    #[test]
    fn a_fence_of_some_ranks_ends_at_once_and_succeeds_only_within_the_node() {
        for (ranks, expected) in [([0, 1], Some(b"a".into())), ([0, 2], None)] {
            let (fence, outcome) = fence(Some(&ranks), b"a");
            assert_eq!(fences().enter(fence), []);
            assert_eq!(outcome.try_recv(), Ok(expected));
        }
    }
}
