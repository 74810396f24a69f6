//! The instance as clients see it: the descriptions of nodes, jobs and partitions that responses carry.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use banyan_sched::{
    DecidingLevel, Exit, FailureCause, Gres, GroupRole, JobId, JobSpec, JobState, Labels,
    PartitionAccounting, Policy, Preemption, PreemptionTerms, PriorityFactors, QueueState,
    ResourceRequest, SharingLevel, StepLog, StepRecord, Timestamp, Usage,
};
use banyan_store::Hash;
pub use banyan_store::blob_store::Tally;
pub use banyan_store::fetch::Traffic;
use serde::{Deserialize, Serialize};

use crate::operations::{Containment, NodeHealth};
use crate::stream::Chunk;

/// One node, as listings show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// The node's name.
    pub name: String,
    /// Whether the node is up, suspect or down.
    pub state: NodeState,
    /// Whether the node is drained, and so gets no new jobs.
    pub drained: bool,
    /// Why the node is drained, or else why it is down.
    pub reason: Option<String>,
    /// Whether the node is a voter.
    pub council: bool,
    /// The number of cores that jobs can be given.
    pub cores: u32,
    /// The number of cores that no job holds.
    pub free_cores: u32,
    /// The number of hardware threads in each core.
    pub threads_per_core: u32,
    /// The number of sockets. It is 0 if the instance has release 0.1.
    #[serde(default)]
    pub sockets: u32,
    /// The size of the file system for temporary files, or 0 if it is not known.
    #[serde(default)]
    pub tmp_mib: u64,
    /// The memory that jobs can be given.
    pub memory_mib: u64,
    /// The memory that no job holds.
    pub free_memory_mib: u64,
    /// The number of GPUs.
    pub gpus: u32,
    /// The number of GPUs that no job holds.
    pub free_gpus: u32,
    /// All the node's generic resources, including GPUs.
    pub gres: Vec<Gres>,
    /// The node's features.
    pub features: Vec<String>,
    /// The scheduling weight. Nodes with a lower weight are given out first.
    pub weight: u32,
    /// The network switch that the node is connected to.
    pub switch: Option<String>,
    /// The partitions that the node is in.
    pub partitions: Vec<String>,
    /// The process id of the node's agent.
    pub pid: u32,
    /// The address that the node's agent listens on.
    pub address: String,
    /// The load average over a minute. This and the following fields are known only while the node is up.
    pub load: Option<f64>,
    /// The memory that the node's kernel has available for new processes.
    pub available_memory_mib: Option<u64>,
    /// The result of the node's health script, if it has one.
    pub health: Option<NodeHealth>,
    /// How the node confines its jobs.
    pub containment: Option<Containment>,
}

/// Whether a node is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// The node is attached to the tree.
    Up,
    /// The node does not answer or is detached from the tree, and gets no new jobs.
    Suspect,
    /// The leader has marked the node down.
    Down,
}

/// A node that is attached to the tree, and its parent there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TreeEdge {
    /// The node's name.
    pub name: String,
    /// The parent's name, or `None` for the root.
    pub parent: Option<String>,
}

/// Who owns a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceInfo {
    /// The service's name.
    pub name: String,
    /// The name of the node that owns the service.
    pub owner: String,
    /// Grows with each change of owner.
    pub epoch: u64,
}

