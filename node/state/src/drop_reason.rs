//! Why some of a job's output is not stored, although `output_limit` has room for it.

use banyan_sched::Timestamp;
use serde::{Deserialize, Serialize};

/// Why output was dropped. It displays as a phrase about the dropped bytes, for use in a longer message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum DropReason {
    /// The output would have exceeded its owner's quota of `limit` bytes, of which `used` were taken.
    #[error(
        "the quota max_user_output_bytes was {limit}, and its owner used {used}, which left too little room; `banyan logs --delete` makes room"
    )]
    Quota {
        time: Timestamp,
        limit: u64,
        used: u64,
    },
    /// A voter's disk was nearly full.
    #[error("a voter's disk was nearly full")]
    Disk { time: Timestamp },
    /// The output was stored, and a user deleted it.
    #[error("they were deleted")]
    Deleted,
    /// The output was stored, and has passed the setting `output_retention` or made room for newer output.
    #[error("they were too old to keep")]
    Expired,
}

impl DropReason {
    /// When the dropping began, or `None` for output that was stored and later dropped.
    pub fn time(&self) -> Option<Timestamp> {
        match *self {
            Self::Quota { time, .. } | Self::Disk { time } => Some(time),
            Self::Deleted | Self::Expired => None,
        }
    }
}
