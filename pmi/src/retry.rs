//! The timer for repeating unanswered messages.

use std::time::{Duration, Instant};

/// Says when to repeat. It backs off, as a fence may wait for hours.
#[derive(Clone, Copy)]
pub struct Retry {
    pub at: Instant,
    backoff: Duration,
}

impl Retry {
    const FIRST_BACKOFF: Duration = Duration::from_millis(400);
    const MAX_BACKOFF: Duration = Duration::from_millis(3200);

    pub fn new(now: Instant) -> Self {
        Self {
            at: now + Self::FIRST_BACKOFF,
            backoff: Self::FIRST_BACKOFF,
        }
    }

    /// A timer that is due at once.
    pub fn due(now: Instant) -> Self {
        Self {
            at: now,
            ..Self::new(now)
        }
    }

    /// Whether a retry is due. If so, this schedules the next one.
    pub fn poll_due(&mut self, now: Instant) -> bool {
        let is_due = self.at <= now;
        if is_due {
            self.backoff = Self::MAX_BACKOFF.min(self.backoff * 2);
            self.at = now + self.backoff;
        }
        is_due
    }

    /// Whether it is time to check for nodes that have ended.
    pub fn has_waited_long(&self) -> bool {
        self.backoff == Self::MAX_BACKOFF
    }
}
