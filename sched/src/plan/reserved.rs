//! The reservations during one pass. They are not booked on the timelines, as they may recur without end. They
//! only reduce what a job can have of whatever the timelines leave free.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::timeline::UptimeMs;
use crate::matcher::NodeMatcher;
use crate::reservation::licenses_inside;
use crate::{
    Job, JobDefinition, JobTable, Node, Reservation, ReservationObstacle, ReservationTimes,
    Resources, Rules, Stamp, Timestamp,
};

/// A job is planned to end this long before a reservation begins. It then still fits when its placement is
/// applied.
pub(super) const MARGIN: Duration = Duration::from_secs(1);
/// A backfill slot is looked for after at most this many spans of a recurring reservation.
const SPANS_AHEAD: usize = 8;

struct Entry {
    reservation: Arc<Reservation>,
    /// The positions of its nodes, ascending.
    positions: Vec<usize>,
    /// Its next span, or the one that holds now.
    next_span: Range<UptimeMs>,
    unused_licenses: Resources,
}

/// A reservation is identified by its index here.
#[derive(Default)]
pub struct Reservations {
    /// The time from which wall time and uptime are converted.
    anchor: Stamp,
    entries: Vec<Entry>,
    /// The reservations of each node, by its position. Empty if there are no reservations.
    by_position: Vec<Vec<usize>>,
    /// For reservations of cores: what their jobs have not taken, by index and position.
    unused: BTreeMap<(usize, usize), Resources>,
}

impl Reservations {
    pub fn new(table: &JobTable, nodes: &[Node], now: Stamp) -> Self {
        let mut all = Self {
            anchor: now,
            ..Self::default()
        };
        if table.reservations().next().is_none() {
            return all;
        }
        all.by_position = vec![Vec::new(); nodes.len()];
        let position_of = positions_by_id(nodes);
        for reservation in table.shared_reservations() {
            let Some(span) = reservation.spec.times.spans_after(now.wall).next() else {
                continue;
            };
            let known = reservation
                .nodes
                .iter()
                .filter_map(|node| *position_of.get(node.0 as usize)?);
            let (index, mut positions) = (all.entries.len(), Vec::from_iter(known));
            positions.sort_unstable();
            for &position in &positions {
                all.by_position[position].push(index);
                if reservation.spec.cores_per_node.is_some() {
                    let Node { id, profile, .. } = &nodes[position];
                    let unused = table
                        .ledger()
                        .unused_share(reservation, *id, &profile.capacity);
                    all.unused.insert((index, position), unused);
                }
            }
            all.entries.push(Entry {
                reservation: reservation.clone(),
                positions,
                next_span: all.to_uptimes(span),
                unused_licenses: table.ledger().unused_licenses(reservation),
            });
        }
        all
    }

    /// The span as outside jobs see it, with the margin.
    fn to_uptimes(&self, span: Range<Timestamp>) -> Range<UptimeMs> {
        let to_uptime = |time: Timestamp| {
            (self.anchor.uptime + time.since(self.anchor.wall)).as_millis() as UptimeMs
        };
        match span.end {
            ReservationTimes::NEVER => to_uptime(span.start.before(MARGIN))..UptimeMs::MAX,
            end => to_uptime(span.start.before(MARGIN))..to_uptime(end) + 1,
        }
    }

    pub fn to_wall(&self, time: UptimeMs) -> Timestamp {
        self.anchor
            .wall
            .after(Duration::from_millis(time).saturating_sub(self.anchor.uptime))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, index: usize) -> &Reservation {
        &self.entries[index].reservation
    }

    /// The reservations that hold at this time.
    pub fn holding(&self, now: UptimeMs) -> impl Iterator<Item = (usize, &Reservation)> {
        let (all, now) = (
            self.entries.iter().map(|entry| &*entry.reservation),
            self.to_wall(now),
        );
        all.enumerate()
            .filter(move |(_, reservation)| reservation.spec.times.span_at(now).is_some())
    }

    /// The positions of the nodes on which the reservation's jobs must run. `None` if they may run on any.
    pub fn positions(&self, own: Option<usize>) -> Option<&[usize]> {
        Some(&self.entries[own?])
            .filter(|entry| entry.reservation.has_nodes())
            .map(|entry| &*entry.positions)
    }

    /// The end of the reservation's span that holds now, or comes next.
    pub fn end_of(&self, index: usize) -> UptimeMs {
        self.entries[index].next_span.end
    }

    /// The next start of each reservation.
    pub fn starts(&self) -> impl Iterator<Item = UptimeMs> {
        self.entries.iter().map(|entry| entry.next_span.start)
    }

