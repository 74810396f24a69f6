//! The processes, pipes and files of all attempts: the keeper's outputs, and the inputs they cause.

mod blocking;
mod ending;
mod starting;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use banyan_pmi::pmix::{Started, ToHost};
use banyan_sched::{AttemptId, KeeperId, LaunchId, Usage, Window};
use bstr::BString;
use bytes::Bytes;
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};

use self::blocking::Writing;
use super::cgroups::{Cgroup, Cgroups};
use super::directory::Directory;
use super::file_threads::{FileThreads, Life, Straggler};
use super::hooks::Hooks;
use super::lineage::{Lineage, SIGKILL};
use super::pipes::Flow;
use super::pmix::Pmix;
use super::program::{Confinement, Program};
use super::spawn::Spawner;
use super::stdin::Stdin;
use super::{pmi, syscalls};
use crate::driver::Error;
use crate::driver::process::{Inheritance, sleep_until};
use crate::keeper::io::{Hook, Input, Task};
use crate::nest::Instruction;

/// Past this many unhandled reports, pipes take turns. So many reads may also follow a pause.
const MAX_UNREAD_REPORTS: usize = 8;
/// From the tasks that serve pipes and files.
pub enum Report {
    Input(AttemptId, Input),
    /// From a hook, or the check of a directory.
    Stay(Input),
    PipeClosed(AttemptId),
    /// The attempt's directories are gone, or have been waited for long enough.
    Removed(AttemptId),
    /// Something has connected to the attempt's PMIx port, and there is no host yet.
    PmixWanted(AttemptId),
    PmixStarted(AttemptId, Started),
}

pub struct Attempts {
    keeper: KeeperId,
    attempts: BTreeMap<AttemptId, Attempt>,
    /// Attempts with tasks yet to start, which take turns.
    launches: VecDeque<Launch>,
    hooks: Hooks,
    threads: FileThreads,
    /// The checks of directories that are under way, by uid and path.
    checks: Vec<((u32, BString), Straggler)>,
    /// Tasks that count as ended, and have yet to be reaped.
    given_up: BTreeMap<Pid, (Life, Option<Arc<Cgroup>>)>,
    lineage: Lineage,
    cgroups: Option<Cgroups>,
    spawner: Spawner,
    inheritance: Inheritance,
    child_ended: Signal,
    sweep_at: Option<Instant>,
    ready: VecDeque<Input>,
    sender: mpsc::Sender<Report>,
    reports: mpsc::Receiver<Report>,
}

#[derive(Default)]
struct Attempt {
    phase: Phase,
    confinement: Confinement,
    flow: watch::Sender<Flow>,
    open_pipes: usize,
    stdin: Stdin,
    /// Of the processes that have been reaped.
    usage: Usage,
    writing: Option<Writing>,
    /// Whether a thread is removing its directories.
    is_removing: bool,
    /// By rank.
    pmi: BTreeMap<u32, pmi::Socket>,
    pmix: Option<Pmix>,
    nest: Option<Directory>,
    /// The tasks, while they wait for the PMIx host.
    held: Option<Launch>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    Killing {
        since: Instant,
    },
    Draining,
    Swept,
}

struct Launch {
    attempt: AttemptId,
    program: Arc<Program>,
    tasks: VecDeque<Task>,
    has_pmi: bool,
    /// What the attempt was sent while these tasks waited.
    signals: Vec<u8>,
}

impl Attempts {
    /// Makes this process the reaper of all its descendants.
    pub fn new(keeper: KeeperId, cgroups: Option<Cgroups>) -> Result<Self, Error> {
        nix::sys::prctl::set_child_subreaper(true).map_err(Error::system("become a subreaper"))?;
        let (sender, reports) = mpsc::channel(MAX_UNREAD_REPORTS);
        Ok(Self {
            keeper,
            attempts: BTreeMap::new(),
            launches: VecDeque::new(),
            hooks: Hooks::new(sender.clone()),
            threads: FileThreads::new().map_err(Error::system("make a pipe"))?,
            checks: Vec::new(),
            given_up: BTreeMap::new(),
            lineage: Lineage::new(keeper),
            cgroups,
            spawner: Spawner::new().map_err(Error::system("prepare to start tasks"))?,
            // Output files are created under each job's own mask.
            inheritance: Inheritance::set_aside(Mode::empty())?,
            child_ended: signal(SignalKind::child()).map_err(Error::system("handle signals"))?,
            sweep_at: None,
            ready: VecDeque::new(),
            sender,
            reports,
        })
    }

