//! Keeps the jobs of a [group](GroupRole) together: the components of a heterogeneous job start at once, and
//! every follower leaves its nodes when its leader has.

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
        self.followers.get_min()?;
        self.spec(id)?.group
    }

    /// The leader of the job's group, if the job is a follower.
    pub fn leader_of(&self, id: JobId) -> Option<JobId> {
        Some(self.role(id)?.leader(id)).filter(|&leader| leader != id)
    }

    /// The followers of this job that have not ended.
    pub fn followers_of(&self, leader: JobId) -> Vec<JobId> {
        let pairs = self
            .followers
            .range((leader, JobId(0))..=(leader, JobId(u64::MAX)));
        pairs.map(|&(_, follower)| follower).collect()
    }

    /// The job's leader and that leader's followers, or only the job if it is in no group.
    pub fn group_of(&self, id: JobId) -> Vec<JobId> {
        let leader = self.leader_of(id).unwrap_or(id);
        [vec![leader], self.followers_of(leader)].concat()
    }

    /// The ids of all components of the heterogeneous job that `id` belongs to. Empty for any other job.
    pub(crate) fn components(&self, id: JobId) -> Range<u64> {
        match self.role(id) {
            Some(role @ GroupRole::Component { count, .. }) => {
                role.leader(id).0..role.leader(id).0 + u64::from(count)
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

    /// The time limit of a follower that starts at the uptime `now`: what its leader has left. `None` if the
    /// leader takes no followers now.
    pub(crate) fn time_for_followers(
        &self,
        now: Duration,
        leader: JobId,
    ) -> Option<Option<Duration>> {
        let job = self.job(leader)?;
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

    /// Tells the leader's log that an extension has started on these nodes.
    pub(super) fn record_growth(&mut self, stamp: Stamp, id: JobId, nodelist: &str) {
        if let Some(GroupRole::Extension(leader)) = self.role(id) {
            self.record_event(stamp, leader, Event::Grow(id, nodelist.into()));
        }
    }

    /// Ends the whole job if one of its components is ended. Returns whether that has dealt with `id` too.
    pub(super) fn end_leader_too(
        &mut self,
        stamp: Stamp,
        id: JobId,
        cause: EndCause,
        reason: &JobReason,
    ) -> bool {
        let Some(leader) = self
            .leader_of(id)
            .filter(|_| !self.components(id).is_empty())
        else {
            return false;
        };
        let is_running = |job| self.job(job).is_some_and(|job| job.attempt().is_some());
        let was_running = is_running(id);
        // A leader that waits again has stopped this component itself.
        if is_running(leader) || !was_running || cause == EndCause::Cancelled {
            self.end_with_cause(stamp, leader, cause, reason.clone());
        }
        !was_running
    }

    /// Makes the followers leave their nodes, now that their leader's attempt has ended. An extension that has
    /// not started ends.
    pub(super) fn dismiss_followers(&mut self, stamp: Stamp, leader: JobId) {
        for id in self.followers_of(leader) {
            if self.job(id).is_some_and(|job| job.attempt().is_some()) {
                self.end_subinstance(id);
            } else if self.components(id).is_empty() {
                self.end_with_fact(
                    stamp,
                    id,
                    EndCause::Cancelled,
                    JobFact::LeaderStopped(leader),
                );
            }
        }
    }

    /// Ends the pending components of a job that has ended, in the same state.
    pub(super) fn end_pending_followers(&mut self, stamp: Stamp, leader: JobId) {
        for id in self.followers_of(leader) {
            if !self.components(id).is_empty() && self.leave_pending(id) {
                self.count_first_start(id);
                self.finish(stamp, id, self.outcome_of_component(leader));
            }
        }
    }

    /// Handles the end of a component's attempt. It ends as its leader has, or else waits to run again with it.
    pub(super) fn release_component(
        &mut self,
        stamp: Stamp,
        id: JobId,
        leader: JobId,
        own: Outcome,
    ) {
        if self.job(leader).is_some_and(|job| {
            !job.state().has_ended() && !matches!(job.phase, Phase::StagingOut(_))
        }) {
            self.enter_queue_again(stamp, id);
            if self
                .job(leader)
                .and_then(Job::attempt)
                .is_some_and(|attempt| !attempt.is_leaving())
            {
                self.end_with_fact(
                    stamp,
                    leader,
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
                    ..self.outcome_of_component(leader)
                },
            );
        }
    }

    fn outcome_of_component(&self, leader: JobId) -> Outcome {
        match self.job(leader).map(|job| &job.phase) {
            Some(Phase::Ended(outcome) | Phase::StagingOut(outcome)) => Outcome {
                usage: None,
                ..outcome.clone()
            },
            _ => Outcome::new(Some(Exit::Code(0)), None),
        }
    }

    /// Gives the running followers the time that their leader has left.
    pub(super) fn follow_time_limit(&mut self, stamp: Stamp, leader: JobId) {
        let leader_left = self.job(leader).and_then(|job| {
            let elapsed = job
                .attempt()
                .map_or(Duration::ZERO, |attempt| attempt.elapsed(stamp.uptime));
            Some(job.allocation.as_ref()?.time_limit?.saturating_sub(elapsed))
        });
        for id in self.followers_of(leader) {
            let elapsed = self
                .job(id)
                .and_then(Job::attempt)
                .map(|attempt| attempt.elapsed(stamp.uptime));
            if let Some(allocation) = self.allocation_mut(id) {
                allocation.time_limit = leader_left.map(|left| left + elapsed.unwrap_or_default());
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
                .entry(self.leader_of(id).unwrap_or(id))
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
