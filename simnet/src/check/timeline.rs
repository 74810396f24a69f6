//! Records what happened when, across all instances of a run: the faults, and the changes of jobs and nodes
//! in each instance's log. Each time that a job leaves the queue or is requeued, the timeline checks that
//! this was allowed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use banyan_api::federation::FederationChange;
use banyan_api::message::{Await, Change, Request};
use banyan_base::{NodeId, NodeSet};
use banyan_sched::{ClusterVersion, GroupRole, JobId, JobKind, JobState};
use banyan_state::State;
use banyan_store::Lookup;

use super::accounting::AccountingHistory;
use super::attempts::{AttemptTraces, JobKey};
use super::child_dependencies::AwaitedJobs;
use super::deadlines;
use super::faults::{Fault, FaultHistory};
use super::links::LinkHistory;
use super::replicas::{LogPosition, ReplicaChecker, log_position};
use super::requests::JobIdentity;
use super::{Checker, Invariant, SimResult, node_names, parse_node_name};
use crate::client::CommandId;
use crate::machine::Machine;
use crate::{InstanceIndex, Node, Sim, Time, node_name};

#[derive(Default)]
pub(crate) struct Timeline {
    pub faults: FaultHistory,
    pub accounting: AccountingHistory,
    pub(super) links: LinkHistory,
    pub(super) attempts: AttemptTraces,
    /// The jobs that have been preempted in any instance.
    pub(super) victims: BTreeSet<JobKey>,
    /// The shortest time limit that backfill, or the start or end of a reservation, has left each job.
    pub(super) cut_limits: BTreeMap<JobKey, Duration>,
    /// How many attempts have been preempted.
    pub preemptions: usize,
    /// How many attempts were started beside a reservation.
    pub starts_beside_reservations: usize,
    pub(super) awaited_jobs: AwaitedJobs,
    /// The instance of each machine.
    pub node_instances: Vec<InstanceIndex>,
    /// Whether any machine's wall clock has ever been set wrong.
    pub has_wrong_clocks: bool,
    /// The largest fraction by which a machine's clock is fast or slow.
    pub max_drift: f64,
    instances: Vec<InstanceTimeline>,
}

#[derive(Default)]
struct InstanceTimeline {
    /// The shortest `node_grace` that the instance has ever been given.
    node_grace: Duration,
    /// The agent that leads in the latest term, for as long as it believes that it leads.
    leader: Option<Node>,
    latest_term: LogPosition,
    replicas: ReplicaChecker,
    /// The latest entry that any agent has applied. The fields below are as of that entry.
    position: LogPosition,
    job_events_cursor: u64,
    /// The jobs that were seen while the cluster version was 1.
    jobs_of_version_1: BTreeSet<JobId>,
    up: NodeSet,
    machines: BTreeMap<NodeId, Node>,
    /// The jobs that are out of the queue, each with its event count, launch count and state. A difference in
    /// these shows that the job has changed.
    active: BTreeMap<JobId, (usize, u32, JobState)>,
}

impl Timeline {
    pub fn add_instance(&mut self, node_grace: Duration) {
        self.instances.push(InstanceTimeline {
            node_grace,
            ..InstanceTimeline::default()
        });
    }

    pub(super) fn node_grace(&self, index: InstanceIndex) -> Duration {
        self.instances[index.0].node_grace
    }

