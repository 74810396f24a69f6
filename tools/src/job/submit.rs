//! `submit`, and `--test-only`.

use std::fs::File;
use std::io::{Read, stdin};

use banyan_api::Client;
use banyan_api::view::JobInfo;
use banyan_jobspec::lines::Reader;
use banyan_jobspec::{CommandLine, SubmitArgs, SubmitMode};
use banyan_sched::{Process, Submission, count};

use super::frontend::{FRONTEND, failure, resolve};
use super::{control, stream};
use crate::failure::{Context, Failure, Outcome};
use crate::{console, subinstance};

/// Runs `banyan submit`.
pub async fn submit(client: Client, command_line: CommandLine<SubmitArgs>) -> Outcome {
    let resolved = resolve(command_line)?;
    let options = resolved.options;
    let check = |process: &Process| subinstance::refuse_batch_script(process, "banyan batch");
    if let Some(path) = options.from {
        let input: Box<dyn Read + Send> = match path.as_path() == "-" {
            true => Box::new(stdin()),
            false => Box::new(File::open(&path).cannot(format!("read {}", path.display()))?),
        };
        let reader = Reader::new(input, resolved.parser, resolved.layer, FRONTEND, check);
        return stream::submit(client, reader, options.json).await;
    }
    let (submission, mode) = options.single.into_submission(FRONTEND).map_err(failure)?;
    check(&submission.spec.process).map_err(Failure::usage)?;
    send_submission(client, submission, mode).await
}

/// Queues `submission` and prints its id, or only tests it, as `mode` says.
pub async fn send_submission(
    mut client: Client,
    submission: Submission,
    mode: SubmitMode,
) -> Outcome {
    if mode == SubmitMode::TestOnly {
        return print_dry_run(client, submission).await;
    }
    let id = client.submit(submission).await?;
    console::print(format!("{id}\n")).map_err(|_| {
        Failure::new(format!(
            "job {id} is queued, but its id could not be written to standard output"
        ))
    })?;
    match mode {
        SubmitMode::QueueAndWait => control::wait_for_all(&mut client, &[id.into()]).await,
        _ => Ok(()),
    }
}

/// Prints when the job would start. As in Slurm this goes to standard error, so that no script takes it
/// for an id or for a task's output.
pub async fn print_dry_run(mut client: Client, submission: Submission) -> Outcome {
    let job = client.dry_run(submission.replace_inherited(()).0).await?;
    console::warn(&describe_dry_run(&job));
    Ok(())
}

/// The message that `--test-only` prints for the result of [`Client::dry_run`].
pub fn describe_dry_run(job: &JobInfo) -> String {
    let (tasks, nodes) = (count(job.tasks, "task"), count(job.nodes, "node"));
    let size = format!("{tasks} on {nodes} of partition {}", job.partition);
    match job.estimated_start.map(console::local_time_seconds) {
        Some(time) => format!("the job would start at {time}, with {size}"),
        None => format!(
            "the job would be queued for {size}, and its start is not known: {}",
            job.reason.as_deref().unwrap_or_default()
        ),
    }
}
