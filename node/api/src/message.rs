//! What a client and its agent say to each other.
//!
//! Each frame is a 4-byte big-endian length and one CBOR value with named fields.

use std::net::SocketAddr;
use std::time::Duration;

use banyan_sched::{
    Amendment, ClusterVersion, Inherited, JobId, JobName, JobState, LinkId, NodeId, QueueState,
    Signal, Submission, Timestamp,
};
use banyan_store::index::Listing;
use banyan_store::{Applied, Events, Hash, PinId, Scope, Update, Value, Version};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cron::{CronChange, CronInfo};
use crate::kin::{Family, KinChange};
use crate::operations::{Finding, InstanceEvent};
use crate::quota::Account;
use crate::settings::Settings;
use crate::stream::StreamMessage;
use crate::ticket::Ticket;
use crate::view::{
    Allotment, Changes, Ended, JobDetail, JobInfo, LogPage, NodeInfo, QueueInfo, Recovery,
    ServiceInfo, Traffic, TreeEdge, Upkept,
};

/// The version of these messages.
pub const PROTOCOL: u32 = 1;
/// The longest frame on the socket.
pub const MAX_FRAME_BYTES: usize = 1 << 20;
/// The longest encoded [`Call`], which bounds a job's command and environment.
pub const MAX_CALL_BYTES: usize = 768 << 10;
/// The most jobs of one [`Change::SubmitAll`].
pub const MAX_SUBMISSIONS: usize = 512;
/// The most pins that one connection holds.
pub const MAX_HELD_PINS: usize = 1024;
/// A pin closes when no connection has held it for this long.
pub const PIN_LIFETIME: Duration = Duration::from_secs(60);
/// How long a call waits when there is no leader in reach.
pub const LEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// An agent sends a client with calls outstanding something at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// From a client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// Answered by one [`FromAgent::Reply`].
    Call(Box<Call>),
    /// The client no longer wants an answer. A change may still take effect.
    Withdraw(CallId),
    /// For a keeper of the foreground job that this connection submitted or attached to.
    Stream(NodeId, StreamMessage),
    /// The pins that must stay open for as long as this connection does, in place of any named before.
    Hold(Vec<PinId>),
}

/// From an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// The first frame.
    Greeting {
        /// The agent's [`PROTOCOL`].
        protocol: u32,
        /// Its node's name.
        node: String,
    },
    /// The only frame, to a client that this agent does not serve.
    Refusal(String),
    /// The agent is alive.
    Heartbeat,
    /// News of a call that goes on.
    Progress(CallId, Progress),
    /// The end of a call.
    Reply(Reply),
    /// From a keeper of this connection's foreground job.
    Stream(NodeId, StreamMessage),
    /// The agent's path to the root has changed: stream messages may have been lost.
    Rerouted,
}

/// Unique to each call, and kept when the call is repeated through another agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64, pub u64);

/// A position in the replicated log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub u64);

/// A request, with what makes it take effect once however often it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// Its identity.
    pub id: CallId,
    /// For a [`Change`]: a [`Reply::position`] received shortly before it was first sent.
    /// If the instance no longer remembers changes that far back, it answers
    /// [`ErrorKind::OutcomeUnknown`] instead of risking a second effect.
    pub since: Position,
    /// What is asked.
    pub request: Request,
    /// For a [`Read::Blob`] of any user but the administrator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<Ticket>,
}

/// What a client may ask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered once it is durable.
    Change(Change),
    /// Answered at once, from a state that has every change acknowledged before it.
    Query(Query),
    /// Answered by the client's own agent, which fetches blobs as it needs them.
    Read(Read),
    /// Answered when something has happened.
    Await(Await),
    /// One round trip through the tree to the named node: [`Response::Pong`].
    Ping(String),
    /// [`Response::Findings`]: what this agent can tell is wrong, with or without a leader.
    Examine,
    /// Makes this agent the only voter of a council whose majority is lost for good, or without
    /// `force` only says what that would mean: [`Response::Recovery`].
    Recover {
        /// Whether to do it.
        force: bool,
    },
    /// Gives up this agent's council, with all that only it holds, for one that was recovered from a
    /// copy of its log. Every node on this side then joins that one: [`Response::Done`].
    Abandon,
}

