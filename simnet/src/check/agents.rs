//! What is checked inside an agent after each of its turns.

use std::collections::BTreeMap;

use banyan_node::core::Inspection;
use banyan_node::state::{Service, State};
use banyan_overlay::{Generation, InstanceId, Rank};
use banyan_sched::{Amounts, Catalog, NodeId};

use super::{Invariant, Verdict};
use crate::machine::{Machine, node_at};
use crate::{Config, Node};

#[derive(Default)]
pub(crate) struct Watch {
    /// Whom each agent took for its parent after its last turn.
    parents: Vec<Option<Node>>,
    instance: Option<InstanceId>,
    leaders: BTreeMap<(Generation, u64), Node>,
    owners: BTreeMap<(Generation, Service, u64), Rank>,
    /// The latest entry whose state has been checked.
    checked: (Generation, u64),
}

impl Watch {
    pub fn check(&mut self, machines: &[Machine], node: Node, config: &Config) -> Verdict {
        let Some(agent) = machines[node].inspect() else {
            return Ok(());
        };
        self.parents.resize(machines.len(), None);
        self.parents[node] = agent
            .overlay
            .parent()
            .map(|edge| node_at(edge.contact.address));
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

    /// An edge comes to exist in a turn of one of its ends, so no loop escapes this.
    fn is_in_loop(&self, machines: &[Machine], node: Node) -> bool {
        let ancestors = || {
            std::iter::successors(self.parents[node], |&next| self.parents[next])
                .take(machines.len())
        };
        let length = ancestors().position(|ancestor| ancestor == node);
        length.is_some_and(|length| {
            ancestors()
                .take(length + 1)
                .all(|member| parent_of(machines, member).is_some())
        })
    }

    fn check_leader(&mut self, agent: &Inspection, node: Node) -> Verdict {
        let Some((term, state)) = agent.leads_in.zip(agent.state) else {
            return Ok(());
        };
        let first = *self.leaders.entry((state.generation, term)).or_insert(node);
        Invariant::OneOwner.require(first == node, || {
            format!("n{first} and n{node} both lead in term {term}")
        })
    }

    fn check_state(&mut self, state: &State) -> Verdict {
        if let Some(instance) = state.instance {
            let first = *self.instance.get_or_insert(instance);
            Invariant::OneOwner.require(first == instance, || {
                format!("there are two instances, {first} and {instance}")
            })?;
        }
        for service in Service::ALL {
            if let Some(ownership) = state.council.owner(service) {
                let (owner, epoch) = (ownership.owner, ownership.epoch);
                let first = *self
                    .owners
                    .entry((state.generation, service, epoch))
                    .or_insert(owner);
                Invariant::OneOwner.require(first == owner, || {
                    format!("{first} and {owner} both own {service:?} in epoch {epoch}")
                })?;
            }
        }
        if self.checked < (state.generation, state.index) {
            self.checked = (state.generation, state.index);
            check_resources(state)?;
        }
        Ok(())
    }
}

/// The node's parent, if both hold the edge.
pub(crate) fn parent_of(machines: &[Machine], node: Node) -> Option<Node> {
    let child = machines[node].inspect()?.overlay;
    let edge = child.parent()?;
    let parent = node_at(edge.contact.address);
    let mut held = machines[parent].inspect()?.overlay.children();
    held.any(|theirs| (theirs.id, theirs.contact) == (edge.id, child.contact()))
        .then_some(parent)
}

/// Sums up what jobs hold, apart from the table's own running totals.
fn check_resources(state: &State) -> Verdict {
    let mut given = BTreeMap::<Option<NodeId>, Amounts>::new();
    (state.jobs).for_each_holding(|node, held, _, _| *given.entry(node).or_default() += held);
    // Their nodes keep those within bounds, as the check of cores and memory at each start shows.
    for attempt in state.jobs.running().filter(|it| it.is_ahead) {
        for (&node, (_, held)) in &attempt.remaining {
            *given.entry(Some(node)).or_default() -= held;
        }
    }
    let licenses = state.settings.rules.licenses.iter();
    let licenses = Amounts::of(licenses.map(|(name, &count)| (name, count)));
    given.into_iter().try_for_each(|(node, given)| {
        let profile = node.and_then(|node| state.nodes.profile(node));
        let all = profile.map_or(&licenses, |profile| &profile.capacity);
        Invariant::NoCoreTwice.require(all.covers(&given), || {
            format!("the log gives out {given:?} of {node:?}, which has {all:?}")
        })
    })
}
