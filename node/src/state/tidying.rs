//! What time does to jobs: their `begin` comes, they move into the history, and they are forgotten.

use std::time::Duration;

use banyan_sched::Stamp;

use super::State;

/// The most jobs in one volume of the history.
const JOBS_PER_VOLUME: usize = 256;
/// How many volumes one entry makes, and how many times as much it forgets. That bounds its time.
const VOLUMES_PER_ENTRY: usize = 8;
const FORGOTTEN_PER_MADE: usize = 8;
/// The most old volumes that give way to a new one for want of disk space.
const DISPLACED_PER_MADE: usize = 16;

impl State {
    /// Whether a [`Command::Tidy`](super::Command::Tidy) with this stamp would do anything.
    pub fn is_untidy(&self, stamp: Stamp) -> bool {
        let oldest = [
            self.jobs.ended().1,
            self.history.oldest(),
            self.feed.oldest(),
        ];
        self.jobs
            .next_begin()
            .is_some_and(|begin| begin <= stamp.wall)
            || self.has_volume_to_make()
            || oldest.into_iter().any(|it| self.has_expired(it, stamp))
    }

    pub(super) fn tidy(&mut self) {
        let stamp = self.stamp;
        self.jobs.begin_due(stamp.wall);
        for _ in 0..VOLUMES_PER_ENTRY * FORGOTTEN_PER_MADE {
            if self.has_expired(self.history.oldest(), stamp) {
                self.history.forget_volume(&mut self.logs);
            }
            if self.has_expired(self.feed.oldest(), stamp) {
                self.feed.forget_page();
            }
        }
        for _ in 0..VOLUMES_PER_ENTRY * JOBS_PER_VOLUME {
            if !self.has_expired(self.jobs.ended().1, stamp) {
                break;
            }
            (self.jobs.retire().into_iter()).for_each(|it| self.logs.remove(it.id));
        }
        for _ in 0..VOLUMES_PER_ENTRY {
            if self.has_volume_to_make() {
                let count = self.volume_size();
                (self.history).shelve(count, &mut self.jobs, &mut self.logs, &mut self.new_blobs);
                self.make_room_in_history();
            }
        }
    }

    /// A history that is too large for the disks shrinks only as new volumes come, so that a disk
    /// which seems small for a while does not cost all of it.
    fn make_room_in_history(&mut self) {
        for _ in 0..DISPLACED_PER_MADE {
            if self.history.record_bytes() > self.storage.history_bytes()
                && let Some(ended) = self.history.oldest()
            {
                self.history.forget_volume(&mut self.logs);
                while self.feed.oldest().is_some_and(|filled| filled <= ended) {
                    self.feed.forget_page();
                }
            }
        }
    }

    fn volume_size(&self) -> usize {
        (self.settings.recent_jobs as usize).clamp(1, JOBS_PER_VOLUME)
    }

    fn has_volume_to_make(&self) -> bool {
        self.jobs.has_heavy_ended_jobs()
            || self.jobs.ended().0 >= self.settings.recent_jobs as usize + self.volume_size()
    }

    fn has_expired(&self, since: Option<Duration>, stamp: Stamp) -> bool {
        since.is_some_and(|since| {
            stamp.uptime.saturating_sub(since) >= self.settings.rules.retention
        })
    }
}
