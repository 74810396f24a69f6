//! How an update passes the site's submit hook. The hook runs on the client's agent, but only the leader knows
//! the jobs. So the agent first sends the update with [`HookReview::Wanted`], gets the jobs in place of an
//! answer, and then repeats the call with the hook's decision. Clients see none of this.

use banyan_sched::{JobId, JobSpec, JobUpdate, Submission, User};
use serde::{Deserialize, Serialize};

/// How far the submit hook has got with an update. Only an agent sets this, and it counts from cluster
/// version 2 on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HookReview {
    /// The leader is to answer with the [`UpdatePreviews`] from this spec on.
    Wanted(SpecId),
    /// The hook allows the update for the jobs that have these specs, which are sorted. If it would change any
    /// other job it is refused, as two updates that are each allowed may not be allowed together.
    Passed(Vec<SpecId>),
    /// The hook refuses the update, for this reason. The hook may run again if the client repeats the call,
    /// and only the log can make sure that the call has just one outcome.
    Refused(String),
}

/// Names the spec that some jobs of one submission share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SpecId(
    /// The id of the job or array.
    pub JobId,
    /// The jobs' [`update_id`](banyan_sched::Job::update_id).
    pub u64,
);

/// One page of what an update would do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpdatePreviews {
    /// The spec that was given in [`HookReview::Wanted`].
    pub from: SpecId,
    /// One item for each spec, in ascending order.
    pub items: Vec<UpdatePreview>,
    /// Where the next page begins, or `None` if this is the last.
    pub next: Option<SpecId>,
}

/// What an update would do to the jobs that share one spec.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpdatePreview {
    /// Which spec this is.
    pub id: SpecId,
    /// The jobs' owner.
    pub owner: User,
    /// The jobs as they are now. Of its process, the spec has only the command.
    pub before: Submission<()>,
    /// The spec after the update, without its process, which no update changes.
    pub spec: JobSpec,
}

impl UpdatePreview {
    /// The jobs as they would be after `update`, which is the update that was previewed.
    pub fn after(&self, update: &JobUpdate) -> Submission<()> {
        let mut job = self.before.clone();
        job.spec = JobSpec {
            process: job.spec.process,
            ..self.spec.clone()
        };
        job.deferral.begin = update.begin.or(job.deferral.begin);
        if let Some(dependency) = &update.dependency {
            job.deferral.dependency =
                Some(dependency.clone()).filter(|new| !new.conditions.is_empty());
        }
        if let Some((array, throttle)) = job.array.as_mut().zip(update.throttle) {
            array.throttle = (throttle > 0).then_some(throttle);
        }
        job
    }
}
