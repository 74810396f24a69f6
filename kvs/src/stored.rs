//! All that a member's disk holds.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::entry::{Entry, MAX_COUNTER, terms_rise};
use crate::replica::Held;
use crate::{MemberId, Membership};

/// Every log begins in this term: `raft` takes term 0 to mean a message to itself.
const FIRST_TERM: u64 = 1;

/// What Raft must remember besides its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HardState {
    pub term: u64,
    pub vote: Option<MemberId>,
    pub commit: u64,
}

/// The point in the log that a saved state stands for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub index: u64,
    pub term: u64,
    pub membership: Membership,
}

impl Checkpoint {
    pub fn is_well_formed(&self) -> bool {
        (1..=MAX_COUNTER).contains(&self.index)
            && (FIRST_TERM..=MAX_COUNTER).contains(&self.term)
            && self.membership.is_well_formed()
    }
}

/// A member's whole log: its id, its term and vote, a checkpoint, and the entries after that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub(crate) id: MemberId,
    pub(crate) hard: HardState,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) state: Bytes,
    pub(crate) entries: Vec<Entry>,
    pub(crate) held: Held,
}

impl Stored {
    /// The term of a log in which nobody has yet stood for election.
    pub const FOUNDING_TERM: u64 = FIRST_TERM;

    /// The log of a founder. Founders that are given the same `voters` agree.
    ///
    /// It begins at a checkpoint, so that a later member needs a snapshot, and learns the
    /// membership from it.
    pub fn founding(id: MemberId, voters: &[MemberId]) -> Self {
        Self::beginning_at(id, voters, 1, Bytes::new())
    }

    /// The log of a new member, empty until a leader sends it a snapshot.
    pub fn joining(id: MemberId) -> Self {
        Self::new(id, Checkpoint::default(), Bytes::new())
    }

    /// A log whose sole voter carries on from `state`, taken at `index` of a log that is lost.
    pub fn recovered(id: MemberId, index: u64, state: Bytes) -> Self {
        Self::beginning_at(id, &[id], index.clamp(1, MAX_COUNTER), state)
    }

    /// The member that this log belongs to.
    pub fn id(&self) -> MemberId {
        self.id
    }

    /// The index of the last entry, or else of the checkpoint.
    pub fn last_index(&self) -> u64 {
        self.checkpoint.index + self.entries.len() as u64
    }

    /// Whether a replica could have written this.
    pub(crate) fn is_well_formed(&self) -> bool {
        let is_empty = self.checkpoint == Checkpoint::default() && self.entries.is_empty();
        self.id.0 != 0
            && (is_empty || self.checkpoint.is_well_formed())
            && (FIRST_TERM..=2 * MAX_COUNTER).contains(&self.hard.term)
            && (self.checkpoint.index..=self.last_index()).contains(&self.hard.commit)
            && terms_rise(self.checkpoint.term, &self.entries, self.hard.term)
    }

    fn beginning_at(id: MemberId, voters: &[MemberId], index: u64, state: Bytes) -> Self {
        let checkpoint = Checkpoint {
            index,
            term: FIRST_TERM,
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
            hard: HardState {
                term: FIRST_TERM,
                vote: None,
                commit: checkpoint.index,
            },
            checkpoint,
            state,
            entries: Vec::new(),
            held: Held::default(),
        }
    }
}
