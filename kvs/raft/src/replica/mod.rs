//! [`Replica`], which wraps the `raft` crate's node: its inputs, its outputs and its limits.

mod ack_tracker;
mod clock;
mod log;
mod reads;
mod ready;
mod snapshots;
mod write_queue;

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use raft::{RawNode, StateRole, eraftpb};

use self::ack_tracker::AckTracker;
pub use self::ack_tracker::{AckedEntries, LogSummary};
use self::clock::{Clock, ELECTION_TICKS};
use self::log::MemoryLog;
use self::reads::PendingReads;
pub use self::snapshots::CheckpointRequest;
use self::snapshots::{SnapshotId, Snapshots};
use self::write_queue::WriteQueue;
use crate::entry::Entry;
use crate::message::Body;
use crate::stored::Checkpoint;
use crate::{MAX_COMMAND_BYTES, MemberChange, MemberId, Membership, Message, StoredLog, Write};

/// An append message holds one entry, or as many as fit in this size. `raft` counts as little as 6 bytes for
/// an entry that takes 28 as CBOR, and a message full of such entries must still fit a frame.
const MAX_APPEND_BYTES: u64 = 128 << 10;
/// The leader waits for a member's response after sending it this many append messages.
const MAX_APPENDS_IN_FLIGHT: usize = 32;
/// Past this many bytes of commands that are not yet applied, proposals are dropped.
const MAX_UNCOMMITTED_BYTES: u64 = 16 << 20;
/// Past this many entries that are not yet applied, proposals are dropped.
const MAX_UNCOMMITTED_ENTRIES: u64 = 1 << 16;

/// What a [`Replica`] asks of its owner, which is the code that drives it.
#[derive(Debug)]
pub enum Output {
    /// Send this message, or drop it if it cannot be sent.
    Send(Message),
    /// Carry out this write, retrying until it works, and then call [`Replica::handle_written`].
    Write(Write),
    /// Replace the whole state with one from a checkpoint or a snapshot.
    Restore {
        /// The last entry that `state` reflects.
        index: u64,
        /// The encoded state that was given to [`Replica::checkpoint`], on this member or on a leader.
        state: Bytes,
    },
    /// Apply a committed command to the state.
    Apply {
        /// The entry's index. Entries without a command are skipped, so indexes have gaps.
        index: u64,
        /// The command, which is never empty.
        command: Bytes,
    },
    /// The state now reflects every entry that was committed before [`Replica::read_index`] was called with
    /// this token.
    ReadReady(u64),
    /// Encode the state as it is now, and give it to [`Replica::checkpoint`] with this request.
    WantCheckpoint(CheckpointRequest),
    /// The checkpoint at this index is on disk, and the entries that it covers have been removed from disk.
    Checkpointed(u64),
    /// A leader has sent a snapshot, which replaces any earlier one that is not yet accepted. Fetch the blobs
    /// that its state names, and then call [`Replica::accept_snapshot`], or else
    /// [`Replica::decline_snapshot`].
    SnapshotReceived {
        /// The last entry that `state` reflects.
        index: u64,
        /// The encoded state, as in [`Output::Restore`].
        state: Bytes,
    },
}

