//! Killing all descendants of this process, which must be a subreaper.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::failure::{Context, Failure, Outcome};
use crate::sys;

/// How long to wait for killed processes to exit. A hung file system can block them for ever.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

/// This process's children, including zombies. Their pids cannot be reused until they are reaped.
pub fn children() -> Outcome<Vec<Pid>> {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    if waitid(Id::All, peek) == Err(Errno::ECHILD) {
        return Ok(Vec::new());
    }
    let entries = std::fs::read_dir("/proc").cannot("list the processes in /proc")?;
    let all = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_child = |&pid: &Pid| waitid(Id::Pid(pid), peek) != Err(Errno::ECHILD);
    Ok(all.map(Pid::from_raw).filter(is_child).collect())
}

/// Kills and reaps all descendants, except the children in `spared`.
///
/// It kills one level of the process tree at a time, as each level's orphans become this process's
/// children. So agents die before their tasks, and never record the tasks' deaths as job failures.
pub fn kill_descendants(spared: &[Pid]) -> Outcome {
    let child_ended = SigSet::from(Signal::SIGCHLD);
    child_ended.thread_block()?;
    let sigchld_fd = SignalFd::with_flags(&child_ended, SfdFlags::SFD_NONBLOCK)?;
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        let mut dying = children()?;
        // A process that has become another user, as through sudo, cannot be killed, and is left alone.
        dying.retain(|pid| !spared.contains(pid) && kill(*pid, Signal::SIGKILL).is_ok());
        if dying.is_empty() {
            return Ok(());
        }
        while let Some(&pid) = dying.last() {
            if sys::reap(Some(pid)) != Ok(None) {
                dying.pop();
                continue;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(Failure::new(format!(
                    "process {pid} is still running after SIGKILL; it may be stuck on a file system"
                )));
            }
            let sigchld = PollFd::new(sigchld_fd.as_fd(), PollFlags::POLLIN);
            // The result does not matter, because the loop checks the process again.
            let _ = poll(&mut [sigchld], PollTimeout::try_from(left)?);
            let _ = sigchld_fd.read_signal();
        }
    }
}
