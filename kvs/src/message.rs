//! What members say to each other, and how that maps to the messages of `raft`.

use std::cmp::Ordering;

use bytes::Bytes;
use raft::eraftpb::{self, MessageType};
use serde::{Deserialize, Serialize};

use crate::MemberId;
use crate::entry::{Entry, MAX_COMMAND_BYTES, MAX_COUNTER, terms_rise};
use crate::replica::Held;
use crate::stored::Checkpoint;

/// A message between two members. It may be lost, repeated or overtaken.
///
/// As CBOR it takes less than 1 MiB.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub(crate) from: MemberId,
    pub(crate) to: MemberId,
    pub(crate) term: u64,
    pub(crate) body: Body,
    #[serde(default, skip_serializing_if = "Held::is_empty")]
    pub(crate) held: Held,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Body {
    Append {
        after: Position,
        entries: Vec<Entry>,
        commit: u64,
    },
    Appended {
        index: u64,
    },
    /// The member lacks the entry at `index`. Its log may match the leader's up to `hint`.
    Mismatch {
        index: u64,
        hint: Position,
    },
    /// `read` names the latest round of reads that an answer would confirm.
    Heartbeat {
        commit: u64,
        read: Option<u64>,
    },
    Alive {
        read: Option<u64>,
    },
    AskVote {
        round: Round,
        /// The leader asked for this election, so having heard from it is no reason to refuse.
        handed_over: bool,
        last: Position,
        commit: Position,
    },
    Vote {
        round: Round,
        granted: bool,
        commit: Position,
    },
    /// The leader asks the member to stand for election at once.
    TakeOver,
    /// The leader has a snapshot for the member to fetch. `serial` names it within the term.
    Offer {
        serial: u64,
        checkpoint: Checkpoint,
        size_bytes: u64,
    },
    Fetch {
        serial: u64,
        offset: u64,
    },
    Chunk {
        serial: u64,
        offset: u64,
        data: Bytes,
    },
}

/// Names an entry. Of two logs, the one whose last entry has the greater position holds every
/// committed entry of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Its place in the log.
    pub index: u64,
    /// The term of the leader that made it.
    pub term: u64,
}

impl Position {
    /// After every entry.
    pub const MAX: Self = Self {
        index: u64::MAX,
        term: u64::MAX,
    };
}

impl Ord for Position {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.term, self.index).cmp(&(other.term, other.index))
    }
}

impl PartialOrd for Position {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Round {
    /// Pre-vote: asks whether an election could be won, and changes no term.
    Trial,
    Binding,
}

impl Message {
    /// The sender.
    pub fn from(&self) -> MemberId {
        self.from
    }

    /// The receiver.
    pub fn to(&self) -> MemberId {
        self.to
    }

    /// Whether a healthy receiver normally answers this.
    pub fn expects_answer(&self) -> bool {
        matches!(
            self.body,
            Body::Append { .. }
                | Body::Heartbeat { .. }
                | Body::AskVote { .. }
                | Body::Offer { .. }
                | Body::Fetch { .. }
        )
    }

    /// Whether the sender leads, and takes the receiver for one of its members.
    pub fn is_from_leader(&self) -> bool {
        matches!(
            self.body,
            Body::Append { .. } | Body::Heartbeat { .. } | Body::Offer { .. }
        )
    }

    /// Whether the leader asks the receiver to take its place.
    pub fn is_hand_over(&self) -> bool {
        self.body == Body::TakeOver
    }

    /// Whether this is a piece of a snapshot, which should yield to other traffic.
    pub fn is_bulk(&self) -> bool {
        matches!(self.body, Body::Chunk { .. })
    }

    /// Whether the receiver will rely on the sender's log being on disk.
    pub(crate) fn vouches_for_log(&self) -> bool {
        match self.body {
            Body::Appended { .. } => true,
            Body::AskVote { round, .. } | Body::Vote { round, .. } => round == Round::Binding,
            _ => false,
        }
    }

    /// Whether any replica could have sent this. `raft` panics on some that none could.
    pub(crate) fn is_well_formed(&self) -> bool {
        let counts = |value: u64| (1..=MAX_COUNTER).contains(&value);
        let body_is = match &self.body {
            Body::Append { after, entries, .. } => {
                counts(after.index)
                    && counts(after.term)
                    && terms_rise(after.term, entries, self.term)
                    && entries.iter().all(|e| e.command.len() <= MAX_COMMAND_BYTES)
            }
            Body::Mismatch { index, hint } => counts(*index) && hint.index <= MAX_COUNTER,
            Body::Offer { checkpoint, .. } => {
                checkpoint.is_well_formed()
                    && checkpoint.term <= self.term
                    && checkpoint.membership.contains(self.to)
            }
            _ => true,
        };
        body_is && counts(self.term) && self.from.0 != 0 && self.from != self.to
    }

