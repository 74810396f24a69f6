//! The interface to the disk that keeps blobs.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;

use super::DiskSpace;
use crate::{Blob, Hash};

/// A disk that keeps blobs, or the simulator's model of one. It need not verify the bytes that it returns.
pub trait BlobStorage {
    /// The bytes stored under `hash`, if any.
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>>;
    /// Stores blobs durably, replacing any with the same hashes. After an error, none of them may be assumed
    /// durable.
    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()>;
    /// Removes these blobs. Any that is not stored is ignored.
    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()>;
    /// Every blob's name and length.
    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>>;
    /// Measures the disk.
    fn disk_space(&mut self) -> DiskSpace;
    /// Frees threads and memory until the storage is next used.
    fn close(&mut self) {}
}
