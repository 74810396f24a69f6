//! What each user may store. The administrator has no quotas.

use banyan_store::Usage;
use serde::{Deserialize, Serialize};

const DEFAULT_KEY_BYTES: u64 = 64 << 20;
const DEFAULT_VALUE_BYTES: u64 = 8 << 30;
const DEFAULT_PINS: u64 = 16_384;
const DEFAULT_OUTPUT_BYTES: u64 = 1 << 30;
/// A default in bytes is at most this part of the smallest voter's disk.
const DISK_SHARE: u64 = 8;

/// The quotas as they are configured. `None` is the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Quotas {
    /// See [`Usage::key_bytes`].
    pub key_bytes: Option<u64>,
    /// See [`Usage::value_bytes`].
    pub value_bytes: Option<u64>,
    /// See [`Usage::pins`].
    pub pins: Option<u64>,
    /// See [`Footprint::output_bytes`].
    pub output_bytes: Option<u64>,
}

impl Quotas {
    /// The value of a quota that does not limit.
    pub const UNLIMITED: u64 = u64::MAX;
    /// On disks of this size or more, no default is lowered.
    pub const AMPLE_DISK_BYTES: u64 = DEFAULT_VALUE_BYTES * DISK_SHARE;

    /// Whether none is configured.
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Their values where the smallest voter's disk has this size.
    pub fn limits(&self, disk_bytes: u64) -> Footprint {
        let share = disk_bytes / DISK_SHARE;
        Footprint {
            store: Usage {
                key_bytes: self.key_bytes.unwrap_or(DEFAULT_KEY_BYTES.min(share)),
                value_bytes: self.value_bytes.unwrap_or(DEFAULT_VALUE_BYTES.min(share)),
                pins: self.pins.unwrap_or(DEFAULT_PINS),
            },
            output_bytes: self.output_bytes.unwrap_or(DEFAULT_OUTPUT_BYTES.min(share)),
        }
    }
}

/// What a user has on the voters' disks, or may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Footprint {
    /// In the key-value store.
    pub store: Usage,
    /// The stored output of the user's jobs, with 48 bytes more for each piece that a task wrote.
    pub output_bytes: u64,
}

/// One user's use and quotas.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// Whose.
    pub uid: u32,
    /// The present use.
    pub used: Footprint,
    /// The quotas, unless it is the administrator.
    pub limits: Option<Footprint>,
}
