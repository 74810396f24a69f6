//! Applies the scheduler's placements, after checking again everything that the scheduler has assumed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_base::NodeId;

use super::JobTable;
use super::launches::is_within_partition;
use super::reserved::ReservedView;
use crate::policy::{Proposal, Standing, StartCounts};
use crate::{
    Allocation, ClusterVersion, JobId, JobSize, Launch, LaunchId, Layout, NodeCatalog, NodeShare,
    Phase, Placement, Resources, Rules, Stamp,
};

/// What one job that leaves the queue, or needs more nodes for its launch, may take.
pub(crate) struct Claim<'a> {
    table: &'a JobTable,
    job: JobId,
    reserved: ReservedView<'a>,
    nodes_of_group: BTreeSet<NodeId>,
    /// What the job's victims will free on each node.
    freed: BTreeMap<NodeId, Resources>,
}

impl Claim<'_> {
    /// The part of what is `free` on a node that the job may take. `None` if it may not have the node at all.
    pub fn room(&self, node: NodeId, capacity: &Resources, free: Resources) -> Option<Resources> {
        (self.reserved.room(node, capacity, free)).filter(|_| !self.nodes_of_group.contains(&node))
    }

    pub(super) fn has_room(&self, layout: &Layout, catalog: &impl NodeCatalog) -> bool {
        let fits = |share: NodeShare| {
            let capacity = &catalog.profile(share.node)?.capacity;
            let room = self.room(
                share.node,
                capacity,
                self.table.free_after(share.node, capacity, &self.freed),
            )?;
            let needed = self.table.resources_for(self.job, share, catalog)?;
            Some(room.has_room_for(&needed.on_gpu_with_room(&room, capacity), capacity))
        };
        layout.shares().all(|share| fits(share) == Some(true))
    }
}

impl JobTable {
    /// Applies a placement: begins a launch or, for a prefilled job, an attempt. Does nothing unless the job
    /// may still start as it was placed, and its resources are free or can be taken from its victims. A
    /// heterogeneous job begins the launches of all its components, or of none. The caller must have checked
    /// that the nodes take jobs.
    pub fn begin_launch(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        placement: &Placement,
        catalog: &impl NodeCatalog,
    ) {
        let components = self.components(placement.job);
        if components.is_empty() {
            self.apply_placement(stamp, rules, placement, catalog);
            return;
        }
        let mut placements = std::iter::once(placement).chain(&placement.components);
        if placements.clone().map(|own| own.job.0).eq(components) {
            let before = self.clone();
            if !placements.all(|own| self.apply_placement(stamp, rules, own, catalog).is_some()) {
                *self = before;
            }
        }
    }

    /// Returns the launch, if one has begun.
    fn apply_placement(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        placement: &Placement,
        catalog: &impl NodeCatalog,
    ) -> Option<LaunchId> {
        if !self.fits_partition(rules, placement, catalog) {
            return None;
        }
        self.recount(stamp.uptime);
        if placement.is_prefilled {
            self.prefill(stamp, rules, placement, catalog);
            return None;
        }
        let (id, choice) = (placement.job, placement.choice);
        let (layout, spares) = (&placement.layout, &placement.spares);
        let proposal = self.proposal(id, choice.partition, layout, catalog);
        let mut allocation =
            self.allocation_for(stamp, rules, id, placement.update_id, proposal)?;
        allocation.time_limit =
            self.time_limit_of(stamp, rules, placement, allocation.time_limit)?;
        allocation.reservation.clone_from(&placement.reservation);
        let victims = self.check_victims(
            stamp,
            rules,
            Standing::new(choice.partition, self.spec(id)?),
            placement,
        )?;
        let mut claim = self.claim(stamp, id, &allocation);
        claim.freed = self.freed_by(&victims, layout);
        if !claim.has_room(layout, catalog)
            || !claim.has_room(spares, catalog)
            || !claim.reserved.has_licenses(rules, &allocation.licenses)
        {
            return None;
        }
        let freed = claim.freed;
        self.activate(id, allocation);
        let job = self.job_mut(id)?;
        job.launches += 1;
        let id = LaunchId {
            job: id,
            number: job.launches,
        };
        let max_of = |field: fn(NodeShare) -> u32| layout.shares().map(field).max().unwrap_or(0);
        let launch = Launch {
            id,
            node_count: layout.shares().len() as u32,
            max_tasks_per_node: max_of(|share| share.tasks),
            max_gpus_per_node: max_of(|share| share.gpus),
            choice,
            candidates: Default::default(),
            dropped: BTreeSet::new(),
            has_stalled: false,
            awaits_room: false,
            prepared: None,
        };
        self.set_phase(id.job, Phase::Starting(Box::new(launch)));
        self.evict(stamp, id.job, &victims, &freed);
        self.take_candidates(stamp, id, layout, false, &freed, catalog);
        self.take_candidates(stamp, id, spares, true, &freed, catalog);
        let awaits_room = self.awaited_jobs(id.job).next().is_some();
        self.launch_mut(id)?.awaits_room = awaits_room;
        Some(id)
    }

