//! The processes, pipes and files of all attempts. This module carries out each `Output` of the keeper's
//! logic, and produces the `Input` values that follow from it.

mod blocking;
mod ending;
mod hooks;
mod starting;
mod usage;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use banyan_keeper::io::{Input, Task};
use banyan_pmi::pmix::{StartResult, ToHost};
use banyan_protocol::subinstance::ControlMessage;
use banyan_sched::{AttemptId, KeeperId, LaunchId, Usage, WindowSize};
use bstr::BString;
use bytes::Bytes;
use nix::sys::stat::Mode;
use nix::unistd::Pid;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};

use self::blocking::WriterThread;
use self::hooks::HookEnd;
use super::cgroups::{Cgroup, Cgroups};
use super::file_threads::{FileThreads, Straggler, StragglerGuard};
use super::pipes::ReadMode;
use super::pmix::Pmix;
use super::process_tracker::{ProcessTracker, SIGKILL};
use super::program::{Confinement, Program};
use super::spawn::Spawner;
use super::stdin::StdinWriter;
use super::temp_dirs::JobTempDir;
use super::{mpirun, pmi, procfs, syscalls};
use crate::Error;
use crate::process::{InheritedSettings, sleep_until};

/// While this many events are unhandled, the readers of pipes wait in a queue. This is also the most reads
/// that can still arrive after reading is paused.
const MAX_UNREAD_EVENTS: usize = 8;

/// An event from one of the tokio tasks or threads that serve pipes and files.
pub enum IoEvent {
    /// An input for the keeper. It is dropped if the attempt has been freed.
    Input(AttemptId, Input),
    /// The end of a hook or of a directory check. These belong to a launch's node allocation, not to an
    /// attempt.
    NodeAllocation(Input),
    PipeClosed(AttemptId),
    /// The attempt's directories are gone, or have been waited for long enough.
    DirectoriesRemoved(AttemptId),
    /// Something has connected to the attempt's PMIx port, and its PMIx host has not been started.
    PmixWanted(AttemptId),
    PmixStarted(AttemptId, StartResult),
}

/// Owns all of the keeper's child processes and their I/O. There is a method for each kind of `Output`, and
/// none of them blocks. The results come from [`Self::next`].
pub struct Attempts {
    keeper: KeeperId,
    attempts: BTreeMap<AttemptId, AttemptIo>,
    /// The attempts that have tasks yet to start. They are served round-robin.
    spawn_queue: VecDeque<PendingTasks>,
    /// The hooks that have not been reaped, each with its launch and the channel that reports how it ended.
    hooks: BTreeMap<Pid, (LaunchId, oneshot::Sender<HookEnd>)>,
    threads: FileThreads,
    /// The directory checks that are under way, each with its uid and path.
    directory_checks: Vec<((u32, BString), Straggler)>,
    /// Killed tasks that count as ended but have yet to be reaped, each with what must be kept until then.
    given_up: BTreeMap<Pid, (StragglerGuard, Option<Arc<Cgroup>>)>,
    tracker: ProcessTracker,
    cgroups: Option<Cgroups>,
    spawner: Spawner,
    inherited: InheritedSettings,
    child_ended: Signal,
    cleanup_at: Option<Instant>,
    sampler: usage::SampleTimer,
    /// Inputs that wait to be given to the keeper.
    ready: VecDeque<Input>,
    sender: mpsc::Sender<IoEvent>,
    events: mpsc::Receiver<IoEvent>,
}

