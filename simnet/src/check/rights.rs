//! What users may not do or see. It restates the manual, and shares no code with the agent's table.

use std::collections::BTreeSet;

use banyan_api::message::{Await, Change, Request};
use banyan_api::settings::Settings;
use banyan_sched::{JobId, JobKind, JobName};
use bstr::ByteSlice;

use super::{Invariant, Verdict};
use crate::user::{PRIVATE_MARK, account};
use crate::{ADMINISTRATOR, Uid, private_text};

#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub uid: Uid,
    /// Whether any settings that the instance may have had make it one.
    pub is_operator: bool,
}

#[derive(Default)]
pub(super) struct Operators(BTreeSet<String>);

impl Operators {
    pub fn add(&mut self, settings: &Settings) {
        self.0.extend(settings.operators.iter().cloned());
    }

    pub fn caller(&self, uid: Uid) -> Caller {
        let is_listed = || self.0.iter().any(|name| account(uid).is_called(name));
        Caller {
            uid,
            is_operator: uid == ADMINISTRATOR || is_listed(),
        }
    }
}

impl Caller {
    /// Whether the request must fail. A job's owner is known once its submission is acknowledged.
    pub fn may_not(self, request: &Request, owner_of: impl Fn(JobId) -> Option<Uid>) -> bool {
        let is_foreign = |job: &JobName| owner_of(job.id).is_some_and(|owner| owner != self.uid);
        let lacks_control = |jobs: &[JobName]| !self.is_operator && jobs.iter().any(is_foreign);
        match request {
            _ if self.uid == ADMINISTRATOR => false,
            Request::Change(change) => match change {
                Change::Cancel(jobs)
                | Change::Hold { jobs, .. }
                | Change::Signal { jobs, .. }
                | Change::Amend { jobs, .. } => lacks_control(jobs),
                Change::ReleaseNodes { job, .. } => lacks_control(&[*job]),
                Change::Queue { .. }
                | Change::Drain { .. }
                | Change::Undrain { .. }
                | Change::NodeDown { .. } => !self.is_operator,
                Change::NodeRemove { .. }
                | Change::Reboot { .. }
                | Change::Configure(_)
                | Change::Kin(_) => true,
                Change::Submit(submission) => submission.spec.kind == JobKind::Exec,
                _ => false,
            },
            Request::Await(wait) => match wait {
                Await::Logs { job, .. } => is_foreign(job),
                &Await::Attach { job, .. } => is_foreign(&job.into()),
                Await::MoveService { .. } | Await::Upkeep(_) | Await::Shutdown(_) => true,
                _ => false,
            },
            Request::Recover { .. } => true,
            _ => false,
        }
    }
}

/// Fails if a frame for `user` has another user's [`private_text`].
pub(crate) fn check_privacy(user: Uid, frame: &[u8]) -> Verdict {
    if user == ADMINISTRATOR {
        return Ok(());
    }
    frame.find_iter(PRIVATE_MARK).try_for_each(|at| {
        Invariant::Privacy.require(frame[at..].starts_with_str(private_text(user)), || {
            let around = &frame[at.saturating_sub(60)..frame.len().min(at + 40)];
            format!("uid {user} was sent {:?}", around.as_bstr())
        })
    })
}
