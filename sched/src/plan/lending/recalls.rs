//! Which lent jobs are asked back: those that cannot start where they are, and those that an idle
//! venue could start now.

use std::time::Duration;

use super::{LOOKUP_WORK, Lender, MAX_WORK};
use crate::{Job, JobId, Loan, LoanId, LoanStep, QueueState, Submitted};

/// A job that seems to fit where it is gets this long to start there.
const PATIENCE: Duration = Duration::from_secs(1);

impl Lender<'_> {
    pub(super) fn recall(&mut self) {
        let table = self.at.table;
        let mut in_parts = table
            .waiting_loans()
            .filter(|(_, loan)| loan.placed.is_some());
        let oldest = in_parts.next().map(|(id, _)| id);
        // The own scheduler would give what comes back to the jobs that it has already.
        for room in self
            .rooms
            .iter_mut()
            .filter(|room| !room.is_child() && table.has_queue())
        {
            room.spare = 0;
        }
        let mut queues =
            Vec::from_iter(self.rooms.iter().map(|room| room.venue.queued.unwrap_or(0)));
        self.work = self.work.min(MAX_WORK / 2);
        // The newest would wait longest.
        for (id, loan) in table.waiting_loans().rev() {
            let is_waiting = |&(member, job): &(JobId, &Job)| {
                job.lent().is_some() && job.loan() == Some(id) && !table.awaits_go(member)
            };
            let members = loan
                .jobs
                .clone()
                .rev()
                .filter_map(|it| Some((JobId(it), table.get(JobId(it))?.0)));
            let mut members = members
                .filter(is_waiting)
                .take(loan.unstarted as usize)
                .peekable();
            let Some((last, of)) = members
                .peek()
                .and_then(|&(it, job)| Some((it, table.submitted(job)?)))
            else {
                continue;
            };
            self.work += LOOKUP_WORK;
            if self.work > MAX_WORK {
                break;
            }
            let is_stranded = self.is_stranded((id, loan), last, &of, oldest);
            for (id, job) in members {
                let is_recalled = job.lent().is_some_and(|it| it.is_recalled);
                if !is_stranded && !self.has_taker(loan, job, &of, &mut queues) {
                    break;
                }
                match self.steps.last_mut() {
                    _ if is_recalled => {}
                    Some(LoanStep::Recall(ids)) if ids.start == id.0 + 1 => ids.start = id.0,
                    _ => self.steps.push(LoanStep::Recall(id.0..id.0 + 1)),
                }
            }
        }
    }

    fn is_stranded(
        &mut self,
        (id, loan): (LoanId, &Loan),
        job: JobId,
        of: &Submitted,
        oldest: Option<LoanId>,
    ) -> bool {
        let grant = self
            .at
            .table
            .get(job)
            .and_then(|(job, _)| job.grant.as_ref());
        if self.at.held.contains(&job)
            || grant
                .is_some_and(|it| self.at.table.queue_state(&it.partition) == QueueState::Stopped)
        {
            return true;
        }
        if let Some(placed) = &loan.placed {
            return self.should_disband(loan, placed, of, oldest == Some(id));
        }
        self.room_of(loan.parts[0].link).is_none_or(|at| {
            self.rooms[at].venue.queued.is_some() && self.fits(of, of.lane().kind)[at].is_none()
        })
    }

    /// Finds idle room for a job that waits in another venue's queue. One that is on its way back
    /// needs room too.
    fn has_taker(&mut self, loan: &Loan, job: &Job, of: &Submitted, queues: &mut [u64]) -> bool {
        let Some(holder) = self
            .room_of(loan.parts[0].link)
            .filter(|_| loan.placed.is_none())
        else {
            return false;
        };
        if queues[holder] == 0 || self.rooms.iter().all(|room| room.spare <= 0) {
            return false;
        }
        let fits = self.fits(of, of.lane().kind);
        let is_overdue = self.at.now >= loan.made + PATIENCE;
        let taker = fits.iter().enumerate().find_map(|(at, fit)| {
            let (room, fit) = (&self.rooms[at], (*fit)?);
            (at != holder && room.is_idle_for(&fit) && room.would_have(job)).then_some((at, fit))
        });
        let taker = taker.filter(|_| is_overdue || fits[holder].is_some_and(|fit| !fit.is_now));
        if let Some((at, fit)) = taker {
            self.rooms[at].take(fit.weight, 1);
            queues[holder] -= 1;
        }
        taker.is_some()
    }
}
