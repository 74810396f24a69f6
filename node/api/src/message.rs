//! The messages between a client and its agent, on the agent's local socket.
//!
//! Each frame is a 4-byte big-endian length and one CBOR value with named fields.

use std::net::SocketAddr;
use std::time::Duration;

use banyan_base::NodeId;
use banyan_sched::{
    AssociationInfo, ClusterVersion, EditRefusal, Inherited, JobId, JobSelector, JobState,
    JobUpdate, LinkId, QosInfo, QueueState, Signal, StepLog, Submission, Timestamp,
};
use banyan_store::index::Listing;
use banyan_store::{Applied, Events, Hash, PinId, Scope, Update, Value, Version};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::accounts::AccountChange;
use crate::cron::{CronChange, CronInfo};
use crate::federation::{FederationChange, FederationInfo};
use crate::hook_review::{HookReview, UpdatePreviews};
use crate::operations::{ClusterEventInfo, Finding};
use crate::quota::UserQuota;
use crate::report::{JobReport, Parts};
use crate::reservation::{ReservationChange, ReservationInfo};
use crate::settings::Settings;
use crate::stream::StreamMessage;
use crate::ticket::Ticket;
use crate::usage::{UsageCursor, UsagePage, UsageRequest};
use crate::view::{
    AllocationInfo, EndedJobs, JobChanges, JobDetail, JobInfo, MaintenanceReport, NodeInfo,
    OutputPage, QueueInfo, RecoveryInfo, ServiceInfo, Traffic, TreeEdge,
};

/// The version of these messages.
pub const PROTOCOL: u32 = 1;
/// The longest frame on the socket.
pub const MAX_FRAME_BYTES: usize = 1 << 20;
/// The longest encoded [`Call`], which bounds a job's command and environment.
pub const MAX_CALL_BYTES: usize = 768 << 10;
/// The most jobs of one [`Change::SubmitAll`].
pub const MAX_SUBMISSIONS: usize = 512;
/// The most pins that one connection can keep open.
pub const MAX_OPEN_PINS: usize = 1024;
/// A pin closes when no connection has kept it open for this long.
pub const PIN_LIFETIME: Duration = Duration::from_secs(60);
/// How long a call waits when no leader can be reached.
pub const LEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// While a client has calls outstanding, its agent sends it a frame at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// A frame from a client to its agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromClient {
    /// A call, which is answered by one [`ToClient::Reply`].
    Call(Box<Call>),
    /// The client no longer wants an answer. A change may still take effect.
    Withdraw(CallId),
    /// A stream message for the keeper on the given node. It must concern the foreground job that this
    /// connection submitted or attached to, or be a receipt for its [`Await::Observe`].
    Stream(NodeId, StreamMessage),
    /// The pins that must stay open for as long as this connection is open. The list replaces any earlier
    /// one.
    #[serde(rename = "Hold")]
    KeepPins(Vec<PinId>),
}

/// A frame from an agent to its client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToClient {
    /// The first frame.
    Greeting {
        /// The agent's [`PROTOCOL`].
        protocol: u32,
        /// The name of the agent's node.
        node: String,
    },
    /// The agent does not serve this client, for this reason. This is then the only frame.
    Refusal(String),
    /// The agent is alive.
    Heartbeat,
    /// Progress of a call that has not been answered yet.
    Progress(CallId, Progress),
    /// The final answer to a call.
    Reply(Reply),
    /// A stream message from the keeper on the given node, for this connection's foreground job or
    /// [`Await::Observe`].
    Stream(NodeId, StreamMessage),
    /// The agent's path to the leader has changed, so stream messages may have been lost.
    Rerouted,
}

/// The unique id of a call. It stays the same when the call is repeated through another agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(pub u64, pub u64);

/// A position in the replicated log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition(pub u64);

