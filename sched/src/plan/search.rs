//! Finds nodes for one job: now, or at the earliest possible time.

use super::bounds::OfferTotals;
use super::resource_map::{Booking, Interval, ResourceMap};
use super::switches::SwitchTree;
use super::timeline::UptimeMs;
use crate::matcher::{NodeMatcher, Offer};
use crate::{Node, Resources, Sharing, Spare};

impl ResourceMap {
    fn offer_now(
        &self,
        matcher: &NodeMatcher,
        position: usize,
        interval: Interval,
    ) -> Option<Offer> {
        let node = Some(&self.nodes[position]).filter(|node| node.takes_jobs())?;
        matcher.offer(position, node, &self.room_now(position, interval)?)
    }

    /// The nodes that may have room for the job, best first.
    fn node_order(
        &self,
        matcher: &NodeMatcher,
        interval: Interval,
    ) -> Box<dyn Iterator<Item = usize> + '_> {
        match matcher.request.sharing {
            Sharing::Overlap => Box::new(0..self.nodes.len()),
            Sharing::Shared | Sharing::Exclusive => self.open_nodes((
                interval.reservation,
                matcher.request.refinements.jobs_per_core,
            )),
        }
    }

    /// Finds nodes on which the job can start now without delaying any backfill slot. The search prefers
    /// nodes that are close in the tree of switches.
    pub fn place_now(&self, matcher: &NodeMatcher, interval: Interval) -> Option<Vec<Offer>> {
        let offer = |position| self.offer_now(matcher, position, interval);
        let first_choice = matcher.place(self.node_order(matcher, interval), offer)?;
        let tree = SwitchTree {
            nodes: &self.nodes,
            parents: &self.switch_parents,
        };
        tree.improve(matcher, first_choice, || {
            self.node_order(matcher, interval)
                .filter_map(offer)
                .collect()
        })
    }

    /// For a job that fits during `shortest`: the longest interval within `full` during which it fits too, with its
    /// nodes. `None` if there is no longer one. Each interval ends in whole seconds, shortly before a slot or a
    /// reservation begins.
    pub fn lengthen(
        &self,
        matcher: &NodeMatcher,
        licenses: &Resources,
        shortest: Interval,
        full: Interval,
    ) -> Option<(Interval, Vec<Offer>)> {
        let before = |start: UptimeMs| full.until(start - (start - full.from) % 1000);
        let starts = self
            .slot_starts_in(shortest.horizon()..full.horizon())
            .into_iter();
        let intervals = Vec::from_iter(
            starts
                .map(before)
                .filter(|cut| cut.limit > shortest.limit)
                .chain([full]),
        );
        let place = |&interval: &Interval| {
            self.place_now(matcher, interval)
                .filter(|_| self.has_licenses(licenses, interval))
        };
        let longest =
            intervals[..intervals.partition_point(|interval| place(interval).is_some())].last()?;
        Some((*longest, place(longest)?))
    }

    /// Chooses spares from the nodes that are free now, for a job that was placed on `chosen`. A job never
    /// waits for spares. It gets no spares if it requires all of its nodes by name, as no node could be
    /// replaced.
    pub fn choose_spares(
        &self,
        matcher: &NodeMatcher,
        interval: Interval,
        wanted: Spare,
        chosen: &[Offer],
    ) -> Vec<Offer> {
        let wanted = wanted.count_for(chosen.len());
        if wanted == 0
            || matcher.required().len() == chosen.len()
            || matcher.request.refinements.is_contiguous
        {
            return Vec::new();
        }
        let max_of = |field: fn(&Offer) -> u32| chosen.iter().map(field).max().unwrap_or(0);
        let is_other = |position: &usize| {
            chosen
                .binary_search_by_key(position, |offer| offer.position)
                .is_err()
        };
        let offers = self.node_order(matcher, interval).filter(is_other);
        let offers = offers.filter_map(|position| self.offer_now(matcher, position, interval));
        let (tasks, gpus) = (max_of(|offer| offer.tasks), max_of(|offer| offer.gpus));
        let mut spares = matcher.replacements(offers, tasks, gpus);
        spares.truncate(wanted);
        spares.sort_unstable_by_key(|spare| spare.position);
        spares
    }

    pub fn booking(&self, matcher: &NodeMatcher, interval: Interval, offers: &[Offer]) -> Booking {
        let share = |&offer: &Offer| {
            let mut resources = matcher.resources_for(&self.nodes, offer);
            let Node { profile, free, .. } = &self.nodes[offer.position];
            if resources.fractions.is_set() {
                let later = (interval.from > self.now)
                    .then(|| self.room_later(offer.position, interval))
                    .flatten();
                resources =
                    resources.on_gpu_with_room(later.as_ref().unwrap_or(free), &profile.capacity);
            }
            (offer.position, resources)
        };
        Booking {
            interval,
            resources: offers.iter().map(share).collect(),
            licenses: Resources::from_gres(&matcher.request.licenses),
        }
    }

    /// Finds the earliest booking for the job that begins at or after `interval.from`. Returns `None` if
    /// there is none before the time `before`, or if the pass's work exceeds `work_limit` first.
    ///
    /// The search sweeps through the times at which resources come free, and at each time recomputes how much
    /// of the job fits (the offer) only on the nodes that change then. The room on the other nodes can only
    /// have shrunk, so the totals of the offers are never too low. Once the totals are enough, the search
    /// recomputes all offers and tries to place the job.
    pub fn place_later(
        &self,
        matcher: &NodeMatcher,
        mut interval: Interval,
        before: Option<UptimeMs>,
        work_limit: u64,
    ) -> Option<Booking> {
        let node_count = self.nodes.len();
        let licenses = Resources::from_gres(&matcher.request.licenses);
        let suits = |&position: &usize| {
            let node = &self.nodes[position];
            node.takes_jobs() && matcher.idle_offer(position, node).is_some()
        };
        let mut suitable = match self.reservations.positions(interval.reservation) {
            Some(own) => Vec::from_iter(own.iter().copied().filter(suits)),
            None => Vec::from_iter((0..node_count).filter(suits)),
        };
        // Prefer the nodes that are busiest now, so that free nodes stay available to other jobs.
        suitable.sort_by_key(|&position| {
            let node = &self.nodes[position];
            (node.free.cores, node.profile.weight)
        });
        let licenses_position = (!licenses.others.is_empty()).then_some(node_count);
        let watched = suitable.iter().copied().chain(licenses_position);
        let times = |position| {
            self.change_times(position, interval.from)
                .chain([interval.from])
                .map(move |time| (time, position))
        };
        let is_in_time = |&(time, _): &(UptimeMs, usize)| before.is_none_or(|before| time < before);
        let mut changes = Vec::from_iter(watched.flat_map(times).filter(is_in_time));
        changes.sort_unstable();
        self.add_work(4 * node_count + 3 * changes.len());

        let mut totals = OfferTotals::new(node_count);
        for changed in changes.chunk_by(|a, b| a.0 == b.0) {
            interval.from = changed[0].0;
            let refresh = |totals: &mut OfferTotals, position: usize| {
                let room = self.room_later(position, interval);
                let offer =
                    room.and_then(|room| matcher.offer(position, &self.nodes[position], &room));
                totals.set(matcher, position, offer);
            };
            (changed.iter().filter(|change| change.1 < node_count))
                .for_each(|change| refresh(&mut totals, change.1));
            if totals.may_fit(matcher) && self.has_licenses(&licenses, interval) {
                self.add_work(suitable.len());
                for &position in &suitable {
                    if totals.get(position).is_some() {
                        refresh(&mut totals, position);
                    }
                }
                let offer = |position| totals.get(position);
                if let Some(offers) = matcher.place(suitable.iter().copied(), offer) {
                    return Some(self.booking(matcher, interval, &offers));
                }
            }
            if self.work() > work_limit {
                break;
            }
        }
        None
    }
}
