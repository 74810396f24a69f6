//! The claims through which a job's writers find each other: a hidden directory beside the job's output,
//! with one file for each writer.
//!
//! A claim's name is `ATTEMPT.WRITER.SUBMITTED`, from its [`WriterEpoch`]. The file contains a four-byte
//! big-endian length, and then a [`ClaimRecord`] in CBOR. Keepers of different releases read each other's
//! claims.

use std::io;

use banyan_base::cbor;
use bstr::{BStr, BString};
use serde::{Deserialize, Serialize};

use super::FileSystem;
use crate::io::{Offsets, WriterEpoch};

/// The suffix of a copy that is about to replace an output file.
const COPY_SUFFIX: &str = ".copy";
/// Creating a claim is retried, as an earlier writer may remove the directory just after this writer has
/// created it.
const CREATION_TRIES: usize = 3;

/// The content of a claim: how far its writer has got.
#[derive(Serialize, Deserialize)]
pub struct ClaimRecord {
    /// How much of each node's output was in the files before `step`.
    pub written: Offsets,
    /// The change that the writer last intended to make. The change may be done, under way or yet to begin.
    pub step: Option<WriteIntent>,
}

/// A change to the output files, which a writer records before making it.
#[derive(Serialize, Deserialize)]
pub enum WriteIntent {
    /// Truncate these files.
    Empty(Vec<BString>),
    /// Append these extents. The offsets say how much of each node's output is in the files afterwards.
    Append(Vec<Extent>, Offsets),
}

/// The range of bytes in a file that an append will fill.
#[derive(Serialize, Deserialize)]
pub struct Extent {
    pub path: BString,
    pub start: u64,
    pub end: u64,
}

/// Which attempt a later writer belongs to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Successor {
    SameAttempt,
    LaterAttempt,
}

/// One writer's view of the claims directory.
pub struct Claims<F: FileSystem> {
    pub epoch: WriterEpoch,
    /// This writer's claim, once it has made one.
    own_file: Option<F::File>,
}

/// The parsed name of a claim. Later writers sort after earlier ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ClaimName {
    attempt: u32,
    writer: u64,
    submitted: u64,
}

impl ClaimName {
    fn parse(text: &str) -> Option<Self> {
        let (attempt, rest) = text.split_once('.')?;
        let (writer, submitted) = rest.split_once('.')?;
        Some(Self {
            attempt: attempt.parse().ok()?,
            writer: writer.parse().ok()?,
            submitted: submitted.parse().ok()?,
        })
    }

    fn text(&self) -> String {
        format!("{}.{}.{}", self.attempt, self.writer, self.submitted)
    }
}

impl<F: FileSystem> Claims<F> {
    pub fn new(epoch: WriterEpoch) -> Self {
        Self {
            epoch,
            own_file: None,
        }
    }

    /// The path of this writer's claim.
    pub fn path(&self) -> BString {
        self.path_of(&self.own_name().text())
    }

    pub fn path_of_copy(&self) -> BString {
        self.path_of(&(self.own_name().text() + COPY_SUFFIX))
    }

    /// Writes the record to this writer's claim, which is created if need be.
    pub fn write_record(
        &mut self,
        system: &mut F,
        record: &ClaimRecord,
        needs_sync: bool,
    ) -> io::Result<()> {
        let bytes = cbor::encode_frame(record);
        let file = self.open_own_claim(system)?;
        system.overwrite(file, &bytes)?;
        if needs_sync {
            system.sync(file)?;
        }
        Ok(())
    }

    /// Makes this writer's claim, and removes the copies of output files that earlier writers have made but
    /// not yet renamed into place. Returns the record of the latest earlier writer that has one, and whether
    /// that writer belongs to the same attempt.
    pub fn take_over(&mut self, system: &mut F) -> Option<(ClaimRecord, bool)> {
        self.open_own_claim(system).ok()?;
        let mut earlier = self.other_claims(system);
        earlier.retain(|name| *name < self.own_name());
        earlier.sort();
        for name in &earlier {
            let _ = system.remove(self.path_of(&(name.text() + COPY_SUFFIX)).as_ref());
        }
        earlier.iter().rev().find_map(|name| {
            let bytes = system.read(self.path_of(&name.text()).as_ref()).ok()?;
            let (length, rest) = bytes.split_first_chunk()?;
            let body = rest.get(..u32::from_be_bytes(*length) as usize)?;
            let is_same_attempt = name.attempt == self.epoch.attempt;
            Some((cbor::decode(body).ok()?, is_same_attempt))
        })
    }

    /// Looks for a later writer's claim. A successor in the same attempt takes precedence.
    pub fn successor(&self, system: &mut F) -> Option<Successor> {
        let others = self.other_claims(system).into_iter();
        let later = others.filter(|name| *name > self.own_name());
        let kind = |name: ClaimName| match name.attempt == self.epoch.attempt {
            true => Successor::SameAttempt,
            false => Successor::LaterAttempt,
        };
        later.map(kind).min()
    }

    /// Removes this writer's claim, and the directory if that leaves it empty.
    pub fn withdraw(&mut self, system: &mut F) {
        if self.own_file.take().is_some() {
            let _ = system.remove(self.path().as_ref());
            let _ = system.remove(self.directory());
        }
    }

    fn open_own_claim(&mut self, system: &mut F) -> io::Result<&F::File> {
        let file = match self.own_file.take() {
            Some(file) => file,
            None => {
                let name = self.own_name().text();
                let mut create = || system.create(self.directory(), &name);
                (1..CREATION_TRIES).fold(create(), |outcome, _| outcome.or_else(|_| create()))?
            }
        };
        Ok(self.own_file.insert(file))
    }

    /// The claims of this job's other writers. A job of another instance may have the same id and files, so
    /// claims with a different submission time are left out, unless either time is unknown (0).
    fn other_claims(&self, system: &mut F) -> Vec<ClaimName> {
        let own = self.own_name();
        let is_other_writer = |name: &ClaimName| {
            let times = [name.submitted, own.submitted];
            (times.contains(&0) || name.submitted == own.submitted)
                && (name.attempt, name.writer) != (own.attempt, own.writer)
        };
        let names = system.list(self.directory()).unwrap_or_default();
        let names = names.iter().filter_map(|name| ClaimName::parse(name));
        names.filter(is_other_writer).collect()
    }

    fn own_name(&self) -> ClaimName {
        ClaimName {
            attempt: self.epoch.attempt,
            writer: self.epoch.writer,
            submitted: self.epoch.submitted,
        }
    }

    fn directory(&self) -> &BStr {
        self.epoch.claims_directory.as_ref()
    }

    fn path_of(&self, name: &str) -> BString {
        bstr::join("/", [self.directory(), BStr::new(name)]).into()
    }
}
