//! The parts that an agent has only while it holds a replica of the log.

use std::time::{Duration, Instant};

use banyan_overlay::Contact;
use banyan_raft::{MemberId, Replica, StoredLog};
use banyan_sched::Stamp;
use banyan_state::State;

use crate::address_book::{AddressBook, contact_of};
use crate::cron::CronScheduler;
use crate::io::Now;
use crate::leader::Leader;
use crate::scheduler::Scheduler;
use crate::stale_log_check::StaleLogCheck;
use crate::store::SnapshotSync;

/// Everything that an agent has only while it holds a replica of the log.
pub struct LocalReplica {
    pub replica: Replica,
    pub state: State,
    pub scheduler: Scheduler,
    pub cron: CronScheduler,
    pub snapshot_sync: SnapshotSync,
    /// Present from a restart until a leader is known.
    pub stale_log_check: Option<StaleLogCheck>,
    /// Present while this replica leads.
    pub leader: Option<Leader>,
    /// When this replica last began or ceased to lead.
    pub role_changed_at: Instant,
    /// The instance's uptime at a known instant. If this agent becomes the leader, it measures the uptime
    /// from this base.
    uptime_base: (Duration, Instant),
    /// The leader as of the last check, to detect a change.
    pub last_leader_id: Option<MemberId>,
    /// When the last Raft message arrived.
    pub last_heard: Instant,
    /// When a leader last asked this replica to take over.
    pub hand_over_requested_at: Option<Instant>,
}

impl LocalReplica {
    pub fn new(now: Instant, replica: Replica) -> Self {
        Self {
            replica,
            state: State::default(),
            scheduler: Scheduler::default(),
            cron: CronScheduler::default(),
            snapshot_sync: SnapshotSync::default(),
            stale_log_check: None,
            hand_over_requested_at: None,
            leader: None,
            role_changed_at: now,
            uptime_base: (Duration::ZERO, now),
            last_leader_id: None,
            last_heard: now,
        }
    }

    /// For a replica that was found on disk at the start, and so may be an old copy.
    pub fn reopen(now: Instant, stored: StoredLog, rng_seed: u64) -> Self {
        Self {
            stale_log_check: Some(StaleLogCheck::new(now)),
            ..Self::new(now, Replica::open(now, stored, rng_seed))
        }
    }

    /// A leader without a node id is not yet the root of the tree, and its timers do not run.
    pub fn poll_timeout(&self, is_root: bool) -> Option<Instant> {
        let leader = self.leader.as_ref().filter(|_| is_root);
        let own = [self.replica.poll_timeout(), self.scheduler.poll_timeout()];
        let deadlines = own.into_iter().flatten();
        deadlines.chain(leader.and_then(Leader::poll_timeout)).min()
    }

    pub fn leader_term(&self) -> Option<u64> {
        self.leader.as_ref().map(Leader::term)
    }

    pub fn leader_contact(&self, addresses: &AddressBook) -> Option<Contact> {
        contact_of(self.replica.leader()?, &self.state, addresses)
    }

    pub fn stamp(&self, now: Now) -> Stamp {
        Stamp {
            wall: now.wall,
            uptime: self.uptime_base.0 + (now.instant - self.uptime_base.1),
        }
    }

    /// Moves the uptime forward to that of the last applied entry, so that it never runs backwards.
    pub fn catch_up_clock(&mut self, now: Now) {
        let uptime = self.stamp(now).uptime.max(self.state.stamp().uptime);
        self.uptime_base = (uptime, now.instant);
    }
}
