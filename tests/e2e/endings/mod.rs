//! A job says why it ended, and where its output and memory go meanwhile.

mod following;
mod notices;
mod requeues;
mod usage;

use banyan_tests::{Cluster, wait_until};

/// Queues a batch script with these lines, and returns the job's id.
fn batch(cluster: &Cluster, options: &str, lines: &str) -> u64 {
    cluster.script("job.sh", lines);
    let id = cluster.run(&format!("batch {options} job.sh")).ok();
    id.trim().parse().unwrap()
}

/// Waits until the file has `needle`, and returns its contents.
#[track_caller]
fn await_in_file(cluster: &Cluster, name: &str, needle: &str) -> String {
    wait_until(&format!("{needle:?} in {name}"), || {
        cluster.read(name).contains(needle)
    });
    cluster.read(name)
}

/// The job or step as `show --json` gives it.
fn show(cluster: &Cluster, id: impl std::fmt::Display) -> serde_json::Value {
    cluster.run(&format!("show --json {id}")).json()
}
