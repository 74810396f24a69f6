//! Checks that a clone, which is a machine started from a disk image, neither takes a real node's id nor
//! draws a real node into its own council.

use super::{Invariant, SimResult};
use crate::machine::node_at;
use crate::{Node, Sim};

impl Sim {
    /// Called after each turn of an agent that is not a clone.
    pub(crate) fn check_clones(&self, node: Node) -> SimResult {
        let clones = &self.clones;
        if clones.machines.is_empty() {
            return Ok(());
        }
        let Some(agent) = self.inspect(node) else {
            return Ok(());
        };
        let generation = agent.meta.generation;
        let has_left = clones.recovered_generations.contains(&generation);
        Invariant::NotDisplaced.require(!has_left, || {
            format!("n{node} has left its council for a copy that was recovered on a test host")
        })?;
        let state = agent.state.filter(|_| agent.leader_term.is_some());
        let mut members = state
            .iter()
            .flat_map(|state| state.nodes().member_list().iter());
        members.try_for_each(|(node, member)| {
            let machine = node_at(member.contact.address);
            Invariant::NotDisplaced.require(!clones.machines.contains_key(&machine), || {
                format!("n{machine}, which runs on a copied disk, has taken {node}")
            })
        })
    }
}
