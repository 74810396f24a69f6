//! The beginning and the end of an attempt. Every attempt begins in [`JobTable::allocate`], whether it comes
//! from a launch, a prefill, an exec or a delegation, and ends in [`JobTable::release`].

use banyan_base::NodeId;

use super::{Effect, JobTable};
use crate::{
    Allocation, Attempt, AttemptId, AttemptRecord, ClusterVersion, DesiredState, EndCause, Event,
    JobCommand, JobFact, JobId, JobKind, JobReport, Layout, NodeCatalog, Outcome, Phase, Resources,
    ShareEnd, Stamp, StepLog, Usage,
};

/// The longest `BANYAN_NODELIST`. Linux accepts no variable of more than 128 KiB.
pub(super) const MAX_NODELIST_BYTES: usize = 100 << 10;
/// A longer hostlist is left out of an [`AttemptRecord`].
const MAX_RECORDED_NODELIST_BYTES: usize = 1 << 10;

/// Where and when the tasks of a new attempt start.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StartMode {
    /// At once, on this instance's nodes.
    Now,
    /// On one of this instance's nodes, when it has room.
    Prefilled,
    /// In children, which allocate the resources.
    Delegated,
}

/// What a new attempt gets.
pub(super) struct NewAttempt {
    pub mode: StartMode,
    pub layout: Layout,
    /// The names of the layout's nodes, as a hostlist.
    pub nodelist: String,
    /// What to allocate for each share of `layout`.
    pub resources: Vec<Resources>,
    /// Whether the keepers of all its nodes know how to suspend an attempt.
    pub has_current_keepers: bool,
}

impl JobTable {
    /// Starts an exec that has just been submitted. An exec has no launch, and takes no resources.
    pub fn start_exec(
        &mut self,
        stamp: Stamp,
        id: JobId,
        layout: Layout,
        catalog: &impl NodeCatalog,
    ) {
        if self.pending.contains(&id) {
            self.activate(id, Allocation::default());
            let resources = vec![Resources::default(); layout.shares().len()];
            let new = NewAttempt {
                mode: StartMode::Now,
                nodelist: catalog.nodelist(layout.nodes()),
                resources,
                layout,
                has_current_keepers: false,
            };
            self.allocate(stamp, id, new);
        }
    }

    /// Begins the next attempt of a job that has left the queue: takes its resources, opens its record, and
    /// moves the job to [`Phase::Running`]. The job fails instead if the hostlist of its local nodes is too
    /// long.
    pub(super) fn allocate(&mut self, stamp: Stamp, id: JobId, new: NewAttempt) {
        let mode = new.mode;
        if mode != StartMode::Delegated && new.nodelist.len() > MAX_NODELIST_BYTES {
            let max_bytes = MAX_NODELIST_BYTES;
            let reason = self.reason(JobFact::NodelistTooLong { max_bytes });
            self.deactivate(id);
            return self.end_without_attempt(stamp, id, EndCause::Spawn, reason);
        }
        let Some((job, definition)) = self.get(id) else {
            return;
        };
        let Some(allocation) = &job.allocation else {
            return;
        };
        let time_limit = (definition.spec.start_limits).cut(allocation.time_limit, stamp.wall);
        let origin = definition.spec.remote_origin.as_ref();
        let writer = match mode {
            _ if !definition.spec.process.has_files() => None,
            StartMode::Delegated => None,
            _ if !self.has_first_node(id) => Some(NodeId::from_position(0)),
            StartMode::Now | StartMode::Prefilled => new.layout.nodes().next(),
        };
        let is_queued = mode == StartMode::Prefilled && self.version >= ClusterVersion::V2;
        let reports_start = origin.is_some_and(|origin| !origin.needs_approval);
        let can_be_suspended =
            new.has_current_keepers && !new.resources.iter().any(Resources::restricts_neighbours);
        let shares = new.layout.shares().zip(new.resources);
        let attempt = Attempt {
            id: AttemptId {
                job: id,
                number: job.attempts + job.retractions + 1,
            },
            remaining: shares
                .map(|(share, resources)| (share.node, (share.runner, resources)))
                .collect(),
            layout: new.layout,
            nodelist: new.nodelist,
            began: stamp.uptime,
            desired_state: DesiredState {
                time_limit: time_limit.filter(|_| !definition.spec.is_secondary()),
                client: job.client.map(|client| client.node),
                writer,
                is_queued,
                ..DesiredState::default()
            },
            idle_writer: None,
            exit: None,
            failed_task: None,
            usage: Usage::default(),
            end_cause: None,
            awaits_close: origin.is_some_and(|origin| origin.span.is_some()),
            is_prefilled: mode == StartMode::Prefilled,
            requeue_request: None,
            preemption: None,
            can_be_suspended,
            suspension: None,
        };
        let record = (self.version >= ClusterVersion::V2)
            .then(|| open_record(stamp, job.attempts + 1, allocation, &attempt));
        for (&node, (_, resources)) in &attempt.remaining {
            match mode {
                StartMode::Now => self.take_on_node(id, node, resources),
                StartMode::Prefilled => self.ledger.take_prefilled(node, resources),
                StartMode::Delegated => {}
            }
        }
        self.effects.push(Effect::DesiredStateChanged(id));
        if !is_queued {
            let nodes = attempt.layout.shares().len() as u32;
            self.record_start(stamp, id, nodes, attempt.nodelist.clone());
            self.record_growth(stamp, id, &attempt.nodelist);
        }
        if reports_start {
            let named_layout = attempt.layout.with_names(attempt.nodelist.clone());
            self.send_report(id, JobReport::Placed(named_layout));
        }
        if let Some(job) = self.job_mut(id) {
            if let Some(allocation) = &mut job.allocation {
                allocation.time_limit = time_limit;
            }
            job.launch_failures = None;
            // Most jobs have one attempt, and a growing `Vec` would make room for four.
            job.records.reserve_exact(usize::from(record.is_some()));
            job.records.extend(record);
        }
        self.set_phase(id, Phase::Running(Box::new(attempt)));
    }

