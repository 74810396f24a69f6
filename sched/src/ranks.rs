//! Which ranks run on which of a job's nodes.

use serde::{Deserialize, Serialize};

/// How ranks are dealt to nodes. Either way the first node has rank 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// Each node's ranks follow those of the node before.
    #[default]
    Block,
    /// In turn, passing over nodes that have all their tasks.
    Cyclic,
}

/// `tasks` consecutive ranks on each of `nodes` consecutive nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    /// The position of the first node.
    pub first: u32,
    /// How many nodes.
    pub nodes: u32,
    /// How many ranks on each.
    pub tasks: u32,
}

/// The ranks of an attempt. Its nodes are known by their positions, from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankMap {
    /// How many tasks each node has.
    pub tasks: Vec<u32>,
    /// How ranks are dealt to them.
    pub distribution: Distribution,
}

impl RankMap {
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
        for it in self.stretches() {
            if (it.first..it.first + it.nodes).contains(&position) {
                let start = next + (position - it.first) * it.tasks;
                ranks.extend(start..start + it.tasks);
            }
            next += it.nodes * it.tasks;
        }
        ranks
    }

    /// All ranks, in order.
    pub fn stretches(&self) -> impl Iterator<Item = Stretch> {
        let rounds = match self.distribution {
            Distribution::Block => 1,
            Distribution::Cyclic => self.tasks.iter().copied().max().unwrap_or(0),
        };
        (0..rounds).flat_map(move |round| {
            let dealt = move |tasks: u32| match self.distribution {
                Distribution::Block => tasks,
                Distribution::Cyclic => u32::from(tasks > round),
            };
            let runs = self.tasks.chunk_by(move |&a, &b| dealt(a) == dealt(b));
            let stretches = runs.scan(0, move |next, run| {
                let (nodes, tasks) = (run.len() as u32, dealt(run[0]));
                let first = std::mem::replace(next, *next + nodes);
                Some(Stretch {
                    first,
                    nodes,
                    tasks,
                })
            });
            stretches.filter(|stretch| stretch.tasks > 0)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ranks_are_dealt_one_by_one(tasks in vec(1..5_u32, 1..7), is_cyclic: bool) {
            let mut hands = vec![Vec::new(); tasks.len()];
            let mut at = 0;
            for rank in 0..tasks.iter().sum() {
                while hands[at].len() == tasks[at] as usize {
                    at = (at + 1) % tasks.len();
                }
                hands[at].push(rank);
                at = (at + usize::from(is_cyclic)) % tasks.len();
            }
            let distribution = if is_cyclic { Distribution::Cyclic } else { Distribution::Block };
            let map = RankMap { tasks, distribution };
            prop_assert_eq!(Vec::from_iter((0..map.nodes()).map(|at| map.ranks_of(at))), hands);
        }
    }
}
