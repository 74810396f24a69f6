//! Makes some commands of a chaos run go through the parent instance, and some jobs depend on a child's jobs.

use banyan_api::message::{Await, Change, Query, Request};
use banyan_sched::JobKind;
use fastrand::Rng;

use crate::{CommandId, InstanceIndex, Job, Node, Sim};

pub(super) struct ChildCalls {
    pub rng: Rng,
    pub parent: Option<InstanceIndex>,
    pub children: Vec<InstanceIndex>,
}

impl ChildCalls {
    /// Begins a submission, which may get a dependency on a child's job.
    pub fn begin_job(&mut self, sim: &mut Sim, sockets: &[Node], mut job: Job) -> CommandId {
        if job.kind != JobKind::Exec && self.rng.u8(..4) == 0 {
            let commands = sim.shared.command_instances.iter().zip(&sim.commands);
            let jobs =
                commands.filter_map(|(&instance, command)| Some((instance, command.job_id?)));
            let jobs =
                jobs.filter(|(instance, id)| self.children.contains(instance) && id.is_listed());
            job.child_dependency = self.rng.choice(Vec::from_iter(jobs));
        }
        let is_carried = !job.has_client();
        self.route(sim, sockets, is_carried, |sim, sockets| {
            sim.begin_job(sockets, job)
        })
    }

    pub fn begin(&mut self, sim: &mut Sim, sockets: &[Node], request: Request) -> CommandId {
        let is_carried = matches!(
            request,
            Request::Change(
                Change::Cancel(_)
                    | Change::Hold { .. }
                    | Change::Requeue { .. }
                    | Change::Signal { .. }
                    | Change::Update { .. }
            ) | Request::Query(Query::Job(_) | Query::Jobs { .. })
                | Request::Await(Await::Jobs { .. } | Await::Logs { .. })
        );
        self.route(sim, sockets, is_carried, |sim, sockets| {
            sim.begin(sockets, request)
        })
    }

    /// Sends a third of the commands that a link can carry through agents of the parent.
    fn route(
        &mut self,
        sim: &mut Sim,
        sockets: &[Node],
        is_carried: bool,
        begin: impl FnOnce(&mut Sim, &[Node]) -> CommandId,
    ) -> CommandId {
        if let Some(parent) = self.parent
            && is_carried
            && self.rng.u8(..3) == 0
        {
            let nodes = sim.nodes_of(parent);
            let sockets = Vec::from_iter(sockets.iter().map(|_| self.rng.usize(nodes.clone())));
            return sim.through_parent(|sim| begin(sim, &sockets));
        }
        begin(sim, sockets)
    }
}
