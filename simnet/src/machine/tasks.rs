//! The processes of one attempt on one machine, with their pipes.

use std::collections::VecDeque;

use banyan_node::keeper::io::{Input, MAX_READ_BYTES, SpawnError};
use banyan_sched::{AttemptId, Exit, Usage};

use super::pmi::PmiClient;
use crate::agenda::{millis, up_to};
use crate::program::{LINE_BYTES, TaskId};
use crate::{Program, Site, Time};

/// A whole number of lines, so that a task which is killed leaves none unfinished.
const PIPE_BYTES: u64 = 1600 * LINE_BYTES;
/// A task writes its output in this many bursts, the first as it starts and the last as it ends.
const BURSTS: u32 = 4;
const MAX_START_TIME: Time = millis(5);
const SIGKILL: u8 = 9;

/// Whose tasks they are.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    /// The instance that their job was submitted to.
    pub home: Site,
    /// As that knows it.
    pub attempt: AttemptId,
    /// Those of each task.
    pub cores: u32,
    /// The MiB that its job has asked for on this machine.
    pub memory: u64,
}

pub(crate) struct Tasks {
    /// As the keeper knows it.
    attempt: AttemptId,
    pub owner: Owner,
    program: Program,
    tasks: Vec<Task>,
    pub is_paused: bool,
    /// Whether no signal ends them.
    pub is_immortal: bool,
    is_sweeping: bool,
    /// The offsets at which the pieces of input end that rank 0 has yet to take.
    input: VecDeque<u64>,
    input_bytes: u64,
    input_has_ended: bool,
}

struct Task {
    id: TaskId,
    start: Time,
    bursts: u32,
    written: u64,
    read: u64,
    state: State,
    pmi: PmiClient,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Signalled(u8),
    Ended,
}

/// What the tasks did since they were last looked at.
#[derive(Default)]
pub(crate) struct Progress {
    pub inputs: Vec<Input>,
    /// Each with how many bytes it wrote.
    pub ended: Vec<(Owner, TaskId, Exit, u64)>,
}

impl Tasks {
    pub fn new(
        now: Time,
        (local, owner): (AttemptId, Owner),
        program: Program,
        ranks: &[u32],
        size: u32,
        rng: &mut fastrand::Rng,
    ) -> Self {
        let attempt = owner.attempt;
        let task = |&rank| Task {
            id: TaskId { attempt, rank },
            start: now + up_to(rng, MAX_START_TIME),
            bursts: 0,
            written: 0,
            read: 0,
            state: State::Running,
            pmi: PmiClient::new(TaskId { attempt, rank }, size, program.fences),
        };
        Self {
            attempt: local,
            owner,
            tasks: ranks.iter().map(task).collect(),
            program,
            is_paused: false,
            is_immortal: false,
            is_sweeping: false,
            input: VecDeque::new(),
            input_bytes: 0,
            input_has_ended: false,
        }
    }

    pub fn running(&self) -> impl Iterator<Item = TaskId> {
        self.tasks
            .iter()
            .filter(|task| task.state != State::Ended)
            .map(|task| task.id)
    }

    pub fn signal(&mut self, signal: u8) {
        if !self.is_immortal && (signal == SIGKILL || !self.program.is_stubborn) {
            let running = self
                .tasks
                .iter_mut()
                .filter(|task| task.state == State::Running);
            running.for_each(|task| task.state = State::Signalled(signal));
        }
    }

    pub fn sweep(&mut self) {
        self.is_sweeping = true;
    }

    /// Fails unless `bytes` are what the client fed next.
    pub fn write_input(&mut self, bytes: &[u8]) -> Result<(), String> {
        let range = self.input_bytes..self.input_bytes + bytes.len() as u64;
        self.input_bytes = range.end;
        self.input.push_back(range.end);
        let is_next = TaskId {
            attempt: self.owner.attempt,
            rank: 0,
        }
        .text(range.clone())
            == bytes;
        is_next
            .then_some(())
            .ok_or_else(|| format!("{} got the wrong input at {range:?}", self.attempt))
    }

    /// Fails unless `bytes` are what the task of this rank must be told.
    pub fn write_pmi(&mut self, rank: u32, bytes: &[u8]) -> Result<(), String> {
        let task = self.tasks.iter_mut().find(|task| task.id.rank == rank);
        task.map_or(Ok(()), |task| task.pmi.hear(bytes))
    }

