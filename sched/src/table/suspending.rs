//! Suspends and resumes running jobs.
//!
//! A suspended job keeps everything but its cores. Its processes stay bound to those cores, so it resumes only
//! once every job that may have been given them has left its nodes. While it waits for that, its cores count in
//! the ledger again, and only a job that could preempt it gets them.

use banyan_base::NodeId;

use super::JobTable;
use crate::handovers::Handover;
use crate::{
    Attempt, AttemptId, Event, Job, JobId, JobReason, JobState, Reservation, ReservationTimes,
    Resources, Stamp, Suspension,
};

/// Why an operator cannot suspend or resume a job. The wording follows the job's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the wording describes each variant")]
pub enum SuspendRefusal {
    #[error("is not running")]
    NotRunning,
    #[error("is ending already")]
    Ending,
    #[error("runs for a parent or in a child instance, and cannot be suspended")]
    Delegated,
    #[error(
        "cannot be suspended: it shares its cores, keeps its nodes for one user, or began under an older release"
    )]
    Unsupported,
    #[error("is not suspended")]
    NotSuspended,
    #[error("is suspended for a more urgent job, and resumes when that has ended")]
    Preempted,
}

impl JobTable {
    fn suspension_mut(&mut self, id: JobId) -> Option<&mut Suspension> {
        self.attempt_mut(id)?.suspension.as_deref_mut()
    }

    /// Suspends a job and the rest of its group until [`Self::resume`]. Needs cluster version 2.
    pub fn suspend(
        &mut self,
        stamp: Stamp,
        id: JobId,
        reason: JobReason,
    ) -> Result<(), SuspendRefusal> {
        let attempt = self
            .attempt_of(id)
            .filter(|attempt| !attempt.desired_state.is_queued);
        let attempt = attempt.ok_or(SuspendRefusal::NotRunning)?;
        if attempt.is_leaving() {
            return Err(SuspendRefusal::Ending);
        } else if attempt.is_delegated() || self.remote_origin(id).is_some() {
            return Err(SuspendRefusal::Delegated);
        } else if !self.can_suspend_group(id) {
            return Err(SuspendRefusal::Unsupported);
        }
        self.suspend_group(stamp, id, reason, true);
        Ok(())
    }

    pub(super) fn can_suspend_group(&self, id: JobId) -> bool {
        let mut attempts = self
            .group_of(id)
            .into_iter()
            .filter_map(|member| self.attempt_of(member));
        attempts.all(|attempt| attempt.can_be_suspended)
    }

    /// Undoes [`Self::suspend`]. The job runs on once its cores are free.
    pub fn resume(&mut self, id: JobId) -> Result<(), SuspendRefusal> {
        let suspension = self
            .attempt_of(id)
            .and_then(|attempt| attempt.suspension.as_ref());
        if !suspension
            .ok_or(SuspendRefusal::NotSuspended)?
            .is_by_operator
        {
            return Err(SuspendRefusal::Preempted);
        }
        for member in self.group_of(id) {
            if let Some(suspension) = self.suspension_mut(member) {
                suspension.is_by_operator = false;
            }
        }
        self.unblocked.insert(id);
        Ok(())
    }

    pub(super) fn suspend_group(
        &mut self,
        stamp: Stamp,
        id: JobId,
        reason: JobReason,
        is_by_operator: bool,
    ) {
        for member in self.group_of(id) {
            self.return_to_queue(member);
            if let Some(suspension) = self.suspension_mut(member) {
                suspension.is_by_operator |= is_by_operator;
            } else if let Some(attempt) = self.attempt_mut(member) {
                attempt.suspension = Some(Box::new(Suspension {
                    since: stamp.uptime,
                    is_by_operator,
                    is_confirmed: false,
                    has_freed_cores: false,
                }));
                let nodes = attempt
                    .remaining
                    .keys()
                    .filter(|&&node| !attempt.has_ended_on(node));
                let nodes = Vec::from_iter(nodes.map(|&node| (node, member)));
                self.end_prefill(member);
                self.handovers.suspended.extend(nodes);
                self.handovers.unconfirmed.insert(member);
                self.record_event(stamp, member, Event::Suspend(reason.clone()));
                self.update_desired_state(member, |desired| desired.is_suspended = true);
                self.record_transition(member, JobState::Suspended);
            }
        }
        self.unblocked.insert(id);
    }

    /// The suspended attempts whose nodes have yet to confirm that they have stopped the processes.
    pub fn unconfirmed_suspensions(&self) -> impl Iterator<Item = &Attempt> {
        self.handovers
            .unconfirmed
            .iter()
            .filter_map(|&id| self.attempt_of(id))
    }

    /// Records that all of a suspended attempt's nodes have this revision of its desired state.
    pub fn confirm_suspension(&mut self, id: AttemptId, revision: u32) {
        let Some(attempt) = self
            .attempt(id)
            .filter(|attempt| attempt.desired_state.revision == revision)
        else {
            return;
        };
        let nodes = Vec::from_iter(attempt.remaining.keys().copied());
        if let Some(suspension) = self.suspension_mut(id.job) {
            suspension.is_confirmed = true;
            self.handovers.unconfirmed.remove(&id.job);
            self.unblocked.insert(id.job);
            for node in nodes {
                self.unblocked
                    .extend(self.handovers.complete(id.job, node, Handover::Suspended));
            }
        }
    }

