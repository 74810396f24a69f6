//! Stories: tests with a fixed script, which show what an instance does under each kind of fault.

mod accounts;
mod agents;
mod council;
mod disk_images;
mod federation;
mod fences;
mod files;
mod history;
mod jobs;
mod launches;
mod membership;
mod operations;
mod payloads;
mod preemption;
mod prefill;
mod rights;
mod sabotage;
mod scenarios;
mod site_programs;
mod start_limits;
mod storage;
mod store;
mod tree;
mod upgrades;
mod usage;
mod users;
mod writers;

use banyan_api::message::Error;
use banyan_simnet::{CommandFailure, CommandId, Node, Sim, SimResult};

/// Waits for a command that the instance must answer with an error.
fn error_of(sim: &mut Sim, command: CommandId) -> SimResult<Error> {
    match sim.outcome(command)? {
        Err(CommandFailure::Error(error)) => Ok(error),
        outcome => panic!("{outcome:?} is no error of the instance"),
    }
}

/// Every machine crashes and starts again.
fn lose_power(sim: &mut Sim) {
    sim.all_nodes().for_each(|node| sim.crash(node));
    sim.all_nodes().for_each(|node| sim.start(node));
}

/// The nodes without a vote, in order.
fn workers(sim: &Sim) -> Vec<Node> {
    let voters = sim.voters();
    sim.running_nodes()
        .filter(|node| !voters.contains(node))
        .collect()
}

/// The voters that do not lead, in order.
fn followers(sim: &Sim) -> Vec<Node> {
    let voters = sim.voters().into_iter();
    voters
        .filter(|&voter| voter != sim.expect_leader())
        .collect()
}

fn follower(sim: &Sim) -> Node {
    followers(sim)[0]
}

/// A node as far from the root as any, and its ancestors, nearest first.
fn deepest_branch(sim: &Sim) -> Vec<Node> {
    let branch =
        |node| std::iter::successors(Some(node), |&node| sim.parent(node)).collect::<Vec<_>>();
    sim.running_nodes()
        .map(branch)
        .max_by_key(Vec::len)
        .unwrap()
}
