//! The council repairs itself, hands services over, and can be rebuilt from one survivor.

use std::sync::atomic::{AtomicBool, Ordering};

use banyan_tests::{Cluster, CounterTasks, RunCaptured, is_alive, wait_until};

#[test]
fn lost_voters_are_replaced_until_none_of_the_first_is_left() {
    let mut cluster = Cluster::up(6);
    let first = cluster.voters();
    for &voter in &first {
        cluster.run(&format!("kvs put key{voter} value")).ok();
        cluster.crash(&[voter]);
        wait_until("a full council of the living", || {
            let voters = cluster.voters();
            voters.len() == 3 && !voters.contains(&voter)
        });
    }
    assert_eq!(cluster.voters(), cluster.nodes_except(&first));
    for voter in first {
        assert_eq!(cluster.run(&format!("kvs get key{voter}")).ok(), "value");
    }
}

#[test]
fn a_voter_with_a_damaged_log_names_it_and_gets_a_new_copy() {
    let mut cluster = Cluster::up(3);
    cluster.run("kvs put key value").ok();
    cluster.kill(1);
    cluster.write("n1/log", [0x55; 10_000]);
    cluster.start_agent(1);
    cluster.await_socket(1);
    cluster.run_at(1, "nodes --wait 3").ok();
    assert!(cluster.log(1).contains("n1/log is damaged"));
    wait_until("n1 to lead", || {
        cluster.run("service move kvs n1").status == 0
    });
    assert_eq!(cluster.run_at(1, "kvs get key").ok(), "value");
}

#[test]
fn only_council_nodes_vote_or_own_services() {
    let cluster = Cluster::plan(6).config("council_nodes = 'n[3-5]'").start();
    cluster.await_voters(&[3, 4, 5]);
    wait_until("the services to move", || {
        ["kvs", "sched"]
            .iter()
            .all(|name| cluster.service(name).0 >= 3)
    });
    cluster
        .run("service move sched n1")
        .fails(1, &["n1", "council_nodes"]);
}

#[test]
fn services_move_to_any_node_without_losing_or_repeating_a_request() {
    let cluster = Cluster::up(5);
    let moving = AtomicBool::new(true);
    let submitted = std::thread::scope(|scope| {
        let submitter = scope.spawn(|| {
            let mut ids = vec![cluster.submit("true")];
            while moving.load(Ordering::Relaxed) {
                ids.push(cluster.submit("true"));
            }
            ids
        });
        let moves = scope.spawn(|| {
            for (service, node) in [("sched", 4), ("kvs", 3), ("sched", 1), ("kvs", 4)] {
                let (owner, epoch) = cluster.service(service);
                cluster.run(&format!("service move {service} n{node}")).ok();
                let moved = cluster.service(service);
                assert!(
                    moved.0 == node && (moved.1 > epoch || owner == node),
                    "{service}: {moved:?}"
                );
            }
        });
        let outcome = moves.join();
        moving.store(false, Ordering::Relaxed);
        outcome.and(submitter.join()).unwrap()
    });
    cluster.run("wait --all").ok();
    let listed: Vec<_> = cluster
        .list("jobs --all")
        .iter()
        .map(|job| job["id"].as_u64().unwrap())
        .collect();
    assert_eq!(listed, submitted);
}

#[test]
fn the_scheduler_fails_over_from_an_owner_outside_the_council() {
    let mut cluster = Cluster::up(5);
    let plain = cluster.nodes_except(&cluster.voters());
    cluster
        .run(&format!("service move sched n{}", plain[0]))
        .ok();
    let (_, epoch) = cluster.service("sched");
    cluster.crash(&[plain[0]]);
    assert_eq!(
        cluster.run(&format!("run -w n{} echo hi", plain[1])).ok(),
        "hi\n"
    );
    let (owner, later) = cluster.service("sched");
    assert!(owner != plain[0] && later > epoch);
}

#[test]
fn without_a_quorum_tasks_run_on_and_clients_say_why_they_wait() {
    let mut cluster = Cluster::plan(4)
        .config("council_nodes = 'n[0-2]'\nnode_grace = '10s'")
        .start();
    let counter_tasks = CounterTasks::prepare(&cluster, 1);
    let id = cluster.submit(&format!("-w n3 {}", CounterTasks::COMMAND));
    let pids = counter_tasks.await_pids(&cluster);
    cluster.crash(&[0, 1]);
    let mut put = cluster.banyan_at(3, "kvs put key value").start();
    put.await_stderr("leader");
    assert!(!put.has_exited());
    put.finish().exits(1);
    assert!(is_alive(pids[0]));

    cluster.start_agent(0);
    counter_tasks.stop(&cluster);
    cluster
        .run(&format!("wait {id}"))
        .exits(CounterTasks::STATUS);
    counter_tasks
        .check(&cluster, &cluster.run(&format!("logs {id}")).ok())
        .unwrap();
}

#[test]
fn a_survivor_rebuilds_a_lost_council_and_old_voters_rejoin_it() {
    let mut cluster = Cluster::up(5);
    let (survivor, plain) = (cluster.leader(), cluster.nodes_except(&cluster.voters()));
    let lost: Vec<_> = cluster
        .voters()
        .into_iter()
        .filter(|&voter| voter != survivor)
        .collect();
    cluster.run("kvs put key old").ok();
    let counter_tasks = CounterTasks::prepare(&cluster, 1);
    let id = cluster.submit(&format!("-w n{} {}", plain[0], CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);
    cluster.run_at(survivor, "recover --force").exits(1);

    cluster.crash(&lost);
    wait_until("a dry run", || {
        cluster
            .run_at(survivor, "recover")
            .text()
            .contains("May be lost")
    });
    cluster.run_at(survivor, "recover --force").ok();
    assert_eq!(cluster.run_at(plain[1], "kvs get key").ok(), "old");
    cluster.run("kvs put key new").ok();
    cluster.await_voters(&cluster.nodes_except(&lost));
    assert!(
        cluster.submit("true") > id + 1000,
        "ids that may have been given are skipped"
    );
    counter_tasks.stop(&cluster);
    cluster
        .run(&format!("wait {id}"))
        .exits(CounterTasks::STATUS);

    lost.iter().for_each(|&node| cluster.start_agent(node));
    cluster.await_up(5);
    for node in lost {
        assert_eq!(cluster.run_at(node, "kvs get key").ok(), "new");
    }
}

#[test]
fn a_recovered_voter_with_one_other_node_is_a_whole_council() {
    let mut cluster = Cluster::up(4);
    let voters = cluster.voters();
    cluster.crash(&voters[1..]);
    cluster.run_at(voters[0], "recover --force").ok();
    cluster.await_up(2);
    assert_eq!(cluster.voters(), voters[..1]);
}