    /// Call this before a launch takes `needed` on a node. If it may get the cores of a suspended job there, it
    /// waits until that job has stopped, and that job waits until it has left.
    pub(super) fn borrow_cores(
        &mut self,
        id: JobId,
        node: NodeId,
        needed: &Resources,
        capacity: &Resources,
    ) {
        let suspended = Vec::from_iter(self.handovers.suspended_on(node));
        if suspended.is_empty() || needed.cores == 0 {
            return;
        }
        let freed_cores = suspended.iter().filter_map(|&other| {
            let attempt = self.attempt_of(other)?;
            let (_, share) = attempt.remaining.get(&node)?;
            Some(share.cores - attempt.held(share).cores)
        });
        let cores = self.ledger.used(node).cores + freed_cores.sum::<u32>() + needed.cores;
        let reserved = self.reservations().filter(|own| own.nodes.contains(node));
        let cores = reserved
            .filter_map(|own| own.spec.cores_per_node)
            .fold(cores, u32::saturating_add);
        if cores <= capacity.cores && !needed.restricts_neighbours() {
            return;
        }
        for other in suspended {
            let is_stopped = self
                .attempt_of(other)
                .is_some_and(|attempt| attempt.desired_state.stop);
            if !is_stopped {
                self.handovers.add(other, id, node, Handover::Gone);
            }
            if self.handovers.unconfirmed.contains(&other)
                && !self.handovers.awaits(id, other, node)
            {
                self.handovers.add(id, other, node, Handover::Suspended);
            }
        }
    }

    /// A reservation that the suspended job would now run into, and would not have without its suspensions. It
    /// stays suspended until that has ended. Reserved licences do not count: the job would keep its own meanwhile.
    pub fn reservation_before_resume(&self, stamp: Stamp, id: JobId) -> Option<&Reservation> {
        let (job, attempt) = self.job(id).zip(self.attempt_of(id))?;
        let limit = job.allocation.as_ref()?.time_limit?;
        let time_left = limit.saturating_sub(attempt.elapsed(stamp.uptime));
        let planned_end = job.records.last()?.began.after(limit);
        let period = ReservationTimes::span(stamp.wall, Some(time_left));
        let holding_now = |other: &&Reservation| {
            let is_met = attempt
                .remaining
                .keys()
                .any(|&node| other.nodes.contains(node));
            let is_own = job
                .allocation
                .as_ref()
                .and_then(|own| own.reservation.as_ref())
                == Some(&other.spec.name);
            is_met
                && !is_own
                && other
                    .spec
                    .times
                    .span_at(stamp.wall)
                    .is_some_and(|span| span.start >= planned_end)
        };
        (self.reservations().find(holding_now)).or_else(|| {
            self.reservation_in_the_way(
                id,
                &Resources::default(),
                planned_end.max(period.start),
                period.end,
            )
        })
    }

    /// Resumes the job's group if nothing keeps it suspended. Otherwise frees or keeps its cores, as the reason
    /// for the suspension calls for.
    pub(super) fn review_suspension(&mut self, stamp: Stamp, id: JobId) {
        let suspension_of =
            |member| Some((member, **self.attempt_of(member)?.suspension.as_ref()?));
        let members = Vec::from_iter(self.group_of(id).into_iter().filter_map(suspension_of));
        let is_stopped = |&(member, _): &(JobId, Suspension)| {
            self.attempt_of(member).is_some_and(Attempt::is_leaving)
        };
        if members
            .iter()
            .any(|member| !member.1.is_confirmed || is_stopped(member))
        {
            return;
        }
        let is_parked = |&(member, suspension): &(JobId, Suspension)| {
            suspension.is_by_operator || self.reservation_before_resume(stamp, member).is_some()
        };
        let frees_cores = members.iter().any(is_parked);
        let is_free = members
            .iter()
            .all(|&(member, _)| self.awaited_jobs(member).next().is_none());
        for (member, suspension) in members {
            if suspension.has_freed_cores != frees_cores {
                self.set_cores_freed(member, frees_cores);
            }
            if is_free && !frees_cores {
                self.resume_attempt(stamp, member, suspension);
            }
        }
    }

    fn set_cores_freed(&mut self, id: JobId, is_freed: bool) {
        let shares = self
            .attempt_of(id)
            .into_iter()
            .flat_map(|attempt| &attempt.remaining);
        for (node, cores) in
            Vec::from_iter(shares.map(|(&node, (_, share))| (node, share.only_cores())))
        {
            match is_freed {
                true => self.free_on_node(id, node, &cores),
                false => self.take_on_node(id, node, &cores),
            }
        }
        if let Some(suspension) = self.suspension_mut(id) {
            suspension.has_freed_cores = is_freed;
        }
    }

    fn resume_attempt(&mut self, stamp: Stamp, id: JobId, suspension: Suspension) {
        let paused = stamp.uptime.saturating_sub(suspension.since);
        let Some(attempt) = self.attempt_mut(id) else {
            return;
        };
        (attempt.suspension, attempt.began) = (None, attempt.began + paused);
        for node in Vec::from_iter(attempt.remaining.keys().copied()) {
            self.handovers.suspended.remove(&(node, id));
        }
        if let Some(record) = self.job_mut(id).and_then(Job::open_record) {
            record.add_suspension(paused);
        }
        self.cut_to_reservation(stamp, id);
        self.record_event(stamp, id, Event::Resume);
        self.update_desired_state(id, |desired| desired.is_suspended = false);
        self.record_transition(id, JobState::Running);
    }
}
