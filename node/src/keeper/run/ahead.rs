//! A run that is granted ahead, until it begins or goes back.

use std::time::{Duration, Instant};

use banyan_sched::{ShareEnd, Trouble};

use super::{FIRST_REPEAT, Outputs, Phase, Run, TimeLimit};
use crate::keeper::seats::Taken;
use crate::keeper::stay::Stay;
use crate::keeper::{binding, post};
use crate::protocol::{Preparation, Routed, ToRoot};

/// How long it waits for room, when the jobs before it turn out to be long ones.
const PATIENCE: Duration = Duration::from_millis(1500);
/// A run that ends sooner reports its start only with its end.
const REPORT_START_AFTER: Duration = Duration::from_millis(100);

/// When a run began, and when to tell the root that next.
pub struct Began {
    at: Instant,
    report_at: Instant,
}

impl Run {
    /// In place of [`Self::begin`], unless it is not to start anyway.
    pub fn wait(&mut self, now: Instant, out: &mut Outputs) {
        match self.order.directive.stop || self.order.directive.resume_only {
            true => self.begin(now, out),
            false => self.phase = Phase::Waiting(now + PATIENCE),
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting(_))
    }

    /// Whether its tasks or its hooks may yet run.
    pub fn has_cores(&self) -> bool {
        self.has_processes() || self.is_staying
    }

    /// Gives the stay that it needs first.
    pub fn admit(&mut self) -> Stay {
        (self.phase, self.is_staying) = (Phase::Admitted, true);
        let order = Preparation {
            launch: self.order.launch,
            listed: self.order.attempt.job,
            user: self.order.user.clone(),
            directory: self.order.spec.process.directory.clone(),
        };
        Stay::new(self.authority, order, self.site.clone()).for_attempt(self.order.attempt)
    }

    /// Its stay is ready.
    pub fn proceed(&mut self, now: Instant, taken: &Taken, out: &mut Outputs) {
        let share = self.order.layout.shares().next();
        if let (Phase::Admitted, Some(share)) = (&self.phase, share) {
            self.placement = binding::place(&self.order.spec, share, &self.site.topology, taken);
            (self.phase, self.time_limit) = (Phase::Opening, TimeLimit::new(now, None));
            self.began = Some(Began {
                at: now,
                report_at: now + REPORT_START_AFTER,
            });
            self.begin(now, out);
        }
    }

    /// How long ago it began, if the root has yet to hear that it has.
    pub(super) fn started_ago(&self, now: Instant) -> Option<Duration> {
        let began = self
            .began
            .as_ref()
            .filter(|_| self.order.directive.is_queued);
        began.map(|began| now - began.at)
    }

    pub(super) fn report_start_at(&self) -> Option<Instant> {
        let is_owed = self.order.directive.is_queued && !matches!(self.phase, Phase::Ended { .. });
        (self.began.as_ref().filter(|_| is_owed)).map(|began| began.report_at)
    }

    pub(super) fn report_start(&mut self, now: Instant, out: &mut Outputs) {
        if self.report_start_at().is_some_and(|at| at <= now)
            && let Some(began) = &mut self.began
        {
            began.report_at = now + FIRST_REPEAT;
            let report = ToRoot::Started(self.order.attempt, now - began.at);
            out.push_back(post(None, false, &Routed::Root(report)));
        }
    }

    /// Does nothing once it has begun.
    pub fn give_back(&mut self) {
        if let Phase::Waiting(_) | Phase::Admitted = self.phase {
            self.end = ShareEnd::troubled(Trouble::Returned, "it was not begun".into());
            self.phase = Phase::Flushing;
        }
    }
}
