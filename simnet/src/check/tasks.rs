//! Every task that has ever started, and how it ended.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::view::JobInfo;
use banyan_sched::{AttemptId, Cause, Exit, JobId, JobState};

use super::{Invariant, Verdict, names};
use crate::job::Tag;
use crate::program::{TaskId, Transcript};
use crate::{Node, name_of};

/// One node's tasks of an attempt, as its keeper starts them.
pub(crate) struct Launch<'a> {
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
    /// The job that each submission, or member of one, turned into.
    jobs: BTreeMap<(Tag, Option<usize>), JobId>,
}

struct Task {
    node: Node,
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
            let earlier = self
                .started
                .insert(TaskId { attempt, rank }, Task { node, end: None });
            Invariant::OnlyOnce.require(earlier.is_none(), || {
                format!("rank {rank} of {attempt} started again, on n{node}")
            })?;
        }
        Ok(())
    }

    pub fn end(&mut self, id: TaskId, exit: Exit, bytes: u64) {
        self.started
            .entry(id)
            .and_modify(|task| task.end = Some((exit, bytes)));
    }

    /// Fails if a job is said to have ended as its tasks did, and they did otherwise.
    pub fn check_status(&self, info: &JobInfo) -> Verdict {
        let mut worst = None;
        for (id, end) in self.ends(info) {
            let unfinished = || {
                format!(
                    "job {} is {:?}, but its rank {} has not ended",
                    info.id, info.state, id.rank
                )
            };
            let (exit, _) = end.ok_or_else(|| Invariant::TrueStatus.broken(unfinished()))?;
            worst = Exit::worse(worst, Some(exit));
        }
        let is_preempted =
            info.cause == Some(Cause::Signal) && self.ends(info).count() < info.tasks as usize;
        let is_true = worst.is_none_or(|worst| {
            let worst = if is_preempted {
                Exit::worse(Some(worst), info.exit)
            } else {
                Some(worst)
            };
            worst == info.exit
                && (worst == Some(Exit::Code(0))) == (info.state == JobState::Completed)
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

    /// The tasks of the job's last attempt, if nothing but they decided its end, less those of
    /// nodes that it has shed.
    fn ends(&self, info: &JobInfo) -> impl Iterator<Item = (TaskId, Option<(Exit, u64)>)> {
        let is_own_end = info.state == JobState::Completed
            || matches!(info.cause, Some(Cause::Exit | Cause::Signal));
        let attempt = AttemptId {
            job: info.id,
            number: info.attempt,
        };
        let mut ids = Vec::from_iter((0..info.tasks).map(|rank| TaskId { attempt, rank }));
        if !is_own_end {
            ids.clear();
        } else if self.widths.get(&attempt) > Some(&info.nodes) {
            let nodes = BTreeSet::from_iter(names(&info.nodelist));
            let tasks = self.started.range(
                TaskId { attempt, rank: 0 }..=TaskId {
                    attempt,
                    rank: u32::MAX,
                },
            );
            let kept = tasks.filter(|(_, task)| nodes.contains(&name_of(task.node)));
            ids = kept.map(|(&id, _)| id).collect();
        }
        // A signal also ends tasks that had yet to start.
        let is_signalled = info.cause == Some(Cause::Signal);
        let ids = ids
            .into_iter()
            .filter(move |id| !is_signalled || self.started.contains_key(id));
        ids.map(|id| (id, self.started.get(&id).and_then(|task| task.end)))
    }
}
