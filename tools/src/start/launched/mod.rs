//! One node of an instance whose nodes a launcher has started together.
//!
//! The first runs the command, and is the whole council: the instance would end with it anyway, and
//! so any other can be lost or given back.

mod first;
mod handover;
mod launcher;
mod meeting;
mod slurm;

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use banyan_node::nest::Instruction;
use banyan_sched::Memory;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, gethostname};
use tokio::sync::oneshot;

use self::handover::Carrier;
pub use self::launcher::Launcher;
use self::launcher::Part;
use self::meeting::Member;
use super::events::{Event, Events};
use super::{Plan, agents};
use crate::agent::Launched;
use crate::failure::{Context, Failure, Outcome};
use crate::nest::{self, Allocation};

/// How long an agent gets to take its leave.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a nest that is still short of nodes asks whether its job has lost any.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);
const CPUS_ON_NODE: &str = "SLURM_CPUS_ON_NODE";
const GPU_VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

pub async fn supervise(
    plan: &Plan,
    launcher: Launcher,
    events: &mut Events,
    user_group: Option<Pid>,
) -> Outcome {
    let rank = launcher.rank as usize;
    let (launched, socket, members) = tokio::select! {
        biased;
        event = events.next_before_command() => return Err(event.interruption()),
        met = meet(plan, launcher) => met?,
    };
    let (first, own) = (&members[0], &members[rank]);
    // A host's own name need not resolve.
    let seed = match first.address.strip_prefix(&format!("{}:", own.host)) {
        Some(port) => format!("{}:{port}", Ipv4Addr::LOCALHOST),
        None => first.address.clone(),
    };
    let json = serde_json::to_string(&launched)?;
    let options = ["--join", &seed, "--fresh", "--launched", &json];
    let agent = (
        agents::spawn(plan, 0, &own.name, socket, options)?,
        own.name.clone(),
    );
    if rank > 0 {
        return follow(plan, agent, events).await;
    }
    let variables = &launched.given.allocation;
    let (allocation, mut count) = (Allocation::of(variables), members.len() as u32);
    loop {
        tokio::select! {
            up = agents::await_up(plan, std::slice::from_ref(&agent), count, events) => break up?,
            left = await_loss(allocation.as_ref(), count) => count = left,
        }
    }
    let mut variables = variables.clone();
    if let Some(Allocation { shape, .. }) = allocation {
        let size = members.iter().map(|it| it.tasks).sum();
        let counts = [
            ("BANYAN_SIZE", size),
            ("BANYAN_CPUS_PER_TASK", shape.cpus_per_task),
        ];
        variables.extend(counts.map(|(name, count)| (name.into(), count.to_string().into())));
        // The keeper does not count the cores that a node has only by the configuration.
        if let Some(cores) = launched
            .given
            .cores
            .filter(|_| std::env::var_os(CPUS_ON_NODE).is_some())
        {
            let cpus = u64::from(cores) * u64::from(shape.threads_per_core.unwrap_or(1));
            variables.push((CPUS_ON_NODE.into(), cpus.to_string().into()));
        }
    }
    first::lead(plan, agent.0, &variables, events, user_group).await
}

/// Waits until the job that the instance is in, if any, has fewer nodes than `count`, and gives those.
async fn await_loss(allocation: Option<&Allocation>, count: u32) -> u32 {
    loop {
        tokio::time::sleep(RECOUNT_INTERVAL).await;
        if let Some(allocation) = allocation
            && let Some(left) = allocation.nodes_left().await.filter(|&left| left < count)
        {
            return left;
        }
    }
}