impl Request {
    /// The lowest cluster version that understands all of it. An older release would drop a new field,
    /// so a request that sets one needs the version that brought the field.
    pub fn version(&self) -> ClusterVersion {
        match self {
            Self::Query(Query::Accounts) | Self::Await(Await::DeleteOutput { .. }) => {
                ClusterVersion::V2
            }
            Self::Change(Change::Configure(settings)) if !settings.quotas.is_default() => {
                ClusterVersion::V2
            }
            Self::Change(change) => match change {
                Change::Submit(_)
                | Change::SubmitAll { .. }
                | Change::Hold { .. }
                | Change::Amend { .. }
                | Change::Queue { .. }
                | Change::Cancel(_)
                | Change::Signal { .. }
                | Change::ReleaseNodes { .. }
                | Change::Drain { .. }
                | Change::Undrain { .. }
                | Change::NodeDown { .. }
                | Change::NodeRemove { .. }
                | Change::Reboot { .. }
                | Change::Configure(_)
                | Change::Cron(_)
                | Change::Store(_)
                | Change::Kin(_) => ClusterVersion::V1,
            },
            Self::Query(_)
            | Self::Read(_)
            | Self::Await(_)
            | Self::Ping(_)
            | Self::Examine
            | Self::Recover { .. } => ClusterVersion::V1,
            // No leader sees it, and none may be in reach to tell the version.
            Self::Abandon => ClusterVersion::V1,
        }
    }

    /// Refuses it for an instance at version `cluster`, if that is too low.
    pub fn check_version(&self, cluster: ClusterVersion) -> Result<(), Error> {
        match self.version() {
            needed if needed > cluster => Err(Error::refused(format!(
                "this needs cluster version {needed}, and the instance or this node is at {cluster}; upgrade every voter, and this node"
            ))),
            _ => Ok(()),
        }
    }
}

/// A request that alters the instance. Unless noted, the response is [`Response::Done`].
/// Every `hosts` is a hostlist.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Change {
    /// [`Response::Submitted`]. Follow a foreground job at once with [`Await::Attach`].
    Submit(Box<Submission>),
    /// [`Response::SubmittedAll`]: background jobs, in this order. Each may be refused on its own.
    SubmitAll {
        inherited: Inherited,
        jobs: Vec<Submission<()>>,
    },
    /// Keeps pending jobs from starting, or lets them again.
    Hold { jobs: Vec<JobName>, is_held: bool },
    /// Changes jobs. Of an array, those members change that can.
    Amend {
        jobs: Vec<JobName>,
        amendment: Box<Amendment>,
    },
    /// Stops, starts or drains the named partitions, or with no names all.
    Queue {
        partitions: Vec<String>,
        state: QueueState,
    },
    /// Ends jobs: SIGTERM, and SIGKILL after the instance's grace. Jobs that have ended are left alone.
    Cancel(Vec<JobName>),
    /// Signals running jobs.
    Signal { jobs: Vec<JobName>, signal: Signal },
    /// Ends a running job's tasks on some of its nodes, and frees those. It runs on with the others.
    ReleaseNodes { job: JobName, hosts: String },
    /// Starts no more jobs there.
    Drain {
        hosts: String,
        reason: Option<String>,
    },
    /// Undoes `Drain`.
    Undrain { hosts: String },
    /// Gives up on the tasks there.
    NodeDown {
        hosts: String,
        reason: Option<String>,
    },
    /// Forgets nodes that are down.
    NodeRemove { hosts: String },
    /// Reboots nodes, at most `most` at a time. [`Await::Rebooted`] tells how it went.
    Reboot { hosts: String, most: u32 },
    /// Replaces the instance's settings.
    Configure(Box<Settings>),
    /// See there.
    Cron(CronChange),
    /// [`Response::Applied`].
    Store(Update),
    /// See there.
    Kin(KinChange),
}

