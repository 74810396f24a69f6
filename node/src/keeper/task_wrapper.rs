//! The wrapper process that runs a task's own prolog and epilog, and sets the variables of `--mpi torch`.
//!
//! A task prolog can change its task's variables. A new child of the keeper cannot apply such changes, as it
//! must not allocate. So a task with a prolog or epilog starts as Banyan's own binary. After the prolog, this
//! wrapper replaces itself with the task or, if there is an epilog, runs the task as its child.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio, exit};
use std::time::{Duration, Instant};

use banyan_keeper::io::Spawn;
use banyan_sched::Mpi;
use bstr::{BString, ByteSlice};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::process_tracker::SIGKILL;
use super::{syscalls, torch};
use crate::process::OWN_BINARY;

/// The hidden subcommand that starts the wrapper. The binary must pass the arguments that follow it to
/// [`run_task_wrapper`].
pub const TASK_WRAPPER_COMMAND: &str = "escort";
const TORCH: &str = "torch";
/// The most output that a task prolog may write.
const MAX_PROLOG_BYTES: u64 = 1 << 20;
/// A task epilog is killed after this long.
const EPILOG_TIMEOUT: Duration = Duration::from_secs(5);
const EPILOG_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A variable's name, and its new value or `None` to remove it.
type EnvChange = (OsString, Option<OsString>);

/// The command line with which each task starts.
pub fn command_line(spawn: &Spawn) -> Vec<BString> {
    let scripts = [&spawn.task_prolog, &spawn.task_epilog];
    if scripts == [&None, &None] && spawn.mpi != Mpi::Torch {
        return spawn.command.clone();
    }
    let start = [OWN_BINARY, TASK_WRAPPER_COMMAND, "--"].map(BString::from);
    let scripts = scripts.map(|script| script.clone().unwrap_or_default());
    let interface = if spawn.mpi == Mpi::Torch { TORCH } else { "" };
    [&start[..], &[interface.into()], &scripts, &spawn.command].concat()
}

/// Runs a task between its prolog and epilog, and exits with the task's status or signal. The arguments are
/// `torch`, the prolog and the epilog, any of which may be empty, and then the task's command line.
pub fn run_task_wrapper(arguments: &[OsString]) -> ! {
    let [interface, prolog, epilog, program, arguments @ ..] = arguments else {
        quit(
            125,
            "this command is for keepers; use --task-prolog or --task-epilog",
        );
    };
    let mut changes = Vec::new();
    if interface == TORCH {
        let variables = torch::agree_on_variables().unwrap_or_else(|error| {
            quit(
                125,
                &format!("cannot agree on an address for torch: {error}"),
            )
        });
        changes.extend(variables.map(|(name, value)| (name.into(), Some(value.into()))));
    }
    if !prolog.is_empty() {
        changes.extend(run_prolog(prolog));
    }
    let run = |path: &OsStr| {
        let mut task = command_with_env(path, &changes);
        task.args(arguments);
        match epilog.is_empty() {
            true => Err(task.exec()),
            false => run_forwarding_signals(task),
        }
    };
    let ended = run(program).or_else(|error| match error.kind() {
        ErrorKind::NotFound if !program.as_bytes().contains(&b'/') => {
            run(Path::new(".").join(program).as_os_str())
        }
        _ => Err(error),
    });
    let ended = ended.unwrap_or_else(|error| quit_on_spawn_error(program, &error));
    match run_epilog(command_with_env(epilog, &changes)) {
        Ok(Some(status)) if status.success() => {}
        Ok(Some(status)) => warn(&format!("the task epilog {epilog:?} ended with {status}")),
        Ok(None) => warn(&format!(
            "the task epilog {epilog:?} was killed after {EPILOG_TIMEOUT:?}"
        )),
        Err(error) => warn(&format!("cannot run the task epilog {epilog:?}: {error}")),
    }
    match ended.signal() {
        Some(signal) => syscalls::die_of(signal),
        None => exit(ended.code().unwrap_or(1)),
    }
}

