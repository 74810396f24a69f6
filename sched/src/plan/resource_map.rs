//! The resources during one pass: what is free now, and what is booked for later.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::bounds::FreeSummary;
use super::timeline::{Timeline, UptimeMs};
use crate::queue::MinRequest;
use crate::{JobTable, Node, NodeSelection, Resources, Rules};

/// The run time that is assumed for a job without a time limit: a century. With a finite time, such jobs are
/// assumed to end in the order in which they began. So the slot of a job that waits for them does not move
/// later from one pass to the next.
pub const FOREVER: UptimeMs = 100 * 365 * 86_400_000;

/// Roughly how many nanoseconds it takes to examine one node, which is one unit of work.
const WORK_NS: u64 = 14;

/// When a job would start, and its time limit.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    pub from: UptimeMs,
    pub limit: Option<Duration>,
}

impl Interval {
    /// When the job is assumed to free its resources.
    pub fn end(self) -> UptimeMs {
        let to_ms = |limit: Duration| (limit.as_millis() as UptimeMs).max(1);
        self.from + self.limit.map_or(FOREVER, to_ms)
    }

    /// The time until which the resources must be free for the job to start. A job without a time limit needs
    /// them for ever, so it cannot be backfilled ahead of any slot.
    pub fn horizon(self) -> UptimeMs {
        self.limit.map_or(UptimeMs::MAX, |_| self.end())
    }
}

/// The resources that a job has, or will have, during an interval.
#[derive(Clone, Debug)]
pub struct Booking {
    pub interval: Interval,
    /// The resources on each node, with the node's position.
    pub resources: Vec<(usize, Resources)>,
    pub licenses: Resources,
}

/// The sort key by which nodes are allocated: `(weight, score, position)`. The lowest key comes first. The
/// score depends on the site's `NodeSelection`.
type Preference = (u32, u32, usize);

/// Tracks free and booked resources during a pass. `search.rs` has the methods that find nodes for a job.
///
/// Here a node's position is its index in `nodes`, and not its place in a job's layout. For timelines, the
/// position `nodes.len()` stands for the licences.
#[derive(Default)]
pub struct ResourceMap {
    pub now: UptimeMs,
    pub nodes: Vec<Node>,
    selection: NodeSelection,
    /// The nodes that take jobs and have a free core.
    open_nodes: BTreeSet<Preference>,
    /// All licences of the instance.
    licenses: Resources,
    free_licenses: Resources,
    /// One timeline for each node, and a last one for the licences. Only backfill slots need them, so this is
    /// empty until [`Self::build_timelines`].
    timelines: Vec<Timeline>,
    /// The jobs that this pass has started before the timelines were built.
    started: Vec<Booking>,
    /// For each node, whether a backfill slot has been booked on it.
    has_slot: Vec<bool>,
    /// The times at which backfill slots begin.
    slot_starts: BTreeSet<UptimeMs>,
    /// Upper bounds on the free resources. The summary at time `t` applies to a job that starts now and runs
    /// past `t`. Each `t` is the start of a slot, or 0.
    free_summaries: BTreeMap<UptimeMs, FreeSummary>,
    /// The keys of the `free_summaries` that were made since this pass last started a job, and so need no
    /// refresh.
    fresh_summaries: BTreeSet<UptimeMs>,
    /// The units of work done so far, mostly in examining nodes and the steps of their timelines.
    work: Cell<u64>,
    /// The work of setting the map up. It counts toward [`Self::cost`], but not toward the pass's limit, so
    /// that setup alone can never use up a pass.
    overhead: u64,
}

impl ResourceMap {
    pub fn new(now: UptimeMs, nodes: Vec<Node>, rules: &Rules, table: &JobTable) -> Self {
        let mut map = Self {
            now,
            selection: rules.selection,
            free_licenses: table.free_licenses(rules),
            licenses: rules.all_licenses(),
            has_slot: vec![false; nodes.len()],
            overhead: 8 * nodes.len() as u64,
            nodes,
            ..Self::default()
        };
        let is_open = |node: &Node| node.takes_jobs() && node.free.cores > 0;
        let open = (0..map.nodes.len()).filter(|&position| is_open(&map.nodes[position]));
        map.open_nodes = open.map(|position| map.preference(position)).collect();
        map
    }

