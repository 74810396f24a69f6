//! The search for one job's victims.
//!
//! It takes one victim after another, the cheapest first, until the urgent job fits. It then gives back every victim
//! that the job can do without, the dearest first. So no single victim of the result could be spared.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::{Eligible, PreemptionPlan, Victims};
use crate::matcher::{NodeMatcher, Offer};
use crate::plan::bounds::OfferTotals;
use crate::plan::resource_map::{Interval, ResourceMap};
use crate::{JobTable, Resources};

/// The most work that a search spends on attempts to place the job that its totals cannot rule out. Only a job that
/// needs certain nodes together, such as consecutive ones, makes many. Past the limit, the search tries at growing
/// intervals while it takes victims, and no longer moves the job in order to spare one.
const MAX_FAILED_WORK: usize = 200_000;

/// The room for one job while victims are taken and given back.
pub struct Search<'a> {
    table: &'a JobTable,
    map: &'a ResourceMap,
    matcher: &'a NodeMatcher<'a>,
    interval: Interval,
    victims: &'a Victims,
    eligible: &'a Eligible,
    /// By victim.
    is_taken: Vec<bool>,
    /// By position: what all jobs hold on the node, or `None` if no job may preempt there.
    used: Vec<OnceCell<Option<Resources>>>,
    totals: OfferTotals,
    /// The nodes that have had room, in the order in which they got it.
    order: Vec<usize>,
    is_in_order: Vec<bool>,
    /// Counts toward [`MAX_FAILED_WORK`].
    failed_work: usize,
}

impl<'a> Search<'a> {
    pub fn new(
        table: &'a JobTable,
        map: &'a ResourceMap,
        matcher: &'a NodeMatcher<'a>,
        interval: Interval,
        victims: &'a Victims,
        eligible: &'a Eligible,
    ) -> Self {
        map.add_work(map.nodes.len() / 2);
        Self {
            table,
            map,
            matcher,
            interval,
            victims,
            eligible,
            is_taken: vec![false; victims.all.len()],
            used: vec![OnceCell::new(); map.nodes.len()],
            totals: OfferTotals::new(map.nodes.len()),
            order: Vec::new(),
            is_in_order: vec![false; map.nodes.len()],
            failed_work: 0,
        }
    }

    /// Whether the job would fit if every eligible victim were taken. This costs far less than a search that fails.
    pub fn fits_without_all(&self) -> bool {
        self.matcher.fits_within(&self.map.nodes, |position| {
            self.map.add_work(2);
            self.matcher
                .idle_offer(position, &self.map.nodes[position])?;
            self.room_without_all(position)
        })
    }

    pub fn room_without_all(&self, position: usize) -> Option<Resources> {
        self.room(position, |_| true)
    }

    pub fn run(mut self) -> Option<PreemptionPlan> {
        let (map, victims, eligible) = (self.map, self.victims, self.eligible);
        let jobs_per_core = self.matcher.request.refinements.jobs_per_core;
        map.open_nodes((None, jobs_per_core))
            .for_each(|position| self.refresh(position));
        let (mut taken, mut step) = (0, 1);
        let offers = loop {
            let next = &eligible.order[taken..eligible.order.len().min(taken + step)];
            next.first()?;
            next.iter().for_each(|&victim| self.take(victim));
            taken += next.len();
            match self.place() {
                Some(offers) => break offers,
                None if self.failed_work > MAX_FAILED_WORK => step *= 2,
                None => {}
            }
        };
        // What costs nothing is given back last, as it may stand in for a victim.
        let is_free = |&victim: &usize| {
            let loses_nothing = |eviction| victims.all[victim].facts.loses_nothing(eviction);
            eligible.evictions[victim].is_some_and(loses_nothing) || victims.taken.contains(&victim)
        };
        let (free, dear): (Vec<_>, Vec<_>) =
            eligible.order[..taken].iter().copied().partition(is_free);
        let (offers, mut kept) = self.spare(offers, &dear);
        let (offers, awaited) = self.spare(offers, &free);
        kept.extend(awaited);
        Some(PreemptionPlan {
            offers,
            interval: self.interval,
            victims: kept,
        })
    }

