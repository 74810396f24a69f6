//! The accounts, members and QOS of the cluster, for `sacctmgr` and `sshare`.

use std::collections::BTreeMap;

use banyan_api::Client;
use banyan_sched::{AssociationId, AssociationInfo, QosInfo, ResourceKind};

use super::cluster::Cluster;
use crate::failure::Outcome;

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
    /// In the order of the tree, and so with the root account first.
    pub associations: Vec<AssociationInfo>,
    /// In the order in which they were added.
    pub qos: Vec<QosInfo>,
    positions: BTreeMap<AssociationId, usize>,
    account_positions: BTreeMap<String, usize>,
    member_positions: BTreeMap<String, Vec<usize>>,
}

impl Accounts {
    /// Reads them from the cluster.
    pub async fn read(cluster: &Cluster) -> Outcome<Self> {
        let read =
            async |client: &mut Client| Ok((client.associations().await?, client.qos().await?));
        let (associations, qos) = cluster.call(read).await?;
        let mut accounts = Self {
            qos,
            ..Self::default()
        };
        for (position, association) in associations.iter().enumerate() {
            accounts.positions.insert(association.id, position);
            match user_of(association) {
                Some(user) => {
                    (accounts.member_positions.entry(user.into()).or_default()).push(position)
                }
                None => {
                    _ = (accounts.account_positions).insert(association.account.clone(), position)
                }
            }
        }
        accounts.associations = associations;
        Ok(accounts)
    }

    /// The account of this name, in either case.
    pub fn account(&self, name: &str) -> Option<&AssociationInfo> {
        let position = self.account_positions.get(&name.to_ascii_lowercase())?;
        self.associations.get(*position)
    }

    /// The QOS of this name, in either case.
    pub fn find_qos(&self, name: &str) -> Option<&QosInfo> {
        (self.qos.iter()).find(|qos| qos.name.eq_ignore_ascii_case(name))
    }

    /// A user's memberships.
    pub fn memberships(&self, user: &str) -> impl Iterator<Item = &AssociationInfo> + use<'_> {
        let positions = self.member_positions.get(user).into_iter().flatten();
        positions.map(|&position| &self.associations[position])
    }

    /// The account above an association.
    pub fn parent(&self, association: &AssociationInfo) -> Option<&AssociationInfo> {
        self.associations
            .get(*self.positions.get(&association.parent?)?)
    }

    /// The association, and then each account above it.
    pub fn ancestry<'a>(
        &'a self,
        association: &'a AssociationInfo,
    ) -> impl Iterator<Item = &'a AssociationInfo> {
        std::iter::successors(Some(association), |below| self.parent(below))
    }
}

/// The user, if the association is a member.
pub fn user_of(association: &AssociationInfo) -> Option<&str> {
    Some(&association.user.as_ref()?.0)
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
