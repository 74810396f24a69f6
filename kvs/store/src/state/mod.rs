//! The store's part of the replicated state. Every replica applies the same updates to it.

mod history;
mod keys;
#[cfg(test)]
mod quota_tests;
mod quotas;
#[cfg(test)]
mod tests;
mod user_pins;

use std::sync::Arc;

use bytes::Bytes;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::{Deserialize, Serialize};

use self::history::ChangeHistory;
pub use self::history::{Event, Events, Scope, WatchBehind};
pub(crate) use self::keys::KeyMap;
pub use self::keys::Keys;
use self::keys::{MerkleRoot, blob_bytes, index_bytes_of};
use self::user_pins::{PinCharge, PinsByUser};
use crate::blob_store::BlobRef;
use crate::{
    Applied, Blob, CHUNK_BYTES, Hash, MAX_INDEX_BYTES, MAX_INLINE_BYTES, MAX_PINS, MAX_TXN_STEPS,
    Op, PinId, PinTarget, Refusal, RestrictedUser, Txn, Update, Value,
};

/// The keys and values at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// How many changes of keys had been made.
    pub revision: u64,
    /// The top node of the index, unless there were no keys. Equal contents have an equal root.
    pub root: Option<Hash>,
}

/// A [`Version`] whose root may not have been computed yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingVersion(u64, MerkleRoot);

impl PendingVersion {
    /// The version, once the blob store has built all nodes of its index.
    pub fn get(&self) -> Option<Version> {
        let Self(revision, ref root) = *self;
        root.get().map(|root| Version { revision, root })
    }
}

/// Work that an update leaves for the [blob store](crate::blob_store).
#[derive(Clone, Debug)]
pub enum BlobWork {
    /// Store this blob.
    Put(Blob),
    /// Build the index of these keys.
    BuildIndex(Keys),
}

/// The chunks of an upload: each one's hash and length, by its number within the value.
type Chunks = OrdMap<u32, (Hash, u32)>;

/// An open pin, with what it keeps. The variants match those of [`PinTarget`].
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Pin {
    Upload(Chunks),
    Value(Value),
    Version(PendingVersion),
    Draft,
}

/// An [`Op`] that can no longer fail.
#[derive(Clone)]
enum PreparedOp {
    /// Stores the value under the key, or with `None` removes the key.
    Set(Arc<str>, Option<Value>),
    RemovePrefix(String),
}

/// The keys and their values, the open pins and the latest changes, all in memory.
///
/// Each replica calls [`Self::apply`] or [`Self::apply_for`] for every update in the log, and passes what
/// [`Self::take_work`] returns to its blob store. A clone shares nearly all its memory with the original, and
/// so is cheap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Store {
    pub(crate) keys: Keys,
    /// Empty unless there is a [`Pin::Draft`].
    pub(crate) draft: Keys,
    history: ChangeHistory,
    pins: OrdMap<PinId, Pin>,
    #[serde(
        rename = "accounts",
        default,
        skip_serializing_if = "PinsByUser::is_empty"
    )]
    user_pins: PinsByUser,
    #[serde(skip)]
    work: Vec<BlobWork>,
}

impl Store {
    /// The keys and their values.
    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    /// How many changes of keys have been made.
    pub fn revision(&self) -> u64 {
        self.history.revision()
    }

    /// The open pins.
    pub fn pins(&self) -> impl Iterator<Item = PinId> {
        self.pins.keys().copied()
    }

    /// One page of the changes in `scope` that come after the revision `after`.
    pub fn events(&self, scope: &Scope, after: u64) -> Result<Events, WatchBehind> {
        self.history.read(scope, after)
    }

    /// The present version. Its root is known once the blob store has built the index of [`Self::keys`].
    pub fn version(&self) -> PendingVersion {
        PendingVersion(self.revision(), self.keys.root.clone())
    }

    /// The version that `pin` keeps, if it keeps one. The blob store was asked to build that version's index
    /// when the pin was opened.
    pub fn pinned_version(&self, pin: PinId) -> Option<PendingVersion> {
        match self.pins.get(&pin)? {
            Pin::Version(version) => Some(version.clone()),
            _ => None,
        }
    }

    /// Whether the keys are in memory. After decoding, they must first be loaded from the index.
    pub fn is_loaded(&self) -> bool {
        self.keys.is_loaded() && self.draft.is_loaded()
    }

