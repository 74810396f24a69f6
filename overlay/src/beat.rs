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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_falls_into_step_and_beats_once_for_each_beat_of_its_parent() {
        for offset_ms in [1, 300, 999] {
            let start = Instant::now();
            let at = |ms| start + Duration::from_millis(ms);
            let (mut parent, mut child) = (Beat::new(start), Beat::new(at(offset_ms)));
            let (mut parent_beats, mut child_beats) = (Vec::new(), Vec::new());
            for now in (offset_ms..5500).map(at) {
                if let Some(count) = child.fire(now) {
                    child_beats.push((count, now));
                    child.align(now, parent.phase(now));
                }
                parent_beats.extend(parent.fire(now).map(|count| (count, now)));
            }
            assert_eq!(child_beats[1..], parent_beats[1..]);
        }
    }
}
