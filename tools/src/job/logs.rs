//! `logs`: prints the stored output and the output files of jobs, or deletes their stored output.

use std::time::{Duration, Instant};

use banyan_api::Client;
use banyan_api::message::{Await, ErrorKind, JobFilter};
use banyan_api::view::{JobDetail, OutputPage};
use banyan_sched::pattern::JobIdentity;
use banyan_sched::{JobSelector, JobState};
use clap::Args;
use nix::unistd::User;

use super::file_reader::{FileReader, check_visible};
use super::files::{FileNames, enclosing_identity, is_step};
use super::{JobName, list};
use crate::failure::{Failure, Outcome};
use crate::instances::Instances;
use crate::run::{Labels, Printer};
use crate::{calls, console};

/// How often `--follow` looks at a job's files. Other hosts write them, so the kernel could not notify it.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long `--follow` relies on what it knows of a running job's nodes.
const DETAIL_LIFETIME: Duration = Duration::from_secs(10);
/// How long after a job's start its files may still be missing.
const OPEN_DELAY: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct LogsArgs {
    /// Jobs, members such as 7_3, or arrays, whose members are printed in turn
    #[arg(value_name = "ID", required_unless_present_any = ["all", "user"])]
    pub jobs: Vec<JobName>,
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
    if args.delete {
        let uid = args.user;
        let delete = async |client: &mut Client, jobs| {
            calls::wait(client, Await::DeleteOutput { jobs, uid }).await
        };
        return instances.for_each_batch(args.jobs, delete).await;
    }
    let mut lacks_files = false;
    for names in args.jobs.chunk_by(|a, b| a.instance == b.instance) {
        let enclosing = enclosing_identity(instances, &names[0].instance).await;
        let (mut names, mut reader) = (names.to_vec(), FileReader::default());
        for step in instances.take_recorded(&mut names).await? {
            step.describe(|step| print_recorded(&step, enclosing.as_ref(), &mut reader))?;
        }
        let print_each = async |mut client: Client, jobs: Vec<JobSelector>| {
            let mut logs = JobLogs {
                client: &mut client,
                enclosing: enclosing.as_ref(),
                reader: &mut reader,
                follow: args.follow,
                lacks_files: false,
            };
            for job in jobs {
                logs.print(job).await?;
            }
            lacks_files |= logs.lacks_files;
            Ok(())
        };
        if !names.is_empty() {
            let outcome = instances.for_each(names.clone(), print_each).await;
            for step in instances.or_recorded(outcome, names).await? {
                step.describe(|step| print_recorded(&step, enclosing.as_ref(), &mut reader))?;
            }
        }
    }
    match lacks_files {
        true => Err(Failure::silent(1)),
        false => Ok(()),
    }
}

/// Prints the files of a step whose instance is gone.
fn print_recorded(
    step: &JobDetail,
    enclosing: Option<&JobIdentity>,
    reader: &mut FileReader,
) -> Outcome {
    if !step.spec.process.has_files() {
        let id = list::full_id(&step.info);
        return Err(Failure::new(format!(
            "{id} had no output file; look in the output of its job, where a step's output goes by default"
        )));
    }
    let names = FileNames::new(step, enclosing);
    reader.print_new(step, &names)?;
    check_visible(step, &names)
}

/// Prints the output of jobs of one instance.
struct JobLogs<'a> {
    client: &'a mut Client,
    enclosing: Option<&'a JobIdentity>,
    /// The jobs inside one job share it, so that it can go on with their files if that job ends meanwhile.
    reader: &'a mut FileReader,
    follow: bool,
    /// Whether a job's file was reported as not visible. That does not keep other jobs from being printed.
    lacks_files: bool,
}