/// A request that reads. A listing comes in pages: ask again with `from` set to [`Page::next`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Query {
    /// [`Response::Done`], for the sake of its [`Reply::position`].
    Position,
    /// [`Response::Nodes`], in no useful order.
    Nodes { from: u64 },
    /// [`Response::Tree`].
    Tree { from: u64 },
    /// [`Response::Services`].
    Services,
    /// [`Response::Jobs`], in no useful order. A job that comes again has moved on meanwhile.
    Jobs { filter: Box<JobFilter>, from: u64 },
    /// [`Response::Allotment`].
    Allotment { job: JobId, node: String },
    /// [`Response::Family`].
    Family,
    /// [`Response::Settings`].
    Settings,
    /// [`Response::Crontab`].
    Crontab { from: u64 },
    /// [`Response::Accounts`]: the caller's own, or for the administrator those that use the most.
    Accounts,
    /// [`Response::Queue`].
    Queue,
    /// [`Response::Trial`]: refused as the submission would be, and else the job as it would stand.
    Trial(Box<Submission<()>>),
    /// [`Response::Job`]. An array's id is refused with [`ErrorKind::IsArray`].
    Job(JobName),
    /// [`Response::Value`].
    Get(String),
    /// [`Response::Version`]: that which a pin keeps, or else the present one.
    Version(Option<PinId>),
}

/// Which jobs are meant: those that pass every part. An empty list passes all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFilter {
    /// These jobs or arrays, each of which must be remembered.
    pub named: Vec<JobName>,
    /// Whether jobs that have ended pass. They always do if `named`, `states`, `since` or `until`
    /// says anything.
    pub all: bool,
    /// Those of these users, by name or uid.
    pub users: Vec<String>,
    /// Those in these states.
    pub states: Vec<JobState>,
    /// Those with these names.
    pub names: Vec<String>,
    /// Those that run in, or wait for, any of these partitions.
    pub partitions: Vec<String>,
    /// Those that had not ended by then.
    pub since: Option<Timestamp>,
    /// Those that were submitted by then.
    pub until: Option<Timestamp>,
}

impl JobFilter {
    /// These jobs or arrays, ended or not.
    pub fn named(named: impl Into<Vec<JobName>>) -> Self {
        Self {
            named: named.into(),
            ..Self::default()
        }
    }
}

/// A request for what lies under a root or a hash. It fails with [`ErrorKind::Gone`] if that has
/// been collected, which a pin prevents.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Read {
    /// [`Response::Value`], from a version that has every write made through this agent, and is
    /// at most a second old while there is a leader.
    Cached(String),
    /// [`Response::Listing`]: the keys with `prefix` that come `after` a key, or after "". `root` and
    /// `revision` are those of a [`Version`].
    List {
        root: Hash,
        revision: u64,
        prefix: String,
        after: String,
    },
    /// [`Response::Blob`]. A user may read only what a reply has named: see [`ticket`](crate::ticket).
    Blob(Hash),
    /// [`Response::Traffic`].
    Traffic,
}

/// What every holder of the log can be asked to do to its blobs. Both fetch what is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Upkeep {
    /// Remove those that nothing needs.
    Collect,
    /// Read them all, and replace the damaged.
    Check,
}

