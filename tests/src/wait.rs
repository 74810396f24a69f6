//! Waiting on conditions.

use std::time::{Duration, Instant};

/// How long any one wait may take. It catches hangs, and says nothing about speed.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Calls `probe` until it gives a value. `what` completes the words "waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(probe) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Calls `condition` until it holds. `what` completes the words "waiting for".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

pub(crate) fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = probe();
        if value.is_some() || start.elapsed() > WAIT_TIMEOUT {
            return value;
        }
        // Sleep in proportion to the time waited, so that a benchmark's error stays a small part of its
        // result.
        std::thread::sleep(
            (start.elapsed() / 16).clamp(Duration::from_millis(1), MAX_POLL_INTERVAL),
        );
    }
}
