//! The indexes for preemption and suspension: which job waits for another to leave a node, and which jobs are
//! suspended or in their grace period.

use banyan_base::NodeId;
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{JobId, Timestamp};

/// What the holder of a node's resources must do before the waiter may use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Handover {
    /// Have its processes stopped.
    Suspended,
    /// Leave the node.
    Gone,
}

/// A waiter is a launch that waits for its victims, or a suspended job that waits for the jobs on its cores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Handovers {
    /// By `(holder, node, waiter)`.
    by_holder: OrdMap<(JobId, NodeId, JobId), Handover>,
    /// The same, as `(waiter, node, holder)`.
    by_waiter: OrdSet<(JobId, NodeId, JobId)>,
    /// Each suspended job on each of its remaining nodes.
    pub suspended: OrdSet<(NodeId, JobId)>,
    /// The suspended jobs whose processes are not known to have stopped.
    pub unconfirmed: OrdSet<JobId>,
    /// When the grace period of each preempted job ends, until the job is stopped.
    pub deadlines: OrdSet<(Timestamp, JobId)>,
}

const LAST_JOB: JobId = JobId(u64::MAX);

impl Handovers {
    pub fn add(&mut self, waiter: JobId, holder: JobId, node: NodeId, handover: Handover) {
        self.by_holder.insert((holder, node, waiter), handover);
        self.by_waiter.insert((waiter, node, holder));
    }

    /// The jobs that `waiter` waits for, once for each node.
    pub fn holders(&self, waiter: JobId) -> impl Iterator<Item = JobId> {
        let entries = self.by_waiter.range((waiter, NodeId(0), JobId(0))..);
        entries
            .take_while(move |entry| entry.0 == waiter)
            .map(|entry| entry.2)
    }

    pub fn awaits(&self, waiter: JobId, holder: JobId, node: NodeId) -> bool {
        self.by_holder.contains_key(&(holder, node, waiter))
    }

    /// Every wait, as `(waiter, node, holder)`.
    pub fn all(&self) -> impl Iterator<Item = (JobId, NodeId, JobId)> {
        self.by_waiter.iter().copied()
    }

    /// Ends the waits that are over now that `holder` has done this on the node, and returns their waiters.
    pub fn complete(&mut self, holder: JobId, node: NodeId, done: Handover) -> Vec<JobId> {
        let waits = self
            .by_holder
            .range((holder, node, JobId(0))..=(holder, node, LAST_JOB));
        let waiters = Vec::from_iter(
            waits
                .filter(|(_, awaited)| **awaited <= done)
                .map(|(key, _)| key.2),
        );
        waiters
            .iter()
            .for_each(|&waiter| self.remove(waiter, holder, node));
        waiters
    }

    /// Ends the waits of a job that leaves the node, and returns whether it had any.
    pub fn forget_waiter(&mut self, waiter: JobId, node: NodeId) -> bool {
        let waits = self
            .by_waiter
            .range((waiter, node, JobId(0))..=(waiter, node, LAST_JOB));
        let holders = Vec::from_iter(waits.map(|entry| entry.2));
        holders
            .iter()
            .for_each(|&holder| self.remove(waiter, holder, node));
        !holders.is_empty()
    }

    fn remove(&mut self, waiter: JobId, holder: JobId, node: NodeId) {
        self.by_holder.remove(&(holder, node, waiter));
        self.by_waiter.remove(&(waiter, node, holder));
    }

    pub fn suspended_on(&self, node: NodeId) -> impl Iterator<Item = JobId> {
        self.suspended
            .range((node, JobId(0))..=(node, LAST_JOB))
            .map(|&(_, job)| job)
    }
}
