//! Reading the keys that concern priority, billing and who may use a partition.

use std::time::Duration;

use banyan_jobspec::gres;
use banyan_sched::{BillingWeights, PartitionAccounting, PriorityRules, check_account_name};

use super::entry::{ConfigError, Entry, Section};
use super::groups;
use crate::cli;

/// The keys under `[sched]` that [`read_priority`] reads.
pub const PRIORITY_KEYS: [&str; 8] = [
    "age_priority",
    "max_age",
    "fair_share_priority",
    "qos_priority",
    "partition_priority",
    "nice_priority",
    "half_life",
    "fair_share_interval",
];
/// The keys under `[[partition]]` that [`read_partition`] reads.
pub const PARTITION_KEYS: [&str; 10] = [
    "qos",
    "allow_accounts",
    "deny_accounts",
    "allow_qos",
    "deny_qos",
    "allow_groups",
    "cpu_billing",
    "memory_billing",
    "gpu_billing",
    "billing",
];
/// The longest list of accounts, QOS or groups. Each job's admission searches these lists.
const MAX_LISTED: usize = 1024;

/// Reads the [`PRIORITY_KEYS`] of `[sched]`.
pub(super) fn read_priority(section: &Section) -> Result<PriorityRules, ConfigError> {
    let mut rules = PriorityRules::default();
    for entry in &section.entries {
        let points = || entry.number(0..=u32::MAX);
        match entry.key {
            "age_priority" => rules.age = Some(points()?),
            "max_age" => rules.max_age = entry.scalar(parse_period)?,
            "fair_share_priority" => rules.fair_share = points()?,
            "qos_priority" => rules.qos = Some(points()?),
            "partition_priority" => rules.partition = Some(points()?),
            "nice_priority" => rules.nice = points()?,
            "half_life" => rules.half_life = entry.scalar(parse_period)?,
            "fair_share_interval" => rules.interval = entry.scalar(cli::parse_timeout)?,
            _ => continue,
        }
        // The bound on `age_priority` depends on `max_age`, which may come later.
        let without_age = PriorityRules {
            age: None,
            ..rules.clone()
        };
        without_age.check().map_err(|fault| entry.error(fault))?;
    }
    (rules.check()).map_err(|fault| section.error("age_priority", fault))?;
    Ok(rules)
}

fn parse_period(text: &str) -> Result<Option<Duration>, String> {
    match text.eq_ignore_ascii_case("unlimited") {
        true => Ok(None),
        false => cli::parse_timeout(text).map(Some),
    }
}

/// Reads the [`PARTITION_KEYS`] of one `[[partition]]`.
pub(super) fn read_partition(section: &Section) -> Result<PartitionAccounting, ConfigError> {
    let mut new = PartitionAccounting::default();
    // As in Slurm, once any weight is given, those that are not given are 0.
    if (section.entries.iter()).any(|entry| entry.key.ends_with("_billing")) {
        new.billing.cpu = 0.0;
    }
    for entry in &section.entries {
        let allowed = || entry.list(|list| parse_allowed(list, parse_name));
        let denied = || entry.list(|list| parse_list(list, parse_name));
        match entry.key {
            "qos" => new.qos = Some(entry.scalar(parse_name)?),
            "allow_accounts" => new.accounts.allowed = allowed()?,
            "deny_accounts" => new.accounts.denied = denied()?,
            "allow_qos" => new.job_qos.allowed = allowed()?,
            "deny_qos" => new.job_qos.denied = denied()?,
            "allow_groups" => new.groups = entry.list(|list| parse_allowed(list, groups::parse))?,
            "cpu_billing" => new.billing.cpu = weight(entry)?,
            "memory_billing" => new.billing.memory = weight(entry)?,
            "gpu_billing" => new.billing.gpu = weight(entry)?,
            "billing" => {
                let choices = [("sum", false), ("max", true)];
                new.billing.takes_largest =
                    entry.scalar(|text| cli::parse_choice(text, &choices))?
            }
            _ => {}
        }
    }
    Ok(new)
}

fn weight(entry: &Entry) -> Result<f64, ConfigError> {
    entry.decimal(0.0..=BillingWeights::MAX)
}

/// Parses the name of an account or a QOS, which need not exist yet.
pub fn parse_name(name: &str) -> Result<String, String> {
    check_account_name(name).map(str::to_ascii_lowercase)
}

type ParseItem<T> = fn(&str) -> Result<T, String>;

/// Parses a list of those who are let in. As in Slurm, `ALL` means everyone.
fn parse_allowed<T>(list: &str, parse: ParseItem<T>) -> Result<Vec<T>, String> {
    match list {
        "ALL" => Ok(Vec::new()),
        _ if gres::split_list(list).next().is_none() => {
            Err("the list is empty; to let everyone in, write \"ALL\" or leave the key out".into())
        }
        _ => parse_list(list, parse),
    }
}

/// Parses a list of accounts, QOS or groups, which are separated by commas.
pub fn parse_list<T>(list: &str, parse: ParseItem<T>) -> Result<Vec<T>, String> {
    if gres::split_list(list).count() > MAX_LISTED {
        return Err(format!("a list has at most {MAX_LISTED} names"));
    }
    gres::split_list(list).map(parse).collect()
}
