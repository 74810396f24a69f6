//! The members of the log: which replicas exist, which of them vote, and how that changes.

use std::collections::BTreeSet;
use std::fmt;

use raft::eraftpb::{ConfChange, ConfChangeType, ConfState};
use serde::{Deserialize, Serialize};

/// The most members, voters and learners together, that a log can have.
pub(crate) const MAX_MEMBERS: usize = 64;

/// Identifies one replica for as long as its copy of the log exists. Never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MemberId(pub u64);

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// The members of the log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The members that vote. A majority of them elects a leader and commits entries.
    pub voters: BTreeSet<MemberId>,
    /// The members that receive entries but have no vote.
    pub learners: BTreeSet<MemberId>,
}

impl Membership {
    /// Whether `member` is a voter or a learner.
    pub fn contains(&self, member: MemberId) -> bool {
        self.voters.contains(&member) || self.learners.contains(&member)
    }

    pub(crate) fn len(&self) -> usize {
        self.voters.len() + self.learners.len()
    }

    pub(crate) fn is_well_formed(&self) -> bool {
        !self.voters.is_empty()
            && self.len() <= MAX_MEMBERS
            && self.voters.is_disjoint(&self.learners)
            && !self.contains(MemberId(0))
    }

    /// Whether `change` would both alter this membership and leave it well formed.
    pub(crate) fn allows(&self, change: MemberChange) -> bool {
        match change {
            MemberChange::AddLearner(member) => {
                member.0 != 0 && !self.contains(member) && self.len() < MAX_MEMBERS
            }
            MemberChange::Promote(member) => self.learners.contains(&member),
            MemberChange::Remove(member) => {
                self.contains(member) && self.voters.iter().any(|&voter| voter != member)
            }
        }
    }

    pub(crate) fn to_raft(&self) -> ConfState {
        ConfState {
            voters: self.voters.iter().map(|member| member.0).collect(),
            learners: self.learners.iter().map(|member| member.0).collect(),
            ..ConfState::default()
        }
    }

    pub(crate) fn from_raft(state: &ConfState) -> Self {
        Self {
            voters: state.voters.iter().copied().map(MemberId).collect(),
            learners: state.learners.iter().copied().map(MemberId).collect(),
        }
    }
}

/// One step from a membership to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberChange {
    /// Adds a member that receives entries but has no vote.
    AddLearner(MemberId),
    /// Gives a learner the vote.
    Promote(MemberId),
    /// Removes a voter or a learner.
    Remove(MemberId),
}

impl MemberChange {
    pub(crate) fn to_raft(self) -> ConfChange {
        let (change_type, member) = match self {
            Self::AddLearner(member) => (ConfChangeType::AddLearnerNode, member),
            Self::Promote(member) => (ConfChangeType::AddNode, member),
            Self::Remove(member) => (ConfChangeType::RemoveNode, member),
        };
        ConfChange {
            change_type,
            node_id: member.0,
            ..ConfChange::default()
        }
    }
}
