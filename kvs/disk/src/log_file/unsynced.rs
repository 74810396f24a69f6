//! A file that is written but never synced.

use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

/// A redb backend that skips syncs, but whose writes survive the death of the process. Writes made with
/// redb's own `Durability::None` would not survive it.
#[derive(Debug)]
pub(super) struct UnsyncedBackend(pub FileBackend);

impl StorageBackend for UnsyncedBackend {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, data)
    }

    fn close(&self) -> Result<(), BackendError> {
        self.0.close()
    }
}
