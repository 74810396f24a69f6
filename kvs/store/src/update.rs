//! The changes that can be asked of a [`Store`](crate::Store), their limits and their outcomes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{CHUNK_BYTES, Hash, OverQuota, Value};

/// The longest key.
pub const MAX_KEY_BYTES: usize = 4 << 10;
/// The longest value. The list of the chunk hashes of such a value still fits a frame.
pub const MAX_VALUE_BYTES: u64 = 4 << 30;
/// The most conditions and operations of a transaction, and the most keys that it may remove by prefix.
pub const MAX_TXN_STEPS: usize = 10_000;
/// The most bytes of keys and values that a transaction carries. An upload does not count.
pub const MAX_TXN_BYTES: usize = 512 << 10;
/// The limit on the size of all keys and inline values, which every replica holds in memory. Each key counts
/// as its length + the length of its inline value + [`KEY_OVERHEAD_BYTES`].
pub const MAX_INDEX_BYTES: u64 = 1 << 30;
/// The fixed amount that each key counts toward [`MAX_INDEX_BYTES`], for the memory of the data structures
/// that hold it.
pub const KEY_OVERHEAD_BYTES: u64 = 128;
/// The most open pins. The administrator may have this many, and all other users together may have this many
/// more.
pub const MAX_PINS: usize = 65_536;

/// Identifies a pin, which keeps blobs from being collected. Whoever opens the pin chooses its id at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PinId(pub u64);

/// One change to the store. It takes effect wholly or not at all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Update {
    /// Runs a transaction. The result is [`Applied::Committed`] or [`Applied::Unmet`].
    Commit(Txn),
    /// Removes the first [`MAX_TXN_STEPS`] keys that have this prefix. The result is [`Applied::Committed`].
    #[serde(rename = "Sweep")]
    RemoveBatch(String),
    /// Opens a pin. The result is [`Applied::Pinned`] for [`PinTarget::Value`], and else [`Applied::Done`].
    Open(PinId, PinTarget),
    /// Adds a chunk to an upload, which is a pin that gathers a large value. `position` is the chunk's number
    /// within the value, from 0. Chunks may come in any order.
    Chunk {
        upload: PinId,
        position: u32,
        bytes: Bytes,
    },
    /// Carries out `ops` on a draft, which no read sees.
    Stage { draft: PinId, ops: Vec<Op> },
    /// Replaces all keys with those of a draft, and closes the draft. The result is [`Applied::Committed`].
    #[serde(rename = "Adopt")]
    CommitDraft(PinId),
    /// Closes these pins. Any that is not open is ignored.
    Close(Vec<PinId>),
}

/// What a pin keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PinTarget {
    /// The chunks that [`Update::Chunk`] will add to the pin.
    Upload,
    /// The value that this key has now. If the key has no value, no pin is opened.
    Value(String),
    /// All keys and values as they are now.
    Version,
    /// A second set of keys, empty at first, which a restore fills. Opening a draft discards any earlier one.
    Draft,
}

/// Operations that take effect together and in order, if all conditions hold before the first operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Txn {
    /// Each key that is checked, and what is expected of it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<(String, Condition)>,
    /// The operations, in order.
    pub ops: Vec<Op>,
}

/// What a transaction expects of a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    /// The key has no value.
    Absent,
    /// The key has any value.
    Present,
    /// The key has this value.
    Is(Value),
}

/// One step of a [`Txn`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Op {
    /// Stores these bytes under this key.
    Put(String, Bytes),
    /// Stores the `size` bytes of an upload under `key`, and closes the upload.
    Link {
        key: String,
        upload: PinId,
        size: u64,
    },
    /// Removes this key, if it is there.
    Remove(String),
    /// Removes every key that has this prefix.
    RemovePrefix(String),
}

/// The result of an [`Update`] that was not refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Applied {
    /// The update succeeded, and has no other result.
    Done,
    /// The changes to the keys were made.
    Committed {
        /// The store's revision afterwards. Each change of a key raises the revision by one.
        revision: u64,
        /// How many keys were stored or removed.
        changes: u64,
    },
    /// Nothing has changed, because the condition with this index in `Txn::conditions` did not hold.
    Unmet(u32),
    /// The value of the key to be pinned. With `None` the key has no value, and no pin was opened.
    Pinned(Option<Value>),
}

