//! The work that falls due as time passes: queueing jobs whose begin time has come, archiving ended jobs in
//! the history, and purging what is older than the setting `retention`.

use std::time::Duration;

use banyan_sched::Stamp;

use crate::State;

/// The most jobs in one history segment.
const JOBS_PER_SEGMENT: usize = 256;
/// The most segments that one log entry creates. Together with `PURGED_PER_NEW_SEGMENT`, this bounds the time
/// to apply the entry.
const SEGMENTS_PER_ENTRY: usize = 8;
/// One log entry purges at most `SEGMENTS_PER_ENTRY` × this many expired segments, and as many pages of job
/// state changes.
const PURGED_PER_NEW_SEGMENT: usize = 8;
/// The most old segments that are evicted for one new segment when disk space is short.
const EVICTED_PER_NEW_SEGMENT: usize = 16;

impl State {
    /// Whether a [`Command::Housekeeping`](crate::Command::Housekeeping) with this stamp would do anything.
    pub fn needs_housekeeping(&self, stamp: Stamp) -> bool {
        let oldest = [
            self.jobs.ended_count_and_oldest().1,
            self.history.oldest_segment_time(),
            self.job_events.oldest_page_time(),
        ];
        let next_due = self.jobs.next_due_time();
        next_due.is_some_and(|due| due <= stamp.wall)
            || self
                .jobs
                .needs_priority_update(&self.settings.rules, stamp.uptime)
            || self.partial_edits.is_abandoned(stamp.uptime)
            || self.has_jobs_to_archive()
            || oldest.iter().any(|&since| self.has_expired(since, stamp))
    }

    pub(crate) fn run_housekeeping(&mut self) {
        let stamp = self.stamp;
        self.jobs.enqueue_due_jobs(stamp.wall);
        for _ in 0..SEGMENTS_PER_ENTRY * PURGED_PER_NEW_SEGMENT {
            if self.has_expired(self.history.oldest_segment_time(), stamp) {
                self.history.purge_oldest_segment(&mut self.output);
            }
            if self.has_expired(self.job_events.oldest_page_time(), stamp) {
                self.job_events.purge_oldest_page();
            }
        }
        for _ in 0..SEGMENTS_PER_ENTRY * JOBS_PER_SEGMENT {
            if !self.has_expired(self.jobs.ended_count_and_oldest().1, stamp) {
                break;
            }
            if let Some(retired) = self.jobs.retire() {
                self.output.remove(retired.id);
            }
        }
        for _ in 0..SEGMENTS_PER_ENTRY {
            if self.has_jobs_to_archive() {
                let count = self.segment_size();
                let (output, blobs) = (&mut self.output, &mut self.new_blobs);
                self.history.archive(count, &mut self.jobs, output, blobs);
                self.make_room_in_history();
            }
        }
        // This comes last, because a job's end is passed on only after the entry, and needs the job's record.
        self.jobs.end_overdue_jobs(stamp);
        self.jobs.update_priorities(stamp, &self.settings.rules);
        if self.partial_edits.is_abandoned(stamp.uptime) {
            self.partial_edits = Default::default();
        }
    }

    /// Evicts the oldest segments while the history is too large for the disks. This happens only when a
    /// segment is added, so that a disk which briefly seems small does not cost the whole history.
    fn make_room_in_history(&mut self) {
        for _ in 0..EVICTED_PER_NEW_SEGMENT {
            if self.history.record_bytes() > self.storage.max_history_bytes()
                && let Some(ended) = self.history.oldest_segment_time()
            {
                self.history.purge_oldest_segment(&mut self.output);
                while let Some(filled) = self.job_events.oldest_page_time()
                    && filled <= ended
                {
                    self.job_events.purge_oldest_page();
                }
            }
        }
    }

    fn segment_size(&self) -> usize {
        (self.settings.recent_jobs as usize).clamp(1, JOBS_PER_SEGMENT)
    }

    fn has_jobs_to_archive(&self) -> bool {
        self.jobs.ended_jobs_exceed_memory_limit()
            || self.jobs.ended_count_and_oldest().0
                >= self.settings.recent_jobs as usize + self.segment_size()
    }

    fn has_expired(&self, since: Option<Duration>, stamp: Stamp) -> bool {
        let retention = self.settings.rules.retention;
        since.is_some_and(|since| stamp.uptime.saturating_sub(since) >= retention)
    }
}
