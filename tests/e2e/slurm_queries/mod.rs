//! Slurm's commands that list and control jobs, nodes and partitions.

mod control;
mod differential;
mod inside_jobs;
mod tools;

use banyan_tests::{Cluster, ClusterPlan, wait_until};

/// Starts a cluster with Slurm's commands first on its PATH.
fn start(plan: ClusterPlan) -> Cluster {
    let cluster = plan.fresh().start();
    cluster.run("slurm link bin").ok();
    cluster
}

/// Runs a script that must succeed and write nothing to standard error, and gives its output.
#[track_caller]
fn output(cluster: &Cluster, script: &str) -> String {
    let finished = cluster.shell(script);
    assert_eq!(finished.stderr, "", "{script}");
    finished.ok()
}

#[track_caller]
fn await_output(cluster: &Cluster, script: &str, expected: &str) {
    wait_until(&format!("`{script}` to print {expected:?}"), || {
        cluster.shell(script).text() == expected
    });
}

/// Asserts that a script fails with status 1, and that its standard error begins with `message`.
#[track_caller]
fn assert_error(cluster: &Cluster, script: &str, message: &str) {
    let stderr = cluster.shell(script).exits(1).stderr;
    assert!(stderr.starts_with(message), "{script}: {stderr}");
}
