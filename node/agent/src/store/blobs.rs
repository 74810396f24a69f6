//! The agent's access to blobs: one interface to the cache, the fetcher and the queue of blob store requests.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use banyan_overlay::Contact;
use banyan_store::blob_store::{BlobRequest, BlobTask, BlobTaskId, BlobTaskOutcome};
use banyan_store::fetch::Fetcher;
use banyan_store::{BlobWork, Hash, Lookup};
use bytes::Bytes;

/// The result of a [`BlobTask`]. An error is a disk error.
pub type TaskResult = Result<BlobTaskOutcome, String>;

#[derive(Default)]
pub struct Blobs {
    pub fetcher: Fetcher<Contact>,
    /// The blobs that the keeper has asked for, and that are still being fetched.
    pub wanted_by_keeper: BTreeSet<Hash>,
    requests: VecDeque<BlobRequest>,
    last_task_id: u64,
    /// The total size of the blobs that have been sent to the blob store since the agent started.
    pub stored_bytes: u64,
}

impl Blobs {
    pub fn get(&mut self, now: Instant, hash: Hash) -> Lookup<Bytes> {
        self.fetcher.get(now, hash)
    }

    /// Passes work to the blob store, such as that left by applying an entry. A new blob is also cached.
    pub fn handle_work(&mut self, now: Instant, work: BlobWork) {
        if let BlobWork::Put(blob) = &work {
            self.fetcher.insert(now, blob);
        }
        self.enqueue(BlobRequest::Work(work));
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.fetcher.handle_tick(now);
        self.wanted_by_keeper
            .retain(|&hash| self.fetcher.is_pending(hash));
    }

    pub fn start_task(&mut self, task: BlobTask) -> BlobTaskId {
        self.last_task_id += 1;
        self.enqueue(BlobRequest::Task(BlobTaskId(self.last_task_id), task));
        BlobTaskId(self.last_task_id)
    }

    pub fn enqueue(&mut self, request: BlobRequest) {
        if let BlobRequest::Work(BlobWork::Put(blob)) = &request {
            self.stored_bytes += blob.bytes().len() as u64;
        }
        self.requests.push_back(request);
    }

    pub fn poll_request(&mut self) -> Option<BlobRequest> {
        self.requests.pop_front()
    }
}
