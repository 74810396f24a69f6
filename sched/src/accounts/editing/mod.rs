//! Checks and applies edits.

mod terms;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::edits::{AccountEdit, EditRefusal, Editor, IfExists, MemberName, UsageOwner};
use super::loads::Loads;
use super::model::{
    Accounts, Association, Holder, MAX_ASSOCIATIONS, ROOT, ROOT_MEMBER, UserRecord,
};
use crate::{AssociationId, Rules, count};

const MAX_NAME_BYTES: usize = 64;
const MAX_TEXT_BYTES: usize = 256;
/// The most levels of accounts below the root account.
const MAX_DEPTH: usize = 16;
const MAX_COORDINATORS: usize = 64;
/// Coordinators add nothing to an account with coordinators once it has this many accounts, members and
/// coordinators in and below it. So they cannot use up the room of other accounts.
const MAX_COORDINATED: usize = 10_000;
/// Coordinators add nothing once the tree has this many, which leaves room for the operators.
const MAX_FOR_COORDINATORS: usize = MAX_ASSOCIATIONS * 4 / 5;
/// The most accounts that a coordinator moves with one list of edits. Moving an account visits everything below it.
const MAX_UNPRIVILEGED_MOVES: usize = 16;

/// What edits are checked against, besides the accounts.
#[derive(Clone, Copy)]
pub(crate) struct EditContext<'a> {
    pub editor: Editor<'a>,
    pub rules: &'a Rules,
    pub loads: &'a Loads,
    /// The instance's uptime.
    pub now: Duration,
}

/// A copy of the accounts, to which a list of edits is being applied.
struct Draft<'a> {
    accounts: Accounts,
    context: EditContext<'a>,
    /// The accounts that have gained a child or a coordinator.
    grown: BTreeSet<AssociationId>,
    moves: usize,
    needs_recount: bool,
}

impl Accounts {
    /// Applies all of the edits, or none. Returns whether the loads must be counted again.
    pub(crate) fn edit(
        &mut self,
        context: EditContext,
        edits: &[AccountEdit],
    ) -> Result<bool, EditRefusal> {
        let mut draft = Draft {
            accounts: self.clone(),
            context,
            grown: BTreeSet::new(),
            moves: 0,
            needs_recount: !self.is_edited,
        };
        let refuse = |index, is_denied| {
            move |message| EditRefusal {
                index,
                is_denied,
                message,
            }
        };
        for (index, edit) in edits.iter().enumerate() {
            (draft.accounts.authorize(context.editor, edit)).map_err(refuse(index, true))?;
            draft.apply(edit).map_err(refuse(index, false))?;
        }
        draft
            .check_room()
            .map_err(refuse(edits.len().saturating_sub(1), false))?;
        *self = draft.accounts;
        let keeps_ranks = |edit: &AccountEdit| matches!(edit, AccountEdit::User { .. });
        if !std::mem::replace(&mut self.is_edited, true) || !edits.iter().all(keeps_ranks) {
            self.rank_members();
        }
        Ok(self.follow_partitions(context.rules) || draft.needs_recount)
    }

    /// Copies each partition's QOS from the rules. Returns whether any has changed.
    pub(crate) fn follow_partitions(&mut self, rules: &Rules) -> bool {
        let pairs = rules.partitions.iter().filter_map(|partition| {
            let qos = partition
                .accounting
                .qos
                .as_ref()
                .filter(|_| self.is_edited)?;
            Some((partition.name.clone(), qos.to_ascii_lowercase()))
        });
        let pairs = pairs.collect();
        std::mem::replace(&mut self.partition_qos, pairs) != self.partition_qos
    }

    fn association_mut(&mut self, id: AssociationId) -> &mut Association {
        Arc::make_mut(self.associations.entry(id).or_default())
    }

    fn user_mut(&mut self, name: &str) -> &mut UserRecord {
        Arc::make_mut(self.users.entry(name.into()).or_default())
    }

    fn next_id(&mut self) -> Result<u32, String> {
        self.last_id = self
            .last_id
            .checked_add(1)
            .ok_or("all ids have been used")?;
        Ok(self.last_id)
    }

