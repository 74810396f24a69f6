//! Agents of this instance that are in another generation. They are refused, and remembered so that
//! `banyan doctor` can name them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{DialPurpose, Greeting, Peers, WireMessage};
use crate::net::Address;

/// How many agents are remembered. Past that, the one whose last greeting is oldest is forgotten.
const MAX_CONFLICTING_AGENTS: usize = 8;
/// An agent is forgotten this long after its last greeting.
const FORGET_AFTER: Duration = Duration::from_secs(15);

/// An agent of this instance that is in another generation, because of a forced recovery.
#[derive(Clone, Debug)]
pub struct ConflictingAgent {
    /// The address at which the agent listens.
    pub address: SocketAddr,
    /// The agent's latest greeting.
    pub greeting: Greeting,
}

/// The conflicting agents by address, each with the time of its last greeting.
#[derive(Default)]
pub struct ConflictingAgents(BTreeMap<SocketAddr, (ConflictingAgent, Instant)>);

impl ConflictingAgents {
    pub fn record(&mut self, now: Instant, agent: ConflictingAgent) {
        self.0.insert(agent.address, (agent, now));
        if self.0.len() > MAX_CONFLICTING_AGENTS
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, (_, last_seen))| *last_seen)
        {
            self.0.remove(&oldest);
        }
    }

    pub fn forget(&mut self, address: SocketAddr) {
        self.0.remove(&address);
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.0
            .retain(|_, (_, last_seen)| now < *last_seen + FORGET_AFTER);
    }
}

impl<M: WireMessage> Peers<M> {
    pub fn conflicting_agents(&self) -> impl Iterator<Item = &ConflictingAgent> {
        self.conflicts.0.values().map(|(agent, _)| agent)
    }

    /// Dials each conflicting agent, to see whether it is still in another generation.
    pub fn redial_conflicting_agents(&mut self, now: Instant) {
        for address in Vec::from_iter(self.conflicts.0.keys().copied()) {
            self.dial(now, DialPurpose::Identify, Address::Socket(address));
        }
    }
}
