//! Finding an agent that answers, among several sockets.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};

use super::Error;
use super::connection::{Connection, Unreached};
use crate::message::LEADER_TIMEOUT;

/// How long an agent may take to greet before the next is tried as well. The socket of a stopped
/// agent still accepts connections.
const STAGGER: Duration = Duration::from_millis(250);
/// The longest pause between two tries of one socket.
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What to do when no socket has an agent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Absence {
    Fail,
    /// Keep trying for [`LEADER_TIMEOUT`].
    Wait,
}

/// Tries the sockets from index `first` on, and gives the first to greet, with its index.
pub(super) async fn dial(
    sockets: Arc<[PathBuf]>,
    first: usize,
    absence: Absence,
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
            Ok(Some((_, Err(Unreached::Rejected(error))))) => failure = Some(error),
            Ok(Some((index, Err(Unreached::Absent(cause))))) => {
                let is_busy = cause.kind() == ErrorKind::WouldBlock;
                if is_busy || absence == Absence::Wait {
                    // Brisk at first, so that an agent that is just starting costs no delay.
                    attempts.push(attempt(
                        index,
                        (waited / 8).clamp(Duration::from_millis(1), MAX_RETRY_PAUSE),
                    ));
                } else {
                    let socket = sockets[index].clone();
                    failure.get_or_insert(Error::NoAgent {
                        socket,
                        others: count - 1,
                        cause,
                    });
                }
            }
            Ok(None) => break,
            Err(_) => {}
        }
        // Time beyond the timeout was a pause of the client itself.
        waited += began.elapsed().min(STAGGER);
    }
    let silence = || Error::Silence {
        socket: sockets[0].clone(),
        others: count - 1,
    };
    Err(failure
        .filter(|_| attempts.is_empty())
        .unwrap_or_else(silence))
}
