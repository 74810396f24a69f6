//! Retiring: ended jobs leave the table, so that the table does not grow with the instance's age.

use std::sync::Arc;
use std::time::Duration;

use super::JobTable;
use crate::{ArraySummary, RetiredJob};

impl JobTable {
    /// How many jobs of the table have ended, and the instance's uptime when the first of them did.
    pub fn ended_count_and_oldest(&self) -> (usize, Option<Duration>) {
        let oldest = self.ended.front().map(|&(_, ended)| ended);
        (self.ended.len(), oldest)
    }

    /// Removes the job that ended first, and returns it, even if it is not [listed](crate::JobId::is_listed).
    /// Returns `None` if no job has ended.
    pub fn retire(&mut self) -> Option<RetiredJob> {
        let (id, ended) = self.ended.pop_front()?;
        let (_, definition) = self.get(id)?;
        let (spec, user) = (definition.spec.clone(), definition.user.clone());
        let record = self.submission_mut(id)?;
        record.in_table -= 1;
        let (is_last, charge) = (record.in_table == 0, record.charge);
        let job = Arc::unwrap_or_clone(self.jobs.remove(&id)?);
        self.quota_usage.retire_job(user.uid, charge, &job);
        self.unref_update(job.update_id);
        let mut array = None;
        if is_last && let Some(record) = self.submissions.remove(&job.submission) {
            self.quota_usage.remove_submission(user.uid, charge);
            array = record.array.clone().map(|array| ArraySummary {
                id: job.submission,
                array: *array,
                has_completed: record.failed == 0,
            });
        }
        Some(RetiredJob {
            id,
            ended,
            job,
            spec,
            user,
            array,
        })
    }
}
