//! The agent: everything that it decides, as one state machine without I/O.
//!
//! Inputs only change state. [`Core::poll_output`] then lets the parts act on each other until
//! all is quiet, so that whatever arrived together shares its messages and its write to disk.

mod book;
mod boot;
mod checkup;
mod clients;
mod inspect;
pub mod io;
mod joining;
mod log;
mod monitor;
mod post;
mod recovery;
mod root;
mod routing;
mod scheduler;

mod seating;
mod seeds;
mod store;
mod succession;
mod timetable;
mod vetting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use banyan_kvs::Replica;
use banyan_overlay::{Event, Greeting, Overlay, PROTOCOLS, frame};
use banyan_sched::{ClusterVersion, Environment, Hardware};
use bstr::BString;
use tracing::info;

use crate::access::{Caller, Clearance};
use crate::hooks::Hooks;
use crate::protocol::{Applicant, Direct, ToKeeper, ToRoot};
use crate::topology::Topology;
use book::AddressBook;
pub use boot::next_boot;
use checkup::Checkups;
use clients::{Clients, Local};
pub use inspect::Inspection;
pub use io::{ClientId, Input, Memory, Now, Output, Probe, Probed, Settings, Setup};
use joining::Joining;
use log::LogCopy;
use monitor::Monitor;
use post::Post;
use recovery::Recovering;
use seeds::Seeds;
use store::{Blobs, Disks, Reads};
use succession::Succession;

/// How long a leader that is told to stop waits for another to take over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long an agent of a stopping instance waits for its children to go first.
const HALT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    /// This agent alone is stopping, at the latest at this time.
    Leaving(Instant),
    /// The instance is stopping.
    Halting(Instant),
    Ended,
}

/// See the module.
pub struct Core {
    name: String,
    /// See [`Setup::version`].
    version: ClusterVersion,
    hardware: Hardware,
    topology: Arc<Topology>,
    allocation: Environment,
    pid: u32,
    socket: BString,
    hooks: Hooks,
    /// For an instance that this agent founds.
    settings: Settings,
    memory: Memory,
    life: Life,
    overlay: Overlay<Direct>,
    seeds: Seeds,
    book: AddressBook,
    joining: Joining,
    log: Option<LogCopy>,
    /// The term in which it has any connections to other instances.
    kin_term: Option<u64>,
    compaction_bytes: Option<u64>,
    clients: Clients,
    monitor: Monitor,
    checkups: Checkups,
    blobs: Blobs,
    reads: Reads,
    disks: Disks,
    recovery: Recovering,
    succession: Succession,
    /// What the leader has sent to this very agent.
    to_self: Vec<Direct>,
    reports_sent: u64,
    rng: fastrand::Rng,
    is_settled: bool,
    outputs: VecDeque<Output>,
}

impl Core {
    /// An agent that has just started.
    pub fn new(now: Now, setup: Setup) -> Self {
        let Setup {
            name,
            peer,
            version,
            boot,
            listen,
            seeds,
            fresh,
            hardware,
            topology,
            allocation,
            pid,
            user,
            secret,
            outfit,
            socket,
            hooks,
            has_submit_hook,
            settings,
            memory,
            log,
            entropy,
            pages,
        } = setup;
        let mut rng = fastrand::Rng::with_seed(entropy);
        let (instance, generation) = (memory.instance, memory.generation);
        let greeting = Greeting {
            protocols: PROTOCOLS,
            name: name.clone(),
            boot,
            instance,
            generation,
            origin: memory.origin,
            abandoned: None,
            nonce: Some(rng.u64(..)),
            rank: None,
        };
        let may_found = instance.is_none() && log.is_none();
        Self {
            overlay: Overlay::new(now.instant, peer, listen, greeting, pages, rng.u64(..)),
            seeds: Seeds::new(now.instant, seeds, listen, may_found, fresh),
            book: AddressBook::default(),
            joining: Joining::default(),
            log: log.map(|stored| {
                LogCopy::reopened(now.instant, Replica::open(now.instant, stored, rng.u64(..)))
            }),
            kin_term: None,
            compaction_bytes: None,
            clients: Clients::new(name.clone(), user.clone(), secret, has_submit_hook),
            monitor: Monitor::new(now.instant, boot, version, outfit),
            checkups: Checkups::default(),
            blobs: Blobs::default(),
            reads: Reads::new(
                Caller {
                    user,
                    clearance: Clearance::Administrator,
                },
                rng.fork(),
            ),
            disks: Disks::default(),
            recovery: Recovering::No,
            succession: Succession::default(),
            to_self: Vec::new(),
            reports_sent: 0,
            life: Life::Running,
            is_settled: false,
            outputs: VecDeque::new(),
            name,
            version,
            hardware,
            topology: topology.into(),
            allocation,
            pid,
            socket,
            hooks,
            settings,
            memory,
            rng,
        }
    }

