//! `scontrol update JobId=...`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::message::Change;
use banyan_jobspec::{time_spec, values};
use banyan_sched::{JobState, JobUpdate, Memory, TimeLimit, Timestamp, hostlist, units};

use super::control_jobs::{NOT_PENDING, for_each_id};
use super::{Assignment, keyword};
use crate::failure::{Failure, Outcome};
use crate::slurm::queries::cluster::Cluster;
use crate::slurm::queries::job::Job;
use crate::slurm::queries::syntax::complain;
use crate::slurm::queries::values::between;

/// The keys that can be changed, each with the fewest letters that it may be shortened to.
#[rustfmt::skip]
const KEYS: &[(&str, usize)] = &[
    ("Account", 1), ("ArrayTaskThrottle", 10), ("Comment", 3), ("CPUsPerTask", 9), ("Dependency", 1),
    ("EligibleTime", 2), ("EndTime", 2), ("ExcNodeList", 3), ("Features", 1), ("JobName", 4),
    ("MailType", 5), ("MailUser", 5), ("ReservationName", 3),
    ("MinMemoryCPU", 10), ("MinMemoryNode", 10), ("Name", 2), ("Nice", 2), ("NodeList", 8), ("NumNodes", 8),
    ("NumTasks", 8), ("Partition", 2), ("Priority", 2), ("QOS", 2), ("ReqNodeList", 8), ("ReqNodes", 8),
    ("ReqProcs", 4), ("StartTime", 8), ("TimeLimit", 5), ("TimeLimit+", 10), ("TimeLimit-", 10), ("WCKey", 1),
];

/// A time limit that depends on the job.
#[derive(Clone, Copy)]
enum NewLimit {
    Longer(Duration),
    Shorter(Duration),
    Until(Timestamp),
}

/// What one command changes.
#[derive(Default)]
struct Changes<'a> {
    update: JobUpdate,
    limit: Option<NewLimit>,
    /// It is parsed for each job, because its ids are those of the job's instance.
    dependency: Option<&'a str>,
    holds: bool,
    /// The nodes that a running job keeps.
    kept_nodes: Option<BTreeSet<String>>,
}

