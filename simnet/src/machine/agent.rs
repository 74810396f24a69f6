//! The simulated driver of a machine's [`Agent`], and the CPU time that the agent's work costs.
//!
//! In one *turn* the agent handles its waiting inputs and its timeout, and the driver carries out its
//! outputs.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_agent::{Agent, ClientId, Input, Output, Setup, next_boot};
use banyan_overlay::net::{self, Address, Command};
use banyan_sched::{ClusterVersion, Hardware};
use bytes::Bytes;

use super::blob_worker::BlobWorker;
use super::disk::DiskWrite;
use super::limits::{self, QueuedBytes};
use super::process::Process;
use super::{KeeperConnectionId, Machine, ProcessKind, Shared};
use crate::check::Fault;
use crate::event_queue::{EventQueue, micros};
use crate::network::{ConnectionSerial, Flight};
use crate::trace::Destination;
use crate::user::user_of;
use crate::{ADMINISTRATOR, Invariant, Node, Time, client};

/// The most inputs that one turn handles. If a timer is due there is no limit, as the driver then reads
/// all waiting inputs first.
const MAX_INPUTS_PER_TURN: usize = 256;
const TURN_COST: Duration = micros(10);
/// Receiving or sending a frame costs `FRAME_COST + length × NANOS_PER_BYTE`. That allows about 100,000
/// frames or 300 MB a second.
const FRAME_COST: Duration = micros(8);
const NANOS_PER_BYTE: u64 = 3;
/// What each end spends on the cryptography of a handshake.
const HANDSHAKE_COST: Duration = micros(700);
/// An agent whose timer is still due after this many turns in a row is spinning, which is a violation.
const MAX_SPINNING_TURNS: u32 = 1000;

/// An item in an agent's inbox.
pub(crate) enum AgentWork {
    Handshake(ConnectionSerial, Flight),
    KeeperConnected(KeeperConnectionId),
    Input(Input),
}

/// A running agent and the state of its driver.
pub(crate) struct AgentProcess {
    pub agent: Agent,
    pub process: Process<AgentWork>,
    pub blob_worker: BlobWorker,
    pub clients: BTreeMap<ClientId, client::CommandId>,
    pub programs: super::site_programs::RunningPrograms,
    /// The keeper connection that the agent was last told of. The machine may already have a newer one.
    keeper_connection: Option<KeeperConnectionId>,
    /// The size of the keeper's frames that wait in this agent's inbox.
    pub queued_bytes: QueuedBytes,
    spinning_turns: u32,
}

fn frame_cost(frame: &Bytes) -> Duration {
    FRAME_COST + Duration::from_nanos(frame.len() as u64 * NANOS_PER_BYTE)
}

impl Machine {
    pub fn start_agent(&mut self, shared: &mut Shared, name: String, seeds: Vec<Address>) {
        let files = &mut self.disk.files;
        files.boot = next_boot(files.boot, self.clock.read(shared.now()).wall);
        let mut setup = Setup {
            name,
            peer: files.peer,
            version: self.config.older_release.unwrap_or(ClusterVersion::LATEST),
            boot: files.boot,
            listen: self.address,
            seeds,
            is_new_instance: false,
            hardware: Hardware {
                cores: shared.config.cores,
                threads_per_core: 1,
                details: Some(Default::default()),
                memory: super::MIB_PER_CORE * u64::from(shared.config.cores),
                ..Default::default()
            },
            topology: Default::default(),
            enclosing_job_env: Vec::new(),
            pid: self.rng.u32(2..1 << 22),
            user: user_of(ADMINISTRATOR),
            secret: [0; 32],
            capabilities: self.config.capabilities,
            socket: "/run/banyan/agent.sock".into(),
            hooks: super::hooks::hook_config(shared.config.hook_time),
            has_submit_hook: false,
            settings: shared.config.settings.clone(),
            meta: files.node_meta.clone(),
            log: files.log.clone(),
            rng_seed: self.rng.u64(..),
            page_cache: shared.pages.clone(),
        };
        shared.config.sabotage.apply_to_setup(&mut setup);
        shared.record_fault(self.node, Fault::AgentGone, false);
        shared.network.bind(self.node, self.address, files.peer);
        let mut agent = Agent::new(self.clock.read(shared.now()), setup);
        if let Some(bytes) = shared.config.compaction_bytes {
            agent.set_compaction_bytes(bytes);
        }
        if shared.config.checks_accounting {
            agent.keep_applied();
        }
        let mut process = Process::new(self.node, ProcessKind::Agent, self.load, self.rng.fork());
        process.wake(&mut shared.events);
        self.agent = Some(Box::new(AgentProcess {
            agent,
            process,
            blob_worker: BlobWorker::default(),
            clients: BTreeMap::new(),
            programs: BTreeMap::new(),
            keeper_connection: None,
            queued_bytes: QueuedBytes::default(),
            spinning_turns: 0,
        }));
        self.exit = None;
        self.connect_keeper(shared);
    }

