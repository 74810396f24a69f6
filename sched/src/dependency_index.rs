//! The unmet dependencies of the table's jobs, and the rules that decide them.
//!
//! The members of an array share one [`PendingDependency`], except under `aftercorr`, where each has its own.
//! A condition is *open* while it is not met but may yet be. Its *target* is the job or array that it is
//! about. For a child's job, the [target of a probe](ProbeId::target) stands in.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::consistency::check_same;
use crate::{Condition, Dependency, JobHistory, JobId, Milestone, ProbeId, Timestamp};

/// All unmet dependencies, with indexes to find those that an event or a time may affect.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DependencyIndex {
    /// The last id that was given out.
    last: u64,
    by_id: OrdMap<u64, PendingDependency>,
    /// Pairs of a job or array, and the id of a dependency that has an open condition on it.
    by_target: OrdSet<(JobId, u64)>,
    /// Pairs of the time at which a delay ends, and the id of its dependency.
    by_delay: OrdSet<(Timestamp, u64)>,
    /// The probes whose dependencies have been dropped during the current log entry.
    #[serde(skip)]
    abandoned_probes: Vec<ProbeId>,
}

/// A dependency that is not met yet, and the jobs that wait for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct PendingDependency {
    /// A range of ids that includes all the waiting jobs.
    #[serde(rename = "among")]
    job_range: Range<u64>,
    /// How many jobs wait.
    jobs: u32,
    is_any: bool,
    /// The conditions that may yet be met, by the job or array that each is about.
    open: OrdMap<JobId, Vec<Condition>>,
    /// A condition that will be met at a known time (`after:ID+MINUTES`), with that time. Of several, only
    /// the one that decides is kept: the earliest if `is_any`, and otherwise the latest.
    delay: Option<(Timestamp, Condition)>,
}

impl DependencyIndex {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Adds a dependency without conditions for `jobs`, which must be sorted and not empty. Returns its id.
    pub fn add(&mut self, jobs: &[JobId], is_any: bool) -> u64 {
        self.last += 1;
        let dependency = PendingDependency {
            job_range: jobs[0].0..jobs[jobs.len() - 1].0 + 1,
            jobs: jobs.len() as u32,
            is_any,
            open: OrdMap::new(),
            delay: None,
        };
        self.by_id.insert(self.last, dependency);
        self.last
    }

    /// The conditions that are not met yet, up to `max_conditions` of them.
    pub fn unmet(&self, id: u64, max_conditions: usize) -> Option<Dependency> {
        let dependency = self.by_id.get(&id)?;
        Some(Dependency {
            is_any: dependency.is_any,
            conditions: (dependency.open.values().flatten().copied())
                .chain(dependency.delay.map(|delay| delay.1))
                .take(max_conditions)
                .collect(),
        })
    }

    /// A range of ids that includes all the jobs that wait for the dependency.
    pub fn job_range(&self, id: u64) -> Range<u64> {
        (self.by_id.get(&id)).map_or(0..0, |dependency| dependency.job_range.clone())
    }

    /// The conditions that may yet be met, with the job or array that they are about.
    pub fn open_conditions(&self, id: u64) -> impl Iterator<Item = (&JobId, &Vec<Condition>)> {
        (self.by_id.get(&id).into_iter()).flat_map(|dependency| &dependency.open)
    }

    /// Removes the dependency's open conditions on `target`, and returns them.
    pub fn take_open_conditions(&mut self, id: u64, target: JobId) -> Option<Vec<Condition>> {
        self.by_target.remove(&(target, id));
        self.by_id.get_mut(&id)?.open.remove(&target)
    }

    /// Applies new statuses of some of the dependency's conditions.
    ///
    /// The caller has already updated `open`, which must hold just the conditions that are still undecided.
    /// Of the conditions that are met, only the deciding time matters. If that time is in the future, it is
    /// kept as the delay, which [`Self::next_met`] clears once the time has come.
    ///
    /// | dependency | deciding time | met when | fails when |
    /// | --- | --- | --- | --- |
    /// | all (`,`) | the latest | none is open, and that time has come | one is unsatisfiable |
    /// | any (`?`) | the earliest | that time has come | the last one is unsatisfiable, and none is met |
    ///
    /// For example, `after:1+10?afterok:2` gets a delay of ten minutes when job 1 starts. If job 2 then
    /// fails, the dependency waits for the delay. With `,` in place of `?`, it fails at once.
    pub fn decide(&mut self, id: u64, now: Timestamp, statuses: Vec<ConditionStatus>) -> Verdict {
        let Some(dependency) = self.by_id.get(&id) else {
            return Verdict::Waiting;
        };
        // The delay from an earlier call competes with the conditions that are met now.
        let (mut met, mut unmet) = (BTreeMap::from_iter(dependency.delay), None);
        for status in statuses {
            match status {
                ConditionStatus::Open => {}
                ConditionStatus::Met(time, condition) => _ = met.insert(time, condition),
                ConditionStatus::Unsatisfiable(condition) => unmet = Some(condition),
            }
        }
        let (is_any, is_last) = (dependency.is_any, dependency.open.is_empty());
        let met = if is_any {
            met.pop_first()
        } else {
            met.pop_last()
        };
        let delay = met.filter(|&(time, _)| time > now);
        self.set_delay(id, delay);
        if let Some(condition) = unmet.filter(|_| !is_any || (is_last && met.is_none())) {
            Verdict::Failed(condition)
        } else if delay.is_none() && if is_any { met.is_some() } else { is_last } {
            Verdict::Met
        } else {
            Verdict::Waiting
        }
    }

