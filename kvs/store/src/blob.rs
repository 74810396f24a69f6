//! Blobs, which are bytes named by their hash, and the result of looking one up.

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// How many leading bytes of a [`Hash`] depend only on the content, and not on the namespace.
const CONTENT_BYTES: usize = Hash::BYTES - size_of::<u32>();

/// The name of a blob: its BLAKE3 hash, with the last four bytes XORed with the blob's *namespace*, a number
/// that keeps different users' blobs apart. The name displays as 64 hexadecimal digits.
///
/// The namespace of a user's values is the uid, and that of all other blobs is 0. Two users therefore never
/// share a blob, and neither can tell from a cache or a garbage collection what the other has stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "serde_bytes")] pub [u8; Hash::BYTES]);

impl Hash {
    /// The length of a hash in bytes.
    pub const BYTES: usize = blake3::OUT_LEN;

    /// The plain hash of `bytes`, which is their name in namespace 0.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// Splits `list`, a concatenation of hashes, into those hashes.
    pub fn all_in(list: &[u8]) -> impl Iterator<Item = Self> {
        list.as_chunks().0.iter().copied().map(Self)
    }

    /// The names of a value's chunks. `self` names the value's chunk list, and `list` is that blob's content.
    /// The list holds plain hashes (those of namespace 0), and the chunks are in the same namespace as the
    /// list.
    pub fn chunks(self, list: &[u8]) -> impl Iterator<Item = Self> {
        let namespace = self.tail() ^ Self::of(list).tail();
        Self::all_in(list).map(move |chunk| chunk.xor_namespace(namespace))
    }

    /// Whether both hashes name the same bytes, ignoring their namespaces.
    pub fn has_content_of(&self, other: &Self) -> bool {
        self.0[..CONTENT_BYTES] == other.0[..CONTENT_BYTES]
    }

    /// Moves a plain hash into `namespace`, or back.
    pub(crate) fn xor_namespace(mut self, namespace: u32) -> Self {
        let tail = self.tail() ^ namespace;
        self.0[CONTENT_BYTES..].copy_from_slice(&tail.to_be_bytes());
        self
    }

    fn tail(&self) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| self.0[CONTENT_BYTES + index]))
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from_bytes(self.0).fmt(f)
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Hash {
    type Err = blake3::HexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        blake3::Hash::from_hex(text).map(|hash| Self(hash.into()))
    }
}

/// Bytes together with their hash, which has been computed or verified.
#[derive(Clone, PartialEq)]
pub struct Blob {
    hash: Hash,
    bytes: Bytes,
}

impl Blob {
    /// Hashes `bytes`.
    pub fn new(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        let hash = Hash::of(&bytes);
        Self { hash, bytes }
    }

    /// Makes a blob if `hash` is the hash of `bytes`, ignoring its namespace.
    pub fn verified(hash: Hash, bytes: Bytes) -> Option<Self> {
        let is_intact = Hash::of(&bytes).has_content_of(&hash);
        is_intact.then_some(Self { hash, bytes })
    }

    pub(crate) fn into_namespace(self, namespace: u32) -> Self {
        let hash = self.hash.xor_namespace(namespace);
        Self { hash, ..self }
    }

    /// The blob's name.
    pub fn hash(&self) -> Hash {
        self.hash
    }

    /// The blob's content.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes named {}", self.bytes.len(), self.hash)
    }
}

/// The result of a read that needs blobs, which may first have to be fetched.
#[derive(Clone, Debug, PartialEq)]
pub enum Lookup<T> {
    /// All the blobs were available, and this is the result.
    Ready(T),
    /// A blob is being fetched. Ask again when a blob has arrived.
    Pending,
    /// No node has this blob in a usable form. It was garbage-collected, or every copy is damaged.
    Lost(Hash),
}

impl<T> Lookup<T> {
    /// Converts a [`Self::Ready`] result, and passes the other variants through.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Lookup<U> {
        self.and_then(|found| Lookup::Ready(convert(found)))
    }

    /// Continues with another lookup after a [`Self::Ready`] result, and passes the other variants through.
    pub fn and_then<U>(self, next: impl FnOnce(T) -> Lookup<U>) -> Lookup<U> {
        match self {
            Self::Ready(found) => next(found),
            Self::Pending => Lookup::Pending,
            Self::Lost(hash) => Lookup::Lost(hash),
        }
    }
}
