//! Outliving a panic in sled, which asserts much about the files that it reads.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread would be caught, so that a panic hook need not end the process.
pub fn is_panic_contained() -> bool {
    IS_CONTAINED.get()
}

/// Gives `None` if `act` panics. The database that it used must then be dropped.
pub fn contain<T>(act: impl FnOnce() -> T) -> Option<T> {
    let before = IS_CONTAINED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(act));
    IS_CONTAINED.set(before);
    outcome.ok()
}
