//! [`HistorySegment`], which is all that memory holds of up to 256 ended jobs.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_api::message::Error;
use banyan_sched::{JobId, Timestamp, is_default};
use banyan_store::{Hash, Lookup};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::record::decode_records;
use super::size::HistorySize;
use super::{JobIdSet, JobRecord, PackedIds};
use crate::blobs::{BlobResult, Fetch, load_blob};

/// What any segment takes. On disk, that is the placeholders of its evicted records.
const SEGMENT_OVERHEAD: HistorySize = HistorySize {
    disk: 260,
    memory: 448,
};
/// The memory of one entry each of `submitters` and `submitter_bytes`.
const SUBMITTER_MEMORY: u64 = 12;
/// The memory of one entry of `charges`.
const CHARGE_MEMORY: u64 = 8;

/// The in-memory summary of some jobs that ended one after another. [`Self::read`] loads their records.
///
/// Nearly every job may have another user, so whatever is kept for each user must be a few bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HistorySegment {
    /// The ids of the jobs.
    pub ids: PackedIds,
    /// The ids of the jobs that did not complete.
    pub failed: PackedIds,
    /// Each uid that has jobs here, in ascending order, with how many of them are background jobs.
    pub(super) submitters: Vec<(u32, u32)>,
    /// For each of the `submitters`, the size of that user's records. Empty before cluster version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) submitter_bytes: Vec<u32>,
    /// No job was submitted before this time. It is 0 before cluster version 2.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) first_submit: Timestamp,
    /// When the last job ended, as wall time and as the instance's uptime.
    pub last_end: (Timestamp, Duration),
    /// The blob that holds the records.
    pub(super) records: Hash,
    /// The blob that lists the jobs' output blobs, and the total weight of that output (its bytes plus an
    /// overhead for each chunk). `None` if the jobs had no output, or it has been dropped.
    pub(crate) output: Option<(Hash, u64)>,
    /// The bytes of that output that count toward each user's quota, as `(uid, bytes)`.
    #[serde(
        rename = "output_charges",
        default,
        skip_serializing_if = "Vec::is_empty"
    )]
    pub(super) charges: Vec<(u32, u32)>,
    /// The jobs whose output a user has deleted. Their records still name the blobs.
    #[serde(default, skip_serializing_if = "PackedIds::is_empty")]
    pub(super) deleted: PackedIds,
    /// Whether the jobs are older than the setting `output_retention`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_old: bool,
    /// The arrays that became fully archived when this segment was made.
    pub(super) arrays: Vec<JobId>,
    /// For each of the `arrays`, its owner's uid and the memory of its summary. Empty before cluster version 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) array_owners: Vec<(u32, u32)>,
    /// The highest job id in this segment or any earlier one. It never falls, which allows a binary search.
    #[serde(rename = "ceiling")]
    pub(super) max_id: u64,
}

impl HistorySegment {
    /// Starts to fetch the blob of the segment's records, unless it is here already.
    pub(crate) fn prefetch(&self, fetch: Fetch) -> Lookup<Bytes> {
        fetch(self.records)
    }

    /// Loads the records, in the order in which the jobs ended.
    pub fn read(&self, fetch: Fetch) -> BlobResult<Vec<JobRecord>> {
        self.decode(&load_blob::<Vec<Bytes>>(self.records, fetch)?)
    }

    pub(super) fn decode(&self, encoded: &[Bytes]) -> BlobResult<Vec<JobRecord>> {
        let mut records = decode_records(encoded).ok_or_else(|| Error::gone(self.records))?;
        for JobRecord { id, output, .. } in &mut records {
            match output {
                Some(job_output) if self.deleted.contains(*id) => job_output.delete(),
                Some(job_output) if self.output.is_none() && job_output.quota_bytes() > 0 => {
                    job_output.expire()
                }
                _ => {}
            }
        }
        Ok(records)
    }

