//! The accounts of a large site: 10,000 users in 1,000 accounts, with limits at every level and on each QOS.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/scheduling/account_edits.rs"]
pub mod edits;

use std::ops::Range;

use banyan_sched::{AccountEdit, QosChange, TermsUpdate};

use self::edits::{account, member, qos, shares, terms};

/// Each division has departments, each department has groups, and each group has labs.
const DIVISIONS: u32 = 5;
const DEPARTMENTS: u32 = 25;
const GROUPS: u32 = 170;
const LABS: u32 = 800;

/// The users, who are all members of labs.
pub const UIDS: Range<u32> = 100_000..110_000;
/// The users who may run only one job at a time. They are the first of [`UIDS`].
pub const LIMITED_UIDS: Range<u32> = 100_000..100_200;
/// The QOS, which everybody may use.
pub const QOS: [&str; 3] = ["normal", "high", "bulk"];

fn with_shares(index: u32, limits: &str) -> TermsUpdate {
    TermsUpdate {
        limits: terms(limits).limits,
        ..shares(1 + index % 7)
    }
}

/// The edits that define the site. The labs are named `lab0`, `lab1` and so on.
pub fn site() -> Vec<AccountEdit> {
    let mut edits =
        Vec::from_iter(QOS.map(|name| qos(name, "job_wall=2d user_cpus=20000 account_cpus=30000")));
    let root = TermsUpdate {
        qos: QOS.map(|name| QosChange::Grant(name.into())).into(),
        ..terms("user_submitted=100000 job_nodes=2000")
    };
    edits.push(account("root", root));
    let levels = [
        ("division", DIVISIONS, "group_cpus=100000 group_nodes=4000"),
        (
            "department",
            DEPARTMENTS,
            "group_cpus=30000 group_jobs=10000",
        ),
        (
            "group",
            GROUPS,
            "group_memory=12000G group_running_cpu_minutes=20000000",
        ),
        ("lab", LABS, "group_cpus=8000 group_cpu_minutes=1000000000"),
    ];
    let mut above = None;
    for (level, count, limits) in levels {
        for index in 0..count {
            let parent = above.map_or("root".into(), |(level, count)| {
                format!("{level}{}", index % count)
            });
            edits.push(account(
                &format!("{parent}/{level}{index}"),
                with_shares(index, limits),
            ));
        }
        above = Some((level, count));
    }
    for uid in UIDS {
        let limits = match LIMITED_UIDS.contains(&uid) {
            true => "user_jobs=1",
            false => "user_jobs=2000",
        };
        edits.push(member(
            uid,
            &format!("lab{}", uid % LABS),
            with_shares(uid, limits),
        ));
    }
    edits
}
