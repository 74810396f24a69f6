//! Takes jobs from the scheduler's choice to their start: nodes are asked to prepare, those that fail are
//! replaced, and unused spares are told to clean up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use banyan_base::{NodeId, NodeSet};
use banyan_protocol::{PrepareRequest, PrepareStatus, RoutedToKeeper};
use banyan_sched::{
    Job, JobId, LaunchFault, LaunchId, ReplacementPlan, ResourceRequest, distribute_tasks,
    plan_replacements,
};
use banyan_state::{Command, LaunchStep, State};

use super::launch_tracker::LaunchTracker;
use crate::leader::context::{Context, InFlight};
use crate::leader::nodes::presence::Presence;

/// Bounds an entry's size: each step may carry a node set and an error message.
const MAX_STEPS_PER_ENTRY: usize = 128;
/// Limits the work for one batch of steps: no further launch is added once those in the batch have this many
/// nodes in all.
const MAX_NODES_PER_BATCH: usize = 4096;
/// A search for replacements among N nodes counts as `N / SEARCH_COST_DIVISOR` nodes of the batch.
const SEARCH_COST_DIVISOR: usize = 64;

#[derive(Default)]
pub struct Launches {
    trackers: BTreeMap<LaunchId, LaunchTracker>,
    /// The launches that may have nodes to ask, or to give up on.
    dirty: BTreeSet<LaunchId>,
    /// The launches that may have a step to propose.
    undecided: BTreeSet<LaunchId>,
    /// Nodes that have a new path to the leader, and so may have missed a message.
    rerouted: NodeSet,
    /// The nodes that are to be told to clean up after each launch.
    to_clean_up: BTreeMap<LaunchId, NodeSet>,
    /// The nodes that have cleaned up and are not yet recorded in the log, by launch and drain reason.
    cleaned_up: BTreeMap<(LaunchId, Option<String>), NodeSet>,
    in_flight: InFlight,
}

impl Launches {
    pub fn new(now: Instant, state: &State) -> Self {
        let mut launches = Self::default();
        for launch in state.jobs().launches() {
            launches.handle_preparing(now, state, launch.id);
        }
        launches
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let trackers = self.trackers.values();
        trackers.filter_map(LaunchTracker::poll_timeout).min()
    }

    pub fn handle_preparing(&mut self, now: Instant, state: &State, id: LaunchId) {
        if let Some(launch) = state.jobs().launch(id).filter(|launch| !launch.awaits_room) {
            let tracker = self.trackers.entry(id).or_default();
            tracker.sync_candidates(now, launch);
        } else {
            self.trackers.remove(&id);
        }
        self.dirty.insert(id);
    }

    pub fn queue_clean_up(&mut self, id: LaunchId, node: NodeId) {
        self.to_clean_up.entry(id).or_default().insert(node);
    }

    pub fn handle_prepare_status(
        &mut self,
        cx: &Context,
        nodes: &NodeSet,
        id: LaunchId,
        status: &PrepareStatus,
    ) {
        for node in nodes.iter() {
            if !cx.state.jobs().wants_node(id, node) {
                self.queue_clean_up(id, node);
            } else if let Some(tracker) = self.trackers.get_mut(&id) {
                tracker.handle_prepare_status(cx.now, node, status);
                self.dirty.insert(id);
            }
        }
    }

    pub fn handle_cleaned_up(
        &mut self,
        cx: &Context,
        nodes: &NodeSet,
        id: LaunchId,
        drain_reason: Option<String>,
    ) {
        let has_allocation = |&node: &NodeId| cx.state.jobs().has_epilog_allocation(id, node);
        let unrecorded = NodeSet::from_iter(nodes.iter().filter(has_allocation));
        if !unrecorded.is_empty() {
            *self.cleaned_up.entry((id, drain_reason)).or_default() |= &unrecorded;
        }
    }

    pub fn handle_rerouted(&mut self, node: NodeId) {
        self.rerouted.insert(node);
    }

    pub fn handle_pause(&mut self, now: Instant) {
        for tracker in self.trackers.values_mut() {
            tracker.handle_pause(now);
        }
    }

    pub fn handle_tick(&mut self, cx: &Context) {
        self.resend(cx, |_| true);
        self.dirty.extend(self.trackers.keys());
    }

