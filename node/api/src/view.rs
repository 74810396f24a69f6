//! The instance as clients see it.

use std::time::Duration;

use banyan_sched::{Cause, Exit, JobId, JobSpec, JobState, Timestamp};
use banyan_store::Hash;
pub use banyan_store::archive::Tally;
pub use banyan_store::faults::Traffic;
use serde::{Deserialize, Serialize};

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
    /// Its agent's process id.
    pub pid: u32,
    /// Where its agent listens.
    pub address: String,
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
        let of_tasks = self.exit.map(Exit::status).filter(|&status| status != 0);
        match (self.state, self.cause) {
            (JobState::Completed, _) => 0,
            (JobState::Timeout, _) => STATUS_TIMEOUT,
            (JobState::Cancelled, _) => of_tasks.unwrap_or(TERMINATED),
            (_, Some(Cause::NodeLost)) => STATUS_FAULT,
            _ => of_tasks.unwrap_or(STATUS_FAULT),
        }
    }
}

/// One job in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobDetail {
    /// Where it stands.
    pub info: JobInfo,
    /// What was asked.
    pub spec: JobSpec,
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
