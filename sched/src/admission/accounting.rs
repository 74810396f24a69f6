//! The part of admission that gives a job its account and QOS, and checks it against their rules.

use std::collections::BTreeMap;

use super::Admission;
use crate::accounts::Demand;
use crate::matcher::{NodeMatcher, distinct_profiles};
use crate::{Accounts, JobAccounting, JobMembership, JobSpec, Partition, Profile, User};

/// Some of a job's partitions, by index, and the membership that the job has in all of them.
pub(super) type Candidate = (Option<JobMembership>, Vec<usize>);

impl<'a> Admission<'a> {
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

    /// Gives the job its membership and its least size, and returns the profiles of the nodes that it could get.
    pub(super) fn set_membership(
        &self,
        spec: &mut JobSpec,
        user: &User,
        membership: JobMembership,
        partitions: &[usize],
    ) -> Vec<&'a Profile> {
        let mut matcher = NodeMatcher::new(&spec.request, self.nodes);
        let profiles = match spec.request.hosts.is_some() || spec.request.constraint.is_some() {
            true => matcher.usable_profiles(self.nodes, partitions, self.rules),
            false => {
                let all = self
                    .profiles
                    .get_or_init(|| distinct_profiles(self.nodes))
                    .iter()
                    .copied();
                all.filter(|profile| {
                    partitions
                        .iter()
                        .any(|&index| profile.is_in_partition(index))
                })
                .collect()
            }
        };
        let min_size = matcher.min_size(&profiles);
        self.accounts
            .fill_labels(&mut spec.labels, user, membership);
        spec.accounting = Some(Box::new(JobAccounting {
            membership,
            min_size,
        }));
        profiles
    }

    /// Refuses admitted components whose limits would never let them run at the same time. A component with a choice of
    /// partitions is left out.
    pub(crate) fn check_components<'s>(
        &self,
        specs: impl Iterator<Item = &'s JobSpec>,
        user: &User,
    ) -> Result<(), String> {
        let mut sums = BTreeMap::new();
        for spec in specs {
            if let (Some(accounting), [name]) = (&spec.accounting, &spec.partitions[..]) {
                let partition = &self.rules.partitions[self.rules.require_partition(name)?];
                let consumer = self
                    .accounts
                    .consumer(accounting.membership, user.uid, name);
                let demand = Demand::new(partition, spec.time_limit, accounting.min_size);
                (self.accounts.check_component(consumer, &demand, &mut sums))
                    .map_err(|obstacle| self.accounts.explain(obstacle, consumer, partition).1)?;
            }
        }
        Ok(())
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
            is_remote: spec.remote_origin.is_some(),
            ..Demand::new(partition, spec.time_limit, accounting.min_size)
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
) -> Result<JobMembership, String> {
    let (account, qos) = (spec.labels.account.as_deref(), spec.labels.qos.as_deref());
    let find = |account, qos| accounts.membership(user, account, qos, partition);
    if spec.remote_origin.is_none() {
        return find(account, qos);
    }
    let account = account.filter(|_| find(account, None).is_ok());
    let is_granted = |found: &JobMembership| accounts.grants_qos(found.association, found.qos);
    find(account, qos)
        .ok()
        .filter(is_granted)
        .map_or_else(|| find(account, None), Ok)
}
