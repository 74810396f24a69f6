//! Words the level of the tree at which fair share decides against a member.

use std::fmt;

use banyan_sched::{AssociationInfo, DecidingLevel};
use serde::Serialize;

use super::tree::{describe, user_of};

/// Why some waiting jobs rank above a member's, or that none do. `Display` gives one sentence.
///
/// Scripts rely on the keys of its JSON: none may be renamed or removed.
#[derive(Serialize)]
pub struct ShareExplanation {
    /// The member, or the account above it, that ranks below `rival`.
    own: Option<Standing>,
    rival: Option<Standing>,
    reason: String,
}

#[derive(Serialize)]
struct Standing {
    account: String,
    user: Option<String>,
    partition: Option<String>,
    share_fraction: f64,
    usage_fraction: f64,
}

impl Standing {
    fn of(row: &AssociationInfo) -> Self {
        Self {
            account: row.account.clone(),
            user: user_of(row).map(str::to_owned),
            partition: row.partition.clone(),
            share_fraction: row.fair_share.share_fraction,
            usage_fraction: row.fair_share.usage_fraction,
        }
    }
}

impl ShareExplanation {
    /// Words `deciding_level`.
    pub fn new(DecidingLevel { own, rival }: &DecidingLevel) -> Self {
        let Some(rival) = rival else {
            return Self {
                own: None,
                rival: None,
                reason: format!("nobody with waiting jobs ranks above {}", describe(own)),
            };
        };
        let reason = format!(
            "{} has waiting jobs and goes before {}, because it has {} of the shares and {} of the usage at that level, against {} and {}",
            describe(rival),
            describe(own),
            percent(rival.fair_share.share_fraction),
            percent(rival.fair_share.usage_fraction),
            percent(own.fair_share.share_fraction),
            percent(own.fair_share.usage_fraction),
        );
        Self {
            own: Some(Standing::of(own)),
            rival: Some(Standing::of(rival)),
            reason,
        }
    }
}

impl fmt::Display for ShareExplanation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

/// A fraction as a percentage, with three significant digits.
pub(super) fn percent(fraction: f64) -> String {
    significant(100.0 * fraction) + "%"
}

/// A number with three significant digits, but at least its whole part and at most six decimals.
pub(super) fn significant(number: f64) -> String {
    let decimals = (2.0 - number.log10().floor()).clamp(0.0, 6.0) as usize;
    let text = format!("{number:.decimals$}");
    match decimals {
        0 => text,
        _ => text.trim_end_matches('0').trim_end_matches('.').into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_fractions_keep_their_digits() {
        let texts = [0.0, 1.0, 0.5, 1.0 / 3.0, 0.000_123_4].map(percent);
        assert_eq!(texts, ["0%", "100%", "50%", "33.3%", "0.0123%"]);
        assert_eq!(significant(f64::INFINITY), "inf");
    }
}
