//! The messages between linked instances: queueing them in a link's outbox, and applying those that arrive.

use std::collections::BTreeMap;

use banyan_api::stream::Chunk;
use banyan_base::{NodeId, cbor};
use banyan_overlay::InstanceId;
use banyan_sched::{
    Admission, ClusterVersion, DelegationId, DelegationRequest, Inherited, JobBatch, JobId,
    JobKind, JobMessage, JobReason, JobReport, LinkId, MAX_TASKS, Profile, QueueState, Role,
    Submission, SubmitterInfo, User, pattern,
};
use banyan_store::{Blob, Hash};
use serde::{Deserialize, Serialize};

use crate::State;
use crate::links::{ChildPolicy, LinkStage, MAX_BATCH_BYTES, MessageBatch};

/// A message from one instance to another.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum PeerMessage {
    /// A delegation or an instruction about delegated jobs from the parent, or a report from the child.
    Jobs(JobMessage),
    /// From the parent: its own id, its parent's, and so on.
    Ancestors(Vec<InstanceId>),
    /// From the child: the nodes that are new or have changed, and the names of the nodes that are gone.
    Nodes(Vec<Profile>, Vec<String>),
    /// From the child: output to store for one job of the delegation. The number is the job's offset within
    /// the delegation.
    Output(DelegationId, u64, Vec<Chunk>),
    /// From the child: it is leaving, and takes no more jobs.
    Leaving,
}

/// Why delegated jobs are returned to the parent without being queued.
enum NotAccepted {
    /// This instance cannot run the jobs, for this reason.
    Refused(String),
    /// This instance cannot take the jobs at the moment.
    NotNow,
}

impl From<String> for NotAccepted {
    fn from(reason: String) -> Self {
        Self::Refused(reason)
    }
}

impl ChildPolicy {
    /// Why the child cannot run the delegated jobs, or `None` if it can.
    fn refusal_reason(&self, request: &DelegationRequest) -> Option<String> {
        let (spec, user, array) = (&request.spec, &request.user, &request.array);
        let remote_origin = spec.remote_origin.as_ref()?;
        let has_valid_span = remote_origin.span.as_ref().is_none_or(|span| {
            let (positions, tasks) = (&span.positions, &span.whole.tasks);
            let part_tasks = positions.iter().map(|&position| &tasks[position as usize]);
            positions.is_sorted_by(|a, b| a < b)
                && positions
                    .last()
                    .is_some_and(|&last| last < tasks.len() as u32)
                && part_tasks.eq(&spec.request.host_tasks)
                && tasks.iter().copied().map(u64::from).sum::<u64>() <= MAX_TASKS.into()
                && array.as_ref().is_none_or(|indices| indices.size() == 1)
        });
        let has_valid_kind = matches!(
            spec.kind,
            JobKind::Background { requeue: false } | JobKind::Foreground
        ) && !matches!(spec.process.role, Role::Relay(_));
        let is_malformed = !has_valid_span || !has_valid_kind;
        (self.user_refusal(user)).or_else(|| is_malformed.then(|| "the job is malformed".into()))
    }

    /// Why the parent may not act as `user` here, or `None` if it may.
    pub(super) fn user_refusal(&self, user: &User) -> Option<String> {
        let owner = &self.owner;
        if owner.uid != 0 && user.uid != owner.uid {
            Some(format!("it runs only jobs of its owner, {}", owner.name))
        } else if owner.uid == 0 && user.has_root() && !self.allows_root {
            Some(
                "it runs no jobs of root (uid 0) or its group for its parent, as it joined without --allow-root"
                    .into(),
            )
        } else {
            None
        }
    }
}

impl State {
    /// Queues a message in the link's outbox. The message is dropped if the link is not yet joined or has
    /// ended, or if the message is too large for a batch. The jobs of a delegation that is too large count as
    /// refused by the child.
    pub(super) fn queue_peer_message(&mut self, to: LinkId, message: &PeerMessage) {
        let link = self.federation.links.get_mut(&to);
        let Some(link) = link.filter(|link| link.is_live()) else {
            return;
        };
        let delegation = match message {
            PeerMessage::Jobs(JobMessage::Delegate(request)) => Some(request),
            _ => None,
        };
        let encoded = cbor::encode(message);
        if encoded.len() < MAX_BATCH_BYTES {
            let environment = delegation.map(|request| Hash(request.environment.0));
            link.outbox.push(encoded, environment);
        } else if let Some(request) = delegation
            && let Some(refusal) =
                returned_report(request, Some("the job is too large to send there".into()))
        {
            self.jobs.handle_report(self.stamp, to, &refusal);
        }
    }

    /// Moves the job table's outgoing messages into the links' outboxes. Messages for [`LinkId::LOCAL`],
    /// which concern the local part of a job, are handled at once.
    pub(crate) fn flush_job_messages(&mut self) {
        while self.jobs.has_messages() {
            for (to, message) in self.jobs.take_messages() {
                self.send_job_message(to, message);
            }
        }
    }

