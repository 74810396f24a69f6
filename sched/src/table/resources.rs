//! Reads what is allocated and what is free, and keeps the ledger's counts of active jobs: those that are
//! starting, running or delegated.

use std::time::Duration;

use banyan_base::NodeId;

use super::JobTable;
use crate::ledger::Ledger;
use crate::{
    Allocation, Job, JobDefinition, JobId, PartitionLoad, QueueState, Resources, Rules, StartPolicy,
};

impl JobTable {
    /// Says which jobs may start under `rules`, at the uptime `now`.
    pub fn policy<'a>(&'a self, rules: &'a Rules, now: Duration) -> StartPolicy<'a> {
        StartPolicy {
            rules,
            ledger: &self.ledger,
            accounts: &self.accounts,
            loads: &self.loads.sums,
            now,
        }
    }

    /// The part of a node's `capacity` that is not allocated.
    pub fn free_resources(&self, node: NodeId, capacity: &Resources) -> Resources {
        self.ledger.free_resources(node, capacity)
    }

    /// The licences that are not in use.
    pub fn free_licenses(&self, rules: &Rules) -> Resources {
        self.ledger.free_licenses(rules)
    }

    /// The state and the job counts of the partition `name`.
    pub fn partition_load(&self, name: &str) -> PartitionLoad {
        self.ledger.partition(name)
    }

    /// Whether the partition accepts and starts jobs.
    pub fn queue_state(&self, name: &str) -> QueueState {
        self.partition_load(name).state
    }

    /// Sets whether the partition accepts and starts jobs.
    pub fn set_queue_state(&mut self, name: &str, state: QueueState) {
        self.ledger.set_queue_state(name, state);
    }

    /// Calls `visit(node, resources, began, limit)` for everything that is allocated.
    /// - `node` is `None` for licences.
    /// - `began` is the uptime at which the attempt began. `None` means that the limit counts from now.
    /// - `limit` is the time limit, or `None` for no limit. It is zero for stopping jobs and for epilogs.
    pub fn for_each_allocated<'a>(
        &'a self,
        mut visit: impl FnMut(Option<NodeId>, &'a Resources, Option<Duration>, Option<Duration>),
    ) {
        for job in self.active.iter().filter_map(|id| self.jobs.get(id)) {
            let Some(allocation) = &job.allocation else {
                continue;
            };
            let attempt = job.attempt();
            let began = attempt.map(|attempt| attempt.began);
            let limit = match attempt {
                Some(attempt) if attempt.desired_state.stop => Some(Duration::ZERO),
                _ => allocation.time_limit,
            };
            for (&node, (_, resources)) in attempt.iter().flat_map(|attempt| &attempt.remaining) {
                visit(Some(node), resources, began, limit);
            }
            for (&node, candidate) in job.launch().iter().flat_map(|launch| &launch.candidates) {
                visit(Some(node), &candidate.resources, began, limit);
            }
            if !allocation.licenses.others.is_empty() {
                visit(None, &allocation.licenses, began, limit);
            }
        }
        for (_, node, epilog) in self.epilog_allocations() {
            visit(Some(node), &epilog.resources, None, Some(Duration::ZERO));
        }
    }

    /// Applies `change` to the ledger for one job. Does nothing for execs and local parts, which are not
    /// counted.
    pub(super) fn update_ledger(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut Ledger, &Job, &JobDefinition),
    ) {
        let mut ledger = std::mem::take(&mut self.ledger);
        if let Some((job, definition)) = self.get(id).filter(|_| id.is_listed()) {
            change(&mut ledger, job, &definition);
        }
        self.ledger = ledger;
    }

    /// Takes a pending job out of the queue, counts it as active, and takes its licences.
    pub(super) fn activate(&mut self, id: JobId, allocation: Allocation) {
        self.leave_pending(id);
        self.active.insert(id);
        if let Some(record) = self.submission_mut(id) {
            record.active += 1;
        }
        self.update_ledger(id, |ledger, _, definition| {
            ledger.activate(definition.user.uid, &allocation)
        });
        if let Some(job) = self.job_mut(id) {
            job.allocation = Some(Box::new(allocation));
        }
    }

    /// Stops counting a job as active, and frees its licences. The resources on its nodes are freed
    /// separately.
    pub(super) fn deactivate(&mut self, id: JobId) {
        if self.active.remove(&id).is_none() {
            return;
        }
        if let Some(delegation) = self.job(id).and_then(|job| job.delegation()) {
            self.delegations.remove_job(delegation);
        }
        if let Some(record) = self.submission_mut(id) {
            record.active -= 1;
        }
        self.update_ledger(id, |ledger, job, definition| {
            if let Some(allocation) = &job.allocation {
                ledger.deactivate(definition.user.uid, allocation);
            }
        });
        if let Some(allocation) = self.allocation_mut(id) {
            allocation.holding = None;
        }
    }
}
