//! Following the changes of some keys.

use std::collections::VecDeque;

use banyan_store::{Event, Scope, Value, check_key, check_prefix};
use bytes::Bytes;

use super::{Freshness, Kvs};
use crate::client::Error;
use crate::message::{self, Await, ErrorKind, Request, Response};

/// Gives every change once and in order, whichever nodes fail, or else [`ErrorKind::Behind`].
pub struct Watch<'a> {
    kvs: &'a mut Kvs,
    scope: Scope,
    /// The revision that `events` reach to.
    through: u64,
    events: VecDeque<Event>,
}

impl Kvs {
    /// Watches the changes `after` a revision, or else from now on.
    pub async fn watch(&mut self, scope: Scope, after: Option<u64>) -> Result<Watch<'_>, Error> {
        match &scope {
            Scope::Key(key) => check_key(key)?,
            Scope::Prefix(prefix) => check_prefix(prefix)?,
        }
        let through = match after {
            Some(revision) => revision,
            // Any key will do for the revision, and a version would take sealing.
            None => self.look_up("/", Freshness::Latest).await?.0,
        };
        Ok(Watch {
            kvs: self,
            scope,
            through,
            events: VecDeque::new(),
        })
    }
}

impl Watch<'_> {
    /// Waits for the next change. It is cancel-safe.
    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(event);
            }
            let request = Request::Await(Await::Events {
                scope: self.scope.clone(),
                after: self.through,
            });
            let Response::Events(page) = self.kvs.client.call(request).await? else {
                return Err(Error::Unexpected);
            };
            (self.events, self.through) = (page.events.into(), page.through);
        }
    }

    /// The bytes that `event` stored, unless it is a removal or they take several chunks.
    pub async fn bytes_of(&mut self, event: &Event) -> Result<Option<Bytes>, Error> {
        match &event.value {
            None | Some(Value::Chunks { .. }) => Ok(None),
            Some(Value::Inline(bytes)) => Ok(Some(bytes.clone())),
            Some(Value::Chunk { hash, .. }) => match self.kvs.blob(*hash).await {
                Err(error) if error.kind() == Some(ErrorKind::Gone) => {
                    let message = format!(
                        "the watch is at revision {}, whose value the store no longer has; read the keys afresh and watch again",
                        event.revision
                    );
                    Err(message::Error::new(ErrorKind::Behind, message).into())
                }
                bytes => bytes.map(Some),
            },
        }
    }
}
