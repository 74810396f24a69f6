//! A site's scheduling configuration: the policy, limits, partitions, node rules, switches and licences.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    BurstBufferRules, ClusterVersion, Gres, MAX_JOBS_PER_CORE, PartitionAccounting,
    PreemptionTerms, PriorityRules, hostlist, is_default,
};

/// The most partitions of an instance.
pub const MAX_PARTITIONS: usize = 64;
/// The most levels of the tree of switches.
const MAX_SWITCH_LEVELS: usize = 8;
const DEFAULT_SWITCH_WAIT: Duration = Duration::from_secs(300);

fn is_default_switch_wait(wait: &Duration) -> bool {
    *wait == DEFAULT_SWITCH_WAIT
}

/// The settings that decide how an instance admits and schedules jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    /// Which jobs may overtake others that wait.
    pub policy: Policy,
    /// How many waiting jobs of each partition get a backfill slot under [`Policy::Hybrid`].
    #[serde(rename = "reservations")]
    pub backfill_slots: u32,
    /// Which nodes a job gets, of those that have room.
    pub selection: NodeSelection,
    /// The priority bonus of a job that needs every core of the instance. Smaller jobs get a proportional
    /// part.
    pub size_priority: i32,
    /// The other weights of a job's priority.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: PriorityRules,
    /// How many jobs one user may have that have not ended.
    pub max_user_jobs: u32,
    /// How many jobs of one user may run at once.
    pub max_user_running: Option<u32>,
    /// The time between SIGTERM and SIGKILL.
    pub kill_grace: Duration,
    /// How long a job is remembered after its end.
    pub retention: Duration,
    /// The MiB of memory on each node that jobs do not get.
    pub reserved_memory: u64,
    /// Between 1 and [`MAX_PARTITIONS`] partitions, with distinct names.
    pub partitions: Vec<Partition>,
    /// Rules that override what agents report about their nodes. Later rules override earlier ones.
    pub nodes: Vec<NodeRule>,
    /// The network topology. A node is under the first switch that lists it.
    pub switches: Vec<Switch>,
    /// The longest that a job waits for its `--switches`.
    #[serde(skip_serializing_if = "is_default_switch_wait")]
    pub max_switch_wait: Duration,
    /// The scratch space for burst buffers, and the programs that fill and empty it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst_buffer: Option<BurstBufferRules>,
    /// How many there are of each licence.
    pub licenses: BTreeMap<String, u64>,
}

impl Default for Rules {
    fn default() -> Self {
        let all = Partition {
            name: "all".into(),
            ..Partition::default()
        };
        Self {
            policy: Policy::default(),
            backfill_slots: 16,
            selection: NodeSelection::default(),
            size_priority: 0,
            priority: PriorityRules::default(),
            max_user_jobs: 200_000,
            max_user_running: None,
            kill_grace: Duration::from_secs(10),
            retention: Duration::from_secs(400 * 86_400),
            reserved_memory: 0,
            partitions: vec![all],
            nodes: Vec::new(),
            switches: Vec::new(),
            max_switch_wait: DEFAULT_SWITCH_WAIT,
            burst_buffer: None,
            licenses: BTreeMap::new(),
        }
    }
}

impl Rules {
    /// The lowest cluster version that can follow these rules.
    pub fn version(&self) -> ClusterVersion {
        let is_plain = |partition: &Partition| {
            is_default(&partition.accounting)
                && is_default(&(partition.tier, partition.preemption, partition.sharing))
        };
        match is_default(&self.priority)
            && self.partitions.iter().all(is_plain)
            && self.switches.iter().all(|switch| switch.parent.is_none())
            && is_default_switch_wait(&self.max_switch_wait)
            && self.burst_buffer.is_none()
        {
            true => ClusterVersion::V1,
            false => ClusterVersion::V2,
        }
    }

    /// Refuses values that are out of range, and a switch that is its own ancestor.
    pub fn check(&self) -> Result<(), String> {
        for partition in &self.partitions {
            partition.accounting.billing.check()?;
            partition.preemption.check()?;
            if partition
                .sharing
                .jobs_per_core(true)
                .is_some_and(|jobs| !(2..=MAX_JOBS_PER_CORE).contains(&jobs))
            {
                return Err(format!(
                    "from 2 to {MAX_JOBS_PER_CORE} jobs can share a core"
                ));
            }
        }
        let parents = self.switch_parents();
        for (index, switch) in self.switches.iter().enumerate() {
            let mut ancestors =
                std::iter::successors(Some(index as u32), |&own| parents[own as usize]);
            if ancestors.nth(MAX_SWITCH_LEVELS).is_some() {
                return Err(format!(
                    "switch {:?} is below itself, or below more than {} others",
                    switch.name,
                    MAX_SWITCH_LEVELS - 1
                ));
            }
        }
        self.priority.check()
    }

    /// The index of each switch's parent.
    pub fn switch_parents(&self) -> Vec<Option<u32>> {
        let indices = BTreeMap::from_iter(self.switches.iter().map(|switch| &switch.name).zip(0..));
        let parent = |switch: &Switch| indices.get(switch.parent.as_ref()?).copied();
        self.switches.iter().map(parent).collect()
    }
}

