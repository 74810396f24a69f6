//! An operator's commands: `drain`, `undrain`, `node`, `shutdown` and `recover`.

use std::time::Duration;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Await, Change, ErrorKind, Request, Response, RunningJobs};
use banyan_api::view::Recovery;
use banyan_sched::hostlist;
use clap::{Args, Subcommand, value_parser};

use crate::failure::{Failure, Outcome};
use crate::{cli, console, nest};

/// How long an agent may take to exit once it has said that it will.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Args)]
pub struct Hosts {
    /// The nodes, such as n[0-3,7]
    #[arg(value_name = "HOSTLIST", value_parser = cli::hosts)]
    hosts: String,
}

#[derive(Args)]
pub struct HostsAndReason {
    /// The nodes, such as n[0-3,7]
    #[arg(value_name = "HOSTLIST", value_parser = cli::hosts)]
    hosts: String,
    /// Why, as `banyan nodes` will show it
    reason: Option<String>,
}

#[derive(Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: HostsAndReason,
    /// Then wait until no job runs there
    #[arg(long)]
    wait: bool,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Give up on the tasks of these nodes now, without waiting for them to return
    Down(HostsAndReason),
    /// Forget nodes that are down
    Remove(Hosts),
    /// Drain nodes, reboot them a few at a time, and let them take jobs once they are back and healthy
    Reboot {
        #[command(flatten)]
        target: Hosts,
        /// How many may be out of service at once
        #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
        max: u32,
        /// Return at once; the instance goes on with it either way
        #[arg(long)]
        no_wait: bool,
    },
    /// Inside an allocation: let the jobs on these nodes end, and give the nodes back
    Release(Hosts),
}

#[derive(Args)]
pub struct ShutdownArgs {
    /// Wait for running jobs, and start no more
    #[arg(long, conflicts_with = "force")]
    wait: bool,
    /// Cancel running jobs
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub struct RecoverArgs {
    /// Do it; without this, only say what would be kept and lost
    #[arg(long)]
    force: bool,
    /// Give up this node's council, and all that only it holds, for one that has been recovered
    /// without it
    #[arg(long, conflicts_with = "force")]
    abandon: bool,
}

pub async fn drain(mut client: Client, args: DrainArgs) -> Outcome {
    let HostsAndReason { hosts, reason } = args.target;
    client
        .call(Request::Change(Change::Drain {
            hosts: hosts.clone(),
            reason,
        }))
        .await?;
    if args.wait {
        client.call(Request::Await(Await::Idle { hosts })).await?;
    }
    Ok(())
}

pub async fn undrain(mut client: Client, Hosts { hosts }: Hosts) -> Outcome {
    client
        .call(Request::Change(Change::Undrain { hosts }))
        .await?;
    Ok(())
}

pub async fn node(mut client: Client, command: NodeCommand) -> Outcome {
    let change = match command {
        NodeCommand::Down(HostsAndReason { hosts, reason }) => Change::NodeDown { hosts, reason },
        NodeCommand::Remove(Hosts { hosts }) => Change::NodeRemove { hosts },
        NodeCommand::Reboot {
            target: Hosts { hosts },
            max,
            no_wait,
        } => {
            let change = Change::Reboot {
                hosts: hosts.clone(),
                most: max,
            };
            client.call(Request::Change(change)).await?;
            return if no_wait {
                Ok(())
            } else {
                await_reboots(client, hosts).await
            };
        }
        NodeCommand::Release(Hosts { hosts }) => return nest::release_nodes(client, hosts).await,
    };
    client.call(Request::Change(change)).await?;
    Ok(())
}

async fn await_reboots(mut client: Client, hosts: String) -> Outcome {
    match client.call(Request::Await(Await::Rebooted { hosts })).await {
        // This node may be one of them, and so may the last voter that made a majority.
        Err(error)
            if error
                .kind()
                .is_none_or(|kind| kind == ErrorKind::Unavailable) =>
        {
            Err(Failure::new(format!(
                "lost sight of the reboots, which go on: {error}"
            )))
        }
        outcome => Ok(outcome.map(drop)?),
    }
}

pub async fn shutdown(mut client: Client, args: ShutdownArgs) -> Outcome {
    let running = match args {
        ShutdownArgs { force: true, .. } => RunningJobs::Cancel,
        ShutdownArgs { wait: true, .. } => RunningJobs::Wait,
        _ => RunningJobs::Refuse,
    };
    let Response::Stopping { abandoned } = client
        .call(Request::Await(Await::Shutdown(running)))
        .await?
    else {
        return Err(Error::Unexpected.into());
    };
    if !abandoned.is_empty() {
        console::warn(&format!(
            "gave up on {abandoned}, where agents or tasks may still be running"
        ));
    }
    let gone = async {
        let agent = client.agent_pid();
        client.closed().await;
        // Its port and state directory are free only when the process has ended.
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

/// A process that has ended has no executable, even before its parent collects it.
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
    let Response::Recovery(recovery) = client.call(Request::Recover { force }).await? else {
        return Err(Error::Unexpected.into());
    };
    console::print(describe(&recovery))?;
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

fn describe(recovery: &Recovery) -> String {
    let Recovery {
        node,
        position,
        pending_jobs,
        running_jobs,
        ..
    } = recovery;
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