/// A request, with the fields that make it take effect only once however often it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The call's id, by which the instance recognises a repeat.
    pub id: CallId,
    /// For a [`Change`]: a [`Reply::position`] received shortly before the change was first sent. If the
    /// instance no longer remembers changes that far back, it answers [`ErrorKind::OutcomeUnknown`] instead
    /// of risking that the change is applied twice.
    pub since: LogPosition,
    /// What the client asks for.
    pub request: Request,
    /// The ticket that a [`Read::Blob`] needs, unless the caller is the administrator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<Ticket>,
    /// The child instance that the call is for, such as `east` or `eu/east`. `since` is then a position in
    /// that instance's log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child: Option<String>,
}

/// What a client may ask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Alters the instance. Answered once the change is durable.
    Change(Change),
    /// Reads the state. Answered at once, from a state that has every change acknowledged before the query.
    Query(Query),
    /// Reads the store. Answered by the client's own agent, which fetches blobs as it needs them.
    Read(Read),
    /// Waits for a condition. Answered once the condition holds.
    Await(Await),
    /// One round trip through the tree to the named node: [`Response::Pong`].
    Ping(String),
    /// [`Response::Findings`]: the problems that this agent can find, with or without a leader.
    #[serde(rename = "Examine")]
    Diagnose,
    /// Makes this agent the only voter of a council whose majority is lost for good: [`Response::Recovery`].
    Recover {
        /// Whether to recover. If it is false, the response only says what a recovery would keep and lose.
        force: bool,
    },
    /// Abandons this agent's council in favour of a council that was recovered from a copy of the same log:
    /// [`Response::Done`]. The entries that only the abandoned council has are lost, and all its nodes join
    /// the recovered council.
    Abandon,
}

impl Request {
    /// The lowest cluster version that understands the whole request. An older release would ignore a new
    /// field, so a request that sets one needs the version that introduced the field.
    pub fn version(&self) -> ClusterVersion {
        match self {
            _ if self.has_new_link_terms() => ClusterVersion::V2,
            Self::Change(change) => match change {
                Change::Configure(settings) => settings.version(),
                Change::Update { update, .. } => update.version(),
                Change::RecordSteps { .. }
                | Change::Requeue { .. }
                | Change::Suspend { .. }
                | Change::Reservation(_)
                | Change::EditAccounts(_) => ClusterVersion::V2,
                Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => job.version(),
                Change::SubmitAll { jobs, .. } => {
                    (jobs.iter().map(|job| job.version()).max()).unwrap_or_default()
                }
                Change::Hold { .. }
                | Change::Queue { .. }
                | Change::Cancel(_)
                | Change::Signal { .. }
                | Change::ReleaseNodes { .. }
                | Change::Drain { .. }
                | Change::Undrain { .. }
                | Change::NodeDown { .. }
                | Change::NodeRemove { .. }
                | Change::Reboot { .. }
                | Change::Cron(CronChange::Remove(_))
                | Change::Store(
                    Update::Commit(_)
                    | Update::RemoveBatch(_)
                    | Update::Open(..)
                    | Update::Chunk { .. }
                    | Update::Stage { .. }
                    | Update::CommitDraft(_)
                    | Update::Close(_),
                )
                | Change::Federation(
                    FederationChange::Invite { .. }
                    | FederationChange::Join(_)
                    | FederationChange::Leave { .. }
                    | FederationChange::Drop { .. },
                ) => ClusterVersion::V1,
            },
            Self::Query(query) => match query {
                Query::Trial(job) => job.version(),
                Query::Quotas
                | Query::Reservations { .. }
                | Query::Reports { .. }
                | Query::Script(_)
                | Query::Associations { .. }
                | Query::Usage { .. }
                | Query::Qos { .. } => ClusterVersion::V2,
                Query::Position
                | Query::Nodes { .. }
                | Query::Tree { .. }
                | Query::Services
                | Query::Jobs { .. }
                | Query::Allocation { .. }
                | Query::Federation
                | Query::Settings
                | Query::Crontab { .. }
                | Query::Queue
                | Query::Job(_)
                | Query::Get(_)
                | Query::Version(_) => ClusterVersion::V1,
            },
            Self::Await(wait) => match wait {
                Await::DeleteOutput { .. } | Await::Observe(_) => ClusterVersion::V2,
                Await::Nodes { .. }
                | Await::Idle { .. }
                | Await::Jobs { .. }
                | Await::Empty { .. }
                | Await::Changes { .. }
                | Await::Attach { .. }
                | Await::Logs { .. }
                | Await::Events { .. }
                | Await::EventLog { .. }
                | Await::DiagnoseAll
                | Await::Rebooted { .. }
                | Await::Maintenance(_)
                | Await::MoveService { .. }
                | Await::Link(_)
                | Await::Shutdown(_) => ClusterVersion::V1,
            },
            Self::Read(Read::Cached(_) | Read::List { .. } | Read::Blob(_) | Read::Traffic) => {
                ClusterVersion::V1
            }
            Self::Ping(_) | Self::Diagnose | Self::Recover { .. } => ClusterVersion::V1,
            // The agent handles this itself, and there may be no leader to report the cluster version.
            Self::Abandon => ClusterVersion::V1,
        }
    }

