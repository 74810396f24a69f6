//! Calls for a version of the store, which wait until the archive has worked out its root.

use banyan_api::message::{CallId, Error, Response};
use banyan_overlay::Rank;
use banyan_store::{PinId, Promise, Work};

use super::Context;
use super::calls::reply;

/// Past this many waiting, calls are dropped. Their agents repeat them.
const MAX_WAITING: usize = 65_536;

#[derive(Default)]
pub struct Versions {
    waiting: Vec<(Rank, CallId, Promise)>,
    /// The latest revision that the archive has been given.
    sealing: Option<u64>,
}

impl Versions {
    pub fn handle_call(&mut self, cx: &mut Context, origin: Rank, id: CallId, pin: Option<PinId>) {
        let store = &cx.state.store;
        let Some(promise) = pin.map_or(Some(store.version()), |pin| store.pinned_version(pin))
        else {
            let error = "the read was given up, as its client had been out of touch; begin again";
            return reply(cx, origin, id, Err(Error::refused(error)));
        };
        if let Some(version) = promise.get() {
            return reply(cx, origin, id, Ok(Response::Version(version)));
        }
        if pin.is_none() && self.sealing.replace(store.revision()) != Some(store.revision()) {
            cx.blobs
                .handle_work(cx.now, Work::Seal(store.keys().clone()));
        }
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push((origin, id, promise));
        }
    }

    pub fn handle_sealed(&mut self, cx: &mut Context) {
        // Keys can get a new root at the same revision, from a restore that changes nothing.
        self.sealing = None;
        self.waiting.retain(|(origin, id, promise)| {
            let answer = |it: &_| reply(cx, *origin, *id, Ok(Response::Version(*it)));
            promise.get().inspect(answer).is_none()
        });
    }
}
