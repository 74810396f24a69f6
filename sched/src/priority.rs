//! The key that sorts the queue. All jobs age at the same rate, so their age does not change their order, and
//! the queue can be kept sorted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const MS_PER_PRIORITY_UNIT: i64 = 60_000;

/// A job's stored key is `submission time - initial priority × 1 minute`, in milliseconds of the instance's
/// uptime. The queue sorts by a key that also counts fair share, the QOS and the weight of age. The lowest key
/// comes first, and the lower job id breaks a tie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PriorityKey(i64);

impl PriorityKey {
    pub(crate) const FIRST: Self = Self(i64::MIN);

    pub(crate) fn new(submitted: Duration, priority: i64) -> Self {
        Self(submitted.as_millis() as i64 - priority * MS_PER_PRIORITY_UNIT)
    }

    pub(crate) fn just_before(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The key of a job that was submitted `delay` later, with the same priority.
    pub(crate) fn delayed(self, delay: Duration) -> Self {
        Self(self.0.saturating_add(delay.as_millis() as i64))
    }

    /// The key of a job with `points` more priority.
    pub(crate) fn raised(self, points: f64) -> Self {
        Self(
            self.0
                .saturating_sub((points * MS_PER_PRIORITY_UNIT as f64).round() as i64),
        )
    }

    /// The initial priority of a job that has waited since the uptime `since`.
    pub(crate) fn initial_priority(self, since: Duration) -> i64 {
        (since.as_millis() as i64 - self.0).div_euclid(MS_PER_PRIORITY_UNIT)
    }
}
