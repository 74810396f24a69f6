//! The child's side of a delegation: carries out the parent's commands, and sends reports to the parent.

use std::iter::zip;
use std::ops::Range;

use banyan_base::NodeId;

use crate::table::JobTable;
use crate::{
    Attempt, ClusterVersion, DelegationId, EndCause, Event, Job, JobBatch, JobCommand, JobFact,
    JobId, JobMessage, JobReport, JobSpan, JobSpec, JobState, Layout, LinkId, NodeCatalog,
    NodeShare, PriorityKey, RemoteOrigin, Rules, Stamp, hostlist,
};

impl RemoteOrigin {
    /// The layout and the hostlist of the whole job, for the keepers of `attempt`. Nodes of other parts have
    /// [remote](NodeId::is_remote) ids, and all nodes have the names that the origin gives them.
    pub fn whole_layout(&self, attempt: &Attempt) -> (Layout, String) {
        let Some(span) = &self.span else {
            let nodelist = hostlist::prefixed(&self.prefix, &attempt.nodelist);
            return (attempt.layout.clone(), nodelist);
        };
        let mut own = zip(&span.positions, attempt.layout.shares()).peekable();
        let shares = (0..).zip(&span.whole.tasks).map(|(position, &tasks)| {
            // A keeper needs no link to the nodes of other parts.
            let remote_share = NodeShare::remote(position, LinkId::LOCAL, tasks);
            own.next_if(|(own_position, _)| **own_position == position)
                .map_or(remote_share, |(_, share)| share)
        });
        (shares.collect(), span.whole.nodelist.clone())
    }
}

impl JobTable {
    /// Where the job came from, if a parent has delegated it.
    pub fn remote_origin(&self, id: JobId) -> Option<&RemoteOrigin> {
        // Most instances have no remote jobs, and need not look the job up.
        self.remote_jobs.get_min()?;
        self.spec(id)?.remote_origin.as_deref()
    }

    /// The whole job, if the job `id` is only a part of it.
    pub(in crate::table) fn span(&self, id: JobId) -> Option<&JobSpan> {
        self.remote_origin(id)?.span.as_ref()
    }

    /// Whether the job is a remote job whose tasks must wait for the parent's start approval.
    pub(in crate::table) fn needs_approval(&self, id: JobId) -> bool {
        self.remote_origin(id)
            .is_some_and(|origin| origin.needs_approval)
    }

    /// The remote jobs from `link` that have not ended.
    pub fn remote_jobs(&self, link: LinkId) -> impl Iterator<Item = JobId> {
        let keys = (link, DelegationId(0))..=(link, DelegationId(u64::MAX));
        let delegations = self.remote_jobs.range(keys);
        let jobs = delegations.flat_map(|(_, ids)| self.range(ids.clone()));
        jobs.filter(|(_, job)| !job.state().has_ended())
            .map(|(id, _)| id)
    }

    /// The priority key of a new job, which would be `own_key` if the job were not a part.
    ///
    /// While a part waits, the other parts keep their nodes idle. So the part overtakes the other remote jobs
    /// from the same parent. That is fair, because the parent has made sure that those jobs are later in the
    /// parent's queue. But it stays behind that parent's earlier parts. Otherwise a split job that is tried
    /// again and again could keep the oldest one from ever getting its nodes.
    pub(in crate::table) fn key_in_queue(
        &self,
        spec: &JobSpec,
        own_key: PriorityKey,
    ) -> PriorityKey {
        let Some(origin) = spec
            .remote_origin
            .as_ref()
            .filter(|origin| origin.span.is_some())
        else {
            return own_key;
        };
        let (mut first, mut last_part) = (own_key, None);
        for id in self.remote_jobs(origin.link) {
            if let Some(job) = self.job(id).filter(|_| self.pending.contains(&id)) {
                first = first.min(job.priority_key.just_before());
                if self.span(id).is_some() && self.version >= ClusterVersion::V2 {
                    last_part = last_part.max(Some(job.priority_key));
                }
            }
        }
        // If two jobs have the same key, the one with the lower id is first in the queue.
        last_part.unwrap_or(first)
    }

    /// The local ids of a delegation's remote jobs, until all of them have ended.
    pub fn remote_job_ids(&self, link: LinkId, delegation_id: DelegationId) -> Option<Range<u64>> {
        self.remote_jobs.get(&(link, delegation_id)).cloned()
    }

    /// Whether the job's first node is in this instance or in a descendant instance. That is always true
    /// unless the job is a part.
    pub(in crate::table) fn has_first_node(&self, id: JobId) -> bool {
        self.span(id)
            .is_none_or(|span| span.positions.first() == Some(&0))
    }

