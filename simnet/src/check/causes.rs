//! Whether the faults of a run explain what has befallen a job. Each method takes the job's attempt
//! in its own instance, followed by what children did for it.

use std::time::Duration;

use banyan_sched::JobKind;

use super::attempts::Attempt;
use super::faults::on_fastest_clock;
use super::timeline::Timeline;
use crate::{Job, Site, millis, secs};

/// A job waits at least so long for a node that is down, unless `node_grace` is shorter.
const LEAST_GRACE: Duration = secs(30);
/// An instance is `unreachable` after this silence, and loses no job before that.
const UNREACHABLE_AFTER: Duration = secs(4);
/// After this silence a child gives back what it has not started, and a parent gives up on a job
/// that is being stopped.
const GIVEN_BACK_AFTER: Duration = secs(10);
/// A leader counts silence from the last report that it has had, and other frames may follow that.
const SILENCE_MARGIN: Duration = millis(1500);
/// While nothing is wrong, a node confirms the start of its tasks within this time.
const CONFIRMATION_TIME: Duration = secs(1);

impl Timeline {
    /// A job that `may_be_stopping` waits for no node. Nor does one that has been cancelled or has
    /// timed out, for which its end must show a cause.
    pub(super) fn explains_loss(
        &self,
        job: &Job,
        may_be_stopping: bool,
        parts: &[Attempt],
    ) -> bool {
        let waits =
            !may_be_stopping && job.kind != JobKind::Exec && !parts.iter().any(Attempt::is_stopped);
        let lacks_go = |part: &Attempt| part.is_guest && part.started.is_none();
        parts.iter().any(|part| {
            let grace = match waits && !self.may_be_unconfirmed(job, part) {
                true => self.grace(part.site),
                false => Duration::ZERO,
            };
            let running = part.started.unwrap_or(part.span.start)..part.span.end;
            let has_lost_child = |child| {
                let mut wait = self.grace(part.site).max(UNREACHABLE_AFTER);
                if !waits || parts.iter().any(lacks_go) {
                    wait = wait.min(GIVEN_BACK_AFTER);
                }
                if job.has_client() {
                    wait = wait.min(self.grace(child).max(GIVEN_BACK_AFTER));
                }
                self.explains_lost_link(part, child, wait)
            };
            (part.nodes()).any(|node| self.faults.explain_loss(node, &running, grace))
                || part.children().any(has_lost_child)
                // A child lets go of its ready nodes if one fails while the parent's go is on its way.
                || (lacks_go(part) && self.explains_failed_part(job, part))
        })
    }

    pub(super) fn explains_failed_launch(&self, job: &Job, parts: &[Attempt]) -> bool {
        let mut unstarted = parts.iter().filter(|part| part.started.is_none());
        unstarted.any(|part| self.explains_failed_part(job, part))
    }

    /// Whether the job may have ended without waiting for all its tasks and their output.
    pub(super) fn explains_abandonment(&self, parts: &[Attempt]) -> bool {
        parts.iter().any(|part| {
            (part.nodes()).any(|node| self.faults.explain_abandonment(node, &part.span))
                || (part.children())
                    .any(|child| self.explains_lost_link(part, child, UNREACHABLE_AFTER))
        })
    }

    fn explains_failed_part(&self, job: &Job, part: &Attempt) -> bool {
        let lasted = part.span.end - part.span.start;
        let may_be_late =
            (job.resilience.launch_timeout).is_some_and(|limit| lasted >= on_fastest_clock(limit));
        (part.candidates())
            .any(|node| may_be_late || self.faults.explain_failed_launch(node, &part.span))
    }

    fn explains_lost_link(&self, part: &Attempt, child: Site, wait: Duration) -> bool {
        let is_at_either_end = |node| [part.site, child].contains(&self.sites[node]);
        let mut silences = self.links.silences(part.site, child, &part.span);
        self.links.has_parted(child, &part.span)
            || silences.any(|silence| {
                silence.end - silence.start + SILENCE_MARGIN >= on_fastest_clock(wait)
                    && self.faults.trouble_any(&silence, is_at_either_end)
            })
    }

    /// A job that may be requeued does not wait for a node which never confirmed its start.
    fn may_be_unconfirmed(&self, job: &Job, part: &Attempt) -> bool {
        let start = part.started.unwrap_or(part.span.start);
        let is_in_instance = |node| self.sites[node] == part.site;
        !part.is_guest
            && job.kind == JobKind::Background { requeue: true }
            && (self.faults).trouble_any(&(start..start + CONFIRMATION_TIME), is_in_instance)
    }

    fn grace(&self, site: Site) -> Duration {
        self.node_grace(site).min(LEAST_GRACE)
    }
}
