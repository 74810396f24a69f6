//! Running one node of an instance whose nodes a launcher has started together.
//!
//! The first node runs the command, and is the only voter. More voters would not help, because the instance
//! ends with the first node anyway. With one voter, any other node can be lost or released.

mod activation;
mod bootstrap;
mod first_node;
mod key_exchange;
mod launcher;
mod local_agent;
mod primary_details;
mod secondary;
mod slurm;
mod step_recorder;

use std::cell::Cell;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::ExitStatus;
use std::time::Duration;

use banyan_api::Client;
use banyan_protocol::subinstance::ControlMessage;
use banyan_sched::{Memory, hostlist};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::oneshot;

use self::bootstrap::BootstrapNode;
use self::key_exchange::PmiTransport;
pub use self::launcher::{Launcher, ParentJob};
use self::local_agent::LocalAgent;
use self::primary_details::PrimaryDetails;
pub use self::primary_details::{DETAILS_REQUEST, print_primary_details};
use super::events::{SupervisorEvent, SupervisorEvents};
use super::supervisor::Supervisor;
use super::{StartPlan, agents};
use crate::agent::{LauncherSettings, host_name, short_name};
use crate::failure::{Context, Failure, Outcome};
use crate::runtime;
use crate::subinstance::host_files::FirstNodes;
use crate::subinstance::{self, EnclosingJob};

/// How long to wait for an agent to exit after it has been told to stop.
const AGENT_EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const CPUS_ON_NODE: &str = "SLURM_CPUS_ON_NODE";
const GPU_VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// What a node knows after the PMI exchange.
struct Bootstrapped {
    settings: LauncherSettings,
    /// The local agent's UDP socket.
    socket: UdpSocket,
    /// All nodes, in rank order.
    nodes: Vec<BootstrapNode>,
    /// The number of the enclosing job's attempt.
    attempt: u32,
    /// How many nodes the later components of a heterogeneous job have.
    secondary_nodes: u32,
}

/// Exchanges addresses with the other nodes, starts the local agent, and supervises it until the instance
/// ends. Rank 0 also runs the command.
pub async fn supervise(supervisor: &mut Supervisor<'_>, launcher: Launcher) -> Outcome<ExitStatus> {
    if let Some(primary) = launcher.parent.as_ref().and_then(|parent| parent.primary) {
        return secondary::run(supervisor, &launcher, primary)
            .await
            .map(|()| ExitStatus::default());
    }
    let (plan, rank) = (supervisor.plan, launcher.rank as usize);
    let Bootstrapped {
        settings,
        socket,
        nodes,
        attempt,
        secondary_nodes,
    } = tokio::select! {
        biased;
        event = supervisor.events.next_before_command() => return Err(event.into_failure()),
        result = bootstrap_node(plan, launcher) => result?,
    };
    let (first, own) = (&nodes[0], &nodes[rank]);
    let seed = first.address_from(&own.host);
    let json = serde_json::to_string(&settings)?;
    let agent = LocalAgent {
        plan,
        nodes: &nodes,
        name: &own.name,
        options: &["--join", &seed, "--fresh", "--launched", &json],
        socket,
        pid: Cell::new(None),
        secondary_nodes,
    };
    if rank > 0 {
        return run_other_node(supervisor, &agent)
            .await
            .map(|()| ExitStatus::default());
    }
    let variables = &settings.given.allocation;
    let enclosing_job = EnclosingJob::from_variables(variables);
    if enclosing_job.is_some() {
        let mut settings = settings.clone();
        settings
            .given
            .allocation
            .extend(subinstance::own_job_variables());
        let details = PrimaryDetails {
            nodes: nodes.clone(),
            settings,
            config: std::fs::read_to_string(plan.directory.config()).ok(),
            awaits_secondaries: secondary_nodes > 0,
        };
        details.publish(&plan.directory)?;
    }
    if !first.is_lazy {
        let local_agents = [(agent.spawn()?, own.name.clone())];
        let up = agent.await_all_nodes(
            enclosing_job.as_ref(),
            agents::start_timeout(nodes.len() as u32 + secondary_nodes),
        );
        agents::watch_until(supervisor, &local_agents, up).await?;
    }
    let mut variables = variables.clone();
    if let Some(EnclosingJob { request, .. }) = enclosing_job {
        let size = nodes.iter().map(|node| node.tasks).sum();
        let counts = [
            ("BANYAN_SIZE", size),
            ("BANYAN_CPUS_PER_TASK", request.cpus_per_task),
        ];
        variables.extend(counts.map(|(name, count)| (name.into(), count.to_string().into())));
        // Replace the keeper's `SLURM_CPUS_ON_NODE`, which leaves out cores that the configuration declares
        // but the hardware lacks.
        if let Some(cores) = settings.given.cores
            && std::env::var_os(CPUS_ON_NODE).is_some()
        {
            let cpus = u64::from(cores) * u64::from(request.threads_per_core.unwrap_or(1));
            variables.push((CPUS_ON_NODE.into(), cpus.to_string().into()));
        }
    }
    first_node::run(supervisor, &agent, &variables, attempt).await
}

