//! What the owner of the service `mail` or `stage` tells the leader about the site's programs.

use banyan_sched::{BufferStage, JobId};
use serde::{Deserialize, Serialize};

/// The longest [`ProgramResult::failure`].
pub const MAX_FAILURE_BYTES: usize = 400;

/// A reason to run one of the site's programs. Once a task is no longer due, it is never due again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum SiteTask {
    /// One try at sending the mail that has been first in this user's queue since the log entry `turn`.
    Mail { turn: u64, uid: u32 },
    /// Staging this job's burst buffer in or out.
    Stage(JobId, BufferStage),
}

/// How the program for a task has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProgramResult {
    /// The task.
    pub task: SiteTask,
    /// The epoch in which the sender owns the task's service. The result counts only in that epoch.
    pub epoch: u64,
    /// What went wrong, if anything.
    pub failure: Option<String>,
}

/// Results for the log. A report without results is a barrier only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProgramReport {
    /// When the sender applies an entry with this random number, it knows that its replica is current.
    pub barrier: u64,
    /// The results that the sender's replica does not have yet.
    pub results: Vec<ProgramResult>,
}