    /// Fails if the request needs a higher cluster version than `cluster`.
    pub fn check_version(&self, cluster: ClusterVersion) -> Result<(), Error> {
        check_version(self.version(), cluster)
    }
}

impl Call {
    /// Like [`Request::check_version`]. An agent of release 0.1 would take a call for a child as one for its own
    /// instance.
    pub fn check_version(&self, cluster: ClusterVersion) -> Result<(), Error> {
        self.child
            .iter()
            .try_for_each(|_| check_version(ClusterVersion::V2, cluster))?;
        self.request.check_version(cluster)
    }
}

fn check_version(needed: ClusterVersion, cluster: ClusterVersion) -> Result<(), Error> {
    match needed > cluster {
        true => Err(Error::refused(format!(
            "this needs cluster version {needed}, and the instance or this node is at {cluster}; upgrade every voter, and this node"
        ))),
        false => Ok(()),
    }
}

impl Response {
    /// Replaces the states that an agent of release 0.1 cannot decode by the nearest that it knows.
    pub fn fit_to_version_1(&mut self) {
        let fit = |state: &mut JobState| match state {
            JobState::Suspended => *state = JobState::Running,
            JobState::Preempted => *state = JobState::Cancelled,
            _ => {}
        };
        match self {
            Self::Jobs(page) => page.items.iter_mut().for_each(|job| fit(&mut job.state)),
            Self::Job(job) => fit(&mut job.info.state),
            Self::Ended(jobs) => jobs.worst.iter_mut().for_each(|job| fit(&mut job.state)),
            Self::Changes(page) => page
                .changes
                .iter_mut()
                .for_each(|change| fit(&mut change.state)),
            _ => {}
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
    /// Holds pending jobs so that they do not start, or releases them.
    Hold {
        jobs: Vec<JobSelector>,
        is_held: bool,
    },
    /// Updates jobs. In an array, only the members that allow the update are changed. The client's agent
    /// sets `review`, if the site has a submit hook.
    #[serde(rename = "Amend")]
    Update {
        jobs: Vec<JobSelector>,
        #[serde(rename = "amendment")]
        update: Box<JobUpdate>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        review: Option<HookReview>,
    },
    /// Stops, starts or drains the named partitions, or all partitions if none is named.
    Queue {
        partitions: Vec<String>,
        state: QueueState,
    },
    /// Cancels jobs: SIGTERM, and SIGKILL after the setting `kill_grace`. Jobs that have ended are left
    /// alone.
    Cancel(Vec<JobSelector>),
    /// Stops background jobs that are starting or running, as `Cancel` does, and queues them again under the
    /// same ids. With `is_held` they then wait to be released. Jobs that cannot be requeued are skipped, and
    /// the change is refused if all are.
    Requeue {
        jobs: Vec<JobSelector>,
        is_held: bool,
    },
    /// Suspends running jobs, or resumes those that an operator has suspended. Jobs for which that is not possible
    /// are skipped, and the change is refused if all are.
    Suspend {
        jobs: Vec<JobSelector>,
        is_suspended: bool,
    },
    /// Makes, changes or removes a reservation.
    Reservation(ReservationChange),
    /// Signals running jobs.
    Signal {
        jobs: Vec<JobSelector>,
        signal: Signal,
    },
    /// Ends a running job's tasks on some of its nodes, and frees those nodes. The job runs on with the rest.
    ReleaseNodes { job: JobSelector, hosts: String },
    /// Replaces the log of steps of a running `batch` or `alloc` job. The job's first node sends this, with
    /// the number of its attempt as users see it.
    RecordSteps {
        job: JobId,
        attempt: u32,
        steps: Box<StepLog>,
    },
    /// Starts no more jobs on these nodes.
    Drain {
        hosts: String,
        reason: Option<String>,
    },
    /// Undoes `Drain`.
    Undrain { hosts: String },
    /// Marks nodes down, and gives their tasks up for lost.
    NodeDown {
        hosts: String,
        reason: Option<String>,
    },
    /// Removes nodes from the instance. They must be down.
    NodeRemove { hosts: String },
    /// Reboots nodes, at most `max_parallel` at a time. [`Await::Rebooted`] gives the outcome.
    Reboot {
        hosts: String,
        #[serde(rename = "most")]
        max_parallel: u32,
    },
    /// Replaces the instance's settings.
    Configure(Box<Settings>),
    /// Edits accounts, members and QOS: [`Response::AccountsEdited`].
    EditAccounts(AccountChange),
    /// Adds or removes crontab entries.
    Cron(CronChange),
    /// Changes the key-value store: [`Response::Applied`].
    Store(Update),
    /// Invites a child, joins a parent, or ends a link.
    #[serde(rename = "Kin")]
    Federation(FederationChange),
}

/// A request that reads. A listing comes in pages: ask again with `from` set to [`Page::next`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Query {
    /// [`Response::Done`]. It is sent only to learn the [`Reply::position`] and [`Reply::version`].
    Position,
    /// [`Response::Nodes`], in no useful order.
    Nodes { from: u64 },
    /// [`Response::Tree`].
    Tree { from: u64 },
    /// [`Response::Services`].
    Services,
    /// [`Response::Jobs`], in no useful order. A job may be listed twice, and then the later entry is newer.
    Jobs { filter: Box<JobFilter>, from: u64 },
    /// [`Response::Reports`]. Like `Jobs`, except that unknown jobs and partitions in the filter match nothing.
    Reports {
        filter: Box<JobFilter>,
        parts: Parts,
        from: u64,
    },
    /// [`Response::Script`]: the script of a `batch` job. It is stored only until the job ends.
    Script(JobSelector),
    /// [`Response::Allocation`]: what a running job has on one node.
    #[serde(rename = "Allotment")]
    Allocation { job: JobId, node: String },
    /// [`Response::Federation`].
    #[serde(rename = "Family")]
    Federation,
    /// [`Response::Settings`].
    Settings,
    /// [`Response::Crontab`].
    Crontab { from: u64 },
    /// [`Response::Quotas`]: the caller's storage use and quotas. The administrator gets those of the users
    /// who store the most.
    #[serde(rename = "Accounts")]
    Quotas,
    /// [`Response::Associations`], by id.
    Associations { from: u64 },
    /// [`Response::Usage`]. For the next page, set `from` to [`UsagePage::next`].
    Usage {
        request: UsageRequest,
        from: UsageCursor,
    },
    /// [`Response::Qos`], by id.
    Qos { from: u64 },
    /// [`Response::Reservations`], by name.
    Reservations { from: u64 },
    /// [`Response::Queue`].
    Queue,
    /// [`Response::Trial`]: a dry run of a submission. It is refused if the real submission would be refused.
    Trial(Box<Submission<()>>),
    /// [`Response::Job`]. An array's id is refused with [`ErrorKind::IsArray`]. The leader asks the nodes of
    /// a running job for their [usage](JobInfo::usage) so far.
    Job(JobSelector),
    /// [`Response::Value`]: the latest value of a key.
    Get(String),
    /// [`Response::Version`]: the version of the store that the pin keeps, or without a pin the current one.
    Version(Option<PinId>),
}

/// Selects jobs for a listing. A job must match every field, and an empty list matches all jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFilter {
    /// Only these jobs or arrays. The query fails if the instance does not know one of them.
    pub named: Vec<JobSelector>,
    /// Whether to include ended jobs. `named`, `since` and `until` imply it. If `states` is not empty,
    /// `states` alone decides.
    pub all: bool,
    /// Only jobs of these users, given by name or uid.
    pub users: Vec<String>,
    /// Only jobs in these states.
    pub states: Vec<JobState>,
    /// Only jobs with these names.
    pub names: Vec<String>,
    /// Only jobs that run in, or wait for, any of these partitions.
    pub partitions: Vec<String>,
    /// Only jobs that had not ended before this time.
    pub since: Option<Timestamp>,
    /// Only jobs that had been submitted by this time.
    pub until: Option<Timestamp>,
}

