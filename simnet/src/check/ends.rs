//! A job's end must be that of its tasks, or have a cause that concerns this very job.

use banyan_api::view::JobInfo;
use banyan_sched::{Cause, JobKind, JobState};

use super::attempts::Attempt;
use super::faults::{Fault, on_fastest_clock};
use super::requests::{Kind, Subject};
use super::timeline::Timeline;
use super::{Invariant, Ledger, Verdict};
use crate::job::Tag;
use crate::{Job, Time, Uid};

impl Ledger {
    /// Judges what a client is told of a job. A guest is judged at home.
    pub(super) fn observe(
        &mut self,
        now: Time,
        timeline: &Timeline,
        viewer: Uid,
        info: &JobInfo,
    ) -> Verdict {
        let Some((tag, job)) = self.jobs.observe(viewer, info)? else {
            return Ok(());
        };
        let subject = Subject {
            id: info.id,
            array: info.array,
        };
        let parts = self.last_attempt(now, timeline, (tag, &job), info);
        let is_stopped = matches!(info.state, JobState::Cancelled | JobState::Timeout);
        if is_stopped && !timeline.explains_abandonment(&parts) {
            self.tasks.expect_whole_stop(info.id);
        }
        let may_lack_rank = self.may_be_stopping(&job, subject)
            || (job.program.fences.count > 0 && self.tasks.has_shrunk(info));
        self.tasks.check_status(info, may_lack_rank)?;
        let has_cause = match (info.state, info.cause) {
            (JobState::Completed, None) | (JobState::Failed, Some(Cause::Exit)) => true,
            (JobState::Failed, Some(Cause::Signal)) => self.requests.has(subject, Kind::Signal),
            (JobState::Cancelled, None) => {
                self.requests.has(subject, Kind::Cancel)
                    || (job.has_client() && self.jobs.has_hung_up(tag))
            }
            (JobState::Timeout, None) => {
                self.requests
                    .least_limit(subject, &job)
                    .is_some_and(|limit| {
                        let out_of_queue = parts
                            .first()
                            .map(|attempt| attempt.span.end - attempt.span.start);
                        let longest = self.tasks.longest_run(now, info).or(out_of_queue);
                        longest >= Some(on_fastest_clock(limit))
                    })
            }
            (JobState::Failed, Some(Cause::Launch)) => {
                (job.program.is_missing && info.start_time.is_some())
                    || timeline.explains_failed_launch(&job, &parts)
            }
            (JobState::Failed, Some(Cause::NodeLost)) => {
                // After a recovery nobody knows whether a queued job had started.
                let since_submission = self.jobs.submitted_at(tag)..now;
                timeline.explains_loss(&job, self.may_be_stopping(&job, subject), &parts)
                    || timeline.faults.struck(Fault::Recovery, &since_submission)
            }
            // No task needs more memory than it has, and no dependency can fail.
            _ => false,
        };
        Invariant::TrueStatus.require(has_cause, || {
            format!(
                "job {} has ended so for no reason: {info:?} after {parts:?}",
                info.id
            )
        })
    }

    /// Whether a user may have ended one rank of an MPI job, which makes Banyan stop the others.
    pub(super) fn may_be_stopping(&self, job: &Job, subject: Subject) -> bool {
        let has = |kind| self.requests.has(subject, kind);
        job.program.fences.count > 0 && (has(Kind::Signal) || has(Kind::ReleaseNodes))
    }

    fn last_attempt(
        &self,
        now: Time,
        timeline: &Timeline,
        (tag, job): (Tag, &Job),
        info: &JobInfo,
    ) -> Vec<Attempt> {
        if job.kind == JobKind::Exec {
            let span = self.jobs.submitted_at(tag)..now;
            return vec![Attempt::of_exec(
                self.site,
                info.id,
                span,
                self.jobs.nodes_of_exec(info),
            )];
        }
        let member = (tag, info.array.map(|(_, index)| index));
        let last = timeline.attempts.last(member);
        last.map_or(Vec::new(), |attempt| {
            timeline.attempts.with_guests(member, attempt)
        })
    }
}
