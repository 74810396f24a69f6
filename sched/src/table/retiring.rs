//! Jobs that have ended leave the table, so that it does not grow with the instance's age.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{FIRST_EXEC, JobTable};
use crate::{Array, Job, JobId, JobSpec, Timestamp, User};

/// What is known of the jobs that have left the table, without reading anything.
pub trait Past {
    /// Whether the job completed, if it is remembered.
    fn has_completed(&self, job: JobId) -> Option<bool>;

    /// A time by which it had ended.
    fn ended_by(&self, job: JobId) -> Option<Timestamp>;

    /// The array of that id, if all its members have left the table and it is remembered.
    fn array(&self, id: JobId) -> Option<&ArrayNote>;
}

/// For a table whose jobs are forgotten as they leave.
impl Past for () {
    fn has_completed(&self, _: JobId) -> Option<bool> {
        None
    }

    fn ended_by(&self, _: JobId) -> Option<Timestamp> {
        None
    }

    fn array(&self, _: JobId) -> Option<&ArrayNote> {
        None
    }
}

/// See [`Past::array`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArrayNote {
    /// Its id.
    pub id: JobId,
    /// Its indices.
    pub array: Array,
    /// Whether all its members completed.
    pub has_completed: bool,
}

impl ArrayNote {
    /// The ids of its members.
    pub fn members(&self) -> Range<u64> {
        self.id.0 + 1..self.id.0 + 1 + self.array.size()
    }
}

/// A job as it leaves the table.
pub struct Retired {
    /// Its id.
    pub id: JobId,
    /// The instance's uptime at its end.
    pub ended: Duration,
    /// The job.
    pub job: Job,
    /// What was asked.
    pub spec: Arc<JobSpec>,
    /// By whom.
    pub user: User,
    /// Its array, if it is the last member to leave.
    pub array: Option<ArrayNote>,
}

impl JobTable {
    /// How many jobs of the table have ended, and the instance's uptime when the first did.
    pub fn ended(&self) -> (usize, Option<Duration>) {
        (
            self.ended.len(),
            self.ended.front().map(|&(_, ended)| ended),
        )
    }

    /// Takes out the job that ended first. An exec is only dropped.
    pub fn retire(&mut self) -> Option<Retired> {
        let (id, ended) = self.ended.pop_front()?;
        let (spec, user) = self
            .get(id)
            .map(|(_, of)| (of.spec.clone(), of.user.clone()))?;
        self.count_retired(id);
        let batch = self.batch_of(id)?;
        batch.listed -= 1;
        let is_last = batch.listed == 0;
        let job = Arc::unwrap_or_clone(self.jobs.remove(&id)?);
        self.drop_amendment(job.amendment);
        let batch = is_last.then(|| self.batches.remove(&job.batch)).flatten();
        if let Some(batch) = &batch {
            self.charges.remove_submission(user.uid, batch.charge);
        }
        let array = batch.and_then(|batch| {
            Some(ArrayNote {
                id: job.batch,
                array: *batch.array.clone()?,
                has_completed: batch.failed == 0,
            })
        });
        (id < FIRST_EXEC).then_some(Retired {
            id,
            ended,
            job,
            spec,
            user,
            array,
        })
    }
}
