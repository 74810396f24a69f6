//! Tests of real agents that take minutes. `scripts/test-long` runs them.

mod client;
mod faults;
mod jobs;
mod keys;
mod soak;
mod upgrade;
mod workflows;
mod workload;

use banyan_tests::{Cluster, wait_until};

/// Waits until the instance lists the node's present agent as up.
#[track_caller]
fn await_return(cluster: &Cluster, node: usize) {
    cluster.await_socket(node);
    wait_until(&format!("n{node} to return"), || {
        let entry = cluster.node(node);
        entry["pid"] == cluster.pid(node) && entry["state"] == "up"
    });
}