    pub fn starting_now(&self, limit: Option<Duration>) -> Interval {
        let from = self.now;
        Interval { from, limit }
    }

    pub fn add_work(&self, work: usize) {
        self.work.set(self.work.get() + work as u64);
    }

    pub fn work(&self) -> u64 {
        self.work.get()
    }

    /// An estimate of the time that the work and the setup have taken.
    pub fn cost(&self) -> Duration {
        Duration::from_nanos((self.work() + self.overhead) * WORK_NS)
    }

    /// Moves on to a later time, and resets the work. Returns false if a backfill slot is due by then, in
    /// which case a full pass is needed.
    pub fn advance(&mut self, now: UptimeMs) -> bool {
        (self.now, self.work, self.overhead) = (now.max(self.now), Cell::new(0), 0);
        // These jobs are in the table by now, where `build_timelines` finds them.
        self.started.clear();
        self.slot_starts.range(..=self.now).next().is_none()
    }

    fn preference(&self, position: usize) -> Preference {
        let Node { profile, free, .. } = &self.nodes[position];
        let cores = profile.capacity.cores;
        let score = match self.selection {
            NodeSelection::FirstFit => 0,
            NodeSelection::BestFit => free.cores,
            NodeSelection::LeastLoaded => (cores.saturating_sub(free.cores) << 16) / cores.max(1),
        };
        (profile.weight, score, position)
    }

