//! The `sched` service: when its owner runs the scheduler.

use std::time::{Duration, Instant};

use banyan_api::message::Change;
use banyan_overlay::Rank;
use banyan_sched::{Placement, schedule};

use crate::protocol::Scope;
use crate::state::{Command, Service, State};

/// A proposal that has not come back through the log in this time may have been lost.
const PROPOSAL_TIMEOUT: Duration = Duration::from_millis(500);

/// Makes one proposal at a time, each from a state that has the one before.
#[derive(Default)]
pub struct Scheduler {
    scope: Scope,
    has_news: bool,
    proposed_at: Option<Instant>,
}

impl Scheduler {
    pub fn set_scope(&mut self, scope: &Scope) {
        if self.scope != *scope {
            (self.scope, self.has_news) = (scope.clone(), true);
        }
    }

    pub fn handle_applied(&mut self, command: &Command) {
        match command {
            Command::Start { .. } => self.handle_restored(),
            Command::Output { .. }
            | Command::Change {
                change: Change::Store(_),
                ..
            } => {}
            _ => self.has_news = true,
        }
    }

    /// The state may have the last proposal in it.
    pub fn handle_restored(&mut self) {
        (self.has_news, self.proposed_at) = (true, None);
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
        let placements = schedule(
            &state.jobs,
            &mut state.resources(&self.scope.nodes),
            &self.scope.held,
        );
        self.proposed_at = (!placements.is_empty()).then_some(now);
        self.proposed_at.map(|_| (ownership.epoch, placements))
    }
}
