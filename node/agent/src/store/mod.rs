//! The agent's part in the key-value store. Every node answers reads and fetches blobs. A replica also keeps
//! its stored blobs in step with its log.

mod blobs;
mod disks;
mod loader;
mod maintenance;
mod reads;
mod repair;
mod snapshot_sync;

pub use self::blobs::{Blobs, TaskResult};
pub use self::disks::LocalDisks;
pub use self::reads::LocalReads;
pub use self::snapshot_sync::{SnapshotSync, SyncEvent};
