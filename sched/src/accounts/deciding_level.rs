//! Finds the level of the tree at which fair share decides against a member.

use serde::{Deserialize, Serialize};

use super::limiting::LimitChecker;
use super::model::Holder;
use super::report::AssociationInfo;
use crate::{AssociationId, Measure, ResourceKind};

/// The two siblings whose order puts some waiting jobs above a member's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecidingLevel {
    /// The member, or the account above it that ranks below `rival`.
    pub own: AssociationInfo,
    /// `None` if nobody with waiting jobs ranks above the member.
    pub rival: Option<AssociationInfo>,
}

/// The tree as fair share sees it: the instance's own, or a client's listing.
pub trait ShareTree {
    /// The account above an association.
    fn parent_of(&self, id: AssociationId) -> Option<AssociationId>;

    /// An account's members, and the accounts directly below it.
    fn child_ids(&self, id: AssociationId) -> impl Iterator<Item = AssociationId>;

    /// See [`FairShare::level`](super::FairShare::level).
    fn level(&self, id: AssociationId) -> Option<f64>;

    /// Whether any job in or below the association is pending.
    fn has_waiting_jobs(&self, id: AssociationId) -> bool;

    /// Describes an association, if it exists.
    fn info(&self, id: AssociationId) -> Option<AssociationInfo>;

    /// The highest association on the member's path that ranks below a sibling with waiting jobs, and the best
    /// such sibling. As in the ranking, the children of accounts of equal level count as siblings. `None` if
    /// there is no such member.
    fn deciding_level(&self, member: AssociationId) -> Option<DecidingLevel> {
        let mut path = Vec::from_iter(std::iter::successors(Some(member), |&id| {
            self.parent_of(id)
        }));
        let mut parents = vec![path.pop()?];
        for own in path.into_iter().rev() {
            let Some(own_level) = self.level(own) else {
                continue;
            };
            let siblings = competitors(self, parents);
            let rivals = (siblings.iter())
                .filter(|&&(id, level)| level > own_level && self.has_waiting_jobs(id));
            if let Some(&(rival, _)) = rivals.min_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)))
            {
                let (own, rival) = (self.info(own)?, self.info(rival));
                return Some(DecidingLevel { own, rival });
            }
            let tied = siblings
                .into_iter()
                .filter(|&(_, level)| level == own_level);
            parents = tied.map(|(id, _)| id).collect();
        }
        self.info(member)
            .map(|own| DecidingLevel { own, rival: None })
    }
}

/// The children of these accounts, with their levels. A child without a level is replaced by its children.
fn competitors(
    tree: &(impl ShareTree + ?Sized),
    mut accounts: Vec<AssociationId>,
) -> Vec<(AssociationId, f64)> {
    let mut found = Vec::new();
    while let Some(account) = accounts.pop() {
        for child in tree.child_ids(account) {
            match tree.level(child) {
                Some(level) => found.push((child, level)),
                None => accounts.push(child),
            }
        }
    }
    found
}

impl ShareTree for LimitChecker<'_> {
    fn parent_of(&self, id: AssociationId) -> Option<AssociationId> {
        self.accounts.associations.get(&id)?.parent
    }

    fn child_ids(&self, id: AssociationId) -> impl Iterator<Item = AssociationId> {
        self.accounts.children_of(id)
    }

    fn level(&self, id: AssociationId) -> Option<f64> {
        self.accounts.fair_shares.get(&id)?.level
    }

    fn has_waiting_jobs(&self, id: AssociationId) -> bool {
        let used = |measure| self.used(Holder::Association(id), measure);
        used(Measure::Submitted) > used(Measure::Held(ResourceKind::Jobs))
    }

    fn info(&self, id: AssociationId) -> Option<AssociationInfo> {
        self.associations(id).next().filter(|found| found.id == id)
    }
}
