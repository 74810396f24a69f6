//! Records what the machines of one instance really ran, and when.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use banyan_sched::ResourceKind::{Cpus, Jobs};
use banyan_sched::{AttemptId, JobId, Limit, Measure, Scope};

use super::model::AppliedLimit;
use crate::check::faults::{FREE_READER_WAIT, on_fastest_clock};
use crate::check::{Invariant, SimResult};
use crate::{Node, Time};

/// One attempt on one machine.
#[derive(Debug, Default)]
pub(super) struct Run {
    /// When the keeper first did anything for it: opening its files, or starting its tasks.
    began: Option<Time>,
    spawned: Option<Time>,
    tasks_ended: Option<Time>,
    /// Since when its tasks have been stopped, and for how long they were stopped before.
    stopped_at: Option<Time>,
    stopped_for: Duration,
    /// When its last process was gone and its pipes were empty.
    cleaned_up: Option<Time>,
    epilog_ended: Option<Time>,
}

#[derive(Default)]
pub(crate) struct MachineRuns {
    runs: BTreeMap<(Node, AttemptId), Run>,
    /// The cores of the tasks that run now and that the log has not given up.
    busy: BTreeMap<(Node, AttemptId), u32>,
    /// The runs that the log has given up, perhaps before they began.
    abandoned: BTreeSet<(Node, AttemptId)>,
    /// The limits under which each attempt was let start.
    limits: BTreeMap<AttemptId, Vec<AppliedLimit>>,
}

impl Run {
    /// The true time for which the run has held its machine. If the keeper has given up on a task or on the
    /// epilog, or may have waited for a slow reader, the end is known only to be no later than `now`.
    pub fn held_for(
        &self,
        now: Time,
        has_hooks: bool,
        has_reader: bool,
        was_suspended: bool,
    ) -> Option<RangeInclusive<Duration>> {
        let (began, spawned) = self.began.zip(self.spawned)?;
        let end = if has_hooks {
            self.epilog_ended
        } else {
            self.cleaned_up
        };
        let earliest = end.or(self.cleaned_up).unwrap_or(began);
        let end = end.filter(|&end| !has_reader || now - end < on_fastest_clock(FREE_READER_WAIT));
        // A suspension before or after the tasks leaves no trace on the machine.
        let shortest = match was_suspended {
            true => self.stopped_at.or(self.tasks_ended).unwrap_or(spawned) - spawned,
            false => earliest - began,
        };
        Some(
            shortest.saturating_sub(self.stopped_for)
                ..=end.unwrap_or(now) - began - self.stopped_for,
        )
    }
}

impl MachineRuns {
    pub(super) fn get(&self, node: Node, attempt: AttemptId) -> Option<&Run> {
        self.runs.get(&(node, attempt))
    }

    /// Called for each thing that a keeper does to begin a run.
    pub fn begin(&mut self, now: Time, node: Node, attempt: AttemptId) {
        self.runs
            .entry((node, attempt))
            .or_default()
            .began
            .get_or_insert(now);
    }

    /// Records the start of tasks. Fails if the attempts that were let start under one limit now pass it
    /// together.
    pub fn spawn(&mut self, now: Time, node: Node, attempt: AttemptId, cores: u32) -> SimResult {
        self.begin(now, node, attempt);
        self.runs.entry((node, attempt)).or_default().spawned = Some(now);
        self.set_busy(node, attempt, cores);
        let shared = |applied: &&AppliedLimit| {
            matches!(applied.limit.0, Scope::Group | Scope::Account | Scope::User)
        };
        for applied in self
            .limits
            .get(&attempt)
            .into_iter()
            .flatten()
            .filter(shared)
        {
            let mut cores = BTreeMap::<AttemptId, u64>::new();
            for (&(_, other), &busy) in &self.busy {
                if self
                    .limits
                    .get(&other)
                    .is_some_and(|limits| limits.contains(applied))
                {
                    *cores.entry(other).or_default() += u64::from(busy);
                }
            }
            let amount = match applied.limit {
                Limit(_, Measure::Held(Jobs)) => cores.len() as u64,
                Limit(_, Measure::Held(Cpus)) => cores.values().sum(),
                _ => continue,
            };
            Invariant::WithinLimits.require(amount <= applied.value, || {
                format!("the machines run {cores:?} at once under {applied:?}")
            })?;
        }
        Ok(())
    }

    /// Records how many cores the run's tasks use now.
    pub fn set_busy(&mut self, node: Node, attempt: AttemptId, cores: u32) {
        match cores > 0 && !self.abandoned.contains(&(node, attempt)) {
            true => self.busy.insert((node, attempt), cores),
            false => self.busy.remove(&(node, attempt)),
        };
    }

    pub fn set_stopped(&mut self, now: Time, node: Node, attempt: AttemptId, is_stopped: bool) {
        match self.runs.get_mut(&(node, attempt)) {
            Some(run) if is_stopped => _ = run.stopped_at.get_or_insert(now),
            Some(run) => run.stopped_for += now - run.stopped_at.take().unwrap_or(now),
            None => {}
        }
    }

    pub fn end_tasks(&mut self, now: Time, node: Node, attempt: AttemptId) {
        if let Some(run) = self.runs.get_mut(&(node, attempt)) {
            run.tasks_ended.get_or_insert(now);
        }
    }

    pub fn clean_up(&mut self, now: Time, node: Node, attempt: AttemptId) {
        if let Some(run) = self.runs.get_mut(&(node, attempt)) {
            run.cleaned_up.get_or_insert(now);
        }
    }

    pub fn end_epilog(&mut self, now: Time, node: Node, job: JobId) {
        let [first, last] = [0, u32::MAX].map(|number| (node, AttemptId { job, number }));
        if let Some((_, run)) = self.runs.range_mut(first..=last).next_back() {
            run.epilog_ended.get_or_insert(now);
        }
    }

    /// Stops counting a run against limits, as the log has declared it lost or no signal can kill it.
    pub fn abandon(&mut self, node: Node, attempt: AttemptId) {
        self.abandoned.insert((node, attempt));
        self.busy.remove(&(node, attempt));
    }

    pub(super) fn admit(&mut self, attempt: AttemptId, limits: Vec<AppliedLimit>) {
        self.limits.insert(attempt, limits);
    }
}
