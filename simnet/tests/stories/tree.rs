//! Losing nodes of the tree.

use std::time::Duration;

use banyan_api::message::{Await, Request, Response};
use banyan_api::operations::ClusterEventInfo;
use banyan_simnet::{Config, KvsOp, Node, Sim, SimResult, millis, node_name, secs};

use crate::{deepest_branch, workers};

#[test]
fn requests_succeed_within_a_second_of_losing_parent_and_grandparent() -> SimResult {
    let mut sim = Sim::booted(31, 2)?;
    let branch = deepest_branch(&sim);
    sim.crash(branch[1]);
    sim.crash(branch[2]);
    let write = sim.begin_kvs_op(&branch[..1], KvsOp::put("k", "v"));
    sim.run_for(secs(1))?;
    assert!(matches!(sim.command(write).outcome, Some(Ok(_))));

    sim.await_convergence()?;
    assert_eq!(sim.tree()?.len(), 29);
    for node in sim.running_nodes().collect::<Vec<_>>() {
        sim.call(Request::Ping(node_name(node)))?;
    }
    Ok(())
}

#[test]
fn an_orphan_outlives_its_new_parent() -> SimResult {
    let mut sim = Sim::booted(31, 2)?;
    let orphan = deepest_branch(&sim)[0];
    for _ in 0..3 {
        let parent = sim.parent(orphan).unwrap();
        sim.crash(parent);
        sim.run_until(secs(5), "it is adopted", |sim| {
            sim.parent(orphan).is_some_and(|new| new != parent)
        })?;
        sim.run_until(secs(30), "the council is whole", |sim| {
            let voters = sim.voters();
            voters.len() == 3 && voters.iter().all(|&voter| sim.is_running(voter))
        })?;
    }
    sim.audit()
}

/// An orphan may attach to a sibling that has yet to notice the loss, and then its first report goes nowhere.
#[test]
fn a_change_of_parent_is_recorded_once_though_the_new_path_fails() -> SimResult {
    let mut sim = Sim::booted(16, 4)?;
    let &[orphan, parent, ..] = &deepest_branch(&sim)[..] else {
        panic!("the tree is flat");
    };
    let is_sibling = |&node: &Node| sim.parent(node) == Some(parent) && node != orphan;
    let sibling = sim.running_nodes().find(is_sibling).unwrap();
    let boot = read_events(&mut sim, 0)?.last().unwrap().cursor;
    let others = Vec::from_iter(sim.all_nodes().filter(|&node| node != sibling));
    sim.cut(&[orphan], &others);
    // In steps shorter than the network's latency, so that the report has not been sent yet.
    let deadline = sim.now() + secs(30);
    while sim.parent(orphan) != Some(sibling) {
        assert!(sim.now() < deadline, "its sibling does not adopt it");
        sim.run_for(Duration::from_micros(20))?;
    }
    sim.crash(parent);
    sim.heal();
    // Each new path of the sibling makes the orphan repeat itself.
    for _ in 0..3 {
        sim.run_for(secs(3))?;
        sim.break_connections(sibling);
    }
    sim.run_for(secs(5))?;

    let mut events = read_events(&mut sim, boot)?;
    let cause = format!("now under {},", node_name(sibling));
    events.retain(|event| event.nodes == node_name(orphan) && event.cause.starts_with(&cause));
    assert_eq!(events.len(), 1, "{events:?}");
    Ok(())
}

fn read_events(sim: &mut Sim, after: u64) -> SimResult<Vec<ClusterEventInfo>> {
    let follow = false;
    match sim.call(Request::Await(Await::EventLog { after, follow }))? {
        Response::EventLog(events) => Ok(events),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_tree_returns_to_its_shape() -> SimResult {
    let mut sim = Sim::booted(15, 2)?;
    let before = sim.tree()?;
    let inner = deepest_branch(&sim)[1];
    sim.crash(inner);
    sim.await_convergence()?;
    assert_ne!(sim.tree()?, before);
    sim.start(inner);
    sim.await_convergence()?;
    assert_eq!(sim.tree()?, before);
    Ok(())
}

#[test]
fn nodes_that_die_during_the_start_hold_up_no_other() -> SimResult {
    let mut sim = Sim::new(Config::new(40, 2));
    sim.all_nodes().for_each(|node| sim.start(node));
    sim.run_until(secs(10), "some have joined", |sim| {
        sim.running_nodes()
            .filter(|&node| sim.parent(node).is_some())
            .count()
            > 8
    })?;
    let attached: Vec<_> = workers(&sim)
        .into_iter()
        .filter(|&node| node > 2 && sim.parent(node).is_some())
        .collect();
    attached.iter().take(4).for_each(|&node| sim.crash(node));
    sim.audit()
}

#[test]
fn a_node_that_reaches_only_one_late_joiner_still_attaches() -> SimResult {
    let mut sim = Sim::booted(7, 2)?;
    let branch = deepest_branch(&sim);
    let (leaf, hermit) = (
        branch[0],
        *workers(&sim)
            .iter()
            .find(|node| !branch.contains(node))
            .unwrap(),
    );
    let others: Vec<_> = sim
        .all_nodes()
        .filter(|&node| node != leaf && node != hermit)
        .collect();
    sim.cut(&[hermit], &others);
    sim.cut(&others, &[hermit]);
    sim.run_until(secs(30), "it hangs below the leaf", |sim| {
        sim.parent(hermit) == Some(leaf)
    })?;
    sim.run_for(millis(100))?;
    let write = sim.begin_kvs_op(&[hermit], KvsOp::put("k", "v"));
    sim.finish(write)?;
    sim.heal();
    sim.audit()
}
