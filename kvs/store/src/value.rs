//! The value of a key. Equal bytes give an equal [`Value`], except for the namespace in its [`Hash`].

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Blob, Hash};

/// A value of up to this length is stored in the index itself.
pub const MAX_INLINE_BYTES: usize = 256;
/// The length of every chunk but a value's last. It keeps a whole log entry with one chunk under 256 KiB,
/// which matters because the log's file rounds the size of an entry up to a power of two.
pub const CHUNK_BYTES: usize = 252 << 10;

/// A value's bytes, or where to find them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Value {
    /// A value of at most [`MAX_INLINE_BYTES`], stored in the index.
    Inline(Bytes),
    /// A value of at most [`CHUNK_BYTES`], stored in one blob.
    Chunk {
        /// The value's length in bytes.
        size: u64,
        /// The blob.
        hash: Hash,
    },
    /// A longer value, stored in one blob for each chunk.
    Chunks {
        /// The value's length in bytes.
        size: u64,
        /// The chunk list: a blob of the chunks' hashes, concatenated. [`Hash::chunks`] reads it.
        list: Hash,
    },
}

impl Value {
    /// The value that these bytes would be stored as.
    pub fn of(bytes: Bytes) -> Self {
        Self::cut(bytes, |_| {})
    }

    /// Like [`Self::of`], and passes each of the value's blobs to `keep`.
    pub fn cut(bytes: Bytes, mut keep: impl FnMut(Blob)) -> Self {
        if bytes.len() <= MAX_INLINE_BYTES {
            return Self::Inline(bytes);
        }
        let mut hashes = Vec::new();
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let blob = Blob::new(bytes.slice_ref(chunk));
            hashes.push(blob.hash());
            keep(blob);
        }
        Self::join(bytes.len() as u64, &hashes, keep)
    }

    /// The value that consists of `chunks`. `size` must be greater than [`MAX_INLINE_BYTES`]. If there are
    /// several chunks, the blob that lists them is passed to `keep`.
    pub fn join(size: u64, chunks: &[Hash], keep: impl FnOnce(Blob)) -> Self {
        if let &[hash] = chunks {
            return Self::Chunk { size, hash };
        }
        let blob = Blob::new(Vec::from_iter(chunks.iter().flat_map(|hash| hash.0)));
        let list = blob.hash();
        keep(blob);
        Self::Chunks { size, list }
    }

    /// The value's length in bytes.
    pub fn size(&self) -> u64 {
        match *self {
            Self::Inline(ref bytes) => bytes.len() as u64,
            Self::Chunk { size, .. } | Self::Chunks { size, .. } => size,
        }
    }

    /// Whether both values have the same bytes, ignoring their namespaces.
    pub fn has_content_of(&self, other: &Self) -> bool {
        let is_same_blob = |(own, other): (Hash, Hash)| own.has_content_of(&other);
        self == other
            || self.size() == other.size()
                && self.blob().zip(other.blob()).is_some_and(is_same_blob)
    }

    /// The hash of the value's only chunk, or of its chunk list. `None` for an inline value.
    pub fn blob(&self) -> Option<Hash> {
        match *self {
            Self::Inline(_) => None,
            Self::Chunk { hash, .. } | Self::Chunks { list: hash, .. } => Some(hash),
        }
    }

    pub(crate) fn into_namespace(mut self, namespace: u32) -> Self {
        if let Self::Chunk { hash, .. } | Self::Chunks { list: hash, .. } = &mut self {
            *hash = hash.xor_namespace(namespace);
        }
        self
    }

    /// The length of an inline value, and 0 for any other.
    pub(crate) fn inline_bytes(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Chunk { .. } | Self::Chunks { .. } => 0,
        }
    }
}