    /// Counts the job's attempt as started at `stamp`.
    pub(super) fn record_start(&mut self, stamp: Stamp, id: JobId, nodes: u32, nodelist: String) {
        self.count_first_start(id);
        if let Some(job) = self.job_mut(id) {
            job.attempts += 1;
            job.record_event(stamp, Event::Start { nodes, nodelist });
            if let Some(record) = job.open_record() {
                record.began = stamp.wall;
            }
        }
    }

    /// Undoes [`Self::record_start`] for a retracted attempt. This is needed only before cluster version 2,
    /// when a prefilled attempt was counted as started at once.
    fn undo_start(&mut self, id: JobId) {
        let Some(job) = self.job_mut(id) else { return };
        job.attempts -= 1;
        let is_start = |(_, event): &(_, Event)| matches!(event, Event::Start { .. });
        if let Some(start) = job.events.iter().rposition(is_start) {
            job.events.remove(start);
        }
        if job.attempts == 0
            && let Some(record) = self.submission_mut(id)
        {
            record.unstarted += 1;
        }
    }

    /// Frees the job's resources on one node. With `keeps_writing`, the node stays in the attempt without
    /// resources, to write the output files.
    pub(super) fn free_share(&mut self, id: JobId, node: NodeId, keeps_writing: bool) {
        let Some(attempt) = self.attempt_mut(id) else {
            return;
        };
        if let Some((runner, resources)) = attempt.remaining.remove(&node) {
            let (is_prefilled, resources) =
                (attempt.is_prefilled, attempt.held(&resources).into_owned());
            if keeps_writing {
                let nothing = Resources::default();
                attempt.remaining.insert(node, (runner, nothing));
                attempt.idle_writer = Some(node);
            }
            match is_prefilled {
                true => self.ledger.free_prefilled(node, &resources),
                false => self.free_on_node(id, node, &resources),
            }
            self.leave_node(id, node);
        }
    }

