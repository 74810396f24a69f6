//! Starts a job now: on free resources, in a reservation, with a shorter time limit, or by preemption.

use super::{ClassOutlook, LOOKUP_WORK, PartitionSummary, Pass, QueuedJob};
use crate::accounts::JobLoad;
use crate::matcher::{Offer, to_layout};
use crate::plan::PlanInput;
use crate::plan::budget::set_bits;
use crate::plan::preemption::Victims;
use crate::plan::reserved::MARGIN;
use crate::plan::resource_map::Interval;
use crate::policy::Standing;
use crate::queue::{JobClass, QueuePos};
use crate::{AttemptId, GroupRole, Placement, Resources, Spare};

/// Nodes on which a job can start, with the matcher's current choice.
pub(super) struct Start {
    pub interval: Interval,
    pub offers: Vec<Offer>,
    /// What the job counts for in its limits.
    pub load: Option<JobLoad>,
}

impl Pass {
    /// Starts a job that names no reservation, if there is any way. Returns whether it has.
    pub(super) fn start_anywhere(&mut self, input: &PlanInput, queued: &mut QueuedJob) -> bool {
        let mut automatic = self.automatic_reservations(input, queued.id, queued.class);
        automatic.retain(|_| queued.definition.spec.group.is_none());
        let mut places = automatic.into_iter().map(Some).chain([None]);
        let placement = places.find_map(|reservation| self.try_start(input, queued, reservation));
        let placement = placement.or_else(|| self.try_preempt(input, queued));
        placement
            .map(|placement| self.placements.push(placement))
            .is_some()
    }

    /// Starts a job in the reservation that it names, or gives it that reservation's backfill slot.
    pub(super) fn consider_in_reservation(
        &mut self,
        input: &PlanInput,
        queue_pos: QueuePos,
        mut queued: QueuedJob,
    ) -> ClassOutlook {
        let Some(own) = self.named_reservation(input, &queued) else {
            return ClassOutlook::SkipClass;
        };
        if !self.is_forecast
            && let Some(placement) = self.try_start(input, &mut queued, Some(own))
        {
            self.placements.push(placement);
            return ClassOutlook::TryNextJob;
        }
        self.give_slot_in_reservation(input, queue_pos, queued, own)
    }

    /// The reservation that the job names, if that holds now and the job may use it.
    pub(super) fn named_reservation(&self, input: &PlanInput, queued: &QueuedJob) -> Option<usize> {
        let (map, spec) = (&self.resource_map, queued.definition.spec);
        let name = spec.request.refinements.reservation.as_ref()?;
        let (index, reservation) = map
            .reservations
            .holding(map.now)
            .find(|(_, own)| own.spec.name == *name)?;
        input
            .policy()
            .may_use(reservation, spec, queued.definition.user)
            .then_some(index)
    }

    /// The job's interval if it started now with the matcher's choice. `None` if the reservation does not let it.
    pub(super) fn interval_for(
        &self,
        input: &PlanInput,
        queued: &QueuedJob,
        reservation: Option<usize>,
    ) -> Option<Interval> {
        let (map, min_time) = (&self.resource_map, queued.definition.spec.min_time());
        let mut limit = queued.time_limit(input, queued.matcher.choice);
        if let Some(own) = reservation {
            // Look a moment ahead, so that the job may still start when its placement is applied.
            let soon = map.reservations.to_wall(map.now).after(MARGIN);
            let cut = map
                .reservations
                .get(own)
                .time_limit(soon, limit, min_time)?;
            // A job that has not asked for the reservation loses no time by it, unless it accepts that.
            if !queued.class.is_reserved && cut != limit && min_time.is_none() {
                return None;
            }
            // The table makes its own cut, which may leave the job up to `MARGIN` more.
            limit = cut;
        }
        Some(Interval {
            reservation,
            ..map.starting_now(limit)
        })
    }

