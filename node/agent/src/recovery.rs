//! The stages of a forced recovery on this agent.

use std::time::Instant;

use banyan_api::message::CallId;
use banyan_api::view::RecoveryInfo;
use banyan_overlay::RecoverySource;
use banyan_raft::MemberId;
use banyan_store::blob_store::BlobTaskId;

/// A client's call of `banyan recover`.
#[derive(Clone, Copy)]
pub struct RecoveryRequest {
    pub call: CallId,
    /// Without this, the call only reports what a recovery would start from.
    pub force: bool,
    pub requested_at: Instant,
}

/// How far a recovery has come.
pub enum RecoveryState {
    Idle,
    /// It is not yet clear whether there is a leader, or what this replica holds. Retried on each tick.
    Waiting(RecoveryRequest),
    /// The blob store is saving the blobs of the state from which the new log starts.
    Saving(BlobTaskId, Box<RecoveredLog>),
}

/// The log that a recovery creates, in which this agent is `member`.
pub struct RecoveredLog {
    pub call: CallId,
    pub member: MemberId,
    pub index: u64,
    pub source: Option<RecoverySource>,
    pub info: RecoveryInfo,
}

impl RecoveryState {
    pub fn is_saving(&self) -> bool {
        matches!(self, Self::Saving(..))
    }

    pub fn awaits(&self, finished: BlobTaskId) -> bool {
        matches!(self, Self::Saving(task_id, _) if *task_id == finished)
    }
}