/// Does the PMI exchange.
///
/// 1. Describe this node. The socket is bound first, so that its port can be published, and stays open for
///    the agent, so that no other process can take the port.
/// 2. Publish that description, and get the cluster key and the descriptions of all nodes.
/// 3. Complete the agent's `LauncherShare` with the facts that need all descriptions: which other agents are
///    on this host, and the job's memory request.
async fn bootstrap_node(plan: &StartPlan, launcher: Launcher) -> Outcome<Bootstrapped> {
    let local = launcher.local_node().await?;
    let (mut share, address) = (local.share, local.address);
    let socket = UdpSocket::bind((address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0))
        .cannot("open a UDP port")?;
    let host = host_name()?;
    let components = match &launcher.parent {
        Some(parent) => {
            let mut client = Client::new(&parent.socket).patient();
            subinstance::read_components(&mut client, parent.job, parent.component_count).await?
        }
        None => Vec::new(),
    };
    let own = BootstrapNode {
        name: local.name.unwrap_or(short_name(&host)),
        // Only Banyan, as a launcher, gives an IP address. Otherwise the others must resolve the host name.
        address: match address {
            Some(_) => socket.local_addr()?.to_string(),
            None => format!("{host}:{}", socket.local_addr()?.port()),
        },
        host,
        tasks: local.tasks,
        cores: share.cores.unwrap_or(0),
        memory: local.memory,
        claim: affinity_fingerprint(),
        // A subinstance must know of a node in order to mark it down. And its own settings may make it do
        // things unasked, such as run health scripts.
        is_lazy: local.request.is_some()
            && !local.survives_node_loss
            && components.is_empty()
            && plan.node_options.config.is_none(),
    };
    // Only a subinstance has an enclosing job's request, and that job's keepers serve the subinstance's PMI.
    let transport = match local.request {
        Some(_) => PmiTransport::Keepers,
        None => PmiTransport::Launcher,
    };
    let (rank, size, key) = (launcher.rank, launcher.size, plan.directory.key());
    let exchange = move || bootstrap::exchange(launcher.pmi, transport, rank, size, &own, &key);
    // A launcher may block the exchange for ever, so it runs on a thread that the process need not join.
    let (sender, receiver) = oneshot::channel();
    runtime::spawn_thread(move || sender.send(exchange()))?;
    let nodes = receiver.await?.cannot("meet the other nodes through PMI")?;

    // `from_own[0]` is this node. A launcher may start several agents on one host. These *neighbours* divide
    // the host's memory. Those with the same affinity fingerprint (`claim`) also see the same cores and GPUs,
    // and divide them in rank order: the second of three such agents has `hardware_sharers` = [1, 1], for one
    // agent before it and one after.
    let (before, from_own) = nodes.split_at(rank as usize);
    let is_neighbour = |node: &&BootstrapNode| node.host == from_own[0].host;
    let count_sharers = |others: &[BootstrapNode]| {
        (others.iter().filter(is_neighbour))
            .filter(|node| node.claim == from_own[0].claim)
            .count() as u32
    };
    share.neighbours = nodes.iter().filter(is_neighbour).count() as u32 - 1;
    share.hardware_sharers = [count_sharers(before), count_sharers(&from_own[1..])];
    // Only rank 0 has asked Slurm for the memory request. A request of 0 means all of the node's memory.
    match nodes[0].memory {
        Some(Memory::PerCpu(mib @ 1..)) => {
            share.memory = share.cpus.map(|cpus| mib.saturating_mul(cpus.into()))
        }
        Some(Memory::PerNode(mib @ 1..)) => share.node_memory = Some(mib),
        _ => {}
    }
    if let Some((parent, request)) = launcher.parent.zip(local.request.as_ref()) {
        let mut hosts = FirstNodes {
            listed: nodes.iter().map(BootstrapNode::as_job_node).collect(),
            unlisted: Default::default(),
        };
        for component in components.iter().skip(1) {
            hosts
                .unlisted
                .extend(hostlist::expand(&component.info.nodelist)?);
        }
        share.allocation = subinstance::prepare_environment(
            plan.directory.path(),
            &parent,
            request,
            local.first_step,
            &hosts,
        )?;
        share
            .allocation
            .extend(subinstance::component_variables(&components)?);
    }
    let settings = LauncherSettings {
        given: share,
        first: nodes[0].name.clone(),
        kill_grace: local.kill_grace,
        first_step: local.first_step,
        licenses: local.request.map_or(Vec::new(), |request| request.licenses),
    };
    Ok(Bootstrapped {
        settings,
        socket,
        nodes,
        attempt: local.attempt,
        secondary_nodes: components.iter().skip(1).map(|job| job.info.nodes).sum(),
    })
}

