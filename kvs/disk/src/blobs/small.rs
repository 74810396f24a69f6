//! Stores the small blobs in sled, and works around sled's behaviour on full disks and with damaged files.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use banyan_store::{Blob, Hash};
use bytes::Bytes;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use sled::Db;

use super::catch_panic::catch_panic;
use super::sync_path;
use crate::log_file::ignore_not_found;
use crate::reserve::disk_space;

const CACHE_BYTES: u64 = 4 << 20;
/// sled is given no write while the disk has less free space than this. After a failed write sled must be
/// reopened, which needs space too, so reads would stop as well.
const MIN_FREE_BYTES: u64 = 4 << 20;
/// sled gives little space back, so its file is rewritten once it is larger than
/// `MAX_BLOAT_FACTOR × size of the blobs + BLOAT_ALLOWANCE_BYTES`.
const MAX_BLOAT_FACTOR: u64 = 4;
const BLOAT_ALLOWANCE_BYTES: u64 = 16 << 20;
/// How long sled's threads may go on holding the file lock of a closed database before the wait for that lock
/// ends.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A sled database of blobs by hash, which repairs and compacts itself.
#[derive(Debug)]
pub struct SmallBlobs {
    path: PathBuf,
    durable: bool,
    /// Opened on demand, because sled starts threads.
    database: Option<Db>,
}

enum SledError {
    /// A system call failed. Trying again may work.
    Io(io::Error),
    /// The database is damaged, and must be rebuilt.
    Corrupt(String),
}

impl From<sled::Error> for SledError {
    fn from(error: sled::Error) -> Self {
        use ErrorKind::{InvalidData, InvalidInput, NotFound, UnexpectedEof};
        match error {
            sled::Error::Io(error) => match error.kind() {
                InvalidData | InvalidInput | NotFound | UnexpectedEof => {
                    Self::Corrupt(error.to_string())
                }
                _ => Self::Io(error),
            },
            sled::Error::Corruption { .. } => Self::Corrupt("a checksum does not match".into()),
            error => Self::Corrupt(error.to_string()),
        }
    }
}

impl From<io::Error> for SledError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<SledError> for io::Error {
    fn from(sled_error: SledError) -> Self {
        match sled_error {
            SledError::Io(error) => error,
            SledError::Corrupt(cause) => Self::other(cause),
        }
    }
}

impl SmallBlobs {
    pub fn new(path: PathBuf, durable: bool) -> Self {
        Self {
            path,
            durable,
            database: None,
        }
    }

    pub fn get(&mut self, hash: Hash) -> io::Result<Option<Bytes>> {
        if !self.exists() {
            return Ok(None);
        }
        let found = self.with_database(|database| database.get(hash.0))?;
        Ok(found.map(|bytes| Bytes::copy_from_slice(&bytes)))
    }

