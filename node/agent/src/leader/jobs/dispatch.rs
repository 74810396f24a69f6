//! Sends run requests to the keepers until they are confirmed, and proposes the starts, failures and ends
//! that the keepers report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use banyan_overlay::Destination;
use banyan_protocol::{KeeperInventory, RoutedToKeeper};
use banyan_sched::{
    Attempt, AttemptId, EndCause, Exit, JobId, Layout, MpiFailure, QueuePos, ShareEnd,
};
use banyan_state::{Command, EndedShares, State};

use super::run_requests::{self, NoRequest};
use super::send_window::SendWindow;
use crate::leader::context::{Context, InFlight};
use crate::sending::SendRouted;

/// A run request that was sent more recently than this is not repeated on the tick.
const RESEND_AFTER: Duration = Duration::from_millis(500);
/// A larger run request goes through the [`SendWindow`].
const SMALL_REQUEST_BYTES: usize = 8 << 10;
/// Bounds an entry's size: each reported end of tasks may carry a file's path, and the usage of each of its
/// nodes.
const MAX_ENDS_PER_ENTRY: usize = 96;
const MAX_NODES_PER_END: usize = 128;
const MAX_STARTS_PER_ENTRY: usize = 4096;

struct UnconfirmedNodes {
    /// Nodes that may lack the latest revision of the attempt's desired state.
    behind: NodeSet,
    /// Nodes that have not confirmed any revision. Empty if the attempt began under an earlier leader.
    unstarted: NodeSet,
    last_sent: Instant,
}

#[derive(Default)]
pub struct Dispatcher {
    unconfirmed: BTreeMap<JobId, UnconfirmedNodes>,
    /// Jobs whose run request is to be sent at the next flush.
    to_send: BTreeSet<JobId>,
    /// Nodes with a new path to the leader. They are sent all requests that they have not confirmed.
    rerouted: NodeSet,
    window: SendWindow,
    /// The reported start times of prefilled attempts, until they are proposed.
    starts: BTreeMap<AttemptId, Instant>,
    ends: BTreeMap<AttemptId, Vec<EndedShares>>,
    /// The first MPI failure of each attempt, until it is proposed.
    failures: BTreeMap<AttemptId, (NodeId, MpiFailure)>,
    /// The front of the queue, as it was last seen.
    queue_head: Option<QueuePos>,
    in_flight: InFlight,
}

fn remaining_nodes(attempt: &Attempt) -> NodeSet {
    attempt.remaining.keys().copied().collect()
}

/// Tells the keepers at `to`, whose fence has stalled, which `awaited` nodes have ended their tasks. Such a
/// node may have died since, so the waiting keepers may never hear from it directly.
pub fn send_tasks_ended(cx: &mut Context, to: &NodeSet, id: AttemptId, awaited: &NodeSet) {
    let Some(attempt) = cx.state.jobs().attempt(id) else {
        return cx.send_forget(to.clone(), id);
    };
    let has_ended = |&node: &NodeId| !node.is_remote() && attempt.has_ended_on(node);
    let ended: NodeSet = awaited.iter().filter(has_ended).collect();
    if !ended.is_empty() {
        cx.send_to_keepers(to.clone(), RoutedToKeeper::TasksEnded(id, ended));
    }
}

impl Dispatcher {
    pub fn new(now: Instant, state: &State) -> Self {
        let unconfirmed = state.jobs().running().map(|attempt| {
            let nodes = UnconfirmedNodes {
                behind: remaining_nodes(attempt),
                unstarted: NodeSet::default(),
                last_sent: now,
            };
            (attempt.id.job, nodes)
        });
        Self {
            unconfirmed: unconfirmed.collect(),
            ..Self::default()
        }
    }

    /// Whether the node has never confirmed the job's attempt, which began under this leader.
    pub fn is_unstarted(&self, job: JobId, node: NodeId) -> bool {
        matches!(self.unconfirmed.get(&job), Some(nodes) if nodes.unstarted.contains(node))
    }

