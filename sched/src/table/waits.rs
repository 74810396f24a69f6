//! Dependencies between jobs. The members of an array share one wait.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::{JobTable, Past};
use crate::{
    Condition, Dependency, Job, JobId, JobName, JobState, MAX_ACTIVE_JOBS, Milestone, Stamp,
    Timestamp, Trouble,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Waits {
    last: u64,
    by_id: OrdMap<u64, Wait>,
    /// Each job or array, with each wait that names it.
    by_target: OrdSet<(JobId, u64)>,
    by_delay: OrdSet<(Timestamp, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Wait {
    /// The jobs that have it are among these, …
    among: Range<u64>,
    /// …and this many.
    jobs: u32,
    is_any: bool,
    /// The conditions that may yet be met, by the job or array that each is about.
    open: OrdMap<JobId, Vec<Condition>>,
    /// Of those that will be met at a known time, the one that counts.
    delay: Option<(Timestamp, Condition)>,
}

impl Waits {
    pub fn leave(&mut self, id: u64) {
        let Some(wait) = self.by_id.get_mut(&id) else {
            return;
        };
        wait.jobs -= 1;
        if wait.jobs == 0 {
            self.set_delay(id, None);
            for &target in self.by_id.remove(&id).iter().flat_map(|it| it.open.keys()) {
                self.by_target.remove(&(target, id));
            }
        }
    }

    fn open(&mut self, id: u64, target: JobId, condition: Condition) {
        if let Some(wait) = self.by_id.get_mut(&id) {
            wait.open.entry(target).or_default().push(condition);
            self.by_target.insert((target, id));
        }
    }

    fn set_delay(&mut self, id: u64, delay: Option<(Timestamp, Condition)>) -> Option<()> {
        let old = std::mem::replace(&mut self.by_id.get_mut(&id)?.delay, delay);
        old.map(|(time, _)| self.by_delay.remove(&(time, id)));
        self.by_delay.extend(delay.map(|(time, _)| (time, id)));
        Some(())
    }

    pub fn next_due(&self) -> Option<Timestamp> {
        self.by_delay.get_min().map(|&(time, _)| time)
    }

    fn naming(&self, target: JobId) -> Vec<u64> {
        let waits = self.by_target.range((target, 0)..=(target, u64::MAX));
        waits.map(|&(_, id)| id).collect()
    }
}

/// How far a job or a whole array has come.
#[derive(Clone, Copy)]
struct Progress {
    /// When it started or ended, as far as that is known.
    begun: Option<Timestamp>,
    has_ended: bool,
    has_failed: bool,
}

enum Verdict {
    Open,
    /// From this time on.
    Met(Timestamp, Condition),
    Never(Condition),
}

const LONG_AGO: Timestamp = Timestamp(0);

fn judge(condition: Condition, progress: Progress) -> Verdict {
    let Progress {
        begun,
        has_ended,
        has_failed,
    } = progress;
    let milestone = match condition {
        Condition::Job(milestone, _) => milestone,
        Condition::Corresponding(_) => Milestone::Completed,
        Condition::Singleton => Milestone::Ended,
    };
    match milestone {
        Milestone::Begun(delay) => {
            begun.map_or(Verdict::Open, |it| Verdict::Met(it.after(delay), condition))
        }
        Milestone::Completed if has_failed => Verdict::Never(condition),
        _ if !has_ended => Verdict::Open,
        Milestone::Unsuccessful if !has_failed => Verdict::Never(condition),
        _ => Verdict::Met(LONG_AGO, condition),
    }
}

impl JobTable {
    /// Whether any job awaits another.
    pub fn has_dependencies(&self) -> bool {
        !self.waits.by_id.is_empty()
    }

    /// What the job still awaits of others, as far as `most` conditions.
    pub fn dependency(&self, job: &Job, most: usize) -> Option<Dependency> {
        let wait = self.waits.by_id.get(&job.deferred.as_ref()?.wait?)?;
        Some(Dependency {
            is_any: wait.is_any,
            conditions: (wait.open.values().flatten().copied())
                .chain(wait.delay.map(|it| it.1))
                .take(most)
                .collect(),
        })
    }

    /// Refuses a dependency for so many jobs if it names one that is unknown.
    pub(super) fn check_dependency(
        &self,
        past: &impl Past,
        dependency: &Dependency,
        jobs: u64,
        are_members: bool,
    ) -> Result<(), String> {
        for &condition in &dependency.conditions {
            let (Condition::Job(_, name) | Condition::Corresponding(name)) = condition else {
                continue;
            };
            let ids = self.resolve(past, name).ok_or_else(|| {
                format!("there is no job {name} to depend on; `banyan jobs --all` lists them")
            })?;
            if let Condition::Corresponding(_) = condition {
                if !are_members || name.index.is_some() || ids.start == name.id.0 {
                    return Err(format!(
                        "{condition} is for an array that follows another array"
                    ));
                }
                if jobs * dependency.conditions.len() as u64 > MAX_ACTIVE_JOBS as u64 {
                    return Err(format!(
                        "with aftercorr, members times conditions are at most {MAX_ACTIVE_JOBS}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Refuses to let these jobs await what awaits them.
    pub(super) fn check_circle(
        &self,
        past: &impl Past,
        jobs: &[JobId],
        dependency: &Dependency,
    ) -> Result<(), String> {
        let mut steps = Vec::new();
        for &condition in &dependency.conditions {
            let jobs = if condition == Condition::Singleton {
                jobs
            } else {
                &jobs[..1]
            };
            steps.extend(jobs.iter().map(|&job| (job, condition)));
        }
        let (mut seen, mut waits, mut names) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        while let Some((waiter, condition)) = steps.pop() {
            let awaited = match condition {
                Condition::Job(_, name) | Condition::Corresponding(name) => {
                    let ids = self
                        .resolve(past, name)
                        .filter(|it| seen.insert((it.start, it.end)));
                    Vec::from_iter(self.range(ids.unwrap_or_default()).map(|(id, _)| id))
                }
                Condition::Singleton => {
                    let seen_to = names.entry(self.name_key(waiter)).or_insert(JobId(0));
                    let new = self.namesakes_before(waiter).take_while(|id| id > seen_to);
                    let new = Vec::from_iter(new);
                    *seen_to = *new.first().unwrap_or(seen_to);
                    new
                }
            };
            for id in awaited {
                if jobs.binary_search(&id).is_ok() {
                    return Err(format!("job {id} would wait for itself"));
                }
                let wait = self.jobs.get(&id).and_then(|it| it.deferred.as_ref()?.wait);
                let wait = wait
                    .filter(|&it| waits.insert(it))
                    .and_then(|it| self.waits.by_id.get(&it));
                for (&target, conditions) in wait.iter().flat_map(|it| &it.open) {
                    steps.push((id, Condition::Job(Milestone::Ended, target.into())));
                    steps.extend(
                        conditions
                            .contains(&Condition::Singleton)
                            .then_some((id, Condition::Singleton)),
                    );
                }
            }
        }
        Ok(())
    }

    /// Has pending jobs of one submission, in order of id, await this in place of what they did.
    pub(super) fn depend(
        &mut self,
        stamp: Stamp,
        past: &impl Past,
        jobs: &[JobId],
        dependency: &Dependency,
    ) {
        if dependency.conditions.is_empty() {
            return jobs
                .iter()
                .for_each(|&id| self.defer(id, |it| it.wait = None));
        }
        let is_own = |it: &Condition| matches!(it, Condition::Corresponding(_));
        let size = if dependency.conditions.iter().any(is_own) {
            1
        } else {
            jobs.len().max(1)
        };
        for jobs in jobs.chunks(size) {
            self.waits.last += 1;
            let (id, first) = (self.waits.last, jobs[0]);
            let wait = Wait {
                among: first.0..jobs[jobs.len() - 1].0 + 1,
                jobs: jobs.len() as u32,
                is_any: dependency.is_any,
                open: OrdMap::new(),
                delay: None,
            };
            self.waits.by_id.insert(id, wait);
            jobs.iter()
                .for_each(|&job| self.defer(job, |it| it.wait = Some(id)));
            let verdicts = dependency.conditions.iter().map(|&condition| {
                // With no counterpart or namesake there is nothing to wait for.
                let target = self.target(past, first, condition);
                let progress = target.and_then(|it| self.progress_with(past, it));
                let verdict =
                    progress.map_or(Verdict::Met(LONG_AGO, condition), |it| judge(condition, it));
                if let (Verdict::Open, Some(target)) = (&verdict, target) {
                    self.waits.open(id, target, condition);
                }
                verdict
            });
            let verdicts = Vec::from_iter(verdicts);
            self.follow(stamp, id, verdicts);
        }
    }

    /// The job or array that a condition of `job` is about.
    fn target(&self, past: &impl Past, job: JobId, condition: Condition) -> Option<JobId> {
        let name = match condition {
            Condition::Singleton => return self.namesakes_before(job).next(),
            Condition::Job(_, name) => name,
            Condition::Corresponding(name) => JobName {
                index: self.jobs.get(&job)?.index,
                ..name
            },
        };
        match name.index {
            None => Some(name.id),
            Some(_) => self.resolve(past, name).map(|ids| JobId(ids.start)),
        }
    }

    /// The history knows only by when its jobs had ended, which is never too early for a delay.
    fn progress_with(&self, past: &impl Past, target: JobId) -> Option<Progress> {
        let mut progress = self
            .progress(target)
            .or_else(|| progress_in(past, target))?;
        if progress.begun == Some(LONG_AGO) {
            let last = JobId(self.resolve(past, target.into())?.end - 1);
            progress.begun = past.ended_by(last).or(progress.begun);
        }
        Some(progress)
    }

    fn progress(&self, target: JobId) -> Option<Progress> {
        let has_begun = |job: &Job| job.has_started() || job.state().has_ended();
        let begun = |job: &Job| {
            let started = job.last_start().map(|(time, ..)| time);
            started
                .or(job.events.last().map(|&(time, _)| time))
                .filter(|_| has_begun(job))
        };
        if let Some(job) = self.jobs.get(&target) {
            let state = job.state();
            return Some(Progress {
                begun: begun(job),
                has_ended: state.has_ended(),
                has_failed: state.has_ended() && state != JobState::Completed,
            });
        }
        let batch = self.batches.get(&target)?;
        // Members start in order, as a rule.
        let last = || {
            self.jobs
                .get(&JobId(batch.members.end - 1))
                .and_then(|job| begun(job))
        };
        Some(Progress {
            begun: (batch.unbegun == 0).then(|| last().unwrap_or(LONG_AGO)),
            has_ended: batch.unended == 0,
            has_failed: batch.failed > 0,
        })
    }

    /// Follows all that has begun or ended to the jobs that await it, and on from those that fail.
    pub(super) fn review_waits(&mut self, stamp: Stamp) {
        while let Some(target) = self.stirred.pop() {
            for id in self.waits.naming(target) {
                self.review(stamp, id, target);
            }
        }
    }

    fn review(&mut self, stamp: Stamp, id: u64, target: JobId) -> Option<()> {
        let progress = self.progress(target)?;
        let wait = self.waits.by_id.get_mut(&id)?;
        let (conditions, first) = (wait.open.remove(&target)?, JobId(wait.among.start));
        self.waits.by_target.remove(&(target, id));
        let verdicts = conditions.into_iter().map(|condition| {
            let (target, verdict) = match (judge(condition, progress), condition) {
                (Verdict::Met(..), Condition::Singleton)
                    if let Some(next) = { self.namesakes_before(first).next() } =>
                {
                    (next, Verdict::Open)
                }
                (verdict, _) => (target, verdict),
            };
            if let Verdict::Open = verdict {
                self.waits.open(id, target, condition);
            }
            verdict
        });
        let verdicts = Vec::from_iter(verdicts);
        self.follow(stamp, id, verdicts)
    }

    pub(super) fn end_delays(&mut self, now: Timestamp) {
        while let Some(&(_, id)) = self.waits.by_delay.get_min().filter(|it| it.0 <= now) {
            self.waits.set_delay(id, None);
            if (self.waits.by_id.get(&id)).is_some_and(|it| it.is_any || it.open.is_empty()) {
                self.let_go(id);
            }
        }
    }

    /// Lets the jobs of a wait go, or fails them, if these verdicts decide it.
    fn follow(&mut self, stamp: Stamp, id: u64, verdicts: Vec<Verdict>) -> Option<()> {
        let wait = self.waits.by_id.get(&id)?;
        let (mut met, mut unmet) = (BTreeMap::from_iter(wait.delay), None);
        for verdict in verdicts {
            match verdict {
                Verdict::Open => {}
                Verdict::Met(time, condition) => _ = met.insert(time, condition),
                Verdict::Never(condition) => unmet = Some(condition),
            }
        }
        let (is_any, is_last) = (wait.is_any, wait.open.is_empty());
        let met = if is_any {
            met.pop_first()
        } else {
            met.pop_last()
        };
        let delay = met.filter(|&(time, _)| time > stamp.wall);
        self.waits.set_delay(id, delay);
        if let Some(condition) = unmet.filter(|_| !is_any || (is_last && met.is_none())) {
            for job in self.waiters(id) {
                let reason = format!("its dependency {condition} can no longer be met");
                self.trouble(stamp, job, Trouble::Dependency, reason);
            }
        } else if delay.is_none() && if is_any { met.is_some() } else { is_last } {
            self.let_go(id);
        }
        Some(())
    }

    fn let_go(&mut self, id: u64) {
        (self.waiters(id).into_iter()).for_each(|job| self.defer(job, |it| it.wait = None));
    }

    fn waiters(&self, id: u64) -> Vec<JobId> {
        let among = self.waits.by_id.get(&id).map(|wait| wait.among.clone());
        let has_it = |job: &Job| job.deferred.as_ref().is_some_and(|it| it.wait == Some(id));
        let jobs = self
            .range(among.unwrap_or_default())
            .filter(|(_, job)| has_it(job));
        jobs.map(|(id, _)| id).collect()
    }
}

fn progress_in(past: &impl Past, target: JobId) -> Option<Progress> {
    let of_array = past.array(target).map(|note| note.has_completed);
    Some(Progress {
        begun: Some(LONG_AGO),
        has_ended: true,
        has_failed: !of_array.or_else(|| past.has_completed(target))?,
    })
}
