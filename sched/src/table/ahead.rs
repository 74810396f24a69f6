//! Jobs that a node is granted ahead of need, so that its cores do not wait for the log between short ones.
//!
//! Such jobs may together hold more than the node has, which keeps all others off it. The node starts
//! them as far as [their room](JobTable::room_ahead) allows, and gives back those that wait too long.

use std::time::Duration;

use super::JobTable;
use super::lifecycle::Start;
use crate::job::{Event, Stamp, Trouble};
use crate::{
    Amounts, AttemptId, Catalog, ClusterVersion, Exit, JobId, JobState, NodeId, Placement, Role,
    Rules, Sharing, Spare, Timestamp,
};

/// A job that has come back so often gets a launch, which can say what is wrong.
const MAX_RETURNS: u32 = 3;

impl JobTable {
    /// Whether it is one plain task, which loses nothing if a node dies that has not begun it.
    pub(crate) fn may_go_ahead(&self, id: JobId) -> bool {
        self.get(id).is_some_and(|(job, of)| {
            let (spec, shape) = (of.spec, &of.spec.shape);
            let counts = [
                shape.nodes,
                shape.max_nodes,
                shape.tasks,
                shape.tasks_per_node,
            ];
            counts.iter().flatten().all(|&count| count == 1)
                && shape.hosts.is_none()
                && shape.gpus.is_none()
                && shape.gres.is_empty()
                && shape.licenses.is_empty()
                && shape.sharing == Sharing::Shared
                && spec.guest.is_none()
                && spec.process.role == Role::Tasks
                && spec.resilience.spare == Spare::default()
                && spec.resilience.launch_timeout.is_none()
                && job.setbacks.is_none()
                && job.returns < MAX_RETURNS
        }) && self.may_requeue(id)
    }

    /// The nodes that have such jobs.
    pub fn nodes_ahead(&self) -> impl Iterator<Item = NodeId> {
        self.loads.ahead.keys().copied()
    }

    pub(crate) fn count_ahead(&self, node: NodeId) -> u32 {
        self.loads.ahead.get(&node).map_or(0, |&(count, _)| count)
    }

    /// What other jobs leave them of a node that has so much. It shrinks only while there is room for
    /// all of them at once, so a node that goes by the last that it has heard gives nothing twice.
    pub fn room_ahead(&self, node: NodeId, capacity: &Amounts) -> Amounts {
        let mut others = self.loads.held_on(node);
        if let Some((_, held)) = self.loads.ahead.get(&node) {
            others -= held;
        }
        capacity.less(&others)
    }

    /// Begins an attempt without a launch, if the job may. The caller has checked that the node takes jobs.
    pub(super) fn grant_ahead(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        placement: &Placement,
        names: &impl Catalog,
    ) -> Option<()> {
        let (id, share) = (placement.job, placement.layout.shares().next()?);
        let held = self.holding(id, share, names)?;
        let room = self.room_ahead(share.node, &names.profile(share.node)?.capacity);
        let grant = self.grant(rules, id, placement.amendment, placement.way.partition);
        let grant = grant.filter(|_| self.may_go_ahead(id) && room.covers(&held))?;
        self.leave_pending(id);
        self.activate(id, grant);
        self.job_mut(id)?.launches += 1;
        let start = if self.version < ClusterVersion::V2 {
            self.announce(id, JobState::Starting, true);
            Start::Now
        } else {
            Start::WhenThereIsRoom
        };
        self.start(
            stamp,
            id,
            placement.layout.clone(),
            vec![held.clone()],
            start,
            names,
        )?;
        self.attempt_mut(id)?.is_ahead = true;
        let (count, sum) = self.loads.ahead.entry(share.node).or_default();
        *count += 1;
        *sum += &held;
        Some(())
    }

    /// Takes a node's word that an attempt which was queued there started this long `ago`.
    pub fn confirm_start(&mut self, now: Stamp, id: AttemptId, ago: Duration) -> Option<()> {
        self.attempt(id)
            .filter(|attempt| attempt.directive.is_queued)?;
        let attempt = self.attempt_mut(id.job)?;
        let ago = ago.min(now.uptime.saturating_sub(attempt.began));
        let start = Stamp {
            wall: Timestamp(now.wall.0 - ago.as_micros() as i64),
            uptime: now.uptime - ago,
        };
        attempt.began = start.uptime;
        let nodelist = attempt.nodelist.clone();
        self.count_start(start, id.job, 1, nodelist);
        self.direct(id.job, |directive| directive.is_queued = false);
        self.announce(id.job, JobState::Running, true);
        Some(())
    }

    /// For an attempt that is over. See [`Job::lost_in_queue`](crate::Job::lost_in_queue).
    pub(super) fn count_loss_in_queue(&mut self, id: JobId) -> Option<()> {
        let attempt = self.jobs.get(&id)?.attempt()?;
        if attempt.directive.is_queued && matches!(attempt.trouble, Some((Trouble::NodeLost, _))) {
            let job = self.job_mut(id)?;
            (job.attempts, job.lost_in_queue) = (job.attempts + 1, job.lost_in_queue + 1);
        }
        Some(())
    }

    pub(super) fn free_ahead(&mut self, node: NodeId, held: &Amounts) {
        match self.loads.ahead.get_mut(&node) {
            Some((count @ 2.., sum)) => {
                *count -= 1;
                *sum -= held;
            }
            _ => _ = self.loads.ahead.remove(&node),
        }
    }

    /// The node has not begun it. A signal that was on its way ends it, as it would have there. From
    /// cluster version 2, no signal is sent to such an attempt.
    pub(super) fn note_return(&mut self, id: JobId, clause: String) -> Option<()> {
        let attempt = self.attempt_mut(id)?;
        match attempt.directive.signals.first() {
            Some((_, signal)) => attempt.exit = Some(Exit::Signal(signal.number)),
            None => _ = attempt.trouble.get_or_insert((Trouble::Returned, clause)),
        }
        Some(())
    }

    /// For an attempt that has come back, and that was granted before cluster version 2.
    pub(super) fn undo_start(&mut self, id: JobId) -> Option<()> {
        let job = self.job_mut(id)?;
        job.attempts -= 1;
        let start = job
            .events
            .iter()
            .rposition(|(_, it)| matches!(it, Event::Start { .. }));
        job.events.remove(start?);
        if job.attempts == 0 {
            self.batch_of(id)?.unbegun += 1;
        }
        Some(())
    }
}
