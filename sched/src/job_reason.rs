//! The reasons in a job's outcome and events, and their wording.

use serde::{Deserialize, Serialize};

use crate::{Condition, EndCause, JobId, Limit, Reason};

/// Why a job ended, or why one of its events happened.
pub type JobReason = Reason<JobFact>;

/// A reason that arises while a log entry is applied, stored as data and not as text. Nodes, users and
/// instances are given by their names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the wording describes each variant")]
pub enum JobFact {
    /// Wraps a reason with the hostlist, or the name of the child instance, that it concerns.
    #[error("{0}: {1}")]
    At(String, JobReason),
    #[error("cancelled by {user}")]
    Cancelled { user: String },
    #[error("requeued by {user}")]
    Requeued { user: String },
    #[error("suspended by {user}")]
    Suspended { user: String },
    #[error("its client went away")]
    ClientGone,
    #[error("its dependency {0} can no longer be met")]
    DependencyFailed(Condition),
    #[error("it could no longer end by its deadline")]
    DeadlineMissed,
    #[error("its resources were not free in time for --immediate")]
    NotImmediate,
    #[error("the budget {0} of {1:?} is spent")]
    BudgetSpent(Limit, String),
    #[error("preempted by job {0}")]
    Preempted(JobId),
    #[error("its reservation {0:?} has ended")]
    ReservationEnded(String),
    #[error("job {0}, to which it belongs, has stopped")]
    PrimaryStopped(JobId),
    #[error("its component {0} has stopped")]
    ComponentStopped(JobId),
    #[error("its burst buffer could not be staged in: {0}")]
    StageInFailed(String),
    #[error("its burst buffer could not be staged out: {0}")]
    StageOutFailed(String),
    #[error("the instance was shut down")]
    Shutdown,
    #[error("the council was lost, and it may have started already")]
    CouncilLost,
    #[error("the names of its nodes do not fold into {max_bytes} bytes")]
    NodelistTooLong { max_bytes: usize },
    #[error("node {0} {1}")]
    NodeLost(String, NodeLoss),

    // Why a node is dropped from a launch.
    #[error("it {0}")]
    CandidateLost(NodeLoss),
    #[error("it was not ready within the launch timeout")]
    CandidateLate,
    #[error("it does not answer")]
    CandidateSilent,
    #[error("enough other nodes were ready first")]
    CandidateNotNeeded,

    // About a delegated job.
    #[error("the list of its nodes is too long to lend it in parts")]
    TooLargeForParts,
    #[error("the names of the job's nodes are malformed or too long")]
    MalformedPlacement,
    #[error("it has ended without starting")]
    EndedUnstarted,
    #[error("its nodes were given up before the go had come")]
    ReturnedAfterApproval,
    #[error("instance {0} was lost")]
    ChildLost(String),
    #[error("instance {0} has left")]
    ChildLeft(String),

    // About a dependency on a child's job.
    #[error("its dependency {0} names a job or an array that the child does not know")]
    DependencyUnknown(Condition),
    #[error("its dependency {0} can no longer be met, as the child has left")]
    DependencyUnlinked(Condition),

    // About a remote job.
    #[error("it went back to the parent")]
    ReturnedToParent,
    #[error("the parent has given it up")]
    ClosedByParent,
    #[error("it lost contact with its parent")]
    ParentLost,
    #[error("this instance has left its parent")]
    ParentLeft,
}

impl JobReason {
    /// Whether a node that was dropped from a launch for this reason counts toward the job's limit on node
    /// failures. A failed prolog or directory check, which a keeper describes in text, and a missed launch
    /// timeout count, because the job may have caused them. A node that was lost or not needed does not.
    pub(crate) fn is_launch_failure(&self) -> bool {
        match self {
            Self::Text(_) => true,
            Self::Fact(fact) => match &fact[0] {
                JobFact::At(_, reason) => reason.is_launch_failure(),
                fact => *fact == JobFact::CandidateLate,
            },
        }
    }
}

/// How a job has lost a node. The wording follows the node's name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the wording describes each variant")]
pub enum NodeLoss {
    #[error("is down")]
    Down,
    #[error("was lost")]
    StayedDown,
    #[error("was marked down")]
    MarkedDown,
    #[error("has restarted")]
    Restarted,
    #[error("came back without its tasks")]
    BackWithoutTasks,
    #[error("was removed")]
    Removed,
    #[error("was replaced")]
    Replaced,
}

/// Whichever of `old` and `new` has the cause of higher precedence. If the causes are equal, the reasons
/// decide: a `Reason::Text` wins over a `Reason::Fact`, of two texts the one that sorts last wins, and of two
/// facts `new` wins.
pub fn worse_end(
    old: Option<(EndCause, JobReason)>,
    new: (EndCause, JobReason),
) -> (EndCause, JobReason) {
    let is_worse =
        |old: &(EndCause, JobReason)| (old.0, old.1.as_text()) > (new.0, new.1.as_text());
    old.filter(is_worse).unwrap_or(new)
}
