//! The `sched` service: when its owner runs the scheduler.

use std::time::{Duration, Instant};

use banyan_overlay::{Rank, RankSet};
use banyan_sched::{Placement, schedule};

use crate::state::{Service, State};

/// A proposal that has not come back through the log in this time may have been lost.
const PROPOSAL_TIMEOUT: Duration = Duration::from_millis(500);

/// Makes one proposal at a time, each from a state that has the one before.
#[derive(Default)]
pub struct Scheduler {
    usable: RankSet,
    has_news: bool,
    proposed_at: Option<Instant>,
}

impl Scheduler {
    pub fn set_usable(&mut self, usable: &RankSet) {
        if self.usable != *usable {
            (self.usable, self.has_news) = (usable.clone(), true);
        }
    }

    pub fn handle_applied(&mut self, has_proposal: bool) {
        self.has_news = true;
        self.proposed_at.take_if(|_| has_proposal);
    }

    pub fn handle_beat(&mut self, now: Instant) {
        self.has_news |= self
            .proposed_at
            .take_if(|at| now >= *at + PROPOSAL_TIMEOUT)
            .is_some();
    }

    /// What to propose, and in which epoch, if `rank` owns the service.
    pub fn plan(
        &mut self,
        now: Instant,
        state: &State,
        rank: Rank,
    ) -> Option<(u64, Vec<Placement>)> {
        let ownership = state
            .council
            .owner(Service::Sched)
            .filter(|ownership| ownership.owner == rank)?;
        if self.proposed_at.is_some()
            || !std::mem::take(&mut self.has_news)
            || state.jobs.pending().next().is_none()
        {
            return None;
        }
        let placements = schedule(&state.jobs, &mut state.resources(&self.usable));
        self.proposed_at = (!placements.is_empty()).then_some(now);
        self.proposed_at.map(|_| (ownership.epoch, placements))
    }
}
