//! Models the QUIC connections between agents. It carries out the agents' network commands, and queues what
//! arrives for them.

mod fabric;
mod handshake;
mod streams;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use banyan_overlay::PeerId;
use banyan_overlay::net::{self, Address, Channel, CloseCause, Command, ConnectionId, LinkKey};
use bytes::Bytes;

use self::fabric::Fabric;
pub use self::fabric::NetworkConditions;
pub(crate) use self::handshake::Flight;
use self::streams::Stream;
use crate::event_queue::{EventQueue, millis};
use crate::{Node, Time, node_name};

/// A lost packet is sent again after this delay. The delay doubles with each further loss.
const FIRST_RESEND: Duration = millis(30);

/// The two sides of a connection, as indices into `Connection::ends`.
const DIALLER: usize = 0;
const LISTENER: usize = 1;

/// Identifies a connection in the whole network, whereas a `ConnectionId` is local to one agent.
pub(crate) type ConnectionSerial = u64;

/// Identifies one end of a connection.
#[derive(Clone, Copy)]
pub(crate) struct EndId {
    serial: ConnectionSerial,
    side: usize,
}

impl EndId {
    fn new(serial: ConnectionSerial, side: usize) -> Self {
        Self { serial, side }
    }

    fn opposite(self) -> Self {
        Self::new(self.serial, 1 - self.side)
    }
}

pub(crate) enum Event {
    /// A packet of a handshake is due to arrive. The number says how often it has been lost.
    Handshake(ConnectionSerial, Flight, u8),
    DialTimeout(ConnectionSerial),
    /// The oldest undelivered frame that this end has sent on this channel is due to arrive.
    Stream(EndId, Channel),
    /// A datagram from this end is due to arrive.
    Datagram(EndId, Bytes),
    /// Tells the dialler that the listener does not accept its link key, which is the secret that two linked
    /// instances share.
    KeyRejected(ConnectionSerial),
    /// Tells this end that the other end has closed.
    Close(EndId),
}

/// Something that the network delivers to an agent.
pub(crate) enum Arrival {
    /// To be passed to [`Network::advance_handshake`] in the agent's next turn.
    Handshake(ConnectionSerial, Flight),
    Event(net::Event),
}

/// One machine's network counters, since the simulation began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Frames sent and received.
    pub messages: u64,
    /// The bytes of those frames.
    pub bytes: u64,
    /// Connections that the machine has dialled.
    pub dials: u64,
    /// The most connections that the machine has had at once.
    pub peak_connections: u64,
}

pub(crate) struct Network {
    pub fabric: Fabric,
    /// Frames for which this function returns true are dropped.
    pub drop_filter: Option<fn(&[u8]) -> bool>,
    pub traffic: Vec<Traffic>,
    hosts: BTreeMap<String, IpAddr>,
    machines: BTreeMap<IpAddr, Node>,
    /// The socket of each machine's agent, or `None` while no agent runs there.
    sockets: Vec<Option<Socket>>,
    /// A connection is kept until both its ends have closed.
    connections: BTreeMap<ConnectionSerial, Connection>,
    next_serial: ConnectionSerial,
    arrivals: VecDeque<(Node, Arrival)>,
}

struct Socket {
    address: SocketAddr,
    peer: PeerId,
    connections: BTreeMap<ConnectionId, EndId>,
    /// Incoming handshakes under way.
    handshakes: usize,
    /// The machines whose handshakes are exempt from `MAX_HANDSHAKES`, and until when.
    exempt_until: BTreeMap<Node, Time>,
    expected_link_keys: Vec<LinkKey>,
}

struct Connection {
    ends: [ConnectionEnd; 2],
    /// The key that the dialler proves, if the connection is for a link between instances.
    link_key: Option<LinkKey>,
}

struct ConnectionEnd {
    node: Node,
    address: SocketAddr,
    /// The agent at this end, and its id for the connection. A listener has none until the dial arrives.
    owner: Option<(PeerId, ConnectionId)>,
    state: EndState,
    control: Stream,
    bulk: Stream,
    /// Since when this end's packets have gone unanswered.
    unanswered_since: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum EndState {
    Handshaking,
    Open,
    Closed,
}

impl ConnectionEnd {
    /// An end that is closed, as no agent owns it yet.
    fn new(node: Node, address: SocketAddr) -> Self {
        Self {
            node,
            address,
            owner: None,
            state: EndState::Closed,
            control: Stream::default(),
            bulk: Stream::default(),
            unanswered_since: None,
        }
    }
}

fn backoff(tries: u8) -> Duration {
    FIRST_RESEND * (1 << tries.min(10))
}

impl Network {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self {
            fabric: Fabric::new(rng),
            drop_filter: None,
            traffic: Vec::new(),
            hosts: BTreeMap::new(),
            machines: BTreeMap::new(),
            sockets: Vec::new(),
            connections: BTreeMap::new(),
            next_serial: 0,
            arrivals: VecDeque::new(),
        }
    }

    pub fn add_machine(&mut self, node: Node, ip: IpAddr) {
        self.hosts.insert(node_name(node), ip);
        self.machines.insert(ip, node);
        self.sockets.push(None);
        self.traffic.push(Traffic::default());
        self.fabric.add_machine();
    }

    pub fn bind(&mut self, node: Node, address: SocketAddr, peer: PeerId) {
        self.sockets[node] = Some(Socket {
            address,
            peer,
            connections: BTreeMap::new(),
            handshakes: 0,
            exempt_until: BTreeMap::new(),
            expected_link_keys: Vec::new(),
        });
    }

    /// Removes a dead agent's socket. Its peers are not told.
    pub fn unbind(&mut self, node: Node) {
        for end in self.ends_of(node) {
            self.close(end);
        }
        self.sockets[node] = None;
    }

