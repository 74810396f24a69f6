//! Decides which jobs a parent delegates to which children, and which jobs it recalls.
//!
//! The parent never allocates a child's cores, so a stale view of them does no harm. Each pass goes through
//! the parent's queue in order. A job goes to a child that has idle room for it. Otherwise the job waits
//! in the child with the shortest backlog, whose scheduling policy keeps later jobs from delaying it. If
//! every child that could run a job already has a full backlog, those children are closed to later jobs for
//! the rest of the pass.

mod parts;
mod recalls;
mod target_load;

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use self::target_load::{Fit, TargetLoad};
use super::walk::QueueWalk;
use super::{PlanInput, would_fit};
use crate::policy::{Proposal, StartCounts};
use crate::{
    DelegationAction, DelegationPlan, Job, JobDefinition, JobId, JobSize, LinkId, NamedLayout,
    Node, PartPlan, Resources,
};

/// A pass stops after this much work. One unit is the cost of examining one node.
const MAX_WORK: usize = 2_000_000;
/// The work that it costs to look a job up.
const LOOKUP_WORK: usize = 20;
const TIME_PER_WORK_UNIT: Duration = Duration::from_nanos(25);
/// The most delegations that one pass makes. Further ones would only wait to be committed to the log.
const MAX_DELEGATIONS: usize = 1024;

/// A place where the parent's jobs can run: a child, or the instance's own nodes.
#[derive(Clone, Debug)]
pub struct Target {
    /// The link to the child, or [`LinkId::LOCAL`].
    pub link: LinkId,
    /// The prefix of the target's node names, such as `east/`.
    pub prefix: String,
    /// The target's nodes. A node has a `keeper` if it takes jobs, but the id's value means nothing here.
    pub nodes: Vec<Node>,
    /// The version of the child's node list that `nodes` reflects, from cluster version 2 on. If the child's
    /// nodes have changed since and a job does not fit, the child just returns the job, so that the parent
    /// may send it there again.
    pub inventory_version: Option<u64>,
    /// How many jobs wait in the target's queue. `None` until the parent has heard from the child or has
    /// given up on it. While this is `None`, the child keeps the jobs that were delegated to it.
    pub queued: Option<u64>,
}

/// The state of one pass of [`plan_delegations`].
struct Delegator<'a> {
    input: &'a PlanInput<'a>,
    /// One for each target. A target's index in this list identifies it during the pass.
    loads: Vec<TargetLoad<'a>>,
    /// A cache: for each request hash, how such a job fits in each target.
    fits: BTreeMap<u64, Rc<[Option<Fit>]>>,
    all_nodes: OnceCell<AllNodes>,
    /// The licences that are still available to later jobs.
    licenses: Resources,
    /// Whether a job that was delegated in parts is still waiting for some of its parts to be ready.
    has_waiting_parts: bool,
    /// The jobs that this pass has delegated.
    start_counts: StartCounts,
    actions: Vec<DelegationAction>,
    work: usize,
}

/// The nodes of all targets, sorted by name.
struct AllNodes {
    nodes: Vec<Node>,
    /// The index of each node's target.
    targets: Vec<usize>,
}

/// What the pass did with a job. This decides whether the next job of the same class is considered.
enum Decision {
    Delegated,
    /// The job was not delegated, but the next job of its class may be.
    Skipped,
    /// The job has to wait, and so does the rest of its class.
    Waiting,
}

fn proposal(partition: usize, size: JobSize) -> Proposal {
    Proposal {
        partition,
        size,
        nodes: Vec::new(),
    }
}

/// Decides which jobs to delegate, recall or fail now. Also returns an estimate of how long that took.
pub fn plan_delegations<'a>(
    input: &PlanInput,
    targets: impl Iterator<Item = &'a Target>,
) -> (Vec<DelegationAction>, Duration) {
    let mut delegator = Delegator {
        input,
        loads: targets.map(TargetLoad::new).collect(),
        fits: BTreeMap::new(),
        all_nodes: OnceCell::new(),
        // A child may start a job at any later time, so the job gets no licence that is ever reserved.
        licenses: input
            .table
            .reserved_view(input.now.wall, None, None)
            .free_licenses(input.rules),
        has_waiting_parts: false,
        start_counts: StartCounts::default(),
        actions: Vec::new(),
        work: 0,
    };
    delegator.count_backlogs();
    delegator.delegate();
    delegator.recall();
    let cost = TIME_PER_WORK_UNIT * delegator.work as u32;
    (delegator.actions, cost)
}

