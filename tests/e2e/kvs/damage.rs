//! Blobs that are damaged or lost on disk.

use std::fs;
use std::path::PathBuf;

use banyan_tests::Cluster;
use serde_json::{Value, json};

use super::{
    assert_blobs_intact, assert_value, column, files_in, merkle_root, put, put_many, restart_all,
    seeded_bytes, up,
};

/// Where a value of one chunk lies, if it is too large for sled.
fn file_of(cluster: &Cluster, node: usize, value: &[u8]) -> PathBuf {
    (cluster.state_dir(node)).join(format!("blobs/large/{}", blake3::hash(value)))
}

fn check(cluster: &Cluster, node: usize) -> Value {
    let mut reports = cluster.list("kvs check").into_iter();
    reports
        .find(|entry| entry["node"] == format!("n{node}"))
        .unwrap()
}

#[test]
fn a_damaged_or_deleted_file_is_named_and_fetched_again() {
    let mut cluster = up(3);
    let values = [1, 2, 3, 4].map(|seed| seeded_bytes(seed, 50_000));
    let [read, cut, deleted, other] = &values;
    let name = |value| blake3::hash(value).to_string();
    for (key, value) in values.iter().enumerate() {
        put(&cluster, &key.to_string(), value);
    }
    cluster.run("kvs gc").ok();
    restart_all(&mut cluster);
    let leader = cluster.leader();
    let file = |value| file_of(&cluster, leader, value);

    fs::write(file(read), other).unwrap();
    assert_value(&cluster, leader, "0", read);
    assert!(
        cluster
            .log(leader)
            .contains(&format!("{} is damaged", name(read)))
    );

    fs::write(file(cut), &cut[..100]).unwrap();
    fs::remove_file(file(deleted)).unwrap();
    let report = check(&cluster, leader);
    assert_eq!(
        json!([report["damaged_blobs"], report["fetched"], report["lost"]]),
        json!([[name(cut)], 2, 0])
    );
    for value in &values {
        assert!(fs::read(file(value)).unwrap() == *value);
    }
    assert_blobs_intact(&cluster);
}

#[test]
fn a_damaged_database_of_small_blobs_is_rebuilt_from_the_other_voters() {
    let mut cluster = up(3);
    put_many(&cluster, "key/", 500);
    (0..20).for_each(|seed| put(&cluster, &seed.to_string(), &seeded_bytes(seed, 3000)));
    let dump = cluster.run("kvs dump -").exits(0).stdout;
    let victim = cluster.nodes_except(&[cluster.leader()])[0];
    let small = cluster.state_dir(victim).join("blobs/small");
    let corruptions: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.fill(0x55),
        |bytes| bytes.truncate(bytes.len() / 100),
        |bytes| {
            bytes
                .iter_mut()
                .skip(5000)
                .step_by(5000)
                .for_each(|byte| *byte ^= 1)
        },
    ];
    for corrupt in corruptions {
        cluster.run("kvs gc").ok();
        cluster.kill(victim);
        for file in files_in(&small) {
            let mut bytes = fs::read(&file).unwrap();
            corrupt(&mut bytes);
            fs::write(file, bytes).unwrap();
        }
        let logged = cluster.log(victim).len();
        cluster.start_agent(victim);
        cluster.await_socket(victim);
        assert!(cluster.run_at(victim, "kvs dump -").exits(0).stdout == dump);
        cluster.await_up(3);
        assert_eq!(check(&cluster, victim)["lost"], 0);
        assert_blobs_intact(&cluster);
        let log = &cluster.log(victim)[logged..];
        assert!(
            log.contains("damaged") || log.contains("lacks the blob"),
            "{log}"
        );
    }
}

#[test]
fn a_blob_that_every_voter_has_lost_is_an_error_until_it_is_stored_again() {
    let mut cluster = up(4);
    let value = seeded_bytes(1, 50_000);
    let name = blake3::hash(&value).to_string();
    put(&cluster, "lost", &value);
    put(&cluster, "other", &seeded_bytes(2, 50_000));
    let whole = merkle_root(&cluster);
    cluster.run("kvs gc").ok();
    restart_all(&mut cluster);
    for voter in cluster.voters() {
        fs::write(file_of(&cluster, voter, &value), seeded_bytes(3, 50_000)).unwrap();
    }
    let get = cluster.run_at(3, "kvs get lost");
    assert!(get.stdout.is_empty());
    get.fails(1, &[&name, "kvs check"]);
    cluster.write("backup", "earlier");
    cluster.run("kvs dump backup").fails(1, &[&name]);
    assert_eq!(cluster.read("backup"), "earlier");
    let check = cluster.run("kvs check --json");
    let reports: Vec<Value> = serde_json::from_slice(&check.stdout).unwrap();
    assert_eq!(column(&reports, "lost"), [1; 3]);
    check.fails(1, &[&name, "store them again"]);
    assert_value(&cluster, 3, "other", &seeded_bytes(2, 50_000));

    put(&cluster, "lost", &value);
    assert_value(&cluster, 3, "lost", &value);
    assert_blobs_intact(&cluster);
    assert_eq!(merkle_root(&cluster), whole);
}
