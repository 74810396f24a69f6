//! The table that pairs each request with the type of its reply. A request that is answered by
//! [`Response::Done`] needs no row: send it with [`Client::call`].

use std::net::SocketAddr;
use std::time::Duration;

use banyan_sched::{
    AssociationInfo, CronSchedule, EditRefusal, Inherited, JobId, JobSelector, LinkId, QosInfo,
    Submission,
};
use banyan_store::index::Listing;
use banyan_store::{Applied, Events, Hash, PinId, Scope, Update, Value, Version};
use bytes::Bytes;

use super::{Client, Error};
use crate::accounts::AccountChange;
use crate::cron::{CronChange, CronInfo};
use crate::federation::{FederationChange, FederationInfo, JoinOptions, Secret};
use crate::message::{
    Await, Change, JobFilter, MaintenanceKind, Page, Query, Read, Request, Response, ShutdownMode,
};
use crate::operations::{ClusterEventInfo, Finding};
use crate::quota::UserQuota;
use crate::report::{JobReport, Parts};
use crate::reservation::ReservationInfo;
use crate::settings::Settings;
use crate::usage::{UsageCursor, UsagePage, UsageRequest};
use crate::view::{
    AllocationInfo, EndedJobs, JobChanges, JobDetail, JobInfo, MaintenanceReport, NodeInfo,
    OutputPage, QueueInfo, RecoveryInfo, ServiceInfo, Traffic, TreeEdge,
};

/// A link that is about to begin or end. Wait for the outcome with [`Await::Link`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ChangingLink {
    /// The link's id.
    pub id: LinkId,
    /// How many running jobs must finish before the link can end.
    pub running: u64,
}

/// Makes a method of [`Client`] from each row `SIGNATURE { REQUEST; RESPONSE => RESULT }`. Any other response
/// is [`Error::Unexpected`].
macro_rules! typed_requests {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident($($argument:ident: $type:ty),*) -> $reply:ty {
            $request:expr;
            $response:pat $(if $guard:expr)? => $result:expr
        }
    )*) => {
        impl Client {$(
            $(#[$doc])*
            $visibility async fn $name(&mut self, $($argument: $type),*) -> Result<$reply, Error> {
                match self.call($request).await? {
                    $response $(if $guard)? => Ok($result),
                    _ => Err(Error::Unexpected),
                }
            }
        )*}
    };
}

