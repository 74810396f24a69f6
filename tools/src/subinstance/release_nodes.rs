//! `node release`: a `batch` or `alloc` job gives nodes back before it ends.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::{Change, ErrorKind, Request};
use banyan_protocol::subinstance::HOSTFILE;
use banyan_sched::hostlist;

use super::{EnclosingJob, SLOTS_FILE};
use crate::failure::{Context, Failure, Outcome};
use crate::{admin, calls};

/// The pause between tries to remove the released nodes. Removal is refused until they are down.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLLS: u32 = 600;

/// Drains `hosts`, waits until they are idle, returns them to the enclosing instance, and removes them
/// from the subinstance.
pub async fn release_nodes(mut client: Client, hosts: String) -> Outcome {
    let enclosing_job = EnclosingJob::required_by("`banyan node release`")?;
    let names = BTreeSet::from_iter(hostlist::expand(&hosts)?);
    let nodes = client.nodes().await?;
    let mut voters = nodes.iter().filter(|node| node.council);
    if let Some(first) = voters.find(|node| names.contains(&node.name)) {
        return Err(Failure::new(format!(
            "the command of job {} runs on {}, so that node must stay",
            enclosing_job.id, first.name
        )));
    }
    admin::drain_nodes(&mut client, &hosts, Some("being given back".into()), true).await?;
    let release = Change::ReleaseNodes {
        job: enclosing_job.id.into(),
        hosts: hosts.clone(),
    };
    calls::change(&mut enclosing_job.parent_client(), release).await?;
    let hosts_file = PathBuf::from(std::env::var_os(HOSTFILE).unwrap_or_default());
    // A job that release 0.1 started has no file of slots.
    let slots_file = Some(hosts_file.with_file_name(SLOTS_FILE)).filter(|file| file.exists());
    for file in slots_file.iter().chain([&hosts_file]) {
        remove_from_file(file, &names).cannot(format!("update {}", file.display()))?;
    }
    // Once the nodes are removed, a new job that needs them is refused instead of waiting for ever.
    for _ in 0..MAX_POLLS {
        let hosts = hosts.clone();
        let remove = Request::Change(Change::NodeRemove { hosts });
        match client.call(remove).await {
            Err(error) if error.kind() == Some(ErrorKind::Refused) => {
                tokio::time::sleep(POLL_INTERVAL).await
            }
            removed => return Ok(removed.map(drop)?),
        }
    }
    Err(Failure::new(format!(
        "{hosts} is given back, but its agents still answer"
    )))
}

/// Removes the released nodes from a host file, so that `mpirun` does not wait for them.
fn remove_from_file(path: &Path, names: &BTreeSet<String>) -> std::io::Result<()> {
    let hosts = std::fs::read_to_string(path)?;
    let left = hosts
        .split_inclusive('\n')
        .filter(|line| !names.contains(line.trim_end()));
    std::fs::write(path, String::from_iter(left))
}
