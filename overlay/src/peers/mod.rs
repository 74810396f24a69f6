//! Connections to other agents. They are dialled on demand, dialled again when a peer does not answer, and
//! closed when unused. Both ends send a [`Greeting`] first, and messages flow only once it is accepted.

mod conflicts;
mod duplicates;
mod greeting;
#[cfg(test)]
mod tests;
mod timeout_margin;

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use banyan_base::{NodeId, cbor};
use bytes::Bytes;
pub use conflicts::ConflictingAgent;
use conflicts::ConflictingAgents;
pub use duplicates::DuplicateIdentity;
use duplicates::{GreetingVerdict, IdentityChecks};
pub use greeting::{Greeting, PROTOCOL_VERSIONS};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use timeout_margin::TimeoutMargin;
use tracing::{debug, warn};

use crate::net::{self, Address, Channel, CloseCause, Command, ConnectionId};
use crate::{Contact, Generation, InstanceId, MemberList, PeerId, RecoverySource};

/// While a message to a peer is unanswered, the peer is dialled again this often, as QUIC may be backing off
/// its retransmissions on the old connection.
const REDIAL_AFTER: Duration = Duration::from_secs(1);
/// A connection counts as responsive until an answer is this late. This is well under a tick, so a message
/// that went unanswered on one tick is noticed on the next.
const RESPONSIVE_WITHIN: Duration = Duration::from_millis(500);
/// The longest pause before the next dial, once all dials to a peer have failed.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A connection closes after this long unused. Mesh neighbours talk every three ticks, so their connections
/// stay open.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_CONNECTIONS_PER_PEER: usize = 3;
/// How many frames may wait for a connection to one peer. Past that, the oldest are dropped.
const MAX_BACKLOG_FRAMES: usize = 16;
/// The least time between two warnings about refused agents.
const WARN_EVERY: Duration = Duration::from_secs(10);

/// A message between two agents.
pub trait WireMessage: Serialize + DeserializeOwned {
    /// The channel on which this message travels.
    fn channel(&self) -> Channel;
    /// Whether the receiver always answers this message, so that silence means the connection may be stuck.
    fn expects_answer(&self) -> bool;
}

#[derive(Serialize, Deserialize)]
enum Frame<M> {
    Hello {
        greeting: Box<Greeting>,
        /// The receiver's address, as the sender sees it.
        #[serde(rename = "you")]
        observed_address: SocketAddr,
        /// Tells the receiver that it has the same peer id as the live node that is named here. The sender
        /// then closes the connection.
        #[serde(rename = "twin", default, skip_serializing_if = "Option::is_none")]
        duplicate: Option<DuplicateIdentity>,
        /// How long the sender has run. It is sent only to a receiver with the same peer id.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        age: Option<Duration>,
    },
    Message(M),
}

/// The fields of [`Frame::Hello`].
struct Hello {
    greeting: Greeting,
    observed_address: SocketAddr,
    duplicate: Option<DuplicateIdentity>,
    age: Option<Duration>,
}

impl Hello {
    fn encode(self) -> Bytes {
        cbor::encode(&Frame::<()>::Hello {
            greeting: Box::new(self.greeting),
            observed_address: self.observed_address,
            duplicate: self.duplicate,
            age: self.age,
        })
    }
}

/// The outcome of dialling a seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeedAnswer {
    /// Another agent answered, and will talk to this one.
    Peer(Contact),
    /// The seed's address is this agent's own.
    Myself,
    /// An agent with another cluster key answered.
    WrongKey,
    /// Nobody answered, or an agent of another instance, generation or protocol version did.
    Nobody,
}

pub enum Event<M> {
    Message(Contact, M),
    /// The connection to this peer has changed, and messages may have been lost.
    ConnectionChanged(PeerId),
    Seed(usize, SeedAnswer),
    GenerationConflict(Box<ConflictingAgent>),
    DuplicateIdentity(DuplicateIdentity),
}

/// Why a connection was made.
#[derive(Clone, Copy)]
enum DialPurpose {
    Peer(PeerId),
    Seed(usize),
    /// To find out which agent listens at an address.
    Identify,
    Incoming,
}

