//! Tracks which nodes are present, and marks them up or down in the log.
//!
//! A node is marked up once it has *reconciled*: its report shows no running task that the replicated state
//! no longer expects there, and no reason to drain the node that the log has yet to record.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use banyan_overlay::Contact;
use banyan_protocol::{NodeReport, RoutedToKeeper, ToAgent};
use banyan_sched::ClusterVersion;
use banyan_state::{Command, NodeUp, TreeParents};
use tracing::info;

use super::health::HealthTracker;
use crate::leader::context::{Context, InFlight};

/// A node that is detached from the tree for this long is marked down, whatever the mesh says.
const ABSENT_LIMIT: Duration = Duration::from_secs(10);
/// How often the leader checks whether absent nodes should be marked down.
const CHECK_ABSENT_EVERY: Duration = Duration::from_millis(200);
/// A new leader starts no job until all nodes that are up have reported, or until this time has passed. If it
/// scheduled on only some of the nodes, a wide job would lose its backfill slot to the jobs behind it.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_millis(300);
const MAX_BATCH: usize = 4096;

/// A new leader's wait for the nodes' first reports.
#[derive(Default)]
enum RollCall {
    #[default]
    NotStarted,
    Until(Instant),
    Over,
}

#[derive(Default)]
pub struct Presence {
    /// The latest report of each node that is attached to the tree and has reconciled, with the report's
    /// serial number.
    reports: BTreeMap<NodeId, (NodeUp, u64)>,
    parents: TreeParents,
    /// The keys of `reports`.
    reported: NodeSet,
    /// The reported nodes that the state has marked up, with the same agent and keeper.
    ready: NodeSet,
    /// The reported nodes whose details the state may lack. It gets them with [`Command::NodesUp`], which is
    /// repeated for the nodes that came up under cluster version 1.
    undescribed: NodeSet,
    /// Nodes that still have a node allocation which the replicated state lacks, and have been told to clean
    /// it up. They stay up for their other jobs, but get no new jobs.
    cleaning_up: NodeSet,
    /// Nodes whose keepers do not support [`ClusterVersion::LATEST`].
    old_keepers: NodeSet,
    pub health: HealthTracker,
    /// The nodes that can take jobs now. These are the `ready` nodes, less those that are suspect, are
    /// cleaning up, have yet to run their health script, or have failed it and are not drained yet.
    usable: NodeSet,
    /// Nodes that are up but detached from the tree.
    absent: NodeSet,
    absent_since: BTreeMap<NodeId, Instant>,
    check_absent_at: Option<Instant>,
    roll_call: RollCall,
    in_flight: InFlight,
}

impl Presence {
    pub fn usable(&self) -> &NodeSet {
        &self.usable
    }

    pub fn old_keepers(&self) -> &NodeSet {
        &self.old_keepers
    }

    /// The highest cluster version that the node's agent supports, if the node is attached and has
    /// reconciled.
    pub fn version_of(&self, node: NodeId) -> Option<ClusterVersion> {
        let report = self.health.reports.get(&node)?;
        self.ready.contains(node).then_some(report.version)
    }

    /// Whether the state has the details of all usable nodes, or has a cluster version that stores none.
    pub fn are_details_stored(&self, cx: &Context) -> bool {
        let is_stored = |node| cx.state.nodes().details(node) == self.reports[&node].0.details;
        cx.state.version() < ClusterVersion::V2
            || (&self.undescribed & &self.usable).iter().all(is_stored)
    }

    pub fn parents(&self) -> &TreeParents {
        &self.parents
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.roll_call {
            RollCall::Until(end) => Some(self.check_absent_at.map_or(end, |at| at.min(end))),
            _ => self.check_absent_at,
        }
    }

    /// Tells the node's keeper to drop the attempts and node allocations that it should not have. Returns
    /// whether the node has reconciled.
    pub fn handle_report(&mut self, cx: &mut Context, node: NodeId, report: &NodeReport) -> bool {
        let (contact, inventory) = (report.contact, &report.inventory);
        let node_up = NodeUp {
            node,
            contact,
            keeper: inventory.keeper,
            details: report.details,
        };
        if !cx.state.nodes().is_listed(&node_up) {
            let is_later =
                |listed: Contact| listed.peer == contact.peer && listed.boot > contact.boot;
            if !cx.state.nodes().contact(node).is_some_and(is_later) {
                cx.send_to_agents(node, ToAgent::Rejoin(contact.peer));
            }
            return false;
        }
        if let Some((known, newest)) = self.reports.get(&node)
            && known.contact == contact
            && *newest > report.serial
        {
            return false;
        }
        self.forget_report(node);
        self.health.handle_report(cx, node, &report.health);
        match inventory.version < ClusterVersion::LATEST {
            true => self.old_keepers.insert(node),
            false => self.old_keepers.remove(node),
        };
        if report.fanout != Some(cx.state.settings().fanout) {
            cx.send_to_agents(node, ToAgent::Fanout(cx.state.settings().fanout));
        }
        let mut is_clean = true;
        for status in &inventory.attempts {
            let attempt = cx.state.jobs().attempt(status.attempt);
            let is_expected = attempt
                .and_then(|attempt| attempt.remaining.get(&node))
                .is_some_and(|share| share.0.keeper() == Some(inventory.keeper));
            if attempt.is_none() || (status.is_alive && !is_expected) {
                cx.send_forget(node.into(), status.attempt);
                is_clean &= !status.is_alive;
            }
        }
        if let Some(reason) = inventory.drain_reason.clone()
            && let Some((_, record)) = cx.state.nodes().get(node)
        {
            if record.drained.is_some() {
                cx.send_to_keepers(node, RoutedToKeeper::Drained);
            } else {
                cx.propose(Command::AutoDrain(node, reason));
                is_clean = false;
            }
        }
        for &launch in &inventory.allocations {
            let jobs = cx.state.jobs();
            if !jobs.wants_node(launch, node) && !jobs.has_epilog_allocation(launch, node) {
                cx.send_clean_up(node.into(), launch);
                self.cleaning_up.insert(node);
            }
        }
        if is_clean {
            self.reports.insert(node, (node_up, report.serial));
            self.parents.insert(node, report.parent);
            self.reported.insert(node);
            self.undescribed.insert(node);
        }
        is_clean
    }

