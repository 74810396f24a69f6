//! Numbering the starts of an agent.

use banyan_sched::Timestamp;

/// The low bits of a boot number are the time of the start, and the others count the starts.
const TIME_BITS: u32 = 40;
const MICROS_PER_TICK: i64 = 10_000;

/// The boot number that follows the `last` one in a state directory. The first is 1.
///
/// Other agents drop whatever seems older than what they have heard in the same boot, so a number
/// must never be used twice. A count alone would repeat when a directory is put back from a copy.
/// The time orders such starts. Under a clock that is behind, the leader refuses the agent.
pub fn next_boot(last: u64, wall: Timestamp) -> u64 {
    let starts = (last >> TIME_BITS) + 1;
    let ticks = (wall.0 / MICROS_PER_TICK).clamp(0, (1 << TIME_BITS) - 1) as u64;
    match starts.checked_mul(1 << TIME_BITS) {
        _ if last == 0 => 1,
        Some(count) => count | ticks,
        None => last.saturating_add(1),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_grows_whatever_the_clock_says(last in 0..u64::MAX, wall: i64) {
            prop_assert!(next_boot(last, Timestamp(wall)) > last);
        }

        #[test]
        fn of_two_starts_from_one_copy_the_later_is_higher(
            last in 1..1u64 << 60,
            wall in 0..1i64 << 52,
            pause in MICROS_PER_TICK..1 << 52,
        ) {
            prop_assert!(next_boot(last, Timestamp(wall + pause)) > next_boot(last, Timestamp(wall)));
        }
    }
}
