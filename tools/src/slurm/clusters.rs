//! `-M`. The instance is the cluster `banyan`, and each of its children is a cluster of the child's name.

use std::cell::RefCell;

use banyan_api::Client;
use banyan_protocol::slurm::CLUSTER_NAME;

use crate::failure::{Failure, Outcome};
use crate::instances::Instances;

/// The variables that give `-M` a default.
pub const VARIABLES: [&str; 2] = ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"];

thread_local! {
    static ADDRESSED_CHILD: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// The name of the cluster that the command addresses at the moment.
pub fn cluster_name() -> String {
    (ADDRESSED_CHILD.with_borrow(Clone::clone)).unwrap_or_else(|| CLUSTER_NAME.into())
}

/// Sets what [`cluster_name`] returns. `None` is the instance itself.
pub fn set_addressed_child(name: Option<&str>) {
    ADDRESSED_CHILD.set(name.map(String::from));
}

/// Whether an entry of `-M` means a child. `all` means the instance itself, whose listings already have the jobs
/// that it has delegated. A child would list those again, under other ids.
pub fn is_child(name: &str) -> bool {
    !["", "all", "-1", CLUSTER_NAME].contains(&name)
}

/// Fails unless the default instance has the child that `name` begins with. `message` words the failure, given a
/// phrase that lists the clusters.
pub async fn require_child(
    instances: &Instances,
    name: &str,
    message: impl FnOnce(String) -> String,
) -> Outcome {
    let read = async |client: Client| Ok(client.on_notice(|_| {}).federation().await?.children);
    let children = instances.in_default(read).await?;
    let names = Vec::from_iter(children.iter().map(|child| &*child.name));
    if name
        .split('/')
        .next()
        .is_some_and(|first| names.contains(&first))
    {
        return Ok(());
    }
    Err(Failure::new(message(match names.join(", ") {
        names if names.is_empty() => format!("the only cluster is {CLUSTER_NAME}"),
        names => format!("the clusters are {CLUSTER_NAME}, {names}"),
    })))
}
