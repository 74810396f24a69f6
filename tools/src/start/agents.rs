//! The agent processes of `start`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use banyan_api::Client;
use nix::unistd::Pid;

use super::Plan;
use super::events::{Event, Events};
use crate::failure::{Context, Failure, Outcome};
use crate::{agent, nodes};

/// How long the agents may take to come up: this, and as long again for every 64 of them.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a log's end is searched for an agent's last words.
const LOG_TAIL_BYTES: u64 = 8 << 10;

/// Starts the agent that is number `node` of those here, with some further options.
pub fn spawn<'a>(
    plan: &Plan,
    node: u32,
    name: &str,
    socket: UdpSocket,
    options: impl IntoIterator<Item = &'a str>,
) -> Outcome<Pid> {
    let mut command = command(&agent::own_binary()?, plan, node);
    command.args(["--name", name]).args(options);
    launch(command, socket, &plan.directory.log(node)).cannot(format!("start the agent of {name}"))
}

/// Waits until the instance has `count` nodes up, unless one of the named `agents` here ends.
pub async fn await_up(
    plan: &Plan,
    agents: &[(Pid, String)],
    count: u32,
    events: &mut Events,
) -> Outcome {
    let mut client = Client::new(plan.directory.socket(0)).patient();
    let limit = START_TIMEOUT * (1 + count / 64);
    let mut up = std::pin::pin!(nodes::wait_until_up(&mut client, count, Some(limit)));
    loop {
        let event = tokio::select! {
            biased;
            event = events.next_before_command() => event,
            outcome = &mut up => return outcome,
        };
        let Event::Ended(pid, status) = event else {
            return Err(event.interruption());
        };
        if let Some((node, (_, name))) = (0..).zip(agents).find(|(_, agent)| agent.0 == pid) {
            let cause = cause_of_end(plan, node, status);
            return Err(Failure::new(format!(
                "the agent of {name} failed to start: {cause}"
            )));
        }
    }
}

fn command(binary: &Path, plan: &Plan, node: u32) -> Command {
    let directory = &plan.directory;
    let mut command = Command::new(binary);
    command.args(["agent", "--listen-on-stdin"]);
    command
        .arg("--key")
        .arg(directory.key())
        .arg("--state-dir")
        .arg(directory.state(node))
        .arg("--log-file")
        .arg(directory.log(node));
    command.args(directory.is_scratch.then_some("--scratch"));
    command.args((node > 0).then_some("--no-metrics"));
    // Only this process is a service manager's to hear from.
    command.env_remove("NOTIFY_SOCKET");
    for (option, value) in [("--cores", plan.node.cores), ("--fanout", plan.node.fanout)] {
        if let Some(value) = value {
            command.args([option, &value.to_string()]);
        }
    }
    if let Some(topology) = &plan.node.topology {
        command.arg("--topology").arg(topology);
    }
    if let Some(origin) = &plan.node.config {
        command.arg("--config").arg(directory.config());
        command.arg("--config-origin").arg(origin);
    }
    command
}

fn launch(mut command: Command, socket: UdpSocket, log: &Path) -> io::Result<Pid> {
    let log = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(log)?;
    // In a group of its own, it is out of reach of the terminal's keys.
    command
        .process_group(0)
        .stdin(OwnedFd::from(socket))
        .stdout(Stdio::null())
        .stderr(log);
    Ok(Pid::from_raw(command.spawn()?.id() as i32))
}

/// Why an agent has ended, as a clause.
pub fn cause_of_end(plan: &Plan, node: u32, status: ExitStatus) -> String {
    let tail = log_tail(&plan.directory.log(node)).unwrap_or_default();
    let last_words = tail
        .lines()
        .next_back()
        .and_then(|line| line.strip_prefix("banyan: "));
    match last_words.filter(|_| status.code().is_some()) {
        Some(sentence) => sentence.to_owned(),
        None => match tail.rfind("panicked at") {
            Some(start) => format!(
                "it {}",
                tail[start..].lines().take(2).collect::<Vec<_>>().join(" ")
            ),
            None => format!("it ended with {status}"),
        },
    }
}

fn log_tail(path: &Path) -> io::Result<String> {
    let mut log = File::open(path)?;
    log.seek(SeekFrom::Start(
        log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES),
    ))?;
    let mut tail = Vec::new();
    log.take(LOG_TAIL_BYTES).read_to_end(&mut tail)?;
    Ok(String::from_utf8_lossy(&tail).into_owned())
}
