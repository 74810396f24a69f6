//! What the [`Keeper`](super::Keeper) and its driver tell each other.

use std::collections::BTreeMap;

use banyan_api::stream::Channel;
use banyan_pmi::Job;
use banyan_pmi::pmix::{FromHost, ToHost};
use banyan_sched::{AttemptId, Environment, Exit, LaunchId, Limit, Mpi, Role, Usage, User, Window};
use bstr::BString;
use bytes::Bytes;

use crate::hooks::HookKind;
use crate::nest::Instruction;

/// What the driver reports. Anything about an attempt that the keeper has released is ignored.
#[derive(Debug)]
pub enum Input {
    /// An agent has connected, in place of any other.
    AgentConnected,
    /// A frame from the agent.
    Agent(Bytes),
    /// The agent's connection has ended.
    AgentGone,
    /// A hook has succeeded, or has failed as the clause says, which follows the hook's name.
    HookEnded(LaunchId, HookKind, Result<(), String>),
    /// The answer to [`Output::CheckDirectory`], with the system's words for a failure.
    DirectoryChecked(LaunchId, Result<(), String>),
    /// The task of this rank could not be started. No `Exited` follows.
    SpawnFailed(AttemptId, u32, SpawnError),
    /// The task of this rank wrote something: at most [`MAX_READ_BYTES`], and never nothing.
    Read(AttemptId, u32, Channel, Bytes),
    /// The task of this rank wrote something to its `PMI_FD`.
    Pmi(AttemptId, u32, Bytes),
    /// From the attempt's PMIx host, whose death is a [`FromHost::Failed`].
    Pmix(AttemptId, FromHost),
    /// The task of this rank has ended. Some of its output may be unread, but none of its PMI.
    Exited(AttemptId, u32, Exit),
    /// The kernel has killed its processes for want of memory. This comes before they are `Exited`.
    OutOfMemory(AttemptId),
    /// A sweep leaves behind processes that do not die.
    Undying(AttemptId),
    /// The answer to [`Output::Sweep`], with what the attempt's processes have used.
    Swept(AttemptId, Usage),
    /// One [`Output::WriteInput`] is done.
    InputWritten(AttemptId),
    /// No task takes more input.
    InputBroken(AttemptId),
    /// One [`Output::WriteFiles`] is done or has failed.
    FilesWritten(AttemptId, Written),
}

/// The most bytes of one [`Input::Read`].
pub const MAX_READ_BYTES: usize = 64 << 10;

/// Why a task did not start, with the system's words for it.
#[derive(Clone, Debug)]
pub enum SpawnError {
    /// The working directory cannot be entered.
    Directory(String),
    /// There is no such program.
    NotFound,
    /// [`Mpi::Pmix`] cannot be had, for the reason in this clause.
    Pmix(String),
    /// The file for standard input cannot be opened.
    Input(String),
    /// The program cannot be run.
    Other(String),
}

/// What the keeper wants done, in this order. None of it may block the driver's loop.
#[derive(Debug)]
pub enum Output {
    /// A frame for the agent. It is dropped if there is none, or if too much waits for it.
    Agent(Bytes),
    /// Starts a hook. A launch has one at a time, unless an earlier one does not die.
    RunHook(LaunchId, Hook),
    /// Kills the launch's hook, and all below it.
    KillHook(LaunchId),
    /// Finds out whether the user's tasks could enter this directory. The answer may never come.
    CheckDirectory(LaunchId, User, BString),
    /// Starts this node's tasks of an attempt.
    Spawn(Box<Spawn>),
    /// Writes to the `PMI_FD` of the task of this rank, which is not read while that blocks.
    Pmi(AttemptId, u32, Bytes),
    /// For the attempt's PMIx host.
    Pmix(AttemptId, ToHost),
    /// Signals every process of the attempt, also tasks that are still being started.
    Signal(AttemptId, u8),
    /// Signals the tasks' own processes, and none that they have started.
    SignalTasks(AttemptId, u8),
    /// For the one task of a nest.
    Instruct(AttemptId, Instruction),
    /// Every task has ended or is given up: kills what they left behind, reads their pipes dry (but not while
    /// reading is paused), and answers [`Input::Swept`].
    Sweep(AttemptId),
    /// Stops reading the attempt's pipes.
    PauseReading(AttemptId),
    /// Reads them again.
    ResumeReading(AttemptId),
    /// Writes to the tasks that take input, after any earlier writes.
    WriteInput(AttemptId, Bytes),
    /// Closes their input, after any earlier writes.
    CloseInput(AttemptId),
    /// Gives the attempt's terminal a new size.
    Resize(AttemptId, Window),
    /// Writes to the attempt's output files. The next comes after [`Input::FilesWritten`].
    WriteFiles(AttemptId, FileWrites),
    /// Frees whatever the driver holds for the attempt, which has no process left.
    Release(AttemptId),
    /// Ends the keeper's process.
    Exit,
}