typed_requests! {
    /// Queues a background job or array, and returns its id. Other jobs need a [`Foreground`](super::Foreground).
    pub fn submit(submission: Submission) -> JobId {
        Request::Change(Change::Submit(Box::new(submission)));
        Response::Submitted { id, .. } => id
    }
    /// Queues background jobs. Returns one result for each, in order: its id, or why it is refused.
    pub fn submit_all(inherited: Inherited, jobs: &[&Submission<()>]) -> Vec<Result<JobId, String>> {
        Request::Change(Change::SubmitAll { inherited, jobs: jobs.iter().copied().cloned().collect() });
        Response::SubmittedAll(results) if results.len() == jobs.len() => results
    }
    /// The job as it would be queued, without queueing it.
    pub fn dry_run(job: Submission<()>) -> JobInfo {
        Request::Query(Query::Trial(Box::new(job)));
        Response::Trial(job) => *job
    }
    /// One job, with its spec and its events. See [`Query::Job`].
    pub fn job(job: JobSelector) -> JobDetail {
        Request::Query(Query::Job(job));
        Response::Job(detail) => *detail
    }
    /// One page of [`Self::jobs`], in no useful order. The first page is `from` 0.
    pub fn jobs_page(filter: &JobFilter, from: u64) -> Page<JobInfo> {
        Request::Query(Query::Jobs { filter: Box::new(filter.clone()), from });
        Response::Jobs(page) => page
    }
    pub(super) fn reports_page(filter: &JobFilter, parts: Parts, from: u64) -> Page<JobReport> {
        Request::Query(Query::Reports { filter: Box::new(filter.clone()), parts, from });
        Response::Reports(page) => page
    }
    /// A job's script. See [`Query::Script`].
    pub fn script(job: JobSelector) -> Option<Bytes> {
        Request::Query(Query::Script(job));
        Response::Script(script) => script
    }
    /// What a running job has on one node.
    pub fn allocation(job: JobId, node: String) -> AllocationInfo {
        Request::Query(Query::Allocation { job, node });
        Response::Allocation(allocation) => *allocation
    }
    /// Waits for jobs to end. See [`Await::Jobs`].
    pub fn await_jobs(named: Vec<JobSelector>, any: bool) -> EndedJobs {
        Request::Await(Await::Jobs { named, any });
        Response::Ended(ended) => *ended
    }
    /// The job state changes after a cursor. See [`Await::Changes`].
    pub fn job_changes(after: Option<u64>) -> JobChanges {
        Request::Await(Await::Changes { after });
        Response::Changes(changes) => changes
    }
    /// A page of a job's stored output. See [`Await::Logs`].
    pub fn output_page(job: JobSelector, from: u64, follow: bool) -> OutputPage {
        Request::Await(Await::Logs { job, from, follow });
        Response::Logs(page) => page
    }
    /// The partitions, the licences and the policy.
    pub fn queue() -> QueueInfo {
        Request::Query(Query::Queue);
        Response::Queue(queue) => *queue
    }
    /// Adds a crontab entry, and returns its id.
    pub fn add_cron_entry(schedule: CronSchedule, job: Submission) -> u64 {
        Request::Change(Change::Cron(CronChange::Add(schedule, Box::new(job))));
        Response::CronEntry(id) => id
    }
    pub(super) fn crontab_page(from: u64) -> Page<CronInfo> {
        Request::Query(Query::Crontab { from });
        Response::Crontab(page) => page
    }

    pub(super) fn associations_page(from: u64) -> Page<AssociationInfo> {
        Request::Query(Query::Associations { from });
        Response::Associations(page) => page
    }
    pub(super) fn qos_page(from: u64) -> Page<QosInfo> {
        Request::Query(Query::Qos { from });
        Response::Qos(page) => page
    }
    pub(super) fn reservation_page(from: u64) -> Page<ReservationInfo> {
        Request::Query(Query::Reservations { from });
        Response::Reservations(page) => page
    }
    pub(super) fn usage_page(request: UsageRequest, from: UsageCursor) -> UsagePage {
        Request::Query(Query::Usage { request, from });
        Response::Usage(page) => page
    }
    pub(super) fn change_accounts(change: AccountChange) -> Option<EditRefusal> {
        Request::Change(Change::EditAccounts(change));
        Response::AccountsEdited(refusal) => refusal
    }

    pub(super) fn nodes_page(from: u64) -> Page<NodeInfo> {
        Request::Query(Query::Nodes { from });
        Response::Nodes(page) => page
    }
    pub(super) fn tree_page(from: u64) -> Page<TreeEdge> {
        Request::Query(Query::Tree { from });
        Response::Tree(page) => page
    }
    /// The services and their owners.
    pub fn services() -> Vec<ServiceInfo> {
        Request::Query(Query::Services);
        Response::Services(services) => services
    }
    /// The instance's settings.
    pub fn settings() -> Settings {
        Request::Query(Query::Settings);
        Response::Settings(settings) => *settings
    }
    /// The caller's storage use and quotas. The administrator gets those of the users who store the most.
    pub fn quotas() -> Vec<UserQuota> {
        Request::Query(Query::Quotas);
        Response::Quotas(quotas) => quotas
    }
    /// A page of the instance's events. See [`Await::EventLog`].
    pub fn event_log_page(after: u64, follow: bool) -> Vec<ClusterEventInfo> {
        Request::Await(Await::EventLog { after, follow });
        Response::EventLog(events) => events
    }
    /// The time of one round trip through the tree to the named node.
    pub fn ping(node: String) -> Duration {
        Request::Ping(node);
        Response::Pong(time) => time
    }
    /// The problems that the client's agent can find, with or without a leader.
    pub fn diagnose() -> Vec<Finding> {
        Request::Diagnose;
        Response::Findings(findings) => findings
    }
    /// The problems that the leader and all nodes can find.
    pub fn diagnose_all() -> Vec<Finding> {
        Request::Await(Await::DiagnoseAll);
        Response::Findings(findings) => findings
    }
    /// What a forced recovery keeps and loses. With `force`, it also recovers. See [`Request::Recover`].
    pub fn recover(force: bool) -> RecoveryInfo {
        Request::Recover { force };
        Response::Recovery(recovery) => recovery
    }
    /// Shuts the instance down. Returns the hostlist of the nodes where agents or tasks may still be running.
    pub fn shutdown(mode: ShutdownMode) -> String {
        Request::Await(Await::Shutdown(mode));
        Response::Stopping { abandoned } => abandoned
    }

    /// This instance's links to its parent and child instances.
    pub fn federation() -> FederationInfo {
        Request::Query(Query::Federation);
        Response::Federation(federation) => *federation
    }
    /// Lets one instance that knows `secret` join as a child. Returns the addresses of the voters.
    pub fn invite_child(secret: Secret, lifetime: Duration) -> Vec<SocketAddr> {
        Request::Change(Change::Federation(FederationChange::Invite { secret, lifetime }));
        Response::Addresses(voters) => voters
    }
    /// Asks another instance to become the parent of this instance.
    pub fn join_parent(options: JoinOptions) -> ChangingLink {
        Request::Change(Change::Federation(FederationChange::Join(Box::new(options))));
        Response::Link { id, running } => ChangingLink { id, running }
    }
    /// Begins to end the link to the parent. See [`FederationChange::Leave`].
    pub fn leave_parent(force: bool) -> ChangingLink {
        Request::Change(Change::Federation(FederationChange::Leave { force }));
        Response::Link { id, running } => ChangingLink { id, running }
    }
    /// Begins to end the link to a child. See [`FederationChange::Drop`].
    pub fn drop_child(name: String, force: bool) -> ChangingLink {
        Request::Change(Change::Federation(FederationChange::Drop { name, force }));
        Response::Link { id, running } => ChangingLink { id, running }
    }

    // Programs reach the store through `Kvs`, which checks the limits and manages the pins.
    pub(crate) fn update_store(update: Update) -> Applied {
        Request::Change(Change::Store(update));
        Response::Applied(applied) => applied
    }
    pub(crate) fn latest_value(key: String) -> (u64, Option<Value>) {
        Request::Query(Query::Get(key));
        Response::Value { revision, value } => (revision, value)
    }
    pub(crate) fn cached_value(key: String) -> (u64, Option<Value>) {
        Request::Read(Read::Cached(key));
        Response::Value { revision, value } => (revision, value)
    }
    pub(crate) fn store_version(pin: Option<PinId>) -> Version {
        Request::Query(Query::Version(pin));
        Response::Version(version) => version
    }
    pub(crate) fn keys_page(root: Hash, revision: u64, prefix: String, after: String) -> Listing {
        Request::Read(Read::List { root, revision, prefix, after });
        Response::Listing(listing) => listing
    }
    pub(crate) fn key_changes(scope: Scope, after: u64) -> Events {
        Request::Await(Await::Events { scope, after });
        Response::Events(events) => events
    }
    pub(crate) fn blob(hash: Hash) -> Bytes {
        Request::Read(Read::Blob(hash));
        Response::Blob(bytes) => bytes
    }
    pub(crate) fn maintain_store(kind: MaintenanceKind) -> Vec<MaintenanceReport> {
        Request::Await(Await::Maintenance(kind));
        Response::Maintenance(reports) => reports
    }
    pub(crate) fn blob_traffic() -> Traffic {
        Request::Read(Read::Traffic);
        Response::Traffic(traffic) => traffic
    }
}
