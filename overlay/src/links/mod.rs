//! Connections on demand, dialled afresh past silence and closed when unused.

mod greeting;
mod rivals;
mod slack;
#[cfg(test)]
mod tests;
mod twins;

use std::collections::{BTreeMap, VecDeque};
use std::marker::PhantomData;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::net::{self, Address, Cause, Command, ConnectionId, Lane};
use crate::{Contact, Generation, InstanceId, Origin, PeerId, Rank, Roster, frame};
pub use greeting::{Greeting, PROTOCOLS};
pub use rivals::Rival;
use rivals::Rivals;
use slack::Slack;
pub use twins::Twin;
use twins::{Doubts, Reception};

/// While a peer owes an answer it is dialled afresh this often, as QUIC may be backing off.
const REDIAL_AFTER: Duration = Duration::from_secs(1);
/// A connection seems sound while no answer is this late. It is well under a beat, so that what
/// went unanswered on one beat shows on the next.
const SOUND_WITHIN: Duration = Duration::from_millis(500);
/// The pause after a dial that failed at once.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// An unused connection closes. Mesh neighbours talk every three beats, and so keep theirs.
const IDLE_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_CONNECTIONS_PER_PEER: usize = 3;
/// How many frames wait for a dial. The oldest give way.
const MAX_BACKLOG_FRAMES: usize = 16;
/// How often a refusal is logged.
const WARN_EVERY: Duration = Duration::from_secs(10);

/// A message between two agents.
pub trait Wire: Serialize + DeserializeOwned {
    /// How it travels.
    fn lane(&self) -> Lane;
    /// Whether silence after it means that the connection may be stuck.
    fn expects_answer(&self) -> bool;
}

#[derive(Serialize, Deserialize)]
enum Frame<M> {
    Hello {
        greeting: Box<Greeting>,
        you: SocketAddr,
        /// Why the sender is about to close the connection.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        twin: Option<Twin>,
        /// How long the sender has run, if the receiver has the same identity.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        age: Option<Duration>,
    },
    Message(M),
}

/// The fields of [`Frame::Hello`].
struct Hello {
    greeting: Greeting,
    you: SocketAddr,
    twin: Option<Twin>,
    age: Option<Duration>,
}

impl Hello {
    fn encode(self) -> Bytes {
        frame::encode(&Frame::<()>::Hello {
            greeting: Box::new(self.greeting),
            you: self.you,
            twin: self.twin,
            age: self.age,
        })
    }

    fn on(self, id: ConnectionId) -> Command {
        Command::Send(id, Lane::Control, self.encode())
    }
}

/// What came of dialling a seed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeedAnswer {
    /// Another agent, which will talk to this one.
    Peer(Contact),
    /// This very agent.
    Myself,
    /// An agent with another cluster key.
    WrongKey,
    /// Nobody, or an agent of another instance, generation or protocol.
    Nobody,
}

pub enum Event<M> {
    Message(Contact, M),
    /// The connection to this peer has changed, and messages may have been lost.
    Disturbed(PeerId),
    Seed(usize, SeedAnswer),
    Rival(Box<Rival>),
    Twin(Twin),
}

#[derive(Clone, Copy)]
enum Purpose {
    Peer(PeerId),
    Seed(usize),
    /// To see who listens at an address.
    Visit,
    Incoming,
}

struct Connection {
    purpose: Purpose,
    remote: Option<(PeerId, SocketAddr)>,
    greeting: Option<Greeting>,
    used: Instant,
}

#[derive(Default)]
struct Link {
    boot: u64,
    /// Greeted connections. The newest, which is last, carries what is sent.
    open: Vec<ConnectionId>,
    dials: usize,
    next_dial: Option<Instant>,
    unanswered_since: Option<Instant>,
    backlog: VecDeque<(Lane, Bytes)>,
}

/// Sends messages to peers, over connections that it opens and closes by itself.
pub struct Links<M> {
    peer: PeerId,
    greeting: Greeting,
    started: Instant,
    listen: SocketAddr,
    /// Where others say that this agent is, which matters if it listens on every address.
    observed: Option<SocketAddr>,
    connections: BTreeMap<ConnectionId, Connection>,
    links: BTreeMap<PeerId, Link>,
    rivals: Rivals,
    doubts: Doubts,
    dialled: u64,
    slack: Slack,
    next_warning: Option<Instant>,
    commands: VecDeque<Command>,
    message: PhantomData<M>,
}

