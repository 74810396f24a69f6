//! The key-value store, without I/O.
//!
//! | part | runs | job |
//! | --- | --- | --- |
//! | [`Store`] | wherever the log is applied | keys, pins and recent changes, in memory |
//! | [`blob_store`] | on each replica, on its own thread | builds the index, and keeps blobs on disk |
//! | [`fetch`] | on every agent | gets blobs from the blob store or from other agents, and caches them |
//! | [`index`] | on every agent | searches the index nodes under a root |
//!
//! The log is what makes a write durable. Applying an entry passes the entry's blobs to the blob store, which
//! must sync them before a checkpoint may replace the entry.

mod blob;
pub mod blob_store;
pub mod fetch;
pub mod index;
mod quota;
mod state;
mod update;
mod value;

pub use blob::{Blob, Hash, Lookup};
pub use quota::{OverQuota, Quota, RestrictedUser, Usage, user_prefix};
pub use state::{
    BlobWork, Event, Events, Keys, PendingVersion, Scope, Store, Version, WatchBehind,
};
pub use update::{
    Applied, Condition, KEY_OVERHEAD_BYTES, MAX_INDEX_BYTES, MAX_KEY_BYTES, MAX_PINS,
    MAX_TXN_BYTES, MAX_TXN_STEPS, MAX_VALUE_BYTES, Op, PinId, PinTarget, Refusal, Txn, Update,
    check_key, check_prefix,
};
pub use value::{CHUNK_BYTES, MAX_INLINE_BYTES, Value};
