//! Matches a job's request to nodes: which nodes the job may use, and how its tasks are distributed over
//! them.
//!
//! In this module, a node's **position** is its index in a list of nodes that is sorted by name, and not its
//! place in a job's layout. An **offer** says how many of the job's tasks and GPUs one node has room for.

mod arrangement;
mod min_size;
mod node_fit;
mod shortfall;
mod sockets;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use banyan_base::NodeId;

pub use self::arrangement::fit_together;
pub(crate) use self::arrangement::scarcest_first;
pub(crate) use self::min_size::distinct_profiles;
use crate::node::find_node;
use crate::{
    Choice, Constraint, Job, JobSize, Layout, Node, NodeShare, Per, ResourceRequest, Resources,
    Rules, Runner, Sharing, hostlist,
};

/// A number of tasks and GPUs on the node at `position`. From [`NodeMatcher::offer`] it is the most that the
/// node has room for. From [`NodeMatcher::place`] it is what the job gets there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Offer {
    pub position: usize,
    pub tasks: u32,
    pub gpus: u32,
    /// A bit mask: bit `i` is set if the node counts toward count `i` of the job's constraint.
    pub counts_toward: u16,
}

/// Finds nodes for one [`ResourceRequest`] in one list of nodes.
///
/// Create it with [`Self::new`], which looks up the request's host names. Then, for each of
/// [`Self::choices`], call [`Self::choose`] and [`Self::place`]. Every call must get the same list of nodes.
#[derive(Clone)]
pub(crate) struct NodeMatcher<'a> {
    pub request: &'a ResourceRequest,
    pub choice: Choice,
    /// The fewest nodes that the job asks for.
    min_nodes: usize,
    /// The most nodes that the job can use.
    max_nodes: usize,
    /// The most nodes that the chosen partition and the job's limits allow.
    partition_max_nodes: usize,
    /// How many host names were looked up. Callers charge this to the work limit of a pass.
    pub names_resolved: usize,
    /// The nodes of [`ResourceRequest::hosts`], as `(position, index in that hostlist)`, ascending.
    named: Vec<(usize, usize)>,
    /// Whether the job names more nodes than it can use, and so gets a subset of `named`. Otherwise it gets
    /// all of `named`, and other nodes if it needs more.
    among_named: bool,
    /// A name in the job's hostlist that is not in the list of nodes. Of several, the first in sorted order.
    unknown_host: Option<String>,
    /// The positions of [`ResourceRequest::excluded`], ascending.
    excluded: Vec<usize>,
    excluded_after_failure: Option<&'a BTreeSet<NodeId>>,
    /// If set, the job may have only these nodes. They are sorted.
    pub only_nodes: Option<Vec<NodeId>>,
    /// The nodes of the other jobs of the job's group, which it must not get.
    pub nodes_of_group: BTreeSet<NodeId>,
    /// The most leaf switches that the job accepts now.
    pub max_switches: Option<u32>,
    constraint: Option<Constraint>,
    /// Its alternatives are numbered before those of `constraint`.
    preferred: Option<Constraint>,
}

impl<'a> NodeMatcher<'a> {
    /// `request` must have passed [`ResourceRequest::check`]. Call [`Self::choose`] next.
    pub fn new(request: &'a ResourceRequest, nodes: &[Node]) -> Self {
        let [hosts, excluded] = [&request.hosts, &request.excluded].map(|list| {
            let names = list.as_deref().and_then(|list| hostlist::expand(list).ok());
            names.unwrap_or_default()
        });
        let names_resolved = hosts.len() + excluded.len();
        let find = |name: &str| find_node(nodes, name);
        let (mut named, mut unknown) = (Vec::new(), BTreeSet::new());
        for (index, name) in hosts.into_iter().enumerate() {
            match find(&name) {
                Some(position) => named.push((position, index)),
                None => _ = unknown.insert(name),
            }
        }
        named.sort_unstable();
        named.dedup_by_key(|&mut (position, _)| position);
        let mut excluded = Vec::from_iter(excluded.iter().filter_map(|name| find(name)));
        excluded.sort_unstable();

        let hosts = named.len() + unknown.len();
        let job_gpus = request.gpus.as_deref().filter(|gpus| gpus.per == Per::Job);
        let bounds = [
            request.max_nodes.or(request.nodes),
            request.tasks,
            job_gpus.map(|gpus| gpus.count),
        ];
        let [constraint, preferred] = [&request.constraint, &request.refinements.preferred]
            .map(|text| text.as_ref()?.parse::<Constraint>().ok());
        let counted = constraint
            .iter()
            .chain(&preferred)
            .map(Constraint::counted_nodes);
        let by_default = hosts.max(counted.max().unwrap_or(0) as usize).max(1);
        let max_nodes =
            (bounds.into_iter().flatten().min()).map_or(by_default, |limit| limit as usize);
        Self {
            request,
            choice: Choice::default(),
            min_nodes: request.nodes.unwrap_or(1) as usize,
            max_nodes,
            partition_max_nodes: usize::MAX,
            names_resolved,
            named,
            among_named: hosts > max_nodes,
            unknown_host: unknown.pop_first(),
            excluded,
            excluded_after_failure: None,
            only_nodes: None,
            nodes_of_group: BTreeSet::new(),
            max_switches: None,
            constraint,
            preferred,
        }
    }

