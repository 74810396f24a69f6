//! Small types that describe a job's status: its state, how it ended, what it used, and timestamps.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The names of Linux's signals, from number 1 on.
const SIGNAL_NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Wall-clock time in microseconds since 1970. It is shown to people, and affects scheduling only where a
/// user has asked for a time, such as a begin time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// The time `delay` later. The addition saturates.
    pub fn after(self, delay: Duration) -> Self {
        let micros = delay.as_micros().try_into().unwrap_or(i64::MAX);
        Self(self.0.saturating_add(micros))
    }

    /// The time from `earlier` until this one, or zero if that is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// The time `span` earlier. The subtraction saturates.
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(Self(0).after(span).0))
    }
}

/// The time at which something was decided, on two clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// The wall-clock time, which is shown to people.
    pub wall: Timestamp,
    /// How long the instance has run, summed from the monotonic clocks of its leaders.
    pub uptime: Duration,
}

/// The state of a job, as users see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// The job is waiting to be given resources.
    #[default]
    Pending,
    /// The job's nodes are preparing, and no task is known to have started.
    Starting,
    /// The job's tasks have started, and some may still be running.
    Running,
    /// Every task exited with 0.
    Completed,
    /// The job failed, for a [`FailureCause`].
    Failed,
    /// A user ended the job, or its client went away.
    Cancelled,
    /// The job reached its time limit.
    Timeout,
    /// The job's processes are stopped, by an operator or for a more urgent job. It will run on.
    Suspended,
    /// The job was ended to make room for a more urgent job.
    Preempted,
}

impl JobState {
    /// Whether the state is final.
    pub fn has_ended(self) -> bool {
        !matches!(
            self,
            Self::Pending | Self::Starting | Self::Running | Self::Suspended
        )
    }
}

/// Why a job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureCause {
    /// A task exited with a status other than 0.
    Exit,
    /// A signal ended a task.
    Signal,
    /// The job needed more memory than it had.
    Oom,
    /// A node that had tasks of the job was lost.
    NodeLost,
    /// A task could not be started, or its output could not be written.
    Launch,
    /// The job's dependency can no longer be met.
    Dependency,
}

/// The CPU time and memory that tasks have used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The user and system time, in microseconds.
    pub cpu_us: u64,
    /// The most memory that the tasks had together on any one node, in KiB.
    pub peak_kib: u64,
}

impl Usage {
    /// Adds the usage of other tasks: CPU times are summed, and the higher peak is kept.
    pub fn add(&mut self, other: Self) {
        self.cpu_us = self.cpu_us.saturating_add(other.cpu_us);
        self.peak_kib = self.peak_kib.max(other.peak_kib);
    }

    /// The user and system time.
    pub fn cpu_time(self) -> Duration {
        Duration::from_micros(self.cpu_us)
    }
}

/// How a task ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// The task exited with this status.
    Code(u8),
    /// This signal ended the task.
    Signal(u8),
}

impl Exit {
    /// The status as a shell reports it: the exit code, or 128 plus the signal's number.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }

    /// The exit with the larger [status](Self::status).
    pub fn worse(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        a.into_iter().chain(b).max_by_key(|exit| exit.status())
    }

    /// Whether `a` has a larger [status](Self::status) than `b`. Any exit is worse than none.
    pub fn is_worse(a: Option<Self>, b: Option<Self>) -> bool {
        a.map(Self::status) > b.map(Self::status)
    }
}

/// Words an exit as `exited with status 3` or `was killed by signal 11 (SIGSEGV)`.
impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", describe_signal(signal)),
        }
    }
}

/// Words a signal as `signal 11 (SIGSEGV)`. A real-time signal has only its number.
pub fn describe_signal(number: u8) -> String {
    let index = usize::from(number).checked_sub(1);
    match index.and_then(|index| SIGNAL_NAMES.split(' ').nth(index)) {
        Some(name) => format!("signal {number} (SIG{name})"),
        None => format!("signal {number}"),
    }
}

/// Why an attempt cannot complete. The order is the precedence: a later variant overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EndCause {
    /// The job goes back unstarted: a remote job to its parent, or a prefilled job to the queue.
    Returned,
    /// The job's dependency can no longer be met.
    Dependency,
    /// A task could not be started. The other tasks run on.
    Spawn,
    /// A rank aborted, left the other ranks waiting for it, or failed in a job where one failure ends all
    /// tasks.
    Mpi,
    /// The job ran out of memory.
    Memory,
    /// A node was lost.
    NodeLost,
    /// The job's output could not be written.
    Output,
    /// The job reached its time limit.
    Timeout,
    /// A more urgent job needs the resources, and this job ends. Needs cluster version 2.
    Preempted,
    /// The same, but the job goes back to the queue if it can.
    PreemptedForRequeue,
    /// A user has sent the job back to the queue. Needs cluster version 2, and is never sent to another
    /// instance.
    Requeued,
    /// The job was cancelled.
    Cancelled,
}

impl EndCause {
    /// Whether the cause is either kind of preemption.
    pub fn is_preemption(self) -> bool {
        matches!(self, Self::Preempted | Self::PreemptedForRequeue)
    }

    /// Whether the message for this cause may quote the job's program, paths or output, which other users
    /// must not see.
    pub fn is_private(self) -> bool {
        match self {
            Self::Spawn | Self::Mpi | Self::Output => true,
            Self::Returned
            | Self::Dependency
            | Self::Memory
            | Self::NodeLost
            | Self::Timeout
            | Self::Preempted
            | Self::PreemptedForRequeue
            | Self::Requeued
            | Self::Cancelled => false,
        }
    }
}
