//! The policy: in which order jobs are considered, and whether one may start. The planners, the table and the
//! listings all ask here, so a new limit needs to be added only here.
//!
//! A job's priority is the sum of its partition's priority, a bonus for its size, and the minutes since its
//! submission, minus its `nice`. An initial priority is only a head start, so newer jobs cannot overtake a
//! job for ever.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ledger::Ledger;
use crate::{
    Gres, Job, JobDefinition, JobId, JobSpec, Partition, PriorityKey, QueueState, Resources, Rules,
    Sharing,
};

/// An initial priority higher than any that a partition, a size or a `nice` can give.
const TOP_PRIORITY: i64 = 1 << 40;

/// A job's priority at its submission, in an instance that has `cores` cores in total.
pub(crate) fn initial_priority(
    rules: &Rules,
    spec: &JobSpec,
    partition: &Partition,
    cores: u64,
) -> i64 {
    // A job that overlaps others and needs no licence takes nothing that another job could be waiting for.
    if spec.request.sharing == Sharing::Overlap && spec.request.licenses.is_empty() {
        return TOP_PRIORITY;
    }
    let job_cores = spec.request.min_cores().min(cores) as i64;
    let size_bonus = i64::from(rules.size_priority) * job_cores / cores.max(1) as i64;
    i64::from(partition.priority) + size_bonus - i64::from(spec.nice)
}

/// The place in the queue of a job that was submitted at this uptime, with this initial priority.
pub(crate) fn priority_key(spec: &JobSpec, submitted: Duration, initial: i64) -> PriorityKey {
    // A local part goes first. The whole job has already waited in the queue, and the job's other parts keep
    // resources that an earlier job may be waiting for.
    match spec.is_local_part() {
        true => PriorityKey::new(submitted, TOP_PRIORITY),
        false => PriorityKey::new(submitted, initial),
    }
}

/// Why a pending job does not start. [`StartPolicy::may_start`] finds the variants from `AdminHold` to
/// `License`. The others need a look at the nodes or a [`Forecast`](crate::Forecast).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PendingReason {
    /// The job has a hold that only an operator may release.
    AdminHold,
    /// The job has a hold that its owner may release.
    Hold,
    /// The job's dependency is not met yet.
    Dependency,
    /// The job's begin time has not come.
    BeginTime,
    /// All of the job's partitions are stopped.
    PartitionStopped,
    /// The job's array runs only this many members at a time.
    ArrayLimit(u32),
    /// The job's user may run only this many jobs at a time.
    UserLimit(u32),
    /// Too few of this licence are free.
    License(String),
    /// The job needs nodes that are down or drained.
    NodesDown,
    /// The job needs nodes that have been removed.
    NodesRemoved,
    /// Jobs of higher priority come first.
    Priority,
    /// The job is next, but the resources that it needs are not free.
    Resources,
}

/// How many jobs a pass has started or given slots, for each user and each array.
#[derive(Clone, Default)]
pub(crate) struct StartCounts {
    users: BTreeMap<u32, u32>,
    arrays: BTreeMap<JobId, u32>,
}

impl StartCounts {
    pub fn count(&mut self, definition: &JobDefinition) {
        *self.users.entry(definition.user.uid).or_default() += 1;
        if definition.throttle().is_some() {
            *self.arrays.entry(definition.id).or_default() += 1;
        }
    }
}

/// Says whether jobs may start, given the site's rules and the jobs that are active.
/// [`JobTable::policy`](crate::JobTable::policy) returns it.
#[derive(Clone, Copy)]
pub struct StartPolicy<'a> {
    pub(crate) rules: &'a Rules,
    pub(crate) ledger: &'a Ledger,
}

impl StartPolicy<'_> {
    /// Whether a pending job may start now, if nodes have room for it. The error is the first obstacle.
    pub fn may_start(self, job: &Job, definition: &JobDefinition) -> Result<(), PendingReason> {
        if let Some(deferred) = &job.deferred {
            return Err(match deferred {
                _ if deferred.is_admin_hold => PendingReason::AdminHold,
                _ if deferred.is_held => PendingReason::Hold,
                _ if deferred.dependency_id.is_some() => PendingReason::Dependency,
                _ => PendingReason::BeginTime,
            });
        }
        if self.started_partitions(definition.spec).next().is_none() {
            return Err(PendingReason::PartitionStopped);
        }
        self.check_limits(definition, &StartCounts::default())?;
        self.check_licenses(&definition.spec.request.licenses)
    }

    /// Whether the limits allow one more job of this submission to run, in addition to the active jobs and
    /// the `planned` ones. A planner needs only this check and [`Self::starts_jobs`]. It never sees a job
    /// that waits for a hold, a begin time or a dependency, and it books licences on a timeline itself, as it
    /// does nodes.
    pub(crate) fn check_limits(
        self,
        definition: &JobDefinition,
        planned: &StartCounts,
    ) -> Result<(), PendingReason> {
        let uid = definition.user.uid;
        if let Some(limit) = definition.throttle()
            && definition.submission.active + planned.arrays.get(&definition.id).unwrap_or(&0)
                >= limit
        {
            return Err(PendingReason::ArrayLimit(limit));
        }
        if let Some(limit) = self.rules.max_user_running
            && !definition.spec.is_local_part()
            && self.ledger.user(uid).active + planned.users.get(&uid).unwrap_or(&0) >= limit
        {
            return Err(PendingReason::UserLimit(limit));
        }
        Ok(())
    }

    fn check_licenses(self, licenses: &[Gres]) -> Result<(), PendingReason> {
        if licenses.is_empty() {
            return Ok(());
        }
        let needed = Resources::from_gres(licenses);
        let free = self.ledger.free_licenses(self.rules);
        let mut names = licenses.iter().map(|license| &license.name);
        match names.find(|name| free.count_of(name) < needed.count_of(name)) {
            Some(name) => Err(PendingReason::License(name.clone())),
            None => Ok(()),
        }
    }

    /// Whether jobs may start in the partition.
    pub(crate) fn starts_jobs(self, partition: &str) -> bool {
        self.ledger.partition(partition).state != QueueState::Stopped
    }

    /// The names of the job's partitions in which jobs may start.
    pub(crate) fn started_partitions(self, spec: &JobSpec) -> impl Iterator<Item = &String> {
        (spec.partitions.iter()).filter(move |name| self.starts_jobs(name))
    }
}
