//! What only the leader does. All of it is soft state, which a new leader rebuilds from the log
//! and from what the nodes and clients repeat.

mod admission;
mod bulk;
mod calls;
mod chronicle;
mod context;
mod disks;
mod dispatch;
mod endings;
mod grace;
mod kin;
mod launches;
mod leases;
mod orders;
mod output;
mod pins;
mod presence;
mod pulses;
mod queries;
mod reboots;
mod room;
mod rounds;
mod seats;
mod services;
mod shutdown;
mod survey;
mod versions;
mod waiters;
mod watches;
mod window;

use std::time::{Duration, Instant};

use banyan_api::message::CallId;
use banyan_api::view::Upkept;
use banyan_kvs::MemberId;
use banyan_overlay::{Contact, InstanceId, PeerId, RankSet, net};
use banyan_sched::{Effect as JobEffect, JobId, Placement, Timestamp};
use banyan_store::archive::{Health, Room};

use super::Settings;
use crate::core::post::Post;
use crate::protocol::{Applicant, Direct, Scope, ToAgent, ToRoot, Verdict, rank_of};
use crate::state::{Command, Effect, Service, State};
use admission::Admissions;
use calls::Calls;
use chronicle::Chronicle;
pub use context::Context;
use context::Gate;
use disks::Disks;
use dispatch::Dispatch;
use grace::Graces;
use kin::Kin;
use launches::Launches;
use leases::Leases;
use output::OutputStore;
use pins::Pins;
use presence::Presence;
use queries::Forecasts;
use room::{Addition, Fit, Rooms};
use seats::Seats;
use services::Services;
use shutdown::Shutdown;
use versions::Versions;
use waiters::Waiters;

/// The roster goes down the tree at most this often, and once more as seldom for each thousand
/// nodes, so that a boot does not send every page to every node once for each entry.
const PUBLISH_EVERY: Duration = Duration::from_millis(100);

pub struct Root {
    term: u64,
    founding: Gate,
    admissions: Admissions,
    presence: Presence,
    chronicle: Chronicle,
    seats: Seats,
    services: Services,
    launches: Launches,
    dispatch: Dispatch,
    graces: Graces,
    kin: Kin,
    output: OutputStore,
    pins: Pins,
    versions: Versions,
    disks: Disks,
    rooms: Rooms,
    leases: Leases,
    calls: Calls,
    waiters: Waiters,
    /// When those that have paused go on.
    resume_at: Option<Instant>,
    forecasts: Forecasts,
    tidying: Gate,
    shutdown: Option<Shutdown>,
    /// What the scheduler was last told. It has no nodes during a shutdown.
    scope: Scope,
    /// When the roster may next be published, and whether that is awaited.
    publish_at: (Instant, bool),
    has_news: bool,
}

