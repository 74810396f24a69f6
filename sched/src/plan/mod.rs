//! The scheduler: decides which jobs start now, and on which nodes.
//!
//! Every policy is one pass over the queue. The policies differ in how many of the jobs that have to wait get
//! a backfill slot. A later job starts only if it can run to its time limit without using resources that a
//! slot needs.

mod bounds;
mod budget;
mod federation;
mod limits;
mod pass;
mod preemption;
mod prefill;
mod reserved;
mod resource_map;
mod search;
mod switches;
mod timeline;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::federation::{Target, plan_delegations};
use self::pass::Pass;
pub use self::prefill::CompletionRates;
pub use self::reserved::ReservationAdvisor;
use self::resource_map::FOREVER;
use self::timeline::UptimeMs;
use crate::matcher::NodeMatcher;
use crate::{
    Job, JobDefinition, JobId, JobSpec, JobTable, Node, PendingReason, Placement, Policy, Rules,
    Stamp, StartPolicy,
};

/// Everything that the scheduler reads, apart from the nodes.
pub struct PlanInput<'a> {
    /// The current time.
    pub now: Stamp,
    /// The site's rules.
    pub rules: &'a Rules,
    /// The jobs.
    pub table: &'a JobTable,
    /// The foreground jobs that must not start now, because their clients may be gone. They delay no other
    /// job.
    pub blocked: &'a BTreeSet<JobId>,
}

impl<'a> PlanInput<'a> {
    fn policy(&self) -> StartPolicy<'a> {
        self.table.policy(self.rules, self.now.uptime)
    }

    fn now_ms(&self) -> UptimeMs {
        self.now.uptime.as_millis() as UptimeMs
    }
}

/// The scheduler, which turns the job table and the nodes into [`Placement`]s.
///
/// Call [`Self::plan`], and apply its placements to the table before the next call. Call [`Self::invalidate`]
/// after any other change, except for the submission of new jobs.
///
/// The planner keeps its last pass. A new job then needs no pass over the whole queue, and no backfill slot
/// moves to a later time. Nothing else depends on that state, so a new planner can take over at any time.
#[derive(Default)]
pub struct Planner {
    last_pass: Option<Pass>,
    /// The highest job id at the time of the last pass. `None` if that pass is out of date.
    valid_through: Option<JobId>,
}

impl Planner {
    /// Makes the next pass a full one. Call this after any change other than a submission, or the start of a
    /// job that the planner has placed.
    pub fn invalidate(&mut self) {
        self.valid_through = None;
    }

    /// Whether the next call to [`Self::plan`] is certain to go through the whole queue.
    pub fn needs_full_pass(&self) -> bool {
        self.valid_through.is_none()
    }

    /// The uptime at which a job may be able to start although nothing has changed, such as when a victim stops
    /// being exempt. Call [`Self::invalidate`] then, and plan again.
    pub fn retry_at(&self) -> Option<Duration> {
        self.valid_through.and(self.last_pass.as_ref()?.retry_at)
    }

    /// An estimate of how long the last call to [`Self::plan`] took.
    pub fn cost(&self) -> Duration {
        let pass = self.last_pass.as_ref();
        pass.map_or(Duration::ZERO, |pass| pass.resource_map.cost())
    }

    /// Returns the jobs to start now. `nodes` is called only for a full pass.
    ///
    /// The placements of the previous call must have been applied to the table, unless [`Self::invalidate`]
    /// has been called since.
    pub fn plan(&mut self, input: &PlanInput, nodes: impl FnOnce() -> Vec<Node>) -> Vec<Placement> {
        let placements = self
            .incremental_pass(input)
            .unwrap_or_else(|| self.full_pass(input, nodes()));
        let pass = self.last_pass.as_ref();
        let is_final = pass.is_some_and(|pass| !pass.needs_another_pass);
        self.valid_through = is_final.then(|| input.table.last_id());
        placements
    }

    /// Adds prefilled jobs, for nodes that finish their jobs quickly, to `placements`, the result of the last
    /// call to [`Self::plan`]. It may also mark existing placements as prefilled.
    pub fn plan_prefill(
        &mut self,
        input: &PlanInput,
        rates: &CompletionRates,
        placements: &mut Vec<Placement>,
    ) {
        if let Some(pass) = &self.last_pass {
            let nodes = &pass.resource_map.nodes;
            prefill::plan(input, nodes, rates, &pass.started_loads, placements);
        }
        if placements.iter().any(|placement| placement.is_prefilled) {
            self.invalidate();
        }
    }

