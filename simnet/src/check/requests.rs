//! What owners and operators have asked of jobs and of the queue, and what that forbids.

use std::time::Duration;

use banyan_api::message::{Await, Change, Request};
use banyan_sched::{Event, JobId, JobName, QueueState, Timestamp};

use super::faults::{OPEN, Span};
use super::rights::Caller;
use super::{Invariant, Verdict};
use crate::client::Id;
use crate::{Job, Time, Uid};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Cancel,
    Signal,
    ReleaseNodes,
    Hold,
    Release,
    Limit(Option<Duration>),
    StopQueue,
    StartQueue,
}

/// A job as requests can name it.
#[derive(Clone, Copy)]
pub(super) struct Subject {
    pub id: JobId,
    pub array: Option<(JobId, u32)>,
}

struct Record {
    command: Id,
    caller: Caller,
    kind: Kind,
    /// `None` for all jobs.
    job: Option<JobName>,
    /// When it can have taken effect. It is open unless it was acknowledged.
    span: Span,
}

/// Those that the caller had the right to make, and that were not refused.
#[derive(Default)]
pub(super) struct Requests(Vec<Record>);

impl Subject {
    fn is_called(self, name: JobName) -> bool {
        let is_member =
            |(array, index)| name.id == array && name.index.is_none_or(|named| named == index);
        name.id == self.id || self.array.is_some_and(is_member)
    }
}

impl Requests {
    pub fn begin(&mut self, now: Time, command: Id, caller: Caller, request: &Request) {
        let each = |kind, jobs: &[JobName]| (kind, Vec::from_iter(jobs.iter().copied().map(Some)));
        let (kind, jobs) = match request {
            Request::Await(Await::Shutdown(_)) => (Kind::Cancel, vec![None]),
            Request::Change(change) => match change {
                Change::Cancel(jobs) => each(Kind::Cancel, jobs),
                Change::Signal { jobs, .. } => each(Kind::Signal, jobs),
                Change::ReleaseNodes { job, .. } => each(Kind::ReleaseNodes, &[*job]),
                Change::Hold {
                    jobs,
                    is_held: true,
                } => each(Kind::Hold, jobs),
                Change::Hold { jobs, .. } => each(Kind::Release, jobs),
                Change::Amend { jobs, amendment } => match amendment.time_limit {
                    Some(limit) => each(Kind::Limit(limit.or(None)), jobs),
                    None => return,
                },
                Change::Queue {
                    partitions,
                    state: QueueState::Stopped,
                } if partitions.is_empty() => (Kind::StopQueue, vec![None]),
                Change::Queue {
                    state: QueueState::Stopped,
                    ..
                } => return,
                // New settings may bring a partition that has not been stopped.
                Change::Queue { .. } | Change::Configure(_) => (Kind::StartQueue, vec![None]),
                _ => return,
            },
            _ => return,
        };
        self.0.extend(jobs.into_iter().map(|job| Record {
            command,
            caller,
            kind,
            job,
            span: now..OPEN,
        }));
    }

    pub fn acknowledge(&mut self, now: Time, command: Id) {
        (self.0.iter_mut().filter(|record| record.command == command))
            .for_each(|record| record.span.end = now);
    }

    pub fn refuse(&mut self, command: Id) {
        self.0.retain(|record| record.command != command);
    }

    /// A forced recovery may lose what was acknowledged.
    pub fn distrust(&mut self) {
        self.0.iter_mut().for_each(|record| record.span.end = OPEN);
    }

    pub fn has(&self, job: Subject, kind: Kind) -> bool {
        self.of(job).any(|record| record.kind == kind)
    }

    /// The shortest time limit that the job may have had.
    pub fn least_limit(&self, job: Subject, submitted: &Job) -> Option<Duration> {
        let amended = self.limits(job).filter_map(|(_, limit)| limit);
        amended.chain(submitted.time_limit).min()
    }

    /// Fails if a job leaves the queue that is surely held, or while the queue is surely stopped.
    /// `held_by` is its owner if it was submitted held.
    pub fn check_departure(
        &self,
        job: Subject,
        held_by: Option<Uid>,
        was_active_until: Option<Time>,
    ) -> Verdict {
        let acknowledged = |kind| {
            (self.of(job)).filter(move |record| record.kind == kind && record.span.end != OPEN)
        };
        let may_follow = |kind, since: Time| {
            (self.of(job)).filter(move |record| record.kind == kind && record.span.end >= since)
        };
        // A hold takes only those members of an array that are in the queue.
        let holds = acknowledged(Kind::Hold)
            .filter(|hold| was_active_until.is_none_or(|until| until < hold.span.start))
            .map(|hold| (hold.span.start, hold.caller.uid));
        for (since, holder) in holds.chain(held_by.map(|owner| (Time::ZERO, owner))) {
            let lifts =
                |release: &Record| release.caller.is_operator || release.caller.uid == holder;
            Invariant::InTurn.require(may_follow(Kind::Release, since).any(lifts), || {
                format!(
                    "job {} leaves the queue, but uid {holder} has held it since {since:?}",
                    job.id
                )
            })?;
        }
        acknowledged(Kind::StopQueue).try_for_each(|stop| {
            let since = stop.span.start;
            Invariant::InTurn.require(may_follow(Kind::StartQueue, since).next().is_some(), || {
                format!(
                    "job {} leaves a queue that is stopped since {since:?}",
                    job.id
                )
            })
        })
    }

    /// Fails if a job's owner has given it more time after it had left the queue.
    pub fn check_extension(
        &self,
        job: Subject,
        submitted: &Job,
        events: &[(Timestamp, Event)],
    ) -> Verdict {
        let is_update =
            |event: &Event| matches!(event, Event::Amend(parts) if parts.contains("time limit"));
        let first = events.iter().position(|(_, event)| is_update(event));
        let Some((first, own)) = first.zip(submitted.time_limit) else {
            return Ok(());
        };
        let was_active = events[..first]
            .iter()
            .rev()
            .find_map(|(_, event)| match event {
                Event::Prepare(_) | Event::Start { .. } => Some(true),
                Event::PutBack | Event::Requeue => Some(false),
                _ => None,
            });
        let is_allowed = |(caller, limit): (Caller, Option<Duration>)| {
            caller.is_operator || limit.is_some_and(|limit| limit <= own)
        };
        Invariant::Rights.require(
            was_active != Some(true) || self.limits(job).any(is_allowed),
            || {
                format!(
                    "job {} got more time out of the queue, and from no operator",
                    job.id
                )
            },
        )
    }

    fn limits(&self, job: Subject) -> impl Iterator<Item = (Caller, Option<Duration>)> {
        self.of(job).filter_map(|record| match record.kind {
            Kind::Limit(limit) => Some((record.caller, limit)),
            _ => None,
        })
    }

    fn of(&self, job: Subject) -> impl Iterator<Item = &Record> {
        (self.0.iter()).filter(move |record| record.job.is_none_or(|name| job.is_called(name)))
    }
}