/// One job, in brief.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    /// The job's id.
    pub id: JobId,
    /// The job's name.
    pub name: String,
    /// The job's labels.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub labels: Labels,
    /// The name of the user who submitted the job.
    pub user: String,
    /// The job's state.
    pub state: JobState,
    /// What the job waits for, or what went wrong, as a phrase.
    pub reason: Option<String>,
    /// Why the job failed.
    pub cause: Option<FailureCause>,
    /// How many nodes the job has. Before the job starts, this is the smallest number that it needs.
    pub nodes: u32,
    /// How many tasks the job has.
    pub tasks: u32,
    /// The nodes of the latest attempt in order of rank, as a hostlist, without any that have been removed
    /// from the job. Empty until the job runs.
    pub nodelist: String,
    /// The worst exit of any task, once the job has ended.
    pub exit: Option<Exit>,
    /// The number of the current or last attempt, counted from 1.
    pub attempt: u32,
    /// The id of the job's array, and the job's index in it.
    pub array: Option<(JobId, u32)>,
    /// When the job was submitted.
    pub submit_time: Timestamp,
    /// When the latest attempt began.
    pub start_time: Option<Timestamp>,
    /// When the job ended.
    pub end_time: Option<Timestamp>,
    /// How long an attempt may run.
    pub time_limit: Option<Duration>,
    /// How much of the time limit is left, while the job runs.
    pub time_left: Option<Duration>,
    /// The partition where the job runs or ran. Before the job starts, this is all partitions that it may run
    /// in, joined by commas.
    pub partition: String,
    /// Whether the job is pending and held.
    pub is_held: bool,
    /// The job's priority, while it is pending.
    pub priority: Option<i64>,
    /// When the job will start if all jobs run to their time limits, if that is known.
    pub estimated_start: Option<Timestamp>,
    /// What the latest attempt has used. While the job runs, a listing counts only the nodes whose tasks have
    /// ended, and [`Query::Job`](crate::message::Query::Job) all nodes that answer.
    pub usage: Option<Usage>,
    /// The reservation in which the job runs, or for which it asks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
    /// The job's place in a group, if it is a component of a heterogeneous job or an extension.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupRole>,
    /// Set while the job runs on after it has been preempted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preemption: Option<Preemption>,
    /// For how long the current or last attempt has been suspended in all.
    #[serde(default, skip_serializing_if = "Duration::is_zero")]
    pub suspended_time: Duration,
}

/// What a running job has on one of its nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AllocationInfo {
    /// The name that a subinstance inside the job must use for the node.
    pub name: String,
    /// How long the job has between SIGTERM and SIGKILL.
    pub kill_grace: Duration,
    /// The number of the job's tasks on the node.
    pub tasks: u32,
    /// The number of the job's cores on the node.
    pub cores: u32,
    /// The number of hardware threads in each core.
    pub threads_per_core: u32,
    /// The job's memory on the node.
    pub memory_mib: u64,
    /// The job's generic resources on the node, including GPUs.
    pub gres: Vec<Gres>,
    /// The node's features.
    pub features: Vec<String>,
    /// The address at which other nodes reach this one.
    pub address: IpAddr,
    /// The job's resource request, without its lists of nodes.
    #[serde(rename = "shape")]
    pub request: ResourceRequest,
    /// The number of the job's attempt in this instance.
    #[serde(default)]
    pub attempt: u32,
    /// The number of the attempt's first step, which follows the steps of earlier attempts.
    #[serde(default)]
    pub first_step: u64,
    /// Whether the job runs on if it loses a node.
    #[serde(default)]
    pub survives_node_loss: bool,
}

/// The queue as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueInfo {
    /// The scheduling policy, which decides whether jobs may overtake others.
    pub policy: Policy,
    /// The partitions, in the order of the configuration.
    pub partitions: Vec<PartitionInfo>,
    /// The licences, sorted by name.
    pub licenses: Vec<LicenseInfo>,
    /// The space for burst buffers, if the instance has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst_buffer: Option<BufferSpaceInfo>,
}

/// The space for burst buffers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BufferSpaceInfo {
    /// All of the space.
    pub capacity_mib: u64,
    /// The space that jobs hold.
    pub used_mib: u64,
    /// How many buffers are being staged in, or wait for that.
    pub staging_in: u64,
    /// How many buffers have been staged in.
    pub ready: u64,
    /// How many buffers are being staged out, or wait for that.
    pub staging_out: u64,
}

/// One partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionInfo {
    /// The partition's name.
    pub name: String,
    /// Whether this partition takes the jobs that name no partition.
    pub is_default: bool,
    /// Whether the partition accepts and starts jobs.
    pub state: QueueState,
    /// How many nodes the partition has.
    pub nodes: u32,
    /// The partition's nodes, as a hostlist.
    pub nodelist: String,
    /// The time limit of a job that has none of its own.
    pub default_time: Option<Duration>,
    /// The longest time limit that a job may have.
    pub max_time: Option<Duration>,
    /// The most nodes that one job may have.
    pub max_nodes: Option<u32>,
    /// What the partition adds to the priority of its jobs.
    pub priority: i32,
    /// How many jobs wait for this partition, including those that wait for other partitions too.
    pub pending: u64,
    /// How many jobs are starting, running or suspended in this partition.
    pub running: u64,
    /// How many of those are suspended.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub suspended: u64,
    /// The jobs of a higher tier come first in the queue, and may preempt.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub tier: u16,
    /// How the jobs of higher tiers preempt the partition's jobs.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub preemption: PreemptionTerms,
    /// Whether the partition's jobs share nodes and cores.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub sharing: SharingLevel,
    /// Who may use the partition, and what its jobs cost.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub accounting: PartitionAccounting,
}

