//! Draining nodes. An operator can end any drain. A drain that a health script or a reboot caused also ends
//! by itself.

use banyan_base::{NodeId, NodeSet};
use banyan_sched::ClusterVersion;

use crate::{Drain, DrainUntil, NodeFact, NodeReason, State};

impl State {
    /// What ends the node's drain, if it has one.
    pub fn drained_until(&self, node: NodeId) -> Option<DrainUntil> {
        Some(self.nodes.get(node)?.1.drained.as_ref()?.until)
    }

    /// Drains the nodes, or undrains them if `drain` is `None`. `cause` goes into the event log.
    pub(crate) fn set_drain(&mut self, nodes: &NodeSet, drain: Option<Drain>, cause: NodeReason) {
        let is_affected = |&node: &NodeId| drain.is_some() || self.drained_until(node).is_some();
        let node_ids = NodeSet::from_iter(nodes.iter().filter(is_affected));
        let event = if drain.is_some() { "drain" } else { "undrain" };
        self.record_event(event, &node_ids, cause);
        for node in node_ids.iter() {
            self.nodes
                .update(node, |record| record.drained = drain.clone());
        }
    }

    /// Drains the nodes because of a fault, with the same reason in the drain and in the event log.
    pub(super) fn drain(&mut self, nodes: &NodeSet, reason: NodeReason, until: DrainUntil) {
        let drain = Drain {
            is_fault: self.version() >= ClusterVersion::V2,
            ..Drain::new(reason.clone(), until)
        };
        self.set_drain(nodes, Some(drain), reason);
    }

    /// Drains a node until an operator undrains it. If it is drained like that already, the old reason stays.
    pub(crate) fn auto_drain(&mut self, node: NodeId, reason: &str) {
        if self.drained_until(node) != Some(DrainUntil::Undrained) {
            self.drain(&node.into(), reason.into(), DrainUntil::Undrained);
        }
    }

    pub(crate) fn apply_health_result(&mut self, node: NodeId, failure: Option<String>) {
        match (self.drained_until(node), failure) {
            (None, Some(reason)) => self.drain(&node.into(), reason.into(), DrainUntil::Healthy),
            (Some(DrainUntil::Healthy), None) => {
                self.set_drain(&node.into(), None, self.reason(NodeFact::HealthyAgain));
                self.drain_for_reboot(node);
            }
            _ => {}
        }
    }
}
