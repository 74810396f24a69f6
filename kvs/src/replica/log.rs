//! The recent entries, in memory, as `raft` reads them.

use std::cell::Cell;
use std::collections::VecDeque;

use raft::eraftpb::{self, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use crate::entry::Entry;
use crate::message::Position;
use crate::stored::Checkpoint;
use crate::{MemberId, Stored};

/// Holds entries from when they are handed to the disk until a checkpoint has long covered them.
pub(super) struct Log {
    initial: RaftState,
    /// The entry just before the first.
    base: Position,
    entries: VecDeque<Entry>,
    /// The snapshot whose bytes are at hand.
    servable: Option<Checkpoint>,
    /// Set when `raft` asked for a snapshot in vain. It asks through a shared reference.
    snapshot_wanted: Cell<bool>,
}

impl Log {
    pub fn new(stored: &Stored) -> Self {
        let hard = eraftpb::HardState {
            term: stored.hard.term,
            vote: stored.hard.vote.map_or(raft::INVALID_ID, |member| member.0),
            commit: stored.hard.commit,
            ..eraftpb::HardState::default()
        };
        Self {
            initial: RaftState::new(hard, stored.checkpoint.membership.to_raft()),
            base: position_of(&stored.checkpoint),
            entries: stored.entries.iter().cloned().collect(),
            servable: None,
            snapshot_wanted: Cell::new(false),
        }
    }

    /// Adds entries from `index` on, in place of any that are there.
    pub fn append(&mut self, index: u64, entries: &[Entry]) {
        self.entries
            .truncate((index - self.base.index - 1) as usize);
        self.entries.extend(entries.iter().cloned());
    }

    pub fn restart_at(&mut self, checkpoint: &Checkpoint) {
        self.base = position_of(checkpoint);
        self.entries.clear();
    }

    pub fn forget_through(&mut self, index: u64) {
        if let Some(term) = self.term_at(index) {
            self.entries.drain(..(index - self.base.index) as usize);
            self.base = Position { index, term };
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

    pub fn serve(&mut self, checkpoint: Option<Checkpoint>) {
        self.servable = checkpoint;
        self.snapshot_wanted.set(false);
    }

    pub fn is_snapshot_wanted(&self) -> bool {
        self.snapshot_wanted.get()
    }
}

fn position_of(checkpoint: &Checkpoint) -> Position {
    Position {
        index: checkpoint.index,
        term: checkpoint.term,
    }
}

/// A snapshot as `raft` knows it, without the state.
pub(super) fn snapshot_of(checkpoint: &Checkpoint) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    metadata.index = checkpoint.index;
    metadata.term = checkpoint.term;
    metadata.set_conf_state(checkpoint.membership.to_raft());
    snapshot
}

impl raft::Storage for Log {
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
            bytes += entry.weight_bytes();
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
        match &self.servable {
            // A member refuses a snapshot that does not list it, and one from before the first
            // entry would leave it needing another.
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
