//! Slurm's commands that list and control jobs, nodes, partitions and accounts.

mod accounts;
mod control;
mod differential;
mod heterogeneous;
mod ids;
mod inside_jobs;
mod tools;
mod usage;

use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use banyan_tests::{Cluster, ClusterPlan, Finished, RunCaptured, wait_until};

/// A value of `TZ` in which it is about noon. By default `sacct` forgets the ended jobs at midnight.
static NOON_ZONE: LazyLock<String> = LazyLock::new(|| {
    let hour = UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600 % 24;
    format!("LOC{}", hour as i64 - 12)
});

/// Starts a cluster with Slurm's commands first on its PATH.
fn start(plan: ClusterPlan) -> Cluster {
    let cluster = plan.fresh().start();
    cluster.run("slurm link bin").ok();
    cluster
}

#[track_caller]
fn shell(cluster: &Cluster, script: &str) -> Finished {
    cluster
        .command("sh")
        .env("TZ", &*NOON_ZONE)
        .args(["-c", script])
        .run()
}

/// Runs a script that must succeed and write nothing to standard error, and gives its output.
#[track_caller]
fn output(cluster: &Cluster, script: &str) -> String {
    let finished = shell(cluster, script);
    assert_eq!(finished.stderr, "", "{script}");
    finished.ok()
}

#[track_caller]
fn await_output(cluster: &Cluster, script: &str, expected: &str) {
    wait_until(&format!("`{script}` to print {expected:?}"), || {
        shell(cluster, script).text() == expected
    });
}

/// Asserts that a script fails with status 1, and that its standard error begins with `message`.
#[track_caller]
fn assert_error(cluster: &Cluster, script: &str, message: &str) {
    let stderr = shell(cluster, script).exits(1).stderr;
    assert!(stderr.starts_with(message), "{script}: {stderr}");
}
