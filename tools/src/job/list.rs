//! `jobs`, and the formatting of ids, states and exits that other job commands share.

use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::JobFilter;
use banyan_api::view::JobInfo;
use banyan_jobspec::json::JobJson;
use banyan_jobspec::time_spec;
use banyan_sched::{Exit, JobId, JobSelector, JobState, Timestamp, hostlist, units};
use clap::Args;
use clap::builder::styling::AnsiColor;

use super::filter::FilterOptions;
use super::{JobName, follow, summary};
use crate::failure::{Failure, Outcome};
use crate::instances::{Instances, RecordedStep};
use crate::table::{Cell, Table};
use crate::{console, csv};

/// The columns of `jobs --csv`, which are keys of `jobs --json`. Scripts rely on their order.
const CSV_COLUMNS: &str = "id name user account qos wckey partition state reason cause nodes ntasks \
    nodelist exit_code signal attempt array_id array_index submit_time start_time end_time time_limit \
    estimated_start priority held cpu_time peak_memory comment reservation suspended_time";

#[derive(Args)]
pub struct JobsArgs {
    /// Only these jobs or arrays, ended or not
    #[arg(value_name = "ID")]
    pub jobs: Vec<JobName>,
    /// Also jobs that have ended
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    filter: FilterOptions,
    /// Only jobs that had not ended by this time, such as now-2hours or 2027-01-20; with --follow,
    /// the cursor of the last line seen, or 0 for all changes that are still stored
    #[arg(long, value_name = "TIME|CURSOR")]
    since: Option<String>,
    /// Only jobs that were submitted by this time
    #[arg(long, value_name = "TIME", value_parser = time_spec::parse_past)]
    until: Option<Timestamp>,
    /// Only pending jobs, in the order of their estimated starts
    #[arg(long, conflicts_with = "state")]
    start: bool,
    /// Print a line for each change of state, until the named jobs have ended
    #[arg(short, long, conflicts_with_all = ["until", "start", "partition", "account", "qos"])]
    follow: bool,
    /// Print only the number of jobs in each partition and state
    #[arg(short, long, conflicts_with_all = ["follow", "start"])]
    summary: bool,
    /// Print one JSON document; with --follow, one object a line
    #[arg(long)]
    json: bool,
    /// Print comma-separated values, for a spreadsheet
    #[arg(long, conflicts_with_all = ["json", "follow"])]
    csv: bool,
}

/// Runs `banyan jobs`.
pub async fn jobs(instances: &Instances, mut args: JobsArgs) -> Outcome {
    let bad_since = |error: &str| {
        let text = args.since.as_deref().unwrap_or_default();
        Failure::usage(format!("invalid value '{text}' for '--since': {error}"))
    };
    let mut filter = args.filter.clone().into_filter(Vec::new());
    if args.follow {
        let cursor = args.since.as_deref().map(str::parse).transpose();
        let cursor = cursor.map_err(|_| bad_since("with --follow it is a line's cursor, or 0"))?;
        instances.require_one(&args.jobs, "--follow")?;
        let follow = async |client, named| {
            follow::follow(
                client,
                &JobFilter {
                    named,
                    ..filter.clone()
                },
                cursor,
                args.json,
            )
            .await
        };
        return instances.for_each(args.jobs, follow).await;
    }
    let since = args.since.as_deref().map(time_spec::parse_past).transpose();
    filter.since = since.map_err(|error| bad_since(&error))?;
    filter.until = args.until;
    filter.all |= args.all;
    if args.start {
        filter.states = vec![JobState::Pending];
    }
    let (mut all, mut documents, mut rows) = (Vec::new(), Vec::new(), empty_table(args.start));
    // An id can be formatted only while its instance is the one addressed.
    let mut add = |mut jobs: Vec<JobInfo>| -> Outcome {
        jobs.retain(|job| args.filter.matches_labels(job));
        if args.start {
            jobs.sort_by_key(|job| (job.estimated_start.is_none(), job.estimated_start));
        }
        match (args.summary, args.json || args.csv) {
            (true, _) => {}
            (false, true) => {
                for job in jobs.drain(..) {
                    documents.push(JobJson::new(job)?);
                }
            }
            (false, false) => push_rows(&mut rows, &jobs, args.start),
        }
        all.append(&mut jobs);
        Ok(())
    };
    let recorded = instances.take_recorded(&mut args.jobs).await?;
    let is_complete = !recorded.is_empty() && args.jobs.is_empty();
    add_recorded(recorded, &filter, &mut add)?;
    if !is_complete {
        let list = async |client: &mut Client, named| {
            let filter = JobFilter {
                named,
                ..filter.clone()
            };
            add(client.jobs(&filter).await?)
        };
        let outcome = instances.for_each_batch(args.jobs.clone(), list).await;
        add_recorded(
            instances.or_recorded(outcome, args.jobs).await?,
            &filter,
            &mut add,
        )?;
    }
    match (args.summary, args.json) {
        (true, _) if args.csv => csv::print(summary::CSV_COLUMNS, summary::summary_rows(&all)),
        (false, _) if args.csv => csv::print(CSV_COLUMNS, documents),
        (true, true) => console::print_json(&summary::summary_rows(&all)),
        (true, false) => summary::table(&all).print(),
        (false, true) => console::print_json(&documents),
        (false, false) => rows.print_with_summary(|| summary::table(&all)),
    }
}

