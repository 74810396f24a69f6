//! Threads for work in users' file systems, any of which may hang for good.
//!
//! No job waits for another's thread. Each thread has a table of descriptors of its own, because a
//! new task closes its copies of the keeper's descriptors, and a close waits for NFS or FUSE. So a
//! thread must use nothing of the runtime, which it would wake through a descriptor that it lacks.
//!
//! What outlasts its job is a [`Straggler`]. A user who has too many gets no further thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use banyan_sched::User;
use nix::sys::signal::SigSet;
use tokio::net::unix::pipe;

use super::attempts::Report;
use super::syscalls;

/// A straggler of this age counts as hung.
const HUNG_AFTER: Duration = Duration::from_secs(5);
/// The most stragglers of one user that are hung, and that are of any age.
const MAX_HUNG: usize = 32;
const MAX_STRAGGLERS: usize = 1024;

/// Since when no job has needed a thread or a process, if that is so. It is dropped when that ends.
type Since = OnceLock<Instant>;

/// A thread or a process that counts against its user once it is let go.
#[derive(Clone)]
pub struct Straggler(Weak<Since>);

/// Keeps a [`Straggler`] alive.
pub struct Life(Arc<Since>);

/// What a thread has of the keeper.
pub struct FileThread {
    life: Life,
    reports: mpsc::Sender<Report>,
    bell: BorrowedFd<'static>,
}

pub struct FileThreads {
    /// With the uids of their users.
    stragglers: Vec<(u32, Straggler)>,
    sender: mpsc::Sender<Report>,
    /// Bounded, as a thread makes one report for each piece of work.
    reports: mpsc::Receiver<Report>,
    /// A pipe that gets a byte after each report.
    bell: (pipe::Receiver, BorrowedFd<'static>),
}

impl Straggler {
    pub fn let_go(&self) {
        self.0
            .upgrade()
            .inspect(|since| _ = since.set(Instant::now()));
    }

    pub fn has_ended(&self) -> bool {
        self.0.strong_count() == 0
    }

    pub fn is_hung(&self) -> bool {
        self.age().is_some_and(|age| age >= HUNG_AFTER)
    }

    fn age(&self) -> Option<Duration> {
        Some(self.0.upgrade()?.get()?.elapsed())
    }
}

impl FileThread {
    pub fn is_awaited(&self) -> bool {
        self.life.0.get().is_none()
    }

    pub fn report(&self, report: Report) {
        let _ = self.reports.send(report);
        // A full pipe is rung already.
        let _ = nix::unistd::write(self.bell, &[0]);
    }
}

impl FileThreads {
    pub fn new() -> io::Result<Self> {
        let ((writer, reader), (sender, reports)) = (pipe::pipe()?, mpsc::channel());
        // It is never closed, as a thread may be starting when the keeper ends.
        let writer: &'static OwnedFd = Box::leak(Box::new(writer.into_nonblocking_fd()?));
        Ok(Self {
            stragglers: Vec::new(),
            sender,
            reports,
            bell: (reader, writer.as_fd()),
        })
    }

    /// Fails if the user must begin no further work here.
    pub fn admit(&mut self, user: &User) -> io::Result<()> {
        let own = self.stragglers.iter().filter(|(uid, _)| *uid == user.uid);
        let ages = Vec::from_iter(own.filter_map(|(_, straggler)| straggler.age()));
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

    /// `work` must not hold a descriptor.
    pub fn start(
        &mut self,
        user: &User,
        work: impl FnOnce(&FileThread) + Send + 'static,
    ) -> io::Result<Straggler> {
        let (life, straggler) = self.count(user);
        let thread = FileThread {
            life,
            reports: self.sender.clone(),
            bell: self.bell.1,
        };
        std::thread::Builder::new().spawn(move || {
            // The runtime's signal handlers write to a descriptor too.
            if SigSet::all().thread_set_mask().is_ok() {
                syscalls::unshare_descriptors(thread.bell);
            }
            work(&thread)
        })?;
        Ok(straggler)
    }

    /// For a thread, or for a process that hangs as one might.
    pub fn count(&mut self, user: &User) -> (Life, Straggler) {
        let life = Life(Arc::default());
        let straggler = Straggler(Arc::downgrade(&life.0));
        self.stragglers.retain(|(_, other)| !other.has_ended());
        self.stragglers.push((user.uid, straggler.clone()));
        (life, straggler)
    }

    /// Cancelling this loses nothing.
    pub async fn next(&mut self) -> Report {
        loop {
            if let Ok(report) = self.reports.try_recv() {
                return report;
            }
            let _ = self.bell.0.readable().await;
            let _ = self.bell.0.try_read(&mut [0; 256]);
        }
    }

    pub fn try_next(&mut self) -> Option<Report> {
        self.reports.try_recv().ok()
    }
}
