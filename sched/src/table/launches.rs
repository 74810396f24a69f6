//! The steps from pending to running. As in the rest of a job's life, one that no longer applies
//! does nothing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::lifecycle::Start;
use super::{Effect, JobTable};
use crate::job::{Event, Phase, Stamp, Trouble};
use crate::launch::{Candidate, Fault, Launch, LaunchId, Tolerate};
use crate::{
    Amounts, Catalog, ClusterVersion, Grant, JobId, KeeperId, Layout, NodeId, Placement,
    QueueState, Report, Rules, Share,
};

/// What a node had for a launch that it has left, which stays taken until its epilog has run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    /// The keeper that has to say so.
    pub keeper: KeeperId,
    /// What stays taken.
    pub held: Amounts,
    /// Whether its prolog has drained it already, which an operator may since have undone.
    pub is_blamed: bool,
}

fn is_within(layout: &Layout, partition: usize, names: &impl Catalog) -> bool {
    let mut profiles = layout.nodes().map(|node| names.profile(node));
    profiles.all(|profile| profile.is_some_and(|profile| profile.is_in(partition)))
}

impl JobTable {
    /// The launch, if it is still under way.
    pub fn launch(&self, id: LaunchId) -> Option<&Launch> {
        let launch = self.jobs.get(&id.job)?.launch();
        launch.filter(|launch| launch.id == id)
    }

