//! Random commands of users and operators, for a chaos run.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_api::message::{Await, Change, Query, Request};
use banyan_sched::{
    Gres, JobId, JobKind, JobSelector, JobUpdate, MAX_ATTEMPTS, MAX_RECORDED_ATTEMPTS, Memory,
    QueueState, Resilience, Sharing, Spare, TimeLimit, Tolerate,
};
use fastrand::Rng;

use super::account_workload::AccountWorkload;
use super::child_calls::ChildCalls;
use super::kvs_workload::KvsWorkload;
use super::pick;
use super::policy_workload::PolicyWorkload;
use super::step_reports::StepReports;
use super::users::Users;
use crate::event_queue::{micros, random_duration};
use crate::sim::{await_jobs, jobs_query};
use crate::{
    Command, CommandId, Fences, Job, Node, Program, Sim, SimResult, millis, node_name, secs,
};

const SIGUSR1: u8 = 10;
/// With no more requeues than this, a job keeps the events of all its attempts, which the checker reads.
const MAX_REQUEUES: usize = MAX_RECORDED_ATTEMPTS - MAX_ATTEMPTS as usize;
/// Longer than the time limit that any job is submitted with.
const LONG_LIMIT: Duration = secs(500);
/// The most bytes of a job's arguments and variables, which is nearly all that a call can carry.
const MAX_PAYLOAD_BYTES: usize = 700_000;
/// The name of a licence, of which each instance has two.
pub(super) const LICENSE: &str = "sim";

pub(super) struct Workload {
    rng: Rng,
    /// The nodes that are sure to run after the faults. Jobs name only such nodes, and ask for no more nodes
    /// than these, so that every job can end.
    survivors: Vec<Node>,
    /// The names of the survivors, in this instance and in its descendants.
    hosts: Vec<String>,
    submissions: Vec<CommandId>,
    /// The commands that may keep jobs from starting: drains, holds and changes to the queue.
    blocking_commands: Vec<CommandId>,
    requeues: BTreeMap<JobId, usize>,
    kvs: KvsWorkload,
    /// Set if the instance is to have accounts.
    pub accounts: Option<AccountWorkload>,
    /// Set if the instance has preemption and reservations.
    pub policies: Option<PolicyWorkload>,
    pub child_calls: ChildCalls,
    users: Users,
    step_reports: StepReports,
    /// Whether some jobs have large arguments or environments.
    has_payloads: bool,
}

impl Workload {
    pub fn new(survivors: Vec<Node>, hosts: Vec<String>, has_payloads: bool, mut rng: Rng) -> Self {
        Self {
            kvs: KvsWorkload::new(rng.fork()),
            accounts: None,
            policies: None,
            child_calls: ChildCalls {
                rng: rng.clone().fork().fork(),
                parent: None,
                children: Vec::new(),
            },
            users: Users(rng.fork()),
            step_reports: StepReports {
                rng: rng.clone(),
                submission: None,
                count: 0,
            },
            has_payloads,
            rng,
            survivors,
            hosts,
            submissions: Vec::new(),
            blocking_commands: Vec::new(),
            requeues: BTreeMap::new(),
        }
    }

