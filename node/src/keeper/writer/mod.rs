//! Carries out an attempt's [`FileWrites`], on a real or a simulated [`FileSystem`].
//!
//! A job's files can have several writers in turn: one for each attempt, and another whenever one is
//! lost. A lost writer may only be late or frozen, at any point, and hears of no successor. So they
//! meet in the file system, by [`claims`]:
//!
//! - Before a writer empties a file or appends another node's output, it records that [`Step`]. It
//!   then looks for a successor, and goes on only if there is none.
//! - A successor makes its claim, and then reads the last step of its predecessor. If that may yet
//!   happen, it replaces the files by copies, which leaves the predecessor with the old ones.
//!
//! Whichever of the two comes second sees the other. The first writer of a job needs no claim while
//! it finds its files empty and writes only its own node's output.

mod claims;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bstr::{BStr, BString};

use self::claims::{Claims, Extent, Record, Step, Successor};
use super::io::{FileWrites, Offsets, Written};

const SUPERSEDED: &str = "another node has taken over the job's output files";

/// What a [`Writer`] needs, with the rights of the job's user. Any call may block.
pub trait FileSystem {
    /// An open file.
    type File;

    /// Opens an output file to append to it, and creates it if need be.
    fn open(&mut self, path: &BStr) -> io::Result<Self::File>;
    /// `None` unless it is a regular file.
    fn stat(&mut self, file: &Self::File) -> io::Result<Option<Stat>>;
    /// Writes all of `bytes`.
    fn append(&mut self, file: &Self::File, bytes: &[u8]) -> io::Result<()>;
    /// Keeps only the first `length` bytes.
    fn truncate(&mut self, file: &Self::File, length: u64) -> io::Result<()>;
    /// Makes what was written outlast this node.
    fn sync(&mut self, file: &Self::File) -> io::Result<()>;
    /// Opens a file to overwrite it. It creates the file and its directory if need be, and refuses a
    /// directory of another user.
    fn create(&mut self, directory: &BStr, name: &str) -> io::Result<Self::File>;
    /// Writes at the start of such a file.
    fn overwrite(&mut self, file: &Self::File, bytes: &[u8]) -> io::Result<()>;
    /// The names in a directory. It refuses one of another user.
    fn list(&mut self, directory: &BStr) -> io::Result<Vec<String>>;
    /// The bytes of a claim.
    fn read(&mut self, path: &BStr) -> io::Result<Vec<u8>>;
    /// Makes a new file of the first `length` bytes and the mode of another.
    fn copy(&mut self, from: &BStr, length: u64, to: &BStr) -> io::Result<()>;
    /// Puts a file in the place of the one that `to` leads to.
    fn rename(&mut self, from: &BStr, to: &BStr) -> io::Result<()>;
    /// Removes a file or an empty directory.
    fn remove(&mut self, path: &BStr) -> io::Result<()>;
}

/// See [`FileSystem::stat`].
#[derive(Clone, Copy)]
pub struct Stat {
    /// The device and inode.
    pub id: (u64, u64),
    /// In bytes.
    pub length: u64,
}

/// One attempt's open files on one node. See the module.
pub struct Writer<F: FileSystem> {
    files: BTreeMap<BString, F::File>,
    /// So that a second name for a file does not empty it again.
    seen: BTreeSet<(u64, u64)>,
    claims: Option<Claims<F>>,
    /// How much of other nodes' output is in the files.
    written: Offsets,
}

impl<F: FileSystem> Default for Writer<F> {
    fn default() -> Self {
        Self {
            files: BTreeMap::new(),
            seen: BTreeSet::new(),
            claims: None,
            written: Offsets::new(),
        }
    }
}

impl<F: FileSystem> Writer<F> {
    /// One file that fails costs the others nothing. The first failure is returned.
    pub fn write(&mut self, system: &mut F, batch: &FileWrites) -> Written {
        let (mut outcome, mut stale) = (Ok(()), Vec::new());
        for (path, _) in &batch.writes {
            match self.open(system, path) {
                Ok(Some(length)) if length > 0 && batch.truncate => stale.push(path.clone()),
                Ok(_) => {}
                Err(error) => outcome = outcome.and(Err(cannot_write(path, &error))),
            }
        }
        let known = self.claims.take().filter(|own| own.tenure == batch.tenure);
        let is_new = known.is_none();
        let mut claims = known.unwrap_or_else(|| Claims::new(batch.tenure.clone()));
        let mut steps = || {
            let mut inherited = Offsets::new();
            // Devices and pipes cannot be emptied, and are not shared between nodes.
            if is_new && batch.tenure.has_predecessor && !self.seen.is_empty() {
                inherited = self.take_over(system, &mut claims)?;
            }
            if !stale.is_empty() {
                self.empty(system, &mut claims, &stale)?;
            }
            if !is_new {
                self.announce(system, &mut claims, batch)?;
            }
            self.append(system, batch).map(|()| inherited)
        };
        let written = steps();
        if self.written.is_empty() && !batch.tenure.has_predecessor {
            claims.withdraw(system);
        }
        self.claims = Some(claims);
        outcome.and(written)
    }

    /// Gives the length of a regular file that it had not seen.
    fn open(&mut self, system: &mut F, path: &BString) -> io::Result<Option<u64>> {
        if self.files.contains_key(path) {
            return Ok(None);
        }
        let file = system.open(path.as_ref())?;
        let stat = system.stat(&file)?;
        self.files.insert(path.clone(), file);
        let unseen = stat.filter(|stat| self.seen.insert(stat.id));
        Ok(unseen.map(|stat| stat.length))
    }

