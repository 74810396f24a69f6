//! The recent entries, in memory, as `raft` reads them.

use std::cell::Cell;
use std::collections::VecDeque;

use raft::eraftpb::{self, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use crate::entry::Entry;
use crate::message::LogPosition;
use crate::stored::{Checkpoint, HardState};
use crate::{MemberId, StoredLog};

/// The `raft` crate's storage. An entry is added when it is queued for the disk. The first checkpoint that
/// covers the entry removes it if all members have it. Otherwise the next checkpoint removes it.
pub(super) struct MemoryLog {
    initial: RaftState,
    /// The position of the entry just before the first of `entries`.
    base: LogPosition,
    entries: VecDeque<Entry>,
    /// The checkpoint whose state is in memory, and so can be sent as a snapshot.
    available_snapshot: Option<Checkpoint>,
    /// Set when `raft` asked for a snapshot and none was usable. A `Cell`, as `raft` asks through `&self`.
    snapshot_wanted: Cell<bool>,
}

impl MemoryLog {
    pub fn new(stored: &StoredLog) -> Self {
        let HardState { term, vote, commit } = stored.hard_state;
        let hard_state = eraftpb::HardState {
            term,
            vote: vote.map_or(raft::INVALID_ID, |member| member.0),
            commit,
            ..eraftpb::HardState::default()
        };
        Self {
            initial: RaftState::new(hard_state, stored.checkpoint.membership.to_raft()),
            base: position_of(&stored.checkpoint),
            entries: stored.entries.iter().cloned().collect(),
            available_snapshot: None,
            snapshot_wanted: Cell::new(false),
        }
    }

    /// Adds entries from `index` on, in place of any that are there.
    pub fn append(&mut self, index: u64, entries: &[Entry]) {
        self.entries
            .truncate((index - self.base.index - 1) as usize);
        self.entries.extend(entries.iter().cloned());
    }

    pub fn reset_to(&mut self, checkpoint: &Checkpoint) {
        self.base = position_of(checkpoint);
        self.entries.clear();
    }

    pub fn compact_through(&mut self, index: u64) {
        if let Some(term) = self.term_at(index) {
            self.entries.drain(..(index - self.base.index) as usize);
            self.base = LogPosition { index, term };
        }
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        if index == self.base.index {
            return Some(self.base.term);
        }
        self.get(index).map(|entry| entry.term)
    }

    pub fn get(&self, index: u64) -> Option<&Entry> {
        let offset = index.checked_sub(self.base.index + 1)?;
        self.entries.get(offset as usize)
    }

    pub fn set_available_snapshot(&mut self, checkpoint: Option<Checkpoint>) {
        self.available_snapshot = checkpoint;
        self.snapshot_wanted.set(false);
    }

    pub fn is_snapshot_wanted(&self) -> bool {
        self.snapshot_wanted.get()
    }
}

fn position_of(checkpoint: &Checkpoint) -> LogPosition {
    LogPosition {
        index: checkpoint.index,
        term: checkpoint.term,
    }
}

/// The snapshot that `raft` is given for a checkpoint. It has the metadata, but not the state.
pub(super) fn snapshot_of(checkpoint: &Checkpoint) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    metadata.index = checkpoint.index;
    metadata.term = checkpoint.term;
    metadata.set_conf_state(checkpoint.membership.to_raft());
    snapshot
}

impl raft::Storage for MemoryLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        if low <= self.base.index {
            return Err(StorageError::Compacted.into());
        }
        let max_bytes = max_bytes.into().unwrap_or(u64::MAX);
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for index in low..high {
            let entry = self.get(index).ok_or(StorageError::Unavailable)?;
            bytes += entry.size_bytes();
            if bytes > max_bytes && !entries.is_empty() {
                break;
            }
            entries.push(entry.to_raft(index));
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index < self.base.index {
            return Err(StorageError::Compacted.into());
        }
        Ok(self.term_at(index).ok_or(StorageError::Unavailable)?)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.base.index + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        match &self.available_snapshot {
            // A member refuses a snapshot that does not list it as a member. A snapshot older than `base` is
            // of no use either: the entries that follow it are gone, so the member would need a second
            // snapshot.
            Some(checkpoint)
                if checkpoint.membership.contains(MemberId(to))
                    && checkpoint.index >= self.base.index =>
            {
                Ok(snapshot_of(checkpoint))
            }
            _ => {
                self.snapshot_wanted.set(true);
                Err(StorageError::SnapshotTemporarilyUnavailable.into())
            }
        }
    }
}
