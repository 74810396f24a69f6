//! `run` and `exec`: jobs in the foreground.

mod multi_prog;
mod printer;
pub mod programs;
mod reporter;
mod session;
pub mod signals;
pub mod stdio;
pub mod terminal;
mod x11;

use std::ffi::OsString;

use banyan_api::Client;
use banyan_jobspec::{CommandLine, Layer, Resolved, RunArgs};
use banyan_sched::{JobKind, MAX_COMPONENTS, Stdin, Submission, units};
use clap::Args;
use tokio::sync::mpsc;

pub use self::multi_prog::MultiProg;
pub use self::printer::{Labels, Printer};
use self::programs::Programs;
pub use self::reporter::{AllocReporter, PlainReporter, Reporter, TaskReport};
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::job::{self, FRONTEND};
use crate::subinstance::{StepDefaults, StepJob};
use crate::{cli, subinstance};

#[derive(Args)]
pub struct ExecArgs {
    /// Only on these nodes [default: all that are up]
    #[arg(short = 'w', long, value_name = "HOSTLIST", value_parser = cli::parse_hostlist)]
    nodelist: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A foreground job or a step that is ready to be submitted.
pub struct Prepared {
    /// The job or step.
    pub submission: Submission,
    /// The merged options that it was built from.
    pub options: Layer,
    /// Whether `--test-only` was given.
    pub is_test: bool,
}

impl Prepared {
    /// Runs the job, or only reports when it would start.
    pub async fn run(self, client: Client, reporter: &mut dyn Reporter) -> Outcome {
        match self.is_test {
            true => job::print_dry_run(client, self.submission).await,
            false => run_with_input(client, self.submission, reporter).await,
        }
    }
}

/// Runs `banyan run`.
pub async fn run(instances: &Instances, command_line: CommandLine<RunArgs>) -> Outcome {
    let words = Vec::from_iter(std::env::args_os());
    let mut parts = command_line.split_parts(&words).map_err(Failure::usage)?;
    let job = StepJob::find(instances).await?;
    // The parts of a step in a heterogeneous job run in its components.
    let programs = match parts.len() > 1 && job.as_ref().is_some_and(StepJob::is_heterogeneous) {
        true => programs::keep_parts(&mut parts)?,
        false => programs::merge_parts(&mut parts)?,
    };
    if parts.len() > 1 && job.is_none() {
        return Err(Failure::usage(
            "outside `batch` and `alloc`, the only option after a ':' is -n; give the others in the first part",
        ));
    }
    let run = async |mut client: Client| {
        let step = job.as_ref().map(|job| (job, StepDefaults::Job));
        let mut prepared = prepare(&mut client, parts, step).await?;
        match programs {
            Programs::Unchanged => {}
            Programs::Merged(world) => *prepared.submission.spec.process.world = world,
            Programs::FromFile(file) => file.apply(&mut prepared.submission.spec)?,
        }
        prepared.run(client, &mut PlainReporter).await
    };
    instances.in_default(run).await
}

/// Builds a job from the options of `run`, or a step if `step` gives its job. Several `parts`, as from
/// `srun A : B`, are the components of the job, or the parts of the step.
pub async fn prepare(
    client: &mut Client,
    parts: Vec<CommandLine<RunArgs>>,
    step: Option<(&StepJob, StepDefaults)>,
) -> Outcome<Prepared> {
    let (has_parts, mut prepared) = (parts.len() > 1, Vec::new());
    for (position, command_line) in parts.into_iter().enumerate() {
        let listed = command_line
            .layer()
            .text("het_group")
            .map(parse_components)
            .transpose()?;
        let Some((job, defaults)) = step else {
            if !has_parts && listed.is_some_and(|list| list != [0]) {
                return Err(Failure::usage(
                    "--het-group works only for a step of a heterogeneous job",
                ));
            }
            prepared.push(prepare_part(client, command_line, None).await?);
            continue;
        };
        for index in listed.unwrap_or(vec![if job.is_heterogeneous() { position } else { 0 }]) {
            let (job, mut command_line, mut defaults) = (
                job.component(client, index).await?,
                command_line.clone(),
                defaults,
            );
            // Slurm's variables describe the first component.
            if index > 0 {
                command_line.forget_inherited();
                if defaults == StepDefaults::Variables {
                    defaults = StepDefaults::Job;
                }
            }
            prepared.push(prepare_part(client, command_line, Some((&job, defaults))).await?);
        }
    }
    let mut first = prepared.remove(0);
    let later = Vec::from_iter(prepared.into_iter().map(|part| part.submission));
    if step.is_none() {
        first
            .submission
            .components
            .extend(later.into_iter().map(|part| part.spec));
    } else if !later.is_empty() {
        subinstance::combine_parts(&mut first.submission, &later, client.nodes().await?)?;
    }
    Ok(first)
}

/// Parses the value of `--het-group`.
fn parse_components(list: &str) -> Outcome<Vec<usize>> {
    let indices = units::parse_array(list)
        .ok()
        .filter(|list| list.throttle.is_none());
    let indices = Vec::from_iter(
        indices
            .iter()
            .flat_map(|list| list.indices())
            .map(|index| index as usize),
    );
    match indices.last() {
        Some(&last) if last < MAX_COMPONENTS => Ok(indices),
        _ => Err(Failure::usage(format!(
            "--het-group takes numbers below {MAX_COMPONENTS}, such as 1 or 0,2-3, and not {list:?}"
        ))),
    }
}

async fn prepare_part(
    client: &mut Client,
    mut command_line: CommandLine<RunArgs>,
    step: Option<(&StepJob, StepDefaults)>,
) -> Outcome<Prepared> {
    if let Some((job, defaults)) = step {
        job.apply_defaults(client, &mut command_line, defaults)
            .await?;
    }
    let Resolved { options, layer, .. } = job::resolve(command_line)?;
    let is_test = options.job.test_only;
    let submission = options.job.into_submission(JobKind::Foreground, FRONTEND);
    let mut submission = submission.map_err(job::failure)?;
    if let Some((job, _)) = step {
        job.finish(&mut submission.spec.request, &layer);
        subinstance::add_step_variables(&mut submission, &layer);
    }
    Ok(Prepared {
        submission,
        options: layer,
        is_test,
    })
}

/// Runs a foreground job, and forwards this process's standard input if a task reads it.
pub async fn run_with_input(
    mut client: Client,
    mut submission: Submission,
    reporter: &mut dyn Reporter,
) -> Outcome {
    let _forwarding = x11::forward(&mut client, &mut submission.spec.process).await?;
    let input = match submission.spec.process.input {
        Stdin::Rank(_) | Stdin::All => stdio::spawn_reader()?,
        // No task reads the input, so leave it for the shell's next command.
        Stdin::None | Stdin::File(_) => mpsc::channel(1).1,
    };
    session::run(client, submission, input, reporter).await
}

/// Runs `banyan exec`.
pub async fn exec(client: Client, args: ExecArgs) -> Outcome {
    let mut submission =
        job::inherit(JobKind::Exec, &args.command, FRONTEND).map_err(job::failure)?;
    submission.spec.request.hosts = args.nodelist;
    submission.spec.process.label = true;
    // An exec treats all its nodes alike, so not even rank 0 gets this process's input.
    run_without_stdin(client, submission, &mut PlainReporter).await
}

/// Runs a foreground job whose tasks get an empty standard input.
pub async fn run_without_stdin(
    client: Client,
    submission: Submission,
    reporter: &mut dyn Reporter,
) -> Outcome {
    let (_, no_input) = mpsc::channel(1);
    session::run(client, submission, no_input, reporter).await
}
