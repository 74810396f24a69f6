//! Compares each entry's charges with what the machines ran, and the ledgers with the sums of the charges.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use banyan_agent::AppliedEntry;
use banyan_api::message::{Query, Response};
use banyan_sched::ResourceKind::{Cpus, Jobs};
use banyan_sched::{
    Attempt, Charge, ChargePlace, ClusterVersion, DelegationId, Effect, JobId, JobKind, LinkId,
    Part, ResourceKind, Runner,
};
use banyan_state::federation::LinkStep;
use banyan_state::{Command, State, StateEffect};

use super::active::{ActiveJob, Amounts, owner_of, unscaled};
use super::model::{Group, uid_of};
use super::{AccountingChecker, Observed};
use crate::check::attempts::JobKey;
use crate::check::{Invariant, SimResult, parse_node_name};
use crate::client::unpack;
use crate::{InstanceIndex, Sim, millis};

/// The most by which any machine's clock is fast or slow.
const MAX_DRIFT: f64 = 0.0101;
/// Times are rounded to milliseconds, once on a node and once in each instance.
const SLACK: Duration = millis(3);
/// Billing is rounded to thousandths on each node.
const BILLING_SLACK: f64 = 0.001;

/// Names a remote job: its instance, whether it is a local part, its delegation, and the job itself.
pub(super) type RemoteKey = (InstanceIndex, bool, DelegationId, JobKey);

/// What the instance that ran a remote job has charged for it.
#[derive(Clone, Copy, Default)]
pub(super) struct RemoteCharges {
    cpus: f64,
    cpu_seconds: f64,
}

/// A charge that an entry must make.
#[derive(Debug)]
pub(super) struct Expected {
    held: Amounts,
    duration: RangeInclusive<Duration>,
    /// The keeper may or may not have begun the run before it was stopped.
    is_optional: bool,
}

/// What is known of a part of a delegated job that has ended.
#[derive(Debug)]
pub(super) struct EndedPart {
    duration: RangeInclusive<Duration>,
    /// The CPUs that the child has charged for, if the parent has heard of that.
    cpus: Option<f64>,
}

fn has_part(attempt: &Attempt, part: &Part) -> bool {
    (attempt.remaining.values()).any(|(runner, _)| *runner == Runner::Instance(part.link))
}

impl Expected {
    fn matches(&self, charge: &Charge, nodes: usize) -> bool {
        let held = unscaled(&charge.held);
        let is_equal = |kind| {
            kind == Jobs
                || (held[kind] - self.held[kind]).abs() <= BILLING_SLACK * (nodes + 1) as f64
        };
        ResourceKind::ALL.into_iter().all(is_equal)
            && *self.duration.start() <= charge.duration + SLACK
            && charge.duration <= *self.duration.end() + SLACK
    }
}

impl AccountingChecker {
    /// What the group has been charged since its last reset.
    pub(super) fn charged(&self, group: &Group) -> Amounts {
        self.ledger.get(group).copied().unwrap_or_default()
    }

    /// Checks the charges of an entry, and adds them to the ledger. `self.active` is still as of `before`.
    pub(super) fn check_charges(
        &mut self,
        observed: &mut Observed,
        before: &State,
        applied: &AppliedEntry,
    ) -> SimResult {
        let mut by_job = BTreeMap::<JobId, Vec<&Charge>>::new();
        for effect in &applied.effects {
            if let StateEffect::Charged(charge) = effect {
                by_job.entry(charge.job).or_default().push(charge);
            }
        }
        // Local parts have the highest ids, and must come before their whole jobs.
        for (&id, job) in std::mem::take(&mut self.active).iter().rev() {
            let expected = match before.jobs().delegation_of(id) {
                Some(_) => {
                    Vec::from_iter(self.expected_in_children(observed, before, applied, id, job))
                }
                None => self.expected_on_nodes(observed, before, applied, id, job),
            };
            let charges = by_job.remove(&id).unwrap_or_default();
            let expected = if job.is_charged { expected } else { Vec::new() };
            if !(expected.is_empty() && charges.is_empty()) {
                check_job_charges(before, &applied.state, id, expected, &charges)?;
            }
            for charge in charges {
                self.record_charge(observed, before, job, charge);
                if applied.state.version() >= ClusterVersion::V2 {
                    self.usage.add(charge);
                }
            }
            self.active.insert(id, job.clone());
        }
        Invariant::TrueCharge.require(by_job.is_empty(), || {
            format!("jobs that hold nothing are charged: {:?}", by_job.keys())
        })
    }