    pub fn step(&mut self, sim: &mut Sim) -> SimResult {
        self.step_reports.step(sim);
        let count = self.rng.u8(1..=3);
        let sockets = Vec::from_iter((0..count).map(|_| self.rng.usize(sim.all_nodes())));
        if let Some(accounts) = &mut self.accounts {
            accounts.step(sim, &sockets);
        }
        if let Some(policies) = &mut self.policies {
            let recent = self.submissions.iter().rev().nth(self.rng.usize(..4));
            policies.step(sim, &sockets, recent.and_then(|&id| sim.command(id).job_id));
            if let Some(&id) = recent.filter(|_| self.accounts.is_none()) {
                policies.grow(sim, &sockets, id);
            }
        }
        // Preemption needs a crowd.
        let is_extra_job = self.policies.is_some() && self.one_in(3);
        match if is_extra_job { 0 } else { self.rng.u8(..30) } {
            0..10 => {
                let mut job = match self.one_in(24) {
                    true => self.draw_burst(sim.config().cores),
                    false => self.draw_job(sim),
                };
                if self.has_payloads && self.one_in(4) {
                    self.draw_payload(&mut job);
                }
                let is_extended = job.time_limit.is_some() && self.one_in(3);
                let user = self.users.draw_submitter(&job);
                if let Some(accounts) = &mut self.accounts {
                    accounts.label(user, &mut job);
                }
                if let Some(policies) = &mut self.policies {
                    policies.label(sim, &self.survivors, user, &mut job);
                }
                // A subinstance has one process on each node, which is like the one task of such a job.
                let is_one_task = job.request.tasks == Some(1) && job.array_size.is_none();
                let is_batch = is_one_task && !job.has_client() && self.step_reports.rng.bool();
                job.is_batch = is_batch;
                // The model of accounts knows nothing of groups.
                if let (Some(policies), None) = (&mut self.policies, &self.accounts) {
                    policies.draw_group(self.survivors.len(), &mut job);
                }
                let submission =
                    sim.as_user(user, |sim| self.child_calls.begin_job(sim, &sockets, job));
                self.submissions.push(submission);
                if is_batch {
                    self.step_reports.submission = Some(submission);
                }
                if is_extended {
                    sim.as_user(user, |sim| race_time_extension(sim, &sockets, submission))?;
                }
            }
            10 if let Some(&id) = self.rng.choice(&self.submissions) => sim.kill_command(id),
            10 => {}
            11..22 => {
                for _ in 0..self.rng.u8(1..=3) {
                    self.kvs.step(sim, sockets.clone(), self.users.draw());
                }
            }
            _ => {
                let earlier = self.draw_earlier_submission(sim);
                let request = self.draw_request(earlier.and_then(|command| command.job_id));
                let owner = earlier.map(|command| command.user);
                let user = self.users.draw_caller(&request, owner);
                let is_blocking =
                    matches!(&request, Request::Change(change) if may_block_jobs(change));
                let id = sim.as_user(user, |sim| self.child_calls.begin(sim, &sockets, request));
                self.blocking_commands.extend(is_blocking.then_some(id));
            }
        }
        Ok(())
    }

    /// Waits for the submissions, blocking commands and store operations that are in flight. After that, no
    /// late command can block a job again once the job has been unblocked.
    pub fn finish_changes(&mut self, sim: &mut Sim) -> SimResult {
        self.kvs.finish(sim)?;
        sim.run_until(secs(600), "every submission is answered", |sim| {
            let mut submissions = self.submissions.iter().map(|&id| sim.command(id));
            submissions.all(|command| command.job_id.is_some() || command.outcome.is_some())
        })?;
        for &id in &self.blocking_commands {
            _ = sim.outcome(id)?;
        }
        (self.policies.as_mut()).map_or(Ok(()), |policies| policies.finish(sim))?;
        (self.accounts.as_mut()).map_or(Ok(()), |accounts| accounts.finish(sim))
    }

    fn draw_request(&mut self, job: Option<JobId>) -> Request {
        let hosts = node_name(pick(&mut self.rng, &self.survivors));
        let reason = None;
        match (self.rng.u8(..20), job.map(JobSelector::from)) {
            (18 | 19, Some(job)) if self.take_requeue(job.id) => Request::Change(Change::Requeue {
                jobs: vec![job],
                is_held: self.one_in(4),
            }),
            (17, Some(job)) => Request::Await(Await::DeleteOutput {
                jobs: vec![job],
                uid: None,
            }),
            (15, Some(job)) => Request::Query(Query::Job(job)),
            (16, Some(job)) => Request::Await(Await::Logs {
                job,
                from: 0,
                follow: false,
            }),
            (12, Some(job)) => Request::Change(Change::Hold {
                jobs: vec![job],
                is_held: self.rng.bool(),
            }),
            (13, Some(job)) if self.rng.bool() => {
                update_job(job, |update| update.nice = Some(self.rng.i32(-2..2)))
            }
            (13, Some(job)) => extend_time_limit(job),
            (14, _) => Request::Change(Change::Queue {
                partitions: Vec::new(),
                state: match self.one_in(4) {
                    true => QueueState::Stopped,
                    false => QueueState::Started,
                },
            }),
            (0, Some(job)) => Request::Change(Change::Cancel(vec![job])),
            (1, Some(job)) => Request::Change(Change::Signal {
                jobs: vec![job],
                signal: SIGUSR1.into(),
            }),
            (2 | 3, Some(job)) => await_jobs(vec![job]),
            (4, _) => Request::Change(Change::Drain { hosts, reason }),
            (5, _) => Request::Change(Change::Undrain { hosts }),
            (6, _) if self.rng.bool() => Request::Change(Change::NodeDown { hosts, reason }),
            (7, _) => Request::Await(Await::MoveService {
                service: pick(&mut self.rng, &["kvs", "kvs", "sched", "sched", "cron"]).to_owned(),
                node: hosts,
            }),
            (10, Some(job)) => Request::Change(Change::ReleaseNodes { job, hosts }),
            (8, _) => Request::Query(Query::Nodes { from: 0 }),
            (9, _) => Request::Query(jobs_query(true, 0)),
            _ if self.rng.bool() => Request::Ping(hosts),
            _ => Request::Query(Query::Tree { from: 0 }),
        }
    }