    /// Continues the last pass with only the jobs that were submitted since. Returns `None` if a full pass is
    /// needed: the last pass is out of date, a backfill slot is due, or a new job sorts before a waiting job
    /// that later jobs must not delay.
    fn incremental_pass(&mut self, input: &PlanInput) -> Option<Vec<Placement>> {
        let (pass, last_known_id) = (self.last_pass.as_mut()?, self.valid_through?);
        let mut new = input.table.class_heads_after(last_known_id);
        let first = new.first().map(|&(queue_pos, _)| queue_pos);
        if !pass.resource_map.advance(input.now_ms())
            || first.is_some_and(|first_pos| Some(first_pos) < pass.last_protected)
        {
            return None;
        }
        new.retain(|&(queue_pos, _)| pass.stopped_at.is_none_or(|stop| queue_pos < stop));
        Some(pass.run(input, new.into_iter()))
    }

    fn full_pass(&mut self, input: &PlanInput, nodes: Vec<Node>) -> Vec<Placement> {
        let mut pass = Pass::new(input, nodes, false);
        let ids = |pass: &Pass| Vec::from_iter(pass.resource_map.nodes.iter().map(|node| node.id));
        // Only these policies carry slots over from the last pass. The others have at most one slot per
        // partition, and each pass finds the same slot again, or a better one.
        if matches!(input.rules.policy, Policy::Conservative | Policy::Hybrid) {
            let last = self.last_pass.take().filter(|last| ids(last) == ids(&pass));
            let slots = last
                .into_iter()
                .flat_map(|last| last.backfill_slots.into_iter().chain(last.inherited_slots));
            pass.inherit_slots(input, slots.collect());
        }
        self.last_pass
            .insert(pass)
            .run(input, input.table.queue().class_heads())
    }

    /// When each job's backfill slot begins, as the instance's uptime. The job should start by then.
    pub fn slot_starts(&self) -> BTreeMap<JobId, Duration> {
        self.last_pass.iter().flat_map(slot_starts).collect()
    }
}

/// The start of each backfill slot, except for slots that wait for a job without a time limit.
fn slot_starts(pass: &Pass) -> impl Iterator<Item = (JobId, Duration)> {
    let slots = pass.backfill_slots.iter().chain(&pass.inherited_slots);
    let starts = slots.map(|(queue_pos, slot)| (queue_pos.1, slot.booking.interval.from));
    (starts.filter(|&(_, from)| from < FOREVER))
        .map(|(job, from)| (job, Duration::from_millis(from)))
}

/// A prediction for the front of the queue. It assumes that every job runs to its time limit, and that no new
/// job arrives.
#[derive(Debug, Default)]
pub struct Forecast {
    /// When jobs would start, as the instance's uptime.
    pub starts: BTreeMap<JobId, Duration>,
    /// The first waiting job of each partition and of each reservation, leaving aside jobs that need nodes which are down or drained.
    pub partition_heads: BTreeSet<JobId>,
    /// By job class: a limit that the jobs would exceed on the nodes that they would get.
    restrictions: BTreeMap<u64, PendingReason>,
    /// An estimate of how long the forecast took.
    pub cost: Duration,
}

impl Forecast {
    /// Runs a pass that starts nothing, and gives every job that it reaches a backfill slot.
    pub fn new(input: &PlanInput, nodes: Vec<Node>) -> Self {
        let mut pass = Pass::new(input, nodes, true);
        pass.run(input, input.table.queue().class_heads());
        let slots = pass.backfill_slots.iter().rev();
        let heads = slots.map(|(queue_pos, slot)| {
            (
                (slot.standing.partition, slot.booking.interval.reservation),
                queue_pos.1,
            )
        });
        Self {
            starts: slot_starts(&pass).collect(),
            partition_heads: BTreeMap::from_iter(heads).into_values().collect(),
            cost: pass.resource_map.cost(),
            restrictions: pass.restrictions,
        }
    }

    /// A limit that the job would exceed on the nodes that it would get, if the forecast has found one.
    pub fn restriction(&self, definition: &JobDefinition) -> Option<&PendingReason> {
        self.restrictions.get(&definition.class().id)
    }
}

/// Whether the job would fit, in any of its partitions, on the nodes that `is_usable` accepts if they were
/// idle.
pub fn would_fit(
    job: &Job,
    spec: &JobSpec,
    rules: &Rules,
    nodes: &[Node],
    is_usable: impl Fn(&Node) -> bool,
) -> bool {
    let mut matcher = NodeMatcher::for_job(job, &spec.request, nodes);
    let fits = |matcher: &NodeMatcher| matcher.fits(nodes, &is_usable).then_some(());
    matcher.find_choice(&spec.partitions, rules, fits).is_some()
}