    fn record_charge(
        &mut self,
        observed: &mut Observed,
        before: &State,
        job: &ActiveJob,
        charge: &Charge,
    ) {
        let (held, seconds) = (unscaled(&charge.held), charge.duration.as_secs_f64());
        observed.history.charges += 1;
        if let Some(origin) = &charge.spec.remote_origin {
            let key = (
                observed.instance,
                origin.link == LinkId::LOCAL,
                origin.delegation,
                job.key,
            );
            let sum = observed.history.remote_charges.entry(key).or_default();
            (sum.cpus, sum.cpu_seconds) = (
                sum.cpus + held[Cpus],
                sum.cpu_seconds + held[Cpus] * seconds,
            );
        }
        let seconds = charge.duration.as_millis() as f64 / 1000.0;
        for group in owner_of(before, charge.job)
            .iter()
            .flat_map(|owner| self.model.limit_owners(owner))
        {
            let sum = self.ledger.entry(group).or_default();
            for kind in ResourceKind::ALL {
                sum[kind] += held[kind] * job.usage_factor * seconds;
            }
        }
    }

    /// One charge for each of the instance's own nodes on which the entry ends the job's tasks.
    fn expected_on_nodes(
        &mut self,
        observed: &Observed,
        before: &State,
        applied: &AppliedEntry,
        id: JobId,
        job: &ActiveJob,
    ) -> Vec<Expected> {
        let (after, now) = (applied.state.jobs(), applied.state.stamp().uptime);
        let Some(((old, definition), (sent_at, sent))) = before.jobs().get(id).zip(job.sent) else {
            return Vec::new();
        };
        let Some(attempt) = old.attempt().map(|attempt| attempt.id) else {
            return Vec::new();
        };
        let is_retracted = after
            .get(id)
            .is_some_and(|(new, _)| new.retractions > old.retractions);
        let has_reader = definition.spec.process.output.is_some()
            || !matches!(definition.spec.kind, JobKind::Background { .. });
        let (mut expected, suspended_for) = (Vec::new(), job.suspended_for(now));
        for (&node, &held) in &job.shares {
            let has_ended = after
                .attempt(attempt)
                .is_none_or(|attempt| attempt.has_ended_on(node));
            let Some(machine) = parse_node_name(before.nodes().name(node)).filter(|_| has_ended)
            else {
                continue;
            };
            let is_reported = matches!(&applied.entry.command, Command::Ended(ends)
                if ends.iter().any(|ended| ended.attempt == attempt && ended.nodes.contains_key(&node)));
            let run = self.runs.get(machine, attempt);
            let on_its_clock = |time: RangeInclusive<Duration>| {
                time.start().mul_f64(1.0 - MAX_DRIFT)..=time.end().mul_f64(1.0 + MAX_DRIFT)
            };
            let (duration, is_optional) = match run.and_then(|run| {
                run.held_for(
                    observed.now,
                    observed.has_hooks,
                    has_reader,
                    suspended_for.is_some(),
                )
            }) {
                Some(time) if is_reported => (on_its_clock(time), false),
                None if is_retracted => continue,
                None if is_reported => (
                    on_its_clock(Duration::ZERO..=observed.now - sent_at),
                    job.confirmed.is_none(),
                ),
                _ => {
                    self.runs.abandon(machine, attempt);
                    // A prefilled attempt that is not known to have started is not charged.
                    let Some(confirmed) = job.confirmed else {
                        continue;
                    };
                    let end = now.saturating_sub(suspended_for.unwrap_or_default());
                    (
                        end.saturating_sub(confirmed)..=end.saturating_sub(sent),
                        false,
                    )
                }
            };
            expected.push(Expected {
                held,
                duration,
                is_optional,
            });
        }
        expected
    }

