//! Records what owners and operators have asked of jobs and of the queue, and checks that jobs obey those
//! requests.

use std::time::Duration;

use banyan_api::message::{Await, Change, Request};
use banyan_sched::{EndCause, Event, JobId, JobSelector, JobState, QueueState, Timestamp};

use super::faults::{OPEN_END, TimeSpan};
use super::rights::Caller;
use super::{Invariant, SimResult};
use crate::client::CommandId;
use crate::{Job, Time, Uid};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RequestKind {
    Cancel,
    Requeue { is_held: bool },
    Signal,
    ReleaseNodes,
    Hold,
    Release,
    SetTimeLimit(Option<Duration>),
    StopQueue,
    StartQueue,
}

/// The ids by which a request can name a job: its own, or its array's id and its index.
#[derive(Clone, Copy)]
pub(super) struct JobIdentity {
    pub id: JobId,
    pub array: Option<(JobId, u32)>,
}

struct RequestRecord {
    command: CommandId,
    caller: Caller,
    kind: RequestKind,
    /// `None` for all jobs.
    job: Option<JobSelector>,
    /// When the request can have taken effect. The span stays open until the request is acknowledged.
    span: TimeSpan,
}

/// The requests that their callers had the right to make, and that were not refused.
#[derive(Default)]
pub(super) struct RequestHistory(Vec<RequestRecord>);

impl JobIdentity {
    fn matches_name(self, name: JobSelector) -> bool {
        let is_member =
            |(array, index)| name.id == array && name.index.is_none_or(|named| named == index);
        name.id == self.id || self.array.is_some_and(is_member)
    }
}

impl RequestHistory {
    pub fn begin(&mut self, now: Time, command: CommandId, caller: Caller, request: &Request) {
        let each =
            |kind, jobs: &[JobSelector]| (kind, Vec::from_iter(jobs.iter().copied().map(Some)));
        let (kind, jobs) = match request {
            Request::Await(Await::Shutdown(_)) => (RequestKind::Cancel, vec![None]),
            Request::Change(change) => match change {
                Change::Cancel(jobs) => each(RequestKind::Cancel, jobs),
                &Change::Requeue { ref jobs, is_held } => {
                    each(RequestKind::Requeue { is_held }, jobs)
                }
                Change::Signal { jobs, .. } => each(RequestKind::Signal, jobs),
                Change::ReleaseNodes { job, .. } => each(RequestKind::ReleaseNodes, &[*job]),
                Change::Hold { jobs, is_held } if *is_held => each(RequestKind::Hold, jobs),
                Change::Hold { jobs, .. } => each(RequestKind::Release, jobs),
                Change::Update { jobs, update, .. } => match update.time_limit {
                    Some(limit) => each(RequestKind::SetTimeLimit(limit.or(None)), jobs),
                    None => return,
                },
                Change::Queue { partitions, state } if *state == QueueState::Stopped => {
                    if !partitions.is_empty() {
                        return;
                    }
                    (RequestKind::StopQueue, vec![None])
                }
                // New settings may bring a partition that has not been stopped.
                Change::Queue { .. } | Change::Configure(_) => {
                    (RequestKind::StartQueue, vec![None])
                }
                _ => return,
            },
            _ => return,
        };
        self.0.extend(jobs.into_iter().map(|job| RequestRecord {
            command,
            caller,
            kind,
            job,
            span: now..OPEN_END,
        }));
    }

    pub fn acknowledge(&mut self, now: Time, command: CommandId) {
        for record in self.0.iter_mut().filter(|record| record.command == command) {
            record.span.end = now;
        }
    }

    pub fn refuse(&mut self, command: CommandId) {
        self.0.retain(|record| record.command != command);
    }

    /// Reopens every request's span, as a forced recovery may lose changes that were acknowledged.
    pub fn forget_acknowledgements(&mut self) {
        for record in &mut self.0 {
            record.span.end = OPEN_END;
        }
    }

    pub fn has(&self, job: JobIdentity, kind: RequestKind) -> bool {
        self.of_kind(job, kind).next().is_some()
    }

    /// Whether such a request can have taken effect at `time` or later.
    pub fn has_since(&self, job: JobIdentity, kind: RequestKind, time: Time) -> bool {
        self.of_kind(job, kind)
            .any(|record| record.span.end >= time)
    }

    /// The shortest time limit that the job may have had.
    pub fn min_time_limit(&self, job: JobIdentity, submitted: &Job) -> Option<Duration> {
        let updated = self.time_limit_updates(job).filter_map(|(_, limit)| limit);
        updated.chain(submitted.time_limit).min()
    }

