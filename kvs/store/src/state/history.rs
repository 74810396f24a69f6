//! The latest changes of keys, which watches read. This change history is replicated, so a watch can continue
//! under a new leader. It is unrelated to the history of ended jobs.

use std::sync::Arc;

use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::{Hash, Value};

/// The oldest change is dropped once the history has more than this many bytes of keys and inline values.
const MAX_BYTES: usize = 8 << 20;
/// What each change counts toward [`MAX_BYTES`], besides its key and inline value.
const EVENT_OVERHEAD_BYTES: usize = 64;
/// The oldest change is also dropped once the single-chunk values in the history total more than this many
/// bytes. They need a limit because the history keeps their blobs from being collected.
const MAX_CHUNK_BYTES: u64 = 32 << 20;
/// A page of events takes no further change once it has this many bytes.
const PAGE_BYTES: usize = 256 << 10;

/// Which keys a watch is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    /// Only this key.
    Key(String),
    /// All keys with this prefix.
    Prefix(String),
}

impl Scope {
    /// Whether `key` is in the scope.
    pub fn covers(&self, key: &str) -> bool {
        match self {
            Self::Key(only) => key == only,
            Self::Prefix(prefix) => key.starts_with(prefix),
        }
    }
}

/// One change of one key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The store's revision after the change.
    pub revision: u64,
    /// The key.
    pub key: Arc<str>,
    /// The new value, or `None` if the key was removed. The blobs of a [`Value::Chunks`] may have been
    /// collected since, as the history does not keep them.
    pub value: Option<Value>,
}

/// One page of changes for a watch, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Events {
    /// The changes.
    pub events: Vec<Event>,
    /// The page has every change in the watch's scope up to this revision. Ask next for those after it.
    pub through: u64,
}

/// Why the changes after some revision cannot be given.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error(
    "the watch is at revision {after}, but the store has only the changes from {oldest} to {newest}; read the keys afresh and watch again"
)]
pub struct WatchBehind {
    after: u64,
    oldest: u64,
    newest: u64,
}

/// The store's revision, and its latest changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ChangeHistory {
    revision: u64,
    /// Oldest first. The last change has the revision `revision`.
    changes: Vector<(Arc<str>, Option<Value>)>,
    bytes: usize,
    chunk_bytes: u64,
}

/// What a change counts toward [`MAX_BYTES`] and toward [`MAX_CHUNK_BYTES`].
fn change_size(key: &str, value: &Option<Value>) -> (usize, u64) {
    let bytes = EVENT_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Value::inline_bytes);
    match value {
        Some(Value::Chunk { size, .. }) => (bytes, *size),
        _ => (bytes, 0),
    }
}

impl ChangeHistory {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn record(&mut self, key: Arc<str>, value: Option<Value>) {
        let (bytes, chunk_bytes) = change_size(&key, &value);
        self.revision += 1;
        self.bytes += bytes;
        self.chunk_bytes += chunk_bytes;
        self.changes.push_back((key, value));
        while (self.bytes > MAX_BYTES || self.chunk_bytes > MAX_CHUNK_BYTES)
            && let Some((key, value)) = self.changes.pop_front()
        {
            let (bytes, chunk_bytes) = change_size(&key, &value);
            self.bytes -= bytes;
            self.chunk_bytes -= chunk_bytes;
        }
    }

    /// Raises the revision by `count`, for changes that are unknown or too many to record, and forgets all
    /// recorded changes. Every watch then gets `WatchBehind`.
    pub fn skip(&mut self, count: u64) {
        *self = Self {
            revision: self.revision + count,
            ..Self::default()
        };
    }

    pub fn read(&self, scope: &Scope, after: u64) -> Result<Events, WatchBehind> {
        let oldest = self.revision - self.changes.len() as u64;
        if !(oldest..=self.revision).contains(&after) {
            return Err(WatchBehind {
                after,
                oldest,
                newest: self.revision,
            });
        }
        let (mut events, mut through, mut size) = (Vec::new(), after, 0);
        while through < self.revision && size < PAGE_BYTES {
            let (key, value) = &self.changes[(through - oldest) as usize];
            through += 1;
            if scope.covers(key) {
                size += change_size(key, value).0;
                events.push(Event {
                    revision: through,
                    key: key.clone(),
                    value: value.clone(),
                });
            }
        }
        Ok(Events { events, through })
    }

    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.changes.iter().filter_map(|(_, value)| match value {
            Some(Value::Chunk { hash, .. }) => Some(*hash),
            _ => None,
        })
    }
}
