//! Agents that die, and voters that take their place, while writes go on.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use banyan_api::Client;
use banyan_api::kvs::Kvs;
use banyan_tests::{Cluster, wait_until};

use super::{
    MIB, SetOnDrop, assert_blobs_intact, assert_value, block_on, put, put_many, restart_all,
    seeded_bytes, up, with_client,
};

/// In the index, in sled, in a file, and in several.
fn value(number: usize) -> Vec<u8> {
    let sizes = [10, 1000, 10, 4000, 10, 20_000, 10, 300_000];
    seeded_bytes(number as u64, sizes[number % sizes.len()])
}

/// Stores the keys 0, 1, … through `node` during `story`, and gives how many were acknowledged.
/// `story` gets a function that waits for a given number of further writes.
fn write_during(
    cluster: &mut Cluster,
    node: usize,
    story: impl FnOnce(&mut Cluster, &dyn Fn(usize)),
) -> usize {
    let (count, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let socket = cluster.socket(node);
    let write = async || {
        let mut kvs = Kvs::new(Client::new(socket));
        while !is_over.load(SeqCst) {
            let number = count.load(SeqCst);
            kvs.put(&number.to_string(), value(number)).await.unwrap();
            count.fetch_add(1, SeqCst);
        }
    };
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| block_on(write()));
        story(cluster, &|more| {
            let goal = count.load(SeqCst) + more;
            wait_until("more writes", || count.load(SeqCst) >= goal);
        });
    });
    count.into_inner()
}

fn assert_written(cluster: &Cluster, node: usize, count: usize) {
    with_client(cluster, node, async |kvs| {
        for number in 0..count {
            let found = kvs.get(&number.to_string()).await.unwrap();
            assert!(found == Some(value(number).into()), "key {number}");
        }
    });
}

#[test]
fn every_acknowledged_write_outlives_the_death_of_all_agents_at_once() {
    let mut cluster = up(3);
    let count = write_during(&mut cluster, 0, |cluster, await_writes| {
        // Each time at another point of a checkpoint.
        for writes in [0, 1, 3] {
            await_writes(30);
            let collection = cluster.spawn("kvs gc");
            await_writes(writes);
            restart_all(cluster);
            collection.finish();
        }
    });
    assert_blobs_intact(&cluster);
    assert_written(&cluster, 1, count);
}

#[test]
fn a_new_voter_catches_up_during_writes_and_then_serves_all_alone() {
    let mut cluster = up(4);
    let (voters, leader) = (cluster.voters(), cluster.leader());
    let replacement = cluster.nodes_except(&voters)[0];
    let lost = cluster.nodes_except(&[leader, replacement])[0];
    let keys = put_many(&cluster, "key/", 3000);
    put(&cluster, "large", &seeded_bytes(1, 5 * MIB));
    let job = cluster.submit("--wait seq 50000");
    cluster.run("kvs gc").ok();

    let count = write_during(&mut cluster, leader, |cluster, await_writes| {
        cluster.crash(&[lost]);
        cluster.await_voters(&cluster.nodes_except(&[lost]));
        await_writes(10);
    });
    cluster
        .run(&format!("service move kvs n{replacement}"))
        .ok();
    cluster.crash(&cluster.nodes_except(&[lost, replacement]));
    // Nothing that it has is then in memory only.
    cluster.restart(replacement);
    wait_until("a recovery", || {
        cluster.run_at(replacement, "recover --force").status == 0
    });
    assert_written(&cluster, replacement, count);
    assert_value(&cluster, replacement, "large", &seeded_bytes(1, 5 * MIB));
    assert!(cluster.run("kvs ls key/").ok().lines().eq(&keys));
    assert_eq!(
        cluster.run(&format!("logs {job}")).ok(),
        cluster.shell("seq 50000").ok()
    );
    assert_blobs_intact(&cluster);
}
