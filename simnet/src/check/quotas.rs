//! That no user stores more than a configured quota, and that output is cut only for a cause.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::message::{Await, Error, Request};
use banyan_api::view::JobInfo;
use banyan_store::{KEY_OVERHEAD_BYTES, Value};

use super::{Invariant, Verdict};
use crate::client::{Command, Id};
use crate::user::key_prefix;
use crate::{ADMINISTRATOR, Net, Uid};

/// What each piece of output counts beside its bytes.
const PIECE_OVERHEAD_BYTES: u64 = 48;

fn require_within(quota: Option<u64>, used: u64, user: Uid, what: &str) -> Verdict {
    Invariant::WithinQuota.require(quota.is_none_or(|quota| used <= quota), || {
        format!("uid {user} has {used} {what}, and the quota is {quota:?}")
    })
}

impl Net {
    /// Counts each user's keys and values afresh, in the leader's state.
    pub(crate) fn check_store_quotas(&self) -> Verdict {
        let quotas = self.shared.config.settings.quotas;
        let state = self.leader().and_then(|leader| self.inspect(leader)?.state);
        let Some(store) = state
            .map(|state| &state.store)
            .filter(|_| !quotas.is_default())
        else {
            return Ok(());
        };
        let users = BTreeSet::from_iter(self.commands.iter().map(|command| command.user));
        for user in users.into_iter().filter(|&user| user != ADMINISTRATOR) {
            let (mut key_bytes, mut value_bytes) = (0, 0);
            for (key, value) in store.keys().under(&key_prefix(user)) {
                key_bytes += KEY_OVERHEAD_BYTES + key.len() as u64;
                match value {
                    Value::Inline(_) => key_bytes += value.size(),
                    _ => value_bytes += value.size(),
                }
            }
            require_within(quotas.key_bytes, key_bytes, user, "bytes of keys")?;
            require_within(quotas.value_bytes, value_bytes, user, "bytes of values")?;
            require_within(quotas.pins, store.usage_of(user).pins, user, "pins")?;
        }
        Ok(())
    }

    /// Reads back all stored output, which must be within its owner's quota and count toward that.
    pub(super) fn audit_output_quota(&mut self, listing: &[JobInfo]) -> Verdict {
        let Some(quota) = self.shared.config.settings.quotas.output_bytes else {
            return Ok(());
        };
        let mut stored = BTreeMap::<Uid, u64>::new();
        for info in listing {
            let submission = self.submission_command(info);
            let prints = |command: &&Command| {
                (command.job.as_ref()).is_some_and(|job| job.program.lines > 0 && !job.has_client())
            };
            if let Some(owner) = submission.filter(prints).map(|command| command.user)
                && owner != ADMINISTRATOR
            {
                *stored.entry(owner).or_default() += self.logs(info.id)?.len() as u64;
            }
        }
        for (user, bytes) in stored {
            require_within(Some(quota), bytes, user, "bytes of output")?;
            let counted = self.footprint(user)?.output_bytes;
            Invariant::WithinQuota.require(bytes <= counted, || {
                format!("uid {user} has {bytes} bytes of output, of which {counted} count")
            })?;
        }
        Ok(())
    }

    /// Whether a quota that this run has set may have refused the command.
    pub(crate) fn may_exceed_quota(&self, id: Id, error: &Error) -> bool {
        !self.shared.config.settings.quotas.is_default()
            && self.command(id).user != ADMINISTRATOR
            && error.message.starts_with("the quota max_user_")
    }

    /// Whether a deletion, a disk or the owner's quota explains that `dropped` bytes are not stored.
    pub(super) fn explains_cut(&mut self, info: &JobInfo, dropped: u64) -> Verdict<bool> {
        let Some(&Command { user, began, .. }) = self.submission_command(info) else {
            return Ok(false);
        };
        let commands = self.commands.iter().zip(&self.shared.homes);
        let deletions = commands.filter_map(|(command, &home)| match &command.request {
            Request::Await(Await::DeleteOutput { jobs, .. })
                if home == self.site() && [user, ADMINISTRATOR].contains(&command.user) =>
            {
                Some(jobs)
            }
            _ => None,
        });
        let deleted = Vec::from_iter(deletions.flatten().map(|name| name.id));
        let whole = info.array.map_or(info.id, |(array, _)| array);
        let timeline = &self.shared.timeline;
        let member = (info.name.parse().ok()).map(|tag| (tag, info.array.map(|(_, index)| index)));
        let last = member.and_then(|member| timeline.attempts.last(member));
        let life = began..last.map_or(self.now(), |attempt| attempt.span.end);
        // Only the disks of the job's own instance store its output.
        let has_short_disk = (self.all()).any(|node| timeline.faults.spoil_disk(node, &life));
        if deleted.contains(&info.id) || deleted.contains(&whole) || has_short_disk {
            return Ok(true);
        }
        let quota = self.shared.config.settings.quotas.output_bytes;
        let Some(quota) = quota.filter(|_| user != ADMINISTRATOR) else {
            return Ok(false);
        };
        // Only a deletion lowers the use.
        let jobs = &self.shared.ledger.jobs;
        Ok(deleted.iter().any(|&job| jobs.owner_of(job) == Some(user))
            || self.footprint(user)?.output_bytes + dropped + PIECE_OVERHEAD_BYTES > quota)
    }

    /// A job is named by the number of its command.
    fn submission_command(&self, info: &JobInfo) -> Option<&Command> {
        self.commands.get(info.name.parse::<usize>().ok()?)
    }
}
