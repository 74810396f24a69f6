//! Records every task that has started and how it ended, and checks each job's status and output against its
//! tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::view::JobInfo;
use banyan_sched::{AttemptId, Exit, FailureCause, JobId, JobState};

use super::faults::{OPEN_END, TimeSpan};
use super::{Invariant, SimResult, node_names};
use crate::job::SubmissionTag;
use crate::program::{ReceivedOutput, TaskId};
use crate::{Node, Time, node_name};

/// The status of an MPI job whose ranks wait for a rank that has gone.
const MPI_FAILED: Exit = Exit::Code(1);
/// The exit statuses of tasks that are stopped: SIGTERM and SIGKILL.
const STOP_EXITS: [Exit; 2] = [Exit::Signal(15), Exit::Signal(9)];

/// One node's tasks of an attempt, as its keeper starts them.
pub(crate) struct StartedTasks<'a> {
    pub time: Time,
    pub node: Node,
    pub attempt: AttemptId,
    pub tag: SubmissionTag,
    /// The job's index, if it is in an array.
    pub array_index: Option<usize>,
    pub ranks: &'a [u32],
    /// How many nodes the attempt has.
    pub node_count: u32,
}

#[derive(Default)]
pub(crate) struct TaskHistory {
    started: BTreeMap<TaskId, TaskRecord>,
    node_counts: BTreeMap<AttemptId, u32>,
    /// The jobs that were cancelled or timed out while nothing was wrong with their nodes.
    clean_stops: BTreeSet<JobId>,
    /// The job id that each submission, or each member of an array, ran under.
    jobs: BTreeMap<(SubmissionTag, Option<usize>), JobId>,
}

struct TaskRecord {
    node: Node,
    /// From the task's start to its end, or to [`OPEN_END`] while it runs.
    span: TimeSpan,
    /// The task's exit status and the bytes that it wrote. `None` if it still runs or died with its keeper.
    end: Option<(Exit, u64)>,
}

impl TaskHistory {
    pub fn count(&self) -> usize {
        self.started.len()
    }

