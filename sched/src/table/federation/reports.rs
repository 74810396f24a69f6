//! The parent's handling of its children's reports, and of children that are lost. A child is trusted only
//! with the jobs that were delegated to it.

use std::time::Duration;

use crate::table::JobTable;
use crate::table::attempts::{MAX_NODELIST_BYTES, NewAttempt, StartMode};
use crate::{
    ClusterVersion, DelegationId, EndCause, Event, Job, JobBatch, JobCommand, JobFact, JobId,
    JobReason, JobReport, JobState, LinkId, MAX_PER_NODE, NamedLayout, NodeShare, Part, Resources,
    Runner, ShareEnd, Stamp, Usage, hostlist,
};

/// The text of a child's reasons is cut to this length, which is more than any reason of this release needs.
const MAX_MESSAGE_BYTES: usize = 2048;
const MAX_FAILED_TASK_BYTES: usize = 512;

/// What a child has measured of one job's end.
#[derive(Clone, Copy, Default)]
struct Measured {
    usage: Usage,
    held_for: Option<Duration>,
}

impl Part {
    /// Cuts a child's text to the maximum length, and puts the child's name before the reason.
    fn attribute(&self, reason: &JobReason, version: ClusterVersion) -> JobReason {
        let reason = match reason.as_text() {
            Some(text) => text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
            None => reason.clone(),
        };
        match self.link {
            LinkId::LOCAL => reason,
            _ => JobReason::new(JobFact::At(self.child_name().into(), reason), version),
        }
    }

    /// Converts a child's report of an end. The result keeps only the exit and its reasons, and treats
    /// a cause that a child may not report as a lost node.
    fn translate_end(&self, end: &ShareEnd, version: ClusterVersion) -> ShareEnd {
        let end_cause = end.end_cause.as_ref().map(|(cause, reason)| match cause {
            EndCause::Returned | EndCause::Requeued => {
                (EndCause::NodeLost, self.attribute(reason, version))
            }
            _ => (*cause, self.attribute(reason, version)),
        });
        let failed_task = end.failed_task.as_ref().map(|text| {
            format!(
                "{}{}",
                self.prefix,
                &text[..text.floor_char_boundary(MAX_FAILED_TASK_BYTES)]
            )
        });
        ShareEnd {
            exit: end.exit,
            failed_task,
            end_cause,
            ..ShareEnd::default()
        }
    }

    /// Converts a child's hostlist to the parent's names. Returns `None` if the list is malformed or too
    /// long, or does not have exactly `count` names, or if `count` is 0.
    fn translate_nodelist(&self, nodelist: &str, count: usize) -> Option<String> {
        let nodelist = hostlist::prefixed(&self.prefix, nodelist);
        let names = hostlist::expand(&nodelist).ok()?;
        let is_valid = nodelist.len() <= MAX_NODELIST_BYTES && count > 0 && names.len() == count;
        is_valid.then_some(nodelist)
    }

    /// Converts a child's event to the parent's names. Returns `None` for an event that a child may not
    /// report.
    fn translate_event(&self, event: &Event, version: ClusterVersion) -> Option<Event> {
        Some(match event {
            Event::NodeDown(name) => Event::NodeDown(self.translate_nodelist(name, 1)?),
            Event::NodeBack(name) => Event::NodeBack(self.translate_nodelist(name, 1)?),
            Event::Replace(reason) => Event::Replace(self.attribute(reason, version)),
            Event::Survive(reason) => Event::Survive(self.attribute(reason, version)),
            Event::Drain(reason) => Event::Drain(self.attribute(reason, version)),
            Event::Resize { nodes, nodelist } if self.positions.is_empty() => {
                let nodelist = self.translate_nodelist(nodelist, *nodes as usize)?;
                let nodes = *nodes;
                Event::Resize { nodes, nodelist }
            }
            _ => return None,
        })
    }
}