impl<M: Wire> Links<M> {
    pub fn new(now: Instant, peer: PeerId, listen: SocketAddr, greeting: Greeting) -> Self {
        Self {
            peer,
            greeting,
            started: now,
            listen,
            observed: None,
            connections: BTreeMap::new(),
            links: BTreeMap::new(),
            rivals: Rivals::default(),
            doubts: Doubts::default(),
            dialled: 0,
            slack: Slack::default(),
            next_warning: None,
            commands: VecDeque::new(),
            message: PhantomData,
        }
    }

    /// Where others can reach this agent, as far as it knows.
    pub fn contact(&self) -> Contact {
        let address = match self.observed {
            _ if !self.listen.ip().is_unspecified() => self.listen,
            Some(observed) => observed,
            None => (Ipv4Addr::LOCALHOST, self.listen.port()).into(),
        };
        Contact {
            peer: self.peer,
            boot: self.greeting.boot,
            address,
        }
    }

    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// What to add to any wait for a peer. It falls only on a beat.
    pub fn slack(&self) -> Duration {
        self.slack.get()
    }

    pub fn greeting(&self) -> &Greeting {
        &self.greeting
    }

    pub fn set_rank(&mut self, rank: Option<Rank>) {
        self.greeting.rank = rank;
    }

    pub fn set_origin(&mut self, origin: Option<Origin>) {
        self.greeting.origin = origin;
    }

    /// Greets every peer again. Those of another instance or generation then close.
    pub fn belong_to(
        &mut self,
        instance: InstanceId,
        generation: Generation,
        abandoned: Option<Generation>,
    ) {
        self.greeting.instance = Some(instance);
        self.greeting.generation = generation;
        self.greeting.abandoned = abandoned;
        self.rivals = Rivals::default();
        for (&id, connection) in &self.connections {
            if let Some((_, you)) = connection.remote {
                self.commands.push_back(self.hello(you).on(id));
            }
        }
    }

    pub fn send(&mut self, now: Instant, to: Contact, message: &M) {
        if to.peer == self.peer {
            return;
        }
        self.outlive(to.peer, to.boot);
        let redial_after = REDIAL_AFTER + self.slack();
        let link = self.links.entry(to.peer).or_default();
        let (lane, bytes) = (message.lane(), frame::encode(&Frame::Message(message)));
        if message.expects_answer() {
            link.unanswered_since.get_or_insert(now);
        }
        if let Some(&id) = link.open.last() {
            self.connections
                .entry(id)
                .and_modify(|connection| connection.used = now);
            self.commands.push_back(Command::Send(id, lane, bytes));
        } else {
            if link.backlog.len() == MAX_BACKLOG_FRAMES {
                link.backlog.pop_front();
            }
            link.backlog.push_back((lane, bytes));
        }
        let silent = link
            .unanswered_since
            .is_some_and(|since| now >= since + redial_after);
        if (link.open.is_empty() || silent) && link.next_dial.is_none_or(|at| now >= at) {
            link.dials += 1;
            link.next_dial = Some(now + redial_after);
            self.dial(now, Purpose::Peer(to.peer), Address::Socket(to.address));
        }
    }

    /// Answered by one [`Event::Seed`].
    pub fn dial_seed(&mut self, now: Instant, index: usize, address: Address) {
        self.dial(now, Purpose::Seed(index), address);
    }

    /// Whether a message to `peer` would leave at once, on a connection that seems sound.
    pub fn is_connected(&self, now: Instant, peer: PeerId) -> bool {
        self.links.get(&peer).is_some_and(|link| {
            !link.open.is_empty()
                && link
                    .unanswered_since
                    .is_none_or(|since| now < since + SOUND_WITHIN + self.slack.get())
        })
    }

    pub fn hang_up(&mut self, peer: PeerId) {
        for id in self
            .links
            .get(&peer)
            .map(|link| link.open.clone())
            .unwrap_or_default()
        {
            self.close(id);
        }
    }

