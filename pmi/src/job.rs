//! The description of an attempt that the PMI and PMIx servers need.

use banyan_sched::{Environment, JobId, RankMap};
use serde::{Deserialize, Serialize};

/// One attempt as MPI sees it from one node: its name, its ranks and its nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MpiJob {
    /// The attempt's name, made of letters, digits, `-`, `.` and `@`. It is the same on all nodes, and no other
    /// attempt has this name.
    pub name: String,
    /// Which ranks are on which node.
    #[serde(rename = "map")]
    pub rank_map: RankMap,
    /// The nodes' names as a hostlist, in the order of `rank_map`.
    pub nodelist: String,
    /// This node's index in `nodelist`, from 0.
    pub position: u32,
    /// The ranks on this node, in ascending order.
    pub tasks: Vec<LocalTask>,
    /// How many different programs the ranks run.
    pub program_count: u32,
    /// `MPI_UNIVERSE_SIZE`: how many ranks the job and those that it spawns can have together.
    pub universe_size: u32,
    /// The PMI keys and values that the job's parent has left for it.
    pub parent_values: Environment,
    /// Whether the job and its library both ask to go on after a rank is lost.
    pub tolerates_losses: bool,
    /// Whether any node's keeper is of release 0.1, and so takes part only in fences of the whole job.
    pub has_old_keepers: bool,
}

/// One rank on this node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LocalTask {
    /// Its rank in the job.
    pub rank: u32,
    /// `MPI_APPNUM`.
    pub program: u32,
    /// Where it runs, if it is bound.
    pub locality: Option<Locality>,
}

/// The parts of a node that a task is bound to, each as ascending numbers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Locality {
    /// Its sockets.
    pub sockets: Vec<u32>,
    /// Its NUMA nodes.
    pub numa_nodes: Vec<u32>,
    /// Its cores, each by the number of its first hardware thread.
    pub cores: Vec<u32>,
    /// Its hardware threads.
    pub threads: Vec<u32>,
}

impl MpiJob {
    /// A job of one program, whose tasks are not bound.
    pub fn new(name: String, rank_map: RankMap, nodelist: String, position: u32) -> Self {
        let task = |rank| LocalTask {
            rank,
            program: 0,
            locality: None,
        };
        Self {
            name,
            tasks: rank_map.ranks_of(position).into_iter().map(task).collect(),
            universe_size: rank_map.size(),
            rank_map,
            nodelist,
            position,
            program_count: 1,
            parent_values: Vec::new(),
            tolerates_losses: false,
            has_old_keepers: false,
        }
    }

    /// The name of the job's first ancestor, which is its own unless it was spawned.
    pub fn family(&self) -> &str {
        self.name.split('@').next().unwrap_or_default()
    }

    /// The name of a spawned job. Open MPI 5 tells jobs apart by a 16-bit hash of the text before the `@`, and
    /// by 16 bits of the number after it. So within a family, names of this form do not collide.
    pub fn spawned_name(family: &str, job: JobId) -> String {
        // The number 0 would be the ancestor's, and 65,535 stands for any job.
        format!(
            "{family}@{}",
            job.0 + u64::from(matches!(job.0 as u16, 0 | u16::MAX)) * 0x8000
        )
    }

    /// The number of the program of a local rank.
    pub fn program_of(&self, rank: u32) -> u32 {
        let found = self.tasks.binary_search_by_key(&rank, |task| task.rank);
        found.map_or(0, |index| self.tasks[index].program)
    }
}
