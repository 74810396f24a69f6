//! The description of a node's hardware, as its agent reports it.

use serde::{Deserialize, Serialize};

use crate::Gres;

/// The maximum number of cores of a node. A node reports all its jobs in one frame, and may have a job on
/// each core.
pub const MAX_CORES: u32 = 1 << 14;

/// The operating system's number for a hardware thread must be below this.
pub const MAX_CPUS: u32 = 1 << 15;

/// The resources that an agent finds on its node. [`Profile::new`](crate::Profile::new) applies the site's
/// rules to them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    /// The number of schedulable cores.
    pub cores: u32,
    /// Whether the number of cores was given to the agent, and not detected. No node rule overrides a number
    /// that was given.
    pub is_declared: bool,
    /// The number of hardware threads per core.
    pub threads_per_core: u32,
    /// The memory, in MiB.
    pub memory: u64,
    /// The number of GPUs.
    pub gpus: u32,
    /// The GPUs' model, if it is known.
    pub gpu_model: Option<String>,
    /// In a subinstance: the generic resources that the enclosing job has on this node.
    pub gres: Vec<Gres>,
    /// In a subinstance: the features that the node has in the enclosing job's instance.
    pub features: Vec<String>,
    /// The state takes these from the agent's reports, and not from its request to join. An agent may join
    /// before the instance has a cluster version that stores them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<NodeDetails>,
}

/// What is known of a node only if its instance, agent and keeper all have cluster version 2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeDetails {
    /// The number of sockets that have schedulable cores.
    pub sockets: u32,
    /// The most schedulable cores in one socket.
    pub largest_socket: u32,
    /// The size of the file system for temporary files, in MiB.
    pub tmp: u64,
}
