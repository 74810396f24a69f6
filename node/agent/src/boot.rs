//! Boot numbers, which order the starts of an agent.

use banyan_sched::Timestamp;

/// A boot number is `(count of starts << TIME_BITS) | (wall time / TIME_UNIT_MICROS)`.
const TIME_BITS: u32 = 40;
const TIME_UNIT_MICROS: i64 = 10_000;

/// The next boot number, given the `last` one that the state directory records. The first boot number is 1.
///
/// An agent numbers its messages afresh in each boot, and other agents drop a message that seems older than
/// one from the same boot. So a boot number must never be used twice. The count of starts alone would repeat
/// after a directory is restored from a copy. The time in the low bits orders such starts. If the clock is
/// behind as well, the number is too low and the leader refuses the agent.
pub fn next_boot(last: u64, wall: Timestamp) -> u64 {
    let starts = (last >> TIME_BITS) + 1;
    let time = (wall.0 / TIME_UNIT_MICROS).clamp(0, (1 << TIME_BITS) - 1) as u64;
    match starts.checked_mul(1 << TIME_BITS) {
        _ if last == 0 => 1,
        Some(count) => count | time,
        None => last.saturating_add(1),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn boot_number_grows_whatever_the_clock_says(last in 0..u64::MAX, wall: i64) {
            prop_assert!(next_boot(last, Timestamp(wall)) > last);
        }

        #[test]
        fn later_start_from_the_same_copy_gets_a_higher_boot_number(
            last in 1..1u64 << 60,
            wall in 0..1i64 << 52,
            pause in TIME_UNIT_MICROS..1 << 52,
        ) {
            prop_assert!(next_boot(last, Timestamp(wall + pause)) > next_boot(last, Timestamp(wall)));
        }
    }
}
