//! Instances that are joined under a parent, each with its own key.

mod calls;
mod faults;
mod jobs;
mod links;

use banyan_tests::{Cluster, wait_until};

fn instance(nodes: usize, cores: u32) -> Cluster {
    Cluster::plan(nodes).cores(cores).fresh().start()
}

/// A parent without cores, and its children `east` and `west` of two nodes each.
fn parent_with_two_children() -> [Cluster; 3] {
    let [parent, east, west] = [instance(1, 0), instance(2, 2), instance(2, 2)];
    parent.accept_child("east", &east);
    parent.accept_child("west", &west);
    [parent, east, west]
}

/// Each is the parent of the next: `n0`, `mid/n0` and `mid/low/n[0-1]`.
fn three_levels() -> [Cluster; 3] {
    let [top, mid, low] = [instance(1, 2), instance(1, 2), instance(2, 2)];
    mid.accept_child("low", &low);
    top.accept_child("mid", &mid);
    [top, mid, low]
}

#[track_caller]
fn await_logs(cluster: &Cluster, id: u64, needle: &str, count: usize) {
    wait_until(needle, || {
        cluster
            .run(&format!("logs {id}"))
            .ok()
            .matches(needle)
            .count()
            == count
    });
}

#[track_caller]
fn await_idle(cluster: &Cluster) {
    wait_until("the jobs to end", || cluster.list("jobs").is_empty());
}
