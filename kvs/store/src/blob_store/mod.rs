//! All work on a replica's blobs that may be slow: storing, reading, indexing, collecting and scrubbing.
//!
//! Requests must reach the [`BlobStore`] in the order of the log. A read then finds the blobs of all earlier
//! entries, and a garbage collection cannot remove the blobs of later entries.

mod buffer;
mod disk_space;
mod storage;
#[cfg(test)]
mod tests;
mod walk;

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::buffer::BlobBuffer;
pub use self::buffer::{BlobRead, StorageHealth};
pub use self::disk_space::DiskSpace;
pub use self::storage::BlobStorage;
pub(crate) use self::walk::BlobRef;
use crate::index::IndexBuilder;
use crate::{Blob, BlobWork, Hash, Keys, Store};

/// A garbage collection is due once the bytes stored since the last one exceed
/// `min(max(GC_THRESHOLD_BYTES, bytes kept by the last one), free space)`. The cap at the free space makes a
/// collection come in time on a small disk.
const GC_THRESHOLD_BYTES: u64 = 32 << 20;
/// How much one [`BlobTask::Scrub`] reads, counting each blob as at least [`PAGE_BYTES`].
const SCRUB_BYTES: u64 = 8 << 20;
const PAGE_BYTES: u64 = 4 << 10;

/// A frozen copy of the replicated state, of which the store is a part.
pub trait StateImage: Debug + Send + Sync {
    /// The key-value store within the state.
    fn store(&self) -> &Store;
    /// The blobs that the rest of the state needs.
    fn blobs(&self) -> Vec<Hash>;
    /// Further blobs that the state needs. Each holds a list of hashes, and the blobs with those hashes are
    /// needed too.
    fn blob_lists(&self) -> Vec<Hash> {
        Vec::new()
    }
    /// Encodes the state for a checkpoint.
    fn encode(&self) -> Bytes;
}

/// Matches a [`BlobTaskOutcome`] to its [`BlobTask`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlobTaskId(pub u64);

/// A request to a [`BlobStore`].
#[derive(Debug)]
pub enum BlobRequest {
    /// Work that results from applying an update to the store. [`BlobWork::BuildIndex`] is answered by
    /// [`BlobReport::IndexBuilt`].
    Work(BlobWork),
    /// Reads a blob. Answered by [`BlobReport::Read`].
    Read(Hash),
    /// Runs a task. Answered by [`BlobReport::Done`].
    Task(BlobTaskId, BlobTask),
    /// Measures the disk. Answered by [`BlobReport::DiskSpace`].
    MeasureSpace,
    /// Writes the buffered blobs again and measures the disk anew, when it is not [`StorageHealth::Healthy`].
    Retry,
    /// The node is no longer a replica. Its blobs stay on disk, in case it becomes one again.
    Close,
}

/// One step of a longer procedure, such as a checkpoint, a restart or a maintenance run.
#[derive(Debug)]
pub enum BlobTask {
    /// Makes every blob durable. The outcome is [`BlobTaskOutcome::Flushed`].
    Flush,
    /// Makes the image's blobs durable, and encodes the image. The outcome is [`BlobTaskOutcome::Saved`].
    Save(Arc<dyn StateImage>),
    /// Makes every blob durable, and then reads the keys of a decoded store from its index. The outcome is
    /// [`BlobTaskOutcome::Loaded`].
    Load(Box<Store>),
    /// Finds the blobs that the image needs and this node lacks. The outcome is [`BlobTaskOutcome::Scanned`].
    Scan(Arc<dyn StateImage>),
    /// Like a `Scan` of the `present` state, and also removes every blob that is needed neither by that state
    /// nor by the last durable `checkpoint`.
    #[allow(missing_docs, reason = "the variant describes its fields")]
    CollectGarbage {
        checkpoint: Arc<dyn StateImage>,
        present: Arc<dyn StateImage>,
    },
    /// Checks the next few blobs, and removes damaged ones. The outcome is [`BlobTaskOutcome::Scrubbed`].
    Scrub {
        /// Whether this task starts a new scrub of all blobs, instead of continuing the current one.
        is_first: bool,
    },
}

/// An answer or a notice from a [`BlobStore`].
#[derive(Debug)]
pub enum BlobReport {
    /// An index has been built, so a [`PendingVersion`](crate::PendingVersion) may now have its root.
    IndexBuilt,
    /// What this node has under this hash.
    Read(Hash, BlobRead),
    /// The disk's health has changed.
    Health(StorageHealth),
    /// The space that is left on the disk after all earlier requests.
    DiskSpace(DiskSpace),
    /// The outcome of a [`BlobTask`], or the disk error that prevented it.
    Done(BlobTaskId, Result<BlobTaskOutcome, String>),
}

