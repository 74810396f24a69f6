//! Jobs for the simulated instance to run.

use std::time::Duration;

use banyan_sched::{
    Array, Condition, Deferral, Dependency, Inherited, JobId, JobKind, JobSpec, Milestone, Process,
    Resilience, Shape, Submission,
};
use bstr::BString;

use crate::{Node, Program, Uid, name_of, private_text};

/// The variables by which a task knows its program, its submission, and the cores that it holds.
pub(crate) const PROGRAM_VARIABLE: &str = "SIM_PROGRAM";
pub(crate) const TAG_VARIABLE: &str = "SIM_TAG";
pub(crate) const CORES_VARIABLE: &str = "SIM_CORES";

/// Tells one submission from another, whatever ids the instance gives them.
pub(crate) type Tag = usize;

/// What a user would submit. By default it is one task in the background, and may be requeued.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// What each task does.
    pub program: Program,
    /// How it is run.
    pub kind: JobKind,
    /// What it needs.
    pub shape: Shape,
    /// How long an attempt may run.
    pub time_limit: Option<Duration>,
    /// Points off its priority.
    pub nice: i32,
    /// How it meets the faults of its nodes.
    pub resilience: Resilience,
    /// Whether its output goes to a file, on a file system that all nodes share.
    pub to_file: bool,
    /// How many members it has, if it is an array.
    pub array: Option<u32>,
    /// How many of those may run at once.
    pub throttle: Option<u32>,
    /// The job that must have ended first.
    pub after: Option<JobId>,
    /// Whether it is submitted held.
    pub is_held: bool,
    /// How many bytes of arguments it has.
    pub argument_bytes: usize,
    /// How many bytes of variables it has, beside the few that every job has.
    pub environment_bytes: usize,
}

/// Strings of `bytes` in all, which differ from those of any other submission.
fn filler(tag: Tag, bytes: usize) -> impl Iterator<Item = BString> {
    /// Linux takes no argument or variable of more than 128 KiB.
    const PIECE_BYTES: usize = 100_000;
    (0..bytes).step_by(PIECE_BYTES).map(move |start| {
        let (unit, length) = (format!("{tag}+{start},"), PIECE_BYTES.min(bytes - start));
        let mut piece = unit.repeat(length.div_ceil(unit.len()));
        piece.truncate(length);
        piece.into()
    })
}

impl Job {
    /// One task of `program`.
    pub fn of(program: Program) -> Self {
        Self {
            program,
            ..Self::default()
        }
    }

    /// With one task on each of these nodes.
    pub fn on(mut self, nodes: &[Node]) -> Self {
        self.shape.hosts = Some(
            nodes
                .iter()
                .map(|&node| name_of(node))
                .collect::<Vec<_>>()
                .join(","),
        );
        self.across(nodes.len())
    }

    /// With one task on each of any `count` nodes.
    pub fn across(mut self, count: usize) -> Self {
        self.shape.nodes = Some(count as u32);
        self
    }

    /// With its output sent to the client, as `run` has it.
    pub fn in_foreground(self) -> Self {
        Self {
            kind: JobKind::Foreground,
            ..self
        }
    }

    pub(crate) fn has_client(&self) -> bool {
        !matches!(self.kind, JobKind::Background { .. })
    }

    pub(crate) fn to_submission(&self, tag: Tag, user: Uid) -> Submission {
        let cores = if self.kind == JobKind::Exec {
            0
        } else {
            self.shape.cpus_per_task
        };
        let private = private_text(user);
        let mut command = vec![format!("task-{private}").into()];
        command.extend(filler(tag, self.argument_bytes));
        let process = Process {
            command,
            directory: format!("/{private}").into(),
            output: self.to_file.then(|| "/%x-%j".into()),
            ..Process::default()
        };
        let mut environment = vec![
            (PROGRAM_VARIABLE.into(), self.program.to_variable()),
            (TAG_VARIABLE.into(), tag.to_string().into()),
            (CORES_VARIABLE.into(), cores.to_string().into()),
            ("SIM_PRIVATE".into(), private.into()),
        ];
        let names = (0..).map(|number| format!("SIM_FILLER_{number}").into());
        environment.extend(names.zip(filler(tag, self.environment_bytes)));
        let (kind, shape, time_limit) = (self.kind, self.shape.clone(), self.time_limit);
        Submission {
            spec: JobSpec {
                name: tag.to_string(),
                kind,
                shape,
                time_limit: time_limit.into(),
                nice: self.nice,
                resilience: self.resilience.clone(),
                process,
                ..JobSpec::default()
            },
            inherited: Inherited {
                environment,
                ..Inherited::default()
            },
            array: self.array.map(|members| {
                let mut array = Array::from_iter(0..members);
                array.throttle = self.throttle;
                array
            }),
            deferral: Deferral {
                dependency: self.after.map(|job| Dependency {
                    is_any: false,
                    conditions: vec![Condition::Job(Milestone::Ended, job.into())],
                }),
                is_held: self.is_held,
                ..Deferral::default()
            },
            ..Submission::default()
        }
    }
}