    /// Like [`Self::new`], but also excludes the nodes that could not enter the job's directory.
    pub fn for_job(job: &'a Job, request: &'a ResourceRequest, nodes: &[Node]) -> Self {
        let failures = job.launch_failures.as_ref();
        Self {
            excluded_after_failure: failures.map(|failures| &failures.excluded),
            ..Self::new(request, nodes)
        }
    }

    /// Every combination of one of the named partitions and a constraint alternative, in the order of
    /// `partitions`. In each partition, the preferred features come first.
    pub fn choices(&self, partitions: &[String], rules: &Rules) -> Vec<Choice> {
        let alternatives =
            self.preferred_count() + self.constraint.as_ref().map_or(1, Constraint::alternatives);
        let partitions = partitions
            .iter()
            .filter_map(|name| rules.partition_index(name));
        let for_partition = |partition| {
            (0..alternatives).map(move |alternative| Choice {
                partition,
                alternative,
            })
        };
        partitions.flat_map(for_partition).collect()
    }

    fn preferred_count(&self) -> usize {
        self.preferred.as_ref().map_or(0, Constraint::alternatives)
    }

    /// Whether the choice is for features that the job only prefers.
    pub fn is_preference(&self, choice: Choice) -> bool {
        choice.alternative < self.preferred_count()
    }

    /// The chosen constraint, and the chosen one of its alternatives.
    fn chosen_constraint(&self) -> Option<(&Constraint, usize)> {
        match self.choice.alternative.checked_sub(self.preferred_count()) {
            Some(alternative) => Some((self.constraint.as_ref()?, alternative)),
            None => Some((self.preferred.as_ref()?, self.choice.alternative)),
        }
    }

    /// Selects the partition and the constraint alternative (the `a` or `b` of `[a|b]`) that later calls use.
    pub fn choose(&mut self, choice: Choice, rules: &Rules) {
        let partition = rules.partitions.get(choice.partition);
        let max_nodes = partition.and_then(|partition| partition.max_nodes_for(self.request));
        self.choice = choice;
        self.partition_max_nodes = max_nodes.map_or(usize::MAX, |limit| limit as usize);
    }

    /// Chooses each of [`Self::choices`] in turn, until `search` finds something. That choice stays selected.
    pub fn find_choice<T>(
        &mut self,
        partitions: &[String],
        rules: &Rules,
        mut search: impl FnMut(&Self) -> Option<T>,
    ) -> Option<T> {
        let choices = self.choices(partitions, rules);
        choices.into_iter().find_map(|choice| {
            self.choose(choice, rules);
            search(self)
        })
    }

    /// Makes a job with a range of nodes (`-N MIN-MAX`) keep the node count that it was placed with.
    pub fn fix_node_count(&mut self, node_count: u32) {
        if self.request.max_nodes.is_some() {
            (self.min_nodes, self.max_nodes) = (node_count as usize, node_count as usize);
        }
    }

    /// The fewest and the most nodes that the job can have.
    pub fn node_count_range(&self) -> (usize, usize) {
        let counted = self
            .chosen_constraint()
            .map_or(0, |(constraint, _)| constraint.counted_nodes());
        (
            self.min_nodes
                .max(self.required().len())
                .max(counted as usize),
            self.max_nodes.min(self.partition_max_nodes),
        )
    }

