//! The small blobs, in sled, and the care that sled needs around full disks and damaged files.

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

use super::containment::contain;
use super::sync;
use crate::file::unless_absent;
use crate::reserve::room_in;

const CACHE_BYTES: u64 = 4 << 20;
/// sled gets no write with less room than this. After one has failed it must be opened anew, and
/// that takes room too, so that reads would stop.
const MARGIN_BYTES: u64 = 4 << 20;
/// sled gives little space back. A file of more than so many times its blobs, and these bytes more,
/// is written afresh.
const MAX_BLOAT: u64 = 4;
const BLOAT_ALLOWANCE_BYTES: u64 = 16 << 20;
/// How long sled's threads may hold the lock of a database that has been closed.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct SmallBlobs {
    path: PathBuf,
    durable: bool,
    /// Opened on demand, as it brings threads.
    database: Option<Db>,
}

enum Trouble {
    /// The system refused. Trying again may work.
    Io(io::Error),
    Damage(String),
}

impl From<sled::Error> for Trouble {
    fn from(error: sled::Error) -> Self {
        use ErrorKind::{InvalidData, InvalidInput, NotFound, UnexpectedEof};
        match error {
            sled::Error::Io(error) => match error.kind() {
                InvalidData | InvalidInput | NotFound | UnexpectedEof => {
                    Self::Damage(error.to_string())
                }
                _ => Self::Io(error),
            },
            sled::Error::Corruption { .. } => Self::Damage("a checksum does not match".into()),
            error => Self::Damage(error.to_string()),
        }
    }
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Trouble> for io::Error {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Io(error) => error,
            Trouble::Damage(cause) => Self::other(cause),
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
        let found = self.with(|database| database.get(hash.0))?;
        Ok(found.map(|bytes| Bytes::copy_from_slice(&bytes)))
    }

    pub fn put(&mut self, blobs: &[&Blob]) -> io::Result<()> {
        let rows = blobs.iter().map(|it| (it.hash(), Some(&it.bytes()[..])));
        self.change(&Vec::from_iter(rows))
    }

    pub fn remove(&mut self, hashes: &[Hash]) -> io::Result<()> {
        if !self.exists() || hashes.is_empty() {
            return Ok(());
        }
        self.change(&Vec::from_iter(hashes.iter().map(|&hash| (hash, None))))?;
        let needed = MAX_BLOAT * self.list()?.values().sum::<u64>();
        let is_bloated = fs::metadata(self.path.join("db"))?.len() > needed + BLOAT_ALLOWANCE_BYTES;
        if is_bloated && room_in(&self.path).free > needed + MARGIN_BYTES {
            let new = self.path.with_added_extension("new");
            if let Err(error) = self.compact(&new) {
                tracing::warn!("cannot compact {}: {error}", self.path.display());
            }
            unless_absent(fs::remove_dir_all(new))?;
        }
        Ok(())
    }

