//! The records that move from the job table into the history, and the questions that the table can ask the
//! history.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Array, Job, JobId, JobSpec, Timestamp, User};

/// What the table can ask about jobs that have left it. The answers must be available without I/O.
pub trait JobHistory {
    /// Whether the job completed, or `None` if it is not remembered.
    fn has_completed(&self, job: JobId) -> Option<bool>;

    /// A time by which the job had ended. It may be later than the actual end.
    fn ended_by(&self, job: JobId) -> Option<Timestamp>;

    /// The array with this id, if all its members have left the table and the history still remembers the
    /// array.
    fn array(&self, id: JobId) -> Option<&ArraySummary>;
}

/// What the history remembers of an array once all its members have left the table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArraySummary {
    /// The array's id.
    pub id: JobId,
    /// The members' indices.
    pub array: Array,
    /// Whether all members completed.
    pub has_completed: bool,
}

impl ArraySummary {
    /// The job ids of the members.
    pub fn members(&self) -> Range<u64> {
        self.id.0 + 1..self.id.0 + 1 + self.array.size()
    }
}

/// A job as it leaves the table.
pub struct RetiredJob {
    /// The job's id.
    pub id: JobId,
    /// The instance's uptime when the job ended.
    pub ended: Duration,
    /// The job.
    pub job: Job,
    /// The job's spec, after any update.
    pub spec: Arc<JobSpec>,
    /// The job's owner.
    pub user: User,
    /// The summary of the job's array, if the job is the last member to leave.
    pub array: Option<ArraySummary>,
}
