//! Instances inside jobs, and under other launchers.

mod allocations;
mod growth;
mod launchers;
mod scripts;
mod slurm_variables;
mod steps;

use banyan_tests::{Cluster, wait_until};

/// Says `ready`, and waits until the file `go` exists.
const GATE: &str = "echo ready; until [ -e go ]; do sleep 0.02; done";

/// Submits `lines` as a script of `sh`.
#[track_caller]
fn batch(cluster: &Cluster, options: &str, lines: &str) -> u64 {
    cluster.write("job.sh", format!("#!/bin/sh\n{lines}\n"));
    let id = cluster.run(&format!("batch {options} job.sh")).ok();
    id.trim_end().parse().unwrap()
}

fn output(cluster: &Cluster, id: u64) -> String {
    cluster.read(&format!("banyan-{id}.out"))
}

#[track_caller]
fn await_output(cluster: &Cluster, id: u64, needle: &str, count: usize) {
    wait_until(needle, || {
        output(cluster, id).matches(needle).count() >= count
    });
}

/// Waits for a job to end with that status, and gives its output.
#[track_caller]
fn ended(cluster: &Cluster, id: u64, status: i32) -> String {
    let waited = cluster.run(&format!("wait {id}"));
    assert_eq!(
        waited.status,
        status,
        "{}{}",
        waited.stderr,
        output(cluster, id)
    );
    output(cluster, id)
}

fn sorted(text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines.join(",")
}

/// Waits until no process of an inner instance is left.
#[track_caller]
fn await_no_subinstance(cluster: &Cluster) {
    wait_until("the inner instances to go", || {
        !cluster
            .processes()
            .iter()
            .any(|(_, line)| line.contains(" --launched ") || line.contains("sleep 600"))
    });
}
