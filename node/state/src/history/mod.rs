//! The history of ended jobs. Their records are stored in blobs, one for each segment of up to 256 jobs.
//! Memory holds only a summary of each segment, such as which ids it has and which of those jobs failed.

mod archive;
mod delete_output;
mod eviction;
mod ids;
mod record;
mod segment;
mod size;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use banyan_sched::{ArraySummary, JobHistory, JobId, Timestamp, is_default};
use banyan_store::Hash;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

pub(crate) use self::archive::ArchiveRequest;
pub use self::delete_output::SegmentEdit;
pub use self::eviction::{HistoryEviction, SegmentEviction};
pub use self::ids::{JobIdSet, PackedIds};
pub use self::record::JobRecord;
pub use self::segment::HistorySegment;
use self::usage::HistoryUsage;
use crate::blobs::{BlobResult, Fetch};
use crate::invariant::ensure;
use crate::output::StoredOutputs;
use crate::vectors::iter_from;

/// The ended jobs that have left the job table, in numbered segments. Housekeeping adds segments at the end
/// and purges them from the front, and [`HistoryEviction`] keeps the history within its limits. Dependencies on
/// these jobs are decided without reading any blob.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// The segments from before cluster version 2. They count toward no limit, and nothing is evicted from
    /// them.
    #[serde(rename = "volumes")]
    v1_segments: Vector<Arc<HistorySegment>>,
    /// The number of the first of `v1_segments`.
    first: u64,
    /// The later segments, by number.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    segments: OrdMap<u64, Arc<HistorySegment>>,
    /// How many of those there have ever been.
    #[serde(default, skip_serializing_if = "is_default")]
    segments_made: u64,
    /// The summary of each array whose members have all been archived.
    arrays: OrdMap<JobId, Arc<ArraySummary>>,
    /// The total weight of the segments' output.
    output_bytes: u64,
    /// No segment with a lower number than this has output.
    first_with_output: u64,
    /// Those of `segments` with a lower number than this are older than the setting `output_retention`.
    #[serde(default, skip_serializing_if = "is_default")]
    first_recent: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    usage: HistoryUsage,
}

impl JobHistory for History {
    fn has_completed(&self, job: JobId) -> Option<bool> {
        Some(!self.segment_of(job)?.failed.contains(job))
    }

    fn ended_by(&self, job: JobId) -> Option<Timestamp> {
        self.segment_of(job).map(|segment| segment.last_end.0)
    }

    fn array(&self, id: JobId) -> Option<&ArraySummary> {
        self.arrays.get(&id).map(|summary| &**summary)
    }
}

impl History {
    /// The number that the next segment will get.
    pub fn next_number(&self) -> u64 {
        self.first + self.v1_segments.len() as u64 + self.segments_made
    }

    /// The segments whose numbers are `first` or higher, each with its number.
    pub fn segments_from(&self, first: u64) -> impl Iterator<Item = (u64, &HistorySegment)> {
        let old = iter_from(&self.v1_segments, first.saturating_sub(self.first) as usize);
        let new = (self.segments.range(first..)).map(|(&number, segment)| (number, segment));
        let numbered = (first.max(self.first)..u64::MAX).zip(old).chain(new);
        numbered.map(|(number, segment)| (number, &**segment))
    }

    /// Loads a job's record, if the job is in the history.
    pub fn find(&self, id: JobId, fetch: Fetch) -> BlobResult<Option<JobRecord>> {
        let Some(segment) = self.segment_of(id) else {
            return Ok(None);
        };
        let records = segment.read(fetch)?;
        Ok(records.into_iter().find(|record| record.id == id))
    }

    /// The uids that these names or uids can stand for, in the segments from cluster version 2 on.
    pub(crate) fn uids_of(&self, users: &[String]) -> BTreeSet<u32> {
        self.usage.uids_of(users)
    }

    /// Whether records must be evicted before more jobs are archived.
    pub(crate) fn is_full(&self) -> bool {
        self.usage.is_full()
    }

    fn segment(&self, number: u64) -> Option<&HistorySegment> {
        let (found, segment) = self.segments_from(number).next()?;
        (found == number).then_some(segment)
    }