    /// Takes the work that the updates since the last call have left for the blob store.
    pub fn take_work(&mut self) -> Vec<BlobWork> {
        std::mem::take(&mut self.work)
    }

    /// Raises the revision by `count`, so as not to reuse the revisions of changes in a lost part of the log.
    pub fn skip_revisions(&mut self, count: u64) {
        self.history.skip(count);
    }

    /// Applies an update of the administrator. A refused update changes nothing.
    pub fn apply(&mut self, update: Update) -> Result<Applied, Refusal> {
        self.apply_for(None, update)
    }

    /// Like [`Self::apply`]. If a `user` is given, the update must stay within that user's quotas.
    pub fn apply_for(
        &mut self,
        user: Option<RestrictedUser>,
        update: Update,
    ) -> Result<Applied, Refusal> {
        update.check()?;
        match update {
            Update::Commit(txn) => return self.commit(user, txn),
            Update::RemoveBatch(prefix) => {
                let to_remove = self.keys.with_prefix(&prefix).take(MAX_TXN_STEPS);
                let prepared =
                    Vec::from_iter(to_remove.map(|(key, _)| PreparedOp::Set(key.clone(), None)));
                if let Some(user) = user {
                    self.charge_ops(user, &prepared, &[])?;
                }
                return Ok(self.commit_prepared(prepared));
            }
            Update::Open(pin, target) => return self.open_pin(user, pin, target),
            Update::CommitDraft(draft) => return self.commit_draft(draft),
            Update::Chunk {
                upload,
                position,
                bytes,
            } => self.add_chunk(user, upload, position, bytes)?,
            Update::Stage { draft, ops } => {
                self.check_draft(draft)?;
                let prepared = self.prepare(None, ops, |store| &store.draft)?;
                apply_prepared(&mut self.draft, prepared, |_, _| {});
            }
            Update::Close(mut pins) => {
                pins.retain(|&pin| !self.is_other_users_pin(user, pin));
                pins.into_iter().for_each(|pin| self.close_pin(pin));
            }
        }
        Ok(Applied::Done)
    }

    /// The blobs that the store refers to directly. They must be kept, and so must all blobs that they name.
    pub(crate) fn blob_refs(&self) -> Vec<BlobRef> {
        let tree = |root: &MerkleRoot| root.get().flatten().map(BlobRef::IndexNode);
        let mut blob_refs = Vec::from_iter(self.history.blobs().map(BlobRef::Blob));
        blob_refs.extend(tree(&self.keys.root));
        blob_refs.extend(tree(&self.draft.root));
        for (&id, pin) in &self.pins {
            match pin {
                Pin::Upload(chunks) => {
                    blob_refs.extend(chunks.values().map(|chunk| BlobRef::Blob(chunk.0)))
                }
                Pin::Value(value) => blob_refs.extend(BlobRef::of(value)),
                Pin::Version(PendingVersion(_, root)) => {
                    let root = root.get().flatten();
                    blob_refs.extend(root.map(|root| match self.user_pins.owner_of(id) {
                        Some(uid) => BlobRef::UserIndexNode(root, uid),
                        None => BlobRef::IndexNode(root),
                    }));
                }
                Pin::Draft => {}
            }
        }
        blob_refs
    }

    fn upload_chunks(&self, user: Option<RestrictedUser>, pin: PinId) -> Result<&Chunks, Refusal> {
        match self.pins.get(&pin) {
            Some(Pin::Upload(chunks)) if !self.is_other_users_pin(user, pin) => Ok(chunks),
            _ => Err(Refusal::NoUpload),
        }
    }

    fn add_chunk(
        &mut self,
        user: Option<RestrictedUser>,
        upload: PinId,
        position: u32,
        bytes: Bytes,
    ) -> Result<(), Refusal> {
        let mut chunks = self.upload_chunks(user, upload)?.clone();
        let blob = Blob::new(bytes).into_namespace(self.user_pins.namespace_of(upload));
        let chunk = (blob.hash(), blob.bytes().len() as u32);
        // A chunk that is sent twice counts only once toward the user's quota.
        if chunks.insert(position, chunk) != Some(chunk)
            && let Some(user) = user
        {
            self.charge_chunk(user, upload, blob.bytes().len())?;
        }
        self.pins.insert(upload, Pin::Upload(chunks));
        self.work.push(BlobWork::Put(blob));
        Ok(())
    }