/// Why an [`Update`] changed nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe them")]
pub enum Refusal {
    #[error("a key has from 1 to {MAX_KEY_BYTES} bytes, and this one has {0}")]
    Key(usize),
    #[error("a value has at most {MAX_VALUE_BYTES} bytes (4 GiB), and this one has more")]
    Value,
    #[error("a transaction has at most {MAX_TXN_STEPS} conditions and changes; split this one")]
    Steps,
    #[error(
        "a transaction has at most {MAX_TXN_BYTES} bytes of keys and values; split this one, or store large values on their own"
    )]
    Bytes,
    #[error("a transaction removes at most {MAX_TXN_STEPS} keys by prefix; use `banyan kvs rm -r`")]
    Removals,
    #[error("the keys are at their limit of {} MiB; remove some", MAX_INDEX_BYTES >> 20)]
    Full,
    #[error("{MAX_PINS} large reads and writes are under way already; try again later")]
    Pins,
    #[error(transparent)]
    Quota(#[from] OverQuota),
    #[error("the upload was given up, as its client had been out of touch; begin again")]
    NoUpload,
    #[error("the restore was given up, as another has begun or its client was out of touch")]
    NoDraft,
    #[error("the chunks of the upload do not make a value of the stated size")]
    Chunks,
}

/// Refuses a key that is empty or too long.
pub fn check_key(key: &str) -> Result<(), Refusal> {
    match key.len() {
        1..=MAX_KEY_BYTES => Ok(()),
        length => Err(Refusal::Key(length)),
    }
}

/// Refuses a prefix that no key could have.
pub fn check_prefix(prefix: &str) -> Result<(), Refusal> {
    match prefix {
        "" => Ok(()),
        prefix => check_key(prefix),
    }
}

impl Op {
    /// How many bytes the operation counts toward [`MAX_TXN_BYTES`].
    pub fn bytes(&self) -> usize {
        match self {
            Self::Put(key, value) => key.len() + value.len(),
            Self::Link { key, .. } | Self::Remove(key) | Self::RemovePrefix(key) => key.len(),
        }
    }

    /// Refuses an operation whose key, prefix or value is past a limit.
    pub fn check(&self) -> Result<(), Refusal> {
        match self {
            Self::Link { size, .. } if *size > MAX_VALUE_BYTES => Err(Refusal::Value),
            Self::Put(key, _) | Self::Link { key, .. } | Self::Remove(key) => check_key(key),
            Self::RemovePrefix(prefix) => check_prefix(prefix),
        }
    }
}

impl Condition {
    /// How many bytes the condition counts toward [`MAX_TXN_BYTES`], besides its key.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Absent | Self::Present => 0,
            Self::Is(Value::Inline(bytes)) => bytes.len(),
            Self::Is(_) => Hash::BYTES,
        }
    }

    pub(crate) fn is_met_by(&self, value: Option<&Value>) -> bool {
        match self {
            Self::Absent => value.is_none(),
            Self::Present => value.is_some(),
            Self::Is(expected) => value.is_some_and(|value| value.has_content_of(expected)),
        }
    }
}

impl Update {
    /// About how many bytes of keys and values the update carries.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Chunk { bytes, .. } => bytes.len(),
            _ => {
                let (conditions, ops) = self.conditions_and_ops();
                let size = |(key, condition): &(String, Condition)| key.len() + condition.bytes();
                let sizes = conditions.iter().map(size).chain(ops.iter().map(Op::bytes));
                sizes.sum()
            }
        }
    }

    /// Whether the update may make the store larger.
    pub fn may_grow(&self) -> bool {
        let adds = |op: &Op| matches!(op, Op::Put(..) | Op::Link { .. });
        matches!(self, Self::Chunk { .. }) || self.conditions_and_ops().1.iter().any(adds)
    }

    /// Checks the limits that do not depend on what the store holds.
    pub fn check(&self) -> Result<(), Refusal> {
        let (conditions, ops) = self.conditions_and_ops();
        conditions.iter().try_for_each(|(key, _)| check_key(key))?;
        ops.iter().try_for_each(Op::check)?;
        match self {
            Self::RemoveBatch(prefix) => check_prefix(prefix),
            Self::Open(_, PinTarget::Value(key)) => check_key(key),
            Self::Chunk { bytes, .. } if !(1..=CHUNK_BYTES).contains(&bytes.len()) => {
                Err(Refusal::Chunks)
            }
            Self::Chunk {
                position, bytes, ..
            } if u64::from(*position) * CHUNK_BYTES as u64 + bytes.len() as u64
                > MAX_VALUE_BYTES =>
            {
                Err(Refusal::Value)
            }
            _ if conditions.len() + ops.len() > MAX_TXN_STEPS => Err(Refusal::Steps),
            _ if self.bytes() > MAX_TXN_BYTES => Err(Refusal::Bytes),
            _ => Ok(()),
        }
    }

    fn conditions_and_ops(&self) -> (&[(String, Condition)], &[Op]) {
        match self {
            Self::Commit(txn) => (&txn.conditions, &txn.ops),
            Self::Stage { ops, .. } => (&[], ops),
            _ => (&[], &[]),
        }
    }
}
