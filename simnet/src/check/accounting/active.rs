//! Works out what each job that has left the queue holds, from its request and its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_base::NodeId;
use banyan_sched::ResourceKind::{Billing, Cpus, Gpus, Jobs, Memory, Nodes};
use banyan_sched::{
    BillingWeights, ClusterVersion, DelegationId, JobDefinition, JobId, JobKind, NodeCatalog,
    Partition, PerResource, Phase, ResourceAmounts, ResourceKind, ResourceRequest, Sharing,
};
use banyan_state::State;

use super::model::{AccountModel, Owner};
use crate::Time;
use crate::check::attempts::JobKey;

/// Resources, with memory in MiB and billing unscaled.
pub(super) type Amounts = PerResource<f64>;

pub(super) type ActiveJobs = BTreeMap<JobId, ActiveJob>;

/// A job that has left the queue, as of one entry.
#[derive(Clone, Debug)]
pub(super) struct ActiveJob {
    pub key: JobKey,
    /// Changes each time that the job leaves the queue.
    dequeue_id: (u32, Option<DelegationId>),
    /// The instance's uptime when the job left the queue.
    pub left_queue: Duration,
    /// `None` for a job without an account, and for a local part.
    pub owner: Option<Owner>,
    /// Whether a launch has yet to choose the job's final nodes.
    is_tentative: bool,
    /// Whether this entry has taken the job out of the queue, or has given it other nodes.
    pub is_new: bool,
    /// Whether the cluster version is one that charges the job.
    pub is_charged: bool,
    pub usage_factor: f64,
    pub time_limit: Option<Duration>,
    /// Whether the job left the queue without a time limit, whatever it has got since.
    is_open_ended: bool,
    pub is_remote: bool,
    /// What the job holds on each of the instance's own nodes.
    pub shares: BTreeMap<NodeId, Amounts>,
    /// The nodes of `shares` that a launch has dropped.
    dropped: BTreeSet<NodeId>,
    /// What the job holds in children.
    pub delegated: Amounts,
    /// The true time and the uptime at which the nodes were told to run the job.
    pub sent: Option<(Time, Duration)>,
    /// The uptime of the entry from which on the tasks count as started.
    pub confirmed: Option<Duration>,
    /// The uptime at which the log says that the tasks started.
    pub began: Option<Duration>,
    /// The uptime of the entry that suspended the job, while it is suspended.
    suspended_at: Option<Duration>,
    /// How long its earlier suspensions have lasted.
    suspended_before: Option<Duration>,
}

pub(super) fn unscaled(amounts: &ResourceAmounts) -> Amounts {
    Amounts::from_fn(|kind| amounts[kind] as f64 / kind.scale() as f64)
}

pub(in crate::check) fn key_of(
    job: &banyan_sched::Job,
    definition: &JobDefinition,
) -> Option<JobKey> {
    Some((definition.spec.name.parse().ok()?, job.index))
}

/// The partition that the job is in, or else the first that it names.
pub(in crate::check) fn partition_of(state: &State, id: JobId) -> Option<&Partition> {
    let ((job, definition), rules) = (state.jobs().get(id)?, &state.settings().rules);
    let running_in = job
        .allocation
        .as_ref()
        .map(|allocation| &allocation.partition);
    let name = running_in.or(definition.spec.partitions.first())?;
    rules
        .partitions
        .iter()
        .find(|partition| partition.name == *name)
}

pub(super) fn owner_of(state: &State, id: JobId) -> Option<Owner> {
    let (_, definition) = state.jobs().get(id)?;
    let labels = definition
        .spec
        .membership()
        .map(|_| &definition.spec.labels)?;
    Some(Owner {
        uid: definition.user.uid,
        account: labels.account.clone()?,
        qos: labels.qos.clone()?,
        partition_qos: partition_of(state, id)?.accounting.qos.clone(),
    })
}

