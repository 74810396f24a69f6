//! Jobs that are submitted on a schedule.

use banyan_sched::{CronSchedule, JobId, Submission, Timestamp};
use serde::{Deserialize, Serialize};

/// A change to the instance's crontab.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CronChange {
    /// Adds an entry, which submits a background job whenever it is due. The response is
    /// [`Response::CronEntry`](crate::message::Response::CronEntry).
    Add(CronSchedule, Box<Submission>),
    /// Removes the entries with these ids. Jobs that they have submitted are not affected.
    Remove(Vec<u64>),
}

/// One entry of the crontab.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CronInfo {
    /// The entry's id, which is never reused.
    pub id: u64,
    /// The name of the entry's jobs.
    pub name: String,
    /// The name of the user who added the entry.
    pub user: String,
    /// The uid of that user.
    pub uid: u32,
    /// The first characters of the jobs' command, or `None` if it is hidden because the entry is another
    /// user's.
    pub command: Option<String>,
    /// When the entry is due.
    pub schedule: CronSchedule,
    /// What the entry has done so far.
    #[serde(rename = "firings")]
    pub status: CronStatus,
}

/// What a crontab entry has done so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CronStatus {
    /// When the entry last fired, or else when it was added. It is next due at the first time in its schedule
    /// that is later than `since`.
    pub since: Timestamp,
    /// How many times the entry has submitted a job.
    pub submitted: u64,
    /// How many times the entry was due, but submitted no job.
    pub skipped: u64,
    /// The latest job that the entry submitted.
    pub job: Option<JobId>,
    /// If the entry submitted no job the last time that it was due: the reason.
    #[serde(rename = "trouble")]
    pub skip_reason: Option<String>,
}
