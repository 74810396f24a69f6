//! The stored output of background jobs. It is kept in blobs, except for the latest chunks of a running job.
//!
//! Limits and quotas count the *weight* of output: its bytes plus `CHUNK_OVERHEAD_BYTES` for each chunk.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::ops::Range;

use banyan_api::stream::Chunk;
use banyan_api::view::OutputPage;
use banyan_base::{NodeId, cbor};
use banyan_sched::JobId;
use banyan_store::{Blob, Hash, Lookup};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use crate::blobs::Fetch;
use crate::drop_reason::DropReason;
use crate::invariant::ensure;
use crate::vectors::{iter_from, partition_point};

/// When all segments in `StoredOutputs` together weigh more than this, the output of the oldest jobs is
/// dropped. The history has its own limit.
const MAX_TOTAL_BYTES: u64 = 4 << 30;
/// A job's latest chunks are *open*: they are held in memory. Once they weigh this much, they are *sealed*:
/// moved into a blob.
const SEGMENT_BYTES: u64 = 16 << 10;
/// A page takes no further segment once it weighs this much.
const PAGE_BYTES: u64 = 256 << 10;
/// Output with more segments than this is too long to move into a job's history record. `MAX_TOTAL_BYTES`
/// bounds the number of such jobs.
const MAX_SHORT_SEGMENTS: usize = 32;
/// What a chunk weighs in addition to its bytes. For short lines this is most of the weight.
const CHUNK_OVERHEAD_BYTES: u64 = 48;

/// Consecutive chunks in one blob. It is unrelated to a segment of the history.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct OutputSegment {
    /// The segment covers the offsets `start..end` of all that the job wrote.
    start: u64,
    end: u64,
    weight: u64,
    hash: Hash,
}

/// The stored output of all attempts of one job. Offsets count every byte that the job wrote, stored or not.
///
/// Bytes below `end` can be missing in two ways:
/// - The range `head_end..tail_start` was dropped to keep within `output_limit`.
/// - Bytes below `open_start` that are in no segment were dropped for a [`DropReason`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobOutput {
    segments: Vector<OutputSegment>,
    /// The chunks after the last segment, which begin at `open_start`.
    open: Vector<Chunk>,
    open_start: u64,
    head_end: u64,
    tail_start: u64,
    end: u64,
    /// The total weight of the segments.
    weight: u64,
    /// For the running attempt: the offset up to which each node's stream has been stored or skipped.
    offsets: OrdMap<NodeId, u64>,
    /// The uid whose quota the output counts toward. `None` for output from before cluster version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<u32>,
    /// The reason for the latest drop. After several drops of one kind, this keeps the time and amounts of
    /// the first.
    #[serde(rename = "cut", default, skip_serializing_if = "Option::is_none")]
    drop_reason: Option<DropReason>,
}

impl JobOutput {
    /// Appends a chunk. Beyond `limit` bytes, only the first and the last `limit / 2` bytes are kept.
    fn push(&mut self, chunk: Chunk, limit: u64, blobs: &mut Vec<Blob>) {
        let has_gap = self.head_end < self.tail_start;
        self.end += chunk.bytes.len() as u64;
        self.open.push_back(chunk);
        if !has_gap {
            self.head_end = self.end.min(limit / 2);
        }
        let tail_start = self.end.saturating_sub(limit - limit / 2);
        self.tail_start = tail_start.max(self.tail_start).max(self.head_end);
        if self.open_weight() >= SEGMENT_BYTES {
            self.seal(blobs);
        }
        let first = partition_point(&self.segments, |segment| segment.start < self.head_end);
        while (self.segments.get(first)).is_some_and(|segment| segment.end <= self.tail_start) {
            self.weight -= self.segments.remove(first).weight;
        }
    }

    /// Advances the offsets past `bytes` that are not stored.
    fn skip(&mut self, bytes: u64, drop_reason: DropReason, blobs: &mut Vec<Blob>) {
        self.seal(blobs);
        self.end += bytes;
        self.open_start = self.end;
        let is_same = |known: &DropReason| discriminant(known) == discriminant(&drop_reason);
        self.drop_reason = self.drop_reason.filter(is_same).or(Some(drop_reason));
    }

    fn open_weight(&self) -> u64 {
        self.end - self.open_start + self.open.len() as u64 * CHUNK_OVERHEAD_BYTES
    }