/// Updates the jobs in the list `ids`.
pub async fn update(cluster: &Cluster, ids: &str, assignments: &[Assignment<'_>]) -> Outcome {
    if assignments.is_empty() {
        return Err(complain("No changes specified"));
    }
    let mut changes = Changes::default();
    assignments
        .iter()
        .try_for_each(|assignment| changes.add(assignment))?;
    for_each_id(cluster, &[ids], async |jobs| {
        changes.apply(cluster, jobs).await
    })
    .await
}

impl<'a> Changes<'a> {
    fn add(&mut self, assignment: &Assignment<'a>) -> Outcome {
        let (update, value) = (&mut self.update, assignment.value);
        let label = || assignment.parse(values::label).map(Some);
        let count = || assignment.parse(str::parse::<u32>).map(Some);
        let hosts = || {
            assignment.parse(|text| {
                if text.is_empty() {
                    Ok(String::new())
                } else {
                    banyan_jobspec::hosts::nodelist(text)
                }
            })
        };
        let key = keyword(assignment.key, KEYS).ok_or_else(|| assignment.unsupported())?;
        match key {
            "Account" => update.labels.account = label()?,
            "Comment" => update.labels.comment = label()?,
            "QOS" => update.labels.qos = label()?,
            "WCKey" => update.labels.wckey = label()?,
            "JobName" | "Name" => update.name = Some(assignment.parse(values::job_name)?),
            "ReservationName" => update.reservation = Some(value.into()),
            "MailType" => update.mail_types = Some(assignment.parse(str::parse)?),
            "MailUser" => update.mail_recipients = Some(value.into()),
            "ArrayTaskThrottle" => update.throttle = count()?,
            "CPUsPerTask" => update.cpus_per_task = count()?,
            "NumTasks" | "ReqProcs" => update.tasks = count()?,
            "NumNodes" | "ReqNodes" => update.nodes = Some(assignment.parse(values::node_range)?),
            "MinMemoryCPU" => {
                update.memory = Some(match assignment.parse(units::parse_mebibytes)? {
                    0 => Memory::All,
                    size => Memory::PerCpu(size),
                })
            }
            "MinMemoryNode" => {
                update.memory = Some(match assignment.parse(units::parse_mebibytes)? {
                    0 => Memory::All,
                    size => Memory::PerNode(size),
                })
            }
            "ReqNodeList" => update.hosts = Some(hosts()?),
            "ExcNodeList" => update.excluded = Some(hosts()?),
            "NodeList" => {
                self.kept_nodes = Some(
                    assignment
                        .parse(hostlist::expand_typed)?
                        .into_iter()
                        .collect(),
                )
            }
            "Features" => update.constraint = Some(assignment.parse(values::constraint)?),
            "Partition" => update.partitions = Some(assignment.parse(values::partitions)?),
            "Nice" if value.is_empty() => update.nice = Some(100),
            "Nice" => update.nice = Some(assignment.parse(str::parse)?),
            "Priority" if value == "0" => self.holds = true,
            "Dependency" => self.dependency = Some(if value == "0" { "" } else { value }),
            "StartTime" | "EligibleTime" => {
                update.begin = Some(assignment.parse(time_spec::parse_future)?)
            }
            "EndTime" => {
                self.limit = Some(NewLimit::Until(assignment.parse(time_spec::parse_future)?))
            }
            "TimeLimit" | "TimeLimit+" | "TimeLimit-" => {
                let step = || {
                    assignment
                        .parse(|text| units::parse_time_limit(text.trim_start_matches(['+', '-'])))
                };
                match () {
                    _ if key.ends_with('+') || value.starts_with('+') => {
                        self.limit = Some(NewLimit::Longer(step()?.unwrap_or_default()))
                    }
                    _ if key.ends_with('-') || value.starts_with('-') => {
                        self.limit = Some(NewLimit::Shorter(step()?.unwrap_or_default()))
                    }
                    _ => update.time_limit = Some(assignment.parse(values::time_limit)?),
                }
            }
            _ => return Err(assignment.unsupported()),
        }
        Ok(())
    }

    async fn apply(&self, cluster: &Cluster, mut jobs: Vec<&Job>) -> Outcome {
        let is_pending = |job: &&Job| job.info.state == JobState::Pending;
        let (mut update, mut kept_nodes) = (self.update.clone(), self.kept_nodes.clone());
        let resized = match jobs[..] {
            [job] if !is_pending(&job) => update.nodes.take().map(|(total, _)| (job, total)),
            _ => None,
        };
        if update.pending_only_field().is_some() || self.dependency.is_some() || self.holds {
            jobs.retain(is_pending);
            if jobs.is_empty() {
                return Err(Failure::new(NOT_PENDING));
            }
        }
        let mut by_limit = BTreeMap::<_, Vec<_>>::new();
        for &job in &jobs {
            let limit = self.limit.map(|limit| limit.of(job)).transpose()?;
            by_limit.entry(limit).or_default().push(job);
        }
        for (limit, jobs) in by_limit {
            update.time_limit = limit.map(TimeLimit::Of).or(update.time_limit);
            let change = |jobs| {
                let dependency = self
                    .dependency
                    .map(str::parse)
                    .transpose()
                    .map_err(Failure::new)?;
                let update = Box::new(JobUpdate {
                    dependency,
                    ..update.clone()
                });
                Ok(Change::Update {
                    jobs,
                    update,
                    review: None,
                })
            };
            if update != JobUpdate::default() || self.dependency.is_some() {
                cluster.change_jobs(&jobs, change).await?;
            }
        }
        if self.holds {
            cluster
                .change_jobs(&jobs, |jobs| {
                    Ok(Change::Hold {
                        jobs,
                        is_held: true,
                    })
                })
                .await?;
        }
        if let Some((job, total)) = resized {
            let grow =
                async |mut client| crate::subinstance::grow_to(&mut client, &job.info, total).await;
            cluster.instances.in_instance(&job.instance, grow).await?;
            // A running job that shrinks keeps its first nodes.
            if total < job.info.nodes {
                let nodes = hostlist::expand(&job.info.nodelist)?.into_iter();
                kept_nodes = Some(nodes.take(total as usize).collect());
            }
        }
        match kept_nodes {
            Some(kept) => shrink(cluster, &jobs, &kept).await,
            None => Ok(()),
        }
    }
}

/// Releases the nodes of running jobs that are not `kept`.
async fn shrink(cluster: &Cluster, jobs: &[&Job], kept: &BTreeSet<String>) -> Outcome {
    for job in jobs {
        let nodes = BTreeSet::from_iter(hostlist::expand(&job.info.nodelist)?);
        if !kept.is_subset(&nodes) {
            return Err(Failure::new(
                "NodeList must name only nodes that are in use",
            ));
        }
        let hosts = hostlist::fold(nodes.difference(kept).map(String::as_str));
        let release = |_| {
            Ok(Change::ReleaseNodes {
                job: job.info.id.into(),
                hosts: hosts.clone(),
            })
        };
        if !hosts.is_empty() {
            cluster.change_jobs(&[job], release).await?;
        }
    }
    Ok(())
}

impl NewLimit {
    fn of(self, job: &Job) -> Outcome<Duration> {
        let (limit, start) = (job.info.time_limit, job.info.start_time);
        let new = match self {
            Self::Longer(step) => limit.map(|limit| limit + step),
            Self::Shorter(step) => limit.map(|limit| limit.saturating_sub(step)),
            Self::Until(end) => {
                start.map(|start| between(start, end).saturating_sub(job.info.suspended_time))
            }
        };
        new.filter(|limit| !limit.is_zero())
            .ok_or_else(|| Failure::new("Requested time limit is invalid"))
    }
}
