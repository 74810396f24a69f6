//! What an instance does in each kind of trouble, one story a test.

mod agents;
mod council;
mod jobs;
mod membership;
mod sabotage;
mod scenarios;
mod tree;

use banyan_api::message::Request;
use banyan_simnet::{Net, Node};

fn put(key: &str, value: &'static str) -> Request {
    Request::Change(banyan_simnet::put(key, value))
}

/// The nodes without a vote, in order.
fn workers(net: &Net) -> Vec<Node> {
    let voters = net.voters();
    net.running()
        .filter(|node| !voters.contains(node))
        .collect()
}

/// A voter that does not lead.
fn follower(net: &Net) -> Node {
    net.voters()
        .into_iter()
        .find(|&voter| voter != net.root())
        .unwrap()
}

/// A node as far from the root as any, and its ancestors, nearest first.
fn deepest_branch(net: &Net) -> Vec<Node> {
    let branch =
        |node| std::iter::successors(Some(node), |&node| net.parent(node)).collect::<Vec<_>>();
    net.running().map(branch).max_by_key(Vec::len).unwrap()
}
