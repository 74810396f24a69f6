//! Jobs that have ended. Their records lie in blobs, a volume of some hundred in each, and memory
//! holds only which ids each volume has and which of those failed.

mod deleting;
mod record;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use banyan_api::message::Error;
use banyan_overlay::frame;
use banyan_sched::{ArrayNote, ClusterVersion, JobId, JobState, JobTable, Past, Timestamp};
use banyan_store::{Blob, Hash};
use bytes::Bytes;
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

pub use self::deleting::VolumeEdit;
pub use self::record::Record;
use self::record::Writer;
use super::logs::{Log, Logs};
use super::reading::{Fetch, Stall, load};

/// A volume takes no further record once it has this many bytes.
const VOLUME_BYTES: usize = 192 << 10;
/// Past this many volumes the oldest are dropped, whatever the retention.
const MAX_VOLUMES: usize = 16_384;
/// Past this much output in volumes, that of the oldest is dropped.
const MAX_OUTPUT_BYTES: u64 = 4 << 30;

/// Ids, as ascending runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ids(Vec<(u64, u64)>);

impl FromIterator<Range<u64>> for Ids {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut runs = Vec::from_iter(ranges.into_iter().map(|ids| (ids.start, ids.end)));
        runs.sort_unstable();
        runs.dedup_by(|next, run| {
            let is_joined = next.0 <= run.1;
            run.1 = if is_joined { run.1.max(next.1) } else { run.1 };
            is_joined
        });
        runs.shrink_to_fit();
        Self(runs)
    }
}

impl Ids {
    /// The runs.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|&(start, end)| start..end)
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it has the id.
    pub fn contains(&self, JobId(id): JobId) -> bool {
        self.count_within(id..id.saturating_add(1)) > 0
    }

    /// How many ids both have.
    pub fn count_common(&self, other: &Self) -> u64 {
        self.ranges().map(|ids| other.count_within(ids)).sum()
    }

    fn count_within(&self, ids: Range<u64>) -> u64 {
        let runs = self.0[self.0.partition_point(|run| run.1 <= ids.start)..].iter();
        let runs = runs.take_while(|run| run.0 < ids.end);
        runs.map(|run| run.1.min(ids.end) - run.0.max(ids.start))
            .sum()
    }
}

/// Jobs that ended one after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    /// Its jobs.
    pub ids: Ids,
    /// Those that did not complete.
    pub failed: Ids,
    /// How many of them each uid ran in the background.
    pub submitters: Vec<(u32, u32)>,
    /// When the last ended, for people and as the instance's uptime.
    pub last_end: (Timestamp, Duration),
    records: Hash,
    /// The list of the blobs that hold their output, and what those weigh, until they are dropped.
    output: Option<(Hash, u64)>,
    /// What that output counts toward each user's quota.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    charges: BTreeMap<u32, u64>,
    /// The jobs whose output has been deleted from it.
    #[serde(default, skip_serializing_if = "Ids::is_empty")]
    deleted: Ids,
    /// The length of the blob of its records, from cluster version 2 on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record_bytes: Option<u64>,
    /// The arrays whose last members it has.
    arrays: Vec<JobId>,
    /// The highest id in it or in any before.
    ceiling: u64,
}

impl Volume {
    /// Sends for its blob, and says whether that is at hand or never will be.
    pub fn prefetch(&self, fetch: Fetch) -> bool {
        !matches!(Stall::unless_here(fetch(self.records)), Err(Stall::Coming))
    }

    /// Its jobs, in the order of their ends.
    pub fn read(&self, fetch: Fetch) -> Result<Vec<Record>, Stall> {
        let records = record::read(&load::<Vec<Bytes>>(self.records, fetch)?);
        let mut records = records.ok_or_else(|| Error::gone(self.records))?;
        for Record { id, log, .. } in &mut records {
            match log {
                Some(log) if self.deleted.contains(*id) => log.delete(),
                Some(log) if self.output.is_none() && log.size() > 0 => log.drop_all(),
                _ => {}
            }
        }
        Ok(records)
    }
}

/// See the module.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    volumes: Vector<Arc<Volume>>,
    /// The number of the first of them.
    first: u64,
    arrays: OrdMap<JobId, Arc<ArrayNote>>,
    output_bytes: u64,
    /// No volume before the one of this number has output.
    first_with_output: u64,
    /// The sum of that of the volumes, unless they have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    record_bytes: Option<u64>,
}

impl Past for History {
    fn has_completed(&self, job: JobId) -> Option<bool> {
        self.volume_of(job)
            .map(|volume| !volume.failed.contains(job))
    }

    fn ended_by(&self, job: JobId) -> Option<Timestamp> {
        self.volume_of(job).map(|volume| volume.last_end.0)
    }

    fn array(&self, id: JobId) -> Option<&ArrayNote> {
        self.arrays.get(&id).map(|note| &**note)
    }
}

impl History {
    /// The numbers of the volumes.
    pub fn numbers(&self) -> Range<u64> {
        self.first..self.first + self.volumes.len() as u64
    }

    /// The volume of that number, unless it is forgotten.
    pub fn volume(&self, number: u64) -> Option<&Volume> {
        self.volumes
            .get(number.checked_sub(self.first)? as usize)
            .map(|it| &**it)
    }

    /// The record of a job, if it is here.
    pub fn find(&self, id: JobId, fetch: Fetch) -> Result<Option<Record>, Stall> {
        let records = self.volume_of(id).map(|it| it.read(fetch)).transpose()?;
        Ok(records.into_iter().flatten().find(|record| record.id == id))
    }

