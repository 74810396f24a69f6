//! An attempt's time limit, and the warning signal that precedes it.

use std::time::{Duration, Instant};

use banyan_sched::WarningSignal;

/// The warning comes no sooner than this after the start, so that tasks have time to install a handler.
const EARLIEST_WARNING: Duration = Duration::from_secs(1);
/// How often a clock that watches for pauses is read. A shorter pause goes unnoticed.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// The clock for a time limit. Each method takes the current limit, as a new desired state may change it.
pub struct TimeLimit {
    started_at: Instant,
    /// The warning signal, until it has been sent.
    warning: Option<WarningSignal>,
    is_reached: bool,
    /// When the clock is next read, if it watches for pauses.
    watch_at: Option<Instant>,
}

impl TimeLimit {
    pub fn new(started_at: Instant, warning: Option<WarningSignal>) -> Self {
        Self {
            started_at,
            warning,
            is_reached: false,
            watch_at: None,
        }
    }

    /// Leaves a time out of the count, during which the tasks were suspended.
    pub fn postpone(&mut self, pause: Duration) {
        self.started_at += pause;
    }

    /// Leaves out of the count the times during which this process does not run. The keeper of a subinstance is
    /// suspended with its job's steps, and gets no message about that.
    pub fn watch_for_pauses(&mut self, now: Instant) {
        self.watch_at = Some(now + WATCH_INTERVAL);
    }

    /// Call this at each timeout, before polling for the warning and the end.
    pub fn handle_timeout(&mut self, now: Instant) {
        if let Some(at) = self.watch_at.filter(|&at| at <= now) {
            if now - at >= WATCH_INTERVAL {
                self.postpone(now - at);
            }
            self.watch_for_pauses(now);
        }
    }

    /// Returns the warning once, when it is due.
    pub fn poll_warning(&mut self, now: Instant, limit: Option<Duration>) -> Option<WarningSignal> {
        let is_due = self.warn_at(limit).is_some_and(|at| at <= now);
        self.warning.take_if(|_| is_due)
    }

    /// Returns the limit once, when it is reached.
    pub fn poll_end(&mut self, now: Instant, limit: Option<Duration>) -> Option<Duration> {
        self.end_at(limit).filter(|&at| at <= now)?;
        self.is_reached = true;
        limit
    }

    pub fn poll_timeout(&self, limit: Option<Duration>) -> Option<Instant> {
        let deadlines = [self.warn_at(limit), self.end_at(limit), self.watch_at];
        deadlines.into_iter().flatten().min()
    }

    fn warn_at(&self, limit: Option<Duration>) -> Option<Instant> {
        let after = limit?.saturating_sub(self.warning?.lead_time);
        self.end_at(Some(after.max(EARLIEST_WARNING)))
    }

    fn end_at(&self, limit: Option<Duration>) -> Option<Instant> {
        self.started_at
            .checked_add(limit.filter(|_| !self.is_reached)?)
    }
}
