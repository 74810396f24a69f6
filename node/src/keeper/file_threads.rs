//! Threads for work in users' file systems, any of which may hang for ever.
//!
//! No job waits for another job's thread. Each thread has its own table of descriptors. Otherwise a new task
//! would inherit the thread's files and close them, and a close can block on NFS or FUSE. As a result, a
//! thread must not use the async runtime: waking the runtime takes a descriptor that is not in the thread's
//! table.
//!
//! A thread or process that no job waits for any more is a [`Straggler`]. A user who has too many
//! stragglers gets no further thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use banyan_sched::User;
use nix::sys::signal::SigSet;
use tokio::net::unix::pipe;

use super::attempts::IoEvent;
use super::syscalls;

/// A straggler counts as hung once this much time has passed since it was abandoned.
const HUNG_AFTER: Duration = Duration::from_secs(5);
/// The limits for one user: on hung stragglers, and on all stragglers.
const MAX_HUNG: usize = 32;
const MAX_STRAGGLERS: usize = 1024;

/// When a thread or process was abandoned, if it has been. This value is dropped when the thread or process
/// ends.
type AbandonedAt = OnceLock<Instant>;

/// A handle on a thread or process. From `abandon` until its end, the thread or process counts toward its
/// user's limits on stragglers.
#[derive(Clone)]
pub struct Straggler(Weak<AbandonedAt>);

/// Held for as long as the thread or process exists. Dropping it marks the [`Straggler`] as ended.
pub struct StragglerGuard(Arc<AbandonedAt>);

/// A file thread's means of reporting to the keeper, and of learning that it has been abandoned.
pub struct FileThread {
    guard: StragglerGuard,
    events: mpsc::Sender<IoEvent>,
    wakeup_pipe: BorrowedFd<'static>,
}

/// Starts file threads, collects their events, and counts each user's stragglers.
pub struct FileThreads {
    /// The tracked threads and processes, each with its user's uid.
    stragglers: Vec<(u32, Straggler)>,
    sender: mpsc::Sender<IoEvent>,
    /// Needs no bound, as a thread sends one event for each piece of work.
    events: mpsc::Receiver<IoEvent>,
    /// A pipe that gets a byte after each event, to wake the event loop.
    wakeup_pipe: (pipe::Receiver, BorrowedFd<'static>),
}

impl Straggler {
    pub fn abandon(&self) {
        if let Some(abandoned_at) = self.0.upgrade() {
            let _ = abandoned_at.set(Instant::now());
        }
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }

    pub fn is_hung(&self) -> bool {
        self.time_since_abandoned()
            .is_some_and(|age| age >= HUNG_AFTER)
    }

    fn time_since_abandoned(&self) -> Option<Duration> {
        Some(self.0.upgrade()?.get()?.elapsed())
    }
}

impl FileThread {
    pub fn is_awaited(&self) -> bool {
        self.guard.0.get().is_none()
    }

    pub fn report(&self, io_event: IoEvent) {
        let _ = self.events.send(io_event);
        // If the pipe is full, a wakeup is pending already.
        let _ = nix::unistd::write(self.wakeup_pipe, &[0]);
    }
}

impl FileThreads {
    pub fn new() -> io::Result<Self> {
        let ((writer, reader), (sender, events)) = (pipe::pipe()?, mpsc::channel());
        // The write end is never closed, as a thread may be starting when the keeper ends.
        let writer: &'static OwnedFd = Box::leak(Box::new(writer.into_nonblocking_fd()?));
        Ok(Self {
            stragglers: Vec::new(),
            sender,
            events,
            wakeup_pipe: (reader, writer.as_fd()),
        })
    }

    /// Fails if the user has too many stragglers to start another thread.
    pub fn check_user_limit(&mut self, user: &User) -> io::Result<()> {
        let of_user = self.stragglers.iter().filter(|(uid, _)| *uid == user.uid);
        let ages =
            Vec::from_iter(of_user.filter_map(|(_, straggler)| straggler.time_since_abandoned()));
        let hung = ages.iter().filter(|&&age| age >= HUNG_AFTER).count();
        if hung < MAX_HUNG && ages.len() < MAX_STRAGGLERS {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "{} file operations of earlier jobs of {} still hang on this node",
            ages.len(),
            user.name
        )))
    }

    /// Runs `work` on a new thread. `work` must capture no descriptor, as the thread has a table of its own.
    pub fn start(
        &mut self,
        user: &User,
        work: impl FnOnce(&FileThread) + Send + 'static,
    ) -> io::Result<Straggler> {
        let (guard, straggler) = self.track(user);
        let thread = FileThread {
            guard,
            events: self.sender.clone(),
            wakeup_pipe: self.wakeup_pipe.1,
        };
        std::thread::Builder::new().spawn(move || {
            // Block all signals first, as the runtime's signal handlers write to a descriptor that this
            // thread is about to lose.
            if SigSet::all().thread_set_mask().is_ok() {
                syscalls::unshare_descriptors(thread.wakeup_pipe);
            }
            work(&thread)
        })?;
        Ok(straggler)
    }

    /// Starts tracking a thread, or a process that may hang in the same way.
    pub fn track(&mut self, user: &User) -> (StragglerGuard, Straggler) {
        let guard = StragglerGuard(Arc::default());
        let straggler = Straggler(Arc::downgrade(&guard.0));
        self.stragglers.retain(|(_, other)| !other.has_ended());
        self.stragglers.push((user.uid, straggler.clone()));
        (guard, straggler)
    }

    /// Waits for an event. Cancelling this loses nothing.
    pub async fn next(&mut self) -> IoEvent {
        loop {
            if let Some(io_event) = self.try_next() {
                return io_event;
            }
            let _ = self.wakeup_pipe.0.readable().await;
            let _ = self.wakeup_pipe.0.try_read(&mut [0; 256]);
        }
    }

    pub fn try_next(&mut self) -> Option<IoEvent> {
        self.events.try_recv().ok()
    }
}
