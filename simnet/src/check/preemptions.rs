//! Checks that each preemption was allowed, and was not in vain.

use std::collections::BTreeMap;

use banyan_sched::{Attempt, Event, JobFact, JobId, Launch, LaunchId, Reason};
use banyan_state::State;

use super::accounting::{key_of, partition_of};
use super::requests::{JobIdentity, RequestKind};
use super::timeline::Timeline;
use super::{Checker, Invariant, SimResult, parse_node_name};
use crate::{Time, node_name};

/// The launches that have preempted a job and are not complete, each with the time of its first preemption.
#[derive(Default)]
pub(super) struct Preemptors(BTreeMap<LaunchId, Time>);

fn is_preempted(attempt: &Attempt) -> bool {
    attempt.preemption.is_some()
        || attempt
            .suspension
            .as_ref()
            .is_some_and(|own| !own.is_by_operator)
}

fn launch_of(state: &State, id: JobId) -> Option<&Launch> {
    state.jobs().get(id)?.0.launch()
}

/// The job for which the entry has preempted or suspended this one.
fn new_preemptor(before: &State, state: &State, id: JobId) -> Option<JobId> {
    let (job, _) = state.jobs().get(id)?;
    let attempt = job.attempt().filter(|attempt| is_preempted(attempt))?;
    let old = before.jobs().attempt(attempt.id);
    match &attempt.preemption {
        Some(preemption) => old
            .is_none_or(|old| old.preemption.is_none())
            .then_some(preemption.by),
        None if old.is_some_and(|old| old.suspension.is_some()) => None,
        None => job.events.iter().rev().find_map(|(_, event)| match event {
            Event::Suspend(Reason::Fact { 0: fact, .. })
                if let [JobFact::Preempted(by)] = **fact =>
            {
                Some(by)
            }
            _ => None,
        }),
    }
}

impl Checker {
    pub(super) fn check_preemptions(
        &mut self,
        now: Time,
        timeline: &mut Timeline,
        before: &State,
        state: &State,
    ) -> SimResult {
        for id in state.jobs().active() {
            let Some((by, (job, definition))) =
                new_preemptor(before, state, id).zip(state.jobs().get(id))
            else {
                continue;
            };
            timeline.victims.extend(key_of(job, &definition));
            timeline.preemptions += 1;
            let (Some(own), Some(other)) = (partition_of(state, id), partition_of(state, by))
            else {
                continue;
            };
            let age = job
                .attempt()
                .map(|attempt| state.stamp().uptime.saturating_sub(attempt.began));
            // A young extension is suspended with its primary.
            let is_old_enough = age >= own.preemption.exempt_time || definition.spec.is_secondary();
            let is_allowed =
                own.tier < other.tier && own.preemption.mode.is_some() && is_old_enough;
            let launch = launch_of(state, by).filter(|_| is_allowed);
            let launch = launch.ok_or_else(|| {
                Invariant::NotInVain.violation(format!("job {id} is preempted at the age of {age:?} by job {by}, which has no right to that or is not starting"))
            })?;
            self.preemptors.0.entry(launch.id).or_insert(now);
        }
        let is_over = |id: &LaunchId, _: &mut Time| {
            launch_of(state, id.job).is_none_or(|launch| launch.id != *id)
        };
        for (id, since) in Vec::from_iter(self.preemptors.0.extract_if(.., is_over)) {
            let Some(((job, definition), launch)) =
                state.jobs().get(id.job).zip(launch_of(before, id.job))
            else {
                continue;
            };
            let identity = JobIdentity {
                id: id.job,
                array: job.index.map(|index| (job.submission, index)),
            };
            let requests = [
                RequestKind::Cancel,
                RequestKind::Requeue { is_held: false },
                RequestKind::Requeue { is_held: true },
            ];
            let has_intervened = requests
                .into_iter()
                .any(|kind| self.requests.has_since(identity, kind, since))
                || self.has_lost_client(state, id.job)
                // For its parent a remote job is still queued, so a hold there takes it back too.
                || definition.spec.remote_origin.as_ref().is_some_and(|origin| {
                    let identity = JobIdentity {
                        id: origin.attempt_at(definition.offset(id.job)).job,
                        array: origin.array.zip(job.index),
                    };
                    let is_asked = |kind| self.requests.has_since(identity, kind, since);
                    is_asked(RequestKind::Hold) || is_asked(RequestKind::Cancel)
                });
            let had_fault = self.launch_had_fault(timeline, before, launch, since..now);
            Invariant::NotInVain.require(
                job.attempt().is_some() || has_intervened || had_fault,
                || {
                    format!(
                        "job {} has preempted others, but does not start: {:?}",
                        id.job, job.events
                    )
                },
            )?;
        }
        Ok(())
    }

    fn has_lost_client(&self, state: &State, id: JobId) -> bool {
        let key = state
            .jobs()
            .get(id)
            .and_then(|(job, definition)| key_of(job, &definition));
        key.is_some_and(|(tag, _)| self.jobs.has_disconnected(tag))
    }

    /// Whether a node of the launch has failed or was drained, or the launch has taken longer than its user allows.
    fn launch_had_fault(
        &self,
        timeline: &Timeline,
        before: &State,
        launch: &Launch,
        span: std::ops::Range<Time>,
    ) -> bool {
        let Some((_, definition)) = before.jobs().get(launch.id.job) else {
            return false;
        };
        let mut machines = launch
            .candidates
            .keys()
            .filter_map(|&node| parse_node_name(before.nodes().name(node)));
        !launch.dropped.is_empty()
            || (definition.spec.resilience.launch_timeout.is_some() && !launch.awaits_room)
            || machines.any(|node| {
                timeline.faults.explains_failed_launch(node, &span)
                    || self.drains.may_have_drained(&node_name(node), &span)
            })
    }
}