struct Connection {
    purpose: DialPurpose,
    /// The other end, once the handshake is complete.
    remote: Option<(PeerId, SocketAddr)>,
    /// The other end's latest greeting, once one has been accepted.
    greeting: Option<Greeting>,
    last_used: Instant,
}

impl Connection {
    fn new(now: Instant, purpose: DialPurpose) -> Self {
        Self {
            purpose,
            remote: None,
            greeting: None,
            last_used: now,
        }
    }
}

#[derive(Default)]
struct Peer {
    /// The highest boot number of the peer that this agent knows of.
    boot: u64,
    /// The connections whose greeting has been accepted, oldest first. Messages are sent on the newest.
    open: Vec<ConnectionId>,
    pending_dials: usize,
    /// The earliest time for another dial.
    next_dial: Option<Instant>,
    /// When the oldest message that still expects an answer was sent.
    unanswered_since: Option<Instant>,
    /// Frames that wait for a connection to open.
    backlog: VecDeque<(Channel, Bytes)>,
}

/// Sends messages to peers, over connections that it opens and closes by itself.
pub struct Peers<M> {
    own_id: PeerId,
    greeting: Greeting,
    started: Instant,
    listen: SocketAddr,
    /// This agent's address as its peers see it. It is needed if the agent listens on a wildcard address.
    observed_address: Option<SocketAddr>,
    connections: BTreeMap<ConnectionId, Connection>,
    by_id: BTreeMap<PeerId, Peer>,
    conflicts: ConflictingAgents,
    identity_checks: IdentityChecks,
    dial_count: u64,
    timeout_margin: TimeoutMargin,
    next_warning: Option<Instant>,
    commands: VecDeque<Command>,
    events: Vec<Event<M>>,
}

impl<M: WireMessage> Peers<M> {
    pub fn new(now: Instant, own_id: PeerId, listen: SocketAddr, greeting: Greeting) -> Self {
        Self {
            own_id,
            greeting,
            started: now,
            listen,
            observed_address: None,
            connections: BTreeMap::new(),
            by_id: BTreeMap::new(),
            conflicts: ConflictingAgents::default(),
            identity_checks: IdentityChecks::default(),
            dial_count: 0,
            timeout_margin: TimeoutMargin::default(),
            next_warning: None,
            commands: VecDeque::new(),
            events: Vec::new(),
        }
    }