impl JobLogs<'_> {
    async fn print(&mut self, job: JobSelector) -> Outcome {
        let members = match self.client.output_page(job, 0, false).await {
            Err(error) if error.kind() == Some(ErrorKind::IsArray) => {
                self.client.jobs(&JobFilter::named([job])).await?
            }
            first => {
                let first = first?;
                if first.files.is_empty() && first.next == 0 {
                    self.warn_if_step(job).await?;
                }
                return self.print_from(job, first).await;
            }
        };
        for member in members.iter().map(|member| member.id.into()) {
            let first = self.client.output_page(member, 0, false).await?;
            self.print_from(member, first).await?;
        }
        Ok(())
    }

    /// Explains why a job has neither files nor stored output, if it is a step.
    async fn warn_if_step(&mut self, job: JobSelector) -> Outcome {
        if !job.id.is_outermost() && is_step(&self.client.job(job).await?.spec) {
            console::warn(&format!(
                "{job} has no output file; look in the output of its job, or use `banyan attach {job}`"
            ));
        }
        Ok(())
    }

    /// Prints the job's stored output, which begins with `current`, and its files.
    async fn print_from(&mut self, job: JobSelector, mut current: OutputPage) -> Outcome {
        let mut printer = Printer::new(Labels::ranks_if(current.label));
        if job.id.is_outermost() {
            *self.reader = FileReader::default();
        }
        let mut files = (!current.files.is_empty()).then(FollowedFiles::default);
        // A gap is output that was dropped. Consecutive gaps are reported in one line. With --follow, the
        // first gap is reported at once.
        let (mut dropped, mut cause, mut report_at_once) = (0, None, self.follow);
        loop {
            let is_last = !current.more && (current.ended || !self.follow);
            dropped += current.dropped;
            cause = current.cause.take().or(cause);
            if dropped > 0 && (report_at_once || is_last || !current.chunks.is_empty()) {
                let why = (cause.take())
                    .map_or("past output_limit".into(), |cause| format!("as {cause}"));
                printer.warn(&format!(
                    "{dropped} bytes of the output of job {job} were dropped here, {why}"
                ));
                (dropped, report_at_once) = (0, false);
            }
            printer.print(&current.chunks)?;
            if let Some(files) = files.as_mut().filter(|_| !current.more) {
                self.print_files(job, files, is_last).await?;
            }
            if is_last {
                return printer.finish();
            }
            if files.is_some() && !current.more {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            let waits = self.follow && files.is_none();
            current = self.client.output_page(job, current.next, waits).await?;
        }
    }

    async fn print_files(
        &mut self,
        job: JobSelector,
        files: &mut FollowedFiles,
        is_last: bool,
    ) -> Outcome {
        // Asking for a running job makes the leader ask its nodes, so do that seldom.
        let is_fresh = |(detail, at): &(JobDetail, Instant)| {
            matches!(detail.info.state, JobState::Running | JobState::Suspended)
                && at.elapsed() < DETAIL_LIFETIME
                && !is_last
        };
        let (detail, _) = match files.detail.take().filter(is_fresh) {
            Some(known) => files.detail.insert(known),
            None => files
                .detail
                .insert((self.client.job(job).await?, Instant::now())),
        };
        // Until the job has started, a file of that name is not the job's.
        if !detail.events.iter().any(|event| event.event == "start") {
            return Ok(());
        }
        let names = FileNames::new(detail, self.enclosing);
        self.reader.print_new(detail, &names)?;
        let age = list::run_time(&detail.info, super::now());
        let is_young = !detail.info.state.has_ended() && age.is_none_or(|age| age < OPEN_DELAY);
        // A network file system may show a new file late, so `--follow` keeps looking after it has warned.
        if !is_young
            && (is_last || !std::mem::replace(&mut files.is_checked, true))
            && let Err(failure) = check_visible(detail, &names)
        {
            failure.report();
            self.lacks_files |= is_last;
        }
        Ok(())
    }
}

/// What is known of the files of the job whose output is being printed.
#[derive(Default)]
struct FollowedFiles {
    /// The job, and when it was looked up.
    detail: Option<(JobDetail, Instant)>,
    /// Whether the files have been looked for on this host.
    is_checked: bool,
}
