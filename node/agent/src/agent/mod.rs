//! [`Agent`], which owns the parts of the agent, such as the overlay, the clients and the replica, and passes
//! each event to those that need it. The files beside this one only add methods to it, for work that spans
//! several parts.

mod inspect;
mod joining;
mod membership;
mod raft;
mod recovery;
mod routing;
mod store;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_base::cbor;
use banyan_overlay::{Event, Greeting, PROTOCOL_VERSIONS, PeerId};
use banyan_protocol::hooks::Hooks;
use banyan_protocol::topology::Topology;
use banyan_protocol::{JoinRequest, ToKeeper, ToLeader};
use banyan_sched::{ClusterVersion, Environment, Hardware};
use bstr::BString;
use tracing::info;

pub use self::inspect::{AppliedEntry, Inspection};
use crate::address_book::AddressBook;
use crate::clients::{Clients, LocalRequest};
use crate::diagnostics::Diagnostics;
use crate::generation_switch::GenerationSwitch;
use crate::io::{Input, NodeMeta, Now, Output, Settings, Setup};
use crate::join_retry::JoinRetry;
use crate::local_replica::LocalReplica;
use crate::monitor::HealthMonitor;
use crate::recovery::RecoveryState;
use crate::seeds::Seeds;
use crate::sending::{Overlay, SendRouted};
use crate::site_programs::SitePrograms;
use crate::store::{Blobs, LocalDisks, LocalReads};

/// How long a leader that is told to stop waits for another voter to take over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);
/// During an instance's shutdown, how long an agent waits for its children in the tree to exit first.
const HALT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Lifecycle {
    Running,
    /// Only this agent is stopping. It hands over the lead if it has it, and exits by this deadline.
    Leaving(Instant),
    /// The whole instance is stopping. The agent exits after its children, or at this deadline.
    Halting(Instant),
    Ended,
}

/// One node's agent: it joins the instance, serves local clients, and may hold a replica of the log or lead.
///
/// The agent does no I/O and reads no clock. Its driver repeats these steps:
///
/// 1. Pass every input that is ready to [`Self::handle`], and call [`Self::handle_timeout`] if the time from
///    [`Self::poll_timeout`] has come.
/// 2. Call [`Self::poll_output`] until it returns `None`, and carry out each [`Output`] in order.
///
/// After [`Output::Exit`] the agent ignores all input.
pub struct Agent {
    name: String,
    /// The highest cluster version that this agent supports.
    version: ClusterVersion,
    hardware: Hardware,
    topology: Arc<Topology>,
    enclosing_job_env: Environment,
    pid: u32,
    socket: BString,
    hooks: Hooks,
    /// Used only if this agent founds the instance.
    initial_settings: Settings,
    meta: NodeMeta,
    lifecycle: Lifecycle,
    overlay: Overlay,
    seeds: Seeds,
    addresses: AddressBook,
    /// Present while the agent lacks a node id or a parent.
    join_retry: Option<JoinRetry>,
    /// Join requests that arrived while this agent had no path to the leader.
    joins_to_relay: BTreeMap<PeerId, JoinRequest>,
    /// A version of the member list that is known to include this agent.
    admitted_version: u64,
    /// The version of the member list whose voters were last saved in [`NodeMeta`].
    saved_version: u64,
    /// `None` on a node that holds no replica of the log.
    raft: Option<LocalReplica>,
    /// The term in which this agent leads, as of the last check. When that term ends, the connections to
    /// other instances are dropped.
    federation_term: Option<u64>,
    compaction_bytes: Option<u64>,
    /// Set only for the simulator's checker.
    applied: Option<Vec<AppliedEntry>>,
    clients: Clients,
    monitor: HealthMonitor,
    diagnostics: Diagnostics,
    site_programs: SitePrograms,
    blobs: Blobs,
    reads: LocalReads,
    disks: LocalDisks,
    recovery: RecoveryState,
    generation_switch: GenerationSwitch,

