//! The voters' disks as the log knows them, and the users' quotas that follow.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use banyan_api::quota::{Account, Footprint, Quotas};
use banyan_api::stream::Chunk;
use banyan_sched::{ClusterVersion, JobId};
use banyan_store::Tenant;
use serde::{Deserialize, Serialize};

use super::State;
use super::cut::Cut;
use crate::access::Caller;

/// The history takes at most this part of the smallest voter's disk.
const HISTORY_SHARE: u64 = 8;
/// The most accounts in one answer.
const MAX_ACCOUNTS: usize = 2048;

/// What only a leader can find out, and every replica must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Storage {
    /// The uid that runs the agents.
    pub administrator: u32,
    /// The size of the smallest voter's disk, unless that is [ample](Quotas::AMPLE_DISK_BYTES).
    pub disk_bytes: Option<u64>,
    /// Whether the disks have no room for more output.
    pub is_full: bool,
    /// Whether users' new blobs go into namespaces, which an agent of release 0.1 takes for damage.
    pub has_namespaces: bool,
}

impl Storage {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn history_bytes(&self) -> u64 {
        self.disk_bytes.unwrap_or(u64::MAX) / HISTORY_SHARE
    }
}

impl State {
    /// The accounts that use the most, or only that of `viewer`.
    pub(super) fn accounts(&self, viewer: Option<u32>) -> Vec<Account> {
        let all = || self.store.keys().owners().chain(self.logs.owners());
        let uids = viewer.map_or_else(|| BTreeSet::from_iter(all()), |uid| [uid].into());
        let mut accounts = Vec::from_iter(uids.into_iter().map(|uid| Account {
            uid,
            used: Footprint {
                store: self.store.usage_of(uid),
                output_bytes: self.logs.bytes_of(uid),
            },
            limits: self.limits_of(uid),
        }));
        accounts.sort_by_key(|Account { used, .. }| {
            Reverse(used.store.key_bytes + used.store.value_bytes + used.output_bytes)
        });
        accounts.truncate(MAX_ACCOUNTS);
        accounts
    }

    /// The caller as the store sees it, unless no quotas apply.
    pub(super) fn tenant(&self, caller: &Caller) -> Option<Tenant> {
        let uid = caller.tenant()?;
        let namespace = if self.storage.has_namespaces { uid } else { 0 };
        (self.version() >= ClusterVersion::V2).then(|| Tenant {
            uid,
            limits: self.limits().store,
            namespace,
        })
    }

    /// Adds to a job's stored output what the disks and its owner's quota have room for.
    pub(super) fn keep_output(&mut self, job: JobId, chunks: &[Chunk]) {
        let (limit, time) = (self.settings.output_limit, self.stamp.wall);
        let submitted = self.jobs.get(job).map(|(_, of)| of);
        let Some(of) = submitted.filter(|_| self.version() >= ClusterVersion::V2) else {
            return self.logs.extend(job, chunks, limit);
        };
        // Its output is stored, and counted, as that of the whole job.
        if of.spec.is_own_part() {
            return;
        }
        let uid = of.user.uid;
        self.logs.assign(job, uid);
        let quota = self.limits_of(uid).map(|limits| limits.output_bytes);
        let is_full = self.storage.is_full;
        self.logs
            .extend_unless(job, chunks, limit, |used, wanted| match quota {
                _ if is_full => Some(Cut::Disk { time }),
                Some(limit) if wanted > limit => Some(Cut::Quota { time, limit, used }),
                _ => None,
            });
    }

    fn limits(&self) -> Footprint {
        let disk_bytes = self.storage.disk_bytes.unwrap_or(Quotas::AMPLE_DISK_BYTES);
        self.settings.quotas.limits(disk_bytes)
    }

    fn limits_of(&self, uid: u32) -> Option<Footprint> {
        (uid != self.storage.administrator).then(|| self.limits())
    }
}
