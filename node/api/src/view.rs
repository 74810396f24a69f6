//! The instance as clients see it.

use std::net::IpAddr;
use std::time::Duration;

use banyan_sched::{
    Cause, Counted, Exit, JobId, JobSpec, JobState, Policy, QueueState, Shape, Timestamp, Usage,
};
use banyan_store::Hash;
pub use banyan_store::archive::Tally;
pub use banyan_store::faults::Traffic;
use serde::{Deserialize, Serialize};

use crate::operations::{Containment, NodeHealth};
use crate::stream::Chunk;

/// One node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Its name.
    pub name: String,
    /// Whether it is alive.
    pub state: NodeState,
    /// Whether it is kept from new jobs.
    pub drained: bool,
    /// Why it is drained, or else why it is down.
    pub reason: Option<String>,
    /// Whether it votes.
    pub council: bool,
    /// Its schedulable cores.
    pub cores: u32,
    /// Those that no job holds.
    pub free_cores: u32,
    /// The hardware threads of each core.
    pub threads_per_core: u32,
    /// The memory that jobs can have.
    pub memory_mib: u64,
    /// What no job holds of that.
    pub free_memory_mib: u64,
    /// Its GPUs.
    pub gpus: u32,
    /// Those that no job holds.
    pub free_gpus: u32,
    /// All its counted resources, GPUs included.
    pub gres: Vec<Counted>,
    /// Its features.
    pub features: Vec<String>,
    /// Lighter nodes are given out first.
    pub weight: u32,
    /// The switch that it is under.
    pub switch: Option<String>,
    /// The partitions that it is in.
    pub partitions: Vec<String>,
    /// Its agent's process id.
    pub pid: u32,
    /// Where its agent listens.
    pub address: String,
    /// Its load average over a minute. This and the rest are known only while it is up.
    pub load: Option<f64>,
    /// The memory that its kernel could give out.
    pub available_memory_mib: Option<u64>,
    /// What its health script has said, if it has one.
    pub health: Option<NodeHealth>,
    /// What keeps its jobs within what they were given.
    pub containment: Option<Containment>,
}

/// Whether a node is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// It is attached to the tree.
    Up,
    /// It is silent or detached, and gets no new jobs.
    Suspect,
    /// The leader has given it up.
    Down,
}

/// An attached node and its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TreeEdge {
    /// The node.
    pub name: String,
    /// `None` for the root.
    pub parent: Option<String>,
}

/// Who owns a service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceInfo {
    /// The service.
    pub name: String,
    /// The node.
    pub owner: String,
    /// Grows with each change of owner.
    pub epoch: u64,
}

/// One job, in brief.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    /// Its id.
    pub id: JobId,
    /// Its name.
    pub name: String,
    /// Who submitted it.
    pub user: String,
    /// Where it stands.
    pub state: JobState,
    /// What it waits for, or what went wrong, as a clause.
    pub reason: Option<String>,
    /// Why it failed.
    pub cause: Option<Cause>,
    /// How many nodes it has, or needs at least.
    pub nodes: u32,
    /// How many tasks it has.
    pub tasks: u32,
    /// The nodes of its latest attempt in order of rank, as a hostlist, without any that it has
    /// shed; empty until it runs.
    pub nodelist: String,
    /// The worst end of any task, once the job has ended.
    pub exit: Option<Exit>,
    /// Its current or last attempt, from 1.
    pub attempt: u32,
    /// Its array and its index there.
    pub array: Option<(JobId, u32)>,
    /// When it was submitted.
    pub submit_time: Timestamp,
    /// When its latest attempt began.
    pub start_time: Option<Timestamp>,
    /// When it ended.
    pub end_time: Option<Timestamp>,
    /// How long an attempt may run.
    pub time_limit: Option<Duration>,
    /// How much of that is left, while it runs.
    pub time_left: Option<Duration>,
    /// Where it runs or ran. Until then, those that it may run in, joined by commas.
    pub partition: String,
    /// Whether it is pending, and held.
    pub is_held: bool,
    /// Its points, while it is pending. It gains one a minute.
    pub priority: Option<i64>,
    /// When it will start if all jobs run to their time limits, where that is known.
    pub estimated_start: Option<Timestamp>,
    /// What those tasks of its last attempt have used that have ended.
    pub usage: Option<Usage>,
}

