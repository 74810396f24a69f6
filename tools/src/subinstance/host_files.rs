//! The files in a subinstance's directory that list the job's nodes, and follow them as they come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_api::Client;
use banyan_api::view::NodeState;
use banyan_protocol::slurm::slot_count;
use banyan_protocol::subinstance::HOSTFILE;
use banyan_sched::ResourceRequest;
use serde::{Deserialize, Serialize};

use super::EnclosingJob;
use crate::failure::{Context, Outcome};

/// Lists the node of each task, one to a line.
pub const HOSTS_FILE: &str = "hosts";
/// Like [`HOSTS_FILE`], but with a line for each rank that `mpirun` starts by default. A job that gives no
/// number of tasks may have room for more ranks than it has tasks.
pub const SLOTS_FILE: &str = "slots";
/// Has the [`FirstNodes`], as JSON.
const FIRST_NODES_FILE: &str = "nodes.json";
/// The shortest time between two updates, and the pause after an error.
const PAUSE: Duration = Duration::from_millis(100);

/// One node of a subinstance.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobNode {
    /// The node's name.
    pub name: String,
    /// The job's tasks on the node.
    pub tasks: u32,
    /// The job's cores on the node.
    pub cores: u32,
}

/// The nodes with which the job has started.
#[derive(Serialize, Deserialize)]
pub struct FirstNodes {
    /// Those of its first component.
    pub listed: Vec<JobNode>,
    /// Those of its other components, which the files never list.
    pub unlisted: BTreeSet<String>,
}

/// Writes the files for the first time.
pub fn create(directory: &Path, request: &ResourceRequest, nodes: &FirstNodes) -> Outcome {
    replace(
        &directory.join(FIRST_NODES_FILE),
        &serde_json::to_string(nodes)?,
    )?;
    write_lists(directory, request, &nodes.listed)
}

fn write_lists(directory: &Path, request: &ResourceRequest, nodes: &[JobNode]) -> Outcome {
    let (mut hosts, mut slots) = (String::new(), String::new());
    for node in nodes {
        let line = format!("{}\n", node.name);
        hosts += &line.repeat(node.tasks as usize);
        slots += &line.repeat(slot_count(request, node.tasks, node.cores.into()) as usize);
    }
    replace(&directory.join(HOSTS_FILE), &hosts)?;
    replace(&directory.join(SLOTS_FILE), &slots)
}

/// A reader finds the old text or the new one, and never a part.
fn replace(file: &Path, text: &str) -> Outcome {
    let new = file.with_extension(std::process::id().to_string());
    let written = std::fs::write(&new, text).and_then(|()| std::fs::rename(&new, file));
    written.cannot(format!("write {}", file.display()))
}

fn read_first_nodes(directory: &Path) -> Outcome<FirstNodes> {
    if let Ok(first) = std::fs::read(directory.join(FIRST_NODES_FILE)) {
        return Ok(serde_json::from_slice(&first)?);
    }
    // A job that release 0.1 started has only its list of hosts.
    let file = directory.join(HOSTS_FILE);
    let hosts = std::fs::read_to_string(&file).cannot(format!("read {}", file.display()))?;
    let hosts = Vec::from_iter(hosts.lines());
    let node = |lines: &[&str]| JobNode {
        name: lines[0].into(),
        tasks: lines.len() as u32,
        cores: 1,
    };
    Ok(FirstNodes {
        listed: hosts.chunk_by(|a, b| a == b).map(node).collect(),
        unlisted: BTreeSet::new(),
    })
}

/// Makes the files list the nodes that the subinstance of `client` has now.
async fn update(client: &mut Client, directory: &Path, request: &ResourceRequest) -> Outcome {
    let FirstNodes {
        mut listed,
        unlisted,
    } = read_first_nodes(directory)?;
    let nodes = client.nodes().await?.into_iter();
    let nodes =
        nodes.filter(|node| node.state != NodeState::Down && !unlisted.contains(&node.name));
    let mut cores = BTreeMap::from_iter(nodes.map(|node| (node.name, node.cores)));
    let tasks = listed.iter().map(|node| node.tasks).max().unwrap_or(1);
    listed.retain(|node| cores.remove(&node.name).is_some());
    listed.extend(
        cores
            .into_iter()
            .map(|(name, cores)| JobNode { name, tasks, cores }),
    );
    write_lists(directory, request, &listed)
}

/// Updates the files of the job that this process runs in, so that the next command finds a change at once.
pub async fn update_now(client: &mut Client, job: &EnclosingJob) -> Outcome {
    let hosts = PathBuf::from(std::env::var_os(HOSTFILE).unwrap_or_default());
    update(client, hosts.parent().unwrap_or(&hosts), &job.request).await
}

/// Updates the files after each event of the subinstance. It never returns.
pub async fn follow<T>(mut client: Client, directory: &Path, request: &ResourceRequest) -> T {
    let mut seen = 0;
    loop {
        tokio::time::sleep(PAUSE).await;
        if let Ok(events) = client.event_log_page(seen, true).await
            && let Some(last) = events.last()
            && update(&mut client, directory, request).await.is_ok()
        {
            seen = last.cursor;
        }
    }
}
