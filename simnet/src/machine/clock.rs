//! A machine's two clocks.

use std::time::{Duration, Instant};

use banyan_node::core::Now;
use banyan_sched::Timestamp;

use crate::Time;

/// The wall time at which every simulation begins: the start of 2026.
const START_MICROS: i64 = 1_767_225_600_000_000;
const MILLION: u128 = 1_000_000;

pub(crate) struct Clock {
    /// Only differences from it matter, so it does not spoil a replay.
    origin: Instant,
    /// How many of its microseconds make a true second.
    rate: u128,
    pub wall_offset_micros: i64,
}

impl Clock {
    pub fn new(origin: Instant, drift_ppm: i32) -> Self {
        Self {
            origin,
            rate: MILLION.saturating_add_signed(drift_ppm.into()),
            wall_offset_micros: 0,
        }
    }

    pub fn read(&self, time: Time) -> Now {
        let elapsed = Duration::from_nanos((time.as_nanos() * self.rate / MILLION) as u64);
        let wall = Timestamp(START_MICROS + elapsed.as_micros() as i64 + self.wall_offset_micros);
        Now {
            instant: self.origin + elapsed,
            wall,
        }
    }

    /// When a timer set for `deadline` fires. Timers are late by up to a millisecond, as tokio's are.
    pub fn fires(&self, deadline: Instant) -> Time {
        let nanos = (deadline.saturating_duration_since(self.origin).as_nanos() * MILLION)
            .div_ceil(self.rate);
        Duration::from_millis(nanos.div_ceil(MILLION) as u64)
    }
}
