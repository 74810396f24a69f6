//! What users do.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::kvs::Freshness;
use banyan_api::message::{
    Await, Change, ErrorKind, JobFilter, Page, Query, Request, Response, Upkeep,
};
use banyan_api::view::{JobChange, JobDetail, JobInfo, NodeInfo, ServiceInfo, TreeEdge, Upkept};
use banyan_sched::JobId;
use bytes::Bytes;

use super::Net;
use crate::client::{Command, Errand, Failure, Findings, Id, Surroundings, unpack};
use crate::{Invariant, Job, Node, Uid, Verdict, secs};

/// How long a command that is waited for may take.
const COMMAND_DEADLINE: Duration = secs(600);
/// How long writes may still be refused once the disks have room.
const ROOM_DEADLINE: Duration = secs(4);
/// How many agents a client is given when any will do.
const SOCKETS: usize = 3;

impl Net {
    /// Has `user` give the commands that `act` begins. All others are the administrator's.
    ///
    /// ```
    /// # use banyan_simnet::{Job, Net};
    /// # let mut net = Net::booted(1, 2)?;
    /// let job = net.as_user(1001, |net| net.submit(Job::default()))?;
    /// assert_eq!(net.show(job)?.uid, 1001);
    /// # Ok::<(), banyan_simnet::Violation>(())
    /// ```
    pub fn as_user<T>(&mut self, user: Uid, act: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.shared.user, user);
        let result = act(self);
        self.shared.user = before;
        result
    }

    fn note_command(&self, sockets: &[Node], what: &dyn std::fmt::Debug) {
        let (id, user) = (self.commands.len(), self.shared.user);
        self.note(format_args!(
            "command {id} of uid {user} through {sockets:?}: {what:?}"
        ));
    }

    /// Begins a command whose client knows the sockets of these nodes.
    pub fn begin(&mut self, sockets: &[Node], request: Request) -> Id {
        self.note_command(sockets, &request);
        self.launch(sockets, request, None)
    }

    /// Begins a submission. In the foreground, the command goes on until the job ends.
    pub fn begin_job(&mut self, sockets: &[Node], job: Job) -> Id {
        self.note_command(sockets, &job);
        let mut submission = Box::new(job.to_submission(self.commands.len(), self.shared.user));
        self.shared
            .config
            .sabotage
            .spoil_submission(&mut submission);
        self.launch(
            sockets,
            Request::Change(Change::Submit(submission)),
            Some(job),
        )
    }

    /// Begins a use of the store. Only an errand's reads and writes enter the checked history.
    pub fn begin_errand(&mut self, sockets: &[Node], errand: Errand) -> Id {
        let id = Id(self.commands.len());
        self.note_command(sockets, &errand);
        self.shared.homes.push(self.site());
        let command = Command::for_errand(&mut self.shared, id, sockets.to_vec(), errand);
        self.commands.push(command);
        id
    }

    /// How far a command has come.
    pub fn command(&self, id: Id) -> &Command {
        &self.commands[id.0]
    }

    /// SIGKILL for a command's client.
    pub fn kill_command(&mut self, id: Id) {
        let before = self.shared.enter(self.shared.homes[id.0]);
        let mut around = Surroundings {
            shared: &mut self.shared,
            machines: &mut self.machines,
        };
        self.commands[id.0].end(&mut around, Err(Failure::Killed));
        self.shared.enter(before);
    }

    /// Waits for a command to end, well or not.
    pub fn outcome(&mut self, id: Id) -> Verdict<Result<Response, Failure>> {
        self.run_until(COMMAND_DEADLINE, "a command ends", |net| {
            net.command(id).outcome.is_some()
        })?;
        self.run_for(Duration::ZERO)?;
        Ok(self
            .command(id)
            .outcome
            .clone()
            .expect("the command has ended"))
    }

    /// Waits for a command that must succeed.
    pub fn finish(&mut self, id: Id) -> Verdict<Response> {
        self.outcome(id)?.map_err(|failure| {
            let invariant = match &failure {
                Failure::Error(error) if error.kind == ErrorKind::Gone => Invariant::WholeBlobs,
                Failure::Error(error) if error.kind == ErrorKind::Behind => Invariant::WholeWatch,
                _ => Invariant::Recovery,
            };
            invariant.broken(format!("command {} failed: {failure:?}", id.0))
        })
    }

    /// Waits for a foreground job's command, or one that awaits a job, and gives that job.
    pub fn finish_job(&mut self, id: Id) -> Verdict<JobInfo> {
        Ok(unpack!(self.finish(id)?, Ended)
            .worst
            .expect("a job has ended"))
    }

    /// Makes a call that must succeed, through any agent.
    pub fn call(&mut self, request: Request) -> Verdict<Response> {
        let id = self.begin(&self.any_sockets(), request);
        self.finish(id)
    }

    /// Makes a change that must succeed.
    pub fn change(&mut self, change: Change) -> Verdict {
        self.call(Request::Change(change)).map(drop)
    }

    /// Runs an errand that must succeed, through any agent.
    pub fn errand(&mut self, errand: Errand) -> Verdict<&Findings> {
        let id = self.begin_errand(&self.any_sockets(), errand);
        self.finish(id)?;
        Ok(&self.command(id).findings)
    }

    /// Stores a value.
    pub fn put(&mut self, key: &str, value: impl Into<Bytes>) -> Verdict {
        self.errand(Errand::put(key, value)).map(drop)
    }

    /// Waits until the leader has heard that the disks have room again, by trying to write.
    pub fn await_room(&mut self) -> Verdict {
        let deadline = self.now() + ROOM_DEADLINE;
        loop {
            let probe = self.begin_errand(&self.any_sockets(), Errand::put("probe", ""));
            let outcome = self.outcome(probe)?;
            let is_full = matches!(outcome, Err(Failure::Error(it)) if it.kind == ErrorKind::Disk);
            if !is_full || self.now() >= deadline {
                return self.finish(probe).map(drop);
            }
            self.run_for(ROOM_DEADLINE / 20)?;
        }
    }

    /// Reads the latest value.
    pub fn get(&mut self, key: &str) -> Verdict<Option<Bytes>> {
        let findings = self.errand(Errand::Get(key.to_owned(), Freshness::Latest))?;
        Ok(findings.values.get(key).cloned())
    }

    /// Reads all values.
    pub fn dump(&mut self) -> Verdict<BTreeMap<String, Bytes>> {
        let pause = Duration::ZERO;
        Ok(self.errand(Errand::Dump { pause })?.values.clone())
    }

    /// Has every holder of the log collect or check its blobs.
    pub fn upkeep(&mut self, kind: Upkeep) -> Verdict<Vec<Upkept>> {
        let response = self.call(Request::Await(Await::Upkeep(kind)))?;
        Ok(unpack!(response, Upkept))
    }

    /// Queues a background job.
    pub fn submit(&mut self, job: Job) -> Verdict<JobId> {
        let id = self.begin_job(&self.any_sockets(), job);
        self.finish(id)?;
        Ok(self.command(id).job_id.expect("the job was accepted"))
    }

    /// Runs a job in the foreground, to its end.
    pub fn run(&mut self, job: Job) -> Verdict<JobInfo> {
        let id = self.begin_job(&self.any_sockets(), job.in_foreground());
        self.finish_job(id)
    }

    /// Waits for a job to end.
    pub fn wait(&mut self, job: JobId) -> Verdict<JobInfo> {
        let id = self.begin(
            &self.any_sockets(),
            Request::Await(Await::Jobs {
                named: vec![job.into()],
                any: false,
            }),
        );
        self.finish_job(id)
    }

    /// Lists the active jobs, or all, by id.
    pub fn jobs(&mut self, all: bool) -> Verdict<Vec<JobInfo>> {
        let jobs = self.list(
            |from| Query::Jobs {
                filter: Box::new(JobFilter {
                    all,
                    ..JobFilter::default()
                }),
                from,
            },
            |response| unpack!(response, Jobs),
        )?;
        Ok(
            BTreeMap::from_iter(jobs.into_iter().map(|job| (job.id, job)))
                .into_values()
                .collect(),
        )
    }

    /// Reads the changes of jobs' states from a cursor to now.
    pub fn changes(&mut self, mut after: u64) -> Verdict<Vec<JobChange>> {
        let mut read = |after| {
            Ok(unpack!(
                self.call(Request::Await(Await::Changes { after }))?,
                Changes
            ))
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
    pub fn show(&mut self, job: JobId) -> Verdict<JobDetail> {
        let response = self.call(Request::Query(Query::Job(job.into())))?;
        Ok(*unpack!(response, Job))
    }

    /// Lists the nodes.
    pub fn nodes(&mut self) -> Verdict<Vec<NodeInfo>> {
        self.list(
            |from| Query::Nodes { from },
            |response| unpack!(response, Nodes),
        )
    }

    /// Lists the tree.
    pub fn tree(&mut self) -> Verdict<Vec<TreeEdge>> {
        self.list(
            |from| Query::Tree { from },
            |response| unpack!(response, Tree),
        )
    }

    /// Lists the services.
    pub fn services(&mut self) -> Verdict<Vec<ServiceInfo>> {
        Ok(unpack!(
            self.call(Request::Query(Query::Services))?,
            Services
        ))
    }

    fn list<T>(
        &mut self,
        query: impl Fn(u64) -> Query,
        page_of: impl Fn(Response) -> Page<T>,
    ) -> Verdict<Vec<T>> {
        let (mut items, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let page = page_of(self.call(Request::Query(query(from)))?);
            items.extend(page.items);
            next = page.next;
        }
        Ok(items)
    }

    /// The last agents, as those are likely to be furthest from the root.
    pub(crate) fn any_sockets(&self) -> Vec<Node> {
        self.running()
            .rev()
            .filter(|&node| !self.machines[node].is_frozen())
            .take(SOCKETS)
            .collect()
    }

    fn launch(&mut self, sockets: &[Node], request: Request, job: Option<Job>) -> Id {
        let id = Id(self.commands.len());
        self.shared.homes.push(self.site());
        let command = Command::new(&mut self.shared, id, sockets.to_vec(), request, job);
        (self.shared.ledger).begin(&mut self.shared.timeline, id, &command);
        self.commands.push(command);
        id
    }
}
