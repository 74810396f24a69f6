//! Stores blobs in a directory: small ones in a database, and each large one in its own file.
//!
//! | in the directory | holds |
//! | --- | --- |
//! | `small` | a sled database of the blobs of up to 4 KiB, by hash |
//! | `small.new` | the replacement of that database, while it is being written |
//! | `small.old` | the last `small` database that was found damaged |
//! | `large` | a file for each other blob, named by its hash; sled would keep these in memory |
//! | `incoming` | files that are not yet synced, so that a file in `large` is always complete |

mod catch_panic;
mod small;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use banyan_store::blob_store::{BlobStorage, DiskSpace};
use banyan_store::{Blob, Hash};
use bytes::Bytes;

pub use self::catch_panic::is_catching_panics;
use self::small::SmallBlobs;
use crate::log_file::ignore_not_found;
use crate::reserve::{DiskReserve, disk_space, is_out_of_space};

const MAX_SMALL_BYTES: usize = 4 << 10;
/// The most blob files that are written and kept open before they are synced together.
const FILES_PER_SYNC: usize = 32;

/// A [`BlobStorage`] in a directory, which is created with the first blob. Its methods block.
#[derive(Debug)]
pub struct BlobFiles {
    path: PathBuf,
    durable: bool,
    small: SmallBlobs,
    reserve: DiskReserve,
}

impl BlobFiles {
    /// Uses the directory `path`. Unless `durable`, nothing is synced and no [`DiskReserve`] is made: blobs
    /// then outlive the process, but not a power cut.
    pub fn new(path: &Path, durable: bool) -> Self {
        Self {
            path: path.to_owned(),
            durable,
            small: SmallBlobs::new(path.join("small"), durable),
            reserve: DiskReserve::beside(path),
        }
    }

    fn large_path(&self, hash: Hash) -> PathBuf {
        self.path.join("large").join(hash.to_string())
    }

    fn put_large(&self, blobs: &[&Blob]) -> io::Result<()> {
        let incoming = self.path.join("incoming");
        ignore_not_found(fs::remove_dir_all(&incoming))?;
        fs::create_dir_all(&incoming)?;
        fs::create_dir_all(self.path.join("large"))?;
        let is_new = |blob: &&&Blob| {
            !fs::read(self.large_path(blob.hash())).is_ok_and(|stored| stored == *blob.bytes())
        };
        for batch in Vec::from_iter(blobs.iter().filter(is_new)).chunks(FILES_PER_SYNC) {
            // Writing all the files before syncing any lets one commit of the file system's journal cover
            // many.
            let mut files = Vec::new();
            for blob in batch {
                let path = incoming.join(blob.hash().to_string());
                let mut file = File::create(&path)?;
                file.write_all(blob.bytes())?;
                files.push((file, path, self.large_path(blob.hash())));
            }
            if self.durable {
                files.iter().try_for_each(|(file, ..)| file.sync_data())?;
            }
            for (_, from, to) in &files {
                fs::rename(from, to)?;
            }
        }
        sync_path(&self.path.join("large"), self.durable)
    }
}

fn sync_path(path: &Path, durable: bool) -> io::Result<()> {
    match durable {
        // sled may have removed a file of its own meanwhile.
        true => ignore_not_found(File::open(path).and_then(|file| file.sync_all())),
        false => Ok(()),
    }
}

impl BlobStorage for BlobFiles {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        match fs::read(self.large_path(hash)) {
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
                .spend(is_out_of_space, || self.small.put(&small))?;
        }
        if !large.is_empty() {
            self.reserve
                .spend(is_out_of_space, || self.put_large(&large))?;
        }
        sync_path(&self.path, self.durable)?;
        sync_path(&self.path.with_file_name("."), self.durable)
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        for &hash in hashes {
            ignore_not_found(fs::remove_file(self.large_path(hash)))?;
        }
        self.reserve
            .spend(is_out_of_space, || self.small.remove(hashes))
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

    fn disk_space(&mut self) -> DiskSpace {
        match self.durable {
            true => self.reserve.refill(),
            false => disk_space(&self.path.with_file_name(".")),
        }
    }

    fn close(&mut self) {
        self.small.close();
        self.reserve.remove();
    }
}
