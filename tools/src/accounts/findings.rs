//! The checks of `doctor` that concern accounts, QOS and groups.

use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_api::operations::Finding;
use banyan_node::Settings;
use banyan_sched::{AssociationInfo, DEFAULT_QOS, QosInfo};

use crate::calls;
use crate::failure::Outcome;
use crate::table::abbreviate;

/// Finds the settings, QOS and limits that do not have the effect that they seem to have.
pub async fn findings(client: &mut Client) -> Outcome<Vec<Finding>> {
    let settings = client.settings().await?;
    let mut findings = Vec::from_iter(unresolved_groups(&settings));
    let Some(qos) = calls::default_at_version_1(client.qos().await.map(Some))? else {
        return Ok(findings);
    };
    let associations = client.associations().await?;
    let mut problems = undefined_names(&settings, &associations, &qos);
    if !client.has_accounts().await? {
        problems.extend(rules_without_accounts(&settings, &associations, &qos));
    }
    findings.extend((problems.iter()).map(|problem| Finding::new("accounts", "", problem)));
    Ok(findings)
}

fn unresolved_groups(settings: &Settings) -> Option<Finding> {
    let groups = settings.groups().filter(|group| group.gid.is_none());
    let names = BTreeSet::from_iter(groups.map(|group| &group.name));
    let problem = format!(
        "the node that founded the instance did not find the group {}, which therefore has no members; run `banyan config apply` on a node that knows it",
        abbreviate(&Vec::from_iter(names))?
    );
    Some(Finding::new("config", "", problem))
}

fn undefined_names(
    settings: &Settings,
    associations: &[AssociationInfo],
    qos: &[QosInfo],
) -> Vec<String> {
    let accounts = BTreeSet::from_iter(associations.iter().map(|row| &row.account));
    let qos = BTreeSet::from_iter(qos.iter().map(|qos| &qos.name));
    let mut problems = Vec::new();
    for partition in &settings.rules.partitions {
        let rules = &partition.accounting;
        for (relation, names, defined, command) in [
            ("carries the QOS", rules.qos.as_slice(), &qos, "qos"),
            ("allows the QOS", &rules.job_qos.allowed, &qos, "qos"),
            ("denies the QOS", &rules.job_qos.denied, &qos, "qos"),
            (
                "allows the account",
                &rules.accounts.allowed,
                &accounts,
                "account",
            ),
            (
                "denies the account",
                &rules.accounts.denied,
                &accounts,
                "account",
            ),
        ] {
            let undefined =
                (names.iter()).filter(|name| !defined.contains(&name.to_ascii_lowercase()));
            problems.extend(abbreviate(&Vec::from_iter(undefined)).map(|names| {
                format!(
                    "partition {:?} {relation} {names}, which is not defined; use `banyan {command} add`, or change the configuration",
                    partition.name
                )
            }));
        }
    }
    problems
}

fn rules_without_accounts(
    settings: &Settings,
    associations: &[AssociationInfo],
    qos: &[QosInfo],
) -> Vec<String> {
    let has_rules = associations.iter().any(|row| row.limits.iter().len() > 0)
        || (qos.iter()).any(|qos| qos.name != DEFAULT_QOS || qos.limits.iter().len() > 0);
    let idle = has_rules.then(|| "QOS or limits are defined, but do not hold".to_owned());
    let closed = settings.rules.partitions.iter().filter_map(|partition| {
        let rules = &partition.accounting;
        (!rules.accounts.allowed.is_empty() || !rules.job_qos.allowed.is_empty())
            .then(|| format!("partition {:?} refuses every job", partition.name))
    });
    let problems = idle.into_iter().chain(closed);
    Vec::from_iter(problems.map(|problem| {
        format!("{problem}, because there is no account; add one with `banyan account add`")
    }))
}
