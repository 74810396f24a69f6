//! `logs`.

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Await, ErrorKind, JobFilter, Request, Response};
use banyan_api::view::LogPage;
use banyan_sched::JobName;
use clap::Args;
use nix::unistd::User;

use crate::console;
use crate::failure::Outcome;
use crate::run::{Labels, Printer};

#[derive(Args)]
pub struct LogsArgs {
    /// Jobs, members such as 7_3, or arrays for one member after another
    #[arg(value_name = "ID", required_unless_present_any = ["all", "user"])]
    jobs: Vec<JobName>,
    /// Go on printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Delete the stored output, and print nothing
    #[arg(long, conflicts_with = "follow")]
    delete: bool,
    /// With --delete: that of all your jobs
    #[arg(long, requires = "delete", conflicts_with_all = ["jobs", "follow"])]
    all: bool,
    /// With --delete: that of all jobs of this user, by name or uid; for the administrator
    #[arg(short, long, value_parser = uid, requires = "delete", conflicts_with_all = ["jobs", "follow"])]
    user: Option<u32>,
}

fn uid(text: &str) -> Result<u32, String> {
    let named = || Some(User::from_name(text).ok()??.uid.as_raw());
    (text.parse().ok().or_else(named)).ok_or_else(|| format!("there is no user {text:?}"))
}

pub async fn logs(mut client: Client, args: LogsArgs) -> Outcome {
    if args.delete {
        let (jobs, uid) = (args.jobs, args.user);
        let request = Request::Await(Await::DeleteOutput { jobs, uid });
        return Ok(client.call(request).await.map(drop)?);
    }
    for job in args.jobs {
        print(&mut client, job, args.follow).await?;
    }
    Ok(())
}

async fn print(client: &mut Client, job: JobName, follow: bool) -> Outcome {
    let jobs = match page(client, job, 0, follow).await {
        Err(error) if error.kind() == Some(ErrorKind::IsArray) => {
            client.jobs(&JobFilter::named([job])).await?
        }
        first => return print_from(client, job, first?, follow).await,
    };
    for member in jobs.iter().map(|member| member.id.into()) {
        let first = page(client, member, 0, follow).await?;
        print_from(client, member, first, follow).await?;
    }
    Ok(())
}

async fn print_from(
    client: &mut Client,
    job: JobName,
    mut current: LogPage,
    follow: bool,
) -> Outcome {
    let mut printer = Printer::new(if current.label {
        Labels::Ranks
    } else {
        Labels::None
    });
    if !current.files.is_empty() {
        console::warn(&format!(
            "job {job} sends output to {}",
            current.files.join(" and ")
        ));
    }
    // Gaps that follow each other make one line. A follower hears of the first at once.
    let (mut dropped, mut cause, mut owes_first) = (0, None, follow);
    loop {
        let is_last = !current.more && (current.ended || !follow);
        dropped += current.dropped;
        cause = current.cause.take().or(cause);
        if dropped > 0 && (owes_first || is_last || !current.chunks.is_empty()) {
            let why =
                (cause.take()).map_or("past output_limit".into(), |cause| format!("as {cause}"));
            printer.warn(&format!(
                "{dropped} bytes of the output of job {job} were dropped here, {why}"
            ));
            (dropped, owes_first) = (0, false);
        }
        printer.print(&current.chunks)?;
        if is_last {
            return printer.finish();
        }
        current = page(client, job, current.next, follow).await?;
    }
}

async fn page(
    client: &mut Client,
    job: JobName,
    from: u64,
    follow: bool,
) -> Result<LogPage, Error> {
    match client
        .call(Request::Await(Await::Logs { job, from, follow }))
        .await?
    {
        Response::Logs(page) => Ok(page),
        _ => Err(Error::Unexpected),
    }
}
