//! The changes that operators and coordinators make to accounts, members and QOS.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::model::Shares;
use crate::{Limit, PreemptionMode, UsageFactor, User};

/// One change. Names of accounts and QOS are read without regard to letter case. A field that is `None`
/// changes nothing, and an empty text removes a setting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum AccountEdit {
    /// Adds or changes an account. A new account without a `parent` goes under the root account. A `parent`
    /// for an existing account moves it.
    Account {
        name: String,
        if_exists: IfExists,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        parent: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        description: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        organization: Option<String>,
        terms: TermsUpdate,
    },
    /// Removes an account that has no members and no accounts below it.
    RemoveAccount(String),
    /// Adds or changes a member. A user's first account becomes the user's default.
    Member(MemberName, IfExists, TermsUpdate),
    /// Removes a member that has no unended jobs. The user's defaults go with the last membership.
    RemoveMember(MemberName),
    /// Changes the [`UserDefaults`](crate::UserDefaults) of a user who is a member of some account.
    User {
        name: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        default_account: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        default_wckey: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        is_operator: Option<bool>,
    },
    /// Makes a user a coordinator of an account, or ends that.
    Coordinator {
        account: String,
        user: String,
        is_coordinator: bool,
    },
    /// Adds or changes the QOS of this name.
    Qos(String, IfExists, QosUpdate),
    /// Removes a QOS that no unended job and no partition has, and that is nobody's default.
    RemoveQos(String),
    /// Sets what has been used to 0, for budgets and for fair share. Reports do not change.
    ResetUsage(UsageOwner),
}

/// Whether an edit is for something new, or for something that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IfExists {
    /// The edit adds, and is refused if the thing exists.
    Refuse,
    /// The edit changes, and is refused unless the thing exists.
    Required,
    /// The edit changes the thing if it exists, and adds it otherwise.
    Change,
}

/// Identifies a member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberName {
    /// The login name, or the uid in decimal.
    pub user: String,
    /// The account.
    pub account: String,
    /// The only partition that the membership is for. There it replaces a membership without a partition.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
}

/// Changes to the settings that accounts and members both have.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TermsUpdate {
    /// The shares.
    pub shares: Option<Shares>,
    /// Limits to set, or with `None` to remove.
    pub limits: Vec<(Limit, Option<u64>)>,
    /// Changes to which QOS may be used, which are applied in order.
    pub qos: Vec<QosChange>,
    /// The QOS of jobs that name none.
    pub default_qos: Option<String>,
}

/// A change to which QOS an association may use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QosChange {
    /// Exactly those of its parent, whichever they are. The root account gets only `normal`.
    Inherit,
    /// None. Grants that follow make up a list of its own.
    Clear,
    /// This one too.
    Grant(String),
    /// Not this one.
    Revoke(String),
}

/// Changes to a QOS.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QosUpdate {
    /// Free text.
    pub description: Option<String>,
    /// What the QOS adds to the priority of its jobs.
    pub priority: Option<u32>,
    /// The usage factor of jobs that start from now on.
    pub usage_factor: Option<UsageFactor>,
    /// Replaces [`QosExemptions::time`](crate::QosExemptions::time).
    pub exempts_time: Option<bool>,
    /// Replaces [`QosExemptions::nodes`](crate::QosExemptions::nodes).
    pub exempts_nodes: Option<bool>,
    /// Replaces [`QosExemptions::partition_qos`](crate::QosExemptions::partition_qos).
    pub exempts_partition_qos: Option<bool>,
    /// Changes, in order, to the list of the QOS that this one may preempt. `Inherit` acts as `Clear`.
    pub preempts: Vec<QosChange>,
    /// How the QOS's jobs are preempted. For these three, `Some(None)` leaves it to the job's partition.
    #[serde(with = "serde_with::rust::double_option")]
    pub preempt_mode: Option<Option<PreemptionMode>>,
    /// See [`PreemptionTerms::grace`](crate::PreemptionTerms::grace).
    #[serde(with = "serde_with::rust::double_option")]
    pub preempt_grace: Option<Option<Duration>>,
    /// See [`PreemptionTerms::exempt_time`](crate::PreemptionTerms::exempt_time).
    #[serde(with = "serde_with::rust::double_option")]
    pub preempt_exempt_time: Option<Option<Duration>>,
    /// Limits to set, or with `None` to remove.
    pub limits: Vec<(Limit, Option<u64>)>,
}

/// Whose usage is reset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UsageOwner {
    /// An account, and everything below it. The budgets of the accounts above it stay as they are.
    Account(String),
    /// One member.
    Member(MemberName),
    /// A QOS.
    Qos(String),
}

/// Who makes a list of edits.
#[derive(Clone, Copy)]
pub struct Editor<'a> {
    /// The user.
    pub user: &'a User,
    /// Whether the user is an operator or the administrator, who may make nearly every edit.
    pub is_operator: bool,
    /// Whether the user is the administrator, who alone may appoint operators.
    pub is_administrator: bool,
}

/// Why a list of edits has changed nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct EditRefusal {
    /// The index of the first edit that failed.
    pub index: usize,
    /// Whether the edit is one that its author may not make.
    pub is_denied: bool,
    /// The cause, for people.
    pub message: String,
}
