//! What an instance does in each kind of trouble, one story a test.

mod accounts;
mod agents;
mod ahead;
mod copies;
mod council;
mod family;
mod fences;
mod files;
mod history;
mod jobs;
mod launches;
mod membership;
mod operations;
mod payloads;
mod rights;
mod sabotage;
mod scenarios;
mod storage;
mod store;
mod tree;
mod upgrades;
mod writers;

use banyan_api::message::Error;
use banyan_simnet::{Failure, Id, Net, Node, Verdict};

/// Waits for a command that the instance must answer with an error.
fn error_of(net: &mut Net, command: Id) -> Verdict<Error> {
    match net.outcome(command)? {
        Err(Failure::Error(error)) => Ok(error),
        outcome => panic!("{outcome:?} is no error of the instance"),
    }
}

/// Every machine crashes and starts again.
fn lose_power(net: &mut Net) {
    net.all().for_each(|node| net.crash(node));
    net.all().for_each(|node| net.start(node));
}

/// The nodes without a vote, in order.
fn workers(net: &Net) -> Vec<Node> {
    let voters = net.voters();
    net.running()
        .filter(|node| !voters.contains(node))
        .collect()
}

/// The voters that do not lead, in order.
fn followers(net: &Net) -> Vec<Node> {
    let voters = net.voters().into_iter();
    voters.filter(|&voter| voter != net.root()).collect()
}

fn follower(net: &Net) -> Node {
    followers(net)[0]
}

/// A node as far from the root as any, and its ancestors, nearest first.
fn deepest_branch(net: &Net) -> Vec<Node> {
    let branch =
        |node| std::iter::successors(Some(node), |&node| net.parent(node)).collect::<Vec<_>>();
    net.running().map(branch).max_by_key(Vec::len).unwrap()
}
