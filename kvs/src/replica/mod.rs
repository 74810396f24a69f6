//! One member's part in Raft.

mod clock;
mod disk;
mod log;
mod reads;
mod ready;
mod snapshots;
mod witness;

use std::collections::VecDeque;
use std::fmt;
use std::time::Instant;

use bytes::Bytes;
use raft::{RawNode, StateRole, eraftpb};

use self::clock::{Clock, ELECTION_TICKS};
use self::disk::Disk;
use self::log::Log;
use self::reads::Reads;
pub use self::snapshots::Mark;
use self::snapshots::{Snapshots, Source};
pub(crate) use self::witness::Held;
pub use self::witness::Testimony;
use self::witness::Witness;
use crate::entry::Entry;
use crate::message::Body;
use crate::stored::Checkpoint;
use crate::{MAX_COMMAND_BYTES, MemberChange, MemberId, Membership, Message, Stored, Write};

/// A message holds one entry, or as many as fit in this. `raft` counts as little as 6 bytes for
/// an entry that takes 28 as CBOR, and the message must fit a frame even then.
const MAX_APPEND_BYTES: u64 = 128 << 10;
/// The leader waits for a member's answer after this many messages of entries.
const MAX_APPENDS_IN_FLIGHT: usize = 32;
/// Past this many bytes of commands that are not yet applied, proposals are dropped.
const MAX_UNCOMMITTED_BYTES: u64 = 16 << 20;
/// Past this many entries that are not yet applied, proposals are dropped.
const MAX_UNCOMMITTED_ENTRIES: u64 = 1 << 16;

/// What a [`Replica`] asks of its owner.
#[derive(Debug)]
pub enum Output {
    /// Send this, or lose it.
    Send(Message),
    /// Carry this out, retrying until it works, and answer with [`Replica::handle_written`].
    Write(Write),
    /// Replace the state.
    Restore {
        /// The last entry that `state` reflects.
        index: u64,
        /// What was given to [`Replica::checkpoint`], here or at a leader.
        state: Bytes,
    },
    /// Apply a committed command to the state.
    Apply {
        /// Its place in the log. Entries without a command are skipped, so indexes have gaps.
        index: u64,
        /// Never empty.
        command: Bytes,
    },
    /// The state now reflects all that was committed before this [`Replica::read`].
    Readable(u64),
    /// Encode the state as it is now, and give it to [`Replica::checkpoint`] with this mark.
    WantImage(Mark),
    /// The checkpoint at this index is on disk, and the entries before it are not.
    Checkpointed(u64),
    /// A leader has sent this state. Get what it names, and answer with [`Replica::accept_offer`].
    /// It replaces any earlier offer.
    Offered {
        /// The last entry that `state` reflects.
        index: u64,
        /// As in [`Output::Restore`].
        state: Bytes,
    },
}

/// One member's copy of the log. Does no I/O, and replays exactly from its seed and inputs.
pub struct Replica {
    node: RawNode<Log>,
    disk: Disk,
    clock: Clock,
    reads: Reads,
    snapshots: Snapshots,
    witness: Witness,
    outputs: VecDeque<Output>,
    /// The number of the latest `Ready` taken from `raft`, and the term and vote at that time.
    last_ready: u64,
    ballot: (u64, Option<MemberId>),
    /// Whether there is news for the members that has not been put into messages.
    has_unsent: bool,
    proposed_bytes: u64,
    is_paused: bool,
    is_irreplaceable: bool,
    /// What the owner has yet to be given: a state, then entries.
    restore: Option<(Checkpoint, Bytes)>,
    committed: VecDeque<(u64, Entry)>,
    /// What the owner has been given.
    applied: u64,
    applied_term: u64,
    membership: Membership,
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica")
            .field("id", &self.id())
            .field("term", &self.term())
            .field("leader", &self.leader())
            .field("applied", &self.applied)
            .field("last_index", &self.last_index())
            .field("membership", &self.membership)
            .finish_non_exhaustive()
    }
}

impl Replica {
    /// Begins a new log. The first output is a write that sets any old log aside, and nothing is
    /// sent until that is done.
    pub fn create(now: Instant, stored: Stored, seed: u64) -> Self {
        let mut replica = Self::open(now, stored.clone(), seed);
        let write = replica.disk.create(stored);
        replica.outputs.push_back(Output::Write(write));
        replica
    }

