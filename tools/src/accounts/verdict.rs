//! Finds the level of the tree at which fair share decides against a member.

use std::fmt;

use banyan_sched::{AssociationId, AssociationInfo};
use serde::Serialize;

use super::tree::{Tree, describe, pending, user_of};

/// Why some waiting jobs rank above a member's, or that none do. `Display` gives one sentence.
///
/// Scripts rely on the keys of its JSON: none may be renamed or removed.
#[derive(Serialize)]
pub struct Verdict {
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

impl Verdict {
    /// The verdict on a member, or `None` if the tree has no such member.
    pub fn on(tree: &Tree, member: AssociationId) -> Option<Self> {
        let member = tree.get(member)?;
        let Some([own, rival]) = deciding_pair(tree, member) else {
            return Some(Self {
                own: None,
                rival: None,
                reason: format!("nobody with waiting jobs ranks above {}", describe(member)),
            });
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
        Some(Self {
            own: Some(Standing::of(own)),
            rival: Some(Standing::of(rival)),
            reason,
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

/// The highest association on the member's path that ranks below a sibling with waiting jobs, and the best
/// such sibling. As in the ranking, the children of accounts of equal level count as siblings.
fn deciding_pair<'a>(
    tree: &'a Tree,
    member: &'a AssociationInfo,
) -> Option<[&'a AssociationInfo; 2]> {
    let level = |row: &AssociationInfo| row.fair_share.level.unwrap_or(0.0);
    let mut path = Vec::from_iter(tree.ancestry(member));
    let mut parents = vec![path.pop()?];
    for own in path.into_iter().rev() {
        if own.fair_share.level.is_none() {
            continue;
        }
        let siblings = competitors(tree, parents);
        let rivals =
            (siblings.iter()).filter(|row| level(row) > level(own) && pending(&row.load) > 0);
        if let Some(rival) = rivals.min_by(|a, b| level(b).total_cmp(&level(a))) {
            return Some([own, rival]);
        }
        parents = Vec::from_iter(siblings.into_iter().filter(|row| level(row) == level(own)));
    }
    None
}

/// The children of these accounts. A child without a level of its own is replaced by its children.
fn competitors<'a>(
    tree: &'a Tree,
    mut accounts: Vec<&'a AssociationInfo>,
) -> Vec<&'a AssociationInfo> {
    let mut found = Vec::new();
    while let Some(account) = accounts.pop() {
        for child in tree.children(account.id) {
            match child.fair_share.level {
                Some(_) => found.push(child),
                None => accounts.push(child),
            }
        }
    }
    found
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

    /// Each row is an id, its parent's id, its level, and how many of its jobs wait.
    fn deciding_ids(rows: &[(u32, u32, Option<f64>, u64)], member: u32) -> Option<[u32; 2]> {
        let rows = rows.iter().map(|&(id, parent, level, waiting)| {
            let mut row = AssociationInfo {
                id: AssociationId(id),
                parent: Some(AssociationId(parent)),
                ..AssociationInfo::default()
            };
            (row.fair_share.level, row.load.submitted) = (level, waiting);
            row
        });
        let tree = Tree::new(rows.chain([AssociationInfo::default()]).collect());
        let pair = deciding_pair(&tree, tree.get(AssociationId(member)).unwrap());
        pair.map(|pair| pair.map(|row| row.id.0))
    }

    #[test]
    fn the_highest_level_with_a_waiting_rival_decides() {
        let with_waiting = |jobs| {
            [
                (1, 0, Some(1.0), 2),
                (2, 0, Some(f64::INFINITY), jobs),
                (11, 1, Some(0.5), 1),
                (12, 1, Some(2.0), 1),
            ]
        };
        assert_eq!(deciding_ids(&with_waiting(1), 11), Some([1, 2]));
        assert_eq!(deciding_ids(&with_waiting(0), 11), Some([11, 12]));
        assert_eq!(deciding_ids(&with_waiting(0), 12), None);
    }

    #[test]
    fn cousins_compete_below_accounts_that_are_tied_or_have_no_shares() {
        for level in [Some(1.0), None] {
            let rows = [
                (1, 0, level, 1),
                (2, 0, level, 1),
                (11, 1, Some(0.5), 1),
                (21, 2, Some(2.0), 1),
            ];
            assert_eq!(deciding_ids(&rows, 11), Some([11, 21]));
            assert_eq!(deciding_ids(&rows, 21), None);
        }
    }

    #[test]
    fn small_fractions_keep_their_digits() {
        let texts = [0.0, 1.0, 0.5, 1.0 / 3.0, 0.000_123_4].map(percent);
        assert_eq!(texts, ["0%", "100%", "50%", "33.3%", "0.0123%"]);
        assert_eq!(significant(f64::INFINITY), "inf");
    }
}