    /// The number of node reports sent since the agent started, which is also the serial number of the latest
    /// report.
    reports_sent: u64,
    rng: fastrand::Rng,
    /// Whether no input or timeout has come since [`Self::run_until_idle`] last ran.
    is_idle: bool,
    outputs: VecDeque<Output>,
}

impl Agent {
    /// Creates the agent at the start of its process.
    pub fn new(now: Now, setup: Setup) -> Self {
        let mut rng = fastrand::Rng::with_seed(setup.rng_seed);
        let greeting = Greeting {
            protocols: PROTOCOL_VERSIONS,
            name: setup.name.clone(),
            boot: setup.boot,
            instance: setup.meta.instance,
            generation: setup.meta.generation,
            recovery_source: setup.meta.recovery_source,
            abandoned: None,
            nonce: Some(rng.u64(..)),
            node: None,
        };
        let now = now.instant;
        Self {
            seeds: Seeds::new(now, &setup),
            clients: Clients::new(&setup),
            monitor: HealthMonitor::new(now, &setup),
            overlay: Overlay::new(
                now,
                setup.peer,
                setup.listen,
                greeting,
                setup.page_cache,
                rng.u64(..),
            ),
            addresses: AddressBook::default(),
            join_retry: None,
            joins_to_relay: BTreeMap::new(),
            admitted_version: 0,
            saved_version: 0,
            raft: setup
                .log
                .map(|log| LocalReplica::reopen(now, log, rng.u64(..))),
            federation_term: None,
            compaction_bytes: None,
            applied: None,
            diagnostics: Diagnostics::default(),
            site_programs: SitePrograms::default(),
            blobs: Blobs::default(),
            reads: LocalReads::new(setup.user, rng.fork()),
            disks: LocalDisks::default(),
            recovery: RecoveryState::Idle,
            generation_switch: GenerationSwitch::default(),

            reports_sent: 0,
            lifecycle: Lifecycle::Running,
            is_idle: false,
            outputs: VecDeque::new(),
            name: setup.name,
            version: setup.version,
            hardware: setup.hardware,
            topology: setup.topology.into(),
            enclosing_job_env: setup.enclosing_job_env,
            pid: setup.pid,
            socket: setup.socket,
            hooks: setup.hooks,
            initial_settings: setup.settings,
            meta: setup.meta,
            rng,
        }
    }

    /// Compacts the log after this many bytes of entries, so that even a short simulation reaches a
    /// compaction.
    pub fn set_compaction_bytes(&mut self, bytes: u64) {
        self.compaction_bytes = Some(bytes);
        if let Some(log) = &mut self.raft {
            log.replica.set_compaction_bytes(bytes);
        }
    }

    /// Takes one input from the driver. The results come from [`Self::poll_output`].
    pub fn handle(&mut self, now: Now, input: Input) {
        if self.lifecycle == Lifecycle::Ended {
            return;
        }
        self.is_idle = false;
        match input {
            Input::Net(event) if event.connection().is_link() => {
                self.handle_federation_event(now, event)
            }
            Input::Net(event) => self.overlay.handle_net(now.instant, event),
            Input::ClientConnected(client, user) => self.clients.handle_connected(client, user),
            Input::Client(client, bytes) => {
                let (clients, overlay) = (&mut self.clients, &mut self.overlay);
                if let Some(request) = clients.handle_frame(now.instant, client, &bytes, overlay) {
                    self.handle_local_request(now, request);
                }
            }
            Input::ClientGone(client) => {
                self.clients.handle_disconnected(client, &mut self.overlay)
            }
            Input::SubmissionFiltered(task, job) => {
                self.clients
                    .handle_filtered(now.instant, task, *job, &mut self.overlay)
            }
            Input::UpdateFiltered(task, result) => {
                (self.clients).handle_update_filtered(now.instant, task, result, &mut self.overlay)
            }
            Input::KeeperConnected => self.attach_keeper(),
            Input::Keeper(bytes) => self.handle_keeper_message(now.instant, &bytes),
            Input::KeeperGone => {}
            Input::LogWritten(written) => self.handle_log_written(written),
            Input::LogHealth(health) => self.handle_log_health(now, health),
            Input::BlobReply(report) => self.handle_blob_reply(now, report),
            Input::ProbeResult(result) => self.handle_probe_result(now, result),
            Input::ProgramEnded(task, result) => self.site_programs.handle_ended(task, result),
            Input::Terminate if self.lifecycle == Lifecycle::Running => {
                info!("stopping; the tasks on this node run on");
                self.lifecycle = Lifecycle::Leaving(now.instant + HAND_OVER_TIMEOUT);
                self.hand_over();
            }
            Input::Terminate => {}
        }
    }

