//! Chooses the victims for a job that may preempt others.

mod search;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use banyan_base::NodeSet;

use self::search::Search;
use super::PlanInput;
use super::bounds::FreeSummary;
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
    /// Its entries in [`Victims::positions`].
    positions: Range<usize>,
    /// When the timelines assume that it ends.
    end: UptimeMs,
}

/// The victims that jobs of one standing may take.
struct Eligible {
    /// The cheapest comes first.
    order: Vec<usize>,
    /// For each of all victims: how it would be evicted, if it is eligible.
    evictions: Vec<Option<Eviction>>,
    /// The longest that any of them takes to leave.
    longest_wait: Duration,
    /// The time until there may be more.
    retry_after: Option<Duration>,
}

/// The running jobs, as victims. It is built when a pass first needs it.
pub struct Victims {
    all: Vec<Victim>,
    /// The positions of each victim's nodes.
    positions: Vec<usize>,
    /// For each node: its victims, each with what it holds there.
    on_node: Vec<Vec<(usize, Resources)>>,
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

impl Victims {
    pub fn new(input: &PlanInput, map: &mut ResourceMap) -> Self {
        let (table, now) = (input.table, input.now.uptime);
        let position_of = positions_by_id(&map.nodes);
        let (mut all, mut positions) = (Vec::with_capacity(table.active().len()), Vec::new());
        let mut on_node = vec![Vec::new(); map.nodes.len()];
        for id in table.active() {
            let Some((attempt, facts)) = table.victim_facts(input.rules, now, id) else {
                continue;
            };
            let first = positions.len();
            for (node, (_, share)) in attempt
                .remaining
                .iter()
                .filter(|(_, (_, share))| share.cores > 0)
            {
                if let Some(&Some(position)) = position_of.get(node.0 as usize) {
                    positions.push(position);
                    on_node[position].push((all.len(), attempt.held(share).into_owned()));
                }
            }
            all.push(Victim {
                attempt: attempt.id,
                facts,
                positions: first..positions.len(),
                end: map.end_after(now, facts.time_left, facts.elapsed),
            });
        }
        map.add_overhead(LOOKUP_WORK * table.active().len());
        Self {
            all,
            positions,
            on_node,
            prefilling: table.nodes_with_queued_jobs(),
            eligible: BTreeMap::new(),
            taken: BTreeSet::new(),
            summaries: BTreeMap::new(),
        }
    }

    fn positions_of(&self, victim: usize) -> &[usize] {
        &self.positions[self.all[victim].positions.clone()]
    }

    fn find_eligible(&self, input: &PlanInput, standing: Standing) -> Eligible {
        let (policy, mut retry_after) = (input.policy(), None);
        let evictions = Vec::from_iter(self.all.iter().map(|victim| {
            let eviction = victim.facts.eviction(policy, standing);
            retry_after = retry_after
                .into_iter()
                .chain(eviction.err().flatten())
                .min();
            eviction.ok()
        }));
        let eligible = evictions.iter().enumerate();
        let mut eligible =
            Vec::from_iter(eligible.filter_map(|(index, &eviction)| Some((index, eviction?))));
        // First the jobs that lose nothing more, then the lowest tier, the lowest QOS, and the least work lost.
        eligible.sort_by_cached_key(|&(index, eviction)| {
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
        let waits = eligible.iter().map(|&(index, eviction)| match eviction {
            Eviction::Await => {
                self.all[index].facts.time_left.unwrap_or_default() + input.rules.kill_grace
            }
            Eviction::Suspend => Duration::ZERO,
            Eviction::Stop(_, grace) => grace + input.rules.kill_grace,
        });
        Eligible {
            longest_wait: waits.max().unwrap_or_default(),
            order: eligible.into_iter().map(|(index, _)| index).collect(),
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
            .is_none_or(|known| !known.order.is_empty())
            && summary.is_none_or(|(_, summary)| summary.may_fit(min_request))
    }

    /// Finds nodes and victims for the job, with the matcher's current choice. The error is the time after which
    /// there may be more victims.
    pub fn search(
        &mut self,
        input: &PlanInput,
        map: &mut ResourceMap,
        matcher: &NodeMatcher,
        standing: Standing,
        mut interval: Interval,
    ) -> Result<PreemptionPlan, Option<Duration>> {
        if !self.eligible.contains_key(&standing) {
            map.add_overhead(8 * self.all.len());
            self.eligible
                .insert(standing, self.find_eligible(input, standing));
        }
        let eligible = &self.eligible[&standing];
        let Eligible {
            longest_wait,
            retry_after,
            ..
        } = *eligible;
        interval.limit = interval.limit.map(|limit| limit + longest_wait);
        if eligible.order.is_empty()
            || !map.has_licenses(&Resources::from_gres(&matcher.request.licenses), interval)
        {
            return Err(retry_after);
        }
        let search = Search::new(input.table, map, matcher, interval, self, eligible);
        if search.fits_without_all() {
            return search.run().ok_or(retry_after);
        }
        // The summary holds for the jobs that would overlap the same slots after the same wait.
        let last_slot = map
            .last_slot_before(interval.horizon())
            .saturating_sub(longest_wait.as_millis() as UptimeMs);
        let jobs_per_core = matcher.request.refinements.jobs_per_core;
        let key = (standing, jobs_per_core, last_slot);
        let room = |position| Some((position, search.room_without_all(position)?));
        let summarize = || map.summarize(jobs_per_core, (0..map.nodes.len()).filter_map(room));
        let summary = (!self.summaries.contains_key(&key)).then(summarize);
        self.summaries.extend(summary.map(|summary| (key, summary)));
        Err(retry_after)
    }

    /// Records that the plan of a job with this standing is carried out, and returns its victims.
    pub fn commit(&mut self, plan: &PreemptionPlan, standing: Standing) -> Vec<AttemptId> {
        let is_new = |index: &&usize| !self.taken.contains(index);
        let new = BTreeSet::from_iter(plan.victims.iter().filter(is_new).copied());
        self.taken.extend(&new);
        for &index in &new {
            let Some(eviction) = self.eligible[&standing].evictions[index] else {
                continue;
            };
            self.all[index].facts.record(eviction);
            // A job that could not have stopped this victim can now have what the urgent job leaves of it.
            let is_stop = |eviction| matches!(eviction, Some(Eviction::Stop(..)));
            if is_stop(Some(eviction)) {
                self.eligible
                    .retain(|_, known| is_stop(known.evictions[index]));
            }
        }
        self.summaries
            .retain(|(standing, ..), _| self.eligible.contains_key(standing));
        // They cost nothing any more, so later jobs look at them first.
        for eligible in self.eligible.values_mut() {
            let places = eligible.order.iter().enumerate();
            let last = places
                .filter(|(_, index)| new.contains(index))
                .take(new.len())
                .last();
            let end = last.map_or(0, |(place, _)| place + 1);
            eligible.order[..end].sort_by_key(|index| !new.contains(index));
        }
        plan.victims
            .iter()
            .map(|&index| self.all[index].attempt)
            .collect()
    }
}