impl JobTable {
    /// Checks and applies a report from the child at `link`, for each job of the batch that the child has.
    pub fn handle_report(&mut self, stamp: Stamp, link: LinkId, batch: &JobBatch<JobReport>) {
        let Some((part, size)) = self.part_and_size(batch.delegation, link) else {
            return;
        };
        let report = match &batch.payload {
            JobReport::Placed(NamedLayout { nodelist, tasks }) => {
                let is_valid = tasks.iter().all(|count| (1..=MAX_PER_NODE).contains(count));
                match part.translate_nodelist(nodelist, tasks.len()) {
                    Some(nodelist) if is_valid => {
                        let tasks = tasks.clone();
                        JobReport::Placed(NamedLayout { nodelist, tasks })
                    }
                    _ => {
                        let reason = self.reason_in(&part, JobFact::MalformedPlacement);
                        JobReport::Ended(ShareEnd::with_cause(EndCause::Spawn, reason))
                    }
                }
            }
            JobReport::Event(event) => match part.translate_event(event, self.version) {
                Some(event) => JobReport::Event(event),
                None => return,
            },
            JobReport::Stopping(end) => JobReport::Stopping(part.translate_end(end, self.version)),
            JobReport::Ended(end) => JobReport::Ended(part.translate_end(end, self.version)),
            JobReport::Requeue { .. } if self.version < ClusterVersion::V2 => return,
            JobReport::Requeue { reason, is_held } => JobReport::Requeue {
                reason: part.attribute(reason, self.version),
                is_held: *is_held,
            },
            JobReport::Returned(refusal) => {
                let attribute = |reason| part.attribute(reason, self.version);
                JobReport::Returned(refusal.as_ref().map(attribute))
            }
        };
        let (mut usages, mut times) = (batch.usage.iter().copied(), batch.held_ms.iter().copied());
        for offset in batch.offsets(size) {
            let (cpu_us, peak_kib) = usages.next().unwrap_or_default();
            let measured = Measured {
                usage: Usage { cpu_us, peak_kib },
                held_for: times.next().map(Duration::from_millis),
            };
            if let Some(id) = self.delegated_job(link, batch.delegation, offset) {
                if let Some(log) = &batch.steps {
                    self.append_steps(id, log);
                }
                self.apply_report(stamp, id, &part, &report, measured);
            }
        }
    }

    /// The part that the child at `link` has in a delegation, and the delegation's number of jobs.
    fn part_and_size(&self, id: DelegationId, link: LinkId) -> Option<(Part, u64)> {
        let delegation = self.delegation(id)?;
        Some((delegation.part(link)?.clone(), delegation.size()))
    }

    /// The reason to store for a `fact` about the child that has `part`.
    fn reason_in(&self, part: &Part, fact: JobFact) -> JobReason {
        part.attribute(&self.reason(fact), self.version)
    }

    fn apply_report(
        &mut self,
        stamp: Stamp,
        id: JobId,
        part: &Part,
        report: &JobReport,
        measured: Measured,
    ) {
        match (report, self.waits_in_child(id)) {
            (JobReport::Placed(layout), true) => self.handle_placed(stamp, id, part.link, layout),
            (JobReport::Event(event), is_waiting) => {
                if is_waiting
                    && self.version >= ClusterVersion::V2
                    && matches!(event, Event::Replace(reason) if reason.is_launch_failure())
                    && let Some(job) = self.job_mut(id)
                {
                    job.launch_failures.get_or_insert_default().node_failures += 1;
                }
                self.record_event(stamp, id, event.clone());
            }
            (JobReport::Stopping(end), false) => self.propagate_end_cause(stamp, id, end),
            (JobReport::Ended(end), false) => {
                let loss = self.as_node_loss(part, end);
                self.end_part(stamp, id, part, loss.as_ref().unwrap_or(end), measured);
            }
            (JobReport::Ended(end), true) => {
                let (end_cause, reason) = end.end_cause.clone().unwrap_or_else(|| {
                    let reason = self.reason_in(part, JobFact::EndedUnstarted);
                    (EndCause::Spawn, reason)
                });
                self.end_unstarted(stamp, id, end_cause, reason);
            }
            (JobReport::Returned(refusal), true) => {
                if !part.positions.is_empty() {
                    self.send_command(id, JobCommand::Close);
                }
                self.handle_returned(stamp, id, refusal.clone().map(|reason| (part.link, reason)));
            }
            (JobReport::Returned(_), false) => {
                let reason = self.reason_in(part, JobFact::ReturnedAfterApproval);
                let end = ShareEnd::with_cause(EndCause::NodeLost, reason);
                let held_for = Some(Duration::ZERO);
                self.end_part(
                    stamp,
                    id,
                    part,
                    &end,
                    Measured {
                        held_for,
                        ..measured
                    },
                );
            }
            // The job may have been cancelled meanwhile, and is then not requeued.
            (JobReport::Requeue { reason, is_held }, false) => {
                _ = self.requeue(stamp, id, reason.clone(), *is_held)
            }
            (JobReport::Placed(_), false)
            | (JobReport::Stopping(_) | JobReport::Requeue { .. }, true) => {}
        }
    }

