//! Lowers what a job leaves open to what its limits allow: its time limit, its number of nodes, and what it
//! gets on each. Otherwise the scheduler's first choice could exceed a limit in every pass.

use std::time::Duration;

use super::Admission;
use crate::accounts::AppliedLimit;
use crate::units::MAX_DURATION;
use crate::{
    JobSize, JobSpec, Limit, Measure, Partition, Per, Profile, ResourceAmounts, ResourceKind,
    ResourceRequest, Scope, Sharing, TimeLimit, UsageFactor,
};

/// The limits of a job in one partition.
struct PartitionLimits<'a> {
    partition: &'a Partition,
    limits: Vec<AppliedLimit>,
    /// The job's least size, with this partition's billing.
    min_size: JobSize,
    usage_factor: UsageFactor,
}

impl PartitionLimits<'_> {
    fn longest_time(&self) -> Option<Duration> {
        let longest =
            |applied: &AppliedLimit| applied.longest_time(&self.min_size, self.usage_factor);
        self.limits.iter().filter_map(longest).min()
    }

    /// The most that the job may hold in all or, with `is_per_node`, on one node.
    fn most(&self, asked: TimeLimit, is_per_node: bool) -> ResourceAmounts {
        let (mut most, time_limit) = (
            ResourceAmounts::from_fn(|_| u64::MAX),
            self.partition.time_limit(asked),
        );
        for applied in self
            .limits
            .iter()
            .filter(|applied| (applied.limit.0 == Scope::Node) == is_per_node)
        {
            if let Some((kind, amount)) = applied.largest_amount(time_limit, self.usage_factor) {
                most[kind] = most[kind].min(amount);
            }
        }
        most
    }

    fn most_nodes(&self, spec: &JobSpec) -> u64 {
        let (request, least) = (&spec.request, self.min_size.total);
        let most = self.most(spec.time_limit, false);
        let within = ResourceKind::ALL.into_iter().filter_map(|kind| match kind {
            ResourceKind::Nodes => Some(most[kind]),
            _ if request.max_nodes.is_none() || !is_alike_on_all_nodes(request, kind) => None,
            _ => most[kind].checked_div(least[kind] / least[ResourceKind::Nodes].max(1)),
        });
        within.min().unwrap_or(u64::MAX)
    }

    fn most_per_node(&self, spec: &JobSpec) -> ResourceAmounts {
        let [total, per_node] =
            [false, true].map(|is_per_node| self.most(spec.time_limit, is_per_node));
        let nodes = self.min_size.total[ResourceKind::Nodes].max(1);
        ResourceAmounts::from_fn(|kind| match is_alike_on_all_nodes(&spec.request, kind) {
            true => per_node[kind].min(total[kind] / nodes),
            false => per_node[kind].min(total[kind]),
        })
    }
}

/// Whether the job asks for this resource node by node, and not as a total to be spread.
fn is_alike_on_all_nodes(request: &ResourceRequest, kind: ResourceKind) -> bool {
    match kind {
        ResourceKind::Jobs => false,
        _ if request.sharing == Sharing::Exclusive => true,
        ResourceKind::Gpus if request.total_gpus().is_some() => false,
        _ => request.tasks.is_none(),
    }
}

impl ResourceRequest {
    fn total_gpus(&self) -> Option<u32> {
        self.gpus
            .as_deref()
            .filter(|gpus| gpus.per == Per::Job)
            .map(|gpus| gpus.count)
    }

    /// The most nodes that the job could get, unless a hostlist alone gives its size.
    fn possible_nodes(&self) -> u32 {
        (self
            .max_nodes
            .or(self.nodes)
            .or(self.tasks)
            .or(self.total_gpus()))
        .unwrap_or(1)
    }
}