impl<'a> Delegator<'a> {
    /// Adds the jobs that were delegated earlier, and have not started, to the loads of their targets.
    fn count_backlogs(&mut self) {
        for load in &self.loads {
            self.work += load.target.nodes.len();
        }
        for (_, delegation) in self.input.table.waiting_delegations() {
            self.has_waiting_parts |= delegation.layout.is_some();
            self.work += LOOKUP_WORK;
            let table = self.input.table;
            let first = table.range(delegation.jobs.clone()).next();
            let first =
                first.and_then(|(id, job)| Some(table.queue_pos(id, job, &table.definition(job)?)));
            for part in delegation.parts.iter().filter(|part| !part.is_ready) {
                let Some(index) = self.target_index(part.link) else {
                    continue;
                };
                self.loads[index].add_waiting(part.weight, delegation.unstarted);
                if let Some(queue_pos) = first {
                    self.loads[index].update_first_waiting(queue_pos);
                }
            }
        }
    }

    /// Whether the queue length of every target is known.
    fn has_heard_from_all(&self) -> bool {
        self.loads.iter().all(|load| load.target.queued.is_some())
    }

    fn target_index(&self, link: LinkId) -> Option<usize> {
        self.loads.iter().position(|load| load.target.link == link)
    }

    /// Goes through the queue in order, and delegates jobs until the children are full or a limit is reached.
    fn delegate(&mut self) {
        let PlanInput { table, blocked, .. } = *self.input;
        let policy = self.input.policy();
        let mut walk = QueueWalk::new(table, table.queue().class_heads());
        let is_open_child = |load: &TargetLoad| load.is_child() && !load.is_closed;
        while self.work < MAX_WORK
            && self.actions.len() < MAX_DELEGATIONS
            && self.loads.iter().any(is_open_child)
            && let Some((queue_pos, class)) = walk.next()
            && let Some((job, definition)) = table.get(queue_pos.1)
        {
            self.work += LOOKUP_WORK;
            let licenses = Resources::from_gres(&definition.spec.request.licenses);
            let is_eligible = !blocked.contains(&queue_pos.1)
                && !definition.spec.is_local_part()
                && !definition.spec.is_local()
                && policy.check_limits(&definition, &self.start_counts).is_ok()
                && policy.allows_min_size(&definition, &self.start_counts);
            let decision = match is_eligible && self.licenses.covers(&licenses) {
                true => self.consider(queue_pos.1, job, &definition),
                false if blocked.contains(&queue_pos.1) => Decision::Skipped,
                false => Decision::Waiting,
            };
            if let Decision::Delegated = decision {
                self.start_counts.count(&definition);
            }
            // Set this job's licences aside even if it has to wait, so that no later job is delegated with
            // them.
            if is_eligible && !licenses.others.is_empty() && self.fits_up_nodes(job, &definition) {
                self.licenses -= &licenses;
            }
            if !matches!(decision, Decision::Waiting) || job.launch_failures.is_some() {
                walk.continue_class(queue_pos, class);
            }
        }
    }

    /// The names of the job's partitions that are not stopped.
    fn started_partitions(&self, definition: &JobDefinition) -> Vec<String> {
        let partitions = self.input.policy().started_partitions(definition.spec);
        partitions.cloned().collect()
    }

    /// How the job fits in each target, by the target's index.
    fn fits(&mut self, definition: &JobDefinition) -> Rc<[Option<Fit>]> {
        let request_hash = definition.class().request_hash;
        if let Some(fits) = self.fits.get(&request_hash) {
            return fits.clone();
        }
        let partitions = self.started_partitions(definition);
        let (request, rules) = (&definition.spec.request, self.input.rules);
        let fit = |load: &TargetLoad| load.fit(request, &partitions, rules, &mut self.work);
        let fits: Rc<[_]> = self.loads.iter().map(fit).collect();
        self.fits.insert(request_hash, fits.clone());
        fits
    }

