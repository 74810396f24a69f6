//! Amounts of resources, and arithmetic on them.

use std::collections::BTreeMap;
use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use crate::fractions::{ALL_SHARDS, PARTS_PER_CORE};
use crate::{Fractions, Gres, SHARD, Sparse};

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
    /// The fractions that are held. In what is free on a node, they are those that its jobs hold. A job's
    /// shared cores count in `cores` too, but its shared GPU does not count in `gpus`.
    pub fractions: Sparse<Fractions>,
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

    /// Whether these resources, or the jobs beside what is free, share their cores.
    pub(crate) fn shares_cores(&self) -> bool {
        self.fractions.core_parts > 0
    }

    /// Whether these resources allow only some kinds of jobs beside them.
    pub(crate) fn restricts_neighbours(&self) -> bool {
        self.owner.is_some() || self.shares_cores()
    }

    /// The GPUs that limits and charges count. A part of a GPU counts as one.
    pub fn counted_gpus(&self) -> u32 {
        self.gpus + self.fractions.shards.len() as u32
    }

    /// Only the cores, which is what a suspended job does not use.
    pub(crate) fn only_cores(&self) -> Self {
        let mut cores = Self {
            cores: self.cores,
            owner: self.owner,
            ..Self::default()
        };
        if self.shares_cores() {
            cores.fractions.core_parts = self.fractions.core_parts;
        }
        cores
    }

    /// For what is free on a node of this `capacity`: whether a job with this owner, which shares its cores or
    /// not, may join the node's jobs.
    pub(crate) fn admits(&self, owner: Option<u32>, shares_cores: bool, capacity: &Self) -> bool {
        (self.owner, self.shares_cores()) == (owner, shares_cores) || self.cores >= capacity.cores
    }

    /// For what is free on a node of this `capacity`: how many cores a job can get that shares each with up to
    /// `jobs_per_core − 1` others.
    pub(crate) fn cores_to_share(&self, jobs_per_core: u32, capacity: &Self) -> u32 {
        let parts = self.free_core_parts(capacity) * u64::from(jobs_per_core);
        (parts / PARTS_PER_CORE).min(capacity.cores.into()) as u32
    }

    fn free_core_parts(&self, capacity: &Self) -> u64 {
        match self.shares_cores() || self.cores >= capacity.cores {
            true => (u64::from(capacity.cores) * PARTS_PER_CORE)
                .saturating_sub(self.fractions.core_parts),
            false => 0,
        }
    }

    /// For what is free on a node of this `capacity`: the GPU from which to take `count` shards. That is the
    /// fullest shared GPU that has room, or else a free one.
    pub(crate) fn gpu_for_shards(&self, count: u64, capacity: &Self) -> Option<u32> {
        let most_in_use = capacity.shards_per_gpu().checked_sub(count)?;
        let shared = &self.fractions.shards;
        let with_room = shared.iter().filter(|(_, in_use)| **in_use <= most_in_use);
        let fullest = with_room
            .max_by_key(|(_, in_use)| **in_use)
            .map(|(&gpu, _)| gpu);
        fullest.or_else(|| {
            (0..)
                .find(|gpu| !shared.contains_key(gpu))
                .filter(|_| self.gpus > 0)
        })
    }

    /// For a node's capacity.
    pub(crate) fn shards_per_gpu(&self) -> u64 {
        self.count_of(SHARD)
            .checked_div(self.gpus.into())
            .unwrap_or(0)
    }

    /// For what a job needs: moves its shards, if it has any, to a GPU that has room in `free`.
    pub(crate) fn on_gpu_with_room(mut self, free: &Self, capacity: &Self) -> Self {
        if let Some(&count) = self.fractions.shards.values().next()
            && let Some(gpu) = free.gpu_for_shards(count, capacity)
        {
            self.fractions.shards = [(gpu, count)].into();
        }
        self
    }

    /// For what is free on a node of this `capacity`: whether a job may take `needed`.
    pub(crate) fn has_room_for(&self, needed: &Self, capacity: &Self) -> bool {
        if needed.cores > 0 && !self.admits(needed.owner, needed.shares_cores(), capacity) {
            return false;
        } else if !needed.fractions.is_set() {
            return self.covers(needed);
        }
        let mut whole = needed.clone();
        if needed.shares_cores() {
            whole.cores = 0;
        }
        let has_shards = |(&gpu, &count): (&u32, &u64)| {
            let in_use = self.fractions.shards_on(gpu);
            in_use + count <= capacity.shards_per_gpu() && (in_use > 0 || self.gpus > 0)
        };
        self.covers(&whole)
            && needed.fractions.core_parts <= self.free_core_parts(capacity)
            && needed.fractions.shards.iter().all(has_shards)
    }

    /// For a node's capacity: what is free while `used` is allocated.
    pub(crate) fn left_by(&self, used: &Self) -> Self {
        let mut free = self.clone();
        free.take(used);
        free
    }

    /// For what is free on a node: removes what a job gets.
    pub(crate) fn take(&mut self, taken: &Self) {
        let mut held = std::mem::take(&mut self.fractions);
        *self -= taken;
        self.owner = self.owner.or(taken.owner);
        if taken.fractions.is_set() {
            let shared_gpus = held.shards.len();
            held.add(&taken.fractions);
            let needed = (held.shards.len() - shared_gpus) as u32;
            if needed > self.gpus {
                // A job waits for a victim's GPU, and nobody can join it there yet.
                held.shards
                    .values_mut()
                    .for_each(|count| *count = ALL_SHARDS);
            }
            self.gpus = self.gpus.saturating_sub(needed);
        }
        self.fractions = held;
    }

    /// For what is free on a node now: keeps only what is free `later` too.
    pub(crate) fn narrow_to(&mut self, later: &Self) {
        let mut held = std::mem::take(&mut self.fractions);
        if held.is_set() || later.fractions.is_set() {
            held.narrow_to(&later.fractions, [self.gpus, later.gpus]);
        }
        self.limit_to(later);
        (self.owner, self.fractions) = (later.owner, held);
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
        if other.cores > self.cores {
            (self.cores, self.owner) = (other.cores, self.owner.or(other.owner));
        }
        self.gpus = self.gpus.max(other.gpus);
        self.memory = self.memory.max(other.memory);
        if other.fractions.is_set() {
            self.fractions.raise_to(&other.fractions);
        }
        for (name, &count) in &other.others {
            if count > self.count_of(name) {
                self.others.insert(name.clone(), count);
            }
        }
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.cores += other.cores;
        self.owner = self.owner.or(other.owner);
        self.gpus += other.gpus;
        self.memory = self.memory.saturating_add(other.memory);
        if other.fractions.is_set() {
            self.fractions.add(&other.fractions);
        }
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
        if other.fractions.is_set() && self.fractions.is_set() {
            self.fractions.subtract(&other.fractions);
        }
        if !other.others.is_empty() {
            self.others.retain(|name, count| {
                *count = count.saturating_sub(other.count_of(name));
                *count > 0
            });
        }
    }
}
