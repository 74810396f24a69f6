//! Deleting job output from a history segment. Applying an entry must not read blobs, so the leader reads
//! the segment, computes the change, and puts it in the entry as a [`SegmentEdit`].

use std::collections::BTreeMap;

use banyan_store::{Blob, Hash};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{History, HistorySegment, JobIdSet, JobRecord};
use crate::output::StoredOutputs;

/// The change to a history segment that deletes the output of some of its jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SegmentEdit {
    /// The segment's number.
    number: u64,
    /// The hash of the segment's list of output blobs when the edit was computed. If the segment has another
    /// list by the time that the edit is applied, the edit is ignored.
    list: Hash,
    /// The new list: the concatenated hashes of the output blobs that remain.
    kept: Bytes,
    /// The weight of the deleted output: its bytes plus an overhead for each chunk.
    weight: u64,
    /// The bytes to refund to each user's quota, by uid.
    charges: BTreeMap<u32, u64>,
}

impl SegmentEdit {
    /// Whether `segment` still has the output that the edit was computed from.
    pub(super) fn is_valid_for(&self, segment: &HistorySegment) -> bool {
        segment.output.is_some_and(|(list, _)| list == self.list)
    }
}

impl History {
    /// Computes the edit that deletes the output of `jobs` from a segment, given the segment's `records`.
    /// Returns `None` if none of the jobs has output there.
    pub(crate) fn plan_edit(
        &self,
        number: u64,
        records: &[JobRecord],
        jobs: &JobIdSet,
    ) -> Option<SegmentEdit> {
        let (list, _) = self.segment(number)?.output?;
        let (mut kept, mut weight, mut charges) = (Vec::new(), 0, BTreeMap::new());
        for JobRecord { id, output, .. } in records {
            let Some(output) = output else { continue };
            if jobs.contains(*id) {
                weight += output.weight();
                output.add_charge_to(&mut charges);
            } else {
                kept.extend(output.blobs().flat_map(|hash| hash.0));
            }
        }
        (weight > 0).then(|| SegmentEdit {
            number,
            list,
            kept: kept.into(),
            weight,
            charges,
        })
    }

    pub(crate) fn delete_output(
        &mut self,
        jobs: &JobIdSet,
        edit: SegmentEdit,
        stored_outputs: &mut StoredOutputs,
        blobs: &mut Vec<Blob>,
    ) {
        let segment = self.segment(edit.number);
        let valid = segment.filter(|segment| edit.is_valid_for(segment));
        let Some((_, weight)) = valid.and_then(|segment| segment.output) else {
            return;
        };
        let list = (!edit.kept.is_empty()).then(|| Blob::new(edit.kept));
        let left = (list.as_ref()).map_or(0, |_| weight.saturating_sub(edit.weight));
        self.change_segment(edit.number, |segment| {
            segment.output = list.as_ref().map(|list| (list.hash(), left));
            let deleted = segment.deleted.ranges().chain(jobs.ranges());
            segment.deleted = JobIdSet::from_iter(deleted).into();
            for (uid, charge) in &mut segment.charges {
                let refund = edit.charges.get(uid).copied().unwrap_or(0);
                *charge = u64::from(*charge).saturating_sub(refund) as u32;
            }
        });
        self.output_bytes -= weight - left;
        stored_outputs.refund(edit.charges);
        blobs.extend(list);
    }
}
