//! The keeper's logic: it starts and supervises a node's tasks, and keeps their output and exit status while
//! the agent is away. The crate does no I/O. [`Keeper`] is the entry point, and [`io`] has the messages that
//! the keeper exchanges with its driver.

mod binding;
mod core_slots;
mod environments;
pub mod io;
mod line_buffers;
mod mpi;
mod node_allocation;
mod node_allocations;
mod observers;
mod output_files;
mod prefill_queue;
mod run;
mod send_buffer;
mod spawn_plan;
mod stdin;
mod streams;
#[cfg(test)]
mod tests;
mod variables;
pub mod writer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::operations::Containment;
use banyan_api::stream::StreamMessage;
use banyan_base::{NodeId, NodeSet, cbor};
use banyan_overlay::Destination;
use banyan_protocol::{
    FencingToken, FromKeeper, KeeperInventory, NodeContext, PrepareRequest, Routed, RoutedToKeeper,
    RunRequest, ToKeeper, ToLeader,
};
use banyan_sched::{AttemptId, ClusterVersion, KeeperId, QueuePos, Usage};
use core_slots::ResourcesInUse;
use environments::EnvironmentCache;
pub use io::{Input, Output};
use mpi::MpiBridge;
use node_allocation::{AllocationEvent, NodeAllocation};
use node_allocations::NodeAllocations;
use prefill_queue::PrefillQueue;
use run::Run;
use tracing::warn;

/// How long an idle keeper waits for its agent to return before the keeper exits. A run request that names
/// this keeper may be on its way while the agent restarts.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a new keeper waits for the agent that started it.
const FIRST_AGENT_TIMEOUT: Duration = Duration::from_secs(30);

type Outputs = VecDeque<Output>;

enum AgentStatus {
    Connected,
    /// No agent is connected. An idle keeper exits at this time; `None` means that the time has passed.
    Disconnected(Option<Instant>),
    /// The agent has sent [`ToKeeper::Halt`]. The keeper exits as soon as its tasks are gone.
    Halted,
}

/// Runs the hooks and tasks of one node as the leader requests, and reports on them to the leader through the
/// agent.
///
/// It does no I/O and reads no clock. Its driver runs this loop:
///
/// 1. Call [`Self::poll_output`] until it returns `None`, and carry out each [`Output`].
/// 2. Wait for an [`Input`], or until the time from [`Self::poll_timeout`].
/// 3. Pass the inputs to [`Self::handle`], and call [`Self::handle_timeout`] if that time has come.
///
/// Each launch on the node has a node allocation, which runs the prolog and the epilog. Each attempt has a
/// run, which lasts until the leader tells the keeper to forget the attempt. Keeping the run until then
/// prevents a repeated run request from starting the tasks twice.
pub struct Keeper {
    id: KeeperId,
    containment: Containment,
    agent: AgentStatus,
    /// What the agent has said about this node. `None` before an agent attaches, and after a halt.
    context: Option<NodeContext>,
    allocations: NodeAllocations,
    prefill_queue: PrefillQueue,
    environments: EnvironmentCache,
    runs: BTreeMap<AttemptId, Run>,
    /// Runs that may have something to send.
    dirty: BTreeSet<AttemptId>,
    /// The newest token with which the keeper was told to forget an attempt or clean up a launch. A request
    /// with an older token may be a late copy for that attempt or launch, and so starts nothing.
    min_token: FencingToken,
    /// Why the node must be drained, if a run found a reason but was forgotten before reporting it.
    /// Inventories carry the reason until the leader confirms the drain.
    drain_reason: Option<String>,
    should_send_inventory: bool,
    /// The agent has asked the keeper to exit once it is idle, so that a newer binary can replace it.
    is_retiring: bool,
    has_exited: bool,
    outputs: Outputs,
}

