//! The store's part of the replicated state. Every holder of the log makes the same updates to it.

mod accounts;
mod charging;
mod history;
mod keys;
#[cfg(test)]
mod quota_tests;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytes::Bytes;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::{Deserialize, Serialize};

use self::accounts::{Account, Accounts, Charge};
use self::history::History;
pub use self::history::{Behind, Event, Events, Scope};
pub use self::keys::Keys;
pub(crate) use self::keys::Map;
use self::keys::{Root, blob_bytes, weight_of};
use crate::archive::Need;
use crate::{
    Applied, Blob, CHUNK_BYTES, Hash, Hold, MAX_INDEX_BYTES, MAX_INLINE_BYTES, MAX_PINS,
    MAX_TXN_STEPS, Op, PinId, Refusal, Tenant, Txn, Update, Value,
};

/// The keys and values at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// How many changes of keys had been made.
    pub revision: u64,
    /// The top node of the index, unless there were no keys. Equal contents have an equal root.
    pub root: Option<Hash>,
}

/// A [`Version`] whose root may not have been worked out yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Promise(u64, Root);

impl Promise {
    /// The version, once the archive has every node of it.
    pub fn get(&self) -> Option<Version> {
        let Self(revision, ref root) = *self;
        root.get().map(|root| Version { revision, root })
    }
}

/// What an update leaves for the [archive](crate::archive) to do.
#[derive(Clone, Debug)]
pub enum Work {
    /// Keep this.
    Put(Blob),
    /// Make the index of these keys.
    Seal(Keys),
}

/// Each chunk's name and length, by position.
type Chunks = OrdMap<u32, (Hash, u32)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Pin {
    Upload(Chunks),
    Value(Value),
    Version(Promise),
    Draft,
}

/// An [`Op`] that can no longer fail.
#[derive(Clone)]
enum Step {
    Set(Arc<str>, Option<Value>),
    RemovePrefix(String),
}

