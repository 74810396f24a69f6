//! The messages between members, and their conversion to and from the messages of the `raft` crate.

use std::cmp::Ordering;

use bytes::Bytes;
use raft::eraftpb::{self, MessageType};
use serde::{Deserialize, Serialize};

use crate::MemberId;
use crate::entry::{Entry, MAX_COMMAND_BYTES, MAX_COUNTER, terms_are_monotonic};
use crate::replica::AckedEntries;
use crate::stored::Checkpoint;

/// A message between two members. It may be lost, repeated or reordered.
///
/// As CBOR it takes less than 1 MiB.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub(crate) from: MemberId,
    pub(crate) to: MemberId,
    pub(crate) term: u64,
    pub(crate) body: Body,
    /// The last committed entry that each member has acknowledged, as far as the sender knows. A member whose
    /// log ends before its own acknowledged entry has a stale log.
    #[serde(
        rename = "held",
        default,
        skip_serializing_if = "AckedEntries::is_empty"
    )]
    pub(crate) acked: AckedEntries,
}

/// The kind of a message, with the fields of that kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Body {
    /// The leader sends the entries that follow the one at `after`, and its commit index.
    Append {
        after: LogPosition,
        entries: Vec<Entry>,
        commit: u64,
    },
    /// The member's log matches the leader's up to `index`, and is on disk.
    #[serde(rename = "appended")]
    AppendAccepted { index: u64 },
    /// The member lacks the entry at `index`. Its log may match the leader's up to `hint`.
    #[serde(rename = "mismatch")]
    AppendRejected { index: u64, hint: LogPosition },
    /// The leader is alive. Reads that wait for proof of its leadership are batched in numbered rounds, and
    /// `read` is the latest round that a response would help to confirm.
    Heartbeat { commit: u64, read: Option<u64> },
    /// Answers a heartbeat, and repeats its `read`.
    #[serde(rename = "alive")]
    HeartbeatResponse { read: Option<u64> },
    /// A candidate asks for a vote. `last` and `commit` are its last entry and its last committed entry.
    #[serde(rename = "ask_vote")]
    RequestVote {
        #[serde(rename = "round")]
        kind: VoteKind,
        /// The leader asked for this election, so a voter must not refuse on the grounds that the leader is
        /// alive.
        #[serde(rename = "handed_over")]
        is_transfer: bool,
        last: LogPosition,
        commit: LogPosition,
    },
    /// Answers a request for a vote. With a refusal, `commit` may be the voter's last committed entry.
    Vote {
        #[serde(rename = "round")]
        kind: VoteKind,
        granted: bool,
        commit: LogPosition,
    },
    /// The leader asks the member to stand for election at once.
    #[serde(rename = "take_over")]
    TimeoutNow,
    /// The leader has a snapshot for the member to fetch. `serial` identifies the snapshot within the term.
    #[serde(rename = "offer")]
    SnapshotOffer {
        serial: u64,
        checkpoint: Checkpoint,
        size_bytes: u64,
    },
    /// The member asks for the chunk of the snapshot that starts at `offset`.
    #[serde(rename = "fetch")]
    SnapshotFetch { serial: u64, offset: u64 },
    /// The leader sends the chunk of the snapshot that starts at `offset`.
    #[serde(rename = "chunk")]
    SnapshotChunk {
        serial: u64,
        offset: u64,
        data: Bytes,
    },
}

/// Identifies an entry. Positions are ordered by term and then by index, as Raft orders logs in an election:
/// the log whose last entry has the greater position is the more up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    /// The entry's index in the log.
    pub index: u64,
    /// The term of the leader that created the entry.
    pub term: u64,
}

impl LogPosition {
    /// A position greater than that of any entry.
    pub const MAX: Self = Self {
        index: u64::MAX,
        term: u64::MAX,
    };
}

impl Ord for LogPosition {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.term, self.index).cmp(&(other.term, other.index))
    }
}

