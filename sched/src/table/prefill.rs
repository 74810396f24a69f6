//! Prefilled jobs, which a node gets before it has room for them, so that its cores do not wait for the log
//! between short jobs.
//!
//! Together these jobs may be allocated more than the node has, which keeps all other jobs off the node. The
//! node starts as many of them as [`JobTable::prefill_capacity`] allows, and retracts those that wait too
//! long.

use std::time::Duration;

use banyan_base::{NodeId, NodeSet};

use super::JobTable;
use super::attempts::{NewAttempt, StartMode};
use super::reserved::ReservedView;
use crate::{
    Attempt, AttemptId, ClusterVersion, EndCause, Exit, JobId, JobReason, JobState, NodeCatalog,
    Placement, Resources, Role, Rules, Sharing, Spare, Stamp, Timestamp,
};

/// A job that has been retracted this often gets a normal launch, which can report what is wrong.
const MAX_RETRACTIONS: u32 = 3;
/// A keeper retracts a prefilled job before it has waited this long.
const MAX_WAIT_ON_NODE: Duration = Duration::from_secs(2);

impl JobTable {
    /// Whether the job may be prefilled. The job must be a single task that needs only cores and memory. It
    /// must also allow a requeue, so that nothing is lost if its node dies before starting it.
    pub(crate) fn may_prefill(&self, id: JobId) -> bool {
        self.get(id).is_some_and(|(job, definition)| {
            let (spec, request) = (definition.spec, &definition.spec.request);
            let counts = [
                request.nodes,
                request.max_nodes,
                request.tasks,
                request.tasks_per_node,
            ];
            counts.iter().flatten().all(|&count| count == 1)
                && request.hosts.is_none()
                && request.gpus.is_none()
                && request.gres.is_empty()
                && request.licenses.is_empty()
                && request.sharing == Sharing::Shared
                && !request.refinements.is_set()
                && !spec.start_limits.is_set()
                && spec.remote_origin.is_none()
                && spec.burst_buffer.is_none()
                && spec.process.role == Role::Tasks
                && spec.resilience.spare == Spare::default()
                && spec.resilience.launch_timeout.is_none()
                && job.launch_failures.is_none()
                && job.retractions < MAX_RETRACTIONS
        }) && self.may_requeue(id)
    }

