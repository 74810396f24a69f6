//! The latest changes of keys, which watches read. They are replicated, so a watch outlives a leader.

use std::sync::Arc;

use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::{Hash, Value};

/// The oldest change is forgotten past this many bytes of keys and inline values…
const MAX_BYTES: usize = 8 << 20;
/// …counting this much more for each change…
const EVENT_OVERHEAD_BYTES: usize = 64;
/// …or past this many bytes of values of one chunk, whose blobs it keeps from being collected.
const MAX_CHUNK_BYTES: u64 = 32 << 20;
/// A page takes no further change once it has this much.
const PAGE_BYTES: usize = 256 << 10;

/// Which keys a watch is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    /// This one.
    Key(String),
    /// All that begin with this.
    Prefix(String),
}

impl Scope {
    /// Whether `key` is one of them.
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
    /// The store's revision after it.
    pub revision: u64,
    /// The key.
    pub key: Arc<str>,
    /// Its new value, or `None` if it was removed. The blobs of [`Value::Chunks`] are not kept for it.
    pub value: Option<Value>,
}

/// Some changes, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Events {
    /// The changes.
    pub events: Vec<Event>,
    /// There is no other in the watch's scope up to this revision.
    pub through: u64,
}

/// Why the changes after some revision cannot be given.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error(
    "the watch is at revision {after}, but the store has only the changes from {oldest} to {newest}; read the keys afresh and watch again"
)]
pub struct Behind {
    after: u64,
    oldest: u64,
    newest: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    revision: u64,
    /// The last has `revision`.
    changes: Vector<(Arc<str>, Option<Value>)>,
    bytes: usize,
    chunk_bytes: u64,
}

fn weigh(key: &str, value: &Option<Value>) -> (usize, u64) {
    let bytes = EVENT_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Value::inline_bytes);
    match value {
        Some(Value::Chunk { size, .. }) => (bytes, *size),
        _ => (bytes, 0),
    }
}

impl History {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn record(&mut self, key: Arc<str>, value: Option<Value>) {
        let (bytes, chunk_bytes) = weigh(&key, &value);
        self.revision += 1;
        self.bytes += bytes;
        self.chunk_bytes += chunk_bytes;
        self.changes.push_back((key, value));
        while (self.bytes > MAX_BYTES || self.chunk_bytes > MAX_CHUNK_BYTES)
            && let Some((key, value)) = self.changes.pop_front()
        {
            let (bytes, chunk_bytes) = weigh(&key, &value);
            self.bytes -= bytes;
            self.chunk_bytes -= chunk_bytes;
        }
    }

    /// Passes over changes that are unknown or too many. Every watch falls behind.
    pub fn skip(&mut self, count: u64) {
        *self = Self {
            revision: self.revision + count,
            ..Self::default()
        };
    }

    pub fn read(&self, scope: &Scope, after: u64) -> Result<Events, Behind> {
        let floor = self.revision - self.changes.len() as u64;
        if !(floor..=self.revision).contains(&after) {
            return Err(Behind {
                after,
                oldest: floor,
                newest: self.revision,
            });
        }
        let (mut events, mut through, mut size) = (Vec::new(), after, 0);
        while through < self.revision && size < PAGE_BYTES {
            let (key, value) = &self.changes[(through - floor) as usize];
            through += 1;
            if scope.covers(key) {
                size += weigh(key, value).0;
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
