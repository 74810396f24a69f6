//! Taking in jobs, arrays and execs.

use banyan_api::message::{Error, MAX_SUBMISSIONS, Response};
use banyan_overlay::{Rank, frame};
use banyan_sched::{
    Admission, ClusterVersion, EnvironmentId, Inherited, JobId, JobKind, Origin, QueueState, Share,
    Stamp, Submission, User,
};
use banyan_store::{Blob, Hash};

use super::keys::Key;
use super::{State, Storage};
use crate::protocol::node_of;

/// The longest sentence for one job of many, so that all their answers fit in a frame.
const MAX_REFUSAL_BYTES: usize = 1024;

/// Who hands in some submissions, and what their tasks inherit.
pub(super) struct Submitter {
    user: User,
    origin: Rank,
    environment: Hash,
    /// That blob, unless the state names it already.
    pub blob: Option<Blob>,
}

impl Submitter {
    pub fn new(user: User, origin: Rank, inherited: &Inherited) -> Result<Self, Error> {
        inherited.check().map_err(Error::refused)?;
        let blob = Blob::new(frame::encode(inherited));
        let by = Self::with_stored(user, origin, blob.hash());
        Ok(Self {
            blob: Some(blob),
            ..by
        })
    }

    pub fn with_stored(user: User, origin: Rank, environment: Hash) -> Self {
        Self {
            user,
            origin,
            environment,
            blob: None,
        }
    }

    pub fn origin(&self, points: i64, storage: Storage) -> Origin {
        Origin {
            user: self.user.clone(),
            node: node_of(self.origin),
            environment: EnvironmentId(self.environment.0),
            environment_bytes: (self.blob.as_ref()).map_or(0, |blob| blob.bytes().len() as u64),
            disk_bytes: storage.disk_bytes,
            points,
        }
    }
}

impl State {
    /// Makes the blob of what these jobs inherit, and moves their long commands into it.
    fn submitter(
        &self,
        user: User,
        origin: Rank,
        mut inherited: Inherited,
        jobs: &mut [Submission<()>],
    ) -> Result<Submitter, Error> {
        if self.version() >= ClusterVersion::V2 {
            // A job that fails its check keeps its command, so that it is refused for that.
            for job in jobs.iter_mut().filter(|job| job.check().is_ok()) {
                job.spec.process.store_long_command(&mut inherited);
            }
        }
        Submitter::new(user, origin, &inherited)
    }

    pub(super) fn submit(
        &mut self,
        user: User,
        origin: Rank,
        submission: Submission,
    ) -> Result<Response, Error> {
        let (mut submission, inherited) = submission.replace_inherited(());
        let by = self.submitter(
            user,
            origin,
            inherited,
            std::slice::from_mut(&mut submission),
        )?;
        if submission.spec.kind == JobKind::Exec {
            return self.exec(by, submission);
        }
        let id = self.enqueue(by, submission).map_err(Error::refused)?;
        let (nodes, skipped) = Default::default();
        Ok(Response::Submitted { id, nodes, skipped })
    }

    pub(super) fn submit_all(
        &mut self,
        user: User,
        origin: Rank,
        inherited: Inherited,
        mut jobs: Vec<Submission<()>>,
    ) -> Result<Response, Error> {
        let by = self.submitter(user, origin, inherited, &mut jobs)?;
        let is_background =
            |it: &Submission<()>| matches!(it.spec.kind, JobKind::Background { .. });
        if jobs.len() > MAX_SUBMISSIONS || !jobs.iter().all(is_background) {
            return Err(Error::refused(format!(
                "at most {MAX_SUBMISSIONS} jobs are submitted together, and all in the background"
            )));
        }
        let mut answers = self.enqueue_all(by, jobs);
        for refusal in answers.iter_mut().filter_map(|it| it.as_mut().err()) {
            refusal.truncate(refusal.floor_char_boundary(MAX_REFUSAL_BYTES));
            refusal.shrink_to_fit();
        }
        Ok(Response::SubmittedAll(answers))
    }

    /// This state as it would be after the submission, and the first job of that.
    pub fn with_trial(
        &self,
        now: Stamp,
        user: User,
        mut submission: Submission<()>,
    ) -> Result<(Self, JobId), Error> {
        let jobs = std::slice::from_mut(&mut submission);
        let by = self.submitter(user, Rank(0), Inherited::default(), jobs)?;
        let mut state = self.clone();
        (state.stamp, submission.key) = (now, None);
        let id = state.enqueue(by, submission).map_err(Error::refused)?;
        let first = JobId(state.resolve(id.into())?.start);
        Ok((state, first))
    }

    pub(super) fn enqueue(&mut self, by: Submitter, job: Submission<()>) -> Result<JobId, String> {
        self.enqueue_all(by, vec![job]).remove(0)
    }

    fn enqueue_all(
        &mut self,
        by: Submitter,
        jobs: Vec<Submission<()>>,
    ) -> Vec<Result<JobId, String>> {
        let (rules, nodes) = (&self.settings.rules, self.all_nodes());
        let (mut admission, mut is_any_new) = (Admission::new(rules, &nodes), false);
        let answers = jobs.into_iter().map(|mut submission| {
            let key = (submission.key.as_deref()).map(|key| Key::new(by.user.uid, key));
            if let Some(id) = key.and_then(|key| self.keys.get(key)) {
                return Ok(id);
            }
            submission.check()?;
            let is_closed = |name: &str| self.jobs.queue_state(name) == QueueState::Draining;
            let origin = by.origin(
                admission.admit(&mut submission.spec, is_closed)?,
                self.storage,
            );
            let id = (self.jobs).submit(self.stamp, rules, &self.history, submission, origin)?;
            key.into_iter().for_each(|key| self.keys.insert(key, id));
            is_any_new = true;
            Ok(id)
        });
        let answers = answers.collect();
        self.new_blobs.extend(by.blob.filter(|_| is_any_new));
        answers
    }

    fn exec(&mut self, by: Submitter, submission: Submission<()>) -> Result<Response, Error> {
        submission.check().map_err(Error::refused)?;
        let named = submission.spec.shape.hosts.as_deref();
        let named = named.map(|hosts| self.nodes.find_all(hosts)).transpose()?;
        let wanted = named.unwrap_or_else(|| self.nodes.all().clone());
        let (up, down) = (&wanted & self.nodes.up(), &wanted - self.nodes.up());
        if up.is_empty() {
            return Err(Error::refused(format!(
                "none of the nodes {:?} is up",
                self.nodes.hostlist(&down)
            )));
        }
        let share = |rank| {
            Some(Share {
                node: node_of(rank),
                keeper: self.nodes.get(rank)?.1.keeper?,
                tasks: 1,
                gpus: 0,
            })
        };
        let layout = self.nodes.in_order(&up).filter_map(share).collect();
        let [nodes, skipped] = [up, down].map(|ranks| self.nodes.hostlist(&ranks));
        let (rules, origin) = (&self.settings.rules, by.origin(0, self.storage));
        let id = (self.jobs).submit(self.stamp, rules, &self.history, submission, origin);
        let id = id.map_err(Error::refused)?;
        self.new_blobs.extend(by.blob);
        self.jobs.start_exec(self.stamp, id, layout, &self.nodes);
        Ok(Response::Submitted { id, nodes, skipped })
    }
}
