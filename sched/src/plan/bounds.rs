//! Cheap tests that prove that a job does not fit, and so save a search through the nodes. A job that passes
//! them may still not fit.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::Resources;
use crate::matcher::{NodeMatcher, Offer};
use crate::queue::MinRequest;

/// A summary of the free resources of many nodes, against which a [`MinRequest`] is tested.
#[derive(Debug)]
pub struct FreeSummary {
    /// One entry for each distinct number `n` of free cores, in descending order:
    /// `(n, the nodes that have at least n free cores, the total free cores of those nodes)`.
    by_free_cores: Vec<(u32, u32, u64)>,
    nodes_with_gpus: u32,
    max_gpus: u32,
    max_memory: u64,
}

impl FreeSummary {
    pub fn new(free: impl Iterator<Item = Resources>) -> Self {
        let (mut counts, mut with_gpus, mut max) = (BTreeMap::new(), 0, Resources::default());
        for free in free.filter(|free| free.cores > 0) {
            *counts.entry(Reverse(free.cores)).or_insert(0) += 1;
            with_gpus += u32::from(free.gpus > 0);
            (max.gpus, max.memory) = (max.gpus.max(free.gpus), max.memory.max(free.memory));
        }
        let entries = counts
            .into_iter()
            .scan((0, 0), |sum, (Reverse(cores), nodes)| {
                *sum = (sum.0 + nodes, sum.1 + u64::from(cores) * u64::from(nodes));
                Some((cores, sum.0, sum.1))
            });
        Self {
            by_free_cores: entries.collect(),
            nodes_with_gpus: with_gpus,
            max_gpus: max.gpus,
            max_memory: max.memory,
        }
    }

    pub fn may_fit(&self, min_request: &MinRequest) -> bool {
        let entries = &self.by_free_cores;
        let large_enough = entries.partition_point(|entry| entry.0 >= min_request.cores_per_node);
        let (_, nodes, cores) = entries[..large_enough].last().copied().unwrap_or_default();
        nodes >= min_request.nodes
            && cores >= min_request.cores
            && self.max_memory >= min_request.memory.into()
            && self.max_gpus >= min_request.gpus
            && (min_request.gpus == 0 || self.nodes_with_gpus >= min_request.nodes)
    }
}

/// Each node's offer for one job, which is how many of its tasks and GPUs fit there, with totals that are
/// kept up to date as offers change.
#[derive(Default)]
pub(super) struct OfferTotals {
    offers: Vec<Option<Offer>>,
    /// For each number of tasks, how many nodes have room for exactly that many.
    by_tasks: BTreeMap<u32, usize>,
    /// How many nodes have an offer.
    nodes: usize,
    /// How many of the job's required nodes have an offer.
    required: usize,
    tasks: u64,
    gpus: u64,
}

impl OfferTotals {
    pub fn new(nodes: usize) -> Self {
        Self {
            offers: vec![None; nodes],
            ..Self::default()
        }
    }

    pub fn get(&self, position: usize) -> Option<Offer> {
        self.offers[position]
    }

    pub fn set(&mut self, matcher: &NodeMatcher, position: usize, offer: Option<Offer>) {
        if self.offers[position] == offer {
            return;
        }
        let required = usize::from(matcher.requires(position));
        if let Some(old) = std::mem::replace(&mut self.offers[position], offer) {
            *self.by_tasks.entry(old.tasks).or_default() -= 1;
            (self.nodes, self.required) = (self.nodes - 1, self.required - required);
            self.tasks -= u64::from(old.tasks);
            self.gpus -= u64::from(old.gpus);
        }
        if let Some(new) = offer {
            *self.by_tasks.entry(new.tasks).or_default() += 1;
            (self.nodes, self.required) = (self.nodes + 1, self.required + required);
            self.tasks += u64::from(new.tasks);
            self.gpus += u64::from(new.gpus);
        }
    }

    /// Whether the totals are enough for the job. If the job may have at most N nodes, only the N largest
    /// offers count toward its tasks.
    pub fn may_fit(&self, matcher: &NodeMatcher) -> bool {
        let (min_nodes, mut nodes_left) = matcher.node_count_range();
        let tasks = matcher.request.tasks.map_or(0, u64::from);
        let on_largest = self.by_tasks.iter().rev().map(|(&tasks, &nodes)| {
            let taken = nodes.min(nodes_left);
            nodes_left -= taken;
            u64::from(tasks) * taken as u64
        });
        self.nodes >= min_nodes
            && self.required == matcher.required().len()
            && self.gpus >= matcher.job_gpus()
            && self.tasks >= tasks
            && on_largest.sum::<u64>() >= tasks
    }
}