    pub fn handle_desired_state(&mut self, cx: &Context, job: JobId) {
        let Some(attempt) = cx.attempt_of(job).filter(|attempt| !attempt.is_delegated()) else {
            return;
        };
        let behind = remaining_nodes(attempt);
        let unstarted = match self.unconfirmed.remove(&job) {
            _ if attempt.desired_state.revision == 0 => behind.clone(),
            known => known.map(|known| known.unstarted).unwrap_or_default(),
        };
        let nodes = UnconfirmedNodes {
            behind,
            unstarted,
            last_sent: cx.now,
        };
        self.unconfirmed.insert(job, nodes);
        self.to_send.insert(job);
    }

    pub fn handle_attempt_over(&mut self, cx: &mut Context, attempt: AttemptId, layout: &Layout) {
        self.unconfirmed.remove(&attempt.job);
        self.window.confirm(attempt.job);
        if !layout.nodes().any(NodeId::is_remote) {
            cx.send_forget(layout.nodes().collect(), attempt);
        }
    }

    pub fn handle_inventory(&mut self, cx: &Context, node: NodeId, inventory: &KeeperInventory) {
        for status in &inventory.attempts {
            self.confirm(cx, &node.into(), status.attempt, Some(status.revision));
        }
        // Until the log names a new keeper, run requests name the old one, and the new keeper answers each
        // with an inventory. Each inventory would cause another run request, so resend only once the log
        // names this keeper.
        if let Some((_, record)) = cx.state.nodes().get(node)
            && record.keeper == Some(inventory.keeper)
        {
            self.rerouted.insert(node);
        }
    }

    pub fn handle_run_ack(
        &mut self,
        cx: &mut Context,
        nodes: &NodeSet,
        id: AttemptId,
        revision: u32,
    ) {
        match cx.state.jobs().attempt(id) {
            Some(_) => self.confirm(cx, nodes, id, Some(revision)),
            None => cx.send_forget(nodes.clone(), id),
        }
    }

    pub fn handle_started(&mut self, cx: &Context, id: AttemptId, ago: Duration) {
        let attempt = cx.state.jobs().attempt(id);
        if attempt.is_some_and(|attempt| attempt.desired_state.is_queued) {
            self.starts
                .insert(id, cx.now.checked_sub(ago).unwrap_or(cx.now));
        }
    }

    pub fn handle_ended(
        &mut self,
        cx: &mut Context,
        nodes: &NodeSet,
        id: AttemptId,
        mut end: ShareEnd,
    ) {
        let Some(attempt) = cx.state.jobs().attempt(id) else {
            return cx.send_forget(nodes.clone(), id);
        };
        self.confirm(cx, nodes, id, None);
        self.hand_on_notices(cx, attempt, nodes);
        // Only the task with the worst exit is named. Without its name, an end can share its place in an entry
        // with the ends of other nodes.
        let queued = self.ends.get(&id).into_iter().flatten();
        let mut exits = queued.map(|shares| shares.end.exit).chain([attempt.exit]);
        end.failed_task
            .take_if(|_| exits.any(|known| !Exit::is_worse(end.exit, known)));
        let (usage, held_for) = (std::mem::take(&mut end.usage), end.held_for.take());
        for node in nodes.iter().filter(|&node| attempt.is_new_end(node, &end)) {
            let ends = self.ends.entry(id).or_default();
            let has_room = |shares: &&mut EndedShares| {
                shares.end == end && shares.nodes.len() < MAX_NODES_PER_END
            };
            let held_ms = held_for.map(|duration| (node, duration.as_millis() as u64));
            match ends.iter_mut().rev().find(has_room) {
                Some(ended) => {
                    ended.nodes.insert(node, usage);
                    ended.held_ms.extend(held_ms);
                }
                None => ends.push(EndedShares {
                    attempt: id,
                    end: end.clone(),
                    nodes: [(node, usage)].into(),
                    held_ms: held_ms.into_iter().collect(),
                }),
            }
        }
    }

