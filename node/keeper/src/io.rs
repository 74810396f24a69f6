//! The inputs and outputs that pass between the [`Keeper`](super::Keeper) and its driver.

use std::collections::BTreeMap;

use banyan_api::stream::OutputChannel;
use banyan_pmi::MpiJob;
use banyan_pmi::pmix::{FromHost, ToHost};
use banyan_protocol::hooks::HookKind;
use banyan_protocol::subinstance::ControlMessage;
use banyan_sched::{
    AttemptId, Environment, Exit, LaunchId, Mpi, Rlimit, Role, Usage, User, WindowSize,
};
use bstr::BString;
use bytes::Bytes;

/// What the driver reports. The keeper ignores inputs about an attempt that it has already freed.
#[derive(Debug)]
pub enum Input {
    /// An agent has connected. Its connection replaces any earlier one.
    AgentConnected,
    /// A frame from the agent.
    Agent(Bytes),
    /// The agent's connection has ended.
    AgentGone,
    /// A hook has ended. An error is text to put after the hook's name, such as "failed with status 1".
    HookEnded(LaunchId, HookKind, Result<(), String>),
    /// The answer to [`Output::CheckDirectory`]. An error is the system's error message.
    DirectoryChecked(LaunchId, Result<(), String>),
    /// The task of this rank could not be started. No `Exited` follows.
    SpawnFailed(AttemptId, u32, SpawnError),
    /// Output from the task of this rank: between 1 and [`MAX_READ_BYTES`] bytes.
    TaskOutput(AttemptId, u32, OutputChannel, Bytes),
    /// The task of this rank wrote something to its `PMI_FD`.
    Pmi(AttemptId, u32, Bytes),
    /// A message from the attempt's PMIx host. The host's death arrives as [`FromHost::Failed`].
    Pmix(AttemptId, FromHost),
    /// The task of this rank has ended. All its PMI messages have been reported, but output may follow.
    Exited(AttemptId, u32, Exit),
    /// The kernel has killed the attempt's processes for lack of memory. This input precedes the `Exited`
    /// inputs of the killed tasks.
    OutOfMemory(AttemptId),
    /// Some of the attempt's processes have survived SIGKILL, and the cleanup no longer waits for them.
    Unkillable(AttemptId),
    /// The answer to [`Output::Cleanup`], with the resources that the attempt's processes have used.
    CleanedUp(AttemptId, Usage),
    /// The answer to [`Output::Measure`].
    Measured(AttemptId, Usage),
    /// The answer to [`Output::ReadClock`]: the local time, such as `2027-01-31T23:59:00`.
    LocalTime(AttemptId, String),
    /// One [`Output::WriteStdin`] is done.
    StdinWritten(AttemptId),
    /// No task of the attempt reads its standard input any more.
    StdinBroken(AttemptId),
    /// One [`Output::WriteFiles`] is done or has failed.
    FilesWritten(AttemptId, WriteResult),
}

/// The most bytes in one [`Input::TaskOutput`].
pub const MAX_READ_BYTES: usize = 64 << 10;

/// Why a task did not start. Unless stated otherwise, a string is the system's error message.
#[derive(Clone, Debug)]
pub enum SpawnError {
    /// The working directory cannot be entered.
    Directory(String),
    /// There is no such program.
    NotFound,
    /// PMIx cannot be provided. The string is the whole message for the user.
    Pmix(String),
    /// The file for standard input cannot be opened.
    Stdin(String),
    /// The program cannot be run.
    Other(String),
}

