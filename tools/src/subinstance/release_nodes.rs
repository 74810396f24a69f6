//! `node release`: a `batch` or `alloc` job gives nodes back before it ends.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::{Change, ErrorKind, Request};
use banyan_sched::hostlist;

use super::{EnclosingJob, host_files};
use crate::failure::{Failure, Outcome};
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
    // Once the nodes are removed, a new job that needs them is refused instead of waiting for ever.
    for _ in 0..MAX_POLLS {
        let hosts = hosts.clone();
        let remove = Request::Change(Change::NodeRemove { hosts });
        match client.call(remove).await {
            Err(error) if error.kind() == Some(ErrorKind::Refused) => {
                tokio::time::sleep(POLL_INTERVAL).await
            }
            removed => {
                removed?;
                return host_files::update_now(&mut client, &enclosing_job).await;
            }
        }
    }
    Err(Failure::new(format!(
        "{hosts} is given back, but its agents still answer"
    )))
}
