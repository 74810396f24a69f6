//! Tracks which nodes of one launch are ready, late or faulty, and decides when the tasks can start.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use banyan_protocol::PrepareStatus;
use banyan_sched::{JobSpec, Launch, LaunchFault, Layout, distribute_tasks};
use banyan_state::State;

/// A candidate node is replaced if its keeper is silent for this long after being asked to prepare.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// A node may have died since it said that it was ready, and would seem up for some seconds more. So a job
/// starts only if the oldest `Ready` answer is at most `READY_TTL + READY_TTL_PER_NODE × nodes` old.
/// Otherwise the ready nodes are asked again, and the limit doubles.
const READY_TTL: Duration = Duration::from_millis(10);
const READY_TTL_PER_NODE: Duration = Duration::from_micros(50);
const MAX_DOUBLINGS: u32 = 10;

/// When the wait for a node began, and when its keeper last answered.
#[derive(Clone, Copy)]
struct NodeWait {
    since: Instant,
    last_heard: Instant,
}

#[derive(Default)]
pub struct LaunchTracker {
    /// Each candidate node is in exactly one of `awaited`, `ready` and `faulty`.
    awaited: BTreeMap<NodeId, NodeWait>,
    ready: NodeSet,
    faulty: BTreeMap<NodeId, LaunchFault>,
    /// When the oldest answer in `ready` came.
    ready_since: Option<Instant>,
    ttl_doublings: u32,
    to_ask: NodeSet,
    /// When the next awaited node reaches the job's launch timeout.
    deadline: Option<Instant>,
}

impl NodeWait {
    fn new(now: Instant) -> Self {
        Self {
            since: now,
            last_heard: now,
        }
    }
}

impl LaunchTracker {
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadline
    }

    /// Starts to track the launch's new candidates, and forgets those that it has dropped.
    pub fn sync_candidates(&mut self, now: Instant, launch: &Launch) {
        let candidates = NodeSet::from_iter(launch.candidates.keys().copied());
        self.awaited.retain(|&node, _| candidates.contains(node));
        self.faulty.retain(|&node, _| candidates.contains(node));
        (self.ready, self.to_ask) = (&self.ready & &candidates, &self.to_ask & &candidates);
        for node in (&candidates - &self.ready).iter() {
            if !self.awaited.contains_key(&node) && !self.faulty.contains_key(&node) {
                self.ask(now, node);
            }
        }
    }

    fn ask(&mut self, now: Instant, node: NodeId) {
        self.awaited.insert(node, NodeWait::new(now));
        self.to_ask.insert(node);
    }

    pub fn handle_prepare_status(&mut self, now: Instant, node: NodeId, status: &PrepareStatus) {
        let Some(wait) = self.awaited.get_mut(&node) else {
            return;
        };
        match status {
            PrepareStatus::Preparing => return wait.last_heard = now,
            PrepareStatus::Ready => {
                self.ready.insert(node);
                self.ready_since.get_or_insert(now);
            }
            PrepareStatus::Failed(fault) => _ = self.faulty.insert(node, fault.clone()),
        }
        self.awaited.remove(&node);
    }

    /// Queues another request for each awaited node that `is_due` picks. Returns whether there is any.
    pub fn ask_again(&mut self, is_due: impl Fn(NodeId) -> bool) -> bool {
        let due = NodeSet::from_iter(self.awaited.keys().copied().filter(|&node| is_due(node)));
        self.to_ask |= &due;
        !due.is_empty()
    }

    pub fn take_nodes_to_ask(&mut self) -> NodeSet {
        std::mem::take(&mut self.to_ask)
    }

    /// The leader itself has not run for a while, which is no fault of the nodes.
    pub fn handle_pause(&mut self, now: Instant) {
        for wait in self.awaited.values_mut() {
            *wait = NodeWait::new(now);
        }
    }

    /// Gives up on the nodes that are late or silent.
    pub fn check_timeouts(&mut self, now: Instant, launch_timeout: Option<Duration>) {
        let due = |wait: &NodeWait| wait.since.checked_add(launch_timeout?);
        self.awaited.retain(|&node, wait| {
            let fault = match due(wait) {
                Some(due) if due <= now => LaunchFault::Late,
                _ if wait.last_heard + SILENCE_LIMIT <= now => LaunchFault::Silent,
                _ => return true,
            };
            self.faulty.insert(node, fault);
            false
        });
        self.deadline = self.awaited.values().filter_map(due).min();
    }

    /// The nodes to drop, by fault.
    pub fn faults(&self) -> Vec<(NodeSet, LaunchFault)> {
        let mut faults: Vec<(NodeSet, LaunchFault)> = Vec::new();
        for (&node, fault) in &self.faulty {
            match faults.iter_mut().find(|(_, known)| known == fault) {
                Some((nodes, _)) => _ = nodes.insert(node),
                None => faults.push((node.into(), fault.clone())),
            }
        }
        faults
    }

    /// The layout with which the tasks can start now, if enough nodes have just said that they are ready.
    pub fn try_start(
        &mut self,
        now: Instant,
        spec: &JobSpec,
        launch: &Launch,
        state: &State,
    ) -> Option<Layout> {
        if self.ready.len() < spec.request.nodes.unwrap_or(1) as usize {
            return None;
        }
        let is_ready = |node| self.ready.contains(node);
        let rules = &state.settings().rules;
        let layout = distribute_tasks(&spec.request, launch, rules, state.nodes(), is_ready)?;
        let ttl = READY_TTL + READY_TTL_PER_NODE * launch.node_count;
        if now <= self.ready_since? + ttl * (1 << self.ttl_doublings) {
            return Some(layout);
        }
        (self.ready_since, self.ttl_doublings) = (None, MAX_DOUBLINGS.min(self.ttl_doublings + 1));
        for node in std::mem::take(&mut self.ready).iter() {
            self.ask(now, node);
        }
        self.check_timeouts(now, spec.resilience.launch_timeout);
        None
    }
}
