//! Finds the nodes of a [`Cluster`] by their role or place in the tree, and crashes several nodes at once.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Cluster, Signal, send_signal, wait_for, wait_until};

/// The number in a node's name, such as 3 for `"n3"`.
#[track_caller]
pub fn node_number(name: &Value) -> usize {
    let digits = name.as_str().and_then(|name| name.strip_prefix('n'));
    digits
        .and_then(|digits| digits.parse().ok())
        .expect("a node's name")
}

impl Cluster {
    /// All nodes but these.
    pub fn nodes_except(&self, nodes: &[usize]) -> Vec<usize> {
        (0..self.size())
            .filter(|node| !nodes.contains(node))
            .collect()
    }

    /// Each attached node and its parent.
    #[track_caller]
    pub fn tree(&self) -> BTreeMap<usize, Option<usize>> {
        let edge = |edge: &Value| {
            let parent = Some(&edge["parent"]).filter(|parent| !parent.is_null());
            (node_number(&edge["name"]), parent.map(node_number))
        };
        self.list("tree").iter().map(edge).collect()
    }

    /// Waits until the tree has exactly `nodes`, which must be sorted, and returns the tree.
    #[track_caller]
    pub fn await_tree(&self, nodes: &[usize]) -> BTreeMap<usize, Option<usize>> {
        wait_for(&format!("a tree of {nodes:?}"), || {
            Some(self.tree()).filter(|tree| tree.keys().eq(nodes))
        })
    }

    /// Waits until all nodes are attached and none has more than `fanout` children, and returns the tree. The
    /// root may have 2 × `fanout`, because it also keeps the children that belong to its own node id.
    #[track_caller]
    pub fn await_balanced_tree(&self, fanout: usize) -> BTreeMap<usize, Option<usize>> {
        wait_for("the tree to take its proper shape", || {
            let tree = self.tree();
            let is_balanced = tree.iter().all(|(&node, parent)| {
                let children = tree.values().filter(|&&other| other == Some(node)).count();
                children <= if parent.is_none() { 2 * fanout } else { fanout }
            });
            (is_balanced && tree.len() == self.size()).then_some(tree)
        })
    }

    /// In a cluster of fanout 2: a node, its parent and its grandparent, which is not the root.
    /// At most one of the two ancestors votes, so the council outlives them.
    #[track_caller]
    pub fn await_ancestor_chain(&self) -> [usize; 3] {
        wait_for("a node three levels down", || {
            let (tree, voters) = (self.await_balanced_tree(2), self.voters());
            let parent_of = |node| tree.get(&node).copied().flatten();
            tree.keys().find_map(|&node| {
                let (parent, grandparent) = (parent_of(node)?, parent_of(parent_of(node)?)?);
                parent_of(grandparent)?;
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
            node_number(&service["owner"]),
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
        let mut numbers: Vec<_> = matching.map(|node| node_number(&node["name"])).collect();
        numbers.sort();
        numbers
    }

    /// Waits until the voters are exactly `nodes`, which must be sorted.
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
            // A keeper without tasks may have exited already, when it saw its agent die.
            let _ =
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(keeper as i32), Signal::SIGKILL);
        }
        nodes.iter().for_each(|&node| _ = self.await_exit(node));
        instant
    }
}