/// One member's copy of the log, and its part in Raft. It does no I/O, and behaves the same whenever its
/// random seed and inputs are the same.
///
/// Make one with [`Self::create`] or [`Self::open`]. Give it inputs through [`Self::handle_message`],
/// [`Self::handle_written`], [`Self::handle_timeout`] and requests such as [`Self::propose`]. After any
/// number of inputs, carry out what [`Self::poll_output`] returns until that is `None`, and ask
/// [`Self::poll_timeout`] when to call again.
pub struct Replica {
    raw_node: RawNode<MemoryLog>,
    write_queue: WriteQueue,
    clock: Clock,
    reads: PendingReads,
    snapshots: Snapshots,
    ack_tracker: AckTracker,
    outputs: VecDeque<Output>,
    /// The number of the latest `Ready` taken from `raft`.
    last_ready: u64,
    /// The term and vote when that `Ready` was taken.
    term_and_vote: (u64, Option<MemberId>),
    /// Whether the leader has new entries or a new snapshot that it has not yet put into messages.
    has_unsent: bool,
    proposed_bytes: u64,
    is_paused: bool,
    is_irreplaceable: bool,
    /// A state from a checkpoint or a snapshot, which is yet to be output as `Output::Restore`. It is output
    /// before any entry in `committed`.
    restore: Option<(Checkpoint, Bytes)>,
    /// The committed entries that the owner has yet to be given, each with its index.
    committed: VecDeque<(u64, Entry)>,
    /// The index that the owner's state has reached. `applied_term` and `membership` are as of this index.
    applied: u64,
    applied_term: u64,
    membership: Membership,
}

impl Replica {
    /// Begins a new log. The first output is a write that sets any old log aside, and stores the new one. No
    /// message is sent until that write is done.
    pub fn create(now: Instant, stored: StoredLog, seed: u64) -> Self {
        let mut replica = Self::open(now, stored.clone(), seed);
        let write = replica.write_queue.create(stored);
        replica.outputs.push_back(Output::Write(write));
        replica
    }

    /// Continues with a log that is on disk. The first outputs rebuild the state.
    ///
    /// # Panics
    /// If the log was made with the member id 0.
    pub fn open(now: Instant, stored: StoredLog, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let raw_node = RawNode::new(&config(&stored), MemoryLog::new(&stored), &logger)
            .expect("the settings are constant, and a stored log is well formed");
        let (checkpoint, state) = (stored.checkpoint, stored.state);
        Self {
            raw_node,
            write_queue: WriteQueue::new(stored.id, rng.u64(..), stored.hard_state.commit),
            clock: Clock::new(now, rng),
            reads: PendingReads::default(),
            snapshots: Snapshots::new(checkpoint.index, state.len() as u64),
            ack_tracker: AckTracker {
                acked: stored.acked,
                ..AckTracker::default()
            },
            outputs: VecDeque::new(),
            last_ready: 0,
            term_and_vote: (stored.hard_state.term, stored.hard_state.vote),
            has_unsent: false,
            proposed_bytes: 0,
            is_paused: false,
            is_irreplaceable: false,
            committed: VecDeque::new(),
            applied: checkpoint.index,
            applied_term: checkpoint.term,
            membership: checkpoint.membership.clone(),
            restore: (!state.is_empty()).then_some((checkpoint, state)),
        }
    }

    /// Sets how many bytes of entries make a checkpoint due. The default is 16 MiB. If the last checkpoint
    /// was larger than this setting, its size is the threshold instead.
    pub fn set_compaction_bytes(&mut self, bytes: u64) {
        self.snapshots.compaction_bytes = bytes;
    }

    /// Says whether the owner is unable to apply entries. A paused replica outputs no entries, and stands for
    /// no election.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Says whether no other leader could commit either, as when too few voters have a working disk. If so, a
    /// leader whose disk stalls does not step down, and goes on confirming reads.
    pub fn set_irreplaceable(&mut self, is_irreplaceable: bool) {
        self.is_irreplaceable = is_irreplaceable;
    }

    /// Handles a message from another member. One that is malformed, or meant for another member, is dropped.
    pub fn handle_message(&mut self, message: Message) {
        if message.to != self.id() || !message.is_well_formed() {
            return;
        }
        self.merge_acked(&message.acked);
        if self.has_stale_log() || !self.can_accept(&message) {
            return;
        }
        let Message { from, term, .. } = message;
        if self.membership.contains(from) {
            self.clock.record_contact(from);
        }
        let snapshot_id = |serial| SnapshotId {
            leader: from,
            term,
            serial,
        };
        match message.body {
            Body::SnapshotOffer {
                serial,
                checkpoint,
                size_bytes,
            } => self.handle_snapshot_offer(snapshot_id(serial), checkpoint, size_bytes),
            Body::SnapshotFetch { serial, offset } => self.handle_fetch(from, term, serial, offset),
            Body::SnapshotChunk {
                serial,
                offset,
                data,
            } => self.handle_chunk(snapshot_id(serial), offset, &data),
            _ => {
                if let Some(message) = message.to_raft() {
                    self.step(message);
                }
            }
        }
    }

