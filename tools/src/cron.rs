//! `cron`: adding, listing and removing the entries that submit jobs on a schedule.

use std::path::Path;

use banyan_api::Client;
use banyan_api::cron::{CronChange, CronInfo};
use banyan_api::message::Change;
use banyan_jobspec::{CommandLine, SingleJobArgs};
use banyan_sched::{CronSchedule, JobId, Timestamp};
use clap::{Args, Subcommand};
use serde::Serialize;

use crate::cli::JsonArgs;
use crate::failure::{Failure, Outcome};
use crate::job::{self, FRONTEND};
use crate::table::{Cell, Table};
use crate::{calls, console, subinstance};

#[derive(Args)]
pub struct CronArgs {
    #[command(subcommand)]
    command: Option<CronCommand>,
    #[command(flatten)]
    list: JsonArgs,
}

#[derive(Subcommand)]
enum CronCommand {
    /// Submit a job on a schedule, and print the new entry's id
    #[command(mut_args(hide_unsupported))]
    Add {
        /// The five fields of a crontab as one word, such as '30 2 * * MON-FRI', in your time zone;
        /// or @hourly, @daily, @weekly, @monthly, @yearly; or '@every 10m'
        schedule: String,
        #[command(flatten)]
        job: CommandLine<SingleJobArgs>,
    },
    /// List the entries (the default)
    #[command(alias = "ls")]
    List(JsonArgs),
    /// Remove entries; jobs that they have already submitted are not affected
    #[command(alias = "remove")]
    Rm {
        /// The ids that `banyan cron list` shows
        #[arg(value_name = "ID", required = true)]
        entries: Vec<u64>,
    },
}

/// An entry in `cron list --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct EntryJson<'a> {
    id: u64,
    name: &'a str,
    user: &'a str,
    command: Option<&'a str>,
    schedule: &'a str,
    zone: &'a str,
    next_time: Option<f64>,
    submitted: u64,
    skipped: u64,
    job: Option<JobId>,
    reason: Option<&'a str>,
}

/// The options of `submit` that make no sense for a recurring job.
const UNSUPPORTED_OPTIONS: [&str; 5] = ["wait", "key", "test_only", "begin", "dependency"];

fn hide_unsupported(arg: clap::Arg) -> clap::Arg {
    let is_hidden = arg.is_hide_set() || UNSUPPORTED_OPTIONS.contains(&arg.get_id().as_str());
    arg.hide(is_hidden)
}

/// Runs `banyan cron`.
pub async fn cron(mut client: Client, args: CronArgs) -> Outcome {
    let as_json = args.list.json;
    match args.command.unwrap_or(CronCommand::List(args.list)) {
        CronCommand::Add { schedule, job } => add(client, schedule, job).await,
        CronCommand::List(list_args) if list_args.json || as_json => {
            console::print_json(&Vec::from_iter(client.crontab().await?.iter().map(json)))
        }
        CronCommand::List(_) => table(&client.crontab().await?).print(),
        CronCommand::Rm { entries } => {
            calls::change(&mut client, Change::Cron(CronChange::Remove(entries))).await
        }
    }
}

async fn add(mut client: Client, pattern: String, job: CommandLine<SingleJobArgs>) -> Outcome {
    if let Some(id) = UNSUPPORTED_OPTIONS.iter().find(|id| job.layer().has(id)) {
        let long = id.replace('_', "-");
        return Err(Failure::usage(format!("a job of cron takes no --{long}")));
    }
    let schedule = CronSchedule {
        pattern: pattern.trim().to_owned(),
        zone: zone(),
    };
    let first_time = schedule
        .check_fields()
        .and_then(|()| schedule.next_after(job::now()));
    first_time.map_err(|error| {
        let error = error.trim_end_matches('.');
        Failure::usage(format!(
            "cannot use the schedule '{pattern:.64}': {error}; see --help"
        ))
    })?;
    let options = job::resolve(job)?.options;
    let (submission, _) = options.into_submission(FRONTEND).map_err(job::failure)?;
    let instead = "banyan cron add SCHEDULE banyan batch -d singleton";
    subinstance::refuse_batch_script(&submission.spec.process, instead).map_err(Failure::usage)?;
    let id = client.add_cron_entry(schedule, submission).await?;
    console::print(format!("{id}\n"))
}

/// The user's time zone as a POSIX TZ string, which is the last line of the zone's file (RFC 8536).
fn zone() -> String {
    let tz_variable = std::env::var("TZ").ok().filter(|name| !name.is_empty());
    let name = tz_variable.as_deref().unwrap_or("/etc/localtime");
    let path = Path::new("/usr/share/zoneinfo").join(name.trim_start_matches(':'));
    let file = std::fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&file);
    let footer = text.lines().next_back().map(str::to_owned);
    footer.or(tz_variable).unwrap_or("UTC0".into())
}

fn next_time(entry: &CronInfo) -> Option<Timestamp> {
    entry.schedule.next_after(entry.status.since).ok()
}

fn json(entry: &CronInfo) -> EntryJson<'_> {
    EntryJson {
        id: entry.id,
        name: &entry.name,
        user: &entry.user,
        command: entry.command.as_deref(),
        schedule: &entry.schedule.pattern,
        zone: &entry.schedule.zone,
        next_time: next_time(entry).map(job::unix_seconds),
        submitted: entry.status.submitted,
        skipped: entry.status.skipped,
        job: entry.status.job,
        reason: entry.status.skip_reason.as_deref(),
    }
}

fn table(entries: &[CronInfo]) -> Table {
    let mut table =
        Table::with_header("ID NAME USER SCHEDULE NEXT SUBMITTED SKIPPED JOB COMMAND REASON");
    for entry in entries {
        table.push([
            Cell::new(entry.id),
            Cell::new(&entry.name),
            Cell::new(&entry.user),
            Cell::new(&entry.schedule.pattern),
            Cell::or_dash(next_time(entry).map(console::local_time_seconds)),
            Cell::new(entry.status.submitted),
            Cell::new(entry.status.skipped),
            Cell::or_dash(entry.status.job),
            Cell::or_dash(entry.command.as_ref()),
            Cell::or_dash(entry.status.skip_reason.as_ref()),
        ]);
    }
    table.without_empty_columns()
}
