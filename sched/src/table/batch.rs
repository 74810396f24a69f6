//! What the jobs of one submission share.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Charge, Lane, Origin};
use crate::{Array, JobId, JobSpec, Stamp, User};

/// The hash under which an [`Inherited`](crate::Inherited) is stored, outside the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EnvironmentId(#[serde(with = "serde_bytes")] pub [u8; 32]);

/// A spec, and the lane that it leads to.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Terms {
    spec: Arc<JobSpec>,
    #[serde(skip)]
    lane: OnceLock<Lane>,
}

impl Terms {
    pub fn new(spec: JobSpec) -> Self {
        let (spec, lane) = (Arc::new(spec), OnceLock::new());
        Self { spec, lane }
    }
}

/// One submission: a job or an array.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Batch {
    spec: Terms,
    pub user: User,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub charge: Charge,
    /// It must be kept while any member has not ended.
    pub environment: EnvironmentId,
    /// The instance's uptime when it came.
    pub submitted: Duration,
    /// The ids of its jobs.
    pub members: Range<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Box<Array>>,
    /// How many of its jobs have neither started nor ended, …
    pub unbegun: u32,
    /// …are starting or running, …
    pub active: u32,
    /// …have not ended, …
    pub unended: u32,
    /// …have ended and did not complete, …
    pub failed: u32,
    /// …and are in the table.
    pub listed: u32,
}

impl Batch {
    pub fn new(
        stamp: Stamp,
        spec: JobSpec,
        members: Range<u64>,
        array: Option<Array>,
        origin: Origin,
        charge: Charge,
    ) -> Self {
        let size = (members.end - members.start) as u32;
        Self {
            spec: Terms::new(spec),
            user: origin.user,
            charge,
            environment: origin.environment,
            submitted: stamp.uptime,
            members,
            array: array.map(Box::new),
            unbegun: size,
            active: 0,
            unended: size,
            failed: 0,
            listed: size,
        }
    }

    pub fn view<'a>(&'a self, id: JobId, amended: Option<&'a Terms>) -> Submitted<'a> {
        let terms = amended.unwrap_or(&self.spec);
        Submitted {
            id,
            spec: &terms.spec,
            user: &self.user,
            environment: self.environment,
            batch: self,
            lane: &terms.lane,
        }
    }
}

/// A job's submission, as it stands for that job.
#[derive(Clone, Copy)]
pub struct Submitted<'a> {
    /// Its id: the job's own, or its array's.
    pub id: JobId,
    /// What was asked, or has been since.
    pub spec: &'a Arc<JobSpec>,
    /// By whom.
    pub user: &'a User,
    /// What its tasks inherit.
    pub environment: EnvironmentId,
    pub(super) batch: &'a Batch,
    lane: &'a OnceLock<Lane>,
}

impl<'a> Submitted<'a> {
    /// How many of its jobs come before this one.
    pub fn offset(&self, job: JobId) -> u64 {
        job.0 - self.batch.members.start
    }

    /// How many members of its array may run at once.
    pub fn throttle(&self) -> Option<u32> {
        self.batch.array.as_ref()?.throttle
    }

    /// How many more may start now.
    pub fn array_allowance(&self) -> u32 {
        (self.throttle()).map_or(u32::MAX, |most| most.saturating_sub(self.batch.active))
    }

    pub(crate) fn lane(&self) -> &'a Lane {
        let array = self.batch.array.as_ref().map(|_| self.id);
        (self.lane).get_or_init(|| Lane::new(self.spec, self.user.uid, array))
    }
}
