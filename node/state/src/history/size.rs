//! The size of a part of the history.

use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// The bytes that records take on a voter's disk, and an estimate of those that their summaries take in its
/// memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HistorySize {
    pub disk: u64,
    pub memory: u64,
}

impl HistorySize {
    /// Whether either amount is above that of `other`.
    pub fn exceeds(self, other: Self) -> bool {
        self.disk > other.disk || self.memory > other.memory
    }

    pub fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            disk: operation(self.disk, other.disk),
            memory: operation(self.memory, other.memory),
        }
    }
}

impl Add for HistorySize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for HistorySize {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}