    fn length(&self, system: &mut F, path: &BString) -> Option<u64> {
        let stat = system.stat(self.files.get(path)?).ok()??;
        Some(stat.length)
    }

    /// Shuts out all earlier writers, and gives how much of this attempt's output they have written.
    fn take_over(&mut self, system: &mut F, claims: &mut Claims<F>) -> Written {
        self.written.clear();
        if let Some((record, is_same_attempt)) = claims.succeed(system) {
            let mut written = record.written;
            match record.step {
                Some(Step::Empty(paths)) => {
                    for path in &paths {
                        self.replace(system, claims, path, 0)?;
                    }
                }
                Some(Step::Append(extents, after)) if is_same_attempt => {
                    // A file that has become shorter was rotated, and has nothing to undo.
                    let is_short = |extent: &Extent| {
                        let length = self.length(system, &extent.path);
                        length.is_some_and(|length| (extent.start..extent.end).contains(&length))
                    };
                    if extents.iter().any(is_short) {
                        for extent in &extents {
                            self.replace(system, claims, &extent.path, extent.start)?;
                        }
                    } else {
                        written = after;
                    }
                }
                Some(Step::Append(..)) | None => {}
            }
            if is_same_attempt {
                self.written = written;
            }
        }
        // Where the user can make no claim, no other writer could either.
        let _ = claims.record(system, &self.record(None), true);
        Ok(self.written.clone())
    }

    /// Gives the path a new file with the first `length` bytes of the one that it has.
    fn replace(
        &mut self,
        system: &mut F,
        claims: &Claims<F>,
        path: &BString,
        length: u64,
    ) -> Result<(), String> {
        if self.length(system, path).is_none() {
            return Ok(());
        }
        let copy = claims.path_of_copy();
        let copied = system.copy(path.as_ref(), length, copy.as_ref());
        // A successor that comes after this look removes the copy, and the rename fails.
        let renamed = match claims.successor(system) {
            None => copied.and_then(|()| system.rename(copy.as_ref(), path.as_ref())),
            Some(_) => Err(io::Error::other(SUPERSEDED)),
        };
        let outcome = if renamed.is_ok() {
            self.files.remove(path);
            self.open(system, path).map(drop)
        } else {
            let _ = system.remove(copy.as_ref());
            if claims.successor(system).is_some() {
                return Err(SUPERSEDED.into());
            }
            // There is no room for a copy, or the file is on another file system than the claims.
            system.truncate(&self.files[path], length)
        };
        outcome.map_err(|error| cannot_write(path, &error))
    }

    /// Spares files that a later writer may have written to.
    fn empty(
        &self,
        system: &mut F,
        claims: &mut Claims<F>,
        paths: &[BString],
    ) -> Result<(), String> {
        let step = Step::Empty(paths.to_vec());
        let recorded = claims.record(system, &self.record(Some(step)), true);
        let mut outcome = Ok(());
        if claims.successor(system).is_none() {
            for path in paths {
                let emptied = system.truncate(&self.files[path], 0);
                outcome = outcome.and(emptied.map_err(|error| cannot_write(path, &error)));
            }
        }
        if recorded.is_ok() {
            let cleared = claims.record(system, &self.record(None), false);
            outcome = outcome.and(cleared.map_err(|error| cannot_write(&claims.path(), &error)));
        }
        outcome
    }

    /// Records the batch if it has other nodes' output, which they would send to a successor again.
    fn announce(
        &mut self,
        system: &mut F,
        claims: &mut Claims<F>,
        batch: &FileWrites,
    ) -> Result<(), String> {
        let has_grown = |(node, end)| self.written.get(node) != Some(end);
        if batch.offsets.iter().any(has_grown) {
            let extent = |(path, bytes): &(BString, bytes::Bytes)| {
                let start = self.length(system, path)?;
                let (path, end) = (path.clone(), start + bytes.len() as u64);
                Some(Extent { path, start, end })
            };
            let extents = Vec::from_iter(batch.writes.iter().filter_map(extent));
            if !extents.is_empty() {
                let step = Step::Append(extents, batch.offsets.clone());
                let _ = claims.record(system, &self.record(Some(step)), batch.is_synced);
                if claims.successor(system) == Some(Successor::SameAttempt) {
                    return Err(SUPERSEDED.into());
                }
            }
        }
        self.written.clone_from(&batch.offsets);
        Ok(())
    }

    fn append(&self, system: &mut F, batch: &FileWrites) -> Result<(), String> {
        let mut outcome = Ok(());
        for (path, bytes) in batch.writes.iter().filter(|(_, bytes)| !bytes.is_empty()) {
            let Some(file) = self.files.get(path) else {
                continue;
            };
            let mut written = system.append(file, bytes);
            if batch.is_synced && self.length(system, path).is_some() {
                written = written.and_then(|()| system.sync(file));
            }
            outcome = outcome.and(written.map_err(|error| cannot_write(path, &error)));
        }
        outcome
    }

    fn record(&self, step: Option<Step>) -> Record {
        let written = self.written.clone();
        Record { written, step }
    }
}

fn cannot_write(path: &BString, error: &io::Error) -> String {
    let why = match error.raw_os_error() {
        Some(errno) => nix::errno::Errno::from_raw(errno).desc().into(),
        None => error.to_string(),
    };
    format!("cannot write {path}: {why}")
}
