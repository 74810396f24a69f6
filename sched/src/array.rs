//! Job arrays: the set of member indices, stored compactly, and the throttle, which limits how many members
//! run at once.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// The most members of one array.
pub const MAX_ARRAY_SIZE: usize = 100_000;

/// The indices and the throttle of a job array, as in `--array=0-15:4%2`.
///
/// Collect one from ascending indices, or parse one with [`parse_array`](crate::units::parse_array).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Array {
    /// The indices as ascending runs of `(first index, step, length)`. For example, 0, 4, 8 is `(0, 4, 3)`.
    runs: Vec<(u32, u32, u32)>,
    /// How many members may run at once.
    pub throttle: Option<u32>,
}

impl FromIterator<u32> for Array {
    /// Builds an array without a throttle. The indices must be in ascending order.
    fn from_iter<I: IntoIterator<Item = u32>>(indices: I) -> Self {
        let (mut runs, mut last) = (Vec::new(), 0);
        for index in indices {
            let gap = index.saturating_sub(std::mem::replace(&mut last, index));
            match runs.last_mut() {
                Some((_, step, length)) if gap > 0 && (*length == 1 || *step == gap) => {
                    (*step, *length) = (gap, *length + 1)
                }
                _ => runs.push((index, 1, 1)),
            }
        }
        let throttle = None;
        Self { runs, throttle }
    }
}

impl Array {
    /// The number of members.
    pub fn size(&self) -> u64 {
        self.runs.iter().map(|run| u64::from(run.2)).sum()
    }

    /// The members' indices, ascending.
    pub fn indices(&self) -> impl Iterator<Item = u32> {
        (self.runs.iter())
            .flat_map(|&(first, step, length)| (0..length).map(move |offset| first + offset * step))
    }

    /// The range from the lowest to the highest index, and the step if the indices are evenly spaced. Returns
    /// `None` if the array is invalid.
    pub fn bounds(&self) -> Option<(RangeInclusive<u32>, Option<u32>)> {
        self.check().ok()?;
        let (&(lowest, ..), &(first, step, length)) = self.runs.first().zip(self.runs.last())?;
        let highest = first + step * (length - 1);
        Some((lowest..=highest, (self.runs.len() == 1).then_some(step)))
    }

    /// How many members come before the one with this index, or `None` if there is no such member.
    pub fn position(&self, index: u32) -> Option<u64> {
        let before = self.runs.partition_point(|run| run.0 <= index);
        let (&(first, step, length), earlier) = self.runs[..before].split_last()?;
        let skipped: u64 = earlier.iter().map(|run| u64::from(run.2)).sum();
        let (offset, rest) = ((index - first) / step, (index - first) % step);
        (rest == 0 && offset < length).then_some(skipped + u64::from(offset))
    }

    /// Refuses a throttle of 0, and indices that are too few, too many, out of order or past `u32::MAX`.
    pub(crate) fn check(&self) -> Result<(), String> {
        let next_free = |min_index: u64, &(first, step, length): &(u32, u32, u32)| {
            let last = first.checked_add(step.checked_mul(length.checked_sub(1)?)?)?;
            (step > 0 && u64::from(first) >= min_index).then_some(u64::from(last) + 1)
        };
        let is_valid = self.runs.iter().try_fold(0, next_free).is_some()
            && (1..=MAX_ARRAY_SIZE as u64).contains(&self.size());
        match self.throttle {
            Some(0) => Err("an array must let at least one member run".into()),
            _ if is_valid => Ok(()),
            _ => Err(format!(
                "an array has from 1 to {MAX_ARRAY_SIZE} indices, in ascending order"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn runs_contain_exactly_their_indices(indices in btree_set(0..40_u32, 1..30)) {
            let array = Array::from_iter(indices.iter().copied());
            prop_assert_eq!(array.check(), Ok(()));
            prop_assert!(array.indices().eq(indices.iter().copied()));
            let (range, _) = array.bounds().unwrap();
            prop_assert_eq!(Some((range.start(), range.end())), indices.first().zip(indices.last()));
            for index in 0..41 {
                let position = indices.iter().position(|&other| other == index);
                prop_assert_eq!(array.position(index), position.map(|found| found as u64));
            }
        }
    }

    #[test]
    fn indices_out_of_order_are_refused() {
        for indices in [&[][..], &[1, 1], &[2, 4, 3]] {
            assert!(Array::from_iter(indices.iter().copied()).check().is_err());
        }
    }
}
