//! The one timer of an idle agent, in step with its parent's.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The time between beats.
pub const BEAT: Duration = Duration::from_secs(1);

/// When a node will beat next.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Phase {
    count: u64,
    in_micros: u32,
}

pub struct Beat {
    count: u64,
    next: Instant,
}

impl Beat {
    pub fn new(now: Instant) -> Self {
        Self {
            count: 0,
            next: now + BEAT,
        }
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    /// The number of the beat, if one is due. Those missed in a pause are skipped.
    pub fn fire(&mut self, now: Instant) -> Option<u64> {
        let missed = now.checked_duration_since(self.next)?.as_secs();
        let fired = self.count.wrapping_add(missed);
        self.count = fired.wrapping_add(1);
        self.next += Duration::from_secs(missed) + BEAT;
        Some(fired)
    }

    pub fn phase(&self, now: Instant) -> Phase {
        Phase {
            count: self.count,
            in_micros: self.next.saturating_duration_since(now).as_micros() as u32,
        }
    }

    /// Follows the parent, without repeating or skipping a beat on which the two are a little apart.
    pub fn align(&mut self, now: Instant, parent: Phase) {
        let next = now + Duration::from_micros(parent.in_micros.into()).min(BEAT);
        if self.count == parent.count.wrapping_add(1) {
            self.next = next + BEAT;
        } else if self.count.wrapping_add(1) == parent.count {
            self.next = self.next.min(now);
        } else {
            (self.count, self.next) = (parent.count, next);
        }
    }
}
