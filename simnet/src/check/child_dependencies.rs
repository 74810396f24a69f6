//! Checks the jobs that depend on a job of a child instance.

use std::collections::BTreeMap;

use banyan_sched::JobId;
use banyan_state::State;

use super::faults::Fault;
use super::timeline::Timeline;
use super::{Invariant, SimResult};
use crate::job::SubmissionTag;
use crate::{InstanceIndex, Job, Time};

/// For each submission, the child's job or array that it depends on, until that has ended in the child's log.
#[derive(Default)]
pub(super) struct AwaitedJobs(BTreeMap<SubmissionTag, (InstanceIndex, JobId)>);

impl AwaitedJobs {
    pub fn submit(&mut self, tag: SubmissionTag, job: &Job) {
        self.0
            .extend(job.child_dependency.map(|target| (tag, target)));
    }

    /// Takes the latest state of `instance`. Even for a job that ended long ago, the child applies an entry
    /// before it answers.
    pub fn observe(&mut self, instance: InstanceIndex, state: &State) {
        let has_ended = |id: JobId| {
            let ids = state.jobs().resolve(state.history(), id.into());
            ids.is_some_and(|ids| (state.jobs().range(ids)).all(|(_, job)| job.state().has_ended()))
        };
        (self.0).retain(|_, &mut (child, id)| child != instance || !has_ended(id));
    }

    /// Called when a job of the submission leaves the queue.
    pub fn check_dequeue(&self, tag: SubmissionTag, id: JobId) -> SimResult {
        Invariant::AfterChild.require(!self.0.contains_key(&tag), || {
            format!(
                "job {id} leaves the queue before {:?} has ended",
                self.0[&tag]
            )
        })
    }
}

impl Timeline {
    /// Whether the job's dependency may have failed because the link to its child has ended. The parent may learn
    /// of that at any later time.
    pub(super) fn explains_failed_dependency(&self, job: &Job, now: Time) -> bool {
        let run = Time::ZERO..now;
        job.child_dependency.is_some_and(|(child, _)| {
            self.links.was_unlinked(child, &run)
                || self.faults.occurred(Fault::ForcedRecovery, &run)
        })
    }
}
