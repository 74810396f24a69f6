//! A model of an instance's accounts, made from the edits that users have asked for. The rules restate the
//! manual, and on purpose share no code with the job table. Memberships for one partition are not modelled.

use std::collections::{BTreeMap, BTreeSet};

use banyan_sched::{AccountEdit, Limit, MemberName, ROOT_ACCOUNT, Scope};

use crate::{ADMINISTRATOR, Uid};

/// A set of jobs that a limit adds up.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::check) enum Group {
    /// The jobs in and below an account.
    Account(String),
    Member(String, Uid),
    Qos(String),
    QosUser(String, Uid),
    QosAccount(String, String),
}

/// Whose a job is.
#[derive(Clone, Debug)]
pub(super) struct Owner {
    pub uid: Uid,
    pub account: String,
    pub qos: String,
    pub partition_qos: Option<String>,
}

/// A limit that holds for a job.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct AppliedLimit {
    pub limit: Limit,
    pub value: u64,
    pub group: Group,
}

#[derive(Clone, Default)]
pub(in crate::check) struct AccountModel {
    /// The account above each account but the root.
    parents: BTreeMap<String, String>,
    members: BTreeSet<(String, Uid)>,
    coordinators: BTreeSet<(String, Uid)>,
    /// The limits of each account, member and QOS.
    limits: BTreeMap<Group, BTreeMap<Limit, u64>>,
    usage_factors: BTreeMap<String, f64>,
    /// The QOS whose limits come before those of a partition's QOS.
    exempt_qos: BTreeSet<String>,
}

/// The uid of a simulated user, who is named by login name or by uid.
pub(in crate::check) fn uid_of(name: &str) -> Uid {
    (name.trim_start_matches("user").parse()).unwrap_or(ADMINISTRATOR)
}

impl Group {
    pub(super) fn of_member(name: &MemberName) -> Self {
        Self::Member(name.account.clone(), uid_of(&name.user))
    }
}

impl AccountModel {
    /// Applies an edit that the instance has accepted.
    pub(super) fn apply(&mut self, edit: &AccountEdit) {
        match edit {
            AccountEdit::Account {
                name,
                parent,
                terms,
                ..
            } => {
                if name != ROOT_ACCOUNT {
                    let above = parent.as_deref().or(self.parent_of(name));
                    self.parents
                        .insert(name.clone(), above.unwrap_or(ROOT_ACCOUNT).into());
                }
                self.set_limits(Group::Account(name.clone()), &terms.limits);
            }
            AccountEdit::Member(name, _, terms) => {
                assert_eq!(
                    name.partition, None,
                    "the checker does not model such a membership"
                );
                self.members
                    .insert((name.account.clone(), uid_of(&name.user)));
                self.set_limits(Group::of_member(name), &terms.limits);
            }
            AccountEdit::Qos(name, _, update) => {
                if let Some(factor) = update.usage_factor {
                    self.usage_factors
                        .insert(name.clone(), f64::from(factor.thousandths) / 1000.0);
                }
                match update.exempts_partition_qos {
                    Some(true) => _ = self.exempt_qos.insert(name.clone()),
                    Some(false) => _ = self.exempt_qos.remove(name),
                    None => {}
                }
                self.set_limits(Group::Qos(name.clone()), &update.limits);
            }
            AccountEdit::Coordinator {
                account,
                user,
                is_coordinator,
            } => {
                let pair = (account.clone(), uid_of(user));
                match is_coordinator {
                    true => self.coordinators.insert(pair),
                    false => self.coordinators.remove(&pair),
                };
            }
            AccountEdit::RemoveAccount(name) => {
                self.parents.remove(name);
                self.coordinators.retain(|(account, _)| account != name);
                self.limits.remove(&Group::Account(name.clone()));
            }
            AccountEdit::RemoveMember(name) => {
                self.members
                    .remove(&(name.account.clone(), uid_of(&name.user)));
                self.limits.remove(&Group::of_member(name));
            }
            AccountEdit::RemoveQos(name) => {
                self.usage_factors.remove(name);
                self.exempt_qos.remove(name);
                self.limits.remove(&Group::Qos(name.clone()));
            }
            AccountEdit::User { .. } | AccountEdit::ResetUsage(_) => {}
        }
    }

    fn set_limits(&mut self, owner: Group, changes: &[(Limit, Option<u64>)]) {
        let limits = self.limits.entry(owner).or_default();
        for &(limit, value) in changes {
            match value {
                Some(value) => limits.insert(limit, value),
                None => limits.remove(&limit),
            };
        }
    }

    pub(super) fn is_enforced(&self) -> bool {
        let is_added =
            |(account, uid): &(String, Uid)| (&**account, *uid) != (ROOT_ACCOUNT, ADMINISTRATOR);
        !self.parents.is_empty() || self.members.iter().any(is_added)
    }

