//! One pass over the queue. Each job in turn starts, gets a backfill slot, or is skipped.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::time::Duration;

use super::budget::WorkBudget;
use super::limits::KnownObstacles;
use super::resource_map::{Booking, FOREVER, Interval, ResourceMap};
use super::timeline::UptimeMs;
use super::walk::QueueWalk;
use super::{PlanInput, would_fit};
use crate::accounts::JobLoad;
use crate::matcher::{NodeMatcher, to_layout};
use crate::policy::StartCounts;
use crate::queue::{JobClass, QueuePos};
use crate::{
    Choice, Job, JobDefinition, JobId, MAX_PARTITIONS, Node, PendingReason, Placement, Policy,
    Resources, TimeLimit,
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

/// The time and the resources that are kept for a waiting job.
pub struct BackfillSlot {
    pub partition: usize,
    pub booking: Booking,
    /// The job's [`JobClass::id`] when the slot was made. An update that changes the class makes the slot
    /// void.
    class_id: u64,
}

/// What the jobs that name the same partitions have in common.
#[derive(Clone, Copy)]
struct PartitionSummary {
    /// A bit mask of the named partitions that are not stopped.
    started: u64,
    shortest_default_time: Option<Duration>,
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
    /// job with launch failures has no key, because those failures may exclude nodes for this job alone.
    cache_key: Option<u64>,
    matcher: NodeMatcher<'a>,
    /// The combinations of partition and constraint alternative that the pass may still try.
    choices: Vec<Choice>,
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
    /// For each partition: how many slots this pass has made there, and when the most recently made slot
    /// begins.
    slots_made: [(u32, UptimeMs); MAX_PARTITIONS],
    /// A bit mask of the partitions that may get more slots.
    slot_partitions: u64,
    /// The last job that later jobs must not delay.
    pub last_protected: Option<QueuePos>,
    /// The job at which the pass stopped, because it reached a limit or no core was free.
    pub stopped_at: Option<QueuePos>,
    /// Whether another pass might start more jobs or improve slots, even if nothing else changes.
    pub needs_another_pass: bool,
    /// A cache, by [`JobClass::partitions_hash`].
    partitions: BTreeMap<u64, PartitionSummary>,
    /// The request hashes of jobs that failed to start. Each maps to the start of the last slot that the job
    /// would have overlapped, or to 0. A job with the same request that would run past that time cannot start
    /// either.
    failed_requests: BTreeMap<u64, UptimeMs>,
    /// A cache for [`Self::fits_up_nodes()`], by request hash.
    fits_up_nodes: BTreeMap<u64, bool>,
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
        Self {
            resource_map: ResourceMap::new(input.now_ms(), nodes, input.rules, input.table),
            is_forecast,
            budget: WorkBudget::new(max_work, input.rules.partitions.len()),
            backfill_slots: BTreeMap::new(),
            inherited_slots: BTreeMap::new(),
            previous_slot_count: None,
            slots_made: [(0, 0); MAX_PARTITIONS],
            slot_partitions: u64::MAX,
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

    /// Books the previous pass's slots again, in queue order. Booking stops at the first slot that is no
    /// longer valid, so that the job of that slot does not find the slots of later jobs in its way.
    pub fn inherit_slots(&mut self, input: &PlanInput, slots: BTreeMap<QueuePos, BackfillSlot>) {
        self.previous_slot_count = Some(slots.len());
        // The jobs may have been ranked again since.
        let current = slots.into_iter().filter_map(|((_, id), slot)| {
            let (queue_pos, class) = input.table.queued(id)?;
            (class.id == slot.class_id).then_some((queue_pos, slot))
        });
        for (queue_pos, slot) in BTreeMap::from_iter(current) {
            self.resource_map.build_timelines(input.table);
            // A slot that waits for jobs without time limits promises no start time, and is not kept.
            let is_valid_start =
                (self.resource_map.now..FOREVER).contains(&slot.booking.interval.from);
            if !is_valid_start
                || !self.budget.has_headroom(self.resource_map.work())
                || !self.resource_map.can_book_slot(&slot.booking)
            {
                return;
            }
            self.resource_map.book_slot(&slot.booking);
            self.inherited_slots.insert(queue_pos, slot);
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
        self.budget.renew();
        let (mut walk, mut is_cut_short) = (QueueWalk::new(input.table, heads), false);
        while let Some((queue_pos, class)) = walk.next() {
            let is_full =
                self.resource_map.open_nodes().len() == 0 && class.min_request.takes_cores();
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
        let kept_slots =
            (self.inherited_slots).extract_if(.., |_, slot| 1 << slot.partition == bit);
        self.backfill_slots.extend(kept_slots);
        if self.slot_partitions & bit != 0 {
            self.resource_map
                .block_partitions(bit, &Resources::default());
        }
        self.last_protected = Some(queue_pos);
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
        if started == 0 {
            // Refund the work of skipping this class, so that jobs of other partitions do not pay for it.
            self.budget.limit += SKIP_WORK as u64;
            return false;
        }
        let limit = class.time_limit.or(summary.shortest_default_time);
        let horizon = self.resource_map.starting_now(limit).horizon();
        let has_failed = || {
            let failure = self.failed_requests.get(&class.request_hash);
            failure.is_some_and(|&failed_at| failed_at < horizon)
        };
        (started & self.slot_partitions != 0
            || (self.resource_map.may_start(&class.min_request, horizon) && !has_failed()))
            && !self.obstacles.stop(input, class, started)
    }

    /// Starts the job at `queue_pos` or gives it a slot, if either is possible.
    fn consider(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        class: &JobClass,
    ) -> ClassOutlook {
        let Some((job, definition)) = input.table.get(queue_pos.1) else {
            return ClassOutlook::SkipClass;
        };
        self.resource_map.add_work(LOOKUP_WORK);
        let inherited = self.inherited_slots.remove(&queue_pos);
        inherited.iter().for_each(|slot| self.cancel_slot(slot));
        if input.blocked.contains(&queue_pos.1) || self.backfill_slots.contains_key(&queue_pos) {
            return ClassOutlook::TryNextJob;
        }
        let (policy, spec) = (input.policy(), definition.spec);
        let within_limits = policy.check_limits(&definition, &self.start_counts);
        if within_limits.is_err() {
            return ClassOutlook::SkipClass;
        }
        let matcher = NodeMatcher::for_job(job, &spec.request, &self.resource_map.nodes);
        self.resource_map
            .add_work(LOOKUP_WORK * matcher.names_resolved);
        let mut choices = matcher.choices(&spec.partitions, input.rules);
        let started =
            self.partitions[&class.partitions_hash].started & self.budget.active_partitions;
        choices.retain(|choice| started >> choice.partition & 1 == 1);
        choices.retain(|choice| {
            let checked = policy.check_min_size(&definition, &self.start_counts, choice.partition);
            (checked.map_err(|obstacle| {
                self.obstacles
                    .insert(class.membership, choice.partition, obstacle)
            }))
            .is_ok()
        });
        if choices.is_empty() {
            return ClassOutlook::SkipClass;
        }
        let mut queued = QueuedJob {
            id: queue_pos.1,
            class,
            job,
            definition,
            cache_key: job.launch_failures.is_none().then_some(class.request_hash),
            matcher,
            choices,
        };

        if inherited.is_none()
            && !self.inherited_slots.is_empty()
            && self.fits_up_nodes(input, &queued)
        {
            // This job has no slot, but is now ahead of jobs that have inherited slots. Cancel those slots,
            // so that they do not delay this job.
            self.cancel_inherited_slots(..);
        }
        if !self.is_forecast
            && let Some(placement) = self.try_start(input, &mut queued)
        {
            self.placements.push(placement);
            self.start_counts.count(&definition);
            self.needs_another_pass |= inherited.is_some();
            return ClassOutlook::TryNextJob;
        }
        let choices = &mut queued.choices;
        choices.retain(|choice| self.slot_partitions >> choice.partition & 1 == 1);
        if choices.is_empty() || (inherited.is_none() && !self.fits_up_nodes(input, &queued)) {
            return match queued.cache_key {
                Some(_) => ClassOutlook::SkipClass,
                None => ClassOutlook::TryNextJob,
            };
        }
        self.last_protected = Some(queue_pos);
        if input.rules.policy == Policy::Fcfs && !self.is_forecast {
            let licenses = Resources::from_gres(&spec.request.licenses);
            self.resource_map.block_partitions(started, &licenses);
            self.slot_partitions &= !started;
            return ClassOutlook::SkipClass;
        }
        let Some(slot) = self.find_slot(input, &mut queued, inherited) else {
            return ClassOutlook::SkipClass;
        };
        let proposal = || self.resource_map.proposal(slot.partition, &slot.booking);
        let Ok(load) = policy.check_proposal(&definition, &self.start_counts, proposal) else {
            // Users are told only of limits that the jobs which really run have filled.
            if self.is_forecast
                && let Err(obstacle) =
                    policy.check_proposal(&definition, &StartCounts::default(), proposal)
            {
                let reason = policy.explain(&definition, slot.partition, obstacle);
                self.restrictions
                    .extend(reason.map(|reason| (class.id, reason)));
            }
            return ClassOutlook::SkipClass;
        };
        self.book_slot(input, queue_pos, slot);
        self.start_counts.count_load(policy, load.as_ref());
        self.slot_counts.count_load(policy, load.as_ref());
        self.start_counts.count(&definition);
        self.slot_counts.count(&definition);
        ClassOutlook::TryNextJob
    }

    /// Cancels the inherited slots from the front of the queue on, as long as they are in `range`.
    fn cancel_inherited_slots(&mut self, range: impl RangeBounds<QueuePos>) {
        while let Some(first) = self.inherited_slots.first_entry()
            && range.contains(first.key())
        {
            let slot = first.remove();
            self.cancel_slot(&slot);
        }
    }

    fn cancel_slot(&mut self, slot: &BackfillSlot) {
        self.resource_map.cancel(&slot.booking);
        self.failed_requests.clear();
    }

    /// Whether the job would fit on the nodes that take jobs, if those were idle. If not, the job waits for
    /// nodes that are down or drained, and must delay no other job.
    fn fits_up_nodes(&mut self, input: &PlanInput, queued: &QueuedJob) -> bool {
        let QueuedJob { job, cache_key, .. } = *queued;
        if let Some(&known) = cache_key.and_then(|key| self.fits_up_nodes.get(&key)) {
            return known;
        }
        let nodes = &self.resource_map.nodes;
        let fits = would_fit(job, queued.definition.spec, input.rules, nodes, |node| {
            self.resource_map.add_work(2);
            node.takes_jobs()
        });
        self.fits_up_nodes.extend(cache_key.map(|key| (key, fits)));
        fits
    }

    /// Takes resources for the job now, with the first of its choices that fits. Returns `None` if none does.
    fn try_start(&mut self, input: &PlanInput, queued: &mut QueuedJob) -> Option<Placement> {
        let (map, class, matcher) = (&mut self.resource_map, queued.class, &mut queued.matcher);
        let (licenses, mut furthest) = (Resources::from_gres(&matcher.request.licenses), 0);
        let mut over_limit = Vec::new();
        for &choice in &queued.choices {
            matcher.choose(choice, input.rules);
            let limit = input.rules.partitions[choice.partition].time_limit(class.time_limit);
            let interval = map.starting_now(limit);
            let horizon = interval.horizon();
            furthest = furthest.max(horizon);
            if !map.may_start(&class.min_request, horizon) || !map.has_licenses(&licenses, interval)
            {
                continue;
            }
            let Some(offers) = map.place_now(matcher, interval) else {
                map.summarize_free(horizon);
                continue;
            };
            let (planned, definition) = (&self.start_counts, &queued.definition);
            let Ok((offers, load)) =
                map.keep_within_limits(input, planned, definition, matcher, interval, offers)
            else {
                over_limit.push(choice);
                continue;
            };
            let wanted_spares = queued.definition.spec.resilience.spare;
            let mut spares = map.choose_spares(matcher, interval, wanted_spares, &offers);
            map.limit_spares(input, planned, definition, matcher, &offers, &mut spares);
            self.start_counts.count_load(input.policy(), load.as_ref());
            self.started_loads.extend(load);
            let placement = Placement {
                job: queued.id,
                update_id: queued.job.update_id,
                choice,
                layout: to_layout(&map.nodes, &offers),
                spares: to_layout(&map.nodes, &spares),
                is_prefilled: false,
            };
            self.shares += offers.len() + spares.len();
            map.start(map.booking(matcher, interval, &[offers, spares].concat()));
            return Some(placement);
        }
        // A job that waits for a limit gets no slot, and says nothing about the jobs of other users.
        queued.choices.retain(|choice| !over_limit.contains(choice));
        let failure = (queued.cache_key.filter(|_| over_limit.is_empty()))
            .map(|key| (key, map.last_slot_before(furthest)));
        self.failed_requests.extend(failure);
        None
    }

    /// Finds the earliest possible slot for the job. That is the `inherited` one, unless another begins sooner.
    fn find_slot(
        &mut self,
        input: &PlanInput,
        queued: &mut QueuedJob,
        inherited: Option<BackfillSlot>,
    ) -> Option<BackfillSlot> {
        self.resource_map.build_timelines(input.table);
        let (map, class, matcher) = (&self.resource_map, queued.class, &mut queued.matcher);
        let start = |slot: &BackfillSlot| slot.booking.interval.from;
        let promised = inherited.as_ref().map(start);
        if promised.is_some() && !self.budget.has_headroom(map.work()) {
            return inherited;
        }
        let found = queued.choices.iter().filter_map(|&choice| {
            matcher.choose(choice, input.rules);
            let partition = choice.partition;
            let from = match input.rules.policy {
                Policy::Fcfs => self.slots_made[partition].1.max(map.now),
                _ => map.now,
            };
            let limit = input.rules.partitions[partition].time_limit(class.time_limit);
            let interval = Interval { from, limit };
            Some(BackfillSlot {
                partition,
                booking: map.place_later(matcher, interval, promised, self.budget.limit)?,
                class_id: class.id,
            })
        });
        let slot = inherited.into_iter().chain(found).min_by_key(start)?;
        // If the slot now begins sooner, a job further ahead in the queue may fit where the slot used to be.
        self.needs_another_pass |= promised.is_some_and(|promised| start(&slot) < promised);
        Some(slot)
    }

    fn book_slot(&mut self, input: &PlanInput, queue_pos: QueuePos, slot: BackfillSlot) {
        let (partition, from) = (slot.partition, slot.booking.interval.from);
        self.resource_map.book_slot(&slot.booking);
        self.slots_made[partition] = (self.slots_made[partition].0 + 1, from);
        let max_slots = match input.rules.policy {
            _ if self.is_forecast => u32::MAX,
            Policy::Fcfs | Policy::Easy => 1,
            Policy::Hybrid => input.rules.reservations,
            Policy::Conservative => u32::MAX,
        };
        if self.slots_made[partition].0 >= max_slots {
            self.slot_partitions &= !(1 << partition);
        }
        self.backfill_slots.insert(queue_pos, slot);
    }
}