/// Calls `add` for each of the `steps` that passes `filter`.
fn add_recorded(
    steps: Vec<RecordedStep>,
    filter: &JobFilter,
    mut add: impl FnMut(Vec<JobInfo>) -> Outcome,
) -> Outcome {
    for step in steps {
        let info = &step.detail.info;
        if follow::matches_filter(&filter.states, &info.state)
            && follow::matches_filter(&filter.names, &info.name)
            && follow::matches_filter(&filter.partitions, &info.partition)
            && [info.user.clone(), step.detail.uid.to_string()]
                .iter()
                .any(|user| follow::matches_filter(&filter.users, user))
        {
            step.describe(|detail| add(vec![detail.info]))?;
        }
    }
    Ok(())
}

/// The table of `jobs`. With `shows_start` it has the estimated start in place of the run time.
pub fn table(jobs: &[JobInfo], shows_start: bool) -> Table {
    let mut table = empty_table(shows_start);
    push_rows(&mut table, jobs, shows_start);
    table
}

fn empty_table(shows_start: bool) -> Table {
    let time = if shows_start { "START" } else { "TIME" };
    Table::with_header(&format!(
        "ID PARTITION NAME USER STATE {time} LIMIT NODES NODELIST REASON"
    ))
}

fn push_rows(table: &mut Table, jobs: &[JobInfo], shows_start: bool) {
    let now = time_spec::now();
    for group in jobs.chunk_by(are_similar_pending_members) {
        let job = &group[0];
        let ids: Vec<_> = group.iter().map(full_id).collect();
        table.push([
            Cell::new(hostlist::fold(ids.iter().map(String::as_str))),
            Cell::new(&job.partition),
            Cell::new(&job.name),
            Cell::new(&job.user),
            state_cell(job.state),
            Cell::or_dash(match shows_start {
                true => job.estimated_start.map(console::local_time_seconds),
                false => run_time(job, now).map(units::format_duration),
            }),
            Cell::or_dash(job.time_limit.map(units::format_duration)),
            Cell::new(job.nodes),
            Cell::hosts(&job.nodelist),
            Cell::new(job.reason.as_deref().unwrap_or_default()),
        ]);
    }
}

/// Whether two jobs are pending members of one array that look alike. Such jobs share a row, so that a large
/// array does not hide the other jobs.
fn are_similar_pending_members(a: &JobInfo, b: &JobInfo) -> bool {
    fn likeness(job: &JobInfo) -> Option<impl PartialEq> {
        let (array, _) = job.array.filter(|_| job.state == JobState::Pending)?;
        let details = (job.time_limit, job.nodes, job.is_held);
        Some((array, &job.name, &job.partition, details))
    }
    likeness(a).is_some() && likeness(a) == likeness(b)
}

/// The job's id as users see it: `7`, or `7_3` for a member of an array.
pub fn full_id(job: &JobInfo) -> String {
    selector(job.id, job.array).to_string()
}

/// The selector for a job: its array's id and its index if it is a member of one, and otherwise `id`.
pub fn selector(id: JobId, array: Option<(JobId, u32)>) -> JobSelector {
    array.map_or(id.into(), |(id, index)| JobSelector {
        id,
        index: Some(index),
    })
}

/// Formats an exit as "status 3" or "signal 9 (SIGKILL)".
pub fn describe_exit(exit: Exit) -> String {
    match exit {
        Exit::Code(code) => format!("status {code}"),
        Exit::Signal(signal) => banyan_sched::describe_signal(signal),
    }
}

/// A cell with the state's name and colour.
pub fn state_cell(state: JobState) -> Cell {
    let word = console::json_name(state);
    match state {
        JobState::Completed => Cell::new(word),
        JobState::Running => Cell::coloured(word, AnsiColor::Green),
        JobState::Pending | JobState::Starting | JobState::Suspended => {
            Cell::coloured(word, AnsiColor::Yellow)
        }
        JobState::Failed | JobState::Cancelled | JobState::Timeout | JobState::Preempted => {
            Cell::coloured(word, AnsiColor::Red)
        }
    }
}

/// How long the job has run, in whole seconds and without its suspensions. Clock skew between nodes can make
/// that negative, which shows as zero.
pub fn run_time(job: &JobInfo, now: Timestamp) -> Option<Duration> {
    let start = job.start_time.filter(|_| job.state != JobState::Pending)?;
    let time = job.end_time.unwrap_or(now).since(start);
    Some(Duration::from_secs(
        time.saturating_sub(job.suspended_time).as_secs(),
    ))
}
