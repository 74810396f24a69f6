//! Random commands of users and operators.

use std::time::Duration;

use banyan_api::message::{Await, Change, JobFilter, Query, Request};
use banyan_sched::{
    Amendment, Counted, JobId, JobKind, Memory, QueueState, Resilience, Sharing, Spare, TimeLimit,
    Tolerate,
};
use fastrand::Rng;

use super::errands::Errands;
use super::users::Users;
use crate::agenda::{micros, up_to};
use crate::{Fences, Id, Job, Net, Node, Program, Verdict, millis, name_of, secs};

const SIGUSR1: u8 = 10;
/// More than any job's own limit.
const LONG_LIMIT: Duration = secs(500);
/// The most bytes of a job's arguments and variables, which is nearly all that a call can carry.
const MAX_PAYLOAD_BYTES: usize = 700_000;
/// The instance has two of it.
pub(super) const LICENSE: &str = "sim";

pub(super) struct Workload {
    rng: Rng,
    /// Jobs ask only for these nodes, or as many, so that all of them can end.
    survivors: Vec<Node>,
    /// The names of those, and of the like in the instance's children.
    hosts: Vec<String>,
    submissions: Vec<Id>,
    /// Whatever may keep jobs from starting.
    drains: Vec<Id>,
    errands: Errands,
    users: Users,
    /// Whether some jobs have large arguments or environments.
    has_payloads: bool,
    /// Those of each of the `hosts`.
    cores: u32,
}

impl Workload {
    pub fn new(
        survivors: Vec<Node>,
        (hosts, cores): (Vec<String>, u32),
        has_payloads: bool,
        mut rng: Rng,
    ) -> Self {
        Self {
            errands: Errands::new(rng.fork()),
            users: Users::new(rng.fork()),
            has_payloads,
            rng,
            survivors,
            hosts,
            submissions: Vec::new(),
            drains: Vec::new(),
            cores,
        }
    }

    pub fn act(&mut self, net: &mut Net) -> Verdict {
        let sockets: Vec<_> = (0..self.rng.u8(1..=3))
            .map(|_| self.rng.usize(net.all()))
            .collect();
        match self.rng.u8(..30) {
            0..10 => {
                let mut job = if self.one_in(24) {
                    self.draw_burst()
                } else {
                    self.draw_job(net)
                };
                if self.has_payloads && self.one_in(4) {
                    self.draw_payload(&mut job);
                }
                let is_extended = job.time_limit.is_some() && self.one_in(3);
                let user = self.users.draw_submitter(&job);
                let submission = net.as_user(user, |net| net.begin_job(&sockets, job));
                self.submissions.push(submission);
                if is_extended {
                    net.as_user(user, |net| extend_at_once(net, &sockets, submission))?;
                }
            }
            10 => self
                .rng
                .choice(&self.submissions)
                .into_iter()
                .for_each(|&id| net.kill_command(id)),
            11..22 => {
                for _ in 0..self.rng.u8(1..=3) {
                    self.errands.act(net, sockets.clone(), self.users.draw());
                }
            }
            _ => {
                let earlier = self
                    .rng
                    .choice(&self.submissions)
                    .map(|&id| net.command(id));
                let request = self.draw_request(earlier.and_then(|command| command.job_id));
                let user = self
                    .users
                    .draw_caller(&request, earlier.map(|command| command.user));
                let is_drain = matches!(
                    request,
                    Request::Change(
                        Change::Drain { .. }
                            | Change::NodeDown { .. }
                            | Change::Hold { .. }
                            | Change::Queue { .. }
                    )
                );
                let id = net.as_user(user, |net| net.begin(&sockets, request));
                self.drains.extend(is_drain.then_some(id));
            }
        }
        Ok(())
    }

    /// Waits for the drains and submissions that are under way, so that any hold can be undone, and
    /// for the errands.
    pub fn finish_changes(&mut self, net: &mut Net) -> Verdict {
        self.errands.finish(net)?;
        net.run_until(secs(600), "every submission is answered", |net| {
            let mut submissions = self.submissions.iter().map(|&id| net.command(id));
            submissions.all(|command| command.job_id.is_some() || command.outcome.is_some())
        })?;
        self.drains
            .iter()
            .try_for_each(|&id| net.outcome(id).map(drop))
    }