    pub fn start(&mut self, tasks: &StartedTasks) -> SimResult {
        let (node, attempt) = (tasks.node, tasks.attempt);
        let key = (tasks.tag, tasks.array_index);
        let job = *self.jobs.entry(key).or_insert(attempt.job);
        Invariant::OnlyOnce.require(job == attempt.job, || {
            format!("one submission ran as jobs {job} and {}", attempt.job)
        })?;
        self.node_counts.insert(attempt, tasks.node_count);
        for &rank in tasks.ranks {
            let (span, end) = (tasks.time..OPEN_END, None);
            let record = TaskRecord { node, span, end };
            let earlier = self.started.insert(TaskId { attempt, rank }, record);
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

    /// Marks a cancelled or timed-out job as one whose tasks must all have ended, and whose output must all
    /// arrive.
    pub fn expect_clean_stop(&mut self, job: JobId) {
        self.clean_stops.insert(job);
    }

    /// The longest run time among the tasks of the job's last attempt. `None` unless all its tasks have
    /// started.
    pub fn longest_run(&self, now: Time, info: &JobInfo) -> Option<Duration> {
        let tasks = || self.last_attempt_tasks(info);
        let runs = tasks().map(|(_, task)| task.span.end.min(now) - task.span.start);
        let have_all_started = tasks().count() >= info.tasks as usize;
        runs.max().filter(|_| have_all_started)
    }

    /// When each task of the job's last attempt ran.
    pub fn last_spans(&self, info: &JobInfo) -> Vec<TimeSpan> {
        let tasks = self.last_attempt_tasks(info);
        tasks.map(|(_, task)| task.span.clone()).collect()
    }

    /// Fails if the job has ended before its tasks, or if its exit status does not follow from theirs.
    /// `may_lack_rank` says that the job is an MPI job which may have lost a rank.
    pub fn check_status(&self, info: &JobInfo, may_lack_rank: bool) -> SimResult {
        let has_shrunk = self.has_shrunk(info);
        // When a rank is lost, Banyan stops the other ranks, perhaps before they start. The job then reports
        // the first failure, and not the worst exit status.
        let is_mpi_failure = info.state == JobState::Failed && may_lack_rank;
        let (job, state, mut worst) = (info.id, info.state, None);
        for (id, end) in self.awaited_task_ends(info) {
            let has_started = self.started.contains_key(&id);
            let is_settled = end.is_some() || (is_mpi_failure && !has_started);
            Invariant::TrueStatus.require(is_settled, || {
                format!(
                    "job {job} is {state:?}, but its rank {} has not ended",
                    id.rank
                )
            })?;
            worst = Exit::worse(worst, end.map(|(exit, _)| exit));
        }
        if worst.is_none() || self.clean_stops.contains(&info.id) {
            return Ok(());
        }
        let is_exit_of_task = |exit| {
            let mut tasks = self.last_attempt_tasks(info);
            tasks.any(|(_, task)| task.end.is_some_and(|end| end.0 == exit))
        };
        // A task that was signalled before it started has no record here, but the signal counts toward the
        // job's status.
        let signalled_unstarted = info.cause == Some(FailureCause::Signal)
            && self.last_attempt_tasks(info).count() < info.tasks as usize;
        let is_correct = info.exit.is_some_and(|exit| {
            // A node that is removed after its tasks have ended still counts toward the job's status.
            let is_from_removed_node =
                has_shrunk && !STOP_EXITS.contains(&exit) && is_exit_of_task(exit);
            let is_worst = Some(exit) == worst
                || ((is_from_removed_node || signalled_unstarted)
                    && Exit::worse(worst, info.exit) == info.exit);
            let is_first = is_mpi_failure && (exit == MPI_FAILED || is_exit_of_task(exit));
            (is_worst || is_first) && (exit == Exit::Code(0)) == (info.state == JobState::Completed)
        });
        Invariant::TrueStatus.require(is_correct, || {
            let exit = info.exit;
            format!("job {job} is {state:?} with {exit:?}, but its tasks gave {worst:?}")
        })
    }

    /// Fails if the job waited for its tasks, and `output` lacks some of what they wrote.
    pub fn check_output(&self, info: &JobInfo, output: &ReceivedOutput) -> SimResult {
        self.awaited_task_ends(info).try_for_each(|(id, end)| {
            let (written, received) = (end.map_or(0, |(_, bytes)| bytes), output.bytes_of(id));
            Invariant::WholeOutput.require(written == received, || {
                let TaskId { attempt, rank } = id;
                format!(
                    "rank {rank} of {attempt} wrote {written} bytes, of which {received} arrived"
                )
            })
        })
    }

    /// Fails if `output` has more of the keepers' notices than the job's attempts explain. An attempt has at
    /// most one of each kind. After a fault, a node may learn of a stop only once it stands in for a node that
    /// has written the notice already, so each node may write one.
    pub fn check_notices(
        &self,
        job: JobId,
        output: &ReceivedOutput,
        had_faults: bool,
    ) -> SimResult {
        let [first, last] =
            [0, u32::MAX].map(|number| TaskId::new(AttemptId { job, number }, number));
        let tasks = || self.started.range(first..=last);
        let writers = tasks().map(|(id, task)| (id.attempt, had_faults.then_some(task.node)));
        let restarts = tasks().filter(|(id, _)| id.attempt.number > 1 && id.rank == 0);
        let (stop_notices, restart_notices) = (output.stop_notices, output.restart_notices);
        // An attempt may lose all its nodes but one, and has one notice for each.
        let attempts = self.node_counts.range(first.attempt..=last.attempt);
        let (losses, shrink_notices) =
            (attempts.map(|(_, nodes)| nodes - 1), output.shrink_notices);
        Invariant::WholeOutput.require(shrink_notices <= losses.sum::<u32>() as usize, || {
            format!("job {job} has {shrink_notices} notices of lost ranks, which are too many")
        })?;
        let is_explained = stop_notices.max(output.preemption_notices)
            <= BTreeSet::from_iter(writers).len()
            && restart_notices <= restarts.count();
        Invariant::WholeOutput.require(is_explained, || {
            format!("job {job} has {stop_notices} notices of a stop and {restart_notices} of a restart, which are too many")
        })
    }

    fn last_attempt_tasks(&self, info: &JobInfo) -> impl Iterator<Item = (&TaskId, &TaskRecord)> {
        let attempt = last_attempt_of(info);
        let [first, last] = [0, u32::MAX].map(|rank| TaskId { attempt, rank });
        self.started.range(first..=last)
    }

    /// Whether the job's last attempt now has fewer nodes than it started with.
    pub fn has_shrunk(&self, info: &JobInfo) -> bool {
        self.node_counts.get(&last_attempt_of(info)) > Some(&info.nodes)
    }

    /// The tasks of the last attempt that the job must have waited for, each with its end if it has ended.
    /// Leaves out tasks on removed nodes. Empty if the job may have ended without waiting for its tasks, as
    /// after the loss of a node.
    fn awaited_task_ends(
        &self,
        info: &JobInfo,
    ) -> impl Iterator<Item = (TaskId, Option<(Exit, u64)>)> {
        // A signal or a stop also ends tasks that had yet to start.
        let is_cut_short =
            info.cause == Some(FailureCause::Signal) || self.clean_stops.contains(&info.id);
        let ran_to_end =
            info.state == JobState::Completed || info.cause == Some(FailureCause::Exit);
        let (attempt, started) = (last_attempt_of(info), self.last_attempt_tasks(info));
        let ids = if !is_cut_short && !ran_to_end {
            Vec::new()
        } else if self.has_shrunk(info) {
            let nodes = BTreeSet::from_iter(node_names(&info.nodelist));
            let kept = started.filter(|(_, task)| nodes.contains(&node_name(task.node)));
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