impl JobFilter {
    /// A filter for these jobs or arrays, whether or not they have ended.
    pub fn named(named: impl Into<Vec<JobSelector>>) -> Self {
        Self {
            named: named.into(),
            ..Self::default()
        }
    }
}

/// A read of the store that the client's agent answers from blobs. It fails with [`ErrorKind::Gone`] if a
/// blob has been garbage-collected, which a pin prevents.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Read {
    /// [`Response::Value`] for a key. The version that is read has every write made through this agent, and
    /// is at most a second old while there is a leader.
    Cached(String),
    /// [`Response::Listing`]: the keys with `prefix` that sort after the key `after`, which is "" for the
    /// first page. `root` and `revision` come from a [`Version`].
    List {
        root: Hash,
        revision: u64,
        prefix: String,
        after: String,
    },
    /// [`Response::Blob`]. A user may read only blobs that a reply has named, and needs the
    /// [`ticket`](crate::ticket) that came with that reply.
    Blob(Hash),
    /// [`Response::Traffic`].
    Traffic,
}

/// The maintenance that every replica can be asked to do on its blobs. Both kinds also fetch missing blobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MaintenanceKind {
    /// Remove the blobs that nothing needs.
    Collect,
    /// A scrub: read all blobs, and replace the damaged ones.
    Check,
}

