//! Where blobs outlast the process.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;

use super::Room;
use crate::{Blob, Hash};

/// A disk, or the simulator's model of one. It need not check what it gives back.
pub trait Shelf {
    /// What is stored under `hash`.
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>>;
    /// Stores blobs in place of whatever has their names. Only success makes any of them durable.
    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()>;
    /// Removes those that are there.
    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()>;
    /// Every blob's name and length.
    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>>;
    /// Measures the disk.
    fn room(&mut self) -> Room;
    /// Lets go of threads and memory until it is next used.
    fn close(&mut self) {}
}

impl Shelf for BTreeMap<Hash, Bytes> {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        Ok(BTreeMap::get(self, &hash).cloned())
    }

    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        self.extend(blobs.iter().map(|blob| (blob.hash(), blob.bytes().clone())));
        Ok(())
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        for hash in hashes {
            BTreeMap::remove(self, hash);
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        let sizes = self.iter().map(|(&hash, it)| (hash, it.len() as u64));
        Ok(sizes.collect())
    }

    fn room(&mut self) -> Room {
        Room::ENDLESS
    }
}
