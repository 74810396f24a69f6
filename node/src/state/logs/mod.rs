//! The stored output of background jobs. It lies in blobs, but for the last few lines of a running job.

#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::mem::discriminant;
use std::ops::Range;

use banyan_api::stream::Chunk;
use banyan_api::view::LogPage;
use banyan_overlay::frame;
use banyan_sched::{JobId, NodeId};
use banyan_store::{Blob, Hash, Lookup};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use super::cut::Cut;
use super::reading::Fetch;

/// Past this much output here, which is without that in the history, that of the oldest jobs is dropped.
const MAX_TOTAL_BYTES: u64 = 4 << 30;
/// Chunks become a blob once they weigh this much.
const SEGMENT_BYTES: u64 = 16 << 10;
/// A page takes no further segment once it weighs this much.
const PAGE_BYTES: u64 = 256 << 10;
/// See [`Logs::take_if_short`]. The limit on the total bounds how many are longer.
const MAX_SHORT_SEGMENTS: usize = 32;
/// What a chunk weighs besides its bytes. For short lines that is most of it.
const ENVELOPE_BYTES: u64 = 48;

/// Consecutive chunks in one blob.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Segment {
    /// Its place among all that the job wrote.
    start: u64,
    end: u64,
    weight: u64,
    hash: Hash,
}

/// All attempts of one job. Of the bytes up to `end`, those from `head_end` to `tail_start` are dropped,
/// and those that are in no segment and before `open_start` were cut.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Log {
    segments: Vector<Segment>,
    /// The chunks after the last segment, which begin at `open_start`.
    open: Vector<Chunk>,
    open_start: u64,
    head_end: u64,
    tail_start: u64,
    end: u64,
    /// Of the segments.
    weight: u64,
    /// How much of each node's stream the running attempt has stored.
    offsets: OrdMap<NodeId, u64>,
    /// The user whom it counts for. Output from before cluster version 2 counts for nobody.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<u32>,
    /// The latest reason for a cut.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cut: Option<Cut>,
}

impl Log {
    /// Keeps the first half of `limit` bytes, and the last.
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
        let first = self.position(|segment| segment.start < self.head_end);
        while (self.segments.get(first)).is_some_and(|segment| segment.end <= self.tail_start) {
            self.weight -= self.segments.remove(first).weight;
        }
    }

    /// Counts bytes that are not stored.
    fn skip(&mut self, bytes: u64, cut: Cut, blobs: &mut Vec<Blob>) {
        self.seal(blobs);
        self.end += bytes;
        self.open_start = self.end;
        let is_same = |known: &Cut| discriminant(known) == discriminant(&cut);
        self.cut = self.cut.filter(is_same).or(Some(cut));
    }

    fn open_weight(&self) -> u64 {
        self.end - self.open_start + self.open.len() as u64 * ENVELOPE_BYTES
    }

    fn seal(&mut self, blobs: &mut Vec<Blob>) {
        if self.open.is_empty() {
            return;
        }
        let weight = self.open_weight();
        let blob = Blob::new(frame::encode(&std::mem::take(&mut self.open)));
        self.segments.push_back(Segment {
            start: std::mem::replace(&mut self.open_start, self.end),
            end: self.end,
            weight,
            hash: blob.hash(),
        });
        self.weight += weight;
        blobs.push(blob);
    }

    /// That of the first segment which is not `is_before`.
    fn position(&self, is_before: impl Fn(&Segment) -> bool) -> usize {
        let order = |segment: &Segment| match is_before(segment) {
            true => Ordering::Less,
            false => Ordering::Greater,
        };
        (self.segments.binary_search_by(order)).unwrap_or_else(|first| first)
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// What it counts toward a quota.
    pub fn size(&self) -> u64 {
        self.weight + self.open_weight()
    }

    /// Its owner and its size.
    pub fn charge(&self) -> Option<(u32, u64)> {
        Some((self.owner?, self.size())).filter(|&(_, size)| size > 0)
    }

    pub fn cut(&self) -> Option<Cut> {
        self.cut
    }

    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.segments.iter().map(|segment| segment.hash)
    }

    pub fn drop_all(&mut self) {
        *self = Self {
            open_start: self.end,
            tail_start: self.end,
            end: self.end,
            offsets: std::mem::take(&mut self.offsets),
            owner: self.owner,
            ..Self::default()
        };
    }

    pub fn delete(&mut self) {
        self.drop_all();
        self.cut = Some(Cut::Deleted);
    }

    pub fn read(&self, from: u64, fetch: Fetch) -> Lookup<LogPage> {
        let (start, stop) = match self.head_end < self.tail_start {
            true if from < self.head_end => (from, self.head_end),
            true => (from.max(self.tail_start), self.end),
            false => (from, self.end),
        };
        let first = self.position(|segment| segment.end <= start);
        let stored = (self.segments.get(first)).map_or(self.open_start, |segment| segment.start);
        let next = stored.min(stop).max(start);
        let is_cut = next > start || (next > from && self.head_end == 0);
        let mut page = LogPage {
            dropped: next - from,
            cause: self.cut.filter(|_| is_cut).map(|cut| cut.to_string()),
            next,
            ..LogPage::default()
        };
        let (mut weight, mut is_coming) = (0, false);
        for segment in (first..self.segments.len()).map(|index| &self.segments[index]) {
            if segment.start >= stop || weight >= PAGE_BYTES {
                break;
            }
            weight += segment.weight;
            match fetch(segment.hash).map(|bytes| frame::decode::<Vec<Chunk>>(&bytes)) {
                Lookup::Here(Ok(chunks)) => extend(&mut page, segment.start, &chunks, stop),
                Lookup::Coming => is_coming = true,
                Lookup::Here(Err(_)) | Lookup::Gone(_) => return Lookup::Gone(segment.hash),
            }
        }
        if is_coming {
            return Lookup::Coming;
        }
        extend(&mut page, self.open_start, &self.open, stop);
        page.more = page.next < self.end;
        Lookup::Here(page)
    }
}

