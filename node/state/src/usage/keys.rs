//! Chooses the key of a charge. Users choose their jobs' labels and sizes, and rows are kept for ever, so each
//! user gets only a limited number of keys in a day.

use std::sync::Arc;
use std::time::Duration;

use banyan_api::usage::{OTHER_LABEL, UsageKey, reported_label};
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
    pub fn key_of(&mut self, charge: &Charge, now: Duration) -> UsageKey {
        if charge.place == ChargePlace::LocalPart {
            return UsageKey::default();
        }
        let day = now.as_secs() / DAY_SECONDS;
        if day != self.day {
            (self.day, self.hashes) = (day, OrdMap::new());
        }
        let labels = &charge.spec.labels;
        let label = |text: &Option<String>| text.as_deref().map_or("", reported_label).to_owned();
        let mut key = UsageKey {
            uid: charge.uid,
            size: charge.job_cpus,
            user: charge.user.clone(),
            account: label(&labels.account),
            qos: label(&labels.qos),
            wckey: label(&labels.wckey),
            partition: charge.partition.clone(),
        };
        let has_membership = charge.spec.membership().is_some();
        let is_coarse = key.size.is_power_of_two()
            && free_texts(&mut key, has_membership).all(|text| text.is_empty());
        if !is_coarse && !self.admit(&key) {
            coarsen(&mut key, has_membership);
        }
        key
    }

    /// Counts the key as one of its user's. Returns false if it is new, and the user has too many.
    fn admit(&mut self, key: &UsageKey) -> bool {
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

/// The labels for which the user could have given any text. Without a membership, nothing has checked the
/// account and the QOS.
fn free_texts(key: &mut UsageKey, has_membership: bool) -> impl Iterator<Item = &mut String> {
    let labels = [&mut key.wckey, &mut key.account, &mut key.qos];
    labels.into_iter().take(if has_membership { 1 } else { 3 })
}

/// Replaces the free texts by [`OTHER_LABEL`], and rounds the size down to a power of two.
fn coarsen(key: &mut UsageKey, has_membership: bool) {
    for text in free_texts(key, has_membership).filter(|text| !text.is_empty()) {
        *text = OTHER_LABEL.into();
    }
    key.size = key.size.checked_ilog2().map_or(0, |exponent| 1 << exponent);
}
