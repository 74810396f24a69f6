//! Separate agents find each other, and stop together.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use banyan_tests::{Cluster, Network, RunCaptured, Sandbox, free_address, wait_until};

use crate::GATED;

#[test]
fn fifteen_agents_form_a_binary_tree_with_the_seeds_started_last() {
    let mut cluster = Cluster::plan(15).fanout(2).prepare();
    for node in (0..15).rev() {
        cluster.start_agent(node);
        cluster.await_socket(node);
    }
    cluster.await_up(15);
    let nodes = cluster.list("nodes");
    assert_eq!(
        nodes.iter().filter(|node| node["state"] == "up").count(),
        15
    );
    assert_eq!(
        nodes.iter().filter(|node| node["council"] == true).count(),
        3
    );

    let tree = cluster.list("tree");
    let parents: BTreeMap<_, _> = tree
        .iter()
        .map(|edge| (edge["name"].as_str().unwrap(), edge["parent"].as_str()))
        .collect();
    assert_eq!(parents.len(), 15);
    assert_eq!(
        parents.values().filter(|parent| parent.is_none()).count(),
        1
    );
    for &name in parents.keys() {
        let path = std::iter::successors(Some(name), |node| parents[node]);
        assert!(path.take(16).count() < 16, "{name} is on a loop");
        assert!(
            parents
                .values()
                .filter(|&&parent| parent == Some(name))
                .count()
                <= 4
        );
        assert_eq!(
            cluster
                .run_at(14, &format!("ping -c 2 {name}"))
                .sorted_lines()
                .len(),
            2
        );
    }
    let mut names = cluster
        .run_at(9, "run -N 15 printenv BANYAN_NODE")
        .sorted_lines();
    names.dedup();
    assert_eq!(names.len(), 15);
}

#[test]
fn two_of_three_founders_are_enough() {
    let mut cluster = Cluster::plan(3).prepare();
    cluster.start_agent(1);
    cluster.start_agent(2);
    wait_until("a write to succeed", || {
        cluster.run("kvs put k v").status == 0
    });
    cluster.start_agent(0);
    cluster.await_up(3);
    assert_eq!(cluster.run_at(0, "kvs get k").ok(), "v");
}

#[test]
fn an_agent_takes_its_settings_from_a_file_and_flags_win() {
    let sandbox = Sandbox::default();
    sandbox.run("keygen secret").ok();
    let (ignored, address) = (free_address(), free_address());
    sandbox.write("b.toml", format!("key = 'secret'\njoin = '{address}'\nlisten = '{ignored}'\nstate_dir = 's'\nsocket = 'b.sock'\n"));
    let _agent = sandbox.spawn(&format!(
        "agent --config b.toml --name solo --listen {address} --cores 3"
    ));
    let nodes = sandbox
        .run("nodes --socket b.sock --wait 1 --timeout 60 --json")
        .json();
    assert_eq!(
        (&nodes[0]["name"], &nodes[0]["address"]),
        (&"solo".into(), &address.to_string().into())
    );
    assert!(sandbox.path("s").is_dir());
}

#[test]
fn a_key_is_private_and_never_overwritten() {
    let sandbox = Sandbox::default();
    assert_eq!(sandbox.run("keygen key").ok(), "");
    assert_eq!(
        sandbox.path("key").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let key = sandbox.read("key");
    sandbox.run("keygen key").fails(1, &["key", "exists"]);
    assert_eq!(sandbox.read("key"), key);
}

#[test]
fn waiting_for_nodes_says_what_is_missing() {
    let mut cluster = Cluster::plan(2).prepare();
    cluster
        .run("nodes --wait 1 --timeout 200ms")
        .fails(1, &["200ms", "no agent", "n0/agent.sock"]);
    let early = cluster.spawn("nodes --wait 1 --timeout 100");
    cluster.start_agent(0);
    assert!(early.finish().ok().contains("n0"));
    cluster
        .run("nodes --wait 2 --timeout 3")
        .fails(1, &["1 of 2"]);
}

#[test]
fn shutdown_refuses_while_jobs_run_and_then_stops_everything() {
    let mut cluster = Cluster::up(4);
    let id = cluster.submit(GATED);
    cluster.await_job_state(id, "running");
    cluster.run("shutdown").fails(1, &["--wait", "--force"]);
    cluster.write("go", "");
    cluster.run(&format!("wait {id}")).ok();
    assert_eq!(cluster.run("shutdown").exits(0).stderr, "");
    assert!(!banyan_tests::is_alive(cluster.pid(0)));
    (0..4).for_each(|node| assert!(cluster.await_exit(node).success()));
    wait_until("the keepers to exit", || cluster.processes().is_empty());
}

#[test]
fn shutdown_can_wait_for_running_jobs_and_keeps_queued_ones() {
    let mut cluster = Cluster::plan(3).cores(1).start();
    let running = cluster.submit(&format!("-N 3 {GATED}"));
    // It needs a drained node, so it stays queued whenever the shutdown arrives.
    cluster.await_job_state(running, "running");
    cluster.run("drain n2").ok();
    let queued = cluster.submit("-w n2 echo later");
    let mut shutdown = cluster.banyan_at(1, "shutdown --wait").start();
    wait_until("all tasks to run", || {
        cluster.run(&format!("logs {running}")).ok().lines().count() == 3
    });
    assert!(!shutdown.has_exited());
    cluster.write("go", "");
    shutdown.finish().ok();
    (0..3).for_each(|node| assert!(cluster.await_exit(node).success()));

    (0..3).for_each(|node| cluster.start_agent(node));
    cluster.await_up(3);
    assert_eq!(cluster.job(running)["state"], "completed");
    assert_eq!(cluster.job(queued)["state"], "pending");
    cluster.run("undrain n2").ok();
    assert_eq!(cluster.run(&format!("logs -f {queued}")).ok(), "later\n");
}

#[test]
fn shutdown_can_end_running_jobs() {
    let mut cluster = Cluster::up(2);
    let run = cluster.spawn(&format!("run -N 2 {GATED}"));
    run.await_stdout("ready", 2);
    cluster.run_at(1, "shutdown --force").ok();
    assert!(run.finish().exits(143).stderr.contains("cancelled"));
    (0..2).for_each(|node| assert!(cluster.await_exit(node).success()));
    wait_until("the keepers and tasks to exit", || {
        cluster.processes().is_empty()
    });
}

#[test]
fn a_founder_that_listens_everywhere_is_listed_where_others_reach_it() {
    let (sandbox, network) = (Sandbox::default(), Network::default());
    sandbox.write(
        "hosts.sh",
        r#"
        PATH=$PATH:/usr/sbin:/sbin
        ip address add 192.0.2.1/32 dev lo && banyan keygen key || exit
        export BANYAN_SOCKET=a/agent.sock BANYAN_LOG=off
        banyan agent --key key --name a --state-dir a --listen 0.0.0.0:7475 &
        banyan nodes --wait 1 >/dev/null
        banyan agent --key key --name b --state-dir b --listen 192.0.2.1:7476 --join 192.0.2.1 &
        banyan nodes --wait 2 --json
        banyan shutdown
        "#,
    );
    let nodes = sandbox
        .shell(&format!("{} sh hosts.sh", network.wrapper().join(" ")))
        .json();
    assert_eq!(nodes[0]["address"], "192.0.2.1:7475");
}
