//! The listed accounts and members, with the lookups that the commands need.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_sched::{
    AssociationId, AssociationInfo, LoadInfo, ResourceKind, ShareTree, Shares, check_account_name,
};
use clap::Args;
use nix::unistd::User;
use serde_json::Value;

use super::names::{login_name, parse_uid};
use crate::failure::{Failure, Outcome};
use crate::table::Cell;

// Chooses a part of the tree. Clap would take a doc comment for help text.
#[derive(Args, Default, PartialEq)]
pub struct Selection {
    /// Only this account and what is below it, with the members
    #[arg(short = 'A', long, value_name = "ACCOUNT")]
    pub account: Option<String>,
    /// Only this user's memberships, and the accounts above them
    #[arg(short, long)]
    pub user: Option<String>,
    /// Give every member a row in the table; JSON and CSV always do
    #[arg(long)]
    pub members: bool,
}

impl Selection {
    /// Whether a table has a row for each selected member.
    pub fn shows_members(&self) -> bool {
        self.members || self.account.is_some() || self.user.is_some()
    }
}

/// All accounts and members of an instance.
#[derive(Default)]
pub struct Tree {
    /// In the order of [`Client::associations`], and so with the root account first.
    pub associations: Vec<AssociationInfo>,
    positions: BTreeMap<AssociationId, usize>,
    /// The positions of each account's children.
    children: BTreeMap<AssociationId, Vec<usize>>,
    /// The position of each account.
    accounts: BTreeMap<String, usize>,
    /// The positions of each user's memberships. A coordinator may have none.
    users: BTreeMap<String, Vec<usize>>,
    /// Whether any user is stored under a uid.
    has_uids: bool,
}

impl Tree {
    /// Lists the instance's accounts and members.
    pub async fn fetch(client: &mut Client) -> Result<Self, Error> {
        Ok(Self::new(client.associations().await?))
    }

    fn new(associations: Vec<AssociationInfo>) -> Self {
        let mut tree = Self::default();
        for (position, row) in associations.iter().enumerate() {
            tree.positions.insert(row.id, position);
            if let Some(parent) = row.parent {
                tree.children.entry(parent).or_default().push(position);
            }
            match user_of(row) {
                Some(user) => tree.users.entry(user.into()).or_default().push(position),
                None => _ = tree.accounts.insert(row.account.clone(), position),
            }
            for user in &row.coordinators {
                tree.users.entry(user.clone()).or_default();
            }
        }
        tree.has_uids = tree.users.keys().any(|user| parse_uid(user).is_some());
        tree.associations = associations;
        tree
    }

    /// The name under which to store the user whose login name or uid was `typed`: the one that the tree has
    /// already, or else the login name if this node knows it. The instance would take two names for two users.
    ///
    /// The directory service is asked about a login name only if the tree has uids.
    pub fn stored_name(&self, typed: &str) -> String {
        let is_stored = |name: &str| self.users.contains_key(name);
        let other = match parse_uid(typed) {
            _ if is_stored(typed) => None,
            Some(uid) if is_stored(&uid.to_string()) => Some(uid.to_string()),
            Some(uid) => (login_name(uid).filter(|name| check_account_name(name).is_ok()))
                .or(Some(uid.to_string())),
            None if self.has_uids => (User::from_name(typed).ok().flatten())
                .map(|user| user.uid.to_string())
                .filter(|uid| is_stored(uid)),
            None => None,
        };
        other.unwrap_or_else(|| typed.into())
    }

    /// The [stored name](Self::stored_name) of the user who runs this command.
    pub fn own_name(&self) -> String {
        self.stored_name(&nix::unistd::geteuid().to_string())
    }

    fn get(&self, id: AssociationId) -> Option<&AssociationInfo> {
        Some(&self.associations[*self.positions.get(&id)?])
    }

    /// The account above an association.
    pub fn parent(&self, row: &AssociationInfo) -> Option<&AssociationInfo> {
        self.get(row.parent?)
    }