    /// Records a command that its user has the right to give.
    pub(super) fn begin_command(
        &mut self,
        now: Time,
        index: InstanceIndex,
        id: CommandId,
        request: &Request,
    ) {
        let unlinked_child = match request {
            Request::Change(Change::NodeDown { hosts, .. } | Change::NodeRemove { hosts }) => {
                let names = node_names(hosts);
                for node in names.iter().filter_map(|name| parse_node_name(name)) {
                    self.faults.begin(now, node, Fault::DeclaredDown(id));
                }
                None
            }
            Request::Change(Change::Configure(settings)) => {
                let grace = &mut self.instances[index.0].node_grace;
                *grace = settings.node_grace.min(*grace);
                None
            }
            Request::Change(Change::Federation(FederationChange::Drop { name, .. })) => {
                Sim::parse_instance_name(name)
            }
            Request::Change(Change::Federation(FederationChange::Leave { .. }))
            | Request::Await(Await::Shutdown(_))
            | Request::Recover { force: true } => Some(index),
            _ => None,
        };
        if let Some(child) = unlinked_child {
            self.links.begin_unlink(now, id, child);
        }
    }

    /// Called once the command has taken effect, or is known never to.
    pub(super) fn end_command(&mut self, now: Time, id: CommandId) {
        self.faults
            .end(now, |_, fault| fault == Fault::DeclaredDown(id));
        self.links.end_unlink(now, id);
    }

    /// Called when an agent receives a frame from another instance. Only frames between leaders count.
    pub fn record_link_frame(&mut self, now: Time, sender: Node, receiver: Node) {
        let (from, to) = (self.node_instances[sender], self.node_instances[receiver]);
        let leader = |instance: InstanceIndex| self.instances[instance.0].leader;
        if leader(from) == Some(sender) && leader(to) == Some(receiver) {
            self.links.record_frame(now, from, to);
        }
    }

    /// Records and checks an agent's state after its turn. `checker` is the checker of the agent's instance.
    pub fn observe_agent(
        &mut self,
        now: Time,
        machines: &[Machine],
        node: Node,
        checker: &Checker,
    ) -> SimResult {
        let index = self.node_instances[node];
        let instance = &mut self.instances[index.0];
        instance.leader.take_if(|leader| *leader == node);
        let agent = machines[node].inspect();
        let Some((state, term)) = agent.and_then(|agent| Some((agent.state?, agent.leader_term)))
        else {
            return Ok(());
        };
        if let Some(leader_term) = term.map(|term| (state.generation(), term))
            && leader_term >= instance.latest_term
        {
            (instance.leader, instance.latest_term) = (Some(node), leader_term);
        }
        instance.replicas.check(now, node, state)?;
        if log_position(state) <= instance.position {
            return Ok(());
        }
        if std::mem::replace(&mut instance.position, log_position(state)).0 != state.generation() {
            for node in
                (0..self.node_instances.len()).filter(|&node| self.node_instances[node] == index)
            {
                self.faults.record_instant(now, node, Fault::ForcedRecovery);
            }
        }
        self.observe_nodes(now, index, state, machines);
        self.awaited_jobs.observe(index, state);
        let changed = self.instances[index.0].changed_jobs(state);
        changed
            .into_iter()
            .try_for_each(|id| self.observe_job(now, index, state, id, checker))
    }

    fn observe_nodes(
        &mut self,
        now: Time,
        index: InstanceIndex,
        state: &State,
        machines: &[Machine],
    ) {
        let (instance, up) = (&mut self.instances[index.0], state.nodes().up());
        if instance.up != *up {
            for node_id in (&instance.up - up).iter() {
                if let Some(node) = instance.machines.remove(&node_id) {
                    self.faults.set_down(now, node, true);
                }
            }
            for node_id in (up - &instance.up).iter() {
                if let Some(node) = parse_node_name(state.nodes().name(node_id)) {
                    instance.machines.insert(node_id, node);
                    self.faults.set_down(now, node, false);
                }
            }
            instance.up = up.clone();
        }
        let named_keeper = |node| {
            let node_id = state.nodes().find(&node_name(node)).ok()?;
            state.nodes().get(node_id)?.1.keeper
        };
        self.faults.end(now, |node, fault| {
            fault == Fault::KeeperGone
                && (machines[node].keeper_id()).is_some_and(|live| named_keeper(node) == Some(live))
        });
    }

