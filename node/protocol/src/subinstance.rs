//! The interface between a keeper and a subinstance that runs inside one of its jobs.
//!
//! On each node of such a job, the keeper starts this binary with [`SUBINSTANCE_COMMAND`]. A signal for the
//! job must not reach the agents that this process starts, so the keeper sends the process a
//! [`ControlMessage`] in place of each signal.

use banyan_sched::{Environment, JobId, JobPath, value_of};
use bstr::{BString, ByteSlice};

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
/// The directory in the subinstance's directory with links to this binary. It is beside the [`HOSTFILE`].
pub const BIN_DIRECTORY: &str = "bin";
/// The search path to use if PATH is not set.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The variable with the id of a task's job as its user knows it. For a step, that is the enclosing job.
pub const JOB_ID: &str = "BANYAN_JOB_ID";
/// The variable with the name of that job.
pub const JOB_NAME: &str = "BANYAN_JOB_NAME";
/// The variable with the number of that job's attempt.
pub const ATTEMPT: &str = "BANYAN_ATTEMPT";
/// The variable with a step's number.
pub const STEP_ID: &str = "BANYAN_STEP_ID";
/// The variables that a step has in common with its job. Other inner jobs have their own values.
pub const SHARED_WITH_STEPS: [&str; 3] = [JOB_ID, JOB_NAME, ATTEMPT];
/// The variable with the id of a task's job or step, as the instance that owns the task's node numbers it. A
/// remote job has a different id at its origin.
pub const LOCAL_JOB_ID: &str = "BANYAN_LOCAL_JOB_ID";
/// The variable with the id of the enclosing job, as the instances around it number it.
pub const ALLOC_ID: &str = "BANYAN_ALLOC_ID";
/// The variable with the [`JobPath`] of the innermost job or step that a process is in. It begins with the
/// outermost job's id at its origin.
pub const JOB_PATH: &str = "BANYAN_JOB_PATH";
/// The variable in a job's spec which says that the job's inner jobs have ids such as `812.0`. A job that
/// release 0.1 queued lacks it. Its script takes a bare number for an inner job, so its instance prints and
/// reads bare numbers, as an outermost instance does.
pub const HAS_STEP_IDS: &str = "BANYAN_HAS_STEP_IDS";
/// The variable with a socket of each instance around the subinstance, outermost first and joined by `:`. It
/// is set only if the enclosing job [has step ids](HAS_STEP_IDS).
pub const ENCLOSING_SOCKETS: &str = "BANYAN_ENCLOSING_SOCKETS";
/// The variable with the number of the first step of the enclosing job's attempt.
pub const FIRST_STEP: &str = "BANYAN_FIRST_STEP";
/// The variable with the path of a file that lists the node of each of the job's tasks.
pub const HOSTFILE: &str = "BANYAN_HOSTFILE";
/// The variable with the socket of the enclosing instance's agent on this node.
pub const PARENT_SOCKET: &str = "BANYAN_PARENT_SOCKET";
/// The variable with the enclosing job's resource request, from which `run` takes its defaults.
pub const ALLOC_REQUEST: &str = "BANYAN_ALLOC_SHAPE";
/// The variable by which a keeper tells a node of a secondary the id of its group's primary.
pub const PRIMARY_ID: &str = "BANYAN_PRIMARY_ID";
/// The variable by which a keeper tells the primary of a heterogeneous job how many components the job has.
pub const COMPONENT_COUNT: &str = "BANYAN_COMPONENT_COUNT";
/// The variable with the nodes and requests of the enclosing job's components, if it is heterogeneous.
pub const COMPONENTS: &str = "BANYAN_COMPONENTS";
/// The variables that describe the enclosing job. A job never inherits them from its submitter.
pub const VARIABLES: [&str; 12] = [
    PRIMARY_ID,
    COMPONENT_COUNT,
    COMPONENTS,
    ALLOC_ID,
    JOB_PATH,
    HOSTFILE,
    PARENT_SOCKET,
    ALLOC_REQUEST,
    HAS_STEP_IDS,
    ENCLOSING_SOCKETS,
    FIRST_STEP,
    STEP_ID,
];

/// A message from a keeper to the process that runs a subinstance's node. It travels as the value of the
/// first real-time signal, because real-time signals are queued and not merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlMessage {
    /// Send this signal to the tasks of the subinstance's jobs.
    SignalJobs(u8),
    /// Send this signal to the enclosing job's command.
    SignalCommand(u8),
    /// Send this signal to that command and to the processes that it has started, but not to any job's tasks.
    SignalCommandTree(u8),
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
            Self::SignalCommandTree(signal) => [5, signal],
        }
    }

    /// Decodes the result of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 2]) -> Option<Self> {
        let all = [
            Self::SignalJobs(bytes[1]),
            Self::SignalCommand(bytes[1]),
            Self::Stop,
            Self::Quit,
            Self::SignalCommandTree(bytes[1]),
        ];
        all.into_iter().find(|message| message.to_bytes() == bytes)
    }
}

/// The id of the enclosing job in its own instance, from the [`ALLOC_ID`] among these variables.
pub fn enclosing_job(allocation: &Environment) -> Option<JobId> {
    Some(path_in(allocation, ALLOC_ID)?.jobs().last()?.id)
}

/// The job whose id begins the ids of this instance's jobs. It is the root unless these variables describe an
/// enclosing job that [has step ids](HAS_STEP_IDS).
pub fn id_prefix(allocation: &Environment) -> JobPath {
    let path = value_of(allocation, ENCLOSING_SOCKETS).and_then(|_| path_in(allocation, JOB_PATH));
    path.unwrap_or_default()
}

/// The PATH of an inner job on the node that `allocation` describes, or `None` outside a subinstance.
///
/// Each node has its own [`BIN_DIRECTORY`]. This node's takes the place of the submitter's, which does not
/// exist here, and which any user could therefore create. If `path` has no such place, it comes first.
pub fn search_path(
    path: Option<&BString>,
    submitter: &Environment,
    allocation: &Environment,
) -> Option<BString> {
    let bin_of = |variables| {
        let (directory, _) = value_of(variables, HOSTFILE)?.rsplit_once_str("/")?;
        Some([directory, b"/", BIN_DIRECTORY.as_bytes()].concat())
    };
    let (own, submitters) = (bin_of(allocation)?, bin_of(submitter));
    let path = path.map_or(DEFAULT_PATH.as_bytes(), |path| path);
    let replace = |directory| match Some(directory) == submitters.as_deref() {
        true => &own[..],
        false => directory,
    };
    let mut directories = Vec::from_iter(path.split_str(":").map(replace));
    if !directories.contains(&&own[..]) {
        directories.insert(0, &own);
    }
    Some(directories.join(&b':').into())
}

/// The value of the variable `name`, if it is a job's id.
pub fn path_in(variables: &Environment, name: &str) -> Option<JobPath> {
    str::from_utf8(value_of(variables, name)?)
        .ok()?
        .parse()
        .ok()
}
