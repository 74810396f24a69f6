//! The reports of the types `cluster` and `user`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use banyan_api::usage::{Grouping, MachineTime, UsageKey, UsageReport, UsageTotals};
use banyan_sched::{ROOT_ACCOUNT, ResourceKind};
use nix::unistd::User;

use super::super::cluster::Cluster;
use super::Report;
use super::conditions::Conditions;
use super::layout::{Column, Layout, choose_columns};
use super::units::{Units, seconds};
use crate::failure::{Failure, Outcome};
use crate::slurm::cluster_name;
use crate::usage::{AccountTree, Groups, Selection};

/// How many users `user topusage` lists by default.
const TOP_COUNT: usize = 10;

fn amount_column(units: &Units, name: &'static str, title: &str) -> Column {
    Column::number(name, title, if units.is_wide() { 17 } else { 8 })
}

/// `cluster utilization`.
pub async fn utilization(cluster: &Cluster, conditions: &Conditions<'_>) -> Outcome<Layout> {
    let (units, period) = (&conditions.units, conditions.period);
    let known = [
        Column::text("cluster", "Cluster", 9),
        Column::number("trescount", "TRES Count", 10),
        Column::text("tresname", "TRES Name", 14),
        amount_column(units, "allocated", "Allocated"),
        amount_column(units, "down", "Down"),
        amount_column(units, "idle", "Idle"),
        amount_column(units, "planned", "Planned"),
        amount_column(units, "planneddown", "PLND Down"),
        amount_column(units, "reported", "Reported"),
        amount_column(units, "reserved", "Reserved"),
    ];
    let tres = if units.names_resources {
        "tresname,"
    } else {
        ""
    };
    let default = format!("cluster,{tres}allocated,down,planneddown,idle,planned,reported");
    let columns = choose_columns(&known, &default, conditions)?;
    let UsageReport { usage: time, lost } = machine_time(cluster, conditions).await?;
    let present = (units.resources.iter()).filter(|&&(_, kind)| time.capacity[kind] > 0);
    let rows = present.map(|&(tres, kind)| {
        let capacity = seconds(&time.capacity, kind);
        let amount = |part| units.format(seconds(part, kind), capacity);
        Vec::from_iter(columns.iter().map(|column| match column.name {
            "cluster" => cluster_name(),
            "trescount" => format!("{:.0}", capacity / 3600.0 / f64::from(period.count())),
            "tresname" => tres.into(),
            "allocated" => amount(&time.allocated),
            "down" => amount(&time.down),
            "idle" => amount(&time.idle),
            "planned" | "reserved" => amount(&time.reserved),
            "planneddown" => amount(&time.maintenance),
            _ => amount(&time.capacity),
        }))
    });
    Ok(Layout {
        heading: vec![conditions.title("Cluster Utilization"), units.usage_line()],
        rows: rows.collect(),
        columns,
        lost,
    })
}

async fn machine_time(
    cluster: &Cluster,
    conditions: &Conditions<'_>,
) -> Outcome<UsageReport<MachineTime>> {
    let period = conditions.period;
    (cluster.call_outermost(async |client| client.machine_time(period).await)).await
}

/// The usage of a user, or the sum of an account or a workload key.
struct Line {
    /// The account or the workload key.
    label: String,
    /// Empty in a sum.
    user: String,
    totals: UsageTotals,
}

/// The reports that list users, each with an account or a workload key.
pub async fn users(cluster: &Cluster, conditions: &Conditions<'_>) -> Outcome<Layout> {
    let (report, units) = (conditions.report, &conditions.units);
    let lacks_capacity = |(_, kind): &&(&str, ResourceKind)| {
        matches!(kind, ResourceKind::Nodes | ResourceKind::Billing)
    };
    if let Some((tres, _)) = units.resources.iter().find(lacks_capacity)
        && units.has_percentage
    {
        return Err(Failure::new(format!(
            "there is no percentage of the TRES {tres}, whose total is not kept; use cpu, mem or gres/gpu"
        )));
    }
    let top_count = (conditions.value("topcount").map(str::parse).transpose())
        .map_err(|_| Failure::new("topcount= takes a number"))?
        .unwrap_or(TOP_COUNT);
    let top_title = format!("Top {top_count} Users");
    let (title, names) = match report {
        Report::AccountsByUser => ("Cluster/Account/User Utilization", "account,login,proper"),
        Report::UsersByAccount => ("Cluster/User/Account Utilization", "login,proper,account"),
        Report::UsersByWckey => ("Cluster/User/WCKey Utilization", "login,proper,wckey"),
        Report::WckeysByUser => ("Cluster/WCKey/User Utilization", "wckey,login,proper"),
        _ => (top_title.as_str(), "login,proper,account"),
    };
    let by_wckey = matches!(report, Report::UsersByWckey | Report::WckeysByUser);
    let columns = user_columns(conditions, names, by_wckey)?;
    let grouping = Grouping {
        user: true,
        account: !by_wckey,
        wckey: by_wckey,
        ..Grouping::default()
    };
    let Selection {
        groups, tree, lost, ..
    } = conditions.usage(cluster, grouping).await?;
    let mut lines = match report {
        Report::AccountsByUser | Report::WckeysByUser => with_sums(&groups, &tree, conditions),
        _ => by_usage(&groups, conditions),
    };
    if report == Report::TopUsers {
        lines.truncate(top_count);
    }
    let capacity = match units.has_percentage {
        true => machine_time(cluster, conditions).await?.usage.capacity,
        false => Default::default(),
    };
    let mut rows = Vec::new();
    for line in &lines {
        for &(tres, kind) in &units.resources {
            let used = seconds(&line.totals.time, kind);
            rows.push(Vec::from_iter(columns.iter().map(
                |column| match column.name {
                    "cluster" => cluster_name(),
                    "login" => line.user.clone(),
                    "proper" => full_name(&line.user).unwrap_or_default(),
                    "tresname" => tres.into(),
                    "used" => units.format(used, seconds(&capacity, kind)),
                    "energy" => units.format(0.0, 0.0),
                    _ => line.label.clone(),
                },
            )));
        }
    }
    Ok(Layout {
        heading: vec![conditions.title(title), units.usage_line()],
        columns,
        rows,
        lost,
    })
}

