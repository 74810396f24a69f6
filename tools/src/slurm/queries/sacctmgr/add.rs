//! `sacctmgr add`. What exists already is left as it is.

use std::collections::BTreeSet;

use banyan_sched::{AccountEdit, IfExists, MAX_ASSOCIATIONS, MemberName};

use super::conditions::Conditions;
use super::keys::{Key, Meaning};
use super::plan::describe_member;
use super::settings::Settings;
use super::{Entity, Plan, Word};
use crate::failure::{Failure, Outcome};
use crate::slurm::CLUSTER_NAME;
use crate::slurm::queries::accounts::Accounts;
use crate::slurm::queries::syntax::complain;

/// What the words of the command say.
#[derive(Default)]
struct Addition<'a> {
    names: Vec<&'a str>,
    accounts: Vec<&'a str>,
    partitions: Vec<&'a str>,
    settings: Settings,
    /// The words of the settings.
    given: Vec<&'a str>,
}

/// Plans to add what `words` name.
pub fn add(entity: Entity, words: &[Word], accounts: &Accounts) -> Outcome<Plan> {
    let mut plan = Plan::failing_with("Nothing new added.");
    match entity {
        Entity::Account | Entity::Qos | Entity::User => {}
        Entity::Cluster => return add_cluster(words),
        Entity::Coordinator => return add_coordinators(words, accounts, plan),
        _ => return Err(entity.refused_by("add")),
    }
    let addition = Addition::parse(entity, words)?;
    let (settings, names) = (&addition.settings, addition.names.iter().copied());
    if addition.names.is_empty() {
        return Err(complain(&format!(
            " Need name of {} to add.",
            format!("{entity:?}").to_lowercase()
        )));
    }
    let mut seen = BTreeSet::new();
    let names = names
        .map(str::to_ascii_lowercase)
        .filter(|name| seen.insert(name.clone()));
    if entity == Entity::User {
        addition.add_members(accounts, &mut plan)?;
    } else if entity == Entity::Account {
        let new = Vec::from_iter(names.filter(|name| accounts.tree.account(name).is_none()));
        plan.edits.extend(
            (new.iter()).map(|name| settings.account_edit(name, IfExists::Refuse, accounts)),
        );
        plan.describe("Adding Account(s)", new);
    } else {
        let new = Vec::from_iter(names.filter(|name| accounts.find_qos(name).is_none()));
        plan.edits
            .extend((new.iter()).map(|name| settings.qos_edit(name, IfExists::Refuse, accounts)));
        plan.describe("Adding QOS(s)", new);
    }
    plan.describe("Settings", &addition.given);
    plan.notices.extend(settings.notices());
    Ok(plan)
}

