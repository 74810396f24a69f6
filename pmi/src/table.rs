//! The keys and values of PMI-1 and PMI-2. A node keeps one copy of them, in the byte chunks in which the
//! results of fences arrived, and indexes the records in place.
//!
//! A record is the key's length and the value's length, in two big-endian bytes each, followed by the key and
//! the value. A node sends its records to a fence in pieces of at most `PIECE_BYTES`, and no record spans two
//! pieces.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytes::{Buf, BufMut, Bytes};
use hashbrown::HashTable;

use crate::pmix::PIECE_BYTES;

const HEADER_BYTES: usize = 4;

#[derive(Default)]
pub struct KeyValueTable {
    /// The records that local tasks have put since the last fence. The latest are in `open_piece`, which
    /// still has room.
    full_pieces: Vec<Bytes>,
    open_piece: Vec<u8>,
    /// The total size of `full_pieces`, `open_piece` and `chunks`.
    bytes: u64,
    /// The results of all fences so far.
    chunks: Vec<Bytes>,
    /// The chunk and offset of each key's latest record, in the first `indexed` chunks.
    index: HashTable<(u32, u32)>,
    indexed: usize,
}

fn hash(key: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(key)
}

/// The key and value of the record at the start of `bytes`.
fn parse_record(mut bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (key, value) = (bytes.try_get_u16().ok()?, bytes.try_get_u16().ok()?);
    let key = bytes.split_off(..usize::from(key))?;
    Some((key, bytes.get(..usize::from(value))?))
}

fn record_at(chunks: &[Bytes], (chunk, offset): (u32, u32)) -> (&[u8], &[u8]) {
    parse_record(&chunks[chunk as usize][offset as usize..])
        .expect("only whole records are indexed")
}

impl KeyValueTable {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds a record, which [`Self::get`] finds only after the next fence.
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        let size = HEADER_BYTES + key.len() + value.len();
        if self.open_piece.len() + size > PIECE_BYTES {
            self.close_piece();
        }
        self.bytes += size as u64;
        self.open_piece.put_u16(key.len() as u16);
        self.open_piece.put_u16(value.len() as u16);
        self.open_piece.put_slice(key);
        self.open_piece.put_slice(value);
    }

    /// Takes the records that were put since the last fence, as this node's pieces for the next fence.
    pub fn take_pieces(&mut self) -> Vec<Bytes> {
        self.close_piece();
        self.bytes -= total_bytes(&self.full_pieces);
        std::mem::take(&mut self.full_pieces)
    }

    /// Adds the result of a fence, which has the records of all nodes.
    pub fn extend(&mut self, chunks: Vec<Bytes>) {
        self.bytes += total_bytes(&chunks);
        self.chunks.extend(chunks);
    }

    pub fn get(&mut self, key: &[u8]) -> Option<&[u8]> {
        self.index_new_chunks();
        let has_key = |&place: &_| record_at(&self.chunks, place).0 == key;
        let &place = self.index.find(hash(key), has_key)?;
        Some(record_at(&self.chunks, place).1)
    }

    fn close_piece(&mut self) {
        let piece = std::mem::take(&mut self.open_piece).into_boxed_slice();
        if !piece.is_empty() {
            self.full_pieces.push(piece.into());
        }
    }

    fn index_new_chunks(&mut self) {
        let key_at = |&place: &_| record_at(&self.chunks, place).0;
        for (number, chunk) in (0..).zip(&self.chunks).skip(self.indexed) {
            let mut offset = 0;
            while let Some((key, value)) = parse_record(&chunk[offset..]) {
                let has_key = |place: &_| key_at(place) == key;
                let rehash = |place: &_| hash(key_at(place));
                let entry = self.index.entry(hash(key), has_key, rehash);
                entry.insert((number, offset as u32));
                offset += HEADER_BYTES + key.len() + value.len();
            }
        }
        self.indexed = self.chunks.len();
    }
}

pub fn total_bytes(pieces: &[Bytes]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn a_get_gives_the_last_value_put_before_the_last_fence(
            fences in vec(vec((0..500_u16, 0..1025_usize, any::<u8>()), 0..400), 1..4),
        ) {
            let (mut table, mut model) = (KeyValueTable::default(), BTreeMap::new());
            for puts in fences {
                let mut next = model.clone();
                for (key, length, byte) in puts {
                    table.put(&key.to_be_bytes(), &vec![byte; length]);
                    next.insert(key, vec![byte; length]);
                }
                for key in 0..500_u16 {
                    prop_assert_eq!(table.get(&key.to_be_bytes()), model.get(&key).map(Vec::as_slice));
                }
                let pieces = table.take_pieces();
                prop_assert!(pieces.iter().all(|piece| piece.len() <= PIECE_BYTES));
                table.extend(pieces);
                model = next;
            }
        }
    }
}