    /// Appends a command to the log. The command may still be lost if this replica stops leading.
    ///
    /// Returns false if this replica does not lead, is transferring its leadership, has too many uncommitted
    /// entries or is too far behind with its checkpoint, or if the command is over [`MAX_COMMAND_BYTES`].
    pub fn propose(&mut self, command: Bytes) -> bool {
        self.append(None, command)
    }

    /// Like [`Self::propose`], with a membership change that takes effect when `command` is applied.
    ///
    /// Also returns false unless [`Self::is_ready_leader`], while [`Self::is_reconfiguring`], and for a
    /// change that does not fit the membership. A leader cannot remove itself: it must transfer its
    /// leadership first.
    pub fn propose_change(&mut self, change: MemberChange, command: Bytes) -> bool {
        let is_added = self.is_ready_leader()
            && !self.is_reconfiguring()
            && self.membership.allows(change)
            && change != MemberChange::Remove(self.id())
            && self.append(Some(change), command);
        if is_added {
            self.raw_node.raft.pending_conf_index = self.last_index();
        }
        is_added
    }

    /// Asks a majority whether this replica still leads, and outputs [`Output::ReadReady`] with `token` if
    /// so. There is no output if the replica does not lead, or stops leading.
    pub fn read_index(&mut self, token: u64) {
        if self.is_leader() {
            self.reads.add(token);
        }
    }

    /// Stands for election without waiting for the timeout. Members that still hear a leader refuse to vote.
    pub fn campaign(&mut self) {
        if self.may_campaign()
            && let Err(error) = self.raw_node.campaign()
        {
            tracing::debug!(%error, "could not stand for election");
        }
    }

    /// Asks the voter `to` to become the leader. Proposals are dropped until that voter leads, or until the
    /// transfer is given up after an election timeout.
    pub fn transfer_leader(&mut self, to: MemberId) {
        if self.is_leader() {
            self.raw_node.transfer_leader(to.0);
        }
    }

    /// This member's id.
    pub fn id(&self) -> MemberId {
        MemberId(self.raw_node.raft.id)
    }

    /// The latest term that this member knows of.
    pub fn term(&self) -> u64 {
        self.raw_node.raft.term
    }

    /// Who leads in [`Self::term`], if that is known.
    pub fn leader(&self) -> Option<MemberId> {
        let leader = self.raw_node.raft.leader_id;
        (leader != raft::INVALID_ID).then_some(MemberId(leader))
    }

    /// Whether this replica leads and has applied an entry of its own term, so that the owner's
    /// state reflects all that earlier leaders committed.
    pub fn is_ready_leader(&self) -> bool {
        self.is_leader() && self.applied_term == self.term()
    }

    /// Whether the log exists on disk.
    pub fn is_durable(&self) -> bool {
        self.write_queue.has_log()
    }

    /// The index of the last entry that the outputs polled so far have applied to the owner's state.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    /// The index of the last entry, committed or not.
    pub fn last_index(&self) -> u64 {
        self.raw_node.raft.raft_log.last_index()
    }

    /// The bytes of all the commands that this replica has added to the log since it was opened.
    pub fn proposed_bytes(&self) -> u64 {
        self.proposed_bytes
    }

    /// The members as of [`Self::applied`]. On a new member, this is empty until the first snapshot is
    /// applied.
    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    /// Whether this leader has a membership change or a leadership transfer under way.
    pub fn is_reconfiguring(&self) -> bool {
        self.raw_node.raft.has_pending_conf() || self.raw_node.raft.lead_transferee.is_some()
    }