/// A request that waits, without a time limit while there is a leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Await {
    /// [`Response::Done`] once `count` nodes are up and the council has its full size.
    /// [`Progress::Waiting`] says what is missing.
    Nodes { count: u32 },
    /// [`Response::Done`] once no job runs on the nodes of this hostlist.
    Idle { hosts: String },
    /// [`Response::Ended`] once all the named jobs have ended or, if `any` is set, once one of them has. If
    /// `named` is empty, it waits for the caller's background jobs.
    Jobs { named: Vec<JobSelector>, any: bool },
    /// [`Response::Done`] once no job is pending or running in the named partitions, or in any partition if
    /// none is named.
    Empty { partitions: Vec<String> },
    /// [`Response::Changes`]: job state changes after the cursor `after`, once there is at least one.
    /// `Some(0)` starts at the oldest remembered change. `None` answers at once, with only the current
    /// cursor. Fails with [`ErrorKind::Behind`] if changes after the cursor have been purged.
    Changes { after: Option<u64> },
    /// Receives a foreground job's output on this connection: [`Progress::Started`] and, after
    /// all output, [`Response::Ended`]. The job is cancelled if the connection closes first.
    /// `serial` starts at 0 and grows with each new connection of the client.
    Attach { job: JobId, serial: u32 },
    /// Receives a copy of a job's latest and further output on this connection, as streams to
    /// [`Sink::Observer`](crate::stream::Sink::Observer), and then [`Response::Ended`]. The job does not wait
    /// for the client, and runs on if the connection closes.
    Observe(JobSelector),
    /// [`Response::Logs`]: stored output from the byte offset `from`. With `follow` it waits until there is
    /// some output, or the job has ended. An array's id is refused with [`ErrorKind::IsArray`].
    Logs {
        job: JobSelector,
        from: u64,
        follow: bool,
    },
    /// [`Response::Done`] once the stored output of `jobs` is deleted. If `jobs` is empty, this covers all
    /// jobs of `uid`, or without a `uid` all jobs of the caller.
    DeleteOutput {
        jobs: Vec<JobSelector>,
        uid: Option<u32>,
    },
    /// [`Response::Events`]: changes of keys in `scope` after the revision `after`. The list may be empty if
    /// only other keys have changed. Fails with [`ErrorKind::Behind`] if the changes have been forgotten.
    Events { scope: Scope, after: u64 },
    /// [`Response::EventLog`]: a page of the instance's events after the cursor `after`. 0 starts at the
    /// oldest remembered event. With `follow` it waits until there is at least one.
    #[serde(rename = "Journal")]
    EventLog { after: u64, follow: bool },
    /// [`Response::Findings`], once every node has sent its diagnosis or has run out of time.
    #[serde(rename = "Survey")]
    DiagnoseAll,
    /// [`Response::Done`] once no reboot of these nodes is under way. Fails if the last reboot of any of them
    /// failed.
    Rebooted { hosts: String },
    /// [`Response::Maintenance`] once every replica that is up has done the maintenance.
    #[serde(rename = "Upkeep")]
    Maintenance(MaintenanceKind),
    /// [`Response::Done`] once `node` owns `service`.
    MoveService { service: String, node: String },
    /// [`Response::Done`] once the other instance either knows that the link has begun or ended, or is found
    /// to be unreachable. Fails with the reason if the other instance has refused to become the parent.
    Link(LinkId),
    /// [`Response::Stopping`] as the agents begin to exit.
    Shutdown(ShutdownMode),
}

