//! What only the leader does. Everything that these modules keep is soft state, which a new leader rebuilds
//! from the log and from what the nodes and clients repeat.
//!
//! Each submodule imports only from those before it in this order: `context`, `nodes`, `council`, `storage`,
//! `jobs`, `federation`, `calls`.

mod call_handling;
mod calls;
mod context;
mod council;
mod federation;
mod jobs;
mod nodes;
mod storage;

use std::time::{Duration, Instant};

use banyan_base::NodeSet;
use banyan_overlay::{Contact, InstanceId, net};
use banyan_protocol::{
    ChildAnswer, Direct, JoinRequest, JoinResponse, SchedScope, ToAgent, ToLeader,
};
use banyan_sched::{Effect as JobEffect, JobId};
use banyan_state::{Command, HistoryEviction, Service, State, StateEffect};

use self::calls::pending::{Calls, IncomingCall};
use self::calls::queries::{ForecastCache, LeaderView};
use self::calls::shutdown::Shutdown;
use self::calls::wait_condition::WaitCondition;
use self::calls::waiters::Waiters;
pub use self::context::Context;
use self::context::InFlight;
use self::council::reboots;
use self::council::reconfigurer::Reconfigurer;
use self::council::services::Services;
use self::federation::FederationManager;
use self::jobs::dispatch::{self, Dispatcher};
use self::jobs::grace::GraceTimers;
use self::jobs::launches::Launches;
use self::jobs::leases::Leases;
use self::jobs::usage::UsagePolls;
use self::nodes::admission::{self, Admissions};
use self::nodes::event_recorder::EventRecorder;
use self::nodes::presence::Presence;
use self::storage::disk_health::DiskHealthTracker;
use self::storage::disk_space::{DiskSpaceTracker, WriteKind};
use self::storage::output::OutputStore;
use self::storage::pins::PinLeases;
use self::storage::version_queries::VersionQueries;
use crate::io::Settings;
use crate::sending::{ParentsCall, ReturnPath};

/// The member list goes down the tree at most once in `PUBLISH_EVERY × (1 + nodes / 1000)`. Otherwise, while
/// a cluster boots, every admission would send an update of the list to every node.
const PUBLISH_EVERY: Duration = Duration::from_millis(100);

/// The state of the leader for one term. It is created when this agent wins an election, and dropped when
/// the agent stops leading.
///
/// The agent passes the leader messages, ticks and the effects of applied entries through the `handle_*`
/// methods, and then calls [`Self::advance`], which proposes entries and sends messages for all of them at
/// once. Its parts act through a [`Context`].
#[derive(Default)]
pub struct Leader {
    term: u64,
    founding: InFlight,
    admissions: Admissions,
    presence: Presence,
    event_recorder: EventRecorder,
    reconfigurer: Reconfigurer,
    services: Services,
    launches: Launches,
    dispatcher: Dispatcher,
    grace_timers: GraceTimers,
    usage_polls: UsagePolls,
    federation: FederationManager,
    output: OutputStore,
    pins: PinLeases,
    version_queries: VersionQueries,
    disk_health: DiskHealthTracker,
    disk_space: DiskSpaceTracker,
    leases: Leases,
    calls: Calls,
    waiters: Waiters,
    /// When to resume the waiters that have yielded while reading the history.
    resume_at: Option<Instant>,
    forecasts: ForecastCache,
    housekeeping: InFlight,
    history_eviction: HistoryEviction,
    evictions: InFlight,
    shutdown: Shutdown,
    /// What the scheduler was last told. It has no nodes during a shutdown.
    scope: SchedScope,
    /// When the member list may next be published.
    publish_at: Option<Instant>,
    /// Whether a newer member list is waiting for `publish_at`.
    has_unpublished_list: bool,
    /// Whether `advance` must check the stalled calls, the council, the services and the waiting calls again.
    is_dirty: bool,
}

impl Leader {
    /// `is_hand_over` says that the previous leader asked this one to take over. `enclosing_job` is the job
    /// that this instance runs in, if any.
    pub fn new(
        now: Instant,
        term: u64,
        is_hand_over: bool,
        state: &State,
        enclosing_job: Option<JobId>,
    ) -> Self {
        Self {
            term,
            event_recorder: EventRecorder::new(is_hand_over),
            launches: Launches::new(now, state),
            dispatcher: Dispatcher::new(now, state),
            federation: FederationManager::new(term, enclosing_job),
            leases: Leases::new(now, state),
            is_dirty: true,
            ..Self::default()
        }
    }

