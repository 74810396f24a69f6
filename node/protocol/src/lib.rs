//! The messages between agents, and between agents and keepers. Any message may be lost or arrive twice, so
//! each states a fact and is safe to repeat.
//!
//! [`Direct`] messages go straight from agent to agent, and [`Routed`] messages travel through the tree. An
//! agent and its own keeper exchange [`ToKeeper`] and [`FromKeeper`].

mod caller;
mod child_call;
pub mod health;
pub mod hooks;
mod identity;
pub mod site_programs;
pub mod slurm;
pub mod subinstance;
pub mod task_exit;
pub mod topology;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::message::{Call, CallId, MaintenanceKind, Progress, Reply};
use banyan_api::operations::Containment;
use banyan_api::stream::StreamMessage;
use banyan_api::view::MaintenanceReport;
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::net::Channel;
use banyan_overlay::{
    Contact, Destination, Generation, InstanceId, NodeAdmission, PeerId, RecoverySource, Reparent,
    WireMessage,
};
use banyan_pmi::{PeerMessage, fence};
use banyan_raft::MemberId;
use banyan_sched::{
    AttemptId, ClusterVersion, DesiredState, EndCause, Environment, Hardware, Inherited, JobId,
    JobSpec, KeeperId, LaunchFault, LaunchId, Layout, MpiFailure, NodeDetails, Placement, QueuePos,
    Resources, ShareEnd, Timestamp, Usage, User,
};
use banyan_store::blob_store::{DiskSpace, StorageHealth};
use banyan_store::{Hash, PinId, fetch};
use bstr::BString;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use crate::caller::{Caller, Privilege};
pub use crate::child_call::{ChildAnswer, ChildCall};
use crate::health::{Diagnosis, HealthReport};
use crate::hooks::Hooks;
use crate::topology::Topology;

/// The versions of the agent-keeper protocol that an agent of this release speaks. A keeper of this release
/// speaks only the highest. A keeper outlives an upgrade of its agent, so the range must include the previous
/// release's version.
pub const KEEPER_PROTOCOLS: std::ops::RangeInclusive<u32> = 1..=1;

/// A message longer than this is *bulk* traffic, which waits behind control traffic (the small, urgent
/// messages).
pub const BULK_BYTES: usize = 32 << 10;

/// The most bytes that may be queued between an agent and its keeper. Further messages are dropped.
pub const MAX_KEEPER_QUEUE_BYTES: usize = 32 << 20;

/// A message from one agent straight to another, for everything that must work without the tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Direct {
    /// Asks for a node id. Answered by `Referral` at once, and by `JoinResponse` once the leader has decided.
    Join(Box<JoinRequest>),
    /// The leader's answer to a `Join`, for the joining agent with this boot number.
    #[serde(rename = "Verdict")]
    JoinResponse(u64, Box<JoinResponse>),
    /// The sender has this replica of the log. Answered by `Referral`.
    Announce(ReplicaAnnouncement),
    /// Whether the sender knows of an instance, and which replicas it has heard from.
    Referral {
        /// Whether an instance exists, in which case the receiver must not found one.
        founded: bool,
        /// The known replicas. If the sender has one, it comes last.
        council: Vec<(MemberId, Contact)>,
        /// A summary of the sender's own replica.
        #[serde(rename = "testimony", default, skip_serializing_if = "Option::is_none")]
        log_summary: Option<Box<banyan_raft::LogSummary>>,
        /// The voters, as the sender last knew them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        voters: Vec<Contact>,
    },
    /// A Raft message between replicas.
    #[serde(rename = "Log")]
    Raft(banyan_raft::Message),
    /// From the leader: create a replica of the log, and announce it.
    #[serde(rename = "Invite")]
    Recruit,
    /// This member has been removed from the Raft membership for good.
    #[serde(rename = "Dismiss")]
    MemberRemoved(MemberId),
    /// The sender does not have the replica with this member id.
    #[serde(rename = "Vacant")]
    NoReplica(MemberId),
    /// From the leader to the owner of `sched`: what the scheduler may use.
    Scope(SchedScope),
    /// From the owner of `sched` to the leader: its epoch, and the jobs to launch.
    Start(u64, Vec<Placement>),
    /// From the owner of `cron` to the leader: its epoch, and the id and due time of each entry to fire.
    #[serde(rename = "Fire")]
    FireCron(u64, Vec<(u64, Timestamp)>),
    /// From the owner of `mail` or `stage` to the leader.
    ProgramsEnded(site_programs::ProgramReport),
    /// Fetches blobs, between a node and its parent in the tree or between replicas.
    Blobs(fetch::Message),
    /// From a replica to the leader: the health of its storage. Sent at each change, and on each tick while
    /// the storage is faulty.
    Disk(StorageHealth),
    /// From a replica to the leader: its free disk space after the entries up to this index. Sent at least
    /// once per tick, from cluster version 2 on.
    #[serde(rename = "Room")]
    DiskSpace(DiskSpace, u64),
    /// From the leader to a replica: collect garbage, or scrub the blobs. Answered by `MaintenanceReport`.
    #[serde(rename = "Upkeep")]
    Maintenance(MaintenanceRequest),
    /// The result of the `Maintenance` request for this call.
    #[serde(rename = "Upkept")]
    MaintenanceReport(CallId, Box<MaintenanceReport>),
}

