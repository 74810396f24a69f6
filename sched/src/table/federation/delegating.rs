//! The parent's side of a delegation: sending jobs to children, and taking them back.

use crate::policy::Proposal;
use crate::table::JobTable;
use crate::{
    AttemptId, ClusterVersion, Delegated, Delegation, DelegationAction, DelegationId,
    DelegationPlan, DelegationRequest, EndCause, Event, Job, JobBatch, JobCommand, JobFact, JobId,
    JobKind, JobMessage, JobReason, JobSpan, JobSpec, LinkId, NamedLayout, Part, PartPlan, Phase,
    RemoteOrigin, Rules, Stamp, TimeLimit, Tolerate, hostlist, worse_end,
};

impl JobTable {
    /// All delegations, oldest first.
    pub fn delegations(&self) -> impl Iterator<Item = (DelegationId, &Delegation)> {
        self.delegations.iter()
    }

    /// The delegations that have jobs which have not started, oldest first.
    pub fn waiting_delegations(
        &self,
    ) -> impl DoubleEndedIterator<Item = (DelegationId, &Delegation)> {
        self.delegations.waiting()
    }

    /// The delegation with this id.
    pub fn delegation(&self, id: DelegationId) -> Option<&Delegation> {
        self.delegations.get(id)
    }

    /// The delegation that a job is in.
    pub fn delegation_of(&self, id: JobId) -> Option<&Delegation> {
        self.delegation(self.job(id)?.delegation()?)
    }

    /// The job at `offset` in a delegation, if the job is still in it and the child at `link` has a part of
    /// it.
    pub fn delegated_job(
        &self,
        link: LinkId,
        delegation_id: DelegationId,
        offset: u64,
    ) -> Option<JobId> {
        let delegation = self.delegation(delegation_id)?;
        delegation.part(link)?;
        let id = JobId(delegation.jobs.start.checked_add(offset)?);
        (self.job(id)?.delegation() == Some(delegation_id)).then_some(id)
    }

    /// Applies a decision of the delegation planner, as far as it is still valid. The caller must have
    /// checked that the children of a new delegation take jobs.
    pub fn apply_delegation_action(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        action: DelegationAction,
    ) {
        match action {
            DelegationAction::Delegate(plan) => self.delegate(stamp, rules, plan),
            DelegationAction::Recall(ids) => {
                for id in ids.map(JobId) {
                    if self.version < ClusterVersion::V2 || !self.awaits_approval(id) {
                        self.recall(stamp, id, None);
                    }
                }
            }
            DelegationAction::Fail(id) => {
                let job = self.job(id).filter(|_| self.pending.contains(&id));
                let mut events = job.into_iter().flat_map(|job| &job.events).rev();
                let last_refusal = events.find_map(|(_, event)| match event {
                    Event::Return(refusal) => refusal.clone(),
                    _ => None,
                });
                if let Some(reason) = last_refusal {
                    self.end_with_cause(stamp, id, EndCause::Spawn, reason);
                }
            }
            DelegationAction::FailTooLarge(id) if self.pending.contains(&id) => {
                self.end_with_fact(stamp, id, EndCause::Spawn, JobFact::TooLargeForParts);
            }
            DelegationAction::FailTooLarge(_) => {}
        }
    }

    /// Whether the job is delegated, and not known to have started.
    pub(in crate::table) fn waits_in_child(&self, id: JobId) -> bool {
        self.job(id).and_then(Job::delegated).is_some()
    }

    /// Whether this instance has told its own parent that the delegated job is ready to start. The parent's
    /// approval may be on its way, so recalling the job just to move it would make it fail.
    pub(crate) fn awaits_approval(&self, id: JobId) -> bool {
        let delegated = self.job(id).and_then(Job::delegated);
        delegated.is_some_and(|waiting| waiting.prepared.is_some())
    }

