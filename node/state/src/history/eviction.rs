//! Makes room in a full history by evicting the oldest records of the users who have the most.
//!
//! A segment has the records of many users, and applying an entry must not read blobs. So the leader reads the
//! segment, and puts the records that remain into the entry.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_base::cbor;
use banyan_store::{Blob, Hash};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::size::HistorySize;
use super::{History, HistorySegment, JobIdSet, SegmentEdit};
use crate::blobs::load_blob;
use crate::output::StoredOutputs;
use crate::{BlobReadError, BlobResult, Fetch};

/// The most segments that one log entry evicts records from.
const SEGMENTS_PER_ENTRY: usize = 16;
/// An entry takes no further segment once it carries this many bytes of records. That leaves room for the
/// largest segment.
const BYTES_PER_ENTRY: usize = 64 << 10;

/// Evicts all records of some users from one segment. Part of [`Command::Evict`](crate::Command::Evict).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentEviction {
    /// The segment's number.
    number: u64,
    /// The segment's blob of records when the eviction was computed. If the segment has another by the time
    /// that the eviction is applied, the eviction is ignored.
    records: Hash,
    /// `None` if the whole segment goes.
    rewrite: Option<Rewrite>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Rewrite {
    uids: BTreeSet<u32>,
    /// The jobs of those users.
    jobs: JobIdSet,
    /// The new blob of records.
    kept: Bytes,
    /// Deletes the output of those jobs, if they have any.
    output: Option<SegmentEdit>,
}

/// The leader's progress in making room in the history. Once the history is full, it goes through the
/// segments from the oldest, and evicts the records of each user who has more than the allowance.
#[derive(Default)]
pub struct HistoryEviction {
    /// The most that each user may keep.
    allowance: HistorySize,
    /// The users who may still have more. Nobody is added during a pass, because the pass is beyond that
    /// user's oldest records. Empty between passes.
    uids: BTreeSet<u32>,
    /// Where the pass continues.
    next_segment: u64,
}

impl HistoryEviction {
    /// The evictions for the next command. Returns `None` if there is nothing to evict, or a blob is being fetched.
    /// The command must have been applied, or have been given up, before the next call.
    pub fn next_evictions(
        &mut self,
        history: &History,
        fetch: Fetch,
    ) -> Option<Vec<SegmentEviction>> {
        if self.uids.is_empty() {
            if !history.is_full() {
                return None;
            }
            (self.allowance, self.uids) = history.usage.allowance_and_users_above();
            self.next_segment = 0;
        }
        let (mut evictions, mut bytes) = (Vec::new(), 0);
        let mut freed = BTreeMap::<u32, HistorySize>::new();
        for (&number, segment) in history.segments.range(self.next_segment..) {
            if self.uids.is_empty()
                || evictions.len() == SEGMENTS_PER_ENTRY
                || bytes >= BYTES_PER_ENTRY
            {
                break;
            }
            // The next call looks at this command's segments again, as an eviction may be ignored.
            if evictions.is_empty() {
                self.next_segment = number;
            }
            let uids = self.users_to_evict(history, segment, &freed);
            if uids.is_empty() {
                continue;
            }
            for (uid, size) in segment.sizes().filter(|(uid, _)| uids.contains(uid)) {
                let sum = freed.entry(uid).or_default();
                *sum = *sum + size;
            }
            let rewrite = match history.plan_rewrite(number, segment, uids, fetch) {
                Ok(rewrite) => rewrite,
                Err(BlobReadError::Pending) if evictions.is_empty() => return None,
                Err(BlobReadError::Pending) => break,
                // No node has the records, so the other users of the segment lose nothing.
                Err(BlobReadError::Failed(_)) => None,
            };
            bytes += rewrite.as_ref().map_or(0, |rewrite| rewrite.kept.len());
            evictions.push(SegmentEviction {
                number,
                records: segment.records,
                rewrite,
            });
        }
        if evictions.is_empty() {
            self.uids.clear();
            return None;
        }
        Some(evictions)
    }

    /// The users of `segment` who are above the allowance even without what the command has `freed` so far.
    fn users_to_evict(
        &mut self,
        history: &History,
        segment: &HistorySegment,
        freed: &BTreeMap<u32, HistorySize>,
    ) -> BTreeSet<u32> {
        let mut uids = BTreeSet::from_iter(segment.uids().filter(|uid| self.uids.contains(uid)));
        uids.retain(|uid| {
            let size = history.usage.size_of(*uid);
            if !size.exceeds(self.allowance) {
                self.uids.remove(uid);
            }
            (size - freed.get(uid).copied().unwrap_or_default()).exceeds(self.allowance)
        });
        uids
    }
}

impl History {
    /// Computes the segment without the records of `uids`. Returns `None` if no record would remain.
    fn plan_rewrite(
        &self,
        number: u64,
        segment: &HistorySegment,
        uids: BTreeSet<u32>,
        fetch: Fetch,
    ) -> BlobResult<Option<Rewrite>> {
        if uids.len() == segment.submitters.len() {
            return Ok(None);
        }
        let mut encoded: Vec<Bytes> = load_blob(segment.records, fetch)?;
        let records = segment.decode(&encoded)?;
        let evicted = || (records.iter()).filter(|record| uids.contains(&record.user.uid));
        // A record can rely only on an earlier record of its own user, so the others stay as they are.
        evicted().for_each(|record| encoded[record.position].clear());
        let jobs = evicted().map(|record| record.id).collect();
        Ok(Some(Rewrite {
            output: self.plan_edit(number, &records, &jobs),
            kept: cbor::encode(&encoded),
            jobs,
            uids,
        }))
    }

    /// Applies an eviction. Unless it is ignored, returns the instance's uptime when the last job of the
    /// segment ended.
    pub(crate) fn evict(
        &mut self,
        eviction: SegmentEviction,
        stored_outputs: &mut StoredOutputs,
        blobs: &mut Vec<Blob>,
    ) -> Option<Duration> {
        let (number, segment) = (eviction.number, self.segments.get(&eviction.number)?);
        let ended = (segment.records == eviction.records).then_some(segment.last_end.1)?;
        let Some(rewrite) = eviction.rewrite else {
            let segment = self.segments.remove(&number)?;
            self.forget(&segment, stored_outputs);
            return Some(ended);
        };
        if let Some(edit) = rewrite.output.filter(|_| segment.output.is_some()) {
            if !edit.is_valid_for(segment) {
                return None;
            }
            self.delete_output(&rewrite.jobs, edit, stored_outputs, blobs);
        }
        let kept = Blob::new(rewrite.kept);
        let arrays = self.change_segment(number, |segment| {
            segment.records = kept.hash();
            segment.remove_users(&rewrite.uids, &rewrite.jobs)
        })?;
        arrays.iter().for_each(|id| _ = self.arrays.remove(id));
        rewrite.jobs.iter().for_each(|id| stored_outputs.remove(id));
        blobs.push(kept);
        Some(ended)
    }
}