    /// The reservations that a job with this time limit could meet if it were prefilled now, and `margin` later.
    pub(crate) fn reserved_for_prefill(
        &self,
        now: Timestamp,
        limit: Option<Duration>,
        margin: Duration,
    ) -> ReservedView<'_> {
        self.reserved_view(
            now,
            limit.map(|limit| limit + MAX_WAIT_ON_NODE + margin),
            None,
        )
    }

    /// Whether the node has a suspended job. A prefilled job could take its cores unnoticed.
    pub(crate) fn has_suspended_jobs(&self, node: NodeId) -> bool {
        self.handovers.suspended_on(node).next().is_some()
    }

    /// The nodes on which a prefilled job may still be waiting for a core.
    pub(crate) fn nodes_with_queued_jobs(&self) -> NodeSet {
        let attempts = self
            .prefilled_nodes()
            .next()
            .into_iter()
            .flat_map(|_| self.running());
        let queued = attempts.filter(|attempt| attempt.desired_state.is_queued);
        queued.flat_map(|attempt| attempt.layout.nodes()).collect()
    }

    /// Makes a prefilled attempt that has started an ordinary one.
    pub(super) fn end_prefill(&mut self, id: JobId) {
        if let Some(attempt) = self.attempt_mut(id).filter(|attempt| attempt.is_prefilled) {
            attempt.is_prefilled = false;
            for (node, (_, resources)) in attempt.remaining.clone() {
                self.ledger.free_prefilled(node, &resources);
                self.ledger.take(node, &resources);
            }
        }
    }

    /// The nodes that have prefilled jobs.
    pub fn prefilled_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.ledger.prefilled_nodes()
    }

    pub(crate) fn prefilled_count(&self, node: NodeId) -> u32 {
        self.ledger.prefilled_count(node)
    }

    /// The part of `capacity` that prefilled jobs may use: whatever is not allocated to other jobs.
    ///
    /// The result shrinks only when a job that is not prefilled gets resources, and such a job gets only what
    /// is free with all prefilled jobs counted. So a node that uses an outdated value never gives the same
    /// resource to two jobs.
    pub fn prefill_capacity(&self, node: NodeId, capacity: &Resources) -> Resources {
        capacity.left_by(&self.ledger.not_prefilled(node))
    }

    /// Begins an attempt without a launch, if the job may be prefilled and fits in the node's prefill
    /// capacity. The caller must have checked that the node takes jobs.
    pub(super) fn prefill(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        placement: &Placement,
        catalog: &impl NodeCatalog,
    ) {
        let id = placement.job;
        let Some(resources) = self.prefill_resources(placement, catalog) else {
            return;
        };
        let proposal = self.proposal(id, placement.choice.partition, &placement.layout, catalog);
        let Some(allocation) = self.allocation_for(stamp, rules, id, placement.update_id, proposal)
        else {
            return;
        };
        let reserved = self.reserved_for_prefill(stamp.wall, allocation.time_limit, Duration::ZERO);
        if placement
            .layout
            .nodes()
            .any(|node| reserved.touches(node) || self.has_suspended_jobs(node))
        {
            return;
        }
        self.activate(id, allocation);
        let Some(job) = self.job_mut(id) else { return };
        job.launches += 1;
        if self.version < ClusterVersion::V2 {
            self.record_transition(id, JobState::Starting);
        }
        let new = NewAttempt {
            mode: StartMode::Prefilled,
            layout: placement.layout.clone(),
            nodelist: catalog.nodelist(placement.layout.nodes()),
            resources: vec![resources],
            has_current_keepers: placement
                .layout
                .nodes()
                .all(|node| catalog.is_current(node)),
        };
        self.allocate(stamp, id, new);
    }

    /// The resources that the job would get. `None` if it may not be prefilled, or does not fit.
    fn prefill_resources(
        &self,
        placement: &Placement,
        catalog: &impl NodeCatalog,
    ) -> Option<Resources> {
        let share = placement.layout.share(0)?;
        let resources = self.resources_for(placement.job, share, catalog)?;
        let capacity = self.prefill_capacity(share.node, &catalog.profile(share.node)?.capacity);
        let fits = capacity.covers(&resources) && capacity.owner.is_none();
        (self.may_prefill(placement.job) && fits).then_some(resources)
    }

    /// Handles a node's report that a prefilled attempt started `ago` before `now`.
    pub fn confirm_start(&mut self, now: Stamp, id: AttemptId, ago: Duration) {
        let is_queued =
            |attempt: &&mut Attempt| attempt.id == id && attempt.desired_state.is_queued;
        let Some(attempt) = self.attempt_mut(id.job).filter(is_queued) else {
            return;
        };
        let ago = ago.min(now.uptime.saturating_sub(attempt.began));
        let start = Stamp {
            wall: Timestamp(now.wall.0 - ago.as_micros() as i64),
            uptime: now.uptime - ago,
        };
        attempt.began = start.uptime;
        let nodelist = attempt.nodelist.clone();
        self.record_start(start, id.job, 1, nodelist);
        self.update_desired_state(id.job, |desired| desired.is_queued = false);
        self.record_transition(id.job, JobState::Running);
    }

    /// Records that the node has retracted a prefilled attempt without starting it. If a signal was on its
    /// way, the job ends by that signal, as it would have on the node. From cluster version 2 on, no signal
    /// is sent to such an attempt.
    pub(super) fn record_retraction(&mut self, id: JobId, reason: JobReason) {
        if let Some(attempt) = self.attempt_mut(id) {
            match attempt.desired_state.signals.first() {
                Some((_, signal)) => attempt.exit = Some(Exit::Signal(signal.number)),
                None if attempt.end_cause.is_some() => {}
                None => attempt.end_cause = Some((EndCause::Returned, reason)),
            }
        }
    }
}
