//! One call of a watch. The client keeps the watch's place, so a new leader needs nothing but the log.

use std::time::{Duration, Instant};

use banyan_api::message::{Error, ErrorKind, Response};
use banyan_store::Scope;

use super::Context;

/// A watch of quiet keys in a busy store is told this often how far it has come, so that its place
/// is still remembered after a failover.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

pub struct Watch {
    scope: Scope,
    began: (Instant, u64),
    after: u64,
}

impl Watch {
    pub fn new(now: Instant, scope: Scope, after: u64) -> Self {
        Self {
            scope,
            began: (now, after),
            after,
        }
    }

    pub fn advance(&mut self, cx: &Context) -> Option<Result<Response, Error>> {
        let page = match cx.state.store.events(&self.scope, self.after) {
            Ok(page) => page,
            Err(behind) => return Some(Err(Error::new(ErrorKind::Behind, behind.to_string()))),
        };
        self.after = page.through;
        let owes_progress = self.after > self.began.1 && cx.now >= self.began.0 + PROGRESS_EVERY;
        (owes_progress || !page.events.is_empty()).then_some(Ok(Response::Events(page)))
    }
}