    fn commit(
        &mut self,
        user: Option<RestrictedUser>,
        Txn { conditions, ops }: Txn,
    ) -> Result<Applied, Refusal> {
        let mut conditions = conditions.iter();
        if let Some(unmet) =
            conditions.position(|(key, condition)| !condition.is_met_by(self.keys.get(key)))
        {
            return Ok(Applied::Unmet(unmet as u32));
        }
        let prepared = self.prepare(user, ops, |store| &store.keys)?;
        Ok(self.commit_prepared(prepared))
    }

    /// Does every part of `ops` that can fail, checking them against the keys that `target` selects. On
    /// success it also counts them toward the user's quotas, closes the uploads that any `Op::Link` names,
    /// and queues the new blobs.
    fn prepare(
        &mut self,
        user: Option<RestrictedUser>,
        ops: Vec<Op>,
        target: fn(&Self) -> &Keys,
    ) -> Result<Vec<PreparedOp>, Refusal> {
        let (mut prepared, mut uploads, mut work) = (Vec::new(), Vec::new(), Vec::new());
        let (keys, mut removals, mut growth) = (target(self), 0, 0);
        for op in ops {
            let namespace = match op {
                Op::Link { upload, .. } => self.user_pins.namespace_of(upload),
                _ => user.map_or(0, |user| user.namespace),
            };
            let keep = |blob: Blob| work.push(BlobWork::Put(blob.into_namespace(namespace)));
            let set = |key: String, value: Value| {
                PreparedOp::Set(key.into(), Some(value.into_namespace(namespace)))
            };
            let op = match op {
                Op::Put(key, bytes) => set(key, Value::cut(bytes, keep)),
                Op::Link { key, upload, size } => {
                    uploads.push(upload);
                    let chunks = self.chunk_hashes(user, upload, size)?;
                    set(key, Value::join(size, &chunks, keep))
                }
                Op::Remove(key) => PreparedOp::Set(key.into(), None),
                Op::RemovePrefix(prefix) => {
                    let removed = keys.with_prefix(&prefix);
                    removals += removed.take(MAX_TXN_STEPS + 1).count();
                    if removals > MAX_TXN_STEPS {
                        return Err(Refusal::Removals);
                    }
                    PreparedOp::RemovePrefix(prefix)
                }
            };
            if let PreparedOp::Set(key, Some(value)) = &op {
                let old = keys.get(key).map_or(0, |old| index_bytes_of(key, old));
                growth += index_bytes_of(key, value).saturating_sub(old);
            }
            prepared.push(op);
        }
        if growth > 0 && keys.index_bytes() + growth > MAX_INDEX_BYTES {
            return Err(Refusal::Full);
        }
        if let Some(user) = user {
            self.charge_ops(user, &prepared, &uploads)?;
        }
        for upload in uploads {
            self.close_pin(upload);
        }
        self.work.extend(work);
        Ok(prepared)
    }

    /// The plain hashes (without a namespace) of an upload's chunks, if those chunks make up a value of
    /// exactly `size` bytes.
    fn chunk_hashes(
        &self,
        user: Option<RestrictedUser>,
        upload: PinId,
        size: u64,
    ) -> Result<Vec<Hash>, Refusal> {
        let chunks = self.upload_chunks(user, upload)?;
        let namespace = self.user_pins.namespace_of(upload);
        let starts = (0..size).step_by(CHUNK_BYTES);
        let expected = (0..).zip(starts.map(|start| (size - start).min(CHUNK_BYTES as u64) as u32));
        let found = chunks
            .iter()
            .map(|(&position, &(_, length))| (position, length));
        if size <= MAX_INLINE_BYTES as u64 || !found.eq(expected) {
            return Err(Refusal::Chunks);
        }
        let hashes = chunks.values().map(|&(hash, _)| hash);
        Ok(hashes.map(|hash| hash.xor_namespace(namespace)).collect())
    }

    fn commit_prepared(&mut self, prepared: Vec<PreparedOp>) -> Applied {
        let before = self.revision();
        apply_prepared(&mut self.keys, prepared, |key, value| {
            self.history.record(key, value)
        });
        self.committed_since(before)
    }

    fn committed_since(&self, before: u64) -> Applied {
        Applied::Committed {
            revision: self.revision(),
            changes: self.revision() - before,
        }
    }

