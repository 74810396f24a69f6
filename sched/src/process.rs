//! How a job's tasks are started.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{Distribution, JobId, LongCommand, MAX_CPUS, StoredCommand, pattern};

/// Variables and their values, which need not be UTF-8.
pub type Environment = Vec<(BString, BString)>;

/// What tasks have from their submitter. Many jobs have the same, so it is stored once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inherited {
    /// The variables, to which the job's own are added.
    pub environment: Environment,
    /// Soft resource limits.
    pub limits: Vec<Limit>,
    /// For a [`Role::Nest`]: the script that it runs, with [`Process::command`] as name and arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<BString>,
    /// For a [`Role::Nest`]: the text of its instance's configuration.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<BString>,
    /// The long commands of the jobs that share this. See [`Process::stored`]. No client may set it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<LongCommand>,
}

impl Inherited {
    /// Refuses what no process could be given, with a sentence that says why.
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
    /// Present if `command` and `variables` are empty because they are too long for the voters' memory,
    /// and lie in the job's [`Inherited`]. No client may set it.
    pub stored: Option<Box<StoredCommand>>,
    /// The absolute working directory.
    pub directory: BString,
    /// The file mode creation mask, also for output files.
    pub umask: Option<u32>,
    /// Variables that replace or add to the [`Inherited`] ones.
    pub variables: Environment,
    /// Whether each line of output starts with its task's rank.
    pub label: bool,
    /// The pattern of the file for standard output, and for standard error unless that has its own.
    /// It is relative to `directory`.
    pub output: Option<BString>,
    /// The pattern of the file for standard error.
    pub error: Option<BString>,
    /// The only rank whose standard output is kept.
    pub output_rank: Option<u32>,
    /// The only rank whose standard error is kept.
    pub error_rank: Option<u32>,
    /// Whether those files are emptied first; without it, only in the first attempt.
    pub truncate: Option<bool>,
    /// What it reads.
    pub input: Stdin,
    /// Rank 0 runs on a terminal, which at first has this size.
    pub terminal: Option<Window>,
    /// Where it may run, among the job's cores.
    pub binding: Binding,
    /// Whether it begins by saying where that is.
    pub shows_binding: bool,
    /// The absolute path of a program that runs before it, and may change its variables.
    pub task_prolog: Option<BString>,
    /// That of one that runs after it.
    pub task_epilog: Option<BString>,
    /// Whether its failure ends all the others.
    pub kill_on_bad_exit: bool,
    /// Which rank it has on which node.
    pub distribution: Distribution,
    /// How an MPI library in it finds the other tasks.
    pub mpi: Mpi,
    /// A signal ahead of the time limit.
    pub warning: Option<Warning>,
}

/// See [`Process::role`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Each task runs the command.
    #[default]
    Tasks,
    /// In place of its tasks, each node has one agent of an instance inside the job. The first runs
    /// the command once, and the job ends as that does.
    Nest,
    /// An exec whose input and output are a connection to the instance inside that job.
    Relay(JobId),
}

/// See [`Process::input`]. Any task that this leaves out reads `/dev/null`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stdin {
    /// This rank reads the input of the job's client, if it has one.
    Rank(u32),
    /// Every rank does.
    All,
    /// None does.
    None,
    /// Each reads the file of this pattern, which is relative to the working directory.
    File(BString),
}

impl Default for Stdin {
    fn default() -> Self {
        Self::Rank(0)
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// See [`Process::binding`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Binding {
    /// On its own CPUs, unless the node has declared cores that it lacks.
    #[default]
    Auto,
    /// Anywhere.
    None,
    /// On one hardware thread for each of its CPUs.
    Threads,
    /// On all threads of its cores.
    Cores,
    /// On all of the job's cores in its sockets.
    Sockets,
    /// The tasks of a node take these sets of hardware threads in turn.
    Listed(Vec<Vec<u32>>),
}

/// See [`Process::warning`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    /// Which signal.
    pub signal: u8,
    /// How long before the limit.
    pub ahead: Duration,
    /// Whether it is only for the tasks' own processes, and not for those that they have started.
    pub spares_children: bool,
}

/// The interfaces that tasks are offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mpi {
    /// All of them. PMIx is started only if a task asks for it.
    #[default]
    Auto,
    /// PMI-1 and PMI-2.
    Pmi,
    /// PMIx, which is started before the tasks.
    Pmix,
    /// None.
    None,
}

impl Mpi {
    /// Whether tasks get a `PMI_FD`.
    pub fn has_pmi(self) -> bool {
        matches!(self, Self::Auto | Self::Pmi)
    }

    /// Whether tasks are told of a PMIx host.
    pub fn has_pmix(self) -> bool {
        matches!(self, Self::Auto | Self::Pmix)
    }
}

impl Process {
    /// Refuses what no node could start, with a sentence that says why.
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
        check_variables(&self.variables)?;
        let input = match &self.input {
            Stdin::File(file) => Some(file),
            _ => None,
        };
        let mut files = self.output.iter().chain(&self.error).chain(input);
        files.try_for_each(|file| pattern::check(file.as_ref()).map_err(|e| e.to_string()))
    }

    /// Whether any output goes to a file.
    pub fn has_files(&self) -> bool {
        self.output.is_some() || self.error.is_some()
    }
}

/// A soft resource limit. A node lowers it to its own hard limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// As in `RLIMIT_NOFILE`, without the prefix.
    pub resource: String,
    /// `None` is unlimited.
    pub soft: Option<u64>,
}
