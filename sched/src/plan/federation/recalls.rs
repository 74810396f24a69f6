//! Decides which delegated jobs to recall: those that cannot start where they are, and those that another
//! target could start now on idle nodes. A target is a child, or the parent's own nodes.

use std::time::Duration;

use super::{Delegator, LOOKUP_WORK, MAX_WORK};
use crate::{Allocation, Delegation, DelegationAction, Job, JobDefinition, JobId};

/// A job that seems to fit in its child's free resources gets this long to start before it may be moved.
const RECALL_DELAY: Duration = Duration::from_secs(1);

impl Delegator<'_> {
    pub(super) fn recall(&mut self) {
        let table = self.input.table;
        let oldest = table
            .waiting_delegations()
            .find_map(|(id, delegation)| delegation.layout.as_ref().map(|_| id));
        // If jobs are queued here, the local scheduler would give its idle cores to them, and not to a
        // recalled job. So those cores are no reason to recall one.
        for load in &mut self.loads {
            if !load.is_child() && table.has_queued_jobs() {
                load.idle_cores = 0;
            }
        }
        self.work = self.work.min(MAX_WORK / 2);
        // Begin with the newest delegations, whose jobs would wait longest.
        for (id, delegation) in table.waiting_delegations().rev() {
            let is_waiting = |&(member, job): &(JobId, &Job)| {
                job.delegated().is_some()
                    && job.delegation() == Some(id)
                    && !table.awaits_approval(member)
            };
            let ids = delegation.jobs.clone().rev().map(JobId);
            let members = ids.filter_map(|id| Some((id, table.get(id)?.0)));
            let mut members = members
                .filter(is_waiting)
                .take(delegation.unstarted as usize)
                .peekable();
            let Some((last, definition)) = members
                .peek()
                .and_then(|&(member, job)| Some((member, table.definition(job)?)))
            else {
                continue;
            };
            self.work += LOOKUP_WORK;
            if self.work > MAX_WORK {
                break;
            }
            let is_stranded =
                self.cannot_start_in_child(delegation, last, &definition, oldest == Some(id));
            for (id, job) in members {
                let is_recalled = job.delegated().is_some_and(|waiting| waiting.is_recalled);
                if !is_stranded && !self.claim_idle_target(delegation, job, &definition) {
                    break;
                }
                match self.actions.last_mut() {
                    _ if is_recalled => {}
                    Some(DelegationAction::Recall(ids)) if ids.start == id.0 + 1 => {
                        ids.start = id.0
                    }
                    _ => self.actions.push(DelegationAction::Recall(id.0..id.0 + 1)),
                }
            }
        }
    }

    /// Whether the delegation's jobs must be recalled even if no other target is idle. `job` is one of them.
    /// `is_oldest` says whether this is the oldest waiting delegation that has parts.
    fn cannot_start_in_child(
        &mut self,
        delegation: &Delegation,
        job: JobId,
        definition: &JobDefinition,
        is_oldest: bool,
    ) -> bool {
        let allocation = self.input.table.allocation(job);
        let is_stopped =
            |allocation: &Allocation| !self.input.policy().starts_jobs(&allocation.partition);
        if self.input.blocked.contains(&job) || allocation.is_some_and(is_stopped) {
            return true;
        }
        if let Some(layout) = &delegation.layout {
            return self.should_recall_parts(delegation, layout, definition, is_oldest);
        }
        let Some(index) = self.target_index(delegation.parts[0].link) else {
            return true;
        };
        self.loads[index].target.queued.is_some() && self.fits(definition)[index].is_none()
    }

    /// Looks for another target with idle room for a job that waits in a child's queue. If there is one,
    /// counts the job against that target and returns true. This is also called for a job that is already
    /// being recalled, because that job will need the room too.
    fn claim_idle_target(
        &mut self,
        delegation: &Delegation,
        job: &Job,
        definition: &JobDefinition,
    ) -> bool {
        let current = self.target_index(delegation.parts[0].link);
        let Some(current) = current.filter(|_| delegation.layout.is_none()) else {
            return false;
        };
        if self.loads[current].queued == 0 || self.loads.iter().all(|load| load.idle_cores <= 0) {
            return false;
        }
        let fits = self.fits(definition);
        let is_overdue = self.input.now.uptime >= delegation.created_at + RECALL_DELAY;
        let found = fits.iter().enumerate().find_map(|(index, fit)| {
            let (load, fit) = (&self.loads[index], (*fit)?);
            (index != current && load.is_idle_for(&fit) && !load.has_refused(job))
                .then_some((index, fit))
        });
        let claimed =
            found.filter(|_| is_overdue || fits[current].is_some_and(|fit| !fit.fits_now));
        if let Some((index, fit)) = claimed {
            self.loads[index].add_waiting(fit.weight, 1);
            self.loads[current].queued -= 1;
        }
        claimed.is_some()
    }
}
