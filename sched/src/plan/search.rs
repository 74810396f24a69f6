//! Finds nodes for one job: now, or at the earliest possible time.

use std::collections::BTreeMap;

use super::bounds::OfferTotals;
use super::resource_map::{Booking, Interval, ResourceMap};
use super::timeline::UptimeMs;
use crate::matcher::{NodeMatcher, Offer};
use crate::{Resources, Sharing, Spare};

impl ResourceMap {
    fn offer_now(
        &self,
        matcher: &NodeMatcher,
        position: usize,
        interval: Interval,
    ) -> Option<Offer> {
        let node = Some(&self.nodes[position]).filter(|node| node.takes_jobs())?;
        let free = self.free_until(position, interval.horizon());
        matcher.offer(position, node, &free)
    }

    /// The nodes that may have room for the job, best first.
    fn node_order(&self, matcher: &NodeMatcher) -> Box<dyn Iterator<Item = usize> + '_> {
        match matcher.request.sharing {
            Sharing::Overlap => Box::new(0..self.nodes.len()),
            Sharing::Shared | Sharing::Exclusive => Box::new(self.open_nodes()),
        }
    }

    /// Finds nodes on which the job can start now without delaying any backfill slot. The search prefers
    /// nodes under one switch, and otherwise uses as few switches as it can.
    pub fn place_now(&self, matcher: &NodeMatcher, interval: Interval) -> Option<Vec<Offer>> {
        let offer = |position| self.offer_now(matcher, position, interval);
        let first_choice = matcher.place(self.node_order(matcher), offer)?;
        let switch = |offer: &Offer| self.nodes[offer.position].profile.switch;
        let is_under_first = |offer: &Offer| switch(offer) == switch(&first_choice[0]);
        if first_choice.iter().all(is_under_first) {
            return Some(first_choice);
        }
        let mut switches = BTreeMap::<_, Vec<Offer>>::new();
        for offer in self.node_order(matcher).filter_map(offer) {
            switches.entry(switch(&offer)).or_default().push(offer);
        }
        let without_switch = switches.remove(&None).unwrap_or_default();
        let mut switches = Vec::from_iter(switches.into_values());
        let tasks = |offer: &Offer| u64::from(offer.tasks);
        switches.sort_by_cached_key(|offers| offers.iter().map(tasks).sum::<u64>());
        // Of the switches that have enough room, take the one with the least, which leaves the larger ones
        // for wider jobs. A job with a range of nodes does not accept fewer nodes just to stay under one
        // switch.
        let under_one = switches.iter().find_map(|offers| {
            let is_under = |offer: &Offer| switch(offer) == switch(&offers[0]);
            let order = offers.iter().map(|offer| offer.position);
            let placed = matcher.place(order, |position| offer(position).filter(is_under))?;
            let is_enough =
                matcher.request.max_nodes.is_none() || placed.len() >= first_choice.len();
            is_enough.then_some(placed)
        });
        let roomiest_first = switches.iter().rev().flatten().chain(&without_switch);
        let under_few = || matcher.place(roomiest_first.map(|offer| offer.position), offer);
        under_one.or_else(under_few).or(Some(first_choice))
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
        if wanted == 0 || matcher.required().len() == chosen.len() {
            return Vec::new();
        }
        let max_of = |field: fn(&Offer) -> u32| chosen.iter().map(field).max().unwrap_or(0);
        let is_other = |position: &usize| {
            chosen
                .binary_search_by_key(position, |offer| offer.position)
                .is_err()
        };
        let offers = self.node_order(matcher).filter(is_other);
        let offers = offers.filter_map(|position| self.offer_now(matcher, position, interval));
        let (tasks, gpus) = (max_of(|offer| offer.tasks), max_of(|offer| offer.gpus));
        let mut spares = matcher.replacements(offers, tasks, gpus);
        spares.truncate(wanted);
        spares.sort_unstable_by_key(|spare| spare.position);
        spares
    }

    pub fn booking(&self, matcher: &NodeMatcher, interval: Interval, offers: &[Offer]) -> Booking {
        let share = |&offer: &Offer| (offer.position, matcher.resources_for(&self.nodes, offer));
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
        let mut suitable = Vec::from_iter((0..node_count).filter(suits));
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
                let free = self.free_between(position, interval.from, interval.horizon());
                let offer = matcher.offer(position, &self.nodes[position], &free);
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