    fn send_job_message(&mut self, to: LinkId, message: JobMessage) {
        if to == LinkId::LOCAL {
            return self.handle_job_message(to, message, &BTreeMap::new());
        }
        self.queue_peer_message(to, &PeerMessage::Jobs(message));
    }

    /// Applies the messages that come next on the link. Duplicates and messages after a gap are skipped.
    pub(super) fn handle_message_batch(&mut self, from: LinkId, batch: MessageBatch) {
        let blobs = batch.environments.into_iter().map(Blob::new);
        let environments = BTreeMap::from_iter(blobs.map(|blob| (blob.hash(), blob)));
        let old_version = self.federation.links[&from].inventory_version;
        for (number, encoded) in (batch.first..u64::MAX).zip(batch.messages) {
            let link = self.federation.links.get_mut(&from);
            let Some(link) = link.filter(|link| link.received == number) else {
                continue;
            };
            link.received += 1;
            if !link.is_live() {
                continue;
            }
            use JobMessage::{Command, Delegate, Probe, ProbeAnswer, Report, WithdrawProbe};
            match (cbor::decode(&encoded), link.is_parent()) {
                (Ok(PeerMessage::Jobs(message @ (Delegate(_) | Command(_)))), true)
                | (Ok(PeerMessage::Jobs(message @ Report(_))), false) => {
                    self.handle_job_message(from, message, &environments)
                }
                (Ok(PeerMessage::Jobs(message @ (Probe(..) | WithdrawProbe(_)))), true)
                | (Ok(PeerMessage::Jobs(message @ ProbeAnswer(..))), false)
                    if link.allows_calls =>
                {
                    self.handle_job_message(from, message, &environments)
                }
                (Ok(PeerMessage::Ancestors(ancestors)), true) => {
                    self.handle_ancestors(from, ancestors)
                }
                (Ok(PeerMessage::Nodes(new, gone)), false) => {
                    self.handle_inventory(from, new, gone)
                }
                (Ok(PeerMessage::Output(delegation, offset, chunks)), false) => {
                    self.handle_child_output(from, delegation, offset, chunks)
                }
                (Ok(PeerMessage::Leaving), false) => _ = self.leave_link(from, false),
                // Skipping an unreadable or misdirected message would leave the two instances at odds.
                _ => self.disconnect(from, false),
            }
        }
        if self.federation.links[&from].inventory_version != old_version {
            self.send_inventory();
        }
    }

    fn handle_job_message(
        &mut self,
        from: LinkId,
        mut message: JobMessage,
        environments: &BTreeMap<Hash, Blob>,
    ) {
        // A reason can contain other reasons. A reason from another instance could be nested too deeply for a
        // snapshot to decode, so it is stored as text.
        if from != LinkId::LOCAL {
            message.word_reason();
        }
        match message {
            JobMessage::Report(batch) => self.jobs.handle_report(self.stamp, from, &batch),
            JobMessage::Command(batch) => {
                let (rules, nodes) = (&self.settings.rules, &self.nodes);
                self.jobs
                    .handle_command(self.stamp, rules, nodes, from, &batch)
            }
            JobMessage::Probe(id, request) => {
                (self.jobs).handle_probe(self.stamp, &self.history, from, id, request)
            }
            JobMessage::WithdrawProbe(id) => self.jobs.handle_probe_withdrawal(from, id),
            JobMessage::ProbeAnswer(id, answer) => {
                self.jobs.handle_probe_answer(self.stamp, from, id, answer)
            }
            JobMessage::Delegate(request) => {
                let refusal = returned_report(&request, None);
                let reason = match self.accept_remote_jobs(from, *request, environments) {
                    Ok(()) => return,
                    Err(NotAccepted::Refused(reason)) => Some(reason.into()),
                    Err(NotAccepted::NotNow) => None,
                };
                if let Some(batch) = refusal {
                    let payload = JobReport::Returned(reason);
                    self.send_job_message(from, JobMessage::Report(JobBatch { payload, ..batch }));
                }
            }
        }
    }

