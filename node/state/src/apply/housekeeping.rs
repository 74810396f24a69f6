//! The work that falls due as time passes: queueing jobs whose begin time has come, archiving ended jobs in
//! the history, and purging what is older than the settings `retention` and `output_retention`.

use std::time::Duration;

use banyan_sched::{ClusterVersion, Stamp};

use crate::history::ArchiveRequest;
use crate::{SegmentEviction, State};

/// The most jobs in one history segment.
const JOBS_PER_SEGMENT: usize = 256;
/// The most segments that one log entry creates. Together with `PURGED_PER_NEW_SEGMENT`, this bounds the time
/// to apply the entry.
const SEGMENTS_PER_ENTRY: usize = 8;
/// One log entry purges at most `SEGMENTS_PER_ENTRY` × this many expired segments, and as many pages of job
/// state changes.
const PURGED_PER_NEW_SEGMENT: usize = 8;
/// Jobs whose output expires in the job table are archived up to 1 / `EXPIRY_DELAY_DIVISOR` of
/// `output_retention` late, so that a quiet instance does not make a segment for each job.
const EXPIRY_DELAY_DIVISOR: u32 = 16;

impl State {
    /// Whether a [`Command::Housekeeping`](crate::Command::Housekeeping) with this stamp would do anything.
    pub fn needs_housekeeping(&self, stamp: Stamp) -> bool {
        let (retention, output_retention) =
            (self.settings.rules.retention, self.output_retention());
        let oldest = [
            (self.jobs.ended_count_and_oldest().1, retention),
            (self.history.oldest_segment_time(), retention),
            (self.history.oldest_output_time(), output_retention),
            (self.job_events.oldest_page_time(), output_retention),
        ];
        let next_due = self.jobs.next_due_time();
        next_due.is_some_and(|due| due <= stamp.wall)
            || self
                .jobs
                .needs_priority_update(&self.settings.rules, stamp.uptime)
            || self.partial_edits.is_abandoned(stamp.uptime)
            || self.is_sample_overdue(stamp)
            || self.mail.due_warnings(stamp.uptime).next().is_some()
            || self.archive_request(stamp).is_some()
            || (oldest.iter()).any(|&(since, age)| has_expired(since, age, stamp))
    }

    pub(crate) fn run_housekeeping(&mut self) {
        let stamp = self.stamp;
        let (retention, output_retention) =
            (self.settings.rules.retention, self.output_retention());
        self.jobs.enqueue_due_jobs(stamp.wall);
        self.mail_due_warnings();
        for _ in 0..SEGMENTS_PER_ENTRY * PURGED_PER_NEW_SEGMENT {
            if has_expired(self.history.oldest_segment_time(), retention, stamp) {
                self.history.purge_oldest_segment(&mut self.output);
            }
            if has_expired(self.history.oldest_output_time(), output_retention, stamp) {
                self.history.expire_oldest_output(&mut self.output);
            }
            if has_expired(self.job_events.oldest_page_time(), output_retention, stamp) {
                self.job_events.purge_oldest_page();
            }
        }
        for _ in 0..SEGMENTS_PER_ENTRY * JOBS_PER_SEGMENT {
            if !has_expired(self.jobs.ended_count_and_oldest().1, retention, stamp) {
                break;
            }
            if let Some(retired) = self.jobs.retire() {
                self.output.remove(retired.id);
            }
        }
        for _ in 0..SEGMENTS_PER_ENTRY {
            if let Some(request) = self.archive_request(stamp) {
                let (output, blobs) = (&mut self.output, &mut self.new_blobs);
                self.history.archive(request, &mut self.jobs, output, blobs);
            }
        }
        // This comes last, because a job's end is passed on only after the entry, and needs the job's record.
        self.jobs.end_overdue_jobs(stamp);
        self.jobs.update_priorities(stamp, &self.settings.rules);
        if self.partial_edits.is_abandoned(stamp.uptime) {
            self.partial_edits = Default::default();
        }
    }

    /// Evicts records from the history. The job state changes up to the same time go too, as nothing else
    /// keeps those within a small disk.
    pub(crate) fn evict_records(&mut self, evictions: Vec<SegmentEviction>) {
        for eviction in evictions {
            let ended = (self.history).evict(eviction, &mut self.output, &mut self.new_blobs);
            while let Some(filled) = self.job_events.oldest_page_time()
                && ended.is_some_and(|ended| filled <= ended)
            {
                self.job_events.purge_oldest_page();
            }
        }
    }

    /// The segment that is due, if there is one. While the history is full, the jobs wait in the job table
    /// until the leader has made room.
    fn archive_request(&self, stamp: Stamp) -> Option<ArchiveRequest> {
        let recent_jobs = self.settings.recent_jobs as usize;
        let count = recent_jobs.clamp(1, JOBS_PER_SEGMENT);
        let (ended, oldest) = self.jobs.ended_count_and_oldest();
        let output_retention = self.output_retention();
        let overdue = output_retention.saturating_add(output_retention / EXPIRY_DELAY_DIVISOR);
        let ended_by = if self.history.is_full() {
            return None;
        } else if self.jobs.ended_jobs_exceed_memory_limit() || ended >= recent_jobs + count {
            Duration::MAX
        } else if overdue < self.settings.rules.retention && has_expired(oldest, overdue, stamp) {
            // Output expires only in the history.
            stamp.uptime.saturating_sub(output_retention)
        } else {
            return None;
        };
        Some(ArchiveRequest {
            count,
            ended_by,
            max_disk_bytes: self.storage.max_history_bytes(),
        })
    }

    /// How long stored output and job state changes are kept.
    fn output_retention(&self) -> Duration {
        let retention = self.settings.rules.retention;
        match self.version() >= ClusterVersion::V2 {
            true => self.settings.output_retention.min(retention),
            false => retention,
        }
    }
}

fn has_expired(since: Option<Duration>, age: Duration, stamp: Stamp) -> bool {
    since.is_some_and(|since| stamp.uptime.saturating_sub(since) >= age)
}