    /// Closes all of the agent's connections, and tells its peers.
    pub fn close_all(&mut self, events: &mut EventQueue, now: Time, node: Node) {
        for end in self.ends_of(node) {
            self.hang_up(events, now, end);
        }
    }

    /// Fails both ends of each of the agent's connections. Frames in flight are lost.
    pub fn break_connections(&mut self, node: Node) {
        for end in self.ends_of(node) {
            self.fail(end, "the connection broke");
            self.fail(end.opposite(), "the connection broke");
        }
    }

    pub fn connection_count(&self, node: Node) -> usize {
        let socket = self.sockets[node].as_ref();
        socket.map_or(0, |socket| socket.connections.len())
    }

    /// The machine at the other end of a connection of `node`.
    pub fn remote_node(&self, node: Node, id: ConnectionId) -> Option<Node> {
        Some(self.end(self.find(node, id)?.opposite())?.node)
    }

    /// `now` is the time at which the agent issues the command. That time may be ahead of the event queue's
    /// clock, as the agent's earlier work in the same turn has taken time.
    pub fn apply_command(
        &mut self,
        events: &mut EventQueue,
        now: Time,
        node: Node,
        command: Command,
    ) {
        let Some(socket) = &mut self.sockets[node] else {
            return;
        };
        match command {
            Command::Dial(id, address) => self.dial(events, now, node, id, address, None),
            Command::DialLink(id, address, key) => {
                self.dial(events, now, node, id, Address::Socket(address), Some(key))
            }
            Command::ExpectLinks(keys) => socket.expected_link_keys = keys,
            Command::DropLinks => {
                socket.expected_link_keys.clear();
                let links = socket.connections.iter().filter(|(id, _)| id.is_link());
                for end in Vec::from_iter(links.map(|(_, &end)| end)) {
                    self.hang_up(events, now, end);
                }
            }
            Command::Send(id, channel, frame) => {
                if let Some(end) = self.find(node, id) {
                    self.send(events, now, end, channel, frame);
                }
            }
            Command::Close(id) => {
                if let Some(end) = self.find(node, id) {
                    self.hang_up(events, now, end);
                }
            }
        }
    }

    pub fn handle(&mut self, events: &mut EventQueue, event: Event) {
        match event {
            Event::Handshake(serial, flight, tries) => {
                self.handle_flight(events, serial, flight, tries)
            }
            Event::KeyRejected(serial) => {
                self.fail_with_cause(EndId::new(serial, DIALLER), CloseCause::WrongKey)
            }
            Event::DialTimeout(serial) => self.handle_dial_timeout(serial),
            Event::Stream(sender, channel) => self.handle_stream(events, sender, channel),
            Event::Datagram(sender, frame) => self.handle_datagram(events, sender, frame),
            Event::Close(end) => {
                if let (Some(from), Some(to)) = (self.end(end.opposite()), self.end(end))
                    && self.fabric.delivers(from.node, to.node)
                {
                    self.fail(end, "closed by the peer");
                }
            }
        }
    }

    pub fn poll_arrival(&mut self) -> Option<(Node, Arrival)> {
        self.arrivals.pop_front()
    }

    fn end(&self, id: EndId) -> Option<&ConnectionEnd> {
        Some(&self.connections.get(&id.serial)?.ends[id.side])
    }

    fn find(&self, node: Node, id: ConnectionId) -> Option<EndId> {
        self.sockets[node].as_ref()?.connections.get(&id).copied()
    }

    fn ends_of(&self, node: Node) -> Vec<EndId> {
        self.sockets[node]
            .iter()
            .flat_map(|socket| socket.connections.values().copied())
            .collect()
    }

    /// Closes an end at its agent's wish, and tells the other end.
    fn hang_up(&mut self, events: &mut EventQueue, now: Time, end: EndId) {
        self.send_close(events, now, end.opposite());
        self.close(end);
    }

    /// Tells `to` that the other end has closed, after the control frames that are already on their way.
    fn send_close(&mut self, events: &mut EventQueue, now: Time, to: EndId) {
        let sender = self.end(to.opposite());
        let last_frame = sender.and_then(|end| end.control.last_due());
        let due = last_frame.unwrap_or(now).max(now) + self.fabric.latency();
        events.schedule_network(due, Event::Close(to));
    }

    /// Closes an end, and tells its agent if the agent knows of the connection.
    fn fail(&mut self, id: EndId, why: &str) {
        self.fail_with_cause(id, CloseCause::Other(why.to_owned()));
    }

    fn fail_with_cause(&mut self, id: EndId, cause: CloseCause) {
        if let Some(end) = self.end(id)
            && let Some((_, connection)) = end.owner
            && (end.state == EndState::Open
                || (end.state == EndState::Handshaking && id.side == DIALLER))
        {
            let closed = net::Event::Closed(connection, cause);
            self.arrivals.push_back((end.node, Arrival::Event(closed)));
        }
        self.close(id);
    }

    fn close(&mut self, end: EndId) {
        let EndId { serial, side } = end;
        let Some(connection) = self.connections.get_mut(&serial) else {
            return;
        };
        let end = &mut connection.ends[side];
        let was = std::mem::replace(&mut end.state, EndState::Closed);
        if let (Some(socket), Some((_, id))) = (&mut self.sockets[end.node], end.owner)
            && was != EndState::Closed
        {
            socket.connections.remove(&id);
            socket.handshakes -= usize::from(was == EndState::Handshaking && side == LISTENER);
        }
        let is_closed = |end: &ConnectionEnd| end.state == EndState::Closed;
        if connection.ends.iter().all(is_closed) {
            self.connections.remove(&serial);
        }
    }
}