    /// Does the work that is due until there is an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        loop {
            if let Some(input) = self.ready.pop_front() {
                return input;
            }
            tokio::select! {
                Some(report) = self.reports.recv() => self.digest(report),
                report = self.threads.next() => self.digest(report),
                _ = self.child_ended.recv() => self.reap(),
                () = sleep_until(self.sweep_at) => self.continue_sweeps(),
                () = tokio::task::yield_now(), if !self.launches.is_empty() => self.start_some(),
            }
        }
    }

    /// An input, if one is ready.
    pub fn try_next(&mut self) -> Option<Input> {
        while self.ready.is_empty() {
            let report = (self.threads.try_next()).or_else(|| self.reports.try_recv().ok())?;
            self.digest(report);
        }
        self.ready.pop_front()
    }

    fn digest(&mut self, report: Report) {
        match report {
            Report::Input(id, input) if self.attempts.contains_key(&id) => {
                self.ready.push_back(input)
            }
            Report::Input(..) => {}
            Report::Stay(input) => self.ready.push_back(input),
            Report::PipeClosed(id) => {
                if let Some(attempt) = self.attempts.get_mut(&id) {
                    attempt.open_pipes -= 1;
                    self.ready.extend(attempt.finish_sweep(id));
                }
            }
            Report::Removed(id) => {
                if let Some(attempt) = self.attempts.get_mut(&id) {
                    attempt.is_removing = false;
                    self.ready.extend(attempt.finish_sweep(id));
                }
            }
            Report::PmixWanted(id) => self.start_host(id),
            Report::PmixStarted(id, started) => self.host_started(id, started),
        }
    }

    pub fn run_hook(&mut self, id: LaunchId, hook: &Hook) {
        match self
            .hooks
            .start(id, hook, &mut self.spawner, self.inheritance)
        {
            Ok(pid) => self.lineage.add_hook(pid),
            Err(error) => {
                let result = Err(format!("cannot be run: {error}"));
                self.ready
                    .push_back(Input::HookEnded(id, hook.kind, result));
            }
        }
    }

    pub fn kill_hook(&self, id: LaunchId) {
        self.hooks.kill(id);
    }

    pub fn tell_host(&self, id: AttemptId, message: ToHost) {
        if let Some(pmix) = self.attempts.get(&id).and_then(|it| it.pmix.as_ref()) {
            pmix.send(message);
        }
    }

    pub fn write_pmi(&self, id: AttemptId, rank: u32, bytes: Bytes) {
        if let Some(socket) = self.attempts.get(&id).and_then(|it| it.pmi.get(&rank)) {
            socket.send(bytes);
        }
    }

    pub fn signal(&mut self, id: AttemptId, signal: u8) {
        self.lineage.signal(id, signal);
        if signal == SIGKILL {
            self.give_up_unstarted(id);
        }
        // Tasks that wait for a host start without it, as only then can the signal end them.
        let held = self.attempts.get_mut(&id).and_then(|it| it.held.take());
        self.launches.extend(held);
        if let Some(launch) = self.launches.iter_mut().find(|launch| launch.attempt == id) {
            launch.signals.retain(|&earlier| earlier != signal);
            launch.signals.push(signal);
        }
    }

    pub fn signal_tasks(&self, id: AttemptId, signal: u8) {
        (self.lineage.tasks_of(id)).for_each(|task| syscalls::queue_signal(task, signal, 0));
    }

    pub fn instruct(&mut self, id: AttemptId, instruction: Instruction) {
        let (signal, value) = (
            libc::SIGRTMIN() as u8,
            u16::from_be_bytes(instruction.to_bytes()),
        );
        let task = self.lineage.tasks_of(id).next();
        let is_signal = matches!(
            instruction,
            Instruction::SignalJobs(_) | Instruction::SignalCommand(_)
        );
        match task {
            Some(task) => syscalls::queue_signal(task, signal, value),
            None if is_signal => {}
            // It has yet to start, and so has nothing below it to spare.
            None if self.launches.iter().any(|it| it.attempt == id) => self.signal(id, SIGKILL),
            None => {}
        }
    }

    pub fn pause_reading(&mut self, id: AttemptId, paused: bool) {
        self.attempts
            .entry(id)
            .or_default()
            .flow
            .send_modify(|flow| flow.paused = paused);
    }

    pub fn write_input(&mut self, id: AttemptId, bytes: Bytes) {
        if !self
            .attempts
            .get(&id)
            .is_some_and(|it| it.stdin.write(bytes))
        {
            self.ready.push_back(Input::InputBroken(id));
        }
    }

    pub fn close_input(&mut self, id: AttemptId) {
        if let Some(attempt) = self.attempts.get_mut(&id) {
            attempt.stdin.close();
        }
    }

    pub fn resize(&self, id: AttemptId, window: Window) {
        if let Some(attempt) = self.attempts.get(&id) {
            attempt.stdin.resize(window);
        }
    }

    pub fn release(&mut self, id: AttemptId) {
        self.attempts.remove(&id);
        self.launches.retain(|launch| launch.attempt != id);
        self.lineage.forget(id);
    }
}

impl Attempt {
    fn finish_sweep(&mut self, id: AttemptId) -> Option<Input> {
        (self.phase == Phase::Draining && self.open_pipes == 0 && !self.is_removing).then(|| {
            self.phase = Phase::Swept;
            Input::Swept(id, self.usage)
        })
    }
}
