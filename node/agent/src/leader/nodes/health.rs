//! Keeps each node's latest health report, and drains or resumes nodes as their health scripts fail or pass.

use std::collections::BTreeMap;

use banyan_api::operations::NodeHealth;
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{Contact, PeerId};
use banyan_protocol::health::HealthReport;
use banyan_sched::ClusterVersion;
use banyan_state::{Command, DrainUntil, HealthReports};

use crate::leader::context::{Context, InFlight};

const MAX_BATCH: usize = 512;

#[derive(Default)]
pub struct HealthTracker {
    pub reports: HealthReports,
    /// The agent that sent each report. Serial numbers can be compared only between reports of one agent.
    reporters: BTreeMap<NodeId, PeerId>,
    /// Nodes whose state directory is in memory.
    pub volatile: NodeSet,
    /// Nodes whose agents do not support [`ClusterVersion::LATEST`].
    pub old_agents: NodeSet,
    unchecked: NodeSet,
    failing: NodeSet,
    /// Nodes whose script has passed, and which may still be drained for an earlier failure.
    passing: NodeSet,
    in_flight: InFlight,
}

impl HealthTracker {
    pub fn handle_report(&mut self, cx: &Context, node: NodeId, report: &HealthReport) {
        let Some(Contact { peer, .. }) = cx.state.nodes().contact(node) else {
            return;
        };
        let is_same_agent = self.reporters.insert(node, peer) == Some(peer);
        let known = self.reports.get(&node).filter(|_| is_same_agent);
        if known.is_some_and(|known| known.serial > report.serial) {
            return;
        }
        let is_old = report.version < ClusterVersion::LATEST;
        let health = report.health().unwrap_or(NodeHealth::Passed);
        for (set, is_in) in [
            (&mut self.volatile, report.capabilities.is_volatile),
            (&mut self.old_agents, is_old),
            (&mut self.unchecked, health == NodeHealth::Unchecked),
            (&mut self.failing, health == NodeHealth::Failed),
            (&mut self.passing, health == NodeHealth::Passed),
        ] {
            match is_in {
                true => set.insert(node),
                false => set.remove(node),
            };
        }
        self.reports.insert(node, report.clone());
    }

    /// Proposes to drain and resume nodes. Returns the nodes that must get no job although no drain says so:
    /// those whose script has yet to run, and those that fail it and are not drained yet.
    pub fn update_drains(&mut self, cx: &mut Context) -> NodeSet {
        let state = cx.state;
        self.failing = &self.failing & state.nodes().all();
        let is_undrained = |&node: &NodeId| state.drained_until(node).is_none();
        let mut unfit = NodeSet::from_iter(self.failing.iter().filter(is_undrained));
        if self.in_flight.is_idle(cx) {
            let can_resume =
                |&node: &NodeId| state.drained_until(node) == Some(DrainUntil::Healthy);
            self.passing = self.passing.iter().filter(can_resume).collect();
            let result_of = |node| {
                let result = self.reports[&node].script_result.clone();
                (node, result.and_then(Result::err))
            };
            let nodes = unfit.iter().chain(self.passing.iter());
            let results = Vec::from_iter(nodes.take(MAX_BATCH).map(result_of));
            if !results.is_empty() {
                self.in_flight.propose(cx, Command::Health(results));
            }
        }
        unfit |= &self.unchecked;
        unfit
    }
}