    pub fn handle_event(
        &mut self,
        now: Instant,
        event: net::Event,
        roster: &Roster,
        events: &mut Vec<Event<M>>,
    ) {
        match event {
            net::Event::Connected {
                connection,
                peer,
                address,
            } => {
                self.handle_connected(now, connection, peer, address, events);
            }
            net::Event::KinConnected(id, ..) => self.commands.push_back(Command::Close(id)),
            net::Event::Frame(id, bytes) => match frame::decode(&bytes) {
                Ok(Frame::Hello {
                    greeting,
                    you,
                    twin,
                    age,
                }) => {
                    let hello = Hello {
                        greeting: *greeting,
                        you,
                        twin,
                        age,
                    };
                    self.handle_hello(now, id, hello, roster, events)
                }
                Ok(Frame::Message(message)) => events.extend(self.handle_message(now, id, message)),
                Err(error) => self.refuse(
                    now,
                    id,
                    &format!("it sent a malformed frame: {error}"),
                    events,
                ),
            },
            net::Event::Closed(id, cause) => {
                debug!(?id, ?cause, "a connection has closed");
                let answer = if cause == Cause::WrongKey {
                    SeedAnswer::WrongKey
                } else {
                    SeedAnswer::Nobody
                };
                self.lose(now, id, answer, events);
            }
        }
    }

