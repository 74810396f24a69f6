//! The steps that take a job from running to ended. A step that no longer applies does nothing, so any report
//! may come late or twice.

use std::time::Duration;

use banyan_base::NodeId;

use super::{Effect, JobTable};
use crate::{
    Attempt, AttemptId, Client, ClusterVersion, DesiredState, EndCause, Event, Exit, JobCommand,
    JobFact, JobId, JobKind, JobReason, JobReport, JobState, NodeCatalog, Outcome, Phase, Role,
    ShareEnd, Signal, Stamp, Tolerate,
};

impl JobTable {
    /// Call this just before a job starts or ends. If the job has never started, this stops counting it as
    /// unstarted, and marks the dependencies on it for re-evaluation.
    pub(super) fn count_first_start(&mut self, id: JobId) {
        if let Some(job) = self.job(id).filter(|job| !job.has_started())
            && let submission_id = job.submission
            && let Some(record) = self.submission_mut(id)
        {
            record.unstarted -= 1;
            let is_last = record.unstarted == 0 && submission_id != id;
            self.dirty.push(id);
            self.dirty.extend(is_last.then_some(submission_id));
        }
    }

    /// Handles the end or the loss of one node's tasks, and frees the node's resources. The attempt ends with
    /// its last node.
    pub fn end_share(
        &mut self,
        stamp: Stamp,
        id: AttemptId,
        node: NodeId,
        end: ShareEnd,
        catalog: &impl NodeCatalog,
    ) {
        if let Some(ago) = end.started_ago {
            self.confirm_start(stamp, id, ago);
        }
        let is_new = |attempt: &&Attempt| attempt.is_new_end(node, &end);
        let Some(attempt) = self.attempt(id).filter(is_new) else {
            return;
        };
        let is_lost = matches!(end.end_cause, Some((EndCause::NodeLost, _)));
        let is_subinstance = self.is_subinstance(id.job) && self.primary_of(id.job).is_none();
        let has_command =
            attempt.layout.nodes().next() == Some(node) && self.has_first_node(id.job);
        let is_survived = is_lost
            && !(is_subinstance && has_command)
            && self.tolerate(id.job) == Tolerate::All
            && attempt.layout.nodes().len() > attempt.desired_state.removed.len() + 1;
        let (was_removed, had_ended) = (attempt.has_removed(node), attempt.has_ended_on(node));
        let is_writer = attempt.desired_state.writer == Some(node);
        if let Some((_, resources)) = attempt.remaining.get(&node).filter(|_| !had_ended) {
            let resources = resources.clone();
            self.charge(stamp.uptime, id.job, Some(&resources), end.held_for);
        }
        if is_lost && !was_removed && !had_ended {
            self.count_lost_node(id.job);
        }
        self.free_share(id.job, node, is_writer && !end.stops_writing());
        if is_writer && end.stops_writing() {
            self.replace_writer(id.job, is_survived || (is_lost && was_removed));
        }
        match end.end_cause.clone() {
            Some((EndCause::Output, reason)) => {
                self.end_with_cause(stamp, id.job, EndCause::Output, reason)
            }
            Some((EndCause::Returned, reason)) => self.record_retraction(id.job, reason),
            _ if was_removed => {}
            Some((_, reason)) if is_survived => {
                self.record_event(stamp, id.job, Event::Survive(reason));
                if !had_ended {
                    self.remove_nodes(id.job, &[node]);
                }
            }
            Some((end_cause, reason)) => self.end_with_cause(stamp, id.job, end_cause, reason),
            None => {}
        }
        if is_subinstance && has_command {
            self.end_subinstance(id.job);
        }
        let version = self.version;
        let Some(attempt) = self.attempt_mut(id.job) else {
            return;
        };
        if !had_ended {
            attempt.usage.add(end.usage);
        }
        if !was_removed && (has_command || !is_subinstance) {
            attempt.merge_exit(&end, version);
        }
        if attempt.all_tasks_ended() {
            self.announce_resize(stamp, id.job, catalog);
            self.release(stamp, id.job);
        }
    }

    pub(super) fn end_subinstance(&mut self, id: JobId) {
        self.update_desired_state(id, |desired| desired.is_subinstance_over = true);
        self.send_command(id, JobCommand::EndSubinstance);
    }

    /// Whether the job runs a subinstance.
    pub fn is_subinstance(&self, id: JobId) -> bool {
        self.spec(id)
            .is_some_and(|spec| spec.process.role == Role::Subinstance)
    }

    /// Handles a writer that can no longer write the output files. If `is_handed_on`, another remaining node
    /// takes over. Otherwise the attempt has no writer.
    fn replace_writer(&mut self, id: JobId, is_handed_on: bool) {
        let next = self.attempt_mut(id).and_then(|attempt| {
            attempt.idle_writer = None;
            let mut nodes = attempt.remaining.keys().copied();
            nodes.find(|&node| !attempt.has_removed(node))
        });
        self.update_desired_state(id, |desired_state| {
            desired_state.writer = next.filter(|_| is_handed_on)
        });
    }