    /// Moves the open chunks into a new segment, whose blob is added to `blobs`.
    fn seal(&mut self, blobs: &mut Vec<Blob>) {
        if self.open.is_empty() {
            return;
        }
        let weight = self.open_weight();
        let blob = Blob::new(cbor::encode(&std::mem::take(&mut self.open)));
        self.segments.push_back(OutputSegment {
            start: std::mem::replace(&mut self.open_start, self.end),
            end: self.end,
            weight,
            hash: blob.hash(),
        });
        self.weight += weight;
        blobs.push(blob);
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// The weight of the segments and the open chunks, which is what counts toward a quota.
    pub fn quota_bytes(&self) -> u64 {
        self.weight + self.open_weight()
    }

    /// The owner's uid and the bytes charged to that user's quota, or `None` if nothing is charged.
    pub fn charge(&self) -> Option<(u32, u64)> {
        Some((self.owner?, self.quota_bytes())).filter(|&(_, size)| size > 0)
    }

    /// Adds [`Self::charge`] to `charges`, which has the bytes of each uid.
    pub fn add_charge_to(&self, charges: &mut BTreeMap<u32, u64>) {
        if let Some((uid, bytes)) = self.charge() {
            *charges.entry(uid).or_default() += bytes;
        }
    }

    pub fn drop_reason(&self) -> Option<DropReason> {
        self.drop_reason
    }

    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.segments.iter().map(|segment| segment.hash)
    }

    /// Drops all stored bytes, but keeps the offsets.
    fn drop_all(&mut self) {
        *self = Self {
            open_start: self.end,
            tail_start: self.end,
            end: self.end,
            offsets: std::mem::take(&mut self.offsets),
            owner: self.owner,
            ..Self::default()
        };
    }

    pub fn expire(&mut self) {
        self.drop_all();
        self.drop_reason = Some(DropReason::Expired);
    }

    pub fn delete(&mut self) {
        self.drop_all();
        self.drop_reason = Some(DropReason::Deleted);
    }

    /// One page of output from the offset `from`. A page first skips bytes that were dropped, and then has
    /// consecutive bytes only. So it ends at the next gap, which a later page reports.
    ///
    /// For example, a job has written 1000 bytes with an `output_limit` of 200:
    ///
    /// ```text
    /// 0        head_end = 100       tail_start = 900      end = 1000
    /// |-- kept --|------- dropped -------|------ kept ------|
    ///
    /// from = 40:   dropped = 0,    bytes 40..100,    next = 100
    /// from = 100:  dropped = 800,  bytes 900..1000,  next = 1000
    /// ```
    pub fn read(&self, from: u64, fetch: Fetch) -> Lookup<OutputPage> {
        // Keep to one side of the gap that `output_limit` has caused. A segment may reach into the gap, but
        // those bytes are not shown.
        let (start, stop) = match self.head_end < self.tail_start {
            true if from < self.head_end => (from, self.head_end),
            true => (from.max(self.tail_start), self.end),
            false => (from, self.end),
        };
        // `start` may lie in bytes that were dropped for a `DropReason`. The page then begins where stored
        // bytes resume: at the next segment, or else at the open chunks.
        let first = partition_point(&self.segments, |segment| segment.end <= start);
        let stored = (self.segments.get(first)).map_or(self.open_start, |segment| segment.start);
        let next = stored.min(stop).max(start);
        // The gap `head_end..tail_start` has no drop reason, unless all the output was dropped.
        let has_drop_reason = next > start || (next > from && self.head_end == 0);
        let drop_reason = self.drop_reason.filter(|_| has_drop_reason);
        let mut page = OutputPage {
            dropped: next - from,
            cause: drop_reason.map(|reason| reason.to_string()),
            next,
            ..OutputPage::default()
        };
        let (mut weight, mut is_pending) = (0, false);
        for segment in iter_from(&self.segments, first) {
            if segment.start >= stop || weight >= PAGE_BYTES {
                break;
            }
            weight += segment.weight;
            match fetch(segment.hash).map(|bytes| cbor::decode::<Vec<Chunk>>(&bytes)) {
                Lookup::Ready(Ok(chunks)) => extend_page(&mut page, segment.start, &chunks, stop),
                // Go on, so that all the blobs of the page are fetched at the same time.
                Lookup::Pending => is_pending = true,
                Lookup::Ready(Err(_)) | Lookup::Lost(_) => return Lookup::Lost(segment.hash),
            }
        }
        if is_pending {
            return Lookup::Pending;
        }
        extend_page(&mut page, self.open_start, &self.open, stop);
        page.more = page.next < self.end;
        Lookup::Ready(page)
    }
}

