//! The limits that an account, a member or a QOS can have, with their names and the text of their values.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ResourceKind, units};

/// The largest value of a limit.
pub const MAX_LIMIT_VALUE: u64 = 1 << 60;

/// Which jobs a limit adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// All jobs of the QOS, or of the association and everything below it.
    Group,
    /// Only for a QOS: its jobs in each account.
    Account,
    /// The jobs of each user.
    User,
    /// Each job.
    Job,
    /// What each job has on any one node.
    Node,
    /// Each job, which must have at least the limit's value.
    Min,
}

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// The jobs that have not ended.
    Submitted,
    /// A job's time limit, in seconds.
    Wall,
    /// What the jobs that have left the queue hold. Memory is in MiB.
    Held(ResourceKind),
    /// `amount × seconds`. For one job this uses its time limit. For several jobs it is a **budget**, which
    /// counts all that they have ever used, and what the running ones may still use.
    Time(ResourceKind),
    /// `amount × seconds` that the running jobs may still use before their time limits.
    RunningTime(ResourceKind),
}

/// A kind of limit. Its name, such as `group_cpus` or `job_wall`, is what `Display` and `FromStr` use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Limit(pub Scope, pub Measure);

impl Scope {
    /// Whether limits of this scope add several jobs up.
    pub(crate) fn is_shared(self) -> bool {
        matches!(self, Self::Group | Self::Account | Self::User)
    }
}

impl Measure {
    /// How many of the units in which use is counted make 1 of a limit's value.
    pub(crate) fn scale(self) -> i128 {
        match self {
            Self::Submitted => 1,
            Self::Wall => 1000,
            Self::Held(kind) => kind.scale().into(),
            Self::Time(kind) | Self::RunningTime(kind) => 1_000_000 * i128::from(kind.scale()),
        }
    }

    /// Reads a limit's value: a duration, a size, a number of minutes or a count. Memory-minutes are
    /// GiB × minutes.
    pub fn parse_value(self, text: &str) -> Result<u64, String> {
        let value = match self {
            Self::Wall => {
                let duration = units::parse_duration(text).map_err(|error| error.to_string())?;
                Some(duration.as_millis().div_ceil(1000) as u64)
            }
            Self::Held(ResourceKind::Memory) => {
                Some(units::parse_mebibytes(text).map_err(|error| error.to_string())?)
            }
            Self::Submitted | Self::Held(_) => text.parse().ok(),
            Self::Time(kind) | Self::RunningTime(kind) => (text.parse().ok())
                .filter(|minutes: &f64| *minutes >= 0.0)
                .map(|minutes| (minutes * value_of_a_minute(kind)).round() as u64),
        };
        (value.filter(|&value| value <= MAX_LIMIT_VALUE))
            .ok_or_else(|| format!("{text:?} is not a number that a limit can have"))
    }

    /// Writes an amount that has the unit of a limit's value, as [`Self::parse_value`] reads it.
    pub fn format_value(self, value: f64) -> String {
        let rounded = |value: f64| ((value * 100.0).round() / 100.0 + 0.0).to_string();
        match self {
            Self::Wall => units::format_duration(Duration::from_millis((value * 1000.0) as u64)),
            Self::Held(ResourceKind::Memory) if value > 0.0 && value % 1024.0 == 0.0 => {
                format!("{}G", value / 1024.0)
            }
            Self::Held(ResourceKind::Memory) => format!("{value}M"),
            Self::Submitted | Self::Held(_) => rounded(value),
            Self::Time(kind) | Self::RunningTime(kind) => rounded(value / value_of_a_minute(kind)),
        }
    }
}

fn value_of_a_minute(kind: ResourceKind) -> f64 {
    match kind {
        ResourceKind::Memory => 60.0 * 1024.0,
        _ => 60.0,
    }
}

impl Limit {
    /// Every limit that an association or a QOS can have, in order.
    pub fn all() -> impl Iterator<Item = Self> {
        use Scope::*;
        let by_kind = [Measure::Held, Measure::Time, Measure::RunningTime];
        let measures = [Measure::Submitted, Measure::Wall].into_iter();
        let measures = measures.chain(by_kind.into_iter().flat_map(|of| ResourceKind::ALL.map(of)));
        let scopes = [Group, Account, User, Job, Node, Min].into_iter();
        (scopes.flat_map(move |scope| measures.clone().map(move |measure| Self(scope, measure))))
            .filter(|limit| limit.is_for_association() || limit.is_for_qos())
    }

