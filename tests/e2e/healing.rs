//! The tree and the clients get around nodes that die or freeze.

use banyan_tests::{Cluster, CounterTasks, RunCaptured, wait_until};

#[test]
fn a_node_outlives_its_parent_and_grandparent_and_the_tree_regains_its_shape() {
    let mut cluster = Cluster::plan(15).fanout(2).start();
    let [node, parent, grandparent] = cluster.await_ancestor_chain();
    cluster.crash(&[parent, grandparent]);
    cluster.run_at(node, "kvs put key value").ok();
    let survivors = cluster.nodes_except(&[parent, grandparent]);
    cluster.await_tree(&survivors);
    for other in survivors {
        cluster.run_at(node, &format!("ping -c 1 n{other}")).ok();
    }

    cluster.start_agent(parent);
    cluster.start_agent(grandparent);
    wait_until("the orphans to return", || {
        let tree = cluster.await_balanced_tree(2);
        (tree[&node], tree[&parent]) == (Some(parent), Some(grandparent))
    });
}

#[test]
fn a_wait_for_nodes_names_the_dead_one_and_none_below_it() {
    let mut cluster = Cluster::plan(9).fanout(2).start();
    let tree = cluster.await_balanced_tree(2);
    let inner = tree
        .values()
        .flatten()
        .copied()
        .find(|node| tree[node].is_some())
        .unwrap();
    cluster.crash(&[inner]);
    cluster.await_node_state(inner, "down");
    let survivors = cluster.nodes_except(&[inner]);
    wait_until("the others to be up", || {
        cluster.nodes_where("state", "up") == survivors
    });
    cluster
        .run("nodes --wait 9 --timeout 2")
        .fails(1, &[&format!("down: n{inner}")]);
}

#[test]
fn a_job_runs_on_through_the_death_of_the_root_and_of_its_clients_agent() {
    let mut cluster = Cluster::up(5);
    let root = cluster.leader();
    let counter_tasks = CounterTasks::prepare(&cluster, 2);
    cluster.run("kvs put before 1").ok();
    let sockets = std::env::join_paths([root, 3].map(|node| cluster.socket(node))).unwrap();
    let mut run = cluster.banyan(&format!("run -N 2 -w n[3-4] {}", CounterTasks::COMMAND));
    let run = run.env("BANYAN_SOCKET", sockets).start();
    run.await_stdout("\n", 10);

    cluster.crash(&[root]);
    cluster.run("kvs put after 2").ok();
    assert_ne!(cluster.leader(), root);
    assert_eq!(cluster.run("kvs get before").ok(), "1");
    counter_tasks.stop(&cluster);
    counter_tasks
        .check(&cluster, &run.finish().exits(CounterTasks::STATUS).text())
        .unwrap();
}

#[test]
fn a_frozen_root_is_replaced_and_takes_jobs_again_when_it_thaws() {
    let cluster = Cluster::up(4);
    let root = cluster.leader();
    cluster.freeze(root);
    cluster.run_at(3, "kvs put key new").ok();
    cluster.thaw(root);
    assert_eq!(cluster.run_at(root, "kvs get key").ok(), "new");
    assert_eq!(cluster.run("run -N 4 echo hi").ok(), "hi\n".repeat(4));
    assert_eq!(cluster.nodes_where("drained", true), [0; 0]);
}

#[test]
fn a_client_moves_on_from_a_frozen_agent_and_its_request_takes_effect_once() {
    let cluster = Cluster::up(4);
    cluster.freeze(0);
    let id = cluster.submit("true");
    cluster.thaw(0);
    cluster.run_at(0, &format!("wait {id}")).ok();
    assert_eq!(cluster.list("jobs --all").len(), 1);
}

#[test]
fn a_frozen_node_goes_down_alone_and_keeps_its_task() {
    let cluster = Cluster::up(6);
    let counter_tasks = CounterTasks::prepare(&cluster, 1);
    let id = cluster.submit(&format!("-w n5 {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);
    cluster.freeze(5);
    cluster.await_node_state(5, "down");
    assert_eq!(cluster.nodes_where("state", "down"), [5]);
    cluster.thaw(5);
    cluster.await_node_state(5, "up");
    counter_tasks.stop(&cluster);
    cluster
        .run(&format!("wait {id}"))
        .exits(CounterTasks::STATUS);
    counter_tasks
        .check(&cluster, &cluster.run(&format!("logs {id}")).ok())
        .unwrap();
}

#[test]
fn the_rest_run_jobs_after_half_the_nodes_die() {
    let mut cluster = Cluster::plan(12).fanout(2).start();
    let majority = [cluster.voters()[1], cluster.voters()[2]];
    let doomed = &cluster.nodes_except(&majority)[..6];
    cluster.crash(doomed);
    wait_until("the dead to be down", || {
        cluster.nodes_where("state", "down") == doomed
    });
    assert_eq!(cluster.run("run -N 6 echo hi").ok(), "hi\n".repeat(6));
}
