//! An entry of the log, as it is sent and stored.

use std::iter::once;

use banyan_base::cbor;
use bytes::Bytes;
use raft::eraftpb::{self, EntryType};
use serde::{Deserialize, Serialize};

use crate::MemberChange;

/// The largest command that can be proposed. One of this size still fits a frame.
pub const MAX_COMMAND_BYTES: usize = 900 * 1024;

/// The largest term or index that is accepted from a peer or a disk, so that arithmetic on terms and indexes
/// never overflows.
pub(crate) const MAX_COUNTER: u64 = 1 << 62;

/// The approximate size of an entry without its command, both in memory and encoded.
const OVERHEAD_BYTES: u64 = 48;

/// One entry of the log. It has no index field: its index follows from its place in a sequence of entries, so
/// a sequence cannot have a gap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The term of the leader that created the entry.
    pub term: u64,
    /// The membership change that takes effect when the entry is applied, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<MemberChange>,
    /// The command, which only the replica's owner (the code that drives it) decodes. It may be empty, as in
    /// the first entry of each leader.
    pub command: Bytes,
}

impl Entry {
    pub(crate) fn size_bytes(&self) -> u64 {
        self.command.len() as u64 + OVERHEAD_BYTES
    }

    /// Converts to the `raft` crate's type. A membership change travels as CBOR in the `context` field, which
    /// `raft` never reads, so that no bytes from a peer reach its protobuf parser.
    pub(crate) fn to_raft(&self, index: u64) -> eraftpb::Entry {
        let mut entry = eraftpb::Entry {
            term: self.term,
            index,
            data: self.command.clone(),
            ..eraftpb::Entry::default()
        };
        if let Some(change) = &self.change {
            entry.entry_type = EntryType::EntryConfChange;
            entry.context = cbor::encode(change);
        }
        entry
    }

    pub(crate) fn from_raft(entry: &eraftpb::Entry) -> Self {
        let change = match entry.entry_type {
            EntryType::EntryNormal => None,
            _ => cbor::decode(&entry.context).ok(),
        };
        Self {
            term: entry.term,
            change,
            command: entry.data.clone(),
        }
    }
}

/// Whether the terms never decrease from `previous_term`, through `entries`, to `current_term`.
pub(crate) fn terms_are_monotonic(
    previous_term: u64,
    entries: &[Entry],
    current_term: u64,
) -> bool {
    let terms = entries.iter().map(|entry| entry.term);
    let all = once(previous_term).chain(terms).chain(once(current_term));
    all.is_sorted()
}
