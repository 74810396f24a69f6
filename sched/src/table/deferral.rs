//! Pending jobs that stay out of the queue because of a hold, a begin time or a dependency.

use super::JobTable;
use crate::{Deferred, Event, Job, JobId, Stamp, Timestamp};

impl JobTable {
    /// Holds or releases a job. Returns false, and does nothing, unless the job is pending or is being
    /// requeued. A job that waits in a child is recalled.
    pub fn set_hold(&mut self, stamp: Stamp, id: JobId, is_held: bool) -> bool {
        let is_pending = self.job(id).is_some_and(Job::is_bound_for_queue);
        if is_pending && self.jobs[&id].is_held() != is_held {
            self.record_user_event(stamp, id, if is_held { Event::Hold } else { Event::Unhold });
            self.update_deferred(id, |deferred| {
                (deferred.is_held, deferred.is_admin_hold) = (is_held, false)
            });
            self.recall(stamp, id, None);
        }
        is_pending
    }

    /// Records that the job's hold, if it has one, was placed by someone other than its owner.
    pub fn mark_admin_hold(&mut self, id: JobId) {
        self.update_deferred(id, |deferred| deferred.is_admin_hold = deferred.is_held);
    }

    /// The earliest time that any job waits for: a begin time, or the end of a dependency's delay.
    pub fn next_begin_time(&self) -> Option<Timestamp> {
        let begin = self.begin_times.get_min().map(|&(time, _)| time);
        begin.into_iter().chain(self.dependencies.next_due()).min()
    }

    /// Clears the begin times and the dependency delays that have passed, so that their jobs can enter the
    /// queue.
    pub fn enqueue_due_jobs(&mut self, now: Timestamp) {
        while let Some(&(_, id)) = self.begin_times.get_min().filter(|(time, _)| *time <= now) {
            self.update_deferred(id, |deferred| deferred.begin = None);
        }
        while let Some(id) = self.dependencies.next_met(now) {
            self.satisfy_dependency(id);
        }
    }

    pub(super) fn clear_deferred(&mut self, id: JobId) {
        self.update_deferred(id, |deferred| *deferred = Deferred::default());
    }

    /// Changes a job's [`Deferred`], and updates the queue and the indexes of begin times and dependencies to
    /// match.
    pub(super) fn update_deferred(&mut self, id: JobId, change: impl FnOnce(&mut Deferred)) {
        let old = self.job(id).and_then(|job| job.deferred.as_deref());
        let old = old.cloned().unwrap_or_default();
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            return;
        }
        let concerns_buffer = old.needs_buffer || new.needs_buffer;
        self.dequeue(id);
        old.begin.map(|time| self.begin_times.remove(&(time, id)));
        self.begin_times.extend(new.begin.map(|time| (time, id)));
        if let Some(dependency_id) = old.dependency_id
            && new.dependency_id != old.dependency_id
        {
            self.dependencies.remove_waiter(dependency_id);
        }
        if let Some(job) = self.job_mut(id) {
            job.deferred = (new != Deferred::default()).then(|| Box::new(new));
        }
        if concerns_buffer {
            self.index_buffer_wait(id);
        }
        if self.pending.contains(&id) {
            self.enqueue(id);
        }
    }
}
