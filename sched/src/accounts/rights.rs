//! Who may make which edit. An operator may make any, but for appointing operators. A coordinator manages what
//! is below the coordinator's account, and can grant nothing that this account lacks.

use super::edits::{AccountEdit, Editor, QosChange, TermsUpdate};
use super::model::{Accounts, ROOT_ACCOUNT, Shares};
use crate::{AssociationId, Scope, User};

impl Accounts {
    /// Checks that the editor may make the edit. The error says who may.
    pub(super) fn authorize(&self, editor: Editor, edit: &AccountEdit) -> Result<(), String> {
        let user = editor.user;
        match edit {
            AccountEdit::User {
                is_operator: Some(_),
                ..
            } if !editor.is_administrator => {
                Err("only the administrator may appoint or dismiss operators".into())
            }
            _ if editor.is_operator => Ok(()),
            AccountEdit::Account {
                name,
                parent,
                terms,
                ..
            } => {
                let old_parent = self.parent_name(name);
                if let Some(old_parent) = old_parent {
                    self.coordinated(user, old_parent)?;
                }
                let new_parent = parent.as_deref().or(old_parent).unwrap_or(ROOT_ACCOUNT);
                let top = self.coordinated(user, new_parent)?;
                // What the account has was checked against the accounts that were above it then.
                if let Some(old_parent) = old_parent
                    && self.coordinated(user, old_parent)? != top
                {
                    return Err("only an operator may move an account to another tree".into());
                }
                let is_placed = old_parent != Some(new_parent);
                if is_placed || terms.shares.is_some() {
                    self.check_competes_within(top, new_parent)?;
                }
                self.check_grants(top, terms)
            }
            AccountEdit::RemoveAccount(account) | AccountEdit::Coordinator { account, .. } => {
                let parent = self.parent_name(account).unwrap_or_default();
                self.coordinated(user, parent).map(drop)
            }
            AccountEdit::Member(member, _, terms) => {
                let top = self.coordinated(user, &member.account)?;
                if terms.shares.is_some() {
                    self.check_competes_within(top, &member.account)?;
                }
                self.check_grants(top, terms)
            }
            AccountEdit::RemoveMember(member) => self.coordinated(user, &member.account).map(drop),
            AccountEdit::User { name, .. } if user.matches_name_or_uid(name) => Ok(()),
            AccountEdit::User {
                name,
                default_account,
                ..
            } => {
                let old =
                    (self.users.get(name)).and_then(|record| record.defaults.account.as_ref());
                self.coordinated(user, old.map_or("", String::as_str))?;
                (default_account.iter()).try_for_each(|new| self.coordinated(user, new).map(drop))
            }
            AccountEdit::Qos(..) | AccountEdit::RemoveQos(_) => {
                Err("only an operator may change a QOS".into())
            }
            AccountEdit::ResetUsage(_) => Err("only an operator may reset usage".into()),
        }
    }

    /// The name of an account's parent, which is empty for the root account. `None` if there is no such account.
    fn parent_name(&self, account: &str) -> Option<&str> {
        let parent = self.ancestry(self.account_id(account).ok()?).nth(1);
        Some(parent.map_or("", |(_, parent)| &parent.name))
    }

    /// The highest account that the user coordinates, among the named one and those above it.
    fn coordinated(&self, user: &User, account: &str) -> Result<AssociationId, String> {
        let levels = (self.account_id(account).into_iter()).flat_map(|id| self.ancestry(id));
        let mut own = levels.filter(|(_, level)| {
            (level.coordinators.iter()).any(|name| user.matches_name_or_uid(name))
        });
        let first = own.next();
        (own.last().or(first).map(|(id, _)| id)).ok_or_else(|| match account {
            "" => "only an operator may change that".into(),
            _ => format!("only an operator, or a coordinator of account {account:?} or of an account above it, may change that"),
        })
    }

    /// Checks that the children of the account `parent` compete only with others below `top`. Under accounts
    /// with [`Shares::Parent`], their shares would also count against the siblings of `top`.
    fn check_competes_within(&self, top: AssociationId, parent: &str) -> Result<(), String> {
        let mut levels = self.ancestry(self.account_id(parent)?);
        let decisive = levels.find(|&(id, level)| id == top || level.shares != Shares::Parent);
        match decisive
            .is_some_and(|(_, level)| level.shares == Shares::Parent && level.parent.is_some())
        {
            true => Err(format!(
                "only an operator may set shares or add accounts here, because {} has the shares of its parent",
                self.describe(top)
            )),
            false => Ok(()),
        }
    }

    /// Checks that a coordinator of the account `top` grants no more than that account has.
    fn check_grants(&self, top: AssociationId, terms: &TermsUpdate) -> Result<(), String> {
        let account = self.describe(top);
        for change in &terms.qos {
            if let QosChange::Grant(name) = change
                && !self.qos_id(name).is_ok_and(|qos| self.grants_qos(top, qos))
            {
                return Err(format!(
                    "only an operator may grant QOS {name:?}, which {account} lacks"
                ));
            }
        }
        // The group limits of the accounts above hold in any case.
        for &(limit, value) in terms
            .limits
            .iter()
            .filter(|(limit, _)| limit.0 != Scope::Group)
        {
            let inherited = self
                .ancestry(top)
                .find_map(|(id, level)| Some((id, level.limits.get(limit)?)));
            if let Some((value, (owner, inherited))) = value.zip(inherited)
                && (if limit.0 == Scope::Min {
                    value < inherited
                } else {
                    value > inherited
                })
            {
                let (inherited, owner) =
                    (limit.1.format_value(inherited as f64), self.describe(owner));
                return Err(format!(
                    "only an operator may go beyond {limit}={inherited} of {owner}"
                ));
            }
        }
        Ok(())
    }
}
