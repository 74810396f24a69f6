//! The extra steps of a prefilled run: it waits for capacity, and then either begins and reports its start,
//! or is retracted.

use std::time::{Duration, Instant};

use banyan_protocol::{PrepareRequest, ToLeader};
use banyan_sched::{EndCause, ShareEnd};

use super::{MIN_RESEND_INTERVAL, Outputs, Run, RunPhase, TimeLimit};
use crate::core_slots::ResourcesInUse;
use crate::node_allocation::NodeAllocation;
use crate::send_to_leader;

/// A prefilled run is retracted after waiting this long, as when the jobs before it turn out to be long.
const MAX_PREFILL_WAIT: Duration = Duration::from_millis(1500);
/// A prefilled run reports its start this long after it began. A run that ends sooner reports its start
/// together with its end.
const REPORT_START_AFTER: Duration = Duration::from_millis(100);

/// When a prefilled run began, and when next to report that to the leader.
pub struct PrefillStart {
    at: Instant,
    report_at: Instant,
}

impl Run {
    /// Called in place of [`Self::begin`] for a prefilled run. A run that must start no tasks does not wait.
    pub fn wait_for_capacity(&mut self, now: Instant, out: &mut Outputs) {
        match self.request.desired_state.stop || self.request.desired_state.resume_only {
            true => self.begin(now, out),
            false => self.phase = RunPhase::Waiting(now + MAX_PREFILL_WAIT),
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, RunPhase::Waiting(_))
    }

    /// Whether the run's tasks or hooks are running or may yet run.
    pub fn uses_cores(&self) -> bool {
        self.has_processes() || self.has_allocation
    }

    /// Ends the wait for capacity. Returns the node allocation that must be prepared before the tasks start.
    pub fn admit(&mut self) -> NodeAllocation {
        (self.phase, self.has_allocation) = (RunPhase::Admitted, true);
        let request = PrepareRequest {
            launch: self.request.launch,
            listed_job: self.request.attempt.job,
            user: self.request.user.clone(),
            directory: self.request.spec.process.directory.clone(),
        };
        let mut allocation = NodeAllocation::new(self.token, request, self.context.clone());
        allocation.attach_attempt(self.request.attempt);
        allocation
    }

    /// Binds and begins an admitted run, now that its node allocation is ready.
    pub fn handle_prepared(&mut self, now: Instant, in_use: &ResourcesInUse, out: &mut Outputs) {
        let share = self.request.layout.shares().next();
        if let (RunPhase::Admitted, Some(share)) = (&self.phase, share) {
            self.bind(0, share, in_use);
            (self.phase, self.time_limit) = (RunPhase::OpeningFiles, TimeLimit::new(now, None));
            self.prefill_start = Some(PrefillStart {
                at: now,
                report_at: now + REPORT_START_AFTER,
            });
            self.begin(now, out);
        }
    }

    /// The run's start, if the leader has yet to learn of it.
    fn unconfirmed_start(&self) -> Option<&PrefillStart> {
        let is_queued = self.request.desired_state.is_queued;
        self.prefill_start.as_ref().filter(|_| is_queued)
    }

    pub(super) fn started_ago(&self, now: Instant) -> Option<Duration> {
        self.unconfirmed_start().map(|start| now - start.at)
    }

    pub(super) fn report_start_at(&self) -> Option<Instant> {
        let start = self.unconfirmed_start()?;
        (!matches!(self.phase, RunPhase::Ended(_))).then_some(start.report_at)
    }

    pub(super) fn report_start(&mut self, now: Instant, out: &mut Outputs) {
        if self.report_start_at().is_some_and(|at| at <= now)
            && let Some(prefill_start) = &mut self.prefill_start
        {
            prefill_start.report_at = now + MIN_RESEND_INTERVAL;
            let report = ToLeader::Started(self.request.attempt, now - prefill_start.at);
            out.push_back(send_to_leader(report));
        }
    }

    /// Ends the run unstarted, so that its job returns to the queue. Does nothing once the run has begun.
    pub fn retract(&mut self) {
        if let RunPhase::Waiting(_) | RunPhase::Admitted = self.phase {
            self.end = ShareEnd::with_cause(EndCause::Returned, "it was not begun".into());
            self.phase = RunPhase::FlushingOutput;
        }
    }
}
