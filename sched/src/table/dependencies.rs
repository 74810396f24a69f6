//! Tracks dependencies between jobs, and lets waiting jobs into the queue or fails them as other jobs
//! progress.

use std::collections::{BTreeMap, BTreeSet};

use super::JobTable;
use crate::dependency_index::{
    ConditionStatus, LONG_AGO, Progress, Verdict, evaluate_condition, progress_in_history,
};
use crate::{
    ClusterVersion, Condition, Dependency, EndCause, Job, JobFact, JobHistory, JobId, JobSelector,
    JobState, MAX_ACTIVE_JOBS, Milestone, Stamp,
};

fn misused_aftercorr(condition: Condition) -> String {
    format!("{condition} is for an array that follows another array")
}

impl JobTable {
    /// Whether any job waits for another.
    pub fn has_dependencies(&self) -> bool {
        !self.dependencies.is_empty()
    }

    /// The conditions that the job still waits for, up to `max_conditions` of them.
    pub fn dependency(&self, job: &Job, max_conditions: usize) -> Option<Dependency> {
        self.dependencies
            .unmet(job.dependency_id()?, max_conditions)
    }

    /// Refuses a dependency that names an unknown job, or that misuses `aftercorr`. `job_count` jobs are to
    /// get it, and `are_members` says whether they are members of an array.
    pub(super) fn check_dependency(
        &self,
        history: &impl JobHistory,
        dependency: &Dependency,
        job_count: u64,
        are_members: bool,
    ) -> Result<(), String> {
        for &condition in &dependency.conditions {
            if let Condition::InChild(_, None, selector) = condition
                && (!are_members || selector.index.is_some())
            {
                return Err(misused_aftercorr(condition));
            }
            let (Condition::Job(_, selector) | Condition::Corresponding(selector)) = condition
            else {
                continue;
            };
            let ids = self.resolve(history, selector).ok_or_else(|| {
                format!("there is no job {selector} to depend on; `banyan jobs --all` lists them")
            })?;
            if let Condition::Corresponding(_) = condition {
                if !are_members || selector.index.is_some() || ids.start == selector.id.0 {
                    return Err(misused_aftercorr(condition));
                }
                if job_count * dependency.conditions.len() as u64 > MAX_ACTIVE_JOBS as u64 {
                    return Err(format!(
                        "with aftercorr, members times conditions are at most {MAX_ACTIVE_JOBS}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Refuses a dependency that would make one of `jobs` wait for itself, directly or through other jobs.
    /// `jobs` must be sorted.
    pub(super) fn check_cycle(
        &self,
        history: &impl JobHistory,
        jobs: &[JobId],
        dependency: &Dependency,
    ) -> Result<(), String> {
        let mut stack = Vec::new();
        for &condition in &dependency.conditions {
            let jobs = match condition {
                Condition::Singleton => jobs,
                _ => &jobs[..1],
            };
            stack.extend(jobs.iter().map(|&job| (job, condition)));
        }
        let (mut seen, mut seen_dependencies) = (BTreeSet::new(), BTreeSet::new());
        // For each user and job name: the latest job that the search has reached through `singleton`.
        let mut singleton_seen = BTreeMap::new();
        while let Some((waiter, condition)) = stack.pop() {
            let awaited = match condition {
                Condition::Job(_, selector) | Condition::Corresponding(selector) => {
                    let ids = self.resolve(history, selector);
                    let ids = ids.filter(|range| seen.insert((range.start, range.end)));
                    Vec::from_iter(self.range(ids.unwrap_or_default()).map(|(id, _)| id))
                }
                Condition::InChild(..) => Vec::new(),
                Condition::Singleton => {
                    let key = self.singleton_key(waiter);
                    let seen_to = singleton_seen.entry(key).or_insert(JobId(0));
                    let earlier = self.singleton_predecessors(waiter);
                    let new = Vec::from_iter(earlier.take_while(|id| id > seen_to));
                    *seen_to = *new.first().unwrap_or(seen_to);
                    new
                }
            };
            for id in awaited {
                if jobs.binary_search(&id).is_ok() {
                    return Err(format!("job {id} would wait for itself"));
                }
                if let Some(dependency_id) = self.job(id).and_then(Job::dependency_id)
                    && seen_dependencies.insert(dependency_id)
                {
                    for (&target, conditions) in self.dependencies.open_conditions(dependency_id) {
                        stack.push((id, Condition::Job(Milestone::Ended, target.into())));
                        if conditions.contains(&Condition::Singleton) {
                            stack.push((id, Condition::Singleton));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Replaces the dependency of `jobs`, which must be pending jobs of one submission, in order of id. A
    /// dependency without conditions removes it.
    pub(super) fn set_dependency(
        &mut self,
        stamp: Stamp,
        history: &impl JobHistory,
        jobs: &[JobId],
        dependency: &Dependency,
    ) {
        if dependency.conditions.is_empty() {
            return self.set_dependency_id(jobs, None);
        }
        let size = match dependency.is_per_member() {
            true => 1,
            false => jobs.len().max(1),
        };
        for jobs in jobs.chunks(size) {
            let (id, first) = (self.dependencies.add(jobs, dependency.is_any), jobs[0]);
            self.set_dependency_id(jobs, Some(id));
            let statuses = dependency.conditions.iter().map(|&condition| {
                if let Some(target) = self.open_probe(first, condition) {
                    self.dependencies.add_open_condition(id, target, condition);
                    return ConditionStatus::Open;
                }
                // If `aftercorr` finds no matching member, or `singleton` no earlier job, the condition is
                // met.
                let target = self.condition_target(history, first, condition);
                let progress =
                    target.and_then(|target_id| self.progress_with_history(history, target_id));
                let status = progress.map_or(ConditionStatus::Met(LONG_AGO, condition), |known| {
                    evaluate_condition(condition, known)
                });
                if let (ConditionStatus::Open, Some(target)) = (&status, target) {
                    self.dependencies.add_open_condition(id, target, condition);
                }
                status
            });
            let statuses = Vec::from_iter(statuses);
            self.apply_condition_statuses(stamp, id, statuses, JobFact::DependencyFailed);
        }
    }

    /// The job or array that a condition of `job` is about.
    pub(super) fn condition_target(
        &self,
        history: &impl JobHistory,
        job: JobId,
        condition: Condition,
    ) -> Option<JobId> {
        let selector = match condition {
            Condition::Singleton => return self.singleton_predecessors(job).next(),
            Condition::InChild(..) => return None,
            Condition::Job(_, named) => named,
            Condition::Corresponding(named) => JobSelector {
                index: self.job(job)?.index,
                ..named
            },
        };
        let Some(index) = selector.index else {
            return Some(selector.id);
        };
        let member = self.resolve(history, selector).map(|ids| JobId(ids.start));
        // A member that has been forgotten may have failed, so its whole array stands in for it.
        let is_forgotten = || {
            self.version >= ClusterVersion::V2
                && self.member_id(history, selector.id, index).is_some()
        };
        member.or_else(|| is_forgotten().then_some(selector.id))
    }

    /// Like [`Self::progress`], but also for jobs that have left the table. The history has no start times,
    /// only a time by which a job had ended. A delay that counts from that time never ends too early.
    pub(super) fn progress_with_history(
        &self,
        history: &impl JobHistory,
        target: JobId,
    ) -> Option<Progress> {
        let in_history = || progress_in_history(history, target);
        let mut progress = self.progress(target).or_else(in_history)?;
        if progress.begun == Some(LONG_AGO) {
            let last = JobId(self.resolve(history, target.into())?.end - 1);
            progress.begun = history.ended_by(last).or(progress.begun);
        }
        Some(progress)
    }

    /// The progress of a job or an array that is still in the table.
    pub(super) fn progress(&self, target: JobId) -> Option<Progress> {
        let begun = |job: &Job| {
            let has_begun = job.has_started() || job.state().has_ended();
            let started = job.last_start().map(|(time, ..)| time);
            let last_event = job.events.last().map(|&(time, _)| time);
            started.or(last_event).filter(|_| has_begun)
        };
        if let Some(job) = self.job(target) {
            let state = job.state();
            return Some(Progress {
                begun: begun(job),
                has_ended: state.has_ended(),
                has_failed: state.has_ended() && state != JobState::Completed,
            });
        }
        let record = self.submissions.get(&target)?;
        // Members usually start in order, so the last member's time stands for the array.
        let last = || self.job(JobId(record.members.end - 1)).and_then(begun);
        Some(Progress {
            begun: (record.unstarted == 0).then(|| last().unwrap_or(LONG_AGO)),
            has_ended: record.unended == 0,
            has_failed: record.failed > 0,
        })
    }

    /// Re-evaluates the dependencies on every job that has started or ended. This may fail waiting jobs,
    /// whose own dependants are then handled in the same loop.
    pub(super) fn reevaluate_dependencies(&mut self, stamp: Stamp) {
        while let Some(target) = self.dirty.pop() {
            for id in self.dependencies.waiting_on(target) {
                self.reevaluate_dependency(stamp, id, target);
            }
            self.answer_probes(stamp, target);
        }
        self.withdraw_probes();
    }

    /// Re-evaluates the conditions that the dependency `id` has on `target`. A `singleton` that is met is
    /// opened again on the latest earlier job of the same name and user that has not ended, if there is one.
    fn reevaluate_dependency(&mut self, stamp: Stamp, id: u64, target: JobId) {
        let Some(progress) = self.progress(target) else {
            return;
        };
        let Some(conditions) = self.dependencies.take_open_conditions(id, target) else {
            return;
        };
        let first = JobId(self.dependencies.job_range(id).start);
        let statuses = conditions.into_iter().map(|condition| {
            let (mut target, mut status) = (target, evaluate_condition(condition, progress));
            if let (ConditionStatus::Met(..), Condition::Singleton) = (&status, condition)
                && let Some(next) = self.singleton_predecessors(first).next()
            {
                (target, status) = (next, ConditionStatus::Open);
            }
            if let ConditionStatus::Open = status {
                self.dependencies.add_open_condition(id, target, condition);
            }
            status
        });
        let statuses = Vec::from_iter(statuses);
        self.apply_condition_statuses(stamp, id, statuses, JobFact::DependencyFailed);
    }

    /// Applies new statuses of some conditions of the dependency `id`. If they decide the dependency, its
    /// jobs stop waiting or fail for the reason `fact(condition)`.
    pub(super) fn apply_condition_statuses(
        &mut self,
        stamp: Stamp,
        id: u64,
        statuses: Vec<ConditionStatus>,
        fact: fn(Condition) -> JobFact,
    ) {
        match self.dependencies.decide(id, stamp.wall, statuses) {
            Verdict::Waiting => {}
            Verdict::Met => self.satisfy_dependency(id),
            Verdict::Failed(condition) => {
                for job in self.waiters(id) {
                    self.end_with_fact(stamp, job, EndCause::Dependency, fact(condition));
                }
            }
        }
    }

    pub(super) fn satisfy_dependency(&mut self, id: u64) {
        self.set_dependency_id(&self.waiters(id), None);
    }

    fn set_dependency_id(&mut self, jobs: &[JobId], id: Option<u64>) {
        for &job in jobs {
            self.update_deferred(job, |deferred| deferred.dependency_id = id);
        }
    }

    fn waiters(&self, id: u64) -> Vec<JobId> {
        let jobs = self.range(self.dependencies.job_range(id));
        let jobs = jobs.filter(|(_, job)| job.dependency_id() == Some(id));
        jobs.map(|(id, _)| id).collect()
    }
}
