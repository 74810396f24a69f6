//! Which nodes are members, and which of them count as up or down.

use banyan_api::message::{Await, Change, Progress, Request};
use banyan_sched::JobState;
use banyan_simnet::{
    Config, DiskMode, Job, KvsOp, NetworkConditions, Program, Sim, SimResult, millis, node_name,
    secs,
};

use crate::{deepest_branch, workers};

fn all_see_down(sim: &Sim, dead: usize) -> bool {
    sim.running_nodes().all(|node| !sim.sees_up(node, dead))
}

/// Fails if the leader ever counts one of `nodes` as down.
fn stay_up(sim: &mut Sim, nodes: &[usize], seconds: u64) -> SimResult {
    for _ in 0..seconds * 10 {
        sim.run_for(millis(100))?;
        if let Some(leader) = sim.leader() {
            assert_eq!(
                nodes.iter().find(|&&node| !sim.sees_up(leader, node)),
                None,
                "at {:?}",
                sim.now()
            );
        }
    }
    Ok(())
}

#[test]
fn all_know_of_a_death_within_five_seconds() -> SimResult {
    for nodes in [16, 64] {
        let mut sim = Sim::booted(nodes, 16)?;
        for dead in [workers(&sim)[0], sim.expect_leader()] {
            sim.crash(dead);
            sim.run_until(secs(5), "all see it down", |sim| all_see_down(sim, dead))?;
        }
    }
    Ok(())
}

#[test]
fn a_short_pause_is_refuted() -> SimResult {
    let mut sim = Sim::booted(16, 4)?;
    let paused = workers(&sim)[0];
    sim.set_frozen(paused, true);
    sim.run_until(secs(3), "it is suspect", |sim| {
        sim.suspects(sim.expect_leader(), paused)
    })?;
    sim.set_frozen(paused, false);
    stay_up(&mut sim, &[paused], 10)?;
    assert!(!sim.suspects(sim.expect_leader(), paused));
    Ok(())
}

#[test]
fn no_live_node_is_marked_down_under_load_and_loss() -> SimResult {
    let mut sim = Sim::booted(16, 4)?;
    let job = sim.submit(Job::of(Program::lasting(secs(280), 10)).across(16))?;
    sim.set_network_conditions(NetworkConditions {
        loss: 0.05,
        ..NetworkConditions::default()
    });
    let all: Vec<_> = sim.all_nodes().collect();
    all.iter()
        .for_each(|&node| sim.set_cpu_load(node, 10, millis(40)));
    stay_up(&mut sim, &all, 300)?;
    let info = sim.wait(job)?;
    assert_eq!((info.state, info.attempt), (JobState::Completed, 1));
    Ok(())
}

#[test]
fn a_starved_node_gets_no_healthy_one_marked_down() -> SimResult {
    let mut sim = Sim::booted(16, 2)?;
    for starved in [deepest_branch(&sim)[2], sim.expect_leader()] {
        sim.set_cpu_load(starved, 100, secs(3));
        sim.set_disk_mode(starved, DiskMode::Slow(secs(3)));
        let healthy: Vec<_> = sim.all_nodes().filter(|&node| node != starved).collect();
        stay_up(&mut sim, &healthy, 60)?;
        sim.set_cpu_load(starved, 0, secs(0));
        sim.set_disk_mode(starved, DiskMode::Healthy);
        sim.await_convergence()?;
    }
    Ok(())
}

#[test]
fn all_are_up_within_five_seconds_of_a_long_partition() -> SimResult {
    let mut sim = Sim::booted(16, 4)?;
    let minority = [&[sim.expect_leader()], &workers(&sim)[..5]].concat();
    let bulk = sim.begin_job(
        &[workers(&sim)[7]],
        Job::of(Program::lasting(secs(25), 20_000))
            .across(16)
            .in_foreground(),
    );
    sim.run_for(secs(1))?;
    sim.partition(&minority);
    let writes: Vec<_> = minority
        .iter()
        .map(|&node| sim.begin_kvs_op(&[node], KvsOp::put("k", "v")))
        .collect();
    sim.run_for(secs(20))?;
    assert!(
        writes
            .iter()
            .all(|&write| sim.command(write).outcome.is_none())
    );
    sim.heal();
    sim.run_until(secs(5), "all are up", |sim| {
        sim.all_nodes()
            .all(|a| sim.all_nodes().all(|b| sim.sees_up(a, b)))
    })?;
    assert_eq!(sim.finish_job(bulk)?.state, JobState::Completed);
    sim.audit()
}

#[test]
fn half_the_nodes_die_and_the_rest_run_jobs_within_ten_seconds() -> SimResult {
    let mut sim = Sim::booted(64, 4)?;
    let dead = [&[sim.expect_leader()], &workers(&sim)[..31]].concat();
    dead.iter().for_each(|&node| sim.crash(node));
    let (began, rest) = (sim.now(), sim.running_nodes().collect::<Vec<_>>());
    assert_eq!(
        sim.run(Job::default().on(&rest))?.state,
        JobState::Completed
    );
    assert!(sim.now() - began < secs(10), "{:?}", sim.now() - began);
    Ok(())
}

#[test]
fn a_node_with_a_new_name_joins_and_takes_jobs() -> SimResult {
    let mut sim = Sim::booted(5, 2)?;
    let newcomer = sim.add_machine();
    sim.start(newcomer);
    sim.await_convergence()?;
    assert_eq!(
        sim.run(Job::default().on(&[newcomer]))?.state,
        JobState::Completed
    );
    Ok(())
}

#[test]
fn a_node_that_is_down_can_be_removed() -> SimResult {
    let mut sim = Sim::booted(6, 2)?;
    let dead = workers(&sim)[0];
    sim.crash(dead);
    sim.await_convergence()?;
    sim.change(Change::NodeRemove {
        hosts: node_name(dead),
    })?;
    assert!(sim.nodes()?.iter().all(|node| node.name != node_name(dead)));
    sim.start(dead);
    sim.audit()
}

#[test]
fn waiting_for_nodes_names_the_missing_one_and_none_below_it() -> SimResult {
    let mut sim = Sim::booted(9, 2)?;
    let dead = deepest_branch(&sim)[1];
    sim.crash(dead);
    sim.await_convergence()?;
    let wait = sim.begin(
        &[sim.expect_leader()],
        Request::Await(Await::Nodes { count: 9 }),
    );
    sim.run_for(secs(3))?;
    let Some(Progress::Waiting(message)) = sim.command(wait).progress.last() else {
        panic!("no news")
    };
    assert!(
        message.contains("8 of 9") && message.contains(&node_name(dead)),
        "{message}"
    );
    Ok(())
}

#[test]
fn all_are_up_after_overlapping_restarts() -> SimResult {
    let mut sim = Sim::booted(12, 2)?;
    for step in 0..60 {
        sim.kill_agent(step * 5 % 12);
        sim.start((step + 9) * 5 % 12);
        sim.run_for(millis(150))?;
    }
    sim.all_nodes().for_each(|node| sim.start(node));
    assert!(sim.await_convergence()? < secs(15));
    Ok(())
}

#[test]
fn an_instance_is_founded_with_its_seeds_started_last() -> SimResult {
    let mut sim = Sim::new(Config::new(15, 2));
    for node in sim.all_nodes().rev() {
        sim.start(node);
        sim.run_for(millis(700))?;
    }
    sim.audit()
}
