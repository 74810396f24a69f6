//! Encodes and decodes one node of the index, in the format that the parent module describes.

use std::iter::Peekable;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::{Blob, Hash, Value};

const BITS_PER_LEVEL: u32 = 5;
const MAX_ENTRIES: usize = 128;

const INLINE: u8 = 0;
const CHUNK: u8 = 1;
const CHUNKS: u8 = 2;

/// A key and its payload, not yet decoded.
type Entry<'a> = (&'a [u8], &'a [u8]);

/// What an entry holds besides its key.
pub(super) trait Payload: Sized {
    fn write(&self, out: &mut Vec<u8>);
    fn read(bytes: &[u8]) -> Option<Self>;
}

impl Payload for Hash {
    fn write(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.0);
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }
}

impl Payload for Value {
    fn write(&self, out: &mut Vec<u8>) {
        let (tag, hash) = match self {
            Self::Inline(bytes) => {
                out.put_u8(INLINE);
                return out.put_slice(bytes);
            }
            Self::Chunk { hash, .. } => (CHUNK, hash),
            Self::Chunks { list, .. } => (CHUNKS, list),
        };
        out.put_u8(tag);
        out.put_u64(self.size());
        hash.write(out);
    }

    fn read(mut bytes: &[u8]) -> Option<Self> {
        let tag = bytes.try_get_u8().ok()?;
        if tag == INLINE {
            return Some(Self::Inline(Bytes::copy_from_slice(bytes)));
        }
        let (size, hash) = (bytes.try_get_u64().ok()?, Hash::read(bytes)?);
        match tag {
            CHUNK => Some(Self::Chunk { size, hash }),
            CHUNKS => Some(Self::Chunks { size, list: hash }),
            _ => None,
        }
    }
}

/// Encodes one node from the front of `entries`, and leaves the entries that belong in later nodes.
pub(super) fn take_node<'a, P: Payload + 'a>(
    height: u8,
    entries: &mut Peekable<impl Iterator<Item = (&'a Arc<str>, &'a P)>>,
) -> Blob {
    let begins_node = |key: &str| {
        let zeros = (&Hash::of(key.as_bytes()).0[..]).get_u64().leading_zeros();
        zeros / BITS_PER_LEVEL > u32::from(height)
    };
    let (mut bytes, mut count) = (vec![height], 0);
    while count < MAX_ENTRIES
        && let Some((key, payload)) = entries.next_if(|(key, _)| count == 0 || !begins_node(key))
    {
        count += 1;
        bytes.put_u16(key.len() as u16);
        bytes.put_slice(key.as_bytes());
        let length_at = bytes.len();
        bytes.put_u16(0);
        payload.write(&mut bytes);
        let length = bytes.len() - length_at - size_of::<u16>();
        (&mut bytes[length_at..]).put_u16(length as u16);
    }
    Blob::new(bytes.into_boxed_slice())
}

/// A decoded node.
pub(crate) enum IndexNode<'a> {
    Leaf(Vec<(&'a str, Value)>),
    Inner(Vec<(&'a str, Hash)>),
}

impl<'a> IndexNode<'a> {
    /// Returns `None` if `bytes` are not a valid node.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        match bytes.split_first()? {
            (0, entries) => parse_entries(entries).map(Self::Leaf),
            (_, entries) => parse_entries(entries).map(Self::Inner),
        }
    }
}

/// Returns the node's height and its last entry with a key ≤ `key`, or `None` if the node is malformed. It
/// stops at the first greater key, and decodes no payload.
pub(super) fn seek<'a>(node: &'a [u8], key: &str) -> Option<(u8, Option<Entry<'a>>)> {
    let (&height, mut bytes) = node.split_first()?;
    let mut found = None;
    while !bytes.is_empty() {
        let entry = (take_field(&mut bytes)?, take_field(&mut bytes)?);
        if entry.0 > key.as_bytes() {
            break;
        }
        found = Some(entry);
    }
    Some((height, found))
}

fn parse_entries<P: Payload>(mut bytes: &[u8]) -> Option<Vec<(&str, P)>> {
    let mut entries = Vec::new();
    while !bytes.is_empty() {
        let key = str::from_utf8(take_field(&mut bytes)?).ok()?;
        entries.push((key, P::read(take_field(&mut bytes)?)?));
    }
    Some(entries)
}

/// Takes a two-byte length, and then that many bytes, from the front of `bytes`.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u16().ok()?;
    bytes.split_off(..usize::from(length))
}
