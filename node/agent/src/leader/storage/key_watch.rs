//! One call of a watch on keys. The client keeps its own position, which is the last revision that it has
//! seen, so a new leader needs only the log.

use std::time::{Duration, Instant};

use banyan_api::message::{Error, ErrorKind, Response};
use banyan_store::Scope;

use crate::leader::context::Context;
use crate::sending::Answer;

/// A watch on quiet keys in a busy store gets an empty page this often. That moves the client's position
/// forward, so that after a failover the store still remembers all changes since that position.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);

pub struct KeyWatch {
    scope: Scope,
    began: Instant,
    /// The revision up to which the client has seen the changes.
    client_position: u64,
    /// The revision through which the changes have been searched.
    after: u64,
}

impl KeyWatch {
    pub fn new(now: Instant, scope: Scope, after: u64) -> Self {
        Self {
            scope,
            began: now,
            client_position: after,
            after,
        }
    }

    pub fn advance(&mut self, cx: &Context) -> Option<Answer> {
        let page = match cx.state.store().events(&self.scope, self.after) {
            Ok(page) => page,
            Err(behind) => return Some(Err(Error::new(ErrorKind::Behind, behind.to_string()))),
        };
        self.after = page.through;
        let owes_progress =
            self.after > self.client_position && cx.now >= self.began + PROGRESS_EVERY;
        (owes_progress || !page.events.is_empty()).then_some(Ok(Response::Events(page)))
    }
}