    /// Ends a job for the given cause.
    ///
    /// A job that has not started ends at once or, if it waits in a child, once the child has returned it.
    /// For a running job, the cause is recorded and the nodes are told to stop, unless the job already has a
    /// cause of equal or higher precedence. The nodes are not told to stop in two cases: a task could not be
    /// started, or an exec has lost a node.
    pub fn end_with_cause(
        &mut self,
        stamp: Stamp,
        id: JobId,
        end_cause: EndCause,
        reason: JobReason,
    ) {
        let is_exec = self.spec(id).is_some_and(|spec| spec.kind == JobKind::Exec);
        if self.end_primary_too(stamp, id, end_cause, &reason)
            || self.recall(stamp, id, Some((end_cause, reason.clone())))
        {
            return;
        } else if self.cancel_launch(id) || self.leave_pending(id) {
            return self.end_without_attempt(stamp, id, end_cause, reason);
        }
        let Some(job) = self.job_mut(id) else { return };
        let event = Event::EndCause(end_cause, reason.clone());
        let Phase::Running(attempt) = &mut job.phase else {
            return;
        };
        if matches!(attempt.end_cause, Some((known, _)) if known >= end_cause) {
            // A job that has lost a node or has failed does not wait for the end of its grace period.
            if attempt.preemption.is_some()
                && end_cause != EndCause::Spawn
                && end_cause != EndCause::Mpi
            {
                self.stop_attempt(id);
            }
            return;
        }
        attempt.end_cause = Some((end_cause, reason));
        job.record_event(stamp, event);
        let others_run_on =
            end_cause == EndCause::Spawn || (end_cause == EndCause::NodeLost && is_exec);
        if !others_run_on {
            self.stop_attempt(id);
        }
    }

    /// Tells the nodes of an attempt that has an end cause to stop, unless they have been told.
    pub(super) fn stop_attempt(&mut self, id: JobId) {
        let attempt = self.attempt_of(id);
        let Some(attempt) = attempt.filter(|attempt| !attempt.desired_state.stop) else {
            return;
        };
        let (summary, awaits_close) = (attempt.summary(), attempt.awaits_close);
        self.update_desired_state(id, |desired| desired.stop = true);
        if let Some((end_cause, reason)) = summary.end_cause.clone() {
            // A child only has to stop its tasks, and may be of a release that knows no requeue or preemption.
            let for_child = match end_cause {
                EndCause::Requeued | EndCause::Preempted | EndCause::PreemptedForRequeue => {
                    EndCause::Cancelled
                }
                other => other,
            };
            self.send_command(id, JobCommand::Stop(for_child, reason));
        }
        if awaits_close {
            self.send_report(id, JobReport::Stopping(summary));
        }
    }

    /// Like [`Self::end_with_cause`], with `fact` as the reason.
    pub(super) fn end_with_fact(
        &mut self,
        stamp: Stamp,
        id: JobId,
        cause: EndCause,
        fact: JobFact,
    ) {
        self.end_with_cause(stamp, id, cause, self.reason(fact));
    }

    /// Stops an attempt because of a failure of one rank, unless the attempt already has an end cause of
    /// equal or higher precedence.
    pub fn handle_mpi_failure(
        &mut self,
        stamp: Stamp,
        id: AttemptId,
        exit: Option<Exit>,
        reason: JobReason,
    ) {
        let is_subinstance = self.is_subinstance(id.job);
        if let Some(attempt) = self.attempt_mut(id.job)
            && attempt.id == id
            && attempt.accepts_mpi_failure()
        {
            attempt.exit = exit;
            // If a subinstance has lost nodes, report a node loss, so that the job may be requeued. A
            // subinstance's only fence comes before its command starts, so a new attempt repeats no work.
            let has_lost_nodes = is_subinstance && !attempt.desired_state.removed.is_empty();
            let end_cause = match has_lost_nodes {
                true => EndCause::NodeLost,
                false => EndCause::Mpi,
            };
            self.end_with_cause(stamp, id.job, end_cause, reason);
        }
    }

    /// Signals a running job.
    pub fn signal(&mut self, stamp: Stamp, id: JobId, mut signal: Signal) {
        signal.is_full &= self.version >= ClusterVersion::V2;
        self.record_event(stamp, id, Event::Signal(signal.number));
        self.update_desired_state(id, |desired| desired.add_signal(signal));
        self.send_command(id, JobCommand::Signal(signal));
    }

    /// Records an event of a job that is starting or running.
    pub fn record_event(&mut self, stamp: Stamp, id: JobId, event: Event) {
        if self.active.contains(&id) {
            self.forward_event(id, &event);
            self.push_event(stamp, id, event);
        }
    }

