//! How much jobs hold of each node, and how many there are of each user and in each partition.
//! A job is counted in and out here as it comes to be pending or active.

use std::time::Duration;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{FIRST_EXEC, JobTable, Submitted};
use crate::{Amounts, Grant, Job, JobId, NodeId, Phase, QueueState, Rules};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Loads {
    nodes: OrdMap<NodeId, Amounts>,
    /// How many attempts of each node are granted ahead, and their part of the above.
    #[serde(default)]
    pub ahead: OrdMap<NodeId, (u32, Amounts)>,
    licenses: Amounts,
    users: OrdMap<u32, UserLoad>,
    partitions: OrdMap<String, PartitionLoad>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct UserLoad {
    /// Those that have not ended.
    pub jobs: u32,
    active: u32,
}

/// The state and the jobs of a partition.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PartitionLoad {
    /// Whether it takes and starts jobs.
    pub state: QueueState,
    /// How many are pending that name it.
    pub pending: u32,
    /// How many start or run in it.
    pub active: u32,
}

impl Loads {
    pub fn user(&mut self, of: &Submitted) -> &mut UserLoad {
        self.users.entry(of.user.uid).or_default()
    }

    /// How many jobs of a user have not ended.
    pub fn jobs_of(&self, uid: u32) -> u32 {
        self.users.get(&uid).map_or(0, |load| load.jobs)
    }

    fn partition(&mut self, name: &str) -> &mut PartitionLoad {
        self.partitions.entry(name.into()).or_default()
    }

    pub fn take(&mut self, node: NodeId, held: &Amounts) {
        *self.nodes.entry(node).or_default() += held;
    }

    pub fn free(&mut self, node: NodeId, held: &Amounts) {
        *self.nodes.entry(node).or_default() -= held;
    }

    pub fn held_on(&self, node: NodeId) -> Amounts {
        self.nodes.get(&node).cloned().unwrap_or_default()
    }

    /// Counts a job in among the pending ones of its partitions, or with -1 out.
    pub fn count_pending(&mut self, of: &Submitted, change: i32) {
        for name in &of.spec.partitions {
            let load = self.partition(name);
            load.pending = load.pending.saturating_add_signed(change);
        }
    }
}

impl JobTable {
    /// What no job holds of a node that has so much.
    pub fn free_of(&self, node: NodeId, capacity: &Amounts) -> Amounts {
        (self.loads.nodes.get(&node)).map_or_else(|| capacity.clone(), |used| capacity.less(used))
    }

    /// The licences that no job holds.
    pub fn free_licenses(&self, rules: &Rules) -> Amounts {
        rules.all_licenses().less(&self.loads.licenses)
    }

    /// See [`PartitionLoad`].
    pub fn partition_load(&self, name: &str) -> PartitionLoad {
        self.loads.partitions.get(name).copied().unwrap_or_default()
    }

    /// Whether the partition takes and starts jobs.
    pub fn queue_state(&self, name: &str) -> QueueState {
        self.partition_load(name).state
    }

    /// Changes that.
    pub fn set_queue_state(&mut self, name: &str, state: QueueState) {
        self.loads.partition(name).state = state;
    }

    /// How many more jobs of this submission's user may start now.
    pub fn user_allowance(&self, rules: &Rules, of: &Submitted) -> u32 {
        let active = || self.loads.users.get(&of.user.uid).map_or(0, |it| it.active);
        (rules.max_user_running.filter(|_| !of.spec.is_own_part()))
            .map_or(u32::MAX, |most| most.saturating_sub(active()))
    }

    /// Tells `visit` all that is held: on which node unless it is licences, what, from what uptime
    /// unless from now, and for how long at most.
    pub fn for_each_holding<'a>(
        &'a self,
        mut visit: impl FnMut(Option<NodeId>, &'a Amounts, Option<Duration>, Option<Duration>),
    ) {
        for job in self.active.iter().filter_map(|id| self.jobs.get(id)) {
            let Some(grant) = &job.grant else { continue };
            let began = job.attempt().map(|it| it.began);
            let is_stopping = job.attempt().is_some_and(|it| it.directive.stop);
            let limit = is_stopping.then_some(Duration::ZERO).or(grant.time_limit);
            let running = (job.attempt().into_iter().flat_map(|it| &it.remaining))
                .map(|(&node, (_, held))| (node, held));
            let starting = (job.launch().into_iter().flat_map(|it| &it.candidates))
                .map(|(&node, candidate)| (node, &candidate.held));
            (running.chain(starting))
                .for_each(|(node, held)| visit(Some(node), held, began, limit));
            if !grant.licenses.others.is_empty() {
                visit(None, &grant.licenses, began, limit);
            }
        }
        for (_, node, hold) in self.holds() {
            visit(Some(node), &hold.held, None, Some(Duration::ZERO));
        }
    }

    /// Execs and own parts count toward nothing.
    pub(super) fn load(&mut self, id: JobId, change: impl FnOnce(&mut Loads, &Job, &Submitted)) {
        let mut loads = std::mem::take(&mut self.loads);
        if let Some((job, of)) = self.get(id).filter(|_| id < FIRST_EXEC) {
            change(&mut loads, job, &of);
        }
        self.loads = loads;
    }

    pub(super) fn enter_pending(&mut self, id: JobId) {
        self.job_mut(id)
            .into_iter()
            .for_each(|job| job.grant = None);
        self.set_phase(id, Phase::Pending);
        self.pending.insert(id);
        self.load(id, |loads, _, of| loads.count_pending(of, 1));
        self.enqueue(id);
    }

    /// Says whether it was pending.
    pub(super) fn leave_pending(&mut self, id: JobId) -> bool {
        let was_pending = self.pending.contains(&id);
        if was_pending {
            self.dequeue(id);
            self.pending.remove(&id);
            self.defer(id, |it| *it = Default::default());
            self.load(id, |loads, _, of| loads.count_pending(of, -1));
        }
        was_pending
    }

    pub(super) fn activate(&mut self, id: JobId, grant: Grant) {
        self.active.insert(id);
        self.batch_of(id).into_iter().for_each(|it| it.active += 1);
        self.load(id, |loads, _, of| {
            loads.user(of).active += 1;
            loads.partition(&grant.partition).active += 1;
            loads.licenses += &grant.licenses;
        });
        if let Some(job) = self.job_mut(id) {
            job.grant = Some(Box::new(grant));
        }
    }

    pub(super) fn deactivate(&mut self, id: JobId) {
        if self.active.remove(&id).is_none() {
            return;
        }
        self.leave_loan(id);
        self.batch_of(id).into_iter().for_each(|it| it.active -= 1);
        self.load(id, |loads, job, of| {
            loads.user(of).active -= 1;
            if let Some(grant) = &job.grant {
                loads.partition(&grant.partition).active -= 1;
                loads.licenses -= &grant.licenses;
            }
        });
    }
}
