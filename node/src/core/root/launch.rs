//! Calling the roll of a job's nodes before its start is committed.
//!
//! A node that has just died looks up for a few seconds, and a job that was given to it would wait
//! out the grace for nothing. One round trip narrows those seconds to the length of a commit.

use std::time::{Duration, Instant};

use banyan_overlay::{Rank, RankSet};
use banyan_sched::Placement;

use super::Context;
use super::presence::Presence;
use crate::core::post::Post;
use crate::protocol::{ToAgent, rank_of};
use crate::state::Command;

const CALL_EVERY: Duration = Duration::from_millis(250);
/// A node that answers none of these calls gets no job until it has reported again.
const CALLS: u32 = 4;

/// One proposal of the scheduler, on its way to the log.
pub struct Launch {
    epoch: u64,
    placements: Vec<Placement>,
    silent: RankSet,
    calls: u32,
    call_at: Instant,
}

fn ranks(placement: &Placement) -> impl Iterator<Item = Rank> {
    placement.layout.nodes().map(rank_of)
}

impl Launch {
    pub fn new(now: Instant, epoch: u64, placements: Vec<Placement>) -> Self {
        let silent = placements.iter().flat_map(ranks).collect();
        Self {
            epoch,
            placements,
            silent,
            calls: 0,
            call_at: now,
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        self.call_at
    }

    pub fn handle_present(&mut self, ranks: &RankSet) {
        self.silent -= ranks;
    }

    /// Gives itself back while it waits.
    pub fn settle(mut self, cx: &mut Context, presence: &mut Presence) -> Option<Self> {
        if !self.silent.is_empty() && cx.now < self.call_at {
            return Some(self);
        }
        if !self.silent.is_empty() && self.calls < CALLS {
            (self.calls, self.call_at) = (self.calls + 1, cx.now + CALL_EVERY);
            cx.overlay
                .tell_agents(self.silent.clone(), ToAgent::RollCall);
            return Some(self);
        }
        self.silent
            .iter()
            .for_each(|rank| presence.recheck(cx, rank));
        // No job overtakes one that must be placed again. Even with none left the entry is made,
        // as it tells the scheduler to go on.
        let has_answered =
            |placement: &Placement| !ranks(placement).any(|rank| self.silent.contains(rank));
        let placements = self
            .placements
            .into_iter()
            .take_while(has_answered)
            .collect();
        cx.propose(Command::Start {
            epoch: self.epoch,
            placements,
        });
        None
    }
}