/// See the module. A clone shares nearly everything, and so is cheap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Store {
    pub(crate) keys: Keys,
    /// Empty unless there is a [`Pin::Draft`].
    pub(crate) draft: Keys,
    history: History,
    pins: OrdMap<PinId, Pin>,
    #[serde(default, skip_serializing_if = "Accounts::is_empty")]
    accounts: Accounts,
    #[serde(skip)]
    work: Vec<Work>,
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

    /// The next changes in `scope` after a revision.
    pub fn events(&self, scope: &Scope, after: u64) -> Result<Events, Behind> {
        self.history.read(scope, after)
    }

    /// The present version, which the archive fulfils when it seals [`Self::keys`].
    pub fn version(&self) -> Promise {
        Promise(self.revision(), self.keys.root.clone())
    }

    /// The version that `pin` keeps, if it keeps one. The archive has been asked to seal it.
    pub fn pinned_version(&self, pin: PinId) -> Option<Promise> {
        match self.pins.get(&pin)? {
            Pin::Version(promise) => Some(promise.clone()),
            _ => None,
        }
    }

    /// Whether the keys are in memory, which after decoding they are not.
    pub fn is_loaded(&self) -> bool {
        self.keys.is_loaded() && self.draft.is_loaded()
    }

    /// What the updates since the last call have left to do.
    pub fn take_work(&mut self) -> Vec<Work> {
        std::mem::take(&mut self.work)
    }

    /// Leaves out `count` revisions, which a lost part of the log may have given out.
    pub fn skip_revisions(&mut self, count: u64) {
        self.history.skip(count);
    }

    /// Applies an update of the administrator. One that is refused changes nothing.
    pub fn apply(&mut self, update: Update) -> Result<Applied, Refusal> {
        self.apply_for(None, update)
    }

    /// Like [`Self::apply`], and within the quotas of any `tenant`.
    pub fn apply_for(
        &mut self,
        tenant: Option<Tenant>,
        update: Update,
    ) -> Result<Applied, Refusal> {
        update.check()?;
        match update {
            Update::Commit(txn) => return self.commit(tenant, txn),
            Update::Sweep(prefix) => {
                let doomed = self.keys.under(&prefix).take(MAX_TXN_STEPS);
                let steps = Vec::from_iter(doomed.map(|(key, _)| Step::Set(key.clone(), None)));
                if let Some(tenant) = tenant {
                    self.charge_steps(tenant, &steps, &[])?;
                }
                return Ok(self.carry_out(steps));
            }
            Update::Open(pin, hold) => return self.open(tenant, pin, hold),
            Update::Adopt(draft) => return self.adopt(draft),
            Update::Chunk {
                upload,
                position,
                bytes,
            } => self.add_chunk(tenant, upload, position, bytes)?,
            Update::Stage { draft, ops } => {
                self.check_draft(draft)?;
                let steps = self.prepare(None, ops, |store| &store.draft)?;
                take_steps(&mut self.draft, steps, |_, _| {});
            }
            Update::Close(mut pins) => {
                pins.retain(|&pin| !self.is_foreign(tenant, pin));
                pins.into_iter().for_each(|pin| self.close(pin));
            }
        }
        Ok(Applied::Done)
    }

    /// The blobs that must be kept, with all that they name.
    pub(crate) fn needs(&self) -> Vec<Need> {
        let tree = |root: &Root| root.get().flatten().map(Need::Node);
        let mut needs = Vec::from_iter(self.history.blobs().map(Need::Blob));
        needs.extend(tree(&self.keys.root));
        needs.extend(tree(&self.draft.root));
        for (&id, pin) in &self.pins {
            match pin {
                Pin::Upload(chunks) => needs.extend(chunks.values().map(|it| Need::Blob(it.0))),
                Pin::Value(value) => needs.extend(Need::of(value)),
                Pin::Version(Promise(_, root)) => needs.extend(match self.accounts.owner_of(id) {
                    Some(uid) => root.get().flatten().map(|root| Need::Home(root, uid)),
                    None => tree(root),
                }),
                Pin::Draft => {}
            }
        }
        needs
    }

    fn upload(&self, tenant: Option<Tenant>, pin: PinId) -> Result<&Chunks, Refusal> {
        match self.pins.get(&pin) {
            Some(Pin::Upload(chunks)) if !self.is_foreign(tenant, pin) => Ok(chunks),
            _ => Err(Refusal::NoUpload),
        }
    }

    fn add_chunk(
        &mut self,
        tenant: Option<Tenant>,
        upload: PinId,
        position: u32,
        bytes: Bytes,
    ) -> Result<(), Refusal> {
        let mut chunks = self.upload(tenant, upload)?.clone();
        let blob = Blob::new(bytes).into_namespace(self.accounts.namespace_of(upload));
        let chunk = (blob.hash(), blob.bytes().len() as u32);
        // A chunk that is sent again is charged once.
        if chunks.insert(position, chunk) != Some(chunk)
            && let Some(tenant) = tenant
        {
            self.charge_chunk(tenant, upload, blob.bytes().len())?;
        }
        self.pins.insert(upload, Pin::Upload(chunks));
        self.work.push(Work::Put(blob));
        Ok(())
    }

    fn commit(
        &mut self,
        tenant: Option<Tenant>,
        Txn { conditions, ops }: Txn,
    ) -> Result<Applied, Refusal> {
        let mut conditions = conditions.iter();
        if let Some(unmet) = conditions.position(|(key, it)| !it.holds_for(self.keys.get(key))) {
            return Ok(Applied::Unmet(unmet as u32));
        }
        let steps = self.prepare(tenant, ops, |store| &store.keys)?;
        Ok(self.carry_out(steps))
    }

    /// Does all that can fail. If nothing has, it closes the uploads and hands over the new blobs.
    fn prepare(
        &mut self,
        tenant: Option<Tenant>,
        ops: Vec<Op>,
        target: fn(&Self) -> &Keys,
    ) -> Result<Vec<Step>, Refusal> {
        let (mut steps, mut uploads, mut work) = (Vec::new(), Vec::new(), Vec::new());
        let (mut removals, mut growth) = (0, 0);
        for op in ops {
            let namespace = match op {
                Op::Link { upload, .. } => self.accounts.namespace_of(upload),
                _ => tenant.map_or(0, |tenant| tenant.namespace),
            };
            let keep = |blob: Blob| work.push(Work::Put(blob.into_namespace(namespace)));
            let set = |key: String, value: Value| {
                Step::Set(key.into(), Some(value.into_namespace(namespace)))
            };
            let step = match op {
                Op::Put(key, bytes) => set(key, Value::cut(bytes, keep)),
                Op::Link { key, upload, size } => {
                    uploads.push(upload);
                    set(
                        key,
                        Value::join(size, &self.chunks_of(tenant, upload, size)?, keep),
                    )
                }
                Op::Remove(key) => Step::Set(key.into(), None),
                Op::RemovePrefix(prefix) => {
                    removals += target(self).under(&prefix).take(MAX_TXN_STEPS + 1).count();
                    if removals > MAX_TXN_STEPS {
                        return Err(Refusal::Removals);
                    }
                    Step::RemovePrefix(prefix)
                }
            };
            if let Step::Set(key, Some(value)) = &step {
                let old = target(self).get(key).map_or(0, |old| weight_of(key, old));
                growth += weight_of(key, value).saturating_sub(old);
            }
            steps.push(step);
        }
        if growth > 0 && target(self).weight() + growth > MAX_INDEX_BYTES {
            return Err(Refusal::Full);
        }
        if let Some(tenant) = tenant {
            self.charge_steps(tenant, &steps, &uploads)?;
        }
        uploads.into_iter().for_each(|upload| self.close(upload));
        self.work.extend(work);
        Ok(steps)
    }

    /// Their plain hashes.
    fn chunks_of(
        &self,
        tenant: Option<Tenant>,
        upload: PinId,
        size: u64,
    ) -> Result<Vec<Hash>, Refusal> {
        let (chunks, namespace) = (
            self.upload(tenant, upload)?,
            self.accounts.namespace_of(upload),
        );
        let starts = (0..size).step_by(CHUNK_BYTES);
        let expected = (0..).zip(starts.map(|start| (size - start).min(CHUNK_BYTES as u64) as u32));
        let found = chunks.iter().map(|(&at, &(_, length))| (at, length));
        if size <= MAX_INLINE_BYTES as u64 || !found.eq(expected) {
            return Err(Refusal::Chunks);
        }
        Ok(chunks
            .values()
            .map(|(hash, _)| hash.toggle(namespace))
            .collect())
    }

    fn carry_out(&mut self, steps: Vec<Step>) -> Applied {
        let before = self.revision();
        take_steps(&mut self.keys, steps, |key, value| {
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

    fn open(&mut self, tenant: Option<Tenant>, id: PinId, hold: Hold) -> Result<Applied, Refusal> {
        let count = match tenant {
            Some(tenant) => self
                .check_pins(tenant)
                .map(|()| self.accounts.pin_count())?,
            None => self.pins.len() - self.accounts.pin_count(),
        };
        if count >= MAX_PINS || self.is_foreign(tenant, id) {
            return Err(Refusal::Pins);
        }
        self.close(id);
        let (pin, applied) = match hold {
            Hold::Upload => (Pin::Upload(OrdMap::new()), Applied::Done),
            Hold::Value(key) => match self.keys.get(&key).cloned() {
                Some(value) => (Pin::Value(value.clone()), Applied::Pinned(Some(value))),
                None => return Ok(Applied::Pinned(None)),
            },
            Hold::Version => {
                self.work.push(Work::Seal(self.keys.clone()));
                (Pin::Version(self.version()), Applied::Done)
            }
            Hold::Draft => {
                let older = self.pins().find(|&pin| self.check_draft(pin).is_ok());
                older.into_iter().for_each(|pin| self.close(pin));
                (Pin::Draft, Applied::Done)
            }
        };
        if let Some(Tenant { uid, namespace, .. }) = tenant {
            let all_values = self.keys.usage_of(uid).value_bytes;
            self.accounts.open(uid, id, |account: &Account| {
                let read = |bytes| Charge::Read {
                    bytes,
                    removed_before: account.removed_bytes,
                };
                match &pin {
                    Pin::Upload(_) => Charge::Upload {
                        bytes: 0,
                        namespace,
                    },
                    Pin::Value(value) => read(blob_bytes(value)),
                    Pin::Version(_) | Pin::Draft => read(all_values),
                }
            });
        }
        self.pins.insert(id, pin);
        Ok(applied)
    }

    fn close(&mut self, pin: PinId) {
        self.accounts.close(pin);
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

    /// Watches see each key that differs, unless those are more than a transaction could change.
    fn adopt(&mut self, draft: PinId) -> Result<Applied, Refusal> {
        self.check_draft(draft)?;
        let before = self.revision();
        let old = std::mem::replace(&mut self.keys, std::mem::take(&mut self.draft));
        self.close(draft);
        let differences = Vec::from_iter(changes(&old.map, &self.keys.map).take(MAX_TXN_STEPS + 1));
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

/// Each key whose value differs, in order and with the new one. What both share is not looked at.
pub(crate) fn changes<'a>(
    old: &'a Map,
    new: &'a Map,
) -> impl Iterator<Item = (&'a Arc<str>, Option<&'a Value>)> {
    old.diff(new).map(|item| match item {
        DiffItem::Add(key, value)
        | DiffItem::Update {
            new: (key, value), ..
        } => (key, Some(value)),
        DiffItem::Remove(key, _) => (key, None),
    })
}

fn take_steps(keys: &mut Keys, steps: Vec<Step>, mut record: impl FnMut(Arc<str>, Option<Value>)) {
    for step in steps {
        let sets = match step {
            Step::Set(key, value) => vec![(key, value)],
            Step::RemovePrefix(prefix) => {
                Vec::from_iter(keys.under(&prefix).map(|(key, _)| (key.clone(), None)))
            }
        };
        for (key, value) in sets {
            if keys.set(key.clone(), value.clone()) || value.is_some() {
                record(key, value);
            }
        }
    }
}
