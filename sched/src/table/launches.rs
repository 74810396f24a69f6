//! The steps from pending to running. As in the rest of a job's life, one that no longer applies
//! does nothing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Effect, JobTable};
use crate::job::{Event, Phase, Stamp, Trouble};
use crate::launch::{Candidate, Fault, Launch, LaunchId, Tolerate};
use crate::{JobId, KeeperId, Layout, NodeId, Placement, hostlist};

/// The names of nodes, which the table does not know.
pub trait Names {
    /// That of one node.
    fn name(&self, node: NodeId) -> &str;

    /// Those of several, as a hostlist in the same order.
    fn fold(&self, nodes: impl IntoIterator<Item = NodeId>) -> String {
        hostlist::fold(nodes.into_iter().map(|node| self.name(node)))
    }
}

/// Cores of a node that has left a launch, which stay taken until its epilog has run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hold {
    /// The keeper that has to say so.
    pub keeper: KeeperId,
    /// How many.
    pub cores: u32,
    /// Whether its prolog has drained it already, which an operator may since have undone.
    pub is_blamed: bool,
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
    pub fn holds(&self) -> impl Iterator<Item = (LaunchId, NodeId, Hold)> {
        (self.holds.iter()).map(|(&(id, node), &hold)| (id, node, hold))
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

    /// Begins a launch of a pending job. The caller has checked that the cores are free.
    pub fn prepare(&mut self, stamp: Stamp, placement: &Placement, names: &impl Names) {
        let Placement {
            job: id,
            layout,
            spares,
        } = placement;
        if self.pending.remove(id).is_none() {
            return;
        }
        self.active.insert(*id);
        let Some(job) = self.job_mut(*id) else { return };
        job.launches += 1;
        let id = LaunchId {
            job: *id,
            number: job.launches,
        };
        job.phase = Phase::Starting(Box::new(Launch {
            id,
            width: layout.shares().len() as u32,
            most_tasks: layout.shares().map(|it| it.tasks).max().unwrap_or(0),
            candidates: Default::default(),
            dropped: BTreeSet::new(),
            has_stalled: false,
        }));
        self.enlist(stamp, id, layout, false, names);
        self.enlist(stamp, id, spares, true, names);
    }

    /// Has more nodes prepare. The caller has checked that the cores are free.
    pub fn enlist(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: &Layout,
        is_spare: bool,
        names: &impl Names,
    ) {
        let cores = self.cores_per_task(id.job);
        let is_new = |it: &&mut Launch| {
            let is_known = |node| it.candidates.contains_key(&node) || it.dropped.contains(&node);
            layout.shares().len() > 0 && !layout.nodes().any(is_known)
        };
        let Some(launch) = self.launch_mut(id).filter(is_new) else {
            return;
        };
        for share in layout.shares() {
            let candidate = Candidate {
                keeper: share.keeper,
                tasks: share.tasks,
                is_spare,
            };
            launch.candidates.insert(share.node, candidate);
        }
        for share in layout.shares() {
            *self.busy_cores.entry(share.node).or_default() += share.tasks * cores;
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
        names: &impl Names,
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
        let is_blamed = matches!(fault, Fault::Prolog(_));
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
            job.record(stamp, Event::Replace(clause));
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
        self.call_off(id.job);
    }

    /// Starts the tasks on these candidates, and dismisses the others.
    pub fn go(&mut self, stamp: Stamp, id: LaunchId, layout: Layout, names: &impl Names) {
        let Some(launch) = self.launch(id) else {
            return;
        };
        let mut unused = launch.candidates.clone();
        let is_held = layout.shares().all(|share| {
            let candidate = unused.remove(&share.node);
            candidate.is_some_and(|it| it.keeper == share.keeper && it.tasks >= share.tasks)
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
        // The attempt takes these cores again, less any that it does not need.
        let cores = self.cores_per_task(id.job);
        let chosen = self
            .launch_mut(id)
            .map(|it| std::mem::take(&mut it.candidates));
        for (node, candidate) in chosen.into_iter().flatten() {
            self.free(node, candidate.tasks * cores);
        }
        self.call_off(id.job);
        self.start(stamp, id.job, layout, names);
        if let Some(attempt) = self.attempt_mut(id.job).filter(|_| is_pruned) {
            attempt.directive.resized = Some(attempt.nodelist.clone());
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

    /// Frees the cores of a node that has cleaned up, or is gone.
    pub fn end_hold(&mut self, id: LaunchId, node: NodeId) -> Option<Hold> {
        let hold = self.holds.remove(&(id, node))?;
        self.free(node, hold.cores);
        Some(hold)
    }

    /// Makes a job that is starting pending again.
    pub(super) fn call_off(&mut self, id: JobId) {
        let Some(launch) = self.jobs.get(&id).and_then(|job| job.launch()) else {
            return;
        };
        let (launch, nodes) = (launch.id, Vec::from_iter(launch.candidates.keys().copied()));
        nodes
            .into_iter()
            .for_each(|node| self.dismiss(launch, node, false));
        self.effects.push(Effect::Preparing(launch));
        self.active.remove(&id);
        self.pending.insert(id);
        if let Some(job) = self.job_mut(id) {
            job.phase = Phase::Pending;
        }
    }

    fn dismiss(&mut self, id: LaunchId, node: NodeId, is_blamed: bool) {
        let cores = self.cores_per_task(id.job);
        if let Some(launch) = self.launch_mut(id)
            && let Some(Candidate { keeper, tasks, .. }) = launch.candidates.remove(&node)
        {
            launch.dropped.insert(node);
            let cores = tasks * cores;
            self.holds.insert(
                (id, node),
                Hold {
                    keeper,
                    cores,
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
