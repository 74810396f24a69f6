//! `usage`: reports what jobs have held in a period, or how the machine's time was spent.

mod machine;
mod selection;

use std::cmp::Reverse;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::usage::{Grouping, Hours, ResourceMillis, UsageKey, UsageTotals};
use banyan_jobspec::time_spec;
use banyan_sched::{ROOT_ACCOUNT, ResourceKind, Timestamp};
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

pub use self::selection::{AccountTree, Filter, Groups, Selection, past_local_hour};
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
    /// With --by account, add each account's usage to the accounts above it
    #[arg(long)]
    cumulative: bool,
    /// Only the COUNT rows with the most CPU time, highest first
    #[arg(long, value_name = "COUNT")]
    top: Option<usize>,
    /// Divide the nodes' time into allocated, idle, reserved, maintenance and down
    #[arg(long, conflicts_with_all = ["by", "Filter", "me", "cumulative", "top"])]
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
        let report = client.machine_time(period).await?;
        machine::print(&report.usage, period, &args)?;
        return fail_if_lost(report.lost);
    } else if args.cumulative && !args.by.contains(&Field::Account) {
        return Err(Failure::usage("--cumulative needs --by account"));
    } else if (1..args.by.len()).any(|index| args.by[..index].contains(&args.by[index])) {
        return Err(Failure::usage("--by names a field twice"));
    }
    let me = nix::unistd::geteuid().to_string();
    args.filter.users.extend(args.me.then(|| me.clone()));
    let has = |field| args.by.contains(&field);
    let grouping = Grouping {
        user: has(Field::User),
        account: has(Field::Account),
        qos: has(Field::Qos),
        wckey: has(Field::Wckey),
        partition: has(Field::Partition),
        size: has(Field::Size),
    };
    let Selection {
        mut groups,
        tree,
        lost,
        mut unused,
    } = args.filter.usage(&mut client, period, grouping).await?;
    // The caller exists, even if the user database does not say so.
    unused.users.retain(|user| *user != me);
    unused.require_existence(&mut client).await?;
    if args.shows_tree(&tree) || (args.cumulative && !tree.is_empty()) {
        groups = args.with_accounts_above(&groups, &tree);
    }
    let mut rows = Vec::from_iter(groups);
    rows.sort_by_cached_key(|(key, _)| {
        Vec::from_iter(args.by.iter().map(|&field| {
            match field.entry(key).1 {
                _ if field == Field::Account => (
                    0,
                    args.filter
                        .path_to(&key.account, &tree)
                        .into_iter()
                        .map(str::to_owned)
                        .collect(),
                ),
                Value::String(text) => (0, vec![text]),
                other => (other.as_u64().unwrap_or(0), Vec::new()),
            }
        }))
    });
    if let Some(count) = args.top {
        rows.sort_by_key(|(_, totals)| Reverse(totals.time[ResourceKind::Cpus]));
        rows.truncate(count);
    }
    args.print(&rows, &tree, period)?;
    fail_if_lost(lost)
}

/// Ends a command that has printed a report, from which the usage of the `lost` hours may be missing.
pub fn fail_if_lost(lost: Option<Hours>) -> Outcome {
    lost.map_or(Ok(()), |hours| {
        let [since, until] =
            [hours.first, hours.end].map(|hour| console::local_time_seconds(Hours::start_of(hour)));
        Err(Failure::new(format!(
            "this report is incomplete: some usage between {since} and {until} is lost"
        )))
    })
}

