//! The resources that limits count and that jobs are charged for.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// No amount of one job is larger, so that the sums over all jobs cannot overflow.
pub(crate) const MAX_AMOUNT: u64 = 1 << 44;

/// A resource that limits count, and that jobs are charged for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResourceKind {
    /// 1 for each job.
    Jobs,
    /// Nodes, however little of them a job has.
    Nodes,
    /// Whole cores.
    Cpus,
    /// MiB of memory.
    Memory,
    /// GPUs of any model.
    Gpus,
    /// The sum of CPUs, memory and GPUs under the partition's [weights](crate::BillingWeights).
    Billing,
}

impl ResourceKind {
    /// Every kind, in order.
    pub const ALL: [Self; 6] = [
        Self::Jobs,
        Self::Nodes,
        Self::Cpus,
        Self::Memory,
        Self::Gpus,
        Self::Billing,
    ];

    /// The amount that stands for 1 of this resource. Billing is counted in thousandths, as weights may be
    /// fractions.
    pub const fn scale(self) -> u64 {
        match self {
            Self::Billing => 1000,
            _ => 1,
        }
    }
}

/// One value for each [`ResourceKind`], which is also the index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PerResource<T>([T; 6]);

/// Amounts of resources, each multiplied by its [`ResourceKind::scale`].
pub type ResourceAmounts = PerResource<u64>;

/// `amount × milliseconds × usage factor in thousandths` for each resource, which is `amount × microseconds`
/// at a usage factor of 1. These are integers, so that a sum does not depend on the order of its terms.
pub(crate) type ResourceTime = PerResource<i128>;

impl<T> PerResource<T> {
    /// The values that `value_of` gives for each kind.
    pub fn from_fn(value_of: impl FnMut(ResourceKind) -> T) -> Self {
        Self(ResourceKind::ALL.map(value_of))
    }
}

impl<T> Index<ResourceKind> for PerResource<T> {
    type Output = T;

    fn index(&self, kind: ResourceKind) -> &T {
        &self.0[kind as usize]
    }
}

impl<T> IndexMut<ResourceKind> for PerResource<T> {
    fn index_mut(&mut self, kind: ResourceKind) -> &mut T {
        &mut self.0[kind as usize]
    }
}

/// How many times its resources a job's time counts for, in budgets and in fair share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageFactor {
    /// The factor × 1000.
    #[serde(rename = "t")]
    pub thousandths: u32,
}

impl UsageFactor {
    /// The largest factor.
    pub const MAX: Self = Self {
        thousandths: 1_000_000,
    };

    /// The [`ResourceTime`] that `amount` uses in each millisecond.
    pub(crate) fn rate(self, amount: u64) -> i128 {
        i128::from(amount) * i128::from(self.thousandths)
    }

    /// The [`ResourceTime`] that `amount` uses in `duration`.
    pub(crate) fn time(self, amount: u64, duration: Duration) -> i128 {
        self.rate(amount) * duration.as_millis() as i128
    }
}

impl Default for UsageFactor {
    fn default() -> Self {
        Self { thousandths: 1000 }
    }
}
