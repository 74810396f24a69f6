//! The inputs and outputs that an [`Agent`](crate::Agent) exchanges with its driver.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use banyan_api::hook_review::UpdatePreview;
use banyan_api::message::CallId;
pub use banyan_api::settings::Settings;
use banyan_overlay::net::{self, Address};
use banyan_overlay::{Contact, Generation, InstanceId, PageCache, PeerId, RecoverySource};
use banyan_protocol::health::{Capabilities, Diagnosis, LoadSample};
use banyan_protocol::hooks::Hooks;
use banyan_protocol::site_programs::SiteTask;
use banyan_protocol::topology::Topology;
use banyan_sched::{ClusterVersion, Environment, Hardware, JobUpdate, Submission, Timestamp, User};
use banyan_store::blob_store::{self, StorageHealth};
use bstr::BString;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Everything that an agent knows when it starts.
pub struct Setup {
    /// The node's name.
    pub name: String,
    /// The agent's identity.
    pub peer: PeerId,
    /// The highest cluster version that the agent supports. It is [`ClusterVersion::LATEST`], except when
    /// the simulator plays an older release.
    pub version: ClusterVersion,
    /// The boot number, from [`next_boot`](super::next_boot). It must be on disk already.
    pub boot: u64,
    /// The bound address, whose IP may be unspecified.
    pub listen: SocketAddr,
    /// The `--join` list. If it is empty, this agent founds an instance alone.
    pub seeds: Vec<Address>,
    /// Whether the instance is known to be new, so that founders need not first wait to hear of an existing
    /// instance.
    pub is_new_instance: bool,
    /// The totals of the node's resources.
    pub hardware: Hardware,
    /// The node's individual cores and GPUs, which the keeper assigns to tasks.
    pub topology: Topology,
    /// If the instance runs inside a job, the environment variables that describe that job. Otherwise empty.
    pub enclosing_job_env: Environment,
    /// The agent's process id.
    pub pid: u32,
    /// The user that the agent runs as. Unless that is root, it serves nobody else.
    pub user: User,
    /// The secret from which users' blob tickets are derived. It must be the same on every node, and known
    /// only to the agent's user.
    pub secret: [u8; 32],
    /// What the agent's configuration allows, such as health checks and reboots.
    pub capabilities: Capabilities,
    /// The absolute path of the agent's socket, for tasks.
    pub socket: BString,
    /// The node's prolog, epilog and resize hook.
    pub hooks: Hooks,
    /// Whether each job that is submitted on this node first goes through [`Output::FilterSubmission`].
    pub has_submit_hook: bool,
    /// The settings of the instance, should this agent found it.
    pub settings: Settings,
    /// The value of the last [`Output::SaveMeta`].
    pub meta: NodeMeta,
    /// The stored log, if this node holds a replica.
    pub log: Option<banyan_raft::StoredLog>,
    /// The seed of the agent's random number generator.
    pub rng_seed: u64,
    /// Lets agents in one process share the memory of their member lists, which are split into pages.
    pub page_cache: PageCache,
}

/// What every agent keeps on disk about its instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeMeta {
    /// The instance, once the agent has belonged to one.
    pub instance: Option<InstanceId>,
    /// The latest generation of the instance that the agent has joined.
    pub generation: Generation,
    /// The replica from which that generation was recovered, if the agent knows.
    #[serde(rename = "origin", default, skip_serializing_if = "Option::is_none")]
    pub recovery_source: Option<RecoverySource>,
    /// The last known voters, which the agent contacts after a restart.
    pub council: Vec<Contact>,
}

/// The time, on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The monotonic clock, which drives all timeouts.
    pub instant: Instant,
    /// The wall clock, for recorded times and `cron` schedules.
    pub wall: Timestamp,
}

/// A connection to the local socket. Never reused within a boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

/// One job of a call, on its way through the site's submit hook.
#[derive(Clone, Copy, Debug)]
pub struct FilterTask {
    pub(crate) call: CallId,
    /// Distinguishes a call from a repeat with the same id, which starts again from its first job.
    pub(crate) serial: u64,
    pub(crate) job_index: usize,
}

/// An update of the jobs that share one spec, for the site's submit hook.
#[derive(Debug)]
pub struct UpdateToFilter {
    /// Who asks for the update.
    pub user: User,
    /// The update, as that user has given it.
    pub update: JobUpdate,
    /// What it would do.
    pub preview: UpdatePreview,
}

