//! Models the tasks of one attempt on one machine, with their input and output pipes.

use std::collections::VecDeque;

use banyan_keeper::io::{Input, MAX_READ_BYTES, Spawn, SpawnError};
use banyan_pmi::helper::HELPER_RANK;
use banyan_pmi::pmix::ToHost;
use banyan_sched::{AttemptId, Exit, Usage};

use super::mpi_helper::MpiHelper;
use super::pmi::PmiClient;
use super::pmix::PmixHost;
use crate::event_queue::{millis, random_duration};
use crate::program::{LINE_BYTES, TaskId};
use crate::{InstanceIndex, Invariant, Program, SimResult, Time};

/// The capacity of a task's output pipe. It is a whole number of lines, so that a killed task leaves no
/// partial line.
const PIPE_BYTES: u64 = 1600 * LINE_BYTES;
/// A task writes its output in this many bursts, the first as it starts and the last as it ends.
const BURSTS: u32 = 4;
const MAX_START_TIME: Time = millis(5);
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;
pub(super) const SIGCONT: u8 = 18;
pub(super) const SIGSTOP: u8 = 19;

/// The job that a set of tasks belongs to, as the instance where it was submitted knows it.
#[derive(Clone, Copy)]
pub(crate) struct JobOrigin {
    /// The instance that the job was submitted to.
    pub instance: InstanceIndex,
    /// The attempt's id in that instance. For a remote job this differs from the id that the keeper uses.
    pub attempt: AttemptId,
    /// The cores that each task holds.
    pub cores_per_task: u32,
    /// How many jobs may be on each of those cores.
    pub jobs_per_core: u32,
    /// The memory that the job has asked for on this machine, in MiB.
    pub memory: u64,
    /// The job's user, if the job shares its nodes only with that user's other such jobs.
    pub owner: Option<u32>,
}

pub(crate) struct AttemptTasks {
    /// The attempt's id in the keeper's own instance.
    attempt: AttemptId,
    pub origin: JobOrigin,
    program: Program,
    tasks: Vec<Task>,
    pmix: Option<PmixHost>,
    helper: Option<MpiHelper>,
    /// Whether the keeper has stopped reading the tasks' output.
    pub is_paused: bool,
    /// Whether the tasks survive every signal.
    pub is_unkillable: bool,
    is_cleaning_up: bool,
    /// Since when SIGSTOP has stopped the tasks.
    stopped_at: Option<Time>,
    continued_at: Option<Time>,
    /// Whether the tasks were continued only so that they can end.
    is_continued_to_end: bool,
    /// The end offset of each piece of stdin that rank 0 has not yet read.
    input: VecDeque<u64>,
    input_bytes: u64,
    pub input_has_ended: bool,
}

struct Task {
    id: TaskId,
    start: Time,
    /// How many of its [`BURSTS`] the task has reached.
    bursts: u32,
    /// Bytes that the task has written to its pipe.
    written: u64,
    /// Bytes that the keeper has read from the pipe.
    read: u64,
    state: TaskState,
    pmi: PmiClient,
}

#[derive(Clone, Copy, PartialEq)]
enum TaskState {
    Running,
    Signalled(u8),
    Ended,
}

/// What the tasks have done since the keeper's last turn.
#[derive(Default)]
pub(crate) struct TaskProgress {
    pub inputs: Vec<Input>,
    /// The tasks that have ended, each with its exit status and the number of bytes that it wrote.
    pub ended: Vec<(JobOrigin, TaskId, Exit, u64)>,
}

impl AttemptTasks {
    pub fn new(
        now: Time,
        spawn: &Spawn,
        origin: JobOrigin,
        program: Program,
        rng: &mut fastrand::Rng,
    ) -> Self {
        let (attempt, size) = (origin.attempt, spawn.pmi_job.rank_map.size());
        let task = |rank| Task {
            id: TaskId { attempt, rank },
            start: now + random_duration(rng, MAX_START_TIME),
            bursts: 0,
            written: 0,
            read: 0,
            state: TaskState::Running,
            pmi: PmiClient::new(TaskId { attempt, rank }, size, program.fences),
        };
        Self {
            attempt: spawn.attempt,
            origin,
            tasks: spawn.tasks.iter().map(|task| task.rank).map(task).collect(),
            pmix: (program.fences.count > 0 && program.fences.has_groups && !program.is_missing)
                .then(|| PmixHost::new(attempt, &spawn.pmi_job, program.fences)),
            helper: None,
            program,
            is_paused: false,
            is_unkillable: false,
            is_cleaning_up: false,
            stopped_at: None,
            continued_at: None,
            is_continued_to_end: false,
            input: VecDeque::new(),
            input_bytes: 0,
            input_has_ended: false,
        }
    }

