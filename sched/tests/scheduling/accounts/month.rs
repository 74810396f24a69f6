//! Over a month of competition, use follows the shares.

use banyan_sched::PriorityRules;

use crate::replay::{COMPETITORS, percentages, replay};

/// By how many percentage points the account that is furthest from its share has missed it.
fn largest_miss(priority: PriorityRules) -> f64 {
    let used = percentages(&replay(priority, 1));
    let misses = (COMPETITORS.iter().zip(used))
        .map(|(account, used)| (used - f64::from(account.shares)).abs());
    misses.fold(0.0, f64::max)
}

#[test]
fn each_account_gets_its_share_of_a_month_to_within_2_points() {
    let miss = largest_miss(PriorityRules::default());
    assert!(miss <= 2.0, "{miss}");
}

#[test]
fn without_fair_share_an_account_misses_its_share_by_30_points() {
    let miss = largest_miss(PriorityRules {
        fair_share: 0,
        ..PriorityRules::default()
    });
    assert!(miss >= 30.0, "{miss}");
}