/// What the driver holds for one attempt.
#[derive(Default)]
struct AttemptIo {
    phase: CleanupPhase,
    confinement: Confinement,
    read_mode: watch::Sender<ReadMode>,
    open_pipes: usize,
    stdin: StdinWriter,
    /// The CPU time of the processes that have been reaped, and the highest memory that has been seen.
    usage: Usage,
    /// When the tasks were started, if their memory has to be sampled.
    sampled_since: Option<Instant>,
    writer: Option<WriterThread>,
    /// Whether a thread is removing the attempt's temporary directories.
    is_removing_directories: bool,
    /// The PMI socket of each task, by rank.
    pmi: BTreeMap<u32, pmi::Socket>,
    pmix: Option<Pmix>,
    /// The directory of a subinstance, or of the daemons of an `mpirun`.
    directory: Option<JobTempDir>,
    /// The tasks, while they wait for the PMIx host.
    awaiting_pmix_host: Option<PendingTasks>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum CleanupPhase {
    #[default]
    Running,
    Killing {
        since: Instant,
    },
    EmptyingPipes,
    Done,
}

/// The tasks of an attempt that have yet to be started.
struct PendingTasks {
    attempt: AttemptId,
    program: Arc<Program>,
    tasks: VecDeque<Task>,
    has_pmi: bool,
    is_unbuffered: bool,
    /// The signals sent to the attempt while these tasks waited. Each task gets them as it starts.
    signals: Vec<u8>,
}

impl Attempts {
    /// Makes this process the reaper of all its descendants.
    pub fn new(keeper: KeeperId, cgroups: Option<Cgroups>) -> Result<Self, Error> {
        nix::sys::prctl::set_child_subreaper(true).map_err(Error::system("become a subreaper"))?;
        let (sender, events) = mpsc::channel(MAX_UNREAD_EVENTS);
        Ok(Self {
            keeper,
            attempts: BTreeMap::new(),
            spawn_queue: VecDeque::new(),
            hooks: BTreeMap::new(),
            threads: FileThreads::new().map_err(Error::system("make a pipe"))?,
            directory_checks: Vec::new(),
            given_up: BTreeMap::new(),
            tracker: ProcessTracker::new(keeper),
            cgroups,
            spawner: Spawner::new().map_err(Error::system("prepare to start tasks"))?,
            // Output files are created under each job's own umask, so the keeper's is empty.
            inherited: InheritedSettings::save_and_override(Mode::empty())?,
            child_ended: signal(SignalKind::child()).map_err(Error::system("handle signals"))?,
            cleanup_at: None,
            sampler: usage::SampleTimer::default(),
            ready: VecDeque::new(),
            sender,
            events,
        })
    }

