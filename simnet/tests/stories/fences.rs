//! MPI jobs that meet faults during a fence. Every rank checks what it reads, so a job that completes had a
//! correct fence.

use banyan_sched::{JobState, Tolerate};
use banyan_simnet::{
    CommandId, Fences, Job, NetworkConditions, Node, Program, Sim, SimResult, millis, secs,
};

use crate::{deepest_branch, workers};

const TASKS: usize = 3;
/// 6 MB in all, which is more than one window.
const LARGE: Fences = Fences {
    count: 1,
    keys: 2000,
    value_bytes: 1000,
    has_groups: false,
    spawns: false,
    is_fault_tolerant: false,
};

/// Begins a job on a deepest node and two other leaves. Also returns the deepest node and its ancestors.
fn begin(sim: &mut Sim, fences: Fences) -> (CommandId, Vec<Node>) {
    let branch = deepest_branch(sim);
    let is_leaf = |&node: &Node| sim.all_nodes().all(|other| sim.parent(other) != Some(node));
    let others = workers(sim).into_iter().filter(is_leaf);
    let mut nodes: Vec<_> = others.filter(|&node| node != branch[0]).collect();
    nodes.truncate(TASKS - 1);
    nodes.push(branch[0]);
    let job = Job::of(Program::fencing(fences)).on(&nodes).in_foreground();
    (sim.begin_job(&nodes, job), branch)
}

fn complete(sim: &mut Sim, run: CommandId) -> SimResult {
    assert_eq!(sim.finish_job(run)?.state, JobState::Completed);
    assert_eq!(sim.tasks_started(), TASKS);
    Ok(())
}

/// Injects a fault at three stages of the fence: after 1, 3 and 6 MB have passed through the deepest node.
/// It does so too during a fence of some of the nodes.
fn assert_fence_survives(inject: fn(&mut Sim, &[Node]) -> SimResult) -> SimResult {
    let with_groups = Fences {
        count: 3,
        keys: 500,
        has_groups: true,
        ..LARGE
    };
    let spawning = Fences {
        spawns: true,
        ..LARGE
    };
    for (megabytes, fences) in [(1, LARGE), (3, spawning), (6, LARGE), (3, with_groups)] {
        let mut sim = Sim::booted(15, 2)?;
        let (run, branch) = begin(&mut sim, fences);
        let before = sim.traffic()[branch[0]].bytes;
        while sim.traffic()[branch[0]].bytes < before + megabytes * 1_000_000 {
            assert!(sim.command(run).outcome.is_none(), "too late to strike");
            sim.run_for(millis(1) / 10)?;
        }
        inject(&mut sim, &branch)?;
        complete(&mut sim, run)?;
    }
    Ok(())
}

#[test]
fn an_inner_node_may_die() -> SimResult {
    assert_fence_survives(|sim, branch| {
        sim.crash(branch[1]);
        Ok(())
    })
}

#[test]
fn the_leader_may_die() -> SimResult {
    assert_fence_survives(|sim, _| {
        sim.crash(sim.expect_leader());
        Ok(())
    })
}

#[test]
fn every_agent_may_restart() -> SimResult {
    assert_fence_survives(|sim, _| {
        sim.all_nodes().for_each(|node| sim.kill_agent(node));
        sim.run_for(secs(1))?;
        sim.all_nodes().for_each(|node| sim.start(node));
        Ok(())
    })
}

#[test]
fn many_fences_pass_a_network_that_loses_and_repeats() -> SimResult {
    let mut sim = Sim::booted(15, 2)?;
    sim.set_network_conditions(NetworkConditions {
        loss: 0.05,
        duplication: 0.2,
        ..NetworkConditions::default()
    });
    let fences = Fences {
        count: 20,
        keys: 2,
        ..LARGE
    };
    let (run, branch) = begin(&mut sim, fences);
    while sim.command(run).outcome.is_none() {
        sim.run_for(secs(1))?;
        sim.break_connections(branch[1]);
    }
    complete(&mut sim, run)
}

#[test]
fn the_survivors_of_a_tolerant_job_are_told_of_a_lost_node_and_finish() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    sim.set_network_conditions(NetworkConditions {
        loss: 0.05,
        duplication: 0.2,
        ..NetworkConditions::default()
    });
    let nodes = &workers(&sim)[..TASKS];
    let endless = Fences {
        count: 20_000,
        is_fault_tolerant: true,
        keys: 0,
        has_groups: true,
        ..LARGE
    };
    let mut job = Job::of(Program::fencing(endless)).on(nodes).in_foreground();
    job.resilience.tolerate = Tolerate::All;
    let run = sim.begin_job(&nodes[1..], job);
    sim.run_for(secs(3))?;
    sim.crash(nodes[0]);
    complete(&mut sim, run)
}

#[test]
fn the_result_crosses_each_edge_once() -> SimResult {
    let mut sim = Sim::booted(15, 2)?;
    let before = sim.traffic().to_vec();
    let fences = Fences { keys: 400, ..LARGE };
    let info = sim.run(Job::of(Program::fencing(fences)).across(15))?;
    assert_eq!(info.state, JobState::Completed);
    let pairs = sim.traffic().iter().zip(before);
    let busiest = pairs.map(|(now, was)| now.bytes - was.bytes).max().unwrap();
    // A node carries the 6 MB at most five times: in and out going up, then in and twice out going down.
    assert!((6_000_000..32_000_000).contains(&busiest), "{busiest}");
    Ok(())
}
