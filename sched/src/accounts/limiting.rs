//! Finds the limits that apply to a job, and checks the job against them.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_base::NodeId;

use super::loads::{Load, Loads};
use super::model::{Accounts, Consumer, Holder};
use crate::{JobSize, Limit, Measure, Partition, ResourceKind, Scope, TimeLimit, UsageFactor};

/// What a job without a time limit needs of a limit that counts time.
pub(super) const UNLIMITED: i128 = i128::MAX / 4;

/// A limit that applies to a job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AppliedLimit {
    pub limit: Limit,
    pub value: u64,
    /// The association or the QOS that sets the limit.
    pub owner: Holder,
    /// The jobs that the limit adds up.
    pub holder: Holder,
}

/// What a job would take if it started.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    /// With its billing set.
    pub size: JobSize,
    /// Those of the job's nodes that are this instance's own. `None` until the nodes are chosen.
    pub nodes: Option<&'a [NodeId]>,
    pub time_limit: Option<Duration>,
    /// Whether the job comes from a parent, whose queue it was submitted to. A limit on submitted jobs then
    /// does not refuse it, but limits how many jobs run.
    pub is_remote: bool,
}

/// A limit that a job would exceed. The amounts are in the units of [`Measure::scale`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Breach {
    pub applied: AppliedLimit,
    pub usage_factor: UsageFactor,
    /// `None` if the job exceeds the limit by itself, whatever other jobs use.
    pub used: Option<i128>,
    pub needed: i128,
    pub time_limit: Option<Duration>,
}

/// Why the accounts keep a job from starting in a partition. [`Accounts::explain`] words it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Obstacle {
    /// The job's association is for another partition.
    OtherPartition,
    QosNotGranted,
    AccountNotAllowed,
    QosNotAllowed,
    UnknownPartitionQos,
    Limit(Breach),
}

impl Demand<'_> {
    /// The demand in a partition of a job that asks for this time limit, before its nodes are chosen.
    pub fn new(partition: &Partition, asked: TimeLimit, size: JobSize) -> Self {
        Self {
            size: partition.accounting.billing.bill(size),
            nodes: None,
            time_limit: partition.time_limit(asked),
            is_remote: false,
        }
    }

    /// How much of a limit the job takes, if it shares no node with other jobs.
    fn needs(&self, Limit(scope, measure): Limit, usage_factor: UsageFactor) -> i128 {
        let time = |kind, factor: UsageFactor, without_limit| match self.time_limit {
            Some(limit) => factor.time(self.size.total[kind], limit),
            None if factor.rate(self.size.total[kind]) == 0 => 0,
            None => without_limit,
        };
        match measure {
            Measure::Submitted => self.is_remote.into(),
            Measure::Wall => (self.time_limit).map_or(UNLIMITED, |limit| limit.as_millis() as i128),
            Measure::Held(kind) if scope == Scope::Node => self.size.per_node[kind].into(),
            Measure::Held(kind) => self.size.total[kind].into(),
            Measure::Time(kind) if scope == Scope::Job => {
                time(kind, UsageFactor::default(), UNLIMITED)
            }
            // A job without a time limit starts while anything is left of a budget, and is stopped once the
            // budget is spent.
            Measure::Time(kind) => time(kind, usage_factor, 1),
            Measure::RunningTime(kind) => time(kind, usage_factor, UNLIMITED),
        }
    }
}

impl AppliedLimit {
    fn check(
        self,
        usage_factor: UsageFactor,
        time_limit: Option<Duration>,
        used: Option<i128>,
        needed: i128,
    ) -> Result<(), Obstacle> {
        let value = i128::from(self.value) * self.limit.1.scale();
        let holds = match self.limit.0 {
            Scope::Min => needed >= value,
            _ => needed == 0 || used.unwrap_or(0) + needed <= value,
        };
        let breach = Breach {
            applied: self,
            usage_factor,
            used,
            needed,
            time_limit,
        };
        holds.then_some(()).ok_or(Obstacle::Limit(breach))
    }

