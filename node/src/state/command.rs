//! The entries of the replicated log.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::kin::Secret;
use banyan_api::message::{CallId, Change, Position};
use banyan_api::settings::Settings;
use banyan_api::stream::Chunk;
use banyan_kvs::{MemberChange, MemberId};
use banyan_overlay::{Contact, InstanceId, PeerId, Rank, RankSet};
use banyan_sched::{
    AttemptId, Client, ClusterVersion, Failure, Fault, JobId, KeeperId, LaunchId, Layout, LinkId,
    LoanStep, NodeId, Placement, ShareEnd, Stamp, Timestamp, Usage, User,
};
use banyan_store::PinId;
use serde::{Deserialize, Serialize};

use super::kin::{Application, LinkStep};
use super::{Ids, Note, RebootStep, Service, Storage, VolumeEdit};
use crate::access::Clearance;
use crate::protocol::Applicant;

/// One entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// When the leader proposed it.
    pub stamp: Stamp,
    /// What it says.
    pub command: Command,
}

/// Whatever must not be lost or happen twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Command {
    /// The first entry. Any later one is ignored.
    Found {
        instance: InstanceId,
        settings: Settings,
        founders: Vec<MemberId>,
    },
    /// Raises the cluster version. Every holder of the log supports this one.
    Upgrade(ClusterVersion),
    /// Gives agents their ranks.
    Admit(Vec<Applicant>),
    /// These nodes are attached, and run nothing that they should not.
    Up(Vec<Arrival>),
    /// These nodes, in these boots, are down.
    Down(Vec<(Rank, u64)>),
    /// The grace for these nodes' tasks is over, if the nodes are still down.
    Lose(Vec<(AttemptId, Rank)>),
    /// Goes with a change of the log's own members. A new learner is this peer.
    Council(MemberChange, Option<PeerId>),
    /// A founder, known so far by its position, is this peer.
    Bind(MemberId, PeerId),
    /// Gives a service to `owner`. Unless it is `pinned` there, it follows the leader.
    Own {
        service: Service,
        owner: Rank,
        pinned: bool,
    },
    /// The decisions of the scheduler of this `epoch`.
    Start {
        epoch: u64,
        placements: Vec<Placement>,
    },
    /// These launches move on.
    Launch(Vec<(LaunchId, Step)>),
    /// Drains the node for this reason.
    Sicken(Rank, String),
    /// The health script of each of these nodes fails for this reason, or passes again.
    Health(Vec<(Rank, Option<String>)>),
    /// These reboots move on.
    Reboots(Vec<(Rank, RebootStep)>),
    /// Events that only the leader has seen.
    Notes(Vec<Note>),
    /// The owner of `cron` in this `epoch` finds these entries due since these times.
    Fire {
        epoch: u64,
        due: Vec<(u64, Timestamp)>,
    },
    /// These attempts, which were granted ahead, started so long ago.
    Started(Vec<(AttemptId, Duration)>),
    /// The tasks of these attempts have ended on these nodes.
    Ended(Vec<Ending>),
    /// The keeper on this node wants the attempt stopped.
    Fail(AttemptId, Rank, Failure),
    /// Output to store, from `offset` in the node's stream.
    Output {
        attempt: AttemptId,
        node: NodeId,
        offset: u64,
        chunks: Vec<Chunk>,
    },
    /// Output from `start` to `end` in the node's stream, for which the disks have no room.
    SkipOutput {
        attempt: AttemptId,
        node: NodeId,
        start: u64,
        end: u64,
    },
    /// Deletes what these jobs have stored of their output. For jobs in the history it takes an `edit`.
    DeleteOutput {
        jobs: Ids,
        edit: Option<Box<VolumeEdit>>,
    },
    /// The voters' disks have changed.
    Storage(Storage),
    /// A foreground job's client has moved.
    Attach(JobId, Client),
    /// A foreground job's client of this serial is gone.
    Detach(JobId, u32),
    /// The clients of these pins are gone.
    Unpin(Vec<PinId>),
    /// Time has passed: see [`State::is_untidy`](super::State::is_untidy).
    Tidy,
    /// A forced shutdown has begun.
    CancelRunning,
    /// Makes a child of the instance that has proved the invitation with this secret.
    Adopt(Secret, Box<Application>),
    /// What the other end of a link has said, or its silence means.
    Link(LinkId, LinkStep),
    /// Jobs go to children, or are asked back.
    Loans(Vec<LoanStep>),
    /// A client's change, made through the agent of `origin`.
    Change {
        id: CallId,
        since: Position,
        user: User,
        /// What the user's agent vouches for. It counts from cluster version 2.
        #[serde(default)]
        clearance: Clearance,
        origin: Rank,
        change: Change,
    },
}

/// See [`Command::Ended`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    /// Which attempt.
    pub attempt: AttemptId,
    /// How its tasks ended, but for their usage.
    pub end: ShareEnd,
    /// Where they ended so, and what they used there.
    pub nodes: BTreeMap<Rank, Usage>,
}

/// See [`Command::Launch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// These nodes are of no use to it.
    Drop(RankSet, Fault),
    /// These take their place.
    Add(Layout),
    /// None can, so the job goes back to the queue.
    PutBack,
    /// It is not worth trying others, for this reason.
    Fail(String),
    /// The tasks start here.
    Go(Layout),
    /// These nodes have cleaned up after it. With a reason, they are drained.
    Left(RankSet, Option<String>),
}

/// See [`Command::Up`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    /// The node.
    pub rank: Rank,
    /// Its agent.
    pub contact: Contact,
    /// Its keeper.
    pub keeper: KeeperId,
}
