//! What a replica asks of its disk, and the answer.

use bytes::Bytes;

use crate::entry::Entry;
use crate::replica::Held;
use crate::stored::{Checkpoint, HardState};
use crate::{MemberId, Stored};

/// Ties an answer to one write of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub member: MemberId,
    /// Tells apart two replicas of one process that have the same id, as founders can.
    pub run: u64,
    pub number: u64,
}

/// One atomic change to the disk. Writes are carried out in the order they were given.
#[derive(Debug)]
pub struct Write {
    pub(crate) ticket: Option<Ticket>,
    pub(crate) action: Action,
}

#[derive(Debug)]
pub(crate) enum Action {
    SetAside,
    Create(Stored),
    Update(HardState, Update),
}

/// A change to an existing log. Making it twice does no harm.
#[derive(Debug, Default)]
pub(crate) struct Update {
    /// Every stored entry from this index on gives way to `entries`.
    pub replace_from: Option<u64>,
    pub entries: Vec<Entry>,
    /// Takes the place of the entries that it covers, after `entries` are added.
    pub checkpoint: Option<(Checkpoint, Bytes)>,
    /// Present if it has changed.
    pub held: Option<Held>,
}

impl Update {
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
    pub(crate) ticket: Option<Ticket>,
    /// The checkpoint that the write held, in case a member is waiting for a snapshot.
    pub(crate) checkpoint: Option<(Checkpoint, Bytes)>,
}

impl Write {
    /// Moves the log out of the way, leaving none.
    pub fn set_aside() -> Self {
        Self {
            ticket: None,
            action: Action::SetAside,
        }
    }

    /// About how many bytes of entries this writes. A checkpoint is not counted.
    pub fn entry_bytes(&self) -> u64 {
        match &self.action {
            Action::Update(_, update) => update.entries.iter().map(Entry::weight_bytes).sum(),
            Action::SetAside | Action::Create(_) => 0,
        }
    }

    /// Does to a log in memory what [`LogFile::write`](crate::LogFile::write) does to a file.
    pub fn apply_to(&self, disk: &mut Option<Stored>) -> Written {
        let mut checkpoint = None;
        match &self.action {
            Action::SetAside => *disk = None,
            Action::Create(stored) => *disk = Some(stored.clone()),
            Action::Update(hard, update) => {
                checkpoint = update.checkpoint.clone();
                if let Some(stored) = disk {
                    update_in_memory(stored, *hard, update, checkpoint.clone());
                }
            }
        }
        Written {
            ticket: self.ticket,
            checkpoint,
        }
    }
}

fn update_in_memory(
    stored: &mut Stored,
    hard: HardState,
    update: &Update,
    checkpoint: Option<(Checkpoint, Bytes)>,
) {
    stored.hard = hard;
    if let Some(held) = &update.held {
        stored.held = held.clone();
    }
    let mut first = stored.checkpoint.index + 1;
    if let Some(from) = update.replace_from {
        if (first..=stored.last_index() + 1).contains(&from) {
            stored.entries.truncate((from - first) as usize);
        } else {
            stored.entries.clear();
            first = from;
        }
        stored.entries.extend_from_slice(&update.entries);
    }
    if let Some((checkpoint, state)) = checkpoint {
        let covered = (checkpoint.index + 1).saturating_sub(first) as usize;
        stored.entries.drain(..covered.min(stored.entries.len()));
        stored.checkpoint = checkpoint;
        stored.state = state;
    }
}
