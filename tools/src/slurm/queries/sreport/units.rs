//! The resources and the units of time of a report.

use banyan_api::usage::ResourceMillis;
use banyan_sched::ResourceKind;

use super::super::accounts::TRES;
use super::super::syntax::Options;
use super::abbreviates;
use crate::failure::{Failure, Outcome};

/// A unit of time, with its number of seconds.
type TimeUnit = (&'static str, f64);

const SECONDS: TimeUnit = ("Seconds", 1.0);
const MINUTES: TimeUnit = ("Minutes", 60.0);
const HOURS: TimeUnit = ("Hours", 3600.0);
/// Each value of `-t`, with its unit and whether it has a percentage.
const TIME_FORMATS: [(&str, Option<TimeUnit>, bool); 7] = [
    ("Seconds", Some(SECONDS), false),
    ("Minutes", Some(MINUTES), false),
    ("Hours", Some(HOURS), false),
    ("Percent", None, true),
    ("SecPer", Some(SECONDS), true),
    ("MinPer", Some(MINUTES), true),
    ("HourPer", Some(HOURS), true),
];

/// What `-T` and `-t` ask for.
pub struct Units {
    /// At least one resource, each with its name in Slurm.
    pub resources: Vec<(&'static str, ResourceKind)>,
    /// Whether `-T` was given.
    pub names_resources: bool,
    time: Option<TimeUnit>,
    /// Whether an amount is also, or only, given as a percentage.
    pub has_percentage: bool,
}

impl Units {
    /// Reads the options.
    pub fn new(options: &Options) -> Outcome<Self> {
        let given = options.value("time").unwrap_or("Minutes");
        let format = TIME_FORMATS.iter().find(|row| abbreviates(given, row.0));
        let &(_, time, has_percentage) = format.ok_or_else(|| {
            let names = TIME_FORMATS.map(|row| row.0).join(", ");
            Failure::new(format!("unknown time format {given}; use {names}"))
        })?;
        let names = options.list("tres");
        let all = TRES.map(|(kind, name, _)| (name, kind));
        let is_name_of = |name: &str, (own, _): &(&str, ResourceKind)| {
            name.eq_ignore_ascii_case(own) || name.eq_ignore_ascii_case("all")
        };
        let mut resources = Vec::new();
        for name in &names {
            if !all.iter().any(|tres| is_name_of(name, tres)) {
                let known = all.map(|(own, _)| own).join(", ");
                let message = format!("the TRES {name} is not recorded; use {known}");
                return Err(Failure::new(message));
            }
            resources.extend(all.into_iter().filter(|tres| is_name_of(name, tres)));
        }
        resources.extend(names.is_empty().then_some(all[0]));
        Ok(Self {
            resources,
            names_resources: !names.is_empty(),
            time,
            has_percentage,
        })
    }

    /// Whether an amount has both a time and a percentage, and so needs a wider column.
    pub fn is_wide(&self) -> bool {
        self.time.is_some() && self.has_percentage
    }

    /// The unit in words, such as `Hours/Percentage of Total`.
    pub fn name(&self) -> String {
        let percentage = self.has_percentage.then_some("Percentage of Total");
        let words = self.time.map(|(name, _)| name).into_iter();
        Vec::from_iter(words.chain(percentage)).join("/")
    }

    /// The line of the heading that gives the unit of usage.
    pub fn usage_line(&self) -> String {
        let resource = match self.time {
            None => "",
            Some(_) if self.names_resources => "TRES ",
            Some(_) => "CPU ",
        };
        format!("Usage reported in {resource}{}", self.name())
    }

    /// Formats an amount, which is part of `total`. Both are in resource-seconds.
    pub fn format(&self, amount: f64, total: f64) -> String {
        let percentage = percentage(amount, total);
        match self.time {
            None => percentage,
            Some((_, unit)) if self.has_percentage => format!("{:.0}({percentage})", amount / unit),
            Some((_, unit)) => format!("{:.0}", amount / unit),
        }
    }
}

/// `amount × seconds` of one resource, with memory in MiB.
pub fn seconds(time: &ResourceMillis, kind: ResourceKind) -> f64 {
    time[kind] as f64 / (1000 * kind.scale()) as f64
}

/// Formats `amount` as a percentage of `total`, which may be 0.
pub fn percentage(amount: f64, total: f64) -> String {
    let fraction = if total > 0.0 { amount / total } else { 0.0 };
    format!("{:.2}%", 100.0 * fraction)
}
