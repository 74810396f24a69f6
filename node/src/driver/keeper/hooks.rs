//! The processes of prologs, epilogs and resize hooks.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use banyan_sched::{Exit, LaunchId};
use bstr::BString;
use nix::unistd::Pid;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};

use super::attempts::Report;
use super::lineage::{self, SIGKILL};
use super::pipes::{self, MAX_PIPE_BYTES};
use super::program::Program;
use super::spawn::Spawner;
use super::syscalls;
use crate::driver::process::Inheritance;
use crate::keeper::io::{Hook, Input, MAX_READ_BYTES, SpawnError};

/// So much of the end of a hook's output is kept, and so much of its last line is quoted.
const TAIL_BYTES: usize = 4 << 10;
const QUOTED_CHARS: usize = 200;

type End = Result<Exit, SpawnError>;

pub struct Hooks {
    running: BTreeMap<Pid, (LaunchId, oneshot::Sender<End>)>,
    reports: mpsc::Sender<Report>,
}

impl Hooks {
    pub fn new(reports: mpsc::Sender<Report>) -> Self {
        Self {
            running: BTreeMap::new(),
            reports,
        }
    }

    /// [`Input::HookEnded`] follows once it is reaped.
    pub fn start(
        &mut self,
        id: LaunchId,
        hook: &Hook,
        spawner: &mut Spawner,
        inheritance: Inheritance,
    ) -> io::Result<Pid> {
        let (reader, writer) = io::pipe()?;
        let output = pipe::Receiver::from_owned_fd(reader.into())?;
        let program = Arc::new(Program::hook(hook, inheritance)?);
        let streams = [None, Some(writer.as_fd()), Some(writer.as_fd())];
        let pid = spawner.start(&program, None, streams, None)?;
        let (sender, end) = oneshot::channel();
        self.running.insert(pid, (id, sender));
        let (kind, path, reports) = (hook.kind, hook.program.clone(), self.reports.clone());
        tokio::spawn(async move {
            let (end, tail) = attend(output, end).await?;
            let input = Input::HookEnded(id, kind, judge(&path, end, &tail));
            reports.send(Report::Stay(input)).await.ok()
        });
        Ok(pid)
    }

    pub fn kill(&self, id: LaunchId) {
        let own = self.running.iter().filter(|(_, hook)| hook.0 == id);
        lineage::signal_trees(own.map(|(&pid, _)| pid).collect(), SIGKILL);
    }

    /// Takes the end of any child. What a hook leaves in its group dies with it.
    pub fn reaped(&mut self, child: Pid, end: End) {
        if let Some((_, sender)) = self.running.remove(&child) {
            syscalls::kill_group(child, SIGKILL);
            let _ = sender.send(end);
        }
    }
}

/// Gives a hook's end and the last of its output, which a process that it left may hold open.
async fn attend(output: pipe::Receiver, mut end: oneshot::Receiver<End>) -> Option<(End, Vec<u8>)> {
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

/// A failure is a clause that follows the hook's name.
fn judge(path: &BString, end: End, tail: &[u8]) -> Result<(), String> {
    let how = match end {
        Ok(Exit::Code(0)) => return Ok(()),
        Ok(Exit::Code(code)) => format!("failed with status {code}"),
        Ok(Exit::Signal(signal)) => format!("was killed by signal {signal}"),
        Err(SpawnError::NotFound) => {
            format!(
                "cannot be run: {path} is missing, or the interpreter in its first line is (as after CRLF)"
            )
        }
        Err(
            SpawnError::Other(why)
            | SpawnError::Directory(why)
            | SpawnError::Input(why)
            | SpawnError::Pmix(why),
        ) => {
            format!("cannot be run: {path}: {why}")
        }
    };
    Err(
        match String::from_utf8_lossy(tail).trim_end().lines().next_back() {
            Some(line) => format!("{how}: {:.QUOTED_CHARS$}", line.trim()),
            None => how,
        },
    )
}
