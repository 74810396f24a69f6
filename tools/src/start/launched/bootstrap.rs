//! The exchange over the launcher's PMI by which the nodes of an instance learn of each other, and get
//! the cluster key.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use banyan_sched::{Memory, hostlist};
use data_encoding::HEXLOWER as HEX;
use serde::{Deserialize, Serialize};

use super::key_exchange::{self, PmiTransport};
use crate::subinstance::host_files::JobNode;

/// What each node publishes about itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct BootstrapNode {
    /// The node's name in the instance.
    pub name: String,
    /// The name of its host.
    pub host: String,
    /// Where its agent listens, as `--join` takes it.
    pub address: String,
    /// How many tasks of the launcher's job the node stands for: in a subinstance all of the job's tasks on
    /// this node, and otherwise 1.
    pub tasks: u32,
    /// The cores that the launcher's job has for this node, if the launcher is Banyan.
    #[serde(default)]
    pub cores: u32,
    /// The job's memory request under Slurm. Only rank 0 sets it, and it applies to all nodes.
    pub memory: Option<Memory>,
    /// A hash of the CPU affinity and the visible GPUs. Processes of one host with equal hashes share the
    /// same hardware.
    pub claim: String,
    /// Whether the agents start only when the instance is first used. Only rank 0's value counts.
    #[serde(default)]
    pub is_lazy: bool,
}

impl BootstrapNode {
    /// The node's address for an agent on `host`. On the node's own host that is loopback, because a host's own
    /// name need not resolve.
    pub fn address_from(&self, host: &str) -> String {
        match self.address.strip_prefix(&format!("{host}:")) {
            Some(port) => format!("{}:{port}", Ipv4Addr::LOCALHOST),
            None => self.address.clone(),
        }
    }

    /// What the host files say of the node.
    pub fn as_job_node(&self) -> JobNode {
        JobNode {
            name: self.name.clone(),
            tasks: self.tasks,
            cores: self.cores,
        }
    }
}

/// Publishes `own`, and returns all nodes in rank order. It also writes a new cluster key, the same on every
/// node, to the file `key`. If any name is invalid or not unique, all nodes are renamed `n0`, `n1` and so on.
pub fn exchange(
    pmi: File,
    transport: PmiTransport,
    rank: u32,
    size: u32,
    own: &BootstrapNode,
    key: &Path,
) -> io::Result<Vec<BootstrapNode>> {
    let mut pmi = banyan_pmi::Client::new(pmi)?;
    let own = HEX.encode(&serde_json::to_vec(own)?);
    pmi.put(&format!("banyan-{rank}"), &own)?;
    key_exchange::share_key(&mut pmi, transport, rank, size, key)?;
    let fetch_node = |rank| {
        let json = key_exchange::get_hex(&mut pmi, &format!("banyan-{rank}"))?;
        Ok(serde_json::from_slice(&json)?)
    };
    let mut nodes: Vec<BootstrapNode> = (0..size).map(fetch_node).collect::<io::Result<_>>()?;
    pmi.finalize()?;
    let names = BTreeSet::from_iter(nodes.iter().map(|node| &node.name));
    if names.len() < nodes.len() || names.iter().any(|name| hostlist::check_name(name).is_err()) {
        for (rank, node) in nodes.iter_mut().enumerate() {
            node.name = format!("n{rank}");
        }
    }
    Ok(nodes)
}
