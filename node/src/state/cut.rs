//! Why some of a job's output is not stored, although `output_limit` has room for it.

use std::fmt;

use banyan_sched::Timestamp;
use serde::{Deserialize, Serialize};

/// It displays as a clause.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Cut {
    Quota {
        time: Timestamp,
        limit: u64,
        used: u64,
    },
    Disk {
        time: Timestamp,
    },
    Deleted,
}

impl Cut {
    /// When the output began to be cut, unless it was stored and then deleted.
    pub fn time(&self) -> Option<Timestamp> {
        match *self {
            Self::Quota { time, .. } | Self::Disk { time } => Some(time),
            Self::Deleted => None,
        }
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quota { limit, used, .. } => write!(
                f,
                "the quota max_user_output_bytes was {limit}, and its owner used {used}, which left too little for them; `banyan logs --delete` makes room"
            ),
            Self::Disk { .. } => f.write_str("a voter's disk was nearly full"),
            Self::Deleted => f.write_str("they were deleted"),
        }
    }
}
