//! The description of a job's processes: command, environment, input and output, binding and MPI.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{Distribution, JobId, MAX_CPUS, MpiWorld, Sparse, pattern};

/// Variables and their values, which need not be UTF-8.
pub type Environment = Vec<(BString, BString)>;

/// The value of a variable. If the name occurs twice, the later value counts.
pub fn value_of<'a>(environment: &'a Environment, name: &str) -> Option<&'a BString> {
    let found = environment.iter().rfind(|(other, _)| other == name);
    found.map(|(_, value)| value)
}

/// What tasks inherit from their submitter. Many jobs have the same value, so it is stored once, as a blob
/// outside the job table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inherited {
    /// The variables, to which the job's own are added.
    pub environment: Environment,
    /// Soft resource limits.
    pub limits: Vec<Rlimit>,
    /// For a [`Role::Subinstance`]: the script to run, with [`Process::command`] as its name and arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<BString>,
    /// For a [`Role::Subinstance`]: the text of the subinstance's configuration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<BString>,
    /// The long commands of the jobs that share this value, to which [`Process::stored`] refers. No client
    /// may set this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<LongCommand>,
}

impl Inherited {
    /// Refuses an environment that no process could be given. The error is a message for the user.
    pub fn check(&self) -> Result<(), String> {
        check_variables(&self.environment)
    }
}

fn check_variables(environment: &Environment) -> Result<(), String> {
    let mut texts = environment.iter().flat_map(|(name, value)| [name, value]);
    match texts.any(|text| text.contains(&0)) {
        true => Err("the job's environment holds a NUL byte".into()),
        false => Ok(()),
    }
}

/// How each task is started.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// What the job's processes are for.
    pub role: Role,
    /// The program and its arguments.
    pub command: Vec<BString>,
    /// Set if `command` and `variables` were too long to keep in the replicas' memory. They are then empty
    /// here, and are stored in the job's [`Inherited`]. No client may set this.
    pub stored: Option<Box<StoredCommand>>,
    /// The absolute working directory.
    pub directory: BString,
    /// The file mode creation mask, also for output files.
    pub umask: Option<u32>,
    /// Variables that replace or add to the [`Inherited`] ones.
    pub variables: Environment,
    /// Whether each line of output starts with its task's rank.
    pub label: bool,
    /// The file name pattern for standard output, and also for standard error unless `error` is set. It is
    /// relative to `directory`.
    pub output: Option<BString>,
    /// The file name pattern for standard error.
    pub error: Option<BString>,
    /// Whether standard error stays out of the file for standard output, and goes where it would without that
    /// file. A keeper of release 0.1 writes it to the file even so.
    pub separates_error: bool,
    /// The only rank whose standard output is kept.
    pub output_rank: Option<u32>,
    /// The only rank whose standard error is kept.
    pub error_rank: Option<u32>,
    /// Whether the output files are emptied first. If unset, they are emptied only in the first attempt.
    pub truncate: Option<bool>,
    /// Where the tasks' standard input comes from.
    pub input: Stdin,
    /// If set, rank 0 runs on a terminal of this initial size.
    pub terminal: Option<WindowSize>,
    /// Whether each task's standard output is a terminal, so that the C library writes each line at once.
    pub is_unbuffered: bool,
    /// Which of the job's CPUs each task may run on.
    pub binding: Binding,
    /// Whether each task prints its CPU binding when it starts.
    pub shows_binding: bool,
    /// The absolute path of a program that runs before each task, and may change the task's variables.
    pub task_prolog: Option<BString>,
    /// The absolute path of a program that runs after each task.
    pub task_epilog: Option<BString>,
    /// Whether the failure of one task ends all the others.
    pub kill_on_bad_exit: bool,
    /// How ranks are assigned to nodes.
    pub distribution: Distribution,
    /// How a task's MPI library finds the other tasks.
    pub mpi: Mpi,
    /// What that library is told about the job's programs and its parent.
    pub world: Sparse<MpiWorld>,
    /// Whether each task is a daemon of an `mpirun`, which starts the ranks of its node.
    pub is_launcher: bool,
    /// A signal to send some time before the time limit.
    pub warning: Option<WarningSignal>,
}

/// What a job's processes are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Each task runs the command.
    #[default]
    Tasks,
    /// In place of tasks, each node runs one agent of a subinstance. The first node also runs the command,
    /// once, and the job ends with that command's status.
    #[serde(rename = "Nest")]
    Subinstance,
    /// A relay: an exec whose input and output are a connection to the subinstance inside the given job.
    Relay(JobId),
}

/// Where the tasks' standard input comes from. A task that gets none reads `/dev/null`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stdin {
    /// This rank reads the input of the job's client, if it has one.
    Rank(u32),
    /// Every rank reads the client's input.
    All,
    /// No rank gets any input.
    None,
    /// Each rank reads the file of this name pattern, which is relative to the working directory.
    File(BString),
}

