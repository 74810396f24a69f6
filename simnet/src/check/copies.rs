//! A machine that was started from an image takes nothing from the instance.

use super::{Invariant, Verdict};
use crate::machine::node_at;
use crate::{Net, Node};

impl Net {
    /// After each turn of an agent that is no copy.
    pub(crate) fn check_copies(&self, node: Node) -> Verdict {
        let copies = &self.copies;
        if copies.machines.is_empty() {
            return Ok(());
        }
        let Some(agent) = self.inspect(node) else {
            return Ok(());
        };
        let has_left = copies.generations.contains(&agent.memory.generation);
        Invariant::NotDisplaced.require(!has_left, || {
            format!("n{node} has left its council for a copy that was recovered on a test host")
        })?;
        let state = agent.state.filter(|_| agent.leads_in.is_some());
        let mut members = state.iter().flat_map(|state| state.nodes.roster().iter());
        members.try_for_each(|(rank, member)| {
            let machine = node_at(member.contact.address);
            Invariant::NotDisplaced.require(!copies.machines.contains_key(&machine), || {
                format!("n{machine}, which runs on a copied disk, has taken {rank}")
            })
        })
    }
}