/// One run of the site's program for mail or for a burst buffer.
#[derive(Debug)]
pub struct ProgramRun {
    /// The absolute path of the program.
    pub program: String,
    /// Its arguments.
    pub arguments: Vec<String>,
    /// Its whole environment, apart from `PATH`.
    pub variables: Vec<(&'static str, String)>,
    /// Its standard input.
    pub input: String,
    /// When it is killed.
    pub timeout: Duration,
}

/// What the driver reports.
#[derive(Debug)]
pub enum Input {
    /// From the network.
    Net(net::Event),
    /// A client has connected. It runs as this user.
    ClientConnected(ClientId, User),
    /// A frame from a client.
    Client(ClientId, Bytes),
    /// A client's connection has ended.
    ClientGone(ClientId),
    /// The driver has reached the keeper, which it starts if there is none.
    KeeperConnected,
    /// A frame from the keeper.
    Keeper(Bytes),
    /// The keeper's connection has ended.
    KeeperGone,
    /// One [`Output::WriteLog`] is on disk.
    LogWritten(banyan_raft::Written),
    /// A write of the log has begun to fail, or has succeeded after failing.
    LogHealth(StorageHealth),
    /// A report from the blob store, usually in answer to an [`Output::BlobRequest`].
    BlobReply(blob_store::BlobReport),
    /// The job of an [`Output::FilterSubmission`], after the site's submit hook has run on it.
    SubmissionFiltered(FilterTask, Box<Submission<()>>),
    /// The update of an [`Output::FilterUpdate`] as the submit hook wants it, or why the hook refuses it.
    UpdateFiltered(FilterTask, Result<Box<JobUpdate>, String>),
    /// The result of an [`Output::Probe`].
    ProbeResult(ProbeResult),
    /// The program of an [`Output::RunProgram`] has succeeded, or has failed for this reason.
    ProgramEnded(SiteTask, Result<(), String>),
    /// Asks the agent to stop. It hands over the lead, leaves the tree, and answers with [`Output::Exit`].
    Terminate,
}

/// An action for the driver. The driver must carry these out in the order in which it gets them.
#[derive(Debug)]
pub enum Output {
    /// For the network.
    Net(net::Command),
    /// A frame for a client. If the client's send queue is full, the driver closes the connection.
    Client(ClientId, Bytes),
    /// A frame for a client, which the driver drops if the client's send queue is already long.
    ClientIfRoom(ClientId, Bytes),
    /// Ends a client's connection, after the frames that wait for it. No `ClientGone` follows.
    CloseClient(ClientId),
    /// A frame for the keeper. It is dropped if no keeper is connected, or if the send queue is full.
    Keeper(Bytes),
    /// Writes to the replicated log's file. A write that fails is tried again until it succeeds.
    WriteLog(banyan_raft::Write),
    /// A request for the blob store, which handles these in order, independently of the log's writes.
    BlobRequest(blob_store::BlobRequest),
    /// Replaces the [`NodeMeta`] on disk, in order with the log's writes.
    SaveMeta(NodeMeta),
    /// Runs the site's submit hook, which may alter or veto the job. Exactly one
    /// [`Input::SubmissionFiltered`] follows.
    FilterSubmission(FilterTask, User, Box<Submission<()>>),
    /// Runs the site's submit hook on an update. Exactly one [`Input::UpdateFiltered`] follows.
    FilterUpdate(FilterTask, Box<UpdateToFilter>),
    /// Runs one of the site's programs. Exactly one [`Input::ProgramEnded`] follows.
    RunProgram(SiteTask, Box<ProgramRun>),
    /// Kills the task's program, unless it has ended.
    KillProgram(SiteTask),
    /// Inspects or reboots the node.
    Probe(Probe),
    /// Exits once the queued output has been sent: normally, or with this one-sentence error.
    Exit(Result<(), String>),
}

/// An operation on the node itself. The [`ProbeResult`] variant of the same name answers it.
#[derive(Clone, Copy, Debug)]
pub enum Probe {
    /// Asks the kernel for the load and the memory.
    Measure,
    /// Runs the health script.
    Health,
    /// Checks the node's files for problems, for `banyan doctor`.
    Diagnose,
    /// Runs the reboot command.
    Reboot,
}

/// The driver's answer to a [`Probe`].
#[derive(Debug)]
pub enum ProbeResult {
    /// The node's load and available memory.
    Measure(LoadSample),
    /// Whether the health script passed, or else the reason why it failed.
    Health(Result<(), String>),
    /// The problems found. The agent fills in the `release` and `clock` fields itself.
    Diagnose(Diagnosis),
    /// The reboot command failed for this reason. A command that succeeds has no result.
    Reboot(String),
}