    /// The longest time limit that a job of this size can have under this limit, if there is a longest.
    pub fn longest_time(&self, size: &JobSize, usage_factor: UsageFactor) -> Option<Duration> {
        let demand = Demand {
            size: *size,
            nodes: None,
            time_limit: Some(Duration::from_secs(1)),
            is_remote: false,
        };
        let counts_time = !matches!(self.limit.1, Measure::Held(_)) && !self.limit.is_budget();
        let each_second = Some(demand.needs(self.limit, usage_factor)).filter(|_| counts_time)?;
        let seconds = (i128::from(self.value) * self.limit.1.scale()).checked_div(each_second)?;
        Some(Duration::from_secs(seconds.try_into().ok()?))
    }

    /// The resource of which this limit allows a job with this time limit only so much, and that amount.
    pub fn largest_amount(
        &self,
        time_limit: Option<Duration>,
        usage_factor: UsageFactor,
    ) -> Option<(ResourceKind, u64)> {
        let (kind, each) = match self.limit {
            Limit(Scope::Min, _) | Limit(_, Measure::Submitted | Measure::Wall) => return None,
            Limit(_, Measure::Held(kind)) => (kind, 1),
            Limit(Scope::Job, Measure::Time(kind)) => {
                (kind, UsageFactor::default().time(1, time_limit?))
            }
            Limit(_, Measure::Time(kind) | Measure::RunningTime(kind)) => {
                (kind, usage_factor.time(1, time_limit?))
            }
        };
        let amount = (i128::from(self.value) * self.limit.1.scale()).checked_div(each)?;
        Some((kind, amount.try_into().ok()?))
    }
}

impl Obstacle {
    /// Whether this also stands in the way of another job of the same consumer and partition, which takes at
    /// least `demand`. The loads must not have shrunk since.
    pub fn also_stops(&self, demand: &Demand) -> bool {
        let Self::Limit(breach) = self else {
            return true;
        };
        let (applied, usage_factor) = (breach.applied, breach.usage_factor);
        let needed = demand.needs(applied.limit, usage_factor);
        applied.limit.0 != Scope::Min
            && !applied.limit.counts_distinct_nodes()
            && applied
                .check(usage_factor, demand.time_limit, breach.used, needed)
                .is_err()
    }

    /// The holder that has too many distinct nodes, if that is the obstacle.
    pub fn holder_short_of_nodes(&self) -> Option<Holder> {
        match self {
            Self::Limit(Breach { applied, .. }) if applied.limit.counts_distinct_nodes() => {
                Some(applied.holder)
            }
            _ => None,
        }
    }
}

impl Accounts {
    /// The limits that apply to a consumer. Of several of one kind, the first that is set counts: the
    /// partition's QOS, the job's QOS, the member, and then the accounts upward. The exception is that the
    /// group limits of all associations count, unless a QOS sets that group limit.
    pub(crate) fn limits(&self, consumer: Consumer) -> Vec<AppliedLimit> {
        let member = consumer.membership.association;
        let mut applied = Vec::<AppliedLimit>::new();
        for qos in self.qos_in_order(consumer) {
            for (limit, value) in self.qos(qos).limits.iter() {
                let holder = match limit.0 {
                    Scope::User => Holder::QosUser(qos, consumer.uid),
                    Scope::Account => Holder::QosAccount(qos, self.account_of(member).0),
                    _ => Holder::Qos(qos),
                };
                if applied.iter().all(|earlier| earlier.limit != limit) {
                    applied.push(AppliedLimit {
                        limit,
                        value,
                        owner: Holder::Qos(qos),
                        holder,
                    });
                }
            }
        }
        let of_qos = applied.len();
        for (id, level) in self.ancestry(member) {
            for (limit @ Limit(scope, measure), value) in level.limits.iter() {
                let (earlier, holder) = match scope {
                    Scope::Group => (&applied[..of_qos], id),
                    _ => (&applied[..], member),
                };
                let overrides = |earlier: &AppliedLimit| {
                    earlier.limit == limit
                        || (scope == Scope::User && earlier.limit == Limit(Scope::Account, measure))
                };
                if !earlier.iter().any(overrides) {
                    applied.push(AppliedLimit {
                        limit,
                        value,
                        owner: Holder::Association(id),
                        holder: Holder::Association(holder),
                    });
                }
            }
        }
        applied
    }

