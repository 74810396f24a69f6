//! Checks each job's final state. It must follow from how the tasks ended, or from a request or fault that
//! affected this very job.

use banyan_api::view::JobInfo;
use banyan_sched::{FailureCause, JobKind, JobState};

use super::attempts::AttemptTrace;
use super::faults::{FREE_READER_WAIT, Fault, on_fastest_clock};
use super::jobs::Viewer;
use super::requests::{JobIdentity, RequestKind};
use super::timeline::Timeline;
use super::{Checker, Invariant, SimResult};
use crate::job::SubmissionTag;
use crate::program::SPAWNED_JOB_TIME;
use crate::{Job, Time};

impl Checker {
    /// Checks what a client is told about a job. A remote job is checked only in its origin.
    pub(super) fn check_job_end(
        &mut self,
        now: Time,
        timeline: &Timeline,
        viewer: Viewer,
        info: &JobInfo,
    ) -> SimResult {
        let Some((tag, job)) = self.jobs.observe(viewer, info)? else {
            return Ok(());
        };
        let (id, array) = (info.id, info.array);
        let identity = JobIdentity { id, array };
        let parts = self.last_attempt(now, timeline, tag, &job, info);
        let (key, accounting) = ((tag, array.map(|(_, index)| index)), &timeline.accounting);
        let is_stopped = matches!(
            info.state,
            JobState::Cancelled | JobState::Timeout | JobState::Preempted
        );
        if is_stopped && !timeline.explains_abandoned_tasks(&parts) {
            self.tasks.expect_clean_stop(info.id);
        }
        let may_lack_rank = self.may_be_stopping(&job, identity)
            || (job.program.fences.count > 0 && self.tasks.has_shrunk(info));
        self.tasks.check_status(info, may_lack_rank)?;
        let has_cause = match (info.state, info.cause) {
            (JobState::Completed, None) | (JobState::Failed, Some(FailureCause::Exit)) => true,
            (JobState::Failed, Some(FailureCause::Signal)) => {
                self.requests.has(identity, RequestKind::Signal)
            }
            (JobState::Cancelled, None) => {
                self.requests.has(identity, RequestKind::Cancel)
                    || (job.has_client() && self.jobs.has_disconnected(tag))
            }
            (JobState::Preempted, None) => timeline.victims.contains(&key),
            (JobState::Timeout, None) => {
                let out_of_queue = parts.first().map(|part| part.span.end - part.span.start);
                let fences = job.program.fences;
                let has_spawned = fences.spawns && fences.count > 0 && !fences.has_groups;
                let ran = self.tasks.longest_run(now, info);
                let ran = ran.map(|ran| ran + SPAWNED_JOB_TIME * u32::from(has_spawned));
                let has_slow_reader = (job.has_client() || job.has_output_file)
                    && out_of_queue >= ran.map(|ran| ran + on_fastest_clock(FREE_READER_WAIT));
                let longest = ran.filter(|_| !has_slow_reader).or(out_of_queue);
                // Limits choose the time limit only of a job that has none, or that accepts a shorter one.
                let imposed = (accounting.imposed_time_limit(key))
                    .filter(|_| job.time_limit.is_none() || job.deadline.is_some());
                let asked = self.requests.min_time_limit(identity, &job);
                let limit = asked
                    .into_iter()
                    .chain(imposed)
                    .chain(timeline.cut_limits.get(&key).copied())
                    .min();
                limit.is_some_and(|limit| longest >= Some(on_fastest_clock(limit)))
                    || timeline.explains_missed_deadline(&job, info)
                    || accounting.was_over_budget(key)
            }
            (JobState::Failed, Some(FailureCause::Launch)) => {
                (job.program.is_missing && info.start_time.is_some())
                    || timeline.explains_failed_launch(&job, &parts)
                    || (parts.iter().filter(|part| part.started.is_none()))
                        .any(|part| accounting.explains_refusal(self.jobs.submitter(tag), part))
            }
            (JobState::Failed, Some(FailureCause::NodeLost)) => {
                // A forced recovery may lose the entry that started a job, so even a queued job may then fail
                // in this way.
                let lifetime = self.jobs.submitted_at(tag)..now;
                timeline.explains_node_loss(&job, self.may_be_stopping(&job, identity), &parts)
                    || timeline.faults.occurred(Fault::ForcedRecovery, &lifetime)
            }
            (JobState::Failed, Some(FailureCause::Dependency)) => {
                timeline.explains_failed_dependency(&job, now)
            }
            // No other end is expected: simulated tasks never run out of memory.
            _ => false,
        };
        Invariant::TrueStatus.require(has_cause, || {
            format!("job {id} has ended so for no reason: {info:?} after {parts:?}")
        })
    }

    /// Whether a user may have ended one rank of an MPI job, which makes Banyan stop the other ranks.
    pub(super) fn may_be_stopping(&self, job: &Job, identity: JobIdentity) -> bool {
        let has = |kind| self.requests.has(identity, kind);
        job.program.fences.count > 0 && (has(RequestKind::Signal) || has(RequestKind::ReleaseNodes))
    }

    /// The job's last attempt, followed by its parts in child instances.
    fn last_attempt(
        &self,
        now: Time,
        timeline: &Timeline,
        tag: SubmissionTag,
        job: &Job,
        info: &JobInfo,
    ) -> Vec<AttemptTrace> {
        if job.kind == JobKind::Exec {
            let span = self.jobs.submitted_at(tag)..now;
            let nodelist = self.jobs.nodes_of_exec(info);
            let trace = AttemptTrace::for_exec(self.instance, info.id, span, nodelist);
            return vec![trace];
        }
        let job_key = (tag, info.array.map(|(_, index)| index));
        let last = timeline.attempts.last(job_key);
        last.map_or(Vec::new(), |attempt| {
            timeline.attempts.with_remote_parts(job_key, attempt)
        })
    }
}
