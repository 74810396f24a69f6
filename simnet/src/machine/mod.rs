//! One node: its agent and keeper, and the disk, clock and processes that they use.

mod agent;
mod blob_storage;
mod blob_worker;
mod clock;
mod disk;
mod files;
mod health;
mod hooks;
mod keeper;
pub(crate) mod limits;
mod mpi_helper;
mod pmi;
mod pmix;
mod process;
pub(crate) mod site_programs;
mod tasks;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use banyan_agent::{ClientId, Input, Inspection};
use bytes::Bytes;

use self::agent::{AgentProcess, AgentWork};
use self::clock::Clock;
pub use self::clock::true_wall_time;
use self::disk::Disk;
pub use self::disk::DiskMode;
pub(crate) use self::disk::StateFiles;
pub use self::files::SharedFiles;
pub use self::health::MachineConfig;
pub(crate) use self::health::REBOOT_TIME;
pub use self::hooks::NodeFault;
use self::keeper::KeeperProcess;
pub(crate) use self::process::CpuLoad;
use crate::event_queue::EventQueue;
use crate::network::Arrival;
use crate::sim::Shared;
use crate::user::user_of;
use crate::{Node, Uid, client};

const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const FIRST_PORT: u16 = 7475;
const MIB_PER_CORE: u64 = 1024;

/// The machine that has this address.
pub(crate) fn node_at(address: SocketAddr) -> Node {
    let IpAddr::V4(ip) = address.ip() else {
        panic!("no machine has the address {address}")
    };
    (ip.to_bits() - FIRST_IP.to_bits()) as Node
}

#[derive(Clone, Copy)]
pub(crate) enum ProcessKind {
    Agent,
    Keeper,
}

pub(crate) enum Event {
    /// The process gets the CPU.
    Turn(ProcessKind),
    /// The process's timer may be due.
    Alarm(ProcessKind),
    DiskDone,
    BlobTaskDone,
    /// One of the site's programs may have ended.
    ProgramDone,
    ConnectKeeper,
    /// The start and the end of a reboot.
    PowerOff,
    PowerOn,
}

/// Identifies one connection between agent and keeper, so that a frame for an old connection is not
/// delivered on a new one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct KeeperConnectionId(u64);

pub(crate) struct Machine {
    node: Node,
    pub address: SocketAddr,
    pub clock: Clock,
    pub disk: Disk,
    pub node_fault: Option<NodeFault>,
    pub config: MachineConfig,
    /// The result with which the last agent exited. `None` if it still runs or was killed.
    pub exit: Option<Result<(), String>>,
    agent: Option<Box<AgentProcess>>,
    keeper: Option<Box<KeeperProcess>>,
    keeper_connection: Option<KeeperConnectionId>,
    load: CpuLoad,
    rng: fastrand::Rng,
}

impl Machine {
    pub fn new(node: Node, shared: &mut Shared) -> Self {
        let (mut rng, max_drift) = (shared.rng.fork(), i32::from(shared.config.max_drift_ppm));
        let ip = Ipv4Addr::from_bits(FIRST_IP.to_bits() + node as u32);
        Self {
            node,
            address: (ip, FIRST_PORT).into(),
            clock: Clock::new(shared.start_instant, rng.i32(-max_drift..=max_drift)),
            disk: Disk::new(node, rng.fork()),
            node_fault: None,
            config: MachineConfig::default(),
            exit: None,
            agent: None,
            keeper: None,
            keeper_connection: None,
            load: CpuLoad::default(),
            rng,
        }
    }

