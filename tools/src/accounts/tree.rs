//! The listed accounts and members, with the lookups that the commands need.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::Client;
use banyan_sched::{AssociationId, AssociationInfo, LoadInfo, ResourceKind, ShareTree, Shares};
use clap::Args;
use nix::unistd::{User, geteuid};
use serde_json::Value;

use crate::console;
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
pub struct Tree {
    /// In the order of [`Client::associations`].
    rows: Vec<AssociationInfo>,
    positions: BTreeMap<AssociationId, usize>,
    /// The positions of each account's children.
    children: BTreeMap<AssociationId, Vec<usize>>,
}

impl Tree {
    /// Lists the instance's accounts and members.
    pub async fn fetch(client: &mut Client) -> Outcome<Self> {
        Ok(Self::new(client.associations().await?))
    }

    fn new(rows: Vec<AssociationInfo>) -> Self {
        let (mut positions, mut children) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (position, row) in rows.iter().enumerate() {
            positions.insert(row.id, position);
            if let Some(parent) = row.parent {
                children.entry(parent).or_default().push(position);
            }
        }
        Self {
            rows,
            positions,
            children,
        }
    }

    /// Whether there is more than the root account and its member root.
    pub fn has_accounts(&self) -> bool {
        self.rows.len() > 2
    }

    fn get(&self, id: AssociationId) -> Option<&AssociationInfo> {
        Some(&self.rows[*self.positions.get(&id)?])
    }

    /// The association, and then each account above it.
    pub fn ancestry<'a>(
        &'a self,
        row: &'a AssociationInfo,
    ) -> impl Iterator<Item = &'a AssociationInfo> {
        std::iter::successors(Some(row), |below| self.get(below.parent?))
    }

    /// An account's members, and then the accounts directly below it.
    pub fn children(&self, id: AssociationId) -> impl Iterator<Item = &AssociationInfo> {
        let positions = self.children.get(&id).into_iter().flatten();
        positions.map(|&position| &self.rows[position])
    }

    /// The account of this name.
    pub fn account(&self, name: &str) -> Outcome<&AssociationInfo> {
        let is_named =
            |row: &&AssociationInfo| row.user.is_none() && row.account.eq_ignore_ascii_case(name);
        self.rows.iter().find(is_named).ok_or_else(|| {
            Failure::new(format!(
                "there is no account {name:?}; `banyan account` lists them"
            ))
        })
    }

    /// A user's memberships, which are stored under either the login name or the uid. Fails if there is none.
    pub fn memberships(&self, user: &str) -> Outcome<Vec<&AssociationInfo>> {
        let under = |name: &str| {
            let rows = self.rows.iter().filter(|row| user_of(row) == Some(name));
            Some(Vec::from_iter(rows)).filter(|rows| !rows.is_empty())
        };
        let other_name = || match user.parse() {
            Ok(uid) => console::user_name(uid),
            Err(_) => Some(User::from_name(user).ok()??.uid.to_string()),
        };
        (under(user).or_else(|| under(&other_name()?)))
            .ok_or_else(|| Failure::new(format!("user {user:?} has no account")))
    }

    /// The selected accounts and members, in the order of the tree.
    pub fn select(&self, selection: &Selection) -> Outcome<Vec<&AssociationInfo>> {
        let mut rows = Vec::from_iter(&self.rows);
        if let Some(name) = &selection.account {
            let top = self.account(name)?.id;
            rows.retain(|row| self.ancestry(row).any(|above| above.id == top));
        }
        if let Some(user) = &selection.user {
            let mut members = self.memberships(user)?;
            let selected = BTreeSet::from_iter(rows.iter().map(|row| row.id));
            members.retain(|member| selected.contains(&member.id));
            if members.is_empty() {
                let message = format!("user {user:?} is no member in or below that account");
                return Err(Failure::new(message));
            }
            let paths = members.into_iter().flat_map(|member| self.ancestry(member));
            let on_paths = BTreeSet::from_iter(paths.map(|row| row.id));
            rows = Vec::from_iter(self.rows.iter().filter(|row| on_paths.contains(&row.id)));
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

/// The login name of the user who runs this command, or else the uid.
pub fn own_name() -> String {
    match geteuid().as_raw() {
        0 => "root".into(),
        uid => console::user_name(uid).unwrap_or(uid.to_string()),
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
    use banyan_sched::Rivalry;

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
        let Rivalry { own, rival } = tree.rivalry(AssociationId(member)).unwrap();
        rival.map(|rival| [own.id.0, rival.id.0])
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
