//! All work on a node's blobs that may be slow. An [`Archive`] carries out [`Task`]s one at a time.
//!
//! Tasks must reach it in the order of the log. A read then finds what earlier entries brought,
//! and a collection cannot remove what later ones bring.

mod room;
mod shelf;
mod stock;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::room::Room;
pub use self::shelf::Shelf;
use self::stock::Stock;
pub use self::stock::{Health, Reading};
pub(crate) use self::walk::Need;
use crate::index::Sealer;
use crate::{Blob, Hash, Keys, Store, Work};

/// A collection is due once this much has been stored since the last, and more than that one kept.
/// On a small disk it is due as soon as more has been stored than is left free.
const COLLECTION_BYTES: u64 = 32 << 20;
/// How much one [`Chore::Scrub`] reads, counting each blob as at least a page.
const SCRUB_BYTES: u64 = 8 << 20;
const PAGE_BYTES: u64 = 4 << 10;

/// A frozen copy of the replicated state, of which the store is a part.
pub trait Image: Debug + Send + Sync {
    /// The store.
    fn store(&self) -> &Store;
    /// The blobs that the rest of it needs.
    fn blobs(&self) -> Vec<Hash>;
    /// Further blobs that it needs, each of which holds the hashes of yet more, end to end.
    fn lists(&self) -> Vec<Hash> {
        Vec::new()
    }
    /// Its bytes, for a checkpoint.
    fn encode(&self) -> Bytes;
}

/// Ties an [`Outcome`] to its [`Chore`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// What an [`Archive`] is asked.
#[derive(Debug)]
pub enum Task {
    /// [`Work::Seal`] is answered by [`Report::Sealed`].
    Work(Work),
    /// Answered by [`Report::Read`].
    Read(Hash),
    /// Answered by [`Report::Done`].
    Chore(Ticket, Chore),
    /// Answered by [`Report::Room`].
    Measure,
    /// Tries a disk that is not [`Health::Sound`] again.
    Retry,
    /// The node holds no log any more. Its blobs stay, in case it comes to hold one again.
    Close,
}

/// A [`Task`] that is a step of something larger.
#[derive(Debug)]
pub enum Chore {
    /// Makes every blob durable: [`Outcome::Flushed`].
    Flush,
    /// Makes all that the image needs durable, and encodes it: [`Outcome::Saved`].
    Save(Arc<dyn Image>),
    /// Reads the keys of a decoded store, after making every blob durable: [`Outcome::Loaded`].
    Load(Box<Store>),
    /// Finds what the image needs and the node lacks: [`Outcome::Surveyed`].
    Survey(Arc<dyn Image>),
    /// Like `Survey` of the `present` state, and removes whatever neither that nor the last
    /// durable `checkpoint` needs.
    #[allow(missing_docs, reason = "the variant describes its fields")]
    Collect {
        checkpoint: Arc<dyn Image>,
        present: Arc<dyn Image>,
    },
    /// Reads some of the blobs, and removes the damaged: [`Outcome::Scrubbed`].
    Scrub {
        /// Whether to begin afresh.
        is_first: bool,
    },
}

/// What an [`Archive`] says.
#[derive(Debug)]
pub enum Report {
    /// Some keys have their root now.
    Sealed,
    /// What is under this hash.
    Read(Hash, Reading),
    /// The disk's health has changed.
    Health(Health),
    /// What the disk has left after all earlier tasks.
    Room(Room),
    /// The end of a [`Chore`], or why the disk prevented it.
    Done(Ticket, Result<Outcome, String>),
}

/// What came of a [`Chore`].
#[derive(Debug)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Outcome {
    /// Every blob is durable.
    Flushed,
    /// The image's bytes.
    Saved {
        bytes: Bytes,
        is_collection_due: bool,
    },
    /// The `store` lacks the keys of the index nodes that are `missing`.
    Loaded {
        store: Box<Store>,
        missing: Vec<Hash>,
    },
    /// There may be more `missing` below an index node or a list that is.
    Surveyed {
        missing: Vec<Hash>,
        kept: Tally,
        removed: Tally,
    },
    /// Some more blobs were read, of which these were `damaged`.
    Scrubbed { damaged: Vec<Hash>, is_last: bool },
}

