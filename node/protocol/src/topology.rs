//! A node's individual cores and GPUs. Only the node's keeper needs them, as the replicated state has only
//! their counts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The cores and GPUs of one node, from which its keeper chooses those that each task gets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// The cores that tasks can be given, ordered by socket.
    pub cores: Vec<CpuCore>,
    /// The number of cores that the agent was told to declare, in place of the number that it found.
    pub declared: Option<u32>,
    /// Whether other agents may be giving out the same cores.
    pub is_shared: bool,
    /// Whether the cores come from a description of another machine.
    pub is_foreign: bool,
    /// The GPUs, as their runtime names them.
    pub gpus: Vec<String>,
    /// The hardware threads that are near each GPU, by the GPU's name, as far as they are known.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub gpu_cpus: BTreeMap<String, Vec<u32>>,
    /// Whether the GPU runtime is ROCm.
    pub is_rocm: bool,
    /// Whether the GPU runtime is CUDA. With neither, the GPUs are known only from the configuration.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cuda: bool,
}

/// One physical core.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuCore {
    /// The socket that the core is in.
    pub socket: u32,
    /// The NUMA node that the core is in.
    #[serde(default)]
    pub numa_node: u32,
    /// The kernel's numbers for the core's hardware threads, in ascending order.
    pub threads: Vec<u32>,
}
