//! The data that the jobs of one submission share.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::queue::JobClass;
use crate::quota::QuotaCharge;
use crate::{Array, EnvironmentId, Job, JobId, JobSpec, Rules, Stamp, SubmitterInfo, User};

/// A spec, and its job class. The class is computed on first use, and is not stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct ClassifiedSpec {
    spec: Arc<JobSpec>,
    #[serde(skip)]
    class: OnceLock<JobClass>,
}

impl ClassifiedSpec {
    pub fn new(spec: JobSpec) -> Self {
        let (spec, class) = (Arc::new(spec), OnceLock::new());
        Self { spec, class }
    }
}

/// The table's record of one submission, which is a job or an array.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SubmissionRecord {
    pub spec: ClassifiedSpec,
    pub user: User,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub charge: QuotaCharge,
    /// The environment's blob must be kept while any member has not ended.
    pub environment: EnvironmentId,
    /// The instance's uptime at the submission.
    pub submitted: Duration,
    /// The ids of the submission's jobs.
    pub members: Range<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Box<Array>>,
    /// How many of the jobs have neither started nor ended.
    #[serde(rename = "unbegun")]
    pub unstarted: u32,
    /// How many of the jobs are starting, running or delegated.
    pub active: u32,
    /// How many of the jobs have not ended.
    pub unended: u32,
    /// How many of the jobs have ended and did not complete.
    pub failed: u32,
    /// How many of the jobs are still in the table, and have not moved into the history.
    #[serde(rename = "listed")]
    pub in_table: u32,
}

impl SubmissionRecord {
    pub fn new(
        stamp: Stamp,
        spec: JobSpec,
        members: Range<u64>,
        array: Option<Array>,
        submitter: SubmitterInfo,
        charge: QuotaCharge,
    ) -> Self {
        let size = (members.end - members.start) as u32;
        Self {
            spec: ClassifiedSpec::new(spec),
            user: submitter.user,
            charge,
            environment: submitter.environment,
            submitted: stamp.uptime,
            members,
            array: array.map(Box::new),
            unstarted: size,
            active: 0,
            unended: size,
            failed: 0,
            in_table: size,
        }
    }

    pub fn definition<'a>(
        &'a self,
        id: JobId,
        updated: Option<&'a ClassifiedSpec>,
    ) -> JobDefinition<'a> {
        let spec = updated.unwrap_or(&self.spec);
        JobDefinition {
            id,
            spec: &spec.spec,
            user: &self.user,
            environment: self.environment,
            submission: self,
            class: &spec.class,
        }
    }
}

/// What a job runs, and for whom: a view of its submission, with the spec of the job's latest update if it
/// has one. [`JobTable::get`](crate::JobTable::get) returns it.
#[derive(Clone, Copy)]
pub struct JobDefinition<'a> {
    /// The submission's id: the job's own id, or its array's.
    pub id: JobId,
    /// The job's current spec.
    pub spec: &'a Arc<JobSpec>,
    /// The job's owner.
    pub user: &'a User,
    /// The id of the environment that the tasks inherit.
    pub environment: EnvironmentId,
    pub(crate) submission: &'a SubmissionRecord,
    class: &'a OnceLock<JobClass>,
}

impl<'a> JobDefinition<'a> {
    /// How many jobs of the submission come before `job`.
    pub fn offset(&self, job: JobId) -> u64 {
        job.0 - self.submission.members.start
    }

    /// How many jobs the submission has.
    pub fn members(&self) -> u32 {
        (self.submission.members.end - self.submission.members.start) as u32
    }

    /// How many of them have not ended.
    pub fn unended_members(&self) -> u32 {
        self.submission.unended
    }

    /// How many of them have ended and did not complete.
    pub fn failed_members(&self) -> u32 {
        self.submission.failed
    }

    /// How many members of the array may run at once.
    pub fn throttle(&self) -> Option<u32> {
        self.submission.array.as_ref()?.throttle
    }

    /// The instance's uptime from which the job's age counts.
    pub(crate) fn waiting_since(&self, job: &Job) -> Duration {
        self.submission.submitted + job.user_requeues().delay
    }

    /// The uptime at which the job stops waiting for its `--switches`, if that is after `now`.
    pub fn switch_wait_end(&self, job: &Job, rules: &Rules, now: Duration) -> Option<Duration> {
        let refinements = &self.spec.request.refinements;
        refinements.max_switches?;
        let wait = refinements
            .switch_wait
            .unwrap_or(Duration::MAX)
            .min(rules.max_switch_wait);
        Some(self.waiting_since(job).saturating_add(wait)).filter(|&end| end > now)
    }

    pub(crate) fn class(&self) -> &'a JobClass {
        let array = self.submission.array.as_ref().map(|_| self.id);
        (self.class).get_or_init(|| JobClass::new(self.spec, self.user.uid, array))
    }
}
