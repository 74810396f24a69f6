//! Records the cluster events that no other entry shows, such as elections, suspicions and changes of parent.

use std::collections::BTreeMap;

use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{Reparent, ReparentReason};
use banyan_state::{ClusterEvent, Command, Service};

use crate::leader::context::{Context, InFlight};

/// With more distinct changes of parent than this in one tick, the events do not name the parents.
const MAX_NAMED_REPARENTS: usize = 32;
/// With this many events waiting for the log, further ones are dropped.
const MAX_EVENTS: usize = 256;

#[derive(Default)]
pub struct EventRecorder {
    /// `Some` until this leader's election is recorded. The value is whether it was a hand-over.
    unrecorded_election: Option<bool>,
    suspects: NodeSet,
    reparents: BTreeMap<Reparent, NodeSet>,
    /// What each node has reported last, so that a repeated report makes no second event.
    last_reparents: BTreeMap<NodeId, Reparent>,
    events: Vec<ClusterEvent>,
    in_flight: InFlight,
}

fn describe_reparent(reason: ReparentReason, parent: &str) -> String {
    match reason {
        ReparentReason::Silence => format!("{parent} fell silent"),
        ReparentReason::Dropped => format!("it lost its connection to {parent}"),
        ReparentReason::NoPath => format!("{parent} could not reach the leader"),
        ReparentReason::Rebalance => format!("it has found a better place than under {parent}"),
    }
}

impl EventRecorder {
    pub fn new(is_hand_over: bool) -> Self {
        Self {
            unrecorded_election: Some(is_hand_over),
            ..Self::default()
        }
    }

    pub fn record(&mut self, event: ClusterEvent) {
        if !event.nodes.is_empty() && self.events.len() < MAX_EVENTS {
            self.events.push(event);
        }
    }

    pub fn handle_reparented(&mut self, nodes: &NodeSet, moved: Reparent) {
        for node in nodes.iter() {
            if self.last_reparents.insert(node, moved) != Some(moved) {
                self.reparents.entry(moved).or_default().insert(node);
            }
        }
    }

    pub fn handle_tick(&mut self, cx: &Context) {
        let (node_table, is_many) = (cx.state.nodes(), self.reparents.len() > MAX_NAMED_REPARENTS);
        let mut causes = BTreeMap::<_, NodeSet>::new();
        for (Reparent { from, to, reason }, nodes) in std::mem::take(&mut self.reparents) {
            let cause = if is_many {
                describe_reparent(reason, "its parent")
            } else {
                let reason = describe_reparent(reason, node_table.name(from));
                format!("now under {}, as {reason}", node_table.name(to))
            };
            *causes.entry(cause).or_default() |= &nodes;
        }
        for (cause, nodes) in causes {
            self.record(ClusterEvent::new("reparent", nodes, cause));
        }
    }

    pub fn propose_events(&mut self, cx: &mut Context) {
        let (state, up) = (cx.state, cx.state.nodes().up());
        if let Some(me) = cx.overlay.node_id()
            && let Some(is_hand_over) = self.unrecorded_election.take()
        {
            let last_leader = state.council().owner(Service::Kvs);
            let cause = match last_leader.map(|last| (last.owner, state.nodes().name(last.owner))) {
                None => "the instance is new".into(),
                Some((last, _)) if last == me => {
                    "it has restarted, or had lost its majority".into()
                }
                Some((_, name)) if is_hand_over => format!("{name} has handed over"),
                Some((_, name)) => format!("the voters have lost contact with {name}"),
            };
            let cause = format!("it leads in term {}, as {cause}", cx.replica.term());
            self.record(ClusterEvent::new("elect", me, cause));
        }
        let suspects = &cx.overlay.suspects() & up;
        if suspects != self.suspects {
            let suspected = &suspects - &self.suspects;
            let cause = "its neighbours in the mesh get no answer";
            self.record(ClusterEvent::new("suspect", suspected, cause));
            let cleared = &(&self.suspects - &suspects) & up;
            self.record(ClusterEvent::new("clear", cleared, "it answers again"));
            self.suspects = suspects;
        }
        if !self.events.is_empty() && self.in_flight.is_idle(cx) {
            let command = Command::ClusterEvents(self.events.clone());
            if self.in_flight.propose(cx, command) {
                self.events.clear();
            }
        }
    }
}
