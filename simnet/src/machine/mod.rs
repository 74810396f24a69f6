//! One node: its agent and keeper, and the disk, clock and processes that they use.

mod agent;
mod archivist;
mod care;
mod clock;
mod disk;
mod files;
mod hooks;
mod keeper;
mod limits;
mod pmi;
mod process;
mod shelf;
mod tasks;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use banyan_node::core::{ClientId, Input, Inspection};

use self::agent::{Agent, Work};
pub use self::care::Condition;
pub(crate) use self::care::REBOOT_TIME;
use self::clock::Clock;
use self::disk::Disk;
pub use self::disk::DiskHealth;
pub(crate) use self::disk::Files;
pub use self::files::SharedFiles;
pub use self::hooks::Ailment;
use self::keeper::KeeperProcess;
pub(crate) use self::process::Load;
use crate::agenda::Agenda;
use crate::net::Shared;
use crate::network::Arrival;
use crate::user::account;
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
pub(crate) enum Role {
    Agent,
    Keeper,
}

pub(crate) enum Event {
    Turn(Role),
    Alarm(Role),
    DiskDone,
    ArchiveDone,
    ConnectKeeper,
    /// The two ends of a reboot.
    PowerOff,
    PowerOn,
}

/// Names one connection between the agent and the keeper, so that no frame strays onto the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Link(u64);

pub(crate) struct Machine {
    node: Node,
    pub address: SocketAddr,
    pub clock: Clock,
    pub disk: Disk,
    pub ailment: Option<Ailment>,
    pub condition: Condition,
    /// How the last agent ended, if it did so by itself.
    pub exit: Option<Result<(), String>>,
    agent: Option<Box<Agent>>,
    keeper: Option<Box<KeeperProcess>>,
    link: Option<Link>,
    load: Load,
    rng: fastrand::Rng,
}

impl Machine {
    pub fn new(node: Node, origin: Instant, max_drift_ppm: u16, mut rng: fastrand::Rng) -> Self {
        let ip = Ipv4Addr::from_bits(FIRST_IP.to_bits() + node as u32);
        Self {
            node,
            address: (ip, FIRST_PORT).into(),
            clock: Clock::new(
                origin,
                rng.i32(-i32::from(max_drift_ppm)..=max_drift_ppm.into()),
            ),
            disk: Disk::new(node, rng.fork()),
            ailment: None,
            condition: Condition::default(),
            exit: None,
            agent: None,
            keeper: None,
            link: None,
            load: Load::default(),
            rng,
        }
    }

    pub fn inspect(&self) -> Option<Inspection<'_>> {
        self.agent.as_ref().map(|agent| agent.core.inspect())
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

    /// An attempt that the keeper has not let go of, if there is any.
    pub fn held_attempt(&self) -> Option<banyan_sched::AttemptId> {
        self.keeper.as_ref()?.attempts.keys().next().copied()
    }

    /// Says whether the agent ran, and so may have changed.
    pub fn handle(&mut self, shared: &mut Shared, event: Event) -> bool {
        let agenda = &mut shared.agenda;
        match event {
            Event::Turn(Role::Agent) => return self.run_agent(shared),
            Event::Turn(Role::Keeper) => self.run_keeper(shared),
            Event::Alarm(Role::Agent) => self
                .agent
                .iter_mut()
                .for_each(|agent| agent.process.handle_alarm(agenda)),
            Event::Alarm(Role::Keeper) => self
                .keeper
                .iter_mut()
                .for_each(|keeper| keeper.process.handle_alarm(agenda)),
            Event::DiskDone => {
                for input in self.disk.handle_done(agenda) {
                    self.tell_agent(agenda, input);
                }
            }
            Event::ArchiveDone => {
                if let Some(agent) = &mut self.agent {
                    for report in agent.archivist.handle_done(agenda, &mut self.disk) {
                        agent
                            .process
                            .push(agenda, Work::Input(Input::Archived(report)));
                    }
                }
            }
            Event::ConnectKeeper => self.connect_keeper(shared),
            Event::PowerOff | Event::PowerOn => unreachable!("the net switches machines"),
        }
        false
    }

    pub fn receive(&mut self, agenda: &mut Agenda, arrival: Arrival) {
        let work = match arrival {
            Arrival::Handshake(serial, flight) => Work::Handshake(serial, flight),
            Arrival::Event(event) => Work::Input(Input::Net(event)),
        };
        if let Some(agent) = &mut self.agent {
            agent.process.push(agenda, work);
        }
    }

    pub fn tell_agent(&mut self, agenda: &mut Agenda, input: Input) {
        if let Some(agent) = &mut self.agent {
            agent.process.push(agenda, Work::Input(input));
        }
    }

    /// Connects a client, unless there is no agent. A frozen one's socket still accepts.
    pub fn accept(
        &mut self,
        agenda: &mut Agenda,
        connection: ClientId,
        client: client::Id,
        user: Uid,
    ) -> bool {
        let Some(agent) = &mut self.agent else {
            return false;
        };
        agent.clients.insert(connection, client);
        self.tell_agent(agenda, Input::ClientConnected(connection, account(user)));
        true
    }

    /// Passes on a client's frame, or with `None` the end of its connection.
    pub fn hear_client(
        &mut self,
        agenda: &mut Agenda,
        connection: ClientId,
        frame: Option<bytes::Bytes>,
    ) {
        let Some(agent) = self
            .agent
            .as_mut()
            .filter(|agent| agent.clients.contains_key(&connection))
        else {
            return;
        };
        if frame.is_none() {
            agent.clients.remove(&connection);
        }
        self.tell_agent(
            agenda,
            frame.map_or(Input::ClientGone(connection), |frame| {
                Input::Client(connection, frame)
            }),
        );
    }

    pub fn set_frozen(&mut self, agenda: &mut Agenda, role: Role, is_frozen: bool) {
        match (role, &mut self.agent, &mut self.keeper) {
            (Role::Agent, Some(agent), _) => agent.process.set_frozen(agenda, is_frozen),
            (Role::Keeper, _, Some(keeper)) => keeper.process.set_frozen(agenda, is_frozen),
            _ => {}
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.agent
            .as_ref()
            .is_some_and(|agent| agent.process.is_frozen)
    }

    pub fn set_load(&mut self, load: Load) {
        self.load = load;
        self.agent
            .iter_mut()
            .for_each(|agent| agent.process.load = load);
        self.keeper
            .iter_mut()
            .for_each(|keeper| keeper.process.load = load);
    }

    pub fn replace_disk(&mut self) {
        self.disk = Disk::new(self.node, self.rng.fork());
    }
}