    fn segment_of(&self, id: JobId) -> Option<&HistorySegment> {
        let (mut first, mut end) = (self.first, self.next_number());
        while first < end {
            let middle = first.midpoint(end);
            match self.segments_from(middle).next() {
                Some((number, segment)) if segment.max_id < id.0 => first = number + 1,
                _ => end = middle,
            }
        }
        let mut candidates = self.segments_from(first).map(|(_, segment)| segment);
        candidates.find(|segment| segment.ids.contains(id))
    }

    /// Applies `change` to a segment, and keeps the users' usage in step.
    fn change_segment<T>(
        &mut self,
        number: u64,
        change: impl FnOnce(&mut HistorySegment) -> T,
    ) -> Option<T> {
        let segment = match self.segments.get_mut(&number) {
            Some(segment) => segment,
            None => (self.v1_segments).get_mut(number.checked_sub(self.first)? as usize)?,
        };
        let old = segment.clone();
        let result = change(Arc::make_mut(segment));
        // In this order a user who stays never has nothing, and so keeps their name.
        self.usage.add(segment);
        self.usage.remove(&old);
        Some(result)
    }

    /// Drops the output that is in a segment's records.
    fn drop_output(&mut self, number: u64, stored_outputs: &mut StoredOutputs) {
        let weight = self.change_segment(number, |segment| {
            stored_outputs.refund(segment.charges());
            segment.charges = Vec::new();
            segment.output.take().map_or(0, |(_, weight)| weight)
        });
        self.output_bytes -= weight.unwrap_or(0);
    }

    /// The instance's uptime when the last job ended of the oldest segment whose output has yet to expire.
    pub(crate) fn oldest_output_time(&self) -> Option<Duration> {
        let (_, segment) = self.segments.range(self.first_recent..).next()?;
        Some(segment.last_end.1)
    }

    /// Drops all output of that segment's jobs, long or short.
    pub(crate) fn expire_oldest_output(&mut self, stored_outputs: &mut StoredOutputs) {
        let Some((&number, segment)) = self.segments.range(self.first_recent..).next() else {
            return;
        };
        segment.ids.iter().for_each(|id| stored_outputs.remove(id));
        self.drop_output(number, stored_outputs);
        self.change_segment(number, |segment| segment.is_old = true);
        self.first_recent = number + 1;
    }

    /// The instance's uptime when the last job of the oldest segment ended.
    pub(crate) fn oldest_segment_time(&self) -> Option<Duration> {
        let (_, segment) = self.segments_from(0).next()?;
        Some(segment.last_end.1)
    }

    pub(crate) fn purge_oldest_segment(&mut self, stored_outputs: &mut StoredOutputs) {
        let old = self.v1_segments.pop_front().inspect(|_| self.first += 1);
        let oldest = old.or_else(|| {
            let number = self.segments.get_min()?.0;
            self.segments.remove(&number)
        });
        if let Some(segment) = oldest {
            self.forget(&segment, stored_outputs);
        }
    }

    /// Drops what else belongs to the jobs of a segment that has been removed.
    fn forget(&mut self, segment: &HistorySegment, stored_outputs: &mut StoredOutputs) {
        self.usage.remove(segment);
        stored_outputs.refund(segment.charges());
        self.output_bytes -= segment.output.map_or(0, |output| output.1);
        for id in &segment.arrays {
            self.arrays.remove(id);
        }
        for id in segment.ids.iter() {
            stored_outputs.remove(id);
        }
    }

    fn all_segments(&self) -> impl Iterator<Item = &HistorySegment> {
        self.segments_from(0).map(|(_, segment)| segment)
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.all_segments().map(|segment| segment.records)
    }

    /// The blobs that are themselves lists of output blobs.
    pub(crate) fn blob_lists(&self) -> impl Iterator<Item = Hash> {
        let outputs = self.all_segments().filter_map(|segment| segment.output);
        outputs.map(|(list, _)| list)
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        ensure(
            self.usage.is_sum_of(self.all_segments()),
            "the users' usage of the history is wrong",
        )?;
        let outputs = self.all_segments().filter_map(|segment| segment.output);
        ensure(
            outputs.map(|(_, weight)| weight).sum::<u64>() == self.output_bytes,
            "the total weight of the history's output is wrong",
        )?;
        let arrays = self.all_segments().map(|segment| segment.arrays.len());
        ensure(
            arrays.sum::<usize>() == self.arrays.len(),
            "the history's arrays are not those of its segments",
        )
    }
}