    /// Carries on with a log that is on disk. The first outputs rebuild the state.
    ///
    /// # Panics
    /// If the log was made with the member id 0.
    pub fn open(now: Instant, stored: Stored, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let node = RawNode::new(&config(&stored), Log::new(&stored), &logger)
            .expect("the settings are constant, and a Stored is well formed");
        let (checkpoint, state) = (stored.checkpoint, stored.state);
        Self {
            node,
            disk: Disk::new(stored.id, rng.u64(..), stored.hard.commit),
            clock: Clock::new(now, rng),
            reads: Reads::default(),
            snapshots: Snapshots::new(checkpoint.index, state.len() as u64),
            witness: Witness::new(stored.held),
            outputs: VecDeque::new(),
            last_ready: 0,
            ballot: (stored.hard.term, stored.hard.vote),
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

    /// Sets how many bytes of entries make a checkpoint due, in place of 16 MiB. It is never due
    /// before they outweigh the last one.
    pub fn set_compaction_bytes(&mut self, bytes: u64) {
        self.snapshots.compaction_bytes = bytes;
    }

    /// While the owner is not ready for entries, this member gives none and stands for no election.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Says that no other voter could commit anything either, so that a leader whose disk stalls
    /// should stay, and go on confirming reads.
    pub fn set_irreplaceable(&mut self, is_irreplaceable: bool) {
        self.is_irreplaceable = is_irreplaceable;
    }

    /// Takes a message. One that is malformed, or meant for another member, is dropped.
    pub fn handle_message(&mut self, _now: Instant, message: Message) {
        if message.to != self.id() || !message.is_well_formed() {
            return;
        }
        self.learn(&message.held);
        if self.is_old_copy() || !self.can_take(&message) {
            return;
        }
        let Message { from, term, .. } = message;
        if self.membership.contains(from) {
            self.clock.heard(from);
        }
        let source = |serial| Source {
            leader: from,
            term,
            serial,
        };
        match message.body {
            Body::Offer {
                serial,
                checkpoint,
                size_bytes,
            } => self.handle_offer(source(serial), checkpoint, size_bytes),
            Body::Fetch { serial, offset } => self.handle_fetch(from, term, serial, offset),
            Body::Chunk {
                serial,
                offset,
                data,
            } => self.handle_chunk(source(serial), offset, &data),
            _ => {
                if let Some(message) = message.to_raft() {
                    self.step(message);
                }
            }
        }
    }

    /// Adds a command to the log, though it may yet be lost with the lead.
    ///
    /// Gives false if this replica does not lead, is handing over or has too much uncommitted or
    /// waiting for a checkpoint, or if the command is over [`MAX_COMMAND_BYTES`].
    pub fn propose(&mut self, command: Bytes) -> bool {
        self.append(None, command)
    }

    /// Like [`Self::propose`], with a change of members that takes effect as `command` is applied.
    ///
    /// Also gives false while [`Self::is_changing`], and for a change that does not fit the
    /// membership or would remove this replica: a leader hands over first.
    pub fn propose_change(&mut self, change: MemberChange, command: Bytes) -> bool {
        let is_added = self.is_leading()
            && !self.is_changing()
            && self.membership.allows(change)
            && change != MemberChange::Remove(self.id())
            && self.append(Some(change), command);
        if is_added {
            self.node.raft.pending_conf_index = self.last_index();
        }
        is_added
    }

    /// Asks a majority whether this replica still leads, and gives [`Output::Readable`] if so.
    /// Nothing comes if it does not lead, or stops leading.
    pub fn read(&mut self, token: u64) {
        if self.is_leader() {
            self.reads.add(token);
        }
    }

    /// Stands for election without waiting for the timeout. Members that hear a leader refuse.
    pub fn campaign(&mut self) {
        if self.may_campaign()
            && let Err(error) = self.node.campaign()
        {
            tracing::debug!(%error, "could not stand for election");
        }
    }

    /// Asks the voter `to` to take the lead. Proposals are dropped until it has, or until the
    /// attempt is given up after an election timeout.
    pub fn hand_over(&mut self, to: MemberId) {
        if self.is_leader() {
            self.node.transfer_leader(to.0);
        }
    }

    /// This member.
    pub fn id(&self) -> MemberId {
        MemberId(self.node.raft.id)
    }

    /// The latest term that this member knows of.
    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    /// Who leads in [`Self::term`], if that is known.
    pub fn leader(&self) -> Option<MemberId> {
        let leader = self.node.raft.leader_id;
        (leader != raft::INVALID_ID).then_some(MemberId(leader))
    }

    /// Whether this replica leads and has applied an entry of its own term, so that the owner's
    /// state reflects all that earlier leaders committed.
    pub fn is_leading(&self) -> bool {
        self.is_leader() && self.applied_term == self.term()
    }

    /// Whether the log exists on disk.
    pub fn is_durable(&self) -> bool {
        self.disk.has_log()
    }

    /// The index that the outputs polled so far have brought the state to.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    /// The index of the last entry, committed or not.
    pub fn last_index(&self) -> u64 {
        self.node.raft.raft_log.last_index()
    }

    /// The bytes of all the commands that this replica has added to the log since it was opened.
    pub fn proposed_bytes(&self) -> u64 {
        self.proposed_bytes
    }

    /// The members as of [`Self::applied`]. There are none before a joiner has its snapshot.
    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    /// Whether this leader has a change of members or a hand-over under way.
    pub fn is_changing(&self) -> bool {
        self.node.raft.has_pending_conf() || self.node.raft.lead_transferee.is_some()
    }

    /// The commands after [`Self::applied`], committed or not, each with its index.
    pub fn unapplied(&self) -> Vec<(u64, Bytes)> {
        let log = &self.node.raft.raft_log;
        let stable = (self.applied + 1..log.unstable.offset)
            .filter_map(|index| Some((index, log.store.get(index)?.command.clone())));
        let unstable = log.unstable_entries().iter();
        stable
            .chain(unstable.map(|entry| (entry.index, entry.data.clone())))
            .filter(|(_, command)| !command.is_empty())
            .collect()
    }

    fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    /// `raft` panics if a member wins before its whole log is on disk, or stands before its
    /// snapshot is applied.
    fn may_campaign(&self) -> bool {
        let log = &self.node.raft.raft_log;
        self.node.raft.promotable()
            && log.persisted == log.last_index()
            && log.applied + 1 >= log.first_index()
            && !self.is_disk_stalled()
            && !self.is_paused
            && self.may_elect(self.id(), self.end())
    }

    /// `raft` takes it on trust that an index which it is told of lies within its log.
    fn can_take(&self, message: &Message) -> bool {
        match &message.body {
            Body::Heartbeat { commit: index, .. } | Body::Appended { index } => {
                *index <= self.last_index()
            }
            Body::Append { .. } => !self.disk.is_backed_up() && !self.snapshots.is_overrun(),
            Body::AskVote { last, .. } => self.may_elect(message.from, *last),
            Body::TakeOver => self.may_campaign(),
            _ => true,
        }
    }

    fn step(&mut self, message: eraftpb::Message) {
        if let Err(error) = self.node.step(message) {
            tracing::debug!(%error, "dropped a message");
        }
        self.forget_reads_unless_leader();
    }

    fn step_down(&mut self) {
        let term = self.term();
        self.node.raft.become_follower(term, raft::INVALID_ID);
        self.forget_reads_unless_leader();
    }

    fn forget_reads_unless_leader(&mut self) {
        if !self.is_leader() {
            self.reads.drop_unconfirmed();
        }
    }

    /// Goes around raft's own `propose`, which would send each entry in a message of its own.
    fn append(&mut self, change: Option<MemberChange>, command: Bytes) -> bool {
        let may_append = self.is_leader()
            && self.node.raft.lead_transferee.is_none()
            && command.len() <= MAX_COMMAND_BYTES
            && !self.snapshots.is_overrun()
            && self.last_index() - self.applied < MAX_UNCOMMITTED_ENTRIES;
        let entry = Entry {
            term: self.term(),
            change,
            command,
        };
        let mut entries = [entry.to_raft(self.last_index() + 1)];
        let is_added = may_append && self.node.raft.append_entry(&mut entries);
        self.has_unsent |= is_added;
        self.proposed_bytes += if is_added {
            entry.command.len() as u64
        } else {
            0
        };
        is_added
    }
}

fn config(stored: &Stored) -> raft::Config {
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
