//! `logs`: prints or deletes the stored output of jobs.

use banyan_api::Client;
use banyan_api::message::{Await, ErrorKind, JobFilter};
use banyan_api::view::OutputPage;
use banyan_sched::JobSelector;
use clap::Args;
use nix::unistd::User;

use super::JobName;
use crate::failure::Outcome;
use crate::instances::Instances;
use crate::run::{Labels, Printer};
use crate::{calls, console};

#[derive(Args)]
pub struct LogsArgs {
    /// Jobs, members such as 7_3, or arrays, whose members are printed in turn
    #[arg(value_name = "ID", required_unless_present_any = ["all", "user"])]
    jobs: Vec<JobName>,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Delete the stored output, and print nothing
    #[arg(long, conflicts_with = "follow")]
    delete: bool,
    /// With --delete: delete the output of all your jobs
    #[arg(long, requires = "delete", conflicts_with_all = ["jobs", "follow"])]
    all: bool,
    /// With --delete: delete the output of all jobs of this user, by name or uid; administrator only
    #[arg(short, long, value_parser = uid, requires = "delete", conflicts_with_all = ["jobs", "follow"])]
    user: Option<u32>,
}

fn uid(text: &str) -> Result<u32, String> {
    let by_name = || Some(User::from_name(text).ok()??.uid.as_raw());
    (text.parse().ok().or_else(by_name)).ok_or_else(|| format!("there is no user {text:?}"))
}

/// Runs `banyan logs`.
pub async fn logs(instances: &Instances, args: LogsArgs) -> Outcome {
    let run = async |mut client: Client, jobs| {
        if args.delete {
            return calls::wait(
                &mut client,
                Await::DeleteOutput {
                    jobs,
                    uid: args.user,
                },
            )
            .await;
        }
        for job in jobs {
            print(&mut client, job, args.follow).await?;
        }
        Ok(())
    };
    instances.for_each(args.jobs, run).await
}

async fn print(client: &mut Client, job: JobSelector, follow: bool) -> Outcome {
    let jobs = match client.output_page(job, 0, follow).await {
        Err(error) if error.kind() == Some(ErrorKind::IsArray) => {
            client.jobs(&JobFilter::named([job])).await?
        }
        first => return print_from(client, job, first?, follow).await,
    };
    for member in jobs.iter().map(|member| member.id.into()) {
        let first = client.output_page(member, 0, follow).await?;
        print_from(client, member, first, follow).await?;
    }
    Ok(())
}

async fn print_from(
    client: &mut Client,
    job: JobSelector,
    mut current: OutputPage,
    follow: bool,
) -> Outcome {
    let mut printer = Printer::new(Labels::ranks_if(current.label));
    if !current.files.is_empty() {
        let files = current.files.join(" and ");
        console::warn(&format!("job {job} sends output to {files}"));
    }
    // A gap is output that was dropped. Consecutive gaps are reported in one line. With --follow, the first
    // gap is reported at once.
    let (mut dropped, mut cause, mut report_at_once) = (0, None, follow);
    loop {
        let is_last = !current.more && (current.ended || !follow);
        dropped += current.dropped;
        cause = current.cause.take().or(cause);
        if dropped > 0 && (report_at_once || is_last || !current.chunks.is_empty()) {
            let why =
                (cause.take()).map_or("past output_limit".into(), |cause| format!("as {cause}"));
            printer.warn(&format!(
                "{dropped} bytes of the output of job {job} were dropped here, {why}"
            ));
            (dropped, report_at_once) = (0, false);
        }
        printer.print(&current.chunks)?;
        if is_last {
            return printer.finish();
        }
        current = client.output_page(job, current.next, follow).await?;
    }
}
