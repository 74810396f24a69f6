//! Turns a [`Spawn`] into running tasks, a few at a time.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use banyan_api::stream::OutputChannel;
use banyan_keeper::io::{Input, Spawn, SpawnError, StdinSource, Task};
use banyan_pmi::pmix::{FromHost, StartResult};
use banyan_sched::{AttemptId, Mpi};
use bstr::BString;
use nix::unistd::Pid;

use super::{Attempts, CleanupPhase, PendingTasks};
use crate::keeper::child::PMI_FD;
use crate::keeper::pipes::PipeReader;
use crate::keeper::pmix::Pmix;
use crate::keeper::process_tracker::{ChildKind, TRACKING_VARIABLE};
use crate::keeper::program::{Confinement, Program};
use crate::keeper::stdin::StdinWriter;
use crate::keeper::{mpirun, pmi, subinstance, syscalls};
use crate::process::OWN_BINARY;

/// How many tasks of one attempt are started before the keeper does other work.
const SPAWN_BATCH_SIZE: usize = 4;

impl Attempts {
    pub fn spawn(&mut self, mut spawn: Spawn) {
        let id = spawn.attempt;
        let prepared = self.prepare(&mut spawn);
        self.start_sampling(id);
        match prepared {
            Ok(pending) if spawn.mpi == Mpi::Pmix => {
                self.attempts.entry(id).or_default().awaiting_pmix_host = Some(pending);
                self.start_pmix_host(id);
            }
            Ok(pending) => self.spawn_queue.push_back(pending),
            Err(error) => self.fail_all(id, spawn.tasks, &error),
        }
    }

    /// Sets up what the tasks share: cgroup, directories, PMIx and standard input. It takes the tasks out of
    /// `spawn` only if it succeeds.
    fn prepare(&mut self, spawn: &mut Spawn) -> Result<PendingTasks, SpawnError> {
        let (id, has_pmi) = (spawn.attempt, spawn.mpi.has_pmi());
        let is_unbuffered = spawn.is_unbuffered;
        let (tracking_id, rlimit_tag) = self.tracker.add_attempt(id);
        let variable = (TRACKING_VARIABLE.into(), tracking_id.as_str().into());
        spawn.environment.push(variable);
        let attempt = self.attempts.entry(id).or_default();
        let cgroups = self.cgroups.as_ref();
        let cgroup = cgroups.map(|cgroups| cgroups.create(&tracking_id, &spawn.cgroup_limits));
        attempt.confinement = Confinement {
            user: spawn.user.clone(),
            cgroup: cgroup.transpose().map_err(to_spawn_error)?.map(Arc::new),
        };
        let directory = match spawn.is_launcher {
            true => mpirun::prepare(spawn, &tracking_id).map(Some),
            false => subinstance::prepare(self.keeper, spawn),
        };
        attempt.directory = directory.map_err(to_spawn_error)?;
        if spawn.mpi.has_pmix() {
            let pmix = Pmix::offer(spawn, &tracking_id, self.sender.clone());
            attempt.pmix = Some(pmix.map_err(|error| SpawnError::Pmix(error.to_string()))?);
        }
        spawn.environment.extend(has_pmi.then(pmi_variable));
        let program = Program::new(spawn, self.inherited, rlimit_tag)
            .map_err(to_spawn_error)?
            .confined(&attempt.confinement);
        attempt.stdin = StdinWriter::open(spawn, &self.sender).map_err(to_spawn_error)?;
        Ok(PendingTasks {
            attempt: id,
            program: Arc::new(program),
            tasks: std::mem::take(&mut spawn.tasks).into(),
            has_pmi,
            is_unbuffered,
            signals: Vec::new(),
        })
    }

    pub fn start_helper(&mut self, mut spawn: Spawn) {
        let id = spawn.attempt;
        let (Some(attempt), Some((tracking_id, rlimit_tag))) =
            (self.attempts.get(&id), self.tracker.tags_of(id))
        else {
            return;
        };
        spawn.command.insert(0, OWN_BINARY.into());
        spawn.environment.extend([
            (TRACKING_VARIABLE.into(), tracking_id.into()),
            pmi_variable(),
        ]);
        match Program::new(&spawn, self.inherited, rlimit_tag) {
            Ok(program) => {
                self.spawn_queue.push_front(PendingTasks {
                    attempt: id,
                    program: Arc::new(program.confined(&attempt.confinement)),
                    tasks: spawn.tasks.into(),
                    has_pmi: true,
                    is_unbuffered: spawn.is_unbuffered,
                    signals: Vec::new(),
                });
                self.start_next_batch();
            }
            Err(error) => self.fail_all(id, spawn.tasks, &to_spawn_error(error)),
        }
    }