/// Appends to `page` the bytes of `chunks` from `page.next` up to `stop`. The chunks begin at `offset`.
/// Chunks that begin after `page.next` add nothing, so a page never crosses a gap.
fn extend_page<'a>(
    page: &mut OutputPage,
    mut offset: u64,
    chunks: impl IntoIterator<Item = &'a Chunk>,
    stop: u64,
) {
    for chunk in chunks {
        let end = stop.min(offset + chunk.bytes.len() as u64);
        if (offset..end).contains(&page.next) {
            let part = (page.next - offset) as usize..(end - offset) as usize;
            page.chunks.push(Chunk {
                bytes: chunk.bytes.slice(part),
                ..chunk.clone()
            });
            page.next = end;
        }
        offset += chunk.bytes.len() as u64;
    }
}

/// The stored output of all jobs, and how much of it counts toward each user's quota. When a job is archived,
/// short output moves into its history record, and long output stays here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredOutputs {
    by_job: OrdMap<JobId, JobOutput>,
    /// The jobs that have at least one segment. The job with the lowest id is the first to lose its output.
    #[serde(rename = "holders")]
    jobs_with_segments: OrdSet<JobId>,
    /// The total weight of all segments.
    total_bytes: u64,
    /// The bytes that count toward each user's quota, by uid. This includes output in the history.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    by_user: OrdMap<u32, u64>,
    #[serde(skip)]
    new_blobs: Vec<Blob>,
}

impl StoredOutputs {
    /// The offset up to which a node's stream is stored, for the job's running attempt.
    pub fn offset(&self, job: JobId, node: NodeId) -> u64 {
        let offset = self.get(job).and_then(|output| output.offsets.get(&node));
        offset.copied().unwrap_or(0)
    }

    /// The output from the byte offset `from`, up to the next gap or as much as fits in one message.
    pub fn read(&self, job: JobId, from: u64, fetch: Fetch) -> Lookup<OutputPage> {
        let empty = JobOutput::default();
        self.get(job).unwrap_or(&empty).read(from, fetch)
    }

    pub(crate) fn get(&self, job: JobId) -> Option<&JobOutput> {
        self.by_job.get(&job)
    }

