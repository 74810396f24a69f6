//! Models the making of a connection: two round trips, of which the first costs CPU time at both ends.

use banyan_overlay::net::{self, Address, ConnectionId, DIAL_TIMEOUT, LinkKey, MAX_HANDSHAKES};

use super::{
    Arrival, Connection, ConnectionEnd, ConnectionSerial, DIALLER, EndId, EndState, Event,
    LISTENER, Network, backoff,
};
use crate::event_queue::{EventQueue, secs};
use crate::{Node, Time};

/// For this long after an agent has dialled a machine, it accepts that machine's handshakes even beyond
/// `MAX_HANDSHAKES`.
const HANDSHAKE_EXEMPTION: Time = secs(10);

/// The packets of a handshake, in order. As in TLS, each is called a *flight*.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flight {
    Hello,
    Certificate,
    DiallerProof,
    ListenerProof,
}

impl Flight {
    fn receiver(self) -> usize {
        match self {
            Self::Hello | Self::DiallerProof => LISTENER,
            Self::Certificate | Self::ListenerProof => DIALLER,
        }
    }
}

impl Network {
    pub(super) fn dial(
        &mut self,
        events: &mut EventQueue,
        now: Time,
        node: Node,
        id: ConnectionId,
        to: Address,
        link_key: Option<LinkKey>,
    ) {
        let Some(socket) = &mut self.sockets[node] else {
            return;
        };
        let address = match to {
            Address::Socket(address) => Some(address),
            Address::Named(host, port) => self.hosts.get(&host).map(|&ip| (ip, port).into()),
        };
        let target = address.and_then(|address| self.machines.get(&address.ip()).copied());
        self.next_serial += 1;
        let serial = self.next_serial;
        socket.connections.insert(id, EndId::new(serial, DIALLER));
        let exemption = target.map(|target| (target, now + HANDSHAKE_EXEMPTION));
        socket.exempt_until.extend(exemption);
        let mut dialler = ConnectionEnd::new(node, socket.address);
        (dialler.owner, dialler.state) = (Some((socket.peer, id)), EndState::Handshaking);
        // Packets for an address that no machine has are lost, as are those for a closed port.
        let nowhere = (socket.address.ip(), 0).into();
        let listener = ConnectionEnd::new(target.unwrap_or(node), address.unwrap_or(nowhere));
        let ends = [dialler, listener];
        self.connections
            .insert(serial, Connection { ends, link_key });
        self.traffic[node].dials += 1;
        events.schedule_network(now + DIAL_TIMEOUT, Event::DialTimeout(serial));
        self.send_flight(events, now, serial, Flight::Hello);
    }

    fn send_flight(
        &mut self,
        events: &mut EventQueue,
        now: Time,
        serial: ConnectionSerial,
        flight: Flight,
    ) {
        let at = now + self.fabric.latency();
        events.schedule_network(at, Event::Handshake(serial, flight, 0));
    }

    pub(super) fn handle_flight(
        &mut self,
        events: &mut EventQueue,
        serial: ConnectionSerial,
        flight: Flight,
        tries: u8,
    ) {
        let Some(connection) = self.connections.get(&serial) else {
            return;
        };
        let to = &connection.ends[flight.receiver()];
        let from = &connection.ends[1 - flight.receiver()];
        if from.state == EndState::Closed {
            return;
        }
        let socket = self.sockets[to.node].as_ref();
        let is_listening = socket.is_some_and(|socket| socket.address == to.address);
        let (now, receiver) = (events.now(), to.node);
        if !(is_listening && self.fabric.delivers(from.node, receiver)) {
            let again = Event::Handshake(serial, flight, tries + 1);
            events.schedule_network(now + backoff(tries), again);
        } else if !matches!(flight, Flight::Hello) || self.admit_handshake(now, serial) {
            self.arrivals
                .push_back((receiver, Arrival::Handshake(serial, flight)));
        } else {
            self.send_close(events, now, EndId::new(serial, DIALLER));
        }
    }

    /// Counts a new handshake against the listener's limit. Returns false if the handshake is refused.
    fn admit_handshake(&mut self, now: Time, serial: ConnectionSerial) -> bool {
        let Some(Connection { ends, link_key }) = self.connections.get_mut(&serial) else {
            return false;
        };
        let [dialler, listener] = ends;
        let Some(socket) = &mut self.sockets[listener.node] else {
            return false;
        };
        let exempt_until = socket.exempt_until.get(&dialler.node);
        let is_exempt = exempt_until.is_some_and(|&until| now < until);
        if socket.handshakes >= MAX_HANDSHAKES && !is_exempt {
            return false;
        }
        let id = link_key.map_or(ConnectionId::Incoming(serial), |_| {
            ConnectionId::FromLink(serial)
        });
        socket.handshakes += 1;
        socket.connections.insert(id, EndId::new(serial, LISTENER));
        (listener.owner, listener.state) = (Some((socket.peer, id)), EndState::Handshaking);
        true
    }

    /// Called when the receiving agent has had CPU time for a flight. Sends the next flight, and returns the
    /// event for the agent if its end is now open.
    pub fn advance_handshake(
        &mut self,
        events: &mut EventQueue,
        now: Time,
        serial: ConnectionSerial,
        flight: Flight,
    ) -> Option<net::Event> {
        let connection = self.connections.get(&serial)?;
        if connection.ends[flight.receiver()].state != EndState::Handshaking {
            return None;
        }
        let listener = self.sockets[connection.ends[LISTENER].node].as_ref();
        let is_expected =
            |key| listener.is_some_and(|socket| socket.expected_link_keys.contains(&key));
        if matches!(flight, Flight::DiallerProof) && !connection.link_key.is_none_or(is_expected) {
            events.schedule_network(now + self.fabric.latency(), Event::KeyRejected(serial));
            self.close(EndId::new(serial, LISTENER));
            return None;
        }
        let answer = match flight {
            Flight::Hello => Flight::Certificate,
            Flight::Certificate => Flight::DiallerProof,
            Flight::DiallerProof => Flight::ListenerProof,
            Flight::ListenerProof => return self.open(serial, DIALLER),
        };
        self.send_flight(events, now, serial, answer);
        match flight {
            Flight::DiallerProof => self.open(serial, LISTENER),
            _ => None,
        }
    }

    fn open(&mut self, serial: ConnectionSerial, side: usize) -> Option<net::Event> {
        let Connection { ends, link_key } = self.connections.get_mut(&serial)?;
        let ((_, connection), (peer, _)) = (ends[side].owner?, ends[1 - side].owner?);
        ends[side].state = EndState::Open;
        let socket = self.sockets[ends[side].node].as_mut()?;
        socket.handshakes -= usize::from(side == LISTENER);
        let peak = &mut self.traffic[ends[side].node].peak_connections;
        *peak = (*peak).max(socket.connections.len() as u64);
        let address = ends[1 - side].address;
        Some(match *link_key {
            Some(key) => net::Event::LinkConnected(connection, address, key),
            None => net::Event::Connected {
                connection,
                peer,
                address,
            },
        })
    }

    pub(super) fn handle_dial_timeout(&mut self, serial: ConnectionSerial) {
        for id in [DIALLER, LISTENER].map(|side| EndId::new(serial, side)) {
            if self.end(id).map(|end| end.state) == Some(EndState::Handshaking) {
                self.fail(id, "the handshake timed out");
            }
        }
    }
}
