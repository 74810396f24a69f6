//! Calls that have no safe form. The types of `nix` lack the real-time signals.

#![allow(unsafe_code)]

use std::io;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use banyan_sched::Exit;
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Signals one process, if it still exists.
pub fn kill(process: Pid, signal: u8) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(process.as_raw(), signal.into()) };
}

/// Signals a process group, if it still exists.
pub fn kill_group(group: Pid, signal: u8) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::killpg(group.as_raw(), signal.into()) };
}

/// Collects a child that has ended, if there is one.
pub fn reap() -> Option<(Pid, Exit)> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    let status = ExitStatus::from_raw(status);
    let exit = match status.signal() {
        Some(signal) => Exit::Signal(signal as u8),
        None => Exit::Code(status.code()? as u8),
    };
    (pid > 0).then(|| (Pid::from_raw(pid), exit))
}

/// The time since boot, in the unit in which `/proc` gives a process's start.
pub fn ticks_since_boot() -> u64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `now` outlives the first call, and the second takes no pointer.
    let per_second = unsafe {
        libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now);
        libc::sysconf(libc::_SC_CLK_TCK) as u64
    };
    now.tv_sec as u64 * per_second + now.tv_nsec as u64 * per_second / 1_000_000_000
}

/// Lets the runtime notice a connection that another process is to accept.
pub fn watch(listener: Arc<TcpListener>) -> io::Result<AsyncFd<Arc<TcpListener>>> {
    // SAFETY: the result shares the listener, whose descriptor stays open and the same until then.
    Ok(unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?)
}
