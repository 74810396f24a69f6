//! What a replica does on each Raft tick: elections, heartbeats, and watching the members and its own disk. A
//! tick in this crate is always the Raft tick of 100 ms, not the agent's tick of one second.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use raft::ProgressState;

use super::Replica;
use crate::MemberId;

const RAFT_TICK: Duration = Duration::from_millis(100);
/// A voter that hears no leader for a number of ticks in this range stands for election.
pub(super) const ELECTION_TICKS: Range<usize> = 7..12;
/// A leader transfers its leadership once a write to its disk has taken this many ticks.
const STALL_TICKS: u32 = 20;
/// The leader steps down once a write to its disk has taken this many ticks. If no voter is caught up to take
/// over, it steps down earlier, at `STALL_TICKS`.
const STEP_DOWN_TICKS: u32 = 25;
/// A member is caught up if it was heard within this many ticks, and has every entry that the leader had
/// this many ticks ago.
const RECENT_TICKS: usize = 5;
/// A new commit index or record of acknowledgements gets a write of its own after this many ticks, if no
/// other write has stored it by then.
const COMMIT_WRITE_TICKS: u32 = 3;

/// The time of the next Raft tick, and the timers that count ticks.
pub(super) struct Clock {
    next_tick: Instant,
    rng: fastrand::Rng,
    /// The current election timeout, drawn from [`ELECTION_TICKS`].
    election_ticks: usize,
    /// Ticks since each member was last heard. A member leaves this map after [`RECENT_TICKS`].
    silent_ticks: BTreeMap<MemberId, usize>,
    /// The last index at each recent tick, oldest first.
    recent_last_indexes: VecDeque<u64>,
    /// For how many ticks the commit index or the acknowledgements have been waiting for a write.
    unwritten_commit_ticks: u32,
}

impl Clock {
    pub fn new(now: Instant, rng: fastrand::Rng) -> Self {
        Self {
            next_tick: now + RAFT_TICK,
            rng,
            election_ticks: ELECTION_TICKS.start,
            silent_ticks: BTreeMap::new(),
            recent_last_indexes: VecDeque::new(),
            unwritten_commit_ticks: 0,
        }
    }

    pub fn record_contact(&mut self, member: MemberId) {
        self.silent_ticks.insert(member, 0);
    }

    fn advance(&mut self, last_index: u64) {
        self.silent_ticks.retain(|_, ticks| {
            *ticks += 1;
            *ticks <= RECENT_TICKS
        });
        if self.recent_last_indexes.len() == RECENT_TICKS {
            self.recent_last_indexes.pop_front();
        }
        self.recent_last_indexes.push_back(last_index);
    }
}

impl Replica {
    /// When [`Self::handle_timeout`] is next due. A leader with no other member needs no clock.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let is_alone = self.is_leader() && self.membership.len() == 1;
        (!is_alone || self.snapshots.has_transfers()).then_some(self.clock.next_tick)
    }

    /// Runs one Raft tick if one is due. Missed ticks are skipped, because a process that was paused has
    /// learnt nothing about the other members.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_none_or(|due| now < due) {
            return;
        }
        self.clock.next_tick = now + RAFT_TICK;
        self.clock.advance(self.last_index());
        self.write_queue.raft_tick();
        self.tick_raft();
        self.step_down_if_stalled();
        self.forget_former_members();
        self.write_late_commit();
        self.tick_snapshots();
    }

    /// Whether this replica leads, and `member` was heard recently and has nearly the whole log.
    pub fn is_caught_up(&self, member: MemberId) -> bool {
        let progress = self.raw_node.raft.prs().get(member.0);
        let Some(progress) = progress.filter(|_| self.is_leader()) else {
            return false;
        };
        let recent_last_index = self.clock.recent_last_indexes.front().copied();
        member == self.id()
            || (progress.state != ProgressState::Snapshot
                && self.clock.silent_ticks.contains_key(&member)
                && progress.matched >= recent_last_index.unwrap_or(u64::MAX).min(self.last_index()))
    }

    /// Another voter that [is caught up](Self::is_caught_up), and so could take over the lead at once.
    pub fn caught_up_voter(&self) -> Option<MemberId> {
        let mut voters = self.membership.voters.iter().copied();
        voters.find(|&voter| voter != self.id() && self.is_caught_up(voter))
    }

    fn tick_raft(&mut self) {
        if !self.is_leader() && !self.may_campaign() {
            // The election timer must still run. Otherwise this member would believe for ever that a dead
            // leader is alive, and would refuse its vote to every candidate.
            self.raw_node.raft.election_elapsed += 1;
            return;
        }
        // `raft` draws its timeout from a global random source, which the simulator could not replay.
        let (clock, raft) = (&mut self.clock, &mut self.raw_node.raft);
        if raft.election_elapsed == 0 {
            clock.election_ticks = clock.rng.usize(ELECTION_TICKS);
        }
        raft.set_randomized_election_timeout(clock.election_ticks);
        self.raw_node.tick();
        self.forget_reads_unless_leader();
    }

    fn step_down_if_stalled(&mut self) {
        let waited_ticks = self.write_queue.waited_ticks();
        let is_needed = self.is_irreplaceable || self.membership.voters.len() == 1;
        if !self.is_leader() || waited_ticks < STALL_TICKS || is_needed {
            return;
        }
        match self.caught_up_voter() {
            Some(transferee) if waited_ticks < STEP_DOWN_TICKS => self.transfer_leader(transferee),
            _ => {
                tracing::warn!("giving up the lead of the council, as the disk here has stalled");
                self.step_down();
            }
        }
    }

    pub(super) fn is_disk_stalled(&self) -> bool {
        self.write_queue.waited_ticks() >= STALL_TICKS
    }

    /// Queues a write for the commit index and the acknowledgements, after [`COMMIT_WRITE_TICKS`].
    fn write_late_commit(&mut self) {
        let is_late = self.write_queue.is_idle()
            && (self.write_queue.commit() < self.applied || self.ack_tracker.is_unwritten);
        let ticks = &mut self.clock.unwritten_commit_ticks;
        *ticks = if is_late { *ticks + 1 } else { 0 };
        if *ticks >= COMMIT_WRITE_TICKS {
            self.write_queue.queued();
        }
    }
}