    /// All launches under way.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.active().filter_map(|id| self.jobs.get(&id)?.launch())
    }

    /// The nodes that have yet to clean up after a launch in which they had no part in the end.
    pub fn holds(&self) -> impl Iterator<Item = (LaunchId, NodeId, &Hold)> {
        (self.holds.iter()).map(|(&(id, node), hold)| (id, node, hold))
    }

    /// Whether the node is among those.
    pub fn has_hold(&self, id: LaunchId, node: NodeId) -> bool {
        self.holds.contains_key(&(id, node))
    }

    /// Whether the job still wants the node for this launch, or for the attempt that came of it.
    pub fn wants(&self, id: LaunchId, node: NodeId) -> bool {
        match self
            .jobs
            .get(&id.job)
            .filter(|job| job.launches == id.number)
        {
            Some(job) if let Some(launch) = job.launch() => launch.candidates.contains_key(&node),
            Some(job) => {
                (job.attempt()).is_some_and(|attempt| attempt.remaining.contains_key(&node))
            }
            None => false,
        }
    }

    /// Begins a launch, if the job may start as it was placed and all that it takes is free. The
    /// caller has checked that the nodes take jobs.
    pub fn prepare(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        placement: &Placement,
        names: &impl Catalog,
    ) {
        if !self.suits_partition(rules, placement, names) {
            return;
        }
        if placement.is_ahead {
            self.grant_ahead(stamp, rules, placement, names);
            return;
        }
        let Placement {
            job: id,
            way,
            layout,
            spares,
            ..
        } = placement;
        let has_room = [layout, spares]
            .iter()
            .all(|it| self.has_room(*id, it, names));
        let Some(grant) = self
            .grant(rules, *id, placement.amendment, way.partition)
            .filter(|_| has_room)
        else {
            return;
        };
        self.leave_pending(*id);
        self.activate(*id, grant);
        let Some(job) = self.job_mut(*id) else { return };
        job.launches += 1;
        let id = LaunchId {
            job: *id,
            number: job.launches,
        };
        let most = |of: fn(Share) -> u32| layout.shares().map(of).max().unwrap_or(0);
        let launch = Launch {
            id,
            width: layout.shares().len() as u32,
            most_tasks: most(|it| it.tasks),
            most_gpus: most(|it| it.gpus),
            way: *way,
            candidates: Default::default(),
            dropped: BTreeSet::new(),
            has_stalled: false,
            poised: None,
        };
        self.set_phase(id.job, Phase::Starting(Box::new(launch)));
        self.enlist(stamp, id, layout, false, names);
        self.enlist(stamp, id, spares, true, names);
    }

    /// The partitions may have changed since the scheduler made the placement.
    fn suits_partition(&self, rules: &Rules, placement: &Placement, names: &impl Catalog) -> bool {
        let (partition, width) = (placement.way.partition, placement.layout.shares().len());
        let max_nodes = (rules.partitions.get(partition)).and_then(|found| found.max_nodes);
        self.version < ClusterVersion::V2
            || (max_nodes.is_none_or(|most| width <= most as usize)
                && is_within(&placement.layout, partition, names)
                && is_within(&placement.spares, partition, names))
    }

    /// What the job gets in the partition at that place, if it may leave the queue as it was then amended.
    pub(super) fn grant(
        &self,
        rules: &Rules,
        id: JobId,
        amendment: u64,
        partition: usize,
    ) -> Option<Grant> {
        let (job, of) = self.get(id)?;
        let partition = rules.partitions.get(partition)?;
        let licenses = Amounts::of_counted(&of.spec.shape.licenses);
        let may_start = self.is_queued((job.seniority, id), of.lane().id)
            && job.amendment == amendment
            && of.spec.partitions.contains(&partition.name)
            && self.queue_state(&partition.name) != QueueState::Stopped
            && self.user_allowance(rules, &of).min(of.array_allowance()) > 0
            && self.free_licenses(rules).covers(&licenses);
        may_start.then(|| Grant {
            partition: partition.name.clone(),
            time_limit: partition.time_limit(of.spec.time_limit),
            licenses,
            loan: None,
        })
    }

    /// What a job would hold for one of its shares.
    pub(super) fn holding(&self, id: JobId, share: Share, names: &impl Catalog) -> Option<Amounts> {
        let shape = &self.get(id)?.1.spec.shape;
        Some(shape.holding(names.profile(share.node)?, share.tasks, share.gpus))
    }

    fn has_room(&self, id: JobId, layout: &Layout, names: &impl Catalog) -> bool {
        layout.shares().all(|share| {
            let free = names
                .profile(share.node)
                .map(|it| self.free_of(share.node, &it.capacity));
            (free.zip(self.holding(id, share, names)))
                .is_some_and(|(free, held)| free.covers(&held))
        })
    }

    /// Has more nodes prepare, if they all have room. The caller has checked that they take jobs.
    pub fn enlist(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: &Layout,
        is_spare: bool,
        names: &impl Catalog,
    ) {
        let is_new = |it: &Launch| {
            let is_known = |node| it.candidates.contains_key(&node) || it.dropped.contains(&node);
            layout.shares().len() > 0
                && !layout.nodes().any(is_known)
                && (self.version < ClusterVersion::V2 || is_within(layout, it.way.partition, names))
        };
        if !self.launch(id).is_some_and(is_new) || !self.has_room(id.job, layout, names) {
            return;
        }
        for share @ Share {
            node,
            keeper,
            tasks,
            gpus,
        } in layout.shares()
        {
            let held = self.holding(id.job, share, names).unwrap_or_default();
            self.loads.take(node, &held);
            let candidate = Candidate {
                keeper,
                tasks,
                gpus,
                held,
                is_spare,
            };
            self.launch_mut(id)
                .map(|it| it.candidates.insert(node, candidate));
        }
        let event = if is_spare {
            Event::Spare
        } else {
            Event::Prepare
        };
        self.note(stamp, id.job, event(names.fold(layout.nodes())));
        self.effects.push(Effect::Preparing(id));
    }

    /// Drops nodes from a launch, and fails a job that tolerates none.
    pub fn fault(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        nodes: &[NodeId],
        fault: &Fault,
        names: &impl Catalog,
    ) {
        let Some(launch) = self.launch_mut(id) else {
            return;
        };
        let mut nodes = nodes.to_vec();
        nodes.retain(|node| launch.candidates.contains_key(node));
        if nodes.is_empty() {
            return;
        }
        launch.has_stalled |= matches!(fault, Fault::Late | Fault::Silent);
        let (is_blamed, is_poised) = (matches!(fault, Fault::Prolog(_)), launch.poised.is_some());
        nodes
            .iter()
            .for_each(|&node| self.dismiss(id, node, is_blamed));
        self.effects.push(Effect::Preparing(id));

        let tolerate = self.tolerate(id.job);
        let Some(job) = self.job_mut(id.job) else {
            return;
        };
        let setbacks = job.setbacks.get_or_insert_default();
        if !matches!(fault, Fault::Lost(_) | Fault::Silent) {
            setbacks.refusals += nodes.len() as u32;
        }
        if let Fault::Directory(_) = fault {
            setbacks.shunned.extend(&nodes);
        }
        let clause = format!("{}: {fault}", names.fold(nodes));
        if tolerate == Tolerate::None {
            self.trouble(stamp, id.job, Trouble::Spawn, clause);
        } else {
            self.note(stamp, id.job, Event::Replace(clause));
        }
        // Its parent has been told of other nodes.
        if is_poised {
            self.give_back(stamp, id.job);
        }
    }

    /// Sends a job that lacks nodes back to its place in the queue.
    pub fn put_back(&mut self, stamp: Stamp, id: LaunchId) {
        let Some(has_stalled) = self.launch(id).map(|launch| launch.has_stalled) else {
            return;
        };
        let Some(job) = self.job_mut(id.job) else {
            return;
        };
        job.setbacks.get_or_insert_default().stalls += u32::from(has_stalled);
        job.record(stamp, Event::PutBack);
        self.return_to_queue(id.job);
    }

    /// Starts the tasks on these candidates, and dismisses the others. A guest may first ask for the go.
    pub fn go(&mut self, stamp: Stamp, id: LaunchId, layout: Layout, names: &impl Catalog) {
        if !self.guest(id.job).is_some_and(|it| it.needs_go) {
            return self.commit(stamp, id, layout, names);
        }
        let is_new = |it: &&mut Launch| {
            it.poised.is_none() && layout.nodes().all(|node| it.candidates.contains_key(&node))
        };
        if let Some(launch) = self.launch_mut(id).filter(is_new) {
            let placed = layout.placed(names.fold(layout.nodes()));
            launch.poised = Some(layout);
            self.report(id.job, Report::Placed(placed), None);
        }
    }

    pub(super) fn commit(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: Layout,
        names: &impl Catalog,
    ) {
        let Some(launch) = self.launch(id) else {
            return;
        };
        let mut unused = launch.candidates.clone();
        let is_held = layout.shares().all(|share| {
            let candidate = unused.remove(&share.node);
            candidate.is_some_and(|it| {
                it.keeper == share.keeper && it.tasks >= share.tasks && it.gpus >= share.gpus
            })
        });
        if !is_held {
            return;
        }
        let is_pruned = !unused.is_empty() || !launch.dropped.is_empty();
        let of_kind = |is_spare| {
            let nodes = unused.iter().filter(|(_, it)| it.is_spare == is_spare);
            names.fold(nodes.map(|(&node, _)| node))
        };
        let (slow, idle) = (of_kind(false), of_kind(true));
        if !slow.is_empty() {
            let clause = format!("{slow}: enough other nodes were ready first");
            self.note(stamp, id.job, Event::Replace(clause));
        }
        if !idle.is_empty() {
            self.note(stamp, id.job, Event::Prune(idle));
        }
        unused
            .into_keys()
            .for_each(|node| self.dismiss(id, node, false));
        // The attempt keeps of each candidate's room what it needs.
        let chosen = self
            .launch_mut(id)
            .map(|it| std::mem::take(&mut it.candidates));
        let (chosen, mut held) = (chosen.unwrap_or_default(), Vec::new());
        for share in layout.shares() {
            let room = &chosen[&share.node].held;
            let mut needed = self.holding(id.job, share, names).unwrap_or_default();
            needed.limit_to(room);
            self.loads.free(share.node, room);
            held.push(needed);
        }
        self.effects.push(Effect::Preparing(id));
        self.start(stamp, id.job, layout, held, Start::Now, names);
        if let Some(attempt) = self.attempt_mut(id.job).filter(|_| is_pruned) {
            attempt.directive.resized = Some(attempt.nodelist.clone());
        }
    }

    /// Has the launches find their partitions in new rules.
    pub fn follow_rules(&mut self, rules: &Rules) {
        for id in Vec::from_iter(self.launches().map(|launch| launch.id)) {
            let grant = self.jobs.get(&id.job).and_then(|job| job.grant.as_ref());
            let place = grant.and_then(|grant| rules.find(&grant.partition));
            if let Some((launch, place)) = self.launch_mut(id).zip(place) {
                launch.way.partition = place;
            }
        }
    }

    /// Lets the queued jobs try again those of their shunned nodes that `is_mended` picks.
    pub fn forgive(&mut self, is_mended: impl Fn(NodeId) -> bool) {
        let has_setbacks = |id: &JobId| self.jobs.get(id).is_some_and(|it| it.setbacks.is_some());
        for id in Vec::from_iter(self.pending().filter(has_setbacks)) {
            if let Some(setbacks) = self.job_mut(id).and_then(|job| job.setbacks.as_mut()) {
                setbacks.shunned.retain(|&node| !is_mended(node));
            }
        }
    }

    /// Frees what is held on a node that has cleaned up, or is gone.
    pub fn end_hold(&mut self, id: LaunchId, node: NodeId) -> Option<Hold> {
        let hold = self.holds.remove(&(id, node))?;
        self.loads.free(node, &hold.held);
        Some(hold)
    }

    /// Dismisses all nodes of a job that is starting, and says whether it was.
    pub(super) fn call_off(&mut self, id: JobId) -> bool {
        let Some(launch) = self.jobs.get(&id).and_then(|job| job.launch()) else {
            return false;
        };
        let (launch, nodes) = (launch.id, Vec::from_iter(launch.candidates.keys().copied()));
        nodes
            .into_iter()
            .for_each(|node| self.dismiss(launch, node, false));
        self.effects.push(Effect::Preparing(launch));
        self.deactivate(id);
        true
    }

    /// Makes a job that is starting pending again.
    pub(super) fn return_to_queue(&mut self, id: JobId) {
        if self.call_off(id) {
            self.enter_pending(id);
        }
    }

    fn dismiss(&mut self, id: LaunchId, node: NodeId, is_blamed: bool) {
        if let Some(launch) = self.launch_mut(id)
            && let Some(Candidate { keeper, held, .. }) = launch.candidates.remove(&node)
        {
            launch.dropped.insert(node);
            self.holds.insert(
                (id, node),
                Hold {
                    keeper,
                    held,
                    is_blamed,
                },
            );
            self.effects.push(Effect::Dismissed(id, node));
        }
    }

    fn launch_mut(&mut self, id: LaunchId) -> Option<&mut Launch> {
        match &mut self.job_mut(id.job)?.phase {
            Phase::Starting(launch) if launch.id == id => Some(launch),
            _ => None,
        }
    }
}
