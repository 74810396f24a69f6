//! Accounts, QOS, limits and fair share, as an administrator sets them up and users meet them.

mod commands;
mod fair_share;
mod limits;
mod rights;

use banyan_tests::{Cluster, TestUser, wait_until};
use serde_json::Value;

const ADA: TestUser = TestUser { uid: 61001 };
const BOB: TestUser = TestUser { uid: 61002 };
const EVE: TestUser = TestUser { uid: 61003 };

/// One node of four cores, on which [`ADA`] is a member of `physics` and [`BOB`] of `biology`.
fn with_accounts(config: &str) -> Option<Cluster> {
    let plan = Cluster::plan(1).cores(4).fresh().config(config);
    let cluster = plan.start_for_users()?;
    run_all(
        &cluster,
        &[
            "account add physics,biology",
            "account add physics -u 61001",
            "account add biology -u 61002",
        ],
    );
    Some(cluster)
}

#[track_caller]
fn run_all(cluster: &Cluster, commands: &[&str]) {
    for command in commands {
        cluster.run(command).ok();
    }
}

#[track_caller]
fn submit(cluster: &Cluster, user: TestUser, arguments: &str) -> u64 {
    let id = user.run(cluster, &format!("submit {arguments}")).ok();
    id.trim_end().parse().unwrap()
}

/// Waits until the job is pending for a reason that contains `needle`.
#[track_caller]
fn await_reason(cluster: &Cluster, id: u64, needle: &str) {
    wait_until(needle, || {
        let job = cluster.job(id);
        job["state"] == "pending"
            && job["reason"]
                .as_str()
                .is_some_and(|text| text.contains(needle))
    });
}

/// The JSON of an account, or of a member if `arguments` has `-u`.
#[track_caller]
fn association(cluster: &Cluster, arguments: &str) -> Value {
    cluster
        .run(&format!("account show {arguments} --json"))
        .json()
}

/// The lines of `text`, with one space between words.
fn squeezed(text: &str) -> Vec<String> {
    let squeeze = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    text.lines().map(squeeze).collect()
}