    /// Converts the end of a part whose launch failed after the start approval into a node loss. That stops
    /// the other parts, which would otherwise wait for this part's ranks and output. Returns `None` for any
    /// other end.
    fn as_node_loss(&self, part: &Part, end: &ShareEnd) -> Option<ShareEnd> {
        let (end_cause, reason) = end.end_cause.as_ref()?;
        let is_unstarted = *end_cause == EndCause::Spawn && end.exit.is_none();
        (is_unstarted && !part.positions.is_empty() && self.version >= ClusterVersion::V2)
            .then(|| ShareEnd::with_cause(EndCause::NodeLost, reason.clone()))
    }

    /// Handles a child's report that a job has started or is ready. Once all parts are ready, this begins the
    /// attempt, or asks this instance's own parent for approval if the job needs that.
    fn handle_placed(&mut self, stamp: Stamp, id: JobId, link: LinkId, layout: &NamedLayout) {
        let delegation_id = self.job(id).and_then(Job::delegation);
        let placed = delegation_id.and_then(|id| match self.delegation(id)?.layout {
            Some(_) => self.delegations.mark_ready(id, link),
            None => Some(layout.clone()),
        });
        let Some(placed) = placed else {
            return;
        };
        if !self.needs_approval(id) {
            self.begin_delegated_attempt(stamp, id, placed);
        } else if let Some(delegated) = self.delegated_mut(id) {
            delegated.prepared = Some(placed.clone());
            self.send_report(id, JobReport::Placed(placed));
        }
    }

    /// Begins the attempt of a job that the children have started, or are ready to start. Sends the start
    /// approval if they wait for one.
    pub(super) fn begin_delegated_attempt(&mut self, stamp: Stamp, id: JobId, placed: NamedLayout) {
        let Some(delegation) = self.delegation_of(id) else {
            return;
        };
        let mut links = vec![delegation.parts[0].link; placed.tasks.len()];
        for part in &delegation.parts {
            for &position in &part.positions {
                links[position as usize] = part.link;
            }
        }
        let span = self.span(id);
        let share = |(index, (&tasks, link)): (usize, (&u32, LinkId))| {
            let position = span.and_then(|span| span.positions.get(index).copied());
            NodeShare::remote(position.unwrap_or(index as u32), link, tasks)
        };
        let shares = placed.tasks.iter().zip(links).enumerate().map(share);
        let new = NewAttempt {
            mode: StartMode::Delegated,
            layout: shares.collect(),
            nodelist: placed.nodelist,
            resources: vec![Resources::default(); placed.tasks.len()],
            has_current_keepers: false,
        };
        if delegation.needs_approval {
            self.send_command(id, JobCommand::Start);
        }
        let Some(delegated) = self.take_delegated(id) else {
            return;
        };
        self.clear_deferred(id);
        self.scale_holding(id, new.resources.len() as u64);
        self.record_transition(id, JobState::Starting);
        self.allocate(stamp, id, new);
        if let Some((end_cause, reason)) = delegated.pending_end
            && end_cause != EndCause::Returned
        {
            self.end_with_cause(stamp, id, end_cause, reason);
        }
    }

    fn propagate_end_cause(&mut self, stamp: Stamp, id: JobId, end: &ShareEnd) {
        match (end.end_cause.clone(), self.attempt_mut(id)) {
            (Some((EndCause::Mpi, reason)), Some(attempt)) => {
                let (attempt, exit) = (attempt.id, end.exit);
                self.handle_mpi_failure(stamp, attempt, exit, reason)
            }
            // The child was told of the requeue, or of another part's preemption, as a cancellation.
            (Some((EndCause::Cancelled, _)), Some(attempt))
                if attempt.is_requeued()
                    || attempt
                        .end_cause
                        .as_ref()
                        .is_some_and(|(cause, _)| cause.is_preemption()) => {}
            (Some((end_cause, reason)), _) => self.end_with_cause(stamp, id, end_cause, reason),
            (None, _) => {}
        }
    }

