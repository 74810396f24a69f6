//! How much of a disk Banyan leaves free.

use serde::{Deserialize, Serialize};

const MAX_MARGIN_BYTES: u64 = 128 << 20;

/// The space on the disk that holds a node's log and blobs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Room {
    /// The bytes that may still be written.
    pub free: u64,
    /// The size of the disk.
    pub size: u64,
}

impl Room {
    /// That of a disk which does not say.
    pub const ENDLESS: Self = Self {
        free: u64::MAX,
        size: u64::MAX,
    };

    /// What new jobs leave free, for the entries and checkpoints that cannot be refused. Values
    /// and output leave twice as much.
    pub fn margin(&self) -> u64 {
        MAX_MARGIN_BYTES.min(self.size / 10)
    }

    /// Whether there is no room for more values or output.
    pub fn is_nearly_full(&self) -> bool {
        self.free < 2 * self.margin()
    }
}
