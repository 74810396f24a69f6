//! Fetches the blobs that a state needs and the blob store lacks. A fetched blob may name further blobs, so
//! scans and fetches alternate, one level deeper each time, until a scan finds nothing new.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use banyan_state::State;
use banyan_store::blob_store::{BlobTask, BlobTaskId, BlobTaskOutcome, Tally};
use banyan_store::{Blob, Hash};

use super::blobs::{Blobs, TaskResult};

/// How many blobs are fetched at a time.
const MAX_FETCHES: usize = 48;
/// After fetching this many bytes, the repair waits until they are on disk.
const FLUSH_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Repair {
    awaited: Option<BlobTaskId>,
    /// The scrub task to run before the next scan.
    scrub: Option<BlobTask>,
    queue: Vec<Hash>,
    fetching: BTreeSet<Hash>,
    /// The blobs whose fetch has ended. One that is still missing at the next scan is lost.
    tried: BTreeSet<Hash>,
    unflushed_bytes: usize,
    fetched: u64,
    result: Option<Result<RepairResult, String>>,
}

pub struct RepairResult {
    pub kept: Tally,
    pub fetched: u64,
    /// The blobs that no node had.
    pub lost: Vec<Hash>,
}

impl Repair {
    /// Starts `task`, a garbage collection or a scrub. The repair begins when that task is done.
    pub fn after_task(blobs: &mut Blobs, task: BlobTask) -> Self {
        Self {
            awaited: Some(blobs.start_task(task)),
            ..Self::default()
        }
    }

    /// A repair that first scrubs the node's blobs, which may not have been read since the node last was a
    /// replica.
    pub fn with_scrub() -> Self {
        Self {
            scrub: Some(BlobTask::Scrub { is_first: true }),
            ..Self::default()
        }
    }

    pub fn awaits(&self, task_id: BlobTaskId) -> bool {
        self.awaited == Some(task_id)
    }

    pub fn handle_done(&mut self, outcome: TaskResult) {
        self.awaited = None;
        match outcome {
            Ok(BlobTaskOutcome::Scanned { missing, kept, .. }) => {
                let lost;
                (lost, self.queue) = missing
                    .into_iter()
                    .partition(|hash| self.tried.contains(hash));
                if self.queue.is_empty() {
                    self.result = Some(Ok(RepairResult {
                        kept,
                        fetched: self.fetched,
                        lost,
                    }));
                }
            }
            Ok(BlobTaskOutcome::Scrubbed { is_last: false, .. }) => {
                self.scrub = Some(BlobTask::Scrub { is_first: false })
            }
            Ok(_) => {}
            Err(cause) => self.result = Some(Err(cause)),
        }
    }

    pub fn handle_fetched(&mut self, blob: &Blob) {
        if self.fetching.contains(&blob.hash()) {
            self.fetched += 1;
            self.unflushed_bytes += blob.bytes().len();
        }
    }

    pub fn handle_resolved(&mut self, hash: Hash) {
        self.tried.extend(self.fetching.take(&hash));
    }

    pub fn handle_tick(&self, now: Instant, blobs: &mut Blobs) {
        for &hash in &self.fetching {
            blobs.fetcher.repair(now, hash);
        }
    }

    /// Takes the next step, and returns the result once the repair has ended. An error is a disk error.
    pub fn advance(
        &mut self,
        now: Instant,
        blobs: &mut Blobs,
        state: &State,
    ) -> Option<Result<RepairResult, String>> {
        if self.result.is_some() || self.awaited.is_some() {
            return self.result.take();
        }
        let is_round_over = self.queue.is_empty() && self.fetching.is_empty();
        if let Some(scrub) = self.scrub.take() {
            self.awaited = Some(blobs.start_task(scrub));
        } else if self.unflushed_bytes > FLUSH_BYTES || (is_round_over && self.unflushed_bytes > 0)
        {
            self.unflushed_bytes = 0;
            self.awaited = Some(blobs.start_task(BlobTask::Flush));
        } else if is_round_over {
            self.awaited = Some(blobs.start_task(BlobTask::Scan(Arc::new(state.clone()))));
        } else {
            while self.fetching.len() < MAX_FETCHES
                && let Some(hash) = self.queue.pop()
            {
                self.fetching.insert(hash);
                blobs.fetcher.repair(now, hash);
            }
        }
        None
    }
}