    /// Closes what has fallen out of use.
    pub fn handle_beat(&mut self, now: Instant, events: &mut Vec<Event<M>>) {
        self.slack.handle_beat();
        self.rivals.handle_beat(now);
        self.doubts.handle_beat(now);
        let idle = self
            .connections
            .iter()
            .filter(|(_, connection)| now >= connection.used + IDLE_TIMEOUT);
        for id in idle.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.commands.push_back(Command::Close(id));
            self.lose(now, id, SeedAnswer::Nobody, events);
        }
        self.links
            .retain(|_, link| !link.open.is_empty() || link.dials > 0);
    }

    pub fn poll_command(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }

    fn hello(&self, you: SocketAddr) -> Hello {
        Hello {
            greeting: self.greeting.clone(),
            you,
            twin: None,
            age: None,
        }
    }

    fn dial(&mut self, now: Instant, purpose: Purpose, address: Address) {
        self.dialled += 1;
        let id = ConnectionId::Outgoing(self.dialled);
        self.connections.insert(
            id,
            Connection {
                purpose,
                remote: None,
                greeting: None,
                used: now,
            },
        );
        self.commands.push_back(Command::Dial(id, address));
    }

    fn handle_connected(
        &mut self,
        now: Instant,
        id: ConnectionId,
        peer: PeerId,
        address: SocketAddr,
        events: &mut Vec<Event<M>>,
    ) {
        if let ConnectionId::Incoming(_) = id {
            let connection = Connection {
                purpose: Purpose::Incoming,
                remote: None,
                greeting: None,
                used: now,
            };
            self.connections.insert(id, connection);
        }
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if matches!(connection.purpose, Purpose::Peer(wanted) if wanted != peer) {
            self.commands.push_back(Command::Close(id));
            return self.lose(now, id, SeedAnswer::Nobody, events);
        }
        connection.remote = Some((peer, address));
        let age = (peer == self.peer).then(|| now - self.started);
        self.commands.push_back(
            Hello {
                age,
                ..self.hello(address)
            }
            .on(id),
        );
    }

    fn handle_hello(
        &mut self,
        now: Instant,
        id: ConnectionId,
        Hello {
            greeting,
            you,
            twin,
            age,
        }: Hello,
        roster: &Roster,
        events: &mut Vec<Event<M>>,
    ) {
        let Some((peer, address)) = self.connections.get(&id).and_then(|c| c.remote) else {
            return;
        };
        // A recovered copy has the identity of a live voter, so it must not touch that one's link.
        if let Some(objection) = self.greeting.objection_to(&greeting) {
            if self.greeting.is_rival_of(&greeting) {
                let rival = Rival { address, greeting };
                self.rivals.meet(now, rival.clone());
                events.push(Event::Rival(Box::new(rival)));
            }
            return self.refuse(now, id, &objection, events);
        }
        self.rivals.forget(address);
        if peer == self.peer {
            return self.meet_own_identity(now, id, (greeting, address), age, events);
        }
        events.extend(twin.map(Event::Twin));
        match self.receive(now, id, (peer, address), &greeting, roster) {
            Reception::Accept => {}
            Reception::Refuse => {
                self.commands.push_back(Command::Close(id));
                return self.lose(now, id, SeedAnswer::Nobody, events);
            }
            Reception::Expose(twin) => {
                let why = format!(
                    "{:?} runs on a copy of the state directory of {}",
                    greeting.name, twin.name
                );
                self.commands.push_back(
                    Hello {
                        twin: Some(twin),
                        ..self.hello(address)
                    }
                    .on(id),
                );
                return self.refuse(now, id, &why, events);
            }
        }
        if self
            .observed
            .is_none_or(|observed| observed.ip().is_loopback() && !you.ip().is_loopback())
        {
            self.observed = Some(you);
        }
        let contact = Contact {
            peer,
            boot: greeting.boot,
            address,
        };
        self.outlive(peer, contact.boot);
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        connection.used = now;
        if connection.greeting.replace(greeting).is_some() {
            return;
        }
        let link = self.links.entry(peer).or_default();
        match connection.purpose {
            Purpose::Peer(_) => link.dials -= 1,
            Purpose::Seed(index) => events.push(Event::Seed(index, SeedAnswer::Peer(contact))),
            Purpose::Visit | Purpose::Incoming => {}
        }
        if let Some(took) = link.unanswered_since.take().map(|since| now - since) {
            if took >= REDIAL_AFTER {
                events.push(Event::Disturbed(peer));
            }
            self.slack.handle_answer(peer, took);
        }
        link.next_dial = None;
        link.open.push(id);
        self.commands.extend(
            link.backlog
                .drain(..)
                .map(|(lane, bytes)| Command::Send(id, lane, bytes)),
        );
        if link.open.len() > MAX_CONNECTIONS_PER_PEER {
            let oldest = link.open[0];
            self.close(oldest);
        }
    }

    fn handle_message(&mut self, now: Instant, id: ConnectionId, message: M) -> Option<Event<M>> {
        let connection = self.connections.get_mut(&id)?;
        let ((peer, address), theirs) = (connection.remote?, connection.greeting.as_ref()?);
        connection.used = now;
        if let Some(since) = self.links.get_mut(&peer)?.unanswered_since.take() {
            self.slack.handle_answer(peer, now - since);
        }
        let ours = &self.greeting;
        let comparable = ours.instance.is_some() && theirs.instance.is_some();
        if comparable && (ours.instance, ours.generation) != (theirs.instance, theirs.generation) {
            return None;
        }
        Some(Event::Message(
            Contact {
                peer,
                boot: theirs.boot,
                address,
            },
            message,
        ))
    }

    /// Drops the connections to earlier boots of `peer`.
    fn outlive(&mut self, peer: PeerId, boot: u64) {
        let link = self.links.entry(peer).or_default();
        if boot > link.boot {
            link.boot = boot;
            link.next_dial = None;
            self.hang_up(peer);
        }
    }

    fn refuse(&mut self, now: Instant, id: ConnectionId, why: &str, events: &mut Vec<Event<M>>) {
        let Some((_, address)) = self.connections.get(&id).and_then(|c| c.remote) else {
            return;
        };
        if self.next_warning.is_none_or(|at| now >= at) {
            self.next_warning = Some(now + WARN_EVERY);
            warn!("refusing the agent at {address}: {why}");
        }
        self.commands.push_back(Command::Close(id));
        self.lose(now, id, SeedAnswer::Nobody, events);
    }

    /// Closes a greeted connection.
    fn close(&mut self, id: ConnectionId) {
        self.commands.push_back(Command::Close(id));
        let peer = self
            .connections
            .remove(&id)
            .and_then(|connection| connection.remote);
        if let Some(link) = peer.and_then(|(peer, _)| self.links.get_mut(&peer)) {
            link.open.retain(|&open| open != id);
        }
    }

    /// Forgets a connection that has ended. `answer` is for whoever dialled it as a seed.
    fn lose(
        &mut self,
        now: Instant,
        id: ConnectionId,
        answer: SeedAnswer,
        events: &mut Vec<Event<M>>,
    ) {
        let Some(connection) = self.connections.remove(&id) else {
            return;
        };
        match (
            connection.greeting.and(connection.remote),
            connection.purpose,
        ) {
            (Some((peer, _)), _) => {
                let link = self.links.entry(peer).or_default();
                if link.open.last() == Some(&id) {
                    events.push(Event::Disturbed(peer));
                }
                link.open.retain(|&open| open != id);
            }
            (None, Purpose::Peer(peer)) => {
                let link = self.links.entry(peer).or_default();
                link.dials -= 1;
                if link.dials == 0 {
                    link.backlog.clear();
                    link.next_dial = link.next_dial.min(Some(now + RETRY_AFTER));
                }
            }
            (None, Purpose::Seed(index)) => events.push(Event::Seed(index, answer)),
            (None, Purpose::Visit | Purpose::Incoming) => {}
        }
    }
}