    /// Takes resources for the job now, with the first of its choices that fits. Returns `None` if none does.
    fn try_start(
        &mut self,
        input: &PlanInput,
        queued: &mut QueuedJob,
        reservation: Option<usize>,
    ) -> Option<Placement> {
        let start = self.find_start(input, queued, reservation)?;
        let full_limit = self.interval_for(input, queued, reservation)?.limit;
        let time_limit = start
            .interval
            .limit
            .filter(|_| start.interval.limit != full_limit);
        let spares = queued.definition.spec.resilience.spare;
        Some(Placement {
            time_limit,
            ..self.start(input, queued, start, spares)
        })
    }

    /// Finds nodes with the first of the job's choices that fits, and leaves that choice selected. A job with
    /// `--time-min` gets the longest time limit that lets it start.
    pub(super) fn find_start(
        &mut self,
        input: &PlanInput,
        queued: &mut QueuedJob,
        reservation: Option<usize>,
    ) -> Option<Start> {
        let (class, spec) = (queued.class, queued.definition.spec);
        let min_time = spec.start_limits.min_time.filter(|_| spec.group.is_none());
        let (licenses, mut furthest) = (Resources::from_gres(&spec.request.licenses), 0);
        let mut over_limit = Vec::new();
        for choice in queued.choices.clone() {
            queued.matcher.choose(choice, input.rules);
            let Some(full) = self.interval_for(input, queued, reservation) else {
                continue;
            };
            let (map, matcher) = (&mut self.resource_map, &queued.matcher);
            let shortest = Interval {
                limit: full.limit.into_iter().chain(min_time).min(),
                ..full
            };
            furthest = furthest.max(shortest.horizon());
            if !map.may_start(&class.min_request, shortest)
                || !map.has_licenses(&licenses, shortest)
            {
                continue;
            }
            let Some(offers) = map.place_now(matcher, shortest) else {
                map.summarize_free(class.min_request.jobs_per_core, shortest);
                continue;
            };
            let (interval, offers) = match shortest.limit == full.limit {
                true => (full, offers),
                false => map
                    .lengthen(matcher, &licenses, shortest, full)
                    .unwrap_or((shortest, offers)),
            };
            let (planned, definition) = (&self.start_counts, &queued.definition);
            match map.keep_within_limits(input, planned, definition, matcher, interval, offers) {
                Ok((offers, load)) => {
                    return Some(Start {
                        interval,
                        offers,
                        load,
                    });
                }
                Err(_) => over_limit.push(choice),
            }
        }
        // A job that waits for a limit gets no slot, and says nothing about the jobs of other users.
        queued.choices.retain(|choice| !over_limit.contains(choice));
        let failure = (queued
            .cache_key
            .filter(|_| over_limit.is_empty() && reservation.is_none()))
        .map(|key| (key, self.resource_map.last_slot_before(furthest)));
        self.failed_requests.extend(failure);
        None
    }

    /// Takes what has been found for the job, and as many of the spares that it wants as are free.
    pub(super) fn start(
        &mut self,
        input: &PlanInput,
        queued: &QueuedJob,
        start: Start,
        wanted_spares: Spare,
    ) -> Placement {
        let (map, matcher, definition) =
            (&mut self.resource_map, &queued.matcher, &queued.definition);
        let Start {
            interval,
            offers,
            load,
        } = start;
        let mut spares = map.choose_spares(matcher, interval, wanted_spares, &offers);
        map.limit_spares(
            input,
            &self.start_counts,
            definition,
            matcher,
            &offers,
            &mut spares,
        );
        self.start_counts.count_load(input.policy(), load.as_ref());
        self.start_counts.count(definition);
        self.started_loads.extend(load);
        if let Some(GroupRole::Extension(primary)) = definition.spec.group {
            self.extended.insert(primary);
        }
        let placement = Placement {
            job: queued.id,
            update_id: queued.job.update_id,
            choice: matcher.choice,
            layout: to_layout(&map.nodes, &offers),
            spares: to_layout(&map.nodes, &spares),
            reservation: interval
                .reservation
                .map(|own| map.reservations.get(own).spec.name.clone()),
            ..Placement::default()
        };
        self.shares += offers.len() + spares.len();
        map.start(map.booking(matcher, interval, &[offers, spares].concat()));
        placement
    }

