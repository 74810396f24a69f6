//! Which ranks run on which of a job's nodes.

use std::iter::repeat_n;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

/// How ranks are assigned to nodes. In every distribution the first node has rank 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// Each node's ranks follow those of the previous node.
    #[default]
    Block,
    /// Round-robin, one rank at a time, skipping nodes that already have all their tasks.
    Cyclic,
    /// Like `Cyclic`, but this many ranks at a time.
    Plane(NonZeroU32),
    /// The position of each rank's node.
    Arbitrary(Vec<u32>),
}

impl Distribution {
    /// How many ranks a node gets in each round. `None` for `Arbitrary`, which has no rounds.
    pub fn ranks_per_round(&self) -> Option<u32> {
        match self {
            Self::Block => Some(u32::MAX),
            Self::Cyclic => Some(1),
            Self::Plane(size) => Some(size.get()),
            Self::Arbitrary(_) => None,
        }
    }
}

/// `tasks` consecutive ranks on each of `nodes` consecutive nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankBlock {
    /// The position of the first node.
    pub first: u32,
    /// The number of nodes.
    pub nodes: u32,
    /// The number of ranks on each node.
    pub tasks: u32,
}

/// Maps the ranks of an attempt to its nodes. A node is identified by its position in the layout, from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankMap {
    /// How many tasks each node has.
    pub tasks: Vec<u32>,
    /// How ranks are assigned to the nodes.
    pub distribution: Distribution,
}

impl RankMap {
    /// Creates a map. An `Arbitrary` distribution that does not match `tasks`, as after a change of the job's
    /// size, falls back to `Block`.
    pub fn new(tasks: Vec<u32>, distribution: &Distribution) -> Self {
        let distribution = match distribution {
            Distribution::Arbitrary(positions) if !matches_task_counts(positions, &tasks) => {
                Distribution::Block
            }
            fitting => fitting.clone(),
        };
        Self {
            tasks,
            distribution,
        }
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.tasks.iter().copied().fold(0, u32::saturating_add)
    }

    /// How many nodes there are.
    pub fn nodes(&self) -> u32 {
        self.tasks.len() as u32
    }

    /// The ranks on one node, ascending.
    pub fn ranks_of(&self, position: u32) -> Vec<u32> {
        let (mut ranks, mut next) = (Vec::new(), 0);
        for block in self.blocks() {
            if (block.first..block.first + block.nodes).contains(&position) {
                let start = next + (position - block.first) * block.tasks;
                ranks.extend(start..start + block.tasks);
            }
            next += block.nodes * block.tasks;
        }
        ranks
    }

    /// The position of each rank's node.
    pub fn positions(&self) -> impl Iterator<Item = u32> {
        self.blocks().flat_map(|block| {
            (block.first..block.first + block.nodes)
                .flat_map(move |node| repeat_n(node, block.tasks as usize))
        })
    }

    /// All ranks in ascending order, grouped into blocks.
    pub fn blocks(&self) -> Box<dyn Iterator<Item = RankBlock> + '_> {
        match &self.distribution {
            Distribution::Arbitrary(positions) => Box::new(listed_blocks(positions)),
            other => Box::new(self.round_robin_blocks(other.ranks_per_round().unwrap_or(u32::MAX))),
        }
    }

    fn round_robin_blocks(&self, per_round: u32) -> impl Iterator<Item = RankBlock> {
        let max_tasks = self.tasks.iter().copied().max().unwrap_or(0);
        (0..max_tasks.div_ceil(per_round)).flat_map(move |round| {
            let in_round = move |tasks: u32| tasks.saturating_sub(round * per_round).min(per_round);
            let is_alike = move |&a: &u32, &b: &u32| in_round(a) == in_round(b);
            let runs = self.tasks.chunk_by(is_alike);
            let blocks = runs.scan(0, move |next, run| {
                let (nodes, tasks) = (run.len() as u32, in_round(run[0]));
                let first = std::mem::replace(next, *next + nodes);
                Some(RankBlock {
                    first,
                    nodes,
                    tasks,
                })
            });
            blocks.filter(|rank_block| rank_block.tasks > 0)
        })
    }
}

fn listed_blocks(positions: &[u32]) -> impl Iterator<Item = RankBlock> {
    let runs = positions.chunk_by(u32::eq);
    let mut runs = runs.map(|run| (run[0], run.len() as u32)).peekable();
    std::iter::from_fn(move || {
        let ((first, tasks), mut nodes) = (runs.next()?, 1);
        while runs.next_if_eq(&(first + nodes, tasks)).is_some() {
            nodes += 1;
        }
        Some(RankBlock {
            first,
            nodes,
            tasks,
        })
    })
}

/// Whether `positions` names each node as often as it has tasks.
fn matches_task_counts(positions: &[u32], tasks: &[u32]) -> bool {
    let mut counts = vec![0; tasks.len()];
    for &position in positions {
        match counts.get_mut(position as usize) {
            Some(count) => *count += 1,
            None => return false,
        }
    }
    counts == tasks
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn check(map: &RankMap, positions: &[u32]) {
        assert_eq!(Vec::from_iter(map.positions()), positions);
        for node in 0..map.nodes() {
            let ranks = (0..map.size()).filter(|&rank| positions[rank as usize] == node);
            assert_eq!(map.ranks_of(node), Vec::from_iter(ranks));
        }
    }

    #[test]
    fn a_list_that_does_not_fit_the_nodes_falls_back_to_blocks() {
        for positions in [vec![0, 1], vec![0, 1, 1], vec![0, 2, 0]] {
            let map = RankMap::new(vec![2, 1], &Distribution::Arbitrary(positions));
            check(&map, &[0, 0, 1]);
        }
    }

    proptest! {
        #[test]
        fn ranks_are_distributed_round_by_round(tasks in vec(1..7_u32, 1..7), kind in 0..5_u32) {
            let (distribution, per_round) = match NonZeroU32::new(kind) {
                None => (Distribution::Block, 7),
                Some(NonZeroU32::MIN) => (Distribution::Cyclic, 1),
                Some(size) => (Distribution::Plane(size), kind),
            };
            let (mut left, mut positions) = (tasks.clone(), Vec::new());
            for position in (0..tasks.len()).cycle().take(7 * tasks.len()) {
                let count = left[position].min(per_round);
                left[position] -= count;
                positions.extend(repeat_n(position as u32, count as usize));
            }
            check(&RankMap::new(tasks, &distribution), &positions);
        }

        #[test]
        fn listed_ranks_are_where_the_list_says(positions in vec(0..4_u32, 1..20)) {
            let count = |node| positions.iter().filter(|&&listed_node| listed_node == node).count() as u32;
            let listed = Distribution::Arbitrary(positions.clone());
            check(&RankMap::new((0..4).map(count).collect(), &listed), &positions);
        }
    }
}
