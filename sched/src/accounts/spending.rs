//! Keeps what associations and QOS have spent: undecayed for budgets, and decayed for fair share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::loads::Loads;
use super::model::{Accounts, Consumer, DecayedUsage, Holder};
use crate::amounts::ResourceTime;
use crate::{AssociationId, Measure, ResourceAmounts, ResourceKind, UsageFactor};

/// `2^(-elapsed / half_life)`. Every replica must get the same bits, and the system's `exp2` differs between
/// platforms. So this takes a root by a series, and raises it by squaring.
fn decay(elapsed: Duration, half_life: Duration) -> f64 {
    const SQUARINGS: u32 = 8;
    let half_lives = elapsed.div_duration_f64(half_life);
    if half_lives > 128.0 {
        return 0.0;
    }
    let exponent = -half_lives * std::f64::consts::LN_2 / f64::from(1 << SQUARINGS);
    let root = (1..=16)
        .rev()
        .fold(1.0, |sum, term| 1.0 + sum * exponent / f64::from(term));
    (0..SQUARINGS).fold(root, |power, _| power * power)
}

fn billing_seconds(time: i128) -> f64 {
    time as f64 / Measure::Time(ResourceKind::Billing).scale() as f64
}

impl Accounts {
    /// Charges the consumer's member, the accounts above it, and its QOS.
    pub(crate) fn charge(
        &mut self,
        consumer: Consumer,
        held: ResourceAmounts,
        usage_factor: UsageFactor,
        duration: Duration,
    ) {
        let has_budget =
            |holder: &Holder| matches!(holder, Holder::Association(_) | Holder::Qos(_));
        for holder in Vec::from_iter(self.holders(consumer).filter(has_budget)) {
            let spent = self.spent.entry(holder).or_default();
            for kind in ResourceKind::ALL {
                spent[kind] += usage_factor.time(held[kind], duration);
            }
        }
    }

    /// Lets `elapsed` of decay pass, and adds what each member has used since the last call. That is the
    /// growth of its undecayed total, which includes its running jobs. It is negative if a job turns out to
    /// have ended sooner than was known.
    pub(crate) fn update_usage(
        &mut self,
        loads: &Loads,
        now: Duration,
        elapsed: Duration,
        half_life: Option<Duration>,
    ) {
        let kept = half_life.map_or(1.0, |half_life| decay(elapsed, half_life));
        let updated = self.associations.iter().filter_map(|(&id, association)| {
            let old = self.usage.get(&id).copied().unwrap_or_default();
            let counted = match association.is_member {
                true => self.billing_time(id, loads, now),
                false => 0,
            };
            let seconds = (old.seconds * kept + billing_seconds(counted - old.counted)).max(0.0);
            (seconds > 0.0 || counted != 0).then_some((id, DecayedUsage { seconds, counted }))
        });
        self.usage = Arc::new(BTreeMap::from_iter(updated));
    }

    fn billing_time(&self, id: AssociationId, loads: &Loads, now: Duration) -> i128 {
        let (holder, kind) = (Holder::Association(id), ResourceKind::Billing);
        self.spent.get(&holder).map_or(0, |spent| spent[kind]) + loads.uncharged(holder, kind, now)
    }

    /// Makes the holder's use count from `now`. Its running jobs will be charged for their whole time, so it
    /// gets credit for their time so far.
    pub(super) fn reset_spending(&mut self, holder: Holder, loads: &Loads, now: Duration) {
        let credit = ResourceTime::from_fn(|kind| -loads.uncharged(holder, kind, now));
        self.spent.insert(holder, credit);
        if let Holder::Association(id) = holder {
            Arc::make_mut(&mut self.usage).remove(&id);
        }
    }

    /// Forgets what an association without jobs has spent. Its parent keeps the usage, so that an account
    /// cannot improve its fair share by removing members.
    pub(super) fn leave_usage_to_parent(&mut self, id: AssociationId, parent: AssociationId) {
        let spent = self.spent.remove(&Holder::Association(id));
        let spent = spent.filter(|_| self.associations[&id].is_member);
        let usage = Arc::make_mut(&mut self.usage);
        let own = usage.remove(&id).unwrap_or_default();
        let uncounted = spent.map_or(0, |spent| spent[ResourceKind::Billing] - own.counted);
        let seconds = own.seconds + billing_seconds(uncounted);
        if seconds > 0.0 {
            usage.entry(parent).or_default().seconds += seconds;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn usage_halves_in_each_half_life(elapsed in 0..10_000_000_u64, half_life in 100_000..10_000_000_u64) {
            let expected = (-(elapsed as f64) / half_life as f64).exp2();
            let kept = decay(Duration::from_secs(elapsed), Duration::from_secs(half_life));
            prop_assert!((kept / expected - 1.0).abs() < 1e-12);
        }
    }
}
