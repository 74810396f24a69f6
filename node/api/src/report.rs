//! The long form of a listing of jobs, which has what Slurm's commands can show of each job.

use std::sync::Arc;
use std::time::Duration;

use banyan_sched::{
    AttemptRecord, BillingWeights, JobKind, MailRequest, PriorityFactors, ResourceRequest,
    Restriction, Role, StepLog, Timestamp,
};
use serde::{Deserialize, Serialize};

use crate::view::JobInfo;

/// A report cuts a hostlist, constraint or path to this length, and then ends it with `...`.
pub const MAX_TEXT_BYTES: usize = 16 << 10;
/// The most conditions of a dependency that a report lists. If there are more, the list ends with `...`.
pub const MAX_CONDITIONS: usize = 64;
/// The most [`JobExtras::shares`].
pub const MAX_SHARE_RUNS: usize = 1024;

/// One job of a long listing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobReport {
    /// What every listing has.
    pub info: JobInfo,
    /// The rest.
    pub extras: JobExtras,
}

/// Chooses the larger fields of [`JobExtras`]. Those that are not chosen stay empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Parts {
    /// `dependency`, `paths`, `mail`, and the hostlists and constraint in `request`.
    pub texts: bool,
    /// `steps`.
    pub steps: bool,
    /// `earlier_attempts`.
    pub attempts: bool,
    /// `shares`.
    pub shares: bool,
    /// `priority`.
    pub priority: bool,
}

/// What a long listing adds to a [`JobInfo`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobExtras {
    /// The uid of the job's owner.
    pub uid: u32,
    /// The owner's primary group at the submission.
    pub gid: u32,
    /// Whether the job has a client, and whether it may be requeued.
    pub kind: JobKind,
    /// Whether the job runs tasks, or a script or command in a subinstance.
    pub role: Role,
    /// What the job waits for, until its nodes prepare or its tasks start.
    pub wait: Option<WaitReason>,
    /// Whether the job's tasks have been told to stop or are out of time, and some have not ended yet.
    pub is_stopping: bool,
    /// Whether the job has freed its nodes, and waits for its burst buffer to be staged out.
    pub is_staging_out: bool,
    /// When the latest attempt was last suspended or resumed.
    pub suspend_time: Option<Timestamp>,
    /// The MiB of the job's burst buffer.
    pub buffer_size: Option<u64>,
    /// The mail that the job sends. `None` for another user's job.
    pub mail: Option<Arc<MailRequest>>,
    /// When the job became free to start, or will. `None` while it is held or has a dependency.
    pub eligible_time: Option<Timestamp>,
    /// What is subtracted from the job's priority.
    pub nice: i32,
    /// The time by which the job must have ended.
    pub deadline: Option<Timestamp>,
    /// The shortest time limit with which the job is still worth running.
    pub min_time: Option<Duration>,
    /// How many members of the job's array may run at once.
    pub throttle: Option<u32>,
    /// Members of an array with the same number here have the same spec. It is 0 until a job is updated.
    pub update_id: u64,
    /// The resources that the job asks for, without its lists of numbers and its bindings.
    pub request: Arc<ResourceRequest>,
    /// What the latest attempt has on all its nodes or, once it has ended, what it began with. `None` if the
    /// job has not started, or runs in a child instance.
    pub held: Option<Amounts>,
    /// The weights by which the latest attempt is charged or, before the start, those of the first partition.
    pub billing_weights: BillingWeights,
    /// The conditions on other jobs that are not met yet.
    pub dependency: Option<String>,
    /// The job's program and files. `None` for another user's job.
    pub paths: Option<Arc<JobPaths>>,
    /// The steps of a `batch` or `alloc` job. For another user's job they have no commands or reasons.
    pub steps: Option<Arc<StepLog>>,
    /// The attempts after which the job was requeued, oldest first.
    pub earlier_attempts: Vec<AttemptRecord>,
    /// For a running job: runs of consecutive nodes on which it has the same, each with its length.
    pub shares: Vec<(u32, Amounts)>,
    /// For a job that waits: the terms of [`JobInfo::priority`].
    pub priority: Option<PriorityFactors>,
}

/// Amounts of the resources that every node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amounts {
    /// The number of cores.
    pub cores: u64,
    /// The number of GPUs.
    pub gpus: u64,
    /// The memory.
    pub memory_mib: u64,
}

/// A job's program and files. Bytes that are not UTF-8 are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobPaths {
    /// The program, or the name of the script.
    pub program: String,
    /// The working directory.
    pub directory: String,
    /// The file name pattern for standard input.
    pub input: Option<String>,
    /// The file name pattern for standard output.
    pub output: Option<String>,
    /// The file name pattern for standard error.
    pub error: Option<String>,
    /// The host from which a `batch` or `alloc` job was submitted.
    pub submit_host: Option<String>,
    /// The directory from which a `batch` job was submitted. The name of its script is relative to that.
    pub submit_directory: Option<String>,
}

/// What a job waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    /// An operator must release it.
    AdminHold,
    /// Its owner must release it.
    Hold,
    /// Its dependency is not met.
    Dependency,
    /// Its begin time has not come.
    BeginTime,
    /// Its partitions are stopped.
    PartitionStopped,
    /// Its array runs as many members as it may.
    ArrayLimit,
    /// Its user runs as many jobs as a user may.
    UserLimit,
    /// A rule of its account or QOS stands in its way.
    Restricted(Restriction),
    /// Too few licences are free.
    License,
    /// The job's own reservation has not begun, or it may not use that.
    Reservation,
    /// The job's own reservation has ended, or was deleted.
    ReservationGone,
    /// The job would run into a reservation.
    Reserved,
    /// The job would run into a reservation for maintenance.
    Maintenance,
    /// The job waits for space for its burst buffer.
    BufferSpace,
    /// The job's burst buffer is being staged in.
    StageIn,
    /// Too many of the nodes that it could use are down or drained.
    NodesDown,
    /// It names a node that is down or drained, or needs nodes that have been removed.
    NodesUnavailable,
    /// Jobs of higher priority come first.
    Priority,
    /// The resources that it needs are not free. This also stands for the reasons of later releases.
    #[serde(other)]
    Resources,
}