/// What a running job has on one of its nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allotment {
    /// What an instance inside the job is to call the node.
    pub name: String,
    /// How long the job has between SIGTERM and SIGKILL.
    pub kill_grace: std::time::Duration,
    /// For how many tasks.
    pub tasks: u32,
    /// Its cores.
    pub cores: u32,
    /// The hardware threads of each.
    pub threads_per_core: u32,
    /// Its memory.
    pub memory_mib: u64,
    /// Its counted resources, GPUs included.
    pub gres: Vec<Counted>,
    /// The node's features.
    pub features: Vec<String>,
    /// Where other nodes reach this one.
    pub address: IpAddr,
    /// What the job asked for, but for its lists of nodes.
    pub shape: Shape,
}

/// The queue as a whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueInfo {
    /// Which jobs may pass others.
    pub policy: Policy,
    /// In the order of the configuration.
    pub partitions: Vec<PartitionInfo>,
    /// By name.
    pub licenses: Vec<LicenseInfo>,
}

/// One partition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionInfo {
    /// Its name.
    pub name: String,
    /// Whether it takes the jobs that name none.
    pub is_default: bool,
    /// Whether it takes and starts jobs.
    pub state: QueueState,
    /// How many nodes it has.
    pub nodes: u32,
    /// Which, as a hostlist.
    pub nodelist: String,
    /// The time limit of a job that has none of its own.
    pub default_time: Option<Duration>,
    /// The longest time limit.
    pub max_time: Option<Duration>,
    /// The most nodes of a job.
    pub max_nodes: Option<u32>,
    /// Points for its jobs.
    pub priority: i32,
    /// The jobs that wait for it, whether or not they wait for others too.
    pub pending: u64,
    /// The jobs that start or run there.
    pub running: u64,
}

/// One kind of licence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LicenseInfo {
    /// Its name.
    pub name: String,
    /// How many there are.
    pub total: u64,
    /// Those that no job holds.
    pub free: u64,
}

/// Some changes of jobs' states.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// Oldest first.
    #[serde(with = "crate::delta")]
    pub changes: Vec<JobChange>,
    /// Where to go on.
    pub cursor: u64,
}

/// A job has come to a state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobChange {
    /// Asking for what comes after this gives the next change.
    pub cursor: u64,
    /// When.
    pub time: Timestamp,
    /// Which job.
    pub id: JobId,
    /// Its array and its index there.
    pub array: Option<(JobId, u32)>,
    /// Its name.
    pub name: String,
    /// Who submitted it.
    pub user: String,
    /// The new state.
    pub state: JobState,
    /// Its current or last attempt, from 1.
    pub attempt: u32,
    /// Why it failed.
    pub cause: Option<Cause>,
    /// The worst end of any task, once the job has ended.
    pub exit: Option<Exit>,
}

/// The exit status of `run` at the time limit.
pub const STATUS_TIMEOUT: u8 = 124;
/// The exit status of `run` when a node was lost or Banyan itself failed.
pub const STATUS_FAULT: u8 = 125;

impl JobInfo {
    /// The status with which `run` and `wait` exit for this job once it has ended: 0 exactly if
    /// it completed.
    pub fn exit_status(&self) -> u8 {
        const TERMINATED: u8 = 128 + 15;
        const KILLED: u8 = 128 + 9;
        let of_tasks = self.exit.map(Exit::status).filter(|&status| status != 0);
        match (self.state, self.cause) {
            (JobState::Completed, _) => 0,
            (JobState::Timeout, _) => STATUS_TIMEOUT,
            (JobState::Cancelled, _) => of_tasks.unwrap_or(TERMINATED),
            (_, Some(Cause::NodeLost)) => STATUS_FAULT,
            (_, Some(Cause::Oom)) => KILLED,
            _ => of_tasks.unwrap_or(STATUS_FAULT),
        }
    }
}

