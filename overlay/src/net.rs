//! What the protocols ask of a network. QUIC provides it, and so does the simulator.
//!
//! A connection is reported only once the other end has proved the cluster key. Within one
//! connection and lane, frames arrive in order.

use std::fmt;
use std::net::SocketAddr;

use bytes::Bytes;

use crate::PeerId;

/// Names one connection of this agent. Never reused within a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ConnectionId {
    /// This agent dialled, and the protocols chose the number.
    Outgoing(u64),
    /// The other end dialled, and the network chose the number.
    Incoming(u64),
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
pub enum Lane {
    /// Ahead of bulk. Past [`MAX_QUEUED_BYTES`] the connection closes.
    Control,
    /// Behind control. Past [`MAX_QUEUED_BYTES`] the frame is dropped.
    Bulk,
    /// One unreliable packet of at most [`MAX_DATAGRAM_BYTES`].
    Datagram,
}

/// How much may wait to be sent on one lane of one connection.
pub const MAX_QUEUED_BYTES: usize = 8 << 20;
/// The longest frame of [`Lane::Datagram`].
pub const MAX_DATAGRAM_BYTES: usize = 1100;
/// How many incoming handshakes may be under way. More are refused, unless this agent has
/// lately dialled their address itself, which lets founders and voters through a boot storm.
pub const MAX_HANDSHAKES: usize = 64;
/// A dial that has not completed in this time fails.
pub const DIAL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

/// What the protocols want done.
#[derive(Debug)]
pub enum Command {
    /// Answered by one [`Event::Connected`] or [`Event::Closed`].
    Dial(ConnectionId, Address),
    /// Sends a frame. Ignored if the connection is not open.
    Send(ConnectionId, Lane, Bytes),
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
        /// Where its packets come from, which is where it listens.
        address: SocketAddr,
    },
    /// A frame arrived, on any lane.
    Frame(ConnectionId, Bytes),
    /// A dial failed, or an open connection ended.
    Closed(ConnectionId, Cause),
}

/// Why a connection ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The other end has a different cluster key.
    WrongKey,
    /// Anything else, in words for the log.
    Other(String),
}
