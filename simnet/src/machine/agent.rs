//! The driver of a machine's [`Core`], and what its work costs.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_node::core::{ClientId, Core, Input, Output, Setup, next_boot};
use banyan_node::keeper;
use banyan_overlay::net::{self, Address, Command};
use bytes::Bytes;

use super::archivist::Archivist;
use super::disk::Change;
use super::limits::{self, Unread};
use super::process::Process;
use super::{Link, Machine, Role, Shared};
use crate::agenda::{self, micros};
use crate::check::Fault;
use crate::network::{Flight, Serial};
use crate::trace::Receiver;
use crate::user::account;
use crate::{ADMINISTRATOR, Invariant, Node, Time, client};

/// The most inputs of one turn, unless a timer is due: the driver then reads all that waits.
const BATCH: usize = 256;
const TURN_COST: Duration = micros(10);
/// Receiving or sending a frame costs this much, and more for its bytes: about 100,000 frames or
/// 300 MB a second.
const FRAME_COST: Duration = micros(8);
const NANOS_PER_BYTE: u64 = 3;
/// What each end spends on the cryptography of a handshake.
const HANDSHAKE_COST: Duration = micros(700);
/// A core whose timer is still due after this many turns in a row is spinning.
const MAX_RESTLESS_TURNS: u32 = 1000;

pub(crate) enum Work {
    Handshake(Serial, Flight),
    KeeperConnected(Link),
    Input(Input),
}

pub(crate) struct Agent {
    pub core: Core,
    pub process: Process<Work>,
    pub archivist: Archivist,
    pub clients: BTreeMap<ClientId, client::Id>,
    /// The connection to the keeper that the core believes it has.
    link: Option<Link>,
    /// The keeper's frames that wait for it.
    pub unread: Unread,
    restless_turns: u32,
}

fn frame_cost(frame: &Bytes) -> Duration {
    FRAME_COST + Duration::from_nanos(frame.len() as u64 * NANOS_PER_BYTE)
}

impl Machine {
    pub fn start_agent(&mut self, shared: &mut Shared, name: String, seeds: Vec<Address>) {
        let files = &mut self.disk.files;
        files.boot = next_boot(files.boot, self.clock.read(shared.agenda.now()).wall);
        let mut setup = Setup {
            name,
            peer: files.peer,
            version: (self.condition.older_release).unwrap_or(banyan_sched::ClusterVersion::LATEST),
            boot: files.boot,
            listen: self.address,
            seeds,
            fresh: false,
            hardware: banyan_sched::Hardware {
                cores: shared.config.cores,
                threads_per_core: 1,
                memory: super::MIB_PER_CORE * u64::from(shared.config.cores),
                ..Default::default()
            },
            topology: Default::default(),
            allocation: Vec::new(),
            pid: self.rng.u32(2..1 << 22),
            user: account(ADMINISTRATOR),
            secret: [0; 32],
            outfit: self.condition.outfit,
            socket: "/run/banyan/agent.sock".into(),
            hooks: super::hooks::configured(shared.config.hook_time),
            has_submit_hook: false,
            settings: shared.config.settings.clone(),
            memory: files.memory.clone(),
            log: files.log.clone(),
            entropy: self.rng.u64(..),
            pages: shared.pages.clone(),
        };
        shared.config.sabotage.spoil_setup(&mut setup);
        (shared.timeline.faults).set(shared.agenda.now(), self.node, Fault::AgentGone, false);
        shared.network.bind(self.node, self.address, files.peer);
        let mut core = Core::new(self.clock.read(shared.agenda.now()), setup);
        if let Some(bytes) = shared.config.compaction_bytes {
            core.set_compaction_bytes(bytes);
        }
        let mut process = Process::new(self.node, Role::Agent, self.load, self.rng.fork());
        process.wake(&mut shared.agenda);
        self.agent = Some(Box::new(Agent {
            core,
            process,
            archivist: Archivist::new(self.node),
            clients: BTreeMap::new(),
            link: None,
            unread: Unread::default(),
            restless_turns: 0,
        }));
        self.exit = None;
        self.connect_keeper(shared);
    }

    /// Ends the agent at once. The keeper and its tasks go on.
    pub fn kill_agent(&mut self, shared: &mut Shared, now: Time) {
        let Some(agent) = self.agent.take() else {
            return;
        };
        (shared.timeline.faults).begin(shared.agenda.now(), self.node, Fault::AgentGone);
        shared.network.unbind(self.node);
        self.disk.interrupt();
        for (connection, client) in agent.clients {
            shared.agenda.plan(
                now,
                agenda::Event::Client(client, client::Event::Closed(connection)),
            );
        }
        if let (Some(keeper), Some(_)) = (&mut self.keeper, self.link.take()) {
            keeper.process.push(
                &mut shared.agenda,
                super::keeper::Work::Input(keeper::Input::AgentGone),
            );
        }
    }

