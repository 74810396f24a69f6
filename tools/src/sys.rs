//! The system calls that have no safe wrapper.

#![allow(unsafe_code, reason = "this module calls the system")]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use banyan_sched::WindowSize;
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{ForkResult, Pid};
use tokio::io::unix::AsyncFd;

/// Whether `signal` is ignored, as `nohup` arranges for SIGHUP.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The window size of `terminal`, or `None` if the descriptor is not a terminal.
pub fn window_size(terminal: BorrowedFd) -> Option<WindowSize> {
    // SAFETY: all zeros are a valid `winsize`, which is what the request writes.
    let (result, size) = unsafe {
        let mut size: libc::winsize = std::mem::zeroed();
        let result = libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size);
        (result, size)
    };
    (result == 0).then_some(WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Restores the default action for SIGCHLD. If it stayed ignored, children's exit statuses would be lost.
pub fn reset_sigchld() -> nix::Result<()> {
    // SAFETY: the default action runs no code of ours.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

/// Adds SIGRTMIN, for which nix has no name, to `set`.
pub fn with_sigrtmin(set: SigSet) -> SigSet {
    let mut raw = *set.as_ref();
    // SAFETY: the set is initialised, and stays so.
    unsafe {
        libc::sigaddset(&mut raw, libc::SIGRTMIN());
        SigSet::from_sigset_t_unchecked(raw)
    }
}

/// Makes the process that `command` starts begin with no signal blocked.
pub fn unblock_signals_in(command: &mut Command) {
    // SAFETY: the closure neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
}

/// Registers `signals` with the current runtime.
pub fn register_signals(signals: SignalFd) -> io::Result<AsyncFd<SignalFd>> {
    // SAFETY: a `SignalFd` owns its descriptor, and never replaces it.
    Ok(unsafe { AsyncFd::register(signals) }?)
}

/// Takes ownership of an inherited descriptor, and marks it close-on-exec. Nothing else in this process
/// may be using it.
pub fn take_inherited_fd(fd: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointer, and if it succeeds the descriptor is open.
    unsafe {
        Errno::result(libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Removes the variables that `is_stale` selects. Call it only before any thread has been started.
pub fn unset_variables(is_stale: impl Fn(&str) -> bool) {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in Vec::from_iter(names.filter(|name| is_stale(name) && !name.contains('='))) {
        // SAFETY: the process has one thread.
        unsafe { std::env::remove_var(name) };
    }
}

/// Sets an environment variable. Call it only before any thread has been started.
pub fn set_variable(name: &str, value: &OsStr) {
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var(name, value) };
}

/// The nice value of this process.
pub fn niceness() -> i32 {
    // SAFETY: the call takes no pointer, and cannot fail for the caller itself.
    unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) }
}

/// Sets the variable `name`, in the process that `command` starts, to that process's own pid.
///
/// Only the child knows its pid, and `Command` fixes the environment before the fork. So a `pre_exec`
/// hook fills in the pid and calls `execvp` itself. Set all arguments and variables of `command` first.
pub fn export_child_pid(command: &mut Command, name: &str) -> io::Result<()> {
    unsafe extern "C" {
        static mut environ: *const *const libc::c_char;
    }
    let mut variables = BTreeMap::from_iter(std::env::vars_os());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(name),
        };
    }
    variables.remove(OsStr::new(name));
    let entries = (variables.iter())
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    let entries = entries.collect::<Result<Vec<_>, _>>()?;
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words = words.map(|word| CString::new(word.as_bytes()));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    // The child must not allocate, so reserve room for any pid with its NUL, and for both pointer arrays.
    let (mut pid_entry, pid_offset) = (format!("{name}={:\0<11}", "").into_bytes(), name.len() + 1);
    let mut addresses = Vec::<usize>::with_capacity(words.len() + entries.len() + 3);
    let run = move || {
        write!(&mut pid_entry[pid_offset..], "{}", std::process::id())?;
        let address = |text: &CString| text.as_ptr().expose_provenance();
        addresses.extend(words.iter().map(address).chain([0]));
        addresses.extend(entries.iter().map(address));
        addresses.extend([pid_entry.as_ptr().expose_provenance(), 0]);
        // SAFETY: both lists end in a null pointer, and their strings outlive the call. The child has
        // one thread, and its own copy of `environ`, in whose PATH the program is sought.
        unsafe {
            environ = addresses[words.len() + 1..].as_ptr().cast();
            libc::execvp(words[0].as_ptr(), addresses.as_ptr().cast());
        }
        Err(io::Error::last_os_error())
    };
    // SAFETY: the closure neither allocates nor takes a lock.
    unsafe { command.pre_exec(run) };
    Ok(())
}

/// The C library's words for a signal, such as `Segmentation fault`.
pub fn signal_description(signal: u8) -> String {
    // SAFETY: the call returns a string for any number, which stays valid until this thread's next call.
    let text = unsafe { CStr::from_ptr(libc::strsignal(signal.into())) };
    text.to_string_lossy().into_owned()
}

/// Sends any signal, real-time ones too, to a process, or to a group if `pid` is negative. Errors are
/// ignored.
pub fn kill(pid: Pid, signal: u8) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(pid.as_raw(), signal.into()) };
}

/// Ends this process with `signal`, without a core dump. Returns if that signal ends no process.
pub fn die_of(signal: i32) {
    let _ = nix::sys::prctl::set_dumpable(false);
    // SAFETY: the default action runs no code of ours, and the calls take no pointer.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    let _ = SigSet::empty().thread_set_mask();
}

/// Forks. Call it only before any thread or runtime has been started, as `start` does.
pub fn fork() -> nix::Result<ForkResult> {
    // SAFETY: the process has one thread, so no lock is held by a thread that the child lacks.
    unsafe { nix::unistd::fork() }
}

/// Reaps the child `pid`, or any child, if it has exited. Unlike nix's `waitpid`, this also works for a
/// child that a real-time signal killed.
pub fn reap(pid: Option<Pid>) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let ended = Errno::result(unsafe {
        libc::waitpid(pid.map_or(-1, Pid::as_raw), &mut status, libc::WNOHANG)
    })?;
    Ok((ended > 0).then(|| (Pid::from_raw(ended), ExitStatus::from_raw(status))))
}