impl WireMessage for Direct {
    fn channel(&self) -> Channel {
        match self {
            Self::Raft(message) if message.is_bulk() => Channel::Bulk,
            Self::Blobs(fetch::Message::Blob(_, bytes)) if bytes.len() > BULK_BYTES => {
                Channel::Bulk
            }
            _ => Channel::Control,
        }
    }

    fn expects_answer(&self) -> bool {
        match self {
            Self::Raft(message) => message.expects_answer(),
            Self::Blobs(message) => matches!(message, fetch::Message::FetchLocal(_)),
            message => matches!(message, Self::Join(_) | Self::Announce(_) | Self::Recruit),
        }
    }
}

/// Asks a replica to collect garbage, or to scrub its blobs. Sent as [`Direct::Maintenance`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MaintenanceRequest {
    /// The administrator's call that asked for the maintenance.
    pub call: CallId,
    /// Whether to collect garbage or to scrub.
    pub kind: MaintenanceKind,
    /// The replica must have applied the log up to this index before it begins.
    pub index: u64,
}

/// The part of the leader's soft state that the scheduler needs in addition to the replicated state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SchedScope {
    /// The nodes that can be given jobs.
    pub nodes: NodeSet,
    /// Foreground jobs that must not start, as their clients may be gone.
    #[serde(rename = "held")]
    pub blocked: BTreeSet<JobId>,
    /// The nodes whose keepers are of an older release than the leader.
    #[serde(default)]
    pub old_keepers: NodeSet,
}

/// An agent's request to join the instance and get a node id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The name that the agent wants for its node.
    pub name: String,
    /// The agent's peer id, boot number and address.
    pub contact: Contact,
    /// The node's hardware.
    pub hardware: Hardware,
    /// The agent's process id.
    pub pid: u32,
    /// Whether the agent has a replica of the log. Only the leader uses this, and log entries leave it out.
    #[serde(
        rename = "holds_log",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub has_replica: bool,
}

/// Tells another agent where a replica of the log is. Sent as [`Direct::Announce`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReplicaAnnouncement {
    /// The replica's Raft member id.
    pub member: MemberId,
    /// The agent that has the replica.
    pub contact: Contact,
    /// Whether the replica belongs to an existing instance, and is not still founding one.
    pub founded: bool,
    /// The highest cluster version that the agent supports.
    #[serde(default)]
    pub version: ClusterVersion,
}

/// The leader's answer to a [`JoinRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "it travels in a box")]
pub enum JoinResponse {
    /// The agent has been admitted.
    Welcome {
        /// The instance's id.
        instance: InstanceId,
        /// The instance's current generation.
        generation: Generation,
        /// The log that this generation was recovered from, if there was a recovery.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        origin: Option<RecoverySource>,
        /// The agent's node id, and where it can attach to the tree.
        admission: NodeAdmission,
        /// A version of the member list that includes the agent.
        #[serde(rename = "roster")]
        member_list_version: u64,
        /// The voters.
        council: Vec<Contact>,
    },
    /// The agent is refused, and must exit with this message.
    Refused(String),
}

