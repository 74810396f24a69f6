//! The part of admission that gives a job its account and QOS, and checks it against their rules.

use std::time::Duration;

use super::Admission;
use crate::accounts::Demand;
use crate::matcher::{NodeMatcher, distinct_profiles};
use crate::{
    Accounts, JobAccounting, JobSize, JobSpec, Measure, Membership, Partition, Per, ResourceKind,
    Scope, TimeLimit, User,
};

/// Some of a job's partitions, by index, and the membership that the job has in all of them.
pub(super) type Candidate = (Option<Membership>, Vec<usize>);

impl Admission<'_> {
    /// Groups a job's partitions by the membership that the job would have there, and keeps their order. A
    /// job has one membership, so it can keep only one group.
    pub(super) fn candidates(
        &self,
        spec: &JobSpec,
        user: &User,
        partitions: Vec<usize>,
    ) -> Result<Vec<Candidate>, String> {
        if !self.accounts.is_enforced() || spec.is_local_part() {
            return Ok(vec![(None, partitions)]);
        }
        let (mut groups, mut refusal) = (Vec::<Candidate>::new(), None);
        for index in partitions {
            match membership(
                &self.accounts,
                spec,
                user,
                &self.rules.partitions[index].name,
            ) {
                Ok(found) => match groups.iter_mut().find(|group| group.0 == Some(found)) {
                    Some((_, indices)) => indices.push(index),
                    None => groups.push((Some(found), vec![index])),
                },
                Err(error) => _ = refusal.get_or_insert(error),
            }
        }
        refusal
            .filter(|_| groups.is_empty())
            .map_or(Ok(groups), Err)
    }

    /// Gives a membership to a job that is in the table already, and refuses nothing else. If it has no
    /// membership yet, the job waits. `partition` is where it runs, or else the first that it names.
    pub(crate) fn adopt(&self, spec: &JobSpec, user: &User, partition: &str) -> Option<JobSpec> {
        let membership = membership(&self.accounts, spec, user, partition).ok()?;
        let named = spec
            .partitions
            .iter()
            .filter_map(|name| self.rules.partition_index(name));
        let mut spec = spec.clone();
        self.set_membership(&mut spec, user, membership, &Vec::from_iter(named));
        Some(spec)
    }

    pub(super) fn set_membership(
        &self,
        spec: &mut JobSpec,
        user: &User,
        membership: Membership,
        partitions: &[usize],
    ) {
        let profiles = self.profiles.get_or_init(|| distinct_profiles(self.nodes));
        let usable = (profiles.iter().copied()).filter(|profile| {
            partitions
                .iter()
                .any(|&index| profile.is_in_partition(index))
        });
        let min_size = NodeMatcher::new(&spec.request, self.nodes).min_size(usable);
        self.accounts
            .fill_labels(&mut spec.labels, user, membership);
        spec.accounting = Some(Box::new(JobAccounting {
            membership,
            min_size,
        }));
    }

    /// Lowers what a job leaves open to what its limits allow: a time limit that it has not set or that may be
    /// cut, and its number of nodes. Of several partitions, the most lenient counts.
    pub(super) fn fit_to_limits(&self, spec: &mut JobSpec, uid: u32, partitions: &[usize]) {
        let Some(&JobAccounting {
            membership,
            min_size,
        }) = spec.accounting.as_deref()
        else {
            return;
        };
        let qos = self.accounts.qos(membership.qos);
        let (mut longest, mut most_nodes) = (Duration::ZERO, 0);
        let mut exceeds_time_everywhere = true;
        for partition in partitions
            .iter()
            .map(|&index| &self.rules.partitions[index])
        {
            let size = partition.accounting.billing.bill(min_size);
            let limits =
                self.accounts
                    .limits(self.accounts.consumer(membership, uid, &partition.name));
            let limits = limits
                .iter()
                .filter(|applied| applied.limit.0 != Scope::Min);
            let time = limits
                .clone()
                .filter_map(|applied| applied.longest_time(&size, qos.usage_factor))
                .min();
            let asked = partition.time_limit(spec.time_limit);
            exceeds_time_everywhere &=
                time.is_some_and(|time| asked.is_none_or(|asked| asked > time));
            longest = longest.max(time.unwrap_or_default());
            let nodes = limits.filter_map(|applied| match applied.limit.1 {
                Measure::Held(kind) if applied.limit.0 != Scope::Node => {
                    nodes_within(spec, &size, kind, applied.value)
                }
                _ => None,
            });
            most_nodes = most_nodes.max(nodes.min().unwrap_or(u64::MAX));
        }
        let shortest = match spec.time_limit {
            TimeLimit::Default => Some(Duration::from_secs(1)),
            _ => spec.start_limits.min_time,
        };
        if exceeds_time_everywhere && shortest.is_some_and(|shortest| shortest <= longest) {
            spec.time_limit = TimeLimit::Of(longest.min(crate::units::MAX_DURATION));
        }
        let request = &mut spec.request;
        let job_gpus = request.gpus.as_deref().filter(|gpus| gpus.per == Per::Job);
        let bounds = [
            request.max_nodes,
            request.nodes,
            request.tasks,
            job_gpus.map(|gpus| gpus.count),
        ];
        let possible = bounds.into_iter().flatten().next().unwrap_or(1);
        if (min_size.total[ResourceKind::Nodes]..possible.into()).contains(&most_nodes) {
            let earlier = request.refinements.node_limit;
            request.refinements.node_limit = earlier.into_iter().chain([most_nodes as u32]).min();
        }
        let is_capped = |&index: &usize| {
            self.rules.partitions[index]
                .max_nodes
                .is_some_and(|max| max < possible)
        };
        if qos.exemptions.nodes && partitions.iter().any(is_capped) {
            request.refinements.exceeds_partition_nodes = true;
        }
    }

    /// Refuses a job that the partition does not let in, or that its limits would never let start there.
    pub(super) fn check_account_rules(
        &self,
        spec: &JobSpec,
        user: &User,
        partition: &Partition,
    ) -> Result<(), String> {
        let (rules, name) = (&partition.accounting, &partition.name);
        if spec.is_local_part() {
            return Ok(());
        } else if !rules.groups.is_empty()
            && user.uid != 0
            && !rules.groups.iter().any(|group| user.is_in(group))
        {
            let groups =
                Vec::from_iter(rules.groups.iter().map(|group| format!("{:?}", group.name)));
            return Err(format!(
                "partition {name:?} is only for the groups {}",
                groups.join(", ")
            ));
        }
        let Some(accounting) = &spec.accounting else {
            return match rules.accounts.allowed.is_empty() && rules.job_qos.allowed.is_empty() {
                true => Ok(()),
                false => Err(format!(
                    "partition {name:?} is only for some accounts or QOS, and there are no accounts yet"
                )),
            };
        };
        let consumer = self
            .accounts
            .consumer(accounting.membership, user.uid, name);
        let demand = Demand {
            size: rules.billing.bill(accounting.min_size),
            nodes: None,
            time_limit: partition.time_limit(spec.time_limit),
        };
        (self.accounts.check_access(consumer, partition))
            .and_then(|()| self.accounts.check_alone(consumer, &demand))
            .map_err(|obstacle| self.accounts.explain(obstacle, consumer, partition).1)
    }
}