/// What the keeper asks its driver to do. The driver must carry out the outputs in order, and without
/// blocking its loop.
#[derive(Debug)]
pub enum Output {
    /// A frame for the agent. The driver drops it if no agent is connected, or if the send queue is full.
    Agent(Bytes),
    /// Starts a hook. A launch runs one hook at a time, unless an earlier one could not be killed.
    RunHook(LaunchId, Hook),
    /// Kills the launch's hook and all its descendants.
    KillHook(LaunchId),
    /// Finds out whether the user's tasks could enter this directory. The answer, `Input::DirectoryChecked`,
    /// may never come if the file system hangs.
    CheckDirectory(LaunchId, User, BString),
    /// Starts this node's tasks of an attempt.
    Spawn(Box<Spawn>),
    /// Starts the attempt's [MPI helper](banyan_pmi::helper) at once, as one more task. The command has only the
    /// arguments for Banyan's own binary.
    StartHelper(Box<Spawn>),
    /// Writes to the `PMI_FD` of the task of this rank. While that socket is too full to take the bytes, the
    /// driver does not read from it.
    Pmi(AttemptId, u32, Bytes),
    /// Sends a message to the attempt's PMIx host.
    Pmix(AttemptId, ToHost),
    /// Signals every process of the attempt, including tasks that are still being started.
    Signal(AttemptId, u8),
    /// Signals the tasks themselves, but not the processes that they have started.
    SignalTasks(AttemptId, u8),
    /// Signals every process of the attempt but the [daemons of `mpirun`](banyan_pmi::MPIRUN_DAEMONS).
    SignalRanks(AttemptId, u8),
    /// Freezes or thaws the attempt's cgroup, if it has one. No signal from its user undoes that.
    Freeze(AttemptId, bool),
    /// Sends a control message to the single task that runs a subinstance's agent on this node.
    InstructSubinstance(AttemptId, ControlMessage),
    /// Sent once every task has ended, or the keeper has stopped waiting for tasks that survive SIGKILL. The
    /// driver kills any processes that are left, reads the pipes until they are empty (but not while reading
    /// is paused), and answers [`Input::CleanedUp`].
    Cleanup(AttemptId),
    /// Finds out what the attempt's processes have used so far. The driver answers [`Input::Measured`].
    Measure(AttemptId),
    /// Reads the time of day, for a line in the attempt's output. The driver answers [`Input::LocalTime`].
    ReadClock(AttemptId),
    /// Stops reading the attempt's pipes.
    PauseReading(AttemptId),
    /// Resumes reading the attempt's pipes.
    ResumeReading(AttemptId),
    /// Writes to the standard input of the tasks that read from the keeper, after any earlier writes.
    WriteStdin(AttemptId, Bytes),
    /// Closes the standard input of the tasks that read from the keeper, after any earlier writes.
    CloseStdin(AttemptId),
    /// Gives the attempt's terminal a new size.
    ResizeTerminal(AttemptId, WindowSize),
    /// Writes a batch to the attempt's output files. The next batch waits for [`Input::FilesWritten`].
    WriteFiles(AttemptId, FileWrites),
    /// From now on, output for a FIFO that no reader has opened is discarded.
    StopAwaitingReaders(AttemptId),
    /// Frees whatever the driver holds for the attempt, which has no process left.
    FreeAttempt(AttemptId),
    /// Ends the keeper's process.
    Exit,
}

/// One run of a hook. It runs as the keeper's user, with `/` as its working directory.
#[derive(Debug)]
pub struct Hook {
    /// Whether it is the prolog, the epilog or the resize hook.
    pub kind: HookKind,
    /// The absolute path of the program.
    pub program: BString,
    /// The hook's whole environment. It inherits no other variables.
    pub environment: Environment,
}