    /// Delegates consecutive jobs of the plan, beginning with the first that may still leave the queue. Stops
    /// at a job that may not, or that has had a different number of attempts or steps.
    fn delegate(&mut self, stamp: Stamp, rules: &Rules, plan: DelegationPlan) {
        let try_allocate = |table: &mut Self, id| {
            let proposal = Proposal {
                partition: plan.partition,
                size: plan.size,
                nodes: Vec::new(),
            };
            table.recount(stamp.uptime);
            table.allocation_for(stamp, rules, id, plan.update_id, proposal)
        };
        let mut ids = plan.jobs.clone().map(JobId);
        let Some(first) = ids.find(|&id| try_allocate(self, id).is_some()) else {
            return;
        };
        let attempts = |table: &Self, id| table.job(id).map(|job| (job.attempts, job.next_step()));
        let (delegation_id, first_attempts) = (self.delegations.next_id(), attempts(self, first));
        let parts = Vec::from_iter(plan.parts.iter().map(|planned| planned.part.clone()));
        let names = Vec::from_iter(parts.iter().map(Part::child_name)).join(", ");
        let (mut count, mut indices) = (0, Vec::new());
        for id in (first.0..plan.jobs.end).map(JobId) {
            let is_alike = attempts(self, id) == first_attempts;
            let Some(mut allocation) = try_allocate(self, id).filter(|_| is_alike) else {
                break;
            };
            allocation.delegation = Some(delegation_id);
            self.activate(id, allocation);
            let Some(job) = self.job_mut(id) else { return };
            job.phase = Phase::Delegated(Box::default());
            job.record_event(stamp, Event::Delegate(names.clone()));
            indices.extend(job.index);
            count += 1;
        }
        let planned = plan.parts.iter().map(|part| {
            let definition = self.get(first)?.1;
            let layout = plan.layout.as_ref();
            Some(DelegationRequest {
                spec: self.spec_for_child(stamp, first, part, layout)?,
                user: definition.user.clone(),
                environment: definition.environment,
                array: (!indices.is_empty()).then(|| indices.iter().copied().collect()),
                inventory_version: part.inventory_version,
            })
        });
        let requests: Vec<_> = planned.collect::<Option<_>>().unwrap_or_default();
        let first_spec = requests.first().map(|request| &request.spec);
        let Some(remote_origin) = first_spec.and_then(|spec| spec.remote_origin.as_ref()) else {
            return;
        };
        let record = Delegation {
            jobs: first.0..first.0 + u64::from(count),
            parts,
            layout: plan.layout,
            needs_approval: remote_origin.needs_approval,
            has_span: remote_origin.span.is_some(),
            created_at: stamp.uptime,
            unstarted: count,
            remaining: count,
        };
        self.delegations.add(record);
        for (plan, request) in plan.parts.iter().zip(requests) {
            self.send_message(plan.part.link, JobMessage::Delegate(Box::new(request)));
        }
    }

    /// The spec that one child gets. It leaves out what the parent handles itself, such as licences and
    /// requeueing.
    fn spec_for_child(
        &self,
        stamp: Stamp,
        first: JobId,
        PartPlan { part, request, .. }: &PartPlan,
        named_layout: Option<&NamedLayout>,
    ) -> Option<JobSpec> {
        let (job, definition) = self.get(first)?;
        let (mut spec, allocation) = (JobSpec::clone(definition.spec), job.allocation.as_ref()?);
        let delegation = allocation.delegation?;
        let mut origin = match spec.remote_origin.take() {
            Some(existing) => *existing,
            None => RemoteOrigin {
                link: part.link,
                delegation,
                first: AttemptId {
                    job: JobId(definition.submission.members.start),
                    number: job.attempts + 1,
                },
                array: job.index.map(|_| definition.id),
                submitted: job.submit_time(),
                first_step: job.next_step(),
                prefix: String::new(),
                needs_approval: !self.may_requeue(first),
                takes_requeue: spec.kind == JobKind::Background { requeue: true },
                span: None,
            },
        };
        origin.first = origin.attempt_at(definition.offset(first));
        if let Some(layout) = named_layout {
            let whole = origin.span.take().unwrap_or_else(|| JobSpan {
                whole: NamedLayout {
                    nodelist: hostlist::prefixed(&origin.prefix, &layout.nodelist),
                    tasks: layout.tasks.clone(),
                },
                positions: (0..layout.tasks.len() as u32).collect(),
                nonce: stamp.wall.0 as u64,
            });
            let in_whole = |&position: &u32| whole.positions.get(position as usize).copied();
            let positions = part.positions.iter().filter_map(in_whole).collect();
            origin.span = Some(JobSpan { positions, ..whole });
            origin.needs_approval = true;
            // A job can survive the loss of a node only if all its nodes are in one instance.
            if spec.resilience.tolerate == Tolerate::All {
                spec.resilience.tolerate = Tolerate::Start;
            }
            spec.resilience.spare = Default::default();
        }
        (origin.link, origin.delegation) = (part.link, delegation);
        origin.prefix += &part.prefix;
        spec.remote_origin = Some(Box::new(origin));
        spec.request = request.as_deref().cloned().unwrap_or(spec.request);
        spec.request.licenses.clear();
        spec.accounting = None;
        if spec.start_limits.is_set() {
            // This instance ends the job if it stays pending for too long.
            (spec.start_limits.latest_start, spec.start_limits.wait_ends) = (None, None);
        }
        spec.partitions = vec![allocation.partition.clone()];
        spec.time_limit = allocation.time_limit.map_or(spec.time_limit, TimeLimit::Of);
        if let JobKind::Background { requeue } = &mut spec.kind {
            *requeue = false;
        }
        spec.fit_to(self.version);
        Some(spec)
    }