    /// Carries out a command from the parent at `link`, for each job of the batch.
    pub fn handle_command(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        catalog: &impl NodeCatalog,
        link: LinkId,
        batch: &JobBatch<JobCommand>,
    ) {
        let Some(ids) = self.remote_job_ids(link, batch.delegation) else {
            return;
        };
        for offset in batch.offsets(ids.end - ids.start) {
            let id = JobId(ids.start + offset);
            match batch.payload.clone() {
                JobCommand::Recall => self.return_to_parent(stamp, id),
                JobCommand::Start => self.handle_start_approval(stamp, id, catalog),
                JobCommand::Signal(signal) => self.signal(stamp, id, signal),
                JobCommand::SetTimeLimit(limit) if self.active.contains(&id) => {
                    self.set_time_limit(stamp, rules, id, limit.into())
                }
                JobCommand::SetTimeLimit(_) => {}
                JobCommand::Stop(end_cause, reason) => {
                    if matches!(end_cause, EndCause::NodeLost | EndCause::Output) {
                        self.drop_remote_writer(id);
                    }
                    self.end_with_cause(stamp, id, end_cause, reason)
                }
                JobCommand::Detach => self.drop_client(id),
                JobCommand::EndSubinstance => self.end_subinstance(id),
                JobCommand::Close => self.abandon(stamp, id, JobFact::ClosedByParent),
            }
        }
    }

    fn handle_start_approval(&mut self, stamp: Stamp, id: JobId, catalog: &impl NodeCatalog) {
        let Some(job) = self.job(id) else { return };
        if let Some(layout) = job.delegated().and_then(|waiting| waiting.prepared.clone()) {
            self.begin_delegated_attempt(stamp, id, layout);
        } else if let Some(launch) = job.launch()
            && let Some(layout) = launch.prepared.clone()
        {
            let launch = launch.id;
            match self.fit_before_reservations(stamp, launch, &layout) {
                true => self.start_tasks(stamp, launch, layout, catalog),
                false => self.return_to_parent(stamp, id),
            }
        }
    }

    /// Returns a remote job to its parent, unless the job has started.
    pub fn return_to_parent(&mut self, stamp: Stamp, id: JobId) {
        let state = self.job(id).map(Job::state);
        if state.is_some_and(|state| state != JobState::Running) {
            self.end_with_fact(stamp, id, EndCause::Returned, JobFact::ReturnedToParent);
        }
    }

    /// Ends a remote job without waiting for anything from the parent, which may then try the job elsewhere.
    pub fn abandon(&mut self, stamp: Stamp, id: JobId, fact: JobFact) {
        self.return_to_parent(stamp, id);
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.awaits_close = false;
            if attempt.all_tasks_ended() {
                return self.release(stamp, id);
            }
            self.drop_client(id);
            self.drop_remote_writer(id);
        }
        self.end_with_fact(stamp, id, EndCause::NodeLost, fact);
        self.send_command(id, JobCommand::Close);
    }

    /// Clears the attempt's writer if that is a node of another part. That node may be the one that was lost,
    /// and the attempt would then wait for that writer for ever.
    fn drop_remote_writer(&mut self, id: JobId) {
        if let Some(attempt) = self.attempt_mut(id)
            && attempt.desired_state.writer.is_some_and(NodeId::is_remote)
        {
            self.update_desired_state(id, |desired| desired.writer = None);
        }
    }

    /// Passes events about a remote job's nodes on to the parent.
    pub(in crate::table) fn forward_event(&mut self, id: JobId, event: &Event) {
        use Event::{Drain, NodeBack, NodeDown, Replace, Resize, Survive};
        if let NodeDown(_) | NodeBack(_) | Replace(_) | Survive(_) | Drain(_) | Resize { .. } =
            event
        {
            self.send_report(id, JobReport::Event(event.clone()));
        }
    }

    /// Sends a report to the parent, if the job is a remote job.
    pub(in crate::table) fn send_report(&mut self, id: JobId, mut report: JobReport) {
        if let Some((origin, (job, definition))) = self.remote_origin(id).zip(self.get(id)) {
            // Only instances of cluster version 2 pass the time of submission on. The others know no
            // preemption, but requeue a job that has lost a node.
            if let JobReport::Ended(end) | JobReport::Stopping(end) = &mut report
                && let Some((cause, _)) = end
                    .end_cause
                    .as_mut()
                    .filter(|_| origin.submitted.is_none())
            {
                *cause = match *cause {
                    EndCause::Preempted => EndCause::Cancelled,
                    EndCause::PreemptedForRequeue => EndCause::NodeLost,
                    other => other,
                };
            }
            let offset = definition.offset(id) as u32;
            let mut batch = JobBatch::report(origin.delegation, offset, report);
            batch.steps =
                (job.steps.clone()).filter(|_| matches!(batch.payload, JobReport::Ended(_)));
            self.send_message(origin.link, JobMessage::Report(batch));
        }
    }
}
