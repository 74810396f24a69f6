//! One pass over the queue. Each job in turn starts, gets a backfill slot, or is skipped.

mod components;
mod slots;
mod starting;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::slots::BackfillSlot;
use self::slots::SlotQuota;
use super::PlanInput;
use super::budget::WorkBudget;
use super::limits::KnownObstacles;
use super::preemption::Victims;
use super::resource_map::{Interval, ResourceMap};
use super::timeline::UptimeMs;
use super::walk::QueueWalk;
use crate::accounts::JobLoad;
use crate::matcher::NodeMatcher;
use crate::policy::StartCounts;
use crate::queue::{JobClass, QueuePos};
use crate::{
    Choice, GroupRole, Job, JobDefinition, JobId, JobMembership, Node, PendingReason, Placement,
    TimeLimit,
};

/// After this much work, a pass gives up on its costliest partition, whose remaining jobs wait until they are
/// nearer the front. One unit is the cost of examining one node. Work is counted, not timed, so that a
/// simulation is deterministic.
const MAX_PASS_WORK: u64 = 4_000_000;
/// The same limit for a forecast.
const MAX_FORECAST_WORK: u64 = 1_000_000;
/// A pass places no further job once its placements have this many shares. This bounds the size of the log
/// entry.
const MAX_SHARES_PER_PASS: usize = 4096;
/// The units of work that it costs to look a job up.
const LOOKUP_WORK: usize = 40;
/// The work that it costs to skip a job class.
const SKIP_WORK: usize = 2;

/// What the jobs that name the same partitions have in common.
#[derive(Clone, Copy)]
struct PartitionSummary {
    /// A bit mask of the named partitions that are not stopped.
    started: u64,
    shortest_default_time: Option<Duration>,
    /// A bit mask of those of them whose jobs may preempt jobs of lower tiers.
    above_victims: u64,
}

impl PartitionSummary {
    fn new(input: &PlanInput, job: JobId) -> Self {
        let specs = input.table.spec(job).into_iter();
        let names = specs.flat_map(|spec| input.policy().started_partitions(spec));
        let indices = Vec::from_iter(names.filter_map(|name| input.rules.partition_index(name)));
        let default_time =
            |&index: &usize| input.rules.partitions[index].time_limit(TimeLimit::Default);
        Self {
            started: indices.iter().map(|index| 1 << index).sum(),
            shortest_default_time: indices.iter().filter_map(default_time).min(),
            above_victims: (indices
                .iter()
                .filter(|&&index| input.policy().is_above_victims(index)))
            .map(|index| 1 << index)
            .sum(),
        }
    }
}

/// The job that a pass is considering.
struct QueuedJob<'a> {
    id: JobId,
    class: &'a JobClass,
    job: &'a Job,
    definition: JobDefinition<'a>,
    /// The request hash, under which results for this job are cached for other jobs with the same request. A
    /// job has no key if it alone is kept off some nodes: by launch failures, its group or its wait for switches.
    cache_key: Option<u64>,
    matcher: NodeMatcher<'a>,
    /// The combinations of partition and constraint alternative that the pass may still try.
    choices: Vec<Choice>,
    /// For a secondary: what its primary has left, which is then its time limit.
    primary_time: Option<Option<Duration>>,
    /// When the job stops waiting for its `--switches`, or now.
    switch_wait_ends: UptimeMs,
}

impl QueuedJob<'_> {
    /// Whether the job must keep off nodes that the other jobs of its class may have.
    fn has_own_exclusions(&self) -> bool {
        self.job.launch_failures.is_some() || self.definition.spec.group.is_some()
    }

    fn time_limit(&self, input: &PlanInput, choice: Choice) -> Option<Duration> {
        let own = || input.rules.partitions[choice.partition].time_limit(self.class.time_limit);
        self.primary_time.unwrap_or_else(own)
    }
}

/// Whether the next job of a class is worth considering in this pass.
#[derive(PartialEq)]
enum ClassOutlook {
    TryNextJob,
    SkipClass,
}

