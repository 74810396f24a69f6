//! The words after a report's name, such as `start=2027-01-01` and `tree`.

use std::time::Duration;

use banyan_api::usage::{Grouping, Hours};
use banyan_jobspec::time_spec;
use banyan_sched::Timestamp;

use super::super::cluster::Cluster;
use super::super::syntax::{Options, complain, split_list};
use super::super::values;
use super::units::Units;
use super::{Report, abbreviates};
use crate::failure::{Failure, Outcome};
use crate::slurm::cluster_name;
use crate::usage::{Filter, Selection, past_local_hour};

/// The conditions of all reports. A shortened name means the first that it begins.
const COMMON: [&str; 5] = ["start", "end", "format", "clusters", "all_clusters"];
/// The conditions that choose jobs.
const FILTERS: [&str; 4] = ["accounts", "users", "wckeys", "partitions"];
/// Slurm's conditions that need the records of single jobs.
const REFUSED: [&str; 3] = ["gid", "jobs", "nodes"];

/// What a report was asked for.
pub struct Conditions<'a> {
    /// The report.
    pub report: Report,
    /// The period.
    pub period: Hours,
    /// The jobs.
    pub filter: Filter,
    /// The resources and the unit of time.
    pub units: Units,
    /// Each condition by its full name, with its value.
    given: Vec<(&'static str, &'a str)>,
}

impl<'a> Conditions<'a> {
    /// Parses `words`.
    pub fn new(report: Report, words: &'a [String], options: &Options) -> Outcome<Self> {
        let given = words.iter().map(|word| parse_word(report, word));
        let mut conditions = Self {
            report,
            period: Hours::default(),
            filter: Filter::default(),
            units: Units::new(options)?,
            given: given.collect::<Outcome<_>>()?,
        };
        if let Some(name) =
            (conditions.list("clusters").iter()).find(|name| **name != cluster_name())
        {
            return Err(Failure::new(format!(
                "there is no cluster '{name}'; the only one is '{}'",
                cluster_name()
            )));
        }
        let [accounts, users, wckeys, partitions] = FILTERS.map(|name| conditions.list(name));
        conditions.filter = Filter {
            accounts,
            users,
            wckeys,
            partitions,
            qos: Vec::new(),
        };
        let first = conditions.nearest_hour("start", "yesterday")?;
        let end = conditions.nearest_hour("end", "today")?.max(first + 1);
        conditions.period = Hours { first, end };
        Ok(conditions)
    }

    /// The usage of the chosen jobs in the period.
    pub async fn usage(&self, cluster: &Cluster, grouping: Grouping) -> Outcome<Selection> {
        (cluster
            .call_outermost(async |client| self.filter.usage(client, self.period, grouping).await))
        .await
    }

    /// The last value of a condition, which is empty for one such as `tree`.
    pub fn value(&self, name: &str) -> Option<&'a str> {
        let found = self.given.iter().rfind(|(other, _)| *other == name);
        found.map(|&(_, value)| value)
    }

    /// Whether the condition was given.
    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// The items of all values of a condition.
    pub fn list(&self, name: &str) -> Vec<String> {
        let values = self.given.iter().filter(|(other, _)| *other == name);
        Vec::from_iter(values.flat_map(|(_, value)| split_list(value).map(str::to_owned)))
    }

    fn nearest_hour(&self, name: &str, default: &str) -> Outcome<u32> {
        const HOUR_MICROS: i64 = 3_600_000_000;
        let text = self.value(name).unwrap_or(default);
        let time = time_spec::parse_past(text)
            .map_err(|_| complain(&format!("Invalid time specification (pos=0): {text}")))?;
        let past = past_local_hour(time);
        let hour = Hours::containing(Timestamp(time.0.saturating_sub(past)));
        Ok(hour + u32::from(past >= HOUR_MICROS / 2))
    }

    /// The first line of the report's heading.
    pub fn title(&self, name: &str) -> String {
        let start = values::time(Hours::start_of(self.period.first));
        let end = values::time(Hours::start_of(self.period.end).before(Duration::from_secs(1)));
        let seconds = u64::from(self.period.count()) * 3600;
        match self.report {
            Report::Utilization => format!("{name} {start} - {end}"),
            _ => format!("{name} {start} - {end} ({seconds} secs)"),
        }
    }
}

fn parse_word(report: Report, word: &str) -> Outcome<(&'static str, &str)> {
    let (given, value) = word.split_once('=').unwrap_or((word, ""));
    let (filters, own): (&[&str], &[&str]) = match report {
        Report::Utilization => (&[], &["tree"]),
        Report::TopUsers => (&FILTERS, &["group", "topcount"]),
        Report::SizesByAccount | Report::SizesByWckey | Report::SizesByAccountAndWckey => (
            &FILTERS,
            &["acctasparent", "flatview", "grouping", "printjobcount"],
        ),
        _ => (&FILTERS, &["tree"]),
    };
    let mut names = filters.iter().chain(&COMMON).chain(own);
    match names.find(|name| abbreviates(given, name)) {
        Some(&name) => Ok((name, value)),
        None if REFUSED.iter().any(|name| abbreviates(given, name)) => Err(Failure::new(format!(
            "{given}= is not supported: reports come from totals, and not from single jobs; use sacct"
        ))),
        None => Err(complain(&format!(" Unknown condition: {word}"))),
    }
}