/// Which waiting jobs get a backfill slot. A job may overtake jobs that have a slot only if it delays none of
/// them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    /// No job overtakes another.
    Fcfs,
    /// The first waiting job of each partition has a slot.
    #[default]
    Easy,
    /// Every waiting job has a slot.
    Conservative,
    /// The first [`Rules::backfill_slots`] waiting jobs of each partition have a slot.
    Hybrid,
}

/// Which nodes are allocated first, among nodes of equal weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeSelection {
    /// In the order of their names.
    #[default]
    FirstFit,
    /// The nodes with the fewest free cores.
    BestFit,
    /// The nodes with the largest fraction of their cores free.
    LeastLoaded,
}

/// A set of nodes, and the limits of the jobs that run there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Partition {
    /// The partition's name.
    pub name: String,
    /// The partition's nodes. `None` means all nodes.
    pub nodes: Option<HostSet>,
    /// Whether jobs that name no partition go here. If no partition is the default, they go to the first.
    pub is_default: bool,
    /// The time limit of a job that sets none. If unset, `max_time` is used.
    pub default_time: Option<Duration>,
    /// The longest time limit that a job may have.
    pub max_time: Option<Duration>,
    /// The node count of a job that does not give its size.
    pub default_nodes: Option<u32>,
    /// The most nodes that a job may have.
    pub max_nodes: Option<u32>,
    /// Added to the priority of the partition's jobs.
    pub priority: i32,
    /// Who may use the partition, and what its jobs cost.
    #[serde(skip_serializing_if = "is_default")]
    pub accounting: PartitionAccounting,
    /// The jobs of a higher tier come first in the queue, whatever their priority, and may preempt.
    #[serde(skip_serializing_if = "is_default")]
    pub tier: u16,
    /// How the jobs of higher tiers preempt this partition's jobs. Without a mode, they do not.
    #[serde(skip_serializing_if = "is_default")]
    pub preemption: PreemptionTerms,
    /// Whether the partition's jobs share nodes and cores.
    #[serde(skip_serializing_if = "is_default")]
    pub sharing: SharingLevel,
}

/// How much of their nodes the jobs of a partition share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SharingLevel {
    /// Every job gets whole nodes.
    Exclusive,
    /// Jobs share nodes, but no core.
    #[default]
    Nodes,
    /// Up to this many jobs share a core, if each of them offers to.
    OnRequest(u32),
    /// Up to this many jobs share a core, and no job is exclusive.
    Always(u32),
}

impl SharingLevel {
    /// How many jobs may be on each core of a job that offers to share or not. `None` stands for one.
    pub(crate) fn jobs_per_core(self, oversubscribes: bool) -> Option<u32> {
        match self {
            Self::OnRequest(jobs) if oversubscribes => Some(jobs),
            Self::Always(jobs) => Some(jobs),
            Self::Exclusive | Self::Nodes | Self::OnRequest(_) => None,
        }
    }
}

/// Settings for some nodes, which override what their agents have detected.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRule {
    /// The nodes that the rule applies to.
    pub names: HostSet,
    /// The number of cores, unless the node's agent was [told a number](crate::Hardware::is_declared).
    pub cores: Option<u32>,
    /// The number of hardware threads per core.
    pub threads_per_core: Option<u32>,
    /// The memory, in MiB.
    pub memory: Option<u64>,
    /// Overrides [`Rules::reserved_memory`].
    pub reserved_memory: Option<u64>,
    /// Generic resources. Each replaces any resource of the same name. GPUs have the name `gpu`.
    pub gres: Vec<Gres>,
    /// Features, which add to those from other rules.
    pub features: Vec<String>,
    /// Nodes of lower weight are allocated first. The default is 1.
    pub weight: Option<u32>,
}

/// A network switch, whose nodes are close to each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    /// The switch's name.
    pub name: String,
    /// The nodes that are directly under the switch.
    pub nodes: HostSet,
    /// The name of the switch above this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
}

/// A hostlist with a fast membership test. It is serialised as its text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostSet {
    list: String,
    sorted: Arc<Vec<String>>,
}

impl HostSet {
    /// Whether the set contains the node `name`.
    pub fn contains(&self, name: &str) -> bool {
        let found = self.sorted.binary_search_by_key(&name, String::as_str);
        found.is_ok()
    }
}

impl TryFrom<String> for HostSet {
    type Error = hostlist::Error;

    fn try_from(list: String) -> Result<Self, Self::Error> {
        let mut sorted = hostlist::expand(&list)?;
        sorted.sort_unstable();
        let sorted = Arc::new(sorted);
        Ok(Self { list, sorted })
    }
}

impl From<HostSet> for String {
    fn from(set: HostSet) -> Self {
        set.list
    }
}

/// Whether a partition accepts and starts jobs. An operator sets this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueState {
    /// The partition accepts jobs, and starts them.
    #[default]
    Started,
    /// The partition accepts jobs, but starts none.
    Stopped,
    /// The partition accepts no new jobs, but starts those that it has.
    Draining,
}
