//! What becomes of the jobs of a node that is lost.

use banyan_tests::{Cluster, is_alive, node_number, wait_for, wait_until};

/// Attempt 1 notes its pid and runs for ever. Later ones complete.
const STUCK_ONCE: &str = "sh -c '[ $BANYAN_ATTEMPT -gt 1 ] || { echo $$ > pid; exec sleep 600; }'";

/// Four nodes, of which n0 alone votes and takes no jobs.
fn cluster(grace: &str) -> Cluster {
    let config = format!("council = 1\ncouncil_nodes = 'n0'\nnode_grace = '{grace}'");
    let cluster = Cluster::plan(4).config(&config).start();
    cluster.await_voters(&[0]);
    cluster.run("drain n0").ok();
    cluster
}

/// Submits [`STUCK_ONCE`], and gives the job, its node and its task.
fn start_stuck(cluster: &Cluster, options: &str) -> (u64, usize, u32) {
    let id = cluster.submit(&format!("{options} {STUCK_ONCE}"));
    let pid = wait_for("the task", || cluster.read("pid").trim().parse().ok());
    (id, node_number(&cluster.job(id)["nodelist"][0]), pid)
}

#[test]
fn after_the_grace_a_job_is_requeued_and_its_old_task_is_killed_on_return() {
    let mut cluster = cluster("2s");
    let (id, node, pid) = start_stuck(&cluster, "");
    cluster.kill(node);
    cluster.run(&format!("wait {id}")).ok();
    assert_eq!(cluster.job(id)["attempt"], 2);
    assert!(is_alive(pid), "silence from above kills nothing");
    cluster.start_agent(node);
    wait_until("the old task to be killed", || !is_alive(pid));
}

#[test]
fn a_job_that_may_not_be_requeued_fails() {
    let mut cluster = cluster("2s");
    let (id, node, _) = start_stuck(&cluster, "--no-requeue");
    cluster.crash(&[node]);
    cluster.run(&format!("wait {id}")).exits(125);
    let job = cluster.job(id);
    assert!(job["cause"] == "node_lost" && job["attempt"] == 1, "{job}");
}

#[test]
fn run_names_a_lost_leaf_and_ends_its_other_tasks_after_the_grace() {
    let mut cluster = Cluster::plan(15)
        .fanout(2)
        .config("node_grace = '3s'")
        .start();
    let [leaf, parent, _] = cluster.await_ancestor_chain();
    let run = cluster.spawn(&format!(
        "run -N 2 -w n{leaf},n{parent} sh -c 'echo $$; exec sleep 600'"
    ));
    let pids = run.await_stdout("\n", 2);
    cluster.crash(&[leaf]);
    let stderr = run.finish().exits(125).stderr;
    assert!(stderr.contains(&format!("n{leaf}")), "{stderr}");
    wait_until("both tasks to end", || {
        !pids.lines().any(|pid| is_alive(pid.parse().unwrap()))
    });
}

#[test]
fn wait_gives_notice_of_a_lost_node_until_an_operator_gives_it_up() {
    let mut cluster = cluster("1h");
    let (id, node, _) = start_stuck(&cluster, "");
    let wait = cluster.spawn(&format!("wait {id}"));
    cluster.crash(&[node]);
    wait.await_stderr(&format!("n{node}"));
    assert_eq!(cluster.job(id)["attempt"], 1);
    cluster.run(&format!("node down n{node} smoke")).ok();
    assert_ne!(
        cluster.job(id)["attempt"],
        1,
        "the grace ends with the command"
    );
    wait.finish().ok();
    let entry = cluster.node(node);
    assert!(
        entry["state"] == "down" && entry["reason"] == "smoke",
        "{entry}"
    );
}

#[test]
fn a_node_that_returns_without_its_tasks_has_them_requeued() {
    let mut cluster = cluster("1h");
    let (id, node, _) = start_stuck(&cluster, "");
    cluster.crash(&[node]);
    cluster.start_agent(node);
    cluster.run(&format!("wait {id}")).ok();
    assert_eq!(cluster.job(id)["attempt"], 2);
}

#[test]
fn only_a_node_that_is_down_can_be_removed_and_it_may_join_again() {
    let mut cluster = cluster("2s");
    cluster.run("node remove n3").fails(1, &["n3"]);
    cluster.crash(&[3]);
    cluster.await_node_state(3, "down");
    cluster.run("node remove n3").ok();
    assert!(cluster.node(3).is_null());
    cluster.start_agent(3);
    cluster.await_up(4);
    assert_eq!(cluster.run("run -w n3 echo back").ok(), "back\n");
}
