//! The policy: in which order jobs are considered, and whether one may start. The planners, the table and the
//! listings all ask here, so a new limit needs to be added only here.
//!
//! A job's initial priority comes from its partition, its size and its `nice`. The ranking adds the parts that
//! change while the job waits.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_base::NodeId;

use crate::accounts::{Consumer, Demand, JobLoad, LimitChecker, Loads, Obstacle};
use crate::ledger::Ledger;
use crate::ranking::weigh;
use crate::{
    Accounts, Gres, Job, JobDefinition, JobId, JobSize, JobSpec, Measure, Partition,
    PreemptionMode, PreemptionTerms, PriorityKey, QosId, QueueState, Reservation,
    ReservationObstacle, ReservationSpec, ResourceKind, Resources, Restriction, Rules, Sharing,
    User,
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
    if goes_first(spec) {
        return TOP_PRIORITY;
    }
    let job_cores = spec.request.min_cores().min(cores) as i64;
    let size_bonus = i64::from(rules.size_priority) * job_cores / cores.max(1) as i64;
    partition_points(rules, partition) + size_bonus + nice_points(rules, spec)
}

/// A job that overlaps others and needs no licence takes nothing that another job could be waiting for.
pub(crate) fn goes_first(spec: &JobSpec) -> bool {
    spec.request.sharing == Sharing::Overlap && spec.request.licenses.is_empty()
}

pub(crate) fn partition_points(rules: &Rules, partition: &Partition) -> i64 {
    let sizes = rules
        .partitions
        .iter()
        .map(|other| other.priority.unsigned_abs());
    let highest = sizes.max().unwrap_or(0);
    weigh(
        rules.priority.partition,
        partition.priority.into(),
        highest.into(),
    ) as i64
}

pub(crate) fn nice_points(rules: &Rules, spec: &JobSpec) -> i64 {
    -i64::from(spec.nice) * i64::from(rules.priority.nice)
}

/// Whether both rules give every job the same initial priority.
pub(crate) fn weighs_alike(one: &Rules, other: &Rules) -> bool {
    let weights = |rules: &Rules| {
        let points =
            |partition: &Partition| (partition.name.clone(), partition_points(rules, partition));
        let partitions = Vec::from_iter(rules.partitions.iter().map(points));
        (rules.size_priority, rules.priority.nice, partitions)
    };
    weights(one) == weights(other)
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
/// `License`, and [`StartPolicy::restriction`] finds `Restricted`. The others need a look at the nodes or a
/// [`Forecast`](crate::Forecast).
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
    /// The job waits for space for its burst buffer.
    BufferSpace,
    /// The job's burst buffer is being staged in.
    StageIn,
    /// A reservation stands in the job's way.
    Reservation(ReservationObstacle),
    /// The job can start only together with this job of its group.
    Group(JobId),
    /// All of the job's partitions are stopped.
    PartitionStopped,
    /// The job's array runs only this many members at a time.
    ArrayLimit(u32),
    /// The job's user may run only this many jobs at a time.
    UserLimit(u32),
    /// The job was submitted before there were accounts, and its user or its labels match none of them.
    NoAccount,
    /// Too few of this licence are free.
    License(String),
    /// A rule of the job's account or QOS stands in its way, as the clause says.
    Restricted(Restriction, String),
    /// The job needs nodes that are down or drained.
    NodesDown,
    /// The job needs nodes that have been removed.
    NodesRemoved,
    /// Jobs of higher priority come first.
    Priority,
    /// The job is next, but the resources that it needs are not free.
    Resources,
}

/// All about a job that decides whom it may preempt, and who may preempt it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Standing {
    /// The index of the partition in which it runs, or would run.
    pub partition: usize,
    pub qos: Option<QosId>,
}

impl Standing {
    pub fn new(partition: usize, spec: &JobSpec) -> Self {
        let qos = spec.membership().map(|membership| membership.qos);
        Self { partition, qos }
    }
}

/// How many jobs a pass has started or given slots, for each user, array, account and QOS.
#[derive(Clone, Default)]
pub(crate) struct StartCounts {
    users: BTreeMap<u32, u32>,
    arrays: BTreeMap<JobId, u32>,
    loads: Loads,
}

/// Where a job would run, and what it would hold there.
pub(crate) struct Proposal {
    /// The partition's index.
    pub partition: usize,
    /// Without billing.
    pub size: JobSize,
    /// Empty for a job that is to be delegated.
    pub nodes: Vec<NodeId>,
}

impl StartCounts {
    /// Counts what [`StartPolicy::check_proposal`] has returned.
    pub fn count_load(&mut self, policy: StartPolicy, load: Option<&JobLoad>) {
        load.into_iter()
            .for_each(|load| self.loads.add(policy.accounts, load));
    }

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
    pub(crate) accounts: &'a Accounts,
    pub(crate) loads: &'a Loads,
    /// The instance's uptime.
    pub(crate) now: Duration,
}