    /// The time limit of a job that starts as it was placed, and would otherwise have `own_limit`. `None` if its
    /// primary or its reservation does not let it start now.
    fn time_limit_of(
        &self,
        stamp: Stamp,
        rules: &Rules,
        placement: &Placement,
        own_limit: Option<Duration>,
    ) -> Option<Option<Duration>> {
        let (_, definition) = self.get(placement.job)?;
        let (spec, mut limit) = (definition.spec, own_limit);
        if let Some(primary) = self.primary_of(placement.job) {
            limit = self.time_for_secondaries(stamp.uptime, primary)?;
        } else if let Some(cut) = placement.time_limit {
            spec.start_limits.min_time.filter(|&least| least <= cut)?;
            limit = limit.into_iter().chain([cut]).min();
        }
        let named = spec.request.refinements.reservation.as_ref();
        let Some(name) = &placement.reservation else {
            return named.is_none().then_some(limit);
        };
        let reservation = self.reservation(name)?;
        let is_wanted = named.map_or(reservation.spec.is_automatic, |named| named == name);
        let may_use = self
            .policy(rules, stamp.uptime)
            .may_use(reservation, spec, definition.user);
        (reservation.time_limit(stamp.wall, limit, spec.min_time()))
            .filter(|_| is_wanted && may_use)
    }

    /// What the job may take if it starts now, with this allocation.
    pub(crate) fn claim(&self, stamp: Stamp, job: JobId, allocation: &Allocation) -> Claim<'_> {
        Claim {
            table: self,
            job,
            reserved: self.reserved_view(
                stamp.wall,
                allocation.time_limit,
                allocation.reservation.as_deref(),
            ),
            nodes_of_group: self.nodes_of_group(job),
            freed: BTreeMap::new(),
        }
    }

    /// What is free on a node once victims have left what `freed` lists.
    pub(super) fn free_after(
        &self,
        node: NodeId,
        capacity: &Resources,
        freed: &BTreeMap<NodeId, Resources>,
    ) -> Resources {
        match freed
            .get(&node)
            .filter(|_| !self.ledger.has_mixed_kinds(node))
        {
            Some(freed) => capacity.left_by(&self.ledger.used(node).saturating_sub(freed)),
            None => self.free_resources(node, capacity),
        }
    }

    /// Whether the placement's nodes, and their number, are still allowed in its partition. The partitions
    /// may have changed since the scheduler made the placement.
    fn fits_partition(
        &self,
        rules: &Rules,
        placement: &Placement,
        catalog: &impl NodeCatalog,
    ) -> bool {
        let (partition, node_count) = (placement.choice.partition, placement.layout.shares().len());
        let found = rules
            .partitions
            .get(partition)
            .zip(self.spec(placement.job));
        let max_nodes = found.and_then(|(found, spec)| found.max_nodes_for(&spec.request));
        self.version < ClusterVersion::V2
            || (max_nodes.is_none_or(|max| node_count <= max as usize)
                && is_within_partition(&placement.layout, partition, catalog)
                && is_within_partition(&placement.spares, partition, catalog))
    }

    /// What the job would hold with this layout, in the partition with this index.
    pub(super) fn proposal(
        &self,
        id: JobId,
        partition: usize,
        layout: &Layout,
        catalog: &impl NodeCatalog,
    ) -> Proposal {
        let resources = layout
            .shares()
            .filter_map(|share| self.resources_for(id, share, catalog));
        Proposal {
            partition,
            size: JobSize::of(resources),
            nodes: layout.nodes().collect(),
        }
    }

    /// The allocation that the job would get. `None` if the job may not leave the queue now, or if its update
    /// id is no longer `update_id`. The loads must be up to date.
    pub(super) fn allocation_for(
        &self,
        stamp: Stamp,
        rules: &Rules,
        id: JobId,
        update_id: u64,
        proposal: Proposal,
    ) -> Option<Allocation> {
        let (job, definition) = self.get(id)?;
        let partition = rules.partitions.get(proposal.partition)?;
        let (policy, holding) = (
            self.policy(rules, stamp.uptime),
            self.holding(rules, id, &proposal),
        );
        let may_start = self.pending.contains(&id)
            && job.update_id == update_id
            && definition.spec.partitions.contains(&partition.name)
            && policy.starts_jobs(&partition.name)
            && policy.may_start(job, &definition).is_ok()
            && (policy.check_proposal(&definition, &StartCounts::default(), || proposal)).is_ok();
        may_start.then(|| Allocation {
            partition: partition.name.clone(),
            time_limit: partition.time_limit(definition.spec.time_limit),
            licenses: Resources::from_gres(&definition.spec.request.licenses),
            delegation: None,
            holding,
            reservation: None,
        })
    }
}
