//! Running an instance as a system's: watching it, changing it, and keeping it going.

mod cron;
mod doctor;
mod handbook;
mod maintenance;
mod monitoring;
mod packaging;
mod settings;

use banyan_tests::{Cluster, wait_for};

/// Waits for an event of that kind that names the node, and gives its cause.
#[track_caller]
fn await_event(cluster: &Cluster, kind: &str, node: usize) -> String {
    wait_for(&format!("an event {kind} of n{node}"), || {
        let includes_node = |nodes: &str| {
            banyan_sched::hostlist::expand(nodes)
                .unwrap()
                .contains(&format!("n{node}"))
        };
        let events = cluster.list("events");
        let event = events.iter().rfind(|entry| {
            entry["event"] == kind && includes_node(entry["nodes"].as_str().unwrap())
        })?;
        event["cause"].as_str().map(str::to_owned)
    })
}
