//! Adds up what the jobs of each [`Holder`] hold now. The sums are not stored, as the jobs give them again.

use std::sync::Arc;
use std::time::Duration;

use banyan_base::NodeId;
use imbl::OrdMap;

use super::model::{Accounts, Consumer, Holder};
use crate::amounts::ResourceTime;
use crate::{ResourceAmounts, ResourceKind, UsageFactor};

/// What one job that has left the queue counts for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct JobLoad {
    pub consumer: Consumer,
    pub held: ResourceAmounts,
    pub usage_factor: UsageFactor,
    /// The instance's uptime when the job's tasks started, if they have and the job is not suspended.
    pub began: Option<Duration>,
    /// For a suspended job: how long it has run.
    pub ran_for: Duration,
    pub time_limit: Option<Duration>,
    /// Whether the job has outrun its time limit, and so has no time left rather than a negative time.
    pub is_overdue: bool,
    /// The holders that have a limit on their distinct nodes, if the job is on this instance's own nodes.
    pub node_holders: Vec<Holder>,
    /// The job's nodes. Empty if there are no `node_holders`.
    pub nodes: Vec<NodeId>,
}

impl JobLoad {
    /// The uptime at which the job reaches its time limit.
    pub fn due_at(&self) -> Option<Duration> {
        self.began?.checked_add(self.time_limit?)
    }

    /// The load with `is_overdue` as it is at the uptime `now`.
    pub fn at(self, now: Duration) -> Self {
        let is_overdue = self.due_at().is_some_and(|at| at <= now);
        Self { is_overdue, ..self }
    }
}

/// A [`ResourceTime`] that changes at a steady rate: `at_zero + rate × the uptime in milliseconds`. A sum of
/// these has the same form, so no job needs a visit as time passes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Accrual {
    at_zero: ResourceTime,
    rate: ResourceTime,
}

impl Accrual {
    pub fn at(&self, kind: ResourceKind, now: Duration) -> i128 {
        (self.at_zero[kind] + self.rate[kind] * now.as_millis() as i128).max(0)
    }

    fn add(&mut self, other: &Self) {
        for kind in ResourceKind::ALL {
            self.at_zero[kind] += other.at_zero[kind];
            self.rate[kind] += other.rate[kind];
        }
    }
}

/// The sums over one holder's jobs that have left the queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Load {
    pub held: ResourceAmounts,
    /// What the running jobs have used, and have not been charged for yet.
    pub uncharged: Accrual,
    /// What the jobs with time limits may still use.
    pub remaining: Accrual,
    /// How many jobs are on each node. Empty unless a limit counts the holder's distinct nodes.
    pub nodes: OrdMap<NodeId, u32>,
    /// The sum of the counts in `nodes`.
    node_uses: u64,
}

impl Load {
    pub fn distinct_nodes(&self) -> u64 {
        (self.held[ResourceKind::Nodes] + self.nodes.len() as u64).saturating_sub(self.node_uses)
    }

    fn count_nodes(&mut self, nodes: &[NodeId], sign: i32) {
        for &node in nodes {
            match self
                .nodes
                .get(&node)
                .unwrap_or(&0)
                .saturating_add_signed(sign)
            {
                0 => self.nodes.remove(&node),
                jobs => self.nodes.insert(node, jobs),
            };
            self.node_uses = self.node_uses.saturating_add_signed(sign.into());
        }
    }
}

/// The loads of all holders. A holder without jobs has no entry.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Loads {
    /// How many jobs have not ended.
    submitted: OrdMap<Holder, u64>,
    active: OrdMap<Holder, Arc<Load>>,
}

impl Loads {
    pub fn submitted(&self, holder: Holder) -> u64 {
        self.submitted.get(&holder).copied().unwrap_or(0)
    }

    pub(super) fn active(&self, holder: Holder) -> Option<&Load> {
        self.active.get(&holder).map(Arc::as_ref)
    }

    /// What the holder's running jobs have used by `now`, and have not been charged for yet.
    pub(super) fn uncharged(&self, holder: Holder, kind: ResourceKind, now: Duration) -> i128 {
        (self.active(holder)).map_or(0, |load| load.uncharged.at(kind, now))
    }

    /// Adds `jobs` to the submitted jobs of the consumers, which are those of one job in each of its
    /// partitions. A job without any counts for [`Holder::Nobody`].
    pub fn count_submitted(&mut self, accounts: &Accounts, consumers: &[Consumer], jobs: i64) {
        let holders = consumers
            .iter()
            .flat_map(|&consumer| accounts.holders(consumer));
        let mut holders = Vec::from_iter(holders);
        holders.extend(consumers.is_empty().then_some(Holder::Nobody));
        holders.sort_unstable();
        holders.dedup();
        for holder in holders {
            match self.submitted(holder).saturating_add_signed(jobs) {
                0 => self.submitted.remove(&holder),
                sum => self.submitted.insert(holder, sum),
            };
        }
    }

    pub fn add(&mut self, accounts: &Accounts, job: &JobLoad) {
        self.count(accounts, job, 1);
    }

    pub fn remove(&mut self, accounts: &Accounts, job: &JobLoad) {
        self.count(accounts, job, -1);
    }

    fn count(&mut self, accounts: &Accounts, job: &JobLoad, sign: i32) {
        let (mut uncharged, mut remaining) = (Accrual::default(), Accrual::default());
        let millis = |time: Duration| time.as_millis() as i128;
        for kind in ResourceKind::ALL {
            let rate = job.usage_factor.rate(job.held[kind]) * i128::from(sign);
            (uncharged.at_zero[kind], uncharged.rate[kind]) = match job.began {
                Some(began) => (-rate * millis(began), rate),
                None => (
                    rate * millis(
                        job.time_limit
                            .map_or(job.ran_for, |limit| limit.min(job.ran_for)),
                    ),
                    0,
                ),
            };
            if let Some(limit) = job.time_limit.filter(|_| !job.is_overdue) {
                remaining.at_zero[kind] = rate * millis(limit) - uncharged.at_zero[kind];
                remaining.rate[kind] = -uncharged.rate[kind];
            }
        }
        for holder in accounts.holders(job.consumer) {
            let load = Arc::make_mut(self.active.entry(holder).or_default());
            for kind in ResourceKind::ALL {
                let change = job.held[kind] as i64 * i64::from(sign);
                load.held[kind] = load.held[kind].saturating_add_signed(change);
            }
            load.uncharged.add(&uncharged);
            load.remaining.add(&remaining);
            if job.node_holders.contains(&holder) {
                load.count_nodes(&job.nodes, sign);
            }
            if load.held[ResourceKind::Jobs] == 0 {
                self.active.remove(&holder);
            }
        }
    }
}
