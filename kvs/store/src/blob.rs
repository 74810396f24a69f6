//! Bytes that are named by their content.

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The bytes of a [`Hash`] that only the content decides.
const CONTENT_BYTES: usize = Hash::BYTES - size_of::<u32>();

/// The name of a blob: its BLAKE3 hash, with the last four bytes XORed with its namespace. It
/// displays as 64 hexadecimal digits.
///
/// A user's values have the uid as their namespace, and all else has 0. Two users therefore never
/// share a blob, and neither can tell from a cache or a collection what the other has stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "serde_bytes")] pub [u8; Hash::BYTES]);

impl Hash {
    /// The length of a hash.
    pub const BYTES: usize = blake3::OUT_LEN;

    /// The name of these bytes.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The hashes that stand end to end in `list`.
    pub fn all_in(list: &[u8]) -> impl Iterator<Item = Self> {
        list.as_chunks().0.iter().copied().map(Self)
    }

    /// The names of a value's chunks, from the bytes of the list that has this name. The list has
    /// their plain hashes, and they lie in its namespace.
    pub fn chunks(self, list: &[u8]) -> impl Iterator<Item = Self> {
        let namespace = self.tail() ^ Self::of(list).tail();
        Self::all_in(list).map(move |chunk| chunk.toggle(namespace))
    }

    /// Whether both name the same bytes, in whichever namespaces.
    pub fn has_content_of(&self, other: &Self) -> bool {
        self.0[..CONTENT_BYTES] == other.0[..CONTENT_BYTES]
    }

    /// Moves a plain hash into `namespace`, or back.
    pub(crate) fn toggle(mut self, namespace: u32) -> Self {
        let tail = self.tail() ^ namespace;
        self.0[CONTENT_BYTES..].copy_from_slice(&tail.to_be_bytes());
        self
    }

    fn tail(&self) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|at| self.0[CONTENT_BYTES + at]))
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

/// Bytes, and the hash that they are known to have.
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

    /// The blob, if `bytes` are what `hash` names.
    pub fn verified(hash: Hash, bytes: Bytes) -> Option<Self> {
        (Hash::of(&bytes).has_content_of(&hash)).then_some(Self { hash, bytes })
    }

    pub(crate) fn into_namespace(self, namespace: u32) -> Self {
        let hash = self.hash.toggle(namespace);
        Self { hash, ..self }
    }

    /// Its name.
    pub fn hash(&self) -> Hash {
        self.hash
    }

    /// Its content.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes named {}", self.bytes.len(), self.hash)
    }
}

/// What comes of asking for something that takes blobs.
#[derive(Clone, Debug, PartialEq)]
pub enum Lookup<T> {
    /// It is at hand.
    Here(T),
    /// A blob is on its way: ask again when one has arrived.
    Coming,
    /// No node has this blob in a usable form. It was collected, or every copy is damaged.
    Gone(Hash),
}

impl<T> Lookup<T> {
    /// Converts what is at hand.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Lookup<U> {
        self.and_then(|found| Lookup::Here(convert(found)))
    }

    /// Goes on with what is at hand.
    pub fn and_then<U>(self, next: impl FnOnce(T) -> Lookup<U>) -> Lookup<U> {
        match self {
            Self::Here(found) => next(found),
            Self::Coming => Lookup::Coming,
            Self::Gone(hash) => Lookup::Gone(hash),
        }
    }
}
