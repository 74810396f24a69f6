//! Carries out an attempt's [`FileWrites`], on a real or a simulated [`FileSystem`].
//!
//! A job's files can have several writers in turn: one for each attempt, and a new one whenever a writer's
//! node is lost. A lost writer may only be slow or frozen, so it can resume at any point, and no message
//! tells it of its successor. The two therefore coordinate through files, called claims:
//!
//! - Before a writer empties a file or appends another node's output, it records that intent in its claim.
//!   It then looks for a successor's claim, and goes on only if there is none.
//! - A successor makes its claim, and then reads its predecessor's last intent. If that write may still
//!   happen, it replaces the files with copies, so the predecessor can only write to the unlinked originals.
//!
//! Each side writes before it reads, so whichever comes second sees the other. A job's first writer needs
//! no claim as long as it finds its files empty and writes only its own node's output.
//!
//! For example, writer A records an append to bytes 100..160 of a file, finds no successor, and freezes after
//! writing 20 bytes. Its successor B finds that the file ends at 120, within the append. B replaces the file
//! with a copy of its first 100 bytes, and the nodes send it the rest again. When A resumes, its other 40
//! bytes go to the unlinked file, and at its next intent it finds B's claim and fails.

mod claims;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bstr::{BStr, BString};

use self::claims::{ClaimRecord, Claims, Extent, Successor, WriteIntent};
use crate::io::{FileWrites, Offsets, WriteResult};

const SUPERSEDED: &str = "another node has taken over the job's output files";

/// The file operations that a [`Writer`] needs. They run with the rights of the job's user, and may block.
pub trait FileSystem {
    /// An open file.
    type File;

    /// Opens an output file to append to it, and creates it if need be.
    fn open(&mut self, path: &BStr) -> io::Result<Self::File>;
    /// The file's identity and length, or `None` if it is not a regular file.
    fn stat(&mut self, file: &Self::File) -> io::Result<Option<Stat>>;
    /// Writes all of `bytes`.
    fn append(&mut self, file: &Self::File, bytes: &[u8]) -> io::Result<()>;
    /// Keeps only the first `length` bytes.
    fn truncate(&mut self, file: &Self::File, length: u64) -> io::Result<()>;
    /// Makes what was written durable, so that it survives the loss of this node.
    fn sync(&mut self, file: &Self::File) -> io::Result<()>;
    /// Opens a claim for [`Self::overwrite`]. It creates the file and its directory if need be, and refuses
    /// a directory that another user owns.
    fn create(&mut self, directory: &BStr, name: &str) -> io::Result<Self::File>;
    /// Writes at the start of a file from [`Self::create`].
    fn overwrite(&mut self, file: &Self::File, bytes: &[u8]) -> io::Result<()>;
    /// Lists the names in a directory. It refuses a directory that another user owns.
    fn list(&mut self, directory: &BStr) -> io::Result<Vec<String>>;
    /// Reads a whole claim.
    fn read(&mut self, path: &BStr) -> io::Result<Vec<u8>>;
    /// Creates `to` with the first `length` bytes and the mode of `from`.
    fn copy(&mut self, from: &BStr, length: u64, to: &BStr) -> io::Result<()>;
    /// Renames `from` over the file that `to` leads to, following symbolic links in `to`.
    fn rename(&mut self, from: &BStr, to: &BStr) -> io::Result<()>;
    /// Removes a file or an empty directory.
    fn remove(&mut self, path: &BStr) -> io::Result<()>;
}

/// The identity and length of a regular file.
#[derive(Clone, Copy)]
pub struct Stat {
    /// The device and inode.
    pub id: (u64, u64),
    /// The length in bytes.
    pub length: u64,
}

