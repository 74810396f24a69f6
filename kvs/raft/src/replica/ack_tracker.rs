//! Detects a member whose disk was restored from an old copy.
//!
//! Such a member has forgotten entries that it acknowledged, so its vote could elect a leader that lacks
//! them. The leader knows which committed entries each member has acknowledged, and tells all members. Each
//! member keeps this record on disk, and attaches it to its messages in every election.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Replica;
use crate::message::Body;
use crate::{LogPosition, MemberId, Message};

/// For each member, the term and index of the last committed entry that the member is known to have had on
/// disk. Raft never truncates such an entry, so a log that ends before that entry is stale.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AckedEntries(BTreeMap<MemberId, (u64, u64)>);

impl AckedEntries {
    /// Whether no acknowledgement is recorded for any member.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `member` has acknowledged an entry that a log which ends at `last_position` cannot contain.
    fn exceeds(&self, member: MemberId, last_position: LogPosition) -> bool {
        let acked = self.0.get(&member);
        acked.is_some_and(|&(term, index)| term > last_position.term || index > last_position.index)
    }
}

/// Where one member's log ends, and what that member knows of all members' acknowledgements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogSummary {
    /// The member that made the summary.
    pub member: MemberId,
    /// The position of that member's last entry, committed or not.
    #[serde(rename = "end")]
    pub last_position: LogPosition,
    #[serde(rename = "held")]
    acked: AckedEntries,
}

/// A replica's record of acknowledgements, and the least log position that it requires of a candidate.
#[derive(Default)]
pub(super) struct AckTracker {
    pub acked: AckedEntries,
    /// Whether `acked` has changed since it was last put into a write.
    pub is_unwritten: bool,
    /// If set, this member helps to elect no candidate whose log ends before this position.
    pub min_electable: Option<LogPosition>,
}

impl AckTracker {
    fn record_ack(&mut self, member: MemberId, entry: (u64, u64)) {
        if self.acked.0.get(&member).is_none_or(|&known| known < entry) {
            self.acked.0.insert(member, entry);
            self.is_unwritten = true;
        }
    }
}

impl Replica {
    /// The position of the last entry, committed or not.
    pub fn last_position(&self) -> LogPosition {
        let log = &self.raw_node.raft.raft_log;
        LogPosition {
            index: log.last_index(),
            term: log.last_term(),
        }
    }

    /// Whether another member has shown that this member once had entries that it now lacks. If so, this
    /// replica never again accepts a message or stands for election, and the owner should replace it with a
    /// new member.
    pub fn has_stale_log(&self) -> bool {
        let acked = &self.ack_tracker.acked;
        acked.exceeds(self.id(), self.last_position())
    }

    /// Summarises this log for a restarted member. Before that member votes, it should use the summary to
    /// check whether its own log is stale.
    pub fn log_summary(&self) -> LogSummary {
        LogSummary {
            member: self.id(),
            last_position: self.last_position(),
            acked: self.ack_tracker.acked.clone(),
        }
    }

    /// Merges the acknowledgements from another member's summary. [`Self::has_stale_log`] may become true.
    pub fn handle_log_summary(&mut self, log_summary: &LogSummary) {
        self.merge_acked(&log_summary.acked);
    }

    /// While a position is set, this member votes for no candidate whose log ends before that position, and
    /// does not stand for election if its own log ends before it.
    pub fn set_min_electable(&mut self, min: Option<LogPosition>) {
        self.ack_tracker.min_electable = min;
    }

    pub(super) fn may_elect(&self, candidate: MemberId, last_position: LogPosition) -> bool {
        let tracker = &self.ack_tracker;
        tracker.min_electable.is_none_or(|min| last_position >= min)
            && !tracker.acked.exceeds(candidate, last_position)
    }

    pub(super) fn merge_acked(&mut self, acked: &AckedEntries) {
        for (&member, &entry) in &acked.0 {
            if member == self.id() || self.membership.contains(member) {
                self.ack_tracker.record_ack(member, entry);
            }
        }
    }

    /// Attaches the known acknowledgements to a message that replicates entries or belongs to an election.
    pub(super) fn attach_acked(&self, message: &mut Message) {
        if matches!(
            message.body,
            Body::Append { .. }
                | Body::Heartbeat { .. }
                | Body::RequestVote { .. }
                | Body::Vote { .. }
        ) {
            message.acked = self.ack_tracker.acked.clone();
        }
    }

    /// On a leader, records how much of the committed log each member has acknowledged.
    pub(super) fn record_acks(&mut self) {
        if !self.is_leader() || self.membership.len() < 2 {
            return;
        }
        let raft = &self.raw_node.raft;
        for (&member, progress) in raft.prs().iter() {
            let index = progress.matched.min(raft.raft_log.committed);
            // `raft` returns 0 as the term of an entry that has been compacted.
            if let Ok(term @ 1..) = raft.raft_log.term(index) {
                self.ack_tracker.record_ack(MemberId(member), (term, index));
            }
        }
    }

    /// Drops the records of members that have been removed. `membership` is as of the last applied entry, so
    /// this does nothing until all committed entries are applied.
    pub(super) fn forget_former_members(&mut self) {
        if self.applied == self.raw_node.raft.raft_log.committed {
            let (own_id, membership) = (self.id(), &self.membership);
            let acked = &mut self.ack_tracker.acked.0;
            acked.retain(|&member, _| member == own_id || membership.contains(member));
        }
    }
}