/// The state of one pass. The planner keeps it, and calls [`Self::run`] again for jobs that arrive later.
pub struct Pass {
    pub resource_map: ResourceMap,
    /// Whether this is a forecast, which starts nothing and gives every job a slot.
    is_forecast: bool,
    budget: WorkBudget,
    /// The slots that this pass has made or renewed.
    pub backfill_slots: BTreeMap<QueuePos, BackfillSlot>,
    /// The slots of the previous pass, for jobs that this pass has not reached. They are booked in
    /// `resource_map`.
    pub inherited_slots: BTreeMap<QueuePos, BackfillSlot>,
    /// How many slots the previous pass had. `None` if the policy does not inherit slots.
    previous_slot_count: Option<usize>,
    slot_quota: SlotQuota,
    /// The last job that later jobs must not delay.
    pub last_protected: Option<QueuePos>,
    /// The job at which the pass stopped, because it reached a limit or no core was free.
    pub stopped_at: Option<QueuePos>,
    /// Whether another pass might start more jobs or improve slots, even if nothing else changes.
    pub needs_another_pass: bool,
    /// The uptime at which a job may be able to start, although nothing else has changed.
    pub retry_at: Option<Duration>,
    /// Whether the site lets any job preempt another.
    has_preemption: bool,
    victims: Option<Victims>,
    /// A cache of the automatic reservations that hold now, by the uid and the membership that may use them.
    automatic: BTreeMap<(u32, Option<JobMembership>), Vec<usize>>,
    /// Whether any reservation holds now, and whether any of those is automatic.
    has_reservations: bool,
    has_automatic_reservations: bool,
    /// The jobs that the current call of [`Self::run`] has extended or preempted, and so may not extend.
    extended: BTreeSet<JobId>,
    /// A cache, by [`JobClass::partitions_hash`].
    partitions: BTreeMap<u64, PartitionSummary>,
    /// The request hashes of jobs that failed to start. Each maps to the start of the last slot that the job
    /// would have overlapped, or to 0. A job with the same request that would run past that time cannot start
    /// either.
    failed_requests: BTreeMap<u64, UptimeMs>,
    /// A cache for [`Self::fits_up_nodes()`], by request hash and by the last reservation's start that counts.
    fits_up_nodes: BTreeMap<(u64, Option<UptimeMs>), bool>,
    /// The jobs that were given slots. They count against their users' and arrays' limits in every
    /// call of [`Self::run`].
    slot_counts: StartCounts,
    /// `slot_counts`, plus the jobs that the current call of [`Self::run`] has started.
    start_counts: StartCounts,
    /// What the jobs that the current call of [`Self::run`] has started count for.
    pub started_loads: Vec<JobLoad>,
    obstacles: KnownObstacles,
    /// For a forecast: see [`Forecast::restriction`](crate::Forecast::restriction).
    pub restrictions: BTreeMap<u64, PendingReason>,
    placements: Vec<Placement>,
    /// The number of shares in `placements`.
    shares: usize,
}

impl Pass {
    pub fn new(input: &PlanInput, nodes: Vec<Node>, is_forecast: bool) -> Self {
        let max_work = match is_forecast {
            true => MAX_FORECAST_WORK,
            false => MAX_PASS_WORK,
        };
        let resource_map = ResourceMap::new(input.now, nodes, input.rules, input.table);
        let holding = resource_map.reservations.holding(resource_map.now);
        let are_automatic =
            Vec::from_iter(holding.map(|(_, reservation)| reservation.spec.is_automatic));
        Self {
            has_reservations: !are_automatic.is_empty(),
            has_automatic_reservations: are_automatic.contains(&true),
            resource_map,
            is_forecast,
            budget: WorkBudget::new(max_work, input.rules.partitions.len()),
            backfill_slots: BTreeMap::new(),
            inherited_slots: BTreeMap::new(),
            previous_slot_count: None,
            slot_quota: SlotQuota::default(),
            retry_at: None,
            has_preemption: !is_forecast && input.policy().has_preemption(),
            victims: None,
            automatic: BTreeMap::new(),
            extended: BTreeSet::new(),
            last_protected: None,
            stopped_at: None,
            needs_another_pass: false,
            partitions: BTreeMap::new(),
            failed_requests: BTreeMap::new(),
            fits_up_nodes: BTreeMap::new(),
            slot_counts: StartCounts::default(),
            start_counts: StartCounts::default(),
            started_loads: Vec::new(),
            obstacles: KnownObstacles::default(),
            restrictions: BTreeMap::new(),
            placements: Vec::new(),
            shares: 0,
        }
    }