    /// Sends a foreground job's output to a client that has moved.
    pub fn attach_client(&mut self, id: JobId, client: Client) {
        if let Some(known) = self.job_mut(id).and_then(|job| job.client.as_mut())
            && known.serial <= client.serial
        {
            *known = client;
            self.update_desired_state(id, |desired| desired.client = Some(client.node));
        }
    }

    /// Cancels a foreground job whose client has gone, unless the client has come back with a higher
    /// `Client::serial`.
    pub fn detach_client(&mut self, stamp: Stamp, id: JobId, serial: u32) {
        let is_gone = |client: &mut Client| client.serial <= serial;
        if let Some(job) = self.job_mut(id)
            && job.client.take_if(is_gone).is_some()
        {
            self.drop_client(id);
            self.end_with_fact(stamp, id, EndCause::Cancelled, JobFact::ClientGone);
        }
    }

    pub(super) fn drop_client(&mut self, id: JobId) {
        self.update_desired_state(id, |desired| desired.client = None);
        self.send_command(id, JobCommand::Detach);
    }

    /// Handles a forced recovery, which may have lost the last entries of the log. The lost entries may have
    /// started tasks, which must not start a second time. So launches go back to the queue, nodes may
    /// continue the tasks of running attempts but not start them, and pending jobs that may not be requeued
    /// fail.
    pub fn handle_log_loss(&mut self, stamp: Stamp) {
        for id in self.active.clone() {
            self.return_to_queue(id);
            self.update_desired_state(id, |desired| desired.resume_only = true);
        }
        for id in Vec::from_iter(self.pending().filter(|&id| !self.may_requeue(id))) {
            self.end_with_fact(stamp, id, EndCause::NodeLost, JobFact::CouncilLost);
        }
    }

    pub(super) fn attempt_mut(&mut self, id: JobId) -> Option<&mut Attempt> {
        match &mut self.job_mut(id)?.phase {
            Phase::Running(attempt) => Some(attempt),
            _ => None,
        }
    }

    /// Changes the desired state of the job's attempt, if it has one, under a new revision.
    pub(super) fn update_desired_state(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut DesiredState),
    ) {
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.desired_state.revision += 1;
            change(&mut attempt.desired_state);
            self.effects.push(Effect::DesiredStateChanged(id));
        }
    }

    /// Ends a job that has no attempt. The caller has already removed the job from `pending` or `active`.
    pub(super) fn end_without_attempt(
        &mut self,
        stamp: Stamp,
        id: JobId,
        end_cause: EndCause,
        reason: JobReason,
    ) {
        let report = match end_cause {
            EndCause::Returned => JobReport::Returned(None),
            _ => JobReport::Ended(ShareEnd {
                held_for: (self.version >= ClusterVersion::V2).then_some(Duration::ZERO),
                ..ShareEnd::with_cause(end_cause, reason.clone())
            }),
        };
        self.send_report(id, report);
        self.count_first_start(id);
        self.push_event(stamp, id, Event::EndCause(end_cause, reason.clone()));
        self.finish(stamp, id, Outcome::new(None, Some((end_cause, reason))));
    }

    /// Makes a job final, and updates the counts, the quotas and the indexes. A job with a burst buffer may have
    /// to stage that out first.
    pub(super) fn finish(&mut self, stamp: Stamp, id: JobId, outcome: Outcome) {
        let Some(outcome) = self.stage_out(stamp, id, outcome) else {
            return;
        };
        let has_failed = outcome.state != JobState::Completed;
        let Some(job) = self.job_mut(id) else { return };
        job.record_event(stamp, Event::End);
        job.events.shrink_to_fit();
        (job.client, job.launch_failures) = (None, None);
        let submission_id = job.submission;
        self.set_phase(id, Phase::Ended(outcome));
        self.count_submitted(id, -1);
        self.unindex_name(id);
        self.unindex_start_limits(id);
        self.update_ledger(id, |ledger, _, definition| {
            ledger.end_job(definition.user.uid)
        });
        self.effects.push(Effect::JobEnded(id));
        self.ended.push_back((id, stamp.uptime));
        let Some(record) = self.submission_mut(id) else {
            return;
        };
        let (uid, environment, charge) = (record.user.uid, record.environment, record.charge);
        record.unended -= 1;
        record.failed += u32::from(has_failed);
        let is_last = record.unended == 0;
        let affects_dependants = is_last || (has_failed && record.failed == 1);
        self.quota_usage.end_job(charge, &self.jobs[&id]);
        if is_last {
            self.quota_usage.end_submission(uid, environment, charge);
            if let Some(origin) = self.remote_origin(id) {
                self.remote_jobs.remove(&(origin.link, origin.delegation));
            }
        }
        self.dirty.push(id);
        if affects_dependants && submission_id != id {
            self.dirty.push(submission_id);
        }
        match self.primary_of(id) {
            Some(primary) => _ = self.secondaries.remove(&(primary, id)),
            None => self.end_pending_secondaries(stamp, id),
        }
    }
}
