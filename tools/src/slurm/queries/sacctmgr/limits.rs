//! Reads and writes the values of limits. Slurm counts time in minutes, and Banyan in seconds.

use std::time::Duration;

use banyan_sched::{Limit, Measure, ResourceKind, Scope, units};

use crate::slurm::queries::accounts::TRES;
use crate::slurm::queries::{sizes, values};

/// Which of Banyan's limits a key stands for.
#[derive(Clone, Copy)]
pub enum LimitForm {
    /// The value is one number or time.
    One(Limit),
    /// The value is a list such as `cpu=8,mem=2G`, with one limit for each resource.
    Tres(Scope, fn(ResourceKind) -> Measure),
}

impl LimitForm {
    /// The limits that the key can set, each with its name in a list.
    pub fn limits(self) -> Vec<(Limit, &'static str)> {
        match self {
            Self::One(limit) => vec![(limit, "")],
            Self::Tres(scope, measure) => {
                let mut limits = TRES.map(|(kind, name, _)| (Limit(scope, measure(kind)), name));
                limits.sort_by_key(|&(_, name)| name);
                limits.into()
            }
        }
    }

    /// The limits that a value sets, or with `-1` removes.
    pub fn parse(self, text: &str) -> Result<Vec<(Limit, Option<u64>)>, String> {
        if let Self::One(limit) = self {
            return Ok(vec![(limit, parse_value(limit.1, text)?)]);
        }
        let (limits, mut changes) = (self.limits(), Vec::new());
        for item in text.split(',') {
            let (name, amount) = (item.split_once('='))
                .ok_or("give a list such as cpu=8,mem=2G, in which -1 removes a limit")?;
            let is_named = |&&(limit, own): &&(Limit, &str)| {
                own.eq_ignore_ascii_case(name.trim()) && limit.is_for_qos()
            };
            match limits.iter().find(is_named) {
                Some(&(limit, _)) => changes.push((limit, parse_value(limit.1, amount.trim())?)),
                None if amount.trim() == "-1" => {}
                None => {
                    let known = limits.iter().filter(|(limit, _)| limit.is_for_qos());
                    let known = Vec::from_iter(known.map(|&(_, name)| name)).join(", ");
                    return Err(format!("Banyan cannot limit {name:?} here, only {known}"));
                }
            }
        }
        Ok(changes)
    }

    /// The value for a listing, which is empty if none of the key's limits is set.
    pub fn format(self, value_of: impl Fn(Limit) -> Option<u64>) -> String {
        match self {
            Self::One(limit) if is_duration(limit.1) => {
                let span = value_of(limit).map(Duration::from_secs);
                span.map(values::duration).unwrap_or_default()
            }
            _ => self.format_numbers(value_of, sizes::mebibytes),
        }
    }

    /// Like [`Self::format`], for a dump. There a time is a number of minutes, and a size is a whole number,
    /// because Slurm 22.05 reads `1.50G` as `1M`.
    pub fn format_for_dump(self, value_of: impl Fn(Limit) -> Option<u64>) -> String {
        self.format_numbers(value_of, |mebibytes| {
            let units = [(1 << 20, 'T'), (1 << 10, 'G')].into_iter();
            let mut exact =
                units.filter(|&(unit, _)| mebibytes > 0 && mebibytes.is_multiple_of(unit));
            let (unit, letter) = exact.next().unwrap_or((1, 'M'));
            format!("{}{letter}", mebibytes / unit)
        })
    }

    fn format_numbers(
        self,
        value_of: impl Fn(Limit) -> Option<u64>,
        size: fn(u64) -> String,
    ) -> String {
        let items = self.limits().into_iter().filter_map(|(limit, name)| {
            let amount = value_of(limit)?.div_ceil(unit(limit.1));
            Some(match name {
                "" => amount.to_string(),
                "mem" => format!("mem={}", size(amount)),
                name => format!("{name}={amount}"),
            })
        });
        Vec::from_iter(items).join(",")
    }
}

/// Whether Slurm's unit can express a limit's value. If not, the value is rounded up.
pub fn is_exact(limit: Limit, value: u64) -> bool {
    value.is_multiple_of(unit(limit.1))
}

fn is_duration(measure: Measure) -> bool {
    matches!(measure, Measure::Wall | Measure::Time(ResourceKind::Jobs))
}

/// How much of a limit's stored value is 1 in Slurm.
fn unit(measure: Measure) -> u64 {
    match measure {
        Measure::Submitted | Measure::Held(_) => 1,
        Measure::Wall | Measure::Time(_) | Measure::RunningTime(_) => 60,
    }
}

fn parse_value(measure: Measure, text: &str) -> Result<Option<u64>, String> {
    let is_word = |word: &&str| word.eq_ignore_ascii_case(text);
    if ["-1", "unlimited", "infinite"].iter().any(is_word) {
        return Ok(None);
    }
    let amount = match measure {
        _ if is_duration(measure) => text.parse().or_else(|_| {
            let span = units::parse_time_limit(text).map_err(|error| error.to_string())?;
            Ok::<_, String>(span.unwrap_or_default().as_secs().div_ceil(60))
        })?,
        Measure::Held(ResourceKind::Memory)
        | Measure::Time(ResourceKind::Memory)
        | Measure::RunningTime(ResourceKind::Memory) => (text.parse().ok())
            .or_else(|| parse_pebibytes(text))
            .ok_or(())
            .or_else(|_| units::parse_mebibytes(text))
            .map_err(|error| error.to_string())?,
        // As in Slurm, a count may end in K or M, which are powers of 1024.
        _ => (text.parse().ok())
            .or_else(|| {
                units::parse_size(text)
                    .ok()
                    .filter(|_| text.ends_with(['K', 'k', 'M', 'm']))
            })
            .ok_or_else(|| format!("{text:?} is not a whole number, or -1 for no limit"))?,
    };
    Ok(Some(u64::saturating_mul(amount, unit(measure))))
}

/// Memory-minutes reach this unit, which no size of Banyan's has.
fn parse_pebibytes(text: &str) -> Option<u64> {
    let number = text.strip_suffix(['P', 'p'])?;
    Some(
        units::parse_mebibytes(&format!("{number}T"))
            .ok()?
            .saturating_mul(1024),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BUDGET: LimitForm = LimitForm::Tres(Scope::Group, Measure::Time);

    #[test]
    fn a_resource_that_banyan_lacks_may_only_be_cleared() {
        assert_eq!(BUDGET.parse("license/matlab=-1"), Ok(Vec::new()));
        let refusal = BUDGET.parse("cpu=1,gres/gpu:a100=2").unwrap_err();
        assert!(refusal.contains("\"gres/gpu:a100\""), "{refusal}");
    }

    proptest! {
        #[test]
        fn a_value_reads_as_it_is_written(minutes in 0..1_000_000_u64, shift in 0..24) {
            let wall = LimitForm::One(Limit(Scope::Job, Measure::Wall));
            for (form, value) in [(BUDGET, (minutes * 60) << shift), (wall, minutes * 60)] {
                let limits = Vec::from_iter(form.limits().into_iter().map(|(limit, _)| (limit, Some(value))));
                prop_assert_eq!(form.parse(&form.format(|_| Some(value))), Ok(limits.clone()));
                prop_assert_eq!(form.parse(&form.format_for_dump(|_| Some(value))), Ok(limits));
            }
        }
    }
}
