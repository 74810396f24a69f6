//! The terms on which a job is preempted, and what an attempt remembers of a preemption or a suspension.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{JobId, Stamp, Timestamp};

/// The longest grace period. The job that preempts keeps its nodes idle for that long.
const MAX_GRACE: Duration = Duration::from_secs(86_400);

/// What happens to a job that is preempted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PreemptionMode {
    /// The job is not preempted.
    Off,
    /// The job ends.
    Cancel,
    /// The job goes back to the queue, or ends if it cannot be requeued.
    Requeue,
    /// Like `Requeue`, but the grace period begins with the job's warning signal, and not with SIGTERM.
    Checkpoint,
    /// The job's processes are stopped until its cores are free again.
    Suspend,
}

impl PreemptionMode {
    const ALL: [Self; 5] = [
        Self::Off,
        Self::Cancel,
        Self::Requeue,
        Self::Checkpoint,
        Self::Suspend,
    ];

    /// The mode's name in settings and commands.
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Cancel => "cancel",
            Self::Requeue => "requeue",
            Self::Checkpoint => "checkpoint",
            Self::Suspend => "suspend",
        }
    }
}

impl FromStr for PreemptionMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|mode| mode.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| format!("{text:?} is not off, cancel, requeue, checkpoint or suspend"))
    }
}

/// How the jobs of a partition or a QOS are preempted. What a QOS leaves unset comes from the partition.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "Option::is_none")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PreemptionTerms {
    /// What happens to the job.
    pub mode: Option<PreemptionMode>,
    /// The time from the preemption until the job is stopped. A suspension has none.
    pub grace: Option<Duration>,
    /// How long a job runs before it can be preempted.
    pub exempt_time: Option<Duration>,
}

impl PreemptionTerms {
    /// These terms, with what they leave unset taken from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            mode: self.mode.or(fallback.mode),
            grace: self.grace.or(fallback.grace),
            exempt_time: self.exempt_time.or(fallback.exempt_time),
        }
    }

    pub(crate) fn check(self) -> Result<(), String> {
        match self.grace > Some(MAX_GRACE) {
            true => Err("the grace period of a preemption is at most a day".into()),
            false => Ok(()),
        }
    }
}

/// Says that an attempt has been preempted, and will be stopped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preemption {
    /// The job that gets the resources.
    pub by: JobId,
    /// When the grace period began.
    pub time: Stamp,
    /// When the grace period ends.
    pub deadline: Timestamp,
}

impl Preemption {
    pub(crate) fn grace_left(&self, now: Duration) -> Duration {
        (self.time.uptime + self.deadline.since(self.time.wall)).saturating_sub(now)
    }
}

/// Says that an attempt's processes are stopped, and its clock with them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspension {
    /// The instance's uptime when the attempt was suspended.
    pub since: Duration,
    /// Whether the attempt stays suspended until an operator resumes it.
    pub is_by_operator: bool,
    /// Whether all of the attempt's nodes have stopped its processes. Until then nobody may use its cores.
    pub is_confirmed: bool,
    /// Whether any job may take the attempt's cores. Otherwise only a job that could preempt it may.
    pub has_freed_cores: bool,
}
