//! Applies the limits of accounts and QOS during a pass.

use std::collections::BTreeMap;

use banyan_base::NodeId;

use super::PlanInput;
use super::resource_map::{Booking, Interval, ResourceMap};
use crate::accounts::{Demand, JobLoad, Obstacle};
use crate::matcher::{NodeMatcher, Offer};
use crate::policy::{Proposal, StartCounts};
use crate::queue::JobClass;
use crate::{JobDefinition, JobMembership, JobSize, ResourceAmounts};

/// Remembers why jobs of a membership could not start in a partition, so that a pass can skip the other jobs
/// of a user who is at a limit without looking them up. The loads only grow while a pass goes on.
#[derive(Default)]
pub struct KnownObstacles(BTreeMap<(JobMembership, usize), Obstacle>);

impl KnownObstacles {
    pub fn insert(
        &mut self,
        membership: Option<JobMembership>,
        partition: usize,
        obstacle: Obstacle,
    ) {
        self.0
            .extend(membership.map(|membership| ((membership, partition), obstacle)));
    }

    /// Whether a known obstacle stops the class in each of the partitions of this bit mask.
    pub fn stop(&self, input: &PlanInput, class: &JobClass, mut partitions: u64) -> bool {
        let Some(membership) = class.membership.filter(|_| !self.0.is_empty()) else {
            return false;
        };
        for (&(_, index), obstacle) in self.0.range((membership, 0)..=(membership, usize::MAX)) {
            let partition = &input.rules.partitions[index];
            let size = JobSize {
                total: ResourceAmounts::from_fn(|kind| class.min_total[kind].into()),
                ..JobSize::default()
            };
            let demand = Demand::new(partition, class.time_limit, size);
            partitions &= !(u64::from(obstacle.also_stops(&demand)) << index);
        }
        partitions == 0
    }
}

impl ResourceMap {
    /// What a job would have under this booking.
    pub fn proposal(&self, partition: usize, booking: &Booking) -> Proposal {
        let shares = booking.resources.iter();
        Proposal {
            partition,
            size: JobSize::of(shares.clone().map(|(_, resources)| resources)),
            nodes: shares
                .map(|&(position, _)| self.nodes[position].id)
                .collect(),
        }
    }

    /// Checks the nodes that [`Self::place_now`] has found against the job's limits, and returns the nodes to
    /// start on. If they exceed a limit, a job with a range of nodes is tried on fewer. A job that would take more
    /// nodes than its user or account may have is also tried on the nodes that those have already.
    pub fn keep_within_limits(
        &self,
        input: &PlanInput,
        planned: &StartCounts,
        definition: &JobDefinition,
        matcher: &NodeMatcher,
        interval: Interval,
        offers: Vec<Offer>,
    ) -> Result<(Vec<Offer>, Option<JobLoad>), Obstacle> {
        let policy = input.policy();
        let check = |matcher: &NodeMatcher, offers: Vec<Offer>| {
            let booking = || self.booking(matcher, interval, &offers);
            let proposal = || self.proposal(matcher.choice.partition, &booking());
            let load = policy.check_proposal(definition, planned, proposal)?;
            Ok::<_, Obstacle>((offers, load))
        };
        let node_counts = Vec::from_iter(matcher.node_count_range().0..offers.len());
        let obstacle = match check(matcher, offers) {
            Ok(checked) => return Ok(checked),
            Err(obstacle) => obstacle,
        };
        if matcher.request.max_nodes.is_some() {
            let place = |count: &usize| {
                let mut narrowed = matcher.clone();
                narrowed.fix_node_count(*count as u32);
                self.place_now(&narrowed, interval)
                    .map(|offers| check(&narrowed, offers))
            };
            // A count that has no placement may be too small for the job's tasks.
            let allowed = node_counts
                .partition_point(|count| place(count).is_none_or(|checked| checked.is_ok()));
            let mut candidates = node_counts[..allowed]
                .last()
                .into_iter()
                .chain(node_counts.first());
            if let Some(checked) = candidates.find_map(|count| place(count)?.ok()) {
                return Ok(checked);
            }
        }
        let holder = obstacle.holder_short_of_nodes().ok_or(obstacle)?;
        let mut in_use: Vec<NodeId> = policy.checker(planned).nodes_of(holder).collect();
        in_use.sort_unstable();
        let mut narrowed = matcher.clone();
        narrowed.only_nodes = Some(in_use);
        check(
            &narrowed,
            self.place_now(&narrowed, interval).ok_or(obstacle)?,
        )
    }

    /// Drops the spares that the job's limits have no room for, in addition to its `chosen` nodes.
    pub fn limit_spares(
        &self,
        input: &PlanInput,
        planned: &StartCounts,
        definition: &JobDefinition,
        matcher: &NodeMatcher,
        chosen: &[Offer],
        spares: &mut Vec<Offer>,
    ) {
        let is_allowed = |&count: &usize| {
            let proposal = || {
                let booking = self.booking(
                    matcher,
                    self.starting_now(None),
                    &[chosen, &spares[..count]].concat(),
                );
                self.proposal(matcher.choice.partition, &booking)
            };
            input
                .policy()
                .check_proposal(definition, planned, proposal)
                .is_ok()
        };
        spares.truncate(Vec::from_iter(1..=spares.len()).partition_point(is_allowed));
    }
}