/// A request that waits, without a time limit while there is a leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Await {
    /// [`Response::Done`] once `count` nodes are up and the council has its size.
    /// [`Progress::Waiting`] says what is missing.
    Nodes { count: u32 },
    /// [`Response::Done`] once no job runs on the nodes of this hostlist.
    Idle { hosts: String },
    /// [`Response::Ended`] once all, or `any`, of the named jobs have ended. With no names,
    /// the caller's background jobs.
    Jobs { named: Vec<JobName>, any: bool },
    /// [`Response::Done`] once no job is pending or running in the named partitions, or with no names
    /// in any.
    Empty { partitions: Vec<String> },
    /// [`Response::Changes`]: the changes of jobs' states that come `after` a cursor, once there is
    /// one. 0 stands before the oldest that is remembered. Without a cursor it answers at once, with
    /// none and the present cursor. Fails with [`ErrorKind::Behind`] if some are forgotten.
    Changes { after: Option<u64> },
    /// Receives a foreground job's output on this connection: [`Progress::Started`] and, after
    /// all output, [`Response::Ended`]. The job is cancelled if the connection closes first.
    /// `serial` starts at 0 and grows with each new connection of the client.
    Attach { job: JobId, serial: u32 },
    /// [`Response::Logs`]: stored output from the byte `from` on. With `follow` it waits until
    /// there is some, or the job has ended. An array's id is refused with [`ErrorKind::IsArray`].
    Logs {
        job: JobName,
        from: u64,
        follow: bool,
    },
    /// [`Response::Done`] once what these jobs have stored of their output is deleted. With no names,
    /// that of all jobs of `uid`, or else of the caller.
    DeleteOutput {
        jobs: Vec<JobName>,
        uid: Option<u32>,
    },
    /// [`Response::Events`]: changes in `scope` that come `after` a revision. There may be none,
    /// if the store has moved on. Fails with [`ErrorKind::Behind`] if they are forgotten.
    Events { scope: Scope, after: u64 },
    /// [`Response::Journal`]: some of the instance's events that come `after` a cursor, or after 0 the
    /// oldest that are remembered. With `follow` it waits until there is one.
    Journal { after: u64, follow: bool },
    /// [`Response::Findings`], once every node has examined itself or had its time to.
    Survey,
    /// [`Response::Done`] once no reboot of these nodes is under way. Fails if the last of any has.
    Rebooted { hosts: String },
    /// [`Response::Upkept`] once every holder of the log that is up has done it.
    Upkeep(Upkeep),
    /// [`Response::Done`] once `node` owns `service`.
    MoveService { service: String, node: String },
    /// [`Response::Done`] once the other instance knows that the link has begun or ended, or is out of
    /// reach. Fails with the cause if it has refused to be the parent.
    Link(LinkId),
    /// [`Response::Stopping`] as the agents begin to exit.
    Shutdown(RunningJobs),
}

/// What a shutdown does about running jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunningJobs {
    /// It is refused if there are any.
    Refuse,
    /// It waits for them, and starts no more meanwhile.
    Wait,
    /// It cancels them.
    Cancel,
}

/// News of a call that goes on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// What the call is waiting for in the ordinary course of things, as a clause such as
    /// `3 of 4 nodes are up; n2 is down`. Sent when it changes.
    Waiting(String),
    /// Trouble that the user should hear of, as a clause: no leader, or a lost node.
    Notice(String),
    /// A fault that the attached job has outlived, as a clause. It may come more than once.
    Outlived(String),
    /// The attached job has started.
    Started {
        /// The nodes that still take standard input.
        readers: Vec<NodeId>,
    },
}

/// The end of a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// Which call.
    pub id: CallId,
    /// A position that the log had reached; 0 if the agent answered by itself.
    pub position: Position,
    /// The cluster version then. An agent of release 0.1 leaves it out, so it reads as 1 through that.
    #[serde(default)]
    pub version: ClusterVersion,
    /// How it went.
    pub result: Result<Response, Error>,
    /// Those for the [blobs that it names](crate::ticket::named_blobs).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tickets: Vec<Ticket>,
}

