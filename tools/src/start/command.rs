//! Running the user's command once the instance is up, and forwarding signals to it.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use banyan_api::client::SOCKET_VARIABLE;
use banyan_protocol::slurm::ENCLOSING_JOB_ID;
use banyan_protocol::subinstance::DEFAULT_PATH;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, getuid};
use tokio::time::{Instant, sleep_until};

use super::StartPlan;
use super::events::{SupervisorEvent, SupervisorEvents};
use crate::failure::{Failure, Outcome};

/// How long the command may take to end after `start` was told to stop.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// Builds the command from `words`, or the user's shell if there are none. The command's PATH includes this
/// binary and its Slurm commands, and its `BANYAN_SOCKET` names the local agents.
pub fn prepare(plan: &StartPlan, words: &[OsString]) -> Outcome<Command> {
    let (bin, slurm_bin) = (plan.directory.bin(), plan.directory.slurm_bin());
    let inherited = std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into());
    let mut directories = vec![bin.as_os_str(), &inherited];
    if slurm_bin != bin {
        let position = if plan.prefers_own_slurm { 1 } else { 2 };
        directories.insert(position, slurm_bin.as_os_str());
    }
    let path = directories.join(OsStr::new(":"));
    let sockets =
        std::env::join_paths((0..plan.agent_count).map(|node| plan.directory.socket(node)))?;
    let mut command = plan.child_command(words.first().cloned().unwrap_or_else(user_shell));
    command.args(words.iter().skip(1));
    command.env("PATH", path).env(SOCKET_VARIABLE, sockets);
    // This tells Slurm's commands that the job in `SLURM_JOB_ID` is not one of this instance.
    if let Some(job) = std::env::var_os("SLURM_JOB_ID").filter(|_| !plan.directory.is_subinstance())
    {
        command.env(ENCLOSING_JOB_ID, job);
    }
    Ok(command)
}

/// Starts the command in the process group `group`, where 0 means a new one. In the process group that
/// `start` was run in, the command has the same access to the terminal as `start` has.
pub fn spawn(mut command: Command, group: Option<Pid>) -> Outcome<Pid> {
    if let Some(group) = group {
        command.process_group(group.as_raw());
    }
    let child = command.spawn().map_err(|error| {
        let status = match error.kind() {
            ErrorKind::NotFound => 127,
            _ => 126,
        };
        let program = command.get_program().display();
        Failure::new(format!("cannot run {program}: {error}")).with_status(status)
    })?;
    Ok(Pid::from_raw(child.id() as i32))
}

/// `$SHELL`, or else the user's login shell, or else `/bin/sh`.
pub fn user_shell() -> OsString {
    let from_account = || Some(User::from_uid(getuid()).ok()??.shell.into_os_string());
    let shell = std::env::var_os("SHELL").filter(|shell| !shell.is_empty());
    shell.or_else(from_account).unwrap_or("/bin/sh".into())
}

/// Waits for the command to exit, and forwards signals to it. Control messages from the enclosing job's
/// keeper and the exits of other children go to `on_event`.
pub async fn wait(
    command: Pid,
    events: &mut SupervisorEvents,
    mut on_event: impl FnMut(SupervisorEvent) -> Outcome,
) -> Outcome<ExitStatus> {
    let mut stop: Option<(Signal, Instant)> = None;
    loop {
        let event = match stop {
            None => events.next().await,
            Some((signal, deadline)) => tokio::select! {
                event = events.next() => event,
                () = sleep_until(deadline) => return Err(Failure::signalled(signal as i32)),
            },
        };
        match event {
            SupervisorEvent::ChildExited(pid, status) if pid == command => return Ok(status),
            SupervisorEvent::Signal { from_terminal, .. } if from_terminal => {}
            SupervisorEvent::Signal { signal, .. } => {
                // If the signal cannot be sent, the deadline still ends the instance.
                let _ = kill(command, signal);
                if !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2) {
                    stop.get_or_insert((signal, Instant::now() + STOP_GRACE));
                }
            }
            SupervisorEvent::ChildExited(..) | SupervisorEvent::Instruction(_) => on_event(event)?,
            SupervisorEvent::ParentExited => return Err(Failure::silent(1)),
        }
    }
}

/// Converts a child's exit status to this process's outcome as a shell does: signal N gives 128 + N.
pub fn outcome_from_status(status: ExitStatus) -> Outcome {
    match (status.signal(), status.code()) {
        (Some(signal), _) => Err(Failure::signalled(signal)),
        (_, Some(code @ 1..)) => Err(Failure::silent(code as u8)),
        _ => Ok(()),
    }
}
