//! Finding an agent that answers, among several sockets.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};

use super::Error;
use super::connection::{ConnectError, Connection};
use crate::message::LEADER_TIMEOUT;

/// How long an agent may take to send its greeting before the next socket is tried as well. The socket of a
/// suspended agent still accepts connections.
const STAGGER: Duration = Duration::from_millis(250);
/// The longest pause between two tries of one socket.
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What to do when no socket has an agent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfNoAgent {
    Fail,
    /// Keep trying for [`LEADER_TIMEOUT`].
    Wait,
}

/// Tries the sockets in turn, starting at index `first`. Returns the first connection on which an agent sends
/// its greeting, with the index of its socket.
pub(super) async fn dial(
    sockets: Arc<[PathBuf]>,
    first: usize,
    if_no_agent: IfNoAgent,
) -> Result<(usize, Connection), Error> {
    let count = sockets.len();
    let attempt = async |index: usize, pause: Duration| {
        if !pause.is_zero() {
            sleep(pause).await;
        }
        (index, Connection::open(&sockets[index]).await)
    };
    let mut untried = (first..first + count).map(|index| index % count);
    let mut attempts = FuturesUnordered::new();
    let mut failure = None;
    let mut waited = Duration::ZERO;
    while waited < LEADER_TIMEOUT {
        attempts.extend(untried.next().map(|index| attempt(index, Duration::ZERO)));
        let began = Instant::now();
        match timeout(STAGGER, attempts.next()).await {
            Ok(Some((index, Ok(connection)))) => return Ok((index, connection)),
            Ok(Some((_, Err(ConnectError::Rejected(error))))) => failure = Some(error),
            Ok(Some((index, Err(ConnectError::Absent(cause))))) => {
                let is_busy = cause.kind() == ErrorKind::WouldBlock;
                if is_busy || if_no_agent == IfNoAgent::Wait {
                    // Retry quickly at first, so that an agent that is just starting causes little delay.
                    let pause = (waited / 8).clamp(Duration::from_millis(1), MAX_RETRY_PAUSE);
                    attempts.push(attempt(index, pause));
                } else {
                    failure.get_or_insert(Error::NoAgent {
                        socket: sockets[index].clone(),
                        others: count - 1,
                        cause,
                    });
                }
            }
            Ok(None) => break,
            Err(_) => {}
        }
        // Any time beyond `STAGGER` was a pause of the client itself, and does not count.
        waited += began.elapsed().min(STAGGER);
    }
    Err(match failure {
        Some(error) if attempts.is_empty() => error,
        _ => Error::Silence {
            socket: sockets[0].clone(),
            others: count - 1,
        },
    })
}
