//! Two operations of slices that [`Vector`] lacks.

use std::cmp::Ordering;

use imbl::Vector;

/// The index of the first item for which `is_before` is false, found by binary search.
pub fn partition_point<T: Clone>(items: &Vector<T>, is_before: impl Fn(&T) -> bool) -> usize {
    let found = items.binary_search_by(|item| match is_before(item) {
        true => Ordering::Less,
        false => Ordering::Greater,
    });
    found.unwrap_or_else(|first| first)
}

/// The items from the index `first` on. Unlike `iter().skip(first)`, it does not walk the earlier items.
pub fn iter_from<T: Clone>(items: &Vector<T>, first: usize) -> impl Iterator<Item = &T> {
    (first..items.len()).map(|index| &items[index])
}