    /// The room on a node without those of its eligible victims that `is_taken` selects.
    fn room(&self, position: usize, is_taken: impl Fn(usize) -> bool + Copy) -> Option<Resources> {
        let used = self.used[position].get_or_init(|| {
            let node = &self.map.nodes[position];
            let is_usable = node.takes_jobs() && !self.victims.prefilling.contains(node.id);
            self.map
                .used_for_preemption(self.table, position)
                .filter(|_| is_usable)
        });
        let freed = self.victims.on_node[position]
            .iter()
            .filter_map(move |&(victim, ref held)| {
                let eviction = is_taken(victim).then(|| self.eligible.evictions[victim])??;
                Some((eviction.freed(held), &self.victims.all[victim].end))
            });
        self.map
            .room_without(position, self.interval, used.clone()?, freed)
    }

    fn refresh(&mut self, position: usize) {
        let room = self.room(position, |victim| self.is_taken[victim]);
        let offer = room.and_then(|room| {
            self.matcher
                .offer(position, &self.map.nodes[position], &room)
        });
        self.totals.set(self.matcher, position, offer);
        if offer.is_some() && !std::mem::replace(&mut self.is_in_order[position], true) {
            self.order.push(position);
        }
    }

    fn take(&mut self, victim: usize) {
        self.is_taken[victim] = true;
        for &position in self.victims.positions_of(victim) {
            self.refresh(position);
        }
    }

    fn give_back(&mut self, victims: &[usize]) {
        victims
            .iter()
            .for_each(|&victim| self.is_taken[victim] = false);
        for &victim in victims {
            for &position in self.victims.positions_of(victim) {
                // A node without room gets none by this.
                if self.totals.get(position).is_some() {
                    self.refresh(position);
                }
            }
        }
    }

    fn place(&mut self) -> Option<Vec<Offer>> {
        if !self.totals.may_fit(self.matcher) {
            return None;
        }
        self.map.add_work(self.order.len());
        let offers = self.matcher.place(self.order.iter().copied(), |position| {
            self.totals.get(position)
        });
        if offers.is_none() {
            self.failed_work += self.order.len();
        }
        offers
    }

    /// Gives back the victims that the job can do without, and returns its nodes and the other victims.
    fn spare(&mut self, mut offers: Vec<Offer>, taken: &[usize]) -> (Vec<Offer>, Vec<usize>) {
        let by_position = |offers: &[Offer]| {
            BTreeMap::from_iter(offers.iter().map(|offer| (offer.position, *offer)))
        };
        let (victims, mut placed) = (self.victims, by_position(&offers));
        let is_near = |&victim: &usize| {
            victims
                .positions_of(victim)
                .iter()
                .any(|position| placed.contains_key(position))
        };
        let (near, elsewhere): (Vec<_>, Vec<_>) = taken.iter().copied().partition(is_near);
        self.give_back(&elsewhere);
        let mut kept = Vec::new();
        for victim in near.into_iter().rev() {
            self.give_back(&[victim]);
            let still_fits = |position: &usize| {
                placed.get(position).is_none_or(|own: &Offer| {
                    let room = self.totals.get(*position);
                    room.is_some_and(|room| room.tasks >= own.tasks && room.gpus >= own.gpus)
                })
            };
            if victims.positions_of(victim).iter().all(still_fits) {
                continue;
            } else if self.failed_work <= MAX_FAILED_WORK
                && let Some(others) = self.place()
            {
                (placed, offers) = (by_position(&others), others);
            } else {
                self.take(victim);
                kept.push(victim);
            }
        }
        (offers, kept)
    }
}
