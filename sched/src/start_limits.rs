//! How long a job may stay pending: its deadline, and the longest wait that its user accepts.

use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sparse::SharedDefault;
use crate::{Timestamp, units};

/// The shortest time limit to which a deadline cuts a job.
const MIN_LIMIT: Duration = Duration::from_secs(1);

/// What ends a job that stays pending for too long. These exist from cluster version 2 on.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StartLimits {
    /// The time by which the job must have ended.
    pub deadline: Option<Timestamp>,
    /// The shortest time limit with which the job is still worth running.
    pub min_time: Option<Duration>,
    /// How long after its submission the job must have got its nodes.
    pub max_wait: Option<Duration>,
    /// `deadline - the shortest time limit that the job may get`. Admission sets this.
    pub latest_start: Option<Timestamp>,
    /// `the time of submission + max_wait`. The job table sets this.
    pub wait_ends: Option<Timestamp>,
}

impl SharedDefault for StartLimits {
    fn shared_default() -> &'static Self {
        static DEFAULT: LazyLock<StartLimits> = LazyLock::new(StartLimits::default);
        &DEFAULT
    }
}

impl StartLimits {
    /// Sets `latest_start`, given the shortest time limit that the job has in any of its partitions.
    pub(crate) fn set_latest_start(&mut self, time_limit: Option<Duration>) {
        let needed = self.min_time.into_iter().chain(time_limit).min();
        self.latest_start = (self.deadline).map(|end| end.before(needed.unwrap_or(MIN_LIMIT)));
    }

    /// The times at which the job ends if it is still pending.
    pub(crate) fn times(&self) -> impl Iterator<Item = Timestamp> + use<> {
        self.latest_start.into_iter().chain(self.wait_ends)
    }

    /// Shortens the time limit of a job that starts `now`, so that the job ends by its deadline.
    pub(crate) fn cut(&self, time_limit: Option<Duration>, now: Timestamp) -> Option<Duration> {
        let seconds_left = |end: Timestamp| end.0.saturating_sub(now.0).max(0) as u64 / 1_000_000;
        let left = (self.deadline.map(seconds_left).map(Duration::from_secs))
            .map(|left| left.clamp(MIN_LIMIT, units::MAX_DURATION));
        time_limit.into_iter().chain(left).min()
    }
}