    /// Handles the end of one child's tasks of a running job. A part may report two ends, if it fails to
    /// write the output files after its own tasks have ended.
    fn end_part(
        &mut self,
        stamp: Stamp,
        id: JobId,
        part: &Part,
        end: &ShareEnd,
        measured: Measured,
    ) {
        self.propagate_end_cause(stamp, id, end);
        let (is_subinstance, has_first_node) = (self.is_subinstance(id), self.has_first_node(id));
        let version = self.version;
        let Some(attempt) = self.attempt_mut(id) else {
            return;
        };
        let is_in_part = |share: &NodeShare| share.runner == Runner::Instance(part.link);
        let has_command =
            has_first_node && attempt.layout.share(0).as_ref().is_some_and(is_in_part);
        let before = attempt.remaining.len();
        for share in attempt.layout.shares().filter(is_in_part) {
            attempt.remaining.remove(&share.node);
        }
        if attempt.remaining.len() == before {
            return;
        }
        attempt.usage.add(measured.usage);
        if has_command || !is_subinstance {
            attempt.merge_exit(end, version);
        }
        let is_last = attempt.all_tasks_ended();
        self.measure_part(stamp, id, part.weight, measured.held_for);
        if is_last {
            self.release(stamp, id);
        } else if is_subinstance && has_command {
            self.end_subinstance(id);
        }
    }

    /// Handles the end of a delegated job that was not known to have started.
    ///
    /// If the child was lost and the job needed a start approval, the job cannot have started, and is simply
    /// taken back. A job that needed no approval may have started, so the loss uses up an attempt.
    fn end_unstarted(&mut self, stamp: Stamp, id: JobId, end_cause: EndCause, reason: JobReason) {
        let Some(delegation) = self.delegation_of(id) else {
            return;
        };
        if end_cause == EndCause::NodeLost && delegation.needs_approval {
            self.recall(stamp, id, None);
            return;
        }
        self.send_command(id, JobCommand::Close);
        let Some(delegated) = self.take_delegated(id) else {
            return;
        };
        self.deactivate(id);
        let pending_end = delegated
            .pending_end
            .filter(|(cause, _)| *cause != EndCause::Returned);
        let (end_cause, reason) = pending_end.unwrap_or((end_cause, reason));
        if end_cause == EndCause::NodeLost {
            self.count_first_start(id);
            let Some(job) = self.job_mut(id) else { return };
            job.attempts += 1;
            if self.may_requeue(id) {
                self.push_event(stamp, id, Event::EndCause(end_cause, reason));
                return self.enter_queue_again(stamp, id);
            }
        }
        self.clear_deferred(id);
        self.end_without_attempt(stamp, id, end_cause, reason);
    }

    /// Gives up on the jobs that the child at `link` has in a delegation. `fact` makes the reason from the
    /// child's name.
    pub fn handle_lost_delegation(
        &mut self,
        stamp: Stamp,
        link: LinkId,
        id: DelegationId,
        fact: fn(String) -> JobFact,
    ) {
        let Some((part, size)) = self.part_and_size(id, link) else {
            return;
        };
        let reason = self.reason(fact(part.child_name().into()));
        let report = JobReport::Ended(ShareEnd::with_cause(EndCause::NodeLost, reason));
        for offset in 0..size {
            if let Some(job) = self.delegated_job(link, id, offset)
                && self.awaits_child(job, link)
            {
                // A job that has not started gets its `Close` from `apply_report`.
                if self.attempt_mut(job).is_some() {
                    self.send_command_to(link, job, JobCommand::Close);
                }
                self.apply_report(stamp, job, &part, &report, Measured::default());
            }
        }
    }

    /// Whether the job still needs the child at `link`. The job needs a child until that child's tasks have
    /// ended. If the child may be writing the output files, the job needs it for as long as the job runs.
    pub fn awaits_child(&self, id: JobId, link: LinkId) -> bool {
        let Some((job, definition)) = self.get(id) else {
            return false;
        };
        job.attempt().is_none_or(|attempt| {
            let may_write = definition.spec.process.has_files() && !attempt.desired_state.stop;
            let mut shares = attempt.layout.shares().enumerate();
            shares.any(|(index, share)| {
                share.runner == Runner::Instance(link)
                    && (attempt.remaining.contains_key(&share.node) || (index == 0 && may_write))
            })
        })
    }
}
