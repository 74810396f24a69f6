//! Applies the entries that admit and remove nodes, mark them up or down, and move services between them.

use banyan_base::{NodeId, NodeSet};
use banyan_protocol::JoinRequest;
use banyan_sched::{ClusterVersion, Event, NodeLoss};

use crate::{JoinCheck, NodeFact, NodeReason, NodeUp, Service, State};

impl State {
    pub(crate) fn admit_nodes(&mut self, requests: Vec<JoinRequest>) {
        let [mut taken_over, mut new, mut restarted] = <[NodeSet; 3]>::default();
        for request in requests {
            if self.nodes.check_join(&request) != JoinCheck::Allowed {
                continue;
            }
            let peer = request.contact.peer;
            let same_peer = self.nodes.node_of_peer(peer);
            let same_name = self.nodes.find(&request.name).ok();
            let group = match (same_peer, same_name) {
                (Some(_), _) => &mut restarted,
                (None, Some(_)) => &mut taken_over,
                (None, None) => &mut new,
            };
            // A known agent that asks for the name of another node displaces that node.
            if let (Some(own), Some(displaced)) = (same_peer, same_name)
                && own != displaced
            {
                let cause = self.reason(NodeFact::Displaced);
                self.remove_nodes(&displaced.into(), NodeLoss::Replaced, cause);
            }
            // An agent with a new state directory takes over the node. The node is down until that agent
            // reports to the leader. That may never happen, so no launch may wait for the node.
            if let (None, Some(taken)) = (same_peer, same_name)
                && self.version() >= ClusterVersion::V2
            {
                self.lose_node_allocations(NodeLoss::Restarted, |_, node, _| node == taken);
            }
            self.nodes.admit(request, &self.settings.rules);
            self.nodes.node_of_peer(peer).map(|node| group.insert(node));
        }
        self.record_fact("join", &taken_over, NodeFact::TakenOver);
        self.record_fact("join", &new, NodeFact::FirstJoin);
        self.record_fact("restart", &restarted, NodeFact::AgentRestarted);
        self.sync_voters();
        self.send_inventory();
    }

    /// Removes nodes, and gives their tasks and node allocations up for lost. `cause` goes into the event
    /// log.
    pub(crate) fn remove_nodes(&mut self, nodes: &NodeSet, loss: NodeLoss, cause: NodeReason) {
        self.lose_work_on(nodes, loss);
        self.record_event("remove", nodes, cause);
        for node in nodes.iter() {
            self.nodes.remove(node);
            self.reboots.remove(&node);
        }
    }

    pub(crate) fn mark_down(&mut self, nodes: &NodeSet, reason: NodeReason) {
        self.lose_node_allocations(NodeLoss::Down, |_, node, _| nodes.contains(node));
        let were_up = nodes & self.nodes.up();
        for (attempt, node) in self.shares_on(&were_up) {
            self.record_job_event(attempt.job, Event::NodeDown(self.nodes.name(node).into()));
        }
        self.record_event("down", &were_up, reason.clone());
        for node in nodes.iter() {
            self.nodes.mark_down(node, &reason);
        }
    }

    /// Marks nodes up. If a node has a new keeper, the work of its old keeper is lost.
    pub(crate) fn mark_up(&mut self, node_ups: Vec<NodeUp>) {
        let was_up = self.nodes.up().clone();
        let (mut nodes, mut has_new_details) = (NodeSet::default(), false);
        for node_up in node_ups {
            if self.nodes.is_listed(&node_up) {
                self.nodes.mark_up(&node_up);
                nodes.insert(node_up.node);
                has_new_details |= self.version() >= ClusterVersion::V2
                    && self.nodes.set_details(node_up.node, node_up.details);
            }
        }
        if has_new_details {
            self.send_inventory();
        }
        self.record_fact("up", &(&nodes - &was_up), NodeFact::Attached);
        self.lose_node_allocations(NodeLoss::Restarted, |state, node, keeper| {
            matches!(state.nodes.get(node), Some((_, record)) if record.keeper != Some(keeper))
        });
        for (attempt, node) in self.shares_on(&nodes) {
            let running = self.jobs.attempt(attempt);
            let share = running.and_then(|running| running.remaining.get(&node));
            if share.and_then(|(runner, _)| runner.keeper()) != self.nodes.keeper(node) {
                self.lose_share(attempt, node, NodeLoss::BackWithoutTasks);
            } else if !was_up.contains(node) {
                self.record_job_event(attempt.job, Event::NodeBack(self.nodes.name(node).into()));
            }
        }
    }

    /// Copies the council's voters into the member list.
    pub(super) fn sync_voters(&mut self) {
        self.nodes.set_voters(self.council.voters());
    }

    pub(crate) fn assign_service(&mut self, service: Service, owner: NodeId, pinned: bool) {
        if let Some(old) = self.council.owner(service).filter(|old| old.owner != owner) {
            let from = self.nodes.name(old.owner).into();
            let fact = match (pinned, old.pinned) {
                (true, _) => NodeFact::ServicePinned { service, from },
                (_, true) => NodeFact::ServiceUnpinned { service, from },
                _ => NodeFact::ServiceFollowsLeader { service, from },
            };
            self.record_fact("move", &owner.into(), fact);
        }
        self.council.assign_service(service, owner, pinned);
    }
}