impl PartialOrd for LogPosition {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum VoteKind {
    /// Asks whether an election could be won, and changes no term.
    #[serde(rename = "trial")]
    PreVote,
    /// The real election, which raises the term.
    #[serde(rename = "binding")]
    Vote,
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

    /// Whether a healthy receiver normally answers this message.
    pub fn expects_answer(&self) -> bool {
        matches!(
            self.body,
            Body::Append { .. }
                | Body::Heartbeat { .. }
                | Body::RequestVote { .. }
                | Body::SnapshotOffer { .. }
                | Body::SnapshotFetch { .. }
        )
    }

    /// Whether the sender claims to be the leader of a log that has the receiver as a member.
    pub fn is_from_leader(&self) -> bool {
        matches!(
            self.body,
            Body::Append { .. } | Body::Heartbeat { .. } | Body::SnapshotOffer { .. }
        )
    }

    /// Whether the leader asks the receiver to take its place.
    pub fn is_leader_transfer(&self) -> bool {
        self.body == Body::TimeoutNow
    }

    /// Whether this is a chunk of a snapshot, which should yield to other traffic.
    pub fn is_bulk(&self) -> bool {
        matches!(self.body, Body::SnapshotChunk { .. })
    }

    /// Whether this message must wait until the sender's log is on disk, because the receiver relies on that.
    pub(crate) fn needs_durable_log(&self) -> bool {
        match self.body {
            Body::AppendAccepted { .. } => true,
            Body::RequestVote { kind, .. } | Body::Vote { kind, .. } => kind == VoteKind::Vote,
            _ => false,
        }
    }

    /// Whether a correct replica could have sent this message. `raft` panics on some impossible messages.
    pub(crate) fn is_well_formed(&self) -> bool {
        let is_in_range = |value: u64| (1..=MAX_COUNTER).contains(&value);
        let is_body_well_formed = match &self.body {
            Body::Append { after, entries, .. } => {
                let fits = |entry: &Entry| entry.command.len() <= MAX_COMMAND_BYTES;
                is_in_range(after.index)
                    && is_in_range(after.term)
                    && terms_are_monotonic(after.term, entries, self.term)
                    && entries.iter().all(fits)
            }
            Body::AppendRejected { index, hint } => {
                is_in_range(*index) && hint.index <= MAX_COUNTER
            }
            Body::SnapshotOffer { checkpoint, .. } => {
                checkpoint.is_well_formed()
                    && checkpoint.term <= self.term
                    && checkpoint.membership.contains(self.to)
            }
            _ => true,
        };
        is_body_well_formed && is_in_range(self.term) && self.from.0 != 0 && self.from != self.to
    }

    /// Returns `None` for a snapshot, which is sent in chunks instead, and for the kinds of message that a
    /// replica never makes `raft` send.
    pub(crate) fn from_raft(message: &eraftpb::Message) -> Option<Self> {
        let position = |index, term| LogPosition { index, term };
        let request_vote = |kind| Body::RequestVote {
            kind,
            is_transfer: message.context == raft::CAMPAIGN_TRANSFER,
            last: position(message.index, message.log_term),
            commit: position(message.commit, message.commit_term),
        };
        let vote = |kind| Body::Vote {
            kind,
            granted: !message.reject,
            commit: position(message.commit, message.commit_term),
        };
        let body = match message.msg_type {
            MessageType::MsgAppend => Body::Append {
                after: position(message.index, message.log_term),
                entries: message.entries.iter().map(Entry::from_raft).collect(),
                commit: message.commit,
            },
            MessageType::MsgAppendResponse if message.reject => Body::AppendRejected {
                index: message.index,
                hint: position(message.reject_hint, message.log_term),
            },
            MessageType::MsgAppendResponse => Body::AppendAccepted {
                index: message.index,
            },
            MessageType::MsgHeartbeat => Body::Heartbeat {
                commit: message.commit,
                read: decode_read_context(&message.context),
            },
            MessageType::MsgHeartbeatResponse => Body::HeartbeatResponse {
                read: decode_read_context(&message.context),
            },
            MessageType::MsgRequestPreVote => request_vote(VoteKind::PreVote),
            MessageType::MsgRequestVote => request_vote(VoteKind::Vote),
            MessageType::MsgRequestPreVoteResponse => vote(VoteKind::PreVote),
            MessageType::MsgRequestVoteResponse => vote(VoteKind::Vote),
            MessageType::MsgTimeoutNow => Body::TimeoutNow,
            _ => return None,
        };
        Some(Self {
            from: MemberId(message.from),
            to: MemberId(message.to),
            term: message.term,
            body,
            acked: AckedEntries::default(),
        })
    }