/// One job in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobDetail {
    /// Where it stands.
    pub info: JobInfo,
    /// Its submitter's.
    pub uid: u32,
    /// What was asked. Of another user's job, it lacks what the tasks run.
    pub spec: JobSpec,
    /// What it awaits of other jobs, if it still does.
    pub dependency: Option<String>,
    /// The time before which it does not start, if that is still to come.
    pub begin: Option<Timestamp>,
    /// How many members of its array may run at once.
    pub throttle: Option<u32>,
    /// What has happened, oldest first.
    pub events: Vec<JobEvent>,
}

/// Something that happened to a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEvent {
    /// When.
    pub time: Timestamp,
    /// One word, such as `submit` or `node_lost`.
    pub event: String,
    /// The particulars, or empty.
    pub detail: String,
}

/// How the awaited jobs ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    /// How many have ended.
    pub count: u64,
    /// How many of those did not complete.
    pub unsuccessful: u64,
    /// The one with the largest [`JobInfo::exit_status`].
    pub worst: Option<JobInfo>,
    /// For a foreground job: the faults that it outlived, as its end may overtake their notices.
    pub notices: Vec<String>,
}

/// Part of a job's stored output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogPage {
    /// How many bytes before these chunks were dropped for a limit.
    pub dropped: u64,
    /// Why, as a clause, unless it was for `output_limit` or for their age.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The output.
    pub chunks: Vec<Chunk>,
    /// Where to go on.
    pub next: u64,
    /// Whether more is stored already.
    pub more: bool,
    /// Whether the job has ended, so that no more will be stored.
    pub ended: bool,
    /// Whether the job asked for labels, which are not part of the chunks.
    pub label: bool,
    /// The patterns of the files that took the job's output instead.
    pub files: Vec<String>,
}

/// What a survivor's copy of the log holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    /// The survivor.
    pub node: String,
    /// Its last entry. Of several survivors, the one with the highest has lost least.
    pub position: u64,
    /// When that entry was made. Whatever was acknowledged later is lost.
    pub time: Timestamp,
    /// The other voters, whose logs no longer count.
    pub voters: Vec<String>,
    /// Queued jobs, which may run again if they had started in the lost entries.
    pub pending_jobs: u64,
    /// Running jobs, which go on where their nodes still have them.
    pub running_jobs: u64,
    /// Nodes of the store's index that the survivor cannot read. The keys in them are lost.
    pub lost_index_nodes: u64,
}

/// What one holder of the log found in a collection or a check.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Upkept {
    /// The holder.
    pub node: String,
    /// Whether it is down, and so has done nothing.
    pub is_down: bool,
    /// The blobs that it has now.
    pub kept: Tally,
    /// Those that it has removed as unneeded.
    pub removed: Tally,
    /// Those that were damaged there.
    pub damaged: Named,
    /// How many it lacked or had damaged, and has fetched again.
    pub fetched: u64,
    /// Those that are needed, and that no node has.
    pub lost: Named,
    /// Why it could not finish, as a clause.
    pub trouble: Option<String>,
}

/// A number of blobs, and the names of the first few.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Named {
    /// How many there are.
    pub count: u64,
    /// At most 100 of them.
    pub hashes: Vec<Hash>,
}

impl Extend<Hash> for Named {
    fn extend<I: IntoIterator<Item = Hash>>(&mut self, hashes: I) {
        for hash in hashes {
            self.count += 1;
            self.hashes.extend((self.count <= 100).then_some(hash));
        }
    }
}