    /// Ends an attempt that has no tasks left: closes its record, and requeues or finishes its job. The
    /// resources of each node were freed when its tasks ended. A part that waits for the parent's
    /// [`JobCommand::Close`] only reports its end.
    pub(super) fn release(&mut self, stamp: Stamp, id: JobId) {
        let Some(attempt) = self.attempt_of(id) else {
            return;
        };
        let awaits_close = attempt.awaits_close;
        let held_for = self.measured_time(id);
        if self.remote_origin(id).is_some() {
            let end = ShareEnd {
                usage: attempt.usage,
                held_for,
                ..attempt.summary()
            };
            self.send_report(id, JobReport::Ended(end));
        }
        self.charge(stamp.uptime, id, None, held_for);
        if awaits_close {
            return;
        }
        let delegation = self.delegation_of(id);
        if delegation.is_some_and(|delegation| delegation.has_span) {
            self.send_command(id, JobCommand::Close);
        }
        self.deactivate(id);
        self.forget_handovers(id);
        let Some(job) = self.job_mut(id) else { return };
        let Phase::Running(mut attempt) = std::mem::replace(&mut job.phase, Phase::Pending) else {
            return;
        };
        // A node samples its memory, and may have missed a short step.
        let steps_peak_kib = job.steps.as_deref().map_or(0, StepLog::current_peak_kib);
        attempt.usage.peak_kib = attempt.usage.peak_kib.max(steps_peak_kib);
        let end_cause = attempt.end_cause.as_ref().map(|&(cause, _)| cause);
        let is_lost = end_cause == Some(EndCause::NodeLost);
        let is_retracted = attempt.is_prefilled && end_cause == Some(EndCause::Returned);
        let is_queued = attempt.desired_state.is_queued;
        job.retractions += u32::from(is_retracted);
        let is_requeued = attempt.is_requeued() && job.user_requeues.is_some();
        if let Some(requeues) = &mut job.user_requeues {
            requeues.attempts += u32::from(is_requeued);
        }
        let is_preempted = end_cause == Some(EndCause::PreemptedForRequeue);
        job.preemptions += u32::from(is_preempted);
        if is_queued && (is_lost || is_requeued) {
            (job.attempts, job.lost_in_queue) = (job.attempts + 1, job.lost_in_queue + 1);
        }
        if is_retracted || (is_queued && !is_lost && attempt.exit.is_none()) {
            job.records.pop_if(|record| record.ended.is_none());
        } else if let Some(record) = job.open_record() {
            (record.ended, record.usage) = (Some(stamp.wall), attempt.usage);
            (record.exit, record.end_cause) = (attempt.exit, end_cause);
            (attempt.suspension.iter())
                .for_each(|last| record.add_suspension(stamp.uptime.saturating_sub(last.since)));
        }
        self.end_steps(stamp, id);
        self.dismiss_secondaries(stamp, id);
        let is_requeueable = self
            .spec(id)
            .is_some_and(|spec| spec.kind == JobKind::Background { requeue: true });
        if is_retracted {
            if !is_queued {
                self.undo_start(id);
            }
            self.enter_pending(id);
        } else if is_requeued
            || (is_preempted && is_requeueable)
            || (is_lost && self.may_requeue(id))
        {
            self.enter_queue_again(stamp, id);
        } else {
            // The job may have been held for a requeue, and then cancelled.
            self.clear_deferred(id);
            self.count_first_start(id);
            let mut outcome = Outcome::new(attempt.exit, attempt.end_cause);
            outcome.usage = Some(attempt.usage);
            outcome.reason = outcome.reason.or(attempt.failed_task.map(Into::into));
            match self
                .primary_of(id)
                .filter(|_| !self.components(id).is_empty())
            {
                Some(primary) => self.release_component(stamp, id, primary, outcome),
                None => self.finish(stamp, id, outcome),
            }
        }
        self.effects
            .push(Effect::AttemptEnded(attempt.id, attempt.layout));
    }
}

fn open_record(
    stamp: Stamp,
    number: u32,
    allocation: &Allocation,
    attempt: &Attempt,
) -> AttemptRecord {
    let mut record = AttemptRecord {
        number,
        partition: allocation.partition.clone(),
        nodes: attempt.layout.shares().len() as u32,
        billing_weights: (allocation.holding.as_ref())
            .and_then(|held| held.billing_weights.clone()),
        began: stamp.wall,
        reservation: allocation.reservation.as_deref().map(Into::into),
        ..AttemptRecord::default()
    };
    if attempt.nodelist.len() <= MAX_RECORDED_NODELIST_BYTES {
        record.nodelist.clone_from(&attempt.nodelist);
    }
    for (_, resources) in attempt.remaining.values() {
        record.cores += u64::from(resources.cores);
        record.gpus += u64::from(resources.counted_gpus());
        record.memory = record.memory.saturating_add(resources.memory);
    }
    record
}
