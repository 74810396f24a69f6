//! The reports of the type `job`, which have a column for each range of job sizes.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::usage::{Grouping, UsageKey};

use super::super::cluster::Cluster;
use super::cluster_reports::{shown_account, shown_wckey};
use super::conditions::Conditions;
use super::layout::{Column, Layout, choose_columns};
use super::units::{percentage, seconds};
use super::{Report, abbreviates};
use crate::failure::{Failure, Outcome};
use crate::slurm::cluster_name;
use crate::usage::{AccountTree, Groups, Selection};

/// The sizes at which the second and later columns begin by default.
const DEFAULT_GROUPING: [u64; 4] = [50, 250, 500, 1000];

/// `job sizesbyaccount` and the like.
pub async fn job_sizes(cluster: &Cluster, conditions: &Conditions<'_>) -> Outcome<Layout> {
    let (report, units) = (conditions.report, &conditions.units);
    let [(tres, kind)] = units.resources[..] else {
        return Err(Failure::new("job reports take only one TRES"));
    };
    let (title, label) = match report {
        Report::SizesByWckey => ("Job Sizes by Wckey", Column::text("wckeys", "Wckey", 9)),
        Report::SizesByAccount => ("Job Sizes", Column::text("accounts", "Account", 9)),
        _ => ("Job Sizes", Column::text("accounts", "Account", -20)),
    };
    let default = format!("cluster,{}", label.name);
    let known = [Column::text("cluster", "Cluster", 9), label];
    let mut columns = choose_columns(&known, &default, conditions)?;
    let grouping = Grouping {
        account: report != Report::SizesByWckey,
        wckey: report != Report::SizesByAccount,
        size: true,
        ..Grouping::default()
    };
    let Selection {
        groups, tree, lost, ..
    } = conditions.usage(cluster, grouping).await?;
    let (ranges, counts_jobs) = (
        ranges(&groups, conditions)?,
        conditions.has("printjobcount"),
    );
    let mut lines = BTreeMap::<String, Vec<f64>>::new();
    for (key, totals) in &groups {
        let amounts = lines.entry(line_of(key, &tree, conditions));
        let amounts = amounts.or_insert_with(|| vec![0.0; ranges.len()]);
        amounts[ranges.partition_point(|&(first, _)| first <= key.size) - 1] += match counts_jobs {
            true => totals.attempts as f64,
            false => seconds(&totals.time, kind),
        };
    }
    let total: f64 = lines.values().flatten().sum();
    let rows = Vec::from_iter(lines.iter().map(|(label, amounts)| {
        let sum: f64 = amounts.iter().sum();
        let names = columns.iter().map(|column| match column.name {
            "cluster" => cluster_name(),
            _ => label.clone(),
        });
        let cells = amounts.iter().map(|&amount| match counts_jobs {
            true => amount.to_string(),
            false => units.format(amount, sum),
        });
        Vec::from_iter(names.chain(cells).chain([percentage(sum, total)]))
    }));
    let noun = if units.names_resources {
        "TRES"
    } else {
        "CPUs"
    };
    let width = if units.is_wide() { 20 } else { 13 };
    let column_of =
        |(_, range): &(u64, String)| Column::number("", &format!("{range} {noun}"), width);
    columns.extend(ranges.iter().map(column_of));
    columns.push(Column::number("", "% of cluster", 12));
    let mut heading = vec![conditions.title(title)];
    heading.extend(
        units
            .names_resources
            .then(|| format!("TRES type is {tres}")),
    );
    heading.push(match counts_jobs {
        true => "Units are in number of jobs ran".into(),
        false => format!("Time reported in {}", units.name()),
    });
    Ok(Layout {
        heading,
        columns,
        rows,
        lost,
    })
}

/// The least size of each column in ascending order, with the column's sizes as text. The first column begins
/// at or below every size in `groups`.
fn ranges(groups: &Groups, conditions: &Conditions) -> Outcome<Vec<(u64, String)>> {
    let given = conditions.list("grouping");
    if matches!(&given[..], [word] if abbreviates(word, "individual")) {
        let sizes = BTreeSet::from_iter(groups.keys().map(|key| key.size));
        return Ok(Vec::from_iter(
            sizes.iter().map(|&size| (size, size.to_string())),
        ));
    }
    let mut firsts = BTreeSet::from([0]);
    firsts.extend(DEFAULT_GROUPING.iter().filter(|_| given.is_empty()));
    for word in &given {
        let invalid = |_| Failure::new("grouping= takes numbers of CPUs, or `individual`");
        firsts.insert(word.parse::<u64>().map_err(invalid)?);
    }
    let nexts = firsts.iter().skip(1).map(Some).chain([None]);
    let ranges = firsts.iter().zip(nexts).map(|(&first, next)| match next {
        Some(next) => (first, format!("{first}-{}", next - 1)),
        None => (first, format!(">= {first}")),
    });
    Ok(ranges.collect())
}

/// The label of the line that counts these jobs.
fn line_of(key: &UsageKey, tree: &AccountTree, conditions: &Conditions) -> String {
    let (filter, own) = (&conditions.filter, shown_account(key));
    let path = filter.path_to(own, tree);
    let chosen = path.iter().rposition(|name| filter.names(name));
    let level = chosen.unwrap_or(0) + usize::from(conditions.has("acctasparent"));
    let account = path.get(level).filter(|_| !conditions.has("flatview"));
    let account = account.copied().unwrap_or(own);
    match conditions.report {
        Report::SizesByAccount => account.into(),
        Report::SizesByWckey => shown_wckey(key).into(),
        _ => format!("{account}:{}", shown_wckey(key)),
    }
}
