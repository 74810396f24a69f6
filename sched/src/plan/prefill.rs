//! Plans prefill: sends jobs from the front of the queue to nodes that finish their jobs quickly.
//!
//! A node gets as many jobs as it has finished in the last one to two `WINDOW`s, so the last of them waits
//! about that long. It never has more than `MAX_JOBS_PER_CORE` for each core.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use banyan_base::NodeId;

use super::PlanInput;
use super::reserved::MARGIN;
use super::walk::QueueWalk;
use crate::accounts::JobLoad;
use crate::matcher::{NodeMatcher, to_layout};
use crate::policy::{Proposal, StartCounts};
use crate::table::ReservedView;
use crate::{Choice, JobId, Node, Placement, Resources};

/// Completions are counted in windows of this length. The current window and the previous one count as
/// recent.
const WINDOW: Duration = Duration::from_millis(250);
/// A node is fast if it has recently finished at least `2 × cores + MIN_EXTRA_COMPLETIONS` jobs.
const MIN_EXTRA_COMPLETIONS: u32 = 4;
const MAX_JOBS_PER_CORE: u32 = 48;
/// Bounds the size of the log entry.
const MAX_PLACEMENTS: usize = 4096;
/// Bounds the search through the queue.
const MAX_CLASSES_SKIPPED: usize = 64;

/// How many jobs each node has recently finished, which decides how many prefilled jobs the node gets. This
/// is soft state.
#[derive(Default)]
pub struct CompletionRates {
    /// The number of the current window: `uptime / WINDOW`.
    window: u128,
    /// Each node's completions in the current window, and in the previous one.
    counts: BTreeMap<NodeId, [u32; 2]>,
}

impl CompletionRates {
    /// Moves on to the uptime `now`, and forgets completions that are no longer recent.
    pub fn advance(&mut self, now: Duration) {
        let window = now.as_millis() / WINDOW.as_millis();
        match window.saturating_sub(std::mem::replace(&mut self.window, window)) {
            0 => {}
            1 => self.counts.retain(|_, counts| {
                *counts = [0, counts[0]];
                counts[1] > 0
            }),
            _ => self.counts.clear(),
        }
    }

    /// Records that the node has finished a job.
    pub fn record_completion(&mut self, node: NodeId) {
        self.counts.entry(node).or_default()[0] += 1;
    }

    /// Forgets the node's completions. Call this when the node retracts a job, which shows that the node is
    /// slower than its count suggests.
    pub fn reset(&mut self, node: NodeId) {
        self.counts.remove(&node);
    }

    /// How many prefilled jobs the node may have at once, or `None` if it is not fast or takes no jobs.
    fn prefill_depth(&self, node: &Node) -> Option<u32> {
        let completions: u32 = self.counts.get(&node.id)?.iter().sum();
        let cores = node.profile.capacity.cores;
        (node.takes_jobs() && completions >= 2 * cores + MIN_EXTRA_COMPLETIONS)
            .then(|| completions.min(MAX_JOBS_PER_CORE * cores))
    }
}

/// A fast node, which can take prefilled jobs.
struct PrefillNode {
    position: usize,
    /// The resources that the node's prefilled jobs may use.
    capacity: Resources,
    jobs_wanted: u32,
}

