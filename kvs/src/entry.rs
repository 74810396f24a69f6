//! An entry of the log, as it is sent and stored.

use bytes::Bytes;
use raft::eraftpb::{self, EntryType};
use serde::{Deserialize, Serialize};

use crate::MemberChange;

/// The largest command that can be proposed. One of this size still fits a frame.
pub const MAX_COMMAND_BYTES: usize = 900 * 1024;

/// The largest term or index that is believed, so that adding to one never overflows.
pub(crate) const MAX_COUNTER: u64 = 1 << 62;

/// About what an entry takes beyond its command, in memory and encoded.
const OVERHEAD_BYTES: u64 = 48;

/// An entry's index is its position, so a run of entries cannot have a gap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub term: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<MemberChange>,
    pub command: Bytes,
}

impl Entry {
    pub fn weight_bytes(&self) -> u64 {
        self.command.len() as u64 + OVERHEAD_BYTES
    }

    /// The change travels as CBOR in the context, which `raft` never reads, so that no bytes from
    /// a peer reach its protobuf parser.
    pub fn to_raft(&self, index: u64) -> eraftpb::Entry {
        let mut entry = eraftpb::Entry {
            term: self.term,
            index,
            data: self.command.clone(),
            ..eraftpb::Entry::default()
        };
        if let Some(change) = &self.change {
            entry.entry_type = EntryType::EntryConfChange;
            entry.context = to_cbor(change).into();
        }
        entry
    }

    pub fn from_raft(entry: &eraftpb::Entry) -> Self {
        let change = match entry.entry_type {
            EntryType::EntryNormal => None,
            _ => ciborium::from_reader(&entry.context[..]).ok(),
        };
        Self {
            term: entry.term,
            change,
            command: entry.data.clone(),
        }
    }
}

/// Whether `entries` could follow an entry of term `first` in a log whose term is `last`.
pub(crate) fn terms_rise(first: u64, entries: &[Entry], last: u64) -> bool {
    let terms = entries.iter().map(|entry| entry.term);
    [first].into_iter().chain(terms).chain([last]).is_sorted()
}

pub(crate) fn to_cbor(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("plain data encodes, and a Vec takes it");
    bytes
}