    pub fn close_input(&mut self) {
        self.input_has_ended = true;
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_step(&self, now: Time) -> Option<Time> {
        let is_readable = |task: &Task| task.read < task.written && !self.is_paused;
        let next = |task: &Task| match task.state {
            _ if is_readable(task) => Some(now),
            State::Ended => None,
            State::Signalled(_) => Some(now),
            State::Running if task.written < self.goal(task).min(task.read + PIPE_BYTES) => {
                Some(now)
            }
            State::Running if task.bursts > 0 && task.pmi.has_requests() => Some(now),
            State::Running if task.bursts < BURSTS => Some(self.next_burst(task)),
            State::Running => self.is_done(task).then_some(now),
        };
        let is_due = self.is_swept()
            || self
                .input
                .front()
                .is_some_and(|&end| self.has_taken(end) != Some(false));
        self.tasks
            .iter()
            .filter_map(next)
            .chain(is_due.then_some(now))
            .min()
    }

    pub fn advance(&mut self, now: Time, progress: &mut Progress) {
        for index in 0..self.tasks.len() {
            self.run(now, index, progress);
            let task = &mut self.tasks[index];
            if task.read < task.written && !self.is_paused {
                let range = task.read..task.written.min(task.read + MAX_READ_BYTES as u64);
                task.read = range.end;
                progress.inputs.push(Input::Read(
                    self.attempt,
                    task.id.rank,
                    task.id.channel(),
                    task.id.text(range),
                ));
            }
        }
        while let Some(&end) = self.input.front() {
            progress.inputs.push(match self.has_taken(end) {
                Some(false) => break,
                Some(true) => Input::InputWritten(self.attempt),
                None => Input::InputBroken(self.attempt),
            });
            self.input.pop_front();
        }
        if self.is_swept() {
            self.is_sweeping = false;
            progress
                .inputs
                .push(Input::Swept(self.attempt, Usage::default()));
        }
    }

    fn run(&mut self, now: Time, index: usize, progress: &mut Progress) {
        while self.tasks[index].bursts < BURSTS && self.next_burst(&self.tasks[index]) <= now {
            self.tasks[index].bursts += 1;
        }
        let task = &self.tasks[index];
        let id = task.id;
        let exit = match task.state {
            State::Ended => return,
            _ if self.program.is_missing => {
                self.tasks[index].state = State::Ended;
                return progress.inputs.push(Input::SpawnFailed(
                    self.attempt,
                    id.rank,
                    SpawnError::NotFound,
                ));
            }
            State::Signalled(signal) => Exit::Signal(signal),
            State::Running => {
                self.tasks[index].written = self.goal(task).min(task.read + PIPE_BYTES);
                let task = &mut self.tasks[index];
                if task.bursts > 0 {
                    let request = |bytes| Input::Pmi(self.attempt, id.rank, bytes);
                    progress
                        .inputs
                        .extend(task.pmi.take_requests().map(request));
                }
                if !self.is_done(&self.tasks[index]) {
                    return;
                }
                Exit::Code(if id.rank == 0 { self.program.status } else { 0 })
            }
        };
        self.tasks[index].state = State::Ended;
        progress
            .inputs
            .push(Input::Exited(self.attempt, id.rank, exit));
        progress
            .ended
            .push((self.owner, id, exit, self.tasks[index].written));
    }

    fn copies(&self, task: &Task) -> bool {
        self.program.copies_input && task.id.rank == 0
    }

    /// How much the task would have written by now, if its pipe had room.
    fn goal(&self, task: &Task) -> u64 {
        if self.copies(task) {
            self.input_bytes
        } else {
            self.program.share_bytes(task.bursts, BURSTS)
        }
    }

    fn next_burst(&self, task: &Task) -> Time {
        task.start + self.program.duration * task.bursts / (BURSTS - 1)
    }

    fn is_done(&self, task: &Task) -> bool {
        task.bursts == BURSTS
            && task.pmi.is_finished()
            && task.written == self.goal(task)
            && (self.input_has_ended || !self.copies(task))
    }

    /// Whether rank 0 has taken the input up to `end`, or `None` if it never will.
    fn has_taken(&self, end: u64) -> Option<bool> {
        let task = self.tasks.first().filter(|task| self.copies(task))?;
        (task.written >= end || task.state != State::Ended).then_some(task.written >= end)
    }

    fn is_swept(&self) -> bool {
        self.is_sweeping
            && !self.is_paused
            && self.tasks.iter().all(|task| task.read == task.written)
    }
}
