//! The ids of jobs, attempts, keepers, links, delegations, environments, associations and QOS.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The id of a job or an array. Never reused within an instance.
///
/// It is displayed as the job's full id: see [`name_jobs_inside`](crate::name_jobs_inside).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct JobId(pub u64);

impl JobId {
    /// Execs and [local parts](crate::JobSpec::is_local_part) are numbered from here, so that they use up no
    /// ordinary job ids.
    pub(crate) const FIRST_UNLISTED: Self = Self(1 << 62);

    /// Whether the job is *listed*: listings show it, and it counts toward limits. Execs and local parts are
    /// not listed.
    pub fn is_listed(self) -> bool {
        self < Self::FIRST_UNLISTED
    }
}

/// The id of an account, or of a user's membership of one. Never reused within an instance.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct AssociationId(pub u32);

/// The id of a QOS. Never reused within an instance.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct QosId(pub u32);

/// The member and the QOS that a job belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobMembership {
    /// The association of the job's user in the job's account.
    #[serde(rename = "a")]
    pub association: AssociationId,
    /// The job's QOS.
    #[serde(rename = "q")]
    pub qos: QosId,
}

/// How a user names jobs: `7` is a job or a whole array, and `7_3` is one member of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSelector {
    /// The job or array.
    pub id: JobId,
    /// The index within the array.
    pub index: Option<u32>,
}

impl From<JobId> for JobSelector {
    fn from(id: JobId) -> Self {
        Self { id, index: None }
    }
}

impl fmt::Display for JobSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "{}_{index}", self.id),
            None => self.id.fmt(f),
        }
    }
}

/// Identifies one run of a job's tasks. The tasks of an attempt start at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    /// The job.
    pub job: JobId,
    /// The attempt's number, counted from 1. Prefilled attempts that were retracted use up numbers too, so
    /// this may be higher than the number that users see.
    pub number: u32,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {} of job {}", self.number, self.job)
    }
}

/// Identifies one keeper process of a node. A restarted keeper has a new id. Tasks do not outlive their
/// keeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeeperId(pub u64);

/// Identifies a link to a parent or a child. Each end has its own number for the link, and never reuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkId(pub u64);

impl LinkId {
    /// The link from an instance to itself, which carries the part of a job that runs on its own nodes.
    pub const LOCAL: Self = Self(0);
}

/// Identifies a delegation. The parent chooses it, and never reuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DelegationId(pub u64);

/// The hash of the blob that stores a job's [`Inherited`](crate::Inherited): its environment, limits and
/// script.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EnvironmentId(#[serde(with = "serde_bytes")] pub [u8; 32]);
