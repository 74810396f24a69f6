//! Checks limits and charges at each entry of an instance's log, against a model of its accounts and a record of
//! what its machines ran.

mod active;
mod charges;
mod limits;
mod model;
mod runs;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_agent::AppliedEntry;
use banyan_api::message::{CallId, Response};
use banyan_sched::{AccountEdit, EndCause, JobId, ResourceKind, UsageOwner};
use banyan_state::{State, StateEffect};

use self::active::{ActiveJob, ActiveJobs, Amounts};
pub(super) use self::active::{key_of, partition_of};
use self::charges::{EndedPart, RemoteCharges, RemoteKey};
pub(super) use self::model::{AccountModel, uid_of};
use self::model::{AppliedLimit, Group};
use self::runs::MachineRuns;
use self::usage::UsageSums;
use super::attempts::{AttemptTrace, JobKey};
use super::replicas::log_position;
use super::rights::Caller;
use super::{Checker, Invariant, SimResult};
use crate::user::user_of;
use crate::{InstanceIndex, Sim, Time, Uid};

/// The checker of one instance's accounts.
#[derive(Default)]
pub(crate) struct AccountingChecker {
    pub runs: MachineRuns,
    /// The edits that clients have sent, as their users gave them. `None` once an entry has applied them.
    calls: BTreeMap<CallId, Option<(Caller, Vec<AccountEdit>)>>,
    /// The state after the latest entry that any agent has applied. The fields below are as of that entry.
    state: Option<State>,
    /// Set by a forced recovery, which may undo entries.
    has_lost_track: bool,
    model: AccountModel,
    earlier_models: Vec<AccountModel>,
    active: ActiveJobs,
    /// The limits under which each active job was let start.
    admitted: BTreeMap<JobId, Vec<AppliedLimit>>,
    ended_parts: BTreeMap<JobId, Vec<EndedPart>>,
    /// The sum of each group's charges, less what it had spent at its last reset.
    ledger: BTreeMap<Group, Amounts>,
    /// By how much the rounding at a group's last reset may have changed its ledger.
    reset_slack: BTreeMap<Group, Amounts>,
    usage: UsageSums,
    newest_job: JobId,
}

/// What the accounts of all instances have done to jobs.
#[derive(Default)]
pub(crate) struct AccountingHistory {
    remote_charges: BTreeMap<RemoteKey, RemoteCharges>,
    /// The shortest time limit that limits have given each job.
    imposed_limits: BTreeMap<JobKey, Duration>,
    /// The jobs that were stopped while a budget of theirs was spent.
    over_budget: BTreeSet<JobKey>,
    /// Every version of each instance's accounts.
    models: Vec<(InstanceIndex, AccountModel)>,
    /// How many starts had limits to be judged by, and how many charges have been checked.
    limited_starts: usize,
    charges: usize,
}

/// Where and when an entry is first applied.
pub(crate) struct Observed<'a> {
    pub now: Time,
    pub instance: InstanceIndex,
    pub has_hooks: bool,
    pub history: &'a mut AccountingHistory,
}

impl AccountingHistory {
    /// A line for a scenario's report.
    pub fn summary(&self) -> String {
        let (starts, charges, stopped) =
            (self.limited_starts, self.charges, self.over_budget.len());
        format!(
            "{starts} starts under limits, {charges} charges, {stopped} jobs stopped for a budget"
        )
    }

    pub(super) fn imposed_time_limit(&self, job: JobKey) -> Option<Duration> {
        self.imposed_limits.get(&job).copied()
    }

    pub(super) fn was_over_budget(&self, job: JobKey) -> bool {
        self.over_budget.contains(&job)
    }

    /// Whether a child has refused the user's job for a limit that it has had, or for an account that the user
    /// has lacked there.
    pub(super) fn explains_refusal(&self, uid: Uid, attempt: &AttemptTrace) -> bool {
        let Some(reason) = attempt.last_refusal() else {
            return false;
        };
        let lacks_account =
            reason.contains(&format!("user {:?} has no account", user_of(uid).name));
        self.models.iter().any(|(instance, model)| {
            let is_named = |(limit, value): (banyan_sched::Limit, u64)| {
                reason.contains(&format!(
                    "the limit {limit}={} ",
                    limit.1.format_value(value as f64)
                ))
            };
            reason.contains(&Sim::instance_name(*instance))
                && ((lacks_account && !model.has_account(uid)) || model.all_limits().any(is_named))
        })
    }
}

impl Checker {
    /// Called when a client sends edits.
    pub fn record_edits(&mut self, call: CallId, user: Uid, edits: &[AccountEdit]) {
        let first = || Some((self.operators.caller(user), edits.to_vec()));
        self.accounting.calls.entry(call).or_insert_with(first);
    }
}

impl AccountingChecker {
    /// Checks an entry, unless another agent has applied it before.
    pub fn observe(&mut self, mut observed: Observed, applied: AppliedEntry) -> SimResult {
        let position = log_position(&applied.state);
        if self.has_lost_track
            || self
                .state
                .as_ref()
                .is_some_and(|known| position <= log_position(known))
        {
            return Ok(());
        }
        let Some(before) = self.state.replace(applied.state.clone()) else {
            return Ok(());
        };
        if before.generation() != applied.state.generation() {
            self.has_lost_track = true;
            return Ok(());
        }
        self.check_charges(&mut observed, &before, &applied)?;
        let state = &applied.state;
        for effect in &applied.effects {
            if let StateEffect::Answer(call, Ok(Response::AccountsEdited(None))) = effect
                && let Some((caller, edits)) = self.calls.get_mut(call).and_then(Option::take)
            {
                self.apply_edits(&mut observed, state.stamp().uptime, caller, &edits)?;
            }
        }
        let submitted =
            Vec::from_iter(state.jobs().listed(self.newest_job.0 + 1).map(|(id, _)| id));
        for (index, &id) in submitted.iter().enumerate() {
            let submission = |id: &JobId| state.jobs().get(*id).map(|(job, _)| job.submission);
            // The last member of an array stands for them all.
            if submitted.get(index + 1).and_then(submission) != submission(&id) {
                self.check_submission(state, id)?;
            }
            self.newest_job = id;
        }
        self.check_active_jobs(&mut observed, &before, state)
    }

