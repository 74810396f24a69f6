//! The totals of what jobs have held and of the machine's time, which are kept for ever.
//!
//! They are [rows](RowKey) that add up, so a row is never changed once it is in a blob: a long job that ends
//! later adds new rows for its past hours. Memory holds the latest rows, and the period of each blob.

mod keys;
mod machine;
mod query;
mod span;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use banyan_api::usage::{Hours, RowKey, UsageTable, UsageTotals};
use banyan_sched::{Charge, Stamp};
use banyan_store::{Blob, Hash};
use imbl::{OrdMap, Vector};
use serde::{Deserialize, Serialize};

use self::keys::DailyKeys;
use self::machine::MachineClock;
pub use self::machine::MachineLevels;
use crate::invariant::ensure;

/// The open rows go into a blob once they [weigh](weight_of) this much.
const SEALED_WEIGHT: usize = 384 << 10;
/// About the most bytes that a row takes in a blob, without its texts.
const ROW_WEIGHT: usize = 64;

/// A blob of rows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct SealedRows {
    /// Covers the hours of all the rows.
    hours: Hours,
    hash: Hash,
}

/// The rows that are not in a blob yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct OpenRows {
    rows: OrdMap<Arc<RowKey>, UsageTotals>,
    /// The sum of the rows' weights.
    weight: usize,
}

fn weight_of(key: &RowKey) -> usize {
    ROW_WEIGHT + key.jobs.texts().map(String::len).iter().sum::<usize>()
}

impl OpenRows {
    fn add(&mut self, key: &RowKey, totals: UsageTotals) {
        if let Some(sum) = self.rows.get_mut(key) {
            *sum += totals;
        } else {
            self.weight += weight_of(key);
            self.rows.insert(Arc::new(key.clone()), totals);
        }
    }
}

/// All usage since cluster version 2 began. [`Self::page`] reads it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UsageArchive {
    /// Blobs are only ever appended, so a report can go on from a position in this list.
    sealed: Vector<SealedRows>,
    open: OpenRows,
    keys: DailyKeys,
    /// `None` until the first sample.
    clock: Option<MachineClock>,
}

impl UsageArchive {
    /// Whether nothing has been recorded.
    pub(crate) fn is_empty(&self) -> bool {
        self.clock.is_none() && self.sealed.is_empty() && self.open.rows.is_empty()
    }

    /// Records a charge at the instance's uptime `now`. Any new blob is added to `blobs`.
    pub fn charge(&mut self, charge: &Charge, now: Duration, blobs: &mut Vec<Blob>) {
        let jobs = self.keys.key_of(charge, now).map(|&text| text.to_owned());
        span::charge_rows(charge, jobs, &mut |key, totals| self.open.add(key, totals));
        self.seal_if_full(blobs);
    }

    /// Records that the machine has had these `levels` since the last sample.
    pub fn sample(&mut self, now: Stamp, levels: MachineLevels, blobs: &mut Vec<Blob>) {
        let clock = self.clock.get_or_insert_with(|| MachineClock::new(now));
        clock.advance(now, levels, &mut |key, totals| self.open.add(key, totals));
        self.seal_if_full(blobs);
    }

    /// The uptime that has passed since the last sample, if there was one.
    pub(crate) fn time_since_sample(&self, now: Duration) -> Option<Duration> {
        Some(now.saturating_sub(self.clock.as_ref()?.sampled_at()))
    }

    fn seal_if_full(&mut self, blobs: &mut Vec<Blob>) {
        if self.open.weight >= SEALED_WEIGHT {
            blobs.push(self.seal());
        }
    }

    fn seal(&mut self) -> Blob {
        let (mut table, mut first, mut end) = (UsageTable::default(), u32::MAX, 0);
        for (key, totals) in &std::mem::take(&mut self.open).rows {
            (first, end) = (first.min(key.hours.first), end.max(key.hours.end));
            table.add(key.as_ref().map(String::as_str), *totals);
        }
        let blob = Blob::new(table.encode());
        self.sealed.push_back(SealedRows {
            hours: Hours { first, end },
            hash: blob.hash(),
        });
        blob
    }

    /// The blobs that must be kept.
    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.sealed.iter().map(|sealed| sealed.hash)
    }

    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let weight: usize = self.open.rows.keys().map(|key| weight_of(key)).sum();
        ensure(
            weight == self.open.weight && weight < SEALED_WEIGHT,
            "the open rows of usage have the wrong weight",
        )
    }
}
