//! Ends an attempt's tasks on a node: because the node has reported their end, or because they are lost.

use std::time::Duration;

use banyan_base::{NodeId, NodeSet};
use banyan_sched::{Attempt, AttemptId, EndCause, Event, JobFact, JobReason, NodeLoss, ShareEnd};

use crate::{EndedShares, State, StateEffect};

impl State {
    pub(super) fn end_shares(&mut self, ended: EndedShares) {
        let (attempt, end) = (ended.attempt, ended.end);
        for (node, usage) in ended.nodes {
            let is_new = |running: &Attempt| running.is_new_end(node, &end);
            if !self.jobs.attempt(attempt).is_some_and(is_new) {
                continue;
            }
            let mut end = ShareEnd {
                usage,
                held_for: ended.held_ms.get(&node).copied().map(Duration::from_millis),
                ..end.clone()
            };
            if let Some((cause, reason)) = &mut end.end_cause
                && *cause != EndCause::Timeout
            {
                *reason = self.reason_at(node, reason.clone());
            }
            if let Some(reason) = &end.drain_reason {
                self.auto_drain(node, reason);
                let reason = self.reason_at(node, reason.as_str().into());
                self.record_job_event(attempt.job, Event::Drain(reason));
            }
            (self.jobs).end_share(self.stamp, attempt, node, end, &self.nodes);
        }
    }

    /// Puts the node's name before a reason.
    pub(super) fn reason_at(&self, node: NodeId, reason: JobReason) -> JobReason {
        self.jobs
            .reason(JobFact::At(self.nodes.name(node).into(), reason))
    }

    /// The attempts that have tasks on any of `nodes`, as one pair for each attempt and node.
    pub fn shares_on(&self, nodes: &NodeSet) -> Vec<(AttemptId, NodeId)> {
        if nodes.is_empty() {
            return Vec::new();
        }
        let attempts = self.jobs.running();
        let shares =
            attempts.flat_map(|attempt| attempt.remaining.keys().map(|&node| (attempt.id, node)));
        shares.filter(|&(_, node)| nodes.contains(node)).collect()
    }

    /// Gives up an attempt's tasks on one node.
    pub(super) fn lose_share(&mut self, attempt: AttemptId, node: NodeId, loss: NodeLoss) {
        let fact = JobFact::NodeLost(self.nodes.name(node).into(), loss);
        let end = ShareEnd::with_cause(EndCause::NodeLost, self.jobs.reason(fact));
        (self.jobs).end_share(self.stamp, attempt, node, end, &self.nodes);
        self.effects.push(StateEffect::NodeLost(node));
    }

    /// Gives up all node allocations and tasks on these nodes.
    pub(super) fn lose_work_on(&mut self, nodes: &NodeSet, loss: NodeLoss) {
        self.lose_node_allocations(loss, |_, node, _| nodes.contains(node));
        for (attempt, node) in self.shares_on(nodes) {
            self.lose_share(attempt, node, loss);
        }
    }
}