    pub fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        let rows = blobs.iter().map(|blob| (blob.hash(), Some(blob.bytes())));
        self.write_rows(&Vec::from_iter(rows))
    }

    pub fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        if !self.exists() || hashes.is_empty() {
            return Ok(());
        }
        self.write_rows(&Vec::from_iter(hashes.iter().map(|&hash| (hash, None))))?;
        let needed = MAX_BLOAT_FACTOR * self.list()?.values().sum::<u64>();
        let is_bloated = fs::metadata(self.path.join("db"))?.len() > needed + BLOAT_ALLOWANCE_BYTES;
        if is_bloated && disk_space(&self.path).free > needed + MIN_FREE_BYTES {
            let new = self.path.with_added_extension("new");
            if let Err(error) = self.compact(&new) {
                tracing::warn!("cannot compact {}: {error}", self.path.display());
            }
            ignore_not_found(fs::remove_dir_all(new))?;
        }
        Ok(())
    }

    pub fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        if !self.exists() {
            return Ok(BTreeMap::new());
        }
        self.with_database(|database| {
            let mut sizes = BTreeMap::new();
            for row in database.iter() {
                let (key, bytes) = row?;
                sizes.extend(Hash::all_in(&key).map(|hash| (hash, bytes.len() as u64)));
            }
            Ok(sizes)
        })
    }

    pub fn close(&mut self) {
        self.database = None;
    }

    fn exists(&self) -> bool {
        self.database.is_some() || self.path.exists()
    }

    /// Stores each row's bytes under its hash. A row without bytes removes the blob with that hash.
    fn write_rows(&mut self, rows: &[(Hash, Option<&Bytes>)]) -> io::Result<()> {
        let (path, durable) = (self.path.clone(), self.durable);
        self.with_database(|database| {
            let mut synced = written_offset(database);
            for &(Hash(key), bytes) in rows {
                check_free_space(&path)?;
                match bytes {
                    Some(bytes) => database.insert(key, &bytes[..])?,
                    None => database.remove(key)?,
                };
                // sled leaves splitting or merging a page to the next read, which may find the disk full.
                // So do that read now.
                database.contains_key(key)?;
                // sled overwrites a region of its file once that region's pages have been written elsewhere
                // and one more region has been filled. sled assumes that whatever it has written is durable,
                // so sync the files each time its write offset advances.
                let now_written = written_offset(database);
                if std::mem::replace(&mut synced, now_written) != now_written {
                    sync_tree(&path, durable)?;
                }
            }
            database.flush()
        })?;
        // On Linux sled's flush only starts the writing, and so does not survive a power cut.
        sync_tree(&path, self.durable)
    }

    /// Runs `action` on the database. If the database is damaged, rebuilds it and runs `action` again.
    fn with_database<T>(&mut self, action: impl Fn(&Db) -> sled::Result<T>) -> io::Result<T> {
        let outcome = match self.try_with_database(&action) {
            Err(SledError::Corrupt(cause)) => {
                self.rebuild(&cause)?;
                self.try_with_database(&action)
            }
            outcome => outcome,
        };
        if outcome.is_err() && check_free_space(&self.path).is_ok() {
            self.close();
        }
        Ok(outcome?)
    }

    fn try_with_database<T>(
        &mut self,
        action: impl Fn(&Db) -> sled::Result<T>,
    ) -> Result<T, SledError> {
        let database = match &mut self.database {
            Some(database) => database,
            none => none.insert(open(&self.path)?),
        };
        catch_sled_panic(|| action(database))
    }

    /// Copies the database to `new`, and swaps the two directories atomically.
    fn compact(&mut self, new: &Path) -> io::Result<()> {
        ignore_not_found(fs::remove_dir_all(new))?;
        let fresh = open(new)?;
        self.try_with_database(|database| {
            for row in database.iter() {
                let (hash, bytes) = row?;
                check_free_space(new)?;
                fresh.insert(hash, bytes)?;
            }
            fresh.flush()
        })?;
        drop(fresh);
        self.close();
        wait_for_unlock(&new.join("db"))?;
        wait_for_unlock(&self.path.join("db"))?;
        sync_tree(new, self.durable)?;
        let exchange = RenameFlags::RENAME_EXCHANGE;
        renameat2(AT_FDCWD, new, AT_FDCWD, &self.path, exchange)?;
        sync_path(&self.path.with_file_name("."), self.durable)
    }

    /// Replaces a damaged database with a copy of the blobs that are still readable. They are worth saving,
    /// as this node may have the only copies.
    fn rebuild(&mut self, cause: &str) -> io::Result<()> {
        let [new, old] = ["new", "old"].map(|extension| self.path.with_added_extension(extension));
        ignore_not_found(fs::remove_dir_all(&old))?;
        ignore_not_found(fs::remove_dir_all(&new))?;
        let rebuilt = open(&new)?;
        // If sled panics during the copy, keep the blobs that were copied until then.
        if let Some(damaged) = &self.database
            && let Some(copied) = catch_panic(|| salvage(damaged, &rebuilt, &new))
        {
            copied.map_err(SledError::from)?;
        }
        rebuilt.flush().map_err(SledError::from)?;
        sync_tree(&new, self.durable)?;
        tracing::error!(
            "the blobs in {} are damaged: {cause}; setting them aside, and fetching again those that cannot be read",
            self.path.display()
        );
        self.close();
        ignore_not_found(fs::rename(&self.path, old))?;
        fs::rename(new, &self.path)?;
        sync_path(&self.path.with_file_name("."), self.durable)
    }
}

fn open(path: &Path) -> Result<Db, SledError> {
    fs::create_dir_all(path)?;
    wait_for_unlock(&path.join("db"))?;
    // sled reports the database as damaged if it finds one of its own snapshot files unfinished.
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        if file.extension() == Some("generating".as_ref()) {
            fs::remove_file(file)?;
        }
    }
    let config = sled::Config::new().path(path).flush_every_ms(None);
    catch_sled_panic(|| config.cache_capacity(CACHE_BYTES).open())
}

/// The offset up to which sled has written its own internal log.
fn written_offset(database: &Db) -> i64 {
    database.context.pagecache.log.stable_offset()
}

fn catch_sled_panic<T>(action: impl FnOnce() -> sled::Result<T>) -> Result<T, SledError> {
    let panicked = || SledError::Corrupt("they break an assertion of sled".into());
    Ok(catch_panic(action).ok_or_else(panicked)??)
}

/// Waits until nobody holds the lock on the file at `path`, or for at most [`LOCK_TIMEOUT`].
fn wait_for_unlock(path: &Path) -> io::Result<()> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    ignore_not_found(File::open(path).map(|file| {
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Closing the file would not release the lock if a child process, between fork and exec, has a copy
        // of the descriptor.
        let _ = file.unlock();
    }))
}

/// Copies the readable blobs. A scan cannot get past a damaged page, so this makes 2,048 short scans, each
/// over an equal range of hashes. Hashes are spread evenly, so the ranges hold about equally many blobs.
fn salvage(damaged: &Db, rebuilt: &Db, path: &Path) -> sled::Result<()> {
    for start in (0..=u16::MAX).step_by(32) {
        let (first, last) = (start.to_be_bytes(), (start + 31).to_be_bytes());
        let rows = damaged.range(first..).map_while(Result::ok);
        for (hash, bytes) in rows.take_while(|(hash, _)| hash.get(..2) <= Some(&last)) {
            check_free_space(path)?;
            rebuilt.insert(hash, bytes)?;
        }
    }
    Ok(())
}

fn check_free_space(directory: &Path) -> io::Result<()> {
    match disk_space(directory).free {
        ..MIN_FREE_BYTES => Err(Errno::ENOSPC.into()),
        _ => Ok(()),
    }
}

fn sync_tree(directory: &Path, durable: bool) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        match path.is_dir() {
            true => sync_tree(&path, durable)?,
            false => sync_path(&path, durable)?,
        }
    }
    sync_path(directory, durable)
}
