//! The commands that simulated users give.
//!
//! A `begin*` method starts a command and returns at once. Most other methods let time pass until their
//! command ends, and return a violation if it fails.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{
    Await, Change, ErrorKind, Freshness, JobFilter, MaintenanceKind, Page, Query, Request, Response,
};
use banyan_api::view::{
    JobChange, JobDetail, JobInfo, MaintenanceReport, NodeInfo, ServiceInfo, TreeEdge,
};
use banyan_sched::{JobId, JobSelector};
use bytes::Bytes;

use super::Sim;
use crate::client::{Command, CommandFailure, CommandId, KvsOp, KvsResults, unpack};
use crate::{Invariant, Job, Node, SimResult, Uid, secs};

/// The longest that [`Sim::outcome`] waits for a command.
const COMMAND_DEADLINE: Duration = secs(600);
/// How long writes may still be refused after the disks have free space again.
const DISK_SPACE_DEADLINE: Duration = secs(4);
/// How many agents a client is given when the caller does not choose them.
const DEFAULT_SOCKET_COUNT: usize = 3;

/// The request that waits until all these jobs have ended.
pub(crate) fn await_jobs(named: Vec<JobSelector>) -> Request {
    Request::Await(Await::Jobs { named, any: false })
}

/// The query for one page of jobs. Jobs that have ended are listed only if `all` is set.
pub(crate) fn jobs_query(all: bool, from: u64) -> Query {
    let filter = Box::new(JobFilter {
        all,
        ..JobFilter::default()
    });
    Query::Jobs { filter, from }
}

