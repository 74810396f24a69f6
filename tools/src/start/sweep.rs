//! Ending all descendants of a subreaper.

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

/// How long to wait for killed processes, which a hung file system can hold for ever.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

/// This process's children, ended or not. Their ids stay theirs until they are collected.
pub fn children() -> Outcome<Vec<Pid>> {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    if waitid(Id::All, peek) == Err(Errno::ECHILD) {
        return Ok(Vec::new());
    }
    let entries = std::fs::read_dir("/proc").cannot("list the processes in /proc")?;
    let all = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Ok(all
        .map(Pid::from_raw)
        .filter(|&pid| waitid(Id::Pid(pid), peek) != Err(Errno::ECHILD))
        .collect())
}

/// Kills and collects all descendants except the children in `spared`.
///
/// It goes one generation at a time, as the death of each makes the next this process's children.
/// So agents die before their tasks, and never record those deaths as the jobs' own failures.
pub fn kill_descendants(spared: &[Pid]) -> Outcome {
    let child_ended = SigSet::from(Signal::SIGCHLD);
    child_ended.thread_block()?;
    let news = SignalFd::with_flags(&child_ended, SfdFlags::SFD_NONBLOCK)?;
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        let mut dying = children()?;
        // One that has become another user, as through sudo, is beyond reach.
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
                    "process {pid} outlasts SIGKILL; it may be stuck on a file system"
                )));
            }
            // However the wait ends, the next turn looks again.
            let _ = poll(
                &mut [PollFd::new(news.as_fd(), PollFlags::POLLIN)],
                PollTimeout::try_from(left)?,
            );
            let _ = news.read_signal();
        }
    }
}