    /// Where others can reach this agent, as far as it knows.
    pub fn contact(&self) -> Contact {
        let address = match self.observed_address {
            _ if !self.listen.ip().is_unspecified() => self.listen,
            Some(observed) => observed,
            None => (Ipv4Addr::LOCALHOST, self.listen.port()).into(),
        };
        Contact {
            peer: self.own_id,
            boot: self.greeting.boot,
            address,
        }
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// The time to add to any wait for a peer. Slow answers raise it, and it falls only on a tick.
    pub fn timeout_margin(&self) -> Duration {
        self.timeout_margin.get()
    }

    pub fn greeting(&self) -> &Greeting {
        &self.greeting
    }

    pub fn set_node_id(&mut self, node: Option<NodeId>) {
        self.greeting.node = node;
    }

    pub fn set_recovery_source(&mut self, source: Option<RecoverySource>) {
        self.greeting.recovery_source = source;
    }

    /// Sets the instance and generation, and greets every peer again. A peer of another instance or
    /// generation then closes its connection.
    pub fn set_instance(
        &mut self,
        instance: InstanceId,
        generation: Generation,
        abandoned: Option<Generation>,
    ) {
        self.greeting.instance = Some(instance);
        self.greeting.generation = generation;
        self.greeting.abandoned = abandoned;
        self.conflicts = ConflictingAgents::default();
        for id in Vec::from_iter(self.connections.keys().copied()) {
            if let Some((_, address)) = self.remote(id) {
                self.send_hello(id, self.hello(address));
            }
        }
    }

    /// Sends `message`, or queues it until a connection opens. Dials if there is no connection, or if an
    /// earlier message has gone unanswered for too long.
    pub fn send(&mut self, now: Instant, to: Contact, message: &M) {
        if to.peer == self.own_id {
            return;
        }
        self.close_earlier_boots(to.peer, to.boot);
        let redial_after = REDIAL_AFTER + self.timeout_margin();
        let peer = self.by_id.entry(to.peer).or_default();
        let (channel, bytes) = (message.channel(), cbor::encode(&Frame::Message(message)));
        if message.expects_answer() {
            peer.unanswered_since.get_or_insert(now);
        }
        if let Some(&id) = peer.open.last() {
            if let Some(connection) = self.connections.get_mut(&id) {
                connection.last_used = now;
            }
            self.commands.push_back(Command::Send(id, channel, bytes));
        } else {
            if peer.backlog.len() == MAX_BACKLOG_FRAMES {
                peer.backlog.pop_front();
            }
            peer.backlog.push_back((channel, bytes));
        }
        let is_overdue = |since| now >= since + redial_after;
        let is_silent = peer.unanswered_since.is_some_and(is_overdue);
        if (peer.open.is_empty() || is_silent) && peer.next_dial.is_none_or(|at| now >= at) {
            peer.pending_dials += 1;
            peer.next_dial = Some(now + redial_after);
            self.dial(now, DialPurpose::Peer(to.peer), Address::Socket(to.address));
        }
    }

    /// Finds out who listens at `address`. Answered by one [`Event::Seed`] with this `index`.
    pub fn dial_seed(&mut self, now: Instant, index: usize, address: Address) {
        self.dial(now, DialPurpose::Seed(index), address);
    }

    /// Whether there is an open connection to `peer`, and no answer from it is overdue.
    pub fn is_connected(&self, now: Instant, peer: PeerId) -> bool {
        let is_in_time = |since| now < since + RESPONSIVE_WITHIN + self.timeout_margin();
        let state = self.by_id.get(&peer);
        state.is_some_and(|state| {
            !state.open.is_empty() && state.unanswered_since.is_none_or(is_in_time)
        })
    }

    pub fn disconnect(&mut self, peer: PeerId) {
        let open = self.by_id.get(&peer).map(|state| state.open.clone());
        for id in open.unwrap_or_default() {
            self.close(id);
        }
    }

    pub fn handle_event(&mut self, now: Instant, event: net::Event, member_list: &MemberList) {
        match event {
            net::Event::Connected {
                connection,
                peer,
                address,
            } => self.handle_connected(now, connection, peer, address),
            net::Event::LinkConnected(id, ..) => self.commands.push_back(Command::Close(id)),
            net::Event::Frame(id, bytes) => match cbor::decode(&bytes) {
                Ok(Frame::Hello {
                    greeting,
                    observed_address,
                    duplicate,
                    age,
                }) => {
                    let hello = Hello {
                        greeting: *greeting,
                        observed_address,
                        duplicate,
                        age,
                    };
                    self.handle_hello(now, id, hello, member_list)
                }
                Ok(Frame::Message(message)) => {
                    let event = self.handle_message(now, id, message);
                    self.events.extend(event);
                }
                Err(error) => self.refuse(now, id, &format!("it sent a malformed frame: {error}")),
            },
            net::Event::Closed(id, cause) => {
                debug!(?id, ?cause, "a connection has closed");
                let answer = match cause {
                    CloseCause::WrongKey => SeedAnswer::WrongKey,
                    CloseCause::Other(_) => SeedAnswer::Nobody,
                };
                self.forget_connection(now, id, answer);
            }
        }
    }

    /// Closes idle connections, and forgets the peers that have none left.
    pub fn handle_tick(&mut self, now: Instant) {
        self.timeout_margin.handle_tick();
        self.conflicts.handle_tick(now);
        self.identity_checks.handle_tick(now);
        for id in Vec::from_iter(self.connections.keys().copied()) {
            if now >= self.connections[&id].last_used + IDLE_TIMEOUT {
                self.abort(now, id);
            }
        }
        self.by_id
            .retain(|_, peer| !peer.open.is_empty() || peer.pending_dials > 0);
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    pub fn take_events(&mut self) -> Vec<Event<M>> {
        std::mem::take(&mut self.events)
    }

    /// The other end of a connection whose handshake is complete.
    fn remote(&self, id: ConnectionId) -> Option<(PeerId, SocketAddr)> {
        self.connections.get(&id)?.remote
    }

    fn send_hello(&mut self, id: ConnectionId, hello: Hello) {
        let command = Command::Send(id, Channel::Control, hello.encode());
        self.commands.push_back(command);
    }

    fn hello(&self, observed_address: SocketAddr) -> Hello {
        Hello {
            greeting: self.greeting.clone(),
            observed_address,
            duplicate: None,
            age: None,
        }
    }

    fn dial(&mut self, now: Instant, purpose: DialPurpose, address: Address) {
        self.dial_count += 1;
        let id = ConnectionId::Outgoing(self.dial_count);
        self.connections.insert(id, Connection::new(now, purpose));
        self.commands.push_back(Command::Dial(id, address));
    }

    fn handle_connected(
        &mut self,
        now: Instant,
        id: ConnectionId,
        peer: PeerId,
        address: SocketAddr,
    ) {
        if let ConnectionId::Incoming(_) = id {
            let connection = Connection::new(now, DialPurpose::Incoming);
            self.connections.insert(id, connection);
        }
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if matches!(connection.purpose, DialPurpose::Peer(wanted) if wanted != peer) {
            return self.abort(now, id);
        }
        connection.remote = Some((peer, address));
        let mut hello = self.hello(address);
        hello.age = (peer == self.own_id).then(|| now - self.started);
        self.send_hello(id, hello);
    }

    fn handle_hello(
        &mut self,
        now: Instant,
        id: ConnectionId,
        hello: Hello,
        member_list: &MemberList,
    ) {
        let Some((peer, address)) = self.remote(id) else {
            return;
        };
        let greeting = hello.greeting;
        // Check compatibility before identity. An agent recovered from a copy of a state directory has the
        // peer id of a live voter, and must not disturb the connections to that voter.
        if let Some(reason) = self.greeting.incompatibility_with(&greeting) {
            if self.greeting.has_generation_conflict(&greeting) {
                let agent = ConflictingAgent { address, greeting };
                self.conflicts.record(now, agent.clone());
                self.events.push(Event::GenerationConflict(Box::new(agent)));
            }
            return self.refuse(now, id, &reason);
        }
        self.conflicts.forget(address);
        if peer == self.own_id {
            return self.handle_own_identity(now, id, greeting, address, hello.age);
        }
        self.events
            .extend(hello.duplicate.map(Event::DuplicateIdentity));
        match self.check_identity(now, id, peer, address, &greeting, member_list) {
            GreetingVerdict::Accept => {}
            GreetingVerdict::Refuse => return self.abort(now, id),
            GreetingVerdict::Duplicate(identity) => {
                let reason = format!(
                    "{:?} runs on a copy of the state directory of {}",
                    greeting.name, identity.name
                );
                let mut answer = self.hello(address);
                answer.duplicate = Some(identity);
                self.send_hello(id, answer);
                return self.refuse(now, id, &reason);
            }
        }
        let observed = hello.observed_address;
        let is_worse = |known: SocketAddr| known.ip().is_loopback() && !observed.ip().is_loopback();
        if self.observed_address.is_none_or(is_worse) {
            self.observed_address = Some(observed);
        }
        let contact = Contact {
            peer,
            boot: greeting.boot,
            address,
        };
        self.close_earlier_boots(peer, contact.boot);
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        connection.last_used = now;
        if connection.greeting.replace(greeting).is_some() {
            return;
        }
        let state = self.by_id.entry(peer).or_default();
        match connection.purpose {
            DialPurpose::Peer(_) => state.pending_dials -= 1,
            DialPurpose::Seed(index) => self
                .events
                .push(Event::Seed(index, SeedAnswer::Peer(contact))),
            DialPurpose::Identify | DialPurpose::Incoming => {}
        }
        if let Some(took) = state.unanswered_since.take().map(|since| now - since) {
            if took >= REDIAL_AFTER {
                self.events.push(Event::ConnectionChanged(peer));
            }
            self.timeout_margin.handle_answer(peer, took);
        }
        state.next_dial = None;
        state.open.push(id);
        for (channel, bytes) in state.backlog.drain(..) {
            self.commands.push_back(Command::Send(id, channel, bytes));
        }
        if state.open.len() > MAX_CONNECTIONS_PER_PEER {
            let oldest = state.open[0];
            self.close(oldest);
        }
    }

    fn handle_message(&mut self, now: Instant, id: ConnectionId, message: M) -> Option<Event<M>> {
        let connection = self.connections.get_mut(&id)?;
        let ((peer, address), theirs) = (connection.remote?, connection.greeting.as_ref()?);
        connection.last_used = now;
        if let Some(since) = self.by_id.get_mut(&peer)?.unanswered_since.take() {
            self.timeout_margin.handle_answer(peer, now - since);
        }
        let ours = &self.greeting;
        let comparable = ours.instance.is_some() && theirs.instance.is_some();
        if comparable && (ours.instance, ours.generation) != (theirs.instance, theirs.generation) {
            return None;
        }
        let from = Contact {
            peer,
            boot: theirs.boot,
            address,
        };
        Some(Event::Message(from, message))
    }

    /// Closes the connections to `peer` if `boot` is higher than its last known boot number, which means that
    /// it has restarted.
    fn close_earlier_boots(&mut self, peer: PeerId, boot: u64) {
        let state = self.by_id.entry(peer).or_default();
        if boot > state.boot {
            state.boot = boot;
            state.next_dial = None;
            self.disconnect(peer);
        }
    }

    /// Closes a connection, and logs `reason` unless another refusal was logged recently.
    fn refuse(&mut self, now: Instant, id: ConnectionId, reason: &str) {
        let Some((_, address)) = self.remote(id) else {
            return;
        };
        if self.next_warning.is_none_or(|at| now >= at) {
            self.next_warning = Some(now + WARN_EVERY);
            warn!("refusing the agent at {address}: {reason}");
        }
        self.abort(now, id);
    }

    /// Closes a connection in any state, and reports the consequences as if the other end had closed it.
    fn abort(&mut self, now: Instant, id: ConnectionId) {
        self.commands.push_back(Command::Close(id));
        self.forget_connection(now, id, SeedAnswer::Nobody);
    }

    /// Closes a connection whose greeting has been accepted, and reports no event.
    fn close(&mut self, id: ConnectionId) {
        self.commands.push_back(Command::Close(id));
        if let Some(connection) = self.connections.remove(&id)
            && let Some((peer, _)) = connection.remote
            && let Some(state) = self.by_id.get_mut(&peer)
        {
            state.open.retain(|&open| open != id);
        }
    }

    /// Forgets a connection that has ended. If it was the dial of a seed and brought no accepted greeting,
    /// `answer` is reported as its outcome.
    fn forget_connection(&mut self, now: Instant, id: ConnectionId, answer: SeedAnswer) {
        let Some(connection) = self.connections.remove(&id) else {
            return;
        };
        let accepted_remote = connection.greeting.and(connection.remote);
        match (accepted_remote, connection.purpose) {
            (Some((peer, _)), _) => {
                let state = self.by_id.entry(peer).or_default();
                if state.open.last() == Some(&id) {
                    self.events.push(Event::ConnectionChanged(peer));
                }
                state.open.retain(|&open| open != id);
            }
            (None, DialPurpose::Peer(peer)) => {
                let state = self.by_id.entry(peer).or_default();
                state.pending_dials -= 1;
                if state.pending_dials == 0 {
                    state.backlog.clear();
                    state.next_dial = state.next_dial.min(Some(now + RETRY_AFTER));
                }
            }
            (None, DialPurpose::Seed(index)) => self.events.push(Event::Seed(index, answer)),
            (None, DialPurpose::Identify | DialPurpose::Incoming) => {}
        }
    }
}
