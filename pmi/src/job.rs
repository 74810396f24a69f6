//! One attempt, as MPI sees it from one node.

use banyan_sched::RankMap;
use serde::{Deserialize, Serialize};

/// See the module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Letters, digits, `-` and `.`. It is the same on all nodes, and no other attempt on a host has it.
    pub name: String,
    /// Which ranks are on which node.
    pub map: RankMap,
    /// The nodes' names in the order of `map`, as a hostlist.
    pub nodelist: String,
    /// This node's place among them, from 0.
    pub position: u32,
}
