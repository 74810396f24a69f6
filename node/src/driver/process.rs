//! What agent and keeper change about their own processes, and keep from their children.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

use super::Error;

/// The binary of the process that opens it, even if an upgrade has replaced the file.
pub(super) const OWN_BINARY: &str = "/proc/self/exe";
/// How long a thread for blocking work outlives its last piece of work.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(1);
/// Blocking work past this many threads waits. Each hung name lookup holds one.
const MAX_THREADS: usize = 1024;

/// What this process started with, and gives its children in turn.
#[derive(Clone, Copy, Debug)]
pub(super) struct Inheritance {
    pub umask: Mode,
    /// The soft and the hard limit.
    pub open_files: (u64, u64),
}

impl Inheritance {
    /// Sets this process's umask, lets it open as many files as it may, and keeps the descriptors
    /// that it inherited from its children.
    pub fn set_aside(mask: Mode) -> Result<Self, Error> {
        let failed = Error::system("raise the limit on open files");
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).map_err(&failed)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_err(&failed)?;
        close_all_on_exec().map_err(Error::system("list /proc/self/fd"))?;
        Ok(Self {
            umask: umask(mask),
            open_files: (soft, hard),
        })
    }

    /// Makes `command` start in a session of its own, with this inheritance.
    pub fn detach(self, command: &mut Command) {
        let prepare = move || {
            nix::unistd::setsid()?;
            umask(self.umask);
            Ok(setrlimit(
                Resource::RLIMIT_NOFILE,
                self.open_files.0,
                self.open_files.1,
            )?)
        };
        // SAFETY: `prepare` makes three system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
    }
}

fn close_all_on_exec() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        if let Some(fd @ 3..) = entry?
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok())
        {
            // SAFETY: this touches no memory, and leaves the descriptor open for its owner.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Runs `main` on this thread, and does not wait for blocking work that may hang.
pub(super) fn block_on(main: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(THREAD_KEEP_ALIVE)
        .max_blocking_threads(MAX_THREADS)
        .build()
        .map_err(Error::system("start the event loop"))?;
    let outcome = runtime.block_on(main);
    runtime.shutdown_background();
    outcome
}

/// The device and inode of the binary that this process runs.
pub(super) fn own_binary() -> Option<(u64, u64)> {
    identity_of(OWN_BINARY.as_ref())
}

/// Those of any file.
pub(super) fn identity_of(path: &Path) -> Option<(u64, u64)> {
    let found = std::fs::metadata(path).ok()?;
    Some((found.dev(), found.ino()))
}

/// Sleeps until `deadline`, or for ever.
pub(super) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        // A timer would round a deadline that has passed up to the next millisecond.
        Some(deadline) if deadline <= Instant::now() => tokio::task::yield_now().await,
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// Makes a panic on any thread end the process, which is safer than going on without that thread.
/// Only one that damaged blobs cause in sled is left to unwind.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !banyan_kvs::is_panic_contained() {
            std::process::abort();
        }
    }));
}
