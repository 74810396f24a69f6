//! Tracks how much more work one target (a child, or the parent's own nodes) should get, and works out how a
//! job fits there.

use std::collections::BTreeSet;

use super::Target;
use crate::matcher::{NodeMatcher, Offer};
use crate::queue::QueuePos;
use crate::{
    Job, JobSize, LinkId, Node, Part, PartPlan, ResourceRequest, Resources, Rules, hostlist,
};

/// A child gets waiting jobs for up to `its free cores + BACKLOG_FACTOR × its total cores`. The child then
/// does not run out of work while the next message is on its way, and has jobs to backfill with.
const BACKLOG_FACTOR: i64 = 4;
/// The most unstarted jobs that one child gets, however many cores it has.
const MAX_BACKLOG: u32 = 16_384;

/// The load of one target during a pass of the delegation planner.
pub struct TargetLoad<'a> {
    pub target: &'a Target,
    /// The total cores of the target's nodes that take jobs.
    cores: i64,
    /// The target's free cores that no job waits for.
    pub idle_cores: i64,
    /// How much more work the target may get, in cores. See `BACKLOG_FACTOR`.
    headroom: i64,
    /// How many jobs were assigned to the target and have not started.
    backlog: u32,
    /// How many jobs wait in the target's queue, less those for which the pass has found another target.
    pub queued: u64,
    /// The earliest position, in the parent's queue, of the delegated jobs that wait in this child.
    first_waiting: Option<QueuePos>,
    /// Whether an earlier job waits for room here, so that later jobs must stay out.
    pub is_closed: bool,
}

/// How a request fits in a target.
#[derive(Clone, Copy)]
pub struct Fit {
    /// The index of the parent's partition in which it fits.
    pub partition: usize,
    /// Whether it fits in the resources that are free now.
    pub fits_now: bool,
    /// How many cores the job makes unavailable to others, from [`weight_in_cores`].
    pub weight: u64,
    /// What the job would hold if the target were idle.
    pub size: JobSize,
}

/// How many cores a job makes unavailable to others, and at least 1. On each node this is
/// `the node's cores × the job's largest fraction of cores, memory or GPUs`. For example, a job with one core
/// and half the memory of a 32-core node weighs 16.
pub fn weight_in_cores<'a>(
    matcher: &NodeMatcher,
    nodes: &[Node],
    offers: impl IntoIterator<Item = &'a Offer>,
) -> u64 {
    let weights = offers.into_iter().map(|&offer| {
        let capacity = &nodes[offer.position].profile.capacity;
        let allocated = matcher.resources_for(nodes, offer);
        let in_cores = |part: u64, total: u64| {
            (u128::from(part) * u128::from(capacity.cores) / u128::from(total.max(1))) as u64
        };
        let others = in_cores(allocated.memory, capacity.memory)
            .max(in_cores(allocated.gpus.into(), capacity.gpus.into()));
        others.max(allocated.cores.into())
    });
    weights.sum::<u64>().max(1)
}

impl<'a> TargetLoad<'a> {
    pub fn new(target: &'a Target) -> Self {
        let (mut cores, mut free) = (0, 0);
        for node in target.nodes.iter().filter(|node| node.takes_jobs()) {
            cores += i64::from(node.profile.capacity.cores);
            free += i64::from(node.free.cores);
        }
        Self {
            target,
            cores,
            idle_cores: if target.queued == Some(0) { free } else { 0 },
            headroom: free + BACKLOG_FACTOR * cores,
            backlog: 0,
            queued: target.queued.unwrap_or(0),
            first_waiting: None,
            is_closed: false,
        }
    }

    pub fn is_child(&self) -> bool {
        self.target.link != LinkId::LOCAL
    }

    /// Whether this target is a child, and has the node.
    pub fn has_node(&self, node: &Node) -> bool {
        self.is_child() && node.profile.name.starts_with(&self.target.prefix)
    }

    pub fn has_refused(&self, job: &Job) -> bool {
        let failures = job.launch_failures.as_ref();
        failures.is_some_and(|failures| failures.refused_by.contains(&self.target.link))
    }

    /// Counts `jobs` more waiting jobs of this weight. Each job reduces `headroom` by
    /// `min(weight, half the target's cores)`, so that a wide job leaves room for smaller ones to backfill.
    pub fn add_waiting(&mut self, weight: u64, jobs: u32) {
        self.idle_cores -= weight as i64 * i64::from(jobs);
        self.headroom -= (weight as i64).min((self.cores + 1) / 2) * i64::from(jobs);
        self.backlog += jobs;
    }

