//! How a keeper tells the client of a foreground job that a single task has exited.
//!
//! The report is a chunk of the client's output stream, under a rank that no task has. So it arrives exactly
//! once and before the job's end, it costs the leader nothing, and agents of any release pass it on. Only a
//! client that asks for reports gets them.

use banyan_api::stream::{Chunk, OutputChannel};
use banyan_base::cbor;
use banyan_sched::{Exit, Process, Role, value_of};
use serde::{Deserialize, Serialize};

/// The variable in a job's spec with which its client asks for reports. No task sees it.
pub const REPORTED_EXITS: &str = "BANYAN_REPORTED_EXITS";
/// The value of [`REPORTED_EXITS`] that leaves out the tasks that exit with status 0.
pub const FAILED_EXITS: &str = "failed";
/// The value of [`REPORTED_EXITS`] that leaves out no task.
pub const ALL_EXITS: &str = "all";
/// The rank of a chunk that holds a report.
const NO_TASK: u32 = u32::MAX;

/// The end of one task.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaskExit {
    /// The name of the task's node, as the user knows it.
    pub node: String,
    /// The task's rank.
    pub rank: u32,
    /// How the task ended.
    pub exit: Exit,
}

impl TaskExit {
    /// Whether the client of a job with this `process` has asked to be told of such an exit.
    pub fn is_wanted(process: &Process, exit: Exit) -> bool {
        let wanted = value_of(&process.variables, REPORTED_EXITS);
        process.role == Role::Tasks
            && wanted.is_some_and(|which| which == ALL_EXITS || exit != Exit::Code(0))
    }

    /// The report, as a part of the client's stream.
    pub fn to_chunk(&self) -> Chunk {
        Chunk {
            task: NO_TASK,
            channel: OutputChannel::Stderr,
            bytes: cbor::encode(self),
        }
    }

    /// Takes the reports out of `chunks`, and leaves the tasks' output.
    pub fn extract_from(chunks: &mut Vec<Chunk>) -> Vec<Self> {
        let reports = chunks.extract_if(.., |chunk| chunk.task == NO_TASK);
        (reports.filter_map(|chunk| cbor::decode(&chunk.bytes).ok())).collect()
    }
}
