//! How much of the history each user takes, and how much each may keep once the history is full.

use std::collections::BTreeSet;

use banyan_sched::User;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::HistorySegment;
use super::size::HistorySize;

/// What a user with any record takes for the entry in [`HistoryUsage::by_user`].
const USER_OVERHEAD: HistorySize = HistorySize {
    disk: 0,
    memory: 160,
};
/// An eviction frees 1 / `SLACK_DIVISOR` of the limit. It may have to rewrite every segment for that, so this
/// is also the most bytes that are rewritten for each byte that is archived.
const SLACK_DIVISOR: u64 = 16;
/// A history that is far above its limit shrinks by about this many times the size of each new segment. So a
/// disk that briefly seems small does not cost the whole history.
const SHRINK_FACTOR: u64 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct UserRecords {
    size: HistorySize,
    /// The names under which the uid has submitted jobs. Nodes may disagree about it, and it may change.
    names: Vec<String>,
}

/// The sums of the segments' [sizes](HistorySegment::sizes).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct HistoryUsage {
    by_user: OrdMap<u32, UserRecords>,
    total: HistorySize,
    /// The history is full above this size.
    ceiling: HistorySize,
    /// The size to which an eviction brings a full history.
    target: HistorySize,
}

impl HistoryUsage {
    pub fn total(&self) -> HistorySize {
        self.total
    }

    pub fn size_of(&self, uid: u32) -> HistorySize {
        (self.by_user.get(&uid)).map_or_else(HistorySize::default, |user| user.size)
    }

    pub fn is_full(&self) -> bool {
        self.total.exceeds(self.ceiling)
    }

    pub fn add(&mut self, segment: &HistorySegment) {
        for (uid, size) in segment.sizes() {
            let user = self.by_user.entry(uid).or_insert_with(|| {
                self.total = self.total + USER_OVERHEAD;
                UserRecords {
                    size: USER_OVERHEAD,
                    names: Vec::new(),
                }
            });
            (user.size, self.total) = (user.size + size, self.total + size);
        }
    }

    pub fn remove(&mut self, segment: &HistorySegment) {
        for (uid, size) in segment.sizes() {
            let Some(user) = self.by_user.get_mut(&uid) else {
                continue;
            };
            (user.size, self.total) = (user.size - size, self.total - size);
            if user.size == USER_OVERHEAD {
                self.by_user.remove(&uid);
                self.total = self.total - USER_OVERHEAD;
            }
        }
    }

    /// Remembers the name of a user who has records.
    pub fn add_name(&mut self, user: &User) {
        if let Some(UserRecords { names, .. }) = self.by_user.get_mut(&user.uid)
            && !names.contains(&user.name)
        {
            names.reserve_exact(1);
            names.push(user.name.clone());
        }
    }

    pub fn uids_of(&self, names_or_uids: &[String]) -> BTreeSet<u32> {
        let wanted = BTreeSet::from_iter(names_or_uids);
        let is_wanted = |user: &UserRecords| user.names.iter().any(|name| wanted.contains(name));
        let named = (self.by_user.iter()).filter_map(|(&uid, user)| is_wanted(user).then_some(uid));
        let numbers = names_or_uids.iter().filter_map(|text| text.parse().ok());
        named.chain(numbers).collect()
    }

    /// Sets the size at which the history is full, after a new segment has made it grow by `growth`.
    pub fn set_limit(&mut self, limit: HistorySize, growth: HistorySize) {
        let shrunk = (self.total).combine(growth, |total, growth| {
            total.saturating_sub(SHRINK_FACTOR.saturating_mul(growth))
        });
        self.ceiling = limit.combine(shrunk, u64::max);
        self.target =
            (self.ceiling).combine(limit, |ceiling, limit| ceiling - limit / SLACK_DIVISOR);
    }

    /// The most that each user may keep for a full history to shrink to its target, and the users who have
    /// more than that.
    pub fn allowance_and_users_above(&self) -> (HistorySize, BTreeSet<u32>) {
        let allowance = |amount: fn(HistorySize) -> u64| {
            let amounts = self.by_user.values().map(|user| amount(user.size));
            match amount(self.total) > amount(self.ceiling) {
                true => highest_cap(amounts.collect(), amount(self.target)),
                false => u64::MAX,
            }
        };
        let allowance = HistorySize {
            disk: allowance(|size| size.disk),
            memory: allowance(|size| size.memory),
        };
        let above = (self.by_user.iter()).filter(|(_, user)| user.size.exceeds(allowance));
        (allowance, above.map(|(&uid, _)| uid).collect())
    }

    /// Whether the sums are those of `segments`.
    pub fn is_sum_of<'a>(&self, segments: impl Iterator<Item = &'a HistorySegment>) -> bool {
        let mut expected = Self::default();
        segments.for_each(|segment| expected.add(segment));
        let is_right = |(&uid, user): (&u32, &UserRecords)| self.size_of(uid) == user.size;
        (self.total, self.by_user.len()) == (expected.total, expected.by_user.len())
            && expected.by_user.iter().all(is_right)
    }
}

/// The highest cap with Σ min(amount, cap) ≤ `room`.
fn highest_cap(mut amounts: Vec<u64>, mut room: u64) -> u64 {
    amounts.sort_unstable();
    for (index, &amount) in amounts.iter().enumerate() {
        let even_share = room / (amounts.len() - index) as u64;
        if amount > even_share {
            return even_share;
        }
        room -= amount;
    }
    u64::MAX
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_cap_is_the_highest_that_fits(amounts in vec(0..100_u64, 0..8), room in 0..400_u64) {
            let kept = |cap: u64| amounts.iter().map(|&amount| amount.min(cap)).sum::<u64>();
            let cap = highest_cap(amounts.clone(), room);
            prop_assert!(kept(cap) <= room);
            prop_assert!(cap == u64::MAX || kept(cap + 1) > room);
        }
    }
}