impl<'a> Addition<'a> {
    fn parse(entity: Entity, words: &[Word<'a>]) -> Outcome<Self> {
        let makes_sense = |meaning| match meaning {
            Meaning::Cluster | Meaning::Name => true,
            Meaning::Account => matches!(entity, Entity::Account | Entity::User),
            Meaning::Partition | Meaning::User => entity == Entity::User,
            Meaning::Qos => true,
            _ => Settings::takes(entity, meaning),
        };
        let mut addition = Self::default();
        for word in words.iter().filter(|word| word.section().is_none()) {
            let key = Key::find(word.key, makes_sense).map(|key| key.meaning);
            let list = match (key.or(word.key.is_empty().then_some(Meaning::Name)), entity) {
                (Some(Meaning::Cluster), _) => continue,
                (Some(Meaning::Account), Entity::User) => &mut addition.accounts,
                (Some(Meaning::Account | Meaning::Name | Meaning::User), _)
                | (Some(Meaning::Qos), Entity::Qos) => &mut addition.names,
                (Some(Meaning::Partition), _) => &mut addition.partitions,
                _ => {
                    addition.settings.set(entity, word).map_err(Failure::new)?;
                    addition.given.push(word.text);
                    continue;
                }
            };
            list.extend(word.items());
        }
        Ok(addition)
    }

    /// Adds each user to each account, in each partition.
    fn add_members(&self, accounts: &Accounts, plan: &mut Plan) -> Outcome {
        let default = Vec::from_iter(self.settings.default_account.as_deref());
        let names = if self.accounts.is_empty() {
            &default
        } else {
            &self.accounts
        };
        let partitions = self.partitions.iter().map(|&name| Some(name.to_owned()));
        let partitions =
            Vec::from_iter(partitions.chain(self.partitions.is_empty().then_some(None)));
        if names.is_empty() {
            return Err(complain(" Need name of account to add user to."));
        } else if (self.names.len() * names.len()).saturating_mul(partitions.len())
            > MAX_ASSOCIATIONS
        {
            return Err(Failure::new(format!(
                "there are at most {MAX_ASSOCIATIONS} associations"
            )));
        }
        let (mut new_users, mut new_members) = (Vec::new(), Vec::new());
        let users = Vec::from_iter(
            self.names
                .iter()
                .map(|user| accounts.tree.stored_name(user)),
        );
        let mut seen = BTreeSet::new();
        for user in users
            .iter()
            .map(String::as_str)
            .filter(|&user| seen.insert(user))
        {
            let old = accounts
                .tree
                .memberships(user)
                .map(|member| (member.account.clone(), &member.partition));
            let mut known = BTreeSet::from_iter(old);
            new_users.extend(known.is_empty().then_some(user));
            let earlier_edits = plan.edits.len();
            for account in names.iter().map(|name| name.to_ascii_lowercase()) {
                for partition in partitions
                    .iter()
                    .filter(|&partition| known.insert((account.clone(), partition)))
                {
                    let name = MemberName {
                        user: user.into(),
                        account: account.clone(),
                        partition: partition.clone(),
                    };
                    new_members.push(describe_member(&name));
                    plan.edits.push(AccountEdit::Member(
                        name,
                        IfExists::Refuse,
                        self.settings.terms.clone(),
                    ));
                }
            }
            if plan.edits.len() > earlier_edits {
                plan.edits.extend(self.settings.user_edit(user, accounts));
            }
        }
        plan.describe("Adding User(s)", new_users);
        plan.describe("Associations =", new_members);
        Ok(())
    }
}

/// Scripts that set up a site begin with this command, so it succeeds for any name.
fn add_cluster(words: &[Word]) -> Outcome<Plan> {
    if let Some(setting) = Addition::parse(Entity::Cluster, words)?.given.first() {
        return Err(Failure::new(format!(
            "{setting}: the cluster exists already, so use `modify cluster`"
        )));
    }
    let mut plan = Plan::default();
    plan.describe("Every name stands for the only cluster", [CLUSTER_NAME]);
    Ok(plan)
}

fn add_coordinators(words: &[Word], accounts: &Accounts, mut plan: Plan) -> Outcome<Plan> {
    let conditions = Conditions::parse(Entity::Coordinator, words, &accounts.tree)?;
    let (Some(users), Some(names)) = (
        conditions.values(Meaning::User),
        conditions.values(Meaning::Account),
    ) else {
        return Err(complain(
            " You need to specify a user list and an account list here.",
        ));
    };
    if let Some(user) = users
        .iter()
        .find(|user| accounts.tree.memberships(user).next().is_none())
    {
        return Err(complain(&format!(
            " You specified a non-existent user '{user}'."
        )));
    } else if let Some(name) = names
        .iter()
        .find(|name| accounts.tree.account(name).is_none())
    {
        return Err(complain(&format!(
            " You specified a non-existent account '{name}'."
        )));
    } else if users.len() * names.len() > MAX_ASSOCIATIONS {
        return Err(Failure::new(format!(
            "there are at most {MAX_ASSOCIATIONS} coordinators"
        )));
    }
    for account in names {
        plan.edits
            .extend(users.iter().map(|user| AccountEdit::Coordinator {
                account: account.clone(),
                user: user.clone(),
                is_coordinator: true,
            }));
    }
    plan.describe("Adding Coordinator User(s)", users);
    plan.describe("To Account(s) and all sub-accounts", names);
    Ok(plan)
}
