//! Fractions of cores and of GPUs, for jobs that share them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::sparse::SharedDefault;

/// The most jobs that may share a core.
pub const MAX_JOBS_PER_CORE: u32 = 16;
/// The parts of a whole core. Every number up to [`MAX_JOBS_PER_CORE`] divides this.
pub(crate) const PARTS_PER_CORE: u64 = 720_720;
/// In what is free on a node, marks a shared GPU as having no room.
pub(crate) const ALL_SHARDS: u64 = u32::MAX as u64;
/// The generic resource that divides a node's GPUs. A node with 2 GPUs and `shard:8` has 4 shards on each.
pub const SHARD: &str = "shard";

/// The fractions of cores and GPUs that jobs hold.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fractions {
    /// A job that shares each of its cores with n − 1 others holds 1/n of the parts of each. While this is not
    /// 0 on a node, only jobs that share their cores may start there.
    pub core_parts: u64,
    /// The shards on each GPU. No count is 0. The key only tells one node's shared GPUs apart: the keeper
    /// chooses the device.
    pub shards: BTreeMap<u32, u64>,
}

impl SharedDefault for Fractions {
    fn shared_default() -> &'static Self {
        static DEFAULT: LazyLock<Fractions> = LazyLock::new(Fractions::default);
        &DEFAULT
    }
}

impl Fractions {
    pub(crate) fn add(&mut self, other: &Self) {
        self.core_parts += other.core_parts;
        for (&gpu, &count) in &other.shards {
            *self.shards.entry(gpu).or_default() += count;
        }
    }

    pub(crate) fn subtract(&mut self, other: &Self) {
        self.core_parts = self.core_parts.saturating_sub(other.core_parts);
        self.shards.retain(|gpu, count| {
            *count = count.saturating_sub(other.shards_on(*gpu));
            *count > 0
        });
    }

    pub(crate) fn raise_to(&mut self, other: &Self) {
        let mut excess = other.clone();
        excess.subtract(self);
        self.add(&excess);
    }

    /// Makes these the fractions that are held now or `later`. `free_gpus` has the whole GPUs that are free at
    /// those times. A GPU that is shared at only one of them has no room unless it is free at the other.
    pub(crate) fn narrow_to(&mut self, later: &Self, free_gpus: [u32; 2]) {
        let mut taken = Vec::new();
        for ((one, other), free) in [(later, &*self), (&*self, later)]
            .into_iter()
            .zip(free_gpus)
        {
            let only_in_one = one
                .shards
                .keys()
                .filter(|gpu| !other.shards.contains_key(gpu));
            if only_in_one.clone().count() > free as usize {
                taken.extend(only_in_one.map(|&gpu| (gpu, ALL_SHARDS)));
            }
        }
        self.raise_to(later);
        self.shards.extend(taken);
    }

    pub(crate) fn shards_on(&self, gpu: u32) -> u64 {
        self.shards.get(&gpu).copied().unwrap_or(0)
    }
}
