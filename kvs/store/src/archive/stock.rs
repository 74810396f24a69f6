//! The blobs of one node: those on its shelf, and those that wait to be put there together.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
use tracing::error;

use super::{Room, Shelf};
use crate::{Blob, Hash};

/// Blobs go to the shelf once this many bytes of them wait. The log's syncs queue behind theirs.
const SPILL_BYTES: u64 = 2 << 20;

/// How a disk is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Health {
    /// It takes writes.
    #[default]
    Sound,
    /// See [`Room::is_nearly_full`].
    NearlyFull,
    /// A write has failed for this reason, and will be tried again.
    Failing(String),
}

/// What a node has under some hash.
#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    /// The blob.
    Found(Blob),
    /// Nothing.
    Absent,
    /// It had something else, which is now removed.
    Damaged,
}

#[derive(Default)]
pub(super) struct Stock {
    waiting: BTreeMap<Hash, Blob>,
    waiting_bytes: u64,
    /// What has gone to the shelf since the last collection.
    pub shelved_bytes: u64,
    pub health: Health,
    /// Why the latest read that failed did so.
    pub read_error: Option<io::Error>,
}

fn health_with(room: Room) -> Health {
    match room.is_nearly_full() {
        true => Health::NearlyFull,
        false => Health::Sound,
    }
}

impl Stock {
    pub fn put(&mut self, shelf: &mut impl Shelf, blob: Blob) {
        let size = blob.bytes().len() as u64;
        if self.waiting.insert(blob.hash(), blob).is_none() {
            self.waiting_bytes += size;
        }
        if self.waiting_bytes > SPILL_BYTES && !matches!(self.health, Health::Failing(_)) {
            self.flush(shelf);
        }
    }

    pub fn get(&mut self, shelf: &mut impl Shelf, hash: Hash) -> Reading {
        if let Some(blob) = self.waiting.get(&hash) {
            return Reading::Found(blob.clone());
        }
        match shelf.get(hash) {
            Ok(None) => Reading::Absent,
            Ok(Some(bytes)) => Blob::verified(hash, bytes).map_or_else(
                || {
                    error!("the blob {hash} is damaged on this node; fetching it again");
                    let _ = shelf.remove(&[hash]);
                    Reading::Damaged
                },
                Reading::Found,
            ),
            Err(cause) => {
                error!("cannot read the blob {hash} on this node: {cause}; fetching it again");
                self.read_error = Some(cause);
                Reading::Damaged
            }
        }
    }

    /// Says whether every blob is now durable.
    pub fn flush(&mut self, shelf: &mut impl Shelf) -> bool {
        if !self.waiting.is_empty()
            && let Err(cause) = shelf.put(&Vec::from_iter(self.waiting.values()))
        {
            self.health = Health::Failing(cause.to_string());
            return false;
        }
        self.waiting.clear();
        self.shelved_bytes += std::mem::take(&mut self.waiting_bytes);
        self.health = health_with(shelf.room());
        true
    }

    /// The room that is left once the waiting blobs are on the shelf.
    pub fn measure(&mut self, shelf: &mut impl Shelf) -> Room {
        let mut room = shelf.room();
        room.free = room.free.saturating_sub(self.waiting_bytes);
        if !matches!(self.health, Health::Failing(_)) {
            self.health = health_with(room);
        }
        room
    }

    pub fn list(&mut self, shelf: &mut impl Shelf) -> io::Result<BTreeMap<Hash, u64>> {
        let mut sizes = shelf.list()?;
        let waiting = self.waiting.iter();
        sizes.extend(waiting.map(|(&hash, blob)| (hash, blob.bytes().len() as u64)));
        Ok(sizes)
    }

    pub fn remove(&mut self, shelf: &mut impl Shelf, hashes: &[Hash]) -> io::Result<()> {
        for blob in hashes.iter().filter_map(|hash| self.waiting.remove(hash)) {
            self.waiting_bytes -= blob.bytes().len() as u64;
        }
        shelf.remove(hashes)
    }
}
