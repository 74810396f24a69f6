//! Applying the steps of launches, and what the fate of a node means for them.

use std::collections::BTreeMap;

use banyan_overlay::{Rank, RankSet};
use banyan_sched::{
    Fault, JobId, KeeperId, LaunchId, Layout, Names, NodeId, Placement, Trouble, hostlist,
};

use super::nodes::Drain;
use super::{Effect, Nodes, State, Step};
use crate::protocol::{node_of, rank_of};

impl Names for Nodes {
    fn name(&self, node: NodeId) -> &str {
        self.name(rank_of(node))
    }
}

impl State {
    /// The nodes that prepare for a launch, or clean up after one, each with the keeper that does.
    pub fn stays(&self) -> impl Iterator<Item = (LaunchId, Rank, KeeperId)> {
        let candidates = self.jobs.launches().flat_map(|launch| {
            let candidates = launch.candidates.iter();
            candidates.map(|(&node, it)| (launch.id, rank_of(node), it.keeper))
        });
        let holds = self.jobs.holds();
        candidates.chain(holds.map(|(id, node, hold)| (id, rank_of(node), hold.keeper)))
    }

    pub(super) fn prepare(&mut self, placement: &Placement) {
        let job = placement.job;
        if self.has_room(job, &placement.layout) && self.has_room(job, &placement.spares) {
            self.jobs.prepare(self.stamp, placement, &self.nodes);
        }
    }

    pub(super) fn step(&mut self, id: LaunchId, step: Step) {
        match step {
            Step::Drop(ranks, fault) => self.drop_nodes(id, &ranks, &fault),
            Step::Add(layout) if self.has_room(id.job, &layout) => {
                (self.jobs).enlist(self.stamp, id, &layout, false, &self.nodes)
            }
            Step::PutBack => self.jobs.put_back(self.stamp, id),
            Step::Fail(reason) if self.jobs.launch(id).is_some() => {
                (self.jobs).trouble(self.stamp, id.job, Trouble::Spawn, reason)
            }
            Step::Go(layout) => self.jobs.go(self.stamp, id, layout, &self.nodes),
            Step::Add(_) | Step::Fail(_) => {}
            Step::Left(ranks, sickness) => {
                for rank in ranks.iter() {
                    let hold = self.jobs.end_hold(id, node_of(rank));
                    if let (Some(reason), Some(false)) = (&sickness, hold.map(|it| it.is_blamed)) {
                        self.sicken(rank, reason);
                    }
                }
            }
        }
    }

    /// Drains a node, unless it has a reason to be drained already.
    pub(super) fn sicken(&mut self, rank: Rank, reason: &str) {
        let reason = Some(reason.into());
        let drain = Drain { reason };
        (self.nodes).update(rank, |record| _ = record.drained.get_or_insert(drain));
    }

    /// Ends the stays that `is_lost` picks, without waiting for their nodes. Those must show that
    /// they have cleaned up before they get more work.
    pub(super) fn lose_stays(
        &mut self,
        how: &str,
        is_lost: impl Fn(&Self, Rank, KeeperId) -> bool,
    ) {
        let lost = self
            .stays()
            .filter(|&(_, rank, keeper)| is_lost(self, rank, keeper));
        let mut launches = BTreeMap::<_, RankSet>::new();
        for (id, rank, _) in lost {
            launches.entry(id).or_default().insert(rank);
        }
        for (id, ranks) in launches {
            self.drop_nodes(id, &ranks, &Fault::Lost(format!("it {how}")));
            for rank in ranks.iter() {
                self.jobs.end_hold(id, node_of(rank));
                self.effects.push(Effect::GivenUp(rank));
            }
        }
    }

    fn drop_nodes(&mut self, id: LaunchId, ranks: &RankSet, fault: &Fault) {
        let Some(launch) = self.jobs.launch(id) else {
            return;
        };
        let mut nodes = Vec::from_iter(ranks.iter().map(node_of));
        nodes.retain(|node| launch.candidates.contains_key(node));
        let name = |&node: &NodeId| self.nodes.name(rank_of(node));
        nodes.sort_by(|a, b| hostlist::natural_order(name(a), name(b)));
        if let Fault::Prolog(reason) = fault {
            nodes
                .iter()
                .for_each(|&node| self.sicken(rank_of(node), reason));
        }
        self.jobs.fault(self.stamp, id, &nodes, fault, &self.nodes);
    }

    fn has_room(&self, job: JobId, layout: &Layout) -> bool {
        let cores = u64::from(self.jobs.cores_per_task(job));
        layout.shares().all(|share| {
            let busy = u64::from(self.jobs.busy_cores(share.node));
            (self.nodes.get(rank_of(share.node))).is_some_and(|(member, record)| {
                member.up
                    && record.keeper == Some(share.keeper)
                    && record.drained.is_none()
                    && busy + u64::from(share.tasks) * cores <= u64::from(record.cores)
            })
        })
    }
}
