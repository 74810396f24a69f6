//! A node's cores and GPUs one by one. Only its keeper needs these: the log just counts them.

use serde::{Deserialize, Serialize};

/// See the module.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// The cores that tasks are given, socket by socket.
    pub cores: Vec<Core>,
    /// How many cores the agent was told to declare in their place.
    pub declared: Option<u32>,
    /// Whether other agents may be giving out the same cores.
    pub is_shared: bool,
    /// Whether the cores are from a description of some other machine.
    pub is_foreign: bool,
    /// The GPUs, as their runtime names them.
    pub gpus: Vec<String>,
    /// Whether that runtime is AMD's.
    pub is_rocm: bool,
    /// Whether it is NVIDIA's. With neither, the node's GPUs are known only from the configuration.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_cuda: bool,
}

/// One of [`Topology::cores`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Core {
    /// Its socket.
    pub socket: u32,
    /// The system's numbers for its hardware threads, ascending.
    pub threads: Vec<u32>,
}