    fn observe_job(
        &mut self,
        now: Time,
        index: InstanceIndex,
        state: &State,
        id: JobId,
        checker: &Checker,
    ) -> SimResult {
        let Some((job, definition)) = state.jobs().get(id) else {
            return Ok(());
        };
        let spec = &definition.spec;
        if spec.kind == JobKind::Exec || matches!(spec.group, Some(GroupRole::Extension(_))) {
            return Ok(());
        }
        let Ok(tag) = spec.name.parse() else {
            return Ok(());
        };
        // A component is traced like a part in a child: its faults explain the end of the whole job.
        let (job_key, is_remote) = (
            (tag, job.index),
            spec.remote_origin.is_some() || spec.is_secondary(),
        );
        let changes = self
            .attempts
            .observe(now, index, job_key, id, job, is_remote);
        Invariant::TrueStatus.require(!changes.is_back_without_requeue, || {
            format!("job {id} is pending again, but was not requeued")
        })?;
        let array = job.index.map(|member| (job.submission, member));
        let (identity, requests) = (JobIdentity { id, array }, &checker.requests);
        let submitted = checker.jobs.submission(tag).filter(|_| !is_remote);
        if changes.has_left_queue {
            self.awaited_jobs.check_dequeue(tag, id)?;
            let held_by = submitted.and_then(|job| job.is_held.then_some(definition.user.uid));
            requests.check_dequeue(identity, held_by, changes.was_active_until)?;
        }
        deadlines::check_time_limit(id, job, spec, submitted)?;
        let Some(submitted) = submitted else {
            return Ok(());
        };
        // Cluster version 1 keeps the rule of release 0.1: the caller's right to an update is checked only
        // when the update is proposed, and the job may start before the update is applied.
        let old_jobs = &mut self.instances[index.0].jobs_of_version_1;
        old_jobs.extend((state.version() == ClusterVersion::V1).then_some(id));
        if !old_jobs.contains(&id) {
            requests.check_time_extension(identity, submitted, &job.events)?;
        }
        requests.check_requeue_count(identity, job)?;
        // A forced recovery may lose a requeue that was acknowledged.
        let lifetime = checker.jobs.submitted_at(tag)..now;
        if !self.faults.occurred(Fault::ForcedRecovery, &lifetime) {
            requests.check_requeue_is_obeyed(identity, job)?;
        }
        changes.node_losses.iter().try_for_each(|attempt| {
            let parts = self.attempts.with_remote_parts(job_key, attempt);
            let may_be_stopping = checker.may_be_stopping(submitted, identity);
            let is_explained = self.explains_node_loss(submitted, may_be_stopping, &parts);
            Invariant::TrueStatus.require(is_explained, || {
                format!("job {id} has lost a node for no reason: {parts:?}")
            })
        })
    }
}

impl InstanceTimeline {
    /// The jobs that may have left the queue, changed or ended since the last call.
    fn changed_jobs(&mut self, state: &State) -> BTreeSet<JobId> {
        let active = state.jobs().active().filter_map(|id| {
            let (job, _) = state.jobs().get(id)?;
            Some((id, (job.events.len(), job.launches, job.state())))
        });
        let mut before = std::mem::replace(&mut self.active, active.collect());
        let moved =
            (self.active.iter()).filter(|&(id, current)| before.remove(id) != Some(*current));
        let mut changed = BTreeSet::from_iter(moved.map(|(&id, _)| id));
        changed.extend(before.into_keys());
        // A job can leave the queue and end within the entries of one turn.
        let after = std::mem::replace(&mut self.job_events_cursor, state.job_events().cursor());
        if after < self.job_events_cursor
            && let Ok(page) = state
                .job_events()
                .read(Some(after), &mut |_| Lookup::Pending)
        {
            let starts = (page.changes.iter()).filter(|change| change.state == JobState::Starting);
            changed.extend(starts.map(|change| change.id));
        }
        changed
    }
}
