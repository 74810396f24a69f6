//! The pipes or the terminal through which an attempt's tasks read their client's input.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use banyan_keeper::io::{Input, Spawn, StdinSource};
use banyan_sched::{AttemptId, WindowSize};
use bytes::Bytes;
use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::attempts::IoEvent;
use super::syscalls;
use crate::credentials;

/// Ctrl-D. Within a line, it makes the terminal hand the unfinished line to the reader. At the start of a
/// line, it ends the input.
const END_OF_FILE: u8 = 4;

#[derive(Default)]
pub struct StdinWriter {
    /// `None` once the input is closed. The channel needs no bound, as the keeper limits how many bytes are
    /// queued but not yet written.
    chunks: Option<mpsc::UnboundedSender<Bytes>>,
    /// Each task's end of its pipe or terminal, by rank, until that task has started.
    task_ends: BTreeMap<u32, OwnedFd>,
    /// The keeper's end of the terminal.
    terminal: Option<OwnedFd>,
}

impl StdinWriter {
    pub fn open(spawn: &Spawn, events: &mpsc::Sender<IoEvent>) -> io::Result<Self> {
        let (mut stdin, mut writers) = (Self::default(), Vec::new());
        for task in &spawn.tasks {
            let (writer, task_end) = match task.stdin {
                StdinSource::Null | StdinSource::File(_) => continue,
                StdinSource::Pipe => {
                    let (reader, writer) = io::pipe()?;
                    (pipe::Sender::from_owned_fd(writer.into())?, reader.into())
                }
                StdinSource::Terminal(window) => {
                    let (keeper_end, task_end) = open_terminal(window)?;
                    let writer = pipe::Sender::from_owned_fd_unchecked(keeper_end.try_clone()?)?;
                    stdin.terminal = Some(keeper_end);
                    (writer, task_end)
                }
            };
            credentials::chown_to(&task_end, &spawn.user)?;
            writers.push(writer);
            stdin.task_ends.insert(task.rank, task_end);
        }
        if !writers.is_empty() {
            let (sender, chunks) = mpsc::unbounded_channel();
            let is_terminal = stdin.terminal.is_some();
            let work = write_to_tasks(spawn.attempt, writers, is_terminal, chunks, events.clone());
            tokio::spawn(work);
            stdin.chunks = Some(sender);
        }
        Ok(stdin)
    }

    pub fn take_task_end(&mut self, rank: u32) -> Option<OwnedFd> {
        self.task_ends.remove(&rank)
    }

    /// A reader for what the task writes to its terminal.
    pub fn terminal_output(&self) -> io::Result<pipe::Receiver> {
        let terminal = self.terminal.as_ref().ok_or(io::ErrorKind::NotFound)?;
        pipe::Receiver::from_owned_fd_unchecked(terminal.try_clone()?)
    }

    /// Queues input. Returns false if no task can read it any more.
    pub fn write(&self, bytes: Bytes) -> bool {
        self.chunks
            .as_ref()
            .is_some_and(|sender| sender.send(bytes).is_ok())
    }

    pub fn close(&mut self) {
        self.chunks = None;
    }

    pub fn resize(&self, window: WindowSize) {
        if let Some(terminal) = &self.terminal {
            syscalls::resize_terminal(terminal.as_fd(), window);
        }
    }
}

/// Opens a pseudo-terminal. Returns the keeper's end, which does not block, and the task's end.
pub fn open_terminal(window: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let keeper_end =
        posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    grantpt(&keeper_end).and_then(|()| unlockpt(&keeper_end))?;
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOCTTY);
    let task_end = options.open(ptsname_r(&keeper_end)?)?;
    let mut modes = tcgetattr(&task_end)?;
    modes.input_flags |= InputFlags::IUTF8;
    tcsetattr(&task_end, SetArg::TCSANOW, &modes)?;
    syscalls::resize_terminal(keeper_end.as_fd(), window);
    Ok((keeper_end.into(), task_end.into()))
}

/// Writes each chunk to every task that still reads, and ends their input after the last chunk.
async fn write_to_tasks(
    attempt: AttemptId,
    mut writers: Vec<pipe::Sender>,
    is_terminal: bool,
    mut chunks: mpsc::UnboundedReceiver<Bytes>,
    events: mpsc::Sender<IoEvent>,
) {
    let mut is_within_line = false;
    while let Some(chunk) = chunks.recv().await {
        is_within_line = !chunk.ends_with(b"\n");
        for writer in std::mem::take(&mut writers) {
            let is_written = write_all(&writer, &chunk).await.is_ok();
            writers.extend(is_written.then_some(writer));
        }
        let input = match writers.is_empty() {
            true => Input::StdinBroken(attempt),
            false => Input::StdinWritten(attempt),
        };
        if events.send(IoEvent::Input(attempt, input)).await.is_err() || writers.is_empty() {
            return;
        }
    }
    if is_terminal && let Some(terminal) = writers.first() {
        let keys = vec![END_OF_FILE; 1 + usize::from(is_within_line)];
        let _ = write_all(terminal, &keys).await;
    }
}

/// Writes all the bytes, and fails if the reader has gone. A full terminal gives `WouldBlock` even without a
/// reader, so this also checks for a hang-up.
async fn write_all(writer: &pipe::Sender, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let is_open = !writer.ready(Interest::WRITABLE).await?.is_write_closed();
        match writer.try_write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && is_open => {}
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
