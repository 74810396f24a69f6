//! The users' quotas for the store and for job output, which depend on the size of the voters' disks.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use banyan_api::quota::{Quotas, StorageUsage, UserQuota};
use banyan_api::stream::Chunk;
use banyan_protocol::Caller;
use banyan_sched::{ClusterVersion, JobId};
use banyan_store::RestrictedUser;

use crate::State;
use crate::drop_reason::DropReason;

/// The most users in one answer to a query for quotas.
const MAX_QUOTA_USERS: usize = 2048;

impl State {
    /// The storage use and quotas of the users who store the most or, if `restricted_uid` is given, of that
    /// user alone.
    pub(crate) fn user_quotas(&self, restricted_uid: Option<u32>) -> Vec<UserQuota> {
        let all = || self.store.keys().owners().chain(self.output.owners());
        let uids = restricted_uid.map_or_else(|| BTreeSet::from_iter(all()), |uid| [uid].into());
        let mut quotas = Vec::from_iter(uids.into_iter().map(|uid| UserQuota {
            uid,
            used: StorageUsage {
                store: self.store.usage_of(uid),
                output_bytes: self.output.bytes_of(uid),
            },
            limits: self.quota_limits_of(uid),
        }));
        quotas.sort_by_key(|UserQuota { used, .. }| {
            Reverse(used.store.key_bytes + used.store.value_bytes + used.output_bytes)
        });
        quotas.truncate(MAX_QUOTA_USERS);
        quotas
    }

    /// The caller's identity and quotas for the store, or `None` if no quotas apply.
    pub(crate) fn store_user(&self, caller: &Caller) -> Option<RestrictedUser> {
        let uid = caller.restricted_uid()?;
        let namespace = if self.storage.has_namespaces { uid } else { 0 };
        (self.version() >= ClusterVersion::V2).then(|| RestrictedUser {
            uid,
            limits: self.quota_limits().store,
            namespace,
        })
    }

    /// Adds chunks to a job's stored output, as far as the disks and the owner's quota have room for them.
    pub(crate) fn store_output_within_quota(&mut self, job: JobId, chunks: &[Chunk]) {
        let (limit, time) = (self.settings.output_limit, self.stamp.wall);
        let found = self.jobs.get(job);
        let Some((_, definition)) = found.filter(|_| self.version() >= ClusterVersion::V2) else {
            return self.output.extend(job, chunks, limit, |_, _| None);
        };
        // The output of a local part is stored, and charged, under the whole job.
        if definition.spec.is_local_part() {
            return;
        }
        let uid = definition.user.uid;
        self.output.set_owner(job, uid);
        let quota = self.quota_limits_of(uid).map(|limits| limits.output_bytes);
        let reason_to_drop = |used, wanted| match quota {
            _ if self.storage.is_full => Some(DropReason::Disk { time }),
            Some(limit) if wanted > limit => Some(DropReason::Quota { time, limit, used }),
            _ => None,
        };
        self.output.extend(job, chunks, limit, reason_to_drop);
    }

    fn quota_limits(&self) -> StorageUsage {
        let disk_bytes = self.storage.disk_bytes.unwrap_or(Quotas::AMPLE_DISK_BYTES);
        self.settings.quotas.limits(disk_bytes)
    }

    fn quota_limits_of(&self, uid: u32) -> Option<StorageUsage> {
        (uid != self.storage.administrator).then(|| self.quota_limits())
    }
}
