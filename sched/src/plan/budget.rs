//! Limits the work of one pass, and chooses which partition the pass gives up on when the limit is reached.

use std::collections::BTreeMap;

use crate::MAX_PARTITIONS;

/// The work that a pass may do, and how much of it each partition has used. One unit of work is the cost of
/// examining one node.
pub struct WorkBudget {
    /// The limit with which a pass begins.
    base: u64,
    /// When the resource map's work exceeds this, the pass drops a partition: it considers no more jobs
    /// there.
    pub limit: u64,
    /// The work that has been spent on the jobs of each partition.
    spent: [u64; MAX_PARTITIONS],
    /// A bit mask of the partitions that have not been dropped.
    pub active_partitions: u64,
    partition_count: u64,
    /// The work that has been spent on backfill slots, and on searches for victims. It does not count toward
    /// `limit`, so that neither can keep a job from free resources. No more slots are made once the two
    /// together reach `base / 2`.
    for_slots: u64,
    for_preemption: u64,
    /// The parts of `for_preemption`, by uid.
    for_preemption_by_user: BTreeMap<u32, u64>,
}

impl WorkBudget {
    pub fn new(base: u64, partitions: usize) -> Self {
        Self {
            base,
            limit: base,
            spent: [0; MAX_PARTITIONS],
            active_partitions: u64::MAX
                >> (u64::BITS as usize - partitions.clamp(1, MAX_PARTITIONS)),
            partition_count: partitions as u64,
            for_slots: 0,
            for_preemption: 0,
            for_preemption_by_user: BTreeMap::new(),
        }
    }

    /// Resets the budget so that the pass can continue with new jobs. Dropped partitions stay dropped.
    pub fn renew(&mut self) {
        (self.limit, self.spent, self.for_preemption) = (self.base, [0; MAX_PARTITIONS], 0);
        self.for_preemption_by_user.clear();
    }

    /// Whether a pass that has done `work` can afford to keep or improve backfill slots, and still reach
    /// other jobs.
    pub fn has_headroom(&self, work: u64) -> bool {
        work < self.base / 3
    }

    pub fn allows_slots(&self) -> bool {
        self.for_slots + self.for_preemption < self.base / 2
    }

    pub fn charge_slots(&mut self, work: u64) {
        self.limit += work.min((self.base / 2).saturating_sub(self.for_slots));
        self.for_slots += work;
    }

    /// Counts other work against the allowance of the slots.
    pub fn take_from_slots(&mut self, work: u64) {
        self.for_slots += work;
    }

    /// A user has a quarter of the allowance, so that jobs which cannot start do not use it up for everyone.
    pub fn allows_preemption(&self, uid: u32) -> bool {
        let own = self.for_preemption_by_user.get(&uid);
        self.for_preemption < self.base / 2 && own.is_none_or(|&work| work < self.base / 8)
    }

    pub fn charge_preemption(&mut self, uid: u32, work: u64) {
        *self.for_preemption_by_user.entry(uid).or_default() += work;
        (self.limit, self.for_preemption) = (self.limit + work, self.for_preemption + work);
    }

    /// Adds `work` to each partition in the bit mask `partitions`.
    pub fn charge(&mut self, partitions: u64, work: u64) {
        set_bits(partitions).for_each(|index| self.spent[index] += work);
    }

    /// Drops the partition that has cost most, and returns its bit. Returns `None`, and drops nothing, if
    /// only one partition is left. The other partitions get `2 × base / max(partition count, 8)` more units
    /// of work, so a whole pass costs at most `4 × base`.
    pub fn drop_costliest(&mut self, work: u64) -> Option<u64> {
        let costliest = set_bits(self.active_partitions).max_by_key(|&index| self.spent[index]);
        let bit = Some(1 << costliest?).filter(|&bit| bit != self.active_partitions)?;
        self.active_partitions &= !bit;
        self.limit = work + 2 * self.base / self.partition_count.max(8);
        Some(bit)
    }
}

/// The indices of the bits that are set, ascending.
pub fn set_bits(bits: u64) -> impl Iterator<Item = usize> {
    let rests = std::iter::successors(Some(bits), |rest| Some(rest & rest.checked_sub(1)?));
    (rests.take_while(|&rest| rest != 0)).map(|rest| rest.trailing_zeros() as usize)
}
