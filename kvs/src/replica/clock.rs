//! What a replica does on each tick: elections, heartbeats, and watching members and its disk.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use raft::ProgressState;

use super::Replica;
use crate::MemberId;

const TICK: Duration = Duration::from_millis(100);
/// A voter that hears no leader for a number of ticks in this range stands for election.
pub(super) const ELECTION_TICKS: Range<usize> = 7..12;
/// A leader hands over when a write has taken this long.
const STALL_TICKS: u32 = 20;
/// It steps down if nobody has taken over by this time.
const STEP_DOWN_TICKS: u32 = 25;
/// A member is caught up if it spoke within this time, and has what the leader had before it.
const RECENT_TICKS: usize = 5;
/// A commit index, or news of what members have held, that no other write carried to disk gets its
/// own after this long.
const COMMIT_WRITE_TICKS: u32 = 3;

pub(super) struct Clock {
    next_tick: Instant,
    rng: fastrand::Rng,
    election_ticks: usize,
    /// Ticks since each member spoke, for those that did so recently.
    silences: BTreeMap<MemberId, usize>,
    /// The last index at each recent tick, oldest first.
    log_ends: VecDeque<u64>,
    unwritten_commit_ticks: u32,
}

impl Clock {
    pub fn new(now: Instant, rng: fastrand::Rng) -> Self {
        Self {
            next_tick: now + TICK,
            rng,
            election_ticks: ELECTION_TICKS.start,
            silences: BTreeMap::new(),
            log_ends: VecDeque::new(),
            unwritten_commit_ticks: 0,
        }
    }

    pub fn heard(&mut self, member: MemberId) {
        self.silences.insert(member, 0);
    }

    fn age(&mut self, last_index: u64) {
        self.silences.retain(|_, ticks| {
            *ticks += 1;
            *ticks <= RECENT_TICKS
        });
        if self.log_ends.len() == RECENT_TICKS {
            self.log_ends.pop_front();
        }
        self.log_ends.push_back(last_index);
    }
}

impl Replica {
    /// When [`Self::handle_timeout`] is next due. A leader with no other member needs no clock.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let is_alone = self.is_leader() && self.membership.len() == 1;
        (!is_alone || self.snapshots.holds_bytes()).then_some(self.clock.next_tick)
    }

    /// Ticks once if a tick is due. Ticks that were missed are not made up for: a process that
    /// was paused has learnt nothing about the others.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_none_or(|due| now < due) {
            return;
        }
        self.clock.next_tick = now + TICK;
        self.clock.age(self.node.raft.raft_log.last_index());
        self.disk.tick();
        self.tick_raft();
        self.leave_office_if_stalled();
        self.forget_former_members();
        self.write_late_commit();
        self.tick_snapshots();
    }

    /// Whether this replica leads, and `member` is in touch and has nearly the whole log.
    pub fn is_caught_up(&self, member: MemberId) -> bool {
        let progress = self.node.raft.prs().get(member.0);
        let Some(progress) = progress.filter(|_| self.is_leader()) else {
            return false;
        };
        let recent_end = self.clock.log_ends.front().copied();
        member == self.id()
            || (progress.state != ProgressState::Snapshot
                && self.clock.silences.contains_key(&member)
                && progress.matched >= recent_end.unwrap_or(u64::MAX).min(self.last_index()))
    }

    fn tick_raft(&mut self) {
        if !self.is_leader() && !self.may_campaign() {
            // Time must still pass, or this member would refuse votes for a dead leader's sake.
            self.node.raft.election_elapsed += 1;
            return;
        }
        // `raft` draws its timeout from a global source, which would not replay.
        let (clock, raft) = (&mut self.clock, &mut self.node.raft);
        if raft.election_elapsed == 0 {
            clock.election_ticks = clock.rng.usize(ELECTION_TICKS);
        }
        raft.set_randomized_election_timeout(clock.election_ticks);
        self.node.tick();
        self.forget_reads_unless_leader();
    }

    fn leave_office_if_stalled(&mut self) {
        let waited_ticks = self.disk.waited_ticks();
        let is_needed = self.is_irreplaceable || self.membership.voters.len() == 1;
        if !self.is_leader() || waited_ticks < STALL_TICKS || is_needed {
            return;
        }
        let others = self.membership.voters.iter().filter(|&&v| v != self.id());
        let heir = others.copied().find(|&voter| self.is_caught_up(voter));
        match heir {
            Some(heir) if waited_ticks < STEP_DOWN_TICKS => self.hand_over(heir),
            _ => {
                tracing::warn!("giving up the lead of the council, as the disk here has stalled");
                self.step_down();
            }
        }
    }

    pub(super) fn is_disk_stalled(&self) -> bool {
        self.disk.waited_ticks() >= STALL_TICKS
    }

    fn write_late_commit(&mut self) {
        let is_late =
            self.disk.is_idle() && (self.disk.commit() < self.applied || self.witness.is_unwritten);
        let ticks = &mut self.clock.unwritten_commit_ticks;
        *ticks = if is_late { *ticks + 1 } else { 0 };
        if *ticks >= COMMIT_WRITE_TICKS {
            self.disk.queued();
        }
    }
}
