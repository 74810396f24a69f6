//! The entries of the replicated log.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::federation::Secret;
use banyan_api::message::{CallId, Change, LogPosition};
use banyan_api::settings::Settings;
use banyan_api::stream::Chunk;
use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{InstanceId, PeerId};
use banyan_protocol::site_programs::ProgramReport;
use banyan_protocol::{JoinRequest, Privilege};
use banyan_raft::{MemberChange, MemberId};
use banyan_sched::{
    AttemptId, Client, ClusterVersion, DelegationAction, JobId, LaunchFault, LaunchId, Layout,
    LinkId, MpiFailure, Placement, ShareEnd, Stamp, Timestamp, Usage, User,
};
use banyan_store::PinId;
use serde::{Deserialize, Serialize};

use crate::federation::{LinkRequest, LinkStep};
use crate::stored_change::StoredChange;
use crate::{
    ClusterEvent, JobIdSet, NodeUp, RebootStep, SegmentEdit, SegmentEviction, Service,
    StorageStatus,
};

/// One entry of the log, as [`State::apply`](crate::State::apply) takes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// When the leader proposed the entry.
    pub stamp: Stamp,
    /// What the entry says.
    pub command: Command,
}

/// What one log entry does to the replicated state. Everything that must not be lost or happen twice is one
/// of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Command {
    /// Creates the instance. Only the first such entry counts, and any later one is ignored.
    Found {
        instance: InstanceId,
        settings: Box<Settings>,
        founders: Vec<MemberId>,
    },
    /// Raises the cluster version. The leader proposes this once every replica supports the version.
    Upgrade(ClusterVersion),
    /// Adds these agents to the member list, and gives a node id to each one that has none.
    Admit(Vec<JoinRequest>),
    /// Marks nodes up. The leader proposes this once they are attached to the tree, and no longer run any
    /// task that was given up for lost.
    #[serde(rename = "Up")]
    NodesUp(Vec<NodeUp>),
    /// Marks nodes down. Each comes with a boot number, and is skipped if its agent has restarted since.
    #[serde(rename = "Down")]
    NodesDown(Vec<(NodeId, u64)>),
    /// The grace period has run out for these attempts on these nodes. Gives their tasks up for lost, unless
    /// the node is up again.
    #[serde(rename = "Lose")]
    LoseShares(Vec<(AttemptId, NodeId)>),
    /// Accompanies a Raft membership change. For a new learner it also has the peer id of its agent.
    Council(MemberChange, Option<PeerId>),
    /// Records the peer id of a founder, which so far was known only by its position among the seeds.
    #[serde(rename = "Bind")]
    BindFounder(MemberId, PeerId),
    /// Gives a service to `owner`. If `pinned` is false, the service moves on to each new leader.
    #[serde(rename = "Own")]
    AssignService {
        service: Service,
        owner: NodeId,
        pinned: bool,
    },
    /// Launches the jobs that the scheduler has placed. Ignored unless `epoch` is the current epoch of the
    /// service `sched`.
    Start {
        epoch: u64,
        placements: Vec<Placement>,
    },
    /// Advances each of these launches by one step.
    Launch(Vec<(LaunchId, LaunchStep)>),
    /// Drains the node for this reason.
    #[serde(rename = "Sicken")]
    AutoDrain(NodeId, String),
    /// Results of health scripts: for each node why its script fails, or `None` if it passes again.
    Health(Vec<(NodeId, Option<String>)>),
    /// Advances the reboot of each of these nodes by one step.
    Reboots(Vec<(NodeId, RebootStep)>),
    /// Adds events that only the leader has seen to the event log.
    #[serde(rename = "Notes")]
    ClusterEvents(Vec<ClusterEvent>),
    /// Fires crontab entries, each given by its id and the time when it became due. Ignored unless `epoch` is
    /// the current epoch of the service `cron`.
    #[serde(rename = "Fire")]
    FireCron {
        epoch: u64,
        due: Vec<(u64, Timestamp)>,
    },
    /// Records the results of the site's programs for mail and for burst buffers.
    ProgramsEnded(ProgramReport),
    /// These prefilled attempts have started. Each comes with the time since its start.
    Started(Vec<(AttemptId, Duration)>),
    /// All nodes of each of these suspended attempts have this revision of its desired state.
    Suspended(Vec<(AttemptId, u32)>),
    /// The tasks of these attempts have ended on these nodes.
    Ended(Vec<EndedShares>),
    /// The keeper on this node reports an MPI failure, and wants the attempt stopped.
    Fail(AttemptId, NodeId, MpiFailure),
    /// Stores output that begins at `offset` in the node's stream.
    Output {
        attempt: AttemptId,
        node: NodeId,
        offset: u64,
        chunks: Vec<Chunk>,
    },
    /// Skips the bytes from `start` to `end` in the node's stream, because the disks have no room for them.
    SkipOutput {
        attempt: AttemptId,
        node: NodeId,
        start: u64,
        end: u64,
    },
    /// Deletes the stored output of these jobs. Jobs in the history also need an `edit` of their segment.
    DeleteOutput {
        jobs: JobIdSet,
        edit: Option<Box<SegmentEdit>>,
    },
    /// Evicts records from a full history, as [`HistoryEviction`](crate::HistoryEviction) has planned.
    Evict(Vec<SegmentEviction>),
    /// Records a change in the size or fullness of the voters' disks.
    Storage(StorageStatus),
    /// A foreground job's client has moved to a new connection.
    Attach(JobId, Client),
    /// A foreground job's client is gone. The number is the `serial` from the client's last `Await::Attach`.
    Detach(JobId, u32),
    /// Closes pins whose clients are gone.
    Unpin(Vec<PinId>),
    /// Does the work that falls due as time passes, such as archiving ended jobs. The leader proposes it when
    /// [`State::needs_housekeeping`](crate::State::needs_housekeeping) says so.
    #[serde(rename = "Tidy")]
    Housekeeping,
    /// Cancels the running jobs, because a forced shutdown has begun.
    CancelRunning,
    /// Accepts an instance as a child. That instance has proved that it knows this invitation's secret.
    #[serde(rename = "Adopt")]
    AcceptChild(Secret, Box<LinkRequest>),
    /// Applies what the other instance of a link has sent, or acts on that instance's silence.
    Link(LinkId, LinkStep),
    /// Delegates jobs to children, or recalls them.
    #[serde(rename = "Loans")]
    Delegations(Vec<DelegationAction>),
    /// A client's change, made through the agent on `origin`. `id` and `since` come from the client's
    /// [`Call`](banyan_api::message::Call), and make the change take effect only once.
    Change {
        id: CallId,
        since: LogPosition,
        user: User,
        /// The user's privilege, as the user's agent reports it. It is used from cluster version 2 on.
        #[serde(rename = "clearance", default)]
        privilege: Privilege,
        origin: NodeId,
        #[serde(with = "StoredChange")]
        change: Change,
    },
}

