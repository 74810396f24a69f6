//! The key-value store, and the steps that its tests share.

mod backup;
mod client;
mod commands;
mod crashes;
mod damage;
mod full_disks;
mod linearizable;
mod space;
mod syncs;
mod trace;
mod transactions;
mod watches;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use banyan_api::Client;
use banyan_api::kvs::Kvs;
use banyan_tests::{Cluster, Finished, RunCaptured, wait_until};
use serde_json::Value;

const MIB: usize = 1 << 20;

/// Starts all agents, and waits until they are up and the council is whole.
#[track_caller]
fn start_all(cluster: &mut Cluster) {
    (0..cluster.size()).for_each(|node| cluster.start_agent(node));
    cluster.await_up(cluster.size());
    wait_until("a whole council", || {
        cluster.voters().len() == if cluster.size() < 3 { 1 } else { 3 }
    });
}

#[track_caller]
fn start_cluster(mut cluster: Cluster) -> Cluster {
    start_all(&mut cluster);
    cluster
}

#[track_caller]
fn up(nodes: usize) -> Cluster {
    start_cluster(Cluster::plan(nodes).fresh().prepare())
}

/// Kills all agents at once and starts them again, with nothing in their caches.
#[track_caller]
fn restart_all(cluster: &mut Cluster) {
    cluster.crash(&cluster.nodes_except(&[]));
    start_all(cluster);
}

/// Bytes that share no chunk with those of another seed.
fn seeded_bytes(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn try_put(cluster: &Cluster, key: &str, value: &[u8]) -> Finished {
    cluster.write("value", value);
    cluster.run(&format!("kvs put {key} --file value"))
}

#[track_caller]
fn put(cluster: &Cluster, key: &str, value: &[u8]) {
    assert_eq!(try_put(cluster, key, value).ok(), "");
}

#[track_caller]
fn assert_value(cluster: &Cluster, node: usize, key: &str, value: &[u8]) {
    let found = cluster.run_at(node, &format!("kvs get {key}")).exits(0);
    assert!(found.stdout == value, "n{node} gave other bytes for {key}");
}

fn txn(cluster: &Cluster, script: impl AsRef<[u8]>) -> Finished {
    cluster.write("script", script);
    let script = File::open(cluster.path("script")).unwrap();
    cluster.banyan("kvs txn").stdin(script).run()
}

/// Gives the keys in order.
#[track_caller]
fn put_many(cluster: &Cluster, prefix: &str, count: usize) -> Vec<String> {
    let keys = Vec::from_iter((0..count).map(|number| format!("{prefix}{number:05}")));
    for keys in keys.chunks(5000) {
        let lines = keys.iter().map(|key| format!("put {key} '{key} value'\n"));
        txn(cluster, String::from_iter(lines)).ok();
    }
    keys
}

/// Equal for equal keys and values.
#[track_caller]
fn merkle_root(cluster: &Cluster) -> Value {
    cluster.run("kvs status --json").json()["root"].take()
}

/// One number of each voter's report.
#[track_caller]
fn column(reports: &[Value], field: &str) -> Vec<usize> {
    let number = |report: &Value| report[field].as_u64().unwrap() as usize;
    reports.iter().map(number).collect()
}

/// Asserts that no voter lacks a blob or has a damaged one.
#[track_caller]
fn assert_blobs_intact(cluster: &Cluster) {
    let reports = cluster.list("kvs check");
    for field in ["damaged", "fetched", "lost"] {
        assert_eq!(
            column(&reports, field).iter().max(),
            Some(&0),
            "{reports:?}"
        );
    }
}

/// The files under a directory that an agent may be changing.
fn files_in(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let files = entries.flat_map(|entry| match entry.path() {
        path if path.is_dir() => files_in(&path),
        path => vec![path],
    });
    files.collect()
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(future)
}

/// Runs a story with a Rust client of one node's agent.
fn with_client<T>(cluster: &Cluster, node: usize, story: impl AsyncFnOnce(&mut Kvs) -> T) -> T {
    block_on(story(&mut Kvs::new(Client::new(cluster.socket(node)))))
}

/// Raises a flag when it is dropped, so that a failed test does not wait for its threads for ever.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}
