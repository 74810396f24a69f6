//! The changes that can be asked of a [`Store`](crate::Store), their limits and their outcomes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{CHUNK_BYTES, Hash, OverQuota, Value};

/// The longest key.
pub const MAX_KEY_BYTES: usize = 4 << 10;
/// The longest value. The list of its chunks still fits a frame.
pub const MAX_VALUE_BYTES: u64 = 4 << 30;
/// The most conditions and operations of a transaction, and the most keys that it may remove by prefix.
pub const MAX_TXN_STEPS: usize = 10_000;
/// The most bytes of keys and values that a transaction carries. An upload does not count.
pub const MAX_TXN_BYTES: usize = 512 << 10;
/// Voters hold the keys and the inline values in memory. Each key counts [`KEY_OVERHEAD_BYTES`] more.
pub const MAX_INDEX_BYTES: u64 = 1 << 30;
/// See [`MAX_INDEX_BYTES`].
pub const KEY_OVERHEAD_BYTES: u64 = 128;
/// The most pins at a time of the administrator, and of all other users together.
pub const MAX_PINS: usize = 65_536;

/// Names a pin, which keeps blobs from being collected. Whoever opens one draws this at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PinId(pub u64);

/// One change to the store. It takes effect wholly or not at all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Update {
    /// [`Applied::Committed`] or [`Applied::Unmet`].
    Commit(Txn),
    /// Removes the first [`MAX_TXN_STEPS`] keys that have this prefix: [`Applied::Committed`].
    Sweep(String),
    /// Opens a pin. For [`Hold::Value`] it gives [`Applied::Pinned`], and else [`Applied::Done`].
    Open(PinId, Hold),
    /// Adds the chunk at `position` to an upload. Chunks may come in any order.
    Chunk {
        upload: PinId,
        position: u32,
        bytes: Bytes,
    },
    /// Carries out `ops` on a draft, which no read sees.
    Stage { draft: PinId, ops: Vec<Op> },
    /// Replaces all keys by those of a draft, and closes it: [`Applied::Committed`].
    Adopt(PinId),
    /// Closes those of these pins that are open.
    Close(Vec<PinId>),
}

/// What a pin keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hold {
    /// The chunks that will be added to it.
    Upload,
    /// The value that this key has now. Without one, no pin opens.
    Value(String),
    /// All keys and values as they are now.
    Version,
    /// A second set of keys, empty at first. There is one at a time, and the newest wins.
    Draft,
}

/// Operations that take effect together and in order, if all conditions hold before the first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Txn {
    /// Each with its key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<(String, Condition)>,
    /// What to do.
    pub ops: Vec<Op>,
}

/// What a transaction expects of a key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    /// It has no value.
    Absent,
    /// It has any value.
    Present,
    /// It has this value.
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

/// What came of an [`Update`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Applied {
    /// Nothing more to say.
    Done,
    /// The keys are as asked.
    Committed {
        /// The store's revision afterwards. Each change of a key takes one.
        revision: u64,
        /// How many keys were stored or removed.
        changes: u64,
    },
    /// Nothing has changed, because the condition at this position did not hold.
    Unmet(u32),
    /// The key's value, which the pin keeps if there is one.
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
    /// What it counts toward [`MAX_TXN_BYTES`].
    pub fn bytes(&self) -> usize {
        match self {
            Self::Put(key, value) => key.len() + value.len(),
            Self::Link { key, .. } | Self::Remove(key) | Self::RemovePrefix(key) => key.len(),
        }
    }

    /// Refuses what is past a limit on its own.
    pub fn check(&self) -> Result<(), Refusal> {
        match self {
            Self::Link { size, .. } if *size > MAX_VALUE_BYTES => Err(Refusal::Value),
            Self::Put(key, _) | Self::Link { key, .. } | Self::Remove(key) => check_key(key),
            Self::RemovePrefix(prefix) => check_prefix(prefix),
        }
    }
}

impl Condition {
    /// What it counts toward [`MAX_TXN_BYTES`], besides its key.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Absent | Self::Present => 0,
            Self::Is(Value::Inline(bytes)) => bytes.len(),
            Self::Is(_) => Hash::BYTES,
        }
    }

    pub(crate) fn holds_for(&self, value: Option<&Value>) -> bool {
        match self {
            Self::Absent => value.is_none(),
            Self::Present => value.is_some(),
            Self::Is(expected) => value.is_some_and(|value| value.has_content_of(expected)),
        }
    }
}

impl Update {
    /// About how many bytes of keys and values it carries.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Chunk { bytes, .. } => bytes.len(),
            _ => {
                let (conditions, ops) = self.steps();
                let conditions = conditions.iter().map(|(key, it)| key.len() + it.bytes());
                conditions.chain(ops.iter().map(Op::bytes)).sum()
            }
        }
    }

    /// Whether it may make the store larger.
    pub fn adds(&self) -> bool {
        let adds = |op: &Op| matches!(op, Op::Put(..) | Op::Link { .. });
        matches!(self, Self::Chunk { .. }) || self.steps().1.iter().any(adds)
    }

    /// Refuses what is past a limit whatever the store holds.
    pub fn check(&self) -> Result<(), Refusal> {
        let (conditions, ops) = self.steps();
        conditions.iter().try_for_each(|(key, _)| check_key(key))?;
        ops.iter().try_for_each(Op::check)?;
        match self {
            Self::Sweep(prefix) => check_prefix(prefix),
            Self::Open(_, Hold::Value(key)) => check_key(key),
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

    fn steps(&self) -> (&[(String, Condition)], &[Op]) {
        match self {
            Self::Commit(txn) => (&txn.conditions, &txn.ops),
            Self::Stage { ops, .. } => (&[], ops),
            _ => (&[], &[]),
        }
    }
}
