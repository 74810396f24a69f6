//! Judges submissions and starts against the limits that are in force at their entry.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_sched::ResourceKind::{Billing, Nodes};
use banyan_sched::{JobId, Limit, Measure, ResourceKind, Scope};
use banyan_state::State;

use super::AccountingChecker;
use super::active::{ActiveJob, billing, owner_of, partition_of, unscaled};
use super::model::{AppliedLimit, Group};
use crate::check::{Invariant, SimResult};

/// The instance counts time in milliseconds and billing in thousandths, and the model does not round.
const ROUNDING: f64 = 0.002;

/// Whether `amount` is above `value` by more than rounding explains.
fn exceeds(amount: f64, value: f64) -> bool {
    amount > value * (1.0 + ROUNDING) + 10.0 * ROUNDING
}

/// Infinite without a time limit.
fn seconds_allowed(job: &ActiveJob) -> f64 {
    (job.time_limit).map_or(f64::INFINITY, |limit| limit.as_secs_f64())
}

/// The distinct nodes of some jobs. Nodes in children always count as distinct.
fn distinct_nodes<'a>(jobs: impl Iterator<Item = &'a ActiveJob> + Clone) -> f64 {
    let own = BTreeSet::from_iter(jobs.clone().flat_map(ActiveJob::nodes));
    own.len() as f64 + jobs.map(|job| job.delegated[Nodes]).sum::<f64>()
}