    /// `None` for a snapshot, which goes in pieces, and for kinds that a replica never causes.
    pub(crate) fn from_raft(message: &eraftpb::Message) -> Option<Self> {
        let at = |index, term| Position { index, term };
        let ask_vote = |round| Body::AskVote {
            round,
            handed_over: message.context == raft::CAMPAIGN_TRANSFER,
            last: at(message.index, message.log_term),
            commit: at(message.commit, message.commit_term),
        };
        let vote = |round| Body::Vote {
            round,
            granted: !message.reject,
            commit: at(message.commit, message.commit_term),
        };
        let body = match message.msg_type {
            MessageType::MsgAppend => Body::Append {
                after: at(message.index, message.log_term),
                entries: message.entries.iter().map(Entry::from_raft).collect(),
                commit: message.commit,
            },
            MessageType::MsgAppendResponse if message.reject => Body::Mismatch {
                index: message.index,
                hint: at(message.reject_hint, message.log_term),
            },
            MessageType::MsgAppendResponse => Body::Appended {
                index: message.index,
            },
            MessageType::MsgHeartbeat => Body::Heartbeat {
                commit: message.commit,
                read: read_of_context(&message.context),
            },
            MessageType::MsgHeartbeatResponse => Body::Alive {
                read: read_of_context(&message.context),
            },
            MessageType::MsgRequestPreVote => ask_vote(Round::Trial),
            MessageType::MsgRequestVote => ask_vote(Round::Binding),
            MessageType::MsgRequestPreVoteResponse => vote(Round::Trial),
            MessageType::MsgRequestVoteResponse => vote(Round::Binding),
            MessageType::MsgTimeoutNow => Body::TakeOver,
            _ => return None,
        };
        Some(Self {
            from: MemberId(message.from),
            to: MemberId(message.to),
            term: message.term,
            body,
            held: Held::default(),
        })
    }

    /// `None` for the messages that move a snapshot.
    pub(crate) fn to_raft(&self) -> Option<eraftpb::Message> {
        let mut out = eraftpb::Message {
            from: self.from.0,
            to: self.to.0,
            term: self.term,
            ..eraftpb::Message::default()
        };
        out.msg_type = self.body.fill(&mut out)?;
        Some(out)
    }
}

impl Body {
    fn fill(&self, out: &mut eraftpb::Message) -> Option<MessageType> {
        let context = |read: Option<u64>| read.map(context_of_read).unwrap_or_default().into();
        Some(match *self {
            Self::Append {
                after,
                ref entries,
                commit,
            } => {
                (out.index, out.log_term, out.commit) = (after.index, after.term, commit);
                let numbered = entries.iter().zip(after.index + 1..);
                out.entries = numbered.map(|(entry, at)| entry.to_raft(at)).collect();
                MessageType::MsgAppend
            }
            Self::Appended { index } => {
                out.index = index;
                MessageType::MsgAppendResponse
            }
            Self::Mismatch { index, hint } => {
                (out.reject, out.index) = (true, index);
                (out.reject_hint, out.log_term) = (hint.index, hint.term);
                MessageType::MsgAppendResponse
            }
            Self::Heartbeat { commit, read } => {
                (out.commit, out.context) = (commit, context(read));
                MessageType::MsgHeartbeat
            }
            Self::Alive { read } => {
                out.context = context(read);
                MessageType::MsgHeartbeatResponse
            }
            Self::AskVote {
                round,
                handed_over,
                last,
                commit,
            } => {
                (out.index, out.log_term) = (last.index, last.term);
                (out.commit, out.commit_term) = (commit.index, commit.term);
                if handed_over {
                    out.context = Bytes::from_static(raft::CAMPAIGN_TRANSFER);
                }
                match round {
                    Round::Trial => MessageType::MsgRequestPreVote,
                    Round::Binding => MessageType::MsgRequestVote,
                }
            }
            Self::Vote {
                round,
                granted,
                commit,
            } => {
                out.reject = !granted;
                (out.commit, out.commit_term) = (commit.index, commit.term);
                match round {
                    Round::Trial => MessageType::MsgRequestPreVoteResponse,
                    Round::Binding => MessageType::MsgRequestVoteResponse,
                }
            }
            Self::TakeOver => MessageType::MsgTimeoutNow,
            Self::Offer { .. } | Self::Fetch { .. } | Self::Chunk { .. } => return None,
        })
    }
}

/// A round of reads as the bytes by which `raft` knows it.
pub(crate) fn context_of_read(round: u64) -> Vec<u8> {
    round.to_be_bytes().to_vec()
}

pub(crate) fn read_of_context(context: &[u8]) -> Option<u64> {
    context.try_into().ok().map(u64::from_be_bytes)
}
