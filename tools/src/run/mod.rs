//! `run` and `exec`: jobs in the foreground.

mod printer;
mod session;
pub mod signals;
pub mod stdio;
pub mod terminal;

use std::ffi::OsString;

use banyan_api::Client;
use banyan_jobspec::{CommandLine, JobOptions};
use banyan_sched::{JobKind, Stdin, Submission};
use clap::Args;
use tokio::sync::mpsc;

pub use self::printer::{Labels, Printer};
use crate::failure::Outcome;
use crate::job::{self, FRONTEND};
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

/// Runs `banyan run`.
pub async fn run(mut client: Client, mut command_line: CommandLine<JobOptions>) -> Outcome {
    subinstance::apply_allocation_defaults(&mut client, &mut command_line).await?;
    let options = job::resolve(command_line)?.options;
    let is_test = options.test_only;
    let submission = options.into_submission(JobKind::Foreground, FRONTEND);
    run_or_test(client, submission.map_err(job::failure)?, is_test).await
}

/// Runs a foreground job, and forwards this process's standard input if a task reads it. With `is_test` this
/// function only reports when the job would start.
pub async fn run_or_test(client: Client, submission: Submission, is_test: bool) -> Outcome {
    if is_test {
        return job::print_dry_run(client, submission).await;
    }
    let input = match submission.spec.process.input {
        Stdin::Rank(_) | Stdin::All => stdio::spawn_reader()?,
        // No task reads the input, so leave it for the shell's next command.
        Stdin::None | Stdin::File(_) => mpsc::channel(1).1,
    };
    session::run(client, submission, input).await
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
    session::run(client, submission, no_input).await
}