    /// The association, and then each account above it.
    pub fn ancestry<'a>(
        &'a self,
        row: &'a AssociationInfo,
    ) -> impl Iterator<Item = &'a AssociationInfo> {
        std::iter::successors(Some(row), |below| self.parent(below))
    }

    /// An account's members, and then the accounts directly below it.
    pub fn children(&self, id: AssociationId) -> impl Iterator<Item = &AssociationInfo> {
        let positions = self.children.get(&id).into_iter().flatten();
        positions.map(|&position| &self.associations[position])
    }

    /// The account of this name, in either case.
    pub fn account(&self, name: &str) -> Option<&AssociationInfo> {
        Some(&self.associations[*self.accounts.get(&name.to_ascii_lowercase())?])
    }

    /// Like [`Self::account`], but fails if there is none.
    pub fn require_account(&self, name: &str) -> Outcome<&AssociationInfo> {
        self.account(name).ok_or_else(|| {
            Failure::new(format!(
                "there is no account {name:?}; `banyan account` lists them"
            ))
        })
    }

    /// The memberships of the user with this [stored name](Self::stored_name).
    pub fn memberships(&self, user: &str) -> impl Iterator<Item = &AssociationInfo> + use<'_> {
        let positions = self.users.get(user).into_iter().flatten();
        positions.map(|&position| &self.associations[position])
    }

    /// The memberships of the user whose login name or uid was `typed`. Fails if there is none.
    pub fn require_memberships(&self, typed: &str) -> Outcome<Vec<&AssociationInfo>> {
        let rows = Vec::from_iter(self.memberships(&self.stored_name(typed)));
        match rows.is_empty() {
            true => Err(Failure::new(format!("user {typed:?} has no account"))),
            false => Ok(rows),
        }
    }

    /// The selected accounts and members, in the order of the tree.
    pub fn select(&self, selection: &Selection) -> Outcome<Vec<&AssociationInfo>> {
        let mut rows = Vec::from_iter(&self.associations);
        if let Some(name) = &selection.account {
            let top = self.require_account(name)?.id;
            rows.retain(|row| self.ancestry(row).any(|above| above.id == top));
        }
        if let Some(user) = &selection.user {
            let mut members = self.require_memberships(user)?;
            let selected = BTreeSet::from_iter(rows.iter().map(|row| row.id));
            members.retain(|member| selected.contains(&member.id));
            if members.is_empty() {
                let message = format!("user {user:?} is no member in or below that account");
                return Err(Failure::new(message));
            }
            let paths = members.into_iter().flat_map(|member| self.ancestry(member));
            let on_paths = BTreeSet::from_iter(paths.map(|row| row.id));
            rows = Vec::from_iter(
                self.associations
                    .iter()
                    .filter(|row| on_paths.contains(&row.id)),
            );
        }
        Ok(rows)
    }

    /// The name of the account above an account, or `None` for a member and for the root account.
    pub fn parent_name(&self, row: &AssociationInfo) -> Option<&str> {
        let parent = row.parent.filter(|_| row.user.is_none())?;
        Some(&self.get(parent)?.account)
    }

    /// The cells under the titles `ACCOUNT USER PARTITION SHARES`. The account is indented by the row's depth.
    pub fn name_cells(&self, row: &AssociationInfo) -> [Cell; 4] {
        let indent = "  ".repeat(self.ancestry(row).count() - 1);
        [
            Cell::new(indent + &row.account),
            Cell::or_dash(user_of(row)),
            Cell::or_dash(row.partition.as_ref()),
            Cell::or_dash(row.parent.map(|_| shares_text(row.shares))),
        ]
    }
}

impl ShareTree for Tree {
    fn parent_of(&self, id: AssociationId) -> Option<AssociationId> {
        self.get(id)?.parent
    }

    fn child_ids(&self, id: AssociationId) -> impl Iterator<Item = AssociationId> {
        self.children(id).map(|child| child.id)
    }

    fn level(&self, id: AssociationId) -> Option<f64> {
        self.get(id)?.fair_share.level
    }

    fn has_waiting_jobs(&self, id: AssociationId) -> bool {
        self.get(id).is_some_and(|row| pending(&row.load) > 0)
    }

    fn info(&self, id: AssociationId) -> Option<AssociationInfo> {
        self.get(id).cloned()
    }
}

/// The name of a member's user, or `None` for an account.
pub fn user_of(row: &AssociationInfo) -> Option<&str> {
    row.user.as_ref().map(|(name, _)| name.as_str())
}

/// Names an association for a message, as in `user "ada" in account "physics"`.
pub fn describe(row: &AssociationInfo) -> String {
    let account = format!("account {:?}", row.account);
    match (user_of(row), &row.partition) {
        (Some(user), Some(name)) => format!("user {user:?} in {account} and partition {name:?}"),
        (Some(user), None) => format!("user {user:?} in {account}"),
        (None, _) => account,
    }
}

/// A number, or `"parent"`.
pub fn shares_json(shares: Shares) -> Value {
    match shares {
        Shares::Own(count) => count.into(),
        Shares::Parent => "parent".into(),
    }
}

/// A number, or `parent`.
pub fn shares_text(shares: Shares) -> String {
    match shares {
        Shares::Own(count) => count.to_string(),
        Shares::Parent => "parent".into(),
    }
}

/// How many of the jobs are starting or running.
pub fn running(load: &LoadInfo) -> u64 {
    load.held[ResourceKind::Jobs] as u64
}

/// How many of the jobs wait, for whatever reason.
pub fn pending(load: &LoadInfo) -> u64 {
    load.submitted.saturating_sub(running(load))
}

#[cfg(test)]
mod tests {
    use banyan_sched::DecidingLevel;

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
        let DecidingLevel { own, rival } = tree.deciding_level(AssociationId(member)).unwrap();
        rival.map(|rival| [own.id.0, rival.id.0])
    }

    #[test]
    fn a_user_keeps_the_name_that_the_tree_has() {
        let with_coordinator = |name: &str| {
            Tree::new(vec![AssociationInfo {
                coordinators: vec![name.into()],
                ..AssociationInfo::default()
            }])
        };
        for (stored, expected) in [("0", "0"), ("root", "root"), ("ada", "root")] {
            for typed in ["root", "0", "00"] {
                assert_eq!(with_coordinator(stored).stored_name(typed), expected);
            }
        }
        for unknown in ["61001", "no-such-user"] {
            assert_eq!(with_coordinator("0").stored_name(unknown), unknown);
        }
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
}
