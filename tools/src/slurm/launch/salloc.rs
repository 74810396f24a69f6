//! `salloc`.

use std::ffi::OsString;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::Change;
use banyan_jobspec::batch::{AllocArgs, BatchArgs};
use banyan_jobspec::{CommandLine, Layer};
use banyan_sched::{JobKind, JobState};
use clap::Args;
use tokio::time::timeout;

use super::reporter::SlurmReporter;
use super::translate::{OwnOptions, Translator};
use super::{Program, errors};
use crate::failure::{Failure, Outcome};
use crate::job::{self, FRONTEND};
use crate::run::Reporter;
use crate::run::signals::Signals;
use crate::runtime::block_on;
use crate::slurm::getopt::Arguments;
use crate::{calls, choose_instances, console, subinstance};

/// The script of a job that only holds its nodes.
const IDLE_SCRIPT: &str = "#!/bin/sh\nwhile sleep 86400; do :; done\n";
/// How often `--no-shell` asks whether its job has started.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `salloc`.
pub fn main(words: Vec<OsString>) -> Outcome {
    let Some((mut arguments, later)) = Program::Salloc.parse_command_line::<AllocArgs>(words)?
    else {
        return Ok(());
    };
    let instances = choose_instances(None, false, None, true)?;
    let mut options = std::iter::once(&arguments)
        .chain(&later)
        .flat_map(|component| &component.options);
    if options.any(|option| option.0 == "no-shell") {
        arguments.operands = vec!["no-shell".into()];
        let (command_line, own) = translate(arguments, later)?;
        let allocate = async |client| hold_nodes(client, command_line, &own).await;
        return block_on(instances.in_default(allocate));
    }
    let has_command = !arguments.operands.is_empty();
    let (mut command_line, own) = translate::<AllocArgs>(arguments, later)?;
    if !has_command {
        // Tools such as Lightning recognise an interactive job by this name.
        command_line.set_default("job_name", ["interactive"]);
    }
    let mut reporter = reporter(&own);
    let allocate = async |client| {
        let prepared = subinstance::prepare_alloc(command_line)
            .map_err(|failure| reporter.refused(failure))?;
        let outcome = prepared.run(client, &mut reporter).await;
        reporter.report_release();
        outcome
    };
    block_on(instances.in_default(allocate))
}

fn reporter(own: &OwnOptions) -> SlurmReporter {
    SlurmReporter::new(Program::Salloc, None, own.has("quiet"))
}

fn translate<T: Args>(
    arguments: Arguments,
    later: Vec<Arguments>,
) -> Outcome<(CommandLine<T>, OwnOptions)> {
    let mut translator = Translator::new(Program::Salloc, false);
    let defaults = match super::has_foreign_variables() {
        true => Layer::default(),
        false => translator.with_variables(Layer::default())?,
    };
    translator.add_components(later, Vec::new())?;
    let typed = translator.layer(arguments.options, "")?;
    translator.finish(typed, defaults, &arguments.operands)
}

/// `--no-shell`: queues a job that does nothing, and waits until it has started.
async fn hold_nodes(
    mut client: Client,
    command_line: CommandLine<BatchArgs>,
    own: &OwnOptions,
) -> Outcome {
    let mut reporter = reporter(own);
    let resolved = command_line.resolve_without_sbatch_variables(FRONTEND);
    let built = subinstance::batch_submission(
        resolved.map_err(errors::invalid)?,
        Some(IDLE_SCRIPT.into()),
        "slurm",
    );
    let (mut submission, _) = built.map_err(|failure| reporter.refused(failure))?;
    submission.spec.kind = JobKind::Background { requeue: false };
    submission.spec.process.output = Some("/dev/null".into());
    let mut signals = Signals::catch(false)?;
    let id = client.submit(submission).await;
    let id = id.map_err(|error| reporter.refused(error.into()))?;
    loop {
        let job = client.job(id.into()).await?.info;
        if job.state.has_ended() {
            return Err(reporter.failed(&job, Failure::new(job::describe_end(&job))));
        } else if matches!(job.state, JobState::Running | JobState::Suspended) {
            let lines = reporter.started(id, &job.nodelist);
            lines.iter().for_each(|line| console::warn(line));
            return Ok(());
        } else if timeout(POLL_INTERVAL, signals.next()).await.is_ok() {
            calls::change(&mut client, Change::Cancel(vec![id.into()])).await?;
            return Err(Failure::new(format!(
                "Job allocation {id} has been revoked"
            )));
        }
    }
}
