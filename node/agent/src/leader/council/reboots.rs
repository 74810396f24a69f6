//! Moves each requested reboot through its steps: waiting, draining, issued and done. Meanwhile the
//! [`Reconfigurer`] moves the node's vote to another node, and `Services` moves its services.

use banyan_api::message::{Error, Response};
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::Contact;
use banyan_protocol::ToAgent;
use banyan_sched::count;
use banyan_sched::units::format_duration;
use banyan_state::{Command, Reboot, RebootStep, Service, State};

use super::reconfigurer::Reconfigurer;
use crate::leader::context::Context;
use crate::leader::nodes::presence::Presence;
use crate::sending::Answer;

const MAX_BATCH: usize = 1024;

pub fn handle_tick(cx: &mut Context, presence: &Presence, reconfigurer: &Reconfigurer) {
    let (state, mut under_way) = (cx.state, cx.state.rebooting());
    let (voters, mut steps) = (state.nodes().voters(), Vec::new());
    let shares = state.shares_on(&under_way).into_iter();
    let mut busy = NodeSet::from_iter(shares.map(|(_, node)| node));
    if !under_way.is_empty() {
        busy |= &state.node_allocations().map(|(_, node, _)| node).collect();
    }
    for (&node, reboot) in state.reboots() {
        let report = presence.health.reports.get(&node);
        let contact = state.nodes().contact(node);
        let Some(Contact { peer, boot, .. }) = contact.filter(|_| steps.len() < MAX_BATCH) else {
            continue;
        };
        let step = match *reboot {
            Reboot::Waiting(_) if report.is_some_and(|report| !report.capabilities.can_reboot) => {
                RebootStep::Fail("its configuration names no reboot command".into())
            }
            Reboot::Waiting(max_at_once)
                if under_way.len() < max_at_once as usize
                    && report.is_some()
                    && (!voters.contains(node) || (&under_way & voters).is_empty()) =>
            {
                under_way.insert(node);
                RebootStep::Drain
            }
            Reboot::Draining if !state.nodes().is_up(node) => {
                RebootStep::Fail("it went down before it was told to".into())
            }
            Reboot::Draining
                if !busy.contains(node) && hand_over_duties(cx, reconfigurer, node) =>
            {
                RebootStep::Issue
            }
            Reboot::Issued { at, .. }
                if cx.stamp.uptime >= at + state.settings().reboot_timeout =>
            {
                let timeout = format_duration(state.settings().reboot_timeout);
                RebootStep::Fail(format!("it was not back within {timeout}"))
            }
            Reboot::Issued { agent, index, .. } if agent == (peer, boot) => {
                cx.send_to_agents(node, ToAgent::Reboot { boot, index });
                continue;
            }
            // Done once the new agent has reported and the node is usable, which implies known health.
            Reboot::Issued { .. }
                if presence.usable().contains(node)
                    && report.is_some_and(|report| report.serial.0 == boot) =>
            {
                report
                    .and_then(|report| report.script_result.clone()?.err())
                    .map_or(RebootStep::Done, RebootStep::Unhealthy)
            }
            _ => continue,
        };
        steps.push((node, step));
    }
    if !steps.is_empty() {
        cx.propose(Command::Reboots(steps));
    }
}

/// Hands over the lead if the node has it. Returns whether the node may reboot now. If the node still votes
/// once the council is complete (see `Reconfigurer::is_complete`), no other node can replace it. It may then
/// reboot, provided that all other voters are caught up with the log.
fn hand_over_duties(cx: &mut Context, reconfigurer: &Reconfigurer, node: NodeId) -> bool {
    let (state, voters) = (cx.state, cx.state.nodes().voters());
    let others = voters - &node.into();
    let owns = |service| state.council().epoch_if_owner(service, node).is_some();
    if voters.contains(node) {
        let is_staying =
            |&other: &NodeId| !matches!(state.reboots().get(&other), Some(Reboot::Issued { .. }));
        let staying = others.iter().filter(is_staying);
        let able =
            Vec::from_iter(staying.filter_map(|other| reconfigurer.caught_up_member(cx, other)));
        if !reconfigurer.is_complete() || able.len() < others.len() {
            return false;
        }
        if let Some(&transferee) = able.first().filter(|_| cx.overlay.node_id() == Some(node)) {
            cx.replica.transfer_leader(transferee);
        }
    }
    others.is_empty() || !Service::ALL.into_iter().any(owns)
}

pub fn handle_failure(cx: &mut Context, node: NodeId, failed_index: u64, reason: String) {
    if matches!(cx.state.reboots().get(&node), Some(&Reboot::Issued { index, .. }) if index == failed_index)
    {
        cx.propose(Command::Reboots(vec![(node, RebootStep::Fail(reason))]));
    }
}

/// The answer to a call that waits for these nodes to reboot, or `None` while any is still in progress.
pub fn wait_result(state: &State, nodes: &NodeSet) -> Option<Answer> {
    let mut failures = Vec::new();
    for reboot in nodes.iter().filter_map(|node| state.reboots().get(&node)) {
        let Reboot::Failed(reason) = reboot else {
            return None;
        };
        failures.push(reason.to_string());
    }
    // Report the shortest message, which is the original failure. The message of a reboot that was called off
    // quotes that failure, and so is longer.
    let first = failures.into_iter().min_by_key(String::len);
    Some(first.map_or(Ok(Response::Done), |message| Err(Error::refused(message))))
}

pub fn wait_progress(state: &State, nodes: &NodeSet) -> String {
    let nodes_where = |predicate: fn(&Reboot) -> bool| {
        let holds = |node: &NodeId| state.reboots().get(node).is_some_and(predicate);
        NodeSet::from_iter(nodes.iter().filter(holds))
    };
    let left = nodes_where(|reboot| !matches!(reboot, Reboot::Failed(_))).len();
    let left = count(left as u64, "node");
    let mut parts = vec![format!("{left} of {} to go", nodes.len())];
    let draining = nodes_where(|reboot| matches!(reboot, Reboot::Draining));
    let issued = nodes_where(|reboot| matches!(reboot, Reboot::Issued { .. }));
    for (label, nodes) in [("draining", draining), ("rebooting", issued)] {
        if !nodes.is_empty() {
            parts.push(format!("{label}: {}", state.nodes().hostlist(&nodes)));
        }
    }
    parts.join("; ")
}
