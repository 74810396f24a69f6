//! Takes resources from running jobs for a more urgent one.
//!
//! The urgent job leaves the queue in the entry that preempts its victims, and its resources enter the ledger on
//! top of theirs. So nothing else can take what the victims free, and no limit can stop the job afterwards. Its
//! launch waits until the victims have left its nodes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use banyan_base::{NodeId, NodeSet};

use super::{Effect, JobTable};
use crate::handovers::Handover;
use crate::policy::Standing;
use crate::{
    Attempt, AttemptId, EndCause, Event, GroupRole, JobFact, JobId, JobSpec, LaunchId, Layout,
    Placement, Preemption, PreemptionMode, Resources, Rules, Signal, Stamp, StartPolicy, worse_end,
};

const SIGUSR1: u8 = 10;
const SIGTERM: u8 = 15;

/// What decides whether and how a running job can be preempted.
#[derive(Clone, Copy)]
pub(crate) struct VictimFacts {
    pub standing: Standing,
    pub elapsed: Duration,
    pub time_left: Option<Duration>,
    pub is_leaving: bool,
    pub is_suspended: bool,
    can_be_suspended: bool,
}

/// How a job gets the resources of another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Eviction {
    /// The other job is leaving anyway.
    Await,
    /// It is suspended, and frees only its cores.
    Suspend,
    /// It is stopped in this mode, after this grace period.
    Stop(PreemptionMode, Duration),
}

impl VictimFacts {
    /// Whether the job is leaving, or is suspended, already.
    pub fn loses_nothing(self, eviction: Eviction) -> bool {
        eviction == Eviction::Await || (eviction == Eviction::Suspend && self.is_suspended)
    }

    /// Updates the facts for an eviction that has been planned.
    pub fn record(&mut self, eviction: Eviction) {
        match eviction {
            Eviction::Await => {}
            Eviction::Suspend => self.is_suspended = true,
            Eviction::Stop(_, grace) => {
                self.is_leaving = true;
                self.time_left = Some(self.time_left.map_or(grace, |left| left.min(grace)));
            }
        }
    }

    /// How a job of this standing can get the resources. The error is the time until it can, if it ever can.
    pub fn eviction(
        self,
        policy: StartPolicy,
        preemptor: Standing,
    ) -> Result<Eviction, Option<Duration>> {
        if self.is_leaving {
            return Ok(Eviction::Await);
        }
        let terms = policy
            .preemption_terms(preemptor, self.standing)
            .ok_or(None)?;
        let exempt_for = terms
            .exempt_time
            .unwrap_or_default()
            .saturating_sub(self.elapsed);
        let grace = terms.grace.unwrap_or_default();
        match terms.mode {
            Some(PreemptionMode::Suspend) if self.is_suspended => Ok(Eviction::Suspend),
            _ if !exempt_for.is_zero() => Err(Some(exempt_for).filter(|_| !self.is_suspended)),
            Some(PreemptionMode::Suspend) if self.can_be_suspended => Ok(Eviction::Suspend),
            Some(PreemptionMode::Suspend) | None => {
                Ok(Eviction::Stop(PreemptionMode::Requeue, grace))
            }
            Some(mode) => Ok(Eviction::Stop(mode, grace)),
        }
    }
}

impl Eviction {
    /// What comes free of the resources that the victim holds on a node.
    pub fn freed(self, held: &Resources) -> Cow<'_, Resources> {
        match self {
            Self::Suspend => Cow::Owned(held.only_cores()),
            Self::Await | Self::Stop(..) => Cow::Borrowed(held),
        }
    }
}

impl JobSpec {
    /// Whether the job may preempt others. A job that still needs its parent's approval could do so in vain.
    pub(crate) fn may_preempt(&self) -> bool {
        !matches!(self.group, Some(GroupRole::Component { .. }))
            && self.request.refinements.reservation.is_none()
            && self
                .remote_origin
                .as_ref()
                .is_none_or(|origin| !origin.needs_approval)
    }
}

impl JobTable {
    /// The job's attempt and the facts about it, if its resources could be taken by any job.
    pub(crate) fn victim_facts(
        &self,
        rules: &Rules,
        now: Duration,
        id: JobId,
    ) -> Option<(&Attempt, VictimFacts)> {
        let (job, definition) = self.get(id)?;
        let (attempt, allocation) = job.attempt().zip(job.allocation.as_deref())?;
        if attempt.is_delegated()
            || attempt.desired_state.is_queued
            || allocation.reservation.is_some()
        {
            return None;
        }
        let time_left = job.time_left(now);
        // Keepers stop a job at its time limit by themselves, and tell the table only once it has ended.
        let is_overdue = time_left == Some(Duration::ZERO) && attempt.suspension.is_none();
        let facts = VictimFacts {
            standing: Standing::new(
                rules.partition_index(&allocation.partition)?,
                definition.spec,
            ),
            elapsed: attempt.elapsed(now),
            time_left,
            is_leaving: attempt.is_leaving() || is_overdue,
            is_suspended: attempt.suspension.is_some(),
            can_be_suspended: attempt.can_be_suspended
                && definition.spec.remote_origin.is_none()
                && (self.secondaries.is_empty() || self.can_suspend_group(id)),
        };
        Some((attempt, facts))
    }

