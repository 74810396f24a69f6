//! What agents and keepers say to each other. Every message states a fact, and may be lost or
//! come twice.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::message::{Call, CallId, Progress, Reply, Upkeep};
use banyan_api::operations::Containment;
use banyan_api::stream::StreamMessage;
use banyan_api::view::Upkept;
use banyan_kvs::{self as kvs, MemberId};
use banyan_overlay::net::Lane;
use banyan_overlay::{
    Admission, Contact, Destination, Generation, InstanceId, Move, Origin, PeerId, Rank, RankSet,
    Wire,
};
use banyan_pmi::fence;
use banyan_sched::{
    Amounts, AttemptId, ClusterVersion, Directive, Environment, Failure, Fault, Hardware,
    Inherited, JobId, JobSpec, KeeperId, LaunchId, Layout, NodeId, Placement, ShareEnd, Timestamp,
    Turn, User,
};
use banyan_store::archive::{Health, Room};
use banyan_store::{Hash, PinId, faults};
use bstr::BString;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::access::Caller;
use crate::hooks::Hooks;
use crate::topology::Topology;
use crate::vitals::{Examination, Vitals};

/// The versions of what an agent and its keeper say that an agent of this release speaks. A keeper
/// speaks the last. It outlives an upgrade, so the first must stay at most the last release's.
pub const KEEPER_PROTOCOLS: std::ops::RangeInclusive<u32> = 1..=1;

/// A message longer than this waits behind control traffic.
pub const BULK_BYTES: usize = 32 << 10;

/// The job table's name for the holder of a rank.
pub fn node_of(rank: Rank) -> NodeId {
    NodeId(rank.0)
}

/// The overlay's name for a node.
pub fn rank_of(node: NodeId) -> Rank {
    Rank(node.0)
}

/// From one agent straight to another, for what must work without the tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Direct {
    /// Asks for a rank. Answered by `Referral` at once, and by `Verdict` once the leader has one.
    Join(Box<Applicant>),
    /// The leader's answer to the applicant of this boot.
    Verdict(u64, Box<Verdict>),
    /// The sender holds this copy of the log. Answered by `Referral`.
    Announce(Announcement),
    /// Whether the sender knows of an instance, and which holders of the log it has heard from.
    Referral {
        /// Whether there is an instance, so that none must be founded.
        founded: bool,
        /// The holders. If the sender is one, it comes last.
        council: Vec<(MemberId, Contact)>,
        /// What the sender's own copy says.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        testimony: Option<Box<kvs::Testimony>>,
        /// The voters, as the sender last knew them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        voters: Vec<Contact>,
    },
    /// Between holders of the log.
    Log(kvs::Message),
    /// From the leader: hold a copy of the log, and announce it.
    Invite,
    /// This member has left the council for good.
    Dismiss(MemberId),
    /// The sender does not hold this member's log.
    Vacant(MemberId),
    /// From the leader to the owner of `sched`.
    Scope(Scope),
    /// From the owner of `sched` in this epoch to the leader.
    Start(u64, Vec<Placement>),
    /// From the owner of `cron` in this epoch to the leader: these entries were due at these times.
    Fire(u64, Vec<(u64, Timestamp)>),
    /// Between a child and its parent, or between holders of the log.
    Blobs(faults::Message),
    /// From a holder to the leader: at each change, and on each beat while it is not sound.
    Disk(Health),
    /// From a holder to the leader, from cluster version 2 on and at least on each beat: what its
    /// disk has left after the entries up to this index.
    Room(Room, u64),
    /// From the leader to a holder. Answered by `Upkept`.
    Upkeep(UpkeepOrder),
    /// What came of the order for this call.
    Upkept(CallId, Box<Upkept>),
}

impl Wire for Direct {
    fn lane(&self) -> Lane {
        match self {
            Self::Log(message) if message.is_bulk() => Lane::Bulk,
            Self::Blobs(faults::Message::Blob(_, bytes)) if bytes.len() > BULK_BYTES => Lane::Bulk,
            _ => Lane::Control,
        }
    }

    fn expects_answer(&self) -> bool {
        match self {
            Self::Log(message) => message.expects_answer(),
            Self::Blobs(message) => matches!(message, faults::Message::Lend(_)),
            message => matches!(message, Self::Join(_) | Self::Announce(_) | Self::Invite),
        }
    }
}

