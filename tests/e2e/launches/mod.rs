//! Hooks, and jobs whose nodes fail or leave.

mod faults;
mod files;
mod hooks;
mod shrinking;

use banyan_tests::Cluster;

/// A hook that waits until the file `go` exists.
const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.02; done";

fn drained(cluster: &Cluster) -> Vec<usize> {
    cluster.nodes_where("drained", true)
}

/// The events of a job, each as its word and its detail.
fn events(cluster: &Cluster, job: u64) -> Vec<String> {
    let job = cluster.run(&format!("show --json {job}")).json();
    let line = |entry: &serde_json::Value| {
        let [event, detail] = ["event", "detail"].map(|key| entry[key].as_str().unwrap());
        format!("{event} {detail}").trim_end().to_owned()
    };
    job["events"].as_array().unwrap().iter().map(line).collect()
}
