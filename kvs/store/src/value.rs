//! What a key holds. Equal bytes give an equal [`Value`], but for its namespace: see [`Hash`].

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Blob, Hash};

/// A value up to this long lies in the index itself.
pub const MAX_INLINE_BYTES: usize = 256;
/// The length of every chunk but a value's last. With its envelope a chunk stays under 256 KiB,
/// as the log's file rounds an entry up to a power of two.
pub const CHUNK_BYTES: usize = 252 << 10;

/// A value's bytes, or where to find them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Value {
    /// At most [`MAX_INLINE_BYTES`].
    Inline(Bytes),
    /// At most [`CHUNK_BYTES`], in one blob.
    Chunk {
        /// Its length.
        size: u64,
        /// The blob.
        hash: Hash,
    },
    /// Any more, in several.
    Chunks {
        /// Its length.
        size: u64,
        /// A blob that holds the hashes of the chunks, end to end: see [`Hash::chunks`].
        list: Hash,
    },
}

impl Value {
    /// The value that these bytes would be stored as.
    pub fn of(bytes: Bytes) -> Self {
        Self::cut(bytes, |_| {})
    }

    /// Like [`Self::of`], and gives `keep` the blobs that it consists of.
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

    /// The value of more than [`MAX_INLINE_BYTES`] that has these chunks. `keep` gets its list.
    pub fn join(size: u64, chunks: &[Hash], keep: impl FnOnce(Blob)) -> Self {
        if let &[hash] = chunks {
            return Self::Chunk { size, hash };
        }
        let blob = Blob::new(Vec::from_iter(chunks.iter().flat_map(|hash| hash.0)));
        let list = blob.hash();
        keep(blob);
        Self::Chunks { size, list }
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        match *self {
            Self::Inline(ref bytes) => bytes.len() as u64,
            Self::Chunk { size, .. } | Self::Chunks { size, .. } => size,
        }
    }

    /// Whether both stand for the same bytes, whoever stored them.
    pub fn has_content_of(&self, other: &Self) -> bool {
        let is_same_blob = |(own, other): (Hash, Hash)| own.has_content_of(&other);
        self == other
            || self.size() == other.size()
                && self.blob().zip(other.blob()).is_some_and(is_same_blob)
    }

    /// Its one chunk, or the list of them.
    pub fn blob(&self) -> Option<Hash> {
        match *self {
            Self::Inline(_) => None,
            Self::Chunk { hash, .. } | Self::Chunks { list: hash, .. } => Some(hash),
        }
    }

    pub(crate) fn into_namespace(mut self, namespace: u32) -> Self {
        if let Self::Chunk { hash, .. } | Self::Chunks { list: hash, .. } = &mut self {
            *hash = hash.toggle(namespace);
        }
        self
    }

    /// How many of its bytes it carries itself.
    pub(crate) fn inline_bytes(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Chunk { .. } | Self::Chunks { .. } => 0,
        }
    }
}