fn command_with_env(program: &OsStr, changes: &[EnvChange]) -> Command {
    let mut command = Command::new(program);
    for (name, value) in changes {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// Returns the prolog's changes to the environment. If the prolog fails, the wrapper exits with the prolog's
/// status.
fn run_prolog(path: &OsStr) -> Vec<EnvChange> {
    let run = || -> io::Result<_> {
        let mut command = Command::new(path);
        command.env("BANYAN_TASK_PID", std::process::id().to_string());
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut prolog = command.spawn()?;
        let output = prolog.stdout.take().ok_or(ErrorKind::BrokenPipe)?;
        let changes = apply_prolog_output(output, io::stdout())?;
        Ok((changes, prolog.wait()?))
    };
    match run() {
        Ok((changes, status)) if status.success() => changes,
        Ok((_, status)) => {
            let message = format!("the task prolog {path:?} ended with {status}");
            quit(status.code().unwrap_or(1), &message)
        }
        Err(error) => quit(1, &format!("cannot run the task prolog {path:?}: {error}")),
    }
}

/// Carries out the lines `export NAME=VALUE`, `unset NAME` and `print TEXT`, and skips all others.
fn apply_prolog_output(output: impl Read, mut stdout: impl Write) -> io::Result<Vec<EnvChange>> {
    let mut output = BufReader::new(output.take(MAX_PROLOG_BYTES + 1));
    let to_os_string = |text: &[u8]| OsStr::from_bytes(text).to_owned();
    let mut changes = Vec::new();
    for line in output.by_ref().split(b'\n') {
        let line = line?;
        let line = line.strip_suffix(b"\r").unwrap_or(&line).trim_ascii_start();
        match line.split_once_str(" ") {
            Some((b"export", rest)) if let Some((name, value)) = rest.split_once_str("=") => {
                changes.push((to_os_string(name.trim_ascii()), Some(to_os_string(value))))
            }
            Some((b"unset", name)) => changes.push((to_os_string(name.trim_ascii()), None)),
            Some((b"print", text)) => stdout.write_all(&[text, b"\n"].concat())?,
            _ => {}
        }
    }
    if output.get_ref().limit() == 0 {
        return Err(io::Error::other(format!(
            "it wrote more than {MAX_PROLOG_BYTES} bytes"
        )));
    }
    stdout.flush().map(|()| changes)
}

/// Runs the task to its end. A signal for the whole job reaches the task directly, and must not end the
/// wrapper. A signal for the task alone is queued to the wrapper only, which forwards it.
fn run_forwarding_signals(mut command: Command) -> io::Result<ExitStatus> {
    SigSet::all().thread_block()?;
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    syscalls::die_with_parent(&mut command);
    let mut task = command.spawn()?;
    loop {
        if let Some(status) = task.try_wait()? {
            return Ok(status);
        }
        if let Ok(Some(signal)) = signals.read_signal()
            && signal.ssi_code == libc::SI_QUEUE
        {
            syscalls::kill(pid_of(&task), signal.ssi_signo as u8);
        }
    }
}

/// Returns `None` if the epilog was killed for exceeding [`EPILOG_TIMEOUT`].
fn run_epilog(mut command: Command) -> io::Result<Option<ExitStatus>> {
    syscalls::die_with_parent(&mut command);
    let mut epilog = command.stdin(Stdio::null()).process_group(0).spawn()?;
    let deadline = Instant::now() + EPILOG_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(status) = epilog.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(EPILOG_POLL_INTERVAL);
    }
    syscalls::kill_group(pid_of(&epilog), SIGKILL);
    epilog.wait().map(|_| None)
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

fn quit_on_spawn_error(program: &OsStr, error: &io::Error) -> ! {
    match error.kind() {
        ErrorKind::NotFound => quit(127, &format!("cannot run {program:?}: command not found")),
        _ => quit(126, &format!("cannot run {program:?}: {error}")),
    }
}

fn quit(status: i32, message: &str) -> ! {
    warn(message);
    exit(status)
}

fn warn(message: &str) {
    let node = std::env::var("BANYAN_NODE").map_or(String::new(), |node| node + ": ");
    let _ = io::stderr().write_all(format!("banyan: {node}{message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prolog_exports_unsets_and_prints() {
        let output = "export A=x = y\r\nchatter\n  unset B \nprint two  words\nexport C\nexport D=";
        let mut printed = Vec::new();
        let changes = apply_prolog_output(output.as_bytes(), &mut printed).unwrap();
        let expected = [("A", Some("x = y")), ("B", None), ("D", Some(""))];
        assert_eq!(
            changes,
            expected.map(|(name, value)| (name.into(), value.map(Into::into)))
        );
        assert_eq!(printed, b"two  words\n");
    }

    #[test]
    fn a_prolog_that_never_stops_writing_is_refused() {
        let error = apply_prolog_output(io::repeat(b'y'), io::sink()).unwrap_err();
        assert!(error.to_string().contains("more than 1048576 bytes"));
    }
}