    /// The first times after `from` at which a reservation of the node ends, or with `None` one of licences.
    pub fn ends(&self, position: Option<usize>, from: UptimeMs) -> Vec<UptimeMs> {
        let has_licenses = |&index: &usize| !self.get(index).spec.licenses.is_empty();
        let indices = match position {
            Some(position) => self.of_node(position).to_vec(),
            None => (0..self.entries.len()).filter(has_licenses).collect(),
        };
        let spans = |index| {
            self.get(index)
                .spec
                .times
                .spans_after(self.to_wall(from))
                .take(SPANS_AHEAD)
        };
        let ends = indices
            .into_iter()
            .flat_map(spans)
            .map(|span| self.to_uptimes(span).end);
        ends.filter(|&end| end < UptimeMs::MAX).collect()
    }

    pub fn of_node(&self, position: usize) -> &[usize] {
        self.by_position.get(position).map_or(&[], Vec::as_slice)
    }

    /// Whether the reservation keeps resources from a job of `own` that runs during `period`.
    fn is_in_the_way(&self, index: usize, own: Option<usize>, period: &Range<UptimeMs>) -> bool {
        let Entry {
            reservation,
            next_span,
            ..
        } = &self.entries[index];
        let later_span = || {
            reservation
                .spec
                .times
                .spans_after(self.to_wall(period.start))
                .next()
        };
        next_span.start < period.end
            && reservation.binds(own.map(|own| self.get(own)))
            && (period.start < next_span.end
                || later_span().is_some_and(|span| self.to_uptimes(span).start < period.end))
    }

    /// The part of what is `free` on a node during `period` that a job of the reservation `own`, or of none, may
    /// take. `None` if it may not have the node at all.
    pub fn room(
        &self,
        position: usize,
        own: Option<usize>,
        period: Range<UptimeMs>,
        mut free: Resources,
    ) -> Option<Resources> {
        let unused = |index| {
            move || {
                self.unused
                    .get(&(index, position))
                    .cloned()
                    .unwrap_or_default()
            }
        };
        for &index in self.of_node(position) {
            if self.is_in_the_way(index, own, &period) {
                free = self.get(index).room_outside(free, unused(index))?;
            }
        }
        match own.filter(|&own| self.get(own).has_nodes()) {
            Some(own) if !self.of_node(position).contains(&own) => None,
            Some(own) => Some(self.get(own).room_inside(free, unused(own))),
            None => Some(free),
        }
    }

    /// Like [`Self::room`], for licences.
    pub fn licenses(
        &self,
        own: Option<usize>,
        period: Range<UptimeMs>,
        mut free: Resources,
    ) -> Resources {
        for (index, entry) in self.entries.iter().enumerate() {
            if !entry.unused_licenses.others.is_empty() && self.is_in_the_way(index, own, &period) {
                free -= &entry.unused_licenses;
            }
        }
        if let Some(entry) = own.map(|own| &self.entries[own]) {
            licenses_inside(
                &mut free,
                &entry.reservation.spec.licenses,
                &entry.unused_licenses,
            );
        }
        free
    }

    /// Counts what a job that starts in the reservation takes.
    pub fn take(&mut self, own: usize, shares: &[(usize, Resources)], licenses: &Resources) {
        self.entries[own].unused_licenses -= licenses;
        for (position, share) in shares {
            self.unused
                .entry((own, *position))
                .and_modify(|unused| *unused -= share);
        }
    }
}

/// The position of each node in `nodes`, by its id.
pub(super) fn positions_by_id(nodes: &[Node]) -> Vec<Option<usize>> {
    let own_nodes = || {
        nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| !node.id.is_remote())
    };
    let mut positions = vec![
        None;
        own_nodes()
            .map(|(_, node)| node.id.0 as usize + 1)
            .max()
            .unwrap_or(0)
    ];
    own_nodes().for_each(|(position, node)| positions[node.id.0 as usize] = Some(position));
    positions
}

/// Finds out, for listings, whether reservations are what keeps a job waiting.
pub struct ReservationAdvisor<'a> {
    table: &'a JobTable,
    rules: &'a Rules,
    nodes: Vec<Node>,
    reservations: Reservations,
}

impl<'a> ReservationAdvisor<'a> {
    /// `nodes` are the instance's own, with what is free on each.
    pub fn new(table: &'a JobTable, rules: &'a Rules, nodes: Vec<Node>, now: Stamp) -> Self {
        let reservations = Reservations::new(table, &nodes, now);
        Self {
            table,
            rules,
            nodes,
            reservations,
        }
    }