    /// Kills the agent at once. The keeper and its tasks keep running.
    pub fn kill_agent(&mut self, shared: &mut Shared, now: Time) {
        let Some(agent) = self.agent.take() else {
            return;
        };
        shared.record_fault(self.node, Fault::AgentFrozen, false);
        shared.record_fault(self.node, Fault::AgentGone, true);
        shared.network.unbind(self.node);
        self.disk.interrupt();
        let events = &mut shared.events;
        for (connection, client) in agent.clients {
            events.schedule_client(now, client, client::Event::Closed(connection));
        }
        if let (Some(keeper), Some(_)) = (&mut self.keeper, self.keeper_connection.take()) {
            keeper.send(events, banyan_keeper::Input::AgentGone);
        }
    }

    /// Runs one turn of the agent if a turn is due. Returns whether the agent ran.
    pub(super) fn run_agent(&mut self, shared: &mut Shared) -> bool {
        let time = shared.now();
        let now = self.clock.read(time);
        let Some(driver) = self.agent.as_deref_mut() else {
            return false;
        };
        if !driver.process.begin_turn(time) {
            return false;
        }
        let before = driver.job_event_count();
        let mut done = driver.handle_inputs(shared, self.node, now);
        while let Some(driver) = &mut self.agent {
            let output = driver.agent.poll_output(now);
            shared.observe_entries(driver.agent.take_applied());
            let Some(output) = output else { break };
            done = self.apply_agent_output(shared, done, output);
        }
        if let Some(driver) = self.agent.as_deref_mut() {
            let changes = driver.job_event_count().saturating_sub(before);
            let cost = shared.config.job_change_cost * changes.min(u32::MAX.into()) as u32;
            done = driver.process.finish_time(done, cost);
            let deadline = driver.agent.poll_timeout();
            driver.spinning_turns = match deadline {
                Some(deadline) if deadline <= now.instant => driver.spinning_turns + 1,
                _ => 0,
            };
            if driver.spinning_turns > MAX_SPINNING_TURNS {
                let detail = format!("the timer of n{} is always due", self.node);
                shared.record_result(Err(Invariant::Recovery.violation(detail)));
            }
            let deadline = deadline.map(|deadline| self.clock.fire_time(deadline));
            driver.process.end_turn(&mut shared.events, done, deadline);
        }
        true
    }

