//! The size of a job, in the resources that limits count.

use serde::{Deserialize, Serialize};

use crate::amounts::MAX_AMOUNT;
use crate::{ResourceAmounts, ResourceKind, Resources};

impl ResourceAmounts {
    /// What a job has on one node. It counts no job and no billing.
    pub(crate) fn on_node(resources: &Resources) -> Self {
        Self::from_fn(|kind| match kind {
            ResourceKind::Nodes => 1,
            ResourceKind::Cpus => resources.cores.into(),
            ResourceKind::Memory => resources.memory.min(MAX_AMOUNT),
            ResourceKind::Gpus => resources.counted_gpus().into(),
            ResourceKind::Jobs | ResourceKind::Billing => 0,
        })
    }
}

/// What a job holds, or would hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSize {
    /// The sum over all its nodes.
    pub total: ResourceAmounts,
    /// For each resource, the most that it has on any one node.
    pub per_node: ResourceAmounts,
}

impl JobSize {
    /// The size of a job that has these resources, one for each node. Its billing is not set yet.
    pub(crate) fn of<R: std::borrow::Borrow<Resources>>(
        nodes: impl IntoIterator<Item = R>,
    ) -> Self {
        let mut size = Self::default();
        size.total[ResourceKind::Jobs] = 1;
        for resources in nodes {
            let amounts = ResourceAmounts::on_node(resources.borrow());
            for kind in ResourceKind::ALL {
                size.total[kind] = (size.total[kind] + amounts[kind]).min(MAX_AMOUNT);
                size.per_node[kind] = size.per_node[kind].max(amounts[kind]);
            }
        }
        size
    }
}