    /// Whether an account or a member can have this limit.
    pub fn is_for_association(self) -> bool {
        self.is_meaningful() && self.0 != Scope::Account
    }

    /// Whether a QOS can have this limit. A QOS has a budget only for all its jobs together.
    pub fn is_for_qos(self) -> bool {
        self.is_meaningful() && (self.0 == Scope::Group || !self.is_budget())
    }

    /// Whether this limits all that some jobs ever use.
    pub fn is_budget(self) -> bool {
        self.0.is_shared() && matches!(self.1, Measure::Time(_))
    }

    /// Whether this limits the nodes of several jobs. A node that they share then counts once.
    pub(crate) fn counts_distinct_nodes(self) -> bool {
        self.0.is_shared() && self.1 == Measure::Held(ResourceKind::Nodes)
    }

    fn is_meaningful(self) -> bool {
        use ResourceKind::{Cpus, Gpus, Jobs, Memory};
        match self {
            Self(Scope::Job, Measure::Wall) => true,
            Self(Scope::Job, Measure::Time(kind))
            | Self(Scope::Job | Scope::Min, Measure::Held(kind)) => kind != Jobs,
            Self(Scope::Node, Measure::Held(kind)) => matches!(kind, Cpus | Memory | Gpus),
            Self(scope, measure) => scope.is_shared() && measure != Measure::Wall,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scope = match self.0 {
            Scope::Group => "group",
            Scope::Account => "account",
            Scope::User => "user",
            Scope::Job => "job",
            Scope::Node => "node",
            Scope::Min => "min",
        };
        let names = |kind| match kind {
            ResourceKind::Jobs => ("job", "jobs"),
            ResourceKind::Nodes => ("node", "nodes"),
            ResourceKind::Cpus => ("cpu", "cpus"),
            ResourceKind::Memory => ("memory", "memory"),
            ResourceKind::Gpus => ("gpu", "gpus"),
            ResourceKind::Billing => ("billing", "billing"),
        };
        match self.1 {
            Measure::Submitted => write!(f, "{scope}_submitted"),
            Measure::Wall => write!(f, "{scope}_wall"),
            Measure::Held(kind) => write!(f, "{scope}_{}", names(kind).1),
            Measure::Time(kind) => write!(f, "{scope}_{}_minutes", names(kind).0),
            Measure::RunningTime(kind) => write!(f, "{scope}_running_{}_minutes", names(kind).0),
        }
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        (Self::all().find(|limit| limit.to_string().eq_ignore_ascii_case(name)))
            .ok_or_else(|| format!("there is no limit {name:?}"))
    }
}

/// The limits of one association or QOS, each with its value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits(Vec<(Limit, u64)>);

impl Limits {
    /// The limits and their values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Limit, u64)> + '_ {
        self.0.iter().copied()
    }

    /// The value of a limit, if it is set.
    pub fn get(&self, limit: Limit) -> Option<u64> {
        (self.iter()).find_map(|(other, value)| (other == limit).then_some(value))
    }

    /// Sets a limit, or removes it if `value` is `None`.
    pub fn set(&mut self, limit: Limit, value: Option<u64>) {
        self.0.retain(|&(other, _)| other != limit);
        self.0.extend(value.map(|value| (limit, value)));
        self.0.sort_unstable();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_limit_has_a_name_of_its_own() {
        assert!(Limit::all().all(|limit| limit.to_string().parse() == Ok(limit)));
        assert!("node_jobs".parse::<Limit>().is_err());
    }

    proptest! {
        #[test]
        fn a_value_reads_as_it_is_written(index: prop::sample::Index, count in 1..1_000_000_u64) {
            let Limit(_, measure) = *index.get(&Vec::from_iter(Limit::all()));
            let value = match measure {
                Measure::Time(kind) | Measure::RunningTime(kind) => count * value_of_a_minute(kind) as u64,
                _ => count,
            };
            prop_assert_eq!(measure.parse_value(&measure.format_value(value as f64)), Ok(value));
        }
    }
}