impl Admission<'_> {
    /// Refuses a job that does not fit in the partition at `index`. If it would fit but for what
    /// [`Self::fit_to_limits`] has done, the refusal names the limits.
    pub(super) fn check_fit_within_limits(
        &mut self,
        spec: &JobSpec,
        uid: u32,
        index: usize,
    ) -> Result<(), String> {
        let (shortfall, membership) =
            match (self.check_fit(&spec.request, index), spec.membership()) {
                (Err(shortfall), Some(membership)) => (shortfall, membership),
                (result, _) => return result,
            };
        let mut unlimited = spec.request.clone();
        (
            unlimited.refinements.node_limit,
            unlimited.refinements.per_node_limits,
        ) = (None, None);
        self.check_fit(&unlimited, index)?;
        let consumer = self
            .accounts
            .consumer(membership, uid, &self.rules.partitions[index].name);
        let mut limits = self.accounts.limits(consumer);
        let is_about_nodes = |applied: &AppliedLimit| match applied.limit {
            Limit(Scope::Min, _) => false,
            Limit(scope, measure) => {
                scope == Scope::Node || measure == Measure::Held(ResourceKind::Nodes)
            }
        };
        if limits.iter().any(is_about_nodes) {
            limits.retain(is_about_nodes);
        }
        limits.retain(|applied| {
            applied.limit.0 != Scope::Min
                && !matches!(
                    applied.limit.1,
                    Measure::Submitted | Measure::Wall | Measure::Held(ResourceKind::Jobs)
                )
        });
        let names = Vec::from_iter(
            limits
                .into_iter()
                .map(|applied| self.accounts.describe_limit(applied)),
        );
        match names.is_empty() {
            true => Err(shortfall),
            false => Err(format!(
                "the job would not fit within {}: {shortfall}",
                names.join(" and ")
            )),
        }
    }

    /// Fits a job that has a membership to its limits. Of several partitions, the most lenient counts.
    /// `profiles` are those of the nodes that the job could get.
    pub(super) fn fit_to_limits(
        &self,
        spec: &mut JobSpec,
        uid: u32,
        partitions: &[usize],
        profiles: &[&Profile],
    ) {
        let Some(accounting) = spec.accounting.as_deref() else {
            return;
        };
        let (membership, min_size) = (accounting.membership, accounting.min_size);
        let qos = self.accounts.qos(membership.qos);
        let limits = Vec::from_iter(partitions.iter().map(|&index| {
            let partition = &self.rules.partitions[index];
            PartitionLimits {
                partition,
                limits: self.accounts.limits(self.accounts.consumer(
                    membership,
                    uid,
                    &partition.name,
                )),
                min_size: partition.accounting.billing.bill(min_size),
                usage_factor: qos.usage_factor,
            }
        }));
        lower_time_limit(spec, &limits);
        limit_node_count(spec, min_size.total[ResourceKind::Nodes], &limits);
        limit_each_node(spec, &limits, profiles);
        let possible = spec.request.possible_nodes();
        let is_capped =
            |own: &PartitionLimits| own.partition.max_nodes.is_some_and(|max| max < possible);
        if qos.exemptions.nodes && limits.iter().any(is_capped) {
            spec.request.refinements.exceeds_partition_nodes = true;
        }
    }
}

/// Lowers a time limit that is too long in every partition, if the job has not set it or accepts a cut.
fn lower_time_limit(spec: &mut JobSpec, limits: &[PartitionLimits]) {
    let cut = limits.iter().map(|own| {
        let asked = own.partition.time_limit(spec.time_limit);
        own.longest_time()
            .filter(|&longest| asked.is_none_or(|asked| asked > longest))
    });
    let longest = cut.collect::<Option<Vec<_>>>().into_iter().flatten().max();
    let accepted = match spec.time_limit {
        TimeLimit::Default => Some(Duration::from_secs(1)),
        _ => spec.start_limits.min_time,
    };
    if let Some(longest) = longest.filter(|&longest| accepted.is_some_and(|least| least <= longest))
    {
        spec.time_limit = TimeLimit::Of(longest.min(MAX_DURATION));
    }
}

fn limit_node_count(spec: &mut JobSpec, min_nodes: u64, limits: &[PartitionLimits]) {
    let most = limits
        .iter()
        .map(|own| own.most_nodes(spec))
        .max()
        .unwrap_or(u64::MAX);
    if (min_nodes..spec.request.possible_nodes().into()).contains(&most) {
        let limit = &mut spec.request.refinements.node_limit;
        *limit = limit.iter().copied().chain([most as u32]).min();
    }
}

/// Limits what the job gets on each node, if some node could give it more than it may have.
fn limit_each_node(spec: &mut JobSpec, limits: &[PartitionLimits], profiles: &[&Profile]) {
    let allowed = Vec::from_iter(limits.iter().map(|own| own.most_per_node(spec)));
    let most = ResourceAmounts::from_fn(|kind| {
        allowed
            .iter()
            .map(|own| own[kind])
            .max()
            .unwrap_or(u64::MAX)
    });
    let request = &mut spec.request;
    let is_too_much = |profile: &&Profile| {
        let largest = ResourceAmounts::on_node(&request.largest_share(profile));
        [ResourceKind::Cpus, ResourceKind::Memory, ResourceKind::Gpus]
            .iter()
            .any(|&kind| largest[kind] > most[kind])
    };
    if profiles.iter().any(is_too_much) {
        let of_parent = request.refinements.per_node_limits.unwrap_or(most);
        let lowest = ResourceAmounts::from_fn(|kind| most[kind].min(of_parent[kind]));
        request.refinements.per_node_limits = Some(lowest);
    }
}