/// One kind of licence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LicenseInfo {
    /// The licence's name.
    pub name: String,
    /// How many licences of this kind there are.
    pub total: u64,
    /// How many of them no job holds.
    pub free: u64,
}

/// A page of job state changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobChanges {
    /// The changes, oldest first.
    #[serde(with = "crate::delta")]
    pub changes: Vec<JobChange>,
    /// Ask for the changes after this cursor to get the next page.
    pub cursor: u64,
}

/// A job has entered a new state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobChange {
    /// The change's place in the sequence of all job state changes. Ask for the changes after this cursor to
    /// get the next one.
    pub cursor: u64,
    /// When the state changed.
    pub time: Timestamp,
    /// The job's id.
    pub id: JobId,
    /// The id of the job's array, and the job's index in it.
    pub array: Option<(JobId, u32)>,
    /// The job's name.
    pub name: String,
    /// The name of the user who submitted the job.
    pub user: String,
    /// The new state.
    pub state: JobState,
    /// The number of the current or last attempt, counted from 1.
    pub attempt: u32,
    /// Why the job failed.
    pub cause: Option<FailureCause>,
    /// The worst exit of any task, once the job has ended.
    pub exit: Option<Exit>,
}

/// The exit status of `run` at the time limit.
pub const STATUS_TIMEOUT: u8 = 124;
/// The exit status of `run` when a node was lost or Banyan itself failed.
pub const STATUS_FAULT: u8 = 125;
/// The statuses of a task whose program could not be run, or was not found.
pub const STATUSES_NOT_EXECUTED: [u8; 2] = [126, 127];

impl JobInfo {
    /// Describes a step in this job's log. The ids are those of the instance inside this job.
    pub fn step(&self, step: &StepRecord) -> Self {
        Self {
            id: JobId::from_step(step.number),
            name: step.name.clone(),
            user: self.user.clone(),
            partition: self.partition.clone(),
            state: step.state,
            reason: step.reason.clone(),
            cause: step.cause,
            nodes: step.nodes,
            tasks: step.tasks,
            nodelist: step.nodelist.clone(),
            exit: step.exit,
            attempt: 1,
            array: (step.array).map(|(array, index)| (JobId::from_step(array), index)),
            submit_time: step.submitted,
            start_time: step.began,
            end_time: step.ended,
            suspended_time: Duration::from_secs(step.suspended_seconds.into()),
            usage: step.ended.map(|_| step.usage),
            ..Self::default()
        }
    }

    /// The status with which `run` and `wait` exit for this job once it has ended: 0 exactly if
    /// it completed.
    pub fn exit_status(&self) -> u8 {
        const TERMINATED: u8 = 128 + 15;
        const KILLED: u8 = 128 + 9;
        let task_status = self.exit.map(Exit::status).filter(|&status| status != 0);
        match (self.state, self.cause) {
            (JobState::Completed, _) => 0,
            (JobState::Timeout, _) => STATUS_TIMEOUT,
            (JobState::Cancelled | JobState::Preempted, _) => task_status.unwrap_or(TERMINATED),
            (_, Some(FailureCause::NodeLost)) => STATUS_FAULT,
            (_, Some(FailureCause::Oom)) => KILLED,
            // Banyan stops the tasks if it cannot write their output, and how they then end is not the cause.
            (_, Some(FailureCause::Launch)) => task_status
                .filter(|status| STATUSES_NOT_EXECUTED.contains(status))
                .unwrap_or(STATUS_FAULT),
            _ => task_status.unwrap_or(STATUS_FAULT),
        }
    }
}

