//! The commands that manage nodes and the whole instance: `drain`, `undrain`, `node`, `shutdown` and
//! `recover`.

use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::{Await, Change, ErrorKind, Request, ShutdownMode};
use banyan_api::view::RecoveryInfo;
use banyan_sched::hostlist;
use clap::{Args, Subcommand, value_parser};

use crate::failure::{Failure, Outcome};
use crate::{calls, cli, console, subinstance};

/// How long `shutdown` waits for the local agent to exit, after the agent has confirmed the shutdown.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Args)]
pub struct HostsArgs {
    /// The nodes, such as n[0-3,7]
    #[arg(value_name = "HOSTLIST", value_parser = cli::parse_hostlist)]
    hosts: String,
}

#[derive(Args)]
pub struct HostsAndReason {
    /// The nodes, such as n[0-3,7]
    #[arg(value_name = "HOSTLIST", value_parser = cli::parse_hostlist)]
    hosts: String,
    /// The reason, which `banyan nodes` shows
    reason: Option<String>,
}

#[derive(Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: HostsAndReason,
    /// Also wait until no job runs on these nodes
    #[arg(long)]
    wait: bool,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Give up on the tasks of these nodes now, without waiting for them to return
    Down(HostsAndReason),
    /// Remove nodes that are down from the instance
    Remove(HostsArgs),
    /// Drain nodes, reboot them a few at a time, and let them take jobs once they are back and healthy
    Reboot {
        #[command(flatten)]
        target: HostsArgs,
        /// How many nodes may be out of service at once
        #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
        max: u32,
        /// Return at once instead of waiting for the reboots to finish
        #[arg(long)]
        no_wait: bool,
    },
    /// Inside an allocation: let the jobs on these nodes end, and give the nodes back
    Release(HostsArgs),
}

#[derive(Args)]
pub struct ShutdownArgs {
    /// Let running jobs finish first, and start no new ones
    #[arg(long, conflicts_with = "force")]
    wait: bool,
    /// Cancel running jobs
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub struct RecoverArgs {
    /// Carry out the recovery; without this option, only report what would be kept and lost
    #[arg(long)]
    force: bool,
    /// Discard this node's council, with all data that only it holds, and join a council that was
    /// recovered without it
    #[arg(long, conflicts_with = "force")]
    abandon: bool,
}

pub async fn drain(mut client: Client, args: DrainArgs) -> Outcome {
    let HostsAndReason { hosts, reason } = args.target;
    drain_nodes(&mut client, &hosts, reason, args.wait).await
}

/// Drains `hosts`. With `waits`, it returns only once no job runs on them.
pub async fn drain_nodes(
    client: &mut Client,
    hosts: &str,
    reason: Option<String>,
    waits: bool,
) -> Outcome {
    let change = Change::Drain {
        hosts: hosts.into(),
        reason,
    };
    calls::change(client, change).await?;
    if waits {
        let hosts = hosts.into();
        calls::wait(client, Await::Idle { hosts }).await?;
    }
    Ok(())
}

pub async fn undrain(mut client: Client, HostsArgs { hosts }: HostsArgs) -> Outcome {
    calls::change(&mut client, Change::Undrain { hosts }).await
}

pub async fn node(mut client: Client, command: NodeCommand) -> Outcome {
    let change = match command {
        NodeCommand::Down(HostsAndReason { hosts, reason }) => Change::NodeDown { hosts, reason },
        NodeCommand::Remove(HostsArgs { hosts }) => Change::NodeRemove { hosts },
        NodeCommand::Reboot {
            target: HostsArgs { hosts },
            max,
            no_wait,
        } => {
            let change = Change::Reboot {
                hosts: hosts.clone(),
                max_parallel: max,
            };
            calls::change(&mut client, change).await?;
            if no_wait {
                return Ok(());
            }
            return await_reboots(client, hosts).await;
        }
        NodeCommand::Release(HostsArgs { hosts }) => {
            return subinstance::release_nodes(client, hosts).await;
        }
    };
    calls::change(&mut client, change).await
}

async fn await_reboots(mut client: Client, hosts: String) -> Outcome {
    match client.call(Request::Await(Await::Rebooted { hosts })).await {
        // The reboots may include this node, or a voter without which the council has no majority.
        Err(error) if matches!(error.kind(), None | Some(ErrorKind::Unavailable)) => {
            Err(Failure::new(format!(
                "cannot follow the reboots any more, but they continue: {error}"
            )))
        }
        outcome => Ok(outcome.map(drop)?),
    }
}

pub async fn shutdown(mut client: Client, args: ShutdownArgs) -> Outcome {
    let mode = match args {
        ShutdownArgs { force: true, .. } => ShutdownMode::Cancel,
        ShutdownArgs { wait: true, .. } => ShutdownMode::Wait,
        _ => ShutdownMode::Refuse,
    };
    let abandoned = client.shutdown(mode).await?;
    if !abandoned.is_empty() {
        console::warn(&format!(
            "gave up on {abandoned}, where agents or tasks may still be running"
        ));
    }
    let gone = async {
        let agent = client.agent_pid();
        client.closed().await;
        // The agent's port and state directory are free only once its process has exited.
        while agent.is_some_and(is_running) {
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
    };
    tokio::time::timeout(EXIT_TIMEOUT, gone).await.map_err(|_| {
        Failure::new(format!(
            "the instance is stopping, but this agent still runs after {} s; see its log",
            EXIT_TIMEOUT.as_secs()
        ))
    })
}

/// Whether the process still runs. This reads its `/proc/PID/exe` link, which disappears when a process
/// exits, even if it remains a zombie.
fn is_running(pid: i32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

pub async fn recover(mut client: Client, RecoverArgs { force, abandon }: RecoverArgs) -> Outcome {
    if abandon {
        client.call(Request::Abandon).await?;
        return console::print(
            "Abandoned: the nodes on this side set their logs aside, and join the recovered council.\n",
        );
    }
    let recovery = client.recover(force).await?;
    console::print(describe_recovery(&recovery))?;
    if !force {
        return Err(Failure::new(
            "nothing was changed; if the other voters are lost for good, run `banyan recover --force` on the survivor with the highest entry",
        ));
    }
    console::print(format!(
        "Recovered: {} is now the only voter, and the council grows back by itself.\n",
        recovery.node
    ))
}

fn describe_recovery(recovery: &RecoveryInfo) -> String {
    let (node, position) = (&recovery.node, recovery.position);
    let (pending_jobs, running_jobs) = (recovery.pending_jobs, recovery.running_jobs);
    let time = console::local_time(recovery.time);
    let set_aside = match hostlist::fold(recovery.voters.iter().map(String::as_str)) {
        voters if voters.is_empty() => voters,
        voters => format!(
            "Set aside: the logs of the other voters ({voters}), which rejoin as new members if they return with nothing more than this.\n"
        ),
    };
    let unreadable = match recovery.lost_index_nodes {
        0 => String::new(),
        count => format!(
            "Lost: the keys in {} of the store's index, which {node} cannot read.\n",
            banyan_sched::count(count, "blob")
        ),
    };
    format!(
        "Kept: the log of {node} up to entry {position}, made at {time}, with {pending_jobs} pending and {running_jobs} running jobs.\n\
         May be lost: every job, write and drain acknowledged after that. A pending job that had started since then runs again.\n\
         {set_aside}{unreadable}"
    )
}