/// See [`Direct::Upkeep`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UpkeepOrder {
    /// The operator's call.
    pub call: CallId,
    /// What to do.
    pub kind: Upkeep,
    /// The entry to apply first.
    pub index: u64,
}

/// What the scheduler may use, beyond what the log says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    /// The nodes that can be given jobs.
    pub nodes: RankSet,
    /// Foreground jobs that must not start, as their clients may be gone.
    pub held: BTreeSet<JobId>,
    /// The nodes whose keepers are of an older release than the leader.
    #[serde(default)]
    pub old_keepers: RankSet,
}

/// An agent that wants a rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Applicant {
    /// Its node's name.
    pub name: String,
    /// Who and where it is.
    pub contact: Contact,
    /// What its node has.
    pub hardware: Hardware,
    /// Its process id.
    pub pid: u32,
    /// Whether it has a copy of the log. Only for the leader: the log's entries leave it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_log: bool,
}

/// See [`Direct::Announce`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Announcement {
    /// The copy.
    pub member: MemberId,
    /// Where its holder listens.
    pub contact: Contact,
    /// Whether it belongs to an instance, and is not still founding one.
    pub founded: bool,
    /// The highest that its holder supports.
    #[serde(default)]
    pub version: ClusterVersion,
}

/// The leader's answer to an [`Applicant`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "it travels in a box")]
pub enum Verdict {
    /// It is a member.
    Welcome {
        /// Of this instance.
        instance: InstanceId,
        /// In this generation.
        generation: Generation,
        /// Which was recovered from this.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        origin: Option<Origin>,
        /// Its place.
        admission: Admission,
        /// A version of the roster that lists it.
        roster: u64,
        /// The voters.
        council: Vec<Contact>,
    },
    /// It must exit, with this sentence.
    Refused(String),
}

/// What travels through the tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Routed {
    /// To the root.
    Root(ToRoot),
    /// To an agent.
    Agent(ToAgent),
    /// An encoded [`ForKeeper`], which agents pass on unread.
    Keeper(Bytes),
    /// From the root, on behalf of a node that is [afar](NodeId::is_afar).
    From(NodeId, Box<Routed>),
}

/// See [`Routed::Root`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToRoot {
    /// A client's call, repeated on each beat until it is answered.
    Call(Box<Call>, Caller),
    /// Nobody waits for this call any more.
    Withdraw(CallId),
    /// The client of a foreground job closed its connection of this serial.
    Hangup(JobId, u32),
    /// The sender's clients hold these pins. Sent on each beat.
    Pins(Vec<PinId>),
    /// An applicant has asked the sender.
    Join(Box<Applicant>),
    /// The answer to [`ToAgent::Challenge`].
    Defend(Challenge),
    /// Who the sender is, and what it runs.
    Report(Box<Report>),
    /// How the sender's node is doing.
    Vitals(Box<Vitals>),
    /// The sender has changed its parent.
    Moved(Move),
    /// The answer to [`ToAgent::Examine`].
    Examined(CallId, Box<Examination>),
    /// The reboot command of this [`ToAgent::Reboot`] has failed, as the clause says.
    NoReboot(u64, String),
    /// The answer to [`ToAgent::RollCall`].
    Present,
    /// How far the keeper has come with a [`ForKeeper::Prepare`].
    Standing(LaunchId, Standing),
    /// It has nothing left of the launch. With a reason, its node must be drained.
    Left(LaunchId, Option<String>),
    /// The keeper has this revision of the attempt's directive.
    Holding(AttemptId, u32),
    /// The attempt started this long ago. Repeated while its directive says that it is queued.
    Started(AttemptId, Duration),
    /// The keeper's tasks of the attempt have ended, and their output is written.
    Ended(AttemptId, ShareEnd),
    /// The attempt must be stopped. Repeated until it is.
    Failed(AttemptId, Failure),
    /// A fence has long waited for these nodes. Answered by [`ForKeeper::Departed`], if any has.
    Awaiting(AttemptId, RankSet),
    /// An encoded [`Routed`] for nodes that are [afar](NodeId::is_afar).
    Afar(RankSet, Bytes),
    /// Output to be stored.
    Stream(StreamMessage),
}