    /// The commands after [`Self::applied`], committed or not, each with its index.
    pub fn unapplied(&self) -> Vec<(u64, Bytes)> {
        let log = &self.raw_node.raft.raft_log;
        let stable = (self.applied + 1..log.unstable.offset)
            .filter_map(|index| Some((index, log.store.get(index)?.command.clone())));
        let unstable = log.unstable_entries().iter();
        stable
            .chain(unstable.map(|entry| (entry.index, entry.data.clone())))
            .filter(|(_, command)| !command.is_empty())
            .collect()
    }

    fn is_leader(&self) -> bool {
        self.raw_node.raft.state == StateRole::Leader
    }

    /// Whether this member may stand for election. `raft` panics if a member wins before its whole log is on
    /// disk, or stands before its snapshot is applied.
    fn may_campaign(&self) -> bool {
        let log = &self.raw_node.raft.raft_log;
        self.raw_node.raft.promotable()
            && log.persisted == log.last_index()
            && log.applied + 1 >= log.first_index()
            && !self.is_disk_stalled()
            && !self.is_paused
            && self.may_elect(self.id(), self.last_position())
    }

    /// Whether a well-formed message may be handled now. `raft` does not check that an index in a message
    /// lies within its log, so that is checked here.
    fn can_accept(&self, message: &Message) -> bool {
        match &message.body {
            Body::Heartbeat { commit: index, .. } | Body::AppendAccepted { index } => {
                *index <= self.last_index()
            }
            Body::Append { .. } => !self.write_queue.is_backed_up() && !self.snapshots.is_overrun(),
            Body::RequestVote { last, .. } => self.may_elect(message.from, *last),
            Body::TimeoutNow => self.may_campaign(),
            _ => true,
        }
    }

    fn step(&mut self, message: eraftpb::Message) {
        if let Err(error) = self.raw_node.step(message) {
            tracing::debug!(%error, "dropped a message");
        }
        self.forget_reads_unless_leader();
    }

    fn step_down(&mut self) {
        let term = self.term();
        self.raw_node.raft.become_follower(term, raft::INVALID_ID);
        self.forget_reads_unless_leader();
    }

    fn forget_reads_unless_leader(&mut self) {
        if !self.is_leader() {
            self.reads.drop_unconfirmed();
        }
    }

    /// Appends an entry without `raft`'s own `propose`, which would send each entry in a separate message.
    fn append(&mut self, change: Option<MemberChange>, command: Bytes) -> bool {
        let may_append = self.is_leader()
            && self.raw_node.raft.lead_transferee.is_none()
            && command.len() <= MAX_COMMAND_BYTES
            && !self.snapshots.is_overrun()
            && self.last_index() - self.applied < MAX_UNCOMMITTED_ENTRIES;
        let entry = Entry {
            term: self.term(),
            change,
            command,
        };
        let mut entries = [entry.to_raft(self.last_index() + 1)];
        let is_added = may_append && self.raw_node.raft.append_entry(&mut entries);
        self.has_unsent |= is_added;
        if is_added {
            self.proposed_bytes += entry.command.len() as u64;
        }
        is_added
    }
}

fn config(stored: &StoredLog) -> raft::Config {
    raft::Config {
        id: stored.id.0,
        applied: stored.checkpoint.index,
        heartbeat_tick: 1,
        election_tick: ELECTION_TICKS.start,
        min_election_tick: ELECTION_TICKS.start,
        max_election_tick: ELECTION_TICKS.end,
        pre_vote: true,
        check_quorum: true,
        max_size_per_msg: MAX_APPEND_BYTES,
        max_inflight_msgs: MAX_APPENDS_IN_FLIGHT,
        max_uncommitted_size: MAX_UNCOMMITTED_BYTES,
        ..raft::Config::default()
    }
}