    pub fn inspect(&self) -> Option<Inspection<'_>> {
        self.agent.as_ref().map(|agent| agent.agent.inspect())
    }

    pub fn has_agent(&self) -> bool {
        self.agent.is_some()
    }

    pub fn has_keeper(&self) -> bool {
        self.keeper.is_some()
    }

    pub fn keeper_id(&self) -> Option<banyan_sched::KeeperId> {
        self.keeper.as_ref().map(|keeper| keeper.id)
    }

    /// One of the attempts that the keeper has not yet freed, if there are any.
    pub fn unfinished_attempt(&self) -> Option<banyan_sched::AttemptId> {
        self.keeper.as_ref()?.attempts.keys().next().copied()
    }

    /// Returns whether the agent ran a turn, after which its state needs checking.
    pub fn handle(&mut self, shared: &mut Shared, event: Event) -> bool {
        let events = &mut shared.events;
        match event {
            Event::Turn(ProcessKind::Agent) => return self.run_agent(shared),
            Event::Turn(ProcessKind::Keeper) => self.run_keeper(shared),
            Event::Alarm(kind) => match (kind, &mut self.agent, &mut self.keeper) {
                (ProcessKind::Agent, Some(agent), _) => agent.process.handle_alarm(events),
                (ProcessKind::Keeper, _, Some(keeper)) => keeper.process.handle_alarm(events),
                _ => {}
            },
            Event::DiskDone => {
                for input in self.disk.handle_done(events) {
                    self.send_to_agent(events, input);
                }
            }
            Event::BlobTaskDone => {
                if let Some(agent) = &mut self.agent {
                    for report in agent.blob_worker.handle_done(events, &mut self.disk) {
                        agent.send(events, Input::BlobReply(report));
                    }
                }
            }
            Event::ProgramDone => self.end_due_programs(shared),
            Event::ConnectKeeper => self.connect_keeper(shared),
            Event::PowerOff | Event::PowerOn => unreachable!("`Sim` handles reboots"),
        }
        false
    }

    pub fn receive(&mut self, events: &mut EventQueue, arrival: Arrival) {
        let work = match arrival {
            Arrival::Handshake(serial, flight) => AgentWork::Handshake(serial, flight),
            Arrival::Event(event) => AgentWork::Input(Input::Net(event)),
        };
        if let Some(agent) = &mut self.agent {
            agent.process.push(events, work);
        }
    }

    pub fn send_to_agent(&mut self, events: &mut EventQueue, input: Input) {
        if let Some(agent) = &mut self.agent {
            agent.send(events, input);
        }
    }

    /// Connects a client. Returns false if no agent is running. A frozen agent's socket still accepts.
    pub fn accept_client(
        &mut self,
        events: &mut EventQueue,
        connection: ClientId,
        client: client::CommandId,
        user: Uid,
    ) -> bool {
        let Some(agent) = &mut self.agent else {
            return false;
        };
        agent.clients.insert(connection, client);
        agent.send(events, Input::ClientConnected(connection, user_of(user)));
        true
    }

    /// Passes a client's frame to the agent, unless the agent has closed the connection.
    pub fn handle_client_frame(&mut self, events: &mut EventQueue, id: ClientId, frame: Bytes) {
        if let Some(agent) = &mut self.agent
            && agent.clients.contains_key(&id)
        {
            agent.send(events, Input::Client(id, frame));
        }
    }

    /// Tells the agent that a client has closed its connection.
    pub fn close_client(&mut self, events: &mut EventQueue, id: ClientId) {
        if let Some(agent) = &mut self.agent
            && agent.clients.remove(&id).is_some()
        {
            agent.send(events, Input::ClientGone(id));
        }
    }

    pub fn set_frozen(&mut self, events: &mut EventQueue, kind: ProcessKind, is_frozen: bool) {
        match (kind, &mut self.agent, &mut self.keeper) {
            (ProcessKind::Agent, Some(agent), _) => agent.process.set_frozen(events, is_frozen),
            (ProcessKind::Keeper, _, Some(keeper)) => keeper.process.set_frozen(events, is_frozen),
            _ => {}
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.agent
            .as_ref()
            .is_some_and(|agent| agent.process.is_frozen)
    }

    pub fn set_load(&mut self, load: CpuLoad) {
        self.load = load;
        if let Some(agent) = &mut self.agent {
            agent.process.load = load;
        }
        if let Some(keeper) = &mut self.keeper {
            keeper.process.load = load;
        }
    }

    pub fn replace_disk(&mut self) {
        self.disk = Disk::new(self.node, self.rng.fork());
    }
}
