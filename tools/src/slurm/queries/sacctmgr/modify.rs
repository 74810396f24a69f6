//! `sacctmgr modify`.

use std::collections::BTreeSet;

use banyan_sched::{AccountEdit, AssociationInfo, IfExists, TermsUpdate, UsageOwner};

use super::conditions::Conditions;
use super::plan::{describe_member, member_name};
use super::settings::Settings;
use super::{Entity, Plan, Word};
use crate::accounts::user_of;
use crate::failure::{Failure, Outcome};
use crate::slurm::CLUSTER_NAME;
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::syntax::complain;

/// Plans to apply the words after `set` to whatever meets the other words.
pub fn modify(entity: Entity, words: &[Word], accounts: &Accounts) -> Outcome<Plan> {
    if !matches!(
        entity,
        Entity::Account | Entity::Cluster | Entity::Qos | Entity::User
    ) {
        return Err(entity.refused_by("modify"));
    }
    let (mut conditions, mut settings) = (Vec::new(), Settings::default());
    let (mut is_setting, mut sets_anything) = (false, false);
    for word in words {
        match word.section() {
            Some(section) => is_setting = section == "set",
            None if is_setting => {
                settings.set(entity, word).map_err(Failure::new)?;
                sets_anything = true;
            }
            None => conditions.push(word),
        }
    }
    let conditions = Conditions::parse(entity, conditions, &accounts.tree)?;
    if !sets_anything {
        return Err(complain(" You didn't give me anything to set"));
    }
    let mut plan = Plan::failing_with("Nothing modified");
    match entity {
        Entity::User => modify_members(
            &conditions.members(accounts),
            &settings,
            accounts,
            &mut plan,
        ),
        Entity::Qos => {
            let names = Vec::from_iter(conditions.qos(accounts).into_iter().map(|qos| &qos.name));
            for &name in &names {
                plan.edits
                    .push(settings.qos_edit(name, IfExists::Required, accounts));
                reset_usage(UsageOwner::Qos(name.clone()), &settings, &mut plan);
            }
            plan.describe("Modified qos...", names);
        }
        _ => {
            let mut found = conditions.accounts(accounts);
            found.retain(|account| entity == Entity::Account || account.parent.is_none());
            modify_accounts(&found, &settings, accounts, &mut plan);
        }
    }
    plan.notices.extend(settings.notices());
    Ok(plan)
}

fn reset_usage(owner: UsageOwner, settings: &Settings, plan: &mut Plan) {
    plan.edits.extend(
        settings
            .resets_usage
            .then_some(AccountEdit::ResetUsage(owner)),
    );
}

fn modify_accounts(
    found: &[&AssociationInfo],
    settings: &Settings,
    accounts: &Accounts,
    plan: &mut Plan,
) {
    let names = || found.iter().map(|account| &account.account);
    for name in names() {
        plan.edits
            .push(settings.account_edit(name, IfExists::Required, accounts));
        reset_usage(UsageOwner::Account(name.clone()), settings, plan);
    }
    match settings.has_account_texts() {
        true => plan.describe("Modified accounts...", names()),
        false => plan.describe(
            "Modified account associations...",
            names().map(|name| format!("C = {CLUSTER_NAME:10} A = {name}")),
        ),
    }
}

fn modify_members(
    found: &[&AssociationInfo],
    settings: &Settings,
    accounts: &Accounts,
    plan: &mut Plan,
) {
    let users = BTreeSet::from_iter(found.iter().filter_map(|member| user_of(member)));
    plan.edits.extend(
        users
            .iter()
            .filter_map(|user| settings.user_edit(user, accounts)),
    );
    if !plan.edits.is_empty() {
        plan.describe("Modified users...", users);
        // Users may choose their own defaults, but may not edit their memberships.
        if settings.terms == TermsUpdate::default() && !settings.resets_usage {
            return;
        }
    }
    let names = Vec::from_iter(found.iter().map(|member| member_name(member)));
    plan.describe(
        "Modified user associations...",
        names.iter().map(describe_member),
    );
    for name in names {
        plan.edits.push(AccountEdit::Member(
            name.clone(),
            IfExists::Required,
            settings.terms.clone(),
        ));
        reset_usage(UsageOwner::Member(name), settings, plan);
    }
}
