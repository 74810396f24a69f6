//! Chooses the key of a charge. Users choose their jobs' labels and sizes, and rows are kept for ever, so each
//! user gets only a limited number of keys in a day.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::usage::{Grouping, OTHER_LABEL, UsageKey, reported_label};
use banyan_base::cbor;
use banyan_sched::{Charge, ChargePlace};
use banyan_store::Hash;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// A user's further keys in a day are [coarsened](coarsen).
pub(super) const MAX_DAILY_KEYS: usize = 128;
const DAY_SECONDS: u64 = 86_400;

/// The keys that each user has had today.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct DailyKeys {
    /// The number of the day, by the instance's uptime.
    day: u64,
    /// The hashes of the keys, by uid. Keys that are coarse anyway are left out.
    hashes: OrdMap<u32, Arc<Vec<u64>>>,
}

impl DailyKeys {
    /// The key under which `charge` is recorded at the uptime `now`.
    pub fn key_of<'a>(&mut self, charge: &'a Charge, now: Duration) -> UsageKey<&'a str> {
        if charge.place == ChargePlace::LocalPart {
            return UsageKey::default();
        }
        let day = now.as_secs() / DAY_SECONDS;
        if day != self.day {
            (self.day, self.hashes) = (day, OrdMap::new());
        }
        let mut key = exact_key(charge);
        let has_membership = charge.spec.membership().is_some();
        let is_coarse = key.size.is_power_of_two()
            && free_texts(&mut key, has_membership).all(|text| text.is_empty());
        if !is_coarse && !self.admit(&key) {
            coarsen(&mut key, has_membership);
        }
        key
    }

    /// Like [`Self::key_of`], but right only in the fields of `grouping`. Most reports show no field that
    /// [`coarsen`] changes, and so need no hash.
    pub fn reported_key_of<'a>(
        &mut self,
        charge: &'a Charge,
        now: Duration,
        grouping: Grouping,
    ) -> UsageKey<&'a str> {
        let shows_free_label =
            (grouping.account || grouping.qos) && charge.spec.membership().is_none();
        match grouping.size || grouping.wckey || shows_free_label {
            true => self.key_of(charge, now),
            false => exact_key(charge),
        }
    }

    /// Counts the key as one of its user's. Returns false if it is new, and the user has too many.
    fn admit(&mut self, key: &UsageKey<&str>) -> bool {
        let Hash(digest) = Hash::of(&cbor::encode(&(key.size, key.texts())));
        let hash = u64::from_be_bytes(std::array::from_fn(|index| digest[index]));
        match self.hashes.get(&key.uid) {
            Some(hashes) if hashes.contains(&hash) => return true,
            Some(hashes) if hashes.len() >= MAX_DAILY_KEYS => return false,
            _ => Arc::make_mut(self.hashes.entry(key.uid).or_default()).push(hash),
        }
        true
    }
}

fn exact_key(charge: &Charge) -> UsageKey<&str> {
    let labels = &charge.spec.labels;
    let [account, qos, wckey] = [&labels.account, &labels.qos, &labels.wckey]
        .map(|text| text.as_deref().map_or("", reported_label));
    UsageKey {
        uid: charge.uid,
        size: charge.job_cpus,
        user: &charge.user,
        account,
        qos,
        wckey,
        partition: &charge.partition,
    }
}

/// The labels for which the user could have given any text. Without a membership, nothing has checked the
/// account and the QOS.
fn free_texts<T>(key: &mut UsageKey<T>, has_membership: bool) -> impl Iterator<Item = &mut T> {
    let labels = [&mut key.wckey, &mut key.account, &mut key.qos];
    labels.into_iter().take(if has_membership { 1 } else { 3 })
}

/// Replaces the free texts by [`OTHER_LABEL`], and rounds the size down to a power of two.
fn coarsen(key: &mut UsageKey<&str>, has_membership: bool) {
    for text in free_texts(key, has_membership).filter(|text| !text.is_empty()) {
        *text = OTHER_LABEL;
    }
    key.size = key.size.checked_ilog2().map_or(0, |exponent| 1 << exponent);
}
