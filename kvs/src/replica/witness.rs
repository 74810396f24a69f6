//! Noticing a member that was put back from an old copy of its disk.
//!
//! Such a member has forgotten entries that it acknowledged, so its vote could elect a leader that
//! lacks them. A leader knows which committed entries each member has held. It tells all members,
//! which keep that on disk and repeat it in every election.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Replica;
use crate::message::Body;
use crate::{MemberId, Message, Position};

/// For each member, the term and index of the last committed entry that it is known to have had on
/// disk. Raft never takes such an entry away.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Held(BTreeMap<MemberId, (u64, u64)>);

impl Held {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `member` has had more than a log that ends at `end`.
    fn exceeds(&self, member: MemberId, end: Position) -> bool {
        let held = self.0.get(&member);
        held.is_some_and(|&(term, index)| term > end.term || index > end.index)
    }
}

/// What one member can say of its own log and of the others'.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Testimony {
    /// The member.
    pub member: MemberId,
    /// Its last entry, committed or not.
    pub end: Position,
    held: Held,
}

pub(super) struct Witness {
    pub held: Held,
    /// Whether `held` has changed since it was last given to the disk.
    pub is_unwritten: bool,
    floor: Option<Position>,
}

impl Witness {
    pub fn new(held: Held) -> Self {
        Self {
            held,
            is_unwritten: false,
            floor: None,
        }
    }

    fn raise(&mut self, member: MemberId, entry: (u64, u64)) {
        if self.held.0.get(&member).is_none_or(|&known| known < entry) {
            self.held.0.insert(member, entry);
            self.is_unwritten = true;
        }
    }
}

impl Replica {
    /// The last entry, committed or not.
    pub fn end(&self) -> Position {
        let log = &self.node.raft.raft_log;
        Position {
            index: log.last_index(),
            term: log.last_term(),
        }
    }

    /// Whether another member has shown that this one once had more of the log. It then takes no
    /// message and stands for no election, for good: the owner should replace it with a new member.
    pub fn is_old_copy(&self) -> bool {
        self.witness.held.exceeds(self.id(), self.end())
    }

    /// For a member that has restarted, and should hear this before it votes.
    pub fn testimony(&self) -> Testimony {
        Testimony {
            member: self.id(),
            end: self.end(),
            held: self.witness.held.clone(),
        }
    }

    /// Takes another member's.
    pub fn handle_testimony(&mut self, testimony: &Testimony) {
        self.learn(&testimony.held);
    }

    /// While there is a floor, this member helps to elect no log that ends before it, not even its own.
    pub fn set_election_floor(&mut self, floor: Option<Position>) {
        self.witness.floor = floor;
    }

    pub(super) fn may_elect(&self, candidate: MemberId, end: Position) -> bool {
        self.witness.floor.is_none_or(|floor| end >= floor)
            && !self.witness.held.exceeds(candidate, end)
    }

    pub(super) fn learn(&mut self, held: &Held) {
        for (&member, &entry) in &held.0 {
            if member == self.id() || self.membership.contains(member) {
                self.witness.raise(member, entry);
            }
        }
    }

    /// Adds what this member knows to a message that replicates or elects.
    pub(super) fn testify_in(&self, message: &mut Message) {
        if matches!(
            message.body,
            Body::Append { .. } | Body::Heartbeat { .. } | Body::AskVote { .. } | Body::Vote { .. }
        ) {
            message.held = self.witness.held.clone();
        }
    }

    /// On a leader: notes how much of the committed log each member has acknowledged.
    pub(super) fn note_progress(&mut self) {
        if !self.is_leader() || self.membership.len() < 2 {
            return;
        }
        let raft = &self.node.raft;
        for (&member, progress) in raft.prs().iter() {
            let index = progress.matched.min(raft.raft_log.committed);
            // The term of an entry that has been compacted is given as 0.
            if let Ok(term @ 1..) = raft.raft_log.term(index) {
                self.witness.raise(MemberId(member), (term, index));
            }
        }
    }

    /// The membership is that of the last entry applied, so this waits until that is the latest.
    pub(super) fn forget_former_members(&mut self) {
        if self.applied == self.node.raft.raft_log.committed {
            let (own, membership) = (self.id(), &self.membership);
            let held = &mut self.witness.held.0;
            held.retain(|&member, _| member == own || membership.contains(member));
        }
    }
}
