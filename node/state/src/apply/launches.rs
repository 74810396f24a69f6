//! Applies the steps of launches, and removes lost nodes from launches.

use std::collections::BTreeMap;

use banyan_base::{NodeId, NodeSet};
use banyan_sched::{
    EndCause, JobFact, KeeperId, LaunchFault, LaunchId, Layout, NodeLoss, Placement, Runner,
    hostlist,
};

use crate::{LaunchStep, State, StateEffect};

impl State {
    /// The node allocations: each node that prepares for a launch or cleans up after one, with its keeper.
    pub fn node_allocations(&self) -> impl Iterator<Item = (LaunchId, NodeId, KeeperId)> {
        let candidates = self.jobs.launches().flat_map(|launch| {
            let candidates = launch.candidates.iter();
            candidates.map(|(&node, candidate)| (launch.id, node, candidate.keeper))
        });
        let epilogs = self.jobs.epilog_allocations();
        candidates.chain(epilogs.map(|(id, node, allocation)| (id, node, allocation.keeper)))
    }

    pub(crate) fn begin_launch(&mut self, placement: &Placement) {
        let is_available = |own: &Placement| {
            self.is_layout_available(&own.layout) && self.is_layout_available(&own.spares)
        };
        if is_available(placement) && placement.components.iter().all(is_available) {
            self.jobs
                .begin_launch(self.stamp, &self.settings.rules, placement, &self.nodes);
        }
    }

    pub(crate) fn apply_launch_step(&mut self, id: LaunchId, step: LaunchStep) {
        match step {
            LaunchStep::DropNodes(nodes, fault) => self.drop_nodes(id, &nodes, &fault),
            LaunchStep::AddNodes(layout) if self.is_layout_available(&layout) => {
                (self.jobs).add_candidates(self.stamp, id, &layout, &self.nodes)
            }
            LaunchStep::PutBack => self.jobs.put_back_in_queue(self.stamp, id),
            LaunchStep::Fail(reason) if self.jobs.launch(id).is_some() => {
                (self.jobs).end_with_cause(self.stamp, id.job, EndCause::Spawn, reason.into())
            }
            LaunchStep::Start(layout) => {
                self.jobs
                    .complete_launch(self.stamp, &self.settings.rules, id, layout, &self.nodes)
            }
            LaunchStep::AddNodes(_) | LaunchStep::Fail(_) => {}
            LaunchStep::CleanedUp(nodes, drain_reason) => {
                for node in nodes.iter() {
                    // A failed prolog has drained the node already.
                    if let Some(freed) = self.jobs.free_epilog_allocation(id, node)
                        && !freed.prolog_failed
                        && let Some(reason) = &drain_reason
                    {
                        self.auto_drain(node, reason);
                    }
                }
            }
        }
    }

    /// Ends the node allocations for which `is_lost` is true, without waiting for their epilogs. Those nodes
    /// must show that they have cleaned up before they get more work.
    pub(crate) fn lose_node_allocations(
        &mut self,
        loss: NodeLoss,
        is_lost: impl Fn(&Self, NodeId, KeeperId) -> bool,
    ) {
        let mut launches = BTreeMap::<_, NodeSet>::new();
        for (id, node, keeper) in self.node_allocations() {
            if is_lost(self, node, keeper) {
                launches.entry(id).or_default().insert(node);
            }
        }
        for (id, nodes) in launches {
            let fault = LaunchFault::Lost(self.jobs.reason(JobFact::CandidateLost(loss)));
            self.drop_nodes(id, &nodes, &fault);
            for node in nodes.iter() {
                self.jobs.free_epilog_allocation(id, node);
                self.effects.push(StateEffect::NodeLost(node));
            }
        }
    }

    fn drop_nodes(&mut self, id: LaunchId, node_ids: &NodeSet, fault: &LaunchFault) {
        let Some(launch) = self.jobs.launch(id) else {
            return;
        };
        let mut nodes = Vec::from_iter(node_ids.iter());
        nodes.retain(|node| launch.candidates.contains_key(node));
        let name = |&node: &NodeId| self.nodes.name(node);
        nodes.sort_by(|a, b| hostlist::natural_order(name(a), name(b)));
        if let LaunchFault::Prolog(reason) = fault {
            nodes.iter().for_each(|&node| self.auto_drain(node, reason));
        }
        self.jobs
            .drop_faulty_nodes(self.stamp, id, &nodes, fault, &self.nodes);
    }

    /// Whether every node of the layout takes jobs, and still has the keeper that the layout names.
    fn is_layout_available(&self, layout: &Layout) -> bool {
        let mut shares = layout.shares();
        shares.all(|share| {
            self.available_keeper(share.node).map(Runner::Keeper) == Some(share.runner)
        })
    }

    /// The node's keeper, if the node is up and not drained.
    pub(crate) fn available_keeper(&self, node: NodeId) -> Option<KeeperId> {
        let (member, record) = self.nodes.get(node)?;
        let takes_jobs = member.up && record.drained.is_none();
        record.keeper.filter(|_| takes_jobs)
    }
}