/// What a shutdown does about running jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShutdownMode {
    /// Refuse the shutdown if any job is running.
    Refuse,
    /// Wait for the running jobs, and start no more meanwhile.
    Wait,
    /// Cancel the running jobs.
    Cancel,
}

/// News about a call that has not been answered yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// What the call is waiting for when nothing is wrong, as a phrase such as
    /// `3 of 4 nodes are up; n2 is down`. Sent when it changes.
    Waiting(String),
    /// A problem that the user should be told of, as a phrase. For example, there is no leader.
    Notice(String),
    /// A fault that the job of an `Await::Attach` has survived, as a phrase. The same fault may be reported
    /// more than once.
    #[serde(rename = "Outlived")]
    SurvivedFault(String),
    /// The job of an `Await::Attach` has started.
    Started {
        /// The nodes that still take standard input.
        readers: Vec<NodeId>,
        /// For a job that runs a subinstance: its nodes, as a hostlist.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        nodelist: String,
    },
}

/// The final answer to a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// The id of the call.
    pub id: CallId,
    /// A position that the log had reached; 0 if the agent answered by itself.
    pub position: LogPosition,
    /// The cluster version at that position. An agent of release 0.1 leaves it out, and it then reads as 1.
    #[serde(default)]
    pub version: ClusterVersion,
    /// The response, or why the call failed.
    pub result: Result<Response, Error>,
    /// The tickets for the [blobs that the response names](crate::ticket::named_blobs), in the same order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tickets: Vec<Ticket>,
}