    /// Carries out an output of the agent, beginning at time `start`. Returns the time at which that work
    /// ends.
    fn apply_agent_output(&mut self, shared: &mut Shared, start: Time, mut output: Output) -> Time {
        shared.config.sabotage.apply_to_agent_output(&mut output);
        if let Err(violation) = limits::check_agent_output(self.node, &output) {
            shared.record_result(Err(violation));
            return start;
        }
        let Some(agent) = self.agent.as_deref_mut() else {
            return start;
        };
        let mut done = start;
        let (events, network) = (&mut shared.events, &mut shared.network);
        let mut send = |destination, frame: &Bytes| {
            shared.trace.record(start, self.node, destination, frame);
            done = agent.process.finish_time(start, frame_cost(frame));
            done
        };
        match output {
            Output::Net(command) => {
                if let Command::Send(id, _, frame) = &command {
                    let to = tracing::enabled!(tracing::Level::TRACE)
                        .then(|| network.remote_node(self.node, *id));
                    send(Destination::Node(to.flatten()), frame);
                }
                network.apply_command(events, done, self.node, command);
            }
            Output::Client(connection, frame) | Output::ClientIfRoom(connection, frame) => {
                if let Some(&client) = agent.clients.get(&connection) {
                    let at = send(Destination::Client(client.0), &frame);
                    events.schedule_client(at, client, client::Event::Frame(connection, frame));
                }
            }
            Output::CloseClient(connection) => {
                if let Some(client) = agent.clients.remove(&connection) {
                    events.schedule_client(start, client, client::Event::Closed(connection));
                }
            }
            Output::Keeper(frame) => {
                send(Destination::Keeper, &frame);
                if let (Some(keeper), Some(connection)) = (&mut self.keeper, self.keeper_connection)
                    && agent.keeper_connection == Some(connection)
                    && keeper.queued_bytes.try_enqueue(&frame)
                {
                    keeper.send(events, banyan_keeper::Input::Agent(frame));
                }
            }
            Output::WriteLog(write) => self.disk.push(events, start, DiskWrite::Log(write)),
            Output::BlobRequest(request) => {
                agent
                    .blob_worker
                    .push(events, &mut self.disk, start, request)
            }
            Output::SaveMeta(meta) => self.disk.push(events, start, DiskWrite::NodeMeta(meta)),
            Output::Probe(probe) => self.probe(events, start, probe),
            Output::RunProgram(task, run) => self.start_program(shared, task, run),
            Output::KillProgram(task) => self.kill_program(shared, task),
            Output::FilterSubmission(..) | Output::FilterUpdate(..) => {
                unreachable!("no simulated agent has a submit hook")
            }
            Output::Exit(outcome) => {
                tracing::debug!("the agent exits: {outcome:?}");
                network.close_all(events, start, self.node);
                self.disk.flush();
                self.kill_agent(shared, start);
                self.exit = Some(outcome);
            }
        }
        done
    }
}

impl AgentProcess {
    pub fn send(&mut self, events: &mut EventQueue, input: Input) {
        self.process.push(events, AgentWork::Input(input));
    }

    fn job_event_count(&self) -> u64 {
        let state = self.agent.inspect().state;
        state.map_or(0, |state| state.job_events().cursor())
    }

    /// Gives the agent its inputs and then its timeout. Returns the time when the agent is done with them.
    fn handle_inputs(&mut self, shared: &mut Shared, node: Node, now: banyan_agent::Now) -> Time {
        let time = shared.now();
        let mut done = self.process.finish_time(time, TURN_COST);
        let limit = match self.process.is_due(time) {
            true => usize::MAX,
            false => MAX_INPUTS_PER_TURN,
        };
        for _ in 0..limit {
            let Some(work) = self.process.inbox.pop_front() else {
                break;
            };
            done = self.process.finish_time(done, work.cost());
            let input = match work {
                AgentWork::Handshake(serial, flight) => {
                    let (events, network) = (&mut shared.events, &mut shared.network);
                    match network.advance_handshake(events, done, serial, flight) {
                        Some(event) => Input::Net(event),
                        None => continue,
                    }
                }
                AgentWork::KeeperConnected(id) => {
                    self.keeper_connection = Some(id);
                    Input::KeeperConnected
                }
                AgentWork::Input(input) => input,
            };
            match &input {
                Input::Keeper(frame) => self.queued_bytes.dequeue(frame),
                Input::Net(net::Event::Frame(id, _)) if id.is_link() => {
                    if let Some(sender) = shared.network.remote_node(node, *id) {
                        shared.timeline.record_link_frame(time, sender, node);
                    }
                }
                _ => {}
            }
            self.agent.handle(now, input);
        }
        let deadline = self.agent.poll_timeout();
        if deadline.is_some_and(|deadline| deadline <= now.instant) {
            self.agent.handle_timeout(now);
        }
        done
    }
}

impl AgentWork {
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
