//! A machine's monotonic clock and wall clock. Both drift, and the wall clock can also be set wrong.

use std::time::{Duration, Instant};

use banyan_agent::Now;
use banyan_sched::Timestamp;

use crate::Time;

/// The wall time at which every simulation begins: the start of 2026.
const START_MICROS: i64 = 1_767_225_600_000_000;
const MILLION: u128 = 1_000_000;

pub(crate) struct Clock {
    /// The real instant that stands for virtual time zero. Only differences from it matter, so a run still
    /// replays.
    origin: Instant,
    /// How many microseconds this clock counts in one true second.
    rate: u128,
    pub wall_offset_micros: i64,
}

/// What a wall clock without drift or offset shows at `time`.
pub fn true_wall_time(time: Time) -> Timestamp {
    Timestamp(START_MICROS).after(time)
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
        let instant = self.origin + elapsed;
        Now { instant, wall }
    }

    /// The virtual time at which a timer for `deadline` fires. It is rounded up to a millisecond, as tokio's
    /// timers are.
    pub fn fire_time(&self, deadline: Instant) -> Time {
        let elapsed = deadline.saturating_duration_since(self.origin);
        let nanos = (elapsed.as_nanos() * MILLION).div_ceil(self.rate);
        Duration::from_millis(nanos.div_ceil(MILLION) as u64)
    }
}