/// Writes one attempt's output files on one node, and keeps them open between batches.
///
/// The driver creates one with `default`, and calls [`Self::write`] for each batch in order, on a thread that
/// may block. The [module's documentation](self) explains how a writer takes over from an earlier writer.
pub struct Writer<F: FileSystem> {
    files: BTreeMap<BString, F::File>,
    /// The regular files opened so far, so that a file is not emptied again when it is opened under a second
    /// name.
    seen_inodes: BTreeSet<(u64, u64)>,
    claims: Option<Claims<F>>,
    /// How much of each other node's output is in the files.
    written: Offsets,
}

impl<F: FileSystem> Default for Writer<F> {
    fn default() -> Self {
        Self {
            files: BTreeMap::new(),
            seen_inodes: BTreeSet::new(),
            claims: None,
            written: Offsets::new(),
        }
    }
}

impl<F: FileSystem> Writer<F> {
    /// Writes one batch. A failure on one file does not stop the writes to the others, and the first failure
    /// is returned.
    ///
    /// The order of the steps matters. Earlier writers are shut out before this one changes a file, and an
    /// intent is recorded before the change that it describes. The first batch of a
    /// [`WriterEpoch`](crate::io::WriterEpoch) has no output: it opens the files, takes over, and returns how
    /// much earlier writers have written.
    pub fn write(&mut self, system: &mut F, batch: &FileWrites) -> WriteResult {
        // `stale` lists the files that have content from before, and must be emptied.
        let (mut outcome, mut stale) = (Ok(()), Vec::new());
        for (path, _) in &batch.writes {
            match self.open(system, path) {
                Ok(Some(length)) if length > 0 && batch.truncate => stale.push(path.clone()),
                Ok(_) => {}
                Err(error) => outcome = outcome.and(Err(cannot_write(path, &error))),
            }
        }
        // The same node can become the writer again, and must then take over like any other successor.
        let previous_claims = self.claims.take();
        let current_claims = previous_claims.filter(|claims| claims.epoch == batch.writer_epoch);
        let is_new = current_claims.is_none();
        let mut claims = current_claims.unwrap_or_else(|| Claims::new(batch.writer_epoch.clone()));
        // A closure, so that `claims` is put back below even if a step fails.
        let mut steps = || {
            let mut inherited = Offsets::new();
            // There is nothing to take over without a regular file: devices and pipes cannot be emptied,
            // and are not shared between nodes.
            if is_new && batch.writer_epoch.has_predecessor && !self.seen_inodes.is_empty() {
                inherited = self.take_over(system, &mut claims)?;
            }
            if !stale.is_empty() {
                self.truncate_files(system, &mut claims, &stale)?;
            }
            if !is_new {
                self.record_intent(system, &mut claims, batch)?;
            }
            self.append(system, batch).map(|()| inherited)
        };
        let written = steps();
        // Unless another node is still streaming output to this writer, the claim has nothing to tell a
        // successor. But a writer with a predecessor never removes its claim, as the predecessor may resume
        // at any time and must find that claim.
        if self.written.is_empty() && !batch.writer_epoch.has_predecessor {
            claims.withdraw(system);
        }
        self.claims = Some(claims);
        outcome.and(written)
    }

    /// Opens the path unless it is open already. Returns the length if it is a regular file not seen before.
    fn open(&mut self, system: &mut F, path: &BString) -> io::Result<Option<u64>> {
        if self.files.contains_key(path) {
            return Ok(None);
        }
        let file = system.open(path.as_ref())?;
        let stat = system.stat(&file)?;
        self.files.insert(path.clone(), file);
        let unseen = stat.filter(|stat| self.seen_inodes.insert(stat.id));
        Ok(unseen.map(|stat| stat.length))
    }

    fn length(&self, system: &mut F, path: &BString) -> Option<u64> {
        let stat = system.stat(self.files.get(path)?).ok()??;
        Some(stat.length)
    }

