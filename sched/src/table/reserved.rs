//! Keeps jobs out of each other's reservations, and within their own.

use std::ops::Range;
use std::time::Duration;

use banyan_base::NodeId;

use super::JobTable;
use crate::ledger::Ledger;
use crate::reservation::licenses_inside;
use crate::{
    Event, JobId, LaunchId, Layout, Reservation, ReservationTimes, Resources, Rules, Stamp,
    Timestamp,
};

/// The reservations, as they concern one job that starts now.
pub(crate) struct ReservedView<'a> {
    ledger: &'a Ledger,
    own: Option<&'a Reservation>,
    /// The reservations that begin before the job ends, and bind it.
    others: Vec<&'a Reservation>,
}

impl ReservedView<'_> {
    /// The part of what is `free` on a node that the job may take. `None` if it may not have the node at all.
    pub fn room(
        &self,
        node: NodeId,
        capacity: &Resources,
        mut free: Resources,
    ) -> Option<Resources> {
        for other in self
            .others
            .iter()
            .filter(|other| other.nodes.contains(node))
        {
            free = other.room_outside(free, || self.ledger.unused_share(other, node, capacity))?;
        }
        match self.own.filter(|own| own.has_nodes()) {
            Some(own) if !own.nodes.contains(node) => None,
            Some(own) => {
                Some(own.room_inside(free, || self.ledger.unused_share(own, node, capacity)))
            }
            None => Some(free),
        }
    }

    /// Whether another reservation has any part of the node.
    pub fn touches(&self, node: NodeId) -> bool {
        self.others.iter().any(|other| other.nodes.contains(node))
    }

    pub fn has_licenses(&self, rules: &Rules, wanted: &Resources) -> bool {
        wanted.others.is_empty() || self.free_licenses(rules).covers(wanted)
    }

    pub fn free_licenses(&self, rules: &Rules) -> Resources {
        let mut free = self.ledger.free_licenses(rules);
        self.others
            .iter()
            .for_each(|other| free -= &self.ledger.unused_licenses(other));
        if let Some(own) = self.own {
            licenses_inside(
                &mut free,
                &own.spec.licenses,
                &self.ledger.unused_licenses(own),
            );
        }
        free
    }
}

impl JobTable {
    /// The view of a job that starts `now` with this time limit, in the reservation `own` or in none.
    pub(crate) fn reserved_view(
        &self,
        now: Timestamp,
        limit: Option<Duration>,
        own: Option<&str>,
    ) -> ReservedView<'_> {
        let own = own.and_then(|name| self.reservation(name));
        let others = self.overlapping(own, ReservationTimes::span(now, limit));
        ReservedView {
            ledger: &self.ledger,
            own,
            others: others.map(|(_, other)| other).collect(),
        }
    }

    /// The reservations that bind a job of `own` during `period`, each with the start of its span.
    fn overlapping<'a>(
        &'a self,
        own: Option<&'a Reservation>,
        period: Range<Timestamp>,
    ) -> impl Iterator<Item = (Timestamp, &'a Reservation)> {
        let binding = self.reservations().filter(move |other| other.binds(own));
        binding.filter_map(move |other| Some((other.spec.times.first_overlap(&period)?, other)))
    }

    fn reservation_of(&self, id: JobId) -> Option<&Reservation> {
        self.reservations.get_min()?;
        self.reservation(self.allocation(id)?.reservation.as_ref()?)
    }

    /// A reservation that the active job would run into if it went on until `end`, and that it would not have
    /// met by `old_end`. It is one that has a node of the job, or any of `licenses`.
    pub(super) fn reservation_in_the_way(
        &self,
        id: JobId,
        licenses: &Resources,
        old_end: Timestamp,
        end: Timestamp,
    ) -> Option<&Reservation> {
        self.reservations.get_min().filter(|_| old_end < end)?;
        let job = self.job(id)?;
        let is_met = |other: &Reservation| {
            let running = job
                .attempt()
                .into_iter()
                .flat_map(|attempt| attempt.remaining.keys());
            let starting = job
                .launch()
                .into_iter()
                .flat_map(|launch| launch.candidates.keys());
            running
                .chain(starting)
                .any(|&node| other.nodes.contains(node))
                || (other.spec.licenses.iter()).any(|license| licenses.count_of(&license.name) > 0)
        };
        let mut others = self.overlapping(self.reservation_of(id), old_end..end);
        others
            .find(|&(start, other)| start >= old_end && is_met(other))
            .map(|(_, other)| other)
    }

    /// The end of the active job's reservation, if that holds at `now`.
    pub(super) fn end_of_reservation(&self, id: JobId, now: Timestamp) -> Option<Timestamp> {
        let end = self.reservation_of(id)?.spec.times.span_at(now)?.end;
        (end < ReservationTimes::NEVER).then_some(end)
    }

    /// Looks at the reservations again when a launch is complete, because it has taken time. Shortens the job's
    /// time limit as far as its own reservation needs, or its `--time-min` allows. Returns whether the job then
    /// ends before the reservations on its nodes begin.
    pub(super) fn fit_before_reservations(
        &mut self,
        stamp: Stamp,
        id: LaunchId,
        layout: &Layout,
    ) -> bool {
        let found = self
            .launch(id)
            .and(self.spec(id.job))
            .zip(self.allocation(id.job));
        let Some((spec, allocation)) = found.filter(|_| !self.reservations.is_empty()) else {
            return true;
        };
        let whole_seconds = |end: Timestamp| Duration::from_secs(end.since(stamp.wall).as_secs());
        let own_left = self
            .end_of_reservation(id.job, stamp.wall)
            .map(whole_seconds);
        let own_left = own_left.map(|left| left.max(Duration::from_secs(1)));
        let mut limit = allocation.time_limit.into_iter().chain(own_left).min();
        let others = self.overlapping(
            self.reservation_of(id.job),
            ReservationTimes::span(stamp.wall, limit),
        );
        let has_node = |other: &Reservation| {
            other.spec.cores_per_node.is_none()
                && layout.nodes().any(|node| other.nodes.contains(node))
        };
        // An operator may have made a reservation over the job since its launch began.
        let is_ignored_by = |other: &Reservation| {
            let mut events = self.job(id.job).into_iter().flat_map(|job| &job.events);
            let began = events.rfind(|(_, event)| matches!(event, Event::Prepare(_)));
            other.spec.ignores_jobs && began.is_some_and(|&(began, _)| began <= other.changed)
        };
        if let Some(start) = others
            .filter(|(_, other)| has_node(other) && !is_ignored_by(other))
            .map(|(start, _)| start)
            .min()
        {
            limit = Some(whole_seconds(start));
            if spec
                .start_limits
                .min_time
                .is_none_or(|least| Some(least.max(Duration::from_secs(1))) > limit)
            {
                return false;
            }
        }
        if let Some(allocation) = self.allocation_mut(id.job) {
            allocation.time_limit = limit;
        }
        true
    }

    /// Whether a reservation has the whole node at this time.
    pub fn is_reserved(&self, node: NodeId, now: Timestamp) -> bool {
        self.reservations().any(|reservation| {
            reservation.spec.cores_per_node.is_none()
                && reservation.nodes.contains(node)
                && reservation.spec.times.span_at(now).is_some()
        })
    }
}
