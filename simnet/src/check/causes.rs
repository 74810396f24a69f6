//! Decides whether the faults of a run explain why a job failed or was requeued.
//!
//! The `parts` that the methods take are the job's attempt in its origin, followed by the traces from the
//! child instances that the job was delegated to. "Part" is thus wider here than in the glossary: each of
//! these traces is a part, even if the job does not span instances.

use std::time::Duration;

use banyan_sched::JobKind;

use super::attempts::AttemptTrace;
use super::faults::on_fastest_clock;
use super::timeline::Timeline;
use crate::{InstanceIndex, Job, millis, secs};

/// A job waits at least this long for a node that is down, unless `node_grace` is shorter.
const MIN_GRACE: Duration = secs(30);
/// A linked instance counts as `unreachable` after this much silence. No job is lost any sooner.
const UNREACHABLE_AFTER: Duration = secs(4);
/// After this much silence a child returns the jobs that it has not started to its parent, and a parent gives
/// up on a job that is being stopped.
const RETURN_TO_PARENT_AFTER: Duration = secs(10);
/// A leader measures silence from the last report that it received, and other frames may arrive after that
/// report. The checker counts every frame, so the silence that it sees can be shorter than the leader's by up
/// to this much.
const SILENCE_MARGIN: Duration = millis(1500);
/// While nothing is wrong, a node confirms the start of its tasks within this time.
const CONFIRMATION_TIME: Duration = secs(1);

impl Timeline {
    /// Whether a fault explains that the job has lost a node or a child instance.
    ///
    /// Normally the node must have been down for the whole grace. No grace applies to an exec, to a job that
    /// `may_be_stopping`, or to a job that was cancelled or timed out. The cause of such a cancel or timeout
    /// is checked when the job ends.
    pub(super) fn explains_node_loss(
        &self,
        job: &Job,
        may_be_stopping: bool,
        parts: &[AttemptTrace],
    ) -> bool {
        let has_grace = !may_be_stopping
            && job.kind != JobKind::Exec
            && !parts.iter().any(AttemptTrace::was_stopped);
        let awaits_approval = |part: &AttemptTrace| part.is_remote && part.started.is_none();
        parts.iter().any(|part| {
            let grace = match has_grace && !self.may_be_unconfirmed(job, part) {
                true => self.min_grace(part.instance),
                false => Duration::ZERO,
            };
            let running = part.started.unwrap_or(part.span.start)..part.span.end;
            let has_lost_child = |child| {
                let mut wait = self.min_grace(part.instance).max(UNREACHABLE_AFTER);
                if !has_grace || parts.iter().any(awaits_approval) {
                    wait = wait.min(RETURN_TO_PARENT_AFTER);
                }
                if job.has_client() {
                    wait = wait.min(self.min_grace(child).max(RETURN_TO_PARENT_AFTER));
                }
                self.explains_lost_link(part, child, wait)
            };
            (part.nodes()).any(|node| self.faults.explains_node_loss(node, &running, grace))
                || part.delegated_to().any(has_lost_child)
                // A child frees its prepared nodes if one of them fails while the start approval is in
                // flight.
                || (awaits_approval(part) && self.explains_failed_part(job, part))
        })
    }

    /// Whether a fault or the launch timeout explains that some part never started.
    pub(super) fn explains_failed_launch(&self, job: &Job, parts: &[AttemptTrace]) -> bool {
        let mut unstarted = parts.iter().filter(|part| part.started.is_none());
        unstarted.any(|part| self.explains_failed_part(job, part))
    }

    /// Whether the job may have ended without waiting for all its tasks and their output.
    pub(super) fn explains_abandoned_tasks(&self, parts: &[AttemptTrace]) -> bool {
        parts.iter().any(|part| {
            (part.nodes()).any(|node| self.faults.explains_abandoned_tasks(node, &part.span))
                || (part.delegated_to())
                    .any(|child| self.explains_lost_link(part, child, UNREACHABLE_AFTER))
        })
    }

    fn explains_failed_part(&self, job: &Job, part: &AttemptTrace) -> bool {
        let lasted = part.span.end - part.span.start;
        let may_be_late =
            (job.resilience.launch_timeout).is_some_and(|limit| lasted >= on_fastest_clock(limit));
        (part.prepared_nodes())
            .any(|node| may_be_late || self.faults.explains_failed_launch(node, &part.span))
    }

    /// Whether the link to `child` was ended during `part`, or was silent for `wait` while a node of either
    /// instance had a fault.
    fn explains_lost_link(
        &self,
        part: &AttemptTrace,
        child: InstanceIndex,
        wait: Duration,
    ) -> bool {
        let is_at_either_end = |node| [part.instance, child].contains(&self.node_instances[node]);
        let mut silences = self.links.silences(part.instance, child, &part.span);
        self.links.was_unlinked(child, &part.span)
            || silences.any(|silence| {
                silence.end - silence.start + SILENCE_MARGIN >= on_fastest_clock(wait)
                    && self.faults.any_node_had_fault(&silence, is_at_either_end)
            })
    }

    /// Whether a fault may have kept a node from confirming the job's start. If so, and if the job may be
    /// requeued, the leader does not wait for the grace before it gives up on that node.
    fn may_be_unconfirmed(&self, job: &Job, part: &AttemptTrace) -> bool {
        let start = part.started.unwrap_or(part.span.start);
        let is_in_instance = |node| self.node_instances[node] == part.instance;
        !part.is_remote
            && job.kind == JobKind::Background { requeue: true }
            && (self.faults).any_node_had_fault(&(start..start + CONFIRMATION_TIME), is_in_instance)
    }

    fn min_grace(&self, instance: InstanceIndex) -> Duration {
        self.node_grace(instance).min(MIN_GRACE)
    }
}
