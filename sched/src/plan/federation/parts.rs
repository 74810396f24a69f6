//! Delegates jobs that fit in no single target, which is a child or the parent's own nodes. Such a job is
//! split into one part for each target that it uses. The parent chooses the nodes. Each part waits for its
//! nodes in its child's queue, and then keeps them until all parts are ready.
//!
//! Two such jobs could deadlock, each keeping nodes that the other needs. So only one at a time may wait for
//! busy nodes. Any other such job is tried only on idle nodes, and gives them up if it does not start soon.
//!
//! Nodes are idle from when the first part is ready until the last is. To keep that time short, the job stays
//! with the parent until no earlier job waits in the children that it uses. In those children, its parts go
//! ahead of the parent's other jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::target_load::{TargetLoad, weight_in_cores};
use super::{AllNodes, Decision, Delegator, LOOKUP_WORK};
use crate::matcher::{NodeMatcher, Offer};
use crate::node::find_node;
use crate::{
    Delegation, DelegationAction, Job, JobDefinition, JobId, NamedLayout, Node, PartPlan, Per,
    ResourceRequest, Resources, hostlist,
};

/// How long a split job may keep some nodes while it waits for others, unless it is the oldest such job.
const PARTS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the oldest split job keeps its choice of nodes before it may move to others that have come
/// free.
const MIN_WAIT_BEFORE_MOVE: Duration = Duration::from_secs(1);
/// How long after its parts came back a job may again wait for busy nodes. The nodes that it has just freed
/// look busy for a moment, which would mislead the choice of new nodes.
const RETRY_DELAY: Duration = Duration::from_millis(500);