    fn handle_local_request(&mut self, now: Now, request: LocalRequest) {
        let (blobs, overlay) = (&mut self.blobs, &mut self.overlay);
        match request {
            LocalRequest::Diagnose(call) => self.diagnostics.handle_client_call(
                now.instant,
                call,
                &self.clients,
                &self.seeds,
                overlay,
            ),
            LocalRequest::Recover(request) => self.handle_recover(now, request),
            LocalRequest::Abandon(call) => self.handle_abandon(now.instant, call),
            LocalRequest::Read(call, read) => {
                self.reads
                    .handle_call(now.instant, blobs, overlay.is_attached(), call, read)
            }
        }
    }

    /// Fires the timers that are due.
    pub fn handle_timeout(&mut self, now: Now) {
        if self.lifecycle == Lifecycle::Ended {
            return;
        }
        self.is_idle = false;
        self.overlay.handle_timeout(now.instant);
        if let Some(log) = &mut self.raft {
            log.replica.handle_timeout(now.instant);
            log.scheduler.handle_timeout(now.instant);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadline = match self.lifecycle {
            Lifecycle::Ended => return None,
            Lifecycle::Running => None,
            Lifecycle::Leaving(deadline) | Lifecycle::Halting(deadline) => Some(deadline),
        };
        let is_root = self.overlay.is_root();
        let raft_deadline = self.raft.as_ref().and_then(|log| log.poll_timeout(is_root));
        [
            deadline,
            raft_deadline,
            self.seeds.poll_timeout(),
            self.join_retry.as_ref().map(|retry| retry.next_request_at),
            Some(self.overlay.poll_timeout()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// The next thing for the driver to do.
    pub fn poll_output(&mut self, now: Now) -> Option<Output> {
        if !std::mem::replace(&mut self.is_idle, true) {
            self.run_until_idle(now);
        }
        let command = self.overlay.poll_command().map(Output::Net);
        command
            .or_else(|| self.clients.poll_output())
            .or_else(|| self.blobs.poll_request().map(Output::BlobRequest))
            .or_else(|| self.monitor.poll_probe().map(Output::Probe))
            .or_else(|| self.diagnostics.poll_probe().map(Output::Probe))
            .or_else(|| self.outputs.pop_front())
    }

    /// Runs the parts in turn until none produces more work for another.
    fn run_until_idle(&mut self, now: Now) {
        self.handle_overlay_events(now);
        self.process_raft_outputs(now);
        self.start_stale_log_check(now.instant);
        while self.lifecycle != Lifecycle::Ended {
            self.found_if_due(now);
            self.retry_join(now);
            self.exchange_parents_calls(now);
            self.clients
                .start_queued_calls(now.instant, &mut self.overlay);
            self.run_leader_and_scheduler(now);
            if !(self.advance_store(now)
                | self.process_raft_outputs(now)
                | self.handle_overlay_events(now))
            {
                break;
            }
        }
        self.diagnostics.answer_clients(
            now.instant,
            &self.name,
            &mut self.clients,
            &self.seeds,
            &self.overlay,
        );
        self.overlay.flush(now.instant);
        self.advance_shutdown(now.instant);
    }

    /// Handles the overlay's events. Returns whether there were any.
    fn handle_overlay_events(&mut self, now: Now) -> bool {
        let mut had_events = false;
        while let Some(event) = self.overlay.poll_event(now.instant) {
            had_events = true;
            match event {
                Event::Direct(from, message) => self.handle_direct(now, from, message),
                Event::Packet(from, payload) => self.handle_packet(now, &from, &payload),
                Event::Rerouted => {
                    self.attach_keeper();
                    if let Some(moved) = self.overlay.recent_reparent(now.instant) {
                        self.overlay.send_to_leader(ToLeader::Moved(moved));
                    }
                    self.relay_join_requests();
                    self.reroute_store(now);
                    self.clients.handle_rerouted(now.instant, &mut self.overlay);
                }
                Event::MemberList => self.handle_member_list(now.instant),
                Event::Tick => self.handle_tick(now),
                Event::Paused(pause) => {
                    self.clients.handle_pause(now.instant, pause);
                    if let Some(log) = &mut self.raft
                        && let Some(check) = &mut log.stale_log_check
                    {
                        check.handle_pause(pause);
                    }
                    self.with_leader(now, |leader, cx| leader.handle_pause(cx, pause));
                }
                Event::Seed(index, answer) => {
                    self.diagnostics.handle_seed_answer(index, answer);
                    self.handle_seed_answer(now.instant, index, answer)
                }
                Event::GenerationConflict(agent) => {
                    self.handle_generation_conflict(now.instant, &agent)
                }
                Event::DuplicateIdentity(identity) => {
                    self.handle_duplicate_identity(now.instant, &identity)
                }
            }
        }
        had_events
    }

    fn handle_tick(&mut self, now: Now) {
        self.save_listed_voters();
        self.tick_replica(now);
        self.tick_generation_switch(now.instant);
        self.tick_store(now);
        self.retry_recovery(now);
        self.fire_cron(now);
        self.site_programs.handle_tick();
        self.monitor.handle_tick(now.instant);
        self.clients
            .handle_tick(now.instant, &mut self.overlay, &self.disks.worst_health());
    }

    /// Exits when it is time to. In an instance's shutdown the leaves of the tree exit first, so that the
    /// request to halt reaches every node.
    fn advance_shutdown(&mut self, now: Instant) {
        if self.overlay.is_halting()
            && matches!(self.lifecycle, Lifecycle::Running | Lifecycle::Leaving(_))
        {
            info!("the instance is shutting down");
            self.lifecycle = Lifecycle::Halting(now + HALT_TIMEOUT);
            self.send_to_keeper(&ToKeeper::Halt);
            self.clients.handle_halt();
        }
        let is_done = match self.lifecycle {
            Lifecycle::Leaving(deadline) => now >= deadline || !self.is_handing_over(),
            Lifecycle::Halting(deadline) => {
                now >= deadline || self.overlay.children().next().is_none()
            }
            Lifecycle::Running | Lifecycle::Ended => false,
        };
        if is_done {
            self.exit(now, Ok(()));
        }
    }

    fn exit(&mut self, now: Instant, result: Result<(), String>) {
        if std::mem::replace(&mut self.lifecycle, Lifecycle::Ended) != Lifecycle::Ended {
            self.overlay.leave(now);
            self.outputs.push_back(Output::Exit(result));
        }
    }

    fn own_peer(&self) -> PeerId {
        self.overlay.contact().peer
    }

    fn join_request(&self) -> JoinRequest {
        JoinRequest {
            name: self.name.clone(),
            contact: self.overlay.contact(),
            hardware: self.hardware.clone(),
            pid: self.pid,
            has_replica: self.raft.is_some(),
        }
    }

    fn send_to_keeper(&mut self, message: &ToKeeper) {
        self.outputs
            .push_back(Output::Keeper(cbor::encode(message)));
    }
}