    fn draw_request(&mut self, job: Option<JobId>) -> Request {
        let hosts = name_of(self.survivors[self.rng.usize(..self.survivors.len())]);
        match (self.rng.u8(..18), job.map(Into::into)) {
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
            (13, Some(job)) => {
                let amendment = Box::new(match self.rng.bool() {
                    true => Amendment {
                        nice: Some(self.rng.i32(-2..2)),
                        ..Amendment::default()
                    },
                    false => Amendment {
                        time_limit: Some(TimeLimit::Of(LONG_LIMIT)),
                        ..Amendment::default()
                    },
                });
                Request::Change(Change::Amend {
                    jobs: vec![job],
                    amendment,
                })
            }
            (14, _) => Request::Change(Change::Queue {
                partitions: Vec::new(),
                state: if self.one_in(4) {
                    QueueState::Stopped
                } else {
                    QueueState::Started
                },
            }),
            (0, Some(job)) => Request::Change(Change::Cancel(vec![job])),
            (1, Some(job)) => Request::Change(Change::Signal {
                jobs: vec![job],
                signal: SIGUSR1.into(),
            }),
            (2 | 3, Some(job)) => Request::Await(Await::Jobs {
                named: vec![job],
                any: false,
            }),
            (4, _) => Request::Change(Change::Drain {
                hosts,
                reason: None,
            }),
            (5, _) => Request::Change(Change::Undrain { hosts }),
            (6, _) if self.rng.bool() => Request::Change(Change::NodeDown {
                hosts,
                reason: None,
            }),
            (7, _) => {
                let service =
                    ["kvs", "kvs", "sched", "sched", "cron"][self.rng.usize(..5)].to_owned();
                Request::Await(Await::MoveService {
                    service,
                    node: hosts,
                })
            }
            (10, Some(job)) => Request::Change(Change::ReleaseNodes { job, hosts }),
            (8, _) => Request::Query(Query::Nodes { from: 0 }),
            (9, _) => Request::Query(Query::Jobs {
                filter: Box::new(JobFilter {
                    all: true,
                    ..JobFilter::default()
                }),
                from: 0,
            }),
            _ if self.rng.bool() => Request::Ping(hosts),
            _ => Request::Query(Query::Tree { from: 0 }),
        }
    }

    fn draw_job(&mut self, net: &Net) -> Job {
        let kind = match self.rng.u8(..10) {
            0..4 => JobKind::Background { requeue: true },
            4..6 => JobKind::Background { requeue: false },
            6..9 => JobKind::Foreground,
            _ => JobKind::Exec,
        };
        let mut job = Job {
            kind,
            ..Job::of(self.draw_program())
        };
        let mut hosts = match kind {
            JobKind::Exec => self.survivors.iter().copied().map(name_of).collect(),
            _ => self.hosts.clone(),
        };
        let widest = if self.one_in(4) {
            hosts.len()
        } else {
            hosts.len().min(3)
        };
        let width = self.rng.usize(1..=widest);
        if width > 3 {
            job.program.lines = job.program.lines.min(100);
        }
        if self.one_in(4) {
            self.rng.shuffle(&mut hosts);
            job = job.across(width);
            job.shape.hosts = Some(hosts[..width].join(","));
        } else if kind != JobKind::Exec {
            job = job.across(width);
            job.shape.tasks = Some(self.rng.u32(width as u32..=width as u32 * self.cores));
        }
        job.program.copies_input = kind == JobKind::Foreground && self.one_in(3);
        if kind != JobKind::Exec && self.one_in(3) {
            job.program.fences = self.draw_fences(width);
        }
        if kind != JobKind::Exec {
            job.resilience = self.draw_resilience();
            job.to_file = self.one_in(4);
        }
        job.array = (!job.has_client() && width <= 2 && self.one_in(6)).then(|| self.rng.u32(1..6));
        job.time_limit = self
            .one_in(4)
            .then(|| secs(1) + up_to(&mut self.rng, secs(6)));
        if kind != JobKind::Exec {
            self.draw_needs(net, &mut job);
        }
        job
    }