    /// The positions of the nodes that the job must have.
    pub fn required(&self) -> impl ExactSizeIterator<Item = usize> + '_ {
        let named = if self.among_named {
            &[]
        } else {
            &self.named[..]
        };
        named.iter().map(|&(position, _)| position)
    }

    pub fn requires(&self, position: usize) -> bool {
        !self.among_named && self.index_in_hosts(position).is_some()
    }

    /// The total number of GPUs that the job asks for with [`Per::Job`], or else 0.
    pub fn job_gpus(&self) -> u64 {
        match self.request.gpus.as_deref() {
            Some(gpus) if gpus.per == Per::Job => gpus.count.into(),
            _ => 0,
        }
    }

    /// The index of this node in the job's hostlist, if the job names it.
    fn index_in_hosts(&self, position: usize) -> Option<usize> {
        let found = self.named.binary_search_by_key(&position, |named| named.0);
        found.ok().map(|index| self.named[index].1)
    }

    /// Whether the chosen partition, the job's hostlist and its exclusions all allow this node.
    fn allows_node(&self, position: usize, node: &Node) -> bool {
        node.profile.is_in_partition(self.choice.partition)
            && (!self.among_named || self.index_in_hosts(position).is_some())
            && self.excluded.binary_search(&position).is_err()
            && !self.nodes_of_group.contains(&node.id)
            && self
                .excluded_after_failure
                .is_none_or(|excluded| !excluded.contains(&node.id))
            && (self.only_nodes.as_ref()).is_none_or(|only| only.binary_search(&node.id).is_ok())
    }

    fn has_features(&self, node: &Node) -> bool {
        (self.chosen_constraint()).is_none_or(|(constraint, alternative)| {
            constraint.admits(alternative, &node.profile.features)
        })
    }

    /// How many tasks and GPUs of the job fit in `free` on this node. `None` if the node is unsuitable, or
    /// has too little room.
    pub fn offer(&self, position: usize, node: &Node, free: &Resources) -> Option<Offer> {
        let (request, profile) = (self.request, &*node.profile);
        let free = match request.sharing {
            Sharing::Overlap => &profile.capacity,
            _ => free,
        };
        let listed = (self.index_in_hosts(position))
            .and_then(|index| request.host_tasks.get(index).copied());
        let (min_tasks, max_tasks) = match (listed, request.tasks) {
            (Some(tasks), _) => (tasks, tasks),
            (None, None) => (request.min_tasks_per_node(), request.min_tasks_per_node()),
            (None, Some(_)) => (1, request.tasks_per_node.unwrap_or(u32::MAX)),
        };
        let room = request.room_within(profile, free);
        let tasks = room.tasks.min(max_tasks);
        let tasks = tasks - tasks % request.tasks_per_group();
        let is_suitable = tasks >= min_tasks
            && self.allows_node(position, node)
            && request.matches_hardware(profile)
            && self.has_features(node);
        is_suitable.then(|| Offer {
            position,
            tasks,
            gpus: room.gpus,
            counts_toward: self.counts_toward(node),
        })
    }

    /// What [`Self::offer`] would give if the node were idle.
    pub fn idle_offer(&self, position: usize, node: &Node) -> Option<Offer> {
        self.offer(position, node, &node.profile.capacity)
    }

    /// Whether the job would fit on the nodes that `is_usable` accepts, if they were idle.
    pub fn fits(&self, nodes: &[Node], is_usable: impl Fn(&Node) -> bool) -> bool {
        let usable = |position: usize| Some(&nodes[position]).filter(|node| is_usable(node));
        self.fits_within(nodes, |position| {
            Some(usable(position)?.profile.capacity.clone())
        })
    }

    /// Whether the job would fit in what `room` gives for the node at each position.
    pub fn fits_within(&self, nodes: &[Node], room: impl Fn(usize) -> Option<Resources>) -> bool {
        let offer = |position: usize| self.offer(position, &nodes[position], &room(position)?);
        // For a job with totals of both tasks and GPUs, the result would depend on the order of the nodes. So
        // try the largest first.
        if self.job_gpus() > 0 {
            let mut offers = Vec::from_iter((0..nodes.len()).filter_map(offer));
            self.sort_largest_first(&mut offers);
            let order = offers.iter().map(|offer| offer.position);
            return self.place(order, offer).is_some();
        }
        self.place(0..nodes.len(), offer).is_some()
    }

    /// Chooses nodes and distributes the job over them. It takes the required nodes, and then others in the
    /// given `order`. `offer` gives the room on the node at a position. Returns `None` if the job does not
    /// fit.
    pub fn place(
        &self,
        order: impl Iterator<Item = usize>,
        mut offer: impl FnMut(usize) -> Option<Offer>,
    ) -> Option<Vec<Offer>> {
        if self.unknown_host.is_some() && !self.among_named {
            return None;
        }
        let required: Vec<_> = self.required().map(&mut offer).collect::<Option<_>>()?;
        let others = order
            .filter(|&position| !self.requires(position))
            .filter_map(offer);
        let mut chosen = if self.request.refinements.is_contiguous {
            self.choose_consecutive(required, others)
        } else if self
            .chosen_constraint()
            .is_some_and(|(constraint, _)| constraint.counted_nodes() > 0)
        {
            self.choose_by_counts(required, others.collect())
        } else {
            self.choose_any(required, others)
        }?;
        self.distribute(&mut chosen);
        Some(chosen)
    }

    /// Adds nodes from `others` to `chosen` until they are enough for the job.
    fn choose_any(
        &self,
        mut chosen: Vec<Offer>,
        mut others: impl Iterator<Item = Offer>,
    ) -> Option<Vec<Offer>> {
        let required = chosen.len();
        if !self.add_nodes(&mut chosen, others.by_ref()) {
            // The first nodes in `order` have too little room together, but the nodes with the most room may
            // be enough.
            let mut roomiest = chosen.split_off(required);
            roomiest.extend(others);
            self.sort_largest_first(&mut roomiest);
            if !self.add_nodes(&mut chosen, roomiest.into_iter()) {
                return None;
            }
        }
        Some(chosen)
    }

    fn sort_largest_first(&self, offers: &mut [Offer]) {
        let gpus = |offer: &Offer| u64::from(offer.gpus).min(self.job_gpus());
        offers.sort_by_key(|offer| Reverse((gpus(offer), offer.tasks)));
    }

    /// Adds nodes from `others` to `chosen` until the job has as many as it wants. Returns whether the chosen
    /// nodes are enough for the job.
    fn add_nodes(&self, chosen: &mut Vec<Offer>, mut others: impl Iterator<Item = Offer>) -> bool {
        let (min_nodes, max_nodes) = self.node_count_range();
        let totals = (self.request.tasks.map_or(0, u64::from), self.job_gpus());
        let subtract = |(tasks, gpus): (u64, u64), offer: &Offer| {
            (
                tasks.saturating_sub(offer.tasks.into()),
                gpus.saturating_sub(offer.gpus.into()),
            )
        };
        let mut lacking = chosen.iter().fold(totals, subtract);
        let wanted = if self.request.nodes.is_some() {
            max_nodes
        } else {
            min_nodes
        };
        while chosen.len() < max_nodes
            && (chosen.len() < wanted || lacking != (0, 0))
            && let Some(offer) = others.next()
        {
            lacking = subtract(lacking, &offer);
            chosen.push(offer);
        }
        // A job with a list of node counts takes the largest one that it can have.
        let counts = &self.request.refinements.node_counts;
        if !counts.is_empty() && self.request.max_nodes.is_some() {
            let mut counts = counts.iter().map(|&count| count as usize);
            let count = counts.rfind(|&count| count <= chosen.len());
            let Some(count) = count.filter(|&count| count >= min_nodes) else {
                return false;
            };
            if chosen[..count].iter().fold(totals, subtract) != (0, 0) {
                return false;
            }
            chosen.truncate(count);
        }
        lacking == (0, 0) && (min_nodes..=max_nodes).contains(&chosen.len())
    }

    /// Reduces each offer from what fits to what the job gets, and sorts the offers into the order of the
    /// job's layout.
    fn distribute(&self, chosen: &mut [Offer]) {
        let (request, group) = (self.request, self.request.tasks_per_group());
        if let Some(tasks) = request.tasks {
            let has_any_nodes = request.nodes.is_none() && self.required().len() == 0;
            // An exclusive job has all of its last node too.
            let by_default =
                has_any_nodes && self.job_gpus() == 0 && request.sharing != Sharing::Exclusive;
            chosen.iter_mut().for_each(|offer| offer.tasks /= group);
            match request.refinements.packs_tasks.unwrap_or(by_default) {
                true => pack(chosen, tasks / group),
                false => spread(chosen, (tasks / group).into(), |offer| &mut offer.tasks),
            }
            chosen.iter_mut().for_each(|offer| offer.tasks *= group);
        }
        if self.job_gpus() > 0 && !self.gets_all_gpus() {
            match request.refinements.tasks_per_gpu {
                Some(_) => (chosen.iter_mut()).for_each(|offer| offer.gpus = offer.tasks / group),
                None => spread(chosen, self.job_gpus(), |offer| &mut offer.gpus),
            }
        }
        chosen.iter_mut().for_each(|offer| self.trim_gpus(offer));
        match self.request.host_tasks.is_empty() {
            true => chosen.sort_unstable_by_key(|offer| offer.position),
            false => chosen.sort_unstable_by_key(|offer| self.index_in_hosts(offer.position)),
        }
    }

    fn gets_all_gpus(&self) -> bool {
        self.request.sharing == Sharing::Exclusive && !self.request.refinements.hides_other_gpus
    }

    /// Reduces the offer's GPUs to those that its tasks need, unless the job gets all GPUs or asks for a total
    /// number.
    fn trim_gpus(&self, offer: &mut Offer) {
        if self.job_gpus() == 0 && !self.gets_all_gpus() {
            offer.gpus = self.request.gpus_for(offer.tasks);
        }
    }

    /// The `offers` that could replace a node with `tasks` tasks and `gpus` GPUs, each reduced to at most
    /// that size. The largest come first.
    pub fn replacements(
        &self,
        offers: impl Iterator<Item = Offer>,
        tasks: u32,
        gpus: u32,
    ) -> Vec<Offer> {
        let cut = |mut offer: Offer| {
            offer.tasks = offer.tasks.min(tasks);
            if !self.gets_all_gpus() {
                offer.gpus = offer.gpus.min(gpus);
            }
            self.trim_gpus(&mut offer);
            offer
        };
        let others = offers.filter(|offer| !self.requires(offer.position));
        let mut replacements = Vec::from_iter(others.map(cut));
        replacements.sort_by_key(|offer| Reverse((offer.tasks, offer.gpus)));
        replacements
    }

    /// What the job would hold with these offers, without billing.
    pub fn size_of(&self, nodes: &[Node], offers: &[Offer]) -> JobSize {
        JobSize::of(offers.iter().map(|&offer| self.resources_for(nodes, offer)))
    }

    /// The resources that the job would be allocated for this offer.
    pub fn resources_for(&self, nodes: &[Node], offer: Offer) -> Resources {
        (self.request).resources_for(&nodes[offer.position].profile, offer.tasks, offer.gpus)
    }
}

