//! Agents of this instance that are in another generation. They are refused, and remembered so
//! that `doctor` can name them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Greeting, Links, Purpose, Wire};
use crate::net::Address;

/// Past this many, the longest silent gives way.
const MAX_RIVALS: usize = 8;
/// One that has not greeted this agent for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(15);

/// An agent on the other side of a recovery.
#[derive(Clone, Debug)]
pub struct Rival {
    /// Where it listens.
    pub address: SocketAddr,
    /// What it last said of itself.
    pub greeting: Greeting,
}

#[derive(Default)]
pub struct Rivals(BTreeMap<SocketAddr, (Rival, Instant)>);

impl Rivals {
    pub fn meet(&mut self, now: Instant, rival: Rival) {
        self.0.insert(rival.address, (rival, now));
        if self.0.len() > MAX_RIVALS
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, (_, met))| *met)
        {
            self.0.remove(&oldest);
        }
    }

    pub fn forget(&mut self, address: SocketAddr) {
        self.0.remove(&address);
    }

    pub fn handle_beat(&mut self, now: Instant) {
        self.0.retain(|_, (_, met)| now < *met + FORGET_AFTER);
    }
}

impl<M: Wire> Links<M> {
    pub fn rivals(&self) -> impl Iterator<Item = &Rival> {
        self.rivals.0.values().map(|(rival, _)| rival)
    }

    /// Dials each rival, to see whether it still is one.
    pub fn visit_rivals(&mut self, now: Instant) {
        for address in Vec::from_iter(self.rivals.0.keys().copied()) {
            self.dial(now, Purpose::Visit, Address::Socket(address));
        }
    }
}
