//! What a user asks for.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::{Distribution, Resilience, pattern};

/// The most members of one array.
pub const MAX_ARRAY_SIZE: usize = 100_000;
/// The most tasks of one job.
pub const MAX_TASKS: u32 = 10_000_000;
/// The longest job name.
pub const MAX_JOB_NAME_BYTES: usize = 256;

/// A job or an array, as it is handed in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    /// What to run.
    pub spec: JobSpec,
    /// The tasks' environment, to which the job's own variables are added.
    pub environment: Environment,
    /// The indices of an array, ascending.
    pub array: Option<Vec<u32>>,
}

impl Submission {
    /// Refuses what no instance could run, with a sentence that says why.
    pub fn check(&self) -> Result<(), String> {
        let JobSpec {
            name,
            kind,
            shape,
            process,
            ..
        } = &self.spec;
        let sizes = [shape.nodes, shape.tasks, Some(shape.cores_per_task)];
        let texts = self
            .environment
            .iter()
            .flat_map(|(name, value)| [name, value]);
        let mut texts = texts.chain(&process.command).chain([&process.directory]);
        let array = self.array.as_deref().unwrap_or(&[0]);
        let fault = if process.command.is_empty() {
            "the job has no command".into()
        } else if name.len() > MAX_JOB_NAME_BYTES {
            format!("a job's name has at most {MAX_JOB_NAME_BYTES} bytes")
        } else if sizes
            .iter()
            .flatten()
            .any(|size| !(1..=MAX_TASKS).contains(size))
        {
            format!("a job has from 1 to {MAX_TASKS} nodes, tasks and cores per task")
        } else if shape.tasks.is_some() && shape.tasks < shape.nodes {
            "the job has fewer tasks than nodes".into()
        } else if !process.directory.starts_with(b"/") {
            format!(
                "the working directory {:?} is not absolute",
                process.directory
            )
        } else if texts.any(|text| text.contains(&0)) {
            "the job's command, directory or environment holds a NUL byte".into()
        } else if !(1..=MAX_ARRAY_SIZE).contains(&array.len()) || !array.is_sorted_by(|a, b| a < b)
        {
            format!("an array has from 1 to {MAX_ARRAY_SIZE} indices, in ascending order")
        } else if self.array.is_some() && !matches!(kind, JobKind::Background { .. }) {
            "an array cannot run in the foreground".into()
        } else {
            let mut files = process.output.iter().chain(&process.error);
            return files
                .try_for_each(|file| pattern::check(file.as_ref()).map_err(|e| e.to_string()));
        };
        Err(fault)
    }
}

/// Variables and their values, which need not be UTF-8.
pub type Environment = Vec<(BString, BString)>;

/// What all members of an array have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    /// For listings.
    pub name: String,
    /// How it is run.
    pub kind: JobKind,
    /// What it needs.
    pub shape: Shape,
    /// How long an attempt may run.
    pub time_limit: Option<Duration>,
    /// How it meets the faults of its nodes.
    pub resilience: Resilience,
    /// What each task is.
    pub process: Process,
}

/// How a job is run, and where output goes that no file takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobKind {
    /// On its own; output is stored.
    Background {
        /// Whether it gets a new attempt after losing a node.
        requeue: bool,
    },
    /// For a client that receives its output, and at most once. It ends if the client goes away.
    Foreground,
    /// Like `Foreground`, but one task on each node at once, holding no core and not listed.
    /// It runs on [`Shape::hosts`], or else on every node that is up.
    Exec,
}

impl Default for JobKind {
    fn default() -> Self {
        Self::Background { requeue: true }
    }
}

/// The size of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// Exactly this many nodes; without it, as many as the tasks need.
    pub nodes: Option<u32>,
    /// This many tasks; without it, one on each node.
    pub tasks: Option<u32>,
    /// Cores for each task.
    pub cores_per_task: u32,
    /// A hostlist. The job gets all of these nodes and, if it needs more, others. If `nodes` or
    /// `tasks` leaves no room for all of them, it gets only nodes from among these.
    pub hosts: Option<String>,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            nodes: None,
            tasks: None,
            cores_per_task: 1,
            hosts: None,
        }
    }
}

/// How each task is started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// The program and its arguments.
    pub command: Vec<BString>,
    /// The absolute working directory.
    pub directory: BString,
    /// The file mode creation mask, also for output files.
    pub umask: Option<u32>,
    /// Soft resource limits.
    pub limits: Vec<Limit>,
    /// Whether each line of output starts with its task's rank.
    pub label: bool,
    /// The pattern of the file for standard output, and for standard error unless that has its own.
    /// It is relative to `directory`.
    pub output: Option<BString>,
    /// The pattern of the file for standard error.
    pub error: Option<BString>,
    /// Which rank it has on which node.
    pub distribution: Distribution,
    /// How an MPI library in it finds the other tasks.
    pub mpi: Mpi,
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
}

impl Process {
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

/// Who submitted a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The numeric id.
    pub uid: u32,
    /// The login name, or the id in decimal if there is none.
    pub name: String,
}