/// Adds what comes next in `page`, and before `stop`, of the chunks that begin at `offset`.
fn extend<'a>(
    page: &mut LogPage,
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

/// See the module.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Logs {
    by_job: OrdMap<JobId, Log>,
    /// The jobs that have any segment.
    holders: OrdSet<JobId>,
    total_bytes: u64,
    /// What each user's output counts toward the quota, with that in the history.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    by_user: OrdMap<u32, u64>,
    #[serde(skip)]
    new_blobs: Vec<Blob>,
}

impl Logs {
    /// How much of a node's stream is stored, for the job's running attempt.
    pub fn offset(&self, job: JobId, node: NodeId) -> u64 {
        self.by_job
            .get(&job)
            .and_then(|log| log.offsets.get(&node))
            .copied()
            .unwrap_or(0)
    }

    /// The output from the byte `from` on, as far as suits one message and has no gap.
    pub fn read(&self, job: JobId, from: u64, fetch: Fetch) -> Lookup<LogPage> {
        let log = self.by_job.get(&job);
        log.unwrap_or(&Log::default()).read(from, fetch)
    }

    pub(super) fn get(&self, job: JobId) -> Option<&Log> {
        self.by_job.get(&job)
    }

    /// The jobs from `first` on that have any output here.
    pub(super) fn jobs_from(&self, first: JobId) -> impl Iterator<Item = JobId> {
        let logs = self.by_job.range(first..);
        logs.filter_map(|(&job, log)| (log.size() > 0).then_some(job))
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = u32> {
        self.by_user.keys().copied()
    }

    pub(super) fn bytes_of(&self, uid: u32) -> u64 {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    /// The blobs that hold the output.
    pub(super) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.by_job.values().flat_map(Log::blobs)
    }

    /// Those that have been made since the last call.
    pub(super) fn take_new_blobs(&mut self) -> Vec<Blob> {
        std::mem::take(&mut self.new_blobs)
    }

    /// Those of `chunks` that come next in the node's stream, which then counts them as stored.
    pub(super) fn take_next(
        &mut self,
        job: JobId,
        node: NodeId,
        mut offset: u64,
        mut chunks: Vec<Chunk>,
    ) -> Vec<Chunk> {
        let stored = self
            .by_job
            .entry(job)
            .or_default()
            .offsets
            .entry(node)
            .or_default();
        chunks.retain(|chunk| {
            let is_next = *stored == offset;
            offset += chunk.bytes.len() as u64;
            *stored = if is_next { offset } else { *stored };
            is_next
        });
        chunks
    }

    /// Like [`Self::take_next`] and a cut, for the bytes of a node's stream in `range`.
    pub(super) fn skip(&mut self, job: JobId, node: NodeId, range: Range<u64>, cut: Cut) {
        let stored = self.offset(job, node);
        if range.contains(&stored) {
            let offsets = &mut self.by_job.entry(job).or_default().offsets;
            offsets.insert(node, range.end);
            self.update(job, |log, blobs| log.skip(range.end - stored, cut, blobs));
        }
    }

    /// Has the job's output count for this user.
    pub(super) fn assign(&mut self, job: JobId, uid: u32) {
        if self.by_job.entry(job).or_default().owner.is_none() {
            self.update(job, |log, _| log.owner = Some(uid));
        }
    }

    pub(super) fn extend(&mut self, job: JobId, chunks: &[Chunk], limit: u64) {
        self.extend_unless(job, chunks, limit, |_, _| None);
    }

    /// Leaves out each chunk that `objection` cuts, given the owner's use without it and with it.
    pub(super) fn extend_unless(
        &mut self,
        job: JobId,
        chunks: &[Chunk],
        limit: u64,
        objection: impl Fn(u64, u64) -> Option<Cut>,
    ) {
        let log = self.by_job.entry(job).or_default();
        let (owner, size) = (log.owner, log.size());
        let elsewhere = owner.map_or(0, |uid| self.bytes_of(uid).saturating_sub(size));
        self.update(job, |log, blobs| {
            for chunk in chunks {
                let (used, bytes) = (elsewhere + log.size(), chunk.bytes.len() as u64);
                match objection(used, used + bytes + ENVELOPE_BYTES) {
                    Some(cut) => log.skip(bytes, cut, blobs),
                    None => log.push(chunk.clone(), limit, blobs),
                }
            }
        });
    }

    pub(super) fn delete(&mut self, job: JobId) {
        self.update(job, |log, _| log.delete());
        self.holders.remove(&job);
    }

    /// Takes output that is gone off its owners' quotas.
    pub(super) fn refund(&mut self, charges: impl IntoIterator<Item = (u32, u64)>) {
        for (uid, bytes) in charges {
            match self.bytes_of(uid).saturating_sub(bytes) {
                0 => self.by_user.remove(&uid),
                left => self.by_user.insert(uid, left),
            };
        }
    }

    /// The job's attempt is over, and the streams of the next begin at 0.
    pub(super) fn close(&mut self, job: JobId) {
        self.update(job, |log, blobs| {
            log.offsets.clear();
            log.seal(blobs);
        });
    }

    /// Gives up the log of a job that has ended, unless it is too long for the job's record. It
    /// still counts for its owner.
    pub(super) fn take_if_short(&mut self, job: JobId) -> Option<Log> {
        let log = self
            .by_job
            .get(&job)
            .filter(|log| log.segments.len() <= MAX_SHORT_SEGMENTS);
        log.is_some().then(|| self.take(job))?
    }

    pub(super) fn remove(&mut self, job: JobId) {
        let charge = self.take(job).and_then(|log| log.charge());
        self.refund(charge);
    }

    fn take(&mut self, job: JobId) -> Option<Log> {
        self.holders.remove(&job);
        let log = self.by_job.remove(&job)?;
        self.total_bytes -= log.weight;
        Some(log)
    }

    fn update(&mut self, job: JobId, change: impl FnOnce(&mut Log, &mut Vec<Blob>)) {
        let Some(log) = self.by_job.get_mut(&job) else {
            return;
        };
        self.total_bytes -= log.weight;
        let before = log.charge();
        change(log, &mut self.new_blobs);
        self.total_bytes += log.weight;
        self.holders.extend((log.weight > 0).then_some(job));
        if let Some((uid, bytes)) = log.charge() {
            *self.by_user.entry(uid).or_default() += bytes;
        }
        self.refund(before);
        while self.total_bytes > MAX_TOTAL_BYTES
            && let Some(oldest) = self
                .holders
                .remove_min()
                .and_then(|job| self.by_job.get_mut(&job))
        {
            self.total_bytes -= oldest.weight;
            let charge = oldest.charge();
            oldest.drop_all();
            self.refund(charge);
        }
    }
}
