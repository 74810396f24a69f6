//! Checks that no user stores more than a quota allows, and that output is dropped only for a reason.

use std::collections::{BTreeMap, BTreeSet};

use banyan_api::message::{Await, Error, Request};
use banyan_api::view::JobInfo;
use banyan_sched::JobId;
use banyan_state::State;
use banyan_store::{KEY_OVERHEAD_BYTES, Value};

use super::jobs::submission_id_of;
use super::{Invariant, SimResult, is_refusal};
use crate::client::{Command, CommandFailure, CommandId};
use crate::user::key_prefix;
use crate::{ADMINISTRATOR, Sim, Uid};

/// What each piece of stored output adds to a user's usage, on top of its bytes.
const PIECE_OVERHEAD_BYTES: u64 = 48;

fn require_within(quota: Option<u64>, used: u64, user: Uid, what: &str) -> SimResult {
    Invariant::WithinQuota.require(quota.is_none_or(|quota| used <= quota), || {
        format!("uid {user} has {used} {what}, and the quota is {quota:?}")
    })
}

impl Sim {
    /// Checks the quotas on keys, values and pins. It counts keys and values itself, in the leader's state.
    pub(crate) fn check_store_quotas(&self) -> SimResult {
        let quotas = self.config().settings.quotas;
        if quotas.is_default() {
            return Ok(());
        }
        let Some(store) = self.leader_state().map(State::store) else {
            return Ok(());
        };
        let users = BTreeSet::from_iter(self.commands.iter().map(|command| command.user));
        for user in users.into_iter().filter(|&user| user != ADMINISTRATOR) {
            let (mut key_bytes, mut value_bytes) = (0, 0);
            for (key, value) in store.keys().with_prefix(&key_prefix(user)) {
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

    /// Reads back all stored output. Each user's total must be within the quota, and must not exceed the
    /// usage that the instance reports.
    pub(super) fn audit_output_quota(&mut self, listing: &[JobInfo]) -> SimResult {
        let Some(quota) = self.config().settings.quotas.output_bytes else {
            return Ok(());
        };
        let mut stored = BTreeMap::<Uid, u64>::new();
        for info in listing {
            if let Some(command) = self.submission_command(info)
                && let Some(job) = &command.job
                && job.program.lines > 0
                && !job.has_client()
                && command.user != ADMINISTRATOR
            {
                let owner = command.user;
                *stored.entry(owner).or_default() += self.logs(info.id)?.len() as u64;
            }
        }
        for (user, bytes) in stored {
            require_within(Some(quota), bytes, user, "bytes of output")?;
            let counted = self.storage_usage(user)?.output_bytes;
            Invariant::WithinQuota.require(bytes <= counted, || {
                format!("uid {user} has {bytes} bytes of output, of which {counted} count")
            })?;
        }
        Ok(())
    }

    /// Whether a quota that this run has set may have refused the command.
    pub(crate) fn may_exceed_quota(&self, id: CommandId, error: &Error) -> bool {
        !self.config().settings.quotas.is_default()
            && self.command(id).user != ADMINISTRATOR
            && error.message.starts_with("the quota max_user_")
    }

    /// Whether a deletion, a disk fault or the owner's quota explains that `dropped` bytes are missing.
    pub(super) fn explains_dropped_output(
        &mut self,
        info: &JobInfo,
        dropped: u64,
    ) -> SimResult<bool> {
        let Some(&Command { user, began, .. }) = self.submission_command(info) else {
            return Ok(false);
        };
        let commands = self.commands.iter().zip(&self.shared.command_instances);
        let deletions = commands.filter_map(|(command, &instance)| match &command.request {
            Request::Await(Await::DeleteOutput { jobs, .. })
                if instance == self.current_instance()
                    && [user, ADMINISTRATOR].contains(&command.user)
                    && !matches!(&command.outcome, Some(Err(CommandFailure::Error(error))) if is_refusal(error)) =>
            {
                Some(jobs)
            }
            _ => None,
        });
        let deleted = Vec::from_iter(deletions.flatten().map(|name| name.id));
        let submission_id = submission_id_of(info);
        let timeline = &self.shared.timeline;
        let job_key = (info.name.parse().ok()).map(|tag| (tag, info.array.map(|(_, index)| index)));
        let last = job_key.and_then(|job_key| timeline.attempts.last(job_key));
        let lifetime = began..last.map_or(self.now(), |attempt| attempt.span.end);
        // Only the disks of the job's own instance store its output.
        let had_disk_fault =
            (self.all_nodes()).any(|node| timeline.faults.had_disk_fault(node, &lifetime));
        if deleted.contains(&info.id) || deleted.contains(&submission_id) || had_disk_fault {
            return Ok(true);
        }
        let quota = self.config().settings.quotas.output_bytes;
        let Some(quota) = quota.filter(|_| user != ADMINISTRATOR) else {
            return Ok(false);
        };
        // A user's usage falls only when output is deleted. If none of theirs was, the dropped bytes must
        // even now be too many for the quota.
        let is_own = |&job: &JobId| self.shared.checker.jobs.owner_of(job) == Some(user);
        Ok(deleted.iter().any(is_own)
            || self.storage_usage(user)?.output_bytes + dropped + PIECE_OVERHEAD_BYTES > quota)
    }

    /// The command that submitted the job. A job's name is the index of that command.
    fn submission_command(&self, info: &JobInfo) -> Option<&Command> {
        self.commands.get(info.name.parse::<usize>().ok()?)
    }
}
