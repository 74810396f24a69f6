//! Checks submissions of jobs, arrays and execs, and adds them to the job table.

use banyan_api::message::{Error, MAX_SUBMISSIONS};
use banyan_base::{NodeId, cbor};
use banyan_sched::{
    Admission, ClusterVersion, EnvironmentId, Inherited, JobId, JobKind, NodeShare, Runner, Stamp,
    Submission, SubmitterInfo, User,
};
use banyan_store::{Blob, Hash};

use crate::answers::{Answer, ChangeResult};
use crate::idempotency::IdempotencyKey;
use crate::{State, StorageStatus};

/// The longest refusal for one job of a `SubmitAll`, so that the answers for all its jobs fit in a frame.
const MAX_REFUSAL_BYTES: usize = 1024;

/// What the submissions of one change have in common: the submitter, and the environment that tasks inherit.
pub(super) struct SubmitContext {
    pub user: User,
    /// The node whose agent took the submission.
    pub origin: NodeId,
    pub environment: Hash,
    pub environment_bytes: u64,
    /// The environment's blob, or `None` if it is stored already.
    pub blob: Option<Blob>,
}

impl SubmitContext {
    pub fn new(user: User, origin: NodeId, inherited: &Inherited) -> Result<Self, Error> {
        inherited.check().map_err(Error::refused)?;
        let blob = Blob::new(cbor::encode(inherited));
        Ok(Self {
            user,
            origin,
            environment: blob.hash(),
            environment_bytes: blob.bytes().len() as u64,
            blob: Some(blob),
        })
    }

    pub fn submitter_info(&self, priority: i64, storage: StorageStatus) -> SubmitterInfo {
        SubmitterInfo {
            user: self.user.clone(),
            node: self.origin,
            environment: EnvironmentId(self.environment.0),
            environment_bytes: self.environment_bytes,
            disk_bytes: storage.disk_bytes,
            priority,
        }
    }
}

impl State {
    /// Moves the jobs' long commands into `inherited`, and encodes `inherited` as the blob of the jobs'
    /// environment.
    fn submit_context(
        &self,
        user: User,
        origin: NodeId,
        mut inherited: Inherited,
        jobs: &mut [Submission<()>],
    ) -> Result<SubmitContext, Error> {
        if self.version() >= ClusterVersion::V2 {
            // An invalid job keeps its command, so that it fails the same check again in `enqueue_all`.
            for job in jobs.iter_mut().filter(|job| job.check().is_ok()) {
                job.spec.process.store_long_command(&mut inherited);
            }
        }
        SubmitContext::new(user, origin, &inherited)
    }

    pub(crate) fn submit(&mut self, user: User, origin: NodeId, submission: Submission) -> Answer {
        let (mut submission, inherited) = submission.replace_inherited(());
        let jobs = std::slice::from_mut(&mut submission);
        let context = self.submit_context(user, origin, inherited, jobs)?;
        if submission.spec.kind == JobKind::Exec {
            return self.submit_exec(context, submission);
        }
        let id = self.enqueue(context, submission).map_err(Error::refused)?;
        let (nodes, skipped) = (String::new(), String::new());
        Ok(ChangeResult::Submitted { id, nodes, skipped })
    }

    pub(crate) fn submit_all(
        &mut self,
        user: User,
        origin: NodeId,
        inherited: Inherited,
        mut jobs: Vec<Submission<()>>,
    ) -> Answer {
        let context = self.submit_context(user, origin, inherited, &mut jobs)?;
        let is_background = |job: &Submission<()>| {
            matches!(job.spec.kind, JobKind::Background { .. }) && job.components.is_empty()
        };
        if jobs.len() > MAX_SUBMISSIONS || !jobs.iter().all(is_background) {
            return Err(Error::refused(format!(
                "at most {MAX_SUBMISSIONS} jobs are submitted together, all in the background, and none heterogeneous"
            )));
        }
        let mut answers = self.enqueue_all(context, jobs);
        for answer in &mut answers {
            if let Err(refusal) = answer {
                refusal.truncate(refusal.floor_char_boundary(MAX_REFUSAL_BYTES));
                refusal.shrink_to_fit();
            }
        }
        Ok(ChangeResult::SubmittedAll(answers))
    }