    /// Goes through the job classes that begin with `heads`, and returns the jobs to start. The placements of
    /// any earlier call must have been applied to the table.
    pub fn run<'a>(
        &mut self,
        input: &PlanInput<'a>,
        heads: impl Iterator<Item = (QueuePos, &'a JobClass)>,
    ) -> Vec<Placement> {
        (self.start_counts, self.shares) = (self.slot_counts.clone(), 0);
        self.started_loads.clear();
        self.extended.clear();
        self.budget.renew();
        let (mut walk, mut is_cut_short) = (QueueWalk::new(input.table, heads), false);
        while let Some((queue_pos, class)) = walk.next() {
            let is_full = self.resource_map.is_full()
                && class.min_request.takes_cores()
                && !(self.has_preemption || self.has_reservations);
            let is_spent = self.resource_map.work() > self.budget.limit;
            is_cut_short |= is_spent || self.shares >= MAX_SHARES_PER_PASS;
            if (is_full && !self.is_forecast) || self.shares >= MAX_SHARES_PER_PASS {
                self.stopped_at = Some(queue_pos);
                break;
            }
            if is_spent {
                let Some(bit) = self.budget.drop_costliest(self.resource_map.work()) else {
                    self.stopped_at = Some(queue_pos);
                    break;
                };
                self.drop_partition(bit, queue_pos);
            }
            self.resource_map.add_work(SKIP_WORK);
            self.cancel_inherited_slots(..queue_pos);
            if self.should_consider(input, queue_pos, class) {
                let before = self.resource_map.work();
                if self.consider(input, queue_pos, class) == ClassOutlook::TryNextJob {
                    walk.continue_class(queue_pos, class);
                }
                let partitions = self.partitions[&class.partitions_hash].started;
                self.budget
                    .charge(partitions, self.resource_map.work() - before);
                self.ration_slots(queue_pos);
            }
        }
        if self.stopped_at.is_none() {
            self.cancel_inherited_slots(..);
        }
        // If this pass was cut short, the next one gets further: the started jobs will have left the queue,
        // and the slots will be inherited.
        let slots = self.backfill_slots.len();
        let has_more = self.previous_slot_count.is_some_and(|last| slots > last);
        self.needs_another_pass |= is_cut_short && (has_more || !self.placements.is_empty());
        std::mem::take(&mut self.placements)
    }

    /// Continues without the partition whose mask is `bit`. Its jobs from `queue_pos` on keep their inherited
    /// slots. If the partition could have had more slots, its nodes are closed to later jobs.
    fn drop_partition(&mut self, bit: u64, queue_pos: QueuePos) {
        self.keep_inherited_slots(bit, queue_pos);
        if self.slot_quota.partitions & bit != 0 {
            self.resource_map.block_partitions(bit, &Default::default());
        }
    }

    /// A cheap test of whether a class's job could start or get a slot. Most classes of a long queue fail it,
    /// which saves examining their jobs and the nodes.
    fn should_consider(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        class: &JobClass,
    ) -> bool {
        let summary = self.partitions.entry(class.partitions_hash);
        let summary = *summary.or_insert_with(|| PartitionSummary::new(input, queue_pos.1));
        let started = summary.started & self.budget.active_partitions;
        if started == 0 || (class.is_reserved && !self.has_reservations) {
            // Refund the work of skipping this class, so that other jobs do not pay for it.
            self.budget.limit += SKIP_WORK as u64;
            return false;
        }
        let shortest = class
            .min_time
            .map(|seconds| Duration::from_secs(seconds.into()));
        let limit = class
            .time_limit
            .or(summary.shortest_default_time)
            .into_iter()
            .chain(shortest)
            .min();
        let interval = self.resource_map.starting_now(limit);
        let has_failed = self
            .failed_requests
            .get(&class.request_hash)
            .is_some_and(|&failed_at| failed_at < interval.horizon());
        let is_hopeful = started & self.slot_quota.partitions != 0
            || class.is_reserved
            || (!has_failed && self.resource_map.may_start(&class.min_request, interval))
            || self.may_preempt(input, class, summary, interval)
            || self
                .automatic_reservations(input, queue_pos.1, class)
                .into_iter()
                .any(|own| {
                    let inside = Interval {
                        reservation: Some(own),
                        ..interval
                    };
                    self.resource_map.may_start(&class.min_request, inside)
                });
        is_hopeful && !self.obstacles.stop(input, class, started)
    }

    /// The automatic reservations that hold now, and that the job `id` of this class may use.
    fn automatic_reservations(
        &mut self,
        input: &PlanInput,
        id: JobId,
        class: &JobClass,
    ) -> Vec<usize> {
        if !self.has_automatic_reservations || class.is_reserved {
            return Vec::new();
        }
        let map = &self.resource_map;
        let usable = || {
            let Some((_, JobDefinition { spec, user, .. })) = input.table.get(id) else {
                return Vec::new();
            };
            let mut holding = Vec::from_iter(map.reservations.holding(map.now));
            // Root may use any reservation, but enters only those that are meant for it.
            holding.retain(|(_, own)| {
                own.spec.is_automatic && input.policy().is_listed(own, spec, user)
            });
            holding.into_iter().map(|(index, _)| index).collect()
        };
        self.automatic
            .entry((class.uid, class.membership))
            .or_insert_with(usable)
            .clone()
    }

