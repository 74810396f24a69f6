//! The real network: [`net`](banyan_overlay::net) over QUIC on one UDP port, with libp2p's TLS handshake.

mod connection;
mod credentials;
mod endpoint;
pub mod framed;
mod handshake;
mod listener;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use banyan_overlay::net::{Address, Command, ConnectionId, DIAL_TIMEOUT, Event, LinkKey};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use self::connection::Channels;
pub use self::credentials::{ClusterKey, Identity};

/// Past this many unread events, connections stop reading and QUIC's flow control slows the peers that send
/// on them.
const MAX_UNREAD_EVENTS: usize = 256;
/// How long [`Transport::close`] waits for peers to take the last control frames.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);
/// How long to wait for the closing packets to leave. Peers do not acknowledge them, so the time is fixed.
const CLOSE_FLUSH_TIME: Duration = Duration::from_millis(1);

/// An agent's UDP port and its connections. Give it commands with [`Self::handle`], and take its events
/// from [`Self::next`] or [`Self::try_next`]. It works only within a tokio runtime.
pub struct Transport {
    context: Arc<Context>,
    reports: mpsc::Receiver<ConnectionReport>,
    connections: BTreeMap<ConnectionId, ConnectionState>,
    _listener: AbortOnDrop,
}

/// What the tokio tasks of a transport share.
struct Context {
    endpoint: quinn::Endpoint,
    local_address: SocketAddr,
    key: ClusterKey,
    limiter: listener::HandshakeLimiter,
    reports: Reports,
}

type Reports = mpsc::Sender<ConnectionReport>;

enum ConnectionState {
    Dialling { _handshake: AbortOnDrop },
    Open(Channels),
}

/// What the task that serves a connection sends to the [`Transport`].
enum ConnectionReport {
    Connected(Event, Channels),
    Event(Event),
}

/// A handle that aborts its tokio task when it is dropped.
struct AbortOnDrop(AbortHandle);

impl AbortOnDrop {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Transport {
    /// Listens on `socket`, and dials from it.
    pub fn new(socket: UdpSocket, identity: &Identity, key: ClusterKey) -> io::Result<Self> {
        let (sender, reports) = mpsc::channel(MAX_UNREAD_EVENTS);
        let context = Arc::new(Context {
            local_address: socket.local_addr()?,
            endpoint: endpoint::open(socket, identity)?,
            key,
            limiter: listener::HandshakeLimiter::new(),
            reports: sender,
        });
        let _listener = AbortOnDrop::spawn(listener::listen(context.clone()));
        Ok(Self {
            context,
            reports,
            connections: BTreeMap::new(),
            _listener,
        })
    }

    /// The bound address.
    pub fn address(&self) -> SocketAddr {
        self.context.local_address
    }

    /// Carries out a command, without waiting. Frames that are sent without an `await` between them can share
    /// packets.
    pub fn handle(&mut self, command: Command) {
        match command {
            Command::Dial(id, address) => self.dial(id, address, None),
            Command::DialLink(id, address, key) => {
                self.dial(id, Address::Socket(address), Some(key))
            }
            Command::ExpectLinks(keys) => self.context.limiter.set_link_keys(keys),
            Command::DropLinks => {
                self.context.limiter.set_link_keys(Vec::new());
                self.connections.retain(|id, _| !id.is_link());
            }
            Command::Send(id, channel, frame) => {
                if let Some(ConnectionState::Open(channels)) = self.connections.get(&id) {
                    channels.send(channel, frame);
                }
            }
            Command::Close(id) => _ = self.connections.remove(&id),
        }
    }

    fn dial(&mut self, id: ConnectionId, address: Address, link_key: Option<LinkKey>) {
        let _handshake = AbortOnDrop::spawn(dial(self.context.clone(), id, address, link_key));
        self.connections
            .insert(id, ConnectionState::Dialling { _handshake });
    }

    /// Waits for the next event. Cancelling the future loses no event.
    pub async fn next(&mut self) -> Event {
        loop {
            let received = self.reports.recv().await;
            let report = received.expect("the context holds a sender");
            if let Some(event) = self.handle_report(report) {
                return event;
            }
        }
    }

    /// An event, if one is ready.
    pub fn try_next(&mut self) -> Option<Event> {
        loop {
            let report = self.reports.try_recv().ok()?;
            if let Some(event) = self.handle_report(report) {
                return Some(event);
            }
        }
    }

    /// Keeps track of the connections, and drops the events of those that were told to close.
    fn handle_report(&mut self, report: ConnectionReport) -> Option<Event> {
        match report {
            ConnectionReport::Connected(event, channels) => {
                let id = event.connection();
                let is_dialled = matches!(id, ConnectionId::Outgoing(_) | ConnectionId::ToLink(_));
                if is_dialled && !self.connections.contains_key(&id) {
                    return None;
                }
                self.connections.insert(id, ConnectionState::Open(channels));
                Some(event)
            }
            ConnectionReport::Event(event @ Event::Closed(id, _)) => {
                self.connections.remove(&id).map(|_| event)
            }
            ConnectionReport::Event(event @ Event::Frame(id, _)) => {
                self.connections.contains_key(&id).then_some(event)
            }
            ConnectionReport::Event(event) => Some(event),
        }
    }

    /// Gives queued control frames a moment to leave, and then closes every connection.
    pub async fn close(mut self) {
        let endpoint = self.context.endpoint.clone();
        drop((self.context, self.connections, self._listener));
        // The channel closes when the last connection's task has ended.
        let tasks_ended = async { while self.reports.recv().await.is_some() {} };
        let _ = timeout(CLOSE_TIMEOUT, tasks_ended).await;
        endpoint.close(connection::NORMAL_CLOSE, b"");
        let _ = timeout(CLOSE_FLUSH_TIME, endpoint.wait_idle()).await;
    }
}

async fn dial(
    context: Arc<Context>,
    id: ConnectionId,
    address: Address,
    link_key: Option<LinkKey>,
) {
    let attempt = async {
        let address = canonical(handshake::resolve(address, context.local_address).await?);
        context.limiter.record_dial(address);
        handshake::dial(&context.endpoint, &context.key, link_key, address).await
    };
    let outcome = timeout(DIAL_TIMEOUT, attempt).await;
    match outcome.unwrap_or_else(|_| Err(handshake::other_cause("no answer"))) {
        // The connection gets a task of its own. `Command::Close` aborts the dialling task, and the last
        // frames must still be sent after that.
        Ok(authenticated) => {
            let serve = async move { connection::serve(id, authenticated, &context.reports).await };
            tokio::spawn(serve);
        }
        Err(cause) => {
            let closed = ConnectionReport::Event(Event::Closed(id, cause));
            let _ = context.reports.send(closed).await;
        }
    }
}

/// Turns an IPv4-mapped IPv6 address into plain IPv4. An IPv6 socket reports IPv4 peers in the mapped form,
/// which an agent with an IPv4 socket could not dial.
fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}
