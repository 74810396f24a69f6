//! The bytes of one node.

use bytes::{Buf, BufMut, Bytes};

use crate::{Blob, Hash, Value};

const BITS_PER_LEVEL: u32 = 5;
const MAX_ENTRIES: usize = 128;

const INLINE: u8 = 0;
const CHUNK: u8 = 1;
const CHUNKS: u8 = 2;

/// A key and its payload, unread.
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

/// A node that is being written.
pub(super) struct Draft {
    bytes: Vec<u8>,
    entries: usize,
}

impl Draft {
    pub fn new(height: u8) -> Self {
        Self {
            bytes: vec![height],
            entries: 0,
        }
    }

    /// Whether `key` belongs in a later node.
    pub fn ends_before(&self, key: &str) -> bool {
        let zeros = (&Hash::of(key.as_bytes()).0[..]).get_u64().leading_zeros();
        let is_boundary = zeros / BITS_PER_LEVEL > u32::from(self.bytes[0]);
        self.entries == MAX_ENTRIES || (self.entries > 0 && is_boundary)
    }

    pub fn push(&mut self, key: &str, payload: &impl Payload) {
        self.entries += 1;
        self.bytes.put_u16(key.len() as u16);
        self.bytes.put_slice(key.as_bytes());
        let length_at = self.bytes.len();
        self.bytes.put_u16(0);
        payload.write(&mut self.bytes);
        let length = self.bytes.len() - length_at - size_of::<u16>();
        (&mut self.bytes[length_at..]).put_u16(length as u16);
    }

    pub fn finish(self) -> Blob {
        Blob::new(self.bytes.into_boxed_slice())
    }
}

/// A node that has been read.
pub(crate) enum Node<'a> {
    Leaf(Vec<(&'a str, Value)>),
    Inner(Vec<(&'a str, Hash)>),
}

impl<'a> Node<'a> {
    /// `None` for a blob that is no node.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        match bytes.split_first()? {
            (0, entries) => parse_entries(entries).map(Self::Leaf),
            (_, entries) => parse_entries(entries).map(Self::Inner),
        }
    }
}

/// The height of a node, and the last of its entries that does not come after `key`. It reads no
/// further, and no other payload.
pub(super) fn seek<'a>(node: &'a [u8], key: &str) -> Option<(u8, Option<Entry<'a>>)> {
    let (&height, mut bytes) = node.split_first()?;
    let mut found = None;
    while !bytes.is_empty() {
        let entry = (field(&mut bytes)?, field(&mut bytes)?);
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
        let key = str::from_utf8(field(&mut bytes)?).ok()?;
        entries.push((key, P::read(field(&mut bytes)?)?));
    }
    Some(entries)
}

fn field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u16().ok()?;
    bytes.split_off(..usize::from(length))
}