    pub fn running(&self) -> impl Iterator<Item = TaskId> {
        self.tasks
            .iter()
            .filter(|task| task.state != TaskState::Ended)
            .map(|task| task.id)
    }

    /// The cores of the tasks that still run.
    pub fn busy_cores(&self) -> u32 {
        self.running().count() as u32 * self.origin.cores_per_task
    }

    /// The cores on which the tasks compute, with a shared core counted for the job's part of it.
    pub fn used_cores(&self) -> f64 {
        match self.stopped_at.is_some() || self.is_continued_to_end {
            true => 0.0,
            false => f64::from(self.busy_cores()) / f64::from(self.origin.jobs_per_core),
        }
    }

    pub fn signal(&mut self, now: Time, signal: u8) {
        self.is_continued_to_end |= signal == SIGTERM && self.continued_at == Some(now);
        if let Some(helper) = self.helper.as_mut().filter(|_| signal == SIGKILL) {
            helper.kill(now, signal);
        }
        match signal {
            SIGSTOP => _ = self.stopped_at.get_or_insert(now),
            SIGCONT => {
                if let Some(since) = self.stopped_at.take() {
                    self.tasks
                        .iter_mut()
                        .for_each(|task| task.start += now - since);
                    self.continued_at = Some(now);
                }
            }
            _ if self.is_unkillable || (signal != SIGKILL && self.program.ignores_signals) => {}
            _ => {
                let overrides = signal == SIGKILL && self.stopped_at.is_some();
                for task in &mut self.tasks {
                    if task.state == TaskState::Running
                        || (overrides && task.state != TaskState::Ended)
                    {
                        task.state = TaskState::Signalled(signal);
                    }
                }
            }
        }
    }

    /// Whether the task does nothing until it is continued.
    fn is_stopped(&self, task: &Task) -> bool {
        self.stopped_at.is_some() && task.state != TaskState::Signalled(SIGKILL)
    }

    /// Writes to rank 0's stdin. Fails unless `bytes` continue the client's input without a gap or repeat.
    pub fn write_input(&mut self, bytes: &[u8]) -> SimResult {
        let range = self.input_bytes..self.input_bytes + bytes.len() as u64;
        self.input_bytes = range.end;
        self.input.push_back(range.end);
        let expected = TaskId::new(self.origin.attempt, 0).expected_output(range.clone());
        Invariant::WholeOutput.require(expected == bytes, || {
            format!("{} got the wrong input at {range:?}", self.attempt)
        })
    }

    /// Passes PMI replies to the task of this rank. Fails unless they are the replies that it expects.
    pub fn write_pmi(&mut self, now: Time, rank: u32, bytes: &[u8]) -> Result<(), String> {
        if let Some(helper) = self.helper.as_mut().filter(|_| rank == HELPER_RANK) {
            helper.handle_frame(now, bytes);
        }
        let task = self.tasks.iter_mut().find(|task| task.id.rank == rank);
        task.map_or(Ok(()), |task| task.pmi.handle_replies(bytes))
    }

    pub fn write_pmix(&mut self, message: ToHost) -> Result<(), String> {
        self.pmix
            .as_mut()
            .ok_or("a program without PMIx is sent a message")?
            .handle(message)
    }

    pub fn start_helper(&mut self) {
        self.helper = Some(MpiHelper::default());
    }

    /// Fails if the keeper would kill the helper, and with it the jobs that the tasks have spawned.
    pub fn clean_up(&mut self) -> SimResult {
        self.is_cleaning_up = true;
        let is_needed = self
            .helper
            .as_ref()
            .is_some_and(|helper| !helper.is_killed());
        Invariant::SpawnAwaited.require(!is_needed, || {
            format!("{} ends before the job that it has spawned", self.attempt)
        })
    }

