//! The interface between a keeper and a subinstance that runs inside one of its jobs.
//!
//! On each node of such a job, the keeper starts this binary with [`SUBINSTANCE_COMMAND`]. A signal for the
//! job must not reach the agents that this process starts, so the keeper sends the process a
//! [`ControlMessage`] in place of each signal.

use banyan_sched::{Environment, JobId, value_of};

/// The hidden command that runs one node of a subinstance. Its arguments are the subinstance's directory,
/// `--`, and the job's command.
pub const SUBINSTANCE_COMMAND: &str = "nest";
/// The hidden command that connects its standard input and output to the subinstance's agent on this node.
/// Its argument is the subinstance's directory.
pub const RELAY_COMMAND: &str = "relay";
/// The file in the subinstance's directory with the job's script, if any. Only the first node has it.
pub const SCRIPT_FILE: &str = "script";
/// The file in the subinstance's directory with its configuration, if it has one.
pub const CONFIG_FILE: &str = "agents.toml";

/// The variable with the id of a task's job, as the instance that owns the task's node numbers it. A remote
/// job has a different id at its origin.
pub const LOCAL_JOB_ID: &str = "BANYAN_LOCAL_JOB_ID";
/// The variable with the id of the enclosing job.
pub const ALLOC_ID: &str = "BANYAN_ALLOC_ID";
/// The variable with the ids of all jobs that a process is in, outermost first and joined by `/`.
pub const JOB_PATH: &str = "BANYAN_JOB_PATH";
/// The variable with the path of a file that lists the node of each of the job's tasks.
pub const HOSTFILE: &str = "BANYAN_HOSTFILE";
/// The variable with the socket of the enclosing instance's agent on this node.
pub const PARENT_SOCKET: &str = "BANYAN_PARENT_SOCKET";
/// The variable with the enclosing job's resource request, from which `run` takes its defaults.
pub const ALLOC_REQUEST: &str = "BANYAN_ALLOC_SHAPE";
/// The variables that describe the enclosing job. A job never inherits them from its submitter.
pub const VARIABLES: [&str; 5] = [ALLOC_ID, JOB_PATH, HOSTFILE, PARENT_SOCKET, ALLOC_REQUEST];

/// A message from a keeper to the process that runs a subinstance's node. It travels as the value of the
/// first real-time signal, because real-time signals are queued and not merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlMessage {
    /// Send this signal to the tasks of the subinstance's jobs.
    SignalJobs(u8),
    /// Send this signal to the enclosing job's command.
    SignalCommand(u8),
    /// The enclosing job is being ended, and the `kill_grace` before SIGKILL has begun.
    Stop,
    /// This node has been released from the enclosing job, so stop its agent.
    Quit,
}

impl ControlMessage {
    /// Encodes the message as its kind and its signal number.
    pub fn to_bytes(self) -> [u8; 2] {
        match self {
            Self::SignalJobs(signal) => [1, signal],
            Self::SignalCommand(signal) => [2, signal],
            Self::Stop => [3, 0],
            Self::Quit => [4, 0],
        }
    }

    /// Decodes the result of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 2]) -> Option<Self> {
        let all = [
            Self::SignalJobs(bytes[1]),
            Self::SignalCommand(bytes[1]),
            Self::Stop,
            Self::Quit,
        ];
        all.into_iter().find(|message| message.to_bytes() == bytes)
    }
}

/// The id of the enclosing job, from the [`ALLOC_ID`] among these variables.
pub fn enclosing_job(allocation: &Environment) -> Option<JobId> {
    let id = value_of(allocation, ALLOC_ID)?;
    str::from_utf8(id).ok()?.parse().ok().map(JobId)
}
