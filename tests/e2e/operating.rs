//! Looking at an instance, draining it, `exec`, and the key-value store.

use banyan_tests::{Cluster, Terminal};
use serde_json::json;

use crate::GATED;

#[test]
fn listings_describe_the_instance() {
    let cluster = Cluster::up(4);
    let expected = json!({
        "name": "n3", "state": "up", "usage": "idle", "drained": false, "reason": null, "council": false,
        "cores": 2, "free_cores": 2, "pid": cluster.pid(3), "address": cluster.address(3).to_string(),
        "features": [], "weight": 1, "switch": null, "partitions": ["all"], "health": null, "containment": "affinity",
        "reservations": [],
    });
    let mut node = cluster.node(3);
    // These depend on the machine.
    let [memory, free_memory, gpus, free_gpus, ..] = [
        "memory_mib",
        "free_memory_mib",
        "gpus",
        "free_gpus",
        "gres",
        "threads_per_core",
        "sockets",
        "tmp_mib",
        "load",
        "available_memory_mib",
    ]
    .map(|key| node.as_object_mut().unwrap().remove(key).unwrap());
    assert_eq!((node, free_memory, free_gpus), (expected, memory, gpus));
    let table = cluster.run("nodes").ok();
    assert!(
        table.contains("n[0-2]") && !table.contains('\x1b'),
        "{table}"
    );
    assert!(
        Terminal::open(&cluster, "banyan nodes")
            .finish()
            .1
            .contains("\x1b[32mup")
    );

    let tree = cluster.list("tree");
    let root = &tree.iter().find(|edge| edge["parent"].is_null()).unwrap()["name"];
    assert!(cluster.run("tree").ok().starts_with(root.as_str().unwrap()));
    assert_eq!(cluster.run("tree --dot").ok().matches(" -> ").count(), 3);
    let services = cluster.list("services");
    for name in ["kvs", "sched", "cron"] {
        let service = services
            .iter()
            .find(|service| service["name"] == name)
            .unwrap();
        assert!(
            &service["owner"] == root && service["epoch"].is_u64(),
            "{service}"
        );
    }
    assert_eq!(
        cluster.run("ping n3 --json").json()["round_trips"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
}

#[test]
fn a_drained_node_finishes_its_jobs_and_takes_no_more() {
    let cluster = Cluster::up(2);
    let running = cluster.submit(&format!("-w n0 {GATED}"));
    cluster.await_job_state(running, "running");
    cluster.run("drain n0 'bad fan'").ok();
    let node = cluster.node(0);
    assert_eq!(
        json!([node["state"], node["drained"], node["reason"]]),
        json!(["up", true, "bad fan"])
    );
    let mut drain = cluster.spawn("drain n0 --wait");
    assert_eq!(cluster.run("run printenv BANYAN_NODE").ok(), "n1\n");
    let held = cluster.submit("-w n0 true");
    assert!(!drain.has_exited());
    cluster.write("go", "");
    drain.finish().ok();
    assert_eq!(
        json!([cluster.job(running)["state"], cluster.job(held)["state"]]),
        json!(["completed", "pending"])
    );
    cluster.run("undrain n0").ok();
    cluster.run(&format!("wait {held}")).ok();
    assert_eq!(
        json!([cluster.node(0)["drained"], cluster.node(0)["reason"]]),
        json!([false, null])
    );
}

#[test]
fn exec_runs_on_busy_and_drained_nodes_and_names_those_it_skips() {
    let mut cluster = Cluster::plan(4).cores(1).start();
    cluster.await_job_state(cluster.submit("-w n[0-1] sleep 1000"), "running");
    cluster.run("drain n2").ok();
    assert_eq!(
        cluster.run("exec -- printenv BANYAN_NODE").sorted_lines(),
        ["n0: n0", "n1: n1", "n2: n2", "n3: n3"]
    );
    let finished = cluster
        .run("exec -w n1 sh -c 'cat; echo oops >&2; exit 4'")
        .exits(4);
    assert_eq!(finished.stderr, "n1: oops\n");
    assert_eq!(cluster.list("jobs --all").len(), 1);

    cluster.kill(3);
    cluster.await_node_state(3, "down");
    let finished = cluster.run("exec echo hi");
    assert!(
        finished.stderr.contains("skipping n3"),
        "{}",
        finished.stderr
    );
    assert_eq!(finished.sorted_lines(), ["n0: hi", "n1: hi", "n2: hi"]);
}