    /// Returns `None` for the messages that transfer a snapshot, which `raft` never sees.
    pub(crate) fn to_raft(&self) -> Option<eraftpb::Message> {
        let mut out = eraftpb::Message {
            from: self.from.0,
            to: self.to.0,
            term: self.term,
            ..eraftpb::Message::default()
        };
        out.msg_type = self.body.fill_raft_message(&mut out)?;
        Some(out)
    }
}

impl Body {
    /// Copies the fields into `out`, and returns the type that `out` must have.
    fn fill_raft_message(&self, out: &mut eraftpb::Message) -> Option<MessageType> {
        let context = |read: Option<u64>| read.map(encode_read_context).unwrap_or_default().into();
        Some(match *self {
            Self::Append {
                after,
                ref entries,
                commit,
            } => {
                (out.index, out.log_term, out.commit) = (after.index, after.term, commit);
                for (entry, index) in entries.iter().zip(after.index + 1..) {
                    out.entries.push(entry.to_raft(index));
                }
                MessageType::MsgAppend
            }
            Self::AppendAccepted { index } => {
                out.index = index;
                MessageType::MsgAppendResponse
            }
            Self::AppendRejected { index, hint } => {
                (out.reject, out.index) = (true, index);
                (out.reject_hint, out.log_term) = (hint.index, hint.term);
                MessageType::MsgAppendResponse
            }
            Self::Heartbeat { commit, read } => {
                (out.commit, out.context) = (commit, context(read));
                MessageType::MsgHeartbeat
            }
            Self::HeartbeatResponse { read } => {
                out.context = context(read);
                MessageType::MsgHeartbeatResponse
            }
            Self::RequestVote {
                kind,
                is_transfer,
                last,
                commit,
            } => {
                (out.index, out.log_term) = (last.index, last.term);
                (out.commit, out.commit_term) = (commit.index, commit.term);
                if is_transfer {
                    out.context = Bytes::from_static(raft::CAMPAIGN_TRANSFER);
                }
                match kind {
                    VoteKind::PreVote => MessageType::MsgRequestPreVote,
                    VoteKind::Vote => MessageType::MsgRequestVote,
                }
            }
            Self::Vote {
                kind,
                granted,
                commit,
            } => {
                out.reject = !granted;
                (out.commit, out.commit_term) = (commit.index, commit.term);
                match kind {
                    VoteKind::PreVote => MessageType::MsgRequestPreVoteResponse,
                    VoteKind::Vote => MessageType::MsgRequestVoteResponse,
                }
            }
            Self::TimeoutNow => MessageType::MsgTimeoutNow,
            Self::SnapshotOffer { .. }
            | Self::SnapshotFetch { .. }
            | Self::SnapshotChunk { .. } => return None,
        })
    }
}

/// Encodes the number of a round of reads as the context that `raft` attaches to a read index request.
pub(crate) fn encode_read_context(round: u64) -> Vec<u8> {
    round.to_be_bytes().to_vec()
}

pub(crate) fn decode_read_context(context: &[u8]) -> Option<u64> {
    context.try_into().ok().map(u64::from_be_bytes)
}