/// See [`ToRoot::Standing`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Standing {
    /// It is at work.
    Preparing,
    /// The tasks can start.
    Ready,
    /// They cannot.
    Failed(Fault),
}

/// See [`Routed::Agent`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// The leader holds this call, and has this to say of it.
    Pending(CallId, Vec<Progress>),
    /// The client of this call may attach to this job.
    Attached(CallId, JobId),
    /// The end of a call.
    Reply(Box<Reply>),
    /// To pass on to this applicant.
    Verdict(Contact, Box<Verdict>),
    /// Another agent wants the receiver's name, and gets it unless the holder answers.
    Challenge(Challenge),
    /// The root wants a [`Report`].
    Recheck,
    /// This agent no longer holds the rank that it uses.
    Rejoin(PeerId),
    /// The tree's fanout is now this.
    Fanout(u32),
    /// The survey of this call wants an [`Examination`].
    Examine(CallId),
    /// The agent of this boot is to run its reboot command, once for each `order`.
    Reboot {
        /// Which agent.
        boot: u64,
        /// Tells this from a later try.
        order: u64,
    },
    /// The root wants a sign of life, before the instance stops.
    RollCall,
    /// Answered by `Pong`.
    Ping(CallId),
    /// The answer to `Ping`.
    Pong(CallId),
    /// For the client of a foreground job.
    Stream(StreamMessage),
}

/// See [`ToAgent::Challenge`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Challenge {
    /// Who has the name.
    pub holder: PeerId,
    /// Who wants it.
    pub rival: Contact,
    /// The node that the rival asked.
    pub via: Rank,
}

/// See [`ToRoot::Report`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The agent.
    pub contact: Contact,
    /// Grows with each report of this boot.
    pub serial: u64,
    /// Its parent in the tree.
    pub parent: Option<Rank>,
    /// The fanout by which it has chosen that.
    pub fanout: Option<u32>,
    /// How its node is doing.
    pub vitals: Vitals,
    /// What its keeper holds.
    pub inventory: Inventory,
}

/// What a keeper holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// Which keeper.
    pub keeper: KeeperId,
    /// The highest that both it and its agent support. It gets no order that needs a higher one.
    #[serde(default)]
    pub version: ClusterVersion,
    /// What it keeps jobs in.
    pub containment: Containment,
    /// Whether it has been told to [retire](ToKeeper::Retire).
    pub is_retiring: bool,
    /// Its attempts.
    pub attempts: Vec<Held>,
    /// The launches whose epilogs have yet to end.
    pub stays: Vec<LaunchId>,
    /// Why its node must be drained, if nothing else could say so. Answered by [`ForKeeper::Drained`].
    pub sickness: Option<String>,
}

/// One attempt of an [`Inventory`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Held {
    /// Which.
    pub attempt: AttemptId,
    /// The revision of its directive.
    pub revision: u32,
    /// Whether it may still have processes.
    pub is_alive: bool,
}

/// How much of the log an order's sender had applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Authority {
    /// The log's generation.
    pub generation: Generation,
    /// The index within it.
    pub index: u64,
}

/// See [`Routed::Keeper`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ForKeeper {
    /// Get ready for a job, and say how far that has come: [`ToRoot::Standing`].
    Prepare(Authority, Box<Preparation>),
    /// The launch has no use for this node. Answered by [`ToRoot::Left`], after the epilog.
    Dismiss(Authority, LaunchId),
    /// See [`Inventory::sickness`].
    Drained,
    /// All that there is to know of an attempt. Answered by [`ToRoot::Holding`].
    Run(Authority, Box<Order>),
    /// The attempt is over for this node: kill whatever is left of it.
    Forget(Authority, AttemptId),
    /// A job waits at this place in the queue: give back the later ones that have not begun.
    GiveBack(Turn),
    /// From another keeper of the attempt.
    Fence(AttemptId, fence::Message),
    /// The attempt's tasks on these nodes have ended.
    Departed(AttemptId, RankSet),
    /// From a sink, a client or another keeper.
    Stream(StreamMessage),
}

/// See [`ForKeeper::Prepare`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// Which launch.
    pub launch: LaunchId,
    /// Its job as this instance lists it, which for an own part is the whole.
    pub listed: JobId,
    /// Whose job it is.
    pub user: User,
    /// Its working directory.
    pub directory: BString,
}

