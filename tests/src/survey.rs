//! Who is what in a [`Cluster`], by node number, and faults that hit several nodes at once.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Cluster, Signal, send_signal, wait_for, wait_until};

/// The number of the node whose name this is.
#[track_caller]
pub fn number(name: &Value) -> usize {
    let digits = name.as_str().and_then(|name| name.strip_prefix('n'));
    digits
        .and_then(|digits| digits.parse().ok())
        .expect("a node's name")
}

impl Cluster {
    /// All nodes but these.
    pub fn others(&self, nodes: &[usize]) -> Vec<usize> {
        (0..self.size())
            .filter(|node| !nodes.contains(node))
            .collect()
    }

    /// Each attached node and its parent.
    #[track_caller]
    pub fn tree(&self) -> BTreeMap<usize, Option<usize>> {
        let edge = |edge: &Value| {
            let parent = Some(&edge["parent"]).filter(|parent| !parent.is_null());
            (number(&edge["name"]), parent.map(number))
        };
        self.list("tree").iter().map(edge).collect()
    }

    /// Waits until the tree has exactly these nodes, which are in order, and gives it.
    #[track_caller]
    pub fn await_tree(&self, nodes: &[usize]) -> BTreeMap<usize, Option<usize>> {
        wait_for(&format!("a tree of {nodes:?}"), || {
            Some(self.tree()).filter(|tree| tree.keys().eq(nodes))
        })
    }

    /// Waits until all nodes are attached and none has more than `fanout` children, and gives the
    /// tree. The root may have as many again, because it also keeps the children of its rank.
    #[track_caller]
    pub fn await_proper_tree(&self, fanout: usize) -> BTreeMap<usize, Option<usize>> {
        wait_for("the tree to take its proper shape", || {
            let tree = self.tree();
            let is_proper = tree.iter().all(|(&node, parent)| {
                let children = tree.values().filter(|&&other| other == Some(node)).count();
                children <= if parent.is_none() { 2 * fanout } else { fanout }
            });
            (is_proper && tree.len() == self.size()).then_some(tree)
        })
    }

    /// In a cluster of fanout 2: a node, its parent and its grandparent, which is not the root.
    /// At most one of the two ancestors votes, so the council outlives them.
    #[track_caller]
    pub fn await_deep_line(&self) -> [usize; 3] {
        wait_for("a node three levels down", || {
            let (tree, voters) = (self.await_proper_tree(2), self.voters());
            let above = |node| tree.get(&node).copied().flatten();
            tree.keys().find_map(|&node| {
                let (parent, grandparent) = (above(node)?, above(above(node)?)?);
                above(grandparent)?;
                let both_vote = voters.contains(&parent) && voters.contains(&grandparent);
                (!both_vote).then_some([node, parent, grandparent])
            })
        })
    }

    /// The owner of a service, and its epoch.
    #[track_caller]
    pub fn service(&self, name: &str) -> (usize, u64) {
        let services = self.list("services");
        let service = services
            .iter()
            .find(|service| service["name"] == name)
            .expect("the service exists");
        (
            number(&service["owner"]),
            service["epoch"].as_u64().expect("an epoch"),
        )
    }

    /// The node that leads the council and is the root of the tree.
    #[track_caller]
    pub fn leader(&self) -> usize {
        self.service("kvs").0
    }

    /// The nodes that vote, in order.
    #[track_caller]
    pub fn voters(&self) -> Vec<usize> {
        self.nodes_where("council", true)
    }

    /// The nodes whose entry in `nodes` has this value, in order.
    #[track_caller]
    pub fn nodes_where(&self, field: &str, value: impl Into<Value>) -> Vec<usize> {
        let (value, nodes) = (value.into(), self.list("nodes"));
        let matching = nodes.iter().filter(|node| node[field] == value);
        let mut numbers: Vec<_> = matching.map(|node| number(&node["name"])).collect();
        numbers.sort();
        numbers
    }

    /// Waits until exactly these nodes vote, which are in order.
    #[track_caller]
    pub fn await_voters(&self, nodes: &[usize]) {
        wait_until(&format!("a council of {nodes:?}"), || {
            self.voters() == nodes
        });
    }

    /// Kills the agents and keepers of these nodes together, as a power cut would, and returns
    /// the instant at which it did.
    #[track_caller]
    pub fn crash(&mut self, nodes: &[usize]) -> std::time::Instant {
        let keepers: Vec<_> = nodes.iter().map(|&node| self.keeper_pid(node)).collect();
        let instant = std::time::Instant::now();
        for pid in nodes.iter().map(|&node| self.pid(node)) {
            send_signal(pid, Signal::SIGKILL);
        }
        for keeper in keepers {
            // One with nothing to hold may have left already, on seeing its agent go.
            let _ =
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(keeper as i32), Signal::SIGKILL);
        }
        nodes.iter().for_each(|&node| _ = self.await_exit(node));
        instant
    }
}