    /// Keepers reach the time limit by themselves, so one of them must know beforehand that it is to write
    /// the notice. A first node whose tasks have ended repeats its report, and each repeat makes this send
    /// the run request to the node that stands in.
    fn hand_on_notices(&mut self, cx: &Context, attempt: &Attempt, reporters: &NodeSet) {
        let (desired_state, first) = (&attempt.desired_state, attempt.layout.nodes().next());
        if desired_state.time_limit.is_some()
            && !desired_state.stop
            && first.is_some_and(|first| reporters.contains(first))
            && let Some(node) = run_requests::stand_in_for_notices(attempt)
        {
            let unconfirmed = self
                .unconfirmed
                .entry(attempt.id.job)
                .or_insert(UnconfirmedNodes {
                    behind: NodeSet::default(),
                    unstarted: NodeSet::default(),
                    last_sent: cx.now,
                });
            unconfirmed.behind.insert(node);
            self.to_send.insert(attempt.id.job);
        }
    }

    pub fn handle_failed(
        &mut self,
        cx: &mut Context,
        from: NodeId,
        id: AttemptId,
        failure: MpiFailure,
    ) {
        match cx
            .state
            .jobs()
            .attempt(id)
            .map(Attempt::accepts_mpi_failure)
        {
            Some(true) => _ = self.failures.entry(id).or_insert((from, failure)),
            Some(false) => {}
            None => cx.send_forget(from.into(), id),
        }
    }

    /// Records that `nodes` have this revision. `None` means that their tasks have ended, so they need no
    /// further revisions. The writer of the output files still needs them.
    fn confirm(&mut self, cx: &Context, nodes: &NodeSet, id: AttemptId, revision: Option<u32>) {
        let (Some(attempt), Some(unconfirmed)) = (
            cx.state.jobs().attempt(id),
            self.unconfirmed.get_mut(&id.job),
        ) else {
            return;
        };
        unconfirmed.unstarted -= nodes;
        self.window.confirm(id.job);
        match revision {
            None => {
                let writer = NodeSet::from_iter(attempt.desired_state.writer);
                unconfirmed.behind -= &(nodes - &writer);
            }
            Some(revision) if revision == attempt.desired_state.revision => {
                unconfirmed.behind -= nodes
            }
            Some(_) => {}
        }
        if unconfirmed.behind.is_empty() {
            self.unconfirmed.remove(&id.job);
        }
    }

    pub fn handle_tick(&mut self, cx: &Context) {
        self.window.handle_tick();
        for (&job, unconfirmed) in &self.unconfirmed {
            if cx.now >= unconfirmed.last_sent + RESEND_AFTER {
                self.to_send.insert(job);
            }
        }
    }