    /// Chooses a target for one job, and delegates the job if that target is a child.
    fn consider(&mut self, id: JobId, job: &Job, definition: &JobDefinition) -> Decision {
        let fits = self.fits(definition);
        let fitting = (0..fits.len()).filter_map(|index| Some((index, fits[index]?)));
        let mut candidates =
            Vec::from_iter(fitting.filter(|&(index, _)| !self.loads[index].has_refused(job)));
        if candidates.is_empty() {
            return self.consider_parts(id, job, definition);
        }
        let policy = self.input.policy();
        candidates.retain(|(_, fit)| {
            (policy.check_proposal(definition, &self.start_counts, || {
                proposal(fit.partition, fit.size)
            }))
            .is_ok()
        });
        // Keep an array in one child for as long as possible, so that one delegation covers many of its
        // members.
        let last_plan = self.extendable_plan(id, job);
        let last_link = last_plan.map(|plan| plan.parts[0].part.link);
        let accepting = candidates
            .iter()
            .filter(|(index, fit)| self.loads[*index].accepts(fit));
        let best = accepting.max_by_key(|&&(index, fit)| {
            let load = &self.loads[index];
            let is_idle = load.is_idle_for(&fit);
            let is_last = last_link == Some(load.target.link);
            let score = match is_idle {
                true => load.idle_cores,
                false => load.relative_headroom(),
            };
            (is_idle, load.is_child(), is_last, score, Reverse(index))
        });
        let Some(&(index, fit)) = best else {
            for (index, _) in candidates {
                self.loads[index].is_closed = true;
            }
            return Decision::Waiting;
        };
        self.loads[index].add_waiting(fit.weight, 1);
        self.loads[index].update_first_waiting(self.input.table.queue_pos(id, job, definition));
        if !self.loads[index].is_child() {
            return Decision::Skipped;
        }
        self.count_load(definition, fit.partition, fit.size);
        let load = &self.loads[index];
        let extends_last = last_link == Some(load.target.link);
        match self.actions.last_mut() {
            Some(DelegationAction::Delegate(plan)) if extends_last => plan.jobs.end += 1,
            _ => {
                let request = &definition.spec.request;
                let request = load.translate_request(request, fit.partition, self.input.rules);
                let parts = vec![load.plan_part(fit.weight, Vec::new(), request)];
                self.push_delegation(id, job, fit.partition, fit.size, parts, None);
            }
        }
        Decision::Delegated
    }

    /// Counts a job that is delegated against its limits. Returns false, and counts nothing, if they have no
    /// room for it.
    fn count_load(&mut self, definition: &JobDefinition, partition: usize, size: JobSize) -> bool {
        let policy = self.input.policy();
        let load =
            policy.check_proposal(definition, &self.start_counts, || proposal(partition, size));
        load.map(|load| self.start_counts.count_load(policy, load.as_ref()))
            .is_ok()
    }

    /// The last planned delegation, if this job could become its next member.
    fn extendable_plan(&self, id: JobId, job: &Job) -> Option<&DelegationPlan> {
        let DelegationAction::Delegate(plan) = self.actions.last()? else {
            return None;
        };
        let key = |job: &Job| (job.submission, job.update_id, job.attempts);
        let is_next = plan.jobs.end == id.0 && plan.layout.is_none();
        (is_next && key(self.input.table.get(JobId(id.0 - 1))?.0) == key(job)).then_some(plan)
    }

    fn push_delegation(
        &mut self,
        id: JobId,
        job: &Job,
        partition: usize,
        size: JobSize,
        parts: Vec<PartPlan>,
        layout: Option<NamedLayout>,
    ) {
        let plan = DelegationPlan {
            jobs: id.0..id.0 + 1,
            update_id: job.update_id,
            partition,
            size,
            parts,
            layout,
        };
        self.actions.push(DelegationAction::Delegate(plan));
    }

    fn all_nodes(&self) -> &[Node] {
        &self.nodes_and_targets().nodes
    }

    fn nodes_and_targets(&self) -> &AllNodes {
        self.all_nodes.get_or_init(|| {
            let mut all = Vec::new();
            for (index, load) in self.loads.iter().enumerate() {
                all.extend((load.target.nodes.iter()).map(|node| (node.clone(), index)));
            }
            all.sort_by(|(a, _), (b, _)| a.by_name(b));
            let (nodes, targets) = all.into_iter().unzip();
            AllNodes { nodes, targets }
        })
    }

    fn fits_up_nodes(&mut self, job: &Job, definition: &JobDefinition) -> bool {
        self.work += self.all_nodes().len();
        let (rules, nodes) = (self.input.rules, self.all_nodes());
        would_fit(job, definition.spec, rules, nodes, Node::takes_jobs)
    }

    /// Whether some children have refused the job, and the job does not fit on the remaining nodes.
    fn fits_only_refusing_children(&self, job: &Job, definition: &JobDefinition) -> bool {
        let refusing = Vec::from_iter(self.loads.iter().filter(|load| load.has_refused(job)));
        let is_elsewhere = |node: &Node| !refusing.iter().any(|load| load.has_node(node));
        let (spec, rules) = (definition.spec, self.input.rules);
        !refusing.is_empty() && !would_fit(job, spec, rules, self.all_nodes(), is_elsewhere)
    }
}
