//! `doctor`.

use banyan_tests::{Cluster, RunCaptured, SmallDisk, wait_for};
use serde_json::Value;

/// Each finding as `CHECK NODES`, through one node.
#[track_caller]
fn findings(cluster: &Cluster, node: usize) -> Vec<String> {
    let finished = cluster.run_at(node, "doctor --config banyan.toml --json");
    let findings: Vec<Value> = serde_json::from_slice(&finished.stdout).unwrap();
    assert_eq!(finished.status, i32::from(!findings.is_empty()));
    let words = |entry: &Value| {
        [&entry["check"], &entry["nodes"]]
            .map(|field| field.as_str().unwrap())
            .join(" ")
    };
    findings.iter().map(words).collect()
}

#[track_caller]
fn await_finding(cluster: &Cluster, node: usize, finding: &str) {
    wait_for(finding, || {
        findings(cluster, node)
            .into_iter()
            .find(|found| found == finding)
    });
}

#[test]
fn it_follows_an_instance_from_health_to_no_agent() {
    let mut cluster = Cluster::plan(3).fresh().start();
    assert_eq!(cluster.run("doctor").ok(), "Nothing is wrong.\n");
    cluster.write("other.toml", "node_grace = '1h'");
    cluster.run("config apply other.toml").ok();
    assert_eq!(findings(&cluster, 0), ["config n[0-2]"]);
    cluster.run("config apply banyan.toml").ok();
    cluster.shell("mv key kept; banyan keygen key").ok();
    assert_eq!(findings(&cluster, 0), ["key n[0-2]"]);

    cluster.kill(2);
    let listen = cluster.address(2);
    let stranger = cluster
        .banyan_at(
            0,
            &format!("agent --key key --name x --listen {listen} --state-dir x"),
        )
        .start();
    cluster.run("--socket x/agent.sock nodes --wait 1").ok();
    cluster.shell("mv kept key").ok();
    await_finding(&cluster, 0, "node n2");
    assert!(
        cluster
            .run_at(0, "doctor")
            .exits(1)
            .text()
            .contains("has another cluster key")
    );
    drop(stranger);
    cluster.kill(1);
    await_finding(&cluster, 0, "quorum n0");
    await_finding(&cluster, 0, "seed n0");
    cluster.write("banyan.toml", "fanot = 2");
    assert_eq!(findings(&cluster, 1), ["agent ", "config "]);
}

#[test]
fn it_names_a_wrong_clock() {
    let mut cluster = Cluster::plan(2).fresh().prepare();
    cluster.start_agent(0);
    let library = cluster
        .shell("ls /usr/lib/*/faketime/libfaketimeMT.so.1")
        .ok();
    let mut late = cluster.agent_command(1);
    late.env("LD_PRELOAD", library.trim())
        .env("FAKETIME", "-90")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let _late = late.start();
    cluster.await_up(2);
    assert_eq!(findings(&cluster, 0), ["clock n1"]);
}

#[test]
fn state_in_memory_votes_only_while_no_other_can_and_a_full_disk_is_named() {
    let mut cluster = Cluster::plan(4).fresh().prepare();
    let disk = SmallDisk::new(&cluster, 1, 64);
    (0..3).for_each(|node| cluster.start_agent(node));
    cluster.await_up(3);
    assert_eq!(cluster.voters(), [0, 1, 2]);
    await_finding(&cluster, 0, "disk n1");
    cluster.start_agent(3);
    cluster.await_voters(&[0, 2, 3]);
    wait_for("nothing to be wrong", || {
        findings(&cluster, 0).is_empty().then_some(())
    });
    disk.fill();
    assert!(
        cluster
            .run("doctor")
            .exits(1)
            .text()
            .contains("nearly full")
    );
}