    /// Clears the delays that have passed, earliest first, until that makes a dependency met. Returns the id
    /// of that dependency, or `None` if there is none.
    pub fn next_met(&mut self, now: Timestamp) -> Option<u64> {
        while let Some(&(_, id)) = self.by_delay.get_min().filter(|(time, _)| *time <= now) {
            self.set_delay(id, None);
            if (self.by_id.get(&id))
                .is_some_and(|dependency| dependency.is_any || dependency.open.is_empty())
            {
                return Some(id);
            }
        }
        None
    }

    fn set_delay(&mut self, id: u64, delay: Option<(Timestamp, Condition)>) {
        if let Some(dependency) = self.by_id.get_mut(&id) {
            if let Some((time, _)) = std::mem::replace(&mut dependency.delay, delay) {
                self.by_delay.remove(&(time, id));
            }
            self.by_delay.extend(delay.map(|(time, _)| (time, id)));
        }
    }

    /// Checks the indexes, and compares the counts with `waiters`, which says how many jobs wait for each
    /// dependency.
    pub fn check(&self, waiters: BTreeMap<u64, u32>) -> Result<(), String> {
        let (mut targets, mut delays) = (BTreeSet::new(), BTreeSet::new());
        for (&id, dependency) in &self.by_id {
            targets.extend(dependency.open.keys().map(|&target| (target, id)));
            delays.extend(dependency.delay.map(|(time, _)| (time, id)));
        }
        let counts = (self.by_id.iter()).map(|(&id, dependency)| (id, dependency.jobs));
        check_same("the jobs of each dependency", counts, waiters)?;
        check_same("the dependencies by target", &self.by_target, &targets)?;
        check_same("the dependencies by delay", &self.by_delay, &delays)
    }

    /// Records that one job no longer waits for the dependency `id`, which is dropped with its last job.
    pub fn remove_waiter(&mut self, id: u64) {
        let Some(dependency) = self.by_id.get_mut(&id) else {
            return;
        };
        dependency.jobs -= 1;
        if dependency.jobs == 0 {
            self.set_delay(id, None);
            let removed = self.by_id.remove(&id);
            for &target in removed.iter().flat_map(|removed| removed.open.keys()) {
                self.by_target.remove(&(target, id));
                self.abandoned_probes.extend(ProbeId::of_target(target));
            }
        }
    }

    pub fn take_abandoned_probes(&mut self) -> Vec<ProbeId> {
        std::mem::take(&mut self.abandoned_probes)
    }

    pub fn add_open_condition(&mut self, id: u64, target: JobId, condition: Condition) {
        if let Some(dependency) = self.by_id.get_mut(&id) {
            dependency.open.entry(target).or_default().push(condition);
            self.by_target.insert((target, id));
        }
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.by_delay.get_min().map(|&(time, _)| time)
    }

    pub fn waiting_on(&self, target: JobId) -> Vec<u64> {
        let entries = self.by_target.range((target, 0)..=(target, u64::MAX));
        entries.map(|&(_, id)| id).collect()
    }
}

/// What has become of a dependency.
pub(crate) enum Verdict {
    Waiting,
    Met,
    /// This condition can no longer be met, and so neither can the dependency.
    Failed(Condition),
}

/// How far a job or a whole array has come.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    /// When the job started, or ended without starting. For an array, when its last member did. [`LONG_AGO`]
    /// if the time is not known, and `None` if it has not happened.
    pub begun: Option<Timestamp>,
    pub has_ended: bool,
    pub has_failed: bool,
}

pub(crate) enum ConditionStatus {
    /// The condition is not met yet, but may be later.
    Open,
    /// The condition is met from this time on, which may be in the future.
    Met(Timestamp, Condition),
    Unsatisfiable(Condition),
}

/// Stands for a time in the past that is unknown or does not matter.
pub(crate) const LONG_AGO: Timestamp = Timestamp(0);

pub(crate) fn evaluate_condition(condition: Condition, progress: Progress) -> ConditionStatus {
    let milestone = match condition {
        Condition::Job(milestone, _) | Condition::InChild(_, Some(milestone), _) => milestone,
        Condition::Corresponding(_) | Condition::InChild(_, None, _) => Milestone::Completed,
        Condition::Singleton => Milestone::Ended,
    };
    match milestone {
        Milestone::Begun(delay) => progress.begun.map_or(ConditionStatus::Open, |time| {
            ConditionStatus::Met(time.after(delay), condition)
        }),
        Milestone::Completed if progress.has_failed => ConditionStatus::Unsatisfiable(condition),
        _ if !progress.has_ended => ConditionStatus::Open,
        Milestone::Unsuccessful if !progress.has_failed => {
            ConditionStatus::Unsatisfiable(condition)
        }
        _ => ConditionStatus::Met(LONG_AGO, condition),
    }
}

pub(crate) fn progress_in_history(history: &impl JobHistory, target: JobId) -> Option<Progress> {
    let array_completed = history.array(target).map(|summary| summary.has_completed);
    Some(Progress {
        begun: Some(LONG_AGO),
        has_ended: true,
        has_failed: !array_completed.or_else(|| history.has_completed(target))?,
    })
}