    /// The positions of the nodes that have a free core, best first.
    pub fn open_nodes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.open_nodes.iter().map(|&(.., position)| position)
    }

    /// Keeps later jobs from starting on the nodes of these partitions (a bit mask), or with these licences.
    pub fn block_partitions(&mut self, partitions: u64, licenses: &Resources) {
        self.add_work(self.open_nodes.len());
        for node in (self.nodes.iter_mut()).filter(|node| node.profile.partitions & partitions != 0)
        {
            node.free = Resources::default();
        }
        self.open_nodes
            .retain(|&(.., position)| self.nodes[position].free.cores > 0);
        (self.free_licenses.others).retain(|name, _| licenses.count_of(name) == 0);
    }

    /// The resources of a node that are free from now until `horizon`.
    pub fn free_until(&self, position: usize, horizon: UptimeMs) -> Resources {
        self.add_work(2);
        let mut free = self.nodes[position].free.clone();
        if self.has_slot[position] {
            let later = self.free_between(position, self.now, horizon);
            free.limit_to(&later);
            free.owner = later.owner;
        }
        free
    }

    /// The resources of a node, or the licences, that are free from `from` until `horizon`. The timelines
    /// must have been built.
    pub fn free_between(&self, position: usize, from: UptimeMs, horizon: UptimeMs) -> Resources {
        let node = self.nodes.get(position);
        let capacity = node.map_or(&self.licenses, |node| &node.profile.capacity);
        let (free, steps) = self.timelines[position].free(capacity, from..horizon);
        self.add_work(2 + 2 * steps);
        free
    }

    /// The times after `from` at which resources of a node, or licences, may come free.
    pub fn change_times(&self, position: usize, from: UptimeMs) -> impl Iterator<Item = UptimeMs> {
        self.timelines[position].change_times(from)
    }

    pub fn has_licenses(&self, wanted: &Resources, interval: Interval) -> bool {
        let later = || self.free_between(self.nodes.len(), interval.from, interval.horizon());
        wanted.others.is_empty()
            || ((interval.from > self.now || self.free_licenses.covers(wanted))
                && (self.timelines.is_empty() || later().covers(wanted)))
    }

    /// Whether a job might fit from now until `horizon`, judging by the summaries that failed searches have
    /// left.
    pub fn may_start(&self, min_request: &MinRequest, horizon: UptimeMs) -> bool {
        let summary = self.free_summaries.range(..horizon).next_back();
        summary.is_none_or(|(_, summary)| summary.may_fit(min_request))
    }

    /// The start of the last backfill slot before `horizon`, or 0 if there is none.
    pub fn last_slot_before(&self, horizon: UptimeMs) -> UptimeMs {
        *self.slot_starts.range(..horizon).next_back().unwrap_or(&0)
    }

    /// Records a summary of what is free until `horizon`. Called after a search has failed, so that
    /// [`Self::may_start`] can rule out later jobs cheaply.
    pub fn summarize_free(&mut self, horizon: UptimeMs) {
        let start = self.last_slot_before(horizon);
        if self.fresh_summaries.insert(start) {
            let until = start.max(self.now) + 1;
            let free = |position| self.free_until(position, until);
            let summary = FreeSummary::new(self.open_nodes().map(free));
            self.free_summaries.insert(start, summary);
        }
    }

    /// Takes the resources of a job that starts now.
    pub fn start(&mut self, booking: Booking) {
        self.add_work(8 * booking.resources.len());
        for (position, resources) in &booking.resources {
            let was_open = self.open_nodes.remove(&self.preference(*position));
            self.nodes[*position].free.take(resources);
            if was_open && self.nodes[*position].free.cores > 0 {
                self.open_nodes.insert(self.preference(*position));
            }
        }
        self.free_licenses -= &booking.licenses;
        self.fresh_summaries.clear();
        match self.timelines.is_empty() {
            true => self.started.push(booking),
            false => self.update_timelines(&booking, Timeline::book),
        }
    }

    /// Books a backfill slot. The timelines must have been built.
    pub fn book_slot(&mut self, booking: &Booking) {
        self.slot_starts.insert(booking.interval.from);
        (booking.resources.iter()).for_each(|&(position, _)| self.has_slot[position] = true);
        self.update_timelines(booking, Timeline::book);
    }

    /// Undoes [`Self::book_slot`].
    pub fn cancel(&mut self, booking: &Booking) {
        self.free_summaries.clear();
        self.fresh_summaries.clear();
        self.update_timelines(booking, Timeline::cancel);
    }

    /// Whether the booking's nodes still take jobs, and all its resources are free during its interval.
    pub fn can_book_slot(&self, booking: &Booking) -> bool {
        let (from, end) = (booking.interval.from, booking.interval.end());
        let is_free = |(position, resources): &(usize, Resources)| {
            let node = &self.nodes[*position];
            let free = || self.free_between(*position, from, end);
            node.takes_jobs() && free().has_room_for(resources, &node.profile.capacity)
        };
        let licenses = self.free_between(self.nodes.len(), from, end);
        booking.resources.iter().all(is_free) && licenses.covers(&booking.licenses)
    }

    fn update_timelines(
        &mut self,
        booking: &Booking,
        change: fn(&mut Timeline, Range<UptimeMs>, &Resources),
    ) {
        self.add_work(8 * booking.resources.len());
        let (from, end) = (booking.interval.from, booking.interval.end());
        for (position, resources) in &booking.resources {
            change(&mut self.timelines[*position], from..end, resources);
        }
        if !booking.licenses.others.is_empty() {
            let timeline = &mut self.timelines[self.nodes.len()];
            change(timeline, from..end, &booking.licenses);
        }
    }

    /// Builds the timelines from the allocations in the table and the jobs that this pass has started, unless
    /// they exist already.
    pub fn build_timelines(&mut self, table: &JobTable) {
        if !self.timelines.is_empty() {
            return;
        }
        let last_id = self.nodes.iter().map(|node| node.id.0 as usize).max();
        let mut positions = vec![None; last_id.map_or(0, |id| id + 1)];
        (self.nodes.iter().enumerate())
            .for_each(|(position, node)| positions[node.id.0 as usize] = Some(position));
        let mut ends = vec![Vec::new(); self.nodes.len() + 1];
        table.for_each_allocated(|node, resources, began, limit| {
            let from = began.map_or(self.now, |time| time.as_millis() as UptimeMs);
            // The resources of a job that is past its time limit may come free at any moment, but are not
            // free now.
            let end = Interval { from, limit }.end().max(self.now + 1);
            let position = node.map_or(Some(self.nodes.len()), |id| {
                *positions.get(id.0 as usize)?
            });
            if let Some(position) = position {
                ends[position].push((end, resources));
            }
            self.overhead += 16;
        });
        let timelines = ends.into_iter().map(|ends| Timeline::new(self.now, ends));
        self.timelines = timelines.collect();
        for booking in std::mem::take(&mut self.started) {
            self.update_timelines(&booking, Timeline::book);
        }
    }
}
