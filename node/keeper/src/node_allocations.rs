//! All of a keeper's node allocations. The allocations of one job run one after another, and each is kept in
//! step with its run.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_protocol::{FencingToken, ToLeader};
use banyan_sched::{AttemptId, LaunchId, User};
use bstr::BString;

use crate::io::Output;
use crate::node_allocation::{AllocationEvent, NodeAllocation};
use crate::run::Run;
use crate::{Outputs, send_to_leader};

/// How many drain reasons are kept after their allocations have ended, in case a report is lost.
const MAX_DRAIN_REASONS: usize = 64;
/// For this long after a directory check passes, prefilled jobs with that user and directory skip it.
const DIRECTORY_CHECK_TTL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct NodeAllocations {
    allocations: BTreeMap<LaunchId, NodeAllocation>,
    /// Allocations that may have something to do at the next flush.
    dirty: BTreeSet<LaunchId>,
    /// The drain reasons of ended allocations that had no attempt, oldest first.
    drain_reasons: VecDeque<(LaunchId, String)>,
    /// The user, directory and time of the latest directory check. `None` if that check failed.
    last_directory_check: Option<((User, BString), Instant)>,
}

impl NodeAllocations {
    pub fn is_empty(&self) -> bool {
        self.allocations.is_empty()
    }

    pub fn ids(&self) -> Vec<LaunchId> {
        self.allocations.keys().copied().collect()
    }

    /// Applies `act` to the allocation and marks it for the next flush. Returns whether it exists.
    pub fn with_allocation(&mut self, id: LaunchId, act: impl FnOnce(&mut NodeAllocation)) -> bool {
        let exists = self.allocations.get_mut(&id).map(act).is_some();
        self.dirty.extend(exists.then_some(id));
        exists
    }

    pub fn add(&mut self, allocation: NodeAllocation) {
        self.dirty.insert(allocation.id());
        self.allocations.insert(allocation.id(), allocation);
    }

    pub fn add_prefilled(&mut self, now: Instant, mut allocation: NodeAllocation) {
        if let Some((checked, at)) = &self.last_directory_check
            && now < *at + DIRECTORY_CHECK_TTL
        {
            allocation.is_directory_checked = *checked == allocation.user_and_directory();
        }
        self.add(allocation);
    }

    pub fn handle_directory_checked(
        &mut self,
        now: Instant,
        id: LaunchId,
        result: Result<(), String>,
    ) {
        let passed = self.allocations.get(&id).filter(|_| result.is_ok());
        self.last_directory_check = passed.map(|allocation| (allocation.user_and_directory(), now));
        self.with_allocation(id, |allocation| {
            allocation.handle_directory_checked(now, result)
        });
    }

    /// Handles the leader's request to clean up a launch. If the allocation is gone already, its end is
    /// reported again.
    pub fn dismiss(&mut self, now: Instant, id: LaunchId, token: FencingToken, out: &mut Outputs) {
        if !self.with_allocation(id, |allocation| allocation.dismiss(now, token, out)) {
            self.report_ended(id, out);
        }
    }

    /// Drops all allocations and kills their hooks. No epilog runs.
    pub fn abandon(&mut self, out: &mut Outputs) {
        let allocations = std::mem::take(&mut self.allocations);
        out.extend(allocations.into_keys().map(Output::KillHook));
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        for (&id, allocation) in &mut self.allocations {
            if allocation.poll_timeout().is_some_and(|at| at <= now) {
                allocation.handle_timeout(now, out);
                self.dirty.insert(id);
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.allocations
            .values()
            .filter_map(NodeAllocation::poll_timeout)
            .min()
    }

    /// Updates a run's allocation: passes on a resize, and begins the teardown once no process is left.
    pub fn sync_with_run(&mut self, now: Instant, run: &Run, out: &mut Outputs) {
        if let Some(id) = run.allocation_id() {
            self.with_allocation(id, |allocation| {
                allocation.resize(run.resized_nodelist());
                if !run.has_processes() {
                    allocation.begin_teardown(now, out);
                }
            });
        }
    }

    /// Advances the allocations in `dirty`, and returns the events for their runs.
    pub fn flush(&mut self, now: Instant, out: &mut Outputs) -> Vec<(AttemptId, AllocationEvent)> {
        let mut events = Vec::new();
        while let Some(id) = self.dirty.pop_first() {
            let is_first = self.first_of_job(id) == Some(id);
            let Some(allocation) = self.allocations.get_mut(&id) else {
                continue;
            };
            if is_first {
                allocation.begin(now, out);
            }
            events.extend(allocation.take_readiness());
            allocation.flush(now, out);
            if allocation.has_ended()
                && let Some(allocation) = self.allocations.remove(&id)
            {
                let reason = allocation.drain_reason;
                if let Some(attempt) = allocation.attempt {
                    events.push((attempt, AllocationEvent::Ended(reason)));
                } else {
                    self.drain_reasons.extend(reason.map(|reason| (id, reason)));
                    self.report_ended(id, out);
                }
                self.dirty.extend(self.first_of_job(id));
            }
        }
        let excess = self.drain_reasons.len().saturating_sub(MAX_DRAIN_REASONS);
        self.drain_reasons.drain(..excess);
        events
    }

    /// The oldest allocation of the same job, which is the only one that may run hooks.
    fn first_of_job(&self, id: LaunchId) -> Option<LaunchId> {
        let lowest = LaunchId { number: 0, ..id };
        let (&first, _) = self.allocations.range(lowest..).next()?;
        (first.job == id.job).then_some(first)
    }

    fn report_ended(&self, id: LaunchId, out: &mut Outputs) {
        let drain_reason = self.drain_reasons.iter().find(|entry| entry.0 == id);
        let report = ToLeader::CleanedUp(id, drain_reason.map(|entry| entry.1.clone()));
        out.push_back(send_to_leader(report));
    }
}