/// The job's membership in a partition. The labels of a remote job name the parent's account and QOS. Where
/// the user has no such thing in this instance, the user's default stands in.
fn membership(
    accounts: &Accounts,
    spec: &JobSpec,
    user: &User,
    partition: &str,
) -> Result<Membership, String> {
    let (account, qos) = (spec.labels.account.as_deref(), spec.labels.qos.as_deref());
    let find = |account, qos| accounts.membership(user, account, qos, partition);
    if spec.remote_origin.is_none() {
        return find(account, qos);
    }
    let account = account.filter(|_| find(account, None).is_ok());
    let is_granted = |found: &Membership| accounts.grants_qos(found.association, found.qos);
    find(account, qos)
        .ok()
        .filter(is_granted)
        .map_or_else(|| find(account, None), Ok)
}

/// On how many nodes a job stays within a limit on what it holds, if the number of nodes matters for that.
fn nodes_within(spec: &JobSpec, size: &JobSize, kind: ResourceKind, value: u64) -> Option<u64> {
    let grows_with_nodes = spec.request.tasks.is_none() && spec.request.max_nodes.is_some();
    match kind {
        ResourceKind::Nodes => Some(value),
        ResourceKind::Jobs => None,
        ResourceKind::Gpus
            if spec
                .request
                .gpus
                .as_ref()
                .is_some_and(|gpus| gpus.per == Per::Job) =>
        {
            None
        }
        _ => {
            let each = size.total[kind] / size.total[ResourceKind::Nodes].max(1);
            (value.saturating_mul(kind.scale()).checked_div(each)).filter(|_| grows_with_nodes)
        }
    }
}