/// One job in full.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobDetail {
    /// The summary that listings show.
    pub info: JobInfo,
    /// The uid of the user who submitted the job.
    pub uid: u32,
    /// What the job runs and asks for. For another user's job, what it runs is left out.
    pub spec: JobSpec,
    /// The job's dependency on other jobs, if it still waits for one.
    pub dependency: Option<String>,
    /// The job's earliest start time, if that is still to come.
    pub begin: Option<Timestamp>,
    /// How many members of the job's array may run at once.
    pub throttle: Option<u32>,
    /// The job's events, oldest first.
    pub events: Vec<JobEvent>,
    /// The steps of a `batch` or `alloc` job. For another user's job, their commands and reasons are left
    /// out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<Arc<StepLog>>,
    /// The cores that the job's latest attempt held on all its nodes.
    #[serde(default)]
    pub cores: u64,
    /// For a job that waits: the terms of [`JobInfo::priority`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<PriorityFactors>,
    /// For a job that waits and has an account: which level of the tree decides against it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deciding_level: Option<Box<DecidingLevel>>,
}

/// Something that happened to a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEvent {
    /// When the event happened.
    pub time: Timestamp,
    /// One word, such as `submit` or `node_lost`.
    pub event: String,
    /// Details of the event, or an empty string.
    pub detail: String,
}

/// How the awaited jobs ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EndedJobs {
    /// How many jobs have ended.
    pub count: u64,
    /// How many of those did not complete.
    pub unsuccessful: u64,
    /// The job with the largest [`JobInfo::exit_status`].
    pub worst: Option<JobInfo>,
    /// For a foreground job: the faults that it survived. They are repeated here, because the job's end may
    /// reach the client before their notices do.
    pub notices: Vec<String>,
}

/// Part of a job's stored output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputPage {
    /// How many bytes directly before these chunks were dropped.
    pub dropped: u64,
    /// Why those bytes were dropped, as a phrase. `None` if the reason was `output_limit` or their age.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The output.
    pub chunks: Vec<Chunk>,
    /// The byte offset at which the next page begins.
    pub next: u64,
    /// Whether more output is stored already.
    pub more: bool,
    /// Whether the job has ended, so that no more will be stored.
    pub ended: bool,
    /// Whether the job was submitted with `--label`. The prefixes with the ranks are not part of the chunks.
    pub label: bool,
    /// The file name patterns to which the job's output went instead of being stored.
    pub files: Vec<String>,
}

/// What a forced recovery from one surviving replica would keep and lose.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecoveryInfo {
    /// The name of the surviving node.
    pub node: String,
    /// The index of the replica's last entry. Of several survivors, the one with the highest index has lost
    /// the fewest entries.
    pub position: u64,
    /// When that entry was made. Whatever was acknowledged later is lost.
    pub time: Timestamp,
    /// The other voters, whose logs no longer count.
    pub voters: Vec<String>,
    /// The number of queued jobs. Any that started in the lost entries may run a second time.
    pub pending_jobs: u64,
    /// The number of running jobs. They go on if their nodes still have them.
    pub running_jobs: u64,
    /// How many nodes of the store's Merkle index the survivor cannot read. The keys in them are lost.
    pub lost_index_nodes: u64,
}

/// What one replica found when it garbage-collected or scrubbed its blobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MaintenanceReport {
    /// The name of the replica's node.
    pub node: String,
    /// Whether the node is down, and so has done nothing.
    pub is_down: bool,
    /// The blobs that the replica has now.
    pub kept: Tally,
    /// The blobs that the replica has removed as unneeded.
    pub removed: Tally,
    /// The blobs of which the replica had a damaged copy.
    pub damaged: BlobSample,
    /// How many missing or damaged blobs the replica has fetched again.
    pub fetched: u64,
    /// The blobs that are needed, but that no node has.
    pub lost: BlobSample,
    /// Why the replica could not finish, as a phrase.
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

/// A count of blobs, and the hashes of the first few.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BlobSample {
    /// How many blobs there are.
    pub count: u64,
    /// The hashes of at most 100 of them.
    pub hashes: Vec<Hash>,
}

impl Extend<Hash> for BlobSample {
    fn extend<I: IntoIterator<Item = Hash>>(&mut self, hashes: I) {
        for hash in hashes {
            self.count += 1;
            self.hashes.extend((self.count <= 100).then_some(hash));
        }
    }
}