    fn fail_all(&mut self, id: AttemptId, tasks: Vec<Task>, error: &SpawnError) {
        let failed = |task: &Task| Input::SpawnFailed(id, task.rank, error.clone());
        self.ready.extend(tasks.iter().map(failed));
    }

    pub(super) fn start_pmix_host(&mut self, id: AttemptId) {
        let attempt = self.attempts.get_mut(&id);
        let Some(attempt) = attempt.filter(|attempt| attempt.phase == CleanupPhase::Running) else {
            return;
        };
        let Some(pmix) = &mut attempt.pmix else {
            return;
        };
        match pmix.start_host(&mut self.spawner, &attempt.confinement) {
            Ok(host) => self.tracker.add_child(host, ChildKind::PmixHost(id)),
            Err(error) => {
                self.handle_pmix_host_started(id, Err(format!("no PMIx host starts: {error}")))
            }
        }
    }

    pub(super) fn handle_pmix_host_started(&mut self, id: AttemptId, started: StartResult) {
        let Some(attempt) = self.attempts.get_mut(&id) else {
            return;
        };
        match (started, attempt.awaiting_pmix_host.take()) {
            (Ok(()), waiting_tasks) => self.spawn_queue.extend(waiting_tasks),
            (Err(reason), Some(waiting_tasks)) => {
                self.fail_all(id, waiting_tasks.tasks.into(), &SpawnError::Pmix(reason));
            }
            (Err(reason), None) => self
                .ready
                .push_back(Input::Pmix(id, FromHost::Failed(reason))),
        }
    }

    pub(super) fn start_next_batch(&mut self) {
        let Some(mut pending) = self.spawn_queue.pop_front() else {
            return;
        };
        for _ in 0..SPAWN_BATCH_SIZE {
            let Some(task) = pending.tasks.pop_front() else {
                return;
            };
            match self.start_task(&pending, &task) {
                Ok(pid) => {
                    self.tracker.add_task(pending.attempt, task.rank, pid);
                    for &signal in &pending.signals {
                        syscalls::kill(pid, signal);
                    }
                }
                Err(error) => self.fail_all(pending.attempt, vec![task], &to_spawn_error(error)),
            }
        }
        self.spawn_queue.push_back(pending);
    }

    fn start_task(&mut self, pending: &PendingTasks, task: &Task) -> io::Result<Pid> {
        let attempt = self.attempts.entry(pending.attempt).or_default();
        let input = attempt.stdin.take_task_end(task.rank);
        let pipe_reader = |channel| PipeReader {
            attempt: pending.attempt,
            rank: task.rank,
            channel,
            read_mode: attempt.read_mode.subscribe(),
            events: self.sender.clone(),
        };
        let (stdout, stderr) = match (&task.stdin, &input) {
            (StdinSource::Terminal(_), Some(terminal)) => {
                pipe_reader(OutputChannel::Stdout).attach(attempt.stdin.terminal_output()?);
                attempt.open_pipes += 1;
                (terminal.try_clone()?, terminal.try_clone()?)
            }
            _ => {
                let mut open = |channel| {
                    let is_terminal = pending.is_unbuffered && channel == OutputChannel::Stdout;
                    pipe_reader(channel)
                        .open(&attempt.confinement.user, is_terminal)
                        .inspect(|_| attempt.open_pipes += 1)
                };
                (open(OutputChannel::Stdout)?, open(OutputChannel::Stderr)?)
            }
        };
        let streams =
            [input.as_ref(), Some(&stdout), Some(&stderr)].map(|stream| stream.map(AsFd::as_fd));
        let mut pmi = None;
        if pending.has_pmi {
            let (keeper_end, task_end) =
                pmi::Socket::open(pending.attempt, task.rank, self.sender.clone())?;
            attempt.pmi.insert(task.rank, keeper_end);
            pmi = Some(task_end);
        }
        let pmi = pmi.as_ref().map(AsFd::as_fd);
        self.spawner
            .start(&pending.program, Some(task), streams, pmi)
    }
}

fn pmi_variable() -> (BString, BString) {
    ("PMI_FD".into(), PMI_FD.to_string().into())
}

fn to_spawn_error(error: io::Error) -> SpawnError {
    SpawnError::Other(error.to_string())
}
