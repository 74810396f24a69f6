//! The value of `PMI_process_mapping`, from which MPI learns which ranks share a node.

use std::fmt::Write;

use banyan_sched::RankMap;

use crate::wire::MAX_VALUE_BYTES;

/// `None` if it is too long for a value. MPI then compares host names, but would be misled by a part.
pub fn process_mapping(map: &RankMap) -> Option<String> {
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
    fn a_map_that_does_not_fit_is_left_out() {
        assert_eq!(mapping(&[126; 4], Cyclic).unwrap().len(), 1016);
        assert_eq!(mapping(&[128; 4], Cyclic), None);
    }
}
