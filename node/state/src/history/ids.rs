//! Sets of job ids.

use std::ops::Range;

use banyan_sched::JobId;
use serde::{Deserialize, Serialize};

/// A set of job ids, stored as ascending, disjoint ranges with exclusive ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobIdSet(Vec<(u64, u64)>);

impl FromIterator<Range<u64>> for JobIdSet {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut runs = Vec::from_iter(ranges.into_iter().map(|ids| (ids.start, ids.end)));
        runs.sort_unstable();
        runs.dedup_by(|next, run| {
            let is_joined = next.0 <= run.1;
            run.1 = if is_joined { run.1.max(next.1) } else { run.1 };
            is_joined
        });
        runs.shrink_to_fit();
        Self(runs)
    }
}

impl FromIterator<JobId> for JobIdSet {
    fn from_iter<I: IntoIterator<Item = JobId>>(ids: I) -> Self {
        ids.into_iter().map(|JobId(id)| id..id + 1).collect()
    }
}

impl JobIdSet {
    /// The ranges, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|&(start, end)| start..end)
    }

    /// The ids, in ascending order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = JobId> {
        self.ranges().flatten().map(JobId)
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the set contains the id.
    pub fn contains(&self, JobId(id): JobId) -> bool {
        self.count_within(id..id.saturating_add(1)) > 0
    }

    fn count_within(&self, ids: Range<u64>) -> u64 {
        let runs = self.0[self.0.partition_point(|run| run.1 <= ids.start)..].iter();
        let runs = runs.take_while(|run| run.0 < ids.end);
        runs.map(|run| run.1.min(ids.end) - run.0.max(ids.start))
            .sum()
    }
}

/// A small [`JobIdSet`] that takes two or three bytes of memory for each range, and is searched from its
/// start. It holds each range's distance from the previous one and its length, as LEB128 numbers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "JobIdSet", into = "JobIdSet")]
pub struct PackedIds(Box<[u8]>);

impl From<JobIdSet> for PackedIds {
    fn from(ids: JobIdSet) -> Self {
        let (mut bytes, mut previous_end) = (Vec::new(), 0);
        for (start, end) in ids.0 {
            for mut number in [start.wrapping_sub(previous_end), end.wrapping_sub(start)] {
                while number >= 0x80 {
                    bytes.push(number as u8 | 0x80);
                    number >>= 7;
                }
                bytes.push(number as u8);
            }
            previous_end = end;
        }
        Self(bytes[..].into())
    }
}

impl From<PackedIds> for JobIdSet {
    fn from(ids: PackedIds) -> Self {
        ids.ranges().collect()
    }
}

impl PackedIds {
    /// The ranges, in ascending order.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let append = |number: u64, byte: &u8| number << 7 | u64::from(byte & 0x7f);
        let numbers = self.0.split_inclusive(|byte| *byte < 0x80);
        let mut numbers = numbers.map(move |bytes| bytes.iter().rfold(0, append));
        let mut end = 0_u64;
        std::iter::from_fn(move || {
            let start = end.wrapping_add(numbers.next()?);
            end = start.wrapping_add(numbers.next()?);
            Some(start..end)
        })
    }

    /// The ids, in ascending order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = JobId> {
        self.ranges().flatten().map(JobId)
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, JobId(id): JobId) -> bool {
        let range = self.ranges().find(|ids| id < ids.end);
        range.is_some_and(|ids| ids.start <= id)
    }

    /// How many ids are in both sets.
    pub fn count_common(&self, other: &JobIdSet) -> u64 {
        let other_end = other.0.last().map_or(0, |run| run.1);
        let ranges = self.ranges().take_while(|ids| ids.start < other_end);
        ranges.map(|ids| other.count_within(ids)).sum()
    }

    pub(super) fn remove_all(&mut self, ids: &JobIdSet) {
        *self = JobIdSet::from_iter(self.iter().filter(|&id| !ids.contains(id))).into();
    }

    pub(super) fn memory(&self) -> u64 {
        self.0.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use banyan_base::cbor;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn runs_of_ids_count_as_sets_do(sets in [vec((0..30_u64, 1..5_u64), 0..6), vec((0..30_u64, 1..5_u64), 0..6)]) {
            let ranges = sets.map(|set| Vec::from_iter(set.into_iter().map(|(at, length)| at..at + length)));
            let [a, b] = ranges.clone().map(JobIdSet::from_iter);
            let [x, y] = ranges.map(|ranges| BTreeSet::from_iter(ranges.into_iter().flatten()));
            let packed = PackedIds::from(a.clone());
            prop_assert!(a.ranges().flatten().eq(x.iter().copied()));
            prop_assert!((0..40).all(|id| a.contains(JobId(id)) == x.contains(&id)));
            prop_assert!((0..40).all(|id| packed.contains(JobId(id)) == x.contains(&id)));
            prop_assert_eq!(packed.count_common(&b), x.intersection(&y).count() as u64);
        }

        #[test]
        fn packed_ids_are_stored_as_in_format_1(runs in vec((any::<u64>(), 1..64_u32, 1..999_u64), 0..9)) {
            let ranges = runs.into_iter().map(|(at, shift, length)| at >> shift..(at >> shift) + length);
            let stored = cbor::encode(&JobIdSet::from_iter(ranges));
            let packed: PackedIds = cbor::decode(&stored).unwrap();
            prop_assert_eq!(cbor::encode(&packed), stored);
        }
    }
}