    /// Counts a requeue of the job, unless it has had [`MAX_REQUEUES`].
    fn take_requeue(&mut self, job: JobId) -> bool {
        let count = self.requeues.entry(job).or_default();
        *count += 1;
        *count <= MAX_REQUEUES
    }

    fn draw_job(&mut self, sim: &Sim) -> Job {
        let kind = match self.rng.u8(..10) {
            0..4 => JobKind::Background { requeue: true },
            4..6 => JobKind::Background { requeue: false },
            6..9 => JobKind::Foreground,
            _ => JobKind::Exec,
        };
        let mut job = Job::of(self.draw_program());
        job.kind = kind;
        let mut hosts = match kind {
            JobKind::Exec => self.survivors.iter().copied().map(node_name).collect(),
            _ => self.hosts.clone(),
        };
        let widest = if self.one_in(4) { usize::MAX } else { 3 };
        let width = self.rng.usize(1..=widest.min(hosts.len()));
        if width > 3 {
            job.program.lines = job.program.lines.min(100);
        }
        if self.one_in(4) {
            self.rng.shuffle(&mut hosts);
            job = job.across(width);
            job.request.hosts = Some(hosts[..width].join(","));
        } else if kind != JobKind::Exec {
            job = job.across(width);
            let max_tasks = width as u32 * sim.config().cores;
            job.request.tasks = Some(self.rng.u32(width as u32..=max_tasks));
        }
        job.program.copies_input = kind == JobKind::Foreground && self.one_in(3);
        if kind != JobKind::Exec && self.one_in(3) {
            job.program.fences = self.draw_fences(width);
        }
        if kind != JobKind::Exec {
            job.resilience = self.draw_resilience();
            job.has_output_file = self.one_in(4);
        }
        job.array_size =
            (!job.has_client() && width <= 2 && self.one_in(6)).then(|| self.rng.u32(1..6));
        job.time_limit = self
            .one_in(4)
            .then(|| secs(1) + random_duration(&mut self.rng, secs(6)));
        if kind != JobKind::Exec {
            self.draw_constraints(sim, &mut job);
            super::site_programs::draw_requests(sim, &self.hosts, &mut job, &mut self.rng);
        }
        job
    }

    /// An array of jobs that are short enough to be prefilled. It uses at most two nodes, so that even a
    /// small array fills them and has jobs prefilled.
    fn draw_burst(&mut self, cores: u32) -> Job {
        let duration = random_duration(&mut self.rng, millis(20));
        let program = Program::lasting(duration, self.rng.u64(..2));
        let mut job = Job {
            array_size: Some(self.rng.u32(40..120)),
            has_output_file: self.one_in(4),
            ..Job::of(program)
        };
        job.request.excluded = (self.hosts.len() > 2).then(|| self.hosts[2..].join(","));
        if self.rng.bool() {
            // Memory then runs out before the cores do.
            job.request.memory = Memory::PerNode(self.rng.u64(1..=1024 * u64::from(cores)));
        }
        job
    }

    fn draw_payload(&mut self, job: &mut Job) {
        let bytes = match self.rng.bool() {
            true => MAX_PAYLOAD_BYTES,
            false => self.rng.usize(..MAX_PAYLOAD_BYTES),
        };
        job.argument_bytes = pick(&mut self.rng, &[0, 0, bytes / 2, bytes]);
        job.environment_bytes = bytes - job.argument_bytes;
    }