impl AccountingChecker {
    pub(super) fn jobs_of<'a>(
        &'a self,
        group: &'a Group,
    ) -> impl Iterator<Item = &'a ActiveJob> + Clone {
        let counts = |job: &&ActiveJob| {
            job.owner
                .as_ref()
                .is_some_and(|owner| self.model.counts_for(owner, group))
        };
        self.active.values().filter(counts)
    }

    fn limits_of(&self, job: &ActiveJob) -> Vec<AppliedLimit> {
        (job.owner.as_ref()).map_or(Vec::new(), |owner| self.model.limits(owner))
    }

    /// Fails if a job that has just left the queue, or has got other nodes, passes a limit. Returns its limits.
    pub(super) fn check_start(
        &self,
        now: Duration,
        id: JobId,
        job: &ActiveJob,
    ) -> SimResult<Vec<AppliedLimit>> {
        let limits = self.limits_of(job);
        for applied in &limits {
            self.check_limit(now, id, job, applied)?;
        }
        Ok(limits)
    }

    /// Fails if a job's longer time limit passes a limit that counts time.
    pub(super) fn check_extension(&self, now: Duration, id: JobId, job: &ActiveJob) -> SimResult {
        // The job is judged by its QOS's present factor, and charged by the one that it started with.
        let is_alike = job.usage_factor == self.model.usage_factor(job.owner.as_ref());
        let mut limits = self.limits_of(job).into_iter();
        limits.try_for_each(|applied| match applied.limit {
            Limit(_, Measure::Held(_)) => Ok(()),
            Limit(scope, _) if scope != Scope::Job && !is_alike => Ok(()),
            _ => self.check_limit(now, id, job, &applied),
        })
    }

    fn check_limit(
        &self,
        now: Duration,
        id: JobId,
        job: &ActiveJob,
        applied: &AppliedLimit,
    ) -> SimResult {
        let (total, value) = (job.total(), applied.value as f64);
        // One entry may start several jobs. The last of those under this limit has seen all the others, but
        // perhaps none of those that the limit does not hold for.
        let jobs = (self.jobs_of(&applied.group))
            .filter(|other| !other.is_new || self.limits_of(other).contains(applied));
        let amount = match applied.limit {
            // For a job from a parent, this limits how many run at once.
            Limit(_, Measure::Submitted) if job.is_remote => jobs
                .filter(|other| other.is_remote || !other.is_new)
                .count() as f64,
            Limit(_, Measure::Submitted) => 0.0,
            Limit(_, Measure::Wall) => seconds_allowed(job),
            Limit(Scope::Min | Scope::Job, Measure::Held(kind)) => total[kind],
            Limit(Scope::Node, Measure::Held(kind)) => job
                .shares
                .values()
                .map(|held| held[kind])
                .fold(0.0, f64::max),
            Limit(_, Measure::Held(kind) | Measure::Time(kind) | Measure::RunningTime(kind))
                if total[kind] == 0.0 =>
            {
                0.0
            }
            Limit(Scope::Job, Measure::Time(kind)) => total[kind] * seconds_allowed(job),
            Limit(_, Measure::Held(Nodes)) => {
                let (before, after) = (
                    distinct_nodes(jobs.clone().filter(|other| !other.is_new)),
                    distinct_nodes(jobs),
                );
                // A job that only shares nodes takes nothing more, even of a limit that has been lowered.
                let own = self
                    .jobs_of(&applied.group)
                    .filter(|other| !std::ptr::eq(*other, job));
                let adds_nodes = after > before
                    && distinct_nodes(own.clone().chain([job])) > distinct_nodes(own);
                if adds_nodes { after } else { 0.0 }
            }
            Limit(_, Measure::Held(kind)) => jobs.map(|other| other.total()[kind]).sum(),
            Limit(_, Measure::Time(kind) | Measure::RunningTime(kind)) if job.rate(kind) == 0.0 => {
                0.0
            }
            Limit(_, Measure::Time(kind)) => {
                let seconds = |other: &ActiveJob| {
                    (other.seconds_run(now)).max(other.kept_seconds().unwrap_or(0.0))
                };
                let kept = jobs.map(|other| other.rate(kind) * seconds(other));
                self.charged(&applied.group)[kind] + kept.sum::<f64>()
            }
            Limit(_, Measure::RunningTime(_)) if job.time_limit.is_none() => f64::INFINITY,
            Limit(_, Measure::RunningTime(kind)) => jobs
                .filter_map(|other| {
                    let left = other.kept_seconds()? - other.seconds_run(now);
                    Some(other.rate(kind) * left.max(0.0))
                })
                .sum(),
        };
        let is_passed = match applied.limit.0 {
            Scope::Min => exceeds(value, amount),
            _ => exceeds(amount, value),
        };
        Invariant::WithinLimits.require(!is_passed, || {
            format!("job {id} brings {applied:?} to {amount}: {job:?}")
        })
    }

    /// Fails if a job that has just been submitted passes a limit on submitted jobs.
    pub(super) fn check_submission(&self, state: &State, id: JobId) -> SimResult {
        let Some(owner) = owner_of(state, id).filter(|_| state.jobs().remote_origin(id).is_none())
        else {
            return Ok(());
        };
        let mut limits = self.model.limits(&owner);
        limits.retain(|applied| applied.limit.1 == Measure::Submitted);
        limits.iter().try_for_each(|applied| {
            let unended = state.jobs().pending().chain(state.jobs().active());
            let owners = unended
                .filter(|&other| other <= id)
                .filter_map(|other| owner_of(state, other));
            let count = owners
                .filter(|other| self.model.counts_for(other, &applied.group))
                .count();
            Invariant::WithinLimits.require(count as u64 <= applied.value, || {
                format!("job {id} brings {applied:?} to {count}")
            })
        })
    }

    /// What the group's running jobs have spent by the uptime `now`, and have not been charged for.
    pub(super) fn uncharged(&self, group: &Group, kind: ResourceKind, now: Duration) -> f64 {
        (self
            .jobs_of(group)
            .map(|job| job.rate(kind) * job.seconds_run(now)))
        .sum()
    }

    /// Whether the job started without a time limit, and uses a budget of which nothing is left.
    pub(super) fn is_over_budget(&self, now: Duration, job: &ActiveJob) -> bool {
        let is_spent = |applied: &AppliedLimit| match applied.limit {
            Limit(Scope::Group | Scope::User, Measure::Time(kind)) if job.rate(kind) > 0.0 => {
                let spent =
                    self.charged(&applied.group)[kind] + self.uncharged(&applied.group, kind, now);
                !exceeds(applied.value as f64, spent)
            }
            _ => false,
        };
        job.kept_seconds().is_none() && self.limits_of(job).iter().any(is_spent)
    }

    /// The job's time limit, if that is the longest that its limits have allowed at some time.
    pub(super) fn imposed_time_limit(&self, state: &State, id: JobId) -> Option<Duration> {
        let (spec, owner) = (state.jobs().get(id)?.1.spec, owner_of(state, id)?);
        let time_limit = spec.time_limit.or(None)?;
        let mut size = unscaled(&spec.accounting.as_ref()?.min_size.total);
        size[Billing] = billing(&partition_of(state, id)?.accounting.billing, &size);
        let mut models = self.earlier_models.iter().chain([&self.model]);
        let is_imposed = models.any(|model| {
            let longest = model.limits(&owner).into_iter().map(|applied| {
                let per_second = match applied.limit {
                    Limit(_, Measure::Wall) => 1.0,
                    Limit(Scope::Job, Measure::Time(kind)) => size[kind],
                    Limit(_, Measure::RunningTime(kind)) => {
                        size[kind] * model.usage_factor(Some(&owner))
                    }
                    _ => return f64::INFINITY,
                };
                applied.value as f64 / per_second
            });
            longest.fold(f64::INFINITY, f64::min).floor() == time_limit.as_secs_f64()
        });
        is_imposed.then_some(time_limit)
    }
}