    /// The consumer's holders whose distinct nodes a limit counts.
    pub(crate) fn node_holders(&self, consumer: Consumer) -> Vec<Holder> {
        let limits = self.limits(consumer).into_iter();
        let counting = limits.filter(|applied| applied.limit.counts_distinct_nodes());
        counting.map(|applied| applied.holder).collect()
    }

    /// Checks that the consumer may use its QOS and the partition.
    pub(crate) fn check_access(
        &self,
        consumer: Consumer,
        partition: &Partition,
    ) -> Result<(), Obstacle> {
        let (member, qos) = (consumer.membership.association, consumer.membership.qos);
        let (rules, levels) = (&partition.accounting, self.ancestry(member));
        let only_for = (levels.clone().next()).and_then(|(_, member)| member.partition.as_ref());
        let accounts = levels.skip(1).map(|(_, account)| &*account.name);
        if only_for.is_some_and(|name| *name != partition.name) {
            Err(Obstacle::OtherPartition)
        } else if !self.grants_qos(member, qos) {
            Err(Obstacle::QosNotGranted)
        } else if !rules.accounts.admits(accounts) {
            Err(Obstacle::AccountNotAllowed)
        } else if !rules.job_qos.admits([&*self.qos(qos).name].into_iter()) {
            Err(Obstacle::QosNotAllowed)
        } else if rules.qos.is_some() && consumer.partition_qos.is_none() {
            Err(Obstacle::UnknownPartitionQos)
        } else {
            Ok(())
        }
    }

    /// Adds a component of a heterogeneous job to `sums`, and checks that the components so far may hold their
    /// resources at the same time.
    pub(crate) fn check_component(
        &self,
        consumer: Consumer,
        demand: &Demand,
        sums: &mut BTreeMap<(Holder, Holder, Limit), i128>,
    ) -> Result<(), Obstacle> {
        for applied in self.limits(consumer) {
            if let Limit(scope, Measure::Held(kind)) = applied.limit
                && !matches!(scope, Scope::Min | Scope::Node)
                && kind != ResourceKind::Jobs
            {
                let sum = sums
                    .entry((applied.owner, applied.holder, applied.limit))
                    .or_default();
                *sum += i128::from(demand.size.total[kind]);
                applied.check(UsageFactor::default(), None, None, *sum)?;
            }
        }
        Ok(())
    }

    /// Checks that the limits would let the job start if no other job had ever run. A limit of 0 running jobs
    /// is the usual way to pause an account, and so refuses nothing.
    pub(crate) fn check_alone(&self, consumer: Consumer, demand: &Demand) -> Result<(), Obstacle> {
        let factor = self.qos(consumer.membership.qos).usage_factor;
        let limits = self.limits(consumer).into_iter();
        (limits.filter(|applied| applied.limit.1 != Measure::Held(ResourceKind::Jobs)))
            .try_for_each(|applied| {
                applied.check(
                    factor,
                    demand.time_limit,
                    None,
                    demand.needs(applied.limit, factor),
                )
            })
    }
}

/// Checks jobs against the limits, given what other jobs hold.
#[derive(Clone, Copy)]
pub(crate) struct LimitChecker<'a> {
    pub accounts: &'a Accounts,
    pub loads: &'a Loads,
    /// The jobs that a planner has chosen, and that are not in `loads` yet.
    pub planned: Option<&'a Loads>,
    /// The instance's uptime.
    pub now: Duration,
}

