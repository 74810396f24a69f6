//! A write buffer in front of the [`BlobStorage`]. It also verifies reads, and tracks the disk's health.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
use tracing::error;

use super::{BlobStorage, DiskSpace};
use crate::{Blob, Hash};

/// The buffer is flushed past this size. It is small because syncs of the log queue behind those of blobs.
const FLUSH_BYTES: u64 = 2 << 20;

/// Whether a replica's disk can take more data.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StorageHealth {
    /// The disk takes writes, and has enough free space.
    #[default]
    #[serde(rename = "Sound")]
    Healthy,
    /// The disk takes writes, but has no room for more values or output: [`DiskSpace::is_nearly_full`].
    NearlyFull,
    /// A write has failed with this error, and will be tried again.
    Failing(String),
}

/// The result of reading a blob on this node.
#[derive(Clone, Debug, PartialEq)]
pub enum BlobRead {
    /// The blob, which matches its hash.
    Found(Blob),
    /// Nothing is stored under the hash.
    Absent,
    /// The blob could not be read, or did not match its hash and has been removed.
    Damaged,
}

/// The blobs that wait to be written to storage together.
#[derive(Default)]
pub(super) struct BlobBuffer {
    unflushed: BTreeMap<Hash, Blob>,
    unflushed_bytes: u64,
    /// The bytes flushed to storage since the last garbage collection.
    pub bytes_since_gc: u64,
    pub health: StorageHealth,
    /// The error of the latest read that failed.
    pub read_error: Option<io::Error>,
}

fn health_for_space(disk_space: DiskSpace) -> StorageHealth {
    match disk_space.is_nearly_full() {
        true => StorageHealth::NearlyFull,
        false => StorageHealth::Healthy,
    }
}

impl BlobBuffer {
    pub fn put(&mut self, storage: &mut impl BlobStorage, blob: Blob) {
        let size = blob.bytes().len() as u64;
        if self.unflushed.insert(blob.hash(), blob).is_none() {
            self.unflushed_bytes += size;
        }
        if self.unflushed_bytes > FLUSH_BYTES && !matches!(self.health, StorageHealth::Failing(_)) {
            self.flush(storage);
        }
    }

    pub fn get(&mut self, storage: &mut impl BlobStorage, hash: Hash) -> BlobRead {
        if let Some(blob) = self.unflushed.get(&hash) {
            return BlobRead::Found(blob.clone());
        }
        match storage.get(hash) {
            Ok(None) => BlobRead::Absent,
            Ok(Some(bytes)) => match Blob::verified(hash, bytes) {
                Some(blob) => BlobRead::Found(blob),
                None => {
                    error!("the blob {hash} is damaged on this node; fetching it again");
                    let _ = storage.remove(&[hash]);
                    BlobRead::Damaged
                }
            },
            Err(cause) => {
                error!("cannot read the blob {hash} on this node: {cause}; fetching it again");
                self.read_error = Some(cause);
                BlobRead::Damaged
            }
        }
    }

    /// Writes the buffered blobs to storage. If that fails, `health` becomes `Failing` and the blobs stay
    /// buffered.
    pub fn flush(&mut self, storage: &mut impl BlobStorage) {
        if !self.unflushed.is_empty()
            && let Err(cause) = storage.put(&Vec::from_iter(self.unflushed.values()))
        {
            self.health = StorageHealth::Failing(cause.to_string());
            return;
        }
        self.unflushed.clear();
        self.bytes_since_gc += std::mem::take(&mut self.unflushed_bytes);
        self.health = health_for_space(storage.disk_space());
    }

    /// The space that will be left once the buffered blobs are flushed.
    pub fn measure_space(&mut self, storage: &mut impl BlobStorage) -> DiskSpace {
        let mut disk_space = storage.disk_space();
        disk_space.free = disk_space.free.saturating_sub(self.unflushed_bytes);
        if !matches!(self.health, StorageHealth::Failing(_)) {
            self.health = health_for_space(disk_space);
        }
        disk_space
    }

    pub fn list(&mut self, storage: &mut impl BlobStorage) -> io::Result<BTreeMap<Hash, u64>> {
        let mut sizes = storage.list()?;
        let waiting = self.unflushed.iter();
        sizes.extend(waiting.map(|(&hash, blob)| (hash, blob.bytes().len() as u64)));
        Ok(sizes)
    }

    pub fn remove(&mut self, storage: &mut impl BlobStorage, hashes: &[Hash]) -> io::Result<()> {
        for blob in hashes.iter().filter_map(|hash| self.unflushed.remove(hash)) {
            self.unflushed_bytes -= blob.bytes().len() as u64;
        }
        storage.remove(hashes)
    }
}
