//! The parts of a site's [`Rules`](crate::Rules) that concern accounts, billing and priority. They exist from
//! cluster version 2 on.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::amounts::MAX_AMOUNT;
use crate::{JobSize, ResourceKind};

const WEEK: Duration = Duration::from_secs(7 * 86_400);

/// The weights of the factors of a job's priority, and how fair share is kept up to date.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PriorityRules {
    /// The points for waiting `max_age`, or without a `max_age` for each 7 days. If unset, a job gets one
    /// point for each minute.
    pub age: Option<u32>,
    /// A job gets no more points for its age once it has waited this long.
    pub max_age: Option<Duration>,
    /// The points of the user who ranks first in fair share.
    pub fair_share: u32,
    /// The points of the QOS with the highest priority. Any other gets a proportional part. If unset, a QOS's
    /// priority counts as it is.
    pub qos: Option<u32>,
    /// Like `qos`, for partitions.
    pub partition: Option<u32>,
    /// The points that each unit of a job's `nice` costs.
    pub nice: u32,
    /// After this time, usage counts half in fair share. `None` means that usage never decays.
    pub half_life: Option<Duration>,
    /// How often fair share is brought up to date.
    pub interval: Duration,
}

impl Default for PriorityRules {
    fn default() -> Self {
        Self {
            age: None,
            max_age: None,
            fair_share: 100_000,
            qos: None,
            partition: None,
            nice: 1,
            half_life: Some(WEEK),
            interval: Duration::from_secs(30),
        }
    }
}

impl PriorityRules {
    /// The points that a job gets for each minute of its age.
    pub fn points_per_minute(&self) -> f64 {
        let minutes = self.max_age.unwrap_or(WEEK).as_secs_f64() / 60.0;
        self.age.map_or(1.0, |points| f64::from(points) / minutes)
    }

    /// Refuses values that the queue's order cannot express. The messages use the keys of the configuration.
    pub fn check(&self) -> Result<(), String> {
        let second = Duration::from_secs(1);
        let fault = if (self.max_age.iter().chain(&self.half_life)).any(|&time| time < second) {
            "max_age and half_life are at least 1s"
        } else if self.points_per_minute() > 1e6 {
            "age_priority gives a job at most 1000000 points in a minute"
        } else if self.nice > 100 {
            "nice_priority is at most 100"
        } else if !(second..=60 * second).contains(&self.interval) {
            "fair_share_interval is from 1s to 1m"
        } else {
            return Ok(());
        };
        Err(fault.into())
    }
}

/// Who may use a partition, and what its jobs cost.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionAccounting {
    /// A QOS whose limits hold for all of the partition's jobs, before the limits of their own QOS.
    pub qos: Option<String>,
    /// The accounts that may use the partition. Naming an account also names those below it.
    pub accounts: AccessList,
    /// The QOS that may use the partition.
    pub job_qos: AccessList,
    /// If not empty, only root and the members of these groups may submit jobs.
    pub groups: Vec<Group>,
    /// How the partition's jobs are billed.
    pub billing: BillingWeights,
}

/// Which names are let in.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AccessList {
    /// If not empty, only these are let in.
    pub allowed: Vec<String>,
    /// These are kept out, even if they are allowed.
    pub denied: Vec<String>,
}

impl AccessList {
    /// Whether something that goes by all of these `names` is let in.
    pub(crate) fn admits<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> bool {
        let is_in = |list: &[String]| {
            (list.iter()).any(|listed| names.clone().any(|name| name.eq_ignore_ascii_case(listed)))
        };
        (self.allowed.is_empty() || is_in(&self.allowed)) && !is_in(&self.denied)
    }
}

/// A Unix group that the settings name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The name or number, as the configuration has it.
    pub name: String,
    /// The group's id on the node that read the configuration. A group that was unknown there has no members.
    pub gid: Option<u32>,
}

/// How much each resource adds to a job's billing, on which fair share is based.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BillingWeights {
    /// The billing of one CPU.
    pub cpu: f64,
    /// The billing of one GiB of memory.
    pub memory: f64,
    /// The billing of one GPU.
    pub gpu: f64,
    /// Whether only the largest of the three terms counts, and not their sum.
    pub takes_largest: bool,
}

impl Default for BillingWeights {
    fn default() -> Self {
        Self {
            cpu: 1.0,
            memory: 0.0,
            gpu: 0.0,
            takes_largest: false,
        }
    }
}

impl BillingWeights {
    /// The largest weight.
    pub const MAX: f64 = 1e6;

    /// Refuses weights that are negative, too large or not numbers.
    pub fn check(&self) -> Result<(), String> {
        let is_valid = |weight: &f64| (0.0..=Self::MAX).contains(weight);
        match [self.cpu, self.memory, self.gpu].iter().all(is_valid) {
            true => Ok(()),
            false => Err(format!("a billing weight is from 0 to {}", Self::MAX)),
        }
    }

    /// The size with its billing set.
    pub fn bill(&self, mut size: JobSize) -> JobSize {
        let amount = |kind| size.total[kind] as f64;
        let terms = [
            self.cpu * amount(ResourceKind::Cpus),
            self.memory * amount(ResourceKind::Memory) / 1024.0,
            self.gpu * amount(ResourceKind::Gpus),
        ];
        let billing = match self.takes_largest {
            true => terms.into_iter().fold(0.0, f64::max),
            false => terms.into_iter().sum(),
        };
        let scaled = billing * ResourceKind::Billing.scale() as f64;
        size.total[ResourceKind::Billing] = (scaled.round() as u64).min(MAX_AMOUNT);
        size
    }
}
