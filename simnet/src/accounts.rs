//! Builds edits of accounts, and has simulated users make them.

use banyan_api::accounts::AccountChange;
use banyan_api::message::{Change, Query, Request, Response};
use banyan_sched::{
    AccountEdit, AssociationInfo, IfExists, Limit, MemberName, QosUpdate, TermsUpdate,
};

use crate::client::unpack;
use crate::{Invariant, Sim, SimResult, Uid};

/// Something that can have limits.
#[derive(Clone, Copy, Debug)]
pub enum LimitOwner {
    /// An account, and the account above it.
    Account(&'static str, Option<&'static str>),
    /// A user's membership of an account.
    Member(&'static str, Uid),
    /// A QOS.
    Qos(&'static str),
}

impl LimitOwner {
    /// The edit that adds the owner unless it exists, and sets or removes these limits.
    pub fn edit(self, limits: Vec<(Limit, Option<u64>)>) -> AccountEdit {
        let (if_exists, mut terms) = (IfExists::Change, TermsUpdate::default());
        match self {
            Self::Account(name, parent) => {
                terms.limits = limits;
                AccountEdit::Account {
                    name: name.into(),
                    if_exists,
                    parent: parent.map(Into::into),
                    description: None,
                    organization: None,
                    terms,
                }
            }
            Self::Member(account, uid) => {
                terms.limits = limits;
                let name = MemberName {
                    user: uid.to_string(),
                    account: account.into(),
                    partition: None,
                };
                AccountEdit::Member(name, if_exists, terms)
            }
            Self::Qos(name) => AccountEdit::Qos(
                name.into(),
                if_exists,
                QosUpdate {
                    limits,
                    ..QosUpdate::default()
                },
            ),
        }
    }
}

/// The change that makes these edits.
pub fn account_change(edits: Vec<AccountEdit>) -> Change {
    Change::EditAccounts(AccountChange { edits, part: None })
}

impl Sim {
    /// Makes edits that must succeed.
    pub fn edit_accounts(&mut self, edits: Vec<AccountEdit>) -> SimResult {
        let refusal = unpack!(
            self.call(Request::Change(account_change(edits)))?,
            AccountsEdited
        );
        Invariant::Recovery.require(refusal.is_none(), || format!("edits failed: {refusal:?}"))
    }

    /// Lists the accounts and their members.
    pub fn associations(&mut self) -> SimResult<Vec<AssociationInfo>> {
        let query = |from| Query::Associations { from };
        self.list_all_pages(query, |response| unpack!(response, Associations))
    }
}
