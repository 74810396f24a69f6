//! Keeps the jobs of a [group](GroupRole) together: the components of a heterogeneous job start at once, and
//! every secondary leaves its nodes when its primary has.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use banyan_base::NodeId;

use super::JobTable;
use crate::{
    EndCause, Event, Exit, GroupRole, Job, JobFact, JobId, JobReason, JobState, NodeCatalog,
    Outcome, Phase, Stamp,
};

impl JobTable {
    fn role(&self, id: JobId) -> Option<GroupRole> {
        // Most instances have no groups, and need not look the job up.
        self.secondaries.get_min()?;
        self.spec(id)?.group
    }

    /// The primary of the job's group, if the job is a secondary.
    pub fn primary_of(&self, id: JobId) -> Option<JobId> {
        Some(self.role(id)?.primary(id)).filter(|&primary| primary != id)
    }

    /// The secondaries of this job that have not ended.
    pub fn secondaries_of(&self, primary: JobId) -> Vec<JobId> {
        let pairs = self
            .secondaries
            .range((primary, JobId(0))..=(primary, JobId(u64::MAX)));
        pairs.map(|&(_, secondary)| secondary).collect()
    }

    /// The job's primary and that primary's secondaries, or only the job if it is in no group.
    pub fn group_of(&self, id: JobId) -> Vec<JobId> {
        let primary = self.primary_of(id).unwrap_or(id);
        [vec![primary], self.secondaries_of(primary)].concat()
    }

    /// The ids of all components of the heterogeneous job that `id` belongs to. Empty for any other job.
    pub fn components(&self, id: JobId) -> Range<u64> {
        match self.role(id) {
            Some(role @ GroupRole::Component { count, .. }) => {
                role.primary(id).0..role.primary(id).0 + u64::from(count)
            }
            Some(GroupRole::Extension(_)) | None => 0..0,
        }
    }

    /// The nodes that the other jobs of the group have. A subinstance has one agent on each node.
    pub(crate) fn nodes_of_group(&self, id: JobId) -> BTreeSet<NodeId> {
        let others = self.role(id).into_iter().flat_map(|_| self.group_of(id));
        let jobs = others
            .filter(|&other| other != id)
            .filter_map(|other| self.job(other));
        let nodes = jobs.flat_map(|job| {
            let running = job
                .attempt()
                .into_iter()
                .flat_map(|attempt| attempt.remaining.keys());
            running.chain(
                job.launch()
                    .into_iter()
                    .flat_map(|launch| launch.candidates.keys()),
            )
        });
        nodes.copied().collect()
    }

    /// The time limit of a secondary that starts at the uptime `now`: what its primary has left. `None` if the
    /// primary takes no secondaries now.
    pub(crate) fn time_for_secondaries(
        &self,
        now: Duration,
        primary: JobId,
    ) -> Option<Option<Duration>> {
        let job = self.job(primary)?;
        let limit = job.allocation.as_ref()?.time_limit;
        match &job.phase {
            Phase::Starting(_) => Some(limit),
            Phase::Running(attempt) if !attempt.is_leaving() && attempt.suspension.is_none() => {
                Some(limit.map(|limit| limit.saturating_sub(attempt.elapsed(now))))
            }
            _ => None,
        }
    }

    /// Starts the tasks of these components, if all are ready.
    pub(super) fn start_components(
        &mut self,
        stamp: Stamp,
        components: Range<u64>,
        catalog: &impl NodeCatalog,
    ) {
        let prepared = |id| {
            let launch = self.job(JobId(id))?.launch()?;
            Some((launch.id, launch.prepared.clone()?))
        };
        let Some(ready) = components.map(prepared).collect::<Option<Vec<_>>>() else {
            return;
        };
        if let Some(&(late, _)) = ready
            .iter()
            .find(|(id, layout)| !self.fit_before_reservations(stamp, *id, layout))
        {
            return self.put_back_in_queue(stamp, late);
        }
        for (id, layout) in ready {
            self.start_tasks(stamp, id, layout, catalog);
        }
        self.recount(stamp.uptime);
    }

    /// Tells the primary's log that an extension has started on these nodes.
    pub(super) fn record_growth(&mut self, stamp: Stamp, id: JobId, nodelist: &str) {
        if let Some(GroupRole::Extension(primary)) = self.role(id) {
            self.record_event(stamp, primary, Event::Grow(id, nodelist.into()));
        }
    }

    /// Ends the whole job if one of its components is ended. Returns whether that has dealt with `id` too.
    pub(super) fn end_primary_too(
        &mut self,
        stamp: Stamp,
        id: JobId,
        cause: EndCause,
        reason: &JobReason,
    ) -> bool {
        let Some(primary) = self
            .primary_of(id)
            .filter(|_| !self.components(id).is_empty())
        else {
            return false;
        };
        let is_running = |job| self.job(job).is_some_and(|job| job.attempt().is_some());
        let was_running = is_running(id);
        // A primary that waits again has stopped this component itself.
        if is_running(primary) || !was_running || cause == EndCause::Cancelled {
            self.end_with_cause(stamp, primary, cause, reason.clone());
        }
        !was_running
    }

