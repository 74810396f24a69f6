//! The history of ended jobs. Their records are stored in blobs, one for each segment of up to 256 jobs.
//! Memory holds only a summary of each segment, such as which ids it has and which of those jobs failed.

mod delete_output;
mod record;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::message::Error;
use banyan_base::cbor;
use banyan_sched::{
    ArraySummary, ClusterVersion, JobHistory, JobId, JobState, JobTable, Timestamp,
};
use banyan_store::{Blob, Hash, Lookup};
use bytes::Bytes;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

pub use self::delete_output::SegmentEdit;
pub use self::record::JobRecord;
use self::record::RecordWriter;
use crate::blobs::{BlobResult, Fetch, load_blob};
use crate::output::StoredOutputs;
use crate::vectors::{iter_from, partition_point};

/// A segment takes no further record once it has this many bytes.
const SEGMENT_BYTES: usize = 192 << 10;
/// With more segments than this, the oldest are dropped whatever the setting `retention` says.
const MAX_SEGMENTS: usize = 16_384;
/// When the segments hold more output than this, the output of the oldest segments is dropped.
const MAX_OUTPUT_BYTES: u64 = 4 << 30;

/// A set of job ids, stored as ascending, disjoint ranges with exclusive ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobIdSet(Vec<(u64, u64)>);

impl FromIterator<Range<u64>> for JobIdSet {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut runs = Vec::from_iter(ranges.into_iter().map(|ids| (ids.start, ids.end)));
        runs.sort_unstable();
        runs.dedup_by(|next, run| {
            let is_joined = next.0 <= run.1;
            run.1 = if is_joined { run.1.max(next.1) } else { run.1 };
            is_joined
        });
        runs.shrink_to_fit();
        Self(runs)
    }
}

impl FromIterator<JobId> for JobIdSet {
    fn from_iter<I: IntoIterator<Item = JobId>>(ids: I) -> Self {
        ids.into_iter().map(|JobId(id)| id..id + 1).collect()
    }
}

impl JobIdSet {
    /// The ranges, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|&(start, end)| start..end)
    }

    /// The ids, in ascending order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = JobId> {
        self.ranges().flatten().map(JobId)
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the set contains the id.
    pub fn contains(&self, JobId(id): JobId) -> bool {
        self.count_within(id..id.saturating_add(1)) > 0
    }

    /// How many ids are in both sets.
    pub fn count_common(&self, other: &Self) -> u64 {
        self.ranges().map(|ids| other.count_within(ids)).sum()
    }

    fn count_within(&self, ids: Range<u64>) -> u64 {
        let runs = self.0[self.0.partition_point(|run| run.1 <= ids.start)..].iter();
        let runs = runs.take_while(|run| run.0 < ids.end);
        runs.map(|run| run.1.min(ids.end) - run.0.max(ids.start))
            .sum()
    }
}

/// The in-memory summary of some jobs that ended one after another. [`Self::read`] loads their records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HistorySegment {
    /// The ids of the jobs.
    pub ids: JobIdSet,
    /// The ids of the jobs that did not complete.
    pub failed: JobIdSet,
    /// Each uid that has jobs here, with how many of them are background jobs.
    pub submitters: Vec<(u32, u32)>,
    /// When the last job ended, as wall time and as the instance's uptime.
    pub last_end: (Timestamp, Duration),
    /// The blob that holds the records.
    records: Hash,
    /// The blob that lists the jobs' output blobs, and the total weight of that output (its bytes plus an
    /// overhead for each chunk). `None` if the jobs had no output, or it has been dropped.
    pub(crate) output: Option<(Hash, u64)>,
    /// The bytes of that output that count toward each user's quota, by uid.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    charges: BTreeMap<u32, u64>,
    /// The jobs whose output a user has deleted. Their records still name the blobs.
    #[serde(default, skip_serializing_if = "JobIdSet::is_empty")]
    deleted: JobIdSet,
    /// The size of the encoded records. `None` for a segment from before cluster version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record_bytes: Option<u64>,
    /// The arrays that became fully archived when this segment was made.
    arrays: Vec<JobId>,
    /// The highest job id in this segment or any earlier one. It never falls, which allows a binary search.
    #[serde(rename = "ceiling")]
    max_id: u64,
}

