//! Admits incoming connections, a bounded number of handshakes at a time.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use banyan_overlay::net::{CloseCause, ConnectionId, DIAL_TIMEOUT, LinkKey, MAX_HANDSHAKES};
use quinn::Incoming;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::{Context, canonical, connection, handshake};

/// Addresses that this agent has recently dialled have priority: together they may have this many incoming
/// handshakes beyond `MAX_HANDSHAKES`. This is also how many such addresses are remembered.
const MAX_PRIORITY_HANDSHAKES: usize = 64;
/// How long an address keeps its priority after this agent has dialled it.
const PRIORITY_PERIOD: Duration = Duration::from_secs(10);
/// The least time between two warnings of a wrong key.
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// Decides which incoming connections may start a handshake. Also holds the link keys with which other
/// instances may connect.
pub(crate) struct HandshakeLimiter {
    general_permits: Arc<Semaphore>,
    priority_permits: Arc<Semaphore>,
    dialled: Mutex<VecDeque<(SocketAddr, Instant)>>,
    last_warning: Mutex<Option<Instant>>,
    link_keys: Mutex<Vec<LinkKey>>,
}

impl HandshakeLimiter {
    pub fn new() -> Self {
        Self {
            general_permits: Arc::new(Semaphore::new(MAX_HANDSHAKES)),
            priority_permits: Arc::new(Semaphore::new(MAX_PRIORITY_HANDSHAKES)),
            dialled: Mutex::default(),
            last_warning: Mutex::default(),
            link_keys: Mutex::default(),
        }
    }

    /// Records that this agent dials `address`, which gives priority to handshakes from there.
    pub fn record_dial(&self, address: SocketAddr) {
        let mut dialled = lock(&self.dialled);
        dialled.retain(|(known, _)| *known != address);
        dialled.truncate(MAX_PRIORITY_HANDSHAKES - 1);
        dialled.push_front((address, Instant::now()));
    }

    pub fn set_link_keys(&self, keys: Vec<LinkKey>) {
        *lock(&self.link_keys) = keys;
    }

    fn admit(&self, address: SocketAddr) -> Option<OwnedSemaphorePermit> {
        let acquire = |permits: &Arc<Semaphore>| permits.clone().try_acquire_owned().ok();
        acquire(&self.general_permits).or_else(|| {
            let dialled = lock(&self.dialled);
            let (_, dialled_at) = dialled.iter().find(|(known, _)| *known == address)?;
            if dialled_at.elapsed() >= PRIORITY_PERIOD {
                return None;
            }
            acquire(&self.priority_permits)
        })
    }

    fn warn_of_wrong_key(&self, address: SocketAddr) {
        let mut warned = lock(&self.last_warning);
        if warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            tracing::warn!("refused {address}, which has a different cluster key");
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) async fn listen(context: Arc<Context>) {
    for number in 0.. {
        let Some(incoming) = context.endpoint.accept().await else {
            return;
        };
        match context.limiter.admit(canonical(incoming.remote_address())) {
            Some(permit) => {
                tokio::spawn(accept_connection(context.clone(), number, incoming, permit));
            }
            None => incoming.refuse(),
        }
    }
}

async fn accept_connection(
    context: Arc<Context>,
    number: u64,
    incoming: Incoming,
    permit: OwnedSemaphorePermit,
) {
    let address = canonical(incoming.remote_address());
    let link_keys = || lock(&context.limiter.link_keys).clone();
    let attempt = handshake::accept(incoming, &context.key, link_keys);
    let outcome = timeout(DIAL_TIMEOUT, attempt).await;
    drop(permit);
    match outcome {
        Ok(Ok(authenticated)) => {
            let id = match authenticated.link_key {
                Some(_) => ConnectionId::FromLink(number),
                None => ConnectionId::Incoming(number),
            };
            connection::serve(id, authenticated, &context.reports).await
        }
        Ok(Err(CloseCause::WrongKey)) => context.limiter.warn_of_wrong_key(address),
        Ok(Err(CloseCause::Other(reason))) => {
            tracing::debug!("handshake with {address} failed: {reason}")
        }
        Err(_) => tracing::debug!("handshake with {address} timed out"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_limiter_admits_only_addresses_that_were_dialled() {
        let [stranger, voter] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let limiter = HandshakeLimiter::new();
        limiter.record_dial(voter);
        let mut storm: Vec<_> = std::iter::from_fn(|| limiter.admit(stranger)).collect();
        assert_eq!(storm.len(), MAX_HANDSHAKES);
        let voters: Vec<_> = std::iter::from_fn(|| limiter.admit(voter)).collect();
        assert_eq!(voters.len(), MAX_PRIORITY_HANDSHAKES);
        storm.pop();
        assert!(limiter.admit(stranger).is_some());
    }
}
