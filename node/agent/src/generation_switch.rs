//! Decides whether this agent joins a newer generation: a council that `banyan recover` made from a copy of
//! this instance's log.
//!
//! That copy may have been the last surviving replica, or an old backup on a test host. So an agent switches
//! only when its own council is silent, and the recovered log *covers* every replica that the agent can
//! reach: none has entries that the recovered log lacks. Otherwise the two sides refuse each other until an
//! administrator abandons one.

use std::time::Instant;

use banyan_overlay::{ConflictingAgent, Contact, Generation, RecoverySource};
use banyan_raft::{LogPosition, LogSummary, MemberId, Replica};
use tracing::warn;

use crate::io::NodeMeta;
use crate::sending::Overlay;

/// Before an agent switches, it spends this many ticks asking its own voters for a sign of life.
const ASK_VOTERS_TICKS: u32 = 3;
/// A recovery that was not made at a known voter's address may be a test on a copy of that voter's disk. To
/// join the council from such a recovery, an agent must have had no leader for this many ticks. That is less
/// than a job's shortest default grace.
const LEADERLESS_TICKS: u32 = 20;
/// A replica that has a leader dials the agents of other generations this often, so that `doctor` can
/// report them.
const DIAL_EVERY_TICKS: u32 = 5;

/// The evidence for and against a switch. It counts ticks rather than time, because an agent learns nothing
/// while it is paused.
#[derive(Default)]
pub struct GenerationSwitch {
    /// The latest recovered generation that is in reach.
    new_generation: Option<NewGeneration>,
    /// Ticks since this agent last had a sign that its own council is alive.
    silent_ticks: u32,
    ticks: u32,
}

struct NewGeneration {
    generation: Generation,
    /// The replica from which the generation was recovered, if that is known.
    source: Option<RecoverySource>,
    /// Ticks since this agent first met the generation.
    ticks: u32,
    /// Whether another replica has shown a log that this generation does not cover.
    would_lose_entries: bool,
}

impl NewGeneration {
    /// Whether it is safe to set aside the log of `member`, which is of `generation` and ends at `end`. That
    /// is safe if the log is empty, or ends no later than the log that was recovered. The recovered member
    /// itself is an exception: if it still has its log, then the recovery was made on a copy.
    fn covers_log(&self, generation: Generation, member: MemberId, end: LogPosition) -> bool {
        let covers = |source: RecoverySource| {
            let RecoverySource { term, index, .. } = source;
            source.generation == generation
                && source.member != member.0
                && end <= LogPosition { index, term }
        };
        end.index == 0 || self.source.is_some_and(covers)
    }

    /// An agent without a replica has nothing to lose.
    fn covers_replica(&self, generation: Generation, replica: Option<&Replica>) -> bool {
        replica.is_none_or(|own| self.covers_log(generation, own.id(), own.last_position()))
    }
}

/// A decision to join a recovered generation.
pub struct Switch {
    pub generation: Generation,
    pub source: Option<RecoverySource>,
    /// This agent's own generation, if an administrator has given it up.
    pub abandoned: Option<Generation>,
}

impl GenerationSwitch {
    /// Handles a greeting from an agent of another generation. Every switch that no administrator has asked
    /// for is decided here, just after a greeting. So the agent never leaves for a council that has since
    /// disappeared.
    pub fn handle_conflict(
        &mut self,
        agent: &ConflictingAgent,
        meta: &NodeMeta,
        replica: Option<&Replica>,
        is_attached: bool,
    ) -> Option<Switch> {
        let (own, theirs) = (meta.generation, &agent.greeting);
        if theirs.generation <= own {
            return None;
        }
        self.new_generation
            .take_if(|known| known.generation < theirs.generation);
        let new_generation = self.new_generation.get_or_insert(NewGeneration {
            generation: theirs.generation,
            source: None,
            ticks: 0,
            would_lose_entries: false,
        });
        if new_generation.generation != theirs.generation {
            return None;
        }
        new_generation.source = new_generation.source.or(theirs.recovery_source);
        let is_voter = |source: Contact| {
            let mut voters = meta.council.iter();
            voters.any(|voter| (voter.peer, voter.address) == (source.peer, source.address))
        };
        let min_silent_ticks = match new_generation.source {
            Some(source) if is_voter(source.agent) => ASK_VOTERS_TICKS,
            _ => LEADERLESS_TICKS,
        };
        let is_due =
            new_generation.ticks > ASK_VOTERS_TICKS && self.silent_ticks > min_silent_ticks;
        if theirs.abandoned == Some(own) {
            warn!("an administrator has given this council up; joining the recovered one");
            self.decide(Some(own))
        } else if is_due && !is_attached && new_generation.covers_replica(own, replica) {
            warn!("the instance has been recovered; joining it again");
            self.decide(None)
        } else {
            None
        }
    }

    /// Another replica of the generation `own` has reported where its log ends.
    pub fn handle_log_summary(&mut self, own: Generation, summary: &LogSummary) {
        if let Some(new_generation) = &mut self.new_generation
            && !new_generation.covers_log(own, summary.member, summary.last_position)
        {
            new_generation.would_lose_entries = true;
            self.silent_ticks = 0;
        }
    }

    pub fn handle_leader_answer(&mut self) {
        self.silent_ticks = 0;
    }

    pub fn handle_tick(&mut self, now: Instant, overlay: &mut Overlay, has_replica: bool) {
        let is_attached = overlay.is_attached();
        self.ticks = self.ticks.wrapping_add(1);
        self.silent_ticks = match is_attached {
            true => 0,
            false => self.silent_ticks.saturating_add(1),
        };
        if !is_attached || (has_replica && self.ticks.is_multiple_of(DIAL_EVERY_TICKS)) {
            overlay.redial_conflicting_agents(now);
        }
        self.new_generation.take_if(|known| {
            let mut agents = overlay.conflicting_agents();
            agents.all(|agent| agent.greeting.generation != known.generation)
        });
        if let Some(new_generation) = &mut self.new_generation {
            new_generation.ticks = new_generation.ticks.saturating_add(1);
        }
    }

    pub fn has_new_generation(&self) -> bool {
        self.new_generation.is_some()
    }

    /// Whether a new generation is in reach, and nothing so far keeps this replica from joining it. An
    /// election would then only append entries that prevent the switch.
    pub fn is_expected(&self, own: Generation, replica: &Replica) -> bool {
        self.new_generation
            .as_ref()
            .is_some_and(|new| !new.would_lose_entries && new.covers_replica(own, Some(replica)))
    }

    /// Decides to join the new generation, if this agent can reach one.
    pub fn decide(&mut self, abandoned: Option<Generation>) -> Option<Switch> {
        self.new_generation.take().map(|new| Switch {
            generation: new.generation,
            source: new.source,
            abandoned,
        })
    }
}
