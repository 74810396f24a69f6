//! Chooses the victims for a job that may preempt others.
//!
//! The search frees one job after another, the cheapest first, until the urgent job fits. It then gives back every
//! victim that the job can do without, the dearest first. So no single victim of the result could be spared.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use banyan_base::NodeSet;

use super::PlanInput;
use super::bounds::{FreeSummary, OfferTotals};
use super::reserved::positions_by_id;
use super::resource_map::{Interval, ResourceMap};
use super::timeline::UptimeMs;
use crate::matcher::{NodeMatcher, Offer};
use crate::policy::Standing;
use crate::queue::MinRequest;
use crate::table::{Eviction, VictimFacts};
use crate::{AttemptId, Resources};

/// The units of work for looking a running job up.
const LOOKUP_WORK: usize = 40;

/// A running job whose resources some job could take.
struct Victim {
    attempt: AttemptId,
    facts: VictimFacts,
    /// Its entries in [`Victims::shares`].
    shares: Range<usize>,
    /// When the timelines assume that it ends.
    end: UptimeMs,
}

/// The victims that jobs of one standing may take, cheapest first.
struct Eligible {
    evictions: Vec<(usize, Eviction)>,
    /// The longest that any of them takes to leave.
    longest_wait: Duration,
    /// The time until there may be more.
    retry_after: Option<Duration>,
}

/// The running jobs, as victims. It is built when a pass first needs it.
pub struct Victims {
    all: Vec<Victim>,
    /// What each victim holds on each of its nodes, with the node's position.
    shares: Vec<(usize, Resources)>,
    /// On these nodes a prefilled job would take what a victim frees.
    prefilling: NodeSet,
    eligible: BTreeMap<Standing, Eligible>,
    /// The victims that this pass has given to a job.
    taken: BTreeSet<usize>,
    /// What failed searches have found to be free without any victim, by standing, jobs per core, and the last
    /// start of a slot that the job would have overlapped.
    summaries: BTreeMap<(Standing, Option<u32>, UptimeMs), FreeSummary>,
}

/// Where a job can start once its victims have left.
pub struct PreemptionPlan {
    pub offers: Vec<Offer>,
    /// The job's interval, with the time that it may have to wait.
    pub interval: Interval,
    victims: Vec<usize>,
}

/// The room for one job while victims are taken and given back.
struct Search<'a> {
    input: &'a PlanInput<'a>,
    map: &'a ResourceMap,
    matcher: &'a NodeMatcher<'a>,
    interval: Interval,
    victims: &'a Victims,
    /// By position.
    nodes: Vec<NodeUse>,
    totals: OfferTotals,
    /// The nodes that have had room, in the order in which they got it.
    order: Vec<usize>,
}

/// What a [`Search`] knows of one node.
#[derive(Clone, Default)]
struct NodeUse {
    /// What all jobs hold here, or `None` if the job cannot have the node. It is set when first needed.
    used: OnceCell<Option<Resources>>,
    /// The victims that are taken, each with what it frees here.
    freed: Vec<(usize, Resources)>,
    is_in_order: bool,
}

