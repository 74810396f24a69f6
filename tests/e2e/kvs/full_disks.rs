//! Disks that really are full.

use banyan_tests::{Cluster, RunCaptured, SmallDisk, wait_for, wait_until};

use super::{
    MIB, assert_blobs_intact, assert_value, put, put_many, restart_all, seeded_bytes, start_all,
    start_cluster, try_put,
};

/// The first `small` nodes have small disks.
fn start(nodes: usize, small: usize, mebibytes: u32) -> (Cluster, Vec<SmallDisk>) {
    let cluster = Cluster::plan(nodes).fresh().prepare();
    let disks = Vec::from_iter((0..small).map(|node| SmallDisk::new(&cluster, node, mebibytes)));
    (start_cluster(cluster), disks)
}

/// Stores the keys `fill/0`, `fill/1`, … until one is refused, and gives how many were not.
fn put_until_refused(cluster: &Cluster, size: usize, needles: &[&str]) -> u64 {
    let mut count = 0;
    let refusal = wait_for("a write to fail", || {
        let put = try_put(
            cluster,
            &format!("fill/{count}"),
            &seeded_bytes(count, size),
        );
        count += u64::from(put.status == 0);
        (put.status != 0).then_some(put)
    });
    refusal.fails(1, needles);
    count
}

fn await_writes(cluster: &Cluster) {
    wait_until("writes to resume", || {
        try_put(cluster, "after", &seeded_bytes(1, MIB)).status == 0
    });
}

#[test]
fn a_full_disk_is_named_while_reads_go_on_and_writes_resume_with_room() {
    let (mut cluster, disks) = start(1, 1, 64);
    let sizes = [10, 1000, 50_000, MIB];
    let assert_all_read = |cluster: &Cluster| {
        for size in sizes {
            assert_value(cluster, 0, &size.to_string(), &seeded_bytes(7, size));
        }
        assert_eq!(cluster.run("kvs ls key/").ok().lines().count(), 1000);
    };
    put_many(&cluster, "key/", 1000);
    for size in sizes {
        put(&cluster, &size.to_string(), &seeded_bytes(7, size));
    }
    cluster.run("kvs gc").ok();
    // So that sled is among those who find the disk full.
    (0..30).for_each(|seed| {
        put(
            &cluster,
            &format!("small/{seed}"),
            &seeded_bytes(seed, 4000),
        )
    });

    disks[0].fill_including_reserve();
    cluster.run("kvs gc").fails(1, &["n0", "No space left"]);
    let count = put_until_refused(&cluster, 200_000, &["disk of n0"]);
    assert_all_read(&cluster);

    disks[0].clear();
    await_writes(&cluster);
    cluster.run("kvs gc").ok();
    cluster.restart(0);
    assert_all_read(&cluster);
    for seed in 0..count {
        assert_value(
            &cluster,
            0,
            &format!("fill/{seed}"),
            &seeded_bytes(seed, 200_000),
        );
    }
    assert_blobs_intact(&cluster);
}

#[test]
fn a_store_that_has_filled_its_own_disk_gets_room_by_removing_keys() {
    let (cluster, _disks) = start(1, 1, 128);
    let count = put_until_refused(&cluster, 2 * MIB, &["disk of n0"]);
    let last = count - 1;
    assert_value(
        &cluster,
        0,
        &format!("fill/{last}"),
        &seeded_bytes(last, 2 * MIB),
    );
    wait_until("the removal", || {
        cluster.run("kvs rm -rf fill/").status == 0
    });
    await_writes(&cluster);
    assert_blobs_intact(&cluster);
}

#[test]
fn writes_go_on_past_a_leader_with_a_full_disk_and_stop_with_a_majority() {
    let (cluster, disks) = start(3, 2, 64);
    cluster.run("service move kvs n0").ok();
    // An agent that looked at its disk meanwhile would find it nearly full, which stops all writes.
    let exhaust = |node: usize| {
        cluster.freeze(node);
        disks[node].fill_including_reserve();
        cluster.thaw(node);
    };
    exhaust(0);
    for seed in 0..5 {
        put(&cluster, &seed.to_string(), &seeded_bytes(seed, MIB));
    }
    assert_ne!(cluster.leader(), 0);

    exhaust(1);
    put_until_refused(&cluster, 200_000, &["disk of n[0-1]"]);
    assert_value(&cluster, 0, "4", &seeded_bytes(4, MIB));
    disks.iter().for_each(SmallDisk::clear);
    await_writes(&cluster);
    assert_blobs_intact(&cluster);
}