impl Stdin {
    pub(crate) fn file(&self) -> Option<&BString> {
        match self {
            Self::File(pattern) => Some(pattern),
            Self::Rank(_) | Self::All | Self::None => None,
        }
    }
}

impl Default for Stdin {
    fn default() -> Self {
        Self::Rank(0)
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// Which of the job's CPUs each task may run on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Binding {
    /// Bind each task to its own CPUs, unless the node is configured with more cores than it really has.
    #[default]
    Auto,
    /// Do not bind tasks.
    None,
    /// Bind each task to one hardware thread for each of its CPUs.
    Threads,
    /// Bind each task to all hardware threads of its cores.
    Cores,
    /// Bind each task to all of the job's cores in the task's sockets.
    Sockets,
    /// Bind the tasks of a node to these sets of hardware threads, round-robin.
    Listed(Vec<Vec<u32>>),
}

/// A signal that warns a job of its time limit, as with Slurm's `--signal`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarningSignal {
    /// The signal's number.
    pub signal: u8,
    /// How long before the time limit the signal is sent.
    #[serde(rename = "ahead")]
    pub lead_time: Duration,
    /// Whether the signal is only for the tasks' own processes, and not for their child processes.
    #[serde(rename = "spares_children")]
    pub skips_children: bool,
}

/// The process management interfaces that tasks are offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mpi {
    /// PMI-1, PMI-2 and PMIx. PMIx is started only if a task asks for it.
    #[default]
    Auto,
    /// PMI-1 and PMI-2.
    Pmi,
    /// PMIx, which is started before the tasks.
    Pmix,
    /// No interface.
    None,
    /// Like `Auto`, and the tasks first agree on the variables of `torch.distributed`.
    Torch,
}

impl Mpi {
    /// Whether tasks get a `PMI_FD`.
    pub fn has_pmi(self) -> bool {
        matches!(self, Self::Auto | Self::Pmi | Self::Torch)
    }

    /// Whether tasks are told of a PMIx host.
    pub fn has_pmix(self) -> bool {
        matches!(self, Self::Auto | Self::Pmix | Self::Torch)
    }
}

impl Process {
    /// Refuses a process that no node could start. The error is a message for the user.
    pub fn check(&self) -> Result<(), String> {
        if self.command.is_empty() && self.stored.is_none() {
            return Err("the job has no command".into());
        }
        if !self.directory.starts_with(b"/") {
            let directory = &self.directory;
            return Err(format!(
                "the working directory {directory:?} is not absolute"
            ));
        }
        let scripts = self.task_prolog.iter().chain(&self.task_epilog);
        let mut texts = self.command.iter().chain([&self.directory]).chain(scripts);
        if texts.any(|text| text.contains(&0)) {
            return Err("the job's command, directory or scripts hold a NUL byte".into());
        }
        let is_usable = |set: &Vec<u32>| !set.is_empty() && set.iter().all(|&cpu| cpu < MAX_CPUS);
        if let Binding::Listed(sets) = &self.binding
            && (sets.is_empty() || !sets.iter().all(is_usable))
        {
            return Err(format!(
                "a binding gives each task at least one CPU, numbered below {MAX_CPUS}"
            ));
        }
        self.world.check()?;
        check_variables(&self.variables)?;
        let mut files = self.file_patterns();
        files.try_for_each(|file| pattern::check(file.as_ref()).map_err(|error| error.to_string()))
    }

    /// The process of a job that follows this one in a group. It runs no command, and writes to no file.
    pub(crate) fn for_secondary(&self) -> Self {
        let words = self
            .command
            .iter()
            .chain(self.stored.iter().flat_map(|stored| &stored.preview));
        Self {
            role: self.role,
            command: words.take(1).cloned().collect(),
            directory: self.directory.clone(),
            umask: self.umask,
            variables: self.variables.clone(),
            mpi: self.mpi,
            ..Self::default()
        }
    }

    /// The patterns of the output, error and input files.
    pub fn file_patterns(&self) -> impl Iterator<Item = &BString> {
        (self.output.iter().chain(&self.error)).chain(self.input.file())
    }

    /// Whether any output goes to a file.
    pub fn has_files(&self) -> bool {
        self.output.is_some() || self.error.is_some()
    }
}

/// A soft resource limit. A node whose hard limit is lower uses that instead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rlimit {
    /// The resource's name without the prefix, such as `NOFILE` for `RLIMIT_NOFILE`.
    pub resource: String,
    /// The soft limit. `None` is unlimited.
    pub soft: Option<u64>,
}

/// A command and its variables, which were moved from a [`Process`] into [`Inherited::commands`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongCommand {
    pub(crate) command: Vec<BString>,
    pub(crate) variables: Environment,
}

/// What a [`Process`] keeps of a long command: a reference to it, and a preview.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCommand {
    /// The command's index in [`Inherited::commands`].
    pub(crate) index: usize,
    /// The command's first words, and `...` if there are more.
    #[serde(rename = "start")]
    pub(crate) preview: Vec<BString>,
}