/// A hash of the CPUs and GPUs that this process may use.
fn affinity_fingerprint() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cpus = status
        .lines()
        .find(|line| line.starts_with("Cpus_allowed:"));
    let affinity = format!("{cpus:?} {:?}", GPU_VARIABLES.map(std::env::var_os));
    format!("{:.16}", blake3::hash(affinity.as_bytes()).to_hex())
}

/// Runs a node other than the first. It lasts as long as its agent, which exits when the instance is
/// shut down.
async fn run_other_node(supervisor: &mut Supervisor<'_>, agent: &LocalAgent<'_>) -> Outcome {
    let Supervisor { plan, events, .. } = supervisor;
    if !agent.nodes[0].is_lazy {
        agent.spawn()?;
    }
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            woken = activation::await_datagram(&agent.socket), if agent.pid.get().is_none() => {
                woken.and_then(|()| agent.spawn())?;
                continue;
            }
        };
        match event {
            SupervisorEvent::ChildExited(pid, status) if Some(pid) == agent.pid.get() => {
                if status.success() {
                    return Ok(());
                }
                let (name, cause) = (agent.name, agents::describe_exit(plan, 0, status));
                return Err(Failure::new(format!(
                    "the agent of {name} has failed: {cause}"
                )));
            }
            SupervisorEvent::Instruction(ControlMessage::Quit) => {
                if let Some(pid) = agent.pid.get() {
                    let _ = kill(pid, Signal::SIGTERM);
                    await_agent_exit(pid, events).await;
                }
                return Ok(());
            }
            // These signals are meant for the command, and the first node forwards them.
            SupervisorEvent::Signal {
                signal: Signal::SIGUSR1 | Signal::SIGUSR2,
                ..
            } => {}
            SupervisorEvent::ChildExited(..) | SupervisorEvent::Instruction(_) => {}
            event => return Err(event.into_failure()),
        }
    }
}

/// Waits for the agent to exit, for at most [`AGENT_EXIT_TIMEOUT`].
async fn await_agent_exit(agent: Pid, events: &mut SupervisorEvents) {
    let has_ended = |event| match event {
        SupervisorEvent::ChildExited(pid, _) => pid == agent,
        event => matches!(event, SupervisorEvent::ParentExited),
    };
    let end = async { while !has_ended(events.next().await) {} };
    let _ = tokio::time::timeout(AGENT_EXIT_TIMEOUT, end).await;
}