    /// Jobs so short that they are granted ahead, on few nodes so that it takes few of them.
    fn draw_burst(&mut self) -> Job {
        let program = Program::lasting(up_to(&mut self.rng, millis(20)), self.rng.u64(..2));
        let mut job = Job {
            array: Some(self.rng.u32(40..120)),
            to_file: self.one_in(4),
            ..Job::of(program)
        };
        let spared = self.hosts.iter().skip(2).cloned();
        job.shape.excluded = Some(Vec::from_iter(spared).join(",")).filter(|it| !it.is_empty());
        if self.rng.bool() {
            // Memory then runs out before the cores do.
            job.shape.memory = Memory::PerNode(self.rng.u64(1..=1024 * u64::from(self.cores)));
        }
        job
    }

    fn draw_payload(&mut self, job: &mut Job) {
        let bytes = match self.rng.bool() {
            true => MAX_PAYLOAD_BYTES,
            false => self.rng.usize(..MAX_PAYLOAD_BYTES),
        };
        job.argument_bytes = [0, 0, bytes / 2, bytes][self.rng.usize(..4)];
        job.environment_bytes = bytes - job.argument_bytes;
    }

    fn draw_needs(&mut self, net: &Net, job: &mut Job) {
        job.is_held = !job.has_client() && self.one_in(12);
        job.throttle = job
            .array
            .and_then(|_| self.one_in(2).then(|| self.rng.u32(1..3)));
        // An exec is not remembered for long.
        job.after = self
            .draw_earlier(net)
            .filter(|it| it.0 < 1 << 62 && self.one_in(5));
        match self.rng.u8(..12) {
            0 => job.shape.sharing = Sharing::Exclusive,
            1 => job.shape.memory = Memory::PerNode(self.rng.u64(1..=1024)),
            2 | 3 => job.shape.licenses.push(Counted {
                name: LICENSE.into(),
                model: None,
                count: self.rng.u64(1..=2),
            }),
            _ => {}
        }
    }

    fn draw_earlier(&mut self, net: &Net) -> Option<JobId> {
        let submission = self.rng.choice(&self.submissions);
        submission.and_then(|&id| net.command(id).job_id)
    }

    fn draw_program(&mut self) -> Program {
        let longest = [Duration::ZERO, millis(100), secs(1), secs(1), secs(5)][self.rng.usize(..5)];
        let most_lines = if self.one_in(12) {
            3000
        } else {
            [0, 4, 4, 200][self.rng.usize(..4)]
        };
        Program {
            status: if self.one_in(6) {
                self.rng.u8(1..100)
            } else {
                0
            },
            is_stubborn: self.one_in(12),
            is_missing: self.one_in(30),
            ..Program::lasting(up_to(&mut self.rng, longest), self.rng.u64(..=most_lines))
        }
    }

    fn draw_resilience(&mut self) -> Resilience {
        use Tolerate::{All, Start};
        Resilience {
            tolerate: [Tolerate::None, Start, Start, Start, All][self.rng.usize(..5)],
            spare: Spare::Count(self.rng.u32(..5).saturating_sub(2)),
            launch_timeout: self.one_in(6).then(|| up_to(&mut self.rng, secs(2))),
        }
    }

    /// Some are large enough to be pulled in pieces.
    fn draw_fences(&mut self, width: usize) -> Fences {
        let is_large = width <= 3 && self.one_in(5);
        Fences {
            count: self.rng.u32(1..=3),
            keys: self.rng.u32(..if is_large { 300 } else { 3 }),
            value_bytes: self.rng.usize(1..1000),
        }
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }
}

/// Asks for more time as soon as the job has an id, which races with its start.
fn extend_at_once(net: &mut Net, sockets: &[Node], submission: Id) -> Verdict {
    let deadline = net.now() + millis(50);
    while net.command(submission).job_id.is_none() && net.now() < deadline {
        net.run_for(micros(200))?;
    }
    if let Some(job) = net.command(submission).job_id {
        let amendment = Box::new(Amendment {
            time_limit: Some(TimeLimit::Of(LONG_LIMIT)),
            ..Amendment::default()
        });
        let jobs = vec![job.into()];
        net.begin(sockets, Request::Change(Change::Amend { jobs, amendment }));
    }
    Ok(())
}
