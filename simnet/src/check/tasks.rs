//! Every task that has ever started, and how it ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::view::JobInfo;
use banyan_sched::{AttemptId, Cause, Exit, JobId, JobState};

use super::faults::{OPEN, Span};
use super::{Invariant, Verdict, names};
use crate::job::Tag;
use crate::program::{TaskId, Transcript};
use crate::{Node, Time, name_of};

/// The status of an MPI job whose ranks wait for one that has gone.
const MPI_FAILED: Exit = Exit::Code(1);
/// How tasks end that are told to stop.
const STOPPED: [Exit; 2] = [Exit::Signal(15), Exit::Signal(9)];

/// One node's tasks of an attempt, as its keeper starts them.
pub(crate) struct Launch<'a> {
    pub time: Time,
    pub node: Node,
    pub attempt: AttemptId,
    pub tag: Tag,
    /// The job's index, if it is in an array.
    pub member: Option<usize>,
    pub ranks: &'a [u32],
    /// How many nodes the attempt has.
    pub nodes: u32,
}

/// How many cores of each machine have tasks, of whichever instance.
#[derive(Default)]
pub(crate) struct Cores(BTreeMap<Node, u32>);

impl Cores {
    pub fn take(&mut self, node: Node, count: u32, all: u32) -> Verdict {
        let busy = self.0.entry(node).or_default();
        *busy += count;
        Invariant::NoCoreTwice.require(*busy <= all, || {
            format!("n{node} runs tasks for {busy} of {all} cores")
        })
    }

    pub fn free(&mut self, node: Node, count: u32) {
        self.0.entry(node).and_modify(|busy| *busy -= count);
    }
}

#[derive(Default)]
pub(crate) struct Tasks {
    started: BTreeMap<TaskId, Task>,
    widths: BTreeMap<AttemptId, u32>,
    /// The jobs that were cancelled or timed out, while nothing was wrong with their nodes.
    whole_stops: BTreeSet<JobId>,
    /// The job that each submission, or member of one, turned into.
    jobs: BTreeMap<(Tag, Option<usize>), JobId>,
}

struct Task {
    node: Node,
    /// When it started, and when it ended or `OPEN`.
    span: Span,
    /// Its end and how much it wrote, unless it runs or was lost with its keeper.
    end: Option<(Exit, u64)>,
}

impl Tasks {
    pub fn count(&self) -> usize {
        self.started.len()
    }

    pub fn start(&mut self, launch: &Launch) -> Verdict {
        let &Launch {
            node, attempt, tag, ..
        } = launch;
        let job = *self.jobs.entry((tag, launch.member)).or_insert(attempt.job);
        Invariant::OnlyOnce.require(job == attempt.job, || {
            format!("one submission ran as jobs {job} and {}", attempt.job)
        })?;
        self.widths.insert(attempt, launch.nodes);
        for &rank in launch.ranks {
            let earlier = self.started.insert(
                TaskId { attempt, rank },
                Task {
                    node,
                    span: launch.time..OPEN,
                    end: None,
                },
            );
            Invariant::OnlyOnce.require(earlier.is_none(), || {
                format!("rank {rank} of {attempt} started again, on n{node}")
            })?;
        }
        Ok(())
    }

    pub fn end(&mut self, now: Time, id: TaskId, exit: Exit, bytes: u64) {
        self.started
            .entry(id)
            .and_modify(|task| (task.span.end, task.end) = (now, Some((exit, bytes))));
    }

    /// All tasks of this job, which was stopped, must have ended, and all their output must arrive.
    pub fn expect_whole_stop(&mut self, job: JobId) {
        self.whole_stops.insert(job);
    }

    /// How long the longest task of the job's last attempt has run, if all have started.
    pub fn longest_run(&self, now: Time, info: &JobInfo) -> Option<Duration> {
        let runs = self
            .last_attempt(info)
            .map(|(_, task)| task.span.end.min(now) - task.span.start);
        runs.max()
            .filter(|_| self.last_attempt(info).count() >= info.tasks as usize)
    }