    /// The charge of a delegated attempt, if the entry ends its last part.
    fn expected_in_children(
        &mut self,
        observed: &Observed,
        before: &State,
        applied: &AppliedEntry,
        id: JobId,
        job: &ActiveJob,
    ) -> Option<Expected> {
        let (old, now) = (before.jobs().get(id)?.0, applied.state.stamp().uptime);
        let (delegation, parts) = (old.delegation()?, &before.jobs().delegation_of(id)?.parts);
        let attempt = applied
            .state
            .jobs()
            .get(id)
            .and_then(|(new, _)| new.attempt());
        let ends_attempt = |effect: &StateEffect| matches!(effect, StateEffect::Job(Effect::AttemptEnded(ended, _)) if ended.job == id);
        if attempt.is_none() && !applied.effects.iter().any(ends_attempt) {
            return None;
        }
        let since_delegation = now.saturating_sub(job.left_queue);
        for part in parts {
            let was_open = old.attempt().is_none_or(|attempt| has_part(attempt, part));
            if !was_open || attempt.is_some_and(|attempt| has_part(attempt, part)) {
                continue;
            }
            let is_local = part.link == LinkId::LOCAL;
            let is_reported = is_local
                || matches!(&applied.entry.command, Command::Link(link, LinkStep::Receive(..)) if *link == part.link);
            let child = Sim::parse_instance_name(part.child_name()).unwrap_or(observed.instance);
            let charged = observed
                .history
                .remote_charges
                .get(&(child, is_local, delegation, job.key));
            let (duration, cpus) = match charged {
                _ if !is_reported => {
                    let known = now.saturating_sub(job.confirmed.unwrap_or(now));
                    (known..=known, None)
                }
                Some(charged) => {
                    let mean = Duration::from_secs_f64(charged.cpu_seconds / charged.cpus);
                    (mean.min(since_delegation)..=mean, Some(charged.cpus))
                }
                // The part never started, or its child is of release 0.1.
                None => (Duration::ZERO..=since_delegation, None),
            };
            self.ended_parts
                .entry(id)
                .or_default()
                .push(EndedPart { duration, cpus });
        }
        if attempt.is_some_and(|attempt| !attempt.remaining.is_empty()) {
            return None;
        }
        let parts = self.ended_parts.remove(&id)?;
        let shortest = parts.iter().map(|part| *part.duration.start()).min()?;
        let longest = parts.iter().map(|part| *part.duration.end()).max()?;
        let mut held = job.delegated;
        held[Cpus] = parts
            .iter()
            .map(|part| part.cpus)
            .sum::<Option<f64>>()
            .unwrap_or(held[Cpus]);
        Some(Expected {
            held,
            duration: shortest..=longest,
            is_optional: false,
        })
    }
}

/// Fails unless a job's charges in one entry are the expected ones.
fn check_job_charges(
    before: &State,
    after: &State,
    id: JobId,
    mut expected: Vec<Expected>,
    charges: &[&Charge],
) -> SimResult {
    let Some((old, definition)) = before.jobs().get(id) else {
        return Ok(());
    };
    let nodes = old
        .attempt()
        .map_or(0, |attempt| attempt.layout.nodes().len());
    let place = match old.delegation() {
        Some(_) => ChargePlace::Delegated,
        None if definition.spec.is_local_part() => ChargePlace::LocalPart,
        None => ChargePlace::Own,
    };
    // A charge does not name its node. Giving the shortest charge that fits to the range that ends first
    // finds a pairing if there is one.
    let mut left = charges.to_vec();
    left.sort_by_key(|charge| charge.duration);
    expected.sort_by_key(|one| *one.duration.end());
    let are_all_made = expected.iter().all(|one| {
        let found = left
            .iter()
            .position(|charge| charge.place == place && one.matches(charge, nodes));
        found.map(|index| left.remove(index)).is_some() || one.is_optional
    });
    let attempt = after.jobs().get(id).and_then(|(new, _)| new.attempt());
    let is_last = attempt.is_none_or(|attempt| {
        attempt
            .layout
            .nodes()
            .all(|node| attempt.has_ended_on(node))
    });
    let jobs: u64 = charges.iter().map(|charge| charge.held[Jobs]).sum();
    let is_right =
        are_all_made && left.is_empty() && jobs == u64::from(is_last && !charges.is_empty());
    Invariant::TrueCharge.require(is_right, || {
        let made = Vec::from_iter(
            charges
                .iter()
                .map(|charge| (charge.place, charge.held, charge.duration)),
        );
        format!(
            "after entry {}, job {id} is charged {made:?}, and not {expected:?}",
            after.index()
        )
    })
}

impl Sim {
    /// Fails unless each association and QOS has spent the sum of its charges. Every job must have ended.
    pub(in crate::check) fn audit_ledgers(&mut self) -> SimResult {
        if !self.shared.checker.accounting.model.is_enforced()
            || self.shared.checker.accounting.has_lost_track
        {
            return Ok(());
        }
        let of_associations = self
            .associations()?
            .into_iter()
            .map(|info| match info.user {
                Some((name, _)) => (Group::Member(info.account, uid_of(&name)), info.load),
                None => (Group::Account(info.account), info.load),
            });
        let qos = self.list_all_pages(
            |from| Query::Qos { from },
            |response| unpack!(response, Qos),
        )?;
        let of_qos = qos
            .into_iter()
            .map(|info| (Group::Qos(info.name), info.load));
        for (group, load) in of_associations.chain(of_qos) {
            let (spent, checker) = (load.spent, &self.shared.checker.accounting);
            let charged = checker.charged(&group);
            // A reset takes off what the running jobs have used, with their starts rounded to milliseconds.
            let slack = checker.reset_slack.get(&group).copied().unwrap_or_default();
            let is_equal = |kind| {
                (spent[kind] - charged[kind].max(0.0)).abs()
                    <= slack[kind] + 1e-9 * (1.0 + spent[kind])
            };
            Invariant::TrueCharge.require(ResourceKind::ALL.into_iter().all(is_equal), || {
                format!("{group:?} has spent {spent:?}, but was charged {charged:?}")
            })?;
        }
        Ok(())
    }
}
