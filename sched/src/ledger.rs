//! The ledger: the resources in use on each node, and the number of jobs of each user and in each partition.

use banyan_base::NodeId;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::consistency::check_same;
use crate::{Allocation, JobSpec, QueueState, Reservation, Resources, Rules};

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
    /// By reservation: the cores and the memory of its jobs on each node.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    reserved: OrdMap<String, OrdMap<NodeId, Resources>>,
    /// By reservation: the licences of its jobs.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    reserved_licenses: OrdMap<String, Resources>,
    /// The cores of the jobs that allow only their own kind beside them, by node, by [owner](Resources::owner), and
    /// by whether they share cores.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    cores_by_kind: OrdMap<(NodeId, Option<u32>, bool), u32>,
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

/// Changes an entry, and removes it if it has its default value afterwards.
fn update<K: Ord + Clone, V: Clone + Default + PartialEq>(
    map: &mut OrdMap<K, V>,
    key: K,
    change: impl FnOnce(&mut V),
) {
    let mut value = map.remove(&key).unwrap_or_default();
    change(&mut value);
    if !crate::is_default(&value) {
        map.insert(key, value);
    }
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
        if let Some(name) = &allocation.reservation {
            update(&mut self.reserved_licenses, name.clone(), |used| {
                *used += &allocation.licenses
            });
        }
    }

    pub fn deactivate(&mut self, uid: u32, allocation: &Allocation) {
        self.users.entry(uid).or_default().active -= 1;
        self.partition_mut(&allocation.partition).active -= 1;
        self.licenses -= &allocation.licenses;
        if let Some(name) = &allocation.reservation {
            update(&mut self.reserved_licenses, name.clone(), |used| {
                *used -= &allocation.licenses
            });
        }
    }

    pub fn free_licenses(&self, rules: &Rules) -> Resources {
        rules.all_licenses().saturating_sub(&self.licenses)
    }

    pub fn take(&mut self, node: NodeId, resources: &Resources) {
        *self.nodes.entry(node).or_default() += resources;
        self.count_kind(node, resources, 1);
    }

    pub fn free(&mut self, node: NodeId, resources: &Resources) {
        *self.nodes.entry(node).or_default() -= resources;
        self.count_kind(node, resources, -1);
    }

    fn count_kind(&mut self, node: NodeId, resources: &Resources, sign: i32) {
        if resources.restricts_neighbours() {
            let key = (node, resources.owner, resources.shares_cores());
            update(&mut self.cores_by_kind, key, |cores| {
                *cores = cores.saturating_add_signed(sign * resources.cores as i32)
            });
            let owner = self.last_kind(node).and_then(|(owner, _)| owner);
            self.nodes.entry(node).or_default().owner = owner;
        }
    }

    /// The owner and the cores of one kind of jobs on the node, of those that `cores_by_kind` counts.
    fn last_kind(&self, node: NodeId) -> Option<(Option<u32>, u32)> {
        let mut kinds = self
            .cores_by_kind
            .range((node, None, false)..=(node, Some(u32::MAX), true));
        kinds
            .next_back()
            .map(|(&(_, owner, _), &cores)| (owner, cores))
    }

    /// Whether the node has jobs that may not run side by side, because one kind waits for the other to leave.
    /// No further job could run beside both.
    pub fn has_mixed_kinds(&self, node: NodeId) -> bool {
        !self.cores_by_kind.is_empty()
            && self
                .last_kind(node)
                .is_some_and(|(_, cores)| cores < self.used(node).cores)
    }

    /// Adds resources that are taken to the use of a reservation or, if `is_taken` is false, removes them.
    pub fn count_reserved(
        &mut self,
        name: &str,
        node: NodeId,
        resources: &Resources,
        is_taken: bool,
    ) {
        let counted = Resources {
            cores: resources.cores,
            memory: resources.memory,
            ..Resources::default()
        };
        let change = |used: &mut Resources| {
            if is_taken {
                *used += &counted
            } else {
                *used -= &counted
            }
        };
        let nodes = self.reserved.entry(name.into()).or_default();
        update(nodes, node, change);
        if nodes.is_empty() {
            self.reserved.remove(name);
        }
    }

    /// What the reservation's jobs have not taken of its share of a node.
    pub fn unused_share(
        &self,
        reservation: &Reservation,
        node: NodeId,
        capacity: &Resources,
    ) -> Resources {
        let mut share = reservation.share_of(capacity);
        let used = self
            .reserved
            .get(&reservation.spec.name)
            .and_then(|nodes| nodes.get(&node));
        used.into_iter().for_each(|used| share -= used);
        share
    }

    /// What the reservation's jobs have not taken of its licences.
    pub fn unused_licenses(&self, reservation: &Reservation) -> Resources {
        let mut licenses = reservation.spec.reserved_licenses();
        let used = self.reserved_licenses.get(&reservation.spec.name);
        used.into_iter().for_each(|used| licenses -= used);
        licenses
    }

    /// Whether any job of the reservation has resources on the node.
    pub fn is_used_by(&self, reservation: &str, node: NodeId) -> bool {
        self.reserved
            .get(reservation)
            .is_some_and(|nodes| nodes.contains_key(&node))
    }

    /// What is allocated on the node. It exceeds the node's capacity while jobs wait for each other's resources.
    pub fn used(&self, node: NodeId) -> Resources {
        self.nodes.get(&node).cloned().unwrap_or_default()
    }

    pub fn free_resources(&self, node: NodeId, capacity: &Resources) -> Resources {
        match self.nodes.get(&node) {
            None => capacity.clone(),
            Some(_) if self.has_mixed_kinds(node) => Resources::default(),
            Some(used) => capacity.left_by(used),
        }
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
        let mut others = self.used(node);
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
        check_same(
            "the use of the reservations",
            &self.reserved,
            &expected.reserved,
        )?;
        check_same(
            "the reserved licences",
            &self.reserved_licenses,
            &expected.reserved_licenses,
        )?;
        let users = in_use(&self.users);
        check_same("the users' jobs", users, in_use(&expected.users))?;
        let partitions = job_counts(self);
        check_same("the partitions' jobs", partitions, job_counts(expected))
    }
}
