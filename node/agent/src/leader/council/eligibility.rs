//! Which nodes may vote, and which should vote only if no other node can.

use std::collections::BTreeSet;

use banyan_base::{NodeId, NodeSet};
use banyan_sched::hostlist;
use banyan_state::{Reboot, Service, State};

use crate::leader::nodes::presence::Presence;

#[derive(Default)]
pub struct Eligibility {
    /// The setting `council_nodes`, expanded. `None` if it is unset, or has not been read yet.
    council_nodes: Option<BTreeSet<String>>,
    /// Nodes that are rebooting or keep their state in memory, and that the council can do without.
    excluded: NodeSet,
    /// Nodes whose agents do not support the cluster version, and so could not read the log.
    outdated: NodeSet,
}

impl Eligibility {
    /// Works out anew which nodes should not vote. `next_leader` is the node that an operator wants to lead.
    ///
    /// A node that is outdated, or is not among the `council_nodes`, is not *eligible* and may never vote. A
    /// node that is rebooting or keeps its state in memory is eligible, but is *excluded* as long as better
    /// nodes can fill the council. To decide that, this method fills an imaginary council with the best
    /// nodes. Any node that it has to take is not excluded.
    ///
    /// For example, if the council's size is 3 and only two nodes keep their state on disk, one node with its
    /// state in memory may vote. Once a third node with its state on disk is usable (see `Presence::usable`),
    /// all nodes with their state in memory are excluded.
    pub fn update(&mut self, state: &State, presence: &Presence, next_leader: Option<NodeId>) {
        if let (None, Some(hosts)) = (&self.council_nodes, &state.settings().council_nodes) {
            let names = hostlist::expand(hosts).unwrap_or_default();
            self.council_nodes = Some(BTreeSet::from_iter(names));
        }
        let (health, volatile) = (&presence.health, &presence.health.volatile);
        let is_outdated = |node: &NodeId| health.reports[node].version < state.version();
        self.outdated = health.old_agents.iter().filter(is_outdated).collect();
        let mut excluded = state.rebooting();
        excluded |= volatile;
        if !excluded.is_empty() {
            let voters = state.nodes().voters() & state.nodes().up();
            let mut able = presence.usable().clone();
            // A voter that is up can go on voting even while it is not usable, as when it is suspect.
            able |= &voters;
            let requested = NodeSet::from_iter(next_leader);
            // In order of preference. A voter that has its state on disk and is about to reboot is safer than
            // one with its state in memory. Among the latter, the requested leader comes first, and then the
            // present voters, so that the council does not change needlessly.
            let tiers = [
                &able - &excluded,
                &voters - volatile,
                &able & &requested,
                voters,
                able,
            ];
            let size = largest_odd(self.count_eligible(state, state.nodes().all()));
            let mut chosen = NodeSet::default();
            let candidates = tiers.iter().flat_map(NodeSet::iter);
            for node in candidates.filter(|&node| self.is_eligible(state, node)) {
                if chosen.insert(node) && chosen.len() == size {
                    break;
                }
            }
            excluded -= &chosen;
        }
        self.excluded = excluded;
    }

    /// Counts the eligible ones among `nodes`, up to the council's configured size.
    pub fn count_eligible(&self, state: &State, nodes: &NodeSet) -> usize {
        let listed = nodes.iter().filter(|&node| self.is_eligible(state, node));
        listed.take(state.settings().council as usize).count()
    }

    fn is_eligible(&self, state: &State, node: NodeId) -> bool {
        let is_listed = |names: &BTreeSet<String>| names.contains(state.nodes().name(node));
        !self.outdated.contains(node) && self.council_nodes.as_ref().is_none_or(is_listed)
    }

    /// Why the node should not vote, worded to follow the node's name.
    pub fn reason_not_to_vote(&self, state: &State, node: NodeId) -> Option<&'static str> {
        match self.excluded.contains(node) {
            _ if self.outdated.contains(node) => {
                Some("runs an older release, which cannot read the log; upgrade it")
            }
            _ if !self.is_eligible(state, node) => {
                Some("is not among the council_nodes, which alone may vote or own a service")
            }
            true if is_rebooting(state, node) => Some(REBOOTING_REASON),
            true => Some("keeps its state in memory, and others can vote"),
            false => None,
        }
    }

    /// Why the node may not own the service, worded to follow the node's name.
    pub fn reason_not_to_own(
        &self,
        state: &State,
        service: Service,
        node: NodeId,
    ) -> Option<&'static str> {
        match service {
            _ if !state.nodes().is_up(node) => Some("is down"),
            _ if is_rebooting(state, node) => Some(REBOOTING_REASON),
            _ if service != Service::Kvs && self.is_eligible(state, node) => None,
            _ => self.reason_not_to_vote(state, node),
        }
    }
}

const REBOOTING_REASON: &str = "is being rebooted";

fn is_rebooting(state: &State, node: NodeId) -> bool {
    state
        .reboots()
        .get(&node)
        .is_some_and(Reboot::is_in_progress)
}

/// The largest odd number up to `limit`, and at least 1.
pub fn largest_odd(limit: usize) -> usize {
    limit.saturating_sub(1) / 2 * 2 + 1
}
