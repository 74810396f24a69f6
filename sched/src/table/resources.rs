//! Reads what is allocated and what is free, and keeps the ledger's counts of active jobs: those that are
//! starting, running or delegated.

use std::borrow::Cow;
use std::time::Duration;

use banyan_base::NodeId;

use super::JobTable;
use crate::ledger::Ledger;
use crate::{
    Allocation, Job, JobDefinition, JobId, PartitionLoad, QueueState, Resources, Rules, StartPolicy,
};

/// What a job holds on one node, or its licences.
pub(crate) struct Allocated<'a> {
    pub job: JobId,
    /// `None` for licences.
    pub node: Option<NodeId>,
    pub resources: Cow<'a, Resources>,
    /// See [`Job::time_left`]. It is zero for an epilog.
    pub time_left: Option<Duration>,
    pub elapsed: Duration,
    pub reservation: Option<&'a str>,
}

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

    /// Whether the start of a job's tasks can be news for the planner: the job may now be preempted, may have had
    /// to give way to a reservation, or may let a dependant or an extension start.
    pub fn plans_depend_on_starts(&self, rules: &Rules) -> bool {
        self.has_dependencies()
            || !self.reservations.is_empty()
            || !self.secondaries.is_empty()
            || self.policy(rules, Duration::ZERO).has_preemption()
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

    /// Calls `visit` for everything that is allocated at the uptime `now`.
    pub(crate) fn for_each_allocated<'a>(
        &'a self,
        now: Duration,
        mut visit: impl FnMut(Allocated<'a>),
    ) {
        for (id, job) in self
            .active
            .iter()
            .filter_map(|&id| Some((id, self.jobs.get(&id)?)))
        {
            let Some(allocation) = &job.allocation else {
                continue;
            };
            let wait = job
                .launch()
                .map_or(Duration::ZERO, |_| self.wait_for_victims(now, id));
            let time_left = job.time_left(now).map(|left| wait + left);
            let elapsed = job
                .attempt()
                .map_or(Duration::ZERO, |attempt| attempt.elapsed(now));
            let mut visit = |node, resources| {
                visit(Allocated {
                    job: id,
                    node,
                    resources,
                    time_left,
                    elapsed,
                    reservation: allocation.reservation.as_deref(),
                })
            };
            if let Some(attempt) = job.attempt() {
                (attempt.remaining.iter())
                    .for_each(|(&node, (_, share))| visit(Some(node), attempt.held(share)));
            }
            for (&node, candidate) in job.launch().iter().flat_map(|launch| &launch.candidates) {
                visit(Some(node), Cow::Borrowed(&candidate.resources));
            }
            if !allocation.licenses.others.is_empty() {
                visit(None, Cow::Borrowed(&allocation.licenses));
            }
        }
        for (launch, node, epilog) in self.epilog_allocations() {
            visit(Allocated {
                job: launch.job,
                node: Some(node),
                resources: Cow::Borrowed(&epilog.resources),
                time_left: Some(Duration::ZERO),
                elapsed: Duration::ZERO,
                reservation: None,
            });
        }
    }

    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Allocates resources on a node to an active job.
    pub(super) fn take_on_node(&mut self, id: JobId, node: NodeId, resources: &Resources) {
        self.ledger.take(node, resources);
        self.count_reserved(id, node, resources, true);
    }

    pub(super) fn free_on_node(&mut self, id: JobId, node: NodeId, resources: &Resources) {
        self.ledger.free(node, resources);
        self.count_reserved(id, node, resources, false);
    }

    pub(super) fn count_reserved(
        &mut self,
        id: JobId,
        node: NodeId,
        resources: &Resources,
        is_taken: bool,
    ) {
        let allocation = self.jobs.get(&id).and_then(|job| job.allocation.as_ref());
        if let Some(name) = allocation.and_then(|own| own.reservation.as_ref()) {
            self.ledger.count_reserved(name, node, resources, is_taken);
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
