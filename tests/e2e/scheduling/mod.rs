//! What jobs ask for, when they start, and the commands that steer them.

mod control;
mod hook;
mod policies;
mod resources;
mod slurm_options;
mod streams;

use banyan_tests::{Cluster, wait_until};

/// One agent, or several, with this configuration.
fn cluster(nodes: usize, config: &str) -> Cluster {
    Cluster::plan(nodes).fresh().config(config).start()
}

/// Submits a job that runs until it is cancelled, and waits until it does.
#[track_caller]
fn occupy(cluster: &Cluster, options: &str) -> u64 {
    let id = cluster.submit(&format!("{options} sleep 1000"));
    cluster.await_job_state(id, "running");
    id
}

/// Cancels a job, and waits until it has ended.
#[track_caller]
fn cancel_and_wait(cluster: &Cluster, id: u64) {
    cluster.run(&format!("cancel {id}")).ok();
    cluster.run(&format!("wait {id}")).exits(143);
}

/// Waits until a job is pending for a reason with these words.
#[track_caller]
fn await_reason(cluster: &Cluster, id: u64, words: &str) {
    wait_until(&format!("job {id} to wait for {words:?}"), || {
        let job = cluster.job(id);
        assert_eq!(job["state"], "pending", "{job}");
        job["reason"]
            .as_str()
            .is_some_and(|reason| reason.contains(words))
    });
}

/// The ids in a listing such as `jobs --all`.
#[track_caller]
fn ids(cluster: &Cluster, listing: &str) -> Vec<u64> {
    let jobs = cluster.list(listing);
    jobs.iter().map(|job| job["id"].as_u64().unwrap()).collect()
}