    fn find_member(&self, name: &MemberName) -> Result<Option<AssociationId>, String> {
        let account = self.account_id(&name.account)?;
        let mut members =
            (self.users.get(&name.user).into_iter()).flat_map(|user| user.members_of(account));
        Ok(members.find(|id| self.associations[id].partition == name.partition))
    }

    fn member_id(&self, name: &MemberName) -> Result<AssociationId, String> {
        self.find_member(name)?.ok_or_else(|| {
            let MemberName {
                user,
                account,
                partition,
            } = name;
            let place = partition
                .as_ref()
                .map(|name| format!(" in partition {name:?}"));
            format!(
                "user {user:?} is no member of account {account:?}{}",
                place.unwrap_or_default()
            )
        })
    }
}

impl Draft<'_> {
    fn apply(&mut self, edit: &AccountEdit) -> Result<(), String> {
        match edit {
            AccountEdit::Account {
                name,
                if_exists,
                parent,
                description,
                organization,
                terms,
            } => {
                let id = self.place_account(name, *if_exists, parent.as_deref())?;
                let account = self.accounts.association_mut(id);
                set_text(&mut account.description, description)?;
                set_text(&mut account.organization, organization)?;
                self.update_terms(id, terms)
            }
            AccountEdit::RemoveAccount(name) => self.remove_account(name),
            AccountEdit::Member(name, if_exists, terms) => {
                let id = match (self.accounts.find_member(name)?, if_exists) {
                    (Some(id), IfExists::Refuse) => {
                        return Err(format!("there is a {} already", self.accounts.describe(id)));
                    }
                    (Some(_), _) | (_, IfExists::Required) => self.accounts.member_id(name)?,
                    (None, _) => self.add_member(name)?,
                };
                self.update_terms(id, terms)
            }
            AccountEdit::RemoveMember(name) => self.remove_member(name),
            AccountEdit::User {
                name,
                default_account,
                default_wckey,
                is_operator,
            } => self.update_user(name, default_account, default_wckey, *is_operator),
            AccountEdit::Coordinator {
                account,
                user,
                is_coordinator,
            } => self.set_coordinator(account, user, *is_coordinator),
            AccountEdit::Qos(name, if_exists, update) => self.update_qos(name, *if_exists, update),
            AccountEdit::RemoveQos(name) => self.remove_qos(name),
            AccountEdit::ResetUsage(owner) => self.reset_usage(owner),
        }
    }

    /// Finds or adds an account, and puts it under `parent` if that is given.
    fn place_account(
        &mut self,
        name: &str,
        if_exists: IfExists,
        parent: Option<&str>,
    ) -> Result<AssociationId, String> {
        let parent = parent
            .map(|name| self.accounts.account_id(name))
            .transpose()?;
        let id = match (self.accounts.account_id(name), if_exists) {
            (Ok(_), IfExists::Refuse) => {
                return Err(format!("there is an account {name:?} already"));
            }
            (Err(unknown), IfExists::Required) => return Err(unknown),
            (Ok(id), _) => {
                match parent.filter(|&new| self.accounts.associations[&id].parent != Some(new)) {
                    Some(parent) => self.move_account(id, parent).map(|()| id)?,
                    None => return Ok(id),
                }
            }
            (Err(_), _) => {
                let name = check_account_name(name)?.to_ascii_lowercase();
                let id = self.add_association(name.clone(), parent.unwrap_or(ROOT))?;
                self.accounts.account_ids.insert(name, id);
                id
            }
        };
        let accounts = &self.accounts;
        let is_too_deep = |&id: &AssociationId| {
            accounts.ancestry(accounts.account_of(id).0).count() > 1 + MAX_DEPTH
        };
        match accounts.subtree(id).iter().any(is_too_deep) {
            true => Err(format!("accounts are at most {MAX_DEPTH} levels deep")),
            false => Ok(id),
        }
    }

    fn move_account(&mut self, id: AssociationId, parent: AssociationId) -> Result<(), String> {
        if self.accounts.ancestry(parent).any(|(above, _)| above == id) {
            return Err(format!(
                "{} cannot go below itself",
                self.accounts.describe(id)
            ));
        }
        self.moves += 1;
        if self.moves > MAX_UNPRIVILEGED_MOVES && !self.context.editor.is_operator {
            return Err(format!(
                "a coordinator moves at most {MAX_UNPRIVILEGED_MOVES} accounts at once"
            ));
        }
        if let Some(old) = self.accounts.association_mut(id).parent.replace(parent) {
            self.accounts.children.remove(&(old, id));
        }
        self.accounts.children.insert((parent, id));
        self.needs_recount = true;
        Ok(())
    }

    fn add_association(
        &mut self,
        name: String,
        parent: AssociationId,
    ) -> Result<AssociationId, String> {
        let id = AssociationId(self.accounts.next_id()?);
        let association = self.accounts.association_mut(id);
        (association.name, association.parent) = (name, Some(parent));
        self.accounts.children.insert((parent, id));
        self.grown.insert(parent);
        Ok(id)
    }

    /// Removes an association that has no children, and returns its parent.
    fn remove_association(&mut self, id: AssociationId) -> Result<AssociationId, String> {
        let name = self.accounts.describe(id);
        let parent = self.accounts.associations[&id]
            .parent
            .filter(|_| id != ROOT_MEMBER);
        let parent = parent.ok_or_else(|| format!("{name} cannot be removed"))?;
        self.check_has_no_jobs(Holder::Association(id))?;
        self.accounts.leave_usage_to_parent(id, parent);
        self.accounts.children.remove(&(parent, id));
        self.accounts.associations.remove(&id);
        Ok(parent)
    }

    fn check_has_no_jobs(&self, holder: Holder) -> Result<(), String> {
        match self.context.loads.submitted(holder) {
            0 => Ok(()),
            jobs => Err(format!(
                "{} has {}; wait for the end, or use `banyan cancel`",
                self.accounts.describe_owner(holder),
                count(jobs, "unended job")
            )),
        }
    }

    fn remove_account(&mut self, name: &str) -> Result<(), String> {
        let id = self.accounts.account_id(name)?;
        if let Some(child) = self.accounts.children_of(id).next().filter(|_| id != ROOT) {
            let child = self.accounts.describe(child);
            return Err(format!(
                "account {name:?} is not empty; first remove {child}"
            ));
        }
        self.remove_association(id)?;
        self.accounts.account_ids.remove(&name.to_ascii_lowercase());
        Ok(())
    }

    fn add_member(&mut self, name: &MemberName) -> Result<AssociationId, String> {
        let account = self.accounts.account_id(&name.account)?;
        if let Some(partition) = &name.partition {
            self.context.rules.require_partition(partition)?;
        }
        let id = self.add_association(check_account_name(&name.user)?.into(), account)?;
        let member = self.accounts.association_mut(id);
        (member.is_member, member.partition) = (true, name.partition.clone());
        let user = self.accounts.user_mut(&name.user);
        if user.memberships.is_empty() {
            user.defaults.account = Some(name.account.to_ascii_lowercase());
        }
        user.memberships.insert((account, id));
        Ok(id)
    }

    fn remove_member(&mut self, name: &MemberName) -> Result<(), String> {
        let id = self.accounts.member_id(name)?;
        let account = self.remove_association(id)?;
        let user = self.accounts.user_mut(&name.user);
        user.memberships.remove(&(account, id));
        if user.memberships.is_empty() {
            if user.defaults.is_operator && !self.context.editor.is_administrator {
                let user = &name.user;
                return Err(format!(
                    "{user:?} is an operator, whose last account only the administrator may remove"
                ));
            }
            self.accounts.users.remove(&name.user);
        } else if user.members_of(account).next().is_none() {
            (user.defaults.account).take_if(|default| default.eq_ignore_ascii_case(&name.account));
        }
        Ok(())
    }

    fn update_user(
        &mut self,
        name: &str,
        account: &Option<String>,
        wckey: &Option<String>,
        is_operator: Option<bool>,
    ) -> Result<(), String> {
        let user = (self.accounts.users.get(name))
            .ok_or_else(|| format!("user {name:?} has no account"))?;
        let mut defaults = user.defaults.clone();
        if let Some(account) = account {
            if user
                .members_of(self.accounts.account_id(account)?)
                .next()
                .is_none()
            {
                return Err(format!("user {name:?} is no member of account {account:?}"));
            }
            defaults.account = Some(account.to_ascii_lowercase());
        }
        let mut text = defaults.wckey.unwrap_or_default();
        set_text(&mut text, wckey)?;
        defaults.wckey = Some(text).filter(|text| !text.is_empty());
        defaults.is_operator = is_operator.unwrap_or(defaults.is_operator);
        self.accounts.user_mut(name).defaults = defaults;
        Ok(())
    }

    fn set_coordinator(
        &mut self,
        account: &str,
        user: &str,
        is_coordinator: bool,
    ) -> Result<(), String> {
        let id = self.accounts.account_id(account)?;
        let coordinators = &mut self.accounts.association_mut(id).coordinators;
        if is_coordinator {
            coordinators.insert(check_account_name(user)?.into());
            self.grown.insert(id);
        } else if !coordinators.remove(user) {
            return Err(format!(
                "user {user:?} is no coordinator of account {account:?}"
            ));
        }
        match coordinators.len() {
            ..=MAX_COORDINATORS => Ok(()),
            _ => Err(format!(
                "an account has at most {MAX_COORDINATORS} coordinators"
            )),
        }
    }

    fn reset_usage(&mut self, owner: &UsageOwner) -> Result<(), String> {
        let accounts = &mut self.accounts;
        let holders = match owner {
            UsageOwner::Account(name) => {
                let below = accounts.subtree(accounts.account_id(name)?);
                below.into_iter().map(Holder::Association).collect()
            }
            UsageOwner::Member(name) => vec![Holder::Association(accounts.member_id(name)?)],
            UsageOwner::Qos(name) => vec![Holder::Qos(accounts.qos_id(name)?)],
        };
        for holder in holders {
            accounts.reset_spending(holder, self.context.loads, self.context.now);
        }
        Ok(())
    }

    /// Checks that the tree, and each coordinated account that has grown, is not too large.
    fn check_room(&self) -> Result<(), String> {
        let accounts = &self.accounts;
        let check = |top: AssociationId, most: usize| {
            let entries = |id| 1 + accounts.associations[&id].coordinators.len();
            match accounts
                .subtree(top)
                .into_iter()
                .map(entries)
                .sum::<usize>()
                <= most
            {
                true => Ok(()),
                false => Err(format!(
                    "there would be more than {most} accounts, members and coordinators in and below {}",
                    accounts.describe(top)
                )),
            }
        };
        if self.grown.is_empty() {
            return Ok(());
        } else if self.context.editor.is_operator {
            return check(ROOT, MAX_ASSOCIATIONS);
        }
        check(ROOT, MAX_FOR_COORDINATORS)?;
        let above = self.grown.iter().flat_map(|&id| accounts.ancestry(id));
        let coordinated = above.filter(|&(id, level)| id != ROOT && !level.coordinators.is_empty());
        let coordinated = BTreeSet::from_iter(coordinated.map(|(id, _)| id));
        coordinated
            .into_iter()
            .try_for_each(|id| check(id, MAX_COORDINATED))
    }
}

/// Refuses a name for an account, a QOS or a user that could not stand in a list, a `KEY=VALUE` pair or a line
/// of Slurm's dump.
pub fn check_account_name(name: &str) -> Result<&str, String> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-.@$+".contains(letter);
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.chars().all(is_allowed)
        && !name.starts_with(['-', '+']);
    is_valid.then_some(name).ok_or_else(|| {
        let name = &name[..name.floor_char_boundary(2 * MAX_NAME_BYTES)];
        format!("{name:?} is not a name of 1 to {MAX_NAME_BYTES} ASCII letters, digits and any of _-.@$+ that begins with no sign")
    })
}

fn set_text(text: &mut String, new: &Option<String>) -> Result<(), String> {
    match new {
        Some(new) if new.len() > MAX_TEXT_BYTES || new.contains(char::is_control) => Err(format!(
            "a description, an organization or a workload key is one line of at most {MAX_TEXT_BYTES} bytes"
        )),
        Some(new) => {
            text.clone_from(new);
            Ok(())
        }
        None => Ok(()),
    }
}
