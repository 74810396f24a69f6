//! `sreport`: reports of usage, in Slurm's layouts.

mod cluster_reports;
mod conditions;
mod job_sizes;
mod layout;
mod units;

use std::ffi::OsString;

use self::conditions::Conditions;
use super::syntax::Support::{Accepted, Does};
use super::syntax::{Syntax, begins, complain};
use crate::failure::{Failure, Outcome};

#[rustfmt::skip]
const SYNTAX: Syntax = Syntax {
    name: "sreport",
    operands: "TYPE REPORT [CONDITION...]

  cluster Utilization | AccountUtilizationByUser | UserUtilizationByAccount
          | UserUtilizationByWCKey | WCKeyUtilizationByUser
  job     SizesByAccount | SizesByAccountAndWcKey | SizesByWCKey
  user    TopUsage

Conditions: Start= End= Format= Accounts= Users= Wckeys= Partitions= Tree Group
            TopCount= Grouping= FlatView AcctAsParent PrintJobCount",
    options: &[
        ("all_clusters", 'a', "", Accepted),
        ("clusters|cluster=LIST", 'M', "SREPORT_CLUSTER", Does("The clusters: banyan, or its children")),
        ("federation", ' ', "", Accepted),
        ("help", 'h', "", Does("Print this help")),
        ("local", ' ', "", Accepted),
        ("noheader", 'n', "", Does("Print no header")),
        ("parsable", 'p', "", Does("End each value with |")),
        ("parsable2", 'P', "", Does("Separate the values with |")),
        ("quiet", 'Q', "", Accepted),
        ("time=UNIT", 't', "", Does("Seconds, Minutes, Hours, Percent, SecPer, MinPer or HourPer")),
        ("tres=LIST", 'T', "SREPORT_TRES", Does("Any of cpu, mem, node, billing and gres/gpu, or ALL")),
    ],
};

/// The reports.
#[derive(Clone, Copy, PartialEq)]
enum Report {
    Utilization,
    AccountsByUser,
    UsersByAccount,
    UsersByWckey,
    WckeysByUser,
    TopUsers,
    SizesByAccount,
    SizesByWckey,
    SizesByAccountAndWckey,
}

/// Each report with its type and its name. A shortened name means the first that it begins.
const REPORTS: [(&str, &str, Report); 9] = [
    (
        "cluster",
        "AccountUtilizationByUser",
        Report::AccountsByUser,
    ),
    ("cluster", "Utilization", Report::Utilization),
    (
        "cluster",
        "UserUtilizationByAccount",
        Report::UsersByAccount,
    ),
    ("cluster", "UserUtilizationByWckey", Report::UsersByWckey),
    ("cluster", "WCKeyUtilizationByUser", Report::WckeysByUser),
    ("job", "SizesByAccount", Report::SizesByAccount),
    (
        "job",
        "SizesByAccountAndWcKey",
        Report::SizesByAccountAndWckey,
    ),
    ("job", "SizesByWcKey", Report::SizesByWckey),
    ("user", "TopUsage", Report::TopUsers),
];

/// Runs `sreport`.
pub fn sreport(words: Vec<OsString>) -> Outcome {
    SYNTAX.run(words, async |options, cluster| {
        let (report, words) = find_report(&options.operands)?;
        let conditions = Conditions::new(report, words, &options)?;
        let layout = match report {
            Report::Utilization => cluster_reports::utilization(&cluster, &conditions).await?,
            Report::SizesByAccount | Report::SizesByWckey | Report::SizesByAccountAndWckey => {
                job_sizes::job_sizes(&cluster, &conditions).await?
            }
            _ => cluster_reports::users(&cluster, &conditions).await?,
        };
        layout.print(&options)
    })
}

/// The report that the first two words name, and the other words.
fn find_report(words: &[String]) -> Outcome<(Report, &[String])> {
    let Some((kind, words)) = words.split_first() else {
        return Err(Failure::new(
            "there is no interactive mode; name a report, as in `sreport cluster utilization`",
        ));
    };
    let reports = (REPORTS.iter()).filter(|(name, ..)| abbreviates(kind, name));
    if abbreviates(kind, "reservation") {
        return Err(Failure::new(
            "there are no reports of reservations; `sacct -o Reservation` gives that of each job",
        ));
    } else if reports.clone().next().is_none() {
        return Err(complain(&format!("invalid keyword: {kind}")));
    }
    let too_few = || complain(&format!("too few arguments for keyword:{kind}"));
    let (given, words) = words.split_first().ok_or_else(too_few)?;
    match (reports.clone()).find(|(_, name, _)| abbreviates(given, name)) {
        Some(&(.., report)) => Ok((report, words)),
        None => {
            let names = Vec::from_iter(reports.map(|&(_, name, _)| name)).join(", ");
            Err(complain(&format!("Not valid report {given}; use {names}")))
        }
    }
}

/// Like [`begins`], but an empty word means nothing.
fn abbreviates(given: &str, name: &str) -> bool {
    !given.is_empty() && begins(name, given)
}
