//! An agent's cache of recently used blobs, limited by size and by age.

use std::time::{Duration, Instant};

use bytes::Bytes;
use lru::LruCache;

use crate::{Blob, Hash};

/// An unused blob is dropped after this long, so that an idle node gives its memory back.
const LIFETIME: Duration = Duration::from_secs(60);
/// The approximate memory that a cached blob takes besides its content.
const OVERHEAD_BYTES: usize = 128;

pub(super) struct Cache {
    /// Each blob's bytes, and when it was last used.
    blobs: LruCache<Hash, (Bytes, Instant)>,
    bytes: usize,
    pub capacity_bytes: usize,
}

impl Cache {
    pub fn new(capacity_bytes: usize) -> Self {
        Self {
            blobs: LruCache::unbounded(),
            bytes: 0,
            capacity_bytes,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&mut self, now: Instant, hash: Hash) -> Option<Bytes> {
        let (bytes, last_used) = self.blobs.get_mut(&hash)?;
        *last_used = now;
        Some(bytes.clone())
    }

    pub fn insert(&mut self, now: Instant, blob: &Blob) {
        let entry = (blob.bytes().clone(), now);
        if self.blobs.put(blob.hash(), entry).is_none() {
            self.bytes += blob.bytes().len() + OVERHEAD_BYTES;
        }
        self.trim(now);
    }

    pub fn trim(&mut self, now: Instant) {
        while let Some((_, (bytes, last_used))) = self.blobs.peek_lru()
            && (self.bytes > self.capacity_bytes || now >= *last_used + LIFETIME)
        {
            self.bytes -= bytes.len() + OVERHEAD_BYTES;
            self.blobs.pop_lru();
        }
    }
}
