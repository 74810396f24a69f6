//! Applies the steps of reboots. The leader decides when a reboot takes its next step.

use banyan_api::message::Error;
use banyan_base::{NodeId, NodeSet};
use banyan_sched::User;

use crate::{Drain, DrainUntil, NodeFact, NodeReason, Reboot, RebootStep, State};

impl State {
    /// The nodes whose reboots are in progress.
    pub fn rebooting(&self) -> NodeSet {
        let reboots = self.reboots.iter();
        let in_progress = reboots.filter(|(_, reboot)| reboot.is_in_progress());
        in_progress.map(|(&node, _)| node).collect()
    }

    pub(crate) fn request_reboot(
        &mut self,
        user: &User,
        nodes: &NodeSet,
        max_parallel: u32,
    ) -> Result<(), Error> {
        let down = nodes - self.nodes.up();
        if !down.is_empty() {
            let down = self.nodes.hostlist(&down);
            return Err(Error::refused(format!(
                "{down} is down, and only a running agent can reboot its node"
            )));
        }
        let new = nodes - &self.rebooting();
        for node in new.iter() {
            self.reboots
                .insert(node, Reboot::Waiting(max_parallel.max(1)));
        }
        let user = user.name.clone();
        self.record_fact("reboot", &new, NodeFact::RebootRequested { user });
        Ok(())
    }

    /// Cancels the reboots of these nodes, except where the agent has already been told to run its reboot
    /// command.
    pub(crate) fn cancel_reboots(&mut self, nodes: &NodeSet, reason: NodeReason) {
        let is_cancellable = |node: &NodeId| {
            let reboot = self.reboots.get(node);
            matches!(reboot, Some(Reboot::Waiting(_) | Reboot::Draining))
        };
        let node_ids = NodeSet::from_iter(nodes.iter().filter(is_cancellable));
        for node in node_ids.iter() {
            let failure = self.reason(NodeFact::RebootOfCancelled {
                node: self.nodes.name(node).into(),
                reason: reason.clone(),
            });
            self.reboots.insert(node, Reboot::Failed(failure));
            self.undrain_after_reboot(node, NodeFact::RebootCancelled);
        }
        self.record_fact("reboot", &node_ids, NodeFact::Cancelled(reason));
    }

    /// Ignores a step that does not fit the reboot's stage, or whose node or reboot is unknown.
    pub(crate) fn apply_reboot_step(&mut self, node: NodeId, step: RebootStep) {
        let (Some((member, _)), Some(reboot)) = (self.nodes.get(node), self.reboots.get(&node))
        else {
            return;
        };
        let contact = member.contact;
        match (reboot, step) {
            (Reboot::Waiting(_), RebootStep::Drain) => {
                self.reboots.insert(node, Reboot::Draining);
                self.drain_for_reboot(node);
            }
            (Reboot::Draining, RebootStep::Issue) => {
                let agent = (contact.peer, contact.boot);
                let (index, at) = (self.index, self.stamp.uptime);
                self.reboots
                    .insert(node, Reboot::Issued { agent, index, at });
                self.record_fact("reboot", &node.into(), NodeFact::RebootIssued);
            }
            (Reboot::Issued { .. }, RebootStep::Done) => {
                self.reboots.remove(&node);
                self.undrain_after_reboot(node, NodeFact::Rebooted);
            }
            (Reboot::Issued { .. }, RebootStep::Unhealthy(reason)) => {
                self.fail_reboot(node, &reason, DrainUntil::Healthy)
            }
            (Reboot::Failed(_), _) => {}
            (_, RebootStep::Fail(reason)) => self.fail_reboot(node, &reason, DrainUntil::Undrained),
            _ => {}
        }
    }

    /// Fails one reboot, and cancels all that have not been issued, as the same fault may strike them too.
    fn fail_reboot(&mut self, node: NodeId, error: &str, until: DrainUntil) {
        let failure = self.reason(NodeFact::RebootOfFailed {
            node: self.nodes.name(node).into(),
            error: error.into(),
        });
        self.record_fact("reboot", &node.into(), NodeFact::Failed(error.into()));
        if self.drained_until(node) == Some(DrainUntil::Rebooted) {
            self.drain(&node.into(), error.into(), until);
        }
        self.reboots.insert(node, Reboot::Failed(failure.clone()));
        self.cancel_reboots(&self.reboots.keys().copied().collect(), failure);
    }

    pub(crate) fn drain_for_reboot(&mut self, node: NodeId) {
        if self.reboots.get(&node).is_some_and(Reboot::is_in_progress)
            && self.drained_until(node).is_none()
        {
            let drain = Drain::new(self.reason(NodeFact::Rebooting), DrainUntil::Rebooted);
            self.set_drain(&node.into(), Some(drain), self.reason(NodeFact::RebootDue));
        }
    }

    fn undrain_after_reboot(&mut self, node: NodeId, cause: NodeFact) {
        if self.drained_until(node) == Some(DrainUntil::Rebooted) {
            self.set_drain(&node.into(), None, self.reason(cause));
        }
    }
}
