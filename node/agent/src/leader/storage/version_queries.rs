//! Calls for a version of the store, which wait until the blob store has computed its Merkle root.

use banyan_api::message::{CallId, Error, Response};
use banyan_base::NodeId;
use banyan_store::{BlobWork, PendingVersion, PinId};

use crate::leader::context::Context;

/// With this many calls waiting, further ones are dropped. Their agents repeat them.
const MAX_WAITING: usize = 65_536;

#[derive(Default)]
pub struct VersionQueries {
    waiting: Vec<(NodeId, CallId, PendingVersion)>,
    /// The latest revision that the blob store has been asked to index.
    indexing_revision: Option<u64>,
}

impl VersionQueries {
    pub fn handle_call(
        &mut self,
        cx: &mut Context,
        origin: NodeId,
        id: CallId,
        pin: Option<PinId>,
    ) {
        let store = cx.state.store();
        let version = pin.map_or(Some(store.version()), |pin| store.pinned_version(pin));
        let Some(pending_version) = version else {
            let error = "the read was given up, as its client had been out of touch; begin again";
            return cx.reply(origin, id, Err(Error::refused(error)));
        };
        if let Some(version) = pending_version.get() {
            return cx.reply(origin, id, Ok(Response::Version(version)));
        }
        if pin.is_none()
            && self.indexing_revision.replace(store.revision()) != Some(store.revision())
        {
            cx.blobs
                .handle_work(cx.now, BlobWork::BuildIndex(store.keys().clone()));
        }
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push((origin, id, pending_version));
        }
    }

    pub fn handle_index_built(&mut self, cx: &mut Context) {
        // Keys can get a new root at the same revision, from a restore that changes nothing.
        self.indexing_revision = None;
        self.waiting.retain(|(origin, id, version)| {
            let answer = |built: &_| cx.reply(*origin, *id, Ok(Response::Version(*built)));
            version.get().inspect(answer).is_none()
        });
    }
}
