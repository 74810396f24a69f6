//! What the spec of a remote job says about the instance that it came from.

use serde::{Deserialize, Serialize};

use crate::{AttemptId, DelegationId, JobId, LinkId, NamedLayout, Timestamp};

/// Where a remote job came from, stored in [`JobSpec::remote_origin`](crate::JobSpec::remote_origin).
/// The job's **origin** is the instance to which it was submitted, which may be several links up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoteOrigin {
    /// The link over which the job came.
    pub link: LinkId,
    /// The delegation that the job came in.
    #[serde(rename = "loan")]
    pub delegation: DelegationId,
    /// The job id and attempt number that the delegation's first member has at the origin.
    pub first: AttemptId,
    /// The id of the job's array at the origin.
    pub array: Option<JobId>,
    /// When the job was submitted at the origin. `None` if the job has passed through an instance of cluster
    /// version 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Timestamp>,
    /// The number of the job's first step here, which follows the steps of its earlier attempts.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub first_step: u64,
    /// What the origin puts before the names of this instance's nodes, such as `east/`.
    pub prefix: String,
    /// Whether the tasks wait for [`JobCommand::Start`](crate::JobCommand::Start) once their nodes are ready.
    #[serde(rename = "needs_go")]
    pub needs_approval: bool,
    /// Whether a user may requeue the job here. That needs every instance up to the origin to know
    /// [`JobReport::Requeue`](crate::JobReport::Requeue), so one of cluster version 1 clears this.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub takes_requeue: bool,
    /// Describes the whole job, if this remote job is only a part of it.
    pub span: Option<JobSpan>,
}

/// A job that runs in several instances, as one of its parts sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpan {
    /// All nodes of the job, with the names that they have at the origin.
    pub whole: NamedLayout,
    /// The positions of this part's nodes in `whole`, ascending.
    pub positions: Vec<u32>,
    /// Distinguishes the job from other jobs on the same machines.
    pub nonce: u64,
}

impl RemoteOrigin {
    /// The job id and attempt number that the member at `offset` has at the origin.
    pub fn attempt_at(&self, offset: u64) -> AttemptId {
        let job = JobId(self.first.job.0.saturating_add(offset));
        AttemptId { job, ..self.first }
    }
}
