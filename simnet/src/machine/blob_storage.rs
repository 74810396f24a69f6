//! An in-memory model of the blobs in a state directory, on a disk that can fill up and lose unsynced writes.
//! A *task* here is the blob store's work on one request, and not a process of a job.

use std::collections::BTreeMap;
use std::io;

use banyan_store::blob_store::DiskSpace;
use banyan_store::{Blob, Hash, blob_store};
use bytes::Bytes;

use super::disk::{DiskMode, NO_SPACE};

/// The size of a disk, unless a story sets another.
const DEFAULT_DISK_BYTES: u64 = 1 << 40;

/// The disk I/O that the blob store has done for its current task.
#[derive(Default)]
pub(crate) struct IoCost {
    pub syncs: u32,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct SimBlobStorage {
    pub blobs: BTreeMap<Hash, Bytes>,
    pub mode: DiskMode,
    /// The disk's size, if a story has set one. Only blobs count as used space.
    pub size: Option<u64>,
    /// Set by `Sim::sabotage_blob_syncs`: the blobs that a power cut would leave.
    durable_blobs: Option<BTreeMap<Hash, Bytes>>,
    /// The previous contents of each blob that the current task has written or removed.
    undo_log: Vec<(Hash, Option<Bytes>)>,
    pub io_cost: IoCost,
}

impl SimBlobStorage {
    pub fn used_bytes(&self) -> u64 {
        self.blobs.values().map(|bytes| bytes.len() as u64).sum()
    }

    /// Makes the changes of the current task durable, as that task has ended.
    pub fn finish_task(&mut self) {
        self.undo_log.clear();
    }

    /// Called when the agent is killed. Each change of the current task is kept or undone at random.
    pub fn interrupt(&mut self, rng: &mut fastrand::Rng) {
        for (hash, old) in self.undo_log.drain(..).rev().filter(|_| rng.bool()) {
            match old {
                Some(bytes) => self.blobs.insert(hash, bytes),
                None => self.blobs.remove(&hash),
            };
        }
    }

    pub fn stop_syncing(&mut self) {
        self.durable_blobs = Some(self.blobs.clone());
    }

    pub fn lose_power(&mut self) {
        if let Some(blobs) = &self.durable_blobs {
            self.blobs = blobs.clone();
        }
    }
}

impl blob_store::BlobStorage for SimBlobStorage {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        let bytes = self.blobs.get(&hash).cloned();
        self.io_cost.bytes += bytes.as_ref().map_or(0, |stored| stored.len() as u64);
        Ok(bytes)
    }

    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        if self.mode == DiskMode::Full {
            return Err(io::Error::new(io::ErrorKind::StorageFull, NO_SPACE));
        }
        self.io_cost.syncs += 1;
        for blob in blobs {
            self.io_cost.bytes += blob.bytes().len() as u64;
            let old = self.blobs.insert(blob.hash(), blob.bytes().clone());
            self.undo_log.push((blob.hash(), old));
        }
        Ok(())
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        self.io_cost.syncs += u32::from(!hashes.is_empty());
        for &hash in hashes {
            self.undo_log.push((hash, self.blobs.remove(&hash)));
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        let blobs = self.blobs.iter();
        let sizes = blobs.map(|(&hash, bytes)| (hash, bytes.len() as u64));
        Ok(sizes.collect())
    }

    fn disk_space(&mut self) -> DiskSpace {
        let size = self.size.unwrap_or(DEFAULT_DISK_BYTES);
        let disk_space = DiskSpace { free: size, size };
        let free = match self.mode {
            DiskMode::Full => 0,
            DiskMode::NearlyFull => disk_space.margin() * 3 / 2,
            _ if self.size.is_some() => size.saturating_sub(self.used_bytes()),
            _ => size,
        };
        DiskSpace { free, size }
    }
}