    /// Forgets the report of any earlier agent or boot with this node id.
    pub fn handle_admitted(&mut self, node: NodeId, contact: Contact) {
        if self.reports.get(&node).is_some_and(|(known, _)| {
            (known.contact.peer, known.contact.boot) != (contact.peer, contact.boot)
        }) {
            self.forget_report(node);
        }
    }

    /// Forgets the node's report and asks for a new one. The node gets no job meanwhile.
    pub fn recheck(&mut self, cx: &mut Context, node: NodeId) {
        self.forget_report(node);
        cx.send_to_agents(node, ToAgent::RequestReport);
    }

    pub fn handle_pause(&mut self, now: Instant) {
        for since in self.absent_since.values_mut() {
            *since = now;
        }
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        if let Some(attached) = cx.overlay.subtree() {
            let silent = attached - &(&self.reported - &self.cleaning_up);
            cx.send_to_agents(silent, ToAgent::RequestReport);
        }
    }

    /// Proposes to mark nodes up or down. Returns whether the set of usable nodes has changed.
    pub fn update_node_states(&mut self, cx: &mut Context) -> bool {
        let Some(attached) = cx.overlay.subtree() else {
            return false;
        };
        let up = cx.state.nodes().up();
        let absent = up - attached;
        let (detached, down) = (&self.reported - attached, &self.ready - up);
        for node in detached.iter().chain(down.iter()) {
            self.forget_report(node);
        }
        if absent != self.absent {
            let since = |node| self.absent_since.get(&node).copied().unwrap_or(cx.now);
            self.absent_since = absent.iter().map(|node| (node, since(node))).collect();
            self.absent = absent;
        }
        let is_check_due = self.check_absent_at.is_none_or(|at| at <= cx.now);
        if is_check_due {
            self.check_absent_at = (!self.absent.is_empty()).then(|| cx.now + CHECK_ABSENT_EVERY);
        }
        if self.in_flight.is_idle(cx) {
            self.mark_up(cx);
            if is_check_due {
                self.mark_down(cx);
            }
        }
        let mut usable = &(&self.ready - &self.cleaning_up) - &cx.overlay.suspects();
        usable -= &self.health.update_drains(cx);
        std::mem::replace(&mut self.usable, usable) != self.usable
    }

    /// Whether the roll call is over, so that the scheduler may rely on the usable nodes.
    pub fn poll_roll_call(&mut self, cx: &Context) -> bool {
        let end = match self.roll_call {
            RollCall::NotStarted => cx.now + ROLL_CALL_TIMEOUT,
            RollCall::Until(end) => end,
            RollCall::Over => return true,
        };
        let is_over = cx.now >= end || (cx.state.nodes().up() - &self.ready).is_empty();
        self.roll_call = match is_over {
            true => RollCall::Over,
            false => RollCall::Until(end),
        };
        is_over
    }

    fn mark_up(&mut self, cx: &mut Context) {
        let mut arrivals = Vec::new();
        for node in (&self.reported - &self.ready).iter() {
            let (node_up, _) = self.reports[&node];
            if cx.state.nodes().is_marked_up(&node_up) {
                self.ready.insert(node);
            } else if !cx.state.nodes().is_listed(&node_up) {
                self.forget_report(node);
            } else if arrivals.len() < MAX_BATCH {
                arrivals.push(node_up);
            }
        }
        if cx.state.version() >= ClusterVersion::V2 {
            for node in (&self.undescribed & &self.ready).iter() {
                let (node_up, _) = self.reports[&node];
                let nodes = cx.state.nodes();
                if nodes.details(node) == node_up.details || !nodes.is_listed(&node_up) {
                    self.undescribed.remove(node);
                } else if arrivals.len() < MAX_BATCH {
                    arrivals.push(node_up);
                }
            }
        }
        if !arrivals.is_empty() {
            self.in_flight.propose(cx, Command::NodesUp(arrivals));
        }
    }

    fn mark_down(&mut self, cx: &mut Context) {
        let mut gone = Vec::new();
        for (&node, &since) in &self.absent_since {
            if (cx.now >= since + ABSENT_LIMIT || cx.overlay.is_confirmed_suspect(cx.now, node))
                && let Some(contact) = cx.state.nodes().contact(node)
            {
                gone.push((node, contact.boot));
            }
        }
        if !gone.is_empty() {
            let nodes = gone.iter().map(|&(node, _)| node).collect();
            info!("marking {} down", cx.state.nodes().hostlist(&nodes));
            self.in_flight.propose(cx, Command::NodesDown(gone));
        }
    }

    fn forget_report(&mut self, node: NodeId) {
        self.reports.remove(&node);
        self.parents.remove(&node);
        self.reported.remove(node);
        self.undescribed.remove(node);
        self.ready.remove(node);
        self.cleaning_up.remove(node);
    }
}