pub(super) fn billing(weights: &BillingWeights, held: &Amounts) -> f64 {
    let terms = [
        weights.cpu * held[Cpus],
        weights.memory * held[Memory] / 1024.0,
        weights.gpu * held[Gpus],
    ];
    match weights.takes_largest {
        true => terms.into_iter().fold(0.0, f64::max),
        false => terms.into_iter().sum(),
    }
}

fn sum<'a>(parts: impl Iterator<Item = &'a Amounts> + Clone) -> Amounts {
    Amounts::from_fn(|kind| parts.clone().map(|part| part[kind]).sum())
}

/// What a job holds on each node, given its number of tasks there. Its billing is split by CPUs.
fn shares_of(
    state: &State,
    request: &ResourceRequest,
    weights: &BillingWeights,
    tasks: impl Iterator<Item = (NodeId, u32)>,
) -> BTreeMap<NodeId, Amounts> {
    let share = |(node, tasks): (NodeId, u32)| {
        let capacity = &state.nodes().profile(node)?.capacity;
        let cpus = u64::from(match request.sharing {
            Sharing::Exclusive => capacity.cores,
            _ => tasks * request.cpus_per_task,
        });
        let memory = match request.memory {
            banyan_sched::Memory::Proportional => {
                capacity.memory * cpus / u64::from(capacity.cores)
            }
            banyan_sched::Memory::PerNode(mib) => mib,
            banyan_sched::Memory::PerCpu(mib) => mib * u64::from(tasks * request.cpus_per_task),
            banyan_sched::Memory::All => capacity.memory,
        };
        let mut held = Amounts::default();
        (held[Nodes], held[Cpus], held[Memory]) = (1.0, cpus as f64, memory as f64);
        Some((node, held))
    };
    let mut shares = BTreeMap::from_iter(tasks.filter_map(share));
    let total = sum(shares.values());
    for held in shares.values_mut() {
        held[Billing] = billing(weights, &total) * held[Cpus] / total[Cpus];
    }
    shares
}