/// The result of a [`BlobTask`] that succeeded.
#[derive(Debug)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum BlobTaskOutcome {
    /// Every blob is durable.
    Flushed,
    /// The encoded image, and whether a garbage collection is due.
    Saved { bytes: Bytes, is_gc_due: bool },
    /// The `store` with its keys, except those under the `missing` index nodes, which could not be read.
    Loaded {
        store: Box<Store>,
        missing: Vec<Hash>,
    },
    /// The needed blobs that are `missing`, and how much was `kept` and `removed`. If an index node or a list
    /// of hashes is missing, blobs that it names may be missing too, without being listed.
    Scanned {
        missing: Vec<Hash>,
        kept: Tally,
        removed: Tally,
    },
    /// The next few blobs were checked, and `damaged` lists the bad ones. `is_last` means that the scrub is
    /// complete.
    Scrubbed { damaged: Vec<Hash>, is_last: bool },
}

/// The count and total size of some blobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// The number of blobs.
    pub blobs: u64,
    /// Their total length.
    pub bytes: u64,
}

impl Tally {
    /// Counts a blob of this length.
    pub fn add(&mut self, bytes: u64) {
        self.blobs += 1;
        self.bytes += bytes;
    }
}

/// Keeps a replica's blobs in a [`BlobStorage`], and builds the Merkle index of its keys.
///
/// Call [`Self::handle_request`] for each request in the order of the log, from a thread that may block.
/// New blobs are buffered in memory. Those that a crash loses come back when the log is applied again.
#[derive(Default)]
pub struct BlobStore {
    buffer: BlobBuffer,
    keys_index: IndexBuilder,
    draft_index: IndexBuilder,
    /// The bytes that the last garbage collection kept. `None` makes a collection due, so that frequent
    /// restarts cannot put off collection for ever.
    kept_bytes: Option<u64>,
    /// The hash and length of each blob that the current scrub has yet to check.
    unscrubbed: Vec<(Hash, u64)>,
}

impl BlobStore {
    /// Carries out a request. Returns its answer, if it has one, and any change in the disk's health.
    pub fn handle_request(
        &mut self,
        storage: &mut impl BlobStorage,
        request: BlobRequest,
    ) -> Vec<BlobReport> {
        let health = self.buffer.health.clone();
        let mut reports = Vec::new();
        match request {
            BlobRequest::Work(BlobWork::Put(blob)) => self.buffer.put(storage, blob),
            BlobRequest::Work(BlobWork::BuildIndex(keys)) => {
                build_index(&mut self.keys_index, &mut self.buffer, storage, &keys);
                reports.push(BlobReport::IndexBuilt);
            }
            BlobRequest::Read(hash) => {
                reports.push(BlobReport::Read(hash, self.read(storage, hash)))
            }
            BlobRequest::Task(id, task) => {
                let outcome = self
                    .run_task(storage, task)
                    .map_err(|error| error.to_string());
                reports.push(BlobReport::Done(id, outcome));
            }
            BlobRequest::MeasureSpace => {
                reports.push(BlobReport::DiskSpace(self.buffer.measure_space(storage)))
            }
            BlobRequest::Retry => self.buffer.flush(storage),
            BlobRequest::Close => {
                self.buffer.flush(storage);
                *self = Self::default();
                storage.close();
            }
        }
        if self.buffer.health != health {
            reports.push(BlobReport::Health(self.buffer.health.clone()));
        }
        reports
    }

    fn run_task(
        &mut self,
        storage: &mut impl BlobStorage,
        task: BlobTask,
    ) -> io::Result<BlobTaskOutcome> {
        Ok(match task {
            BlobTask::Flush => self.flush(storage).map(|()| BlobTaskOutcome::Flushed)?,
            BlobTask::Save(image) => {
                self.build_indexes(storage, image.store());
                self.flush(storage)?;
                let (stored_bytes, free) = (self.buffer.bytes_since_gc, storage.disk_space().free);
                let is_due = |kept: u64| stored_bytes > kept.max(GC_THRESHOLD_BYTES).min(free);
                BlobTaskOutcome::Saved {
                    bytes: image.encode(),
                    is_gc_due: self.kept_bytes.is_none_or(is_due),
                }
            }
            BlobTask::Load(mut store) => {
                self.flush(storage)?;
                let mut missing = Vec::new();
                self.buffer.read_error = None;
                for keys in [&mut store.keys, &mut store.draft] {
                    let read = |hash| self.read_blob(storage, hash);
                    *keys = walk::load_keys(keys, read, &mut missing);
                }
                // After a transient error, do not report blobs as missing. The caller would treat them as
                // lost for good, and would either recover without them or set this replica's log aside.
                if let Some(error) = self.buffer.read_error.take().filter(is_transient) {
                    return Err(error);
                }
                BlobTaskOutcome::Loaded { store, missing }
            }
            BlobTask::Scan(image) => self.scan(storage, &*image, None)?,
            BlobTask::CollectGarbage {
                checkpoint,
                present,
            } => self.scan(storage, &*present, Some(&*checkpoint))?,
            BlobTask::Scrub { is_first } => self.scrub(storage, is_first)?,
        })
    }

