//! Makes a decoded checkpoint or snapshot usable: fetches its blobs, and reads its keys back from the index.

use std::time::Instant;

use banyan_state::State;
use banyan_store::blob_store::{BlobTask, BlobTaskId, BlobTaskOutcome};
use banyan_store::{Hash, Store};
use tracing::error;

use super::blobs::{Blobs, TaskResult};
use super::repair::Repair;

/// Loads one state, by alternating between fetching missing blobs and reading the index.
pub struct StateLoader {
    pub state: State,
    step: LoadStep,
    /// The hashes of the index's Merkle tree nodes that were missing on the last read.
    pub missing: Option<Vec<Hash>>,
    /// Why the last read failed, if the cause was a disk error rather than a missing blob.
    pub failure: Option<String>,
}

enum LoadStep {
    Repairing(Repair),
    Reading {
        task_id: BlobTaskId,
        /// Whether a repair came before this read, so that other nodes have been asked for what is missing.
        is_repaired: bool,
    },
    /// The disk has failed, or the index is incomplete. The next tick starts another repair.
    AwaitingRetry,
}

/// The outcome of one read of the index.
pub enum LoadResult {
    Complete(Box<Store>),
    /// Some index nodes are missing, and are being fetched. The store has the keys that could be read.
    Partial(Box<Store>),
    /// Index nodes are still missing after a repair.
    Unreadable,
}

impl StateLoader {
    /// For this node's own checkpoint, whose blobs it should have.
    pub fn for_checkpoint(blobs: &mut Blobs, state: State) -> Self {
        Self {
            step: start_reading(blobs, &state, false),
            ..Self::for_snapshot(state)
        }
    }

    /// For a leader's snapshot.
    pub fn for_snapshot(state: State) -> Self {
        Self {
            state,
            step: LoadStep::Repairing(Repair::with_scrub()),
            missing: None,
            failure: None,
        }
    }

    pub fn repair(&mut self) -> Option<&mut Repair> {
        match &mut self.step {
            LoadStep::Repairing(repair) => Some(repair),
            LoadStep::Reading { .. } | LoadStep::AwaitingRetry => None,
        }
    }

    pub fn awaits(&self, done: BlobTaskId) -> bool {
        matches!(self.step, LoadStep::Reading { task_id, .. } if task_id == done)
    }

    pub fn handle_done(&mut self, outcome: TaskResult) -> Option<LoadResult> {
        let step = std::mem::replace(&mut self.step, LoadStep::AwaitingRetry);
        let known = std::mem::replace(&mut self.failure, outcome.as_ref().err().cloned());
        if let (None, Some(cause)) = (known, &self.failure) {
            error!("cannot load the store's keys: {cause}; trying again until it works");
        }
        let Ok(BlobTaskOutcome::Loaded { store, missing }) = outcome else {
            return None;
        };
        let Some(&first) = missing.first() else {
            return Some(LoadResult::Complete(store));
        };
        let is_first_report = self.missing.replace(missing).is_none();
        if matches!(step, LoadStep::Reading { is_repaired, .. } if is_repaired) {
            return Some(LoadResult::Unreadable);
        }
        if is_first_report {
            error!(
                "this node lacks the blob {first} of the store's index, and waits for another to have it; if none does, `banyan recover` goes on without its keys"
            );
        }
        self.step = LoadStep::Repairing(Repair::default());
        Some(LoadResult::Partial(store))
    }

    pub fn handle_tick(&mut self) {
        if matches!(self.step, LoadStep::AwaitingRetry) {
            self.step = LoadStep::Repairing(Repair::default());
        }
    }

    pub fn advance(&mut self, now: Instant, blobs: &mut Blobs) {
        // Read the index even if some blobs were not found. A blob that the leader lacks is either lost, or
        // has become garbage through later entries.
        if let LoadStep::Repairing(repair) = &mut self.step
            && let Some(result) = repair.advance(now, blobs, &self.state)
        {
            self.step = result.map_or(LoadStep::AwaitingRetry, |_| {
                start_reading(blobs, &self.state, true)
            });
        }
    }
}

fn start_reading(blobs: &mut Blobs, state: &State, is_repaired: bool) -> LoadStep {
    let task_id = blobs.start_task(BlobTask::Load(Box::new(state.store().clone())));
    LoadStep::Reading {
        task_id,
        is_repaired,
    }
}