    /// The id of the whole job, if `spec` is that of a [local part](JobSpec::is_local_part).
    pub fn job_of_local_part(&self, spec: &JobSpec) -> Option<JobId> {
        let delegation = self.delegation(spec.remote_origin.as_ref()?.delegation)?;
        spec.is_local_part().then_some(JobId(delegation.jobs.start))
    }

    /// Recalls a job that waits in a child. Returns false, and does nothing, for any other job.
    ///
    /// With a `pending_end`, the job ends once it is back. A job that needs a start approval cannot start
    /// unless this instance sends that approval, so the job is taken back at once, without waiting for the
    /// child's answer.
    pub fn recall(
        &mut self,
        stamp: Stamp,
        id: JobId,
        pending_end: Option<(EndCause, JobReason)>,
    ) -> bool {
        let Some(&Delegation { needs_approval, .. }) = self.delegation_of(id) else {
            return false;
        };
        let Some(delegated) = self.delegated_mut(id) else {
            return false;
        };
        let is_new = !std::mem::replace(&mut delegated.is_recalled, true);
        if let Some(end) = pending_end {
            delegated.pending_end = Some(worse_end(delegated.pending_end.take(), end));
        }
        if needs_approval {
            self.send_command(id, JobCommand::Close);
            self.handle_returned(stamp, id, None);
        } else if is_new {
            self.send_command(id, JobCommand::Recall);
        }
        true
    }

    /// Takes back a job that no child has any more. The job goes back to the queue, or ends if it has a
    /// `pending_end` or has had too many launch failures. `refusal` gives the child that refused the job, and
    /// its reason.
    pub(super) fn handle_returned(
        &mut self,
        stamp: Stamp,
        id: JobId,
        refusal: Option<(LinkId, JobReason)>,
    ) {
        let delegation = self.delegation_of(id);
        let has_parts = delegation.is_some_and(|delegation| delegation.layout.is_some());
        let failure = (self.reason_to_give_up(id)).map(|reason| (EndCause::Spawn, reason.clone()));
        let Some(delegated) = self.take_delegated(id) else {
            return;
        };
        self.deactivate(id);
        let Some(job) = self.job_mut(id) else { return };
        let (link, refusal) = refusal.unzip();
        job.record_event(stamp, Event::Return(refusal));
        if has_parts || link.is_some() {
            let failures = job.launch_failures.get_or_insert_default();
            failures.refused_by.extend(link);
            failures.parts_returned_at = has_parts.then_some(stamp.uptime);
        }
        self.enter_pending(id);
        match delegated.pending_end.or(failure) {
            Some((end_cause, reason)) => self.end_with_cause(stamp, id, end_cause, reason),
            // This instance has told its own parent of prepared nodes that the job no longer has.
            None if delegated.prepared.is_some() => self.return_to_parent(stamp, id),
            None => {}
        }
    }

    /// The last launch fault of a delegated job, if the job has had too many to be tried again.
    fn reason_to_give_up(&self, id: JobId) -> Option<&JobReason> {
        let (job, definition) = self.get(id)?;
        let node_count = match &self.delegation_of(id)?.layout {
            Some(layout) => layout.tasks.len() as u32,
            None => definition.spec.request.nodes.unwrap_or(1),
        };
        let is_fatal = self.version >= ClusterVersion::V2
            && job.launch_failures.as_ref()?.are_too_many(node_count);
        job.last_launch_fault().filter(|_| is_fatal)
    }

    /// Takes a job's [`Delegated`] state, and stops counting the job as unstarted. The caller must change its
    /// phase.
    pub(super) fn take_delegated(&mut self, id: JobId) -> Option<Delegated> {
        let delegated = std::mem::take(self.delegated_mut(id)?);
        let delegation_id = self.job(id)?.delegation()?;
        self.delegations.stop_waiting(delegation_id);
        Some(delegated)
    }

    /// Sends a command to every child that has a part of the job. Does nothing if the job is not delegated.
    pub(in crate::table) fn send_command(&mut self, id: JobId, command: JobCommand) {
        let delegation = self.delegation_of(id);
        let parts = delegation.iter().flat_map(|delegation| &delegation.parts);
        for link in Vec::from_iter(parts.map(|part| part.link)) {
            self.send_command_to(link, id, command.clone());
        }
    }

    pub(super) fn send_command_to(&mut self, link: LinkId, id: JobId, command: JobCommand) {
        if let Some(delegation_id) = self.job(id).and_then(Job::delegation)
            && let Some(delegation) = self.delegation(delegation_id)
        {
            let offset = (id.0 - delegation.jobs.start) as u32;
            let batch = JobBatch::one(delegation_id, offset, command);
            self.send_message(link, JobMessage::Command(batch));
        }
    }

    pub(super) fn delegated_mut(&mut self, id: JobId) -> Option<&mut Delegated> {
        match &mut self.job_mut(id)?.phase {
            Phase::Delegated(delegated) => Some(delegated),
            _ => None,
        }
    }
}
