//! `usage`: reports what jobs have held in a period, or how the machine's time was spent.

mod machine;
mod selection;

use std::cmp::Reverse;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::usage::{Grouping, Hours, ResourceMillis, UsageKey, UsageTotals};
use banyan_jobspec::time_spec;
use banyan_sched::{ResourceKind, Timestamp};
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

pub use self::selection::{AccountTree, Filter, Groups, ROOT, past_local_hour};
use crate::failure::{Failure, Outcome};
use crate::table::{Cell, Table};
use crate::{console, csv};

/// Each resource with its key in JSON and its title. Scripts rely on the keys: none may be renamed or removed.
const AMOUNTS: [(ResourceKind, &str, &str); 6] = [
    (ResourceKind::Jobs, "job_seconds", "JOB-HOURS"),
    (ResourceKind::Nodes, "node_seconds", "NODE-HOURS"),
    (ResourceKind::Cpus, "cpu_seconds", "CPU-HOURS"),
    (ResourceKind::Memory, "memory_gib_seconds", "GIB-HOURS"),
    (ResourceKind::Gpus, "gpu_seconds", "GPU-HOURS"),
    (ResourceKind::Billing, "billing_seconds", "BILLING-HOURS"),
];

#[derive(Args)]
pub struct UsageArgs {
    /// The start of the period, such as now-7days or 2027-01-01; by default that of this month
    #[arg(long, value_name = "TIME", value_parser = time_spec::parse_past)]
    since: Option<Timestamp>,
    /// The end of the period; by default now
    #[arg(long, value_name = "TIME", value_parser = time_spec::parse_past)]
    until: Option<Timestamp>,
    /// Give a row to each combination of these
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',')]
    #[arg(default_value = "user")]
    by: Vec<Field>,
    #[command(flatten)]
    filter: Filter,
    /// Only your jobs
    #[arg(long)]
    me: bool,
    /// Do not add an account's usage to the accounts above it
    #[arg(long)]
    flat: bool,
    /// Only the COUNT rows with the most CPU time, highest first
    #[arg(long, value_name = "COUNT")]
    top: Option<usize>,
    /// Divide the nodes' time into allocated, idle, reserved, maintenance and down
    #[arg(long, conflicts_with_all = ["by", "Filter", "me", "flat", "top"])]
    machine: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Print comma-separated values, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

/// What `--by` tells jobs apart by.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Field {
    User,
    Account,
    Wckey,
    Partition,
    Qos,
    Size,
}

impl Field {
    /// The field's key in JSON, and its value for a group of jobs.
    fn entry(self, key: &UsageKey) -> (&'static str, Value) {
        let text = |text: &str| Value::from(Some(text).filter(|text| !text.is_empty()));
        match self {
            Self::User => ("user", text(&key.user)),
            Self::Account => ("account", text(&key.account)),
            Self::Wckey => ("wckey", text(&key.wckey)),
            Self::Partition => ("partition", text(&key.partition)),
            Self::Qos => ("qos", text(&key.qos)),
            Self::Size => ("size", key.size.into()),
        }
    }
}

/// Runs `banyan usage`.
pub async fn usage(mut client: Client, mut args: UsageArgs) -> Outcome {
    let period = args.period()?;
    if args.machine {
        return machine::print(&client.machine_time(period).await?, period, &args);
    } else if args.me {
        args.filter.users.push(nix::unistd::geteuid().to_string());
    }
    let has = |field| args.by.contains(&field);
    let grouping = Grouping {
        user: has(Field::User),
        account: has(Field::Account),
        qos: has(Field::Qos),
        wckey: has(Field::Wckey),
        partition: has(Field::Partition),
        size: has(Field::Size),
    };
    let (mut groups, tree) = args.filter.usage(&mut client, period, grouping).await?;
    if grouping.account && !grouping.user && !args.flat && !tree.is_empty() {
        groups = args.add_to_accounts_above(&groups, &tree);
    }
    let mut rows = Vec::from_iter(groups);
    rows.sort_by_cached_key(|(key, _)| {
        Vec::from_iter(args.by.iter().map(|field| match field.entry(key).1 {
            Value::String(text) => (0, text),
            other => (other.as_u64().unwrap_or(0), String::new()),
        }))
    });
    if let Some(count) = args.top {
        rows.sort_by_key(|(_, totals)| Reverse(totals.time[ResourceKind::Cpus]));
        rows.truncate(count);
    }
    args.print(&rows, period)
}