impl HistorySegment {
    /// Starts to fetch the blob of the segment's records, unless it is here already.
    pub(crate) fn prefetch(&self, fetch: Fetch) -> Lookup<Bytes> {
        fetch(self.records)
    }

    /// Loads the records, in the order in which the jobs ended.
    pub fn read(&self, fetch: Fetch) -> BlobResult<Vec<JobRecord>> {
        let records = record::decode_records(&load_blob::<Vec<Bytes>>(self.records, fetch)?);
        let mut records = records.ok_or_else(|| Error::gone(self.records))?;
        for JobRecord { id, output, .. } in &mut records {
            match output {
                Some(job_output) if self.deleted.contains(*id) => job_output.delete(),
                Some(job_output) if self.output.is_none() && job_output.quota_bytes() > 0 => {
                    job_output.drop_all()
                }
                _ => {}
            }
        }
        Ok(records)
    }
}

/// The ended jobs that have left the job table, in numbered segments. Housekeeping adds segments at the end
/// and purges them from the front. Dependencies on these jobs are decided without reading any blob.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    #[serde(rename = "volumes")]
    segments: Vector<Arc<HistorySegment>>,
    /// The number of the first segment.
    first: u64,
    /// The summary of each array whose members have all been archived.
    arrays: OrdMap<JobId, Arc<ArraySummary>>,
    /// The total weight of the segments' output.
    output_bytes: u64,
    /// No segment with a lower number than this has output.
    first_with_output: u64,
    /// The sum of the segments' `record_bytes`. `None` until the first segment is made under cluster version
    /// 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record_bytes: Option<u64>,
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
    /// The numbers of the segments that have not been purged.
    pub fn segment_numbers(&self) -> Range<u64> {
        self.first..self.first + self.segments.len() as u64
    }

    /// The segment with this number, unless it has been purged.
    pub fn segment(&self, number: u64) -> Option<&HistorySegment> {
        let index = number.checked_sub(self.first)?;
        self.segments.get(index as usize).map(Arc::as_ref)
    }

    /// The segments whose numbers are `first` or higher, each with its number.
    pub(crate) fn segments_from(&self, first: u64) -> impl Iterator<Item = (u64, &HistorySegment)> {
        let segments = iter_from(&self.segments, first.saturating_sub(self.first) as usize);
        (first.max(self.first)..).zip(segments.map(Arc::as_ref))
    }

    /// Loads a job's record, if the job is in the history.
    pub fn find(&self, id: JobId, fetch: Fetch) -> BlobResult<Option<JobRecord>> {
        let Some(segment) = self.segment_of(id) else {
            return Ok(None);
        };
        let records = segment.read(fetch)?;
        Ok(records.into_iter().find(|record| record.id == id))
    }

    fn segment_of(&self, id: JobId) -> Option<&HistorySegment> {
        let first = partition_point(&self.segments, |segment| segment.max_id < id.0);
        let mut candidates = iter_from(&self.segments, first).map(Arc::as_ref);
        candidates.find(|segment| segment.ids.contains(id))
    }

    /// Moves up to `count` of the job table's ended jobs into a new segment. The new blobs are added to
    /// `blobs`.
    pub(crate) fn archive(
        &mut self,
        count: usize,
        jobs: &mut JobTable,
        stored_outputs: &mut StoredOutputs,
        blobs: &mut Vec<Blob>,
    ) {
        let (mut writer, mut ids, mut failed) = (RecordWriter::default(), Vec::new(), Vec::new());
        let (mut submitters, mut arrays) = (BTreeMap::new(), Vec::new());
        let mut charges = BTreeMap::new();
        let (mut output, mut weight, mut last_end) = (Vec::new(), 0, None);
        for _ in 0..count {
            if writer.bytes >= SEGMENT_BYTES {
                break;
            }
            let Some(mut retired) = jobs.retire().filter(|retired| retired.id.is_listed()) else {
                continue;
            };
            let (id, job_output) = (retired.id, stored_outputs.take_if_short(retired.id));
            ids.push(id);
            failed.extend((retired.job.state() != JobState::Completed).then_some(id));
            *submitters.entry(retired.user.uid).or_default() +=
                u32::from(retired.spec.counts_in_wait_all());
            if let Some(summary) = retired.array.take() {
                arrays.push(summary.id);
                self.arrays.insert(summary.id, Arc::new(summary));
            }
            if let Some(job_output) = &job_output {
                output.extend(job_output.blobs().flat_map(|hash| hash.0));
                weight += job_output.weight();
                job_output.add_charge_to(&mut charges);
            }
            let last_event = retired.job.events.last();
            last_end = last_event.map(|&(time, _)| (time, retired.ended));
            writer.push(retired, job_output);
        }
        let Some(last_end) = last_end else { return };
        let mut keep = |blob: Blob| {
            let hash = blob.hash();
            blobs.push(blob);
            hash
        };
        let previous_max = self.segments.back().map_or(0, |previous| previous.max_id);
        let segment = HistorySegment {
            max_id: ids.iter().map(|id| id.0).fold(previous_max, u64::max),
            ids: ids.into_iter().collect(),
            failed: failed.into_iter().collect(),
            submitters: submitters.into_iter().collect(),
            last_end,
            records: keep(Blob::new(cbor::encode(&writer.records))),
            output: (!output.is_empty()).then(|| (keep(Blob::new(output)), weight)),
            arrays,
            charges,
            deleted: JobIdSet::default(),
            record_bytes: (jobs.version() >= ClusterVersion::V2).then_some(writer.bytes as u64),
        };
        if let Some(bytes) = segment.record_bytes {
            *self.record_bytes.get_or_insert(0) += bytes;
        }
        self.segments.push_back(Arc::new(segment));
        self.output_bytes += weight;
        self.trim(stored_outputs);
    }

    /// Enforces [`MAX_SEGMENTS`] and [`MAX_OUTPUT_BYTES`].
    fn trim(&mut self, stored_outputs: &mut StoredOutputs) {
        if self.segments.len() > MAX_SEGMENTS {
            self.purge_oldest_segment(stored_outputs);
        }
        while self.output_bytes > MAX_OUTPUT_BYTES
            && let index = self.first_with_output.saturating_sub(self.first)
            && let Some(segment) = self.segments.get_mut(index as usize)
        {
            let segment = Arc::make_mut(segment);
            self.output_bytes -= segment.output.take().map_or(0, |(_, weight)| weight);
            stored_outputs.refund(std::mem::take(&mut segment.charges));
            self.first_with_output = self.first + index + 1;
        }
    }

    /// The instance's uptime when the last job of the oldest segment ended.
    pub(crate) fn oldest_segment_time(&self) -> Option<Duration> {
        self.segments.front().map(|segment| segment.last_end.1)
    }

    /// The disk space that the records take, not counting segments from before cluster version 2.
    pub(crate) fn record_bytes(&self) -> u64 {
        self.record_bytes.unwrap_or(0)
    }

    pub(crate) fn purge_oldest_segment(&mut self, stored_outputs: &mut StoredOutputs) {
        let Some(segment) = self.segments.pop_front() else {
            return;
        };
        self.first += 1;
        let freed = segment.record_bytes.unwrap_or(0);
        self.record_bytes = self.record_bytes.map(|total| total - freed);
        stored_outputs.refund(segment.charges.clone());
        self.output_bytes -= segment.output.map_or(0, |output| output.1);
        for id in &segment.arrays {
            self.arrays.remove(id);
        }
        for id in segment.ids.iter() {
            stored_outputs.remove(id);
        }
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.segments.iter().map(|segment| segment.records)
    }

    /// The blobs that are themselves lists of output blobs.
    pub(crate) fn blob_lists(&self) -> impl Iterator<Item = Hash> {
        let outputs = self.segments.iter().filter_map(|segment| segment.output);
        outputs.map(|(list, _)| list)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn runs_of_ids_count_as_sets_do(sets in [vec((0..30_u64, 1..5_u64), 0..6), vec((0..30_u64, 1..5_u64), 0..6)]) {
            let ranges = sets.map(|set| Vec::from_iter(set.into_iter().map(|(at, length)| at..at + length)));
            let [a, b] = ranges.clone().map(JobIdSet::from_iter);
            let [x, y] = ranges.map(|ranges| BTreeSet::from_iter(ranges.into_iter().flatten()));
            prop_assert!(a.ranges().flatten().eq(x.iter().copied()));
            prop_assert!((0..40).all(|id| a.contains(JobId(id)) == x.contains(&id)));
            prop_assert_eq!(a.count_common(&b), x.intersection(&y).count() as u64);
        }
    }
}