/// See [`ForKeeper::Run`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// Which attempt.
    pub attempt: AttemptId,
    /// What its user knows it as. For a guest that is its id at home, like `array` and `nodelist`.
    pub known_as: AttemptId,
    /// The launch that led to it. That of an exec has the number 0, and was never prepared.
    pub launch: LaunchId,
    /// Its job's array and index.
    pub array: Option<(JobId, u32)>,
    /// Whose job it is.
    pub user: User,
    /// What to run.
    pub spec: Arc<JobSpec>,
    /// What its tasks have from their submitter. It is empty while `environment` is present.
    pub inherited: Arc<Inherited>,
    /// The blob of that, if it is large. The keeper asks its agent for it, so that it crosses each link once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<Hash>,
    /// The partition that it runs in.
    pub partition: String,
    /// The time between SIGTERM and SIGKILL.
    pub kill_grace: Duration,
    /// Where.
    pub layout: Layout,
    /// The MiB that the job holds on those that this order is for.
    pub memory: Vec<(u64, RankSet)>,
    /// The names of those nodes.
    pub nodelist: String,
    /// What has been decided since.
    pub directive: Directive,
    /// If it is [granted ahead](banyan_sched::Attempt::is_ahead), and so has not been prepared.
    pub ahead: Option<Ahead>,
    /// When its job was submitted, which tells it from one of another instance. Not known of a guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Timestamp>,
}

/// See [`Order::ahead`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ahead {
    /// The place that it had in the queue.
    pub turn: Turn,
    /// What it needs.
    pub held: Amounts,
    /// What all such jobs may together have of the node.
    pub room: Amounts,
}

impl Order {
    /// Takes a long command back into the spec.
    pub fn restore_command(&mut self) {
        if self.spec.process.stored.is_some() {
            (Arc::make_mut(&mut self.spec).process).restore_command(&self.inherited);
        }
    }

    /// The MiB that the job holds on a node, if it holds any.
    pub fn memory_on(&self, node: NodeId) -> Option<u64> {
        let found = self
            .memory
            .iter()
            .find(|(_, nodes)| nodes.contains(rank_of(node)));
        found.map(|&(mib, _)| mib).filter(|&mib| mib > 0)
    }

    /// What the job's user calls the node of that name.
    pub fn name_of(&self, node: &str) -> String {
        format!(
            "{}{node}",
            self.spec.guest.as_ref().map_or("", |it| &it.prefix)
        )
    }
}

/// A keeper's first frame to each agent. No release changes it but to add fields.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KeeperGreeting {
    /// See [`KEEPER_PROTOCOLS`].
    pub protocol: u32,
    /// The device and inode of its binary.
    pub binary: Option<(u64, u64)>,
}

/// From an agent to its keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToKeeper {
    /// Who the agent is. It has a new path: send an inventory, and all that is unacknowledged.
    Attached(Site),
    /// Send an inventory.
    Recheck,
    /// An encoded [`ForKeeper`] from this node.
    Deliver(NodeId, Bytes),
    /// The answer to [`FromKeeper::Want`].
    Blob(Hash, Bytes),
    /// The agent runs another binary: exit once nothing is held, so that a keeper of that one starts.
    Retire,
    /// The instance is stopping: kill everything, and exit.
    Halt,
}

/// Where a keeper runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    /// The node.
    pub node: NodeId,
    /// Its name.
    pub name: String,
    /// The path of its agent's socket.
    pub socket: BString,
    /// Its scripts.
    pub hooks: Hooks,
    /// Its cores and GPUs.
    pub topology: Arc<Topology>,
    /// If its instance is inside a job: the [variables](crate::nest::VARIABLES) that say so.
    pub allocation: Environment,
}

/// From a keeper to its agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromKeeper {
    /// What it holds.
    Inventory(Inventory),
    /// It needs the blob of an [`Order::environment`].
    Want(Hash),
    /// An encoded [`Routed`] for the tree.
    Send {
        /// Whom it is for.
        to: Destination,
        /// Whether it may wait behind control traffic.
        bulk: bool,
        /// The message.
        payload: Bytes,
    },
}
