//! Agents restart, one by one or all at once, and nothing is lost.

use banyan_tests::{Cluster, CounterTasks, Signal, is_alive, send_signal, wait_for, wait_until};

/// Waits until the instance lists the node's present agent as up.
fn await_return(cluster: &Cluster, node: usize) {
    wait_until(&format!("n{node} to return"), || {
        let entry = cluster.node(node);
        entry["pid"] == cluster.pid(node) && entry["state"] == "up"
    });
}

#[test]
fn a_foreground_job_outlives_a_restart_of_every_agent() {
    let mut cluster = Cluster::plan(7).fanout(2).start();
    let counter_tasks = CounterTasks::prepare(&cluster, 7);
    let run = cluster.spawn(&format!("run -N 7 {}", CounterTasks::COMMAND));
    counter_tasks.await_pids(&cluster);
    for node in 0..7 {
        cluster.restart(node);
        await_return(&cluster, node);
    }
    counter_tasks.stop(&cluster);
    counter_tasks
        .check(&cluster, &run.finish().exits(CounterTasks::STATUS).text())
        .unwrap();
}

#[test]
fn a_job_that_ends_while_no_agent_runs_keeps_its_status_and_output() {
    for destination in ["", "-o out"] {
        let mut cluster = Cluster::up(3);
        let counter_tasks = CounterTasks::prepare(&cluster, 3);
        let id = cluster.submit(&format!("-N 3 {destination} {}", CounterTasks::COMMAND));
        let pids = counter_tasks.await_pids(&cluster);
        (0..3).for_each(|node| assert!(cluster.terminate(node).success()));
        assert!(pids.iter().all(|&pid| is_alive(pid)));
        counter_tasks.stop(&cluster);
        wait_until("the tasks to end", || {
            !pids.iter().any(|&pid| is_alive(pid))
        });

        (0..3).for_each(|node| cluster.start_agent(node));
        cluster.await_up(3);
        cluster
            .run(&format!("wait {id}"))
            .exits(CounterTasks::STATUS);
        let output = cluster.run(&format!("logs {id}")).ok();
        counter_tasks.check(&cluster, &output).unwrap();
        assert_eq!(cluster.job(id)["attempt"], 1);
    }
}

#[test]
fn a_power_cut_loses_nothing_even_if_the_council_returns_on_new_ports() {
    let mut cluster = Cluster::plan(7).config("council_nodes = 'n[3-5]'").start();
    cluster.await_voters(&[3, 4, 5]);
    for (round, moved) in [0..0, 3..7].into_iter().enumerate() {
        cluster.run("drain n6 fan").ok();
        let id = cluster.submit("-w n6 echo ran");
        cluster.run(&format!("kvs put key {round}")).ok();
        cluster.crash(&cluster.nodes_except(&[]));
        moved.for_each(|node| cluster.move_to_new_port(node));
        (0..7).for_each(|node| cluster.start_agent(node));
        cluster.await_up(7);

        assert_eq!(cluster.run("kvs get key").ok(), round.to_string());
        assert_eq!(cluster.node(6)["reason"], "fan");
        assert_eq!(cluster.job(id)["state"], "pending");
        cluster.run("undrain n6").ok();
        assert_eq!(cluster.run(&format!("logs -f {id}")).ok(), "ran\n");
    }
}

#[test]
fn wiped_seeds_found_nothing_while_the_council_lives() {
    let mut cluster = Cluster::plan(6).config("council_nodes = 'n[3-5]'").start();
    cluster.await_voters(&[3, 4, 5]);
    cluster.run("kvs put key value").ok();
    cluster.crash(&[0, 1, 2]);
    for seed in 0..3 {
        cluster.wipe(seed);
        cluster.start_agent(seed);
    }
    for seed in 0..3 {
        cluster.await_socket(seed);
        assert_eq!(cluster.run_at(seed, "kvs get key").ok(), "value");
    }
}

#[test]
fn overlapping_restarts_end_with_all_up_and_no_task_started_twice() {
    let mut cluster = Cluster::plan(5).fanout(2).start();
    let mut random = fastrand::Rng::with_seed(1);
    cluster.submit("--array 1-60 sh -c 'echo $BANYAN_ARRAY_INDEX >> started; sleep 0.1'");
    for _ in 0..15 {
        cluster.restart(random.usize(..5));
        cluster.restart(random.usize(..5));
        cluster.run("kvs put progress made").ok();
    }
    (0..5).for_each(|node| await_return(&cluster, node));
    cluster.run("wait --all").ok();
    let mut started: Vec<u32> = cluster
        .read("started")
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    started.sort();
    assert_eq!(started, Vec::from_iter(1..=60));
}

#[test]
fn a_killed_keeper_takes_its_tasks_along_and_is_replaced() {
    let cluster = Cluster::up(1);
    let run = cluster.spawn("run sh -c 'setsid sleep 600 & echo $$ $!; wait'");
    let pids: Vec<u32> = run
        .await_stdout("\n", 1)
        .split_whitespace()
        .map(|pid| pid.parse().unwrap())
        .collect();
    send_signal(cluster.keeper_pid(0), Signal::SIGKILL);
    run.finish().exits(125);
    wait_until("the task and its child to end", || {
        !pids.iter().any(|&pid| is_alive(pid))
    });
    assert_eq!(cluster.run("run echo again").ok(), "again\n");
}

#[test]
fn a_keeper_leaves_once_no_agent_can_reach_it() {
    let mut cluster = Cluster::up(1);
    cluster.submit("sh -c 'echo $$ > pid; exec sleep 600'");
    wait_for("the task", || {
        cluster.read("pid").trim().parse::<u32>().ok()
    });
    cluster.kill(0);
    cluster.wipe(0);
    wait_until("the keeper and its task to end", || {
        cluster.processes().is_empty()
    });
}
