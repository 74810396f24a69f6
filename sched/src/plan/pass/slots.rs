//! Gives backfill slots to jobs that have to wait, and carries slots over from one pass to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use super::{ClassOutlook, Pass, QueuedJob};
use crate::matcher::NodeMatcher;
use crate::plan::PlanInput;
use crate::plan::resource_map::{Booking, FOREVER, Interval};
use crate::plan::timeline::UptimeMs;
use crate::policy::{Standing, StartCounts};
use crate::queue::QueuePos;
use crate::{MAX_PARTITIONS, Policy, Resources};

/// This many jobs of each partition get a slot although they wait for a reservation to end. Such a slot may be
/// weeks away, so it does not count toward the policy's number of slots.
const SLOTS_AFTER_RESERVATIONS: u32 = 4;

/// The time and the resources that are kept for a waiting job.
pub struct BackfillSlot {
    pub standing: Standing,
    pub booking: Booking,
    /// The job's [`JobClass::id`](crate::queue::JobClass::id) when the slot was made. An update that changes the
    /// class makes the slot void. `None` for a slot that the next pass must find anew.
    pub(super) class_id: Option<u64>,
}

/// Which jobs may still get a slot in this pass.
pub(super) struct SlotQuota {
    /// A bit mask of the partitions that may get more slots.
    pub partitions: u64,
    /// For each partition: how many slots this pass has made there, and when the latest of them begins.
    made: [(u32, UptimeMs); MAX_PARTITIONS],
    after_reservations: [u32; MAX_PARTITIONS],
    /// The reservations in which a job has a slot. Each has one, whatever the policy.
    reservations: BTreeSet<usize>,
    /// The standings for which the slots of their victims have been cancelled since the last slot was booked.
    cleared_for: BTreeSet<Standing>,
}

impl Default for SlotQuota {
    fn default() -> Self {
        Self {
            partitions: u64::MAX,
            made: [(0, 0); MAX_PARTITIONS],
            after_reservations: [0; MAX_PARTITIONS],
            reservations: BTreeSet::new(),
            cleared_for: BTreeSet::new(),
        }
    }
}

impl SlotQuota {
    pub fn has_room(&self, partition: usize) -> bool {
        self.partitions >> partition & 1 == 1
    }
}