/// An amount of blobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// How many.
    pub blobs: u64,
    /// Their length together.
    pub bytes: u64,
}

impl Tally {
    /// Counts a blob of this length.
    pub fn add(&mut self, bytes: u64) {
        self.blobs += 1;
        self.bytes += bytes;
    }
}

/// See the module. Whatever it has not put on the shelf is lost with it, and comes back from the log.
#[derive(Default)]
pub struct Archive {
    stock: Stock,
    keys: Sealer,
    draft: Sealer,
    /// What the last collection kept. `None` makes one due, so that restarts cannot put it off for ever.
    kept_bytes: Option<u64>,
    unscrubbed: Vec<(Hash, u64)>,
}

impl Archive {
    /// Carries out a task, and gives what there is to say.
    pub fn perform(&mut self, shelf: &mut impl Shelf, task: Task) -> Vec<Report> {
        let health = self.stock.health.clone();
        let mut reports = Vec::new();
        match task {
            Task::Work(Work::Put(blob)) => self.stock.put(shelf, blob),
            Task::Work(Work::Seal(keys)) => {
                seal(&mut self.keys, &mut self.stock, shelf, &keys);
                reports.push(Report::Sealed);
            }
            Task::Read(hash) => reports.push(Report::Read(hash, self.read(shelf, hash))),
            Task::Chore(ticket, chore) => {
                let outcome = self.do_chore(shelf, chore);
                reports.push(Report::Done(ticket, outcome.map_err(|it| it.to_string())));
            }
            Task::Measure => reports.push(Report::Room(self.stock.measure(shelf))),
            Task::Retry => _ = self.stock.flush(shelf),
            Task::Close => {
                self.stock.flush(shelf);
                *self = Self::default();
                shelf.close();
            }
        }
        if self.stock.health != health {
            reports.push(Report::Health(self.stock.health.clone()));
        }
        reports
    }

    fn do_chore(&mut self, shelf: &mut impl Shelf, chore: Chore) -> io::Result<Outcome> {
        Ok(match chore {
            Chore::Flush => self.flush(shelf).map(|()| Outcome::Flushed)?,
            Chore::Save(image) => {
                self.seal_all(shelf, image.store());
                self.flush(shelf)?;
                let (shelved, free) = (self.stock.shelved_bytes, shelf.room().free);
                let is_due = |kept: u64| shelved > kept.max(COLLECTION_BYTES).min(free);
                Outcome::Saved {
                    bytes: image.encode(),
                    is_collection_due: self.kept_bytes.is_none_or(is_due),
                }
            }
            Chore::Load(mut store) => {
                self.flush(shelf)?;
                let mut missing = Vec::new();
                self.stock.read_error = None;
                for keys in [&mut store.keys, &mut store.draft] {
                    *keys = walk::load(keys, |hash| self.blob(shelf, hash), &mut missing);
                }
                // What is missing is given up for lost, by a recovery or by setting the log aside.
                if let Some(error) = self.stock.read_error.take().filter(spares_the_blob) {
                    return Err(error);
                }
                Outcome::Loaded { store, missing }
            }
            Chore::Survey(image) => self.survey(shelf, &*image, None)?,
            Chore::Collect {
                checkpoint,
                present,
            } => self.survey(shelf, &*present, Some(&*checkpoint))?,
            Chore::Scrub { is_first } => self.scrub(shelf, is_first)?,
        })
    }

    fn flush(&mut self, shelf: &mut impl Shelf) -> io::Result<()> {
        self.stock.flush(shelf);
        match &self.stock.health {
            Health::Failing(cause) => Err(io::Error::other(cause.clone())),
            Health::Sound | Health::NearlyFull => Ok(()),
        }
    }

    fn seal_all(&mut self, shelf: &mut impl Shelf, store: &Store) {
        seal(&mut self.keys, &mut self.stock, shelf, &store.keys);
        seal(&mut self.draft, &mut self.stock, shelf, &store.draft);
    }

