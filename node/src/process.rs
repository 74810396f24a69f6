//! The process-wide setup that agent and keeper share: the async runtime, panics, and the settings that they
//! change for themselves but restore for their children.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

use crate::Error;

/// The binary of the process that opens it, even if an upgrade has replaced the file.
pub(crate) const OWN_BINARY: &str = "/proc/self/exe";
/// How long a thread for blocking work outlives its last piece of work.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(1);
/// The most threads for blocking work. Further work waits. The limit is high because each hung name lookup
/// occupies a thread.
const MAX_THREADS: usize = 1024;

/// The settings that this process started with, which it restores for its children.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InheritedSettings {
    pub umask: Mode,
    /// The soft and the hard limit on open files.
    pub open_files: (u64, u64),
}

impl InheritedSettings {
    /// Saves the settings, then sets the umask and raises the limit on open files to the hard limit. It also
    /// marks all inherited descriptors close-on-exec, so that no child gets them.
    pub fn save_and_override(mask: Mode) -> Result<Self, Error> {
        let failed = Error::system("raise the limit on open files");
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).map_err(&failed)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_err(&failed)?;
        close_all_on_exec().map_err(Error::system("list /proc/self/fd"))?;
        Ok(Self {
            umask: umask(mask),
            open_files: (soft, hard),
        })
    }

    /// Makes `command` start in a session of its own, with these settings.
    pub fn detach(self, command: &mut Command) {
        let (soft, hard) = self.open_files;
        let prepare = move || {
            nix::unistd::setsid()?;
            umask(self.umask);
            Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)
        };
        // SAFETY: `prepare` makes three system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
    }
}

fn close_all_on_exec() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let name = entry?.file_name();
        if let Ok(fd @ 3..) = name.to_string_lossy().parse() {
            // SAFETY: this touches no memory, and leaves the descriptor open for its owner.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Runs `main` on this thread. When it returns, this does not wait for blocking work, which may hang.
pub(crate) fn block_on(main: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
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
pub(crate) fn own_binary_id() -> Option<(u64, u64)> {
    file_id(OWN_BINARY.as_ref())
}

/// The device and inode of a file.
pub(crate) fn file_id(path: &Path) -> Option<(u64, u64)> {
    let metadata = std::fs::metadata(path).ok()?;
    Some((metadata.dev(), metadata.ino()))
}

/// Sleeps until `deadline`, or for ever.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        // A timer would round a deadline that has passed up to the next millisecond.
        Some(deadline) if deadline <= Instant::now() => tokio::task::yield_now().await,
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// Makes a panic on any thread end the process, which is safer than going on without that thread. The
/// exception is a panic in sled, the database that holds the blobs, when its files are damaged. Such a panic
/// unwinds and is caught.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !banyan_disk::is_catching_panics() {
            std::process::abort();
        }
    }));
}
