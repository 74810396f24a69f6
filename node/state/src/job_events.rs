//! The stream of all job state changes, in order, for clients that follow it. Full pages of changes are
//! stored in blobs, and only the latest changes are in memory.

use std::time::Duration;

use banyan_api::message::{Error, ErrorKind};
use banyan_api::view::{JobChange, JobChanges};
use banyan_base::cbor;
use banyan_store::{Blob, Hash};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use crate::blobs::{BlobResult, Fetch, load_blob};
use crate::vectors::{iter_from, partition_point};

const CHANGES_PER_PAGE: usize = 1024;
/// With more pages than this, the oldest are dropped whatever the setting `output_retention` says.
const MAX_PAGES: usize = 4096;

/// A full page of changes, which is stored in a blob.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct StoredPage {
    /// The cursor of the page's last change.
    last: u64,
    /// The instance's uptime when the page became full.
    filled: Duration,
    hash: Hash,
}

/// The job state changes that are still remembered. Each has a cursor, and a client follows the stream by
/// calling [`Self::read`] with the last cursor that it has seen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobEventStream {
    pages: Vector<StoredPage>,
    /// The changes after the last full page.
    open: Vector<JobChange>,
    /// The last cursor that was given out or skipped.
    last: u64,
    /// The last cursor of the purged pages.
    forgotten_through: u64,
}

impl JobEventStream {
    /// Appends a change, and sets its cursor. If that fills a page, the page's blob is added to `blobs`.
    pub(crate) fn push(&mut self, now: Duration, mut change: JobChange, blobs: &mut Vec<Blob>) {
        self.last += 1;
        change.cursor = self.last;
        self.open.push_back(change);
        if self.open.len() == CHANGES_PER_PAGE {
            let blob = Blob::new(cbor::encode(&JobChanges {
                changes: Vec::from_iter(std::mem::take(&mut self.open)),
                cursor: self.last,
            }));
            self.pages.push_back(StoredPage {
                last: self.last,
                filled: now,
                hash: blob.hash(),
            });
            blobs.push(blob);
        }
        if self.pages.len() > MAX_PAGES {
            self.purge_oldest_page();
        }
    }

    /// The cursor of the last change.
    pub fn cursor(&self) -> u64 {
        self.last
    }

    /// Skips `count` cursors after a forced recovery, as the lost entries may have given them out.
    pub(crate) fn skip_cursors(&mut self, count: u64) {
        self.last += count;
    }

    /// The instance's uptime when the oldest page was filled.
    pub(crate) fn oldest_page_time(&self) -> Option<Duration> {
        self.pages.front().map(|page| page.filled)
    }

    pub(crate) fn purge_oldest_page(&mut self) {
        if let Some(page) = self.pages.pop_front() {
            self.forgotten_through = page.last;
        }
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.pages.iter().map(|page| page.hash)
    }

    /// Up to one page of the changes after the cursor `after`. `Some(0)` starts at the oldest remembered
    /// change, and `None` only returns the current cursor.
    pub fn read(&self, after: Option<u64>, fetch: Fetch) -> BlobResult<JobChanges> {
        let after = after.unwrap_or(self.last);
        if after > self.last {
            let message = format!(
                "this instance has given out no cursor {after}; its last is {}",
                self.last
            );
            return Err(Error::refused(message).into());
        } else if (1..self.forgotten_through).contains(&after) {
            let message = format!(
                "the changes from cursor {after} to {} are forgotten; list the jobs, and follow from now",
                self.forgotten_through
            );
            return Err(Error::new(ErrorKind::Behind, message).into());
        }
        let page = partition_point(&self.pages, |page| page.last <= after);
        let changes = match self.pages.get(page) {
            Some(page) => {
                let mut changes = load_blob::<JobChanges>(page.hash, fetch)?.changes;
                changes.retain(|change| change.cursor > after);
                changes
            }
            None => {
                let first = partition_point(&self.open, |change| change.cursor <= after);
                iter_from(&self.open, first).cloned().collect()
            }
        };
        let cursor = changes.last().map_or(self.last, |change| change.cursor);
        Ok(JobChanges { changes, cursor })
    }
}

#[cfg(test)]
mod tests {
    use banyan_store::Lookup;

    use super::*;

    #[test]
    fn a_reader_continues_across_pages_and_gaps_until_its_cursor_is_purged() {
        let (mut stream, mut blobs) = (JobEventStream::default(), Vec::new());
        for count in 0..2 * CHANGES_PER_PAGE + 5 {
            stream.skip_cursors(if count == 1500 { 1_000_000 } else { 0 });
            stream.push(Duration::ZERO, JobChange::default(), &mut blobs);
        }
        let mut fetch = |hash| {
            let blob = blobs.iter().find(|blob| blob.hash() == hash);
            Lookup::Ready(blob.unwrap().bytes().clone())
        };
        let mut count_from = |job_event_stream: &JobEventStream, mut after: u64| {
            let mut count = 0;
            while after < job_event_stream.last {
                let page = job_event_stream.read(Some(after), &mut fetch).ok()?;
                assert!(page.changes.is_sorted_by(|a, b| a.cursor < b.cursor));
                (count, after) = (count + page.changes.len(), page.cursor);
            }
            Some(count)
        };
        assert_eq!(
            [0, 1024, 1500, 9999].map(|cursor| count_from(&stream, cursor)),
            [2053, 1029, 553, 553].map(Some)
        );
        stream.purge_oldest_page();
        assert_eq!(
            [0, 1023, 1024].map(|cursor| count_from(&stream, cursor)),
            [Some(1029), None, Some(1029)]
        );
    }
}
