//! `sacctmgr delete`.

use std::collections::BTreeSet;

use banyan_sched::{AccountEdit, AssociationInfo};

use super::conditions::Conditions;
use super::keys::Meaning;
use super::plan::{describe_member, member_name};
use super::{Entity, Plan, Word};
use crate::accounts::user_of;
use crate::failure::Outcome;
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::syntax::complain;

/// Plans to remove whatever meets the conditions in `words`. An account goes with everything below it.
pub fn delete(entity: Entity, words: &[Word], accounts: &Accounts) -> Outcome<Plan> {
    if !matches!(
        entity,
        Entity::Account | Entity::Coordinator | Entity::Qos | Entity::User
    ) {
        return Err(entity.refused_by("delete"));
    }
    let conditions = Conditions::parse(entity, words, &accounts.tree)?;
    if conditions.is_empty() {
        return Err(complain(" No conditions given to remove, not executing."));
    }
    let mut plan = Plan::failing_with("Nothing deleted");
    match entity {
        Entity::Account => {
            let tops = BTreeSet::from_iter(
                conditions
                    .accounts(accounts)
                    .iter()
                    .map(|account| account.id),
            );
            let is_below = |own: &&AssociationInfo| {
                accounts
                    .tree
                    .ancestry(own)
                    .any(|level| tops.contains(&level.id))
            };
            remove_associations(
                accounts.tree.associations.iter().filter(is_below).collect(),
                &mut plan,
            );
        }
        Entity::Coordinator => {
            let is_named = |meaning, name: &str| {
                conditions
                    .values(meaning)
                    .is_none_or(|names| names.contains(name))
            };
            let is_removed = |account: &str, user: &str| {
                is_named(Meaning::Account, account) && is_named(Meaning::User, user)
            };
            remove_coordinators(accounts, is_removed, &mut plan);
        }
        Entity::User => {
            let members = conditions.members(accounts);
            let ids = BTreeSet::from_iter(members.iter().map(|member| member.id));
            let mut users =
                BTreeSet::from_iter(members.iter().filter_map(|member| user_of(member)));
            users.retain(|user| {
                accounts
                    .tree
                    .memberships(user)
                    .all(|member| ids.contains(&member.id))
            });
            // A user who is only taken out of some accounts stays a coordinator, as in Slurm.
            let names_association = conditions
                .values(Meaning::Account)
                .or(conditions.values(Meaning::Partition));
            if names_association.is_none() {
                remove_coordinators(accounts, |_, user| users.contains(user), &mut plan);
                plan.describe("Deleting users...", users);
            }
            remove_associations(members, &mut plan);
        }
        _ => remove_qos(
            conditions
                .qos(accounts)
                .iter()
                .map(|qos| &*qos.name)
                .collect(),
            &mut plan,
        ),
    }
    Ok(plan)
}

/// Plans to remove associations, which are in the order of the tree.
pub fn remove_associations(associations: Vec<&AssociationInfo>, plan: &mut Plan) {
    let (members, accounts): (Vec<_>, Vec<_>) =
        associations.into_iter().partition(|own| own.user.is_some());
    let members = Vec::from_iter(members.into_iter().map(member_name));
    plan.describe(
        "Deleting user associations...",
        members.iter().map(describe_member),
    );
    plan.describe(
        "Deleting accounts...",
        accounts.iter().map(|account| &account.account),
    );
    plan.edits
        .extend(members.into_iter().map(AccountEdit::RemoveMember));
    let names = accounts.iter().rev().map(|account| account.account.clone());
    plan.edits.extend(names.map(AccountEdit::RemoveAccount));
}

/// Plans to remove each coordinator for which `is_removed(account, user)` holds.
pub fn remove_coordinators(
    accounts: &Accounts,
    is_removed: impl Fn(&str, &str) -> bool,
    plan: &mut Plan,
) {
    let mut removed = Vec::new();
    for AssociationInfo {
        account,
        coordinators,
        ..
    } in &accounts.tree.associations
    {
        for user in coordinators.iter().filter(|user| is_removed(account, user)) {
            removed.push(format!("U = {user:9} A = {account}"));
            plan.edits.push(AccountEdit::Coordinator {
                account: account.clone(),
                user: user.clone(),
                is_coordinator: false,
            });
        }
    }
    plan.describe("Removed Coordinators (sub accounts not listed)...", removed);
}

/// Plans to remove these QOS.
pub fn remove_qos(names: Vec<&str>, plan: &mut Plan) {
    plan.edits.extend(
        names
            .iter()
            .map(|&name| AccountEdit::RemoveQos(name.into())),
    );
    plan.describe("Deleting QOS(s)...", names);
}