    /// Says whether the agent ran.
    pub(super) fn run_agent(&mut self, shared: &mut Shared) -> bool {
        let time = shared.agenda.now();
        let now = self.clock.read(time);
        let Some(agent) = self.agent.as_deref_mut() else {
            return false;
        };
        if !agent.process.begin_turn(time) {
            return false;
        }
        let changes = |agent: &Agent| {
            agent
                .core
                .inspect()
                .state
                .map_or(0, |state| state.feed.cursor())
        };
        let (before, mut done) = (changes(agent), agent.feed(shared, self.node, now));
        while let Some(output) = self
            .agent
            .as_mut()
            .and_then(|agent| agent.core.poll_output(now))
        {
            done = self.obey(shared, done, output);
        }
        if let Some(agent) = self.agent.as_deref_mut() {
            let changed = changes(agent).saturating_sub(before).min(u32::MAX.into());
            if !shared.config.change_cost.is_zero() {
                done = agent
                    .process
                    .after(done, shared.config.change_cost * changed as u32);
            }
            let deadline = agent.core.poll_timeout();
            let is_restless = deadline.is_some_and(|deadline| deadline <= now.instant);
            agent.restless_turns = if is_restless {
                agent.restless_turns + 1
            } else {
                0
            };
            if agent.restless_turns > MAX_RESTLESS_TURNS {
                shared.judge(Err(Invariant::Recovery
                    .broken(format!("the timer of n{} is always due", self.node))));
            }
            agent.process.end_turn(
                &mut shared.agenda,
                done,
                deadline.map(|deadline| self.clock.fires(deadline)),
            );
        }
        true
    }

    /// Carries out an output that is reached at `start`, and gives the time when that is done.
    fn obey(&mut self, shared: &mut Shared, start: Time, mut output: Output) -> Time {
        shared.config.sabotage.spoil_output(&mut output);
        if let Err(violation) = limits::check_agent_output(self.node, &output) {
            shared.judge(Err(violation));
            return start;
        }
        let Some(agent) = self.agent.as_deref_mut() else {
            return start;
        };
        let mut done = start;
        let mut send = |shared: &mut Shared, receiver, frame: &Bytes| {
            shared.trace.record(start, self.node, receiver, frame);
            done = agent.process.after(start, frame_cost(frame));
            done
        };
        match output {
            Output::Net(command) => {
                if let Command::Send(id, _, frame) = &command {
                    let to = tracing::enabled!(tracing::Level::TRACE)
                        .then(|| shared.network.far_end(self.node, *id));
                    send(shared, Receiver::Node(to.flatten()), frame);
                }
                shared
                    .network
                    .obey(&mut shared.agenda, done, self.node, command);
            }
            Output::Client(connection, frame) | Output::ClientIfRoom(connection, frame) => {
                if let Some(&client) = agent.clients.get(&connection) {
                    let at = send(shared, Receiver::Client(client.0), &frame);
                    shared.agenda.plan(
                        at,
                        agenda::Event::Client(client, client::Event::Frame(connection, frame)),
                    );
                }
            }
            Output::CloseClient(connection) => {
                if let Some(client) = agent.clients.remove(&connection) {
                    shared.agenda.plan(
                        start,
                        agenda::Event::Client(client, client::Event::Closed(connection)),
                    );
                }
            }
            Output::Keeper(frame) => {
                send(shared, Receiver::Keeper, &frame);
                if let Some(keeper) = self
                    .keeper
                    .as_mut()
                    .filter(|_| self.link.is_some() && self.link == agent.link)
                    && keeper.unread.admit(&frame)
                {
                    keeper.process.push(
                        &mut shared.agenda,
                        super::keeper::Work::Input(keeper::Input::Agent(frame)),
                    );
                }
            }
            Output::Log(write) => self
                .disk
                .push(&mut shared.agenda, start, Change::Log(write)),
            Output::Archive(task) => {
                (agent.archivist).push(&mut shared.agenda, &mut self.disk, start, task)
            }
            Output::Remember(memory) => {
                self.disk
                    .push(&mut shared.agenda, start, Change::Remember(memory))
            }
            Output::Probe(probe) => self.probe(shared, start, probe),
            Output::Screen(..) => unreachable!("no simulated agent has a submit hook"),
            Output::Exit(outcome) => {
                tracing::debug!("the agent exits: {outcome:?}");
                shared.network.hang_up(&mut shared.agenda, start, self.node);
                self.disk.flush();
                self.kill_agent(shared, start);
                self.exit = Some(outcome);
            }
        }
        done
    }
}

impl Agent {
    /// Gives the core its inputs and then its timeout, and says when that is done.
    fn feed(&mut self, shared: &mut Shared, node: Node, now: banyan_node::core::Now) -> Time {
        let time = shared.agenda.now();
        let mut done = self.process.after(time, TURN_COST);
        let limit = if self.process.is_due(time) {
            usize::MAX
        } else {
            BATCH
        };
        for _ in 0..limit {
            let Some(work) = self.process.inbox.pop_front() else {
                break;
            };
            done = self.process.after(done, work.cost());
            let input = match work {
                Work::Handshake(serial, flight) => shared
                    .network
                    .shake(&mut shared.agenda, done, serial, flight)
                    .map(Input::Net),
                Work::KeeperConnected(link) => {
                    self.link = Some(link);
                    Some(Input::KeeperConnected)
                }
                Work::Input(input) => Some(input),
            };
            if let Some(input) = input {
                match &input {
                    Input::Keeper(frame) => self.unread.read(frame),
                    Input::Net(net::Event::Frame(id, _)) if id.is_kin() => {
                        if let Some(speaker) = shared.network.far_end(node, *id) {
                            shared.timeline.hear(time, speaker, node);
                        }
                    }
                    _ => {}
                }
                self.core.handle(now, input);
            }
        }
        if self
            .core
            .poll_timeout()
            .is_some_and(|deadline| deadline <= now.instant)
        {
            self.core.handle_timeout(now);
        }
        done
    }
}

impl Work {
    fn cost(&self) -> Duration {
        match self {
            Self::Handshake(_, Flight::Hello | Flight::Certificate) => HANDSHAKE_COST,
            Self::Input(
                Input::Net(net::Event::Frame(_, frame))
                | Input::Client(_, frame)
                | Input::Keeper(frame),
            ) => frame_cost(frame),
            _ => FRAME_COST,
        }
    }
}