impl ActiveJob {
    /// The job after an entry. `old` is the job before that entry. Returns `None` for an exec, and for a
    /// job that has freed its nodes to stage out.
    pub fn observe(
        now: Time,
        state: &State,
        model: &AccountModel,
        id: JobId,
        old: Option<&Self>,
    ) -> Option<Self> {
        let (job, definition) = state
            .jobs()
            .get(id)
            .filter(|found| found.1.spec.kind != JobKind::Exec)?;
        if let Phase::StagingOut(_) = job.phase {
            return None;
        }
        let (allocation, uptime) = (job.allocation.as_ref()?, state.stamp().uptime);
        let dequeue_id = (job.launches, job.delegation());
        let old = old.filter(|old| old.dequeue_id == dequeue_id);
        let (launch, attempt) = (job.launch(), job.attempt());
        let is_tentative = launch.is_some_and(|launch| launch.prepared.is_none());
        let kept = old.filter(|old| old.is_tentative == is_tentative);
        let tasks = match &job.phase {
            _ if kept.is_some() || allocation.delegation.is_some() => Vec::new(),
            Phase::Starting(launch) if is_tentative => {
                let chosen = launch
                    .candidates
                    .iter()
                    .filter(|(_, candidate)| !candidate.is_spare);
                chosen
                    .map(|(&node, candidate)| (node, candidate.tasks))
                    .collect()
            }
            _ => {
                let prepared = launch.and_then(|launch| launch.prepared.as_ref());
                let layout = prepared.or(attempt.map(|attempt| &attempt.layout))?;
                layout
                    .shares()
                    .map(|share| (share.node, share.tasks))
                    .collect()
            }
        };
        let weights = &partition_of(state, id)?.accounting.billing;
        let mut shares = match kept {
            Some(kept) => kept.shares.clone(),
            None => shares_of(state, &definition.spec.request, weights, tasks.into_iter()),
        };
        let is_new = old.is_none_or(|old| kept.is_none() && !old.shares.keys().eq(shares.keys()));
        shares.retain(|&node, _| attempt.is_none_or(|attempt| !attempt.has_ended_on(node)));
        let is_dropped =
            |node: &&NodeId| launch.is_some_and(|launch| !launch.candidates.contains_key(node));
        // The log's figure is compared with the children's when the job is charged.
        let in_children = allocation
            .holding
            .as_ref()
            .filter(|_| allocation.delegation.is_some());
        // A reservation may have given such a job a time limit as it left the queue.
        let has_no_own_limit = partition_of(state, id)
            .map_or(allocation.time_limit, |own| {
                own.time_limit(definition.spec.time_limit)
            })
            .is_none();
        let owner = owner_of(state, id);
        let started = attempt.filter(|attempt| !attempt.desired_state.is_queued);
        let is_suspended = attempt.is_some_and(|attempt| attempt.suspension.is_some());
        Some(Self {
            suspended_at: is_suspended
                .then(|| old.and_then(|old| old.suspended_at).unwrap_or(uptime)),
            suspended_before: old.and_then(|old| match is_suspended {
                true => old.suspended_before,
                false => old.suspended_for(uptime),
            }),
            key: key_of(job, &definition)?,
            dequeue_id,
            left_queue: old.map_or(uptime, |old| old.left_queue),
            is_tentative,
            is_new,
            is_charged: kept.map_or(state.version() >= ClusterVersion::V2, |kept| {
                kept.is_charged
            }),
            usage_factor: kept.map_or(model.usage_factor(owner.as_ref()), |kept| kept.usage_factor),
            owner,
            time_limit: allocation.time_limit,
            is_open_ended: old.map_or(has_no_own_limit, |old| old.is_open_ended),
            is_remote: definition.spec.remote_origin.is_some(),
            dropped: shares.keys().filter(is_dropped).copied().collect(),
            shares,
            delegated: in_children
                .map(|holding| unscaled(&holding.held))
                .unwrap_or_default(),
            sent: old
                .and_then(|old| old.sent)
                .or(attempt.map(|_| (now, uptime))),
            confirmed: old
                .and_then(|old| old.confirmed)
                .or(started.map(|_| uptime)),
            began: started.map(|attempt| attempt.began),
        })
    }

    /// Whether the job has stayed out of the queue between the two observations.
    pub fn is_same_start(&self, later: &Self) -> bool {
        self.dequeue_id == later.dequeue_id
    }

    pub fn total(&self) -> Amounts {
        let mut total = sum(self.shares.values().chain([&self.delegated]));
        total[Jobs] = 1.0;
        total
    }

    /// The instance's own nodes that the job is on.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        (self.shares.keys().copied()).filter(|node| !self.dropped.contains(node))
    }

    /// The seconds that budgets keep for the job. `None` if the job is stopped once a budget is spent.
    pub fn kept_seconds(&self) -> Option<f64> {
        (self.time_limit.filter(|_| !self.is_open_ended)).map(|limit| limit.as_secs_f64())
    }

    /// What the job spends in each second.
    pub fn rate(&self, kind: ResourceKind) -> f64 {
        if self.is_charged {
            self.total()[kind] * self.usage_factor
        } else {
            0.0
        }
    }

    /// For how long the job has been suspended by the uptime `now`, if it ever was.
    pub fn suspended_for(&self, now: Duration) -> Option<Duration> {
        let current = self.suspended_at.map(|since| now.saturating_sub(since));
        current
            .into_iter()
            .chain(self.suspended_before)
            .reduce(|one, other| one + other)
    }

    /// For how many seconds the job has run by the uptime `now`.
    pub fn seconds_run(&self, now: Duration) -> f64 {
        (self.began).map_or(0.0, |began| {
            self.suspended_at
                .unwrap_or(now)
                .saturating_sub(began)
                .as_secs_f64()
        })
    }
}
