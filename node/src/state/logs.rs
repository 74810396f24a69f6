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
const ENVELOPE_BYTES: usize = 64;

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
    /// About the memory that it takes, which for short lines is mostly not their bytes.
    fn weight(&self) -> u64 {
        self.kept + ((self.head.len() + self.tail.len()) * ENVELOPE_BYTES) as u64
    }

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
        self.total_bytes -= log.weight();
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
        self.total_bytes += log.weight();
        self.holders.insert(attempt.job);
        while self.total_bytes > MAX_TOTAL_BYTES
            && let Some(oldest) = self
                .holders
                .remove_min()
                .and_then(|job| self.by_job.get_mut(&job))
        {
            self.total_bytes -= oldest.weight();
            (oldest.head, oldest.tail, oldest.kept) = Default::default();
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
        self.total_bytes -= self.by_job.remove(&job).map_or(0, |log| log.weight());
    }
}

#[cfg(test)]
mod tests {
    use banyan_api::stream::Channel;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_head_and_the_tail_are_kept_and_the_rest_is_counted(
            pieces in vec(vec(any::<u8>(), 1..20), 0..12),
            limit in 0..100_usize,
            from in 0..50_usize,
        ) {
            let (mut logs, attempt) = (
                Logs::default(),
                AttemptId {
                    job: JobId(1),
                    number: 1,
                },
            );
            let mut offset = 0;
            for piece in &pieces {
                let chunk = Chunk {
                    task: 0,
                    channel: Channel::Stdout,
                    bytes: piece.clone().into(),
                };
                for _repeat in 0..2 {
                    logs.append(
                        attempt,
                        NodeId(0),
                        offset,
                        vec![chunk.clone()],
                        limit as u64,
                    );
                }
                offset += piece.len() as u64;
            }
            let (mut read, mut next, mut more) = (Vec::new(), from as u64, true);
            while more {
                let page = logs.read(attempt.job, next);
                read.extend((0..page.dropped).map(|_| None));
                read.extend(
                    page.chunks
                        .into_iter()
                        .flat_map(|chunk| chunk.bytes)
                        .map(Some),
                );
                (next, more) = (page.next, page.more);
            }
            let all = pieces.concat();
            let dropped = limit / 2..limit / 2 + all.len().saturating_sub(limit);
            let expected = all
                .iter()
                .enumerate()
                .map(|(position, &byte)| (!dropped.contains(&position)).then_some(byte));
            prop_assert_eq!(read, Vec::from_iter(expected.skip(from)));
            prop_assert_eq!(
                logs.by_job.values().map(|log| log.kept).sum::<u64>(),
                all.len().min(limit) as u64
            );
            logs.remove(attempt.job);
            prop_assert_eq!(logs.total_bytes, 0);
        }
    }
}
