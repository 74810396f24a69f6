//! A job's claims: a hidden directory beside its output, with one file for each writer.
//!
//! A claim is named `ATTEMPT.WRITER.SUBMITTED`, after its [`Tenure`], and holds a [`Record`] behind
//! a length of four bytes. Keepers of different releases read each other's.

use std::io;

use banyan_overlay::frame;
use bstr::BString;
use serde::{Deserialize, Serialize};

use super::FileSystem;
use crate::keeper::io::{Offsets, Tenure};

/// Ends the name of a file that is about to replace an output file.
const COPY: &str = ".copy";
/// An earlier writer may remove the directory between its creation and that of a claim.
const CREATION_TRIES: usize = 3;

/// How far a writer has come.
#[derive(Serialize, Deserialize)]
pub struct Record {
    /// Before the step.
    pub written: Offsets,
    /// It may be done, under way or yet to come.
    pub step: Option<Step>,
}

#[derive(Serialize, Deserialize)]
pub enum Step {
    Empty(Vec<BString>),
    /// With what is written after it.
    Append(Vec<Extent>, Offsets),
}

/// Where in a file some bytes go.
#[derive(Serialize, Deserialize)]
pub struct Extent {
    pub path: BString,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Successor {
    SameAttempt,
    LaterAttempt,
}

/// The claims as one writer sees them.
pub struct Claims<F: FileSystem> {
    pub tenure: Tenure,
    own: Option<F::File>,
}

/// Later writers are greater.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    attempt: u32,
    writer: u64,
    submitted: u64,
}

impl Name {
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
    pub fn new(tenure: Tenure) -> Self {
        Self { tenure, own: None }
    }

    /// That of this writer's claim.
    pub fn path(&self) -> BString {
        self.inside(&self.name().text())
    }

    pub fn path_of_copy(&self) -> BString {
        self.inside(&(self.name().text() + COPY))
    }

    /// Makes this writer's claim if it has none.
    pub fn record(&mut self, system: &mut F, record: &Record, is_synced: bool) -> io::Result<()> {
        let body = frame::encode(record);
        let bytes = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
        let file = self.claim(system)?;
        system.overwrite(file, &bytes)?;
        if is_synced { system.sync(file) } else { Ok(()) }
    }

    /// Makes this writer's claim. Gives the record of the last writer before it that has one, and
    /// whether that is of the same attempt.
    pub fn succeed(&mut self, system: &mut F) -> Option<(Record, bool)> {
        self.claim(system).ok()?;
        let mut earlier = self.others(system);
        earlier.retain(|name| *name < self.name());
        earlier.sort();
        for name in &earlier {
            let _ = system.remove(self.inside(&(name.text() + COPY)).as_ref());
        }
        earlier.iter().rev().find_map(|name| {
            let bytes = system.read(self.inside(&name.text()).as_ref()).ok()?;
            let (length, rest) = bytes.split_first_chunk()?;
            let body = rest.get(..u32::from_be_bytes(*length) as usize)?;
            let is_same_attempt = name.attempt == self.tenure.attempt;
            Some((frame::decode(body).ok()?, is_same_attempt))
        })
    }

    /// The nearest one, if any has made its claim.
    pub fn successor(&self, system: &mut F) -> Option<Successor> {
        let others = self.others(system).into_iter();
        let later = others.filter(|name| *name > self.name());
        let kind = |name: Name| match name.attempt == self.tenure.attempt {
            true => Successor::SameAttempt,
            false => Successor::LaterAttempt,
        };
        later.map(kind).min()
    }

    /// Removes this writer's claim, and the directory if that leaves it empty.
    pub fn withdraw(&mut self, system: &mut F) {
        if self.own.take().is_some() {
            let _ = system.remove(self.path().as_ref());
            let _ = system.remove(self.tenure.claims.as_ref());
        }
    }

    fn claim(&mut self, system: &mut F) -> io::Result<&F::File> {
        let file = match self.own.take() {
            Some(file) => file,
            None => {
                let name = self.name().text();
                let mut create = || system.create(self.tenure.claims.as_ref(), &name);
                (1..CREATION_TRIES).fold(create(), |outcome, _| outcome.or_else(|_| create()))?
            }
        };
        Ok(self.own.insert(file))
    }

    /// Without those of another instance's job that has the same id and files.
    fn others(&self, system: &mut F) -> Vec<Name> {
        let own = self.name();
        let is_other_writer = |name: &Name| {
            let times = [name.submitted, own.submitted];
            (times.contains(&0) || name.submitted == own.submitted)
                && (name.attempt, name.writer) != (own.attempt, own.writer)
        };
        let names = system.list(self.tenure.claims.as_ref()).unwrap_or_default();
        let names = names.iter().filter_map(|name| Name::parse(name));
        names.filter(is_other_writer).collect()
    }

    fn name(&self) -> Name {
        Name {
            attempt: self.tenure.attempt,
            writer: self.tenure.writer,
            submitted: self.tenure.submitted,
        }
    }

    fn inside(&self, name: &str) -> BString {
        [&self.tenure.claims[..], b"/", name.as_bytes()]
            .concat()
            .into()
    }
}