/// A message that travels through the tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Routed {
    /// For the leader, which is the root of the tree.
    Root(ToLeader),
    /// For an agent.
    Agent(ToAgent),
    /// For a keeper: an encoded [`RoutedToKeeper`], which agents pass on without decoding it.
    Keeper(Bytes),
    /// A message that the leader relays from a node [in another instance](NodeId::is_remote).
    From(NodeId, Box<Routed>),
}

/// A message from an agent or a keeper to the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToLeader {
    /// A client's call, repeated on each tick until it is answered.
    Call(Box<Call>, Caller),
    /// A call for a child. It is no `Call`, because an older leader would carry that out in its own instance.
    ChildCall(Box<ChildCall>),
    /// Nobody waits for this call any more.
    Withdraw(CallId),
    /// The client of this foreground job has closed its connection. The number is the serial of the client's
    /// attachment, which grows each time the client moves to another agent.
    Hangup(JobId, u32),
    /// The pins that the sender's clients keep open. Sent on each tick.
    Pins(Vec<PinId>),
    /// Another agent's join request, which the sender passes on.
    Join(Box<JoinRequest>),
    /// The answer to [`ToAgent::Challenge`]: the name's owner is alive.
    #[serde(rename = "Defend")]
    ChallengeResponse(NameChallenge),
    /// Who the sender is, and what runs on its node.
    Report(Box<NodeReport>),
    /// The sender's health report.
    #[serde(rename = "Vitals")]
    Health(Box<HealthReport>),
    /// The sender has changed its parent in the tree. It may say so several times.
    Moved(Reparent),
    /// The answer to [`ToAgent::Diagnose`].
    #[serde(rename = "Examined")]
    Diagnosis(CallId, Box<Diagnosis>),
    /// The reboot command has failed. The fields are the `index` of the [`ToAgent::Reboot`], and the reason.
    #[serde(rename = "NoReboot")]
    RebootFailed(u64, String),
    /// The answer to [`ToAgent::RollCall`].
    #[serde(rename = "Present")]
    RollCallAck,
    /// The keeper's progress with a [`RoutedToKeeper::Prepare`].
    #[serde(rename = "Standing")]
    PrepareStatus(LaunchId, PrepareStatus),
    /// The keeper has nothing left of the launch. The string, if any, is a reason to drain the keeper's node.
    #[serde(rename = "Left")]
    CleanedUp(LaunchId, Option<String>),
    /// The keeper has this revision of the attempt's desired state.
    #[serde(rename = "Holding")]
    RunAck(AttemptId, u32),
    /// A prefilled attempt started this long ago. Repeated while the desired state says that it is queued.
    Started(AttemptId, Duration),
    /// The keeper's tasks of the attempt have ended, and their output is written.
    Ended(AttemptId, ShareEnd),
    /// The attempt has had an MPI failure, and must be stopped. Repeated until it is stopped.
    Failed(AttemptId, MpiFailure),
    /// A PMI fence has waited a long time for these nodes. If the tasks on any of them have ended, the leader
    /// answers with [`RoutedToKeeper::TasksEnded`].
    #[serde(rename = "Awaiting")]
    FenceStalled(AttemptId, NodeSet),
    /// An encoded [`Routed`] for the leader to relay to nodes [in another instance](NodeId::is_remote).
    #[serde(rename = "Afar")]
    Remote(NodeSet, Bytes),
    /// The answer to [`RoutedToKeeper::Measure`].
    Measured(AttemptId, Usage),
    /// Output to be stored.
    Stream(StreamMessage),
}

/// A keeper's progress in preparing its node for a launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PrepareStatus {
    /// The prolog or the check of the working directory is still running.
    Preparing,
    /// The tasks can start.
    Ready,
    /// The tasks cannot start on this node, because of this fault.
    Failed(LaunchFault),
}