    /// Makes the secondaries leave their nodes, now that their primary's attempt has ended. An extension that has
    /// not started ends.
    pub(super) fn dismiss_secondaries(&mut self, stamp: Stamp, primary: JobId) {
        for id in self.secondaries_of(primary) {
            if self.job(id).is_some_and(|job| job.attempt().is_some()) {
                self.end_subinstance(id);
            } else if self.components(id).is_empty() {
                self.end_with_fact(
                    stamp,
                    id,
                    EndCause::Cancelled,
                    JobFact::PrimaryStopped(primary),
                );
            }
        }
    }

    /// Ends the pending components of a job that has ended, in the same state.
    pub(super) fn end_pending_secondaries(&mut self, stamp: Stamp, primary: JobId) {
        for id in self.secondaries_of(primary) {
            if !self.components(id).is_empty() && self.leave_pending(id) {
                self.count_first_start(id);
                self.finish(stamp, id, self.outcome_of_component(primary));
            }
        }
    }

    /// Handles the end of a component's attempt. It ends as its primary has, or else waits to run again with it.
    pub(super) fn release_component(
        &mut self,
        stamp: Stamp,
        id: JobId,
        primary: JobId,
        own: Outcome,
    ) {
        let cause = self
            .job(primary)
            .and_then(|job| job.attempt()?.end_cause.as_ref());
        if matches!(cause, Some((EndCause::Cancelled, _))) {
            // Nothing can make the primary run again.
            let outcome = Outcome::new(own.exit, cause.cloned());
            self.finish(
                stamp,
                id,
                Outcome {
                    usage: own.usage,
                    ..outcome
                },
            );
        } else if self.job(primary).is_some_and(|job| {
            !job.state().has_ended() && !matches!(job.phase, Phase::StagingOut(_))
        }) {
            self.enter_queue_again(stamp, id);
            if self
                .attempt_of(primary)
                .is_some_and(|attempt| !attempt.is_leaving())
            {
                self.end_with_fact(
                    stamp,
                    primary,
                    EndCause::NodeLost,
                    JobFact::ComponentStopped(id),
                );
            }
        } else {
            let usage = own.usage;
            self.finish(
                stamp,
                id,
                Outcome {
                    usage,
                    ..self.outcome_of_component(primary)
                },
            );
        }
    }

    fn outcome_of_component(&self, primary: JobId) -> Outcome {
        match self.job(primary).map(|job| &job.phase) {
            Some(Phase::Ended(outcome) | Phase::StagingOut(outcome)) => Outcome {
                usage: None,
                ..outcome.clone()
            },
            _ => Outcome::new(Some(Exit::Code(0)), None),
        }
    }

    /// Gives the running secondaries the time that their primary has left.
    pub(super) fn follow_time_limit(&mut self, stamp: Stamp, primary: JobId) {
        let primary_left = self.job(primary).and_then(|job| {
            let elapsed = job
                .attempt()
                .map_or(Duration::ZERO, |attempt| attempt.elapsed(stamp.uptime));
            Some(job.allocation.as_ref()?.time_limit?.saturating_sub(elapsed))
        });
        for id in self.secondaries_of(primary) {
            let elapsed = self
                .attempt_of(id)
                .map(|attempt| attempt.elapsed(stamp.uptime));
            if let Some(allocation) = self.allocation_mut(id) {
                allocation.time_limit = primary_left.map(|left| left + elapsed.unwrap_or_default());
            }
        }
    }

    /// Notes that the job has lost a node, if its group wants it replaced.
    pub(super) fn count_lost_node(&mut self, id: JobId) {
        if self
            .spec(id)
            .is_some_and(|spec| spec.resilience.replaces_nodes)
        {
            *self
                .to_replace
                .entry(self.primary_of(id).unwrap_or(id))
                .or_default() += 1;
        }
    }

    /// The running jobs that want the nodes replaced which they have lost since the last call, each with the
    /// number of those nodes. The caller submits an extension for each.
    pub fn take_replacements(&mut self) -> Vec<(JobId, u32)> {
        let mut wanted = Vec::from_iter(std::mem::take(&mut self.to_replace));
        wanted.retain(|&(id, _)| {
            let job = self
                .job(id)
                .filter(|job| matches!(job.state(), JobState::Running | JobState::Suspended));
            job.and_then(Job::attempt)
                .is_some_and(|attempt| !attempt.is_leaving())
        });
        wanted
    }
}