    pub fn list(&mut self) -> io::Result<BTreeMap<Hash, u64>> {
        if !self.exists() {
            return Ok(BTreeMap::new());
        }
        self.with(|database| {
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

    /// Stores the rows that have bytes, and removes the others.
    fn change(&mut self, rows: &[(Hash, Option<&[u8]>)]) -> io::Result<()> {
        let (path, durable) = (self.path.clone(), self.durable);
        self.with(|database| {
            let mut synced = written(database);
            for &(Hash(key), bytes) in rows {
                check_room(&path)?;
                match bytes {
                    Some(bytes) => database.insert(key, bytes)?,
                    None => database.remove(key)?,
                };
                // sled leaves splitting or merging the page to the next read, which may find the disk full.
                database.contains_key(key)?;
                // sled overwrites a segment once the pages that it had are written elsewhere and a
                // further segment has been filled. It takes written for durable, so they must be
                // made so before that.
                let now_written = written(database);
                if std::mem::replace(&mut synced, now_written) != now_written {
                    sync_tree(&path, durable)?;
                }
            }
            database.flush()
        })?;
        // On Linux sled's flush only starts the writing, and so does not survive a power cut.
        sync_tree(&path, self.durable)
    }

    /// If the database turns out damaged, `act` begins again on what could be saved of it.
    fn with<T>(&mut self, act: impl Fn(&Db) -> sled::Result<T>) -> io::Result<T> {
        let outcome = match self.attempt(&act) {
            Err(Trouble::Damage(cause)) => {
                self.rebuild(&cause)?;
                self.attempt(&act)
            }
            outcome => outcome,
        };
        if outcome.is_err() && check_room(&self.path).is_ok() {
            self.close();
        }
        Ok(outcome?)
    }

    fn attempt<T>(&mut self, act: impl Fn(&Db) -> sled::Result<T>) -> Result<T, Trouble> {
        let database = match &mut self.database {
            Some(database) => database,
            none => none.insert(open(&self.path)?),
        };
        guard(|| act(database))
    }

    /// Copies the database to `new`, and swaps the two at one stroke.
    fn compact(&mut self, new: &Path) -> io::Result<()> {
        unless_absent(fs::remove_dir_all(new))?;
        let fresh = open(new)?;
        self.attempt(|database| {
            for row in database.iter() {
                let (hash, bytes) = row?;
                check_room(new)?;
                fresh.insert(hash, bytes)?;
            }
            fresh.flush()
        })?;
        drop(fresh);
        self.close();
        await_lock(&new.join("db"))?;
        await_lock(&self.path.join("db"))?;
        sync_tree(new, self.durable)?;
        renameat2(
            AT_FDCWD,
            new,
            AT_FDCWD,
            &self.path,
            RenameFlags::RENAME_EXCHANGE,
        )?;
        sync(&self.path.with_file_name("."), self.durable)
    }

    /// Replaces the database by one with all that is still readable, as no other node need have that.
    fn rebuild(&mut self, cause: &str) -> io::Result<()> {
        let [new, old] = ["new", "old"].map(|it| self.path.with_added_extension(it));
        unless_absent(fs::remove_dir_all(&old))?;
        unless_absent(fs::remove_dir_all(&new))?;
        let sound = open(&new)?;
        // After a panic, what was copied before it will do.
        if let Some(damaged) = &self.database
            && let Some(copied) = contain(|| salvage(damaged, &sound, &new))
        {
            copied.map_err(Trouble::from)?;
        }
        sound.flush().map_err(Trouble::from)?;
        sync_tree(&new, self.durable)?;
        tracing::error!(
            "the blobs in {} are damaged: {cause}; setting them aside, and fetching again those that cannot be read",
            self.path.display()
        );
        self.close();
        unless_absent(fs::rename(&self.path, old))?;
        fs::rename(new, &self.path)?;
        sync(&self.path.with_file_name("."), self.durable)
    }
}

fn open(path: &Path) -> Result<Db, Trouble> {
    fs::create_dir_all(path)?;
    await_lock(&path.join("db"))?;
    // sled takes a snapshot that it never finished for a damaged database.
    for entry in fs::read_dir(path)? {
        let file = entry?.path();
        if file.extension().is_some_and(|it| it == "generating") {
            fs::remove_file(file)?;
        }
    }
    let config = sled::Config::new().path(path).flush_every_ms(None);
    guard(|| config.cache_capacity(CACHE_BYTES).open())
}

/// How far sled has written its log.
fn written(database: &Db) -> i64 {
    database.context.pagecache.log.stable_offset()
}

fn guard<T>(act: impl FnOnce() -> sled::Result<T>) -> Result<T, Trouble> {
    let panicked = || Trouble::Damage("they break an assertion of sled".into());
    Ok(contain(act).ok_or_else(panicked)??)
}

fn await_lock(path: &Path) -> io::Result<()> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    unless_absent(File::open(path).map(|file| {
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Closing would not do, as a process that is being started may share the file.
        let _ = file.unlock();
    }))
}

/// A scan cannot get past a damaged page, so this makes many short ones. Hashes spread evenly.
fn salvage(damaged: &Db, sound: &Db, path: &Path) -> sled::Result<()> {
    for start in (0..=u16::MAX).step_by(32) {
        let (first, last) = (start.to_be_bytes(), (start + 31).to_be_bytes());
        let rows = damaged.range(first..).map_while(Result::ok);
        for (hash, bytes) in rows.take_while(|(hash, _)| hash.get(..2) <= Some(&last)) {
            check_room(path)?;
            sound.insert(hash, bytes)?;
        }
    }
    Ok(())
}

fn check_room(directory: &Path) -> io::Result<()> {
    match room_in(directory).free {
        ..MARGIN_BYTES => Err(Errno::ENOSPC.into()),
        _ => Ok(()),
    }
}

fn sync_tree(directory: &Path, durable: bool) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        match path.is_dir() {
            true => sync_tree(&path, durable)?,
            false => sync(&path, durable)?,
        }
    }
    sync(directory, durable)
}
