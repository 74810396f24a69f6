//! Everything that a member keeps on disk: its hard state, a checkpoint and the entries after it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::entry::{Entry, MAX_COUNTER, terms_are_monotonic};
use crate::replica::AckedEntries;
use crate::{MemberId, Membership};

/// What Raft must remember besides its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HardState {
    /// The latest term that the member has seen.
    pub term: u64,
    /// The candidate that the member has voted for in `term`, if any.
    pub vote: Option<MemberId>,
    /// The highest index that was known to be committed when this was written.
    pub commit: u64,
}

/// The point in the log at which a copy of the state was saved. The default value, with index 0, means that
/// no state has been saved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The index of the last entry that the saved state reflects.
    pub index: u64,
    /// The term of the entry at `index`.
    pub term: u64,
    /// The members after the entry at `index` was applied.
    pub membership: Membership,
}

impl Checkpoint {
    /// Whether the index and term are in range and the membership is valid. False for
    /// `Checkpoint::default()`.
    pub fn is_well_formed(&self) -> bool {
        (1..=MAX_COUNTER).contains(&self.index)
            && (StoredLog::FOUNDING_TERM..=MAX_COUNTER).contains(&self.term)
            && self.membership.is_well_formed()
    }
}

/// A member's whole log: its id, its term and vote, a checkpoint, and the entries after that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredLog {
    /// The member that this log belongs to.
    pub id: MemberId,
    /// The member's term, vote and commit index.
    pub hard_state: HardState,
    /// The point in the log at which `state` was saved. On a new member, it is `Checkpoint::default()` until
    /// the first snapshot arrives.
    pub checkpoint: Checkpoint,
    /// The owner's encoded state as of `checkpoint`. It is empty in a new log.
    pub state: Bytes,
    /// The entries from `checkpoint.index + 1` on, committed or not.
    pub entries: Vec<Entry>,
    /// The last committed entry that each member is known to have acknowledged.
    pub acked: AckedEntries,
}

impl StoredLog {
    /// The term of a log in which nobody has yet stood for election. It is not 0, because `raft` treats a
    /// message with term 0 as a local message.
    pub const FOUNDING_TERM: u64 = 1;

    /// The log of a founder. Founders that are given the same `voters` begin with matching logs.
    ///
    /// The log begins at a checkpoint. So a member that joins later needs a snapshot, and learns the
    /// membership from that snapshot.
    pub fn founding(id: MemberId, voters: &[MemberId]) -> Self {
        Self::beginning_at(id, voters, 1, Bytes::new())
    }

    /// The log of a new member, empty until a leader sends it a snapshot.
    pub fn joining(id: MemberId) -> Self {
        Self::new(id, Checkpoint::default(), Bytes::new())
    }

    /// A log with `id` as its only voter. A recovery uses it to continue from `state`, which is the state as
    /// of `index` in the old log.
    pub fn recovered(id: MemberId, index: u64, state: Bytes) -> Self {
        Self::beginning_at(id, &[id], index.clamp(1, MAX_COUNTER), state)
    }

    /// The index of the last entry, or else of the checkpoint.
    pub fn last_index(&self) -> u64 {
        self.checkpoint.index + self.entries.len() as u64
    }

    /// Whether a correct replica could have written this log.
    pub fn is_well_formed(&self) -> bool {
        let is_empty = self.checkpoint == Checkpoint::default() && self.entries.is_empty();
        self.id.0 != 0
            && (is_empty || self.checkpoint.is_well_formed())
            && (Self::FOUNDING_TERM..=2 * MAX_COUNTER).contains(&self.hard_state.term)
            && (self.checkpoint.index..=self.last_index()).contains(&self.hard_state.commit)
            && terms_are_monotonic(self.checkpoint.term, &self.entries, self.hard_state.term)
    }

    fn beginning_at(id: MemberId, voters: &[MemberId], index: u64, state: Bytes) -> Self {
        let checkpoint = Checkpoint {
            index,
            term: Self::FOUNDING_TERM,
            membership: Membership {
                voters: voters.iter().copied().collect(),
                ..Membership::default()
            },
        };
        Self::new(id, checkpoint, state)
    }

    fn new(id: MemberId, checkpoint: Checkpoint, state: Bytes) -> Self {
        Self {
            id,
            hard_state: HardState {
                term: Self::FOUNDING_TERM,
                vote: None,
                commit: checkpoint.index,
            },
            checkpoint,
            state,
            entries: Vec::new(),
            acked: AckedEntries::default(),
        }
    }
}