/// What a call gave.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Response {
    /// Nothing more to say.
    Done,
    /// The job or array is queued.
    Submitted {
        /// Its id.
        id: JobId,
        /// For an exec: the node of each task, by rank, as a hostlist.
        nodes: String,
        /// For an exec: nodes left out because they are not up, as a hostlist.
        skipped: String,
    },
    /// The id of each job or array, or why it is refused.
    SubmittedAll(Vec<Result<JobId, String>>),
    /// A job that was not queued. Its id is that which it would have had.
    Trial(Box<JobInfo>),
    /// What a job has on a node.
    Allotment(Box<Allotment>),
    /// The partitions and licences.
    Queue(Box<QueueInfo>),
    /// What users have stored.
    Accounts(Vec<Account>),
    /// The parent and the children.
    Family(Box<Family>),
    /// The instance's settings.
    Settings(Box<Settings>),
    /// Some entries of the crontab.
    Crontab(Page<CronInfo>),
    /// The id of a new one.
    CronEntry(u64),
    /// Some events, oldest first.
    Journal(Vec<InstanceEvent>),
    /// What is wrong.
    Findings(Vec<Finding>),
    /// Where the voters listen.
    Addresses(Vec<SocketAddr>),
    /// A link to another instance is about to begin or end: see [`Await::Link`].
    Link {
        /// Which.
        id: LinkId,
        /// How many running jobs its end waits for.
        running: u64,
    },
    /// Some changes of jobs' states.
    Changes(Changes),
    /// Some nodes.
    Nodes(Page<NodeInfo>),
    /// Some attached nodes.
    Tree(Page<TreeEdge>),
    /// All services.
    Services(Vec<ServiceInfo>),
    /// Some jobs.
    Jobs(#[serde(with = "crate::delta::JobPage")] Page<JobInfo>),
    /// One job in full.
    Job(Box<JobDetail>),
    /// The jobs have ended.
    Ended(Box<Ended>),
    /// Stored output.
    Logs(LogPage),
    /// What came of a change to the store.
    Applied(Applied),
    /// A key's value.
    Value {
        /// The store's revision when it was read.
        revision: u64,
        /// The value, if the key has one.
        value: Option<Value>,
    },
    /// A version of the store.
    Version(Version),
    /// Some keys and values.
    Listing(Listing),
    /// A blob, which has been checked against its hash.
    Blob(Bytes),
    /// Some changes of keys.
    Events(Events),
    /// What each holder of the log has done, by name.
    Upkept(Vec<Upkept>),
    /// The blobs that have passed through the client's agent.
    Traffic(Traffic),
    /// The time of the round trip from the client's agent.
    Pong(Duration),
    /// The instance is stopping.
    Stopping {
        /// Nodes that did not confirm it, or whose tasks had not ended, as a hostlist.
        abandoned: String,
    },
    /// What a recovery keeps.
    Recovery(Recovery),
}

/// Part of a listing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page<T> {
    /// This part.
    pub items: Vec<T>,
    /// Where the next begins, if there is one.
    pub next: Option<u64>,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// For programs.
    pub kind: ErrorKind,
    /// For people: one sentence. It may quote users' text, so escape it for a terminal.
    pub message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// A job, node or service of that name does not exist.
    NotFound,
    /// The id names an array where one job is needed.
    IsArray,
    /// There was no leader, or the node was out of reach. A change may yet take effect.
    Unavailable,
    /// The disks of too many voters are full or failing. A change may yet take effect.
    Disk,
    /// The change is too old to tell whether it has taken effect.
    OutcomeUnknown,
    /// No node has a blob that is needed: it has been collected, or every copy is damaged.
    Gone,
    /// A watch or a follower has fallen too far behind.
    Behind,
    /// The caller may not make the request.
    Denied,
    /// The request is wrong or cannot be met, and changed nothing.
    #[serde(other)]
    Refused,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// An error of the kind [`ErrorKind::Gone`].
    pub fn gone(hash: Hash) -> Self {
        let message = format!(
            "no node has a sound copy of the blob {hash}; `banyan kvs check` tells whether it is lost"
        );
        Self::new(ErrorKind::Gone, message)
    }

    /// An error of the kind [`ErrorKind::Refused`].
    pub fn refused(message: impl ToString) -> Self {
        Self::new(ErrorKind::Refused, message.to_string())
    }
}
