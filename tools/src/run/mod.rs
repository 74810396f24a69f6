//! `run` and `exec`: jobs in the foreground.

mod printer;
mod reporter;
mod session;
pub mod signals;
pub mod stdio;
pub mod terminal;
mod x11;

use std::ffi::OsString;

use banyan_api::Client;
use banyan_jobspec::{CommandLine, Layer, Resolved, RunArgs};
use banyan_sched::{JobKind, Stdin, Submission};
use clap::Args;
use tokio::sync::mpsc;

pub use self::printer::{Labels, Printer};
pub use self::reporter::{AllocReporter, PlainReporter, Reporter, TaskReport};
use crate::failure::Outcome;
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
    let job = StepJob::find(instances).await?;
    let run = async |mut client: Client| {
        let step = job.as_ref().map(|job| (job, StepDefaults::Job));
        let prepared = prepare(&mut client, command_line, step).await?;
        prepared.run(client, &mut PlainReporter).await
    };
    instances.in_default(run).await
}

/// Builds a job from the options of `run`, or a step if `step` gives its job.
pub async fn prepare(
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
    run_without_stdin(client, submission).await
}

/// Runs a foreground job whose tasks get an empty standard input.
pub async fn run_without_stdin(client: Client, submission: Submission) -> Outcome {
    let (_, no_input) = mpsc::channel(1);
    session::run(client, submission, no_input, &mut PlainReporter).await
}
