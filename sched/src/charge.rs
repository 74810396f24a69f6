//! What an attempt holds, and the charges that it gives rise to.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    BillingWeights, JobId, JobSpec, ResourceAmounts, ResourceKind, Resources, Timestamp,
    UsageFactor,
};

/// What a job that has left the queue holds, and has not been charged for yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    /// This shrinks as the job's tasks end on its nodes. It does not count spare nodes. For a delegated job,
    /// it is what the job would get on the child's nodes if they were idle.
    pub held: ResourceAmounts,
    /// The job's CPUs at its start.
    pub job_cpus: u64,
    /// The weights that gave the billing in `held`, unless they are the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub billing_weights: Option<Box<BillingWeights>>,
    /// The usage factor that the job's QOS had when the job left the queue.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub usage_factor: UsageFactor,
    /// Whether the job left the queue without a time limit, so that no budget has kept time for it. A limit
    /// that it gets later, from an update or from its deadline, does not change that.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_open_ended: bool,
    /// Whether the job left the queue under cluster version 1. It counts for limits, but is not charged.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_uncharged: bool,
    /// For a remote or a delegated job: for how long it has held the nodes or parts that have ended.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub(crate) ended: MeanTime,
}

/// The mean of several times, each weighted by the cores that were held for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MeanTime {
    cores: u64,
    core_millis: u64,
}

impl MeanTime {
    /// A job that holds no core counts as holding one.
    pub fn add(&mut self, cores: u64, time: Duration) {
        let (cores, millis) = (cores.max(1), time.as_millis().try_into());
        let core_millis = cores.saturating_mul(millis.unwrap_or(u64::MAX));
        self.cores = self.cores.saturating_add(cores);
        self.core_millis = self.core_millis.saturating_add(core_millis);
    }

    /// `None` until a time has been added.
    pub fn get(self) -> Option<Duration> {
        (self.core_millis.checked_div(self.cores)).map(Duration::from_millis)
    }
}

impl Holding {
    pub(crate) fn new(
        held: ResourceAmounts,
        usage_factor: UsageFactor,
        is_open_ended: bool,
    ) -> Self {
        Self {
            held,
            job_cpus: held[ResourceKind::Cpus],
            billing_weights: None,
            usage_factor,
            is_open_ended,
            is_uncharged: false,
            ended: MeanTime::default(),
        }
    }

    /// See [`Self::is_uncharged`].
    pub(crate) fn uncharged(held: ResourceAmounts) -> Self {
        Self {
            is_uncharged: true,
            ..Self::new(held, UsageFactor { thousandths: 0 }, false)
        }
    }

    /// Removes and returns the part that is on one node. Billing is split by CPUs. The last node takes all
    /// that is left, so the parts add up to the whole.
    pub(crate) fn take_node(&mut self, resources: &Resources) -> ResourceAmounts {
        use ResourceKind::{Billing, Cpus, Nodes};
        if self.held[Nodes] <= 1 {
            return std::mem::take(&mut self.held);
        }
        let mut part = ResourceAmounts::on_node(resources);
        let weighted = u128::from(self.held[Billing]) * u128::from(part[Cpus]);
        part[Billing] = (weighted / u128::from(self.held[Cpus].max(1))) as u64;
        for kind in ResourceKind::ALL {
            part[kind] = part[kind].min(self.held[kind]);
            self.held[kind] -= part[kind];
        }
        part
    }
}

/// Resources that one attempt has held for a span of time. An attempt is charged once for each node, when its
/// tasks there have ended or are lost. A delegated attempt is charged once for all its nodes, for the mean
/// of the times that the children have measured.
#[derive(Clone, Debug)]
pub struct Charge {
    /// The job.
    pub job: JobId,
    /// The job's spec, whose labels name the account, the QOS and the workload key.
    pub spec: Arc<JobSpec>,
    /// The uid of the job's owner.
    pub uid: u32,
    /// The name of the job's owner.
    pub user: String,
    /// The attempt's partition.
    pub partition: String,
    /// When the attempt began.
    pub began: Timestamp,
    /// For how long the resources were held.
    pub duration: Duration,
    /// The resources, without the usage factor. Exactly one charge of an attempt has [`ResourceKind::Jobs`].
    pub held: ResourceAmounts,
    /// The CPUs of the whole attempt at its start.
    pub job_cpus: u64,
    /// Whose nodes the resources are on.
    pub place: ChargePlace,
}

/// Whose nodes a [`Charge`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChargePlace {
    /// The instance's own nodes.
    Own,
    /// The nodes that a delegated job has had.
    Delegated,
    /// The instance's own nodes, for a [local part](JobSpec::is_local_part). This counts only for the nodes'
    /// time, because the user pays the `Delegated` charge of the whole job.
    LocalPart,
}
