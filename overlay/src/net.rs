//! The interface between an agent's protocols (the overlay and the links to other instances) and the network.
//! The QUIC transport implements it, and so does the simulator.
//!
//! A connection is reported only once the other end has proved that it has the cluster key, or a [`LinkKey`]
//! if it belongs to another instance. Within one connection, control frames arrive in order, and so do bulk
//! frames. Datagrams may be reordered.

use std::fmt;
use std::net::SocketAddr;

use bytes::Bytes;

use crate::PeerId;

/// Names one connection of this agent. An id is not reused until the agent restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ConnectionId {
    /// This agent dialled, and the protocols chose the number.
    Outgoing(u64),
    /// The other end dialled, and the network chose the number.
    Incoming(u64),
    /// Like `Outgoing`, but for a link to another instance.
    ToLink(u64),
    /// Like `Incoming`, but for a link from another instance.
    FromLink(u64),
}

impl ConnectionId {
    /// Whether the other end belongs to another instance, so that its frames must never reach the overlay.
    pub fn is_link(self) -> bool {
        matches!(self, Self::ToLink(_) | Self::FromLink(_))
    }
}

/// A secret that takes the place of the cluster key between two instances.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkKey(pub [u8; 32]);

impl fmt::Debug for LinkKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LinkKey")
    }
}

/// Something to dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// An IP address and port.
    Socket(SocketAddr),
    /// A host name and port, resolved at every dial.
    Named(String, u16),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(address) => address.fmt(f),
            Self::Named(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

/// How a frame travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Channel {
    /// Reliable, and sent ahead of bulk frames. If more than [`MAX_QUEUED_BYTES`] would wait, the connection
    /// closes.
    Control,
    /// Sent at a lower priority than control frames. If more than [`MAX_QUEUED_BYTES`] would wait, the frame
    /// is dropped.
    Bulk,
    /// One unreliable packet of at most [`MAX_DATAGRAM_BYTES`].
    Datagram,
}

/// How much may wait to be sent on one channel of one connection.
pub const MAX_QUEUED_BYTES: usize = 8 << 20;
/// The longest frame on [`Channel::Datagram`].
pub const MAX_DATAGRAM_BYTES: usize = 1100;
/// How many incoming handshakes may be under way. More are refused, unless this agent has recently dialled
/// their address itself. That lets founders and voters through when all nodes boot at once.
pub const MAX_HANDSHAKES: usize = 64;
/// A dial that has not completed in this time fails.
pub const DIAL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

/// What the protocols want done.
#[derive(Debug)]
pub enum Command {
    /// Dials an agent that has this instance's cluster key. Answered by one [`Event::Connected`] or
    /// [`Event::Closed`].
    Dial(ConnectionId, Address),
    /// Dials an agent of another instance. Answered by one [`Event::LinkConnected`] or [`Event::Closed`].
    DialLink(ConnectionId, SocketAddr, LinkKey),
    /// From now on, other instances may connect with these keys and no others.
    ExpectLinks(Vec<LinkKey>),
    /// Closes all connections with other instances, and accepts no new ones. No event follows.
    DropLinks,
    /// Sends a frame. Ignored if the connection is not open.
    Send(ConnectionId, Channel, Bytes),
    /// Gives queued control frames a moment to leave, then closes. No event follows.
    Close(ConnectionId),
}

/// What the network reports.
#[derive(Debug)]
pub enum Event {
    /// Both ends have proved the cluster key. The peer may be this agent itself.
    Connected {
        /// The new connection.
        connection: ConnectionId,
        /// Who is at the other end.
        peer: PeerId,
        /// The address that the peer's packets come from, which is also where it listens.
        address: SocketAddr,
    },
    /// A connection with another instance's agent at this address is open. Both ends have proved this key.
    LinkConnected(ConnectionId, SocketAddr, LinkKey),
    /// A frame has arrived, on any channel.
    Frame(ConnectionId, Bytes),
    /// A dial failed, or an open connection ended.
    Closed(ConnectionId, CloseCause),
}

impl Event {
    /// The connection that this event is about.
    pub fn connection(&self) -> ConnectionId {
        match *self {
            Self::Connected { connection: id, .. }
            | Self::LinkConnected(id, ..)
            | Self::Frame(id, _)
            | Self::Closed(id, _) => id,
        }
    }
}

/// Why a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CloseCause {
    /// The other end has a different cluster key, or does not expect the [`LinkKey`].
    WrongKey,
    /// Any other cause, as text for a log message.
    Other(String),
}