    /// What keeps the job out of the reservation that it names. This looks at no node.
    pub fn own_obstacle(
        table: &JobTable,
        rules: &Rules,
        now: Stamp,
        definition: &JobDefinition,
    ) -> Option<ReservationObstacle> {
        let spec = definition.spec;
        let name = spec.request.refinements.reservation.clone()?;
        let Some(reservation) = table.reservation(&name) else {
            return Some(ReservationObstacle::Gone(name));
        };
        let partition = &rules.partitions[rules.partition_index(spec.partitions.first()?)?];
        let limit = reservation.time_limit(
            now.wall,
            partition.time_limit(spec.time_limit),
            spec.start_limits.min_time,
        );
        match table
            .policy(rules, now.uptime)
            .may_use(reservation, spec, definition.user)
        {
            true => limit
                .is_none()
                .then_some(ReservationObstacle::NotBegun(name)),
            false => Some(ReservationObstacle::Denied(name)),
        }
    }

    /// The reservation that the job is not in and that it waits for, if it would otherwise fit on what is free or,
    /// failing that, on idle nodes. `examine` is called for each look at a node.
    pub fn obstacle(
        &self,
        job: &Job,
        definition: &JobDefinition,
        examine: impl Fn(),
    ) -> Option<ReservationObstacle> {
        let (spec, all) = (definition.spec, &self.reservations);
        let now = all.anchor.uptime.as_millis() as UptimeMs;
        let named = spec.request.refinements.reservation.as_ref();
        let own = all
            .holding(now)
            .find(|(_, own)| Some(&own.spec.name) == named)
            .map(|(index, _)| index);
        let partition =
            &self.rules.partitions[self.rules.partition_index(spec.partitions.first()?)?];
        let limit = partition.time_limit(spec.time_limit);
        let limit = own.map_or(Some(limit), |own| {
            all.get(own).time_limit(all.anchor.wall, limit, None)
        })?;
        let end = limit.map_or(UptimeMs::MAX, |limit| now + limit.as_millis() as UptimeMs);
        let mut in_the_way = Vec::from_iter(
            (0..all.entries.len()).filter(|&index| all.is_in_the_way(index, own, &(now..end))),
        );
        in_the_way.sort_by_key(|&index| all.entries[index].next_span.start);
        let (mut matcher, licenses) = (
            NodeMatcher::for_job(job, &spec.request, &self.nodes),
            Resources::from_gres(&spec.request.licenses),
        );
        [false, true].into_iter().find_map(|is_idle| {
            // Whether the job fits if only the first `count` of those reservations are there.
            let mut fits = |count: usize| {
                let is_there = |index: &usize| in_the_way[..count].contains(index);
                let offer = |matcher: &NodeMatcher, position: usize| {
                    examine();
                    let node = Some(&self.nodes[position]).filter(|node| node.takes_jobs())?;
                    let mut free = if is_idle {
                        node.profile.capacity.clone()
                    } else {
                        node.free.clone()
                    };
                    for &index in all.of_node(position).iter().filter(|index| is_there(index)) {
                        free = all.get(index).room_outside(free, || {
                            all.get(index).share_of(&node.profile.capacity)
                        })?;
                    }
                    all.positions(own)
                        .is_none_or(|own| own.binary_search(&position).is_ok())
                        .then_some(())?;
                    matcher.offer(position, node, &free)
                };
                let mut free = if is_idle {
                    self.rules.all_licenses()
                } else {
                    self.table.free_licenses(self.rules)
                };
                in_the_way[..count]
                    .iter()
                    .for_each(|&index| free -= &all.entries[index].unused_licenses);
                let place = |matcher: &NodeMatcher| {
                    matcher.place(0..self.nodes.len(), |position| offer(matcher, position))
                };
                free.covers(&licenses)
                    && matcher
                        .find_choice(&spec.partitions, self.rules, place)
                        .is_some()
            };
            if in_the_way.is_empty() || !fits(0) || fits(in_the_way.len()) {
                return None;
            }
            let passed = Vec::from_iter(1..in_the_way.len()).partition_point(|&count| fits(count));
            let entry = &all.entries[in_the_way[passed]];
            let seconds = entry.next_span.start.saturating_sub(now) / 1000;
            // Leave the user time to act on the advice.
            let seconds = if seconds >= 120 {
                (seconds - 30) / 60 * 60
            } else {
                seconds
            };
            Some(ReservationObstacle::InTheWay {
                name: entry.reservation.spec.name.clone(),
                is_maintenance: entry.reservation.spec.is_maintenance,
                fitting_limit: (seconds > 0).then(|| Duration::from_secs(seconds)),
            })
        })
    }
}
