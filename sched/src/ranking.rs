//! The parts of a job's priority that change while it waits: its age, its user's fair share, and its QOS.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Accounts, AssociationId, JobMembership, PriorityKey, PriorityRules, QosId};

/// What each step between the tiers in use is worth in the queue: more than any priority, and in all less than
/// the boost of a job that goes first.
const POINTS_PER_TIER: f64 = (1_u64 << 33) as f64;

/// The terms of a pending job's priority, in points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PriorityFactors {
    /// For the time since the job was submitted, or requeued by a user.
    pub age: f64,
    /// For the rank of the job's user in its account.
    pub fair_share: f64,
    /// For the job's cores. Negative if the site favours small jobs.
    pub size: f64,
    /// For the job's QOS.
    pub qos: f64,
    /// For the first of the job's partitions.
    pub partition: f64,
    /// For the job's `nice`. Negative unless an operator has raised the job.
    pub nice: f64,
    /// For a job that overlaps others, or is a part of a job that spans instances.
    pub boost: f64,
}

/// What turns a job's stored [`PriorityKey`] into its place in the queue. It changes only when fair share is
/// brought up to date or a setting changes, so the queue stays sorted in between.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ranking {
    points_per_minute: f64,
    max_age: Option<Duration>,
    /// Jobs that were submitted before this uptime count as equally old.
    oldest: Duration,
    member_points: Arc<BTreeMap<AssociationId, f64>>,
    qos_points: Arc<BTreeMap<QosId, f64>>,
    /// For the partitions above the lowest tier, by a hash of the name.
    tier_points: BTreeMap<u64, f64>,
}

impl Default for Ranking {
    fn default() -> Self {
        Self {
            points_per_minute: 1.0,
            max_age: None,
            oldest: Duration::ZERO,
            member_points: Arc::default(),
            qos_points: Arc::default(),
            tier_points: BTreeMap::new(),
        }
    }
}

/// The points for a priority of `own`, when the highest is `highest`. See [`PriorityRules::qos`].
pub(crate) fn weigh(weight: Option<u32>, own: f64, highest: f64) -> f64 {
    weight.map_or(own, |weight| f64::from(weight) * own / highest.max(1.0))
}

impl Ranking {
    /// The ranking at the uptime `now`. `tiers` has each partition above tier 0, by a hash of its name.
    pub fn new(
        rules: &PriorityRules,
        tiers: &[(u64, u16)],
        accounts: &Accounts,
        now: Duration,
    ) -> Self {
        let in_use = BTreeSet::from_iter(tiers.iter().map(|&(_, tier)| tier));
        let points = |&(name, tier): &(u64, u16)| {
            (name, POINTS_PER_TIER * in_use.range(..=tier).count() as f64)
        };
        let mut ranking = Self {
            tier_points: tiers.iter().map(points).collect(),
            points_per_minute: rules.points_per_minute(),
            max_age: rules.max_age,
            oldest: rules
                .max_age
                .map_or(Duration::ZERO, |age| now.saturating_sub(age)),
            ..Self::default()
        };
        if accounts.is_enforced() {
            let members = accounts.fair_share_factors();
            let members = members.map(|(id, factor)| (id, f64::from(rules.fair_share) * factor));
            let priorities = || {
                accounts
                    .qos_priorities()
                    .map(|(id, own)| (id, f64::from(own)))
            };
            let highest = priorities().map(|(_, own)| own).fold(0.0, f64::max);
            let qos = priorities().map(|(id, own)| (id, weigh(rules.qos, own, highest)));
            ranking.member_points = Arc::new(members.collect());
            ranking.qos_points = Arc::new(qos.collect());
        }
        ranking
    }

    /// The key by which the queue sorts a job that has the key `stored`, and has waited since the uptime `since`.
    /// `partition` is a hash of the name of its first partition.
    pub fn key(
        &self,
        stored: PriorityKey,
        since: Duration,
        membership: Option<JobMembership>,
        partition: u64,
    ) -> PriorityKey {
        let minutes = |time: Duration| time.as_millis() as f64 / 60_000.0;
        // The stored key counts one point for each minute of `since`.
        let for_age = minutes(since) - self.points_per_minute * minutes(since.max(self.oldest));
        let factors = self.factors(Duration::ZERO, membership);
        let for_tier = self.tier_points.get(&partition).copied().unwrap_or(0.0);
        stored
            .raised(for_age + factors.fair_share + factors.qos)
            .raised(for_tier)
    }

    /// The factors of a job of this age. Those that never change are left at 0.
    pub fn factors(&self, age: Duration, membership: Option<JobMembership>) -> PriorityFactors {
        let minutes = age.min(self.max_age.unwrap_or(age)).as_millis() as f64 / 60_000.0;
        let member = membership.and_then(|own| self.member_points.get(&own.association));
        let qos = membership.and_then(|own| self.qos_points.get(&own.qos));
        PriorityFactors {
            age: self.points_per_minute * minutes,
            fair_share: member.copied().unwrap_or(0.0),
            qos: qos.copied().unwrap_or(0.0),
            ..PriorityFactors::default()
        }
    }
}
