//! Checks an agent's internal state after each of its turns: the tree's shape, unique leaders and service
//! owners, and the resources that the log has allocated.

use std::collections::BTreeMap;

use banyan_agent::Inspection;
use banyan_base::NodeId;
use banyan_overlay::{Generation, InstanceId};
use banyan_state::{Service, State};

use super::replicas::{LogPosition, log_position};
use super::resources::check_resources;
use super::{Invariant, SimResult};
use crate::machine::{Machine, node_at};
use crate::{Config, Node};

#[derive(Default)]
pub(crate) struct AgentChecker {
    /// The node that each agent considered its parent after its last turn.
    parents: Vec<Option<Node>>,
    instance: Option<InstanceId>,
    /// The first agent that was seen leading in each term.
    leaders: BTreeMap<(Generation, u64), Node>,
    /// The first owner that was seen for each epoch of each service.
    service_owners: BTreeMap<(Generation, Service, u64), NodeId>,
    /// The latest entry whose resources have been checked.
    last_checked: LogPosition,
}

impl AgentChecker {
    pub fn check(&mut self, machines: &[Machine], node: Node, config: &Config) -> SimResult {
        let Some(agent) = machines[node].inspect() else {
            return Ok(());
        };
        self.parents.resize(machines.len(), None);
        let edge = agent.overlay.parent();
        self.parents[node] = edge.map(|edge| node_at(edge.contact.address));
        Invariant::TreeShape.require(!self.is_in_loop(machines, node), || {
            format!("n{node} is its own ancestor")
        })?;
        let children = agent.overlay.children().count() as u32;
        Invariant::TreeShape.require(children <= 2 * config.settings.fanout, || {
            format!("n{node} has {children} children")
        })?;
        self.check_leader(&agent, node)?;
        agent.state.map_or(Ok(()), |state| self.check_state(state))
    }

    /// Whether `node` is its own ancestor, by edges that both ends agree on. An edge can only appear in a
    /// turn of one of its ends, so checking after every turn finds every loop.
    fn is_in_loop(&self, machines: &[Machine], node: Node) -> bool {
        let ancestors = std::iter::successors(self.parents[node], |&next| self.parents[next]);
        let ancestors = ancestors.take(machines.len());
        let is_agreed = |member| parent_of(machines, member).is_some();
        let length = ancestors.clone().position(|ancestor| ancestor == node);
        length.is_some_and(|length| ancestors.take(length + 1).all(is_agreed))
    }

    fn check_leader(&mut self, agent: &Inspection, node: Node) -> SimResult {
        let Some((term, state)) = agent.leader_term.zip(agent.state) else {
            return Ok(());
        };
        let first = *self
            .leaders
            .entry((state.generation(), term))
            .or_insert(node);
        Invariant::OneOwner.require(first == node, || {
            format!("n{first} and n{node} both lead in term {term}")
        })
    }

    fn check_state(&mut self, state: &State) -> SimResult {
        if let Some(instance) = state.instance() {
            let first = *self.instance.get_or_insert(instance);
            Invariant::OneOwner.require(first == instance, || {
                format!("there are two instances, {first} and {instance}")
            })?;
        }
        for service in Service::ALL {
            if let Some(service_owner) = state.council().owner(service) {
                let (owner, epoch) = (service_owner.owner, service_owner.epoch);
                let key = (state.generation(), service, epoch);
                let first = *self.service_owners.entry(key).or_insert(owner);
                Invariant::OneOwner.require(first == owner, || {
                    format!("{first} and {owner} both own {service:?} in epoch {epoch}")
                })?;
            }
        }
        if self.last_checked < log_position(state) {
            self.last_checked = log_position(state);
            check_resources(state)?;
        }
        Ok(())
    }
}

/// The node's parent in the tree, if both ends agree that the edge exists.
pub(crate) fn parent_of(machines: &[Machine], node: Node) -> Option<Node> {
    let child = machines[node].inspect()?.overlay;
    let edge = child.parent()?;
    let parent = node_at(edge.contact.address);
    let mut child_edges = machines[parent].inspect()?.overlay.children();
    child_edges
        .any(|child_edge| (child_edge.id, child_edge.contact) == (edge.id, child.contact()))
        .then_some(parent)
}