    /// A cheap test of whether preemption could start a job of this class.
    pub(super) fn may_preempt(
        &self,
        input: &PlanInput,
        class: &JobClass,
        summary: PartitionSummary,
        interval: Interval,
    ) -> bool {
        if !self.has_preemption || !self.budget.allows_preemption(class.uid) {
            return false;
        }
        let qos = class.membership.map(|membership| membership.qos);
        let has_list = qos.is_some_and(|qos| !input.table.accounts().qos(qos).preempts.is_empty());
        let partitions = if has_list {
            summary.started
        } else {
            summary.above_victims
        };
        set_bits(partitions).any(|partition| {
            let may_help = |victims: &Victims| {
                victims.may_help(
                    Standing { partition, qos },
                    &class.min_request,
                    interval.horizon(),
                )
            };
            self.victims.as_ref().is_none_or(may_help)
        })
    }

    /// Starts the job on what its victims will free, if it may preempt enough jobs.
    fn try_preempt(&mut self, input: &PlanInput, queued: &mut QueuedJob) -> Option<Placement> {
        let (class, spec) = (queued.class, queued.definition.spec);
        let summary = self.partitions[&class.partitions_hash];
        let interval = self
            .resource_map
            .starting_now(class.time_limit.or(summary.shortest_default_time));
        if !spec.may_preempt()
            || queued.matcher.max_switches.is_some()
            || !self.may_preempt(input, class, summary, interval)
        {
            return None;
        }
        let work_before = self.resource_map.work();
        let mut choices = queued.choices.clone();
        choices.retain(|&choice| !queued.matcher.is_preference(choice));
        let placement = choices.into_iter().find_map(|choice| {
            queued.matcher.choose(choice, input.rules);
            let standing = Standing::new(choice.partition, spec);
            // A job whose slot has been cancelled for this one may have been all that was in the way.
            if self.cancel_slots_of_victims(input, standing)
                && let Some(placement) = self.try_start(input, queued, None)
            {
                return Some(placement);
            }
            queued.matcher.choose(choice, input.rules);
            self.preempt_with_choice(input, queued, standing)
        });
        self.budget
            .charge_preemption(class.uid, self.resource_map.work() - work_before);
        self.needs_another_pass |= placement.is_some();
        placement
    }

    fn preempt_with_choice(
        &mut self,
        input: &PlanInput,
        queued: &QueuedJob,
        standing: Standing,
    ) -> Option<Placement> {
        let interval = self.interval_for(input, queued, None)?;
        let (map, matcher) = (&mut self.resource_map, &queued.matcher);
        let victims = self.victims.get_or_insert_with(|| Victims::new(input, map));
        // A job with a range of nodes preempts no more than it must.
        let mut narrowed = matcher.clone();
        narrowed.fix_node_count(matcher.node_count_range().0 as u32);
        let found = victims.search(input, map, &narrowed, standing, interval);
        let found = found.or_else(|retry_after| {
            match matcher.request.max_nodes.and(matcher.request.tasks) {
                Some(_) => victims.search(input, map, matcher, standing, interval),
                None => Err(retry_after),
            }
        });
        let plan = match found {
            Ok(plan) => plan,
            Err(retry_after) => {
                let retry_at = retry_after.map(|after| input.now.uptime + after);
                self.retry_at = self.retry_at.into_iter().chain(retry_at).min();
                return None;
            }
        };
        let proposal = || {
            map.proposal(
                standing.partition,
                &map.booking(matcher, interval, &plan.offers),
            )
        };
        let load = input
            .policy()
            .check_proposal(&queued.definition, &self.start_counts, proposal)
            .ok()?;
        let victims = victims.commit(&plan, standing);
        self.shares += victims.len();
        // The victims should be told soon, and another pass follows at once. So the work of listing the running
        // jobs is taken from this pass's slots.
        self.budget
            .take_from_slots((LOOKUP_WORK * input.table.active().len()) as u64);
        let primary = |victim: &AttemptId| input.table.primary_of(victim.job).unwrap_or(victim.job);
        self.extended.extend(victims.iter().map(primary));
        let start = Start {
            interval: plan.interval,
            offers: plan.offers,
            load,
        };
        Some(Placement {
            victims,
            ..self.start(input, queued, start, Spare::default())
        })
    }
}