    /// Nodes of the latest index are made again from memory, as no other node need have them.
    fn read(&mut self, shelf: &mut impl Shelf, hash: Hash) -> Reading {
        let reading = self.stock.get(shelf, hash);
        if !matches!(reading, Reading::Found(_))
            && let Some(node) = (self.keys.regenerate(hash)).or_else(|| self.draft.regenerate(hash))
        {
            self.stock.put(shelf, node.clone());
            return Reading::Found(node);
        }
        reading
    }

    fn blob(&mut self, shelf: &mut impl Shelf, hash: Hash) -> Option<Blob> {
        match self.read(shelf, hash) {
            Reading::Found(blob) => Some(blob),
            Reading::Absent | Reading::Damaged => None,
        }
    }

    /// With a `checkpoint` it collects as well.
    fn survey(
        &mut self,
        shelf: &mut impl Shelf,
        image: &dyn Image,
        checkpoint: Option<&dyn Image>,
    ) -> io::Result<Outcome> {
        self.seal_all(shelf, image.store());
        self.stock.read_error = None;
        let needed = self.reach(shelf, image);
        let spared = checkpoint.map(|checkpoint| self.reach(shelf, checkpoint));
        // A failure may pass, and would make all below that blob look like garbage.
        if let (Some(error), Some(_)) = (self.stock.read_error.take(), &spared) {
            return Err(error);
        }
        let stocked = self.stock.list(shelf)?;
        let (mut kept, mut removed, mut garbage) = (Tally::default(), Tally::default(), Vec::new());
        for (&hash, &bytes) in &stocked {
            if needed.contains(&hash) || spared.as_ref().is_none_or(|it| it.contains(&hash)) {
                kept.add(bytes);
            } else {
                removed.add(bytes);
                garbage.push(hash);
            }
        }
        if spared.is_some() {
            self.stock.remove(shelf, &garbage)?;
            (self.kept_bytes, self.stock.shelved_bytes) = (Some(kept.bytes), 0);
        }
        let missing = needed.into_iter().filter(|it| !stocked.contains_key(it));
        Ok(Outcome::Surveyed {
            missing: missing.collect(),
            kept,
            removed,
        })
    }

    fn reach(&mut self, shelf: &mut impl Shelf, image: &dyn Image) -> BTreeSet<Hash> {
        let mut needs = image.store().needs();
        needs.extend(image.blobs().into_iter().map(Need::Blob));
        needs.extend(image.lists().into_iter().map(Need::List));
        walk::reach(needs, |hash| self.blob(shelf, hash))
    }

    fn scrub(&mut self, shelf: &mut impl Shelf, is_first: bool) -> io::Result<Outcome> {
        if is_first {
            self.unscrubbed = shelf.list()?.into_iter().collect();
        }
        let (mut damaged, mut read_bytes) = (Vec::new(), 0);
        while read_bytes < SCRUB_BYTES
            && let Some((hash, bytes)) = self.unscrubbed.pop()
        {
            read_bytes += bytes.max(PAGE_BYTES);
            if self.stock.get(shelf, hash) == Reading::Damaged {
                damaged.push(hash);
            }
        }
        Ok(Outcome::Scrubbed {
            damaged,
            is_last: self.unscrubbed.is_empty(),
        })
    }
}

fn seal(sealer: &mut Sealer, stock: &mut Stock, shelf: &mut impl Shelf, keys: &Keys) {
    if keys.is_loaded() {
        keys.root
            .set(sealer.seal(&keys.map, |node| stock.put(shelf, node)));
    }
}

/// Whether a read that failed so says nothing about the blob, which may be read once the cause is gone.
fn spares_the_blob(error: &io::Error) -> bool {
    /// Linux's `ENFILE` and `EMFILE`, which have no kind.
    const TOO_MANY_FILES: [Option<i32>; 2] = [Some(23), Some(24)];
    use io::ErrorKind::{OutOfMemory, PermissionDenied, QuotaExceeded, StorageFull};
    matches!(
        error.kind(),
        StorageFull | QuotaExceeded | OutOfMemory | PermissionDenied
    ) || TOO_MANY_FILES.contains(&error.raw_os_error())
}