impl Delegator<'_> {
    /// Delegates a split job: on idle nodes if possible, and otherwise on busy ones if the job may wait.
    /// Fails the job if it needs children that have refused it.
    pub(super) fn consider_parts(
        &mut self,
        id: JobId,
        job: &Job,
        definition: &JobDefinition,
    ) -> Decision {
        self.work += LOOKUP_WORK * self.all_nodes().len();
        if self.fits_only_refusing_children(job, definition) {
            self.actions.push(DelegationAction::Fail(id));
            return Decision::Skipped;
        }
        let is_usable = |load: &TargetLoad| !load.has_refused(job) && !load.is_closed;
        let failures = job.launch_failures.as_ref();
        let returned_at = failures.and_then(|failures| failures.parts_returned_at);
        let may_wait = !self.has_waiting_parts
            && returned_at.is_none_or(|time| self.input.now.uptime >= time + RETRY_DELAY);
        let idle = self.place(definition, |node, load| {
            (is_usable(load) && load.idle_cores > 0).then_some(&node.free)
        });
        let queue_pos = self.input.table.queue_pos(id, job, definition);
        let on_busy_nodes = || {
            self.place(definition, |node, load| {
                (is_usable(load) && !load.has_waiting_before(queue_pos))
                    .then_some(&node.profile.capacity)
            })
        };
        let placement = idle.or_else(|| may_wait.then(on_busy_nodes).flatten());
        let Some((matcher, offers)) = placement.filter(|_| self.has_heard_from_all()) else {
            return Decision::Waiting;
        };
        let size = matcher.size_of(self.all_nodes(), &offers);
        if !self.count_load(definition, matcher.choice.partition, size) {
            return Decision::Waiting;
        }
        let (parts, layout) = self.split_into_parts(&matcher, &offers);
        for PartPlan { part, .. } in &parts {
            if let Some(index) = self.target_index(part.link) {
                self.loads[index].add_waiting(part.weight, 1);
            }
        }
        self.has_waiting_parts = true;
        self.push_delegation(id, job, matcher.choice.partition, size, parts, Some(layout));
        Decision::Delegated
    }

    /// Places the job on the nodes of all targets, taking the least busy first. `room` gives the resources
    /// that the job may use on a node of a target, or `None` to leave the node out.
    fn place<'b, 'c>(
        &'c self,
        definition: &JobDefinition<'b>,
        room: impl Fn(&'c Node, &TargetLoad) -> Option<&'c Resources>,
    ) -> Option<(NodeMatcher<'b>, Vec<Offer>)> {
        let AllNodes { nodes, targets } = self.nodes_and_targets();
        let mut order = Vec::from_iter(0..nodes.len());
        order.sort_by_key(|&position| {
            let Node { free, profile, .. } = &nodes[position];
            Reverse(u64::from(free.cores) * 1024 / u64::from(profile.capacity.cores.max(1)))
        });
        let mut matcher = NodeMatcher::new(&definition.spec.request, nodes);
        let partitions = self.started_partitions(definition);
        let offers = matcher.find_choice(&partitions, self.input.rules, |matcher| {
            matcher.place(order.iter().copied(), |position| {
                let node = Some(&nodes[position]).filter(|node| node.takes_jobs())?;
                matcher.offer(position, node, room(node, &self.loads[targets[position]])?)
            })
        })?;
        Some((matcher, offers))
    }

    /// Groups the chosen nodes by target. Returns a plan for each target's part, and the layout of the whole
    /// job.
    fn split_into_parts(
        &self,
        matcher: &NodeMatcher,
        offers: &[Offer],
    ) -> (Vec<PartPlan>, NamedLayout) {
        let AllNodes { nodes, targets } = self.nodes_and_targets();
        let name = |offer: &Offer| &*nodes[offer.position].profile.name;
        let mut by_target = BTreeMap::<usize, Vec<u32>>::new();
        for (position, offer) in (0..).zip(offers) {
            let target = targets[offer.position];
            by_target.entry(target).or_default().push(position);
        }
        let parts = by_target.into_iter().map(|(index, positions)| {
            let load = &self.loads[index];
            let part_offers = positions.iter().map(|&position| &offers[position as usize]);
            let name_in_child = |offer: &Offer| &name(offer)[load.target.prefix.len()..];
            let mut request = ResourceRequest {
                nodes: Some(positions.len() as u32),
                max_nodes: None,
                tasks: Some(part_offers.clone().map(|offer| offer.tasks).sum()),
                hosts: Some(hostlist::fold(part_offers.clone().map(name_in_child))),
                host_tasks: part_offers.clone().map(|offer| offer.tasks).collect(),
                excluded: None,
                constraint: None,
                ..matcher.request.clone()
            };
            if let Some(gpus) = &mut request.gpus
                && gpus.per == Per::Job
            {
                // An exclusive job is offered all GPUs of its nodes, which may be more than its tasks imply.
                gpus.count = match matcher.request.refinements.tasks_per_gpu {
                    Some(each) => {
                        part_offers.clone().map(|offer| offer.tasks).sum::<u32>() / each.max(1)
                    }
                    None => part_offers.clone().map(|offer| offer.gpus).sum(),
                };
            }
            let weight = weight_in_cores(matcher, nodes, part_offers);
            load.plan_part(weight, positions, Some(Box::new(request)))
        });
        let named_layout = NamedLayout {
            nodelist: hostlist::fold(offers.iter().map(name)),
            tasks: offers.iter().map(|offer| offer.tasks).collect(),
        };
        (parts.collect(), named_layout)
    }

    /// Whether to recall a job that still waits for some of its parts. That is so if:
    /// - one of its nodes no longer takes jobs;
    /// - it is not the oldest split job, and has waited for `PARTS_TIMEOUT`; or
    /// - it is the oldest, and could start now by swapping a busy node for idle ones.
    pub(super) fn should_recall_parts(
        &mut self,
        delegation: &Delegation,
        named_layout: &NamedLayout,
        definition: &JobDefinition,
        is_oldest: bool,
    ) -> bool {
        self.work += LOOKUP_WORK * self.all_nodes().len();
        if !self.has_heard_from_all() {
            return false;
        }
        let nodes = self.all_nodes();
        let age = self.input.now.uptime.saturating_sub(delegation.created_at);
        let names = hostlist::expand(&named_layout.nodelist).unwrap_or_default();
        let find =
            |name: &String| find_node(nodes, name).filter(|&position| nodes[position].takes_jobs());
        let Some(chosen) = names.iter().map(find).collect::<Option<Vec<_>>>() else {
            return true;
        };
        if !is_oldest || age < MIN_WAIT_BEFORE_MOVE {
            return !is_oldest && age >= PARTS_TIMEOUT;
        }
        let ready_parts = delegation.parts.iter().filter(|part| part.is_ready);
        let ready = ready_parts.flat_map(|part| &part.positions);
        let ready_names = BTreeSet::from_iter(ready.map(|&position| &names[position as usize]));
        // Free resources are usable only in a target where no job waits, except perhaps this job's own part.
        let better = self.place(definition, |node, load| match load.target.queued? {
            _ if ready_names.contains(&node.profile.name) => Some(&node.profile.capacity),
            queued => (queued <= 1).then_some(&node.free),
        });
        let is_stuck = |&position: &usize| {
            !ready_names.contains(&nodes[position].profile.name)
                && nodes[position].free != nodes[position].profile.capacity
        };
        let mut stuck = chosen.into_iter().filter(is_stuck);
        better.is_some_and(|(_, offers)| {
            let kept = BTreeSet::from_iter(offers.iter().map(|offer| offer.position));
            stuck.any(|position| !kept.contains(&position))
        })
    }
}
