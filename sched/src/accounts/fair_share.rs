//! Ranks the members by the Fair Tree algorithm. If one account has used less of its share than a sibling, all
//! its members rank above all of the sibling's.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::model::{Accounts, FairShare, ROOT, Shares};
use crate::AssociationId;

/// An association that competes with its siblings.
#[derive(Clone, Copy)]
struct Competitor {
    id: AssociationId,
    is_member: bool,
    level: f64,
}

/// The state of one walk through the tree.
struct Ranker<'a> {
    accounts: &'a Accounts,
    shares: BTreeMap<AssociationId, FairShare>,
    members: usize,
    /// How many members have no rank yet.
    unranked: usize,
    /// The rank of the last member.
    rank: usize,
}

impl Accounts {
    /// Ranks the members again, by their usage as of the last update.
    pub(crate) fn rank_members(&mut self) {
        if self.is_untouched() {
            return;
        }
        let mut shares = BTreeMap::<_, FairShare>::new();
        let mut members = 0;
        for id in self.subtree(ROOT).into_iter().rev() {
            let own = shares.entry(id).or_default();
            own.usage += self.usage.get(&id).map_or(0.0, |usage| usage.seconds);
            let (usage, association) = (own.usage, &self.associations[&id]);
            members += usize::from(association.is_member);
            if let Some(parent) = association.parent {
                shares.entry(parent).or_default().usage += usage;
            }
        }
        let mut ranker = Ranker {
            accounts: self,
            shares,
            members,
            unranked: members,
            rank: members,
        };
        let top = ranker.compare_children(ROOT);
        ranker.rank(top, false);
        self.fair_shares = Arc::new(ranker.shares);
    }

    /// Each member with its fair-share factor.
    pub(crate) fn fair_share_factors(&self) -> impl Iterator<Item = (AssociationId, f64)> {
        (self.fair_shares.iter()).filter_map(|(&id, share)| Some((id, share.factor?)))
    }
}

impl Ranker<'_> {
    /// Works out the level of each child of an account. An account with [`Shares::Parent`] is replaced by its
    /// own children.
    fn compare_children(&mut self, account: AssociationId) -> Vec<Competitor> {
        let accounts = self.accounts;
        let (mut open, mut children) = (vec![account], Vec::new());
        while let Some(parent) = open.pop() {
            for id in accounts.children_of(parent) {
                match (
                    accounts.associations[&id].is_member,
                    accounts.associations[&id].shares,
                ) {
                    (false, Shares::Parent) => open.push(id),
                    (is_member, Shares::Parent) => children.push((id, is_member, None)),
                    (is_member, Shares::Own(count)) => {
                        children.push((id, is_member, Some(f64::from(count))))
                    }
                }
            }
        }
        let all_shares: f64 = children.iter().filter_map(|&(.., shares)| shares).sum();
        let parent = self.shares[&account];
        let fraction = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let compare = |(id, is_member, shares): (AssociationId, bool, Option<f64>)| {
            let own = self.shares.entry(id).or_default();
            own.usage_fraction = fraction(own.usage, parent.usage);
            own.share_fraction =
                shares.map_or(parent.share_fraction, |own| fraction(own, all_shares));
            let level = match shares {
                None => f64::INFINITY,
                Some(0.0) => 0.0,
                Some(_) => own.share_fraction / own.usage_fraction,
            };
            own.level = Some(level);
            Competitor {
                id,
                is_member,
                level,
            }
        };
        children.into_iter().map(compare).collect()
    }

    /// Ranks the members among and below `siblings`. Members of equal level share a rank, and the children of
    /// accounts of equal level are compared as siblings. With `is_tied`, the first shares the last rank.
    fn rank(&mut self, mut siblings: Vec<Competitor>, mut is_tied: bool) {
        siblings.sort_by(|a, b| b.level.total_cmp(&a.level));
        for equals in siblings.chunk_by(|a, b| a.level == b.level) {
            for member in equals.iter().filter(|competitor| competitor.is_member) {
                if !std::mem::replace(&mut is_tied, true) {
                    self.rank = self.unranked;
                }
                self.unranked -= 1;
                let factor = self.rank as f64 / self.members as f64;
                self.shares.entry(member.id).or_default().factor = Some(factor);
            }
            let accounts = equals.iter().filter(|competitor| !competitor.is_member);
            let children =
                Vec::from_iter(accounts.flat_map(|account| self.compare_children(account.id)));
            self.rank(children, std::mem::take(&mut is_tied));
        }
    }
}