/// Converts offers to a layout, which identifies nodes by id and keeper in place of position.
pub(crate) fn to_layout(nodes: &[Node], offers: &[Offer]) -> Layout {
    let share = |offer: &Offer| {
        let node = &nodes[offer.position];
        Some(NodeShare {
            node: node.id,
            runner: Runner::Keeper(node.keeper?),
            tasks: offer.tasks,
            gpus: offer.gpus,
        })
    };
    offers.iter().filter_map(share).collect()
}

/// Fills each node before the next, but leaves a task for every later node.
fn pack(offers: &mut [Offer], mut tasks: u32) {
    for (later_nodes, offer) in (0..offers.len() as u32).rev().zip(offers) {
        offer.tasks = offer.tasks.min(tasks.saturating_sub(later_nodes));
        tasks -= offer.tasks;
    }
}

/// Distributes `total` over the offers as evenly as their room allows, with the remainder on the first nodes.
/// `room` selects the field that gives an offer's room and receives its amount. For example, 8 over rooms of
/// 4, 4 and 1 gives 4, 3 and 1.
fn spread(offers: &mut [Offer], mut total: u64, room: fn(&mut Offer) -> &mut u32) {
    offers.sort_by_key(|offer| (*room(&mut { *offer }), Reverse(offer.position)));
    for (nodes_left, offer) in (1..=offers.len() as u64).rev().zip(offers) {
        let amount = u64::from(*room(offer)).min(total / nodes_left);
        (*room(offer), total) = (amount as u32, total - amount);
    }
}
