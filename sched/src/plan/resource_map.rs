//! The resources during one pass: what is free now, and what is booked for later.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::bounds::FreeSummary;
use super::reserved::{Reservations, positions_by_id};
use super::timeline::{Timeline, UptimeMs};
use crate::queue::MinRequest;
use crate::{JobTable, Node, NodeSelection, Resources, Rules, Stamp};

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
    /// The index of the reservation in which the job would run.
    pub reservation: Option<usize>,
}

impl Interval {
    /// When the job is assumed to free its resources.
    pub fn end(self) -> UptimeMs {
        let to_ms = |limit: Duration| (limit.as_millis() as UptimeMs).max(1);
        self.from + self.limit.map_or(FOREVER, to_ms)
    }

    /// The same interval, for a job that needs its resources until `horizon`.
    pub fn until(self, horizon: UptimeMs) -> Self {
        let limit = Some(Duration::from_millis(horizon.saturating_sub(self.from)));
        Self { limit, ..self }
    }

    pub fn period(self) -> Range<UptimeMs> {
        self.from..self.horizon()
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

/// The jobs to which a [`FreeSummary`] applies: those of one reservation or of none, that allow this many jobs on
/// each of their cores.
pub type SummaryScope = (Option<usize>, Option<u32>);

/// Tracks free and booked resources during a pass. `search.rs` has the methods that find nodes for a job.
///
/// Here a node's position is its index in `nodes`, and not its place in a job's layout. For timelines, the
/// position `nodes.len()` stands for the licences.
#[derive(Default)]
pub struct ResourceMap {
    pub now: UptimeMs,
    pub nodes: Vec<Node>,
    selection: NodeSelection,
    pub reservations: Reservations,
    /// The index of each switch's parent.
    pub switch_parents: Vec<Option<u32>>,
    /// The nodes that take jobs and have a free core, unless a reservation has them now.
    open_nodes: BTreeSet<Preference>,
    /// The other nodes on which jobs share their cores.
    shared_nodes: BTreeSet<usize>,
    /// A bit mask of the partitions on whose nodes only the jobs of reservations may start.
    closed_partitions: u64,
    /// The licences that only such jobs may take.
    closed_licenses: Resources,
    /// What the jobs that the table does not have yet have taken, by position.
    taken: BTreeMap<usize, Resources>,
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
    /// The times at which backfill slots begin, and the next start of each reservation.
    slot_starts: BTreeSet<UptimeMs>,
    /// Upper bounds on the free resources. The summary at time `t` applies to a job that starts now and runs
    /// past `t`. Each `t` is the start of a slot, or 0.
    free_summaries: BTreeMap<(SummaryScope, UptimeMs), FreeSummary>,
    /// The keys of the `free_summaries` that were made since this pass last started a job, and so need no
    /// refresh.
    fresh_summaries: BTreeSet<(SummaryScope, UptimeMs)>,
    /// The nodes on which this pass has made a job wait for victims that may not run beside it.
    mixed_nodes: BTreeSet<usize>,
    /// The units of work done so far, mostly in examining nodes and the steps of their timelines.
    work: Cell<u64>,
    /// The work of setting the map up. It counts toward [`Self::cost`], but not toward the pass's limit, so
    /// that setup alone can never use up a pass.
    overhead: u64,
}

impl ResourceMap {
    pub fn new(stamp: Stamp, nodes: Vec<Node>, rules: &Rules, table: &JobTable) -> Self {
        let (now, reservations) = (
            stamp.uptime.as_millis() as UptimeMs,
            Reservations::new(table, &nodes, stamp),
        );
        let mut map = Self {
            now,
            selection: rules.selection,
            switch_parents: rules.switch_parents(),
            free_licenses: table.free_licenses(rules),
            licenses: rules.all_licenses(),
            has_slot: vec![false; nodes.len()],
            overhead: 8 * nodes.len() as u64,
            slot_starts: reservations.starts().filter(|&start| start > now).collect(),
            reservations,
            nodes,
            ..Self::default()
        };
        let is_usable = |&position: &usize| {
            map.nodes[position].takes_jobs()
                && map
                    .reservations
                    .room(position, None, now..now + 1, Resources::default())
                    .is_some()
        };
        let usable = || {
            (0..map.nodes.len())
                .filter(is_usable)
                .map(|position| (position, &map.nodes[position].free))
        };
        let open = usable()
            .filter(|(_, free)| free.cores > 0)
            .map(|(position, _)| map.preference(position));
        let shared = usable().filter(|(_, free)| free.cores == 0 && free.shares_cores());
        (map.open_nodes, map.shared_nodes) = (
            open.collect(),
            shared.map(|(position, _)| position).collect(),
        );
        map
    }

    pub fn starting_now(&self, limit: Option<Duration>) -> Interval {
        Interval {
            from: self.now,
            limit,
            reservation: None,
        }
    }

    /// Counts work that is not subject to the pass's limit.
    pub fn add_overhead(&mut self, work: usize) {
        self.overhead += work as u64;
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
        self.taken.clear();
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

    /// Whether no job from outside the reservations can have a core.
    pub fn is_full(&self) -> bool {
        self.open_nodes.is_empty() && self.shared_nodes.is_empty()
    }

    /// The positions of the nodes that may have a core for these jobs, best first.
    pub fn open_nodes(
        &self,
        (reservation, jobs_per_core): SummaryScope,
    ) -> Box<dyn Iterator<Item = usize> + '_> {
        let open = self.open_nodes.iter().map(|&(.., position)| position);
        match (self.reservations.positions(reservation), jobs_per_core) {
            (Some(own), _) => Box::new(own.iter().copied()),
            (None, Some(_)) => Box::new(open.chain(self.shared_nodes.iter().copied())),
            (None, None) => Box::new(open),
        }
    }

    /// Keeps later jobs from starting on the nodes of these partitions (a bit mask), or with these licences. The
    /// jobs of reservations still may.
    pub fn block_partitions(&mut self, partitions: u64, licenses: &Resources) {
        self.add_work(self.open_nodes.len());
        self.closed_partitions |= partitions;
        self.closed_licenses += licenses;
        let is_open = |position: usize| self.nodes[position].profile.partitions & partitions == 0;
        self.open_nodes.retain(|&(.., position)| is_open(position));
        self.shared_nodes.retain(|&position| is_open(position));
    }

    /// What a job that starts now can have of a node. `None` if it may not have the node at all.
    pub fn room_now(&self, position: usize, interval: Interval) -> Option<Resources> {
        self.add_work(2);
        let mut free = self.nodes[position].free.clone();
        if self.has_slot[position] {
            free.narrow_to(&self.free_between(position, self.now, interval.horizon()));
        }
        self.within_reservations(position, interval, free)
    }

    /// Like [`Self::room_now`], for a job that starts later. The timelines must have been built.
    pub fn room_later(&self, position: usize, interval: Interval) -> Option<Resources> {
        self.within_reservations(
            position,
            interval,
            self.free_between(position, interval.from, interval.horizon()),
        )
    }

    /// What jobs hold on a node, which is more than its capacity while some wait for victims. `None` if no job
    /// may wait for a victim there.
    pub fn used_for_preemption(&self, table: &JobTable, position: usize) -> Option<Resources> {
        let Node { id, profile, .. } = &self.nodes[position];
        let is_mixed = self.mixed_nodes.contains(&position) || table.ledger().has_mixed_kinds(*id);
        if profile.partitions & self.closed_partitions != 0 || is_mixed {
            return None;
        }
        let mut used = table.ledger().used(*id);
        if let Some(taken) = self.taken.get(&position) {
            used += taken;
        }
        Some(used)
    }

    /// Like [`Self::room_now`], if of the `used` resources those in `freed` came free now, and not at the times
    /// that come with them.
    pub fn room_without<'a>(
        &self,
        position: usize,
        interval: Interval,
        mut used: Resources,
        freed: impl Iterator<Item = (Cow<'a, Resources>, &'a UptimeMs)> + Clone,
    ) -> Option<Resources> {
        let profile = &self.nodes[position].profile;
        freed.clone().for_each(|(resources, _)| used -= &resources);
        let mut free = profile.capacity.left_by(&used);
        self.add_work(24);
        if self.has_slot[position] {
            let mut timeline = self.timelines[position].clone();
            freed.for_each(|(resources, &end)| {
                timeline.cancel(self.now..end.max(self.now), &resources)
            });
            let (later, steps) = timeline.free(&profile.capacity, interval.period());
            self.add_work(20 + 8 * steps);
            free.narrow_to(&later);
        }
        self.within_reservations(position, interval, free)
    }

    fn within_reservations(
        &self,
        position: usize,
        interval: Interval,
        free: Resources,
    ) -> Option<Resources> {
        if self.reservations.is_empty() {
            return Some(free);
        }
        self.add_work(self.reservations.of_node(position).len());
        self.reservations
            .room(position, interval.reservation, interval.period(), free)
    }

    /// The resources of a node, or the licences, that are free from `from` until `horizon`. The timelines
    /// must have been built.
    fn free_between(&self, position: usize, from: UptimeMs, horizon: UptimeMs) -> Resources {
        let node = self.nodes.get(position);
        let capacity = node.map_or(&self.licenses, |node| &node.profile.capacity);
        let (free, steps) = self.timelines[position].free(capacity, from..horizon);
        self.add_work(2 + 2 * steps);
        free
    }

    /// The times after `from` at which resources of a node, or licences, may come free.
    pub fn change_times(&self, position: usize, from: UptimeMs) -> impl Iterator<Item = UptimeMs> {
        let reservation_ends = self
            .reservations
            .ends((position < self.nodes.len()).then_some(position), from);
        self.timelines[position]
            .change_times(from)
            .chain(reservation_ends)
    }

    pub fn has_licenses(&self, wanted: &Resources, interval: Interval) -> bool {
        let is_enough = |free| {
            self.reservations
                .licenses(interval.reservation, interval.period(), free)
                .covers(wanted)
        };
        let is_closed = || {
            interval.reservation.is_none()
                && wanted
                    .others
                    .keys()
                    .any(|name| self.closed_licenses.count_of(name) > 0)
        };
        let later = || self.free_between(self.nodes.len(), interval.from, interval.horizon());
        wanted.others.is_empty()
            || ((interval.from > self.now
                || (!is_closed() && is_enough(self.free_licenses.clone())))
                && (self.timelines.is_empty() || is_enough(later())))
    }

    /// Whether a job might fit from now on, judging by the summaries that failed searches have left.
    pub fn may_start(&self, min_request: &MinRequest, interval: Interval) -> bool {
        let scope = (interval.reservation, min_request.jobs_per_core);
        let summary = self
            .free_summaries
            .range((scope, 0)..(scope, interval.horizon()))
            .next_back();
        summary.is_none_or(|(_, summary)| summary.may_fit(min_request))
    }

    /// The start of the last backfill slot or reservation before `horizon`, or 0 if there is none.
    pub fn last_slot_before(&self, horizon: UptimeMs) -> UptimeMs {
        *self.slot_starts.range(..horizon).next_back().unwrap_or(&0)
    }

    /// The starts of the backfill slots and reservations within `times`.
    pub fn slot_starts_in(&self, times: Range<UptimeMs>) -> Vec<UptimeMs> {
        self.slot_starts
            .range(times.start.min(times.end)..times.end)
            .copied()
            .collect()
    }

    /// Records a summary of what is free during `interval`. Called after a search has failed, so that
    /// [`Self::may_start`] can rule out later jobs cheaply.
    pub fn summarize_free(&mut self, jobs_per_core: Option<u32>, interval: Interval) {
        let (scope, start) = (
            (interval.reservation, jobs_per_core),
            self.last_slot_before(interval.horizon()),
        );
        if self.fresh_summaries.insert((scope, start)) {
            let interval = interval.until(start.max(self.now) + 1);
            let rooms = self
                .open_nodes(scope)
                .filter_map(|position| Some((position, self.room_now(position, interval)?)));
            let summary = self.summarize(jobs_per_core, rooms);
            self.free_summaries.insert((scope, start), summary);
        }
    }

    /// A summary of the room on some nodes, for jobs that allow this many jobs on each of their cores.
    pub fn summarize(
        &self,
        jobs_per_core: Option<u32>,
        rooms: impl Iterator<Item = (usize, Resources)>,
    ) -> FreeSummary {
        FreeSummary::new(rooms.map(|(position, mut room)| {
            if let Some(jobs) = jobs_per_core {
                room.cores = room.cores_to_share(jobs, &self.nodes[position].profile.capacity);
            }
            room
        }))
    }

    /// Takes the resources of a job that starts now.
    pub fn start(&mut self, booking: Booking) {
        self.add_work(8 * booking.resources.len());
        for (position, resources) in &booking.resources {
            let was_open = self.open_nodes.remove(&self.preference(*position));
            let Node { free, profile, .. } = &mut self.nodes[*position];
            let is_alike =
                free.admits(resources.owner, resources.shares_cores(), &profile.capacity);
            free.take(resources);
            if resources.cores > 0 && !is_alike {
                *free = Resources::default();
                self.mixed_nodes.insert(*position);
            } else if was_open && free.cores > 0 {
                self.open_nodes.insert(self.preference(*position));
            } else if was_open && resources.shares_cores() {
                self.shared_nodes.insert(*position);
            }
            *self.taken.entry(*position).or_default() += resources;
        }
        if let Some(own) = booking.interval.reservation {
            self.reservations
                .take(own, &booking.resources, &booking.licenses);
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
        let interval = booking.interval.until(booking.interval.end());
        let is_free = |(position, resources): &(usize, Resources)| {
            let node = &self.nodes[*position];
            let has_room = |room: Resources| room.has_room_for(resources, &node.profile.capacity);
            node.takes_jobs() && self.room_later(*position, interval).is_some_and(has_room)
        };
        let licenses = self.free_between(self.nodes.len(), interval.from, interval.end());
        let licenses =
            self.reservations
                .licenses(interval.reservation, interval.period(), licenses);
        booking.resources.iter().all(is_free) && licenses.covers(&booking.licenses)
    }

    /// When resources are assumed to come free that a job may keep for this long. A job that is past its time
    /// limit may free them at any moment, but has not freed them now.
    pub fn end_after(
        &self,
        now: Duration,
        time_left: Option<Duration>,
        elapsed: Duration,
    ) -> UptimeMs {
        let to_ms = |time: Duration| time.as_millis() as UptimeMs;
        time_left
            .map_or(to_ms(now.saturating_sub(elapsed)) + FOREVER, |left| {
                to_ms(now + left)
            })
            .max(self.now + 1)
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
    pub fn build_timelines(&mut self, table: &JobTable, now: Duration) {
        if !self.timelines.is_empty() {
            return;
        }
        let (positions, mut count) = (positions_by_id(&self.nodes), 0);
        let mut ends = vec![Vec::new(); self.nodes.len() + 1];
        table.for_each_allocated(now, |held| {
            let position = held.node.map_or(Some(self.nodes.len()), |id| {
                *positions.get(id.0 as usize)?
            });
            if let Some(position) = position {
                ends[position].push((
                    self.end_after(now, held.time_left, held.elapsed),
                    held.resources,
                ));
            }
            count += 1;
        });
        self.overhead += 16 * count;
        let timelines = ends.into_iter().map(|ends| Timeline::new(self.now, ends));
        self.timelines = timelines.collect();
        for booking in std::mem::take(&mut self.started) {
            self.update_timelines(&booking, Timeline::book);
        }
    }
}
