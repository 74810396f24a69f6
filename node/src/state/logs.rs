//! The stored output of background jobs.

use std::cmp::Ordering;

use banyan_api::stream::Chunk;
use banyan_api::view::LogPage;
use banyan_sched::{AttemptId, JobId, NodeId};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

/// Voters hold all stored output in memory. Past this, that of the oldest jobs is dropped.
const MAX_TOTAL_BYTES: u64 = 512 << 20;
/// A page takes no further chunk once it has this much, counting each chunk's envelope.
const PAGE_BYTES: usize = 256 << 10;
const ENVELOPE_BYTES: usize = 40;

/// All attempts of one job. Each chunk has its offset among all that the job wrote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Log {
    head: Vector<(u64, Chunk)>,
    tail: Vector<(u64, Chunk)>,
    end: u64,
    kept: u64,
    /// How much of each node's stream the running attempt has stored.
    offsets: OrdMap<NodeId, u64>,
}

impl Log {
    /// Keeps the first half of `limit` bytes, and the last.
    fn push(&mut self, mut chunk: Chunk, limit: u64) {
        let length = chunk.bytes.len() as u64;
        let for_head = (limit / 2).saturating_sub(self.end).min(length);
        if for_head > 0 {
            self.head.push_back((
                self.end,
                Chunk {
                    bytes: chunk.bytes.split_to(for_head as usize),
                    ..chunk.clone()
                },
            ));
        }
        if for_head < length {
            self.tail.push_back((self.end + for_head, chunk));
        }
        self.end += length;
        self.kept += length;
        while self.kept > limit
            && let Some((offset, oldest)) = self.tail.front_mut()
        {
            let cut = (self.kept - limit).min(oldest.bytes.len() as u64);
            oldest.bytes = oldest.bytes.slice(cut as usize..);
            *offset += cut;
            self.kept -= cut;
            if oldest.bytes.is_empty() {
                self.tail.pop_front();
            }
        }
    }
}

/// See the module.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Logs {
    by_job: OrdMap<JobId, Log>,
    /// The jobs that have any output kept.
    holders: OrdSet<JobId>,
    total_bytes: u64,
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
    pub fn read(&self, job: JobId, from: u64) -> LogPage {
        let Some(log) = self.by_job.get(&job) else {
            return LogPage {
                next: from,
                ..LogPage::default()
            };
        };
        let mut chunks = [&log.head, &log.tail]
            .into_iter()
            .flat_map(|part| {
                let is_before =
                    |(offset, chunk): &(u64, Chunk)| offset + chunk.bytes.len() as u64 <= from;
                let first = part.binary_search_by(|item| {
                    if is_before(item) {
                        Ordering::Less
                    } else {
                        Ordering::Greater
                    }
                });
                (first.unwrap_or_else(|first| first)..part.len()).map(|index| &part[index])
            })
            .peekable();
        let start = chunks
            .peek()
            .map_or(log.end, |(offset, _)| *offset)
            .max(from);
        let (mut page, mut size) = (
            LogPage {
                dropped: start - from,
                next: start,
                ..LogPage::default()
            },
            0,
        );
        for (offset, chunk) in chunks {
            if *offset > page.next || size >= PAGE_BYTES {
                break;
            }
            let bytes = chunk.bytes.slice((page.next - offset) as usize..);
            page.next += bytes.len() as u64;
            size += bytes.len() + ENVELOPE_BYTES;
            page.chunks.push(Chunk {
                bytes,
                ..chunk.clone()
            });
        }
        page.more = page.next < log.end;
        page
    }

    /// Stores those of `chunks` that come next in the node's stream.
    pub(super) fn append(
        &mut self,
        attempt: AttemptId,
        node: NodeId,
        mut offset: u64,
        chunks: Vec<Chunk>,
        limit: u64,
    ) {
        let log = self.by_job.entry(attempt.job).or_default();
        self.total_bytes -= log.kept;
        for chunk in chunks {
            let (stored, end) = (
                log.offsets.entry(node).or_default(),
                offset + chunk.bytes.len() as u64,
            );
            if *stored == offset {
                *stored = end;
                log.push(chunk, limit);
            }
            offset = end;
        }
        self.total_bytes += log.kept;
        self.holders.insert(attempt.job);
        while self.total_bytes > MAX_TOTAL_BYTES
            && let Some(oldest) = self
                .holders
                .remove_min()
                .and_then(|job| self.by_job.get_mut(&job))
        {
            self.total_bytes -= std::mem::take(&mut oldest.kept);
            (oldest.head, oldest.tail) = Default::default();
        }
    }

    /// The job's attempt is over, and the streams of the next begin at 0.
    pub(super) fn close(&mut self, job: JobId) {
        if let Some(log) = self.by_job.get_mut(&job) {
            log.offsets.clear();
        }
    }

    pub(super) fn remove(&mut self, job: JobId) {
        self.holders.remove(&job);
        self.total_bytes -= self.by_job.remove(&job).map_or(0, |log| log.kept);
    }
}