/// A message through the tree to an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// The leader has this call and is still working on it. Includes any progress to show to the client.
    Pending(CallId, Vec<Progress>),
    /// The client of this call may attach to this job.
    Attached(CallId, JobId),
    /// The final answer to a call.
    Reply(Box<Reply>),
    /// What the child of this name says about a [`ToLeader::ChildCall`].
    ChildAnswer(String, ChildAnswer),
    /// The leader's answer to a join request, which the receiver passes on to the joining agent at this
    /// contact.
    #[serde(rename = "Verdict")]
    JoinResponse(Contact, Box<JoinResponse>),
    /// Another agent wants the receiver's node name, and is refused if the receiver answers. Otherwise it
    /// gets the name once the receiver's node is marked down.
    Challenge(NameChallenge),
    /// The leader wants a [`NodeReport`].
    #[serde(rename = "Recheck")]
    RequestReport,
    /// The agent with this peer id uses a node id that it no longer has, and must join again.
    Rejoin(PeerId),
    /// The tree's fanout is now this.
    Fanout(u32),
    /// The leader wants a [`Diagnosis`], for this call.
    #[serde(rename = "Examine")]
    Diagnose(CallId),
    /// Tells an agent to run its reboot command. The agent runs it once for each `index`.
    Reboot {
        /// The agent's boot number. An agent that has restarted since ignores the message.
        boot: u64,
        /// The index of the log entry that issued the reboot, which distinguishes a repeated message from a
        /// new reboot.
        #[serde(rename = "order")]
        index: u64,
    },
    /// The leader wants a sign of life before the instance stops.
    RollCall,
    /// Answered by `Pong`.
    Ping(CallId),
    /// The answer to `Ping`.
    Pong(CallId),
    /// A stream message for the client of a foreground job.
    Stream(StreamMessage),
}

/// A conflict between two agents over a node name. Sent as [`ToAgent::Challenge`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NameChallenge {
    /// The agent that has the name.
    #[serde(rename = "holder")]
    pub owner: PeerId,
    /// The agent that wants the name.
    #[serde(rename = "rival")]
    pub contender: Contact,
    /// The node to which the contender sent its join request.
    pub via: NodeId,
}

/// An agent's full report on its node, from which the leader builds its soft state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    /// The agent's peer id, boot number and address.
    pub contact: Contact,
    /// Grows with each report of this boot.
    pub serial: u64,
    /// The node's parent in the tree.
    pub parent: Option<NodeId>,
    /// The fanout with which the agent chose that parent.
    pub fanout: Option<u32>,
    /// The node's health.
    #[serde(rename = "vitals")]
    pub health: HealthReport,
    /// The work that the node's keeper has.
    pub inventory: KeeperInventory,
    /// The node's details, if its agent and keeper both support cluster version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<NodeDetails>,
}

/// All attempts and node allocations that a keeper has. The leader compares them with the replicated state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeeperInventory {
    /// The keeper's id.
    pub keeper: KeeperId,
    /// The highest cluster version that both the keeper and its agent support. The keeper gets no request
    /// that needs a higher one.
    #[serde(default)]
    pub version: ClusterVersion,
    /// How the keeper confines jobs.
    pub containment: Containment,
    /// Whether the keeper has been told to [retire](ToKeeper::Retire).
    pub is_retiring: bool,
    /// The attempts that the keeper has not been told to forget.
    pub attempts: Vec<AttemptStatus>,
    /// The launches that have a node allocation here, which lasts until the epilog has ended.
    #[serde(rename = "stays")]
    pub allocations: Vec<LaunchId>,
    /// A reason to drain the node that no other message could carry. The keeper repeats it until it gets
    /// [`RoutedToKeeper::Drained`].
    #[serde(rename = "sickness")]
    pub drain_reason: Option<String>,
}

/// One attempt in a [`KeeperInventory`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AttemptStatus {
    /// The attempt's id.
    pub attempt: AttemptId,
    /// The revision of the desired state that the keeper has.
    pub revision: u32,
    /// Whether the attempt may still have processes.
    pub is_alive: bool,
}

/// The generation, and how much of the log the leader had applied, when it sent a request. Keepers compare
/// tokens to recognise requests that were delayed, or that come from a deposed leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FencingToken {
    /// The log's generation.
    pub generation: Generation,
    /// The index of the last entry applied.
    pub index: u64,
}