    /// Fails if a job has ended before its tasks, or is said to have ended as they did and they did
    /// otherwise. `may_lack_rank` is for an MPI job that may have lost a rank.
    pub fn check_status(&self, info: &JobInfo, may_lack_rank: bool) -> Verdict {
        let has_shrunk = self.has_shrunk(info);
        // Banyan stops the other ranks then, some perhaps before their start, and reports the first.
        let is_mpi_failure = info.state == JobState::Failed && may_lack_rank;
        let mut worst = None;
        for (id, end) in self.ends(info) {
            let has_started = self.started.contains_key(&id);
            Invariant::TrueStatus.require(
                end.is_some() || (is_mpi_failure && !has_started),
                || {
                    format!(
                        "job {} is {:?}, but its rank {} has not ended",
                        info.id, info.state, id.rank
                    )
                },
            )?;
            worst = Exit::worse(worst, end.map(|(exit, _)| exit));
        }
        if worst.is_none() || self.whole_stops.contains(&info.id) {
            return Ok(());
        }
        let is_of_a_task = |exit| {
            (self.last_attempt(info)).any(|(_, task)| task.end.is_some_and(|end| end.0 == exit))
        };
        // A signal also counts for tasks that had yet to start.
        let is_of_unstarted = info.cause == Some(Cause::Signal)
            && self.last_attempt(info).count() < info.tasks as usize;
        let is_true = info.exit.is_some_and(|exit| {
            // A node that leaves after its tasks have ended has had its say.
            let is_of_shed = has_shrunk && !STOPPED.contains(&exit) && is_of_a_task(exit);
            let is_worst = Some(exit) == worst
                || ((is_of_shed || is_of_unstarted) && Exit::worse(worst, info.exit) == info.exit);
            let is_first = is_mpi_failure && (exit == MPI_FAILED || is_of_a_task(exit));
            (is_worst || is_first) && (exit == Exit::Code(0)) == (info.state == JobState::Completed)
        });
        Invariant::TrueStatus.require(is_true, || {
            format!(
                "job {} is {:?} with {:?}, but its tasks gave {worst:?}",
                info.id, info.state, info.exit
            )
        })
    }

    /// Fails if a job ended as its tasks did, and its receiver lacks some of what they wrote.
    pub fn check_output(&self, info: &JobInfo, transcript: &Transcript) -> Verdict {
        self.ends(info).try_for_each(|(id, end)| {
            let (written, received) = (end.map_or(0, |(_, bytes)| bytes), transcript.bytes_of(id));
            Invariant::WholeOutput.require(written == received, || {
                format!(
                    "rank {} of {} wrote {written} bytes, of which {received} arrived",
                    id.rank, id.attempt
                )
            })
        })
    }

    fn last_attempt(&self, info: &JobInfo) -> impl Iterator<Item = (&TaskId, &Task)> {
        let attempt = last_attempt_of(info);
        let [first, last] = [0, u32::MAX].map(|rank| TaskId { attempt, rank });
        self.started.range(first..=last)
    }

    pub fn has_shrunk(&self, info: &JobInfo) -> bool {
        self.widths.get(&last_attempt_of(info)) > Some(&info.nodes)
    }

    /// The tasks of the job's last attempt, if the job has waited for them, less those of nodes that
    /// it has shed.
    fn ends(&self, info: &JobInfo) -> impl Iterator<Item = (TaskId, Option<(Exit, u64)>)> {
        // A signal or a stop also ends tasks that had yet to start.
        let is_cut_short = info.cause == Some(Cause::Signal) || self.whole_stops.contains(&info.id);
        let has_run_out = info.state == JobState::Completed || info.cause == Some(Cause::Exit);
        let (attempt, started) = (last_attempt_of(info), self.last_attempt(info));
        let ids = if !is_cut_short && !has_run_out {
            Vec::new()
        } else if self.has_shrunk(info) {
            let nodes = BTreeSet::from_iter(names(&info.nodelist));
            let kept = started.filter(|(_, task)| nodes.contains(&name_of(task.node)));
            kept.map(|(&id, _)| id).collect()
        } else if is_cut_short {
            started.map(|(&id, _)| id).collect()
        } else {
            Vec::from_iter((0..info.tasks).map(|rank| TaskId { attempt, rank }))
        };
        (ids.into_iter()).map(|id| (id, self.started.get(&id).and_then(|task| task.end)))
    }
}

fn last_attempt_of(info: &JobInfo) -> AttemptId {
    AttemptId {
        job: info.id,
        number: info.attempt,
    }
}
