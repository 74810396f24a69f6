//! A set of keys with their values, in memory.

use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use imbl::OrdMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::quota::owner_of;
use crate::{Hash, KEY_OVERHEAD_BYTES, Usage, Value};

pub(crate) type KeyMap = OrdMap<Arc<str>, Value>;

/// The root of the index of a set of keys. Clones share one cell, which the blob store fills in once it has
/// built the index.
#[derive(Clone, Debug, Default)]
pub(crate) struct MerkleRoot(Arc<OnceLock<Option<Hash>>>);

impl MerkleRoot {
    /// `None` until the index is built, and `Some(None)` if there are no keys.
    pub fn get(&self) -> Option<Option<Hash>> {
        self.0.get().copied()
    }

    pub fn set(&self, root: Option<Hash>) {
        self.0.get_or_init(|| root);
    }
}

impl Serialize for MerkleRoot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.get().flatten().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for MerkleRoot {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Option::<Hash>::deserialize(deserializer).map(|root| Self(Arc::new(root.into())))
    }
}

/// Keys in order. A clone shares nearly all its memory with the original, and so is cheap.
///
/// Only the root of the index is serialised, as in a checkpoint. So the blob store must build the index
/// before serialising, and load the keys from the index after deserialising.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Keys {
    pub(crate) root: MerkleRoot,
    #[serde(skip)]
    pub(crate) map: KeyMap,
    /// What the keys count toward [`MAX_INDEX_BYTES`](crate::MAX_INDEX_BYTES).
    #[serde(skip)]
    index_bytes: u64,
    /// For each uid, what the keys under that user's prefix count toward the user's quotas.
    #[serde(skip)]
    usage_by_user: OrdMap<u32, Usage>,
}

/// How many bytes of a value are stored in blobs.
pub(super) fn blob_bytes(value: &Value) -> u64 {
    value.size() - value.inline_bytes() as u64
}

pub(super) fn index_bytes_of(key: &str, value: &Value) -> u64 {
    KEY_OVERHEAD_BYTES + (key.len() + value.inline_bytes()) as u64
}

impl Keys {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.map.get(key)
    }

    /// The keys that begin with `prefix`, in order, with their values.
    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&Arc<str>, &Value)> {
        self.map
            .range::<_, str>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(move |(key, _)| key.starts_with(prefix))
    }

    pub(crate) fn is_loaded(&self) -> bool {
        !self.map.is_empty() || self.root.get().flatten().is_none()
    }

    pub(super) fn index_bytes(&self) -> u64 {
        self.index_bytes
    }

    /// The users who have keys.
    pub fn owners(&self) -> impl Iterator<Item = u32> {
        let users = self.usage_by_user.iter();
        users.filter_map(|(&uid, usage)| (usage.key_bytes > 0).then_some(uid))
    }

    pub(super) fn usage_of(&self, uid: u32) -> Usage {
        self.usage_by_user.get(&uid).copied().unwrap_or_default()
    }

    /// Stores `value` under `key`, or with `None` removes the key. Returns whether the key existed.
    pub(crate) fn set(&mut self, key: Arc<str>, value: Option<Value>) -> bool {
        let cost = |value: &Value| (index_bytes_of(&key, value), blob_bytes(value));
        let added = value.as_ref().map_or((0, 0), cost);
        let old = match value {
            Some(value) => self.map.insert(key.clone(), value),
            None if !self.map.contains_key(&key) => return false,
            None => self.map.remove(&key),
        };
        self.root = MerkleRoot::default();
        let removed = old.as_ref().map_or((0, 0), cost);
        self.index_bytes = self.index_bytes + added.0 - removed.0;
        if let Some(uid) = owner_of(&key) {
            let usage = self.usage_by_user.entry(uid).or_default();
            usage.key_bytes = usage.key_bytes + added.0 - removed.0;
            usage.value_bytes = usage.value_bytes + added.1 - removed.1;
        }
        old.is_some()
    }
}