    /// Shuts out all earlier writers, and returns how much of this attempt's output they have written.
    fn take_over(&mut self, system: &mut F, claims: &mut Claims<F>) -> WriteResult {
        self.written.clear();
        if let Some((record, is_same_attempt)) = claims.take_over(system) {
            let mut written = record.written;
            match record.step {
                // The predecessor may yet truncate these files, and would erase what this writer adds.
                Some(WriteIntent::Empty(paths)) => {
                    for path in &paths {
                        self.replace_with_copy(system, claims, path, 0)?;
                    }
                }
                Some(WriteIntent::Append(extents, after)) if is_same_attempt => {
                    // The append is unfinished if a file ends within its extent. If a file ends before the
                    // extent's start, it has been truncated or replaced since, as by log rotation, and has
                    // nothing to undo.
                    let is_short = |extent: &Extent| {
                        let length = self.length(system, &extent.path);
                        length.is_some_and(|length| (extent.start..extent.end).contains(&length))
                    };
                    // The offsets describe the batch as a whole, so the append is undone in all files or in
                    // none.
                    if extents.iter().any(is_short) {
                        for extent in &extents {
                            self.replace_with_copy(system, claims, &extent.path, extent.start)?;
                        }
                    } else {
                        written = after;
                    }
                }
                // An earlier attempt's output is not sent again, so nothing is duplicated if that attempt's
                // writer still finishes its append.
                Some(WriteIntent::Append(..)) | None => {}
            }
            if is_same_attempt {
                self.written = written;
            }
        }
        // Ignore a failure: if the user cannot make a claim here, no other writer can either.
        let _ = claims.write_record(system, &self.make_record(None), true);
        Ok(self.written.clone())
    }

    /// Replaces the file at `path` with a copy of its first `length` bytes. An earlier writer's open
    /// descriptor then leads to the old, unlinked file.
    fn replace_with_copy(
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
        // A successor that arrives after this check removes the copy, which makes the rename fail.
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
            // The disk has no room for a copy, or the file is on another file system than the claims.
            // Truncate it in place instead.
            system.truncate(&self.files[path], length)
        };
        outcome.map_err(|error| cannot_write(path, &error))
    }

    /// Empties the files, unless there is a later writer, which may already have written to them.
    fn truncate_files(
        &self,
        system: &mut F,
        claims: &mut Claims<F>,
        paths: &[BString],
    ) -> Result<(), String> {
        let intent = WriteIntent::Empty(paths.to_vec());
        let recorded = claims.write_record(system, &self.make_record(Some(intent)), true);
        let mut outcome = Ok(());
        if claims.successor(system).is_none() {
            for path in paths {
                let emptied = system.truncate(&self.files[path], 0);
                outcome = outcome.and(emptied.map_err(|error| cannot_write(path, &error)));
            }
        }
        // Clear the intent, or a successor would empty the files again and lose the output written since.
        if recorded.is_ok() {
            let cleared = claims.write_record(system, &self.make_record(None), false);
            outcome = outcome.and(cleared.map_err(|error| cannot_write(&claims.path(), &error)));
        }
        outcome
    }

    /// Records the coming append if the batch has other nodes' output, which those nodes would send again to
    /// a successor. Fails if a successor in the same attempt has made its claim.
    fn record_intent(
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
                let intent = WriteIntent::Append(extents, batch.offsets.clone());
                let record = self.make_record(Some(intent));
                let _ = claims.write_record(system, &record, batch.needs_sync);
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
            if batch.needs_sync && self.length(system, path).is_some() {
                written = written.and_then(|()| system.sync(file));
            }
            outcome = outcome.and(written.map_err(|error| cannot_write(path, &error)));
        }
        outcome
    }

    fn make_record(&self, step: Option<WriteIntent>) -> ClaimRecord {
        let written = self.written.clone();
        ClaimRecord { written, step }
    }
}

fn cannot_write(path: &BString, error: &io::Error) -> String {
    let text = error.to_string();
    let reason = text.split(" (os error").next().unwrap_or_default();
    format!("cannot write {path}: {reason}")
}