    /// Proposes the launches' next steps, and sends their messages. The `blocked` jobs must not start now.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        presence: &mut Presence,
        blocked: &BTreeSet<JobId>,
    ) {
        let rerouted = std::mem::take(&mut self.rerouted);
        if !rerouted.is_empty() {
            self.resend(cx, |node| rerouted.contains(node));
        }
        for (&id, tracker) in &self.trackers {
            if tracker.poll_timeout().is_some_and(|at| at <= cx.now) {
                self.dirty.insert(id);
            }
        }
        let mut dirty = std::mem::take(&mut self.dirty);
        for id in &dirty {
            if let Some(tracker) = self.trackers.get_mut(id)
                && let Some((_, submission)) = cx.state.jobs().get(id.job)
            {
                tracker.check_timeouts(cx.now, submission.spec.resilience.launch_timeout);
                self.undecided.insert(*id);
            }
        }
        if self.in_flight.is_idle(cx) {
            dirty.extend(&self.undecided);
            self.propose_steps(cx, presence, blocked);
        }
        // Requests to clean up go first, as a job's new prolog waits for its old epilog.
        for (id, nodes) in std::mem::take(&mut self.to_clean_up) {
            cx.send_clean_up(nodes, id);
        }
        dirty.into_iter().for_each(|id| self.send_prepare(cx, id));
    }

    /// Repeats to the nodes that `is_due` picks whatever they have not answered.
    fn resend(&mut self, cx: &Context, is_due: impl Fn(NodeId) -> bool) {
        for (&id, tracker) in &mut self.trackers {
            self.dirty.extend(tracker.ask_again(&is_due).then_some(id));
        }
        let allocations = cx.state.jobs().epilog_allocations();
        for (id, node, _) in allocations.filter(|&(_, node, _)| is_due(node)) {
            self.queue_clean_up(id, node);
        }
    }

    fn send_prepare(&mut self, cx: &mut Context, id: LaunchId) {
        let tracker = self.trackers.get_mut(&id);
        let nodes = tracker.map(LaunchTracker::take_nodes_to_ask);
        let nodes = nodes.filter(|nodes| !nodes.is_empty());
        let Some((nodes, (_, submission))) = nodes.zip(cx.state.jobs().get(id.job)) else {
            return;
        };
        let whole_job = cx.state.jobs().job_of_local_part(submission.spec);
        let request = PrepareRequest {
            launch: id,
            listed_job: whole_job.unwrap_or(id.job),
            user: submission.user.clone(),
            directory: submission.spec.process.directory.clone(),
        };
        let message = RoutedToKeeper::Prepare(cx.state.fencing_token(), Box::new(request));
        cx.send_to_keepers(nodes, message);
    }

    /// Proposes one batch of steps. A step that the log refuses is worked out again on the next tick.
    fn propose_steps(
        &mut self,
        cx: &mut Context,
        presence: &mut Presence,
        blocked: &BTreeSet<JobId>,
    ) {
        let mut steps = Vec::new();
        for ((id, drain_reason), nodes) in std::mem::take(&mut self.cleaned_up) {
            steps.push((id, LaunchStep::CleanedUp(nodes, drain_reason)));
        }
        let (state, mut free, mut nodes) = (cx.state, None, 0);
        while nodes < MAX_NODES_PER_BATCH
            && let Some(id) = self.undecided.pop_first()
        {
            let (Some(tracker), Some(launch), Some((job, submission))) = (
                self.trackers.get_mut(&id),
                state.jobs().launch(id),
                state.jobs().get(id.job),
            ) else {
                continue;
            };
            let before = steps.len();
            for (dropped, fault) in tracker.faults() {
                if fault == LaunchFault::Silent {
                    dropped.iter().for_each(|node| presence.recheck(cx, node));
                }
                steps.push((id, LaunchStep::DropNodes(dropped, fault)));
            }
            if steps.len() == before && lacks_nodes(state, job, &submission.spec.request) {
                let free = free.get_or_insert_with(|| state.sched_nodes(presence.usable()));
                let plan = plan_replacements(
                    state.jobs(),
                    cx.stamp,
                    id.job,
                    &state.settings().rules,
                    free,
                );
                let step = match plan {
                    ReplacementPlan::Add(layout) => LaunchStep::AddNodes(layout),
                    ReplacementPlan::ReturnToQueue => LaunchStep::PutBack,
                    ReplacementPlan::Fail(reason) => LaunchStep::Fail(reason),
                };
                steps.push((id, step));
                nodes += free.len() / SEARCH_COST_DIVISOR;
            } else if !blocked.contains(&id.job)
                && launch.prepared.is_none()
                && state.jobs().awaited_jobs(id.job).next().is_none()
            {
                let layout = tracker.try_start(cx.now, submission.spec, launch, state);
                steps.extend(layout.map(|layout| (id, LaunchStep::Start(layout))));
            }
            if steps.len() > before {
                nodes += launch.node_count as usize;
            }
        }
        for steps in steps.chunks(MAX_STEPS_PER_ENTRY) {
            self.in_flight.propose(cx, Command::Launch(steps.to_vec()));
        }
    }
}

/// Whether the launch has dropped nodes, and those that are left cannot hold all the tasks.
fn lacks_nodes(state: &State, job: &Job, request: &ResourceRequest) -> bool {
    let rules = &state.settings().rules;
    let fits = |launch| distribute_tasks(request, launch, rules, state.nodes(), |_| true).is_some();
    job.launch()
        .is_some_and(|launch| !launch.dropped.is_empty() && !fits(launch))
}
