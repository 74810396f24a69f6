//! Sends a job that has left the queue back to it, at a user's request or after the loss of a node.

use super::JobTable;
use crate::{
    EndCause, Event, JobId, JobKind, JobReason, JobReport, MAX_ATTEMPTS, Phase, Stamp, Tolerate,
};

/// Why a user cannot requeue a job. The wording follows the job's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the wording describes each variant")]
pub enum RequeueRefusal {
    #[error("is pending already")]
    Pending,
    #[error("has ended; submit it again")]
    Ended,
    #[error("has run, and its burst buffer is being staged out; submit it again")]
    StagingOut,
    #[error("is being cancelled")]
    Cancelled,
    #[error("runs in the foreground, and cannot be requeued")]
    Foreground,
    #[error("was submitted with --no-requeue")]
    NotRequeueable,
    #[error("is lent by a parent instance, and cannot be requeued here")]
    Remote,
}

impl JobTable {
    /// Stops a job that is starting or running, and queues it again as if it had been submitted now. Its
    /// dependants keep waiting. For a remote job, this only asks the parent. Needs cluster version 2.
    pub fn requeue(
        &mut self,
        stamp: Stamp,
        id: JobId,
        reason: JobReason,
        is_held: bool,
    ) -> Result<(), RequeueRefusal> {
        let (job, definition) = self.get(id).ok_or(RequeueRefusal::Ended)?;
        let end_cause = job.attempt().and_then(|attempt| attempt.end_cause.as_ref());
        let origin = definition.spec.remote_origin.as_ref();
        match (&job.phase, definition.spec.kind) {
            (Phase::Ended(_), _) => Err(RequeueRefusal::Ended),
            (Phase::StagingOut(_), _) => Err(RequeueRefusal::StagingOut),
            (Phase::Pending | Phase::Delegated(_), _) => Err(RequeueRefusal::Pending),
            (_, JobKind::Foreground | JobKind::Exec) => Err(RequeueRefusal::Foreground),
            _ if matches!(end_cause, Some((EndCause::Cancelled, _))) => {
                Err(RequeueRefusal::Cancelled)
            }
            (Phase::Running(_), _) if origin.is_some_and(|origin| origin.takes_requeue) => Ok(()),
            _ if origin.is_some() => Err(RequeueRefusal::Remote),
            (_, JobKind::Background { requeue: false }) => Err(RequeueRefusal::NotRequeueable),
            _ => Ok(()),
        }?;
        if origin.is_some() {
            // While the parent is out of reach, repeats would pile up in the link's outbox.
            if let Some(attempt) = self.attempt_mut(id)
                && attempt.requeue_request < Some(is_held)
            {
                attempt.requeue_request = Some(is_held);
                self.send_report(id, JobReport::Requeue { reason, is_held });
            }
            return Ok(());
        }
        let age = stamp.uptime.saturating_sub(definition.submission.submitted);
        if let Some(job) = self.job_mut(id) {
            let requeues = job.user_requeues.get_or_insert_default();
            let old_delay = std::mem::replace(&mut requeues.delay, age);
            job.priority_key = job.priority_key.delayed(age.saturating_sub(old_delay));
        }
        if self.cancel_launch(id) {
            self.push_event(stamp, id, Event::EndCause(EndCause::Requeued, reason));
            self.enter_queue_again(stamp, id);
        } else {
            self.end_with_cause(stamp, id, EndCause::Requeued, reason);
        }
        if is_held {
            self.set_hold(stamp, id, true);
        }
        Ok(())
    }

    /// Whether the job gets another attempt if it loses a node now.
    pub fn may_requeue(&self, id: JobId) -> bool {
        self.get(id).is_some_and(|(job, definition)| {
            definition.spec.kind == JobKind::Background { requeue: true }
                && definition.spec.resilience.tolerate != Tolerate::None
                && job
                    .attempts
                    .saturating_sub(job.user_requeues().attempts + job.preemptions)
                    < MAX_ATTEMPTS
        })
    }

    /// Makes a job pending again. The caller has already removed the job from `active`.
    pub(super) fn enter_queue_again(&mut self, stamp: Stamp, id: JobId) {
        if let Some(job) = self.job_mut(id) {
            job.record_requeue(stamp);
        }
        self.enter_pending(id);
    }
}
