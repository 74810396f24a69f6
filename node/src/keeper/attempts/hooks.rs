//! Runs the processes of prologs, epilogs and resize hooks, and reports how they end.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use banyan_keeper::io::{Hook, Input, MAX_READ_BYTES, SpawnError};
use banyan_sched::{Exit, LaunchId};
use bstr::BString;
use nix::unistd::Pid;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

use super::{Attempts, IoEvent};
use crate::keeper::pipes::{self, MAX_PIPE_BYTES};
use crate::keeper::process_tracker::{self, ChildKind, SIGKILL};
use crate::keeper::program::Program;
use crate::keeper::syscalls;

/// How much of the end of a hook's output is kept.
const TAIL_BYTES: usize = 4 << 10;
/// How much of a failed hook's last line is quoted in the error message.
const QUOTED_CHARS: usize = 200;

/// How a hook's process ended, or why it did not start.
pub type HookEnd = Result<Exit, SpawnError>;

impl Attempts {
    /// Starts a hook. [`Input::HookEnded`] follows once its process is reaped, or at once if no process could
    /// be started.
    pub fn run_hook(&mut self, id: LaunchId, hook: &Hook) {
        if let Err(error) = self.start_hook(id, hook) {
            let ended = Input::HookEnded(id, hook.kind, Err(format!("cannot be run: {error}")));
            self.ready.push_back(ended);
        }
    }

    fn start_hook(&mut self, id: LaunchId, hook: &Hook) -> io::Result<()> {
        let (reader, writer) = io::pipe()?;
        let output = pipe::Receiver::from_owned_fd(reader.into())?;
        let program = Arc::new(Program::hook(hook, self.inherited)?);
        let streams = [None, Some(writer.as_fd()), Some(writer.as_fd())];
        let pid = self.spawner.start(&program, None, streams, None)?;
        let (sender, end) = oneshot::channel();
        self.hooks.insert(pid, (id, sender));
        let (kind, path, events) = (hook.kind, hook.program.clone(), self.sender.clone());
        tokio::spawn(async move {
            if let Some((end, tail)) = wait_and_capture_tail(output, end).await {
                let input = Input::HookEnded(id, kind, evaluate_end(&path, end, &tail));
                let _ = events.send(IoEvent::NodeAllocation(input)).await;
            }
        });
        self.tracker.add_child(pid, ChildKind::Hook);
        Ok(())
    }

    pub fn kill_hook(&self, id: LaunchId) {
        let of_launch = self.hooks.iter().filter(|(_, hook)| hook.0 == id);
        process_tracker::signal_trees(of_launch.map(|(&pid, _)| pid).collect(), SIGKILL);
    }

    /// If the reaped child is a hook, this reports its end and kills what is left in its process group.
    pub(super) fn handle_hook_reaped(&mut self, child: Pid, end: HookEnd) {
        if let Some((_, sender)) = self.hooks.remove(&child) {
            syscalls::kill_group(child, SIGKILL);
            let _ = sender.send(end);
        }
    }
}

/// Waits for a hook to end, and returns how it ended and the tail of its output. It does not wait for the
/// pipe to close, as a process that the hook has left may hold it open.
async fn wait_and_capture_tail(
    output: pipe::Receiver,
    mut end: oneshot::Receiver<HookEnd>,
) -> Option<(HookEnd, Vec<u8>)> {
    let (mut tail, mut is_open) = (Vec::new(), true);
    let mut keep = |bytes: &[u8]| {
        tail.extend_from_slice(bytes);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        !bytes.is_empty()
    };
    let end = loop {
        tokio::select! {
            end = &mut end => break end.ok()?,
            _ = output.readable(), if is_open => match output.try_io(|| pipes::read(&output)) {
                Ok(bytes) => is_open = keep(&bytes),
                Err(error) => is_open = error.kind() == io::ErrorKind::WouldBlock,
            },
        }
        tokio::task::coop::consume_budget().await;
    };
    for _ in 0..MAX_PIPE_BYTES / MAX_READ_BYTES {
        if !pipes::read(&output).is_ok_and(|bytes| keep(&bytes)) {
            break;
        }
    }
    Some((end, tail))
}

/// Turns a hook's end into a result. An error is worded to follow the hook's name.
fn evaluate_end(path: &BString, end: HookEnd, tail: &[u8]) -> Result<(), String> {
    let failure = match end {
        Ok(Exit::Code(0)) => return Ok(()),
        Ok(Exit::Code(code)) => format!("failed with status {code}"),
        Ok(Exit::Signal(signal)) => format!("was killed by signal {signal}"),
        Err(SpawnError::NotFound) => format!(
            "cannot be run: {path} is missing, or the interpreter in its first line is (as after CRLF)"
        ),
        Err(
            SpawnError::Other(reason)
            | SpawnError::Directory(reason)
            | SpawnError::Stdin(reason)
            | SpawnError::Pmix(reason),
        ) => format!("cannot be run: {path}: {reason}"),
    };
    match String::from_utf8_lossy(tail).trim_end().lines().next_back() {
        Some(line) => Err(format!("{failure}: {:.QUOTED_CHARS$}", line.trim())),
        None => Err(failure),
    }
}
