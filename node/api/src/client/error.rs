//! The errors of a [`Client`](super::Client).

use std::io;
use std::path::PathBuf;

use crate::message::{self, LEADER_TIMEOUT, MAX_CALL_BYTES, MAX_OPEN_PINS, PROTOCOL};

/// Why a call failed. It displays as one sentence, which may quote users' text.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The instance answered with an error.
    #[error(transparent)]
    Instance(#[from] message::Error),
    /// Nothing listens at any of the sockets.
    #[error(
        "no agent answers at {}{}: {cause}; start one, or name its socket with --socket or BANYAN_SOCKET",
        .socket.display(),
        or_others(*.others)
    )]
    NoAgent {
        /// The first socket tried.
        socket: PathBuf,
        /// How many more were tried.
        others: usize,
        /// The error from connecting to `socket`.
        cause: io::Error,
    },
    /// No agent sent a greeting within [`LEADER_TIMEOUT`].
    #[error(
        "no agent has answered at {}{} for {} s; check that one is running",
        .socket.display(),
        or_others(*.others),
        LEADER_TIMEOUT.as_secs()
    )]
    Silence {
        /// The first socket tried.
        socket: PathBuf,
        /// How many more were tried.
        others: usize,
    },
    /// The agent does not serve this client, for the reason given.
    #[error("{0}")]
    NotServed(String),
    /// The agent is of an incompatible release.
    #[error(
        "the agent on {node} speaks protocol {protocol} and this client {PROTOCOL}; use the agent's release of banyan"
    )]
    Protocol {
        /// The name of the agent's node.
        node: String,
        /// The agent's protocol version.
        protocol: u32,
    },
    /// On many connections in a row, the agent sent its greeting and then closed without any other frame.
    #[error("the agent keeps closing the connection without an answer; see its log")]
    HungUp,
    /// The encoded request is longer than `MAX_CALL_BYTES`. The field is its length.
    #[error(
        "the request takes {0} bytes, but the limit is {MAX_CALL_BYTES}; shorten its arguments or environment"
    )]
    TooLarge(usize),
    /// The request exceeds a limit of the key-value store, and was not sent.
    #[error(transparent)]
    Limit(#[from] banyan_store::Refusal),
    /// The client already has [`MAX_OPEN_PINS`] open pins.
    #[error("a client has at most {MAX_OPEN_PINS} large values on their way at once")]
    TooManyPins,
    /// A reply was awaited with no call outstanding.
    #[error("no request is waiting for an answer")]
    NoCall,
    /// The response is not of the kind that the request calls for.
    #[error("the agent's answer does not fit the request; use the agent's release of banyan")]
    Unexpected,
    /// The system gave no random bytes for a call's id.
    #[error("cannot get random bytes from the system: {0}")]
    Random(#[from] getrandom::Error),
}

impl Error {
    /// The kind of the instance's error, if the instance answered.
    pub fn kind(&self) -> Option<message::ErrorKind> {
        match self {
            Self::Instance(error) => Some(error.kind),
            _ => None,
        }
    }
}

fn or_others(count: usize) -> String {
    match count {
        0 => String::new(),
        1 => " or the other socket".to_owned(),
        _ => format!(" or the {count} other sockets"),
    }
}