    pub fn old_agents(&self) -> &NodeSet {
        &self.presence.health.old_agents
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn scope(&self) -> &SchedScope {
        &self.scope
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        [
            self.publish_at.filter(|_| self.has_unpublished_list),
            self.shutdown.poll_timeout(),
            self.resume_at,
            self.usage_polls.poll_timeout(),
            self.federation.poll_timeout(),
            self.launches.poll_timeout(),
            self.presence.poll_timeout(),
            self.reconfigurer.poll_timeout(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn found(&mut self, cx: &mut Context, instance: InstanceId, settings: Settings) {
        if self.founding.is_idle(cx) {
            let command = Command::Found {
                instance,
                settings: Box::new(settings),
                founders: cx.replica.membership().voters.iter().copied().collect(),
            };
            self.founding.propose(cx, command);
        }
    }

    /// Returns the response to this agent's own join request once there is one.
    pub fn admit_self(&mut self, cx: &mut Context, own: JoinRequest) -> Option<JoinResponse> {
        self.admissions.admit_self(cx, own)
    }

    pub fn handle_message(&mut self, cx: &mut Context, senders: &NodeSet, message: ToLeader) {
        let Some(from) = senders.last() else { return };
        match message {
            ToLeader::Call(call, caller) => {
                for origin in senders.iter() {
                    let incoming = IncomingCall {
                        origin,
                        call: (*call).clone(),
                        caller: caller.clone(),
                    };
                    self.handle_call(cx, incoming);
                }
            }
            ToLeader::ChildCall(call) => self.federation.forward_call(cx, call),
            ToLeader::Withdraw(call) => self.is_dirty |= self.waiters.withdraw(call),
            ToLeader::Hangup(job, serial) => self.leases.handle_hangup(cx.now, job, serial),
            ToLeader::Pins(pins) => self.pins.renew(cx.now, &pins),
            ToLeader::Join(request) => self.admissions.handle_join_request(from, *request),
            ToLeader::ChallengeResponse(challenge) => {
                admission::refuse_contender(cx, challenge, from)
            }
            ToLeader::Report(report) => {
                if self.presence.handle_report(cx, from, &report) {
                    self.dispatcher
                        .handle_inventory(cx, from, &report.inventory);
                    self.launches.handle_rerouted(from);
                }
                self.is_dirty = true;
            }
            ToLeader::Health(report) => {
                for from in senders.iter() {
                    self.presence.health.handle_report(cx, from, &report);
                }
            }
            ToLeader::Moved(moved) => self.event_recorder.handle_reparented(senders, moved),
            ToLeader::Diagnosis(call, diagnosis) => {
                if let Some(WaitCondition::Diagnostics(run)) = self.waiters.condition_mut(call) {
                    run.handle_diagnosis(cx, senders, &diagnosis);
                    self.is_dirty |= run.awaited.is_empty();
                }
            }
            ToLeader::RebootFailed(index, reason) => senders
                .iter()
                .for_each(|from| reboots::handle_failure(cx, from, index, reason.clone())),
            ToLeader::RollCallAck => self.shutdown.handle_roll_call_ack(senders),
            ToLeader::PrepareStatus(launch, status) => self
                .launches
                .handle_prepare_status(cx, senders, launch, &status),
            ToLeader::CleanedUp(id, reason) => {
                self.launches.handle_cleaned_up(cx, senders, id, reason)
            }
            ToLeader::RunAck(id, revision) => {
                self.dispatcher.handle_run_ack(cx, senders, id, revision)
            }
            ToLeader::Started(id, ago) => self.dispatcher.handle_started(cx, id, ago),
            ToLeader::Ended(id, end) => self.dispatcher.handle_ended(cx, senders, id, end),
            ToLeader::Failed(id, failure) => self.dispatcher.handle_failed(cx, from, id, failure),
            ToLeader::Measured(id, usage) => {
                self.is_dirty |= self.usage_polls.handle_answer(senders, id, usage)
            }
            ToLeader::FenceStalled(attempt, nodes) => {
                dispatch::send_tasks_ended(cx, senders, attempt, &nodes);
                for from in senders.iter() {
                    self.federation
                        .query_remote_tasks_ended(cx, attempt, from, &nodes);
                }
            }
            ToLeader::Remote(to, payload) => senders
                .iter()
                .for_each(|from| self.federation.handle_outbound(cx, from, &to, &payload)),
            // Dropped for now. The keepers send the output again.
            ToLeader::Stream(message)
                if self.federation.is_output_stalled(cx, message.attempt.job) => {}
            ToLeader::Stream(message) => senders.iter().for_each(|from| {
                self.output
                    .handle_stream(cx, &self.disk_space, from, message.clone())
            }),
        }
    }

    /// Takes a message that a replica has sent straight to the leader.
    pub fn handle_direct(&mut self, cx: &mut Context, from: Contact, message: Direct) {
        match message {
            Direct::Start(..) if self.shutdown.is_under_way() => {}
            Direct::Start(epoch, placements) => {
                _ = cx.propose(Command::Start { epoch, placements })
            }
            Direct::FireCron(epoch, mut due) => {
                due.retain(|&(id, time)| cx.state.crontab().is_due(id, time, cx.stamp.wall));
                if !due.is_empty() && self.accepts_jobs(cx) {
                    cx.propose(Command::FireCron { epoch, due });
                }
            }
            Direct::ProgramsEnded(report) => _ = cx.propose(Command::ProgramsEnded(report)),
            Direct::NoReplica(member) => {
                let reconfigurer = &mut self.reconfigurer;
                self.is_dirty |= reconfigurer.handle_missing_replica(cx, member, from.peer);
            }
            Direct::Disk(health) => self.disk_health.handle_health(cx, from, health),
            Direct::DiskSpace(space, index) => {
                self.disk_space.handle_report(cx, from.peer, space, index)
            }
            Direct::MaintenanceReport(call, report) => {
                if let Some(WaitCondition::Maintenance(run)) = self.waiters.condition_mut(call) {
                    run.reports.insert(from.peer, *report);
                }
                self.is_dirty = true;
            }
            // The agent handles the others itself.
            _ => {}
        }
    }

    /// Whether to queue jobs from `cron` or from a parent. Such jobs do not come through a client's call, so
    /// there is no call to refuse.
    fn accepts_jobs(&self, cx: &Context) -> bool {
        !self.shutdown.is_under_way() && !self.disk_space.lacks_room(cx, WriteKind::Jobs)
    }

    /// Takes what the network reports of a connection to another instance.
    pub fn handle_federation_event(&mut self, cx: &mut Context, event: net::Event) {
        self.is_dirty |= self.waiters.any_awaits_link();
        self.federation.handle_net(cx, event);
    }

    /// The calls of the parent's users that have arrived, for this agent to serve.
    pub fn take_parents_calls(&mut self) -> Vec<ParentsCall> {
        self.federation.calls.take_received()
    }

    pub fn answer_parent(&mut self, cx: &mut Context, path: ReturnPath, answer: ChildAnswer) {
        self.federation.answer_parent(cx, path, answer);
    }

    /// Delegates to children the jobs that the scheduler has left in the queue.
    pub fn delegate(&mut self, cx: &mut Context) {
        let is_stopping = self.shutdown.is_under_way();
        if cx.overlay.is_root() {
            self.federation.delegate(cx, &self.scope, is_stopping);
        }
    }

    /// Called on each tick. `administrator` is this agent's uid.
    pub fn update_storage_status(&mut self, cx: &mut Context, administrator: u32) {
        self.disk_space
            .handle_tick(cx, &self.presence, administrator);
    }

    pub fn handle_index_built(&mut self, cx: &mut Context) {
        self.version_queries.handle_index_built(cx);
    }

    /// Something has changed that the leader may be waiting for.
    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
        self.federation.mark_dirty();
    }

    pub fn handle_effects(&mut self, cx: &mut Context, effects: Vec<StateEffect>) {
        self.mark_dirty();
        for effect in effects {
            match effect {
                StateEffect::Answer(call, answer) => self.handle_answer(cx, call, answer),
                StateEffect::OutputStored(attempt, node) => {
                    self.output.handle_stored(cx, attempt, node)
                }
                StateEffect::Configured => {
                    self.reconfigurer.handle_configured();
                    let fanout = ToAgent::Fanout(cx.state.settings().fanout);
                    cx.send_to_agents(cx.state.nodes().all().clone(), fanout);
                }
                StateEffect::NodeLost(node) => self.presence.recheck(cx, node),
                StateEffect::Job(JobEffect::LaunchChanged(launch)) => {
                    self.launches.handle_preparing(cx.now, cx.state, launch);
                    self.waiters.handle_job_changed(launch.job);
                }
                StateEffect::Job(JobEffect::CandidateDropped(launch, node)) => {
                    self.launches.queue_clean_up(launch, node)
                }
                StateEffect::Job(JobEffect::DesiredStateChanged(job)) => {
                    self.dispatcher.handle_desired_state(cx, job);
                    self.waiters.handle_job_changed(job);
                }
                StateEffect::Job(JobEffect::AttemptEnded(attempt, layout)) => {
                    self.dispatcher.handle_attempt_over(cx, attempt, &layout);
                    self.output.handle_attempt_over(attempt);
                }
                StateEffect::Charged(_) => {}
                StateEffect::Job(JobEffect::JobEnded(job)) => {
                    self.leases.close(job);
                    self.waiters.handle_ended(cx, job);
                }
            }
        }
    }

    pub fn handle_pause(&mut self, cx: &mut Context, pause: Duration) {
        self.leases.handle_pause(cx.now, pause);
        self.presence.handle_pause(cx.now);
        self.services.handle_pause(cx.now);
        self.launches.handle_pause(cx.now);
        self.federation.handle_pause(cx.now);
        self.pins = PinLeases::default();
    }

    pub fn handle_tick(&mut self, cx: &mut Context) {
        self.is_dirty = true;
        self.presence.handle_tick(cx);
        self.launches.handle_tick(cx);
        self.dispatcher.handle_tick(cx);
        self.grace_timers.handle_tick(cx, &self.dispatcher);
        self.federation.handle_tick(cx);
        self.leases.handle_tick(cx);
        self.usage_polls.handle_tick(cx.now);
        self.pins.handle_tick(cx);
        self.disk_health.hand_over_if_failing(cx);
        self.waiters.handle_tick(cx.now);
        self.calls.stalled.clear();
        self.event_recorder.handle_tick(cx);
        reboots::handle_tick(cx, &self.presence, &self.reconfigurer);
        self.send_scope_to_scheduler(cx);
    }

    /// Acts on all that has happened since the last call.
    pub fn advance(&mut self, cx: &mut Context) {
        if cx.overlay.node_id().is_none() {
            return;
        }
        if !cx.overlay.is_root() {
            cx.overlay.set_leader_term(cx.now, Some(self.term));
        }
        self.admissions.process_requests(cx, &mut self.presence);
        self.event_recorder.propose_events(cx);
        self.is_dirty |= self.presence.update_node_states(cx);
        self.dispatcher.flush(cx, self.presence.old_keepers());
        self.launches
            .advance(cx, &mut self.presence, self.leases.unconfirmed());
        self.calls.propose_bulk_changes(cx);
        self.disk_space.record_log_offset(cx);
        if self.housekeeping.is_idle(cx) && cx.state.needs_housekeeping(cx.stamp) {
            self.housekeeping.propose(cx, Command::Housekeeping);
        }
        let history = cx.state.history();
        if self.evictions.is_idle(cx)
            && let Some(evictions) =
                (self.history_eviction).next_evictions(history, &mut |hash| cx.blob(hash))
        {
            self.evictions.propose(cx, Command::Evict(evictions));
        }
        self.publish_member_list(cx);
        self.shutdown.advance(cx, &mut self.waiters);
        let nodes = if self.presence.poll_roll_call(cx) && !self.shutdown.is_under_way() {
            self.presence.usable().clone()
        } else {
            NodeSet::default()
        };
        let scope = SchedScope {
            nodes,
            blocked: self.leases.unconfirmed().clone(),
            old_keepers: self.presence.old_keepers().clone(),
        };
        if std::mem::replace(&mut self.scope, scope) != self.scope {
            self.send_scope_to_scheduler(cx);
            self.federation.mark_dirty();
        }
        let accepts_jobs = self.accepts_jobs(cx);
        self.federation
            .advance(cx, self.presence.usable(), accepts_jobs);
        self.is_dirty |= self.resume_at.take_if(|at| *at <= cx.now).is_some();
        self.is_dirty |= self.usage_polls.handle_timeout(cx.now);
        let retry_at = self.reconfigurer.poll_timeout();
        if std::mem::take(&mut self.is_dirty) || retry_at.is_some_and(|at| at <= cx.now) {
            self.retry_stalled(cx);
            let moves = self.waiters.service_moves();
            self.reconfigurer.advance(cx, &self.presence, &moves);
            for event in self.reconfigurer.take_events() {
                self.event_recorder.record(event);
            }
            self.services.assign_owners(cx, &self.reconfigurer, &moves);
            let (mut view, waiters) = self.view_and_waiters();
            self.resume_at = waiters.answer(cx, &mut view);
        }
    }

    fn view_and_waiters(&mut self) -> (LeaderView<'_>, &mut Waiters) {
        let view = LeaderView {
            presence: &self.presence,
            reconfigurer: &self.reconfigurer,
            grace_timers: &self.grace_timers,
            federation: &self.federation,
            scope: &self.scope,
            forecasts: &mut self.forecasts,
            usage_polls: &mut self.usage_polls,
        };
        (view, &mut self.waiters)
    }

    fn publish_member_list(&mut self, cx: &mut Context) {
        let member_list = cx.state.nodes().member_list();
        self.has_unpublished_list = member_list.version() > cx.overlay.member_list().version();
        if self.has_unpublished_list && self.publish_at.is_none_or(|at| cx.now >= at) {
            cx.overlay.publish_member_list(member_list);
            self.has_unpublished_list = false;
            let interval = PUBLISH_EVERY * (1 + cx.state.nodes().all().len() as u32 / 1000);
            self.publish_at = Some(cx.now + interval);
        }
    }

    fn send_scope_to_scheduler(&self, cx: &mut Context) {
        if let Some(service) = cx.state.council().owner(Service::Sched)
            && let Some((member, _)) = cx.state.nodes().get(service.owner)
            && member.up
        {
            cx.send_direct(member.contact, Direct::Scope(self.scope.clone()));
        }
    }
}
