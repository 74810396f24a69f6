//! The process that starts the agents and the command, and clears up after them.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::SOCKET_VARIABLE;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, User, getpgrp, getuid, setpgid};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

use super::{FROM_TERMINAL, Plan, agents, pass_on, sweep};
use crate::failure::{Context, Failure, Outcome};
use crate::{nodes, sys};

/// How long the agents may take to come up: this, and as long again for every 64 of them.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the command may take to end after `start` was told to stop.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// Where programs are sought if there is no PATH.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

enum Event {
    Ended(Pid, ExitStatus),
    Signal {
        signal: Signal,
        from_terminal: bool,
    },
    /// The process that the user started is gone.
    Abandoned,
}

struct Events {
    lifeline: UnixStream,
    child_ended: unix::Signal,
}

impl Events {
    /// Cancel-safe.
    async fn next(&mut self) -> Event {
        loop {
            if let Ok(Some((pid, status))) = sys::reap(None) {
                return Event::Ended(pid, status);
            }
            let byte = tokio::select! {
                byte = self.lifeline.read_u8() => byte,
                _ = self.child_ended.recv() => continue,
            };
            let Ok(byte) = byte else {
                return Event::Abandoned;
            };
            if let Ok(signal) = Signal::try_from(i32::from(byte & !FROM_TERMINAL)) {
                return Event::Signal {
                    signal,
                    from_terminal: byte & FROM_TERMINAL != 0,
                };
            }
        }
    }
}

pub fn run(
    plan: &Plan,
    lifeline: std::os::unix::net::UnixStream,
    mut signal_mask: SigSet,
) -> Outcome {
    // A group that is led from outside this PID namespace has no id here by which to rejoin it.
    let user_group = Some(getpgrp()).filter(|group| group.as_raw() != 0);
    if user_group.is_some() {
        setpgid(Pid::from_raw(0), Pid::from_raw(0)).cannot("leave the process group")?;
    }
    set_child_subreaper(true).cannot("become a subreaper")?;
    signal_mask.remove(Signal::SIGCHLD);
    signal_mask.thread_set_mask()?;
    let outcome = plan.directory.create().and_then(|()| {
        let lock = plan.directory.lock();
        let outcome = match &lock {
            Ok(_) => supervise(plan, lifeline, user_group),
            Err(_) => Ok(()),
        };
        let swept = sweep::kill_descendants(&[]);
        let removed = plan.directory.remove_if_scratch();
        lock.and(swept).and(removed).and(outcome)
    });
    // An error is written from outside the terminal's foreground, which must not stop this process.
    SigSet::from(Signal::SIGTTOU).thread_block()?;
    outcome
}

fn supervise(
    plan: &Plan,
    lifeline: std::os::unix::net::UnixStream,
    user_group: Option<Pid>,
) -> Outcome {
    plan.directory.furnish(plan.config.as_deref())?;
    lifeline.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut events = Events {
            lifeline: UnixStream::from_std(lifeline)?,
            child_ended: unix::signal(SignalKind::child())?,
        };
        let agents = agents::spawn(plan)?;
        await_agents(plan, &agents, &mut events).await?;
        await_command(spawn_command(plan, user_group)?, &mut events).await
    })
}

async fn await_agents(plan: &Plan, agents: &[Pid], events: &mut Events) -> Outcome {
    let mut client = Client::new(plan.directory.socket(0)).patient();
    let limit = START_TIMEOUT * (1 + plan.count / 64);
    let mut up = std::pin::pin!(nodes::wait_until_up(&mut client, plan.count, Some(limit)));
    loop {
        let event = tokio::select! {
            biased;
            event = events.next() => event,
            outcome = &mut up => return outcome,
        };
        match event {
            Event::Ended(pid, status) => {
                if let Some(node) = agents.iter().position(|&agent| agent == pid) {
                    return Err(agents::failure(plan, node as u32, status));
                }
            }
            Event::Signal { signal, .. } => return Err(Failure::signalled(signal as i32)),
            Event::Abandoned => return Err(Failure::silent(1)),
        }
    }
}

/// The command joins the user's process group, and so is to the terminal what `start` is.
fn spawn_command(plan: &Plan, user_group: Option<Pid>) -> Outcome<Pid> {
    let program = plan.command.first().cloned().unwrap_or_else(user_shell);
    let mut path = plan.directory.bin().into_os_string();
    path.extend([
        ":".into(),
        std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into()),
    ]);
    let sockets = std::env::join_paths((0..plan.count).map(|node| plan.directory.socket(node)))?;
    let mut command = Command::new(&program);
    command
        .args(plan.command.iter().skip(1))
        .env("PATH", path)
        .env(SOCKET_VARIABLE, sockets);
    if let Some(group) = user_group {
        command.process_group(group.as_raw());
    }
    command
        .spawn()
        .map(|child| Pid::from_raw(child.id() as i32))
        .map_err(|error| {
            let status = if error.kind() == ErrorKind::NotFound {
                127
            } else {
                126
            };
            Failure::new(format!("cannot run {}: {error}", program.display())).with_status(status)
        })
}

fn user_shell() -> OsString {
    let from_account = || Some(User::from_uid(getuid()).ok()??.shell.into_os_string());
    let shell = std::env::var_os("SHELL")
        .filter(|shell| !shell.is_empty())
        .or_else(from_account);
    shell.unwrap_or("/bin/sh".into())
}

async fn await_command(command: Pid, events: &mut Events) -> Outcome {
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
            Event::Ended(pid, status) if pid == command => return pass_on(status),
            Event::Ended(..)
            | Event::Signal {
                from_terminal: true,
                ..
            } => {}
            Event::Signal { signal, .. } => {
                // If it cannot be told, the deadline still ends the instance.
                let _ = kill(command, signal);
                if !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2) {
                    stop.get_or_insert((signal, Instant::now() + STOP_GRACE));
                }
            }
            Event::Abandoned => return Err(Failure::silent(1)),
        }
    }
}