impl Pass {
    /// Books the previous pass's slots again, in queue order. Booking stops at the first slot that is no
    /// longer valid, so that the job of that slot does not find the slots of later jobs in its way.
    pub fn inherit_slots(&mut self, input: &PlanInput, slots: BTreeMap<QueuePos, BackfillSlot>) {
        self.previous_slot_count = Some(slots.len());
        // The jobs may have been ranked again since.
        let current = slots.into_iter().filter_map(|((_, id), slot)| {
            let (queue_pos, class) = input.table.queued(id)?;
            (Some(class.id) == slot.class_id).then_some((queue_pos, slot))
        });
        for (queue_pos, slot) in BTreeMap::from_iter(current) {
            self.resource_map
                .build_timelines(input.table, input.now.uptime);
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

    /// Cancels the inherited slots from the front of the queue on, as long as they are in `range`.
    pub(super) fn cancel_inherited_slots(&mut self, range: impl RangeBounds<QueuePos>) {
        while let Some(first) = self.inherited_slots.first_entry()
            && range.contains(first.key())
        {
            let slot = first.remove();
            self.cancel_slot(&slot);
        }
    }

    pub(super) fn cancel_slot(&mut self, slot: &BackfillSlot) {
        self.resource_map.cancel(&slot.booking);
        self.failed_requests.clear();
    }

    /// Cancels the slots of the jobs that a job of this standing could preempt as soon as they ran. Returns
    /// whether there were any.
    pub(super) fn cancel_slots_of_victims(
        &mut self,
        input: &PlanInput,
        standing: Standing,
    ) -> bool {
        if !self.slot_quota.cleared_for.insert(standing) {
            return false;
        }
        let is_victim = |_: &QueuePos, slot: &mut BackfillSlot| {
            input
                .policy()
                .preemption_terms(standing, slot.standing)
                .is_some()
        };
        let mut slots = Vec::from_iter(self.backfill_slots.extract_if(.., is_victim));
        slots.extend(self.inherited_slots.extract_if(.., is_victim));
        slots.iter().for_each(|(_, slot)| self.cancel_slot(slot));
        !slots.is_empty()
    }

    /// Lets the jobs of these partitions (a bit mask) keep their inherited slots without a look at them.
    pub(super) fn keep_inherited_slots(&mut self, partitions: u64, queue_pos: QueuePos) {
        let is_kept =
            |_: &QueuePos, slot: &mut BackfillSlot| partitions >> slot.standing.partition & 1 == 1;
        self.backfill_slots
            .extend(self.inherited_slots.extract_if(.., is_kept));
        let last = self.backfill_slots.last_key_value().map(|(&last, _)| last);
        self.last_protected = last.max(Some(queue_pos));
    }

    /// Once slots have used up their part of the pass's work, a partition that has a slot gets no more. The rest of
    /// the work is for backfill.
    pub(super) fn ration_slots(&mut self, queue_pos: QueuePos) {
        if self.budget.allows_slots() {
            return;
        }
        let with_slots = (0..MAX_PARTITIONS).filter(|&index| self.slot_quota.made[index].0 > 0);
        let closing = with_slots.map(|index| 1 << index).sum::<u64>() & self.slot_quota.partitions;
        if closing != 0 {
            self.slot_quota.partitions &= !closing;
            self.keep_inherited_slots(closing, queue_pos);
        }
    }

    /// Whether the job would fit on the nodes that take jobs, if those were idle. If not, the job waits for
    /// nodes that are down or drained, and must delay no other job. With an `interval`, the job must also fit
    /// beside the reservations during that interval.
    pub(super) fn fits_up_nodes(
        &mut self,
        input: &PlanInput,
        queued: &QueuedJob,
        interval: Option<Interval>,
    ) -> bool {
        let map = &self.resource_map;
        let last_start = |own: Interval| {
            map.reservations
                .starts()
                .filter(|&start| start < own.horizon())
                .max()
        };
        let key = queued
            .cache_key
            .map(|key| (key, interval.and_then(last_start)));
        if let Some(&known) = key.and_then(|key| self.fits_up_nodes.get(&key)) {
            return known;
        }
        let fits = |matcher: &NodeMatcher| {
            let room = |position: usize| {
                map.add_work(2);
                let node = Some(&map.nodes[position]).filter(|node| node.takes_jobs())?;
                let beside = |own: Interval| {
                    map.reservations.room(
                        position,
                        own.reservation,
                        own.period(),
                        node.profile.capacity.clone(),
                    )
                };
                interval.map_or_else(|| Some(node.profile.capacity.clone()), beside)
            };
            matcher.fits_within(&map.nodes, room).then_some(())
        };
        let fits = queued
            .matcher
            .clone()
            .find_choice(&queued.definition.spec.partitions, input.rules, fits)
            .is_some();
        self.fits_up_nodes.extend(key.map(|key| (key, fits)));
        fits
    }

    /// Gives a slot to a job that cannot start, if the policy has one for it.
    pub(super) fn give_slot(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        mut queued: QueuedJob,
        inherited: Option<BackfillSlot>,
    ) -> ClassOutlook {
        queued
            .choices
            .retain(|choice| self.slot_quota.has_room(choice.partition));
        let no_slot = match queued.has_own_exclusions() {
            true => ClassOutlook::TryNextJob,
            false => ClassOutlook::SkipClass,
        };
        let Some(&choice) = queued
            .choices
            .first()
            .filter(|_| inherited.is_some() || self.fits_up_nodes(input, &queued, None))
        else {
            return no_slot;
        };
        let interval = self
            .resource_map
            .starting_now(queued.time_limit(input, choice));
        let is_counted = self.resource_map.reservations.is_empty()
            || self.fits_up_nodes(input, &queued, Some(interval));
        if !is_counted {
            let made = &mut self.slot_quota.after_reservations[choice.partition];
            if *made == SLOTS_AFTER_RESERVATIONS
                || (input.rules.policy == Policy::Fcfs && !self.is_forecast)
            {
                return no_slot;
            }
            *made += 1;
        }
        self.last_protected = Some(queue_pos);
        if self.blocks_under_fcfs(input, &queued) {
            return ClassOutlook::SkipClass;
        }
        let Some(slot) = self.find_slot(input, &mut queued, inherited, None) else {
            return ClassOutlook::SkipClass;
        };
        let (partition, from) = (slot.standing.partition, slot.booking.interval.from);
        if !self.book_within_limits(input, queue_pos, &queued, slot) {
            return ClassOutlook::SkipClass;
        } else if is_counted {
            self.count_slot(input, partition, from);
        }
        ClassOutlook::TryNextJob
    }

    /// Under `fcfs`, keeps later jobs from overtaking this one. Returns whether that is the policy.
    pub(super) fn blocks_under_fcfs(&mut self, input: &PlanInput, queued: &QueuedJob) -> bool {
        let is_fcfs = input.rules.policy == Policy::Fcfs && !self.is_forecast;
        if is_fcfs {
            let started = self.partitions[&queued.class.partitions_hash].started
                & self.budget.active_partitions;
            self.resource_map.block_partitions(
                started,
                &Resources::from_gres(&queued.definition.spec.request.licenses),
            );
            self.slot_quota.partitions &= !started;
        }
        is_fcfs
    }

    pub(super) fn give_slot_in_reservation(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        mut queued: QueuedJob,
        own: usize,
    ) -> ClassOutlook {
        if !self.slot_quota.reservations.contains(&own)
            && let Some(slot) = self.find_slot(input, &mut queued, None, Some(own))
            && self.book_within_limits(input, queue_pos, &queued, slot)
        {
            self.slot_quota.reservations.insert(own);
            self.last_protected = Some(queue_pos);
        }
        ClassOutlook::SkipClass
    }

    /// Finds the earliest possible slot for the job. That is the `inherited` one, unless another begins sooner.
    fn find_slot(
        &mut self,
        input: &PlanInput,
        queued: &mut QueuedJob,
        inherited: Option<BackfillSlot>,
        reservation: Option<usize>,
    ) -> Option<BackfillSlot> {
        self.resource_map
            .build_timelines(input.table, input.now.uptime);
        let map = &self.resource_map;
        let start = |slot: &BackfillSlot| slot.booking.interval.from;
        let promised = inherited.as_ref().map(start);
        if promised.is_some() && !self.budget.has_headroom(map.work()) {
            return inherited;
        }
        let reservation_end = reservation.map(|own| map.reservations.end_of(own));
        let found = queued.choices.clone().into_iter().filter_map(|choice| {
            queued.matcher.choose(choice, input.rules);
            let mut interval = self.interval_for(input, queued, reservation)?;
            interval.from = queued.switch_wait_ends;
            if input.rules.policy == Policy::Fcfs {
                interval.from = interval.from.max(self.slot_quota.made[choice.partition].1);
            }
            let mut booking = map.place_later(
                &queued.matcher,
                interval,
                promised.or(reservation_end),
                self.budget.limit,
            )?;
            if let Some(end) = reservation_end.filter(|&end| end < booking.interval.end()) {
                booking.interval = booking.interval.until(end);
            }
            Some(BackfillSlot {
                standing: Standing::new(choice.partition, queued.definition.spec),
                booking,
                class_id: reservation.is_none().then_some(queued.class.id),
            })
        });
        let slot = inherited.into_iter().chain(found).min_by_key(start)?;
        // If the slot now begins sooner, a job further ahead in the queue may fit where the slot used to be.
        self.needs_another_pass |= promised.is_some_and(|promised| start(&slot) < promised);
        Some(slot)
    }

    /// Books the slot, unless the job would exceed a limit there. Returns whether it has.
    fn book_within_limits(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        queued: &QueuedJob,
        slot: BackfillSlot,
    ) -> bool {
        let (policy, definition, partition) =
            (input.policy(), &queued.definition, slot.standing.partition);
        let proposal = || self.resource_map.proposal(partition, &slot.booking);
        let Ok(load) = policy.check_proposal(definition, &self.start_counts, proposal) else {
            // Users are told only of limits that the jobs which really run have filled.
            if self.is_forecast
                && let Err(obstacle) =
                    policy.check_proposal(definition, &StartCounts::default(), proposal)
            {
                let reason = policy.explain(definition, partition, obstacle);
                self.restrictions
                    .extend(reason.map(|reason| (queued.class.id, reason)));
            }
            return false;
        };
        self.book_slot(queue_pos, slot);
        for counts in [&mut self.start_counts, &mut self.slot_counts] {
            counts.count_load(policy, load.as_ref());
            counts.count(definition);
        }
        true
    }

    pub(super) fn book_slot(&mut self, queue_pos: QueuePos, slot: BackfillSlot) {
        self.resource_map.book_slot(&slot.booking);
        self.slot_quota.cleared_for.clear();
        self.backfill_slots.insert(queue_pos, slot);
    }

    /// Counts a slot that begins at `from` toward the policy's number of slots.
    pub(super) fn count_slot(&mut self, input: &PlanInput, partition: usize, from: UptimeMs) {
        let made = &mut self.slot_quota.made[partition];
        *made = (made.0 + 1, from);
        let max_slots = match input.rules.policy {
            _ if self.is_forecast => u32::MAX,
            Policy::Fcfs | Policy::Easy => 1,
            Policy::Hybrid => input.rules.backfill_slots,
            Policy::Conservative => u32::MAX,
        };
        if made.0 >= max_slots {
            self.slot_quota.partitions &= !(1 << partition);
        }
    }
}
