//! The steps that take a job from pending to running. As in the rest of a job's life, a step that no longer
//! applies does nothing.

use std::collections::BTreeMap;

use banyan_base::NodeId;

use super::attempts::{NewAttempt, StartMode};
use super::{Effect, JobTable};
use crate::accounts::Obstacle;
use crate::policy::{Proposal, StartCounts};
use crate::{
    Candidate, ClusterVersion, EndCause, EpilogAllocation, Event, Holding, JobFact, JobId,
    JobReport, Launch, LaunchFault, LaunchId, Layout, NodeCatalog, NodeShare, Phase, ResourceKind,
    Resources, Rules, Runner, Stamp, StartPolicy, Tolerate,
};

pub(super) fn is_within_partition(
    layout: &Layout,
    partition: usize,
    catalog: &impl NodeCatalog,
) -> bool {
    let mut profiles = layout.nodes().map(|node| catalog.profile(node));
    profiles.all(|profile| profile.is_some_and(|profile| profile.is_in_partition(partition)))
}

impl JobTable {
    /// The launch, if it is still under way.
    pub fn launch(&self, id: LaunchId) -> Option<&Launch> {
        let launch = self.job(id.job)?.launch();
        launch.filter(|launch| launch.id == id)
    }

    /// All launches under way.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.active().filter_map(|id| self.job(id)?.launch())
    }

    /// The nodes that were dropped from a launch, and have yet to run their epilog.
    pub fn epilog_allocations(
        &self,
    ) -> impl Iterator<Item = (LaunchId, NodeId, &EpilogAllocation)> {
        (self.epilog_allocations.iter()).map(|(&(id, node), allocation)| (id, node, allocation))
    }

    /// Whether the node has yet to run its epilog after being dropped from this launch.
    pub fn has_epilog_allocation(&self, id: LaunchId, node: NodeId) -> bool {
        self.epilog_allocations.contains_key(&(id, node))
    }

    /// Whether the job still wants the node for this launch, or for the attempt that the launch started.
    pub fn wants_node(&self, id: LaunchId, node: NodeId) -> bool {
        let job = self.job(id.job).filter(|job| job.launches == id.number);
        match job.map(|job| &job.phase) {
            Some(Phase::Starting(launch)) => launch.candidates.contains_key(&node),
            Some(Phase::Running(attempt)) => attempt.remaining.contains_key(&node),
            _ => false,
        }
    }

    pub(super) fn holding(
        &self,
        rules: &Rules,
        id: JobId,
        proposal: &Proposal,
    ) -> Option<Box<Holding>> {
        let partition = rules.partitions.get(proposal.partition);
        let partition = partition.filter(|_| self.version >= ClusterVersion::V2)?;
        let weights = partition.accounting.billing;
        let held = weights.bill(proposal.size).total;
        let spec = self.spec(id)?;
        let was_open_ended = self.allocation(id).map(|own| {
            own.time_limit.is_none() || own.holding.as_ref().is_some_and(|held| held.is_open_ended)
        });
        let is_open_ended =
            was_open_ended.unwrap_or(partition.time_limit(spec.time_limit).is_none());
        Some(Box::new(Holding {
            billing_weights: (!crate::is_default(&weights)).then(|| weights.into()),
            ..Holding::new(held, self.accounts.usage_factor(spec), is_open_ended)
        }))
    }

    /// Makes the job hold what it has with its final layout. If other nodes have stood in, the limits are
    /// checked again.
    fn settle_holding(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        id: LaunchId,
        layout: &Layout,
        catalog: &impl NodeCatalog,
    ) -> Result<(), Obstacle> {
        self.recount(stamp.uptime);
        let (Some(launch), Some((_, definition))) = (self.launch(id), self.get(id.job)) else {
            return Ok(());
        };
        let is_candidate = |node| launch.candidates.contains_key(&node);
        if launch.prepared.is_some() || !layout.nodes().all(is_candidate) {
            return Ok(());
        }
        let proposal = self.proposal(id.job, launch.choice.partition, layout, catalog);
        let holding = self.holding(rules, id.job, &proposal);
        if let Some((old, new)) = self.loads.jobs.get(&id.job).zip(holding.as_ref())
            && (!launch.dropped.is_empty()
                || layout.nodes().any(|node| launch.candidates[&node].is_spare)
                || ResourceKind::ALL
                    .iter()
                    .any(|&kind| new.held[kind] > old.held[kind]))
        {
            let mut others = self.loads.sums.clone();
            others.remove(&self.accounts, old);
            let policy = StartPolicy {
                loads: &others,
                ..self.policy(rules, stamp.uptime)
            };
            policy.check_proposal(&definition, &StartCounts::default(), || proposal)?;
        }
        if let Some(allocation) = self.allocation_mut(id.job) {
            allocation.holding = holding;
        }
        Ok(())
    }

    /// The resources that a job would be allocated for one of its shares.
    pub(super) fn resources_for(
        &self,
        id: JobId,
        share: NodeShare,
        catalog: &impl NodeCatalog,
    ) -> Option<Resources> {
        let request = &self.spec(id)?.request;
        Some(request.resources_for(catalog.profile(share.node)?, share.tasks, share.gpus))
    }

    /// Adds nodes to a launch and allocates their resources, if none of them has been in this launch before
    /// and all have room. The caller must have checked that they take jobs.
    pub fn add_candidates(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: &Layout,
        catalog: &impl NodeCatalog,
    ) {
        let claim = self
            .allocation(id.job)
            .map(|allocation| self.claim(stamp, id.job, allocation));
        if claim.is_some_and(|claim| claim.has_room(layout, catalog)) {
            self.take_candidates(stamp, id, layout, false, &BTreeMap::new(), catalog);
        }
    }

    /// Like [`Self::add_candidates`], once the nodes are known to have room. `freed` is what victims will free.
    pub(super) fn take_candidates(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: &Layout,
        is_spare: bool,
        freed: &BTreeMap<NodeId, Resources>,
        catalog: &impl NodeCatalog,
    ) {
        let is_new = |launch: &Launch| {
            let is_known =
                |node| launch.candidates.contains_key(&node) || launch.dropped.contains(&node);
            layout.shares().len() > 0
                && !layout.nodes().any(is_known)
                && (self.version < ClusterVersion::V2
                    || is_within_partition(layout, launch.choice.partition, catalog))
        };
        if !self.launch(id).is_some_and(is_new) {
            return;
        }
        for share in layout.shares() {
            let Runner::Keeper(keeper) = share.runner else {
                continue;
            };
            let mut resources = self
                .resources_for(id.job, share, catalog)
                .unwrap_or_default();
            let capacity = catalog.profile(share.node).map(|profile| &profile.capacity);
            if let Some(capacity) = capacity {
                if resources.fractions.is_set() {
                    resources = resources
                        .on_gpu_with_room(&self.free_after(share.node, capacity, freed), capacity);
                }
                self.borrow_cores(id.job, share.node, &resources, capacity);
            }
            let candidate = Candidate {
                keeper,
                tasks: share.tasks,
                gpus: share.gpus,
                resources,
                is_spare,
            };
            self.take_on_node(id.job, share.node, &candidate.resources);
            if let Some(launch) = self.launch_mut(id) {
                launch.candidates.insert(share.node, candidate);
            }
        }
        let event = match is_spare {
            true => Event::Spare,
            false => Event::Prepare,
        };
        self.record_event(stamp, id.job, event(catalog.nodelist(layout.nodes())));
        self.effects.push(Effect::LaunchChanged(id));
    }

    /// Drops nodes from a launch, and fails the job if it tolerates no node failures.
    pub fn drop_faulty_nodes(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        nodes: &[NodeId],
        fault: &LaunchFault,
        catalog: &impl NodeCatalog,
    ) {
        let is_component = !self.components(id.job).is_empty();
        let Some(launch) = self.launch_mut(id) else {
            return;
        };
        let mut nodes = nodes.to_vec();
        nodes.retain(|node| launch.candidates.contains_key(node));
        if nodes.is_empty() {
            return;
        }
        launch.has_stalled |= matches!(fault, LaunchFault::Late | LaunchFault::Silent);
        let was_prepared = launch.prepared.is_some();
        if is_component {
            launch.prepared = None;
        }
        for &node in &nodes {
            self.drop_candidate(id, node, matches!(fault, LaunchFault::Prolog(_)));
        }
        self.effects.push(Effect::LaunchChanged(id));

        let tolerate = self.tolerate(id.job);
        let Some(job) = self.job_mut(id.job) else {
            return;
        };
        let failures = job.launch_failures.get_or_insert_default();
        if !matches!(fault, LaunchFault::Lost(_) | LaunchFault::Silent) {
            failures.node_failures += nodes.len() as u32;
        }
        if let LaunchFault::Directory(_) = fault {
            failures.excluded.extend(&nodes);
        }
        let nodelist = catalog.nodelist(nodes);
        let reason = self.reason(JobFact::At(nodelist, fault.reason(self.version)));
        if tolerate == Tolerate::None {
            self.end_with_cause(stamp, id.job, EndCause::Spawn, reason);
        } else {
            self.record_event(stamp, id.job, Event::Replace(reason));
        }
        // The parent has been told of prepared nodes that the job no longer has.
        if was_prepared && !is_component {
            self.return_to_parent(stamp, id.job);
        }
    }

    /// Ends a launch that lacks nodes, and puts the job back at its old position in the queue.
    pub fn put_back_in_queue(&mut self, stamp: Stamp, id: LaunchId) {
        if let Some(&Launch { has_stalled, .. }) = self.launch(id)
            && let Some(job) = self.job_mut(id.job)
        {
            job.launch_failures.get_or_insert_default().stalls += u32::from(has_stalled);
            job.record_event(stamp, Event::PutBack);
            self.return_to_queue(id.job);
        }
    }

    /// Starts the tasks on the candidates in `layout`, and drops the other candidates. A remote job that
    /// needs a start approval only reports the layout to its parent, and starts when the approval arrives.
    /// The components of a heterogeneous job start once all are ready. The job goes back to the queue if the
    /// nodes that have stood in take it past a limit, or if it would now run into a reservation.
    pub fn complete_launch(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        id: LaunchId,
        layout: Layout,
        catalog: &impl NodeCatalog,
    ) {
        let components = self.components(id.job);
        if self.awaited_jobs(id.job).next().is_some() {
            return;
        } else if self
            .settle_holding(stamp, rules, id, &layout, catalog)
            .is_err()
        {
            return self.put_back_in_queue(stamp, id);
        } else if !self.needs_approval(id.job) && components.is_empty() {
            if !self.fit_before_reservations(stamp, id, &layout) {
                return self.put_back_in_queue(stamp, id);
            }
            self.start_tasks(stamp, id, layout, catalog);
            return self.recount(stamp.uptime);
        }
        let is_new = |launch: &&mut Launch| {
            let is_candidate = |node| launch.candidates.contains_key(&node);
            launch.prepared.is_none() && layout.nodes().all(is_candidate)
        };
        if let Some(launch) = self.launch_mut(id).filter(is_new) {
            let named_layout = layout.with_names(catalog.nodelist(layout.nodes()));
            launch.prepared = Some(layout);
            self.send_report(id.job, JobReport::Placed(named_layout));
            self.start_components(stamp, components, catalog);
        }
    }

    /// Turns a launch into an attempt. Does nothing unless every share of `layout` fits within a candidate.
    pub(super) fn start_tasks(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: Layout,
        catalog: &impl NodeCatalog,
    ) {
        let Some(launch) = self.launch(id) else {
            return;
        };
        let mut unused = launch.candidates.clone();
        let is_covered = layout.shares().all(|share| {
            let candidate = unused.remove(&share.node);
            candidate.is_some_and(|found| {
                Runner::Keeper(found.keeper) == share.runner
                    && found.tasks >= share.tasks
                    && found.gpus >= share.gpus
            })
        });
        if !is_covered {
            return;
        }
        let had_other_nodes = !unused.is_empty() || !launch.dropped.is_empty();
        let unused_nodelist = |is_spare| {
            let nodes = unused
                .iter()
                .filter(|(_, other)| other.is_spare == is_spare);
            catalog.nodelist(nodes.map(|(&node, _)| node))
        };
        let (slow, idle) = (unused_nodelist(false), unused_nodelist(true));
        if !slow.is_empty() {
            let reason = self.reason(JobFact::At(slow, self.reason(JobFact::CandidateNotNeeded)));
            self.record_event(stamp, id.job, Event::Replace(reason));
        }
        if !idle.is_empty() {
            self.record_event(stamp, id.job, Event::Prune(idle));
        }
        for node in unused.into_keys() {
            self.drop_candidate(id, node, false);
        }
        // The attempt keeps only as much of each candidate's resources as it needs.
        let launch = self.launch_mut(id);
        let chosen = launch.map(|launch| std::mem::take(&mut launch.candidates));
        let (chosen, mut allocated) = (chosen.unwrap_or_default(), Vec::new());
        for share in layout.shares() {
            let room = &chosen[&share.node].resources;
            let needed = self.resources_for(id.job, share, catalog);
            let mut needed = needed.unwrap_or_default();
            if !room.fractions.shards.is_empty() {
                needed.fractions.shards.clone_from(&room.fractions.shards);
            }
            needed.limit_to(room);
            self.free_on_node(id.job, share.node, room);
            allocated.push(needed);
        }
        self.effects.push(Effect::LaunchChanged(id));
        let has_current_keepers = layout.nodes().all(|node| catalog.is_current(node));
        let new = NewAttempt {
            mode: StartMode::Now,
            nodelist: catalog.nodelist(layout.nodes()),
            has_current_keepers,
            layout,
            resources: allocated,
        };
        self.allocate(stamp, id.job, new);
        if let Some(attempt) = self.attempt_mut(id.job).filter(|_| had_other_nodes) {
            attempt.desired_state.resized = Some(attempt.nodelist.clone());
        }
    }

    /// Updates the partition index of each launch after the rules have changed, by looking the partition's
    /// name up again.
    pub(super) fn reindex_launch_partitions(&mut self, rules: &Rules) {
        for id in Vec::from_iter(self.launches().map(|launch| launch.id)) {
            if let Some(allocation) = self.allocation(id.job)
                && let Some(index) = rules.partition_index(&allocation.partition)
                && let Some(launch) = self.launch_mut(id)
            {
                launch.choice.partition = index;
            }
        }
    }

    /// Lifts the exclusions that earlier launches have put on pending jobs, for the nodes that `is_repaired`
    /// accepts. A node is excluded for a job when it cannot enter the job's working directory.
    pub fn clear_exclusions(&mut self, is_repaired: impl Fn(NodeId) -> bool) {
        let has_failures = |&id: &JobId| {
            self.job(id)
                .is_some_and(|job| job.launch_failures.is_some())
        };
        for id in Vec::from_iter(self.pending().filter(has_failures)) {
            if let Some(job) = self.job_mut(id)
                && let Some(failures) = &mut job.launch_failures
            {
                failures.excluded.retain(|&node| !is_repaired(node));
            }
        }
    }

    /// Frees the resources of a dropped node that has run its epilog, or is gone.
    pub fn free_epilog_allocation(
        &mut self,
        id: LaunchId,
        node: NodeId,
    ) -> Option<EpilogAllocation> {
        let allocation = self.epilog_allocations.remove(&(id, node))?;
        self.ledger.free(node, &allocation.resources);
        if !self.is_on_node(id.job, node) {
            self.leave_node(id.job, node);
        }
        Some(allocation)
    }

    /// Drops all candidates of a starting job, and stops counting the job as active. Returns false if it was
    /// not starting. The caller must requeue or end the job.
    pub(super) fn cancel_launch(&mut self, id: JobId) -> bool {
        let Some(launch) = self.job(id).and_then(|job| job.launch()) else {
            return false;
        };
        let (launch, nodes) = (launch.id, Vec::from_iter(launch.candidates.keys().copied()));
        for node in nodes {
            self.drop_candidate(launch, node, false);
        }
        self.effects.push(Effect::LaunchChanged(launch));
        self.deactivate(id);
        for other in self.components(id).map(JobId) {
            if self.active.contains(&other) {
                self.return_to_queue(other);
            }
        }
        true
    }

    /// Makes a job that is starting pending again.
    pub(super) fn return_to_queue(&mut self, id: JobId) {
        if self.cancel_launch(id) {
            self.enter_pending(id);
        }
    }

    /// Removes a node from a launch. If it has been asked to prepare, its resources stay allocated, as an
    /// [`EpilogAllocation`].
    fn drop_candidate(&mut self, id: LaunchId, node: NodeId, prolog_failed: bool) {
        if let Some(launch) = self.launch_mut(id)
            && let Some(candidate) = launch.candidates.remove(&node)
        {
            launch.dropped.insert(node);
            let was_asked = !launch.awaits_room;
            self.stop_waiting_on(id.job, node);
            if !was_asked {
                self.leave_node(id.job, node);
                return self.free_on_node(id.job, node, &candidate.resources);
            }
            self.count_reserved(id.job, node, &candidate.resources, false);
            let allocation = EpilogAllocation {
                keeper: candidate.keeper,
                resources: candidate.resources,
                prolog_failed,
            };
            self.epilog_allocations.insert((id, node), allocation);
            self.effects.push(Effect::CandidateDropped(id, node));
        }
    }

    pub(super) fn launch_mut(&mut self, id: LaunchId) -> Option<&mut Launch> {
        match &mut self.job_mut(id.job)?.phase {
            Phase::Starting(launch) if launch.id == id => Some(launch),
            _ => None,
        }
    }
}
