//! The blobs in a state directory.

use std::collections::BTreeMap;
use std::io;

use banyan_store::archive::Room;
use banyan_store::{Blob, Hash, archive};
use bytes::Bytes;

use super::disk::{DiskHealth, NO_SPACE};

/// The size of a disk, unless a story says otherwise.
const LARGE_BYTES: u64 = 1 << 40;

/// What the archive's latest task has had the disk do.
#[derive(Default)]
pub(crate) struct Effort {
    pub syncs: u32,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Shelf {
    pub blobs: BTreeMap<Hash, Bytes>,
    pub health: DiskHealth,
    /// The size of a small disk. Only the blobs count toward it.
    pub size: Option<u64>,
    /// If the disk only claims to sync: the blobs as a power cut would leave them.
    truly_synced: Option<BTreeMap<Hash, Bytes>>,
    /// What was under each name that the task under way has changed.
    replaced: Vec<(Hash, Option<Bytes>)>,
    effort: Effort,
}

impl Shelf {
    pub fn used(&self) -> u64 {
        self.blobs.values().map(|bytes| bytes.len() as u64).sum()
    }

    pub fn take_effort(&mut self) -> Effort {
        std::mem::take(&mut self.effort)
    }

    /// The task under way has ended, so its changes are durable.
    pub fn finish_task(&mut self) {
        self.replaced.clear();
    }

    /// The agent is killed. Each change of the task under way may or may not have landed.
    pub fn interrupt(&mut self, rng: &mut fastrand::Rng) {
        for (hash, old) in self.replaced.drain(..).rev().filter(|_| rng.bool()) {
            match old {
                Some(bytes) => self.blobs.insert(hash, bytes),
                None => self.blobs.remove(&hash),
            };
        }
    }

    pub fn stop_syncing(&mut self) {
        self.truly_synced = Some(self.blobs.clone());
    }

    pub fn lose_power(&mut self) {
        if let Some(blobs) = &self.truly_synced {
            self.blobs = blobs.clone();
        }
    }
}

impl archive::Shelf for Shelf {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        let bytes = self.blobs.get_key_value(&hash).map(|(_, it)| it.clone());
        self.effort.bytes += bytes.as_ref().map_or(0, |it| it.len() as u64);
        Ok(bytes)
    }

    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        if self.health == DiskHealth::Full {
            return Err(io::Error::new(io::ErrorKind::StorageFull, NO_SPACE));
        }
        self.effort.syncs += 1;
        for blob in blobs {
            self.effort.bytes += blob.bytes().len() as u64;
            let old = self.blobs.insert(blob.hash(), blob.bytes().clone());
            self.replaced.push((blob.hash(), old));
        }
        Ok(())
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        self.effort.syncs += u32::from(!hashes.is_empty());
        for &hash in hashes {
            self.replaced.push((hash, self.blobs.remove(&hash)));
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        archive::Shelf::list(&mut self.blobs)
    }

    fn room(&mut self) -> Room {
        let size = self.size.unwrap_or(LARGE_BYTES);
        let room = Room { free: size, size };
        let free = match self.health {
            DiskHealth::Full => 0,
            DiskHealth::NearlyFull => room.margin() * 3 / 2,
            _ if self.size.is_some() => size.saturating_sub(self.used()),
            _ => size,
        };
        Room { free, size }
    }
}