    /// The placement's victims that are still there. `None` if any of them may not be preempted, or if a
    /// prefilled job could take its place.
    pub(super) fn check_victims(
        &self,
        stamp: Stamp,
        rules: &Rules,
        preemptor: Standing,
        placement: &Placement,
    ) -> Option<Vec<(JobId, Eviction)>> {
        if placement.victims.is_empty() {
            return Some(Vec::new());
        }
        let queued = self.nodes_with_queued_jobs();
        if !self.spec(placement.job)?.may_preempt()
            || placement.layout.nodes().any(|node| queued.contains(node))
        {
            return None;
        }
        let mut ids = placement.victims.clone();
        ids.sort_unstable();
        ids.dedup();
        let check = |id: &AttemptId| {
            let (_, facts) = self.victim_facts(rules, stamp.uptime, id.job)?;
            Some((
                id.job,
                facts
                    .eviction(self.policy(rules, stamp.uptime), preemptor)
                    .ok()?,
            ))
        };
        ids.iter()
            .filter(|&&id| self.attempt(id).is_some())
            .map(check)
            .collect()
    }

    /// What the victims will free on each node of `layout` where they are.
    pub(super) fn freed_by(
        &self,
        victims: &[(JobId, Eviction)],
        layout: &Layout,
    ) -> BTreeMap<NodeId, Resources> {
        let mut freed = BTreeMap::<_, Resources>::new();
        let wanted = NodeSet::from_iter(layout.nodes().filter(|_| !victims.is_empty()));
        for (attempt, eviction) in victims
            .iter()
            .filter_map(|&(id, eviction)| Some((self.attempt_of(id)?, eviction)))
        {
            for (&node, (_, share)) in attempt
                .remaining
                .iter()
                .filter(|(node, _)| wanted.contains(**node))
            {
                *freed.entry(node).or_default() += &eviction.freed(&attempt.held(share));
            }
        }
        freed
    }

    /// Preempts the victims, and makes the launch of `by` wait for them on the nodes of `freed`.
    pub(super) fn evict(
        &mut self,
        stamp: Stamp,
        by: JobId,
        victims: &[(JobId, Eviction)],
        freed: &BTreeMap<NodeId, Resources>,
    ) {
        for &(id, eviction) in victims {
            let Some(attempt) = self.attempt_of(id) else {
                continue;
            };
            let is_shared =
                |node: &NodeId| freed.contains_key(node) && !attempt.has_ended_on(*node);
            let nodes = Vec::from_iter(attempt.remaining.keys().copied().filter(is_shared));
            match eviction {
                Eviction::Await => {}
                Eviction::Suspend => {
                    self.suspend_group(stamp, id, self.reason(JobFact::Preempted(by)), false)
                }
                Eviction::Stop(mode, grace) => self.preempt(stamp, id, by, mode, grace),
            }
            // The wait for a suspension is that of any job which takes a suspended job's cores.
            for node in nodes.into_iter().filter(|_| eviction != Eviction::Suspend) {
                self.handovers.add(by, id, node, Handover::Gone);
            }
        }
    }