    /// How many jobs here count for a wait for all jobs of `uid`. Old jobs do not, or one failure would
    /// decide the result of that wait for as long as its record is kept.
    pub fn awaited_jobs_of(&self, uid: u32) -> u64 {
        let index = self.submitter_index(uid).filter(|_| !self.is_old);
        index.map_or(0, |index| self.submitters[index].1.into())
    }

    pub(crate) fn has_jobs_of(&self, uid: u32) -> bool {
        self.submitter_index(uid).is_some()
    }

    /// Whether any job may belong to the users for whom [`History::uids_of`](super::History::uids_of) has
    /// returned `uids`. That method does not know the users of a segment from before cluster version 2.
    pub(crate) fn may_have_jobs_of(&self, uids: &BTreeSet<u32>) -> bool {
        self.submitter_bytes.is_empty()
            || match uids.len() < self.submitters.len() {
                true => uids.iter().any(|&uid| self.has_jobs_of(uid)),
                false => self.uids().any(|uid| uids.contains(&uid)),
            }
    }

    pub(super) fn uids(&self) -> impl Iterator<Item = u32> {
        self.submitters.iter().map(|&(uid, _)| uid)
    }

    fn submitter_index(&self, uid: u32) -> Option<usize> {
        (self.submitters.binary_search_by_key(&uid, |entry| entry.0)).ok()
    }

    /// What the segment takes, in parts that each count against one uid. What the users share is divided by
    /// the size of their records. A segment from before cluster version 2 counts against nobody.
    pub(super) fn sizes(&self) -> impl Iterator<Item = (u32, HistorySize)> {
        let bytes = || self.submitter_bytes.iter().map(|&bytes| u64::from(bytes));
        let id_sets = [&self.ids, &self.failed, &self.deleted];
        let shared_memory = SEGMENT_OVERHEAD.memory
            + id_sets.map(PackedIds::memory).iter().sum::<u64>()
            + self.charges.len() as u64 * CHARGE_MEMORY;
        let total = bytes().sum::<u64>().max(1);
        let records = bytes().map(move |bytes| HistorySize {
            disk: bytes + (SEGMENT_OVERHEAD.disk * bytes).div_ceil(total),
            memory: SUBMITTER_MEMORY + (shared_memory * bytes).div_ceil(total),
        });
        let arrays = (self.array_owners.iter()).map(|&(uid, memory)| {
            let memory = memory.into();
            (uid, HistorySize { disk: 0, memory })
        });
        self.uids().zip(records).chain(arrays)
    }

    /// Takes the users `uids`, whose jobs here are `jobs`, out of the summary, and returns their arrays.
    pub(super) fn remove_users(&mut self, uids: &BTreeSet<u32>, jobs: &JobIdSet) -> Vec<JobId> {
        for ids in [&mut self.ids, &mut self.failed, &mut self.deleted] {
            ids.remove_all(jobs);
        }
        let submitters = self.submitters.iter().zip(&self.submitter_bytes);
        let kept = submitters.filter(|((uid, _), _)| !uids.contains(uid));
        (self.submitters, self.submitter_bytes) = kept.map(|(&user, &bytes)| (user, bytes)).unzip();
        self.submitters.shrink_to_fit();
        self.submitter_bytes.shrink_to_fit();
        self.charges.retain(|(uid, _)| !uids.contains(uid));
        self.charges.shrink_to_fit();
        let arrays = self.arrays.iter().copied().zip(self.array_owners.clone());
        let (removed, kept): (Vec<_>, Vec<_>) =
            arrays.partition(|(_, (uid, _))| uids.contains(uid));
        (self.arrays, self.array_owners) = kept.into_iter().unzip();
        removed.into_iter().map(|(id, _)| id).collect()
    }

    pub(super) fn charges(&self) -> impl Iterator<Item = (u32, u64)> {
        self.charges.iter().map(|&(uid, bytes)| (uid, bytes.into()))
    }
}