    /// Does the work that is due until there is an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        loop {
            if let Some(input) = self.ready.pop_front() {
                return input;
            }
            tokio::select! {
                Some(event) = self.events.recv() => self.handle_event(event),
                event = self.threads.next() => self.handle_event(event),
                _ = self.child_ended.recv() => self.reap(),
                () = sleep_until(self.cleanup_at) => self.continue_cleanups(),
                () = sleep_until(self.sampler.due_at) => self.sample_memory(),
                () = tokio::task::yield_now(), if !self.spawn_queue.is_empty() => self.start_next_batch(),
            }
        }
    }

    /// An input, if one is ready.
    pub fn try_next(&mut self) -> Option<Input> {
        while self.ready.is_empty() {
            let event = (self.threads.try_next()).or_else(|| self.events.try_recv().ok())?;
            self.handle_event(event);
        }
        self.ready.pop_front()
    }

    fn handle_event(&mut self, event: IoEvent) {
        match event {
            IoEvent::Input(id, input) if self.attempts.contains_key(&id) => {
                self.ready.push_back(input)
            }
            IoEvent::Input(..) => {}
            IoEvent::NodeAllocation(input) => self.ready.push_back(input),
            IoEvent::PipeClosed(id) => {
                if let Some(attempt) = self.attempts.get_mut(&id) {
                    attempt.open_pipes -= 1;
                    self.ready.extend(attempt.finish_cleanup(id));
                }
            }
            IoEvent::DirectoriesRemoved(id) => {
                if let Some(attempt) = self.attempts.get_mut(&id) {
                    attempt.is_removing_directories = false;
                    self.ready.extend(attempt.finish_cleanup(id));
                }
            }
            IoEvent::PmixWanted(id) => self.start_pmix_host(id),
            IoEvent::PmixStarted(id, started) => self.handle_pmix_host_started(id, started),
        }
    }

    pub fn send_to_pmix_host(&mut self, id: AttemptId, message: ToHost) {
        if let Some(pmix) = self.attempts.get_mut(&id).and_then(|io| io.pmix.as_mut()) {
            pmix.send(message);
        }
    }

    pub fn write_pmi(&self, id: AttemptId, rank: u32, bytes: Bytes) {
        if let Some(socket) = self.attempts.get(&id).and_then(|io| io.pmi.get(&rank)) {
            socket.send(bytes);
        }
    }

    pub fn signal(&mut self, id: AttemptId, signal: u8) {
        self.tracker.signal(id, signal);
        if signal == SIGKILL {
            self.give_up_unstarted(id);
        }
        self.signal_at_start(id, signal);
    }

    /// Signals the tasks, but not the processes that they have started.
    pub fn signal_tasks(&mut self, id: AttemptId, signal: u8) {
        for (task, _) in self.tracker.tasks_of(id) {
            syscalls::queue_signal(task, signal, 0);
        }
        self.signal_at_start(id, signal);
    }

    /// Signals the processes that the daemons of an `mpirun` have started.
    pub fn signal_ranks(&self, id: AttemptId, signal: u8) {
        let processes = procfs::trees(self.tracker.roots().remove(&id).unwrap_or_default());
        let ranks = processes
            .into_iter()
            .filter(|&process| !mpirun::is_daemon(process));
        ranks.for_each(|process| syscalls::kill(process, signal));
    }

    pub fn freeze(&self, id: AttemptId, is_frozen: bool) {
        if let Some(cgroup) = self
            .attempts
            .get(&id)
            .and_then(|io| io.confinement.cgroup.as_ref())
        {
            cgroup.freeze(is_frozen);
        }
    }

    /// Remembers the signal for the tasks that have yet to start, so that each gets it as it starts.
    fn signal_at_start(&mut self, id: AttemptId, signal: u8) {
        // Tasks that wait for a PMIx host now start without it, as only a process can receive the signal.
        if let Some(attempt) = self.attempts.get_mut(&id) {
            self.spawn_queue.extend(attempt.awaiting_pmix_host.take());
        }
        let mut queue = self.spawn_queue.iter_mut();
        if let Some(pending) = queue.find(|pending| pending.attempt == id) {
            pending.signals.retain(|&earlier| earlier != signal);
            pending.signals.push(signal);
        }
    }

    pub fn instruct_subinstance(&mut self, id: AttemptId, message: ControlMessage) {
        let signal = libc::SIGRTMIN() as u8;
        let value = u16::from_be_bytes(message.to_bytes());
        let task = self.tracker.tasks_of(id).next();
        if let Some((task, _)) = task {
            syscalls::queue_signal(task, signal, value);
        } else if matches!(message, ControlMessage::Stop | ControlMessage::Quit)
            && self.spawn_queue.iter().any(|pending| pending.attempt == id)
        {
            // The task has yet to start, so the subinstance has no jobs to stop gently. Just kill it.
            self.signal(id, SIGKILL);
        }
    }

    pub fn read_clock(&mut self, id: AttemptId) {
        let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
        let time = now.strftime("%FT%T").to_string();
        self.ready.push_back(Input::LocalTime(id, time));
    }

    pub fn pause_reading(&mut self, id: AttemptId, paused: bool) {
        let attempt = self.attempts.entry(id).or_default();
        attempt.read_mode.send_modify(|mode| mode.paused = paused);
    }

    pub fn write_stdin(&mut self, id: AttemptId, bytes: Bytes) {
        let attempt = self.attempts.get(&id);
        if !attempt.is_some_and(|attempt| attempt.stdin.write(bytes)) {
            self.ready.push_back(Input::StdinBroken(id));
        }
    }

    pub fn close_stdin(&mut self, id: AttemptId) {
        if let Some(attempt) = self.attempts.get_mut(&id) {
            attempt.stdin.close();
        }
    }

    pub fn resize_terminal(&self, id: AttemptId, window: WindowSize) {
        if let Some(attempt) = self.attempts.get(&id) {
            attempt.stdin.resize(window);
        }
    }

    pub fn free(&mut self, id: AttemptId) {
        self.attempts.remove(&id);
        self.spawn_queue.retain(|pending| pending.attempt != id);
        self.tracker.forget(id);
    }
}

impl AttemptIo {
    /// Reports the cleanup as done, once the pipes are closed and the directories are removed.
    fn finish_cleanup(&mut self, id: AttemptId) -> Option<Input> {
        let is_pending = self.open_pipes > 0 || self.is_removing_directories;
        if self.phase != CleanupPhase::EmptyingPipes || is_pending {
            return None;
        }
        self.phase = CleanupPhase::Done;
        Some(Input::CleanedUp(id, self.usage))
    }
}