    /// For a dry run: a copy of this state with the submission queued, and the id of its first job.
    pub fn with_trial_job(
        &self,
        now: Stamp,
        user: User,
        mut submission: Submission<()>,
    ) -> Result<(Self, JobId), Error> {
        let jobs = std::slice::from_mut(&mut submission);
        let context = self.submit_context(user, NodeId(0), Inherited::default(), jobs)?;
        let mut state = self.clone();
        (state.stamp, submission.key) = (now, None);
        let id = state.enqueue(context, submission).map_err(Error::refused)?;
        let first = JobId(state.resolve(id.into())?.start);
        Ok((state, first))
    }

    pub(super) fn enqueue(
        &mut self,
        context: SubmitContext,
        job: Submission<()>,
    ) -> Result<JobId, String> {
        self.enqueue_all(context, vec![job]).remove(0)
    }

    fn enqueue_all(
        &mut self,
        context: SubmitContext,
        jobs: Vec<Submission<()>>,
    ) -> Vec<Result<JobId, String>> {
        let (rules, nodes) = (&self.settings.rules, self.all_nodes());
        let (mut admission, mut is_any_new) =
            (Admission::new(rules, &nodes, self.jobs.accounts()), false);
        let answers = jobs.into_iter().map(|mut submission| {
            let key = submission.key.as_deref();
            let key = key.map(|key| IdempotencyKey::new(context.user.uid, key));
            if let Some(id) = key.and_then(|key| self.idempotency_keys.get(key)) {
                return Ok(id);
            }
            // A replica of an older release checks only the fields that it knows.
            submission.spec.fit_to(self.jobs.version());
            submission.check()?;
            if self.jobs.version() < ClusterVersion::V2 {
                submission.components.clear();
            }
            let priority = self.jobs.admit(
                self.stamp.uptime,
                &mut admission,
                &mut submission,
                &context.user,
            )?;
            let submitter = context.submitter_info(priority, self.storage);
            let id = (self.jobs).submit(self.stamp, rules, &self.history, submission, submitter)?;
            if let Some(key) = key {
                self.idempotency_keys.insert(key, id);
            }
            is_any_new = true;
            Ok(id)
        });
        let answers = answers.collect();
        self.new_blobs.extend(context.blob.filter(|_| is_any_new));
        answers
    }

    /// Starts an exec at once, with one task on each of its nodes that is up.
    fn submit_exec(&mut self, context: SubmitContext, mut submission: Submission<()>) -> Answer {
        submission.spec.fit_to(self.version());
        submission.check().map_err(Error::refused)?;
        let named = submission.spec.request.hosts.as_deref();
        let named = named.map(|hosts| self.nodes.find_all(hosts)).transpose()?;
        let wanted = named.unwrap_or_else(|| self.nodes.all().clone());
        let (up, down) = (&wanted & self.nodes.up(), &wanted - self.nodes.up());
        if up.is_empty() {
            let down = self.nodes.hostlist(&down);
            return Err(Error::refused(format!("none of the nodes {down:?} is up")));
        }
        let share = |node| {
            Some(NodeShare {
                node,
                runner: Runner::Keeper(self.nodes.keeper(node)?),
                tasks: 1,
                gpus: 0,
            })
        };
        let layout = self.nodes.sorted_by_name(&up).filter_map(share).collect();
        let [nodes, skipped] = [up, down].map(|node_ids| self.nodes.hostlist(&node_ids));
        let rules = &self.settings.rules;
        let submitter = context.submitter_info(0, self.storage);
        let id = (self.jobs).submit(self.stamp, rules, &self.history, submission, submitter);
        let id = id.map_err(Error::refused)?;
        self.new_blobs.extend(context.blob);
        self.jobs.start_exec(self.stamp, id, layout, &self.nodes);
        Ok(ChangeResult::Submitted { id, nodes, skipped })
    }
}