impl<'a> StartPolicy<'a> {
    /// Whether a pending job may start now, if nodes have room for it. The error is the first obstacle.
    pub fn may_start(self, job: &Job, definition: &JobDefinition) -> Result<(), PendingReason> {
        if let Some(deferred) = &job.deferred {
            return Err(match deferred {
                _ if deferred.is_admin_hold => PendingReason::AdminHold,
                _ if deferred.is_held => PendingReason::Hold,
                _ if deferred.dependency_id.is_some() => PendingReason::Dependency,
                _ if deferred.begin.is_some() => PendingReason::BeginTime,
                _ => PendingReason::BufferSpace,
            });
        }
        if self.started_partitions(definition.spec).next().is_none() {
            return Err(PendingReason::PartitionStopped);
        }
        self.check_limits(definition, &StartCounts::default())?;
        self.check_licenses(&definition.spec.request.licenses)
    }

    /// Whether the limits allow one more job of this submission to run, in addition to the active jobs and
    /// the `planned` ones. A planner needs only this check, [`Self::starts_jobs`] and
    /// [`Self::check_proposal`]. It never sees a job that waits for a hold, a begin time or a dependency, and
    /// it books licences on a timeline itself, as it does nodes.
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
            && !definition.spec.is_secondary()
            && self.ledger.user(uid).active + planned.users.get(&uid).unwrap_or(&0) >= limit
        {
            return Err(PendingReason::UserLimit(limit));
        }
        let spec = definition.spec;
        match self.accounts.is_enforced() && spec.accounting.is_none() && !spec.is_local_part() {
            true => Err(PendingReason::NoAccount),
            false => Ok(()),
        }
    }

    /// What keeps the job out of all its partitions that are not stopped, whichever nodes it would get.
    pub fn restriction(self, definition: &JobDefinition) -> Option<PendingReason> {
        definition.spec.accounting.as_ref()?;
        let (mut first, planned) = (None, StartCounts::default());
        for name in self.started_partitions(definition.spec) {
            let partition = self.rules.partition_index(name)?;
            let obstacle = self.check_min_size(definition, &planned, partition).err()?;
            first.get_or_insert((obstacle, partition));
        }
        first.and_then(|(obstacle, partition)| self.explain(definition, partition, obstacle))
    }

    /// What keeps the components of a heterogeneous job from holding their least sizes at the same time, each in its
    /// first partition.
    pub fn joint_restriction(self, components: &[JobDefinition]) -> Option<PendingReason> {
        let mut planned = StartCounts::default();
        for definition in components {
            let partition = self
                .rules
                .partition_index(self.started_partitions(definition.spec).next()?)?;
            if let Err(obstacle) = self.check_min_size(definition, &planned, partition) {
                return self.explain(definition, partition, obstacle);
            }
            let least = self.min_load(definition, &planned, partition);
            planned.count_load(self, least.as_ref());
        }
        None
    }

    pub(crate) fn explain(
        self,
        definition: &JobDefinition,
        partition: usize,
        obstacle: Obstacle,
    ) -> Option<PendingReason> {
        let partition = &self.rules.partitions[partition];
        let consumer = self.consumer(definition, partition)?;
        let (restriction, text) = self.accounts.explain(obstacle, consumer, partition);
        Some(PendingReason::Restricted(restriction, text))
    }

    /// Whether [`Self::check_min_size`] passes in any of the job's partitions.
    pub(crate) fn allows_min_size(self, definition: &JobDefinition, planned: &StartCounts) -> bool {
        let names = definition.spec.partitions.iter();
        let mut partitions = names.filter_map(|name| self.rules.partition_index(name));
        definition.spec.accounting.is_none()
            || partitions.any(|index| self.check_min_size(definition, planned, index).is_ok())
    }

    /// Checks the least that the job would hold against the rules of its account and QOS, in one partition.
    pub(crate) fn check_min_size(
        self,
        definition: &JobDefinition,
        planned: &StartCounts,
        partition: usize,
    ) -> Result<(), Obstacle> {
        let Some(accounting) = &definition.spec.accounting else {
            return Ok(());
        };
        let partition = &self.rules.partitions[partition];
        self.check_size(definition, planned, partition, accounting.min_size, None)
            .map(drop)
    }

    /// The least that the job would count for in this partition, if it has an account and may start there.
    pub(crate) fn min_load(
        self,
        definition: &JobDefinition,
        planned: &StartCounts,
        partition: usize,
    ) -> Option<JobLoad> {
        let size = definition.spec.accounting.as_ref()?.min_size;
        let proposal = || Proposal {
            partition,
            size,
            nodes: Vec::new(),
        };
        self.check_proposal(definition, planned, proposal).ok()?
    }

    /// Checks what the job would hold against the rules of its account and QOS, and returns what the job
    /// would then count for. `proposal` is called only for a job that has an account.
    pub(crate) fn check_proposal(
        self,
        definition: &JobDefinition,
        planned: &StartCounts,
        proposal: impl FnOnce() -> Proposal,
    ) -> Result<Option<JobLoad>, Obstacle> {
        if definition.spec.accounting.is_none() {
            return Ok(None);
        }
        let Proposal {
            partition,
            size,
            mut nodes,
        } = proposal();
        let partition = &self.rules.partitions[partition];
        let checked = self.check_size(definition, planned, partition, size, Some(&nodes))?;
        let Some((consumer, demand)) = checked else {
            return Ok(None);
        };
        let (held, time_limit) = (demand.size.total, demand.time_limit);
        let node_holders = self.accounts.node_holders(consumer);
        nodes.retain(|_| !node_holders.is_empty());
        Ok(Some(JobLoad {
            consumer,
            held,
            usage_factor: self.accounts.usage_factor(definition.spec),
            began: None,
            ran_for: Duration::ZERO,
            time_limit,
            is_overdue: false,
            node_holders,
            nodes,
        }))
    }

    fn check_size<'n>(
        self,
        definition: &JobDefinition,
        planned: &StartCounts,
        partition: &Partition,
        size: JobSize,
        nodes: Option<&'n [NodeId]>,
    ) -> Result<Option<(Consumer, Demand<'n>)>, Obstacle> {
        let Some(consumer) = self.consumer(definition, partition) else {
            return Ok(None);
        };
        let demand = Demand {
            nodes,
            is_remote: definition.spec.remote_origin.is_some(),
            ..Demand::new(partition, definition.spec.time_limit, size)
        };
        self.accounts.check_access(consumer, partition)?;
        // A group could never be whole if it had to wait for its own primary to end.
        let is_checked = |measure| {
            !definition.spec.is_secondary() || measure != Measure::Held(ResourceKind::Jobs)
        };
        self.checker(planned).check(consumer, &demand, is_checked)?;
        Ok(Some((consumer, demand)))
    }

    fn consumer(self, definition: &JobDefinition, partition: &Partition) -> Option<Consumer> {
        let membership = definition
            .spec
            .membership()
            .filter(|_| self.accounts.is_enforced())?;
        Some(
            self.accounts
                .consumer(membership, definition.user.uid, &partition.name),
        )
    }

    pub(crate) fn checker<'p>(self, planned: &'p StartCounts) -> LimitChecker<'p>
    where
        'a: 'p,
    {
        LimitChecker {
            accounts: self.accounts,
            loads: self.loads,
            planned: Some(&planned.loads),
            now: self.now,
        }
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

    /// Whether the job's user and account may use the reservation. Root may use any.
    pub(crate) fn may_use(self, reservation: &Reservation, spec: &JobSpec, user: &User) -> bool {
        user.uid == 0 || self.is_listed(reservation, spec, user)
    }

    /// Whether the reservation is meant for the job's user and account.
    pub(crate) fn is_listed(self, reservation: &Reservation, spec: &JobSpec, user: &User) -> bool {
        let ReservationSpec {
            users, accounts, ..
        } = &reservation.spec;
        let is_in = |name: &String| {
            (spec.membership()).is_some_and(|own| self.accounts.is_within(own.association, name))
        };
        let is_listed = (users.is_empty()
            || users.iter().any(|name| user.matches_name_or_uid(name)))
            && (accounts.is_empty() || accounts.iter().any(is_in));
        is_listed && users.len() + accounts.len() > 0
    }

    /// Whether the site lets any job preempt another.
    pub(crate) fn has_preemption(self) -> bool {
        self.accounts.has_preempting_qos()
            || (0..self.rules.partitions.len()).any(|index| self.is_above_victims(index))
    }

    /// Whether the jobs of some lower tier may be preempted by those of this partition.
    pub(crate) fn is_above_victims(self, partition: usize) -> bool {
        let partitions = &self.rules.partitions;
        let is_victim = |other: &Partition| {
            other
                .preemption
                .mode
                .is_some_and(|mode| mode != PreemptionMode::Off)
        };
        partitions
            .iter()
            .any(|other| other.tier < partitions[partition].tier && is_victim(other))
    }

    /// The terms on which a job may preempt another, with the mode set. `None` if it may not.
    ///
    /// No job preempts one of a higher tier, and the lists of the QOS form no cycle. So no two jobs can preempt
    /// each other.
    pub(crate) fn preemption_terms(
        self,
        preemptor: Standing,
        victim: Standing,
    ) -> Option<PreemptionTerms> {
        let [own, other] = [preemptor, victim].map(|job| &self.rules.partitions[job.partition]);
        let of_qos = victim.qos.map(|qos| self.accounts.qos(qos).preemption);
        let mut terms = of_qos.unwrap_or_default().or(other.preemption);
        let qos_pair = preemptor.qos.zip(victim.qos);
        if own.tier >= other.tier
            && qos_pair.is_some_and(|(own, other)| self.accounts.qos(own).preempts.contains(&other))
        {
            terms.mode.get_or_insert(PreemptionMode::Requeue);
        } else if own.tier <= other.tier
            || other
                .preemption
                .mode
                .is_none_or(|mode| mode == PreemptionMode::Off)
        {
            return None;
        }
        (terms.mode != Some(PreemptionMode::Off)).then_some(terms)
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
