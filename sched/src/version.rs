//! The cluster version, which lets an instance be upgraded one node at a time.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Says which log entries may be proposed, and by which rules they are applied.
///
/// Every replica must compute the same state from the log, whatever its release. So a new command, stored
/// field or rule belongs to a new version, and takes effect only from the entry that raises the version. The
/// leader proposes that entry once every replica supports the version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClusterVersion(pub u32);

impl ClusterVersion {
    /// The version of release 0.1.
    pub const V1: Self = Self(1);
    /// The version of release 0.2.
    pub const V2: Self = Self(2);
    /// The highest version that this release supports.
    pub const LATEST: Self = Self::V2;
}

/// The default is version 1, because release 0.1 neither stores nor sends a version.
impl Default for ClusterVersion {
    fn default() -> Self {
        Self::V1
    }
}

impl fmt::Display for ClusterVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
