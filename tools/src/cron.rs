//! `cron`.

use std::path::Path;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::cron::{CronChange, CronInfo};
use banyan_api::message::{Change, Request, Response};
use banyan_sched::{JobId, Schedule};
use clap::{Args, Subcommand};
use serde::Serialize;

use crate::failure::{Failure, Outcome};
use crate::job::{self, SingleArgs, Typed};
use crate::table::{Cell, Table};
use crate::{console, nest};

#[derive(Args)]
pub struct CronArgs {
    #[command(subcommand)]
    command: Option<CronCommand>,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(Subcommand)]
enum CronCommand {
    /// Have a job submitted whenever it is due, and print the entry's id
    #[command(mut_args(hide_unfit))]
    Add {
        /// The five fields of a crontab as one word, such as '30 2 * * MON-FRI', in your time zone;
        /// or @hourly, @daily, @weekly, @monthly, @yearly; or '@every 10m'
        schedule: String,
        #[command(flatten)]
        job: Typed<SingleArgs>,
    },
    /// List the entries (the default)
    #[command(alias = "ls")]
    List(ListArgs),
    /// Remove entries; jobs that they have submitted go on
    #[command(alias = "remove")]
    Rm {
        /// From `banyan cron list`
        #[arg(value_name = "ID", required = true)]
        entries: Vec<u64>,
    },
}

#[derive(Args)]
struct ListArgs {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

/// Scripts rely on these keys: none may be renamed or removed.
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

/// The options of `submit` that make no sense for a job that comes again.
const UNFIT: [&str; 5] = ["wait", "key", "test_only", "begin", "dependency"];

fn hide_unfit(arg: clap::Arg) -> clap::Arg {
    let is_hidden = arg.is_hide_set() || UNFIT.contains(&arg.get_id().as_str());
    arg.hide(is_hidden)
}

pub async fn cron(mut client: Client, args: CronArgs) -> Outcome {
    let as_json = args.list.json;
    match args.command.unwrap_or(CronCommand::List(args.list)) {
        CronCommand::Add { schedule, job } => add(client, schedule, job).await,
        CronCommand::List(own) if own.json || as_json => {
            console::print_json(&Vec::from_iter(client.crontab().await?.iter().map(json)))
        }
        CronCommand::List(_) => table(&client.crontab().await?).print(),
        CronCommand::Rm { entries } => {
            client
                .call(Request::Change(Change::Cron(CronChange::Remove(entries))))
                .await?;
            Ok(())
        }
    }
}

async fn add(mut client: Client, pattern: String, job: Typed<SingleArgs>) -> Outcome {
    if let Some(id) = UNFIT.iter().find(|id| job.layer().has(id)) {
        return Err(Failure::usage(format!(
            "a job of cron takes no --{}",
            id.replace('_', "-")
        )));
    }
    let schedule = Schedule {
        pattern: pattern.trim().to_owned(),
        zone: zone(),
    };
    let first = schedule
        .check_fields()
        .and_then(|()| schedule.after(job::now()));
    first.map_err(|fault| {
        Failure::usage(format!(
            "cannot use the schedule '{pattern:.64}': {fault}; see --help"
        ))
    })?;
    let (submission, _) = job.resolve()?.into_submission()?;
    nest::refuse_batch_script(
        &submission.spec.process,
        "banyan cron add SCHEDULE banyan batch",
    )
    .map_err(Failure::usage)?;
    let change = Change::Cron(CronChange::Add(schedule, Box::new(submission)));
    match client.call(Request::Change(change)).await? {
        Response::CronEntry(id) => console::print(format!("{id}\n")),
        _ => Err(Error::Unexpected.into()),
    }
}

/// The user's time zone as POSIX writes it, which is the last line of a zone's file (RFC 8536).
fn zone() -> String {
    let named = std::env::var("TZ").ok().filter(|name| !name.is_empty());
    let name = named
        .as_deref()
        .map_or("/etc/localtime", |name| name.trim_start_matches(':'));
    let file = std::fs::read(Path::new("/usr/share/zoneinfo").join(name)).unwrap_or_default();
    let footer = String::from_utf8_lossy(&file)
        .lines()
        .next_back()
        .map(str::to_owned);
    footer.or(named).unwrap_or("UTC0".into())
}

fn json(entry: &CronInfo) -> EntryJson<'_> {
    EntryJson {
        id: entry.id,
        name: &entry.name,
        user: &entry.user,
        command: entry.command.as_deref(),
        schedule: &entry.schedule.pattern,
        zone: &entry.schedule.zone,
        next_time: entry
            .schedule
            .after(entry.firings.since)
            .ok()
            .map(job::seconds),
        submitted: entry.firings.submitted,
        skipped: entry.firings.skipped,
        job: entry.firings.job,
        reason: entry.firings.trouble.as_deref(),
    }
}

fn table(entries: &[CronInfo]) -> Table {
    let mut table = Table::with_header([
        "ID",
        "NAME",
        "USER",
        "SCHEDULE",
        "NEXT",
        "SUBMITTED",
        "SKIPPED",
        "JOB",
        "COMMAND",
        "REASON",
    ]);
    for it in entries {
        table.push([
            Cell::new(it.id),
            Cell::new(&it.name),
            Cell::new(&it.user),
            Cell::new(&it.schedule.pattern),
            Cell::or_dash(
                it.schedule
                    .after(it.firings.since)
                    .ok()
                    .map(console::local_second),
            ),
            Cell::new(it.firings.submitted),
            Cell::new(it.firings.skipped),
            Cell::or_dash(it.firings.job),
            Cell::or_dash(it.command.as_ref()),
            Cell::or_dash(it.firings.trouble.as_ref()),
        ]);
    }
    table.drop_dashes();
    table
}
