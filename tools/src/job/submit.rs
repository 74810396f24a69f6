//! `submit`, and `--test-only`.

use std::path::PathBuf;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Change, Query, Request, Response};
use banyan_api::view::JobInfo;
use banyan_sched::{Submission, count};
use clap::Args;

use super::options::{self, BackgroundOptions, JobOptions, Typed};
use super::{control, stream};
use crate::failure::{Failure, Outcome};
use crate::{console, nest};

#[derive(Args)]
#[command(mut_arg("command", |arg| arg.required_unless_present("from")))]
pub struct SubmitArgs {
    /// Queue a job for each line of this file, or of '-' for standard input. A line is a JSON
    /// object whose keys are the long options; options given here are its defaults
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "key"])]
    from: Option<PathBuf>,
    /// Answer each line of --from with a line of JSON
    #[arg(long, requires = "from", conflicts_with = "command")]
    json: bool,
    #[command(flatten)]
    pub single: SingleArgs,
}

/// The options of one job or array.
#[derive(Args)]
pub struct SingleArgs {
    /// If you have submitted a job under this key before, print its id and queue nothing
    #[arg(long, value_parser = options::job_name)]
    key: Option<String>,
    /// Then wait as `banyan wait` does
    #[arg(short = 'W', long)]
    wait: bool,
    #[command(flatten)]
    background: BackgroundOptions,
    #[command(flatten)]
    job: JobOptions,
}

/// What is to be done with a job.
#[derive(Clone, Copy, PartialEq)]
pub enum Errand {
    Queue,
    QueueAndWait,
    Test,
}

impl SingleArgs {
    pub fn into_submission(self) -> Outcome<(Submission, Errand)> {
        let errand = match (self.job.test_only, self.wait) {
            (true, _) => Errand::Test,
            (_, true) => Errand::QueueAndWait,
            _ => Errand::Queue,
        };
        let mut submission = self.job.into_submission(self.background.kind())?;
        submission.array = self.background.array;
        // As from a table whose column of keys has gaps, which must not all be one job.
        submission.key = self.key.filter(|key| !key.is_empty());
        Ok((submission, errand))
    }
}

pub async fn submit(client: Client, typed: Typed<SubmitArgs>) -> Outcome {
    let (args, parser, defaults) = typed.into_defaults()?;
    if let Some(path) = args.from {
        let reader = stream::Reader::open(&path, parser, defaults)?;
        return stream::submit(client, reader, args.json).await;
    }
    let (submission, errand) = args.single.into_submission()?;
    nest::refuse_batch_script(&submission.spec.process, "banyan batch").map_err(Failure::usage)?;
    hand_in(client, submission, errand).await
}

pub async fn hand_in(mut client: Client, submission: Submission, errand: Errand) -> Outcome {
    if errand == Errand::Test {
        return print_trial(client, submission).await;
    }
    let request = Request::Change(Change::Submit(Box::new(submission)));
    let Response::Submitted { id, .. } = client.call(request).await? else {
        return Err(Error::Unexpected.into());
    };
    console::print(format!("{id}\n")).map_err(|_| {
        Failure::new(format!(
            "job {id} is queued, but its id could not be written to standard output"
        ))
    })?;
    match errand {
        Errand::QueueAndWait => control::wait_for_all(&mut client, &[id.into()]).await,
        _ => Ok(()),
    }
}

/// On standard error, as Slurm does, so that no script takes it for an id or for a task's output.
pub async fn print_trial(mut client: Client, submission: Submission) -> Outcome {
    let job = trial(&mut client, submission.replace_inherited(()).0).await?;
    console::warn(&describe_trial(&job));
    Ok(())
}

pub async fn trial(client: &mut Client, job: Submission<()>) -> Result<JobInfo, Error> {
    let request = Request::Query(Query::Trial(Box::new(job)));
    match client.call(request).await? {
        Response::Trial(job) => Ok(*job),
        _ => Err(Error::Unexpected),
    }
}

pub fn describe_trial(job: &JobInfo) -> String {
    let (tasks, nodes) = (count(job.tasks, "task"), count(job.nodes, "node"));
    let size = format!("{tasks} on {nodes} of partition {}", job.partition);
    match job.estimated_start.map(console::local_second) {
        Some(time) => format!("the job would start at {time}, with {size}"),
        None => format!(
            "the job would be queued for {size}, and its start is not known: {}",
            job.reason.as_deref().unwrap_or_default()
        ),
    }
}
