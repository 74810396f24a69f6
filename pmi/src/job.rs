//! The description of an attempt that the PMI and PMIx servers need.

use banyan_sched::RankMap;
use serde::{Deserialize, Serialize};

/// One attempt as MPI sees it from one node: its name, its ranks and its nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MpiJob {
    /// The attempt's name, made of letters, digits, `-` and `.`. It is the same on all nodes, and no other
    /// attempt on the same machine has this name.
    pub name: String,
    /// Which ranks are on which node.
    #[serde(rename = "map")]
    pub rank_map: RankMap,
    /// The nodes' names as a hostlist, in the order of `rank_map`.
    pub nodelist: String,
    /// This node's index in `nodelist`, from 0.
    pub position: u32,
}