/// One run of a hook, as the keeper's user and in `/`.
#[derive(Debug)]
pub struct Hook {
    /// Which.
    pub kind: HookKind,
    /// Its absolute path.
    pub program: BString,
    /// All of its variables.
    pub environment: Environment,
}

/// This node's tasks of one attempt.
#[derive(Debug)]
pub struct Spawn {
    /// The attempt.
    pub attempt: AttemptId,
    /// Whose tasks they are.
    pub user: User,
    /// What they may use together.
    pub bounds: Bounds,
    /// The program, sought on the `PATH` of `environment`, and its arguments. Never empty.
    pub command: Vec<BString>,
    /// What that is for.
    pub role: Role,
    /// For a nest: what to put in its directory, by name.
    pub files: Vec<(&'static str, BString)>,
    /// A program that runs before each task.
    pub task_prolog: Option<BString>,
    /// One that runs after it.
    pub task_epilog: Option<BString>,
    /// The working directory.
    pub directory: BString,
    /// The file mode creation mask.
    pub umask: Option<u32>,
    /// Soft resource limits.
    pub limits: Vec<Limit>,
    /// The variables of all tasks.
    pub environment: Environment,
    /// What they are offered. The driver adds the variables that name a descriptor or an address.
    pub mpi: Mpi,
    /// What a PMIx host must know.
    pub job: Job,
    /// The tasks.
    pub tasks: Vec<Task>,
}

/// See [`Spawn::bounds`]. Only a cgroup enforces them.
#[derive(Debug, Default)]
pub struct Bounds {
    /// The hardware threads; with none, all.
    pub cpus: Vec<u32>,
    /// The memory.
    pub memory_mib: Option<u64>,
}

/// One task of a [`Spawn`].
#[derive(Debug)]
pub struct Task {
    /// Its rank in the job.
    pub rank: u32,
    /// Further variables of its own.
    pub environment: Environment,
    /// The hardware threads that it may run on. With none, it may run where the keeper does.
    pub cpus: Vec<u32>,
    /// Its standard input.
    pub input: Source,
}

/// See [`Task::input`].
#[derive(Debug, PartialEq)]
pub enum Source {
    /// `/dev/null`.
    Null,
    /// A pipe from the keeper.
    Keeper,
    /// A terminal of this size that the keeper types on. It takes the task's output too.
    Terminal(Window),
    /// The file of this absolute path.
    File(BString),
}

/// Bytes for output files.
#[derive(Debug, Default)]
pub struct FileWrites {
    /// With whose rights.
    pub user: User,
    /// Whether a file is emptied when this attempt first names it. Writes always append.
    pub truncate: bool,
    /// The mask under which a missing file is created.
    pub umask: Option<u32>,
    /// Absolute paths and their bytes. With no bytes the file is only opened.
    pub writes: Vec<(BString, Bytes)>,
    /// Which of the job's writers this is. Its first batch only opens the files.
    pub tenure: Tenure,
    /// What is written with this batch, of the other nodes that might send theirs to a successor.
    pub offsets: Offsets,
    /// Whether a successor is likely, so that the bytes must outlast this node.
    pub is_synced: bool,
}

/// How many bytes of each node's output are in the files, by the node's position in the job.
pub type Offsets = BTreeMap<u32, u64>;

/// For a writer's first batch, what its predecessors have written. A failure names the file.
pub type Written = Result<Offsets, String>;

/// One keeper's time as the [writer](super::writer) of a job's files.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenure {
    /// The directory of the job's claims.
    pub claims: BString,
    /// The number of the attempt, as its user knows it.
    pub attempt: u32,
    /// 0 for the attempt's first writer, and higher for each later one.
    pub writer: u64,
    /// When the job was submitted, or 0 if that is not known.
    pub submitted: u64,
    /// Whether an earlier writer could still empty the files, or write what this one will.
    pub has_predecessor: bool,
}
