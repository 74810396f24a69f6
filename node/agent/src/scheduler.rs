//! The `sched` service: decides when its owner runs the planner.

use std::time::{Duration, Instant};

use banyan_api::message::Change;
use banyan_base::NodeId;
use banyan_protocol::{Direct, SchedScope};
use banyan_sched::{ClusterVersion, CompletionRates, EndCause, Planner, Stamp};
use banyan_state::{Command, EndedShares, LaunchStep, Service, State};

/// A proposal that has not come back through the log in this time may have been lost.
const PROPOSAL_TIMEOUT: Duration = Duration::from_millis(500);
/// After a planning pass, the next full pass waits this many times the pass's cost, which is its estimated
/// duration.
const THROTTLE_FACTOR: u32 = 3;
/// A shorter wait is not worth a timer.
const MIN_THROTTLE: Duration = Duration::from_millis(2);

/// When work that begins at `now` and takes `cost` may run again: `now + cost + THROTTLE_FACTOR × cost`.
/// `None` if the wait would be below `MIN_THROTTLE`.
pub fn throttle_deadline(now: Instant, cost: Duration) -> Option<Instant> {
    let wait = cost * THROTTLE_FACTOR;
    (wait >= MIN_THROTTLE).then(|| now + cost + wait)
}

/// Runs the planner when the state has changed. Only one proposal is in flight at a time, so each plan is
/// made from a state that includes the previous one.
#[derive(Default)]
pub struct Scheduler {
    planner: Planner,
    completion_rates: CompletionRates,
    scope: SchedScope,
    is_dirty: bool,
    proposed_at: Option<Instant>,
    throttled_until: Option<Instant>,
}

impl Scheduler {
    pub fn set_scope(&mut self, scope: &SchedScope) {
        if self.scope != *scope {
            self.scope = scope.clone();
            self.invalidate_plan();
        }
    }

    /// Notes whether `command` calls for more planning, or invalidates the last plan. `state` is the state
    /// before the command is applied.
    pub fn handle_applied(&mut self, command: &Command, state: &State) {
        // A launch with replacements may exceed a limit, and then goes back to the queue.
        let is_start = |(id, step): &(_, LaunchStep)| {
            let launch = state.jobs().launch(*id);
            matches!(step, LaunchStep::Start(_))
                && launch.is_none_or(|launch| launch.dropped.is_empty())
        };
        let depends_on_starts = || state.jobs().plans_depend_on_starts(&state.settings().rules);
        match command {
            Command::Start { .. } if self.proposed_at.take().is_some() => {
                self.is_dirty |= self.planner.needs_full_pass()
            }
            Command::Launch(steps) if steps.iter().all(is_start) && !depends_on_starts() => {}
            Command::Started(_) if !depends_on_starts() => {}
            Command::Housekeeping
                if state.jobs().next_due_time().is_none()
                    && !state
                        .jobs()
                        .has_changing_priorities(&state.settings().rules) => {}
            Command::Output { .. }
            | Command::Evict(_)
            | Command::Unpin(_)
            | Command::Attach(..)
            | Command::ClusterEvents(_) => {}
            Command::Ended(endings) => {
                for ended in endings {
                    self.record_completion(ended, state);
                }
                self.invalidate_plan();
            }
            Command::ProgramsEnded(report)
                if report
                    .results
                    .iter()
                    .all(|result| Service::of(result.task) == Service::Mail) => {}
            Command::FireCron { .. } => self.is_dirty = true,
            Command::Change { change, .. } => match change {
                Change::Store(_) | Change::Signal { .. } => {}
                Change::Submit(_) | Change::SubmitAll { .. } => self.is_dirty = true,
                _ => self.invalidate_plan(),
            },
            _ => self.invalidate_plan(),
        }
    }

    fn record_completion(&mut self, ended: &EndedShares, state: &State) {
        let attempt = state.jobs().attempt(ended.attempt);
        let is_single_node = attempt.is_some_and(|attempt| attempt.layout.nodes().len() == 1);
        // Only a node with a completion rate is prefilled. A keeper of an older release must get no rate,
        // because it would not report when prefilled jobs start.
        let is_current = |&node: &NodeId| {
            state.version() >= ClusterVersion::V2 && !self.scope.old_keepers.contains(node)
        };
        let nodes = ended.nodes.keys().copied().filter(is_current);
        for node in nodes.filter(|_| is_single_node) {
            match ended.end.end_cause {
                None => self.completion_rates.record_completion(node),
                Some((EndCause::Returned, _)) => self.completion_rates.reset(node),
                Some(_) => {}
            }
        }
    }

    /// Stops waiting for the last proposal, which a restored snapshot may already include.
    pub fn handle_restored(&mut self) {
        self.proposed_at = None;
        self.invalidate_plan();
    }

    pub fn handle_tick(&mut self, now: Instant) {
        if matches!(self.proposed_at, Some(at) if now >= at + PROPOSAL_TIMEOUT) {
            self.handle_restored();
        }
    }

    fn invalidate_plan(&mut self) {
        self.planner.invalidate();
        self.is_dirty = true;
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.throttled_until.filter(|_| self.is_dirty)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.throttled_until.take_if(|until| now >= *until);
    }

    /// If `node` owns the service and jobs can start, returns the message that asks the leader to propose
    /// their placements.
    pub fn plan(
        &mut self,
        now: Instant,
        stamp: Stamp,
        state: &State,
        node: NodeId,
    ) -> Option<Direct> {
        self.completion_rates.advance(stamp.uptime);
        let epoch = state.council().epoch_if_owner(Service::Sched, node)?;
        self.handle_timeout(now);
        if self.planner.retry_at().is_some_and(|at| at <= stamp.uptime) {
            self.invalidate_plan();
        }
        if self.proposed_at.is_some()
            || (self.throttled_until.is_some() && self.planner.needs_full_pass())
            || !std::mem::take(&mut self.is_dirty)
            || !state.jobs().has_queued_jobs()
        {
            return None;
        }
        // If this node's clock is behind the leader's, the pass would miss the start of a reservation.
        let stamp = Stamp {
            wall: stamp.wall.max(state.stamp().wall),
            ..stamp
        };
        let plan_input = state.plan_input(stamp, &self.scope.blocked);
        let planner = &mut self.planner;
        let is_full_pass = planner.needs_full_pass();
        let mut placements = planner.plan(&plan_input, || state.sched_nodes(&self.scope.nodes));
        if is_full_pass {
            planner.plan_prefill(&plan_input, &self.completion_rates, &mut placements);
        }
        let deadline = throttle_deadline(now, planner.cost());
        self.throttled_until = self.throttled_until.max(deadline);
        self.is_dirty = planner.needs_full_pass();
        self.proposed_at = (!placements.is_empty()).then_some(now);
        self.proposed_at.map(|_| Direct::Start(epoch, placements))
    }
}
