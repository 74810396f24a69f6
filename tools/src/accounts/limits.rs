//! Limits on the command line and in listings.

use std::collections::BTreeMap;

use banyan_jobspec::values::closest_match;
use banyan_sched::{Limit, LimitUse, LoadInfo, Measure, ResourceKind, Scope};
use serde::Serialize;
use serde_json::Value;

use super::Format;
use crate::failure::Outcome;
use crate::table::{Cell, Table};

/// A limit, and its new value or `None` to remove it.
pub type LimitChange = (Limit, Option<u64>);

/// Parses `NAME=VALUE`.
pub fn parse(text: &str) -> Result<LimitChange, String> {
    let Some((name, value)) = text.split_once('=') else {
        return Err(
            "a limit is NAME=VALUE, as in group_cpus=64; several names take commas, and the account above takes --under".into(),
        );
    };
    let (name, value) = (name.trim().replace('-', "_"), value.trim());
    let limit: Limit = name.parse().map_err(|_| {
        let names = Vec::from_iter(Limit::all().map(|limit| limit.to_string()));
        let nearest = closest_match(&name, names.iter().map(String::as_str));
        format!("there is no such limit; the nearest is {nearest}, and `banyan account limits` lists all")
    })?;
    if ["none", "unlimited"].contains(&&*value.to_ascii_lowercase()) {
        return Ok((limit, None));
    } else if limit.1 == Measure::Wall && value.parse::<f64>().is_ok() {
        // Slurm would read minutes, and Banyan's other durations seconds.
        return Err("give the time a unit, as in 90m or 2h".into());
    }
    Ok((limit, Some(limit.1.parse_value(value)?)))
}

/// A limit, with its use if it adds up the jobs of what is being listed.
#[derive(Clone, Copy)]
pub struct ShownLimit {
    limit: Limit,
    value: u64,
    taken: Option<LimitUse>,
}

impl ShownLimit {
    /// `load` is that of a member if `is_member`, and otherwise that of an account or a QOS. Their `user_`
    /// limits count each user apart, so their load says nothing about those.
    pub fn new((limit, value): (Limit, u64), load: &LoadInfo, is_member: bool) -> Self {
        let counts_load = limit.0 == Scope::Group || (limit.0 == Scope::User && is_member);
        Self {
            limit,
            value,
            taken: counts_load.then(|| load.use_of(limit, value)),
        }
    }

    fn used(self) -> Option<f64> {
        self.taken.map(|taken| taken.used)
    }

    /// What running jobs may still use of a budget.
    fn kept(self) -> Option<f64> {
        (self.taken.filter(|_| self.limit.is_budget())).map(|taken| taken.kept)
    }

    /// What has not been spent of a budget.
    fn balance(self) -> Option<f64> {
        let spent = self.used().filter(|_| self.limit.is_budget())?;
        Some((self.value as f64 - spent).max(0.0))
    }

    fn text(self, amount: f64) -> String {
        self.limit.1.format_value(amount)
    }

    /// The cells under the titles `LIMIT VALUE USED BALANCE KEPT`.
    pub fn cells(self) -> [Cell; 5] {
        let cell = |amount: Option<f64>| Cell::or_dash(amount.map(|amount| self.text(amount)));
        [
            Cell::new(self.limit),
            cell(Some(self.value as f64)),
            cell(self.used()),
            cell(self.balance()),
            cell(self.kept()),
        ]
    }
}

/// The limits in one cell, as in `group_cpus=64 (60 in use), job_wall=2h`.
pub fn summary(limits: impl Iterator<Item = ShownLimit>) -> Cell {
    let texts = Vec::from_iter(limits.map(|shown| {
        let note = match (shown.balance(), shown.used()) {
            (Some(balance), _) => format!(" ({} left)", shown.text(balance)),
            (None, Some(used)) => format!(" ({} in use)", shown.text(used)),
            (None, None) => String::new(),
        };
        format!("{}={}{note}", shown.limit, shown.text(shown.value as f64))
    }));
    Cell::or_dash((!texts.is_empty()).then(|| texts.join(", ")))
}

/// Amounts by the name of their limit, in seconds, MiB, minutes or as counts.
pub type AmountsJson = BTreeMap<String, Value>;

/// The amounts that `amount_of` gives, for the limits that have one.
fn amounts(limits: &[ShownLimit], amount_of: fn(ShownLimit) -> Option<f64>) -> AmountsJson {
    let entries = limits.iter().filter_map(|&shown| {
        let unit = shown.limit.1.parse_value("1").ok()?;
        let amount = amount_of(shown)? / unit as f64;
        let number = match amount.fract() == 0.0 {
            true => Value::from(amount as u64),
            false => Value::from(amount),
        };
        Some((shown.limit.to_string(), number))
    });
    entries.collect()
}