    /// Called when a job leaves the queue. Fails if the job is certainly held, or the queue is certainly
    /// stopped. `held_by` is the job's owner if the job was submitted with a hold.
    pub fn check_dequeue(
        &self,
        job: JobIdentity,
        held_by: Option<Uid>,
        was_active_until: Option<Time>,
    ) -> SimResult {
        let id = job.id;
        let of_kind = |kind| self.of_kind(job, kind);
        let acknowledged = |kind| of_kind(kind).filter(|record| record.span.end != OPEN_END);
        let may_follow =
            |kind, since: Time| of_kind(kind).filter(move |record| record.span.end >= since);
        // A hold on an array affects only its queued members, so skip the holds that began before this job
        // last returned to the queue.
        let holds = acknowledged(RequestKind::Hold)
            .filter(|hold| was_active_until.is_none_or(|until| until < hold.span.start))
            .chain(
                acknowledged(RequestKind::Requeue { is_held: true })
                    .filter(|_| job.array.is_none()),
            )
            .map(|hold| (hold.span.start, hold.caller.uid));
        for (since, holder) in holds.chain(held_by.map(|owner| (Time::ZERO, owner))) {
            let lifts = |release: &RequestRecord| {
                release.caller.is_operator || release.caller.uid == holder
            };
            let may_be_released = may_follow(RequestKind::Release, since).any(lifts);
            Invariant::InTurn.require(may_be_released, || {
                format!("job {id} leaves the queue, but uid {holder} has held it since {since:?}")
            })?;
        }
        acknowledged(RequestKind::StopQueue).try_for_each(|stop| {
            let since = stop.span.start;
            let may_be_started = may_follow(RequestKind::StartQueue, since).next().is_some();
            Invariant::InTurn.require(may_be_started, || {
                format!("job {id} leaves a queue that is stopped since {since:?}")
            })
        })
    }

    /// Fails if a job was requeued more often than users asked.
    pub fn check_requeue_count(&self, job: JobIdentity, record: &banyan_sched::Job) -> SimResult {
        let stops = record
            .events
            .iter()
            .filter(|event| is_stop_for_requeue(event));
        let (id, stops) = (job.id, stops.count());
        Invariant::TrueRequeue.require(stops <= self.requeues(job).count(), || {
            format!("job {id} was requeued {stops} times, which is more often than users asked")
        })
    }

    /// Fails if a job has ended although a requeue was acknowledged. A request for an array may skip some
    /// members, and a cancel overrides a requeue.
    pub fn check_requeue_is_obeyed(
        &self,
        job: JobIdentity,
        record: &banyan_sched::Job,
    ) -> SimResult {
        let (id, state) = (job.id, record.state());
        let mut attempts = record.events.rsplit(|(_, event)| *event == Event::Requeue);
        let is_last_stopped = attempts
            .next()
            .is_some_and(|events| events.iter().any(is_stop_for_requeue));
        let is_owed = job.array.is_none()
            && self
                .requeues(job)
                .any(|request| request.span.end != OPEN_END);
        let is_ignored =
            is_last_stopped || (is_owed && !record.events.iter().any(is_stop_for_requeue));
        let has_run_out = state.has_ended() && state != JobState::Cancelled;
        Invariant::TrueRequeue.require(!(has_run_out && is_ignored), || {
            format!("job {id} is {state:?}, although a user has requeued it")
        })
    }

    /// Fails if a job's owner has raised its time limit after the job had left the queue.
    pub fn check_time_extension(
        &self,
        job: JobIdentity,
        submitted: &Job,
        events: &[(Timestamp, Event)],
    ) -> SimResult {
        let is_update =
            |event: &Event| matches!(event, Event::Update(parts) if parts.contains("time limit"));
        let first = events.iter().position(|(_, event)| is_update(event));
        let Some((first, original_limit)) = first.zip(submitted.time_limit) else {
            return Ok(());
        };
        let mut earlier = events[..first].iter().rev();
        let was_active = earlier.find_map(|(_, event)| match event {
            Event::Prepare(_) | Event::Start { .. } => Some(true),
            Event::PutBack | Event::Requeue => Some(false),
            _ => None,
        });
        let is_allowed = |(caller, limit): (Caller, Option<Duration>)| {
            caller.is_operator || limit.is_some_and(|limit| limit <= original_limit)
        };
        let is_rightful = was_active != Some(true) || self.time_limit_updates(job).any(is_allowed);
        Invariant::Rights.require(is_rightful, || {
            let id = job.id;
            format!("job {id} got more time out of the queue, and from no operator")
        })
    }

    fn requeues(&self, job: JobIdentity) -> impl Iterator<Item = &RequestRecord> {
        (self.for_job(job)).filter(|record| matches!(record.kind, RequestKind::Requeue { .. }))
    }

    fn time_limit_updates(
        &self,
        job: JobIdentity,
    ) -> impl Iterator<Item = (Caller, Option<Duration>)> {
        self.for_job(job).filter_map(|record| match record.kind {
            RequestKind::SetTimeLimit(limit) => Some((record.caller, limit)),
            _ => None,
        })
    }

    fn of_kind(&self, job: JobIdentity, kind: RequestKind) -> impl Iterator<Item = &RequestRecord> {
        self.for_job(job).filter(move |record| record.kind == kind)
    }

    fn for_job(&self, job: JobIdentity) -> impl Iterator<Item = &RequestRecord> {
        (self.0.iter()).filter(move |record| record.job.is_none_or(|name| job.matches_name(name)))
    }
}

fn is_stop_for_requeue((_, event): &(Timestamp, Event)) -> bool {
    matches!(event, Event::EndCause(EndCause::Requeued, _))
}
