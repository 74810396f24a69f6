//! Stores the log of a job's steps, within its user's quota.

use std::sync::Arc;

use super::JobTable;
use crate::{ClusterVersion, JobId, Stamp, StepLog};

impl JobTable {
    /// Replaces a job's log of steps. Records that exceed the user's quota are dropped, and the totals stay.
    pub fn record_steps(&mut self, id: JobId, mut log: StepLog) {
        let Some((job, definition)) = self.get(id) else {
            return;
        };
        // A report that was delayed must not undo a later one.
        if (job.steps.iter()).any(|old| (old.next, old.ended) > (log.next, log.ended)) {
            return;
        }
        let (uid, old_bytes) = (definition.user.uid, job.step_bytes());
        self.quota_usage.remove_steps(uid, old_bytes);
        log.shrink_to(self.quota_usage.room_for_steps(uid));
        self.quota_usage.add_steps(uid, log.footprint());
        if let Some(job) = self.job_mut(id) {
            job.steps = Some(Arc::new(log));
        }
    }

    /// Adds the steps that a child has reported at the end of a delegated attempt. A log that is invalid, or
    /// has been added already, is ignored.
    pub(super) fn append_steps(&mut self, id: JobId, later: &StepLog) {
        let running = self.job(id).filter(|job| job.attempt().is_some());
        if let Some(job) = running.filter(|job| later.next > job.next_step())
            && self.version >= ClusterVersion::V2
            && later.check().is_ok()
        {
            let mut log = job.steps.as_deref().cloned().unwrap_or_default();
            log.append(later);
            self.record_steps(id, log);
        }
    }

    /// Ends the steps that were still running at the end of the job's attempt.
    pub(super) fn end_steps(&mut self, stamp: Stamp, id: JobId) {
        if let Some(log) = self.job_mut(id).and_then(|job| job.steps.as_mut()) {
            Arc::make_mut(log).end_running(stamp.wall);
        }
    }
}