    pub fn flush(&mut self, cx: &mut Context, old_keepers: &NodeSet) {
        let to_send = std::mem::take(&mut self.to_send);
        let rerouted = std::mem::take(&mut self.rerouted);
        while let Some(job) = self.window.dequeue() {
            if let Some(unconfirmed) = self.unconfirmed.get_mut(&job) {
                unconfirmed.last_sent = cx.now;
                let behind = unconfirmed.behind.clone();
                self.send_run_request(cx, job, &behind, old_keepers);
            }
        }
        let mut requests = Vec::new();
        if !rerouted.is_empty() {
            for (&job, unconfirmed) in &self.unconfirmed {
                if !to_send.contains(&job) {
                    requests.push((job, &unconfirmed.behind & &rerouted));
                }
            }
        }
        for job in to_send {
            if let Some(unconfirmed) = self.unconfirmed.get_mut(&job) {
                unconfirmed.last_sent = cx.now;
                requests.push((job, unconfirmed.behind.clone()));
            }
        }
        for (job, nodes) in requests {
            if !self.window.is_waiting(job) {
                self.send_run_request(cx, job, &nodes, old_keepers);
            }
        }
        self.retract_overtaken(cx);
        // A start, an end or a failure that the log does not take now is repeated by its keeper.
        if self.in_flight.is_idle(cx) {
            let starts = std::mem::take(&mut self.starts).into_iter();
            let starts = Vec::from_iter(starts.map(|(id, start)| (id, cx.now - start)));
            for starts in starts.chunks(MAX_STARTS_PER_ENTRY) {
                self.in_flight
                    .propose(cx, Command::Started(starts.to_vec()));
            }
            let suspended = cx.state.jobs().unconfirmed_suspensions();
            let confirmed =
                suspended.filter(|attempt| !self.unconfirmed.contains_key(&attempt.id.job));
            let confirmed = confirmed.map(|attempt| (attempt.id, attempt.desired_state.revision));
            let confirmed = Vec::from_iter(confirmed.take(MAX_STARTS_PER_ENTRY));
            if !confirmed.is_empty() {
                self.in_flight.propose(cx, Command::Suspended(confirmed));
            }
            for (id, (node, failure)) in std::mem::take(&mut self.failures) {
                self.in_flight.propose(cx, Command::Fail(id, node, failure));
            }
            let ends = Vec::from_iter(std::mem::take(&mut self.ends).into_values().flatten());
            for ends in ends.chunks(MAX_ENDS_PER_ENTRY) {
                self.in_flight.propose(cx, Command::Ended(ends.to_vec()));
            }
        }
    }

    /// When a job with a higher priority reaches the head of the queue, asks the keepers to give back the
    /// prefilled jobs that come after it.
    ///
    /// The message is not repeated, as the keepers soon run those jobs or give them back anyway. A job that
    /// was itself retracted does not trigger this, or each retraction would cause more.
    fn retract_overtaken(&mut self, cx: &mut Context) {
        let jobs = cx.state.jobs();
        let known = std::mem::replace(&mut self.queue_head, jobs.first_queue_pos());
        if let Some(head) = self.queue_head
            && known.is_none_or(|known| head < known)
            && jobs.prefilled_nodes().next().is_some()
            && let Some((job, _)) = jobs.get(head.1)
            && job.retractions == 0
        {
            let nodes = NodeSet::from_iter(jobs.prefilled_nodes());
            cx.send_to_keepers(nodes, RoutedToKeeper::Retract(head));
        }
    }

    /// Sends the run request to those of `nodes` whose share is still in the state. No other node may run the
    /// attempt.
    fn send_run_request(
        &mut self,
        cx: &mut Context,
        id: JobId,
        nodes: &NodeSet,
        old_keepers: &NodeSet,
    ) {
        let Some(attempt) = cx.attempt_of(id) else {
            return;
        };
        let has_share = |&node: &NodeId| attempt.remaining.contains_key(&node);
        let node_ids = NodeSet::from_iter(nodes.iter().filter(has_share));
        if node_ids.is_empty() {
            return;
        }
        let has_old_keeper = !old_keepers.is_empty()
            && attempt
                .layout
                .nodes()
                .any(|node| old_keepers.contains(node));
        match run_requests::encode(cx, id, &node_ids, has_old_keeper) {
            Ok(payload) if payload.len() > SMALL_REQUEST_BYTES && self.window.is_full() => {
                self.window.enqueue(id);
            }
            Ok(payload) => {
                if payload.len() > SMALL_REQUEST_BYTES {
                    self.window.record_sent(id, payload.len());
                }
                cx.overlay
                    .send_encoded(Destination::Nodes(node_ids), payload, false);
            }
            Err(NoRequest::AttemptOver) => {}
            Err(NoRequest::Fetching) => _ = self.to_send.insert(id),
            Err(NoRequest::Failed(reason)) => {
                let end = ShareEnd::with_cause(EndCause::Spawn, reason.into());
                self.handle_ended(cx, &node_ids, attempt.id, end);
            }
        }
    }
}