/// A message through the tree to a keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RoutedToKeeper {
    /// Prepare the node for a launch. Answered by [`ToLeader::PrepareStatus`].
    Prepare(FencingToken, Box<PrepareRequest>),
    /// The launch does not need this node. Answered by [`ToLeader::CleanedUp`], after the epilog.
    #[serde(rename = "Dismiss")]
    CleanUp(FencingToken, LaunchId),
    /// The node is drained, so the keeper can clear [`KeeperInventory::drain_reason`].
    Drained,
    /// Start an attempt, or update its desired state. Answered by [`ToLeader::RunAck`].
    Run(FencingToken, Box<RunRequest>),
    /// The attempt is over for this node: kill whatever is left of it.
    Forget(FencingToken, AttemptId),
    /// A job waits at this queue position. Give back the prefilled jobs that come after it and have not
    /// started.
    #[serde(rename = "GiveBack")]
    Retract(QueuePos),
    /// A PMI fence message from another keeper of the attempt.
    Fence(AttemptId, fence::Message),
    /// Any other message of PMIx from another keeper of the attempt.
    Peer(AttemptId, PeerMessage),
    /// The attempt's tasks on these nodes have ended.
    #[serde(rename = "Departed")]
    TasksEnded(AttemptId, NodeSet),
    /// Report what the attempt's tasks have used so far. Answered by [`ToLeader::Measured`].
    Measure(AttemptId),
    /// The client of this [`Await::Observe`](banyan_api::message::Await::Observe), on this node, wants a copy
    /// of the attempt's output. Repeated on each tick for as long as the client waits.
    Observe(AttemptId, CallId, NodeId),
    /// A stream message from a sink, a client or another keeper.
    Stream(StreamMessage),
}

/// What a keeper needs to run the prolog and check the working directory. Sent as
/// [`RoutedToKeeper::Prepare`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrepareRequest {
    /// The launch's id.
    pub launch: LaunchId,
    /// The job's id in this instance's listings. For the local part of a job, this is the whole job's id.
    #[serde(rename = "listed")]
    pub listed_job: JobId,
    /// The job's user.
    pub user: User,
    /// The job's working directory.
    pub directory: BString,
}

/// Everything that a keeper needs to run an attempt. Sent as [`RoutedToKeeper::Run`], and sent again whenever
/// the desired state changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRequest {
    /// The attempt's id in this instance.
    pub attempt: AttemptId,
    /// The id that the user knows the attempt by. For a remote job this is the id at its origin, and `array`
    /// and `nodelist` are in the origin's terms too.
    #[serde(rename = "known_as")]
    pub origin_attempt: AttemptId,
    /// The launch that led to the attempt. An exec has the launch number 0, and is never prepared.
    pub launch: LaunchId,
    /// The id of the job's array, and the job's index in it.
    pub array: Option<(JobId, u32)>,
    /// The job's user.
    pub user: User,
    /// What to run.
    pub spec: Arc<JobSpec>,
    /// What the tasks inherit from the submitter. It is empty if `environment` is `Some`.
    pub inherited: Arc<Inherited>,
    /// If `inherited` is large, the hash of its blob is sent in its place. The keeper fetches the blob
    /// through its agent, so that the blob crosses each edge of the tree only once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<Hash>,
    /// The partition that the job runs in.
    pub partition: String,
    /// The time between SIGTERM and SIGKILL.
    pub kill_grace: Duration,
    /// The job's share of each of its nodes.
    pub layout: Layout,
    /// The job's memory in MiB on each node that receives this request. Nodes with equal amounts are grouped.
    pub memory: Vec<(u64, NodeSet)>,
    /// For a job with shards: the [key](banyan_sched::Fractions::shards) of its GPU on each of those nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_gpus: Vec<(u32, NodeSet)>,
    /// The names of the nodes in `layout`, as a hostlist.
    pub nodelist: String,
    /// The part of the request that can change while the attempt runs.
    #[serde(rename = "directive")]
    pub desired_state: DesiredState,
    /// Present if the attempt is [prefilled](banyan_sched::Attempt::is_prefilled), and so was not prepared.
    #[serde(rename = "ahead")]
    pub prefill: Option<PrefillInfo>,
    /// When the job was submitted, which distinguishes it from a job with the same id in another instance.
    /// For a remote job this is the time at its origin, or `None` if that is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Timestamp>,
    /// What the job's output is to be told about the attempt. Unlike the desired state, this is not stored.
    #[serde(default, skip_serializing_if = "banyan_sched::is_default")]
    pub notices: Notices,
    /// The address of the node whose agent serves the job's client, if that node is in this instance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_address: Option<IpAddr>,
    /// Whether any of the attempt's keepers is of release 0.1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_old_keepers: bool,
}

