//! Ends the jobs that are still pending at a time that their [`StartLimits`](crate::StartLimits) set.

use super::JobTable;
use crate::{EndCause, JobFact, JobId, JobState, Stamp, Timestamp};

impl JobTable {
    /// The earliest time at which a job may enter the queue, may have been pending for too long or is to be
    /// stopped, or at which a reservation begins or ends.
    pub fn next_due_time(&self) -> Option<Timestamp> {
        let firsts = [
            self.start_limits.get_min(),
            self.handovers.deadlines.get_min(),
        ];
        let times = firsts.into_iter().flatten().map(|&(time, _)| time);
        times
            .chain(self.next_begin_time())
            .chain(self.next_reservation_change())
            .min()
    }

    /// Ends the jobs whose time has run out: pending jobs that can no longer meet their deadlines or have waited
    /// as long as they may, preempted jobs after their grace period, and jobs whose reservation has ended.
    pub fn end_overdue_jobs(&mut self, stamp: Stamp) {
        self.stop_preempted_jobs(stamp);
        self.review_reservations(stamp);
        let is_due = |time: Timestamp| time <= stamp.wall;
        while let Some(&(time, id)) = self.start_limits.get_min().filter(|entry| is_due(entry.0)) {
            self.start_limits.remove(&(time, id));
            let found = self.get(id);
            let Some((job, definition)) = found.filter(|(job, _)| job.state() == JobState::Pending)
            else {
                continue;
            };
            if definition.spec.start_limits.latest_start == Some(time) {
                self.end_with_fact(stamp, id, EndCause::Timeout, JobFact::DeadlineMissed);
            } else if !job.has_started() {
                self.end_with_fact(stamp, id, EndCause::Cancelled, JobFact::NotImmediate);
            }
        }
    }

    /// The job's entries in the index. They stay while the job starts and runs, because a job that waits in
    /// a child has left the queue too.
    pub(super) fn start_limit_entries(&self, id: JobId) -> Vec<(Timestamp, JobId)> {
        let specs = self.spec(id).into_iter();
        Vec::from_iter((specs.flat_map(|spec| spec.start_limits.times())).map(|time| (time, id)))
    }

    pub(super) fn index_start_limits(&mut self, id: JobId) {
        let entries = self.start_limit_entries(id);
        self.start_limits.extend(entries);
    }

    pub(super) fn unindex_start_limits(&mut self, id: JobId) {
        if !self.start_limits.is_empty() {
            for entry in self.start_limit_entries(id) {
                self.start_limits.remove(&entry);
            }
        }
    }
}