    fn open_pin(
        &mut self,
        user: Option<RestrictedUser>,
        id: PinId,
        target: PinTarget,
    ) -> Result<Applied, Refusal> {
        let count = match user {
            Some(user) => {
                self.check_pin_quota(user)?;
                self.user_pins.pin_count()
            }
            None => self.pins.len() - self.user_pins.pin_count(),
        };
        if count >= MAX_PINS || self.is_other_users_pin(user, id) {
            return Err(Refusal::Pins);
        }
        self.close_pin(id);
        let (pin, applied) = match target {
            PinTarget::Upload => (Pin::Upload(OrdMap::new()), Applied::Done),
            PinTarget::Value(key) => match self.keys.get(&key).cloned() {
                Some(value) => (Pin::Value(value.clone()), Applied::Pinned(Some(value))),
                None => return Ok(Applied::Pinned(None)),
            },
            PinTarget::Version => {
                self.work.push(BlobWork::BuildIndex(self.keys.clone()));
                (Pin::Version(self.version()), Applied::Done)
            }
            PinTarget::Draft => {
                let older = self.pins().find(|&pin| self.check_draft(pin).is_ok());
                older.into_iter().for_each(|pin| self.close_pin(pin));
                (Pin::Draft, Applied::Done)
            }
        };
        if let Some(RestrictedUser { uid, namespace, .. }) = user {
            let removed_before = self.user_pins.get(uid).map_or(0, |pins| pins.removed_bytes);
            let read = |bytes| PinCharge::Read {
                bytes,
                removed_before,
            };
            let charge = match &pin {
                Pin::Upload(_) => PinCharge::Upload {
                    bytes: 0,
                    namespace,
                },
                Pin::Value(value) => read(blob_bytes(value)),
                Pin::Version(_) | Pin::Draft => read(self.keys.usage_of(uid).value_bytes),
            };
            self.user_pins.open(uid, id, charge);
        }
        self.pins.insert(id, pin);
        Ok(applied)
    }

    fn close_pin(&mut self, pin: PinId) {
        self.user_pins.close(pin);
        if let Some(Pin::Draft) = self.pins.remove(&pin) {
            self.draft = Keys::default();
        }
    }

    fn check_draft(&self, pin: PinId) -> Result<(), Refusal> {
        match self.pins.get(&pin) {
            Some(Pin::Draft) => Ok(()),
            _ => Err(Refusal::NoDraft),
        }
    }

    /// Replaces the keys with the draft. Watches get an event for each key that differs. If more than
    /// [`MAX_TXN_STEPS`] keys differ, all watches get `WatchBehind` instead.
    fn commit_draft(&mut self, draft: PinId) -> Result<Applied, Refusal> {
        self.check_draft(draft)?;
        let before = self.revision();
        let old = std::mem::replace(&mut self.keys, std::mem::take(&mut self.draft));
        self.close_pin(draft);
        let differences =
            Vec::from_iter(changed_keys(&old.map, &self.keys.map).take(MAX_TXN_STEPS + 1));
        if differences.len() > MAX_TXN_STEPS {
            self.history.skip(differences.len() as u64);
        } else {
            for (key, value) in differences {
                self.history.record(key.clone(), value.cloned());
            }
        }
        Ok(self.committed_since(before))
    }
}

/// Each key whose value differs, in order, with its new value. Subtrees that both maps share are skipped.
pub(crate) fn changed_keys<'a>(
    old: &'a KeyMap,
    new: &'a KeyMap,
) -> impl Iterator<Item = (&'a Arc<str>, Option<&'a Value>)> {
    old.diff(new).map(|item| match item {
        DiffItem::Add(key, value)
        | DiffItem::Update {
            new: (key, value), ..
        } => (key, Some(value)),
        DiffItem::Remove(key, _) => (key, None),
    })
}

/// Applies the operations to `keys`, and calls `record` for each key that is stored or removed.
fn apply_prepared(
    keys: &mut Keys,
    prepared: Vec<PreparedOp>,
    mut record: impl FnMut(Arc<str>, Option<Value>),
) {
    for op in prepared {
        let sets = match op {
            PreparedOp::Set(key, value) => vec![(key, value)],
            PreparedOp::RemovePrefix(prefix) => {
                let removed = keys.with_prefix(&prefix);
                removed.map(|(key, _)| (key.clone(), None)).collect()
            }
        };
        for (key, value) in sets {
            if keys.set(key.clone(), value.clone()) || value.is_some() {
                record(key, value);
            }
        }
    }
}
