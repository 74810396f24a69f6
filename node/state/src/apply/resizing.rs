//! Takes nodes from running jobs, and queues replacements for the nodes that jobs have lost.

use banyan_api::message::Error;
use banyan_base::{NodeId, NodeSet};
use banyan_sched::{Event, GroupRole, JobSelector, Submission};
use banyan_store::Hash;

use super::submissions::SubmitContext;
use crate::State;

impl State {
    /// The nodes may also be those of the job's extensions.
    pub(super) fn release_nodes(&mut self, name: JobSelector, hosts: &str) -> Result<(), Error> {
        let id = self.find_job(name)?;
        if self.jobs.delegation_of(id).is_some() {
            return Err(Error::refused(format!(
                "job {name} is lent to a child, and only that can release its nodes"
            )));
        }
        let node_ids = self.nodes.find_all(hosts)?;
        let Some(attempt) = self.jobs.get(id).and_then(|(job, _)| job.attempt()) else {
            return Err(Error::refused(format!("job {name} is not running")));
        };
        if attempt.desired_state.stop {
            return Err(Error::refused(format!("job {name} is ending already")));
        }
        let nodes_of = |member| {
            Some((
                member,
                NodeSet::from_iter(self.jobs.get(member)?.0.attempt()?.nodes()),
            ))
        };
        let extensions = self.jobs.secondaries_of(id).into_iter().filter(|&member| {
            self.spec_of(member)
                .is_some_and(|spec| spec.group == Some(GroupRole::Extension(id)))
        });
        let members = Vec::from_iter([id].into_iter().chain(extensions).filter_map(nodes_of));
        let job_nodes = NodeSet::from_iter(members.iter().flat_map(|(_, nodes)| nodes.iter()));
        let (unallocated, kept) = (&node_ids - &job_nodes, &job_nodes - &node_ids);
        if !unallocated.is_empty() {
            let [unallocated, job_nodes] =
                [unallocated, job_nodes].map(|nodes| self.nodes.hostlist(&nodes));
            return Err(Error::refused(format!(
                "job {name} does not have {unallocated}; its nodes are {job_nodes}"
            )));
        }
        if kept.is_empty() {
            return Err(Error::refused(format!(
                "job {name} would have no node left; cancel it instead"
            )));
        }
        if self.jobs.is_subinstance(id)
            && self.jobs.primary_of(id).is_none()
            && let Some(first) = attempt.nodes().next()
            && node_ids.contains(first)
        {
            return Err(Error::refused(format!(
                "the command of job {name} runs on {}, so that node must stay",
                self.nodes.name(first)
            )));
        }
        for (member, own) in members {
            let nodes = Vec::from_iter(self.nodes.sorted_by_name(&(&own & &node_ids)));
            if !nodes.is_empty() {
                self.jobs
                    .release_nodes(self.stamp, member, &nodes, &self.nodes);
            }
        }
        Ok(())
    }

    /// Queues an extension for each job that has lost nodes and wants them replaced.
    pub(super) fn replace_lost_nodes(&mut self) {
        for (id, nodes) in self.jobs.take_replacements() {
            let Some((_, definition)) = self.jobs.get(id) else {
                continue;
            };
            let context = SubmitContext {
                user: definition.user.clone(),
                origin: NodeId(0),
                environment: Hash(definition.environment.0),
                environment_bytes: 0,
                blob: None,
            };
            let spec = definition.spec.extension(id, nodes, [1, 1]);
            if let Err(refusal) = self.enqueue(
                context,
                Submission {
                    spec,
                    ..Submission::default()
                },
            ) {
                self.record_job_event(id, Event::NoReplacement(refusal.into()));
            }
        }
    }
}
