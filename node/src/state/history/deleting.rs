//! Deleting output from a volume. Applying an entry reads no blob, so the leader reads the volume
//! and puts the outcome in the entry.

use std::collections::BTreeMap;
use std::sync::Arc;

use banyan_store::{Blob, Hash};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{History, Ids, Record};
use crate::state::logs::{Log, Logs};

/// What becomes of a volume's output without that of some jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeEdit {
    number: u64,
    /// The list of its output's blobs. If it has another by now, the edit is void.
    list: Hash,
    /// The bytes of the new list.
    kept: Bytes,
    /// The weight of the deleted output, and what that counts for each user.
    weight: u64,
    charges: BTreeMap<u32, u64>,
}

impl History {
    /// Whether the volume has any output in its list.
    pub(in crate::state) fn has_output(&self, number: u64) -> bool {
        (self.volume(number)).is_some_and(|volume| volume.output.is_some())
    }

    /// For the volume that has these `records`, unless none of the `jobs` has output in it.
    pub(in crate::state) fn edit(
        &self,
        number: u64,
        records: &[Record],
        jobs: &Ids,
    ) -> Option<VolumeEdit> {
        let (list, _) = self.volume(number)?.output?;
        let (mut kept, mut weight, mut charges) = (Vec::new(), 0, BTreeMap::new());
        for Record { id, log, .. } in records {
            if !jobs.contains(*id) {
                kept.extend(log.iter().flat_map(Log::blobs).flat_map(|hash| hash.0));
            } else if let Some(log) = log {
                weight += log.weight();
                if let Some((uid, bytes)) = log.charge() {
                    *charges.entry(uid).or_default() += bytes;
                }
            }
        }
        (weight > 0).then(|| VolumeEdit {
            number,
            list,
            kept: kept.into(),
            weight,
            charges,
        })
    }

    pub(in crate::state) fn delete_output(
        &mut self,
        jobs: &Ids,
        edit: VolumeEdit,
        logs: &mut Logs,
        blobs: &mut Vec<Blob>,
    ) {
        let at = edit.number.checked_sub(self.first);
        let Some(volume) = at.and_then(|at| self.volumes.get_mut(at as usize)) else {
            return;
        };
        let Some((_, weight)) = volume.output.filter(|&(list, _)| list == edit.list) else {
            return;
        };
        let (volume, left) = (Arc::make_mut(volume), weight.saturating_sub(edit.weight));
        let list = (!edit.kept.is_empty()).then(|| Blob::new(edit.kept));
        volume.output = list.as_ref().map(|list| (list.hash(), left));
        volume.deleted = volume.deleted.ranges().chain(jobs.ranges()).collect();
        for (uid, bytes) in &edit.charges {
            let charge = volume.charges.entry(*uid).or_default();
            *charge = charge.saturating_sub(*bytes);
        }
        self.output_bytes -= weight - left;
        logs.refund(edit.charges);
        blobs.extend(list);
    }
}
