//! The defaults that `run` takes from the `batch` or `alloc` job that it runs in, as `srun` does.

use std::collections::BTreeSet;

use banyan_api::Client;
use banyan_api::view::NodeState;
use banyan_jobspec::options::Job;
use banyan_jobspec::{CommandLine, JobOptions};
use banyan_protocol::subinstance::HOSTFILE;
use banyan_sched::Per;

use super::EnclosingJob;
use crate::failure::{Context, Failure, Outcome};

const SIZE_OPTIONS: [&str; 5] = ["nodes", "ntasks", "ntasks_per_node", "nodelist", "gpus"];
const GPU_OPTIONS: [&str; 4] = ["gpus", "gpus_per_node", "gpus_per_task", "gres"];

/// Inside a subinstance, takes defaults from the enclosing job's request for the options that were not typed.
/// A `run` with none of the [`SIZE_OPTIONS`] gets all remaining nodes and tasks.
pub async fn apply_allocation_defaults(
    client: &mut Client,
    command_line: &mut CommandLine<JobOptions>,
) -> Outcome {
    let Some(EnclosingJob { mut request, .. }) = EnclosingJob::current() else {
        return Ok(());
    };
    let has_any = |options: &[&str]| options.iter().any(|id| command_line.layer().has(id));
    let is_bare = !has_any(&SIZE_OPTIONS);
    (request.nodes, request.max_nodes, request.tasks) = (None, None, None);
    if is_bare {
        let (nodes, tasks) = remaining_size(client).await?;
        (request.nodes, request.tasks) = (Some(nodes), Some(tasks));
    }
    request.tasks_per_node = request.tasks_per_node.filter(|_| !has_any(&["ntasks"]));
    request.gpus = request.gpus.filter(|_| !has_any(&GPU_OPTIONS));
    if let Some(gpus) = &mut request.gpus {
        gpus.model = None;
        // A GPU count for the whole enclosing job does not suit a step of another size. Ask instead, on each
        // node, for as many GPUs as the node with the fewest has.
        if gpus.per == Per::Job && !is_bare {
            let fewest = client.nodes().await?.iter().map(|node| node.gpus).min();
            (gpus.count, gpus.per) = (fewest.unwrap_or(0), Per::Node);
        }
    }
    let mut allocation = Job::default();
    allocation.spec.request = request;
    command_line
        .inherit_from(&allocation)
        .map_err(Failure::usage)
}

/// Counts the enclosing job's nodes and tasks, leaving out nodes that are down, drained or released.
async fn remaining_size(client: &mut Client) -> Outcome<(u32, u32)> {
    let path = std::env::var_os(HOSTFILE).unwrap_or_default();
    let hosts = std::fs::read_to_string(&path).cannot(format!("read ${HOSTFILE}, {path:?}"))?;
    let nodes = client.nodes().await?;
    let left = nodes
        .iter()
        .filter(|node| node.state != NodeState::Down && !node.drained);
    let left = BTreeSet::from_iter(left.map(|node| &*node.name));
    let tasks = Vec::from_iter(hosts.lines().filter(|host| left.contains(host)));
    let node_count = BTreeSet::from_iter(&tasks).len();
    Ok((node_count.max(1) as u32, tasks.len().max(1) as u32))
}