    /// Queues delegated jobs.
    fn accept_remote_jobs(
        &mut self,
        from: LinkId,
        mut request: DelegationRequest,
        environments: &BTreeMap<Hash, Blob>,
    ) -> Result<(), NotAccepted> {
        let (link, mut blob) = (self.federation.links.get(&from), None);
        if let Some(link) = link
            && let Some(policy) = &link.child_policy
        {
            if let Some(reason) = policy.refusal_reason(&request) {
                return Err(NotAccepted::Refused(reason));
            }
            request.spec.partitions = self.open_partitions(policy);
            if link.stage != LinkStage::Joined || request.spec.partitions.is_empty() {
                return Err(NotAccepted::NotNow);
            }
            let lost = || "the job's environment is lost, or too large to send there".to_owned();
            let hash = Hash(request.environment.0);
            let found = environments.get(&hash).ok_or_else(lost)?;
            let inherited: Inherited = cbor::decode(found.bytes()).map_err(|_| lost())?;
            inherited.check()?;
            blob = Some(found.clone());
        }
        let (mut spec, inventory_version) = (request.spec, request.inventory_version);
        let is_outdated = self.version() >= ClusterVersion::V2
            && inventory_version
                .is_some_and(|version| version != self.federation.links[&from].inventory_version);
        let mut remote_origin = spec.remote_origin.take().ok_or(NotAccepted::NotNow)?;
        // Release 0.1 cannot read a long command that is stored in the environment's blob, and refuses such a
        // job for having no command. At cluster version 1 this replica must do the same.
        if self.version() < ClusterVersion::V2 {
            spec.process.stored = None;
        }
        let delegation = remote_origin.delegation;
        if self.jobs.remote_job_ids(from, delegation).is_some() {
            return Ok(());
        }
        if !spec.request.has_size() {
            spec.request.nodes = Some(1);
        }
        let mut submission = Submission {
            spec,
            array: request.array,
            ..Submission::default()
        };
        if submission.spec.is_local() {
            return Err(NotAccepted::Refused(
                "it can run only in the instance that it was submitted to".into(),
            ));
        }
        // A replica of an older release checks only the fields and the symbols that it knows.
        submission.spec.fit_to(self.version());
        submission.check()?;
        if self.version() < ClusterVersion::V2
            && let Some(file) = submission
                .spec
                .process
                .file_patterns()
                .find(|file| pattern::has_symbol(file.as_ref(), "r"))
        {
            return Err(pattern::Error::Unknown(file.clone(), 'r')
                .to_string()
                .into());
        }
        remote_origin.link = from;
        submission.spec.remote_origin = Some(remote_origin);
        let (rules, nodes) = (&self.settings.rules, self.all_nodes());
        let admitted = Admission::new(rules, &nodes, self.jobs.accounts()).admit(
            &mut submission.spec,
            &request.user,
            |_| false,
        );
        let priority = admitted.map_err(|reason| match is_outdated {
            true => NotAccepted::NotNow,
            false => NotAccepted::Refused(reason),
        })?;
        let submitter = SubmitterInfo {
            user: request.user,
            node: NodeId::REMOTE_CLIENT,
            environment: request.environment,
            environment_bytes: blob.as_ref().map_or(0, |blob| blob.bytes().len() as u64),
            disk_bytes: self.storage.disk_bytes,
            priority,
        };
        (self.jobs).submit(self.stamp, rules, &self.history, submission, submitter)?;
        self.new_blobs.extend(blob);
        Ok(())
    }

    /// The partitions that are offered to the parent and whose queues are started.
    pub(super) fn open_partitions(&self, child_policy: &ChildPolicy) -> Vec<String> {
        let offered = self.find_partitions(&child_policy.partitions);
        let mut names = offered.unwrap_or_default();
        names.retain(|name| self.jobs.queue_state(name) == QueueState::Started);
        names
    }

    /// Stores a job's output. The output of a remote job is also forwarded to the parent, in order with the
    /// other messages about the job.
    pub(crate) fn store_and_forward_output(&mut self, id: JobId, chunks: Vec<Chunk>) {
        self.store_output_within_quota(id, &chunks);
        let Some((origin, (_, definition))) = self.jobs.remote_origin(id).zip(self.jobs.get(id))
        else {
            return;
        };
        let (link, delegation, offset) = (origin.link, origin.delegation, definition.offset(id));
        self.flush_job_messages();
        match link {
            LinkId::LOCAL => self.handle_child_output(link, delegation, offset, chunks),
            _ => self.queue_peer_message(link, &PeerMessage::Output(delegation, offset, chunks)),
        }
    }

    fn handle_child_output(
        &mut self,
        from: LinkId,
        delegation: DelegationId,
        offset: u64,
        chunks: Vec<Chunk>,
    ) {
        let job = self.jobs.delegated_job(from, delegation, offset);
        if let Some(id) = job.filter(|&id| self.is_running(id)) {
            self.store_and_forward_output(id, chunks);
        }
    }
}

/// The report that gives all jobs of a delegation back to the parent, when none of them was queued.
fn returned_report(
    request: &DelegationRequest,
    reason: Option<JobReason>,
) -> Option<JobBatch<JobReport>> {
    let delegation = request.spec.remote_origin.as_ref()?.delegation;
    let size = request.array.as_ref().map_or(1, |array| array.size()) as u32;
    Some(JobBatch::all(delegation, size, JobReport::Returned(reason)))
}