    fn flush(&mut self, storage: &mut impl BlobStorage) -> io::Result<()> {
        self.buffer.flush(storage);
        match &self.buffer.health {
            StorageHealth::Failing(cause) => Err(io::Error::other(cause.clone())),
            StorageHealth::Healthy | StorageHealth::NearlyFull => Ok(()),
        }
    }

    fn build_indexes(&mut self, storage: &mut impl BlobStorage, store: &Store) {
        let buffer = &mut self.buffer;
        build_index(&mut self.keys_index, buffer, storage, &store.keys);
        build_index(&mut self.draft_index, buffer, storage, &store.draft);
    }

    /// Reads a blob. If the blob is absent or damaged but is a node of the latest index, it is rebuilt from
    /// memory, as no other replica is sure to have it.
    fn read(&mut self, storage: &mut impl BlobStorage, hash: Hash) -> BlobRead {
        let blob_read = self.buffer.get(storage, hash);
        let indexes = [&self.keys_index, &self.draft_index];
        if !matches!(blob_read, BlobRead::Found(_))
            && let Some(node) = indexes.iter().find_map(|index| index.regenerate(hash))
        {
            self.buffer.put(storage, node.clone());
            return BlobRead::Found(node);
        }
        blob_read
    }

    fn read_blob(&mut self, storage: &mut impl BlobStorage, hash: Hash) -> Option<Blob> {
        match self.read(storage, hash) {
            BlobRead::Found(blob) => Some(blob),
            BlobRead::Absent | BlobRead::Damaged => None,
        }
    }

    /// Finds the missing blobs of `image`. If a `checkpoint` is given, also collects garbage.
    fn scan(
        &mut self,
        storage: &mut impl BlobStorage,
        image: &dyn StateImage,
        checkpoint: Option<&dyn StateImage>,
    ) -> io::Result<BlobTaskOutcome> {
        self.build_indexes(storage, image.store());
        self.buffer.read_error = None;
        let mut read = |hash| self.read_blob(storage, hash);
        let needed = walk::reachable_blobs(image, &mut read);
        let checkpoint_blobs = checkpoint.map(|checkpoint| walk::reachable_blobs(checkpoint, read));
        // A read error may be temporary, and would make every blob that is reachable only through the unread
        // one look like garbage.
        if let (Some(error), Some(_)) = (self.buffer.read_error.take(), &checkpoint_blobs) {
            return Err(error);
        }
        let stored = self.buffer.list(storage)?;
        let (mut kept, mut removed, mut garbage) = (Tally::default(), Tally::default(), Vec::new());
        let spared = checkpoint_blobs.as_ref();
        for (&hash, &bytes) in &stored {
            if needed.contains(&hash) || spared.is_none_or(|hashes| hashes.contains(&hash)) {
                kept.add(bytes);
            } else {
                removed.add(bytes);
                garbage.push(hash);
            }
        }
        if checkpoint_blobs.is_some() {
            self.buffer.remove(storage, &garbage)?;
            (self.kept_bytes, self.buffer.bytes_since_gc) = (Some(kept.bytes), 0);
        }
        let missing = needed.into_iter().filter(|hash| !stored.contains_key(hash));
        Ok(BlobTaskOutcome::Scanned {
            missing: missing.collect(),
            kept,
            removed,
        })
    }

    fn scrub(
        &mut self,
        storage: &mut impl BlobStorage,
        is_first: bool,
    ) -> io::Result<BlobTaskOutcome> {
        if is_first {
            self.unscrubbed = storage.list()?.into_iter().collect();
        }
        let (mut damaged, mut read_bytes) = (Vec::new(), 0);
        while read_bytes < SCRUB_BYTES
            && let Some((hash, bytes)) = self.unscrubbed.pop()
        {
            read_bytes += bytes.max(PAGE_BYTES);
            if self.buffer.get(storage, hash) == BlobRead::Damaged {
                damaged.push(hash);
            }
        }
        Ok(BlobTaskOutcome::Scrubbed {
            damaged,
            is_last: self.unscrubbed.is_empty(),
        })
    }
}

/// Builds the index of `keys` and fills in their root, unless the keys are not loaded yet.
fn build_index(
    builder: &mut IndexBuilder,
    buffer: &mut BlobBuffer,
    storage: &mut impl BlobStorage,
    keys: &Keys,
) {
    if keys.is_loaded() {
        let root = builder.build(&keys.map, |node| buffer.put(storage, node));
        keys.root.set(root);
    }
}

/// Whether a read error says nothing about the blob itself, which may be readable once the cause is gone.
fn is_transient(error: &io::Error) -> bool {
    /// Linux's `ENFILE` and `EMFILE`, which have no `ErrorKind`.
    const TOO_MANY_FILES: [Option<i32>; 2] = [Some(23), Some(24)];
    use io::ErrorKind::{OutOfMemory, PermissionDenied, QuotaExceeded, StorageFull};
    matches!(
        error.kind(),
        StorageFull | QuotaExceeded | OutOfMemory | PermissionDenied
    ) || TOO_MANY_FILES.contains(&error.raw_os_error())
}