    pub(super) fn has_account(&self, uid: Uid) -> bool {
        uid == ADMINISTRATOR || self.accounts_of(uid).next().is_some()
    }

    pub fn accounts_of(&self, uid: Uid) -> impl Iterator<Item = &str> {
        let own = self.members.iter().filter(move |member| member.1 == uid);
        own.map(|(account, _)| &**account)
    }

    pub(super) fn is_member(&self, owner: &Owner) -> bool {
        (&*owner.account, owner.uid) == (ROOT_ACCOUNT, ADMINISTRATOR)
            || self.members.contains(&(owner.account.clone(), owner.uid))
    }

    pub fn parent_of(&self, account: &str) -> Option<&str> {
        self.parents.get(account).map(String::as_str)
    }

    /// The account, and then each account above it.
    pub(super) fn ancestry<'a>(&'a self, account: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(account), |below| self.parent_of(below))
    }

    /// The highest account that the user coordinates, among this one and those above it.
    pub fn coordinated<'a>(&'a self, uid: Uid, account: &'a str) -> Option<&'a str> {
        let is_own = |name: &&str| self.coordinators.contains(&((*name).into(), uid));
        self.ancestry(account).filter(is_own).last()
    }

    /// The value of a limit that the account passes down to its members.
    pub fn passed_down(&self, account: &str, limit: Limit) -> Option<u64> {
        let value_at = |name: &str| {
            self.limits
                .get(&Group::Account(name.into()))?
                .get(&limit)
                .copied()
        };
        (self.ancestry(account).find_map(value_at)).filter(|_| limit.0 != Scope::Group)
    }

    /// Every limit that is set anywhere.
    pub(super) fn all_limits(&self) -> impl Iterator<Item = (Limit, u64)> {
        (self.limits.values().flatten()).map(|(&limit, &value)| (limit, value))
    }

    pub(super) fn usage_factor(&self, owner: Option<&Owner>) -> f64 {
        let factor = owner.and_then(|owner| self.usage_factors.get(&owner.qos));
        factor.copied().unwrap_or(1.0)
    }

    /// The QOS, the member and the accounts whose limits hold for a job, in their order of precedence. These
    /// are also the groups that keep what the job spends.
    pub(super) fn limit_owners(&self, owner: &Owner) -> Vec<Group> {
        let mut names = Vec::from_iter(owner.partition_qos.iter().chain([&owner.qos]));
        names.dedup();
        if self.exempt_qos.contains(&owner.qos) {
            names.reverse();
        }
        let mut groups = Vec::from_iter(names.into_iter().cloned().map(Group::Qos));
        groups.push(Group::Member(owner.account.clone(), owner.uid));
        groups.extend(
            self.ancestry(&owner.account)
                .map(|name| Group::Account(name.into())),
        );
        groups
    }

    /// Whether the owner's jobs count for the group.
    pub(super) fn counts_for(&self, owner: &Owner, group: &Group) -> bool {
        let has_qos = |qos: &String| *qos == owner.qos || Some(qos) == owner.partition_qos.as_ref();
        match group {
            Group::Account(name) => self.ancestry(&owner.account).any(|above| above == name),
            Group::Member(account, uid) => (account, *uid) == (&owner.account, owner.uid),
            Group::Qos(qos) => has_qos(qos),
            Group::QosUser(qos, uid) => has_qos(qos) && *uid == owner.uid,
            Group::QosAccount(qos, account) => has_qos(qos) && *account == owner.account,
        }
    }

    /// The limits that hold for the owner's jobs.
    pub(super) fn limits(&self, owner: &Owner) -> Vec<AppliedLimit> {
        let (mut applied, mut decided) = (Vec::new(), BTreeSet::new());
        for set_by in self.limit_owners(owner) {
            for (&limit, &value) in self.limits.get(&set_by).into_iter().flatten() {
                let group = match (&set_by, limit.0) {
                    (_, Scope::Group) => set_by.clone(),
                    (Group::Qos(qos), Scope::Account) => {
                        Group::QosAccount(qos.clone(), owner.account.clone())
                    }
                    (Group::Qos(qos), _) => Group::QosUser(qos.clone(), owner.uid),
                    _ => Group::Member(owner.account.clone(), owner.uid),
                };
                let is_of_qos = matches!(set_by, Group::Qos(_));
                let is_replaced = !is_of_qos
                    && limit.0 == Scope::User
                    && decided.contains(&Limit(Scope::Account, limit.1));
                if !is_replaced && !decided.contains(&limit) {
                    applied.push(AppliedLimit {
                        limit,
                        value,
                        group,
                    });
                    // The group limits of associations all hold at once.
                    decided.extend((is_of_qos || limit.0 != Scope::Group).then_some(limit));
                }
            }
        }
        applied
    }
}
