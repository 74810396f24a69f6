//! Notices when a run's tasks have ended, and only a slow reader of their output keeps its resources held.
//!
//! The user chooses that reader: a client that may be stopped, or a file that may be a FIFO. Unless the wait
//! were charged and ended at the time limit, any user could hold the machine for ever and for free.

use std::time::{Duration, Instant};

/// A shorter wait is free, so that an ordinary delay in the network costs the user nothing.
const FREE_WAIT: Duration = Duration::from_secs(30);

/// How long a run without processes has waited for its client or its files to take the output.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ReaderWait {
    /// The run does not wait for a reader.
    #[default]
    None,
    /// The wait is free until this time.
    Free(Instant),
    /// The run counts as still running.
    Slow,
}

impl ReaderWait {
    pub fn update(&mut self, now: Instant, is_waiting: bool) {
        *self = match *self {
            _ if !is_waiting => Self::None,
            Self::None => Self::Free(now + FREE_WAIT),
            Self::Free(until) if until <= now => Self::Slow,
            unchanged => unchanged,
        };
    }

    pub fn poll_timeout(self) -> Option<Instant> {
        match self {
            Self::Free(until) => Some(until),
            Self::None | Self::Slow => None,
        }
    }
}
