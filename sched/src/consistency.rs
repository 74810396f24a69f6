//! The comparison with which the job table's components check their counters and indexes.

use std::fmt::Debug;

/// Compares the values that the table has `kept` with the `expected` ones, which were recomputed from its
/// jobs. The error shows the first difference.
pub(crate) fn check_same<T: Debug + PartialEq>(
    what: &str,
    kept: impl IntoIterator<Item = T>,
    expected: impl IntoIterator<Item = T>,
) -> Result<(), String> {
    let (mut kept, mut expected) = (kept.into_iter(), expected.into_iter());
    loop {
        match (kept.next(), expected.next()) {
            (None, None) => return Ok(()),
            (kept, expected) if kept == expected => {}
            (kept, expected) => {
                return Err(format!(
                    "{what}: the table has {kept:?}, but its jobs give {expected:?}"
                ));
            }
        }
    }
}