impl Keeper {
    /// Creates a keeper with no tasks and no agent. `id` must be drawn at random.
    pub fn new(now: Instant, id: KeeperId, containment: Containment) -> Self {
        Self {
            id,
            containment,
            is_retiring: false,
            agent: AgentStatus::Disconnected(Some(now + FIRST_AGENT_TIMEOUT)),
            context: None,
            allocations: NodeAllocations::default(),
            prefill_queue: PrefillQueue::default(),
            environments: EnvironmentCache::default(),
            runs: BTreeMap::new(),
            dirty: BTreeSet::new(),
            min_token: FencingToken::default(),
            drain_reason: None,
            should_send_inventory: false,
            has_exited: false,
            outputs: VecDeque::new(),
        }
    }

    /// Handles one input from the driver.
    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::AgentConnected | Input::AgentGone
                if matches!(self.agent, AgentStatus::Halted) => {}
            Input::AgentConnected => self.agent = AgentStatus::Connected,
            Input::AgentGone => {
                self.agent = AgentStatus::Disconnected(Some(now + IDLE_TIMEOUT));
                self.environments.drop_all_requests();
                self.dirty.extend(self.runs.keys());
            }
            Input::Agent(bytes) => match cbor::decode(&bytes) {
                Ok(message) => self.handle_agent(now, message),
                Err(error) => warn!("ignoring a malformed message from the agent: {error}"),
            },
            Input::HookEnded(id, kind, result) => {
                self.allocations.with_allocation(id, |allocation| {
                    allocation.handle_hook_ended(now, kind, result, &mut self.outputs)
                });
            }
            Input::DirectoryChecked(id, result) => {
                self.allocations.handle_directory_checked(now, id, result)
            }
            Input::SpawnFailed(id, task, error) => self.with_run(id, |run, out| {
                run.handle_spawn_failed(now, task, &error, out)
            }),
            Input::TaskOutput(id, task, channel, bytes) => self.with_run(id, |run, _| {
                run.handle_task_output(now, task, channel, bytes)
            }),
            Input::Exited(id, task, exit) => {
                self.with_run(id, |run, out| run.handle_exited(now, task, exit, out))
            }
            Input::Pmi(id, task, bytes) => {
                self.with_mpi(id, |mpi, _| mpi.session.handle_pmi(now, task, &bytes))
            }
            Input::Pmix(id, message) => {
                self.with_mpi(id, |mpi, _| mpi.session.handle_pmix(now, message))
            }
            Input::OutOfMemory(id) => self.with_run(id, |run, _| run.handle_out_of_memory()),
            Input::Unkillable(id) => self.with_run(id, |run, _| run.handle_unkillable()),
            Input::CleanedUp(id, usage) => {
                self.with_run(id, |run, _| run.handle_cleaned_up(now, usage))
            }
            Input::Measured(id, usage) => {
                (self.outputs).push_back(send_to_leader(ToLeader::Measured(id, usage)))
            }
            Input::LocalTime(id, time) => self.with_run(id, |run, _| run.handle_local_time(&time)),
            Input::StdinWritten(id) => self.with_run(id, |run, _| run.stdin.handle_written()),
            Input::StdinBroken(id) => self.with_run(id, |run, _| run.stdin.handle_broken()),
            Input::FilesWritten(id, result) => {
                self.with_run(id, |run, out| run.handle_files_written(now, result, out))
            }
        }
    }

    /// Acts on every deadline that has passed.
    pub fn handle_timeout(&mut self, now: Instant) {
        if let AgentStatus::Disconnected(exit_at) = &mut self.agent {
            exit_at.take_if(|at| *at <= now);
        }
        self.allocations.handle_timeout(now, &mut self.outputs);
        self.environments.handle_timeout(now);
        for (&id, run) in &mut self.runs {
            if run.poll_timeout().is_some_and(|at| at <= now) {
                run.handle_timeout(now, &mut self.outputs);
                self.dirty.insert(id);
            }
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let exit_at = match self.agent {
            AgentStatus::Disconnected(at) => at,
            AgentStatus::Connected | AgentStatus::Halted => None,
        };
        self.runs
            .values()
            .filter_map(Run::poll_timeout)
            .chain(self.allocations.poll_timeout())
            .chain(self.prefill_queue.poll_timeout())
            .chain(self.environments.poll_timeout())
            .chain(exit_at)
            .min()
    }

    /// The next thing for the driver to do. Call this until it returns `None`.
    pub fn poll_output(&mut self, now: Instant) -> Option<Output> {
        if self.outputs.is_empty() {
            self.flush(now);
        }
        self.outputs.pop_front()
    }

    /// Passes state changes between runs and their node allocations, and admits the prefilled runs that now
    /// fit. Returns true if that may have caused further changes, in which case the caller must call this
    /// again.
    fn advance_allocations(&mut self, now: Instant) -> bool {
        for run in self.dirty.iter().filter_map(|id| self.runs.get(id)) {
            self.allocations.sync_with_run(now, run, &mut self.outputs);
        }
        let mut has_more = false;
        for (id, event) in self.allocations.flush(now, &mut self.outputs) {
            has_more |= !matches!(event, AllocationEvent::Ended(_));
            match event {
                AllocationEvent::Ended(drain_reason) => {
                    self.with_run(id, |run, _| run.handle_allocation_ended(drain_reason))
                }
                AllocationEvent::Ready => {
                    let resources_in_use = self.resources_in_use();
                    self.with_run(id, |run, out| {
                        run.handle_prepared(now, &resources_in_use, out)
                    });
                }
                AllocationEvent::Failed => {
                    self.with_run(id, |run, _| run.retract());
                    self.retract_prefilled(None);
                }
            }
        }
        while let Some(id) = self.prefill_queue.admit(&self.runs)
            && let Some(run) = self.runs.get_mut(&id)
        {
            self.allocations.add_prefilled(now, run.admit());
            has_more = true;
        }
        has_more
    }

    /// Retracts the waiting prefilled runs that come after the given queue position, or all of them if
    /// `after` is `None`.
    fn retract_prefilled(&mut self, after: Option<QueuePos>) {
        for id in self.prefill_queue.waiting_after(after) {
            self.with_run(id, |run, _| run.retract());
        }
    }

    fn resources_in_use(&self) -> ResourcesInUse {
        self.runs.values().filter_map(Run::assignment).collect()
    }

    /// Turns the state changes since the last call into outputs, frees the runs that are done, and exits if
    /// the keeper is no longer needed.
    fn flush(&mut self, now: Instant) {
        while self.advance_allocations(now) {}
        let due_ends = self.prefill_queue.take_due_ends(now);
        self.dirty.extend(&due_ends);
        let has_agent = matches!(self.agent, AgentStatus::Connected);
        for id in std::mem::take(&mut self.dirty) {
            let Some(run) = self.runs.get_mut(&id) else {
                continue;
            };
            if run.is_done() {
                if let Some(drain_reason) = run.unreported_drain_reason() {
                    (self.drain_reason, self.should_send_inventory) = (Some(drain_reason), true);
                }
                self.runs.remove(&id);
                self.outputs.push_back(Output::FreeAttempt(id));
            } else {
                run.flush(now, has_agent, &mut self.outputs, || {
                    !due_ends.contains(&id) && self.prefill_queue.defer_end_report(now, id)
                });
            }
        }
        let is_empty = self.runs.is_empty()
            && self.allocations.is_empty()
            && !self.environments.has_waiting_requests();
        // A keeper that retires in this flush sends no inventory, because an inventory would make the leader
        // send it more work.
        let retires = self.is_retiring && is_empty && self.drain_reason.is_none();
        if std::mem::take(&mut self.should_send_inventory) && !retires {
            self.environments.drop_all_requests();
            let inventory = KeeperInventory {
                keeper: self.id,
                version: ClusterVersion::LATEST,
                containment: self.containment,
                is_retiring: self.is_retiring,
                attempts: self.runs.values().map(Run::inventory_entry).collect(),
                allocations: self.allocations.ids(),
                drain_reason: self.drain_reason.clone(),
            };
            let message = FromKeeper::Inventory(inventory);
            self.outputs.push_back(send_to_agent(&message));
        }
        let is_abandoned = matches!(
            self.agent,
            AgentStatus::Disconnected(None) | AgentStatus::Halted
        );
        if (retires || (is_empty && is_abandoned)) && !std::mem::replace(&mut self.has_exited, true)
        {
            self.outputs.push_back(Output::Exit);
        }
    }

    /// Applies `act` to the attempt's run, if there is one, and marks the run for the next flush.
    fn with_run(&mut self, id: AttemptId, act: impl FnOnce(&mut Run, &mut Outputs)) {
        if let Some(run) = self.runs.get_mut(&id) {
            act(run, &mut self.outputs);
            self.dirty.insert(id);
        }
    }

    fn with_mpi(&mut self, id: AttemptId, act: impl FnOnce(&mut MpiBridge, &RunRequest)) {
        self.with_run(id, |run, _| run.with_mpi(act));
    }

    fn with_all_runs(&mut self, act: impl Fn(&mut Run, &mut Outputs)) {
        self.runs
            .values_mut()
            .for_each(|run| act(run, &mut self.outputs));
        self.dirty.extend(self.runs.keys());
    }

    fn handle_agent(&mut self, now: Instant, message: ToKeeper) {
        match message {
            ToKeeper::Attached(context) => {
                (self.context, self.should_send_inventory) = (Some(context), true);
                self.with_all_runs(|run, _| run.resend(now));
            }
            ToKeeper::RequestInventory => self.should_send_inventory = true,
            ToKeeper::Blob(hash, bytes) => {
                for (token, request) in self.environments.handle_blob(now, hash, &bytes) {
                    self.begin_run(now, token, request);
                }
                self.fetch_environments(now);
            }
            ToKeeper::Retire => self.is_retiring = true,
            ToKeeper::Halt => {
                (self.agent, self.context) = (AgentStatus::Halted, None);
                self.allocations.abandon(&mut self.outputs);
                self.environments.drop_all_requests();
                self.with_all_runs(|run, out| {
                    run.handle_allocation_ended(None);
                    run.forget(now, None, out);
                });
            }
            ToKeeper::Deliver(from, bytes) => match cbor::decode(&bytes) {
                Ok(message) => self.handle_routed(now, from, message),
                Err(error) => warn!("ignoring a malformed message: {error}"),
            },
        }
    }

    /// Handles a message from the leader or from another node.
    fn handle_routed(&mut self, now: Instant, from: NodeId, message: RoutedToKeeper) {
        match message {
            RoutedToKeeper::Prepare(token, request) => self.handle_prepare(token, *request),
            RoutedToKeeper::CleanUp(token, id) => {
                self.void_requests(token, |request| request.launch == id);
                self.allocations.dismiss(now, id, token, &mut self.outputs);
            }
            RoutedToKeeper::Retract(queue_pos) => self.retract_prefilled(Some(queue_pos)),
            RoutedToKeeper::Drained => self.drain_reason = None,
            RoutedToKeeper::Run(token, request) => self.handle_run_request(now, token, *request),
            RoutedToKeeper::Forget(token, id) => {
                self.void_requests(token, |request| request.attempt == id);
                self.with_run(id, |run, out| run.forget(now, Some(token), out));
            }
            RoutedToKeeper::Fence(id, message) => self.with_mpi(id, |mpi, request| {
                mpi.with_position(request, from, |session, from| {
                    session.handle_message(now, from, message)
                })
            }),
            RoutedToKeeper::Peer(id, message) => self.with_mpi(id, |mpi, request| {
                mpi.with_position(request, from, |session, from| {
                    session.handle_peer_message(now, from, message)
                })
            }),
            RoutedToKeeper::TasksEnded(id, nodes) => self.with_mpi(id, |mpi, request| {
                for node in nodes.iter() {
                    mpi.with_position(request, node, |session, node| {
                        session.handle_ended(now, node)
                    });
                }
            }),
            RoutedToKeeper::Measure(id) => match self.runs.get(&id) {
                Some(run) => run.measure(&mut self.outputs),
                None => self.handle(now, Input::Measured(id, Usage::default())),
            },
            RoutedToKeeper::Observe(id, call, node) => {
                self.with_run(id, |run, _| run.streams.observers.renew(now, call, node))
            }
            RoutedToKeeper::Stream(StreamMessage { attempt, body }) => {
                self.with_run(attempt, |run, out| run.handle_stream(now, from, body, out));
            }
        }
    }

    /// Drops the run requests that match `is_void` and still wait for their environment. From now on, a
    /// request with a token older than `token` starts nothing.
    fn void_requests(&mut self, token: FencingToken, is_void: impl Fn(&RunRequest) -> bool) {
        self.min_token = self.min_token.max(token);
        self.environments.drop_requests_if(token, is_void);
    }

    /// Creates the launch's node allocation, unless the request is stale or the launch already has a run.
    /// A repeated request only makes the existing allocation report its status.
    fn handle_prepare(&mut self, token: FencingToken, request: PrepareRequest) {
        let (id, job) = (request.launch, request.launch.job);
        let attempt = |number| AttemptId { job, number };
        let mut runs_of_job = self.runs.range(attempt(0)..=attempt(u32::MAX));
        let has_run = runs_of_job.any(|(_, run)| run.request.launch == id);
        let ask_status = |allocation: &mut NodeAllocation| allocation.should_send_status = true;
        let is_repeat = self.allocations.with_allocation(id, ask_status);
        if !is_repeat
            && !has_run
            && token >= self.min_token
            && let Some(context) = self.context.clone()
        {
            self.allocations
                .add(NodeAllocation::new(token, request, context));
        }
    }

    fn handle_run_request(&mut self, now: Instant, token: FencingToken, request: RunRequest) {
        let id = request.attempt;
        if let Some(run) = self.runs.get_mut(&id) {
            run.update_notices(request.notices);
            run.apply_if_newer(now, request.desired_state, &mut self.outputs);
            self.acknowledge_run(id);
        } else if token >= self.min_token && self.context.is_some() {
            match self.environments.attach_or_wait(now, token, request) {
                Some(request) => self.begin_run(now, token, request),
                None => self.fetch_environments(now),
            }
        }
    }

    fn fetch_environments(&mut self, now: Instant) {
        for hash in self.environments.take_fetches(now) {
            self.outputs
                .push_back(send_to_agent(&FromKeeper::FetchBlob(hash)));
        }
    }

    fn begin_run(&mut self, now: Instant, token: FencingToken, request: RunRequest) {
        let id = request.attempt;
        let Some(context) = self.context.clone() else {
            return;
        };
        let position = request.layout.position_of(context.node, self.id);
        let share = position.and_then(|index| request.layout.shares().nth(index as usize));
        let Some((position, share)) = position.zip(share) else {
            // The request names an earlier keeper of this node, so the leader has yet to hear of this keeper.
            return self.should_send_inventory = true;
        };
        let prefill = request.prefill.clone();
        let attach = |allocation: &mut NodeAllocation| allocation.attach_attempt(id);
        let has_allocation =
            prefill.is_none() && self.allocations.with_allocation(request.launch, attach);
        let mut run = Run::new(now, token, request, context, has_allocation);
        if let Some(prefill) = prefill {
            self.prefill_queue.add(token, id, prefill);
            run.wait_for_capacity(now, &mut self.outputs);
        } else {
            run.bind(position, share, &self.resources_in_use());
            run.begin(now, &mut self.outputs);
        }
        self.runs.insert(id, run);
        self.acknowledge_run(id);
    }

    /// Tells the leader which revision of the desired state the run has applied.
    fn acknowledge_run(&mut self, id: AttemptId) {
        self.with_run(id, |run, out| {
            let revision = run.request.desired_state.revision;
            out.push_back(send_to_leader(ToLeader::RunAck(id, revision)))
        });
    }
}

fn send_to_agent(message: &FromKeeper) -> Output {
    Output::Agent(cbor::encode(message))
}

fn send_to(to: Destination, bulk: bool, message: &Routed) -> Output {
    let payload = cbor::encode(message);
    send_to_agent(&FromKeeper::Send { to, bulk, payload })
}

fn send_to_leader(message: ToLeader) -> Output {
    send_to(Destination::Root, false, &Routed::Root(message))
}

fn send_to_keepers(nodes: NodeSet, bulk: bool, message: &RoutedToKeeper) -> Output {
    let message = Routed::Keeper(cbor::encode(message));
    send_to(Destination::Nodes(nodes), bulk, &message)
}
