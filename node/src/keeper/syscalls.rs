//! Wrappers for system calls that have no usable safe form. For example, the signal type of `nix` lacks the
//! real-time signals.

#![allow(unsafe_code)]

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use banyan_sched::{Exit, Usage, WindowSize};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Signals one process, if it still exists.
pub fn kill(process: Pid, signal: u8) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(process.as_raw(), signal.into()) };
}

/// Like [`kill`], but queues the signal with a value. From its `SI_QUEUE` code, the process can tell that the
/// signal was not sent to its whole group.
pub fn queue_signal(process: Pid, signal: u8, value: u16) {
    let value = libc::sigval {
        sival_ptr: std::ptr::without_provenance_mut(value.into()),
    };
    // SAFETY: the pointer is only a value, which nobody follows.
    unsafe { libc::sigqueue(process.as_raw(), signal.into(), value) };
}

/// Signals a process group, if it still exists.
pub fn kill_group(group: Pid, signal: u8) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::killpg(group.as_raw(), signal.into()) };
}

/// Finds a child that has ended, but does not reap it, so that `/proc` still describes it.
pub fn ended_child() -> Option<Pid> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all zeros are a valid `siginfo_t`, whose pid the call sets only if it finds a child.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, flags);
        info.si_pid()
    };
    (pid > 0).then(|| Pid::from_raw(pid))
}

/// Reaps a child that has ended. Its usage includes that of all descendants that were waited for.
pub fn reap(child: Pid) -> Option<(Exit, Usage)> {
    let mut status = 0;
    // SAFETY: all zeros are a valid `rusage`, and both it and `status` outlive the call.
    let (pid, used) = unsafe {
        let mut used: libc::rusage = std::mem::zeroed();
        (
            libc::wait4(child.as_raw(), &mut status, libc::WNOHANG, &mut used),
            used,
        )
    };
    let status = ExitStatus::from_raw(status);
    let exit = match status.signal() {
        Some(signal) => Exit::Signal(signal as u8),
        None => Exit::Code(status.code()? as u8),
    };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let usage = Usage {
        cpu_us: micros(used.ru_utime) + micros(used.ru_stime),
        peak_kib: used.ru_maxrss as u64,
    };
    (pid > 0).then_some((exit, usage))
}

/// Sets a terminal's size. The kernel sends SIGWINCH to its foreground processes.
pub fn resize_terminal(terminal: BorrowedFd, window: WindowSize) {
    let size = libc::winsize {
        ws_row: window.rows,
        ws_col: window.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the request reads a `winsize`, which outlives the call.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) };
}

/// Ends this process by a signal, without a core dump.
pub fn die_of(signal: i32) -> ! {
    let _ = nix::sys::prctl::set_dumpable(false);
    // SAFETY: the default action runs no code of ours, and `only` outlives the calls that use it.
    unsafe {
        let mut only: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
        libc::raise(signal);
    }
    std::process::exit(128 + signal)
}

/// Makes `command` start with no signal blocked, and die with this process.
pub fn die_with_parent(command: &mut Command) {
    let prepare = || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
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

/// Gives this thread its own table of descriptors, with only the standard streams and `kept`. Afterwards the
/// thread must not use or drop any other descriptor that was opened before this call. If the system forbids
/// unsharing, the table stays shared.
pub fn unshare_descriptors(kept: BorrowedFd) {
    let (first, kept) = (libc::STDERR_FILENO + 1, kept.as_raw_fd());
    // SAFETY: the calls take no pointer, and close descriptors only once the table is a copy.
    unsafe {
        let flags = libc::CLOSE_RANGE_UNSHARE;
        if libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, flags) == 0 {
            libc::syscall(libc::SYS_close_range, first, kept - 1, 0);
        } else if libc::unshare(libc::CLONE_FILES) == 0 {
            let entries = std::fs::read_dir("/proc/thread-self/fd").into_iter();
            let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.parse().ok();
            let all = Vec::<i32>::from_iter(entries.flatten().flatten().filter_map(number));
            let unwanted = all.into_iter().filter(|&fd| fd >= first && fd != kept);
            unwanted.for_each(|fd| _ = libc::close(fd));
        }
    }
}

/// Lets the runtime notice a connection that another process is to accept.
pub fn watch_listener(listener: Arc<TcpListener>) -> io::Result<AsyncFd<Arc<TcpListener>>> {
    // SAFETY: the result holds the listener, so its descriptor stays open and unchanged while registered.
    Ok(unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?)
}

/// A second descriptor for the socket that this process has inherited as `fd`.
pub fn duplicate_socket(fd: RawFd) -> io::Result<UnixStream> {
    // SAFETY: nothing in this process closes an inherited descriptor.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) }
        .try_clone_to_owned()?
        .into())
}
