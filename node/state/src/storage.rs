//! What the log records about the voters' disks.

use banyan_api::quota::Quotas;
use serde::{Deserialize, Serialize};

/// The history takes at most 1 / `HISTORY_DISK_DIVISOR` of the smallest disk among the voters, and no more
/// than that of an ample disk.
const HISTORY_DISK_DIVISOR: u64 = 8;

/// Facts about storage that only the leader can find out. They go through the log, because every replica
/// must use the same values when it applies entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StorageStatus {
    /// The uid that runs the agents.
    pub administrator: u32,
    /// The size of the smallest disk among the voters, or `None` if that size is
    /// [ample](Quotas::AMPLE_DISK_BYTES).
    pub disk_bytes: Option<u64>,
    /// Whether the disks have no room for more output.
    pub is_full: bool,
    /// Whether the hash of a user's new blob also depends on the user's uid, as `Hash` explains. An agent of
    /// release 0.1 would mistake such blobs for damaged ones.
    pub has_namespaces: bool,
}

impl StorageStatus {
    pub(crate) fn max_history_bytes(&self) -> u64 {
        self.disk_bytes.unwrap_or(Quotas::AMPLE_DISK_BYTES) / HISTORY_DISK_DIVISOR
    }
}