impl Search<'_> {
    fn room(&self, position: usize) -> Option<Resources> {
        let (node, NodeUse { used, freed, .. }) =
            (&self.map.nodes[position], &self.nodes[position]);
        let used = used.get_or_init(|| {
            let is_usable = node.takes_jobs() && !self.victims.prefilling.contains(node.id);
            let used = self.map.used_for_preemption(self.input.table, position);
            used.filter(|_| is_usable)
        });
        let freed = freed
            .iter()
            .map(|(victim, resources)| (resources, self.victims.all[*victim].end));
        self.map
            .room_without(position, self.interval, used.clone()?, freed)
    }

    fn refresh(&mut self, position: usize) {
        let offer = self.room(position).and_then(|room| {
            self.matcher
                .offer(position, &self.map.nodes[position], &room)
        });
        self.totals.set(self.matcher, position, offer);
        if offer.is_some() && !std::mem::replace(&mut self.nodes[position].is_in_order, true) {
            self.order.push(position);
        }
    }

    fn take(&mut self, (victim, eviction): (usize, Eviction)) {
        for (position, held) in self.victims.shares_of(victim) {
            self.nodes[*position]
                .freed
                .push((victim, eviction.freed(held)));
            self.refresh(*position);
        }
    }

    fn give_back(&mut self, victims: &[(usize, Eviction)]) {
        let mut positions = Vec::new();
        for &(victim, _) in victims {
            for &(position, _) in self.victims.shares_of(victim) {
                self.nodes[position]
                    .freed
                    .retain(|&(other, _)| other != victim);
                positions.push(position);
            }
        }
        positions.sort_unstable();
        positions.dedup();
        positions
            .into_iter()
            .for_each(|position| self.refresh(position));
    }

    fn place(&self) -> Option<Vec<Offer>> {
        if !self.totals.may_fit(self.matcher) {
            return None;
        }
        self.map.add_work(self.order.len());
        self.matcher.place(self.order.iter().copied(), |position| {
            self.totals.get(position)
        })
    }

    /// Gives back the victims that the job can do without, and returns its nodes and the other victims.
    fn spare(
        &mut self,
        mut offers: Vec<Offer>,
        taken: &[(usize, Eviction)],
    ) -> (Vec<Offer>, Vec<usize>) {
        let by_position = |offers: &[Offer]| {
            BTreeMap::from_iter(offers.iter().map(|offer| (offer.position, *offer)))
        };
        let mut placed = by_position(&offers);
        let is_near = |&&(victim, _): &&(usize, Eviction)| {
            self.victims
                .shares_of(victim)
                .iter()
                .any(|share| placed.contains_key(&share.0))
        };
        let (near, elsewhere): (Vec<_>, Vec<_>) = taken.iter().partition(is_near);
        self.give_back(&elsewhere);
        let mut kept = Vec::new();
        for (victim, eviction) in near.into_iter().rev() {
            self.give_back(&[(victim, eviction)]);
            let still_fits = |(position, _): &(usize, Resources)| {
                placed.get(position).is_none_or(|own: &Offer| {
                    self.totals
                        .get(*position)
                        .is_some_and(|room| room.tasks >= own.tasks && room.gpus >= own.gpus)
                })
            };
            if self.victims.shares_of(victim).iter().all(still_fits) {
                continue;
            } else if let Some(others) = self.place() {
                (placed, offers) = (by_position(&others), others);
            } else {
                self.take((victim, eviction));
                kept.push(victim);
            }
        }
        (offers, kept)
    }
}

impl Victims {
    pub fn new(input: &PlanInput, map: &mut ResourceMap) -> Self {
        let (table, now) = (input.table, input.now.uptime);
        let (positions, mut all, mut shares) =
            (positions_by_id(&map.nodes), Vec::new(), Vec::new());
        for id in table.active() {
            let Some((attempt, facts)) = table.victim_facts(input.rules, now, id) else {
                continue;
            };
            let first = shares.len();
            for (node, (_, share)) in attempt
                .remaining
                .iter()
                .filter(|(_, (_, share))| share.cores > 0)
            {
                let position = positions.get(node.0 as usize).copied().flatten();
                shares
                    .extend(position.map(|position| (position, attempt.held(share).into_owned())));
            }
            all.push(Victim {
                attempt: attempt.id,
                facts,
                shares: first..shares.len(),
                end: map.end_after(now, facts.time_left, facts.elapsed),
            });
        }
        map.add_overhead(LOOKUP_WORK * table.active().len());
        Self {
            all,
            shares,
            prefilling: table.nodes_with_queued_jobs(),
            eligible: BTreeMap::new(),
            taken: BTreeSet::new(),
            summaries: BTreeMap::new(),
        }
    }

    fn shares_of(&self, victim: usize) -> &[(usize, Resources)] {
        &self.shares[self.all[victim].shares.clone()]
    }

    fn find_eligible(&self, input: &PlanInput, standing: Standing) -> Eligible {
        let (policy, mut evictions) = (input.policy(), Vec::new());
        let mut retry_after = None;
        for (index, victim) in self.all.iter().enumerate() {
            match victim.facts.eviction(policy, standing) {
                Ok(eviction) => evictions.push((index, eviction)),
                Err(exempt_for) => retry_after = retry_after.into_iter().chain(exempt_for).min(),
            }
        }
        // First the jobs that lose nothing more, then the lowest tier, the lowest QOS, and the least work lost.
        evictions.sort_by_cached_key(|&(index, eviction)| {
            let facts @ VictimFacts {
                standing, elapsed, ..
            } = self.all[index].facts;
            let is_free = facts.loses_nothing(eviction);
            let qos_priority = standing.qos.map(|qos| policy.accounts.qos(qos).priority);
            (
                !is_free,
                input.rules.partitions[standing.partition].tier,
                qos_priority,
                elapsed,
                Reverse(index),
            )
        });
        let waits = evictions.iter().map(|&(index, eviction)| match eviction {
            Eviction::Await => {
                self.all[index].facts.time_left.unwrap_or_default() + input.rules.kill_grace
            }
            Eviction::Suspend => Duration::ZERO,
            Eviction::Stop(_, grace) => grace + input.rules.kill_grace,
        });
        Eligible {
            longest_wait: waits.max().unwrap_or_default(),
            evictions,
            retry_after,
        }
    }

