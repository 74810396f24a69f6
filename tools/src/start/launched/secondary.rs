//! One node of a secondary: an extension, or a later component of a heterogeneous job. It founds no instance
//! and runs no command. Its agent joins the subinstance of the group's primary.

use std::fs::File;
use std::io::Write;
use std::net::UdpSocket;
use std::os::unix::fs::OpenOptionsExt;

use banyan_protocol::subinstance::{
    CONFIG_FILE, ControlMessage, ENCLOSING_SOCKETS, HOSTFILE, PARENT_SOCKET,
};
use banyan_sched::JobId;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Launcher;
use super::primary_details::PrimaryDetails;
use crate::agent::{LauncherSettings, host_name};
use crate::failure::{Context, Failure, Outcome};
use crate::start::events::SupervisorEvent;
use crate::start::supervisor::Supervisor;
use crate::start::{StartPlan, agents};
use crate::subinstance::host_files::{FirstNodes, JobNode};
use crate::subinstance::{self, EnclosingJob};

/// The variables of the primary's first node that are not true on another node.
const NODE_VARIABLES: [&str; 5] = [
    "HOSTNAME",
    "SLURM_JOB_GPUS",
    ENCLOSING_SOCKETS,
    HOSTFILE,
    PARENT_SOCKET,
];

/// Runs the node until its keeper ends it. It outlasts an agent that has been shut down, because a component
/// that ended before its primary would count as lost.
pub async fn run(supervisor: &mut Supervisor<'_>, launcher: &Launcher, primary: JobId) -> Outcome {
    let Supervisor { plan, events, .. } = supervisor;
    let mut starting = std::pin::pin!(start_agent(plan, launcher, primary));
    let (mut has_started, mut agent) = (false, None);
    loop {
        let event = tokio::select! {
            biased;
            event = events.next() => event,
            pid = &mut starting, if !has_started => {
                (has_started, agent) = (true, Some(pid?));
                continue;
            }
        };
        match event {
            SupervisorEvent::ChildExited(pid, status) if Some(pid) == agent => {
                if !status.success() {
                    let cause = agents::describe_exit(plan, 0, status);
                    return Err(Failure::new(format!(
                        "an agent for job {primary} has failed: {cause}"
                    )));
                }
                agent = None;
            }
            SupervisorEvent::Instruction(ControlMessage::Quit) => {
                if let Some(pid) = agent {
                    let _ = kill(pid, Signal::SIGTERM);
                    super::await_agent_exit(pid, events).await;
                }
                return Ok(());
            }
            SupervisorEvent::Signal {
                signal: Signal::SIGUSR1 | Signal::SIGUSR2,
                ..
            }
            | SupervisorEvent::ChildExited(..)
            | SupervisorEvent::Instruction(_) => {}
            event => return Err(event.into_failure()),
        }
    }
}

async fn start_agent(plan: &StartPlan, launcher: &Launcher, primary: JobId) -> Outcome<Pid> {
    let local = launcher.local_node().await?;
    let (Some(parent), Some(name), Some(address)) = (&launcher.parent, &local.name, local.address)
    else {
        return Err(Failure::new("only a keeper runs this"));
    };
    let (details, key) = PrimaryDetails::fetch(&parent.socket, primary).await?;
    let PrimaryDetails {
        nodes,
        settings,
        config,
        ..
    } = details;
    let job = EnclosingJob::from_variables(&settings.given.allocation);
    let (Some(job), Some(first)) = (job, nodes.first()) else {
        return Err(Failure::new(format!(
            "job {primary} has not described itself"
        )));
    };

    let (directory, mut given) = (&plan.directory, local.share);
    let own = JobNode {
        name: name.into(),
        tasks: local.tasks,
        cores: given.cores.unwrap_or(0),
    };
    let hosts = FirstNodes {
        listed: nodes
            .iter()
            .map(|node| node.as_job_node())
            .chain([own])
            .collect(),
        unlisted: Default::default(),
    };
    given.allocation = subinstance::prepare_environment(
        directory.path(),
        parent,
        &job.request,
        job.first_step,
        &hosts,
    )?;
    // Inside, the primary is the enclosing job of all nodes. Of two values of a variable, the later counts.
    let shared = settings
        .given
        .allocation
        .iter()
        .filter(|(name, _)| !NODE_VARIABLES.iter().any(|own| name == own));
    given.allocation.extend(shared.cloned());

    let mut key_options = File::options();
    key_options.write(true).create_new(true).mode(0o600);
    (key_options
        .open(directory.key())
        .and_then(|mut file| file.write_all(key.as_bytes())))
    .cannot("write the cluster key")?;
    let json = serde_json::to_string(&LauncherSettings { given, ..settings })?;
    let seed = first.address_from(&host_name()?);
    let mut options = vec!["--join", &seed, "--fresh", "--launched", &json];
    // An extension from `grow` has no configuration of its own.
    let paths = [directory.config(), std::path::absolute(CONFIG_FILE)?];
    let [copy, origin] = paths.each_ref().map(|path| path.to_string_lossy());
    if let Some(text) = config.filter(|_| plan.node_options.config.is_none()) {
        std::fs::write(&paths[0], text).cannot(format!("write {copy}"))?;
        options.extend(["--config", &copy, "--config-origin", &origin]);
    }
    let socket = UdpSocket::bind((address, 0)).cannot("open a UDP port")?;
    agents::spawn(plan, 0, name, socket, options)
}