/// Gives what the agent here must be told, its port, and all members.
async fn meet(plan: &Plan, launcher: Launcher) -> Outcome<(Launched, UdpSocket, Vec<Member>)> {
    let Part {
        mut given,
        name,
        tasks,
        address,
        shape,
        memory,
        kill_grace,
    } = launcher.part().await?;
    let socket = UdpSocket::bind((address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0))
        .cannot("open a UDP port")?;
    let host = gethostname()
        .cannot("read the host's name")?
        .to_string_lossy()
        .into_owned();
    let own = Member {
        name: name.unwrap_or(host.split('.').next().unwrap_or_default().into()),
        address: match address {
            Some(_) => socket.local_addr()?.to_string(),
            None => format!("{host}:{}", socket.local_addr()?.port()),
        },
        host,
        tasks,
        memory,
        claim: claim(),
    };
    let ((sender, met), key, place) = (
        oneshot::channel(),
        plan.directory.key(),
        [launcher.rank, launcher.size],
    );
    let carrier = match shape {
        Some(_) => Carrier::Keepers,
        None => Carrier::Launcher,
    };
    // On a thread that the process can end without, as a launcher may keep it waiting for ever.
    let talk = move || sender.send(meeting::meet(launcher.pmi, carrier, place, &own, &key));
    std::thread::Builder::new()
        .spawn(talk)
        .cannot("start a thread")?;
    let members = met.await?.cannot("meet the other nodes through PMI")?;

    let (before, from_own) = members.split_at(launcher.rank as usize);
    let is_neighbour = |it: &&Member| it.host == from_own[0].host;
    let rivals = |others: &[Member]| {
        (others.iter().filter(is_neighbour))
            .filter(|it| it.claim == from_own[0].claim)
            .count() as u32
    };
    given.neighbours = members.iter().filter(is_neighbour).count() as u32 - 1;
    given.rivals = [rivals(before), rivals(&from_own[1..])];
    match members[0].memory {
        Some(Memory::PerCpu(mib @ 1..)) => given.memory = given.cpus.map(|it| mib * u64::from(it)),
        Some(Memory::PerNode(mib @ 1..)) => given.node_memory = Some(mib),
        _ => {}
    }
    if let Some((parent, shape)) = launcher.parent.zip(shape.as_ref()) {
        let hosts = members.iter().map(|it| (&*it.name, it.tasks));
        given.allocation = nest::enter(
            plan.directory.path(),
            (parent.job, &parent.path),
            &parent.socket,
            shape,
            hosts,
        )?;
    }
    let launched = Launched {
        given,
        first: members[0].name.clone(),
        kill_grace,
        licenses: shape.map(|it| it.licenses).unwrap_or_default(),
    };
    Ok((launched, socket, members))
}

fn claim() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cpus = status
        .lines()
        .find(|line| line.starts_with("Cpus_allowed:"));
    let claim = format!("{cpus:?} {:?}", GPU_VARIABLES.map(std::env::var_os));
    format!("{:.16}", blake3::hash(claim.as_bytes()).to_hex())
}

/// Any node but the first lasts as long as its agent, which ends when the instance is shut down.
async fn follow(plan: &Plan, (agent, name): (Pid, String), events: &mut Events) -> Outcome {
    loop {
        match events.next().await {
            Event::Ended(pid, status) if pid == agent && status.success() => return Ok(()),
            Event::Ended(pid, status) if pid == agent => {
                let cause = agents::cause_of_end(plan, 0, status);
                return Err(Failure::new(format!(
                    "the agent of {name} has failed: {cause}"
                )));
            }
            Event::Instruction(Instruction::Quit) => {
                let _ = kill(agent, Signal::SIGTERM);
                await_end(agent, events).await;
                return Ok(());
            }
            // These are for the command, which the first node sees to.
            Event::Signal {
                signal: Signal::SIGUSR1 | Signal::SIGUSR2,
                ..
            } => {}
            Event::Ended(..) | Event::Instruction(_) => {}
            event => return Err(event.interruption()),
        }
    }
}

/// For a while.
async fn await_end(agent: Pid, events: &mut Events) {
    let has_ended = |event| match event {
        Event::Ended(pid, _) => pid == agent,
        event => matches!(event, Event::Abandoned),
    };
    let end = async { while !has_ended(events.next().await) {} };
    let _ = tokio::time::timeout(LEAVE_TIMEOUT, end).await;
}