/// The nodes on which the tasks of one attempt have ended in the same way. Part of [`Command::Ended`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndedShares {
    /// The attempt.
    pub attempt: AttemptId,
    /// How the tasks ended. Its `usage` and `held_for` are ignored, as those differ by node.
    pub end: ShareEnd,
    /// The nodes, each with the resources that the tasks used there.
    pub nodes: BTreeMap<NodeId, Usage>,
    /// The [`ShareEnd::held_for`] of those nodes that have reported one, in milliseconds.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub held_ms: BTreeMap<NodeId, u64>,
}

/// One step of a launch, as the leader has decided it. Part of [`Command::Launch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LaunchStep {
    /// Drops these nodes from the launch, because of this fault.
    #[serde(rename = "Drop")]
    DropNodes(NodeSet, LaunchFault),
    /// Adds replacements for dropped nodes.
    #[serde(rename = "Add")]
    AddNodes(Layout),
    /// Puts the job back in the queue, because no replacement is free.
    PutBack,
    /// Fails the job for this reason, because other nodes would do no better.
    Fail(String),
    /// Completes the launch, and starts the tasks with this layout.
    #[serde(rename = "Go")]
    Start(Layout),
    /// These nodes have cleaned up after the launch. If a reason is given, they are drained with that reason.
    #[serde(rename = "Left")]
    CleanedUp(NodeSet, Option<String>),
}
