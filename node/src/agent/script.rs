//! Runs one of the site's scripts with a timeout, and captures the start of its output.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use banyan_sched::units;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

/// The most standard output that is accepted, which is enough for a submit hook to print any job. One more
/// byte is kept, so that the caller can tell that the limit was exceeded.
pub const MAX_OUTPUT_BYTES: usize = 4 << 20;
const MAX_ERROR_BYTES: usize = 600;

/// The status and output of a script that exited normally.
pub struct ScriptOutput {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Kills a script's process group when it is dropped.
pub struct ProcessGroupGuard(Option<Pid>);

impl ProcessGroupGuard {
    /// For a child that leads its own process group.
    pub fn of(child: &Child) -> Self {
        Self(child.id().map(|pid| Pid::from_raw(pid as i32)))
    }

    /// Lets the group run on.
    pub fn spare(mut self) {
        self.0 = None;
    }
}

/// Runs the script to its end. This blocks, as starting a program reads it from a file system that may hang.
/// An error is worded to follow the script's name, as in "was killed by signal 9".
pub fn run(mut command: Command, input: &[u8], timeout: Duration) -> Result<ScriptOutput, String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command.stderr(Stdio::piped()).process_group(0);
    let work = async { tokio::time::timeout(timeout, communicate(command.spawn()?, input)).await? };
    let output = Handle::current()
        .block_on(work)
        .map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => {
                format!("has not ended in {}", units::format_duration(timeout))
            }
            _ => describe_spawn_error(&error),
        })?;
    let signal = output.status.signal().unwrap_or(0);
    let killed = || format!("was killed by signal {signal}");
    Ok(ScriptOutput {
        code: output.status.code().ok_or_else(killed)?,
        stdout: output.stdout,
        stderr: output.stderr,
    })
}

/// Says why a program could not be started, in words that follow the program's name.
pub fn describe_spawn_error(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => {
            "is missing, or the interpreter in its first line is (as after CRLF)".into()
        }
        _ => format!("cannot be run: {error}"),
    }
}

async fn communicate(mut child: Child, input: &[u8]) -> io::Result<std::process::Output> {
    let group = ProcessGroupGuard::of(&child);
    let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    // A program need not read its input.
    let feed = async move { drop(stdin.write_all(input).await) };
    let end = async {
        let status = child.wait().await;
        // Kill any processes that the script has left, as they would hold the pipes open.
        drop(group);
        status
    };
    let stdout = read_head(stdout, MAX_OUTPUT_BYTES + 1);
    let stderr = read_head(stderr, MAX_ERROR_BYTES);
    let ((), status, stdout, stderr) = tokio::join!(feed, end, stdout, stderr);
    Ok(std::process::Output {
        status: status?,
        stdout: stdout?,
        stderr: stderr?,
    })
}

/// Reads all of `pipe`, and keeps its first `count` bytes.
pub async fn read_head(mut pipe: impl AsyncRead + Unpin, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut head = (&mut pipe).take(count as u64);
    head.read_to_end(&mut bytes).await?;
    tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    Ok(bytes)
}

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = killpg(group, Signal::SIGKILL);
        }
    }
}
