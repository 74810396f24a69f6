//! The value of `PMI_process_mapping`, from which MPI learns which ranks share a node.

use std::fmt::Write;

use banyan_sched::{Distribution, RankMap};

use crate::wire::MAX_VALUE_BYTES;

/// `None` if it is too long for a value. MPI then compares host names, but would be misled by a part.
pub fn process_mapping(map: &RankMap) -> Option<String> {
    spelt_out(map)
        .or_else(|| is_round_robin(map).then(|| format!("(vector,(0,{},1))", map.nodes())))
}

/// Whether one round says it all, as MPI repeats a map until all ranks are placed.
fn is_round_robin(map: &RankMap) -> bool {
    let is_even =
        map.tasks.is_sorted_by(|a, b| a >= b) && map.tasks.iter().all(|it| it + 1 >= map.tasks[0]);
    map.distribution == Distribution::Cyclic && is_even
}

fn spelt_out(map: &RankMap) -> Option<String> {
    let mut text = String::from("(vector");
    for it in map.stretches() {
        write!(text, ",({},{},{})", it.first, it.nodes, it.tasks).ok()?;
        // The last bracket and a C string's NUL must fit too.
        if text.len() + 2 > MAX_VALUE_BYTES {
            return None;
        }
    }
    Some(text + ")")
}

#[cfg(test)]
mod tests {
    use banyan_sched::Distribution::{self, Block, Cyclic};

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
        for tasks in [[128, 127, 128], [129, 128, 127]] {
            assert_eq!(mapping(&tasks, Cyclic), None);
        }
    }
}