    /// Whether the PMIx host has something to say. It speaks for all tasks, so they must all be running.
    fn has_pmix_messages(&self) -> bool {
        let is_running = |task: &Task| {
            task.bursts > 0 && task.state == TaskState::Running && !self.is_stopped(task)
        };
        self.pmix.as_ref().is_some_and(PmixHost::has_messages) && self.tasks.iter().all(is_running)
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_step(&self, now: Time) -> Option<Time> {
        let is_readable = |task: &Task| task.read < task.written && !self.is_paused;
        let next = |task: &Task| match task.state {
            _ if is_readable(task) => Some(now),
            _ if self.is_stopped(task) => None,
            TaskState::Ended => None,
            TaskState::Signalled(_) => Some(now),
            TaskState::Running if task.written < self.writable_bytes(task) => Some(now),
            TaskState::Running if task.bursts > 0 && task.pmi.has_requests() => Some(now),
            TaskState::Running if task.bursts < BURSTS => Some(self.next_burst(task)),
            TaskState::Running => self.is_done(task).then_some(now),
        };
        let is_due =
            self.is_cleaned_up() || self.input_report().is_some() || self.has_pmix_messages();
        let steps = self.tasks.iter().filter_map(next);
        let helper = self
            .helper
            .as_ref()
            .and_then(|helper| helper.next_step(now));
        steps.chain(helper).chain(is_due.then_some(now)).min()
    }

    pub fn advance(&mut self, now: Time, progress: &mut TaskProgress) {
        let attempt = self.attempt;
        for index in 0..self.tasks.len() {
            self.run_task(now, index, progress);
            let task = &mut self.tasks[index];
            if task.read < task.written && !self.is_paused {
                let range = task.read..task.written.min(task.read + MAX_READ_BYTES as u64);
                task.read = range.end;
                let (channel, bytes) = (task.id.channel(), task.id.expected_output(range));
                let input = Input::TaskOutput(attempt, task.id.rank, channel, bytes);
                progress.inputs.push(input);
            }
        }
        if self.has_pmix_messages() {
            let messages = self.pmix.iter_mut().flat_map(PmixHost::take_messages);
            progress
                .inputs
                .extend(messages.map(|message| Input::Pmix(attempt, message)));
        }
        self.helper
            .take_if(|helper| helper.advance(now, attempt, &mut progress.inputs));
        while let Some(report) = self.input_report() {
            progress.inputs.push(report);
            self.input.pop_front();
        }
        if self.is_cleaned_up() {
            self.is_cleaning_up = false;
            let input = Input::CleanedUp(attempt, Usage::default());
            progress.inputs.push(input);
        }
    }

    fn run_task(&mut self, now: Time, index: usize, progress: &mut TaskProgress) {
        if self.is_stopped(&self.tasks[index]) {
            return;
        }
        while self.tasks[index].bursts < BURSTS && self.next_burst(&self.tasks[index]) <= now {
            self.tasks[index].bursts += 1;
        }
        let task = &self.tasks[index];
        let (attempt, id, inputs) = (self.attempt, task.id, &mut progress.inputs);
        let exit = match task.state {
            TaskState::Ended => return,
            _ if self.program.is_missing => {
                self.tasks[index].state = TaskState::Ended;
                return inputs.push(Input::SpawnFailed(attempt, id.rank, SpawnError::NotFound));
            }
            TaskState::Signalled(signal) => Exit::Signal(signal),
            TaskState::Running => {
                self.tasks[index].written = self.writable_bytes(task);
                let task = &mut self.tasks[index];
                if task.bursts > 0 {
                    let request = |bytes| Input::Pmi(attempt, id.rank, bytes);
                    inputs.extend(task.pmi.take_requests().map(request));
                }
                if !self.is_done(&self.tasks[index]) {
                    return;
                }
                Exit::Code(if id.rank == 0 { self.program.status } else { 0 })
            }
        };
        self.tasks[index].state = TaskState::Ended;
        inputs.push(Input::Exited(attempt, id.rank, exit));
        let written = self.tasks[index].written;
        progress.ended.push((self.origin, id, exit, written));
    }

    fn copies_input(&self, task: &Task) -> bool {
        self.program.copies_input && task.id.rank == 0
    }

    /// How much the task would have written by now, if its pipe had room.
    fn target_bytes(&self, task: &Task) -> u64 {
        if self.copies_input(task) {
            self.input_bytes
        } else {
            self.program.partial_output_bytes(task.bursts, BURSTS)
        }
    }

    /// How much the task can have written by now, given the room in its pipe.
    fn writable_bytes(&self, task: &Task) -> u64 {
        self.target_bytes(task).min(task.read + PIPE_BYTES)
    }

    fn next_burst(&self, task: &Task) -> Time {
        task.start + self.program.duration * task.bursts / (BURSTS - 1)
    }

    fn is_done(&self, task: &Task) -> bool {
        task.bursts == BURSTS
            && task.pmi.is_finished()
            && self.pmix.as_ref().is_none_or(PmixHost::is_finished)
            && task.written == self.target_bytes(task)
            && (self.input_has_ended || !self.copies_input(task))
    }

    /// What to tell the keeper about the oldest piece of stdin. `None` while rank 0 may yet read it.
    fn input_report(&self) -> Option<Input> {
        let &end = self.input.front()?;
        match self.tasks.first().filter(|task| self.copies_input(task)) {
            Some(task) if task.written >= end => Some(Input::StdinWritten(self.attempt)),
            Some(task) if task.state != TaskState::Ended => None,
            _ => Some(Input::StdinBroken(self.attempt)),
        }
    }

    fn is_cleaned_up(&self) -> bool {
        self.is_cleaning_up
            && !self.is_paused
            && self.tasks.iter().all(|task| task.read == task.written)
    }
}
