//! The parts of a resource request that few jobs use, and the arrangement of a job's tasks within a node.

use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ResourceAmounts;
use crate::sparse::SharedDefault;

/// The most entries in a list of node counts, or in a list that binds tasks to GPUs or NUMA nodes.
pub const MAX_LIST_ENTRIES: usize = 1024;
/// The most tasks that an overcommitted job has on one node, as in Slurm.
pub const MAX_OVERCOMMITTED_TASKS: u32 = 512;

/// The parts of a [`ResourceRequest`](crate::ResourceRequest) that exist from cluster version 2 on. A job that sets any of them runs
/// only on nodes that have [`NodeDetails`](crate::NodeDetails), so no older keeper or instance can ignore
/// them.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Refinements {
    /// If not empty: the only node counts that a job with a range of nodes may have, ascending.
    pub node_counts: Vec<u32>,
    /// Use only nodes with at least this many sockets.
    pub min_sockets: Option<u32>,
    /// Use only nodes with at least this many cores in each socket.
    pub min_cores_per_socket: Option<u32>,
    /// Use only nodes whose file system for temporary files has at least this many MiB.
    pub min_tmp: Option<u64>,
    /// The job gets at least this many CPUs on each node.
    pub min_cpus: Option<u32>,
    /// The job gets at least this many CPUs for each of its GPUs.
    pub cpus_per_gpu: Option<u32>,
    /// The MiB of memory for each GPU. It applies only to a job that has GPUs and asks for no other amount.
    pub memory_per_gpu: Option<u64>,
    /// The most tasks on one core.
    pub tasks_per_core: Option<u32>,
    /// The most tasks on one socket. A task that spans sockets counts toward each by its share of CPUs there.
    pub tasks_per_socket: Option<u32>,
    /// The most tasks for each GPU of a node. With GPUs for the whole job, it is the exact number.
    pub tasks_per_gpu: Option<u32>,
    /// If not `None`, admission sets [`threads_per_core`](crate::ResourceRequest::threads_per_core) to the number of threads that
    /// every core of the job's partitions has, but to no more than this.
    pub max_threads_per_core: Option<u32>,
    /// Whether the job gets the CPUs of only one task on each node, however many tasks it has there.
    pub overcommits: bool,
    /// For an exclusive job: whether its tasks get only the GPUs that it asks for, as those of a step do.
    pub hides_other_gpus: bool,
    /// Keeps a job that has no other refinement off the nodes without details. Admission sets this if an older
    /// keeper or child instance would ignore another part of the job's spec.
    pub needs_details: bool,
    /// The most nodes that the limits of the job's account and QOS allow it. Admission sets this.
    pub node_limit: Option<u32>,
    /// The most CPUs, memory and GPUs that those limits allow it on one node. Admission sets this.
    pub per_node_limits: Option<ResourceAmounts>,
    /// Whether the job's QOS exempts it from its partition's `max_nodes`. Admission sets this.
    pub exceeds_partition_nodes: bool,
    /// If set, the job shares nodes only with jobs that have the same owner. The job table replaces the
    /// value with the uid of the job's user.
    pub owner: Option<u32>,
    /// The name of the reservation in which the job must run.
    pub reservation: Option<String>,
    /// A [`Constraint`](crate::Constraint) that replaces the job's own, if that lets the job start as soon.
    pub preferred: Option<String>,
    /// Whether the job's nodes must be consecutive in the order of their names.
    pub is_contiguous: bool,
    /// The most leaf switches that the job's nodes should be under.
    pub max_switches: Option<u32>,
    /// How long the job waits for `max_switches`. [`Rules::max_switch_wait`](crate::Rules) caps this.
    pub switch_wait: Option<Duration>,
    /// Whether the job offers to share its cores, in a partition that allows that.
    pub oversubscribes: bool,
    /// How many jobs may be on each of the job's cores, if more than one. Admission sets this.
    pub jobs_per_core: Option<u32>,
    /// Whether the job is exclusive only because its partition is. Admission sets this.
    pub is_exclusive_by_partition: bool,
    /// Whether the job's generic resource [`SHARD`](crate::SHARD) is a part of one GPU.
    pub shares_gpu: bool,
    /// Whether each node is filled with tasks before the next, or all get equally many. By default they are
    /// filled only if the job neither counts nor names its nodes.
    pub packs_tasks: Option<bool>,
    /// How the tasks of a node are dealt to its sockets.
    pub socket_order: CpuOrder,
    /// How the tasks of a socket are dealt to its cores, if each core counts as several CPUs.
    pub core_order: CpuOrder,
    /// The NUMA nodes on whose CPUs each task runs. This replaces [`Process::binding`](crate::Process).
    pub numa_binding: Option<DeviceBinding>,
    /// The NUMA nodes whose memory each task uses.
    pub memory_binding: Option<DeviceBinding>,
    /// The GPUs that each task sees.
    pub gpu_binding: Option<DeviceBinding>,
}

impl SharedDefault for Refinements {
    fn shared_default() -> &'static Self {
        static DEFAULT: LazyLock<Refinements> = LazyLock::new(Refinements::default);
        &DEFAULT
    }
}

/// How tasks take the CPUs of several sockets, or of several cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CpuOrder {
    /// All CPUs of one, before any of the next.
    #[default]
    Block,
    /// Each task goes to the next one.
    Cyclic,
    /// Each CPU of each task comes from the next one.
    FullyCyclic,
}

/// Which of a node's GPUs or NUMA nodes each task gets. Both are called devices here.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeviceBinding {
    /// How the devices are chosen.
    pub choice: DeviceChoice,
    /// Whether each task prints its devices when it starts.
    pub is_verbose: bool,
    /// For memory: whether the first NUMA node is only preferred, so that others are used once it is full.
    pub is_preference: bool,
}

/// How the devices of a task are chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DeviceChoice {
    /// As if the job had no binding.
    #[default]
    Default,
    /// Every task gets all devices.
    All,
    /// Those that are near the task's CPUs.
    Near,
    /// The task with local rank `i` gets device `i`, round-robin.
    ByRank,
    /// Each task gets this many.
    PerTask(u32),
    /// This many tasks share each device.
    Shared(u32),
    /// The tasks of a node get these bit masks of devices, round-robin.
    Masks(Vec<u64>),
}

impl DeviceChoice {
    pub(crate) fn is_valid(&self) -> bool {
        match self {
            Self::Default | Self::All | Self::Near | Self::ByRank => true,
            Self::PerTask(count) | Self::Shared(count) => *count > 0,
            Self::Masks(masks) => {
                (1..=MAX_LIST_ENTRIES).contains(&masks.len()) && !masks.contains(&0)
            }
        }
    }
}

impl Refinements {
    pub(crate) fn device_choices(&self) -> impl Iterator<Item = &DeviceChoice> {
        let bindings = [&self.numa_binding, &self.memory_binding, &self.gpu_binding];
        (bindings.into_iter().flatten()).map(|binding| &binding.choice)
    }
}