    /// Prepares the search for a job's nodes. `None` if the job could not start, whatever nodes were free.
    fn queued_job<'a>(
        &mut self,
        input: &PlanInput<'a>,
        id: JobId,
        planned: &StartCounts,
    ) -> Option<QueuedJob<'a>> {
        let (job, definition) = input.table.get(id)?;
        let (policy, spec, class) = (input.policy(), definition.spec, definition.class());
        policy.check_limits(&definition, planned).ok()?;
        let mut matcher = NodeMatcher::for_job(job, &spec.request, &self.resource_map.nodes);
        self.resource_map
            .add_work(LOOKUP_WORK * matcher.names_resolved);
        let mut choices = matcher.choices(&spec.partitions, input.rules);
        let summary = self
            .partitions
            .entry(class.partitions_hash)
            .or_insert_with(|| PartitionSummary::new(input, id));
        let started = summary.started & self.budget.active_partitions;
        choices.retain(|choice| started >> choice.partition & 1 == 1);
        choices.retain(|choice| {
            let checked = policy.check_min_size(&definition, planned, choice.partition);
            checked
                .map_err(|obstacle| {
                    self.obstacles
                        .insert(class.membership, choice.partition, obstacle)
                })
                .is_ok()
        });
        let mut primary_time = None;
        if let Some(GroupRole::Extension(primary)) = spec.group {
            primary_time = Some(
                input
                    .table
                    .time_for_secondaries(input.now.uptime, primary)?,
            );
            matcher.nodes_of_group = input.table.nodes_of_group(id);
            self.resource_map.add_work(matcher.nodes_of_group.len());
            // The table does not have the nodes of the other extension yet.
            if self.extended.contains(&primary) {
                self.needs_another_pass = true;
                return None;
            }
        }
        let wait_ends = definition.switch_wait_end(job, input.rules, input.now.uptime);
        matcher.max_switches = wait_ends.and(spec.request.refinements.max_switches);
        self.retry_at = self.retry_at.into_iter().chain(wait_ends).min();
        let mut queued = QueuedJob {
            id,
            class,
            job,
            definition,
            cache_key: None,
            matcher,
            choices,
            primary_time,
            switch_wait_ends: wait_ends
                .map_or(self.resource_map.now, |end| end.as_millis() as UptimeMs + 1),
        };
        let is_like_others = !queued.has_own_exclusions() && wait_ends.is_none();
        queued.cache_key = is_like_others.then_some(class.request_hash);
        (!queued.choices.is_empty()).then_some(queued)
    }

    /// Starts the job at `queue_pos` or gives it a slot, if either is possible.
    fn consider(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        class: &JobClass,
    ) -> ClassOutlook {
        let (id, work_before) = (queue_pos.1, self.resource_map.work());
        self.resource_map.add_work(LOOKUP_WORK);
        let inherited = self.inherited_slots.remove(&queue_pos);
        inherited.iter().for_each(|slot| self.cancel_slot(slot));
        if input.blocked.contains(&id) || self.backfill_slots.contains_key(&queue_pos) {
            return ClassOutlook::TryNextJob;
        } else if !input.table.components(id).is_empty() {
            // Heterogeneous jobs are costly to examine, so their work counts as work for slots. Once that is used up,
            // one is examined only if its partition may still get a slot.
            let partitions = self.partitions[&class.partitions_hash].started;
            if self.is_forecast {
                self.consider_components(input, queue_pos);
            } else if self.budget.allows_slots() || partitions & self.slot_quota.partitions != 0 {
                self.consider_components(input, queue_pos);
                self.budget
                    .charge_slots(self.resource_map.work() - work_before);
            }
            return ClassOutlook::TryNextJob;
        }
        let planned = std::mem::take(&mut self.start_counts);
        let queued = self.queued_job(input, id, &planned);
        self.start_counts = planned;
        let Some(mut queued) = queued else {
            return ClassOutlook::SkipClass;
        };
        if class.is_reserved {
            return self.consider_in_reservation(input, queue_pos, queued);
        }
        let may_get_slot = queued
            .choices
            .iter()
            .any(|choice| self.slot_quota.has_room(choice.partition));
        if inherited.is_none()
            && !self.inherited_slots.is_empty()
            && self.fits_up_nodes(input, &queued, None)
        {
            // This job has no slot, but is now ahead of jobs that have inherited slots. Cancel those slots,
            // so that they do not delay this job.
            self.cancel_inherited_slots(..);
        }
        if !self.is_forecast && self.start_anywhere(input, &mut queued) {
            self.needs_another_pass |= inherited.is_some();
            return ClassOutlook::TryNextJob;
        }
        let outlook = self.give_slot(input, queue_pos, queued, inherited);
        if may_get_slot && !self.is_forecast {
            self.budget
                .charge_slots(self.resource_map.work() - work_before);
        }
        outlook
    }
}
