//! The keys of a partition that say who may use it, and what its jobs cost.

use banyan_sched::{AccessList, BillingWeights, PartitionAccounting};

use super::{Assignment, keyword};
use crate::config::accounting::{parse_list, parse_name};
use crate::config::groups;
use crate::failure::{Failure, Outcome};
use crate::slurm::queries::syntax::split_list;

/// The line of `show partition` with `AllowGroups`, `AllowAccounts` and their kin.
pub fn access_line(accounting: &PartitionAccounting) -> String {
    let groups = AccessList {
        allowed: accounting
            .groups
            .iter()
            .map(|group| group.name.clone())
            .collect(),
        denied: Vec::new(),
    };
    let mut words = Vec::new();
    for (what, list) in [
        ("Groups", &groups),
        ("Accounts", &accounting.accounts),
        ("Qos", &accounting.job_qos),
    ] {
        match (&list.allowed[..], &list.denied[..]) {
            ([], []) => words.push(format!("Allow{what}=ALL")),
            (allowed, denied) => {
                let given = [("Allow", allowed), ("Deny", denied)]
                    .into_iter()
                    .filter(|(_, names)| !names.is_empty());
                words
                    .extend(given.map(|(verb, names)| format!("{verb}{what}={}", names.join(","))));
            }
        }
    }
    words.join(" ")
}

/// The line of `show partition` with the billing weights, unless they are the default.
pub fn billing_line(weights: &BillingWeights) -> Option<String> {
    let items = [
        ("cpu", weights.cpu, ""),
        ("mem", weights.memory, "G"),
        ("gres/gpu", weights.gpu, ""),
    ];
    let items = items
        .into_iter()
        .filter(|&(name, weight, _)| weight != 0.0 || name == "cpu");
    let items = Vec::from_iter(items.map(|(name, weight, unit)| format!("{name}={weight}{unit}")));
    (*weights != BillingWeights::default())
        .then(|| format!("TRESBillingWeights={}", items.join(",")))
}

/// Applies a key of `update PartitionName=`.
pub fn edit(accounting: &mut PartitionAccounting, assignment: &Assignment) -> Outcome {
    #[rustfmt::skip]
    const KEYS: &[(&str, usize)] = &[
        ("AllowAccounts", 6), ("AllowGroups", 6), ("AllowQos", 6), ("DenyAccounts", 5), ("DenyQos", 5), ("QoS", 3),
        ("TRESBillingWeights", 4),
    ];
    let key = keyword(assignment.key, KEYS).ok_or_else(|| assignment.unsupported())?;
    let names = || assignment.parse(|list| parse_list(list, parse_name));
    let is_all = assignment.value.eq_ignore_ascii_case("all");
    match key {
        "AllowAccounts" if is_all => accounting.accounts.allowed.clear(),
        "AllowAccounts" => accounting.accounts.allowed = names()?,
        "AllowGroups" if is_all => accounting.groups.clear(),
        "AllowGroups" => {
            accounting.groups = assignment.parse(|list| parse_list(list, groups::parse))?;
            groups::resolve(&mut accounting.groups, groups::LOOKUP_TIMEOUT).map_err(Failure::new)?
        }
        "AllowQos" if is_all => accounting.job_qos.allowed.clear(),
        "AllowQos" => accounting.job_qos.allowed = names()?,
        "DenyAccounts" => accounting.accounts.denied = names()?,
        "DenyQos" => accounting.job_qos.denied = names()?,
        "QoS" if ["", "N/A"].contains(&assignment.value) => accounting.qos = None,
        "QoS" => accounting.qos = Some(assignment.parse(parse_name)?),
        _ => {
            let takes_largest = accounting.billing.takes_largest;
            accounting.billing = assignment.parse(parse_weights)?;
            accounting.billing.takes_largest = takes_largest;
        }
    }
    Ok(())
}

/// Reads a list such as `CPU=1,Mem=0.25G`. The weight of memory is for one of its unit, by default a MiB.
fn parse_weights(list: &str) -> Result<BillingWeights, String> {
    let mut weights = BillingWeights::default();
    let items = Vec::from_iter(split_list(list.trim_matches('"')).map(str::to_ascii_lowercase));
    if !items.is_empty() {
        weights.cpu = 0.0;
    }
    for item in items {
        let (name, text) = item.split_once('=').unwrap_or((&item, ""));
        let number = text.trim_end_matches(char::is_alphabetic);
        let (weight, factor) = match (name, &text[number.len()..]) {
            ("cpu", "") => (&mut weights.cpu, 1.0),
            ("gres/gpu", "") => (&mut weights.gpu, 1.0),
            ("mem", "" | "m") => (&mut weights.memory, 1024.0),
            ("mem", "g") => (&mut weights.memory, 1.0),
            ("mem", "t") => (&mut weights.memory, 1.0 / 1024.0),
            _ => return Err(format!("{item:?} is not a weight of cpu, mem or gres/gpu")),
        };
        *weight = factor
            * number
                .parse::<f64>()
                .map_err(|_| format!("{item:?} has no number"))?;
    }
    weights.check().map(|()| weights)
}
