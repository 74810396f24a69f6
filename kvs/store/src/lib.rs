//! The key-value store, without I/O.
//!
//! | part | runs | job |
//! | --- | --- | --- |
//! | [`Store`] | wherever the log is applied | keys, pins and recent changes, in memory |
//! | [`archive`] | beside it, on a thread of its own | turns keys into index nodes, and keeps blobs on a shelf |
//! | [`faults`] | on every agent | gets blobs from the archive or from other agents, and caches them |
//! | [`index`] | on every agent | searches the index nodes under a root |
//!
//! The log is what makes a write durable. Applying an entry gives its blobs to the archive, which
//! must have synced them before a checkpoint may take the entry's place.

pub mod archive;
mod blob;
pub mod faults;
pub mod index;
mod quota;
mod state;
mod update;
mod value;

pub use blob::{Blob, Hash, Lookup};
pub use quota::{OverQuota, Quota, Tenant, Usage, home_of};
pub use state::{Behind, Event, Events, Keys, Promise, Scope, Store, Version, Work};
pub use update::*;
pub use value::{CHUNK_BYTES, MAX_INLINE_BYTES, Value};
