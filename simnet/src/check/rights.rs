//! Checks what users may do and see. The rules restate the manual, and on purpose share no code with the
//! agent's table of permissions.

use std::collections::BTreeSet;

use banyan_api::message::{Await, Change, Request};
use banyan_api::settings::Settings;
use banyan_sched::{
    AccountEdit, GroupRole, JobId, JobKind, JobSelector, ROOT_ACCOUNT, Scope, TermsUpdate,
};
use bstr::ByteSlice;

use super::accounting::{AccountModel, uid_of};
use super::{Invariant, SimResult};
use crate::user::{PRIVATE_MARK, user_of};
use crate::{ADMINISTRATOR, Uid, private_text};

#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub uid: Uid,
    /// Whether the user is an operator under any settings that the instance may have had.
    pub is_operator: bool,
}

/// Every user name or uid that any of the instance's settings have listed as an operator.
#[derive(Default)]
pub(super) struct Operators(BTreeSet<String>);

impl Operators {
    pub fn add(&mut self, settings: &Settings) {
        self.0.extend(settings.operators.iter().cloned());
    }

    pub fn caller(&self, uid: Uid) -> Caller {
        let is_user = |name: &String| user_of(uid).matches_name_or_uid(name);
        let is_operator = uid == ADMINISTRATOR || self.0.iter().any(is_user);
        Caller { uid, is_operator }
    }
}

impl Caller {
    /// Whether the request must fail. A job's owner is known once its submission is acknowledged.
    pub fn must_be_denied(
        self,
        request: &Request,
        owner_of: impl Fn(JobId) -> Option<Uid>,
    ) -> bool {
        let is_foreign =
            |job: &JobSelector| owner_of(job.id).is_some_and(|owner| owner != self.uid);
        let lacks_control = |jobs: &[JobSelector]| !self.is_operator && jobs.iter().any(is_foreign);
        match request {
            // The administrator is no operator only in a call through the parent.
            _ if self.uid == ADMINISTRATOR && self.is_operator => false,
            Request::Change(change) => match change {
                Change::Cancel(jobs)
                | Change::Requeue { jobs, .. }
                | Change::Hold { jobs, .. }
                | Change::Signal { jobs, .. }
                | Change::Update { jobs, .. } => lacks_control(jobs),
                Change::ReleaseNodes { job, .. } => lacks_control(&[*job]),
                &Change::RecordSteps { job, .. } => is_foreign(&job.into()),
                Change::Queue { .. }
                | Change::Drain { .. }
                | Change::Undrain { .. }
                | Change::Suspend { .. }
                | Change::Reservation(_)
                | Change::NodeDown { .. } => !self.is_operator,
                Change::NodeRemove { .. }
                | Change::Reboot { .. }
                | Change::Configure(_)
                | Change::Federation(_) => true,
                Change::Submit(submission) => match submission.spec.group {
                    Some(GroupRole::Extension(primary)) => is_foreign(&primary.into()),
                    _ => submission.spec.kind == JobKind::Exec,
                },
                _ => false,
            },
            Request::Await(wait) => match wait {
                Await::Logs { job, .. } | Await::Observe(job) => is_foreign(job),
                &Await::Attach { job, .. } => is_foreign(&job.into()),
                Await::MoveService { .. } | Await::Maintenance(_) | Await::Shutdown(_) => true,
                _ => false,
            },
            Request::Recover { .. } => true,
            _ => false,
        }
    }

    /// Whether the user may make this edit of these accounts. That depends on the edits before it, and so is
    /// judged when the edit is applied.
    pub fn may_edit(self, accounts: &AccountModel, edit: &AccountEdit) -> bool {
        let coordinates = |account: &str| accounts.coordinated(self.uid, account).is_some();
        let may_give = |account: &str, terms: &TermsUpdate| {
            accounts.coordinated(self.uid, account).is_some_and(|top| {
                terms.limits.iter().all(|&(limit, value)| {
                    match value.zip(accounts.passed_down(top, limit)) {
                        Some((value, own)) if limit.0 == Scope::Min => value >= own,
                        Some((value, own)) => value <= own,
                        None => true,
                    }
                })
            })
        };
        match edit {
            AccountEdit::User {
                is_operator: Some(_),
                ..
            } => self.uid == ADMINISTRATOR,
            _ if self.is_operator => true,
            AccountEdit::Account {
                name,
                parent,
                terms,
                ..
            } => {
                let old = accounts.parent_of(name);
                name != ROOT_ACCOUNT
                    && old.is_none_or(coordinates)
                    && may_give(parent.as_deref().or(old).unwrap_or(ROOT_ACCOUNT), terms)
            }
            AccountEdit::RemoveAccount(account) | AccountEdit::Coordinator { account, .. } => {
                accounts.parent_of(account).is_some_and(coordinates)
            }
            AccountEdit::Member(member, _, terms) => may_give(&member.account, terms),
            AccountEdit::RemoveMember(member) => coordinates(&member.account),
            AccountEdit::User { name, .. } => {
                uid_of(name) == self.uid || accounts.accounts_of(uid_of(name)).any(coordinates)
            }
            AccountEdit::Qos(..) | AccountEdit::RemoveQos(_) | AccountEdit::ResetUsage(_) => false,
        }
    }
}

/// Fails if a frame for `user` has another user's [`private_text`].
pub(crate) fn check_privacy(user: Uid, frame: &[u8]) -> SimResult {
    if user == ADMINISTRATOR {
        return Ok(());
    }
    frame.find_iter(PRIVATE_MARK).try_for_each(|at| {
        Invariant::Privacy.require(frame[at..].starts_with_str(private_text(user)), || {
            let excerpt = &frame[at.saturating_sub(60)..frame.len().min(at + 40)];
            format!("uid {user} was sent {:?}", excerpt.as_bstr())
        })
    })
}
