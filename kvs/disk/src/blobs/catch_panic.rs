//! Catches panics in sled, whose assertions fail when the files that it reads are damaged.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_CATCHING_PANICS: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread would be caught, in which case the panic handler need not end the process.
pub fn is_catching_panics() -> bool {
    IS_CATCHING_PANICS.get()
}

/// Returns `None` if `action` panics. The database that `action` used must then be dropped.
pub fn catch_panic<T>(action: impl FnOnce() -> T) -> Option<T> {
    let was_catching = IS_CATCHING_PANICS.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(action));
    IS_CATCHING_PANICS.set(was_catching);
    outcome.ok()
}
