//! The ledger: the resources in use on each node, and the number of jobs of each user and in each partition.

use banyan_base::NodeId;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::consistency::check_same;
use crate::{Allocation, JobSpec, QueueState, Resources, Rules};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ledger {
    /// The resources that are allocated on each node.
    nodes: OrdMap<NodeId, Resources>,
    /// For each node: the number of prefilled attempts, and their part of the resources in `nodes`.
    #[serde(rename = "ahead", default)]
    prefilled: OrdMap<NodeId, (u32, Resources)>,
    /// The licences in use.
    licenses: Resources,
    users: OrdMap<u32, UserLoad>,
    partitions: OrdMap<String, PartitionLoad>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct UserLoad {
    /// How many of the user's jobs have not ended.
    pub jobs: u32,
    /// How many of the user's jobs are starting, running or delegated.
    pub active: u32,
}

/// The state of a partition, and its job counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionLoad {
    /// Whether the partition accepts and starts jobs.
    pub state: QueueState,
    /// How many pending jobs name the partition.
    pub pending: u32,
    /// How many jobs are starting, running or delegated in the partition.
    pub active: u32,
}

impl Ledger {
    pub fn user(&self, uid: u32) -> UserLoad {
        self.users.get(&uid).copied().unwrap_or_default()
    }

    pub fn partition(&self, name: &str) -> PartitionLoad {
        self.partitions.get(name).copied().unwrap_or_default()
    }

    fn partition_mut(&mut self, name: &str) -> &mut PartitionLoad {
        self.partitions.entry(name.into()).or_default()
    }

    pub fn set_queue_state(&mut self, name: &str, state: QueueState) {
        self.partition_mut(name).state = state;
    }

    pub fn add_job(&mut self, uid: u32) {
        self.users.entry(uid).or_default().jobs += 1;
    }

    pub fn end_job(&mut self, uid: u32) {
        self.users.entry(uid).or_default().jobs -= 1;
    }

    /// Adds `change`, which is 1 or -1, to the pending count of each of the job's partitions.
    pub fn count_pending(&mut self, spec: &JobSpec, change: i32) {
        for name in &spec.partitions {
            let load = self.partition_mut(name);
            load.pending = load.pending.saturating_add_signed(change);
        }
    }

    /// Counts a job that has left the queue, and takes its licences.
    pub fn activate(&mut self, uid: u32, allocation: &Allocation) {
        self.users.entry(uid).or_default().active += 1;
        self.partition_mut(&allocation.partition).active += 1;
        self.licenses += &allocation.licenses;
    }

    pub fn deactivate(&mut self, uid: u32, allocation: &Allocation) {
        self.users.entry(uid).or_default().active -= 1;
        self.partition_mut(&allocation.partition).active -= 1;
        self.licenses -= &allocation.licenses;
    }

    pub fn free_licenses(&self, rules: &Rules) -> Resources {
        rules.all_licenses().saturating_sub(&self.licenses)
    }

    pub fn take(&mut self, node: NodeId, resources: &Resources) {
        *self.nodes.entry(node).or_default() += resources;
    }

    pub fn free(&mut self, node: NodeId, resources: &Resources) {
        *self.nodes.entry(node).or_default() -= resources;
    }

    pub fn free_resources(&self, node: NodeId, capacity: &Resources) -> Resources {
        (self.nodes.get(&node)).map_or_else(|| capacity.clone(), |used| capacity.left_by(used))
    }

    /// Like [`Self::take`], for a prefilled attempt.
    pub fn take_prefilled(&mut self, node: NodeId, resources: &Resources) {
        self.take(node, resources);
        let (count, sum) = self.prefilled.entry(node).or_default();
        *count += 1;
        *sum += resources;
    }

    pub fn free_prefilled(&mut self, node: NodeId, resources: &Resources) {
        self.free(node, resources);
        match self.prefilled.get_mut(&node) {
            Some((count @ 2.., sum)) => {
                *count -= 1;
                *sum -= resources;
            }
            _ => _ = self.prefilled.remove(&node),
        }
    }

    pub fn prefilled_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.prefilled.keys().copied()
    }

    pub fn prefilled_count(&self, node: NodeId) -> u32 {
        self.prefilled.get(&node).map_or(0, |&(count, _)| count)
    }

    /// What is allocated on the node, except to prefilled attempts.
    pub fn not_prefilled(&self, node: NodeId) -> Resources {
        let mut others = self.nodes.get(&node).cloned().unwrap_or_default();
        if let Some((_, prefilled)) = self.prefilled.get(&node) {
            others -= prefilled;
        }
        others
    }

    /// Compares the ledger with one that was built afresh. An entry of zero counts as equal to a missing
    /// entry.
    pub fn check(&self, expected: &Self) -> Result<(), String> {
        fn in_use<K: Ord, V: Default + PartialEq>(
            map: &OrdMap<K, V>,
        ) -> impl Iterator<Item = (&K, &V)> {
            map.iter().filter(|(_, value)| !crate::is_default(*value))
        }
        fn job_counts(ledger: &Ledger) -> impl Iterator<Item = (&String, [u32; 2])> {
            let counts =
                (ledger.partitions.iter()).map(|(name, load)| (name, [load.pending, load.active]));
            counts.filter(|(_, counts)| *counts != [0, 0])
        }
        let nodes = in_use(&self.nodes);
        check_same("the nodes' resources", nodes, in_use(&expected.nodes))?;
        let prefilled = &self.prefilled;
        check_same("the prefilled attempts", prefilled, &expected.prefilled)?;
        check_same("the licences", [&self.licenses], [&expected.licenses])?;
        let users = in_use(&self.users);
        check_same("the users' jobs", users, in_use(&expected.users))?;
        let partitions = job_counts(self);
        check_same("the partitions' jobs", partitions, job_counts(expected))
    }
}
