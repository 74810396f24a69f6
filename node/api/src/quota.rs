//! The quotas on what each user may store. The administrator has no quotas.

use banyan_store::Usage;
use serde::{Deserialize, Serialize};

const DEFAULT_KEY_BYTES: u64 = 64 << 20;
const DEFAULT_VALUE_BYTES: u64 = 8 << 30;
const DEFAULT_PINS: u64 = 16_384;
const DEFAULT_OUTPUT_BYTES: u64 = 1 << 30;
/// A default quota in bytes is at most 1 / `DISK_DIVISOR` of the smallest disk among the voters.
const DISK_DIVISOR: u64 = 8;

/// The configured quotas, which apply to each user. `None` means the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quotas {
    /// The limit on the size of a user's keys, counted as in [`Usage::key_bytes`].
    pub key_bytes: Option<u64>,
    /// The limit on the size of a user's values in blobs, counted as in [`Usage::value_bytes`].
    pub value_bytes: Option<u64>,
    /// The limit on a user's open pins.
    pub pins: Option<u64>,
    /// The limit on a user's stored job output, counted as in [`StorageUsage::output_bytes`].
    pub output_bytes: Option<u64>,
}

impl Quotas {
    /// The value that turns a quota off.
    pub const UNLIMITED: u64 = u64::MAX;
    /// On disks of this size or more, no default is lowered.
    pub const AMPLE_DISK_BYTES: u64 = DEFAULT_VALUE_BYTES * DISK_DIVISOR;

    /// Whether no quota is configured.
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The effective quotas, given the size of the smallest disk among the voters.
    pub fn limits(&self, disk_bytes: u64) -> StorageUsage {
        let share = disk_bytes / DISK_DIVISOR;
        StorageUsage {
            store: Usage {
                key_bytes: self.key_bytes.unwrap_or(DEFAULT_KEY_BYTES.min(share)),
                value_bytes: self.value_bytes.unwrap_or(DEFAULT_VALUE_BYTES.min(share)),
                pins: self.pins.unwrap_or(DEFAULT_PINS),
            },
            output_bytes: self.output_bytes.unwrap_or(DEFAULT_OUTPUT_BYTES.min(share)),
        }
    }
}

/// Amounts of storage on the voters' disks: either what a user has stored, or the user's quotas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StorageUsage {
    /// The keys, values and pins in the key-value store.
    pub store: Usage,
    /// The stored output of the user's jobs: its bytes, plus 48 for each [`Chunk`](crate::stream::Chunk).
    pub output_bytes: u64,
}

/// One user's storage use and quotas.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserQuota {
    /// The user's uid.
    pub uid: u32,
    /// What the user has stored now.
    pub used: StorageUsage,
    /// The user's quotas, or `None` for the administrator.
    pub limits: Option<StorageUsage>,
}
