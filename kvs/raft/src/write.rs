//! The writes that a replica asks of its disk, and their confirmations.

use bytes::Bytes;

use crate::entry::Entry;
use crate::replica::AckedEntries;
use crate::stored::{Checkpoint, HardState};
use crate::{MemberId, StoredLog};

/// Identifies one [`Write`] of one replica, so that a [`Written`] can be matched to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriteId {
    /// The member whose replica asked for the write.
    pub member: MemberId,
    /// A random number. It tells apart two replicas that one process has made with the same member id, which
    /// can happen on a founder.
    pub replica_nonce: u64,
    /// Counts the replica's writes, from 1.
    pub number: u64,
}

/// One atomic change to the disk. Writes are carried out in the order they were given.
#[derive(Debug)]
pub struct Write {
    /// Repeated in the [`Written`]. It is `None` if no replica waits for the write.
    pub id: Option<WriteId>,
    /// The change to make.
    pub action: WriteAction,
}

/// What a [`Write`] does to the disk.
#[derive(Debug)]
pub enum WriteAction {
    /// Moves the existing log out of the way, if there is one, and leaves no log.
    SetAside,
    /// Stores a new log, and sets any existing log aside.
    Create(StoredLog),
    /// Replaces the hard state of the existing log, and applies the update to that log.
    Update(HardState, LogUpdate),
}

/// A change to an existing log. Applying it twice has the same effect as applying it once.
#[derive(Debug, Default)]
pub struct LogUpdate {
    /// The index from which all stored entries are replaced by `entries`. With `None`, none are.
    pub replace_from: Option<u64>,
    /// The new entries. The first has the index `replace_from`.
    pub entries: Vec<Entry>,
    /// A new checkpoint and its state. `entries` are added first, and then all entries that the checkpoint
    /// covers are removed.
    pub checkpoint: Option<(Checkpoint, Bytes)>,
    /// The new record of acknowledged entries, if that has changed.
    pub acked: Option<AckedEntries>,
}

impl LogUpdate {
    /// Adds entries from `index` on, in place of any that are there.
    pub fn append(&mut self, index: u64, entries: &[Entry]) {
        let from = self.replace_from.map_or(index, |from| from.min(index));
        self.replace_from = Some(from);
        self.entries.truncate((index - from) as usize);
        self.entries.extend_from_slice(entries);
    }

    /// Replaces the whole log by a leader's snapshot.
    pub fn install(&mut self, checkpoint: Checkpoint, state: Bytes) {
        self.replace_from = Some(checkpoint.index + 1);
        self.entries.clear();
        self.checkpoint = Some((checkpoint, state));
    }
}

/// Says that a [`Write`] is on disk.
#[derive(Debug)]
pub struct Written {
    /// The id of the write.
    pub id: Option<WriteId>,
    /// The checkpoint and state that the write stored, if any. A leader offers them as a snapshot if a member
    /// is waiting for one.
    pub checkpoint: Option<(Checkpoint, Bytes)>,
}

impl Write {
    /// A write that moves the existing log out of the way, and leaves no log.
    pub fn set_aside() -> Self {
        Self {
            id: None,
            action: WriteAction::SetAside,
        }
    }

    /// The approximate size of the entries in this write. A checkpoint is not counted.
    pub fn entry_bytes(&self) -> u64 {
        match &self.action {
            WriteAction::Update(_, update) => update.entries.iter().map(Entry::size_bytes).sum(),
            WriteAction::SetAside | WriteAction::Create(_) => 0,
        }
    }

    /// Applies the write to a log in memory, as `LogFile::write` does to a file.
    pub fn apply_to(&self, disk: &mut Option<StoredLog>) -> Written {
        match &self.action {
            WriteAction::SetAside => *disk = None,
            WriteAction::Create(stored) => *disk = Some(stored.clone()),
            WriteAction::Update(hard_state, update) => {
                if let Some(stored) = disk {
                    update_in_memory(stored, *hard_state, update);
                }
            }
        }
        self.confirmation()
    }

    /// What to tell the replica once this write is on disk.
    pub fn confirmation(&self) -> Written {
        let checkpoint = match &self.action {
            WriteAction::Update(_, update) => update.checkpoint.clone(),
            WriteAction::SetAside | WriteAction::Create(_) => None,
        };
        Written {
            id: self.id,
            checkpoint,
        }
    }
}

fn update_in_memory(stored: &mut StoredLog, hard_state: HardState, update: &LogUpdate) {
    stored.hard_state = hard_state;
    if let Some(acked) = &update.acked {
        stored.acked = acked.clone();
    }
    let mut first_index = stored.checkpoint.index + 1;
    if let Some(from) = update.replace_from {
        if (first_index..=stored.last_index() + 1).contains(&from) {
            stored.entries.truncate((from - first_index) as usize);
        } else {
            stored.entries.clear();
            first_index = from;
        }
        stored.entries.extend_from_slice(&update.entries);
    }
    if let Some((checkpoint, state)) = update.checkpoint.clone() {
        let covered = (checkpoint.index + 1).saturating_sub(first_index) as usize;
        stored.entries.drain(..covered.min(stored.entries.len()));
        stored.checkpoint = checkpoint;
        stored.state = state;
    }
}