    pub fn update_first_waiting(&mut self, queue_pos: QueuePos) {
        if self.is_child() {
            let first = self.first_waiting.get_or_insert(queue_pos);
            *first = queue_pos.min(*first);
        }
    }

    pub fn has_waiting_before(&self, queue_pos: QueuePos) -> bool {
        self.first_waiting.is_some_and(|first| first < queue_pos)
    }

    pub fn is_idle_for(&self, fit: &Fit) -> bool {
        fit.fits_now && self.idle_cores >= fit.weight as i64
    }

    /// Whether the target should get the job now. The instance's own scheduler sees the whole queue and needs
    /// no backlog, so the local target accepts a job only if it has idle room for it.
    pub fn accepts(&self, fit: &Fit) -> bool {
        let takes_backlog = self.is_child() && self.headroom > 0;
        !self.is_closed && self.backlog < MAX_BACKLOG && (takes_backlog || self.is_idle_for(fit))
    }

    /// The headroom per core, times 1024. A larger value means a shorter backlog for the target's size.
    pub fn relative_headroom(&self) -> i64 {
        self.headroom * 1024 / self.cores.max(1)
    }

    /// How the request fits on the target's nodes that take jobs, in the first of `partitions` where it would
    /// fit if they were idle. Adds the cost of the search to `work`.
    pub fn fit(
        &self,
        request: &ResourceRequest,
        partitions: &[String],
        rules: &Rules,
        work: &mut usize,
    ) -> Option<Fit> {
        let nodes = &self.target.nodes;
        let mut matcher = NodeMatcher::new(request, nodes);
        *work += super::LOOKUP_WORK * (1 + matcher.names_resolved);
        matcher.find_choice(partitions, rules, |matcher| {
            let mut place = |room: fn(&Node) -> &Resources| {
                matcher.place(0..nodes.len(), |position| {
                    *work += 1;
                    let node = Some(&nodes[position]).filter(|node| node.takes_jobs())?;
                    matcher.offer(position, node, room(node))
                })
            };
            let offers = place(|node| &node.profile.capacity)?;
            Some(Fit {
                partition: matcher.choice.partition,
                fits_now: place(|node| &node.free).is_some(),
                weight: weight_in_cores(matcher, nodes, &offers),
                size: matcher.size_of(nodes, &offers),
            })
        })
    }

    pub fn plan_part(
        &self,
        weight: u64,
        positions: Vec<u32>,
        request: Option<Box<ResourceRequest>>,
    ) -> PartPlan {
        let part = Part {
            link: self.target.link,
            prefix: self.target.prefix.clone(),
            weight,
            positions,
            is_ready: false,
        };
        PartPlan {
            part,
            request,
            inventory_version: self.target.inventory_version,
        }
    }

    /// Rewrites a request for the child: the result uses the child's node names, and keeps to the nodes and
    /// the node limit of the parent's partition. Returns `None` if the request needs no change.
    pub fn translate_request(
        &self,
        request: &ResourceRequest,
        partition: usize,
        rules: &Rules,
    ) -> Option<Box<ResourceRequest>> {
        let names = |list: &Option<String>| {
            hostlist::expand(list.as_deref().unwrap_or_default()).unwrap_or_default()
        };
        let to_child_list = |names: &mut dyn Iterator<Item = &String>| {
            let own = names.filter_map(|name| name.strip_prefix(&self.target.prefix));
            Some(hostlist::fold(own)).filter(|list| !list.is_empty())
        };
        let (mut hosts, excluded) = (names(&request.hosts), names(&request.excluded));
        let profiles = self.target.nodes.iter().map(|node| &node.profile);
        let inside = profiles
            .clone()
            .filter(|profile| profile.is_in_partition(partition));
        let mut allowed = BTreeSet::from_iter(inside.map(|profile| &profile.name));
        // If the job names nodes that are outside this child or outside the partition, its hostlist is a set
        // to choose from, and not a requirement. Express that by excluding all the child's other nodes.
        if !hosts.iter().all(|name| allowed.contains(name)) {
            let choose_from = BTreeSet::from_iter(std::mem::take(&mut hosts));
            allowed.retain(|name| choose_from.contains(*name));
        }
        let outside = profiles
            .map(|profile| &profile.name)
            .filter(|name| !allowed.contains(name));
        let partition_max = rules.partitions[partition]
            .max_nodes_for(request)
            .unwrap_or(u32::MAX);
        let translated = ResourceRequest {
            hosts: to_child_list(&mut hosts.iter()),
            excluded: to_child_list(&mut excluded.iter().chain(outside)),
            max_nodes: request.max_nodes.map(|count| count.min(partition_max)),
            ..request.clone()
        };
        (translated != *request).then(|| Box::new(translated))
    }
}
