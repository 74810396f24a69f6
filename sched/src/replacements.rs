//! Decisions during a launch: which nodes replace those that have failed, and which candidates get the tasks.

use std::collections::BTreeMap;

use banyan_base::NodeId;

use crate::matcher::{NodeMatcher, Offer, to_layout};
use crate::table::Claim;
use crate::{
    Candidate, Event, Job, JobDefinition, JobId, JobReason, JobTable, Launch, LaunchFailures,
    Layout, Node, NodeCatalog, ResourceRequest, Resources, Rules, Stamp, count, would_fit,
};

/// A job fails once this many of its launches have run short of nodes after a node missed the launch timeout
/// or did not answer.
const MAX_STALLED_LAUNCHES: u32 = 3;
/// A job fails after `2 × N + EXTRA_NODE_FAILURES` node failures during launch, where N is its node count,
/// because the job is then the likely cause. So a small job cannot drain a large instance by failing the
/// prolog on one node after another.
const EXTRA_NODE_FAILURES: u32 = 6;

impl LaunchFailures {
    /// Whether a job of `node_count` nodes has had so many node failures that it is not tried again.
    pub(crate) fn are_too_many(&self, node_count: u32) -> bool {
        self.node_failures >= 2 * node_count + EXTRA_NODE_FAILURES
    }
}

impl Job {
    /// Why a node was last dropped from one of the job's launches.
    pub(crate) fn last_launch_fault(&self) -> Option<&JobReason> {
        self.events.iter().rev().find_map(|(_, event)| match event {
            Event::Replace(reason) => Some(reason),
            _ => None,
        })
    }
}

/// What to do about a launch that has too few nodes left.
#[derive(Debug)]
pub enum ReplacementPlan {
    /// Add these nodes to the launch as candidates.
    Add(Layout),
    /// Put the job back in the queue.
    ReturnToQueue,
    /// Fail the job, for this reason.
    Fail(String),
}

/// Decides what to do about a launch that has too few nodes left. If the plan adds nodes, the resources that
/// the job takes on them are subtracted from the free resources in `nodes`.
pub fn plan_replacements(
    table: &JobTable,
    now: Stamp,
    id: JobId,
    rules: &Rules,
    nodes: &mut [Node],
) -> ReplacementPlan {
    let Some((job, JobDefinition { spec, .. })) = table.get(id) else {
        return ReplacementPlan::ReturnToQueue;
    };
    let (Some(launch), Some(failures), Some(allocation)) =
        (job.launch(), &job.launch_failures, &job.allocation)
    else {
        return ReplacementPlan::ReturnToQueue;
    };
    let claim = table.claim(now, id, allocation);
    let reason = if failures.are_too_many(launch.node_count) {
        format!(
            "nodes have refused it {}",
            count(failures.node_failures, "time")
        )
    } else if let Some(layout) = find_replacements(job, &claim, &spec.request, rules, nodes) {
        return ReplacementPlan::Add(layout);
    } else if !failures.excluded.is_empty() && !would_fit(job, spec, rules, nodes, |_| true) {
        "too few nodes have its directory".to_owned()
    } else if failures.stalls + u32::from(launch.has_stalled) >= MAX_STALLED_LAUNCHES {
        format!("{MAX_STALLED_LAUNCHES} launches have stalled")
    } else {
        return ReplacementPlan::ReturnToQueue;
    };
    let last_fault = job.last_launch_fault().map(|fault| format!("; {fault}"));
    ReplacementPlan::Fail(reason + &last_fault.unwrap_or_default())
}

fn candidate_offer(
    matcher: &NodeMatcher,
    nodes: &[Node],
    position: usize,
    candidate: &Candidate,
) -> Offer {
    let Candidate { tasks, gpus, .. } = *candidate;
    Offer {
        position,
        tasks,
        gpus,
        counts_toward: matcher.counts_toward(&nodes[position]),
    }
}

/// Distributes a job's tasks over the candidates that `is_usable` accepts. Spares are used only if the other
/// candidates are not enough. Returns `None` if there is no room for all tasks.
pub fn distribute_tasks(
    request: &ResourceRequest,
    launch: &Launch,
    rules: &Rules,
    catalog: &impl NodeCatalog,
    is_usable: impl Fn(NodeId) -> bool,
) -> Option<Layout> {
    let candidates = launch.candidates.iter().filter(|(id, _)| is_usable(**id));
    let as_node = |(&id, candidate): (&NodeId, &Candidate)| {
        Some(Node {
            id,
            profile: catalog.profile(id)?.clone(),
            keeper: Some(candidate.keeper),
            free: Resources::default(),
        })
    };
    let mut nodes: Vec<_> = candidates.filter_map(as_node).collect();
    nodes.sort_by(Node::by_name);
    let mut matcher = NodeMatcher::new(request, &nodes);
    matcher.choose(launch.choice, rules);
    matcher.fix_node_count(launch.node_count);
    let place = |takes_spares: bool| {
        matcher.place(0..nodes.len(), |position| {
            let candidate = &launch.candidates[&nodes[position].id];
            (takes_spares || !candidate.is_spare)
                .then(|| candidate_offer(&matcher, &nodes, position, candidate))
        })
    };
    Some(to_layout(&nodes, &place(false).or_else(|| place(true))?))
}

/// Finds the fewest free nodes that give a starting job room for all its tasks again, and subtracts what the
/// job takes on them from the free resources in `nodes`. Returns `None` if the free nodes are not enough.
fn find_replacements(
    job: &Job,
    claim: &Claim,
    request: &ResourceRequest,
    rules: &Rules,
    nodes: &mut [Node],
) -> Option<Layout> {
    let (launch, mut matcher) = (job.launch()?, NodeMatcher::for_job(job, request, nodes));
    matcher.choose(launch.choice, rules);
    matcher.fix_node_count(launch.node_count);
    // Any other node would leave a gap among consecutive ones.
    let is_fresh = |(_, node): &(usize, &Node)| {
        node.takes_jobs()
            && !request.refinements.is_contiguous
            && !launch.candidates.contains_key(&node.id)
            && !launch.dropped.contains(&node.id)
    };
    let fresh = nodes.iter().enumerate().filter(is_fresh);
    let offers = fresh.filter_map(|(position, node)| {
        matcher.offer(
            position,
            node,
            &claim.room(node.id, &node.profile.capacity, node.free.clone())?,
        )
    });
    let mut added =
        matcher.replacements(offers, launch.max_tasks_per_node, launch.max_gpus_per_node);
    let suffices = |count: usize| {
        let added =
            BTreeMap::from_iter(added[..count].iter().map(|extra| (extra.position, *extra)));
        let offer = |position: usize| match launch.candidates.get(&nodes[position].id) {
            Some(candidate) => Some(candidate_offer(&matcher, nodes, position, candidate)),
            None => added.get(&position).copied(),
        };
        matcher.place(0..nodes.len(), offer).is_some()
    };
    let counts = Vec::from_iter(0..=added.len());
    added.truncate(*counts.get(counts.partition_point(|&count| !suffices(count)))?);
    added.sort_unstable_by_key(|extra| extra.position);
    for &offer in &added {
        let resources = matcher.resources_for(nodes, offer);
        nodes[offer.position].free.take(&resources);
    }
    Some(to_layout(nodes, &added))
}