/// Everything that the driver needs to start this node's tasks of one attempt.
#[derive(Debug)]
pub struct Spawn {
    /// The attempt that the tasks belong to.
    pub attempt: AttemptId,
    /// The user that the tasks run as.
    pub user: User,
    /// The CPUs and memory that the tasks may use together.
    pub cgroup_limits: CgroupLimits,
    /// The program, looked up on the `PATH` of `environment`, and its arguments. Never empty.
    pub command: Vec<BString>,
    /// Whether a program that is not on the `PATH` is also sought in `directory`.
    pub searches_directory: bool,
    /// Whether the command runs as ordinary tasks, in a subinstance, or as a relay to a subinstance.
    pub role: Role,
    /// Whether each task is a daemon of an `mpirun`.
    pub is_launcher: bool,
    /// For a subinstance: the names and contents of the files to put in its directory.
    pub subinstance_files: Vec<(&'static str, BString)>,
    /// A program that runs before each task.
    pub task_prolog: Option<BString>,
    /// A program that runs after each task.
    pub task_epilog: Option<BString>,
    /// The working directory.
    pub directory: BString,
    /// The file mode creation mask.
    pub umask: Option<u32>,
    /// Soft resource limits.
    pub limits: Vec<Rlimit>,
    /// The variables that all tasks share.
    pub environment: Environment,
    /// The PMI interfaces to offer. The driver adds the variables that name a descriptor or an address.
    pub mpi: Mpi,
    /// The description of the job that a PMIx host needs.
    pub pmi_job: MpiJob,
    /// Whether each task's standard output is a terminal that passes all bytes unchanged, and not a pipe.
    pub is_unbuffered: bool,
    /// The tasks to start on this node, by local rank.
    pub tasks: Vec<Task>,
}

/// Limits on all of an attempt's processes on this node. They are enforced only if there is a cgroup.
#[derive(Debug, Default)]
pub struct CgroupLimits {
    /// The hardware threads that the processes may run on. Empty means no limit.
    pub cpus: Vec<u32>,
    /// The memory limit, if there is one.
    pub memory_mib: Option<u64>,
}

/// One task of a [`Spawn`].
#[derive(Debug)]
pub struct Task {
    /// The task's rank in the job.
    pub rank: u32,
    /// Variables for this task alone. They override those of [`Spawn::environment`].
    pub environment: Environment,
    /// The hardware threads to bind the task to. If empty, it may run wherever the keeper may.
    pub cpus: Vec<u32>,
    /// Where the task's memory comes from.
    pub memory: MemoryPolicy,
    /// Where the task's standard input comes from.
    pub stdin: StdinSource,
}

/// The NUMA nodes that a task's memory comes from.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryPolicy {
    /// A bit mask of the NUMA nodes. 0 leaves the choice to the kernel.
    pub nodes: u64,
    /// Whether other NUMA nodes are used once these are full.
    pub is_preference: bool,
}

/// Where a task's standard input comes from.
#[derive(Debug, PartialEq)]
pub enum StdinSource {
    /// `/dev/null`.
    Null,
    /// A pipe from the keeper.
    Pipe,
    /// A pseudo-terminal of this size, which the keeper writes to. The task's output goes there too.
    Terminal(WindowSize),
    /// The file at this absolute path.
    File(BString),
}

/// One batch of writes to an attempt's output files.
#[derive(Debug, Default)]
pub struct FileWrites {
    /// The user with whose rights the files are opened and written.
    pub user: User,
    /// Whether to empty a file when this attempt first opens it. Writes always append.
    pub truncate: bool,
    /// The mask under which a missing file is created.
    pub umask: Option<u32>,
    /// Absolute paths, each with the bytes to append. With no bytes the file is only opened.
    pub writes: Vec<(BString, Bytes)>,
    /// Which of the job's successive writers makes this batch. A writer's first batch only opens the files.
    pub writer_epoch: WriterEpoch,
    /// For each of the job's other nodes, how much of its output is in the files once this batch is written.
    /// Nodes that have closed their streams are left out, as they cannot resend output to a later writer. (A
    /// node closes its stream once all its output is confirmed as written.)
    pub offsets: Offsets,
    /// Whether to sync the files. True if another writer may take over, because the bytes must then be in the
    /// files even if this node dies.
    pub needs_sync: bool,
}

/// How many bytes of each node's output are in the files, by the node's position in the job.
pub type Offsets = BTreeMap<u32, u64>;

/// The result of a batch. For a writer's first batch, the offsets say how much earlier writers have
/// written; for later batches they are empty. An error message names the file.
pub type WriteResult = Result<Offsets, String>;

/// Identifies one keeper's period as the [writer](super::writer) of a job's output files. It is unrelated to
/// the epoch of a service.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WriterEpoch {
    /// The directory in which the job's writers keep their claims.
    pub claims_directory: BString,
    /// The attempt's number in the instance where the job was submitted.
    pub attempt: u32,
    /// 0 for the attempt's first writer, and higher for each later one.
    pub writer: u64,
    /// When the job was submitted, in microseconds since 1970, or 0 if that is not known.
    pub submitted: u64,
    /// Whether an earlier writer could still empty the files, or write the same output as this one.
    pub has_predecessor: bool,
}
