//! The blobs on disk.
//!
//! | in the directory | holds |
//! | --- | --- |
//! | `small` | a sled database of the blobs of up to 4 KiB, by hash |
//! | `small.new` | its successor, while that is written |
//! | `small.old` | the last such database that was found damaged |
//! | `large` | a file for each other blob, named by its hash; sled would keep these in memory |
//! | `incoming` | files that are not yet synced, so that one in `large` is always whole |

mod containment;
mod small;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use banyan_store::archive::{Room, Shelf};
use banyan_store::{Blob, Hash};
use bytes::Bytes;

pub use self::containment::is_panic_contained;
use self::small::SmallBlobs;
use crate::file::unless_absent;
use crate::reserve::{Reserve, is_out_of_room, room_in};

const MAX_SMALL_BYTES: usize = 4 << 10;
/// The most files that are open at once, waiting for their sync.
const FILES_PER_SYNC: usize = 32;

/// A [`Shelf`] in a directory, which is made when the first blob comes. Its calls block.
#[derive(Debug)]
pub struct BlobFiles {
    path: PathBuf,
    durable: bool,
    small: SmallBlobs,
    reserve: Reserve,
}

impl BlobFiles {
    /// Unless `durable`, nothing is synced: blobs outlive the process, but not a power cut. Nor is
    /// a [`Reserve`] made then.
    pub fn new(path: &Path, durable: bool) -> Self {
        Self {
            path: path.to_owned(),
            durable,
            small: SmallBlobs::new(path.join("small"), durable),
            reserve: Reserve::beside(path),
        }
    }

    fn large(&self, hash: Hash) -> PathBuf {
        self.path.join("large").join(hash.to_string())
    }

    fn put_large(&self, blobs: &[&Blob]) -> io::Result<()> {
        let incoming = self.path.join("incoming");
        unless_absent(fs::remove_dir_all(&incoming))?;
        fs::create_dir_all(&incoming)?;
        fs::create_dir_all(self.path.join("large"))?;
        let is_new = |blob: &&&Blob| {
            !fs::read(self.large(blob.hash())).is_ok_and(|stored| stored == *blob.bytes())
        };
        for batch in Vec::from_iter(blobs.iter().filter(is_new)).chunks(FILES_PER_SYNC) {
            // Writing all before syncing any lets them share the file system's commits.
            let mut files = Vec::new();
            for blob in batch {
                let path = incoming.join(blob.hash().to_string());
                let mut file = File::create(&path)?;
                file.write_all(blob.bytes())?;
                files.push((file, path, self.large(blob.hash())));
            }
            if self.durable {
                files.iter().try_for_each(|(file, ..)| file.sync_data())?;
            }
            (files.iter()).try_for_each(|(_, from, to)| fs::rename(from, to))?;
        }
        sync(&self.path.join("large"), self.durable)
    }
}

fn sync(path: &Path, durable: bool) -> io::Result<()> {
    match durable {
        // sled may have removed a file of its own meanwhile.
        true => unless_absent(File::open(path).and_then(|file| file.sync_all())),
        false => Ok(()),
    }
}

impl Shelf for BlobFiles {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        match fs::read(self.large(hash)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.reserve.spend_on_read(|| self.small.get(hash))
            }
            outcome => outcome.map(|bytes| Some(bytes.into())),
        }
    }

    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        let is_small = |blob: &&Blob| blob.bytes().len() <= MAX_SMALL_BYTES;
        let (small, large): (Vec<_>, Vec<_>) = blobs.iter().copied().partition(is_small);
        if !small.is_empty() {
            self.reserve
                .spend(is_out_of_room, || self.small.put(&small))?;
        }
        if !large.is_empty() {
            self.reserve
                .spend(is_out_of_room, || self.put_large(&large))?;
        }
        sync(&self.path, self.durable)?;
        sync(&self.path.with_file_name("."), self.durable)
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        for &hash in hashes {
            unless_absent(fs::remove_file(self.large(hash)))?;
        }
        self.reserve
            .spend(is_out_of_room, || self.small.remove(hashes))
    }

    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        let mut sizes = self.reserve.spend_on_read(|| self.small.list())?;
        let large = self.path.join("large");
        if large.exists() {
            for entry in fs::read_dir(large)? {
                let entry = entry?;
                if let Ok(hash) = entry.file_name().to_string_lossy().parse() {
                    sizes.insert(hash, entry.metadata()?.len());
                }
            }
        }
        Ok(sizes)
    }

    fn room(&mut self) -> Room {
        match self.durable {
            true => self.reserve.refill(),
            false => room_in(&self.path.with_file_name(".")),
        }
    }

    fn close(&mut self) {
        self.small.close();
        self.reserve.remove();
    }
}