impl Sim {
    /// Calls `act`, and runs the commands that it begins as `user`. Other commands run as the administrator.
    ///
    /// ```
    /// # use banyan_simnet::{Job, Sim};
    /// # let mut sim = Sim::booted(1, 2)?;
    /// let job = sim.as_user(1001, |sim| sim.submit(Job::default()))?;
    /// assert_eq!(sim.show(job)?.uid, 1001);
    /// # Ok::<(), banyan_simnet::Violation>(())
    /// ```
    pub fn as_user<T>(&mut self, user: Uid, act: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.shared.user, user);
        let result = act(self);
        self.shared.user = before;
        result
    }

    fn log_command(&self, sockets: &[Node], what: &dyn std::fmt::Debug) {
        let (id, user) = (self.commands.len(), self.shared.user);
        self.log(format_args!(
            "command {id} of uid {user} through {sockets:?}: {what:?}"
        ));
    }

    /// Begins a command. Its client tries the agents on the nodes in `sockets`, in order.
    pub fn begin(&mut self, sockets: &[Node], request: Request) -> CommandId {
        self.log_command(sockets, &request);
        self.start_command(sockets, request, None)
    }

    /// Begins a submission. For a foreground job or an exec, the command lasts until the job ends.
    pub fn begin_job(&mut self, sockets: &[Node], job: Job) -> CommandId {
        self.log_command(sockets, &job);
        let mut submission = Box::new(job.to_submission(self.commands.len(), self.shared.user));
        let sabotage = self.config().sabotage;
        sabotage.apply_to_submission(&mut submission);
        let request = Request::Change(Change::Submit(submission));
        self.start_command(sockets, request, Some(job))
    }

    /// Begins an operation on the store. Only reads and writes that go through a [`KvsOp`] enter the history
    /// that the audit checks, so a write that is sent as a plain request fails the audit.
    pub fn begin_kvs_op(&mut self, sockets: &[Node], kvs_op: KvsOp) -> CommandId {
        self.log_command(sockets, &kvs_op);
        let id = self.start_command(sockets, Request::Query(Query::Position), None);
        self.commands[id.0].set_kvs_op(&mut self.shared, kvs_op);
        id
    }

    /// The current state of a command.
    pub fn command(&self, id: CommandId) -> &Command {
        &self.commands[id.0]
    }

    /// Kills a command's client, as SIGKILL would.
    pub fn kill_command(&mut self, id: CommandId) {
        self.with_client(id, |command, context| {
            command.end(context, Err(CommandFailure::Killed))
        });
    }

    /// Waits for a command to end, and returns its response or its failure.
    pub fn outcome(&mut self, id: CommandId) -> SimResult<Result<Response, CommandFailure>> {
        self.run_until(COMMAND_DEADLINE, "a command ends", |sim| {
            sim.command(id).outcome.is_some()
        })?;
        self.run_for(Duration::ZERO)?;
        let outcome = self.command(id).outcome.clone();
        Ok(outcome.expect("the command has ended"))
    }

    /// Waits for a command to end, and returns whether the instance answered with this kind of error.
    pub(crate) fn fails_with(&mut self, id: CommandId, kind: ErrorKind) -> SimResult<bool> {
        let outcome = self.outcome(id)?;
        Ok(outcome.is_err_and(|failure| failure.error_kind() == Some(kind)))
    }

    /// Waits for a command that must succeed.
    pub fn finish(&mut self, id: CommandId) -> SimResult<Response> {
        self.outcome(id)?.map_err(|failure| {
            let invariant = match failure.error_kind() {
                Some(ErrorKind::Gone) => Invariant::WholeBlobs,
                Some(ErrorKind::Behind) => Invariant::WholeWatch,
                _ => Invariant::Recovery,
            };
            invariant.violation(format!("command {} failed: {failure:?}", id.0))
        })
    }

    /// Waits for a command that runs a foreground job or awaits a job, and returns the ended job.
    pub fn finish_job(&mut self, id: CommandId) -> SimResult<JobInfo> {
        let ended = unpack!(self.finish(id)?, Ended);
        Ok(ended.worst.expect("a job has ended"))
    }

    /// Makes a call that must succeed, through any agent.
    pub fn call(&mut self, request: Request) -> SimResult<Response> {
        let id = self.begin(&self.any_sockets(), request);
        self.finish(id)
    }

    pub(crate) fn query(&mut self, query: Query) -> SimResult<Response> {
        self.call(Request::Query(query))
    }

    /// Makes a change that must succeed.
    pub fn change(&mut self, change: Change) -> SimResult {
        self.call(Request::Change(change)).map(drop)
    }

    /// Runs an operation on the store that must succeed, through any agent.
    pub fn run_kvs_op(&mut self, kvs_op: KvsOp) -> SimResult<&KvsResults> {
        let id = self.begin_kvs_op(&self.any_sockets(), kvs_op);
        self.finish(id)?;
        Ok(&self.command(id).kvs_results)
    }

    /// Stores a value.
    pub fn put(&mut self, key: &str, value: impl Into<Bytes>) -> SimResult {
        self.run_kvs_op(KvsOp::put(key, value)).map(drop)
    }

    /// Waits for as long as writes may still be refused after the disks have free space again. A write that
    /// succeeds sooner proves nothing: reports from when the disks were full may still be on their way.
    pub fn await_disk_space(&mut self) -> SimResult {
        self.run_for(DISK_SPACE_DEADLINE)
    }

    /// Reads the latest value.
    pub fn get(&mut self, key: &str) -> SimResult<Option<Bytes>> {
        let kvs_results = self.run_kvs_op(KvsOp::Get(key.to_owned(), Freshness::Latest))?;
        Ok(kvs_results.values.get(key).cloned())
    }

    /// Reads all values.
    pub fn dump(&mut self) -> SimResult<BTreeMap<String, Bytes>> {
        let pause = Duration::ZERO;
        Ok(self.run_kvs_op(KvsOp::Dump { pause })?.values.clone())
    }

    /// Has every replica run a garbage collection or a scrub of its blobs.
    pub fn run_maintenance(&mut self, kind: MaintenanceKind) -> SimResult<Vec<MaintenanceReport>> {
        let response = self.call(Request::Await(Await::Maintenance(kind)))?;
        Ok(unpack!(response, Maintenance))
    }

    /// Queues a background job.
    pub fn submit(&mut self, job: Job) -> SimResult<JobId> {
        let id = self.begin_job(&self.any_sockets(), job);
        self.finish(id)?;
        Ok(self.command(id).job_id.expect("the job was accepted"))
    }

    /// Runs a job in the foreground, to its end.
    pub fn run(&mut self, job: Job) -> SimResult<JobInfo> {
        let id = self.begin_job(&self.any_sockets(), job.in_foreground());
        self.finish_job(id)
    }

    /// Waits for a job to end.
    pub fn wait(&mut self, job: JobId) -> SimResult<JobInfo> {
        let id = self.begin(&self.any_sockets(), await_jobs(vec![job.into()]));
        self.finish_job(id)
    }

    /// Lists jobs in order of id: only those that have not ended, unless `all` is set.
    pub fn jobs(&mut self, all: bool) -> SimResult<Vec<JobInfo>> {
        let query = |from| jobs_query(all, from);
        let jobs = self.list_all_pages(query, |response| unpack!(response, Jobs))?;
        let by_id = BTreeMap::from_iter(jobs.into_iter().map(|job| (job.id, job)));
        Ok(by_id.into_values().collect())
    }

    /// Reads the job events from the cursor `after` up to the present.
    pub fn job_events(&mut self, mut after: u64) -> SimResult<Vec<JobChange>> {
        let mut read = |after| {
            let response = self.call(Request::Await(Await::Changes { after }))?;
            Ok(unpack!(response, Changes))
        };
        let (last, mut changes) = (read(None)?.cursor, Vec::new());
        while after < last {
            let page = read(Some(after))?;
            changes.extend(page.changes);
            after = page.cursor;
        }
        Ok(changes)
    }

    /// Describes a job in full.
    pub fn show(&mut self, job: JobId) -> SimResult<JobDetail> {
        Ok(*unpack!(self.query(Query::Job(job.into()))?, Job))
    }

    /// Lists the nodes.
    pub fn nodes(&mut self) -> SimResult<Vec<NodeInfo>> {
        let query = |from| Query::Nodes { from };
        self.list_all_pages(query, |response| unpack!(response, Nodes))
    }

    /// Lists the edges of the tree.
    pub fn tree(&mut self) -> SimResult<Vec<TreeEdge>> {
        let query = |from| Query::Tree { from };
        self.list_all_pages(query, |response| unpack!(response, Tree))
    }

    /// Lists the services.
    pub fn services(&mut self) -> SimResult<Vec<ServiceInfo>> {
        Ok(unpack!(self.query(Query::Services)?, Services))
    }

    pub(crate) fn list_all_pages<T>(
        &mut self,
        query: impl Fn(u64) -> Query,
        page_of: impl Fn(Response) -> Page<T>,
    ) -> SimResult<Vec<T>> {
        let (mut items, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let page = page_of(self.query(query(from))?);
            items.extend(page.items);
            next = page.next;
        }
        Ok(items)
    }

    /// Picks the last few agents that run and are not frozen, as those tend to be furthest from the root.
    pub(crate) fn any_sockets(&self) -> Vec<Node> {
        self.running_nodes()
            .rev()
            .filter(|&node| !self.machines[node].is_frozen())
            .take(DEFAULT_SOCKET_COUNT)
            .collect()
    }

    fn start_command(&mut self, sockets: &[Node], request: Request, job: Option<Job>) -> CommandId {
        let id = CommandId(self.commands.len());
        self.shared.command_instances.push(self.current_instance());
        let command = Command::new(&mut self.shared, id, sockets.to_vec(), request, job);
        let (checker, timeline) = (&mut self.shared.checker, &mut self.shared.timeline);
        checker.begin_command(timeline, id, &command);
        self.commands.push(command);
        id
    }
}
