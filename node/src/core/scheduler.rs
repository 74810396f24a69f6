//! The `sched` service: when its owner runs the scheduler.

use std::time::{Duration, Instant};

use banyan_api::message::Change;
use banyan_overlay::Rank;
use banyan_sched::{ClusterVersion, Paces, Placement, Planner, Situation, Trouble};

use crate::protocol::{Scope, node_of};
use crate::state::{Command, Ending, Service, State, Step};

/// A proposal that has not come back through the log in this time may have been lost.
const PROPOSAL_TIMEOUT: Duration = Duration::from_millis(500);
/// After a costly look at the whole queue, the agent does other things for so many times as long.
const REST_FACTOR: u32 = 3;
/// A shorter rest is not worth a timer.
const LEAST_REST: Duration = Duration::from_millis(2);

/// The end of the rest after work of this cost.
pub fn rested(now: Instant, cost: Duration) -> Option<Instant> {
    Some(cost * REST_FACTOR)
        .filter(|&rest| rest >= LEAST_REST)
        .map(|rest| now + cost + rest)
}

/// Makes one proposal at a time, each from a state that has the one before.
#[derive(Default)]
pub struct Scheduler {
    planner: Planner,
    paces: Paces,
    scope: Scope,
    has_news: bool,
    proposed_at: Option<Instant>,
    rests_until: Option<Instant>,
}

impl Scheduler {
    pub fn set_scope(&mut self, scope: &Scope) {
        if self.scope != *scope {
            self.scope = scope.clone();
            self.disturb();
        }
    }

    /// `state` is that before the command.
    pub fn handle_applied(&mut self, command: &Command, state: &State) {
        let is_go = |(_, step): &(_, Step)| matches!(step, Step::Go(_));
        match command {
            Command::Start { .. } if self.proposed_at.take().is_some() => {
                self.has_news |= self.planner.is_disturbed()
            }
            Command::Launch(steps) if steps.iter().all(is_go) && !state.jobs.has_dependencies() => {
            }
            Command::Started(_) if !state.jobs.has_dependencies() => {}
            Command::Tidy if state.jobs.next_begin().is_none() => {}
            Command::Output { .. }
            | Command::Unpin(_)
            | Command::Attach(..)
            | Command::Notes(_) => {}
            Command::Ended(endings) => {
                endings.iter().for_each(|it| self.note_pace(it, state));
                self.disturb();
            }
            Command::Fire { .. } => self.has_news = true,
            Command::Change { change, .. } => match change {
                Change::Store(_) | Change::Signal { .. } => {}
                Change::Submit(_) | Change::SubmitAll { .. } => self.has_news = true,
                _ => self.disturb(),
            },
            _ => self.disturb(),
        }
    }

    fn note_pace(&mut self, ending: &Ending, state: &State) {
        let is_small = state
            .jobs
            .attempt(ending.attempt)
            .is_some_and(|it| it.layout.nodes().len() == 1);
        // Only a node with a pace is granted jobs ahead, and an older one would not say when they start.
        let is_current = |&rank: &Rank| {
            state.version() >= ClusterVersion::V2 && !self.scope.old_keepers.contains(rank)
        };
        let ranks = ending.nodes.keys().copied().filter(is_current);
        for node in ranks.map(node_of).filter(|_| is_small) {
            match ending.end.trouble {
                None => self.paces.count(node),
                Some((Trouble::Returned, _)) => self.paces.reset(node),
                Some(_) => {}
            }
        }
    }

    /// The state may have the last proposal in it.
    pub fn handle_restored(&mut self) {
        self.proposed_at = None;
        self.disturb();
    }

    pub fn handle_beat(&mut self, now: Instant) {
        if self
            .proposed_at
            .is_some_and(|at| now >= at + PROPOSAL_TIMEOUT)
        {
            self.handle_restored();
        }
    }

    fn disturb(&mut self) {
        self.planner.disturb();
        self.has_news = true;
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.rests_until.filter(|_| self.has_news)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.rests_until.take_if(|until| now >= *until);
    }

    /// What to propose, and in which epoch, if `rank` owns the service.
    pub fn plan(
        &mut self,
        (now, uptime): (Instant, Duration),
        state: &State,
        rank: Rank,
    ) -> Option<(u64, Vec<Placement>)> {
        self.paces.advance(uptime);
        let ownership = state.council.owner(Service::Sched);
        let ownership = ownership.filter(|ownership| ownership.owner == rank)?;
        self.handle_timeout(now);
        if self.proposed_at.is_some()
            || (self.rests_until.is_some() && self.planner.is_disturbed())
            || !std::mem::take(&mut self.has_news)
            || !state.jobs.has_queue()
        {
            return None;
        }
        let situation = Situation {
            now: uptime,
            rules: &state.settings.rules,
            table: &state.jobs,
            held: &self.scope.held,
        };
        let is_whole = self.planner.is_disturbed();
        let mut placements = self
            .planner
            .plan(&situation, || state.resources(&self.scope.nodes));
        if is_whole {
            self.planner
                .plan_ahead(&situation, &self.paces, &mut placements);
        }
        self.rests_until = self.rests_until.max(rested(now, self.planner.cost()));
        self.has_news = self.planner.is_disturbed();
        self.proposed_at = (!placements.is_empty()).then_some(now);
        self.proposed_at.map(|_| (ownership.epoch, placements))
    }
}
