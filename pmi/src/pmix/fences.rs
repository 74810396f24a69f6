//! The server's fences, which go to the keeper one at a time.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;

use super::upcalls::Fence;
use super::{FromHost, PIECE_BYTES};
use crate::Job;

pub struct Fences {
    size: u32,
    local: BTreeSet<u32>,
    /// Fences of the whole job. The keeper knows of the first.
    waiting: VecDeque<Fence>,
    gathered: Vec<u8>,
}

impl Fences {
    pub fn new(job: &Job) -> Self {
        Self {
            size: job.map.size(),
            local: job.map.ranks_of(job.position).into_iter().collect(),
            waiting: VecDeque::new(),
            gathered: Vec::new(),
        }
    }

    /// Takes a fence from the server, and gives what to tell the keeper.
    pub fn enter(&mut self, fence: Fence) -> Vec<FromHost> {
        if let Some(ranks) = &fence.ranks {
            let ranks: BTreeSet<_> = ranks.iter().copied().collect();
            if !ranks.iter().copied().eq(0..self.size) {
                (fence.finish)(ranks.is_subset(&self.local).then_some(fence.data));
                return Vec::new();
            }
        }
        self.waiting.push_back(fence);
        match self.waiting.len() {
            1 => self.announce(),
            _ => Vec::new(),
        }
    }

    pub fn gather(&mut self, piece: &[u8]) {
        self.gathered.extend_from_slice(piece);
    }

    /// Ends the first fence, and gives what to tell the keeper of the next.
    pub fn complete(&mut self) -> Vec<FromHost> {
        let gathered = std::mem::take(&mut self.gathered);
        if let Some(fence) = self.waiting.pop_front() {
            (fence.finish)(Some(gathered));
        }
        self.announce()
    }

    fn announce(&mut self) -> Vec<FromHost> {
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

    /// On the node of ranks 0 and 1, out of four.
    fn fences() -> Fences {
        Fences::new(&Job {
            name: "job".into(),
            map: RankMap {
                tasks: vec![2, 2],
                distribution: Distribution::Block,
            },
            nodelist: "n[0-1]".into(),
            position: 0,
        })
    }

    fn fence(ranks: Option<&[u32]>, data: &[u8]) -> (Fence, Receiver<Option<Vec<u8>>>) {
        let (sender, outcome) = channel();
        let fence = Fence {
            ranks: ranks.map(Vec::from),
            data: data.into(),
            finish: Box::new(move |all| sender.send(all).unwrap()),
        };
        (fence, outcome)
    }

    #[test]
    fn a_second_fence_of_the_whole_job_waits_for_the_first() {
        let mut fences = fences();
        let (first, outcome) = fence(None, b"a");
        let (second, later) = fence(Some(&[3, 2, 1, 0]), b"b");
        let said = |data: &'static str| [FromHost::Piece(data.into()), FromHost::Fence];
        assert_eq!(fences.enter(first), said("a"));
        assert_eq!(fences.enter(second), []);
        fences.gather(b"a");
        fences.gather(b"z");
        assert_eq!(fences.complete(), said("b"));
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
