//! Traces where and when each job ran, both in the instance where it was submitted (its origin) and in the
//! child instances that it was delegated to.

use std::collections::BTreeMap;

use banyan_sched::{DelegationId, EndCause, Event, Job, JobId, Phase, hostlist};

use super::faults::{OPEN_END, TimeSpan, overlaps};
use super::parse_node_name;
use crate::job::SubmissionTag;
use crate::{InstanceIndex, Node, Sim, Time};

/// A submission's tag and an array index. Unlike a job id, this names the same job in every instance.
pub(super) type JobKey = (SubmissionTag, Option<u32>);

/// What one instance did with a job between two requeues. A trace exists only once the job has left the
/// queue.
#[derive(Clone, Debug)]
pub(super) struct AttemptTrace {
    pub instance: InstanceIndex,
    job: JobId,
    /// How often the job had been requeued before this attempt.
    requeues: usize,
    pub is_remote: bool,
    /// From when the job first left the queue until it last returned to the queue or ended.
    pub span: TimeSpan,
    /// When the log recorded the start of the tasks.
    pub started: Option<Time>,
    is_requeued: bool,
    /// The job's launch count and the id of its delegation. The pair changes each time that the job leaves
    /// the queue.
    dequeue_id: (u32, Option<DelegationId>),
    /// The machine that the job was last prefilled on. No event names that machine until the job has started.
    prefilled_on: Option<Node>,
    events: Vec<Event>,
}

/// What has happened to a job since it was last observed.
#[derive(Default)]
pub(super) struct JobChanges {
    pub has_left_queue: bool,
    /// The job has started and is pending again, but has no requeue event. That is a violation.
    pub is_back_without_requeue: bool,
    /// The last time that the job was out of the queue, before these changes.
    pub was_active_until: Option<Time>,
    /// The attempts that have lost a node, whether they were requeued or kept running.
    pub node_losses: Vec<AttemptTrace>,
}

#[derive(Default)]
pub(super) struct AttemptTraces(BTreeMap<JobKey, Vec<AttemptTrace>>);

/// The machines in a hostlist, except for those in child instances.
fn nodes_in(hosts: &str) -> impl Iterator<Item = Node> + use<> {
    let names = hostlist::expand(hosts).unwrap_or_default();
    names.into_iter().filter_map(|name| parse_node_name(&name))
}

/// The machine that a `NodeLost` event names in its message.
fn lost_node(event: &Event) -> Option<Node> {
    let Event::EndCause(EndCause::NodeLost, reason) = event else {
        return None;
    };
    let message = reason.to_string();
    message.split([' ', ':']).find_map(parse_node_name)
}

impl AttemptTrace {
    /// The trace of an exec, which starts as soon as it is submitted and is never requeued.
    pub fn for_exec(instance: InstanceIndex, job: JobId, span: TimeSpan, nodelist: String) -> Self {
        Self {
            started: Some(span.start),
            events: vec![Event::Start { nodes: 0, nodelist }],
            ..Self::new(instance, job, 0, span)
        }
    }

    /// Whether the attempt was cancelled, requeued, preempted or timed out before any loss of a node ended it.
    pub fn was_stopped(&self) -> bool {
        use EndCause::{Cancelled, NodeLost, Preempted, PreemptedForRequeue, Requeued, Timeout};
        let is_loss = |event: &Event| matches!(event, Event::EndCause(NodeLost, _));
        let mut before_loss = self.events.iter().take_while(|event| !is_loss(event));
        before_loss.any(|event| {
            matches!(
                event,
                Event::EndCause(
                    Cancelled | Requeued | Timeout | Preempted | PreemptedForRequeue,
                    _
                )
            )
        })
    }

    fn new(instance: InstanceIndex, job: JobId, requeues: usize, span: TimeSpan) -> Self {
        Self {
            instance,
            job,
            requeues,
            is_remote: false,
            span,
            started: None,
            is_requeued: false,
            dequeue_id: (0, None),
            prefilled_on: None,
            events: Vec::new(),
        }
    }

    /// The machines that ran the attempt's tasks, or the machine that it is prefilled on.
    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        let started = self.events.iter().flat_map(|event| match event {
            Event::Start { nodelist, .. } => nodes_in(nodelist),
            _ => nodes_in(""),
        });
        started.chain(self.prefilled_on.filter(|_| self.started.is_none()))
    }

    /// The machines that prepared for the attempt, including spares.
    pub fn prepared_nodes(&self) -> impl Iterator<Item = Node> {
        self.events.iter().flat_map(|event| match event {
            Event::Prepare(hosts) | Event::Spare(hosts) => nodes_in(hosts),
            _ => nodes_in(""),
        })
    }

    /// The instances that the attempt was delegated to.
    pub fn delegated_to(&self) -> impl Iterator<Item = InstanceIndex> {
        let lists = self.events.iter().filter_map(|event| match event {
            Event::Delegate(names) => Some(names),
            _ => None,
        });
        let names = lists.flat_map(|names| names.split(", "));
        names.filter_map(Sim::parse_instance_name)
    }

    /// The reason of the last child that has refused the job.
    pub fn last_refusal(&self) -> Option<String> {
        self.events.iter().rev().find_map(|event| match event {
            Event::Return(Some(reason)) => Some(reason.to_string()),
            _ => None,
        })
    }

    fn has_event(&self, is_wanted: impl Fn(&Event) -> bool) -> bool {
        self.events.iter().any(is_wanted)
    }
}