    fn draw_constraints(&mut self, sim: &Sim, job: &mut Job) {
        job.is_held = !job.has_client() && self.one_in(12);
        job.throttle = (job.array_size.is_some() && self.one_in(2)).then(|| self.rng.u32(1..3));
        let earlier = self.draw_earlier_submission(sim);
        let earlier = earlier.and_then(|command| command.job_id);
        // Never depend on an exec, since the instance soon forgets it. The ids of execs start at 2^62.
        job.dependency = earlier.filter(|id| id.0 < 1 << 62 && self.one_in(5));
        match self.rng.u8(..12) {
            0 => job.request.sharing = Sharing::Exclusive,
            1 => job.request.memory = Memory::PerNode(self.rng.u64(1..=1024)),
            2 | 3 => job.request.licenses.push(Gres {
                name: LICENSE.into(),
                model: None,
                count: self.rng.u64(1..=2),
            }),
            4 if job.kind != JobKind::Exec => job.request.refinements.owner = Some(0),
            5 => job.deadline = Some(sim.now() + secs(1) + random_duration(&mut self.rng, secs(8))),
            _ => {}
        }
    }

    fn draw_earlier_submission<'a>(&mut self, sim: &'a Sim) -> Option<&'a Command> {
        Some(sim.command(*self.rng.choice(&self.submissions)?))
    }

    fn draw_program(&mut self) -> Program {
        let longest = millis(pick(&mut self.rng, &[0, 100, 1000, 1000, 5000]));
        let most_lines = match self.one_in(12) {
            true => 3000,
            false => pick(&mut self.rng, &[0, 4, 4, 200]),
        };
        let fails = self.one_in(6);
        Program {
            status: if fails { self.rng.u8(1..100) } else { 0 },
            ignores_signals: self.one_in(12),
            is_missing: self.one_in(30),
            duration: random_duration(&mut self.rng, longest),
            lines: self.rng.u64(..=most_lines),
            ..Program::default()
        }
    }

    fn draw_resilience(&mut self) -> Resilience {
        use Tolerate::{All, Start};
        Resilience {
            tolerate: pick(&mut self.rng, &[Tolerate::None, Start, Start, Start, All]),
            spare: Spare::Count(self.rng.u32(..5).saturating_sub(2)),
            launch_timeout: self
                .one_in(6)
                .then(|| random_duration(&mut self.rng, secs(2))),
            replaces_nodes: false,
        }
    }

    /// Some fences are large enough that keepers fetch them in pieces.
    fn draw_fences(&mut self, width: usize) -> Fences {
        let is_large = width <= 3 && self.one_in(5);
        Fences {
            count: self.rng.u32(1..=3),
            keys: self.rng.u32(..if is_large { 300 } else { 3 }),
            value_bytes: self.rng.usize(1..1000),
            has_groups: self.one_in(3),
            spawns: self.one_in(3),
            // The checks of exit statuses do not model a job that survives the signal for one of its ranks.
            is_fault_tolerant: false,
        }
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }
}

fn may_block_jobs(change: &Change) -> bool {
    use Change::{Drain, Hold, NodeDown, Queue, Requeue};
    matches!(
        change,
        Drain { .. } | NodeDown { .. } | Hold { .. } | Queue { .. } | Requeue { .. }
    )
}

fn update_job(job: JobSelector, fill: impl FnOnce(&mut JobUpdate)) -> Request {
    let (jobs, mut update) = (vec![job], Box::<JobUpdate>::default());
    fill(&mut update);
    Request::Change(Change::Update {
        jobs,
        update,
        review: None,
    })
}

fn extend_time_limit(job: JobSelector) -> Request {
    let limit = Some(TimeLimit::Of(LONG_LIMIT));
    update_job(job, |update| update.time_limit = limit)
}

/// Asks for a longer time limit as soon as the job has an id, so that the update races with the job's start.
fn race_time_extension(sim: &mut Sim, sockets: &[Node], submission: CommandId) -> SimResult {
    let deadline = sim.now() + millis(50);
    while sim.command(submission).job_id.is_none() && sim.now() < deadline {
        sim.run_for(micros(200))?;
    }
    if let Some(job) = sim.command(submission).job_id {
        sim.begin(sockets, extend_time_limit(job.into()));
    }
    Ok(())
}
