//! Amounts of resources, and arithmetic on them.

use std::collections::BTreeMap;
use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use crate::Gres;

/// An amount of each resource, such as a node's capacity, or what is allocated or free there. A set of
/// licences uses only `others`.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// Cores.
    pub cores: u32,
    /// GPUs.
    pub gpus: u32,
    /// MiB of memory.
    pub memory: u64,
    /// Generic resources other than GPUs, or licences, by name. No count is 0.
    pub others: BTreeMap<String, u64>,
    /// The [owner](crate::Refinements::owner) of the jobs that have these resources. In what is free on a
    /// node, it is the owner of the jobs that have the rest. All jobs on a node have the same owner, or none.
    pub owner: Option<u32>,
}

impl Resources {
    /// An amount that has only `others`. Counts of 0 are left out.
    pub fn from_counts<'a>(others: impl IntoIterator<Item = (&'a String, u64)>) -> Self {
        let others = others.into_iter().filter(|&(_, count)| count > 0);
        Self {
            others: others.map(|(name, count)| (name.clone(), count)).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn from_gres(list: &[Gres]) -> Self {
        Self::from_counts(list.iter().map(|gres| (&gres.name, gres.count)))
    }

    /// The count of `name` in `others`, or 0.
    pub fn count_of(&self, name: &str) -> u64 {
        self.others.get(name).copied().unwrap_or(0)
    }

    /// Whether `self` has at least as much of every resource as `other`.
    pub fn covers(&self, other: &Self) -> bool {
        self.cores >= other.cores
            && self.gpus >= other.gpus
            && self.memory >= other.memory
            && (other.others.iter()).all(|(name, &count)| self.count_of(name) >= count)
    }

    /// For what is free on a node of this `capacity`: whether a job with this owner may join the node's jobs.
    pub(crate) fn admits(&self, owner: Option<u32>, capacity: &Self) -> bool {
        self.owner == owner || self.cores >= capacity.cores
    }

    /// For what is free on a node of this `capacity`: whether a job may take `needed`.
    pub(crate) fn has_room_for(&self, needed: &Self, capacity: &Self) -> bool {
        self.covers(needed) && (needed.cores == 0 || self.admits(needed.owner, capacity))
    }

    /// For a node's capacity: what is free while `used` is allocated.
    pub(crate) fn left_by(&self, used: &Self) -> Self {
        let mut free = self.clone();
        free.take(used);
        free
    }

    /// For what is free on a node: removes what a job gets.
    pub(crate) fn take(&mut self, taken: &Self) {
        *self -= taken;
        self.owner = self.owner.or(taken.owner);
    }

    /// `self - other` for each resource, stopping at 0.
    pub fn saturating_sub(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest -= other;
        rest
    }

    /// Sets each resource to `min(self, other)`.
    pub fn limit_to(&mut self, other: &Self) {
        *self -= &self.saturating_sub(other);
    }

    /// Sets each resource to `max(self, other)`.
    pub(crate) fn raise_to(&mut self, other: &Self) {
        *self += &other.saturating_sub(self);
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.cores += other.cores;
        self.owner = self.owner.or(other.owner);
        self.gpus += other.gpus;
        self.memory = self.memory.saturating_add(other.memory);
        for (name, &count) in &other.others {
            let own = self.others.entry(name.clone()).or_default();
            *own = own.saturating_add(count);
        }
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.cores = self.cores.saturating_sub(other.cores);
        self.owner.take_if(|_| self.cores == 0);
        self.gpus = self.gpus.saturating_sub(other.gpus);
        self.memory = self.memory.saturating_sub(other.memory);
        if !other.others.is_empty() {
            self.others.retain(|name, count| {
                *count = count.saturating_sub(other.count_of(name));
                *count > 0
            });
        }
    }
}
