//! Plans the components of a heterogeneous job as one: all start now, or all get a slot at the same time.

use std::collections::BTreeSet;

use super::starting::Start;
use super::{BackfillSlot, Pass, QueuedJob};
use crate::matcher::{fit_together, scarcest_first};
use crate::plan::PlanInput;
use crate::plan::resource_map::{Booking, Interval};
use crate::policy::Standing;
use crate::queue::QueuePos;
use crate::{JobId, JobSpec, Node, Placement, Resources, Spare};

/// The search for a time at which all components fit gives up after this many tries.
const MAX_ROUNDS: usize = 16;

/// The components, in the order in which they are placed.
struct Components<'a> {
    jobs: Vec<QueuedJob<'a>>,
    reservation: Option<usize>,
    /// The licences of all of them.
    licenses: Resources,
}

impl Pass {
    /// Starts the heterogeneous job whose primary is at `queue_pos`, or gives it a slot, if either is possible.
    pub(super) fn consider_components(&mut self, input: &PlanInput, queue_pos: QueuePos) {
        let Some(mut components) = self.components(input, queue_pos.1) else {
            return;
        };
        if !self.is_forecast
            && let Some(placement) = self.start_components(input, &mut components)
        {
            return self.placements.push(placement);
        }
        let specs = Vec::from_iter(components.jobs.iter().map(|job| &**job.definition.spec));
        let has_room = |job: &QueuedJob| {
            job.choices
                .iter()
                .any(|choice| self.slot_quota.has_room(choice.partition))
        };
        if !components.jobs.iter().any(has_room)
            || components.jobs.iter().any(|job| job.choices.is_empty())
            || components.reservation.is_some()
            || !input.rules.all_licenses().covers(&components.licenses)
            || !fit_together(
                &specs,
                input.rules,
                &self.resource_map.nodes,
                Node::takes_jobs,
            )
        {
            return;
        }
        self.last_protected = Some(queue_pos);
        let blocking = components
            .jobs
            .iter()
            .filter(|job| self.blocks_under_fcfs(input, job));
        if blocking.count() == 0
            && let Some(booking) = self.find_common_time(input, &mut components)
        {
            let (first, from) = (&components.jobs[0], booking.interval.from);
            let standing = Standing::new(first.matcher.choice.partition, first.definition.spec);
            self.book_slot(
                queue_pos,
                BackfillSlot {
                    standing,
                    booking,
                    class_id: None,
                },
            );
            for partition in BTreeSet::from_iter(
                components
                    .jobs
                    .iter()
                    .map(|job| job.matcher.choice.partition),
            ) {
                self.count_slot(input, partition, from);
            }
        }
    }

    /// `None` unless every component could start if nodes were free.
    fn components<'a>(&mut self, input: &PlanInput<'a>, primary: JobId) -> Option<Components<'a>> {
        let (mut planned, mut jobs) = (self.start_counts.clone(), Vec::new());
        for id in input.table.components(primary).map(JobId) {
            let (job, _) = input.table.get(id)?;
            (job.allocation.is_none() && job.deferred.is_none() && !job.state().has_ended())
                .then_some(())?;
            let mut queued = self.queued_job(input, id, &planned)?;
            let least =
                input
                    .policy()
                    .min_load(&queued.definition, &planned, queued.choices[0].partition);
            planned.count_load(input.policy(), least.as_ref());
            queued.primary_time = jobs
                .first()
                .map(|first: &QueuedJob| first.time_limit(input, first.choices[0]));
            planned.count(&queued.definition);
            jobs.push(queued);
        }
        let reservation = match jobs[0].class.is_reserved {
            true => Some(self.named_reservation(input, &jobs[0])?),
            false => None,
        };
        let specs: Vec<&JobSpec> = jobs.iter().map(|job| &**job.definition.spec).collect();
        let order = scarcest_first(&specs, input.rules, &self.resource_map.nodes);
        let choices: usize = jobs.iter().map(|job| job.choices.len()).sum();
        self.resource_map
            .add_work(4 * choices * self.resource_map.nodes.len());
        let mut licenses = Resources::default();
        specs
            .iter()
            .for_each(|spec| licenses += &Resources::from_gres(&spec.request.licenses));
        jobs.sort_by_key(|job| {
            order
                .iter()
                .position(|&index| index as u64 == job.id.0 - primary.0)
        });
        Some(Components {
            jobs,
            reservation,
            licenses,
        })
    }

    fn start_components(
        &mut self,
        input: &PlanInput,
        components: &mut Components,
    ) -> Option<Placement> {
        let (counts_before, mut taken) = (self.start_counts.clone(), BTreeSet::new());
        let starts = components.jobs.iter_mut().map(|job| {
            job.matcher.nodes_of_group.clone_from(&taken);
            let start = self.find_start(input, job, components.reservation)?;
            taken.extend(
                start
                    .offers
                    .iter()
                    .map(|offer| self.resource_map.nodes[offer.position].id),
            );
            self.start_counts
                .count_load(input.policy(), start.load.as_ref());
            self.resource_map
                .has_licenses(&components.licenses, start.interval)
                .then_some(start)
        });
        let starts: Option<Vec<Start>> = starts.collect();
        self.start_counts = counts_before;
        let started = components.jobs.iter().zip(starts?);
        let mut placements = Vec::from_iter(
            started.map(|(job, start)| self.start(input, job, start, Spare::default())),
        );
        placements.sort_by_key(|placement| placement.job);
        let components = placements.split_off(1);
        Some(Placement {
            components,
            ..placements.pop()?
        })
    }

    /// One booking for all components, at the earliest time at which each has its nodes.
    fn find_common_time(
        &mut self,
        input: &PlanInput,
        components: &mut Components,
    ) -> Option<Booking> {
        self.resource_map
            .build_timelines(input.table, input.now.uptime);
        let (map, first) = (&self.resource_map, &components.jobs[0]);
        let mut interval = map.starting_now(first.time_limit(input, first.choices[0]));
        'rounds: for _ in 0..MAX_ROUNDS {
            let mut resources = Vec::<(usize, Resources)>::new();
            for job in &mut components.jobs {
                job.matcher.nodes_of_group = resources
                    .iter()
                    .map(|&(position, _)| map.nodes[position].id)
                    .collect();
                let bookings = job.choices.iter().filter_map(|&choice| {
                    job.matcher.choose(choice, input.rules);
                    Some((
                        choice,
                        map.place_later(&job.matcher, interval, None, self.budget.limit)?,
                    ))
                });
                let (choice, booking) =
                    bookings.min_by_key(|(_, booking)| booking.interval.from)?;
                job.matcher.choose(choice, input.rules);
                if booking.interval.from > interval.from {
                    interval = Interval {
                        from: booking.interval.from,
                        ..interval
                    };
                    continue 'rounds;
                }
                resources.extend(booking.resources);
            }
            let licenses = components.licenses.clone();
            if !map.has_licenses(&licenses, interval) {
                interval.from = map.change_times(map.nodes.len(), interval.from).min()?;
                continue;
            }
            return Some(Booking {
                interval,
                resources,
                licenses,
            });
        }
        None
    }
}