    /// Begins a job's grace period. A component takes its whole group with it, but an extension goes alone.
    fn preempt(
        &mut self,
        stamp: Stamp,
        id: JobId,
        by: JobId,
        mode: PreemptionMode,
        grace: Duration,
    ) {
        let components = self.components(id);
        let id = if components.is_empty() {
            id
        } else {
            JobId(components.start)
        };
        let (Some(spec), Some(attempt)) = (self.spec(id), self.attempt_of(id)) else {
            return;
        };
        if attempt.is_leaving() {
            return;
        }
        // Nothing could use the grace period of a job that is suspended, or that runs no command.
        let has_grace = attempt.suspension.is_none() && !spec.is_secondary() && !grace.is_zero();
        let signal = match (mode, spec.process.warning) {
            (PreemptionMode::Checkpoint, Some(warning)) => Signal {
                skips_children: warning.skips_children,
                ..warning.signal.into()
            },
            (PreemptionMode::Checkpoint, None) => SIGUSR1.into(),
            _ => SIGTERM.into(),
        };
        let cause = match mode {
            PreemptionMode::Cancel => EndCause::Preempted,
            _ => EndCause::PreemptedForRequeue,
        };
        let preemption = Preemption {
            by,
            time: stamp,
            deadline: stamp
                .wall
                .after(if has_grace { grace } else { Duration::ZERO }),
        };
        let (reason, secondaries) = (self.reason(JobFact::Preempted(by)), self.secondaries_of(id));
        for member in secondaries.into_iter().chain([id]) {
            if let Some(attempt) = self.attempt_mut(member) {
                attempt.preemption = Some(Box::new(preemption));
            }
        }
        if !has_grace {
            return self.end_with_cause(stamp, id, cause, reason);
        }
        self.record_event(stamp, id, Event::EndCause(cause, reason.clone()));
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.end_cause = Some(worse_end(attempt.end_cause.take(), (cause, reason)));
        }
        self.handovers.deadlines.insert((preemption.deadline, id));
        self.update_desired_state(id, |desired| desired.add_signal(signal));
    }

    /// Stops the preempted jobs whose grace periods have ended.
    pub(super) fn stop_preempted_jobs(&mut self, stamp: Stamp) {
        while let Some(&(deadline, id)) = self
            .handovers
            .deadlines
            .get_min()
            .filter(|entry| entry.0 <= stamp.wall)
        {
            self.handovers.deadlines.remove(&(deadline, id));
            self.stop_attempt(id);
        }
    }

    /// The jobs that must leave or be suspended before this one goes on, once for each node.
    pub fn awaited_jobs(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.handovers.holders(id)
    }

    /// What is left of the longest grace period among the victims that a launch waits for.
    pub(super) fn wait_for_victims(&self, now: Duration, id: JobId) -> Duration {
        let victims = self.awaited_jobs(id).filter_map(|victim| self.job(victim));
        let leaving = victims.filter(|job| job.attempt().is_some_and(Attempt::is_leaving));
        leaving
            .filter_map(|job| job.time_left(now))
            .max()
            .unwrap_or_default()
    }

    /// Lets the job's launch go on, if it has waited for room and has that now.
    pub(super) fn review_launch(&mut self, id: JobId) {
        let launch = self
            .job(id)
            .and_then(|job| job.launch())
            .map(|launch| launch.id);
        if let Some(launch_id) = launch.filter(|_| self.awaited_jobs(id).next().is_none())
            && let Some(launch) = self.launch_mut(launch_id)
        {
            launch.awaits_room = false;
            self.effects.push(Effect::LaunchChanged(launch_id));
        }
    }

    /// Removes what the indexes have of an attempt that ends.
    pub(super) fn forget_handovers(&mut self, id: JobId) {
        let Some(attempt) = self.attempt_of(id) else {
            return;
        };
        let deadline = attempt
            .preemption
            .as_ref()
            .map(|preemption| (preemption.deadline, id));
        for node in Vec::from_iter(attempt.remaining.keys().copied()) {
            self.leave_node(id, node);
        }
        deadline.map(|entry| self.handovers.deadlines.remove(&entry));
        self.handovers.unconfirmed.remove(&id);
        // The rest of its group may have waited only for this job.
        self.unblocked.extend(self.primary_of(id));
    }

    /// Whether the job has resources on the node: for its tasks, for a launch, or for the epilog of a launch.
    pub(super) fn is_on_node(&self, id: JobId, node: NodeId) -> bool {
        let launch = |number| LaunchId { job: id, number };
        let first_from = |number| {
            self.epilog_allocations
                .range((launch(number), NodeId(0))..)
                .next()
                .map(|(&(own, _), _)| own)
        };
        let mut launches = std::iter::successors(first_from(0), |last| first_from(last.number + 1))
            .take_while(|own| own.job == id);
        launches.any(|own| self.has_epilog_allocation(own, node))
            || self.job(id).is_some_and(|job| {
                job.attempt()
                    .is_some_and(|attempt| !attempt.has_ended_on(node))
                    || job
                        .launch()
                        .is_some_and(|launch| launch.candidates.contains_key(&node))
            })
    }

    pub(super) fn stop_waiting_on(&mut self, id: JobId, node: NodeId) {
        if self.handovers.forget_waiter(id, node) {
            self.unblocked.insert(id);
        }
    }

    /// Records that the job has left a node, for the jobs that wait for that.
    pub(super) fn leave_node(&mut self, id: JobId, node: NodeId) {
        self.stop_waiting_on(id, node);
        self.handovers.suspended.remove(&(node, id));
        self.unblocked
            .extend(self.handovers.complete(id, node, Handover::Gone));
    }
}
