//! Pending jobs that stay out of the queue: held, before their time, or awaiting other jobs.

use super::JobTable;
use crate::{Deferred, Event, JobId, JobState, Stamp, Timestamp};

impl JobTable {
    /// Holds or releases a job, and says whether it is pending.
    pub fn hold(&mut self, stamp: Stamp, id: JobId, is_held: bool) -> bool {
        let is_pending = self
            .get(id)
            .is_some_and(|(job, _)| job.state() == JobState::Pending);
        if is_pending && self.jobs[&id].is_held() != is_held {
            self.record_request(stamp, id, if is_held { Event::Hold } else { Event::Unhold });
            self.defer(id, |it| (it.is_held, it.is_imposed) = (is_held, false));
            self.recall(stamp, id, None);
        }
        is_pending
    }

    /// Marks a job's hold, if it has one, as not its owner's.
    pub fn impose_hold(&mut self, id: JobId) {
        self.defer(id, |it| it.is_imposed = it.is_held);
    }

    /// The earliest time that a job waits for.
    pub fn next_begin(&self) -> Option<Timestamp> {
        let begin = self.begins.get_min().map(|&(time, _)| time);
        begin.into_iter().chain(self.waits.next_due()).min()
    }

    /// Lets the jobs into the queue whose time has come.
    pub fn begin_due(&mut self, now: Timestamp) {
        while let Some(&(_, id)) = self.begins.get_min().filter(|(time, _)| *time <= now) {
            self.defer(id, |it| it.begin = None);
        }
        self.end_delays(now);
    }

    /// Changes what a job waits for, and with that its place in all that keeps track.
    pub(super) fn defer(&mut self, id: JobId, change: impl FnOnce(&mut Deferred)) {
        let old = self.jobs.get(&id).and_then(|job| job.deferred.as_deref());
        let old = old.cloned().unwrap_or_default();
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            return;
        }
        self.dequeue(id);
        old.begin.map(|time| self.begins.remove(&(time, id)));
        self.begins.extend(new.begin.map(|time| (time, id)));
        if let Some(wait) = old.wait.filter(|_| new.wait != old.wait) {
            self.waits.leave(wait);
        }
        if let Some(job) = self.job_mut(id) {
            job.deferred = (new != Deferred::default()).then(|| Box::new(new));
        }
        if self.pending.contains(&id) {
            self.enqueue(id);
        }
    }
}
