//! The value of `PMI_process_mapping`, from which MPI learns which ranks share a node.

use std::fmt::Write;

use banyan_sched::RankMap;

use crate::wire::MAX_VALUE_BYTES;

/// The mapping, or `None` if it is too long for a PMI value. Without a mapping, MPI compares host names
/// instead. A truncated mapping would mislead MPI.
pub fn process_mapping(map: &RankMap) -> Option<String> {
    full_mapping(map).or_else(|| repeating_mapping(map))
}

/// Describes only the first round of ranks over the nodes, if all later rounds repeat it. That is enough,
/// because MPI repeats a mapping until all ranks are placed.
fn repeating_mapping(map: &RankMap) -> Option<String> {
    let (ranks_per_round, nodes) = (map.distribution.ranks_per_round()?, map.nodes());
    let is_regular = (0..)
        .zip(map.positions())
        .all(|(rank, position)| position == rank / ranks_per_round % nodes);
    is_regular.then(|| format!("(vector,(0,{nodes},{ranks_per_round}))"))
}

/// Lists every block as `(first node, node count, ranks per node)`, such as `(vector,(0,2,3),(2,1,1))`.
fn full_mapping(map: &RankMap) -> Option<String> {
    let mut text = String::from("(vector");
    for block in map.blocks() {
        write!(text, ",({},{},{})", block.first, block.nodes, block.tasks).ok()?;
        // The last bracket and a C string's NUL must fit too.
        if text.len() + 2 > MAX_VALUE_BYTES {
            return None;
        }
    }
    Some(text + ")")
}

#[cfg(test)]
mod tests {
    use banyan_sched::Distribution::{self, Arbitrary, Block, Cyclic, Plane};

    use super::*;

    fn mapping(tasks: &[u32], distribution: Distribution) -> Option<String> {
        let tasks = tasks.into();
        process_mapping(&RankMap {
            tasks,
            distribution,
        })
    }

    #[test]
    fn every_rank_is_placed() {
        let cases = [
            (&[2, 2, 2][..], Block, "(vector,(0,3,2))"),
            (&[3, 3, 1, 2], Block, "(vector,(0,2,3),(2,1,1),(3,1,2))"),
            (&[2, 2], Cyclic, "(vector,(0,2,1),(0,2,1))"),
            (&[2, 1, 2], Cyclic, "(vector,(0,3,1),(0,1,1),(2,1,1))"),
            (
                &[3, 3],
                Plane(2.try_into().unwrap()),
                "(vector,(0,2,2),(0,2,1))",
            ),
            (
                &[2, 1, 2],
                Arbitrary(vec![0, 1, 2, 2, 0]),
                "(vector,(0,2,1),(2,1,2),(0,1,1))",
            ),
        ];
        for (tasks, distribution, expected) in cases {
            assert_eq!(mapping(tasks, distribution).unwrap(), expected);
        }
    }

    #[test]
    fn a_map_that_does_not_fit_is_one_round_or_else_left_out() {
        assert_eq!(mapping(&[126; 4], Cyclic).unwrap().len(), 1016);
        let round = mapping(&[128, 128, 127], Cyclic);
        assert_eq!(round.unwrap(), "(vector,(0,3,1))");
        let round = mapping(&[400, 399], Plane(2.try_into().unwrap()));
        assert_eq!(round.unwrap(), "(vector,(0,2,2))");
        for tasks in [[128, 127, 128], [129, 128, 127]] {
            assert_eq!(mapping(&tasks, Cyclic), None);
        }
    }
}
