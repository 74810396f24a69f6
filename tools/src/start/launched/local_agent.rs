//! The agent of one node of an instance under a launcher, which may be started long after the node's
//! supervisor.

use std::cell::Cell;
use std::net::UdpSocket;
use std::time::Duration;

use nix::unistd::Pid;

use super::activation::{self, WaitingSocket};
use super::bootstrap::BootstrapNode;
use crate::console;
use crate::failure::{Context, Outcome};
use crate::start::{StartPlan, agents};
use crate::subinstance::EnclosingJob;

/// How often a subinstance that is still waiting for nodes checks whether its job has lost any.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);
/// A subinstance that takes longer than this to start gives a warning.
const SLOW_START: Duration = Duration::from_secs(10);

/// Everything that is needed to start the agent.
pub struct LocalAgent<'a> {
    /// The checked options of `start`.
    pub plan: &'a StartPlan,
    /// All nodes, in rank order.
    pub nodes: &'a [BootstrapNode],
    /// The name of the agent's node.
    pub name: &'a str,
    /// The agent's own options.
    pub options: &'a [&'a str],
    /// The agent's UDP socket.
    pub socket: UdpSocket,
    /// The agent's process id, once it has been started.
    pub pid: Cell<Option<Pid>>,
    /// How many nodes of secondaries must be up too before the command starts.
    pub secondary_nodes: u32,
}

impl LocalAgent<'_> {
    /// Starts the agent.
    pub fn spawn(&self) -> Outcome<Pid> {
        let options = self.options.iter().copied();
        let pid = agents::spawn(self.plan, 0, self.name, self.clone_socket()?, options)?;
        self.pid.set(Some(pid));
        Ok(pid)
    }

    /// On the first node: waits until the subinstance is first used, starts it, and then lets its clients in.
    pub async fn start_on_first_use(
        &self,
        mut socket: WaitingSocket,
        job: &EnclosingJob,
    ) -> Outcome {
        tokio::select! {
            used = socket.await_client() => used?,
            // The other nodes start their agents at once if they run release 0.1.
            used = activation::await_datagram(&self.socket) => used?,
        }
        self.spawn()?;
        let others = Vec::from_iter(self.nodes[1..].iter().map(|node| &*node.address));
        // The script may have worked for hours by now, so a slow start must not end it. Each command that
        // waits has its own timeout.
        tokio::select! {
            up = self.await_all_nodes(Some(job), Duration::MAX) => up?,
            never = warn_of_slow_start() => never,
            never = activation::wake_nodes(self.clone_socket()?, &others) => never,
        }
        activation::open_command_socket(&self.plan.directory)?;
        socket.pass_through(self.plan.directory.socket(0));
        Ok(())
    }

    /// On the first node: waits until all nodes are up, except those that `job` has lost or released.
    pub async fn await_all_nodes(&self, job: Option<&EnclosingJob>, limit: Duration) -> Outcome {
        let mut count = self.nodes.len() as u32 + self.secondary_nodes;
        loop {
            tokio::select! {
                up = agents::await_count(self.plan, count, limit) => return up,
                left = await_node_loss(job, count) => count = left,
            }
        }
    }

    fn clone_socket(&self) -> Outcome<UdpSocket> {
        self.socket.try_clone().cannot("pass on the UDP port")
    }
}

async fn warn_of_slow_start<T>() -> T {
    tokio::time::sleep(SLOW_START).await;
    console::warn("no step can start yet: some of the job's nodes are slow to answer");
    std::future::pending().await
}

/// Waits until the enclosing job has fewer than `count` nodes, and returns how many it has. Without an
/// enclosing job it never returns.
async fn await_node_loss(enclosing_job: Option<&EnclosingJob>, count: u32) -> u32 {
    loop {
        tokio::time::sleep(RECOUNT_INTERVAL).await;
        if let Some(allocation) = enclosing_job
            && let Some(left) = allocation.nodes_left().await.filter(|&left| left < count)
        {
            return left;
        }
    }
}
