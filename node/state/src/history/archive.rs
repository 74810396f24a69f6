//! Moves ended jobs from the job table into a new segment of the history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use banyan_base::cbor;
use banyan_sched::{ArraySummary, ClusterVersion, JobState, JobTable, Timestamp};
use banyan_store::Blob;

use super::record::RecordWriter;
use super::size::HistorySize;
use super::{History, HistorySegment, JobIdSet, PackedIds};
use crate::output::StoredOutputs;

/// A segment takes no further record once it has this many bytes.
const SEGMENT_BYTES: usize = 192 << 10;
/// The most segments under cluster version 1. Beyond that, the oldest are dropped.
const MAX_V1_SEGMENTS: usize = 16_384;
/// The history is full once its summaries take more memory than this.
const MAX_MEMORY: u64 = 48 << 20;
/// When the segments hold more output than this, the output of the oldest segments is dropped.
const MAX_OUTPUT_BYTES: u64 = 4 << 30;

/// Which of the job table's ended jobs go into a new segment, and how large the history may be.
pub(crate) struct ArchiveRequest {
    /// The most jobs.
    pub count: usize,
    /// Only the jobs that had ended when the instance had this uptime.
    pub ended_by: Duration,
    /// The history is full once its records take more disk space than this.
    pub max_disk_bytes: u64,
}

/// What a new segment has of one user.
#[derive(Default)]
struct Submitter {
    background_jobs: u32,
    record_bytes: u32,
}

impl History {
    /// Moves the job table's oldest ended jobs into a new segment. The new blobs are added to `blobs`.
    pub(crate) fn archive(
        &mut self,
        request: ArchiveRequest,
        jobs: &mut JobTable,
        stored_outputs: &mut StoredOutputs,
        blobs: &mut Vec<Blob>,
    ) {
        let is_v2 = jobs.version() >= ClusterVersion::V2;
        let (mut writer, mut ids, mut failed) = (RecordWriter::default(), Vec::new(), Vec::new());
        let (mut submitters, mut users) = (BTreeMap::<u32, Submitter>::new(), Vec::new());
        let (mut arrays, mut array_owners, mut charges) = (Vec::new(), Vec::new(), BTreeMap::new());
        let (mut output, mut weight) = (Vec::new(), 0);
        let (mut first_submit, mut last_end) = (None::<Timestamp>, None);
        for _ in 0..request.count {
            let oldest = jobs.ended_count_and_oldest().1;
            if writer.bytes >= SEGMENT_BYTES || oldest.is_none_or(|ended| ended > request.ended_by)
            {
                break;
            }
            let Some(mut retired) = jobs.retire().filter(|retired| retired.id.is_listed()) else {
                continue;
            };
            let (id, uid) = (retired.id, retired.user.uid);
            ids.push(id);
            failed.extend((retired.job.state() != JobState::Completed).then_some(id));
            if let Some(summary) = retired.array.take() {
                arrays.push(summary.id);
                array_owners.push((uid, estimate_memory(&summary)));
                self.arrays.insert(summary.id, Arc::new(summary));
            }
            let job_output = stored_outputs.take_if_short(id);
            if let Some(job_output) = &job_output {
                output.extend(job_output.blobs().flat_map(|hash| hash.0));
                weight += job_output.weight();
                job_output.add_charge_to(&mut charges);
            }
            // Long output stays out of the record, which only says how much there was once that is gone.
            let job_output = job_output.or_else(|| {
                let mut long = stored_outputs.get(id).filter(|_| is_v2)?.clone();
                long.expire();
                Some(long)
            });
            let events = &retired.job.events;
            let submitted = events.first().map(|&(time, _)| time);
            first_submit = first_submit.into_iter().chain(submitted).min();
            last_end = events.last().map(|&(time, _)| (time, retired.ended));
            if users.last() != Some(&retired.user) {
                users.push(retired.user.clone());
            }
            let submitter = submitters.entry(uid).or_default();
            submitter.background_jobs += u32::from(retired.spec.counts_in_wait_all());
            submitter.record_bytes += writer.push(retired, job_output) as u32;
        }
        let Some(last_end) = last_end else { return };
        let mut keep = |blob: Blob| {
            let hash = blob.hash();
            blobs.push(blob);
            hash
        };
        let previous = self.segments.get_max().map(|(_, segment)| segment);
        let previous_max = (previous.or(self.v1_segments.back())).map_or(0, |last| last.max_id);
        let narrow = |(uid, bytes): (u32, u64)| (uid, u32::try_from(bytes).unwrap_or(u32::MAX));
        let mut segment = HistorySegment {
            max_id: ids.iter().map(|id| id.0).fold(previous_max, u64::max),
            ids: JobIdSet::from_iter(ids).into(),
            failed: JobIdSet::from_iter(failed).into(),
            submitters: (submitters.iter())
                .map(|(&uid, submitter)| (uid, submitter.background_jobs))
                .collect(),
            submitter_bytes: Vec::new(),
            first_submit: Timestamp::default(),
            last_end,
            records: keep(Blob::new(cbor::encode(&writer.records))),
            output: (!output.is_empty()).then(|| (keep(Blob::new(output)), weight)),
            charges: charges.into_iter().map(narrow).collect(),
            deleted: PackedIds::default(),
            is_old: false,
            arrays,
            array_owners: Vec::new(),
        };
        self.output_bytes += weight;
        if is_v2 {
            segment.submitter_bytes = submitters.values().map(|own| own.record_bytes).collect();
            segment.first_submit = first_submit.unwrap_or_default();
            segment.array_owners = array_owners;
            self.push_segment(segment, request.max_disk_bytes);
            users.iter().for_each(|user| self.usage.add_name(user));
        } else {
            self.v1_segments.push_back(Arc::new(segment));
            if self.v1_segments.len() > MAX_V1_SEGMENTS {
                self.purge_oldest_segment(stored_outputs);
            }
        }
        self.trim_output(stored_outputs);
    }

    fn push_segment(&mut self, segment: HistorySegment, max_disk_bytes: u64) {
        let before = self.usage.total();
        self.usage.add(&segment);
        let limit = HistorySize {
            disk: max_disk_bytes,
            memory: MAX_MEMORY,
        };
        self.usage.set_limit(limit, self.usage.total() - before);
        self.segments.insert(self.next_number(), Arc::new(segment));
        self.segments_made += 1;
    }

    /// Enforces [`MAX_OUTPUT_BYTES`].
    fn trim_output(&mut self, stored_outputs: &mut StoredOutputs) {
        while self.output_bytes > MAX_OUTPUT_BYTES {
            let Some((number, _)) = self.segments_from(self.first_with_output).next() else {
                return;
            };
            self.drop_output(number, stored_outputs);
            self.first_with_output = number + 1;
        }
    }
}

/// A run of an array's indices takes 12 bytes of memory, and at least 4 when it is encoded.
fn estimate_memory(summary: &ArraySummary) -> u32 {
    128 + 3 * cbor::encoded_size(&summary.array) as u32
}
