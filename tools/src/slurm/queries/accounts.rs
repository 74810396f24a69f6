//! The accounts, members and QOS of the cluster, for `sacctmgr` and `sshare`.

use std::collections::BTreeMap;

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_sched::{AssociationInfo, QosInfo, ResourceKind};

use crate::accounts::Tree;

/// Slurm's trackable resources that Banyan has, each with its name and its id, in the order of the ids.
pub const TRES: [(ResourceKind, &str, u32); 5] = [
    (ResourceKind::Cpus, "cpu", 1),
    (ResourceKind::Memory, "mem", 2),
    (ResourceKind::Nodes, "node", 4),
    (ResourceKind::Billing, "billing", 5),
    (ResourceKind::Gpus, "gres/gpu", 1001),
];

/// All associations and QOS, as they were when a command began.
#[derive(Default)]
pub struct Accounts {
    /// The accounts and members.
    pub tree: Tree,
    /// In the order in which they were added.
    pub qos: Vec<QosInfo>,
}

impl Accounts {
    /// Lists the instance's associations and QOS.
    pub async fn fetch(client: &mut Client) -> Result<Self, Error> {
        let (tree, qos) = (Tree::fetch(client).await?, client.qos().await?);
        Ok(Self { tree, qos })
    }

    /// The QOS of this name, in either case.
    pub fn find_qos(&self, name: &str) -> Option<&QosInfo> {
        (self.qos.iter()).find(|qos| qos.name.eq_ignore_ascii_case(name))
    }
}

/// Pairs each of `rows`, which are in the order of the tree, with the number of unbroken levels above it that
/// are among them.
pub fn with_depths<'a>(
    rows: impl IntoIterator<Item = &'a AssociationInfo>,
) -> impl Iterator<Item = (&'a AssociationInfo, usize)> {
    let mut depths = BTreeMap::new();
    rows.into_iter().map(move |row| {
        let above = row.parent.and_then(|parent| depths.get(&parent));
        let depth = above.map_or(0, |depth| depth + 1);
        depths.insert(row.id, depth);
        (row, depth)
    })
}