    /// Compacts the log after this many bytes of entries, so that a short simulation gets there.
    pub fn set_compaction_bytes(&mut self, bytes: u64) {
        self.compaction_bytes = Some(bytes);
        if let Some(log) = &mut self.log {
            log.replica.set_compaction_bytes(bytes);
        }
    }

    /// Takes what the driver reports.
    pub fn handle(&mut self, now: Now, input: Input) {
        if self.life == Life::Ended {
            return;
        }
        self.is_settled = false;
        match input {
            Input::Net(event) if event.connection().is_kin() => self.handle_kin(now, event),
            Input::Net(event) => self.overlay.handle_net(now.instant, event),
            Input::ClientConnected(client, user) => self.clients.handle_connected(client, user),
            Input::Client(client, bytes) => {
                match self
                    .clients
                    .handle_frame(now.instant, client, &bytes, &mut self.overlay)
                {
                    Some(Local::Examine(call)) => self.handle_examine(now.instant, call),
                    Some(Local::Recover(request)) => self.handle_recover(now, request),
                    Some(Local::Abandon(call)) => self.handle_abandon(now.instant, call),
                    Some(Local::Read(call, read)) => {
                        let is_attached = self.overlay.is_attached();
                        self.reads.handle_call(
                            now.instant,
                            &mut self.blobs,
                            is_attached,
                            (call, read),
                        )
                    }
                    None => {}
                }
            }
            Input::ClientGone(client) => self.clients.handle_gone(client, &mut self.overlay),
            Input::Screened(ticket, job) => {
                (self.clients).handle_screened(now.instant, ticket, *job, &mut self.overlay)
            }
            Input::KeeperConnected => self.attach_keeper(),
            Input::Keeper(bytes) => self.handle_keeper(now.instant, &bytes),
            Input::KeeperGone => {}
            Input::Logged(written) => self.handle_logged(now, written),
            Input::LogHealth(health) => self.handle_log_health(now, health),
            Input::Archived(report) => self.handle_archived(now, report),
            Input::Probed(probed) => self.handle_probed(now, probed),
            Input::Terminate if self.life == Life::Running => {
                info!("stopping; the tasks on this node run on");
                self.life = Life::Leaving(now.instant + HAND_OVER_TIMEOUT);
                self.hand_over();
            }
            Input::Terminate => {}
        }
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Now) {
        if self.life == Life::Ended {
            return;
        }
        self.is_settled = false;
        self.overlay.handle_timeout(now.instant);
        if let Some(log) = &mut self.log {
            log.replica.handle_timeout(now.instant);
            log.scheduler.handle_timeout(now.instant);
        }
    }

