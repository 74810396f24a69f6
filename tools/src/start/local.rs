//! Running a whole instance on this machine.

use std::net::{Ipv4Addr, UdpSocket};
use std::process::ExitStatus;

use super::supervisor::Supervisor;
use super::{agents, command};
use crate::failure::{Context, Outcome};

/// How many agents start at once. If all started at once on a few cores, their handshakes would time out
/// before they complete, and the retries would add to the load.
const MAX_STARTING_AGENTS: u32 = 32;

/// Starts all agents, runs the command, and returns how it ended.
pub async fn supervise(supervisor: &mut Supervisor<'_>) -> Outcome<ExitStatus> {
    let plan = supervisor.plan;
    if !plan.directory.key().exists() {
        banyan_node::write_key(&plan.directory.key())?;
    }
    start_agents(supervisor).await?;
    let command = command::prepare(plan, &plan.command)?;
    let pid = command::spawn(command, supervisor.user_group)?;
    command::wait(pid, &mut supervisor.events, |_| Ok(())).await
}

async fn start_agents(supervisor: &mut Supervisor<'_>) -> Outcome {
    let plan = supervisor.plan;
    let is_fresh = plan.directory.stored_node_count() == 0;
    // Ports are bound here and passed to the agents, so that no other process can take a seed's port.
    let bind = || UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).cannot("open a UDP port on 127.0.0.1");
    let seed_count = if plan.agent_count < 3 { 1 } else { 3 };
    let seeds: Vec<_> = (0..seed_count).map(|_| bind()).collect::<Outcome<_>>()?;
    let addresses = seeds.iter().map(|seed| Ok(seed.local_addr()?.to_string()));
    let join = addresses.collect::<Outcome<Vec<_>>>()?.join(",");
    let mut seeds = seeds.into_iter();
    let mut started = Vec::new();
    for node in 0..plan.agent_count {
        let (socket, name) = (seeds.next().map_or_else(bind, Ok)?, format!("n{node}"));
        let fresh = is_fresh.then_some("--fresh");
        let options = ["--join", &join].into_iter().chain(fresh);
        started.push((agents::spawn(plan, node, &name, socket, options)?, name));
        // A resumed instance starts all agents at once, because any of them may be a voter.
        let count = node + 1;
        if count == plan.agent_count || (is_fresh && count % MAX_STARTING_AGENTS == 0) {
            agents::await_up(supervisor, &started, count).await?;
        }
    }
    Ok(())
}