    /// Whether preemption might let such a job start, judging by what failed searches have found.
    pub fn may_help(
        &self,
        standing: Standing,
        min_request: &MinRequest,
        horizon: UptimeMs,
    ) -> bool {
        let key = |time| (standing, min_request.jobs_per_core, time);
        let summary = self.summaries.range(key(0)..key(horizon)).next_back();
        self.eligible
            .get(&standing)
            .is_none_or(|known| !known.evictions.is_empty())
            && summary.is_none_or(|(_, summary)| summary.may_fit(min_request))
    }

    /// Finds nodes and victims for the job, with the matcher's current choice. The error is the time after which
    /// there may be more victims.
    pub fn search(
        &mut self,
        input: &PlanInput,
        map: &ResourceMap,
        matcher: &NodeMatcher,
        standing: Standing,
        mut interval: Interval,
    ) -> Result<PreemptionPlan, Option<Duration>> {
        if !self.eligible.contains_key(&standing) {
            map.add_work(8 * self.all.len());
            self.eligible
                .insert(standing, self.find_eligible(input, standing));
        }
        let Eligible {
            evictions,
            longest_wait,
            retry_after,
        } = &self.eligible[&standing];
        let retry_after = *retry_after;
        interval.limit = interval.limit.map(|limit| limit + *longest_wait);
        if evictions.is_empty()
            || !map.has_licenses(&Resources::from_gres(&matcher.request.licenses), interval)
        {
            return Err(retry_after);
        }
        map.add_work(map.nodes.len() / 4);
        let mut search = Search {
            input,
            map,
            matcher,
            interval,
            victims: self,
            nodes: vec![NodeUse::default(); map.nodes.len()],
            totals: OfferTotals::new(map.nodes.len()),
            order: Vec::new(),
        };
        let jobs_per_core = matcher.request.refinements.jobs_per_core;
        map.open_nodes((None, jobs_per_core))
            .for_each(|position| search.refresh(position));
        for (place, &eviction) in evictions.iter().enumerate() {
            search.take(eviction);
            if let Some(offers) = search.place() {
                // What costs nothing is given back last, as it may stand in for a victim.
                let is_free = |&&(victim, eviction): &&(usize, Eviction)| {
                    self.all[victim].facts.loses_nothing(eviction) || self.taken.contains(&victim)
                };
                let (free, dear): (Vec<_>, Vec<_>) = evictions[..=place].iter().partition(is_free);
                let (offers, mut victims) = search.spare(offers, &dear);
                let (offers, awaited) = search.spare(offers, &free);
                victims.extend(awaited);
                return Ok(PreemptionPlan {
                    offers,
                    interval,
                    victims,
                });
            }
        }
        let rooms = (0..map.nodes.len())
            .filter(|&position| search.nodes[position].used.get().is_some())
            .filter_map(|position| Some((position, search.room(position)?)));
        let summary = map.summarize(jobs_per_core, rooms);
        // The summary holds for the jobs that would overlap the same slots after the same wait.
        let last_slot = map
            .last_slot_before(interval.horizon())
            .saturating_sub(longest_wait.as_millis() as UptimeMs);
        self.summaries
            .insert((standing, jobs_per_core, last_slot), summary);
        Err(retry_after)
    }

    /// Records that the plan is carried out, and returns its victims.
    pub fn commit(&mut self, plan: &PreemptionPlan) -> Vec<AttemptId> {
        let is_new = |index: &&usize| !self.taken.contains(index);
        let new = BTreeSet::from_iter(plan.victims.iter().filter(is_new).copied());
        self.taken.extend(&new);
        // They cost nothing any more, so later jobs look at them first.
        for eligible in self.eligible.values_mut() {
            let reach = eligible
                .evictions
                .iter()
                .enumerate()
                .filter(|(_, (index, _))| new.contains(index));
            let end = reach
                .take(new.len())
                .last()
                .map_or(0, |(place, _)| place + 1);
            eligible.evictions[..end].sort_by_key(|(index, _)| !new.contains(index));
        }
        plan.victims
            .iter()
            .map(|&index| self.all[index].attempt)
            .collect()
    }
}