impl Root {
    /// An heir is a leader that the last has asked to take over. `host` is the job that this instance
    /// runs in.
    pub fn new(
        now: Instant,
        (term, is_heir): (u64, bool),
        state: &State,
        host: Option<JobId>,
    ) -> Self {
        Self {
            term,
            founding: Gate::default(),
            admissions: Admissions::default(),
            presence: Presence::default(),
            chronicle: Chronicle::new(is_heir),
            seats: Seats::new(now),
            services: Services::new(now),
            launches: Launches::new(now, state),
            dispatch: Dispatch::new(now, state),
            graces: Graces::default(),
            kin: Kin::new(term, host),
            output: OutputStore::default(),
            pins: Pins::default(),
            versions: Versions::default(),
            disks: Disks::default(),
            rooms: Rooms::default(),
            leases: Leases::new(now, state),
            calls: Calls::default(),
            waiters: Waiters::default(),
            resume_at: None,
            forecasts: Forecasts::default(),
            tidying: Gate::default(),
            shutdown: None,
            scope: Scope::default(),
            publish_at: (now, false),
            has_news: true,
        }
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let publish_at = self.publish_at.1.then_some(self.publish_at.0);
        let shutdown = self.shutdown.as_ref().and_then(Shutdown::poll_timeout);
        [
            publish_at,
            shutdown,
            self.resume_at,
            self.kin.poll_timeout(),
            self.launches.poll_timeout(),
            self.presence.poll_timeout(),
            self.seats.poll_timeout(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Founds the instance if need be, admits this agent, and makes it the root of the tree.
    /// Gives the agent's own verdict when there is one.
    pub fn take_seat(
        &mut self,
        cx: &mut Context,
        founding: Option<(InstanceId, Settings)>,
        own: Applicant,
    ) -> Option<Verdict> {
        if let Some((instance, settings)) = founding {
            let founders = cx.replica.membership().voters.iter().copied().collect();
            if self.founding.is_open(cx) {
                self.founding.propose(
                    cx,
                    Command::Found {
                        instance,
                        settings,
                        founders,
                    },
                );
            }
            return None;
        }
        cx.overlay
            .rank()
            .is_none()
            .then(|| self.admissions.admit_self(cx, own))
            .flatten()
    }

    pub fn handle_message(&mut self, cx: &mut Context, senders: &RankSet, message: ToRoot) {
        let Some(from) = senders.last() else { return };
        match message {
            ToRoot::Call(call, caller) => senders
                .iter()
                .for_each(|from| self.handle_call(cx, from, (*call).clone(), caller.clone())),
            ToRoot::Withdraw(call) => self.has_news |= self.waiters.withdraw(call),
            ToRoot::Hangup(job, serial) => self.leases.handle_hangup(cx.now, job, serial),
            ToRoot::Pins(pins) => self.pins.handle_held(cx.now, &pins),
            ToRoot::Join(applicant) => self.admissions.handle_applicant(from, *applicant),
            ToRoot::Defend(challenge) => admission::refuse_rival(cx, challenge, from),
            ToRoot::Report(report) => {
                if self.presence.handle_report(cx, from, &report) {
                    self.dispatch.handle_inventory(cx, from, &report.inventory);
                    self.launches.handle_rerouted(from);
                }
                self.has_news = true;
            }
            ToRoot::Vitals(vitals) => senders.iter().for_each(|from| {
                self.presence
                    .chart
                    .handle_vitals(cx, from, (*vitals).clone())
            }),
            ToRoot::Moved(moved) => self.chronicle.handle_moved(senders, moved),
            ToRoot::Examined(call, found) => {
                self.has_news |= self.waiters.handle_examined(cx, call, senders, &found)
            }
            ToRoot::NoReboot(order, clause) => senders
                .iter()
                .for_each(|from| reboots::handle_failure(cx, from, order, clause.clone())),
            ToRoot::Present => {
                if let Some(shutdown) = &mut self.shutdown {
                    shutdown.handle_present(senders);
                }
            }
            ToRoot::Standing(launch, standing) => {
                (self.launches).handle_standing(cx, senders, launch, &standing)
            }
            ToRoot::Left(launch, sickness) => {
                self.launches.handle_left(cx, senders, launch, sickness)
            }
            ToRoot::Holding(attempt, revision) => {
                self.dispatch.handle_holding(cx, senders, attempt, revision)
            }
            ToRoot::Started(attempt, ago) => self.dispatch.handle_started(cx, attempt, ago),
            ToRoot::Ended(attempt, end) => self.dispatch.handle_ended(cx, senders, attempt, end),
            ToRoot::Failed(attempt, failure) => {
                self.dispatch.handle_failed(cx, from, attempt, failure)
            }
            ToRoot::Awaiting(attempt, nodes) => {
                dispatch::tell_departed(cx, senders, attempt, &nodes);
                (senders.iter()).for_each(|from| self.kin.inquire(cx, attempt, from, &nodes));
            }
            ToRoot::Afar(to, payload) => {
                (senders.iter()).for_each(|from| _ = self.kin.handle_afar(cx, from, &to, &payload))
            }
            // Its keepers repeat it.
            ToRoot::Stream(message) if self.kin.is_stalled(cx, message.attempt.job) => {}
            ToRoot::Stream(message) => senders.iter().for_each(|from| {
                self.output
                    .handle_stream(cx, &self.rooms, from, message.clone())
            }),
        }
    }

    pub fn handle_start(&mut self, cx: &mut Context, epoch: u64, placements: Vec<Placement>) {
        if self.shutdown.is_none() {
            cx.propose(Command::Start { epoch, placements });
        }
    }

    pub fn handle_fire(&mut self, cx: &mut Context, epoch: u64, mut due: Vec<(u64, Timestamp)>) {
        due.retain(|&firing| cx.state.crontab.owes(firing, cx.stamp.wall));
        if !due.is_empty() && self.takes_jobs(cx) {
            cx.propose(Command::Fire { epoch, due });
        }
    }

    /// Whether to add jobs that no client is there to be refused: those of `cron` and of a parent.
    fn takes_jobs(&self, cx: &Context) -> bool {
        self.shutdown.is_none() && !matches!(self.rooms.fit(cx, Addition::Jobs, 0), Fit::No(_))
    }

    /// Takes what the network reports of a connection to another instance.
    pub fn handle_kin(&mut self, cx: &mut Context, event: net::Event) {
        self.has_news |= self.waiters.has_link();
        self.kin.handle_net(cx, event);
    }

    /// Lends what the scheduler has left.
    pub fn lend(&mut self, cx: &mut Context) {
        let usable = self.shutdown.is_none().then_some(&self.scope.nodes);
        if cx.overlay.is_root() {
            self.kin.lend(cx, usable, &self.scope.held);
        }
    }

    pub fn handle_vacancy(&mut self, cx: &mut Context, member: MemberId, peer: PeerId) {
        self.has_news |= self.seats.handle_vacancy(cx, member, peer);
    }

    pub fn handle_health(&mut self, cx: &mut Context, from: Contact, health: Health) {
        self.disks.handle_health(cx, from, health);
    }

    pub fn handle_room(&mut self, cx: &mut Context, peer: PeerId, room: Room, index: u64) {
        self.rooms.handle_report(cx, peer, room, index);
    }

    /// On the beat. `administrator` is this agent's uid.
    pub fn review_storage(&mut self, cx: &mut Context, administrator: u32) {
        self.rooms.handle_beat(cx, &self.presence, administrator);
    }

    pub fn handle_sealed(&mut self, cx: &mut Context) {
        self.versions.handle_sealed(cx);
    }

    pub fn handle_upkept(&mut self, call: CallId, peer: PeerId, report: Upkept) {
        self.waiters.handle_upkept(call, peer, report);
        self.has_news = true;
    }

    /// Something outside the log has changed that the leader may be waiting for.
    pub fn handle_change(&mut self) {
        self.has_news = true;
        self.kin.handle_change();
    }

    pub fn handle_effects(&mut self, cx: &mut Context, effects: Vec<Effect>) {
        self.has_news = true;
        self.kin.handle_change();
        for effect in effects {
            match effect {
                Effect::Answer(call, answer) => self.handle_answer(cx, call, answer),
                Effect::Stored(attempt, node) => self.output.handle_stored(cx, attempt, node),
                Effect::Configured => {
                    self.seats.handle_configured();
                    cx.overlay.tell_agents(
                        cx.state.nodes.all().clone(),
                        ToAgent::Fanout(cx.state.settings.fanout),
                    );
                }
                Effect::GivenUp(rank) => self.presence.recheck(cx, rank),
                Effect::Job(JobEffect::Preparing(launch)) => {
                    self.launches.handle_preparing(cx.now, cx.state, launch);
                    self.waiters.handle_directed(launch.job);
                }
                Effect::Job(JobEffect::Dismissed(launch, node)) => {
                    self.launches.dismiss(launch, rank_of(node))
                }
                Effect::Job(JobEffect::Directed(job)) => {
                    self.dispatch.handle_directed(cx, job);
                    self.waiters.handle_directed(job);
                }
                Effect::Job(JobEffect::Over(attempt, layout)) => {
                    self.dispatch.handle_over(cx, attempt, &layout);
                    self.output.handle_over(attempt);
                }
                Effect::Job(JobEffect::Ended(job)) => {
                    self.leases.release(job);
                    self.waiters.handle_ended(cx, job);
                }
            }
        }
    }

    pub fn handle_pause(&mut self, cx: &mut Context) {
        self.presence.handle_pause(cx.now);
        self.services.handle_pause(cx.now);
        self.launches.handle_pause(cx.now);
        self.kin.handle_pause(cx.now);
        self.pins = Pins::default();
    }

    pub fn handle_beat(&mut self, cx: &mut Context) {
        self.has_news = true;
        self.presence.handle_beat(cx);
        self.launches.handle_beat(cx);
        self.dispatch.handle_beat(cx);
        self.graces.handle_beat(cx, &self.dispatch);
        self.kin.handle_beat(cx);
        self.leases.handle_beat(cx);
        self.pins.handle_beat(cx);
        self.disks.review(cx);
        self.waiters.handle_beat(cx.now);
        self.calls.handle_beat();
        self.chronicle.handle_beat(cx);
        reboots::handle_beat(cx, &self.presence, &self.seats);
        self.tell_scheduler(cx);
    }

    /// Acts on all that has happened since the last call.
    pub fn settle(&mut self, cx: &mut Context) {
        if cx.overlay.rank().is_none() {
            return;
        }
        if !cx.overlay.is_root() {
            cx.overlay.lead(cx.now, Some(self.term));
        }
        for (rank, contact) in self.admissions.settle(cx) {
            self.presence.handle_admitted(rank, contact);
        }
        self.chronicle.settle(cx);
        self.has_news |= self.presence.settle(cx);
        self.dispatch.settle(cx, self.presence.old_keepers());
        (self.launches).settle(cx, &mut self.presence, self.leases.doubtful());
        self.calls.settle(cx);
        self.rooms.mark(cx);
        if self.tidying.is_open(cx) && cx.state.is_untidy(cx.stamp) {
            self.tidying.propose(cx, Command::Tidy);
        }
        self.publish(cx);
        self.settle_shutdown(cx);
        let nodes = if self.presence.has_called_roll(cx) && self.shutdown.is_none() {
            self.presence.usable().clone()
        } else {
            RankSet::default()
        };
        let scope = Scope {
            nodes,
            held: self.leases.doubtful().clone(),
            old_keepers: self.presence.old_keepers().clone(),
        };
        if std::mem::replace(&mut self.scope, scope) != self.scope {
            self.tell_scheduler(cx);
            self.kin.handle_change();
        }
        let takes_jobs = self.takes_jobs(cx);
        self.kin.settle(cx, self.presence.usable(), takes_jobs);
        self.has_news |= self.resume_at.take_if(|at| *at <= cx.now).is_some();
        if std::mem::take(&mut self.has_news)
            || self.seats.poll_timeout().is_some_and(|at| at <= cx.now)
        {
            self.retry_stalled(cx);
            let moves = self.waiters.moves();
            self.seats.settle(cx, &self.presence, &moves);
            self.seats
                .take_notes()
                .for_each(|note| self.chronicle.note(note));
            self.services.settle(cx, &self.seats, &moves);
            self.settle_waiters(cx);
        }
    }

    fn publish(&mut self, cx: &mut Context) {
        let roster = cx.state.nodes.roster();
        let is_behind = roster.version() > cx.overlay.roster().version();
        self.publish_at.1 = is_behind;
        if is_behind && cx.now >= self.publish_at.0 {
            cx.overlay.publish(roster);
            self.publish_at = (
                cx.now + PUBLISH_EVERY * (1 + cx.state.nodes.all().len() as u32 / 1000),
                false,
            );
        }
    }

    fn tell_scheduler(&self, cx: &mut Context) {
        let owner = cx
            .state
            .council
            .owner(Service::Sched)
            .and_then(|ownership| cx.state.nodes.get(ownership.owner));
        if let Some((member, _)) = owner.filter(|(member, _)| member.up) {
            cx.overlay
                .send_direct(cx.now, member.contact, Direct::Scope(self.scope.clone()));
        }
    }
}