/// The facts for the lines in which a keeper tells a job's output why the job is stopped or starts again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notices {
    /// The node that writes the lines, if it is not the job's first node. That is so once the tasks of the
    /// first node have ended.
    pub node: Option<NodeId>,
    /// Why the attempt is being stopped.
    pub stop: Option<(EndCause, String)>,
    /// How the previous attempt lost a node, or was preempted. A lost node may have been the only one that could
    /// say so.
    pub restart: Option<String>,
    /// During the grace period of a preemption: the job that preempts, and the length of the period.
    pub preemption: Option<(JobId, Duration)>,
}

/// What a keeper needs to queue a prefilled attempt, and to decide when to start it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrefillInfo {
    /// The job's position in the scheduler's queue.
    #[serde(rename = "turn")]
    pub queue_pos: QueuePos,
    /// The resources that the job needs.
    #[serde(rename = "held")]
    pub resources: Resources,
    /// The resources of the node that all prefilled jobs together may use.
    #[serde(rename = "room")]
    pub capacity: Resources,
}

impl RunRequest {
    /// A long command line is stored in `inherited` and not in the spec. This puts it back into the spec.
    pub fn restore_command(&mut self) {
        if self.spec.process.stored.is_some() {
            (Arc::make_mut(&mut self.spec).process).restore_command(&self.inherited);
        }
    }

    /// The MiB that the job holds on a node, if it holds any.
    pub fn memory_on(&self, node: NodeId) -> Option<u64> {
        let found = self.memory.iter().find(|(_, nodes)| nodes.contains(node));
        found.map(|&(mib, _)| mib).filter(|&mib| mib > 0)
    }

    /// Translates the name of a node in this instance to its name at the job's origin, which is the name that
    /// the user knows.
    pub fn origin_node_name(&self, node: &str) -> String {
        match &self.spec.remote_origin {
            Some(origin) => format!("{}{node}", origin.prefix),
            None => node.into(),
        }
    }
}

/// A keeper's first frame to each agent. Releases may add fields to it, but must not change it otherwise.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KeeperGreeting {
    /// The protocol version that the keeper speaks. The agent needs one of [`KEEPER_PROTOCOLS`].
    pub protocol: u32,
    /// The device and inode of the keeper's binary.
    pub binary: Option<(u64, u64)>,
}

/// From an agent to its keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// The agent has a new path to the leader, and describes its node. Send an inventory, and repeat all
    /// unacknowledged messages.
    Attached(NodeContext),
    /// Send an inventory.
    #[serde(rename = "Recheck")]
    RequestInventory,
    /// An encoded [`RoutedToKeeper`], and the node that sent it.
    Deliver(NodeId, Bytes),
    /// The answer to [`FromKeeper::FetchBlob`].
    Blob(Hash, Bytes),
    /// The agent runs a different binary. Exit when idle, so that a keeper of that binary can start.
    Retire,
    /// The instance is stopping: kill everything, and exit.
    Halt,
}

/// What a keeper needs to know about its node. The agent sends it with [`ToKeeper::Attached`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeContext {
    /// The node's id.
    pub node: NodeId,
    /// The node's name.
    pub name: String,
    /// The path of the agent's socket.
    pub socket: BString,
    /// The node's prolog, epilog and resize hook.
    pub hooks: Hooks,
    /// The node's cores and GPUs.
    pub topology: Arc<Topology>,
    /// If the instance runs inside a job: the [variables](crate::subinstance::VARIABLES) that describe that
    /// job. Otherwise empty.
    pub allocation: Environment,
}

/// From a keeper to its agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromKeeper {
    /// The work that the keeper has.
    Inventory(KeeperInventory),
    /// The keeper needs the blob of a [`RunRequest::environment`].
    #[serde(rename = "Want")]
    FetchBlob(Hash),
    /// An encoded [`Routed`] for the tree.
    Send {
        /// Where to send the message.
        to: Destination,
        /// Whether the message may wait behind control traffic.
        bulk: bool,
        /// The message.
        payload: Bytes,
    },
}