impl AttemptTraces {
    /// Updates a job's traces from its events in one instance's state, and returns what is new.
    ///
    /// The checker sees only the state after a turn, in which a job may have passed through several phases.
    /// So the traces are rebuilt from the job's events, which each `Requeue` divides into attempts:
    ///
    /// ```text
    /// Prepare Start EndCause | Requeue | Prepare Start
    /// trace 0: requeued                  trace 1: the last, whose span is open while the job is active
    /// ```
    ///
    /// A trace's times are those at which the checker first saw each change, not those in the events.
    pub fn observe(
        &mut self,
        now: Time,
        instance: InstanceIndex,
        job_key: JobKey,
        id: JobId,
        job: &Job,
        is_remote: bool,
    ) -> JobChanges {
        let attempts = self.0.entry(job_key).or_default();
        let is_own = |attempt: &AttemptTrace| (attempt.instance, attempt.job) == (instance, id);
        let latest = attempts.iter().rfind(|attempt| is_own(attempt));
        let mut changes = JobChanges {
            was_active_until: latest.map(|attempt| attempt.span.end.min(now)),
            ..JobChanges::default()
        };
        let is_active = !matches!(job.phase, Phase::Pending | Phase::Ended(_));
        let events_by_attempt =
            Vec::from_iter(job.events.split(|(_, event)| *event == Event::Requeue));
        for (number, events) in events_by_attempt.iter().enumerate() {
            let is_last = number + 1 == events_by_attempt.len();
            let leaves_queue = |(_, event): &(_, Event)| {
                use Event::{Delegate, Prepare, Start};
                matches!(event, Delegate(_) | Prepare(_) | Start { .. })
            };
            let known =
                (attempts.iter()).position(|attempt| is_own(attempt) && attempt.requeues == number);
            let attempt = match known {
                // This attempt's requeue was seen before, so its trace is final and its loss was reported.
                Some(at) if attempts[at].is_requeued && !is_last => continue,
                Some(at) => &mut attempts[at],
                // The job has not left the queue in this attempt: it still waits, or has ended there.
                None if is_last && !is_active && !events.iter().any(leaves_queue) => continue,
                None => attempts.push_mut(AttemptTrace::new(instance, id, number, now..now)),
            };
            let survives = |event: &Event| matches!(event, Event::Survive(_));
            let had_survived = attempt.has_event(survives);
            attempt.events = events.iter().map(|(_, event)| event.clone()).collect();
            let has_started = attempt.has_event(|event| matches!(event, Event::Start { .. }));
            attempt.started = has_started.then(|| attempt.started.unwrap_or(now));
            (attempt.is_remote, attempt.is_requeued, attempt.span.end) = (is_remote, !is_last, now);
            if let Some(current) = job.attempt()
                && is_last
                && current.is_prefilled
            {
                attempt.prefilled_on = nodes_in(&current.nodelist).next();
            } else if !is_last && attempt.delegated_to().next().is_none() {
                // The job may have been prefilled and lost within one turn, so that it was never seen as
                // prefilled.
                attempt.prefilled_on = attempt.events.iter().find_map(lost_node);
            }
            changes.is_back_without_requeue =
                is_last && attempt.started.is_some() && matches!(job.phase, Phase::Pending);
            // A requeue that no user or preemption caused is taken as the loss of a node, which the checker must
            // then explain. Of the losses that an attempt survives, only the first is reported.
            let is_intended = attempt.has_event(|event| {
                matches!(
                    event,
                    Event::EndCause(EndCause::Requeued | EndCause::PreemptedForRequeue, _)
                )
            });
            if (!is_last && !is_intended) || (attempt.has_event(survives) && !had_survived) {
                changes.node_losses.push(attempt.clone());
            }
            if is_last && is_active {
                // A job can return to the queue before its start, and leave it again, with no requeue event.
                // Only a change of `dequeue_id` shows that this has happened.
                let dequeue_id = (job.launches, job.delegation());
                changes.has_left_queue =
                    std::mem::replace(&mut attempt.dequeue_id, dequeue_id) != dequeue_id;
                attempt.span.end = OPEN_END;
            }
        }
        changes
    }

    /// Whether the job's origin has seen it start, and has then put it back in the queue.
    pub fn was_requeued_after_start(&self, job_key: JobKey) -> bool {
        let mut attempts = self.0.get(&job_key).into_iter().flatten();
        attempts
            .any(|attempt| !attempt.is_remote && attempt.started.is_some() && attempt.is_requeued)
    }

    /// The last attempt of a job in its origin.
    pub fn last(&self, job_key: JobKey) -> Option<&AttemptTrace> {
        let attempts = self.0.get(&job_key)?;
        attempts.iter().rfind(|attempt| !attempt.is_remote)
    }

    /// `attempt`, followed by the traces from child instances that overlap it in time. Every span is cut off
    /// at the end of `attempt`.
    pub fn with_remote_parts(&self, job_key: JobKey, attempt: &AttemptTrace) -> Vec<AttemptTrace> {
        let traces = self.0.get(&job_key).into_iter().flatten();
        let remote_parts =
            traces.filter(|trace| trace.is_remote && overlaps(&trace.span, &attempt.span));
        let clip = |part: &AttemptTrace| AttemptTrace {
            span: part.span.start..part.span.end.min(attempt.span.end),
            ..part.clone()
        };
        let parts = [attempt].into_iter().chain(remote_parts);
        parts.map(clip).collect()
    }
}
