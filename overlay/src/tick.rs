//! The tick, which is the only timer of an idle agent. Each node keeps its tick in step with its parent's.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// The time between ticks.
pub const TICK: Duration = Duration::from_secs(1);

/// The number of a node's next tick, and the time until it. A parent sends this to its children.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TickPhase {
    count: u64,
    in_micros: u32,
}

/// Holds the number and the time of the next tick.
pub struct Ticker {
    count: u64,
    next: Instant,
}

impl Ticker {
    pub fn new(now: Instant) -> Self {
        Self {
            count: 0,
            next: now + TICK,
        }
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    /// Returns the number of the tick, if one is due. Ticks that were missed during a pause are skipped.
    pub fn fire(&mut self, now: Instant) -> Option<u64> {
        let missed = now.checked_duration_since(self.next)?.as_secs();
        let fired = self.count.wrapping_add(missed);
        self.count = fired.wrapping_add(1);
        self.next += Duration::from_secs(missed) + TICK;
        Some(fired)
    }

    pub fn phase(&self, now: Instant) -> TickPhase {
        TickPhase {
            count: self.count,
            in_micros: self.next.saturating_duration_since(now).as_micros() as u32,
        }
    }

    /// Moves this node's next tick to the time of the parent's. If one of the two nodes has just ticked and
    /// the other is about to tick, this node neither repeats nor skips that tick.
    pub fn align(&mut self, now: Instant, parent: TickPhase) {
        let next = now + Duration::from_micros(parent.in_micros.into()).min(TICK);
        if self.count == parent.count.wrapping_add(1) {
            self.next = next + TICK;
        } else if self.count.wrapping_add(1) == parent.count {
            self.next = self.next.min(now);
        } else {
            (self.count, self.next) = (parent.count, next);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_falls_into_step_and_ticks_once_for_each_tick_of_its_parent() {
        for offset_ms in [1, 300, 999] {
            let start = Instant::now();
            let at = |ms| start + Duration::from_millis(ms);
            let (mut parent, mut child) = (Ticker::new(start), Ticker::new(at(offset_ms)));
            let (mut parent_ticks, mut child_ticks) = (Vec::new(), Vec::new());
            for now in (offset_ms..5500).map(at) {
                if let Some(count) = child.fire(now) {
                    child_ticks.push((count, now));
                    child.align(now, parent.phase(now));
                }
                parent_ticks.extend(parent.fire(now).map(|count| (count, now)));
            }
            assert_eq!(child_ticks[1..], parent_ticks[1..]);
        }
    }
}
