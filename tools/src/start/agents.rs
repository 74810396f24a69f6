//! Starting the agent processes of `start`, waiting for them to come up, and explaining their exits.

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

use super::StartPlan;
use super::events::SupervisorEvent;
use super::supervisor::Supervisor;
use crate::failure::{Context, Failure, Outcome};
use crate::{agent, nodes};

/// The unit of the start-up timeout: N agents get `START_TIMEOUT * (1 + N / 64)`.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of the end of an agent's log is searched for its last error.
const LOG_TAIL_BYTES: u64 = 8 << 10;

/// Starts an agent with extra `options`. `node` is its index among the agents of this `start`.
pub fn spawn<'a>(
    plan: &StartPlan,
    node: u32,
    name: &str,
    socket: UdpSocket,
    options: impl IntoIterator<Item = &'a str>,
) -> Outcome<Pid> {
    let mut command = command(&agent::own_binary()?, plan, node);
    command.args(["--name", name]).args(options);
    let action = format!("start the agent of {name}");
    let mut log_options = File::options();
    log_options.create(true).append(true).mode(0o600);
    let log = log_options.open(plan.directory.log(node)).cannot(&action)?;
    // In its own process group, the agent does not get the terminal's signals, such as Ctrl-C.
    command.process_group(0).stdin(OwnedFd::from(socket));
    command.stdout(Stdio::null()).stderr(log);
    Ok(Pid::from_raw(command.spawn().cannot(&action)?.id() as i32))
}

/// Waits until `count` nodes of the instance are up. `agents` has the pids and names of the local agents.
/// Fails if one of them exits first, or if `start` is interrupted.
pub async fn await_up(
    supervisor: &mut Supervisor<'_>,
    agents: &[(Pid, String)],
    count: u32,
) -> Outcome {
    let up = await_count(supervisor.plan, count, start_timeout(count));
    watch_until(supervisor, agents, up).await
}

/// How long an instance of `count` nodes may take to start.
pub fn start_timeout(count: u32) -> Duration {
    START_TIMEOUT * (1 + count / 64)
}

/// Waits until `count` nodes of the instance are up, for at most `limit`.
pub async fn await_count(plan: &StartPlan, count: u32, limit: Duration) -> Outcome {
    let mut client = Client::new(plan.directory.socket(0)).patient();
    nodes::wait_until_up(&mut client, count, Some(limit)).await
}

/// Waits for `up`. Fails if one of the local `agents` exits first, or if `start` is interrupted.
pub async fn watch_until(
    supervisor: &mut Supervisor<'_>,
    agents: &[(Pid, String)],
    up: impl Future<Output = Outcome>,
) -> Outcome {
    let Supervisor { plan, events, .. } = supervisor;
    let mut up = std::pin::pin!(up);
    loop {
        let event = tokio::select! {
            biased;
            event = events.next_before_command() => event,
            outcome = &mut up => return outcome,
        };
        let SupervisorEvent::ChildExited(pid, status) = event else {
            return Err(event.into_failure());
        };
        if let Some((node, (_, name))) = (0..).zip(agents).find(|(_, agent)| agent.0 == pid) {
            let cause = describe_exit(plan, node, status);
            return Err(Failure::new(format!(
                "the agent of {name} failed to start: {cause}"
            )));
        }
    }
}

fn command(binary: &Path, plan: &StartPlan, node: u32) -> Command {
    let directory = &plan.directory;
    let mut command = plan.child_command(binary);
    command.args(["agent", "--listen-on-stdin"]);
    command.arg("--key").arg(directory.key());
    command.arg("--state-dir").arg(directory.state(node));
    command.arg("--log-file").arg(directory.log(node));
    command.args(directory.is_scratch().then_some("--scratch"));
    command.args((node > 0).then_some("--no-metrics"));
    // Only `start` itself may notify a service manager.
    command.env_remove("NOTIFY_SOCKET");
    // Slurm's commands refuse the id of the job around the instance, so no job of the instance should have it.
    let enclosing = std::env::var("SLURM_JOB_ID").unwrap_or_default();
    if plan.prefers_own_slurm && !directory.is_subinstance() && enclosing.parse::<u32>().is_ok() {
        command.args(["--skip-ids", &enclosing]);
    }
    let options = &plan.node_options;
    for (option, value) in [("--cores", options.cores), ("--fanout", options.fanout)] {
        if let Some(value) = value {
            command.args([option, &value.to_string()]);
        }
    }
    if let Some(topology) = &options.topology {
        command.arg("--topology").arg(topology);
    }
    if let Some(origin) = &options.config {
        command.arg("--config").arg(directory.config());
        command.arg("--config-origin").arg(origin);
    }
    command
}

/// Explains why an agent has exited: with its last error message, its panic, or else its exit status.
pub fn describe_exit(plan: &StartPlan, node: u32, status: ExitStatus) -> String {
    let tail = log_tail(&plan.directory.log(node)).unwrap_or_default();
    let last_line = tail.lines().next_back().unwrap_or_default();
    if status.code().is_some()
        && let Some(message) = last_line.strip_prefix("banyan: ")
    {
        message.to_owned()
    } else if let Some(start) = tail.rfind("panicked at") {
        let lines = Vec::from_iter(tail[start..].lines().take(2));
        format!("it {}", lines.join(" "))
    } else {
        format!("it ended with {status}")
    }
}

fn log_tail(path: &Path) -> io::Result<String> {
    let mut log = File::open(path)?;
    let start = log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES);
    log.seek(SeekFrom::Start(start))?;
    let mut tail = Vec::new();
    log.take(LOG_TAIL_BYTES).read_to_end(&mut tail)?;
    Ok(String::from_utf8_lossy(&tail).into_owned())
}
