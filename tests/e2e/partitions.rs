//! Networks that split, or lose packets.

use banyan_tests::{Cluster, CounterTasks, Network, RunCaptured, wait_until};

#[test]
fn a_minority_with_the_old_root_acknowledges_nothing_and_catches_up() {
    let network = Network::default();
    let cluster = Cluster::plan(7)
        .fanout(2)
        .wrapper(network.wrapper())
        .start();
    let plain = cluster.nodes_except(&cluster.voters());
    let (root, inside, outside) = (cluster.leader(), plain[0], plain[1]);
    let counter_tasks = CounterTasks::prepare(&cluster, 7);
    let run = cluster
        .banyan_at(outside, &format!("run -N 7 {}", CounterTasks::COMMAND))
        .start();
    counter_tasks.await_pids(&cluster);
    cluster.run("kvs put key old").ok();

    network.isolate(&cluster, &[root, inside]);
    let mut write = cluster.banyan_at(root, "kvs put late value").start();
    cluster.run_at(outside, "kvs put key new").ok();
    let mut read = cluster.banyan_at(inside, "kvs get key").start();
    wait_until("the minority to be down", || {
        let nodes = cluster.run_at(outside, "nodes --json").json();
        nodes
            .as_array()
            .unwrap()
            .iter()
            .filter(|node| node["state"] == "down")
            .count()
            == 2
    });
    assert!(!write.has_exited() && !read.has_exited());

    network.heal();
    write.finish().ok();
    assert_eq!(read.finish().ok(), "new");
    cluster.await_up(7);
    counter_tasks.stop(&cluster);
    counter_tasks
        .check(&cluster, &run.finish().exits(CounterTasks::STATUS).text())
        .unwrap();
}

#[test]
fn a_voter_that_returns_changes_no_epoch() {
    let network = Network::default();
    let cluster = Cluster::plan(3).wrapper(network.wrapper()).start();
    let leader = cluster.leader();
    let voter = cluster.nodes_except(&[leader])[1];
    let before = cluster.list("services");
    network.isolate(&cluster, &[voter]);
    cluster.await_node_state(voter, "down");
    network.heal();
    cluster.await_up(3);
    assert_eq!(
        cluster.run_at(voter, "services --json").json(),
        serde_json::json!(before)
    );
}

#[test]
fn output_arrives_whole_over_a_lossy_network() {
    let network = Network::default();
    let cluster = Cluster::plan(7)
        .fanout(2)
        .wrapper(network.wrapper())
        .start();
    network.drop_packets(5);
    let output = cluster.run("run -w n6 seq 500000").ok();
    assert!(
        output
            .lines()
            .map(|line| line.parse::<u32>().unwrap())
            .eq(1..=500_000)
    );
    assert_eq!(cluster.run("run -N 7 echo hi").ok(), "hi\n".repeat(7));
    assert_eq!(cluster.nodes_where("state", "down"), [0; 0]);
}