impl UsageArgs {
    /// The whole hours that cover the period. Two periods that meet at a whole local hour do not overlap.
    fn period(&self) -> Outcome<Hours> {
        let since = match self.since {
            Some(since) => since,
            None => {
                // A report that ends with a month is about that month.
                let last = (self.until).map_or_else(time_spec::now, |until| {
                    until.before(Duration::from_micros(1))
                });
                let local = console::local_time_seconds(last);
                let month = local.rsplit_once('-').map_or("", |(month, _)| month);
                time_spec::parse_past(&format!("{month}-01")).map_err(Failure::usage)?
            }
        };
        let end = match self.until {
            Some(until) if until < since => {
                return Err(Failure::usage("--until is earlier than --since"));
            }
            Some(until) => Hours::containing(until) + u32::from(past_local_hour(until) > 0),
            None => Hours::ALL.end,
        };
        let first = Hours::containing(since);
        Ok(Hours { first, end })
    }

    fn add_to_accounts_above(&self, groups: &Groups, tree: &AccountTree) -> Groups {
        let mut sums = Groups::new();
        for (key, &totals) in groups {
            // The sum of all accounts would always be the top one.
            let is_listed =
                |&name: &&str| name != ROOT || self.top.is_none() || key.account == ROOT;
            let path = self.filter.path_to(&key.account, tree);
            for name in path.into_iter().filter(is_listed) {
                let (account, key) = (name.to_owned(), key.clone());
                *sums.entry(UsageKey { account, ..key }).or_default() += totals;
            }
        }
        sums
    }

    fn print(&self, rows: &[(UsageKey, UsageTotals)], period: Hours) -> Outcome {
        let names = (self.by.iter()).map(|field| field.entry(&UsageKey::default()).0);
        let names = Vec::from_iter(names).join(" ") + " attempts ";
        let objects = rows.iter().map(|(key, totals)| {
            let amounts = AMOUNTS.map(|(kind, name, _)| (name, seconds(&totals.time, kind).into()));
            let entries = self.by.iter().map(|field| field.entry(key));
            let entries = entries.chain([("attempts", totals.attempts.into())]);
            Map::from_iter((entries.chain(amounts)).map(|(name, value)| (name.into(), value)))
        });
        if self.json {
            return console::print_json(&Vec::from_iter(objects));
        } else if self.csv {
            return csv::print(&(names + &AMOUNTS.map(|row| row.1).join(" ")), objects);
        }
        let titles = names.to_uppercase() + &AMOUNTS.map(|row| row.2).join(" ");
        let mut table = Table::with_header(&titles);
        for (key, totals) in rows {
            let fields = self.by.iter().map(|field| match field.entry(key).1 {
                Value::String(text) => Cell::new(text),
                other => Cell::or_dash(other.as_u64()),
            });
            let amounts = AMOUNTS.map(|(kind, ..)| Cell::new(hours(&totals.time, kind)));
            table.push(fields.chain([Cell::new(totals.attempts)]).chain(amounts));
        }
        print_table(&table, period)
    }
}

/// `amount × seconds` of one resource, with memory in GiB.
fn seconds(time: &ResourceMillis, kind: ResourceKind) -> f64 {
    let unit = match kind {
        ResourceKind::Memory => 1024,
        _ => kind.scale(),
    };
    time[kind] as f64 / (1000 * unit) as f64
}

fn hours(time: &ResourceMillis, kind: ResourceKind) -> String {
    format!("{:.2}", seconds(time, kind) / 3600.0)
}

/// Prints the table below its period, which may be wider than the one that was asked for.
fn print_table(table: &Table, period: Hours) -> Outcome {
    let time = |hour| match hour == Hours::ALL.end {
        true => "now".to_owned(),
        false => console::local_time_seconds(Hours::start_of(hour)),
    };
    let (since, until) = (time(period.first), time(period.end));
    console::print(format!("From {since} until {until}\n{}", table.text()))
}
