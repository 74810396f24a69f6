//! Following the changes of some keys.

use std::collections::VecDeque;

use banyan_store::{Event, Scope, Value, check_key, check_prefix};
use bytes::Bytes;

use super::{Freshness, Kvs};
use crate::client::Error;
use crate::message::{self, ErrorKind};

/// A watch on a key or a prefix. [`Self::next`] returns every change once and in order, whichever nodes fail.
/// If the watch falls too far behind, it fails with [`ErrorKind::Behind`].
pub struct Watch<'a> {
    kvs: &'a mut Kvs,
    scope: Scope,
    /// All changes up to this revision have been fetched.
    through: u64,
    events: VecDeque<Event>,
}

impl Kvs {
    /// Watches the changes after the revision `after`, or from now on if that is `None`.
    pub async fn watch(&mut self, scope: Scope, after: Option<u64>) -> Result<Watch<'_>, Error> {
        match &scope {
            Scope::Key(key) => check_key(key)?,
            Scope::Prefix(prefix) => check_prefix(prefix)?,
        }
        let through = match after {
            Some(revision) => revision,
            // Looking up any key returns the current revision. `Kvs::version` would also make the leader
            // build the store's index.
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
            let (client, scope) = (&mut self.kvs.client, self.scope.clone());
            let page = client.key_changes(scope, self.through).await?;
            (self.events, self.through) = (page.events.into(), page.through);
        }
    }

    /// The bytes that `event` stored, or `None` if it is a removal or the value has several chunks.
    pub async fn bytes_of(&mut self, event: &Event) -> Result<Option<Bytes>, Error> {
        match &event.value {
            None | Some(Value::Chunks { .. }) => Ok(None),
            Some(Value::Inline(bytes)) => Ok(Some(bytes.clone())),
            Some(Value::Chunk { hash, .. }) => match self.kvs.client.blob(*hash).await {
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