    fn volume_of(&self, id: JobId) -> Option<&Volume> {
        let order =
            |volume: &Arc<Volume>| volume.ceiling.cmp(&id.0).then(std::cmp::Ordering::Greater);
        let first = self
            .volumes
            .binary_search_by(order)
            .unwrap_or_else(|first| first);
        let mut volumes = (first..self.volumes.len()).map(|at| &*self.volumes[at]);
        volumes.find(|volume| volume.ids.contains(id))
    }

    /// Moves up to `count` of the table's ended jobs into a new volume.
    pub(super) fn shelve(
        &mut self,
        count: usize,
        jobs: &mut JobTable,
        logs: &mut Logs,
        blobs: &mut Vec<Blob>,
    ) {
        let (mut writer, mut ids, mut failed) = (Writer::default(), Vec::new(), Vec::new());
        let (mut submitters, mut arrays) = (BTreeMap::new(), Vec::new());
        let mut charges = BTreeMap::new();
        let (mut output, mut weight, mut last_end) = (Vec::new(), 0, None);
        for _ in 0..count {
            if writer.bytes >= VOLUME_BYTES {
                break;
            }
            let Some(mut retired) = jobs.retire() else {
                continue;
            };
            let (id, log) = (retired.id, logs.take_if_short(retired.id));
            ids.push(id.0..id.0 + 1);
            failed.extend((retired.job.state() != JobState::Completed).then_some(id.0..id.0 + 1));
            *submitters.entry(retired.user.uid).or_default() +=
                u32::from(retired.spec.is_awaited());
            if let Some(note) = retired.array.take() {
                arrays.push(note.id);
                self.arrays.insert(note.id, Arc::new(note));
            }
            output.extend(log.iter().flat_map(Log::blobs).flat_map(|hash| hash.0));
            weight += log.as_ref().map_or(0, Log::weight);
            if let Some((uid, bytes)) = log.as_ref().and_then(Log::charge) {
                *charges.entry(uid).or_default() += bytes;
            }
            last_end = retired
                .job
                .events
                .last()
                .map(|&(time, _)| (time, retired.ended));
            writer.push(retired, log);
        }
        let Some(last_end) = last_end else { return };
        let mut keep = |blob: Blob| {
            let hash = blob.hash();
            blobs.push(blob);
            hash
        };
        let highest = ids.iter().map(|ids| ids.start);
        let volume = Volume {
            ceiling: highest
                .chain(self.volumes.back().map(|it| it.ceiling))
                .max()
                .unwrap_or(0),
            ids: ids.into_iter().collect(),
            failed: failed.into_iter().collect(),
            submitters: submitters.into_iter().collect(),
            last_end,
            records: keep(Blob::new(frame::encode(&writer.records))),
            output: (!output.is_empty()).then(|| (keep(Blob::new(output)), weight)),
            arrays,
            charges,
            deleted: Ids::default(),
            record_bytes: (jobs.version() >= ClusterVersion::V2).then_some(writer.bytes as u64),
        };
        if let Some(bytes) = volume.record_bytes {
            *self.record_bytes.get_or_insert(0) += bytes;
        }
        self.volumes.push_back(Arc::new(volume));
        self.output_bytes += weight;
        self.trim(logs);
    }

    fn trim(&mut self, logs: &mut Logs) {
        if self.volumes.len() > MAX_VOLUMES {
            self.forget_volume(logs);
        }
        while self.output_bytes > MAX_OUTPUT_BYTES
            && let at = self.first_with_output.saturating_sub(self.first)
            && let Some(volume) = self.volumes.get_mut(at as usize)
        {
            let volume = Arc::make_mut(volume);
            self.output_bytes -= volume.output.take().map_or(0, |(_, weight)| weight);
            logs.refund(std::mem::take(&mut volume.charges));
            self.first_with_output = self.first + at + 1;
        }
    }

    /// The instance's uptime when the last job of the oldest volume ended.
    pub(super) fn oldest(&self) -> Option<Duration> {
        self.volumes.front().map(|volume| volume.last_end.1)
    }

    /// What the records take on a disk, as far as that is known.
    pub(super) fn record_bytes(&self) -> u64 {
        self.record_bytes.unwrap_or(0)
    }

    pub(super) fn forget_volume(&mut self, logs: &mut Logs) {
        let Some(volume) = self.volumes.pop_front() else {
            return;
        };
        self.first += 1;
        self.record_bytes = (self.record_bytes).map(|all| all - volume.record_bytes.unwrap_or(0));
        logs.refund(volume.charges.clone());
        self.output_bytes -= volume.output.map_or(0, |it| it.1);
        volume
            .arrays
            .iter()
            .for_each(|id| _ = self.arrays.remove(id));
        volume
            .ids
            .ranges()
            .flatten()
            .for_each(|id| logs.remove(JobId(id)));
    }

    pub(super) fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.volumes.iter().map(|volume| volume.records)
    }

    pub(super) fn lists(&self) -> impl Iterator<Item = Hash> {
        self.volumes
            .iter()
            .filter_map(|volume| Some(volume.output?.0))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn runs_of_ids_count_as_sets_do(sets in [vec((0..30_u64, 1..5_u64), 0..6), vec((0..30_u64, 1..5_u64), 0..6)]) {
            let ranges = sets.map(|set| Vec::from_iter(set.into_iter().map(|(at, length)| at..at + length)));
            let [a, b] = ranges.clone().map(Ids::from_iter);
            let [x, y] = ranges.map(|ranges| BTreeSet::from_iter(ranges.into_iter().flatten()));
            prop_assert!(a.ranges().flatten().eq(x.iter().copied()));
            prop_assert!((0..40).all(|id| a.contains(JobId(id)) == x.contains(&id)));
            prop_assert_eq!(a.count_common(&b), x.intersection(&y).count() as u64);
        }
    }
}