impl<'a> LimitChecker<'a> {
    fn active(self, holder: Holder) -> impl Iterator<Item = &'a Load> {
        let all = [Some(self.loads), self.planned].into_iter().flatten();
        all.filter_map(move |loads| loads.active(holder))
    }

    /// The nodes that a holder's jobs are on, if a limit counts them.
    pub fn nodes_of(self, holder: Holder) -> impl Iterator<Item = NodeId> + 'a {
        (self.active(holder)).flat_map(|load| load.nodes.keys().copied())
    }

    /// What the holder has used, including its running jobs so far.
    pub(super) fn spent(self, holder: Holder, kind: ResourceKind) -> i128 {
        let charged = (self.accounts.spent.get(&holder)).map_or(0, |spent| spent[kind]);
        charged + self.loads.uncharged(holder, kind, self.now)
    }

    /// How much of a measure a holder uses now.
    pub(super) fn used(self, holder: Holder, measure: Measure) -> i128 {
        let loads = || self.active(holder);
        let remaining =
            |kind| -> i128 { loads().map(|load| load.remaining.at(kind, self.now)).sum() };
        match measure {
            Measure::Submitted => self.loads.submitted(holder).into(),
            Measure::Wall => 0,
            Measure::Held(ResourceKind::Nodes) => {
                let in_both = (loads().next().zip(loads().nth(1))).map_or(0, |(kept, planned)| {
                    let nodes = planned.nodes.keys();
                    nodes.filter(|node| kept.nodes.contains_key(*node)).count()
                });
                i128::from(loads().map(Load::distinct_nodes).sum::<u64>()) - in_both as i128
            }
            Measure::Held(kind) => loads().map(|load| i128::from(load.held[kind])).sum(),
            Measure::Time(kind) => self.spent(holder, kind) + remaining(kind),
            Measure::RunningTime(kind) => remaining(kind),
        }
    }

    /// Checks that a job may start, under those of its limits for which `is_checked` is true.
    pub fn check(
        self,
        consumer: Consumer,
        demand: &Demand,
        is_checked: impl Fn(Measure) -> bool,
    ) -> Result<(), Obstacle> {
        let factor = self.accounts.qos(consumer.membership.qos).usage_factor;
        for applied in self.accounts.limits(consumer) {
            let AppliedLimit { limit, holder, .. } = applied;
            if !is_checked(limit.1) {
                continue;
            }
            let mut needed = demand.needs(limit, factor);
            let used = match limit.0.is_shared() && needed > 0 {
                true if limit.1 == Measure::Submitted => {
                    self.used(holder, Measure::Held(ResourceKind::Jobs))
                }
                true => self.used(holder, limit.1),
                false => 0,
            };
            if limit.counts_distinct_nodes() {
                let is_used = |node: &&NodeId| {
                    self.active(holder)
                        .any(|load| load.nodes.contains_key(*node))
                };
                let shared = (demand.nodes).map(|nodes| nodes.iter().filter(is_used).count());
                needed -= shared.map_or(used, |nodes| nodes as i128).min(needed);
            }
            applied.check(factor, demand.time_limit, Some(used), needed)?;
        }
        Ok(())
    }

    /// Checks that the consumer may submit `jobs` more jobs.
    pub fn check_submitted(self, consumer: Consumer, jobs: u64) -> Result<(), String> {
        let limits = self.accounts.limits(consumer).into_iter();
        for applied in limits.filter(|applied| applied.limit.1 == Measure::Submitted) {
            let used = self.used(applied.holder, Measure::Submitted);
            if let Err(Obstacle::Limit(breach)) =
                applied.check(UsageFactor::default(), None, Some(used), jobs.into())
            {
                return Err(self.accounts.explain_breach(breach).1);
            }
        }
        Ok(())
    }

    /// The consumer's budgets of which nothing is left.
    pub fn spent_budgets(self, consumer: Consumer) -> Vec<(ResourceKind, AppliedLimit)> {
        let spent = self
            .accounts
            .limits(consumer)
            .into_iter()
            .filter_map(|applied| {
                let Limit(scope, measure @ Measure::Time(kind)) = applied.limit else {
                    return None;
                };
                let value = i128::from(applied.value) * measure.scale();
                (scope.is_shared() && self.spent(applied.holder, kind) >= value)
                    .then_some((kind, applied))
            });
        spent.collect()
    }
}