#[test]
fn on_disks_that_something_else_has_filled_agents_start_and_cancel_and_remove() {
    let (mut cluster, disks) = start(3, 3, 128);
    put_many(&cluster, "key/", 1000);
    (0..4).for_each(|seed| put(&cluster, &format!("large/{seed}"), &seeded_bytes(seed, MIB)));
    let jobs = [(); 2].map(|()| cluster.submit("sleep 1000"));
    cluster.await_job_state(jobs[1], "running");
    cluster.run("kvs gc").ok();
    // The filler takes whatever comes free.
    let fill = || disks.iter().for_each(SmallDisk::fill);

    fill();
    cluster.run(&format!("cancel {}", jobs[0])).ok();
    cluster.await_job_state(jobs[0], "cancelled");
    (0..3).for_each(|node| cluster.kill(node));
    fill();
    start_all(&mut cluster);
    fill();
    cluster.run(&format!("cancel {}", jobs[1])).ok();
    cluster.await_job_state(jobs[1], "cancelled");
    put_until_refused(&cluster, 10, &["nearly full"]);
    cluster.run("kvs rm -r large/").ok();
    cluster.run("kvs gc").ok();
    assert_eq!(cluster.run("kvs ls key/").ok().lines().count(), 1000);

    disks.iter().for_each(SmallDisk::clear);
    await_writes(&cluster);
    assert_blobs_intact(&cluster);
}

#[test]
fn a_running_keeper_keeps_only_the_end_of_a_long_log() {
    let cluster = Cluster::plan(1).fresh().start();
    let path = cluster.state_dir(0).join("keeper.log");
    std::fs::write(&path, "a complaint\n".repeat(200_000) + "the last\n").unwrap();
    let log = wait_for("the log to be cut", || {
        cluster.run("run true").ok();
        Some(std::fs::read_to_string(&path).unwrap()).filter(|log| log.len() < MIB)
    });
    assert!(log.starts_with("a complaint\n") && log.contains("the last\n"));
}

#[test]
fn an_array_that_prints_more_than_the_disks_hold_is_cut_and_leaves_them_usable() {
    let (mut cluster, disks) = start(3, 3, 80);
    let sleeper = cluster.submit("sleep 1000");
    let array = cluster.submit("-a 1-10 sh -c 'head -c 7500000 /dev/urandom | base64 -w 10000'");
    let mut wait = cluster.spawn(&format!("wait {array}"));
    wait_until("the array to end", || {
        assert!(disks.iter().all(|disk| disk.free_bytes() > MIB as u64));
        wait.has_exited()
    });
    wait.finish().ok();
    let last = cluster.run(&format!("logs {array}_10")).exits(0);
    assert!(
        last.stderr.contains("disk was nearly full"),
        "{}",
        last.stderr
    );
    assert!(
        cluster
            .run(&format!("show {array}_10"))
            .ok()
            .contains("output_cut")
    );

    cluster.run("kvs gc").ok();
    restart_all(&mut cluster);
    cluster.run(&format!("cancel {sleeper}")).ok();
    assert_eq!(cluster.run("run echo alive").ok(), "alive\n");
    cluster.run(&format!("logs --delete {array}")).ok();
    cluster.run("kvs gc").ok();
    await_writes(&cluster);
    wait_until("output to be stored again", || {
        let id = cluster.submit("--wait echo stored");
        cluster.run(&format!("logs {id}")).stdout == b"stored\n"
    });
    assert_blobs_intact(&cluster);
}

#[test]
fn an_endless_upload_stops_short_of_filling_the_one_small_disk() {
    let (cluster, disks) = start(3, 1, 64);
    let mut upload = cluster.command("sh");
    let mut upload = upload
        .args(["-c", "banyan kvs put endless - < /dev/urandom"])
        .start();
    wait_until("the upload to fail", || {
        assert!(disks[0].free_bytes() > MIB as u64);
        upload.has_exited()
    });
    let refusal = upload.finish().exits(1).stderr;
    assert!(refusal.contains("disk of n0 is nearly full"), "{refusal}");
    await_writes(&cluster);
}