    fn apply_edits(
        &mut self,
        observed: &mut Observed,
        now: Duration,
        caller: Caller,
        edits: &[AccountEdit],
    ) -> SimResult {
        self.earlier_models.push(self.model.clone());
        for edit in edits {
            Invariant::Rights.require(caller.may_edit(&self.model, edit), || {
                format!("uid {} was granted {edit:?}", caller.uid)
            })?;
            self.model.apply(edit);
            match edit {
                AccountEdit::ResetUsage(owner) => self.reset_usage(now, owner),
                AccountEdit::RemoveMember(name) => _ = self.ledger.remove(&Group::of_member(name)),
                AccountEdit::RemoveAccount(name) => {
                    _ = self.ledger.remove(&Group::Account(name.clone()))
                }
                AccountEdit::RemoveQos(name) => _ = self.ledger.remove(&Group::Qos(name.clone())),
                _ => {}
            }
        }
        observed
            .history
            .models
            .push((observed.instance, self.model.clone()));
        Ok(())
    }

    /// Running jobs are later charged for their whole time, so a reset takes off their time so far.
    fn reset_usage(&mut self, now: Duration, owner: &UsageOwner) {
        let running = self.active.values().filter_map(|job| job.owner.as_ref());
        let mut groups =
            BTreeSet::from_iter(running.flat_map(|owner| self.model.limit_owners(owner)));
        groups.extend(self.ledger.keys().cloned());
        groups.retain(|group| match (owner, group) {
            (UsageOwner::Account(top), Group::Account(account) | Group::Member(account, _)) => {
                self.model.ancestry(account).any(|above| above == top)
            }
            (UsageOwner::Member(name), _) => *group == Group::of_member(name),
            (UsageOwner::Qos(name), Group::Qos(qos)) => name == qos,
            _ => false,
        });
        for group in groups {
            let credit = Amounts::from_fn(|kind| -self.uncharged(&group, kind, now));
            let slack = |kind: ResourceKind| {
                let each = |job: &ActiveJob| {
                    0.001 * job.rate(kind)
                        + 0.001 * job.usage_factor * job.shares.len() as f64 * job.seconds_run(now)
                };
                self.jobs_of(&group).map(each).sum()
            };
            let slack = Amounts::from_fn(slack);
            self.reset_slack.insert(group.clone(), slack);
            self.ledger.insert(group, credit);
        }
    }

    /// Brings `self.active` up to date, and judges the jobs that the entry has started, extended or stopped.
    fn check_active_jobs(
        &mut self,
        observed: &mut Observed,
        before: &State,
        state: &State,
    ) -> SimResult {
        let (old, now) = (std::mem::take(&mut self.active), state.stamp().uptime);
        let observe = |id| {
            Some((
                id,
                ActiveJob::observe(observed.now, state, &self.model, id, old.get(&id))?,
            ))
        };
        self.active = state.jobs().active().filter_map(observe).collect();
        self.admitted.retain(|id, _| self.active.contains_key(id));
        for (&id, job) in &self.active {
            let Some((record, _)) = state.jobs().get(id).filter(|_| id.is_listed()) else {
                continue;
            };
            let old = old.get(&id).filter(|old| old.is_same_start(job));
            if old.is_none() {
                let is_member = job
                    .owner
                    .as_ref()
                    .is_some_and(|owner| self.model.is_member(owner));
                Invariant::WithinLimits.require(is_member || !self.model.is_enforced(), || {
                    format!("job {id} leaves the queue without an account of its user: {job:?}")
                })?;
                if let Some(limit) = self.imposed_time_limit(state, id) {
                    let known = observed
                        .history
                        .imposed_limits
                        .entry(job.key)
                        .or_insert(limit);
                    *known = limit.min(*known);
                }
            }
            if job.is_new {
                let limits = self.check_start(now, id, job)?;
                observed.history.limited_starts += usize::from(!limits.is_empty());
                self.admitted.insert(id, limits);
            } else if let Some(old_limit) = old.and_then(|old| old.time_limit)
                && job.time_limit.is_none_or(|limit| limit > old_limit)
                && !job.is_remote
            {
                self.check_extension(now, id, job)?;
            }
            let Some(attempt) = record.attempt() else {
                continue;
            };
            if let Some(limits) = self.admitted.remove(&id) {
                self.runs.admit(attempt.id, limits);
            }
            let is_timed_out = |state: &State| {
                let cause = state
                    .jobs()
                    .attempt(attempt.id)
                    .and_then(|attempt| attempt.end_cause.as_ref());
                matches!(cause, Some((EndCause::Timeout, _)))
            };
            if is_timed_out(state) && !is_timed_out(before) && self.is_over_budget(now, job) {
                observed.history.over_budget.insert(job.key);
            }
        }
        Ok(())
    }
}
