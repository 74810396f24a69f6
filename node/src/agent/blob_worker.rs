//! Runs the blob store on a thread of its own, so that neither the event loop nor the log waits for blobs.

use banyan_agent::Input;
use banyan_disk::BlobFiles;
use banyan_store::blob_store::{BlobRequest, BlobStore};

use super::worker::Worker;

/// The worker that owns the blob files. The agent takes no log entries while its checkpoints are far behind,
/// which bounds the worker's queue. Blobs that are not yet stored when the agent exits are recovered from the
/// log.
pub fn new(mut storage: BlobFiles) -> Worker<BlobRequest> {
    Worker::new(move |requests, results| {
        let mut store = BlobStore::default();
        while let Some(request) = requests.blocking_recv() {
            for report in store.handle_request(&mut storage, request) {
                let _ = results.send(Input::BlobReply(report));
            }
        }
    })
}