/// `names` are the default columns between the cluster and the amounts.
fn user_columns(conditions: &Conditions, names: &str, by_wckey: bool) -> Outcome<Vec<Column>> {
    let units = &conditions.units;
    let known = [
        match by_wckey {
            true => Column::text("wckeys", "WCKey", 15),
            false if conditions.has("tree") => Column::text("accounts", "Account", -20),
            false => Column::text("accounts", "Account", 15),
        },
        Column::text("cluster", "Cluster", 9),
        Column::text("login", "Login", 9),
        Column::text("proper", "Proper Name", 15),
        Column::text("tresname", "TRES Name", 14),
        amount_column(units, "used", "Used"),
        amount_column(units, "energy", "Energy"),
    ];
    let amounts = match units.names_resources {
        true => "tresname,used",
        false if by_wckey => "used",
        false => "used,energy",
    };
    choose_columns(&known, &format!("cluster,{names},{amounts}"), conditions)
}

/// The account or the workload key of some jobs, whichever the report is about.
fn label_of(key: &UsageKey, report: Report) -> &str {
    match report {
        Report::UsersByWckey | Report::WckeysByUser => shown_wckey(key),
        _ => shown_account(key),
    }
}

/// Jobs without an account are shown in the root account.
pub fn shown_account(key: &UsageKey) -> &str {
    if key.account.is_empty() {
        ROOT_ACCOUNT
    } else {
        &key.account
    }
}

/// Slurm shows a missing workload key as `*`.
pub fn shown_wckey(key: &UsageKey) -> &str {
    if key.wckey.is_empty() {
        "*"
    } else {
        &key.wckey
    }
}

/// Each account or workload key with its sum, then its users, and then the accounts below it. A report on some
/// users has no sums.
fn with_sums(groups: &Groups, tree: &AccountTree, conditions: &Conditions) -> Vec<Line> {
    let mut sums = BTreeMap::<(Vec<&str>, &str), UsageTotals>::new();
    for (key, &totals) in groups {
        let path = match conditions.report {
            Report::WckeysByUser => vec![shown_wckey(key)],
            _ => conditions.filter.path_to(shown_account(key), tree),
        };
        for length in (1..=path.len()).filter(|_| conditions.filter.users.is_empty()) {
            *sums.entry((path[..length].to_vec(), "")).or_default() += totals;
        }
        *sums.entry((path, key.user.as_str())).or_default() += totals;
    }
    let lines = sums.into_iter().filter_map(|((path, user), totals)| {
        let (name, above) = path.split_last()?;
        let depth = above.len() + usize::from(!user.is_empty());
        let indent = " ".repeat(if conditions.has("tree") { depth } else { 0 });
        Some(Line {
            label: indent + *name,
            user: user.into(),
            totals,
        })
    });
    lines.collect()
}

/// The users, by falling usage of the first resource. With `group`, a user has one line for all accounts.
fn by_usage(groups: &Groups, conditions: &Conditions) -> Vec<Line> {
    let mut sums = BTreeMap::<_, (BTreeSet<&str>, UsageTotals)>::new();
    for (key, &totals) in groups {
        let label = label_of(key, conditions.report);
        let own_line = (!conditions.has("group")).then_some(label);
        let (labels, sum) = sums.entry((&key.user, own_line)).or_default();
        labels.insert(label);
        *sum += totals;
    }
    let lines = sums.into_iter().map(|((user, _), (labels, totals))| Line {
        label: Vec::from_iter(labels).join(", "),
        user: user.clone(),
        totals,
    });
    let (mut lines, (_, kind)) = (Vec::from_iter(lines), conditions.units.resources[0]);
    lines.sort_by_key(|line| Reverse(line.totals.time[kind]));
    lines
}

/// The user's name in this machine's user database.
fn full_name(login: &str) -> Option<String> {
    let user = User::from_name(login).ok()??;
    Some(user.gecos.to_string_lossy().split(',').next()?.to_owned())
}