/// The values of `limits`.
pub fn values(limits: &[ShownLimit]) -> AmountsJson {
    amounts(limits, |shown| Some(shown.value as f64))
}

/// How much of some limits is taken. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
pub struct UseJson {
    used: AmountsJson,
    balance: AmountsJson,
    kept: AmountsJson,
}

impl UseJson {
    /// The use of those `limits` that have one.
    pub fn new(limits: &[ShownLimit]) -> Self {
        Self {
            used: amounts(limits, ShownLimit::used),
            balance: amounts(limits, ShownLimit::balance),
            kept: amounts(limits, ShownLimit::kept),
        }
    }
}

/// A row of `account limits --json`. Scripts rely on these keys: none may be renamed or removed.
#[derive(Serialize)]
struct NameJson {
    name: String,
    meaning: String,
}

/// Lists the names of the limits for which `is_allowed` is true.
pub fn print_names(format: Format, is_allowed: fn(Limit) -> bool) -> Outcome {
    let rows = || {
        let limits = Limit::all().filter(|&limit| is_allowed(limit));
        limits.map(|limit| NameJson {
            name: limit.to_string(),
            meaning: meaning(limit),
        })
    };
    format.print("name meaning", rows(), || {
        let mut table = Table::with_header("NAME MEANING");
        rows().for_each(|row| table.push([row.name, row.meaning].map(Cell::new)));
        table
    })
}

fn meaning(limit @ Limit(scope, measure): Limit) -> String {
    let (held, minutes) = match measure {
        Measure::Submitted => ("unended jobs", ""),
        Measure::Wall => ("time limit", ""),
        Measure::Held(kind) | Measure::Time(kind) | Measure::RunningTime(kind) => match kind {
            ResourceKind::Jobs => ("running jobs", "minutes of running time"),
            ResourceKind::Nodes => ("nodes", "node-minutes"),
            ResourceKind::Cpus => ("CPUs", "CPU-minutes"),
            ResourceKind::Memory => ("memory", "GiB-minutes"),
            ResourceKind::Gpus => ("GPUs", "GPU-minutes"),
            ResourceKind::Billing => ("billing", "billing-minutes"),
        },
    };
    let what = match measure {
        _ if limit.is_budget() => format!("a budget of {minutes}"),
        Measure::Time(_) => format!("the most {minutes}"),
        Measure::RunningTime(_) => format!("the most {minutes} that running jobs have left"),
        Measure::Wall => format!("the longest {held}"),
        _ if scope == Scope::Min => format!("the least {held}"),
        _ => format!("the most {held}"),
    };
    let whose = match scope {
        Scope::Group => "all jobs together",
        Scope::Account => "each account",
        Scope::User => "each user",
        Scope::Job | Scope::Min => "each job",
        Scope::Node => "each job on any one node",
    };
    format!("{what}, for {whose}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_limit_is_set_removed_or_refused_with_a_hint() {
        let value = |text| parse(text).map(|(limit, value)| format!("{limit} {value:?}"));
        assert_eq!(value("Job-Wall=2h").unwrap(), "job_wall Some(7200)");
        assert_eq!(value("user_memory=None").unwrap(), "user_memory None");
        for (text, hint) in [
            ("grp_cpus=1", "the nearest is group_cpus,"),
            ("job_wall=60", "a unit"),
            ("group_cpus", "NAME=VALUE"),
            ("group_cpus=-1", "not a number"),
        ] {
            assert!(value(text).unwrap_err().contains(hint), "{text}");
        }
    }

    proptest! {
        #[test]
        fn json_has_the_number_that_was_typed(index: prop::sample::Index, count in 0..1_000_000_u64) {
            let limit = *index.get(&Vec::from_iter(Limit::all()));
            let unit = if limit.1 == Measure::Wall { "s" } else { "" };
            let (_, value) = parse(&format!("{limit}={count}{unit}")).unwrap();
            let shown = ShownLimit::new((limit, value.unwrap()), &LoadInfo::default(), true);
            prop_assert_eq!(&values(&[shown])[&limit.to_string()], count);
        }

        #[test]
        fn any_value_is_read_or_refused(index: prop::sample::Index, text in "[-0-9.:einfadhG é]{0,24}") {
            let limit = *index.get(&Vec::from_iter(Limit::all()));
            if let Ok((_, value)) = parse(&format!("{limit}={text}")) {
                prop_assert!(value <= Some(banyan_sched::MAX_LIMIT_VALUE));
            }
        }
    }
}