impl UsageArgs {
    /// The period in whole hours of UTC. An end at a whole local hour is rounded down, just as a start is, so
    /// that periods which meet there do not overlap.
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
            None if since > time_spec::now() => {
                return Err(Failure::usage("--since is in the future"));
            }
            None => Hours::ALL.end,
        };
        let first = Hours::containing(since);
        Ok(Hours { first, end })
    }

    /// Whether the rows are the accounts of a tree, each below its parent.
    fn shows_tree(&self, tree: &AccountTree) -> bool {
        self.by == [Field::Account] && self.top.is_none() && !tree.is_empty()
    }

    /// Gives a row to each account above those of `groups`. Only `--cumulative` adds usage to it.
    fn with_accounts_above(&self, groups: &Groups, tree: &AccountTree) -> Groups {
        let mut sums = Groups::new();
        for (key, &totals) in groups {
            // The sum of all accounts would always be the top one.
            let is_listed =
                |&name: &&str| name != ROOT_ACCOUNT || self.top.is_none() || key.account == name;
            let path = self.filter.path_to(&key.account, tree);
            for name in path.into_iter().filter(is_listed) {
                let account = name.to_owned();
                let sum = sums
                    .entry(UsageKey {
                        account,
                        ..key.clone()
                    })
                    .or_default();
                if self.cumulative || name == key.account {
                    *sum += totals;
                }
            }
        }
        sums
    }

    fn print(
        &self,
        rows: &[(UsageKey, UsageTotals)],
        tree: &AccountTree,
        period: Hours,
    ) -> Outcome {
        let names = (self.by.iter()).map(|field| field.entry(&UsageKey::default()).0);
        let names = Vec::from_iter(names).join(" ");
        let has_parent = self.by.contains(&Field::Account);
        let objects = rows.iter().map(|(key, totals)| {
            let amounts = AMOUNTS.map(|(kind, name, _)| (name, seconds(&totals.time, kind).into()));
            let entries = self.by.iter().map(|field| field.entry(key));
            let parent = has_parent.then(|| ("parent", tree.parent_of(&key.account).into()));
            let entries = entries
                .chain(parent)
                .chain([("attempts", totals.attempts.into())]);
            Map::from_iter((entries.chain(amounts)).map(|(name, value)| (name.into(), value)))
        });
        if self.json {
            return console::print_json(&Vec::from_iter(objects));
        } else if self.csv {
            let parent = if has_parent { "parent" } else { "" };
            let amounts = AMOUNTS.map(|row| row.1).join(" ");
            return csv::print(&format!("{names} {parent} attempts {amounts}"), objects);
        }
        let titles = names.to_uppercase() + " ATTEMPTS " + &AMOUNTS.map(|row| row.2).join(" ");
        let mut table = Table::with_header(&titles);
        for (key, totals) in rows {
            let depth = match self.shows_tree(tree) {
                true => self
                    .filter
                    .path_to(&key.account, tree)
                    .len()
                    .saturating_sub(1),
                false => 0,
            };
            let fields = self.by.iter().map(|field| match field.entry(key).1 {
                Value::String(text) => Cell::new("  ".repeat(depth) + &text),
                Value::Null => Cell::new("  ".repeat(depth) + "-"),
                number => Cell::new(number),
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

/// Formats `amount × hours` with two decimals, or with more if it needs them for two significant digits.
fn hours(time: &ResourceMillis, kind: ResourceKind) -> String {
    let hours = seconds(time, kind) / 3600.0;
    let decimals = match hours > 0.0 {
        true => (1.0 - hours.log10().floor()).max(2.0) as usize,
        false => 2,
    };
    format!("{hours:.decimals$}")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_use_does_not_look_like_none() {
        let shown = [0, 1, 500, 180_000, 1_800_000, 444_444_444]
            .map(|millis| hours(&ResourceMillis::from_fn(|_| millis), ResourceKind::Cpus));
        assert_eq!(
            shown,
            ["0.00", "0.00000028", "0.00014", "0.050", "0.50", "123.46"]
        );
    }

    #[test]
    fn lost_usage_fails_the_command() {
        assert!(fail_if_lost(None).is_ok());
        let failure = fail_if_lost(Some(Hours { first: 48, end: 49 })).unwrap_err();
        assert_eq!(failure.status, 1);
        assert!(
            failure
                .message
                .unwrap()
                .contains("some usage between 1970-01-0")
        );
    }
}