/// The result of a successful call. Each request documents which variant answers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Response {
    /// The request has succeeded, and there is no data to return.
    Done,
    /// The job or array is queued.
    Submitted {
        /// The id of the job or array.
        id: JobId,
        /// For an exec: the node of each task, by rank, as a hostlist.
        nodes: String,
        /// For an exec: nodes left out because they are not up, as a hostlist.
        skipped: String,
    },
    /// The id of each job or array, or why it is refused.
    SubmittedAll(Vec<Result<JobId, String>>),
    /// The job as a dry run would have queued it, with the id that it would have had.
    Trial(Box<JobInfo>),
    /// The answer to [`HookReview::Wanted`]. The agent does not pass it on to the client.
    UpdatePreviews(UpdatePreviews),
    /// What a job has on a node.
    #[serde(rename = "Allotment")]
    Allocation(Box<AllocationInfo>),
    /// The partitions and licences.
    Queue(Box<QueueInfo>),
    /// Users' storage use and quotas.
    #[serde(rename = "Accounts")]
    Quotas(Vec<UserQuota>),
    /// This instance's links to its parent and child instances.
    #[serde(rename = "Family")]
    Federation(Box<FederationInfo>),
    /// The instance's settings.
    Settings(Box<Settings>),
    /// A page of accounts and members.
    Associations(Page<AssociationInfo>),
    /// A page of a report of usage.
    Usage(UsagePage),
    /// A page of reservations.
    Reservations(Page<ReservationInfo>),
    /// A page of QOS.
    Qos(Page<QosInfo>),
    /// `None` if the edits have been applied, or else why none of them has.
    AccountsEdited(Option<EditRefusal>),
    /// A page of the crontab.
    Crontab(Page<CronInfo>),
    /// The id of a new crontab entry.
    CronEntry(u64),
    /// A page of the instance's events, oldest first.
    #[serde(rename = "Journal")]
    EventLog(Vec<ClusterEventInfo>),
    /// The problems that a diagnosis has found.
    Findings(Vec<Finding>),
    /// The addresses of the voters.
    Addresses(Vec<SocketAddr>),
    /// A link to another instance is about to begin or end. Wait for the outcome with [`Await::Link`].
    Link {
        /// The link's id.
        id: LinkId,
        /// How many running jobs must finish before the link can end.
        running: u64,
    },
    /// A page of job state changes.
    Changes(JobChanges),
    /// A page of nodes.
    Nodes(Page<NodeInfo>),
    /// A page of the nodes that are attached to the tree, each with its parent.
    Tree(Page<TreeEdge>),
    /// All services.
    Services(Vec<ServiceInfo>),
    /// A page of jobs.
    Jobs(#[serde(with = "crate::delta::JobPage")] Page<JobInfo>),
    /// A page of jobs, in the long form.
    Reports(#[serde(with = "crate::delta::ReportPage")] Page<JobReport>),
    /// A job's script, or `None` if the job runs a command.
    Script(Option<Bytes>),
    /// One job in full.
    Job(Box<JobDetail>),
    /// The jobs have ended.
    Ended(Box<EndedJobs>),
    /// Stored output.
    Logs(OutputPage),
    /// The outcome of a change to the store.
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
    /// A page of keys and values.
    Listing(Listing),
    /// A blob, which has been checked against its hash.
    Blob(Bytes),
    /// A page of changes of keys.
    Events(Events),
    /// The report of each replica, sorted by node name.
    #[serde(rename = "Upkept")]
    Maintenance(Vec<MaintenanceReport>),
    /// Counts of the blobs that have passed through the client's agent.
    Traffic(Traffic),
    /// The time of the round trip from the client's agent.
    Pong(Duration),
    /// The instance is stopping.
    Stopping {
        /// The nodes that did not confirm the shutdown, or whose tasks had not ended, as a hostlist.
        abandoned: String,
    },
    /// What a forced recovery keeps and loses.
    Recovery(RecoveryInfo),
}

/// Part of a listing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page<T> {
    /// The items on this page.
    pub items: Vec<T>,
    /// The `from` for the next page, or `None` if this is the last.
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
    /// There was no leader, or the node could not be reached. A change may still take effect.
    Unavailable,
    /// The disks of too many voters are full or failing. A change may yet take effect.
    Disk,
    /// The change is too old to tell whether it has taken effect.
    OutcomeUnknown,
    /// No node has a blob that is needed: it has been garbage-collected, or every copy is damaged.
    Gone,
    /// A watch, or a reader of job state changes, has fallen too far behind.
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

/// How new a value must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// It reflects every write that was acknowledged before the read began.
    Latest,
    /// It may be up to a second old, but reflects every write made through this agent. Uses [`Read::Cached`].
    Cached,
}
