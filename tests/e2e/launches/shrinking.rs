//! Jobs that run on with fewer nodes.

use banyan_tests::{Cluster, wait_until};
use serde_json::json;

use super::events;
use crate::GATED;

#[test]
fn released_nodes_are_freed_and_the_others_are_told_and_run_on() {
    let cluster = Cluster::plan(4).cores(1).start_with_hooks();
    let job = cluster.submit(&format!("-N 4 -o out {GATED}"));
    wait_until("the tasks", || cluster.read("out").lines().count() == 4);
    cluster
        .run(&format!("update {job} --release-nodes n[0,3]"))
        .ok();
    assert_eq!(cluster.job(job)["nodelist"], json!(["n1", "n2"]));
    assert_eq!(
        cluster
            .run("run -N 2 printenv BANYAN_NODELIST")
            .exits(0)
            .text(),
        "n[0,3]\n".repeat(2)
    );
    cluster.await_hooks(1, "prolog,resize n[1-2]");
    assert_eq!(cluster.hooks(0), "prolog,epilog,prolog,epilog");
    cluster.write("go", "");
    cluster.run(&format!("wait {job}")).ok();
    assert_eq!(
        cluster.read("out"),
        "ready\n".repeat(4) + &"done\n".repeat(2)
    );
    assert_eq!(
        events(&cluster, job)[3..5],
        ["release n[0,3]", "resize n[1-2]"]
    );
}

#[test]
fn an_invalid_release_of_nodes_is_refused() {
    let cluster = Cluster::plan(3).cores(1).start();
    let [running, queued] =
        ["-N 2 sleep 600", "-N 3 true"].map(|arguments| cluster.submit(arguments));
    cluster.await_job_state(running, "running");
    for (job, nodes, needle) in [
        (running, "n[1-2]", "does not have n2; its nodes are n[0-1]"),
        (running, "n[0-1]", "no node left"),
        (running, "n9", "no node"),
        (queued, "n0", "is not running"),
        (99, "n0", "no job 99"),
    ] {
        let update = cluster.run(&format!("update {job} --release-nodes {nodes}"));
        update.fails(1, &[needle]);
    }
    assert_eq!(cluster.job(running)["nodes"], 2);

    cluster.run(&format!("cancel {queued} {running}")).ok();
    let stubborn = cluster.submit("-N 2 -o out sh -c 'trap \"\" TERM; echo ready; sleep 600'");
    wait_until("the tasks", || cluster.read("out").lines().count() == 2);
    let update = format!("banyan cancel {stubborn}; banyan update {stubborn} --release-nodes n1");
    cluster.shell(&update).fails(1, &["ending already"]);
}

#[test]
fn with_tolerate_all_a_job_outlives_its_first_node() {
    let mut cluster = Cluster::plan(4).config("node_grace = 1").start();
    let run = cluster.spawn(&format!("run -N 3 -k -o out {GATED}"));
    wait_until("the tasks", || cluster.read("out").lines().count() == 3);
    cluster.crash(&[0]);
    cluster.write("go", "");
    let stderr = run.finish().exits(0).stderr;
    assert!(
        stderr.contains("job 1 runs on, but node n0 was lost"),
        "{stderr}"
    );
    assert_eq!(cluster.read("out").matches("done\n").count(), 2);
    assert!(events(&cluster, 1).contains(&"node_lost node n0 was lost".into()));
}
