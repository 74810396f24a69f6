//! A set of keys with their values, in memory.

use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use imbl::OrdMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::quota::owner_of;
use crate::{Hash, KEY_OVERHEAD_BYTES, Usage, Value};

pub(crate) type Map = OrdMap<Arc<str>, Value>;

/// The root of the index of some keys, which is `None` if there are none. The archive fills it in
/// once it has the nodes, for every clone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Root(Arc<OnceLock<Option<Hash>>>);

impl Root {
    pub fn get(&self) -> Option<Option<Hash>> {
        self.0.get().copied()
    }

    pub fn set(&self, root: Option<Hash>) {
        self.0.get_or_init(|| root);
    }
}

impl Serialize for Root {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.get().flatten().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Root {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Option::<Hash>::deserialize(deserializer).map(|root| Self(Arc::new(root.into())))
    }
}

/// Keys in order. A clone shares nearly everything, and so is cheap.
///
/// Only the root is encoded. So the archive must seal the keys before they are encoded, and load
/// them after they are decoded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Keys {
    pub(crate) root: Root,
    #[serde(skip)]
    pub(crate) map: Map,
    #[serde(skip)]
    weight: u64,
    /// What lies in each user's home.
    #[serde(skip)]
    homes: OrdMap<u32, Usage>,
}

/// How many bytes of a value lie in blobs.
pub(super) fn blob_bytes(value: &Value) -> u64 {
    value.size() - value.inline_bytes() as u64
}

pub(super) fn weight_of(key: &str, value: &Value) -> u64 {
    KEY_OVERHEAD_BYTES + (key.len() + value.inline_bytes()) as u64
}

impl Keys {
    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.map.get(key)
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.map.len() as u64
    }

    /// Those that begin with `prefix`, in order.
    pub fn under(&self, prefix: &str) -> impl Iterator<Item = (&Arc<str>, &Value)> {
        self.map
            .range::<_, str>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(move |(key, _)| key.starts_with(prefix))
    }

    pub(crate) fn is_loaded(&self) -> bool {
        !self.map.is_empty() || self.root.get().flatten().is_none()
    }

    pub(super) fn weight(&self) -> u64 {
        self.weight
    }

    /// The users who have keys.
    pub fn owners(&self) -> impl Iterator<Item = u32> {
        let homes = self.homes.iter().filter(|(_, usage)| usage.key_bytes > 0);
        homes.map(|(&uid, _)| uid)
    }

    pub(super) fn usage_of(&self, uid: u32) -> Usage {
        self.homes.get(&uid).copied().unwrap_or_default()
    }

    /// Stores or removes, and says whether the key was there.
    pub(crate) fn set(&mut self, key: Arc<str>, value: Option<Value>) -> bool {
        let cost = |value: &Value| (weight_of(&key, value), blob_bytes(value));
        let added = value.as_ref().map_or((0, 0), cost);
        let old = match value {
            Some(value) => self.map.insert(key.clone(), value),
            None if !self.map.contains_key(&key) => return false,
            None => self.map.remove(&key),
        };
        self.root = Root::default();
        let removed = old.as_ref().map_or((0, 0), cost);
        self.weight = self.weight + added.0 - removed.0;
        if let Some(uid) = owner_of(&key) {
            let home = self.homes.entry(uid).or_default();
            home.key_bytes = home.key_bytes + added.0 - removed.0;
            home.value_bytes = home.value_bytes + added.1 - removed.1;
        }
        old.is_some()
    }
}