    /// When to call [`Self::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadline = match self.life {
            Life::Ended => return None,
            Life::Running => None,
            Life::Leaving(deadline) | Life::Halting(deadline) => Some(deadline),
        };
        let log = self
            .log
            .as_ref()
            .and_then(|log| log.poll_timeout(self.overlay.is_root()));
        [
            deadline,
            log,
            self.seeds.poll_timeout(),
            self.joining.poll_timeout(),
            Some(self.overlay.poll_timeout()),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// The next thing for the driver to do.
    pub fn poll_output(&mut self, now: Now) -> Option<Output> {
        if !std::mem::replace(&mut self.is_settled, true) {
            self.settle(now);
        }
        let command = self.overlay.poll_command().map(Output::Net);
        command
            .or_else(|| self.clients.poll_output())
            .or_else(|| self.blobs.poll_task().map(Output::Archive))
            .or_else(|| self.monitor.poll_probe().map(Output::Probe))
            .or_else(|| self.outputs.pop_front())
    }

    fn settle(&mut self, now: Now) {
        self.handle_events(now);
        self.drain_log(now);
        self.begin_vetting(now.instant);
        while self.life != Life::Ended {
            self.found_if_due(now);
            self.seek_rank(now);
            self.clients.settle(now.instant, &mut self.overlay);
            self.steer(now);
            if !(self.settle_store(now) | self.drain_log(now) | self.handle_events(now)) {
                break;
            }
        }
        self.settle_checkups(now.instant);
        self.overlay.flush(now.instant);
        self.wind_down(now.instant);
    }

    /// Says whether there were any.
    fn handle_events(&mut self, now: Now) -> bool {
        let mut any = !self.to_self.is_empty();
        for message in std::mem::take(&mut self.to_self) {
            self.handle_direct(now, self.overlay.contact(), message);
        }
        while let Some(event) = self.overlay.poll_event(now.instant) {
            any = true;
            match event {
                Event::Direct(from, message) => self.handle_direct(now, from, message),
                Event::Packet(from, payload) => self.handle_packet(now, &from, &payload),
                Event::Rerouted => {
                    self.attach_keeper();
                    if let Some(moved) = self.overlay.take_move() {
                        self.overlay.tell_root(ToRoot::Moved(moved));
                    }
                    self.relay_applicants();
                    self.reroute_store(now);
                    self.clients.handle_rerouted(now.instant, &mut self.overlay);
                }
                Event::Roster => self.handle_roster(now.instant),
                Event::Beat => self.handle_beat(now),
                Event::Paused(pause) => {
                    self.clients.handle_pause(now.instant, pause);
                    if let Some(vetting) = self.log.as_mut().and_then(|log| log.vetting.as_mut()) {
                        vetting.handle_pause(pause);
                    }
                    self.with_root(now, |root, cx| root.handle_pause(cx));
                }
                Event::Seed(index, answer) => {
                    self.checkups.handle_seed(index, answer);
                    self.handle_seed(now.instant, index, answer)
                }
                Event::Rival(rival) => self.handle_rival(now.instant, &rival),
                Event::Twin(twin) => self.handle_twin(now.instant, &twin),
            }
        }
        any
    }

    fn handle_beat(&mut self, now: Now) {
        self.remember_council();
        self.beat_log(now);
        self.beat_succession(now.instant);
        self.beat_store(now);
        self.retry_recovery(now);
        self.fire_cron(now);
        self.monitor.handle_beat(now.instant);
        (self.clients).handle_beat(now.instant, &mut self.overlay, &self.disks.worst());
    }

    /// The agents of a stopping instance go from the leaves up, so that the news reaches them all.
    fn wind_down(&mut self, now: Instant) {
        if self.overlay.is_halting() && matches!(self.life, Life::Running | Life::Leaving(_)) {
            info!("the instance is shutting down");
            self.life = Life::Halting(now + HALT_TIMEOUT);
            self.tell_keeper(&ToKeeper::Halt);
            self.clients.handle_halt();
        }
        let is_done = match self.life {
            Life::Leaving(deadline) => now >= deadline || !self.is_handing_over(),
            Life::Halting(deadline) => now >= deadline || self.overlay.children().next().is_none(),
            Life::Running | Life::Ended => false,
        };
        if is_done {
            self.exit(now, Ok(()));
        }
    }

    fn exit(&mut self, now: Instant, result: Result<(), String>) {
        if std::mem::replace(&mut self.life, Life::Ended) != Life::Ended {
            self.overlay.depart(now);
            self.outputs.push_back(Output::Exit(result));
        }
    }

    fn applicant(&self) -> Applicant {
        Applicant {
            name: self.name.clone(),
            contact: self.overlay.contact(),
            hardware: self.hardware.clone(),
            pid: self.pid,
            holds_log: self.log.is_some(),
        }
    }

    fn tell_keeper(&mut self, message: &ToKeeper) {
        self.outputs
            .push_back(Output::Keeper(frame::encode(message)));
    }
}
