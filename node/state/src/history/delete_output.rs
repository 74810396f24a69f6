//! Deleting job output from a history segment. Applying an entry must not read blobs, so the leader reads
//! the segment, computes the change, and puts it in the entry as a [`SegmentEdit`].

use std::collections::BTreeMap;
use std::sync::Arc;

use banyan_store::{Blob, Hash};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{History, JobIdSet, JobRecord};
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
        let index = edit.number.checked_sub(self.first);
        let Some(segment) = index.and_then(|index| self.segments.get_mut(index as usize)) else {
            return;
        };
        let Some((_, weight)) = segment.output.filter(|&(list, _)| list == edit.list) else {
            return;
        };
        let (segment, left) = (Arc::make_mut(segment), weight.saturating_sub(edit.weight));
        let list = (!edit.kept.is_empty()).then(|| Blob::new(edit.kept));
        segment.output = list.as_ref().map(|list| (list.hash(), left));
        segment.deleted = segment.deleted.ranges().chain(jobs.ranges()).collect();
        for (uid, bytes) in &edit.charges {
            let charge = segment.charges.entry(*uid).or_default();
            *charge = charge.saturating_sub(*bytes);
        }
        self.output_bytes -= weight - left;
        stored_outputs.refund(edit.charges);
        blobs.extend(list);
    }
}
