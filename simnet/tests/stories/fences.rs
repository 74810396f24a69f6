//! MPI jobs whose fence meets trouble. Every rank checks what it reads, so completing is the proof.

use banyan_sched::JobState;
use banyan_simnet::{Fences, Id, Job, Net, Node, Program, Verdict, Weather, millis, secs};

use crate::{deepest_branch, workers};

const TASKS: usize = 3;
/// 6 MB in all, which is more than one window.
const LARGE: Fences = Fences {
    count: 1,
    keys: 2000,
    value_bytes: 1000,
};

/// Begins a job on a deepest node and two other leaves, and gives that node and its ancestors.
fn begin(net: &mut Net, fences: Fences) -> (Id, Vec<Node>) {
    let branch = deepest_branch(net);
    let is_leaf = |&node: &Node| net.all().all(|other| net.parent(other) != Some(node));
    let others = workers(net).into_iter().filter(is_leaf);
    let mut nodes: Vec<_> = others.filter(|&node| node != branch[0]).collect();
    nodes.truncate(TASKS - 1);
    nodes.push(branch[0]);
    let job = Job::of(Program::fencing(fences)).on(&nodes).in_foreground();
    (net.begin_job(&nodes, job), branch)
}

fn complete(net: &mut Net, run: Id) -> Verdict {
    assert_eq!(net.finish_job(run)?.state, JobState::Completed);
    assert_eq!(net.tasks_started(), TASKS);
    Ok(())
}

/// Strikes once so many megabytes have passed the deepest node, for each stage of the fence.
fn survive(strike: fn(&mut Net, &[Node]) -> Verdict) -> Verdict {
    for megabytes in [1, 3, 6] {
        let mut net = Net::booted(15, 2)?;
        let (run, branch) = begin(&mut net, LARGE);
        let before = net.traffic()[branch[0]].bytes;
        while net.traffic()[branch[0]].bytes < before + megabytes * 1_000_000 {
            assert!(net.command(run).outcome.is_none(), "too late to strike");
            net.run_for(millis(1) / 10)?;
        }
        strike(&mut net, &branch)?;
        complete(&mut net, run)?;
    }
    Ok(())
}

#[test]
fn an_inner_node_may_die() -> Verdict {
    survive(|net, branch| {
        net.crash(branch[1]);
        Ok(())
    })
}

#[test]
fn the_root_may_die() -> Verdict {
    survive(|net, _| {
        net.crash(net.root());
        Ok(())
    })
}

#[test]
fn every_agent_may_restart() -> Verdict {
    survive(|net, _| {
        net.all().for_each(|node| net.kill_agent(node));
        net.run_for(secs(1))?;
        net.all().for_each(|node| net.start(node));
        Ok(())
    })
}

#[test]
fn many_fences_pass_a_network_that_loses_and_repeats() -> Verdict {
    let mut net = Net::booted(15, 2)?;
    net.set_weather(Weather {
        loss: 0.05,
        duplication: 0.2,
        ..Weather::default()
    });
    let fences = Fences {
        count: 20,
        keys: 2,
        ..LARGE
    };
    let (run, branch) = begin(&mut net, fences);
    while net.command(run).outcome.is_none() {
        net.run_for(secs(1))?;
        net.break_connections(branch[1]);
    }
    complete(&mut net, run)
}

#[test]
fn the_result_crosses_each_edge_once() -> Verdict {
    let mut net = Net::booted(15, 2)?;
    let before = net.traffic().to_vec();
    let fences = Fences { keys: 400, ..LARGE };
    let info = net.run(Job::of(Program::fencing(fences)).across(15))?;
    assert_eq!(info.state, JobState::Completed);
    let pairs = net.traffic().iter().zip(before);
    let busiest = pairs.map(|(now, was)| now.bytes - was.bytes).max().unwrap();
    // At most in and out on the way up, and in and twice out on the way down.
    assert!((6_000_000..32_000_000).contains(&busiest), "{busiest}");
    Ok(())
}
