//! The blobs on disk.
//!
//! | in the directory | holds |
//! | --- | --- |
//! | `small` | a sled database of the blobs of up to 4 KiB, by hash |
//! | `large` | a file for each other blob, named by its hash; sled would keep these in memory |
//! | `incoming` | files that are not yet synced, so that one in `large` is always whole |

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use banyan_store::archive::Shelf;
use banyan_store::{Blob, Hash};
use bytes::Bytes;
use nix::sys::statvfs::statvfs;

use crate::file::unless_absent;

const MAX_SMALL_BYTES: usize = 4 << 10;
const SLED_CACHE_BYTES: u64 = 4 << 20;
/// A disk is nearly full with less room than this, or than a tenth of its size if that is less.
const RESERVE_BYTES: u64 = 128 << 20;
/// The most files that are open at once, waiting for their sync.
const FILES_PER_SYNC: usize = 32;

/// A [`Shelf`] in a directory, which is made when the first blob comes. Its calls block.
#[derive(Debug)]
pub struct BlobFiles {
    path: PathBuf,
    durable: bool,
    /// Opened on demand, as it brings threads, and anew after an error.
    small: Option<sled::Db>,
}

impl BlobFiles {
    /// Unless `durable`, nothing is synced: blobs outlive the process, but not a power cut.
    pub fn new(path: &Path, durable: bool) -> Self {
        Self {
            path: path.to_owned(),
            durable,
            small: None,
        }
    }

    fn large(&self, hash: Hash) -> PathBuf {
        self.path.join("large").join(hash.to_string())
    }

    fn has_small(&self) -> bool {
        self.small.is_some() || self.path.join("small").exists()
    }

    fn with_small<T>(&mut self, act: impl FnOnce(&sled::Db) -> sled::Result<T>) -> io::Result<T> {
        let database = self.small.take().map_or_else(|| self.open_small(), Ok)?;
        let result = act(&database).map_err(into_io)?;
        self.small = Some(database);
        Ok(result)
    }

    fn open_small(&self) -> io::Result<sled::Db> {
        let path = self.path.join("small");
        let open = || {
            let config = sled::Config::new().path(&path).flush_every_ms(None);
            config.cache_capacity(SLED_CACHE_BYTES).open()
        };
        match open() {
            Err(error) if !matches!(error, sled::Error::Io(_)) => {
                tracing::error!(
                    "the blobs in {} are damaged: {error}; setting them aside, and fetching them again",
                    path.display()
                );
                let old = path.with_added_extension("old");
                unless_absent(fs::remove_dir_all(&old))?;
                fs::rename(&path, old)?;
                open().map_err(into_io)
            }
            outcome => outcome.map_err(into_io),
        }
    }

    fn put_small(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        self.with_small(|database| {
            for blob in blobs {
                database.insert(blob.hash().0, &blob.bytes()[..])?;
            }
            database.flush()
        })?;
        // On Linux sled's flush only starts the writing, and so does not survive a power cut.
        self.sync_tree(&self.path.join("small"))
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
        self.sync(&self.path.join("large"))
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        match self.durable {
            // sled may have removed a file of its own meanwhile.
            true => unless_absent(File::open(path).and_then(|file| file.sync_all())),
            false => Ok(()),
        }
    }

    fn sync_tree(&self, directory: &Path) -> io::Result<()> {
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            match path.is_dir() {
                true => self.sync_tree(&path)?,
                false => self.sync(&path)?,
            }
        }
        self.sync(directory)
    }
}

fn into_io(error: sled::Error) -> io::Error {
    match error {
        sled::Error::Io(error) => error,
        error => io::Error::other(error),
    }
}

impl Shelf for BlobFiles {
    fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        match fs::read(self.large(hash)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome.map(|bytes| Some(bytes.into())),
        }
        if !self.has_small() {
            return Ok(None);
        }
        let found = self.with_small(|database| database.get(hash.0))?;
        Ok(found.map(|bytes| Bytes::copy_from_slice(&bytes)))
    }

    fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        let is_small = |blob: &&Blob| blob.bytes().len() <= MAX_SMALL_BYTES;
        let (small, large): (Vec<_>, Vec<_>) = blobs.iter().copied().partition(is_small);
        if !small.is_empty() {
            self.put_small(&small)?;
        }
        if !large.is_empty() {
            self.put_large(&large)?;
        }
        self.sync(&self.path)?;
        self.sync(&self.path.with_file_name("."))
    }

    fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        for &hash in hashes {
            unless_absent(fs::remove_file(self.large(hash)))?;
        }
        if self.has_small() && !hashes.is_empty() {
            self.with_small(|database| {
                for hash in hashes {
                    database.remove(hash.0)?;
                }
                database.flush()
            })?;
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        let mut sizes = BTreeMap::new();
        let large = self.path.join("large");
        if large.exists() {
            for entry in fs::read_dir(large)? {
                let entry = entry?;
                if let Ok(hash) = entry.file_name().to_string_lossy().parse() {
                    sizes.insert(hash, entry.metadata()?.len());
                }
            }
        }
        if self.has_small() {
            self.with_small(|database| {
                database.iter().try_for_each(|row| {
                    let (key, bytes) = row?;
                    sizes.extend(Hash::all_in(&key).map(|hash| (hash, bytes.len() as u64)));
                    Ok(())
                })
            })?;
        }
        Ok(sizes)
    }

    fn is_nearly_full(&mut self) -> bool {
        statvfs(&self.path.with_file_name(".")).is_ok_and(|disk| {
            let [room, size] = [disk.blocks_available(), disk.blocks()]
                .map(|blocks| blocks.saturating_mul(disk.fragment_size()));
            room < RESERVE_BYTES.min(size / 10)
        })
    }

    fn close(&mut self) {
        self.small = None;
    }
}
