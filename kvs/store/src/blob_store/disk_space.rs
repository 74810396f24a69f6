//! How much of a disk Banyan leaves free.

use serde::{Deserialize, Serialize};

const MAX_MARGIN_BYTES: u64 = 128 << 20;

/// The space on the disk that holds a node's log and blobs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskSpace {
    /// The bytes that may still be written.
    pub free: u64,
    /// The size of the disk.
    pub size: u64,
}

impl DiskSpace {
    /// The space assumed for a disk that does not report its size.
    pub const UNLIMITED: Self = Self {
        free: u64::MAX,
        size: u64::MAX,
    };

    /// The space kept free for entries and checkpoints that cannot be refused: min(128 MiB, size / 10). New
    /// jobs are refused when less than this is free. New values and output are refused when less than twice
    /// this is free.
    pub fn margin(&self) -> u64 {
        MAX_MARGIN_BYTES.min(self.size / 10)
    }

    /// Whether there is no room for more values or output.
    pub fn is_nearly_full(&self) -> bool {
        self.free < 2 * self.margin()
    }
}
