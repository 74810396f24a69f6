//! When an agent that lacks a node id or a parent sends its next join request, and to whom.

use std::time::{Duration, Instant};

use banyan_overlay::Contact;
use tracing::warn;

use crate::seeds::Seeds;

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// An agent that has a node id but has found no parent for this long asks the seeds, as the other agents'
/// addresses may have changed.
const ORPHAN_WAIT: Duration = Duration::from_secs(3);
/// How often an agent that cannot join logs a warning.
const WARN_EVERY: Duration = Duration::from_secs(10);

pub enum JoinTarget {
    Seed(usize),
    Peer(Contact),
}

/// The state of an agent's search for a node id or a parent.
pub struct JoinRetry {
    /// The targets that are left in this round. The last is asked next.
    targets: Vec<JoinTarget>,
    round_has_seed: bool,
    pub next_request_at: Instant,
    backoff: Duration,
    next_warning_at: Instant,
    /// Whether the initial wait is over. From then on, the agent also asks any peer that it comes across.
    pub has_started: bool,
}

impl JoinRetry {
    pub fn new(now: Instant, has_node_id: bool) -> Self {
        Self {
            targets: Vec::new(),
            round_has_seed: false,
            next_request_at: if has_node_id { now + ORPHAN_WAIT } else { now },
            backoff: MIN_BACKOFF,
            next_warning_at: now + WARN_EVERY,
            has_started: false,
        }
    }

    /// Whom to ask now, if a request is due. A round visits some seeds, and then the known `replicas`.
    pub fn poll_target(
        &mut self,
        now: Instant,
        rng: &mut fastrand::Rng,
        seeds: &Seeds,
        replicas: impl FnOnce() -> Vec<Contact>,
    ) -> Option<JoinTarget> {
        if now < self.next_request_at {
            return None;
        }
        self.has_started = true;
        self.next_request_at = now + self.backoff.mul_f32(0.75 + rng.f32() / 2.0);
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
        if now >= self.next_warning_at {
            self.next_warning_at = now + WARN_EVERY;
            warn!(
                "still looking for a leader; a majority of the council, or of the first three --join addresses, must be running"
            );
        }
        if self.targets.is_empty() {
            let mut peers = replicas();
            rng.shuffle(&mut peers);
            let seeds = seeds.pick_round(rng).into_iter().map(JoinTarget::Seed);
            self.round_has_seed = seeds.len() > 0;
            let peers = peers.into_iter().map(JoinTarget::Peer);
            self.targets = seeds.chain(peers).rev().collect();
        }
        let target = self.targets.pop()?;
        // All the replicas may have moved, and then only a seed knows where they are. A replica that has not
        // moved answers at once, so waiting longer for one would only delay the next request to a seed.
        if self.round_has_seed && matches!(target, JoinTarget::Peer(_)) {
            self.hurry(now);
        }
        Some(target)
    }

    /// Brings the next request forward, as the last one is unlikely to succeed.
    pub fn hurry(&mut self, now: Instant) {
        self.next_request_at = self.next_request_at.min(now + MIN_BACKOFF);
    }

    /// Puts the next request off, as the last one is on its way to the leader.
    pub fn postpone(&mut self, now: Instant) {
        let earliest = now + self.backoff.max(MAX_BACKOFF / 2);
        self.next_request_at = self.next_request_at.max(earliest);
    }
}