    /// The jobs from `first` on that have any output here.
    pub(crate) fn jobs_from(&self, first: JobId) -> impl Iterator<Item = JobId> {
        let outputs = self.by_job.range(first..);
        outputs.filter_map(|(&job, output)| (output.quota_bytes() > 0).then_some(job))
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = u32> {
        self.by_user.keys().copied()
    }

    pub(crate) fn bytes_of(&self, uid: u32) -> u64 {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    /// The blobs that hold the output.
    pub(crate) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.by_job.values().flat_map(JobOutput::blobs)
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let (mut total_bytes, mut charges) = (0, BTreeMap::new());
        for (job, output) in &self.by_job {
            total_bytes += output.weight;
            output.add_charge_to(&mut charges);
            if output.weight > 0 && !self.jobs_with_segments.contains(job) {
                return Err(format!("the output of job {job} can never be evicted"));
            }
        }
        ensure(
            total_bytes == self.total_bytes,
            "the total weight of the stored output is wrong",
        )?;
        // A user is also charged for output in the history.
        let is_charged = |(uid, bytes)| self.bytes_of(uid) >= bytes;
        ensure(
            charges.into_iter().all(is_charged),
            "a user has more output than is charged",
        )
    }

    /// Takes the blobs that have been created since the last call.
    pub(crate) fn take_new_blobs(&mut self) -> Vec<Blob> {
        std::mem::take(&mut self.new_blobs)
    }

    /// Returns the chunks that continue the node's stream, and advances the stream's offset past them. The
    /// chunks begin at `offset`. Duplicates and chunks after a gap are dropped.
    pub(crate) fn take_next_chunks(
        &mut self,
        job: JobId,
        node: NodeId,
        mut offset: u64,
        mut chunks: Vec<Chunk>,
    ) -> Vec<Chunk> {
        let output = self.by_job.entry(job).or_default();
        let stored = output.offsets.entry(node).or_default();
        chunks.retain(|chunk| {
            let is_next = *stored == offset;
            offset += chunk.bytes.len() as u64;
            *stored = if is_next { offset } else { *stored };
            is_next
        });
        chunks
    }

    /// Advances a node's stream to the end of `range` without storing the bytes. Does nothing unless the
    /// stream's offset is within `range`.
    pub(crate) fn skip(
        &mut self,
        job: JobId,
        node: NodeId,
        range: Range<u64>,
        drop_reason: DropReason,
    ) {
        let stored = self.offset(job, node);
        if range.contains(&stored) {
            let offsets = &mut self.by_job.entry(job).or_default().offsets;
            offsets.insert(node, range.end);
            self.update(job, |output, blobs| {
                output.skip(range.end - stored, drop_reason, blobs)
            });
        }
    }

    /// Charges the job's output to this user's quota, unless the output has an owner already.
    pub(crate) fn set_owner(&mut self, job: JobId, uid: u32) {
        if self.by_job.entry(job).or_default().owner.is_none() {
            self.update(job, |output, _| output.owner = Some(uid));
        }
    }

    /// Appends chunks to a job's output, but skips each one for which `reason_to_drop` returns a reason. That
    /// function is given the owner's quota use without the chunk and with it. `limit` is the setting
    /// `output_limit`.
    pub(crate) fn extend(
        &mut self,
        job: JobId,
        chunks: &[Chunk],
        limit: u64,
        reason_to_drop: impl Fn(u64, u64) -> Option<DropReason>,
    ) {
        let output = self.by_job.entry(job).or_default();
        let (owner, size) = (output.owner, output.quota_bytes());
        let elsewhere = owner.map_or(0, |uid| self.bytes_of(uid).saturating_sub(size));
        self.update(job, |output, blobs| {
            for chunk in chunks {
                let used = elsewhere + output.quota_bytes();
                let bytes = chunk.bytes.len() as u64;
                match reason_to_drop(used, used + bytes + CHUNK_OVERHEAD_BYTES) {
                    Some(drop_reason) => output.skip(bytes, drop_reason, blobs),
                    None => output.push(chunk.clone(), limit, blobs),
                }
            }
        });
    }

    pub(crate) fn delete(&mut self, job: JobId) {
        self.update(job, |output, _| output.delete());
        self.jobs_with_segments.remove(&job);
    }

    /// Subtracts deleted output from its owners' quota use. Each charge is a uid and a number of bytes.
    pub(crate) fn refund(&mut self, charges: impl IntoIterator<Item = (u32, u64)>) {
        for (uid, bytes) in charges {
            match self.bytes_of(uid).saturating_sub(bytes) {
                0 => self.by_user.remove(&uid),
                left => self.by_user.insert(uid, left),
            };
        }
    }

    /// Seals the output at the end of an attempt. The streams of the next attempt begin at offset 0.
    pub(crate) fn close(&mut self, job: JobId) {
        self.update(job, |output, blobs| {
            output.offsets.clear();
            output.seal(blobs);
        });
    }

    /// Takes out the output of an ended job for its history record, unless it is too long for that. The
    /// output still counts toward its owner's quota.
    pub(crate) fn take_if_short(&mut self, job: JobId) -> Option<JobOutput> {
        let is_short = self.get(job)?.segments.len() <= MAX_SHORT_SEGMENTS;
        is_short.then(|| self.take(job))?
    }

    pub(crate) fn remove(&mut self, job: JobId) {
        let charge = self.take(job).and_then(|output| output.charge());
        self.refund(charge);
    }

    fn take(&mut self, job: JobId) -> Option<JobOutput> {
        self.jobs_with_segments.remove(&job);
        let output = self.by_job.remove(&job)?;
        self.total_bytes -= output.weight;
        Some(output)
    }

    /// Applies `change` to a job's output, keeps the totals in step, and enforces [`MAX_TOTAL_BYTES`].
    fn update(&mut self, job: JobId, change: impl FnOnce(&mut JobOutput, &mut Vec<Blob>)) {
        let Some(output) = self.by_job.get_mut(&job) else {
            return;
        };
        self.total_bytes -= output.weight;
        let before = output.charge();
        change(output, &mut self.new_blobs);
        self.total_bytes += output.weight;
        if output.weight > 0 {
            self.jobs_with_segments.insert(job);
        }
        if let Some((uid, bytes)) = output.charge() {
            *self.by_user.entry(uid).or_default() += bytes;
        }
        self.refund(before);
        while self.total_bytes > MAX_TOTAL_BYTES
            && let Some(job) = self.jobs_with_segments.remove_min()
            && let Some(oldest) = self.by_job.get_mut(&job)
        {
            self.total_bytes -= oldest.weight;
            let charge = oldest.charge();
            oldest.drop_all();
            self.refund(charge);
        }
    }
}