/// Marks the `placements` on fast nodes as prefilled where possible, and adds further jobs from the queue.
/// `loads` is what the `placements` count for.
pub(super) fn plan(
    input: &PlanInput,
    nodes: &[Node],
    rates: &CompletionRates,
    loads: &[JobLoad],
    placements: &mut Vec<Placement>,
) {
    if rates.counts.is_empty() {
        return;
    }
    let (table, policy) = (input.table, input.policy());
    let as_fast_node = |(position, node): (usize, &Node)| {
        let depth = rates
            .prefill_depth(node)
            .filter(|_| !table.has_suspended_jobs(node.id))?;
        let fast_node = PrefillNode {
            position,
            capacity: table.prefill_capacity(node.id, &node.profile.capacity),
            jobs_wanted: depth.saturating_sub(table.prefilled_count(node.id)),
        };
        Some((node.id, fast_node))
    };
    let mut by_id = BTreeMap::from_iter(nodes.iter().enumerate().filter_map(as_fast_node));
    let (mut start_counts, mut placed) = (StartCounts::default(), BTreeSet::new());
    // A job that was placed on a free core of a fast node is prefilled too, because the resources of a normal
    // launch are taken out of what prefilled jobs may use. A node that gets any other job gets no more
    // prefill in this pass.
    for placement in placements.iter_mut() {
        let first_node = placement.layout.nodes().next();
        if let Some(fast_node) = first_node.and_then(|node| by_id.get_mut(&node))
            && table.may_prefill(placement.job)
            && placement.victims.is_empty()
            && placement.reservation.is_none()
            && !reserved_for(input, placement.job, placement.choice)
                .touches(nodes[fast_node.position].id)
        {
            placement.is_prefilled = true;
            fast_node.jobs_wanted = fast_node.jobs_wanted.saturating_sub(1);
        } else {
            let components = placement
                .components
                .iter()
                .flat_map(|component| component.layout.nodes());
            for node in placement
                .layout
                .nodes()
                .chain(placement.spares.nodes())
                .chain(components)
            {
                by_id.remove(&node);
            }
        }
        if let Some((_, definition)) = table.get(placement.job) {
            start_counts.count(&definition);
        }
        placed.insert(placement.job);
    }

    let mut fast_nodes =
        VecDeque::from_iter(by_id.into_values().filter(|node| node.jobs_wanted > 0));
    for load in loads {
        start_counts.count_load(policy, Some(load));
    }
    let mut walk = QueueWalk::new(table, table.queue().class_heads());
    let mut skipped = 0;
    while !fast_nodes.is_empty()
        && placements.len() < MAX_PLACEMENTS
        && skipped < MAX_CLASSES_SKIPPED
        && let Some((queue_pos @ (_, id), class)) = walk.next()
        && let Some((_, definition)) = input.table.get(id)
    {
        if placed.contains(&id) || input.blocked.contains(&id) {
            walk.continue_class(queue_pos, class);
        } else if policy.check_limits(&definition, &start_counts).is_err()
            || !policy.allows_min_size(&definition, &start_counts)
            || class.is_reserved
        {
            skipped += 1;
        } else if let Some(placement) = place(input, id, nodes, &mut fast_nodes, &mut start_counts)
        {
            placements.push(placement);
            start_counts.count(&definition);
            walk.continue_class(queue_pos, class);
        } else {
            // This job has to wait, so no later job may be prefilled on the nodes of its partitions.
            for name in &definition.spec.partitions {
                if let Some(partition) = input.rules.partition_index(name) {
                    fast_nodes
                        .retain(|node| !nodes[node.position].profile.is_in_partition(partition));
                }
            }
            skipped += 1;
        }
    }
}

/// The reservations that the job could run into if it were prefilled with this choice.
fn reserved_for<'a>(input: &PlanInput<'a>, id: JobId, choice: Choice) -> ReservedView<'a> {
    let limit = input
        .table
        .spec(id)
        .and_then(|spec| input.rules.partitions[choice.partition].time_limit(spec.time_limit));
    input
        .table
        .reserved_for_prefill(input.now.wall, limit, MARGIN)
}

/// Places the job on the first suitable node of `fast_nodes`, and moves that node to the back. Adds the job's
/// load to `planned`.
fn place(
    input: &PlanInput,
    id: JobId,
    nodes: &[Node],
    fast_nodes: &mut VecDeque<PrefillNode>,
    planned: &mut StartCounts,
) -> Option<Placement> {
    let (table, rules, policy) = (input.table, input.rules, input.policy());
    let (job, definition) = table.get(id).filter(|_| table.may_prefill(id))?;
    let mut matcher = NodeMatcher::for_job(job, &definition.spec.request, nodes);
    matcher.find_choice(&definition.spec.partitions, rules, |matcher| {
        let choice = matcher.choice;
        if !policy.starts_jobs(&rules.partitions[choice.partition].name) {
            return None;
        }
        let reserved = reserved_for(input, id, choice);
        let offer = |node: &PrefillNode| {
            let offer = matcher.offer(node.position, &nodes[node.position], &node.capacity);
            offer.filter(|_| !reserved.touches(nodes[node.position].id))
        };
        let index = fast_nodes.iter().position(|node| offer(node).is_some())?;
        let position = fast_nodes[index].position;
        let offers = matcher.place([position].into_iter(), |_| offer(&fast_nodes[index]))?;
        let proposal = || Proposal {
            partition: choice.partition,
            size: matcher.size_of(nodes, &offers),
            nodes: vec![nodes[position].id],
        };
        let load = policy.check_proposal(&definition, planned, proposal).ok()?;
        planned.count_load(policy, load.as_ref());
        let mut fast_node = fast_nodes.remove(index)?;
        if fast_node.jobs_wanted > 1 {
            fast_node.jobs_wanted -= 1;
            fast_nodes.push_back(fast_node);
        }
        Some(Placement {
            job: id,
            update_id: job.update_id,
            choice,
            layout: to_layout(nodes, &offers),
            is_prefilled: true,
            ..Placement::default()
        })
    })
}
