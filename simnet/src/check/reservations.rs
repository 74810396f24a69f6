//! Checks that reservations are kept. Their times and users are taken from the operators' requests.

use std::collections::BTreeMap;
use std::time::Duration;

use banyan_sched::{JobId, NodeCatalog, Reservation, ReservationSpec, Timestamp};
use banyan_state::State;

use super::accounting::key_of;
use super::timeline::Timeline;
use super::{Invariant, SimResult};
use crate::{ADMINISTRATOR, secs};

/// A time limit is cut to whole seconds, and keeps a second's distance from a reservation.
const CUT_MARGIN: Duration = secs(2);

/// What operators have asked to reserve, by name. No name is used twice.
#[derive(Default)]
pub(super) struct AskedReservations(BTreeMap<String, ReservationSpec>);

/// When the job's attempt ends at the latest, if the entry has started it or has let it run for longer. `None`
/// inside stands for never.
fn new_end(before: &State, state: &State, id: JobId) -> Option<Option<Timestamp>> {
    let limit_in = |state: &State| state.jobs().get(id)?.0.allocation.as_ref()?.time_limit;
    let attempt = state
        .jobs()
        .get(id)?
        .0
        .attempt()
        .filter(|attempt| attempt.suspension.is_none())?;
    let (limit, stamp) = (limit_in(state), state.stamp());
    let is_longer = limit_in(before).is_some_and(|old| limit.is_none_or(|limit| limit > old));
    let time_left = limit.map(|limit| (attempt.began + limit).saturating_sub(stamp.uptime));
    (is_longer || before.jobs().attempt(attempt.id).is_none())
        .then(|| time_left.map(|left| stamp.wall.after(left)))
}

impl AskedReservations {
    pub fn add(&mut self, spec: &ReservationSpec) {
        self.0.insert(spec.name.clone(), spec.clone());
    }

    pub fn check(&mut self, timeline: &mut Timeline, before: &State, state: &State) -> SimResult {
        // A start that is well in the past, by the clock of the entry that makes the reservation, stands for now.
        for (name, asked) in &mut self.0 {
            let is_new = state.jobs().reservation(name).is_some()
                && before.jobs().reservation(name).is_none();
            if is_new && state.stamp().wall.since(asked.times.start) > secs(60) {
                asked.times.start = state.stamp().wall;
            }
        }
        // The end of a reservation stops its jobs, however late they have started.
        for Reservation { spec, .. } in before.jobs().reservations() {
            if spec.times.span_at(state.stamp().wall).is_none() {
                let inside = before.jobs().jobs_in_reservation(&spec.name);
                let jobs = inside.filter_map(|id| before.jobs().get(id));
                let keys = jobs.filter_map(|(job, definition)| key_of(job, &definition));
                timeline
                    .cut_limits
                    .extend(keys.map(|key| (key, Duration::ZERO)));
            }
        }
        if state.jobs().pending().len() > 0 {
            for id in state.jobs().active() {
                record_backfilled_limit(timeline, before, state, id);
            }
        }
        let reservations = state.jobs().reservations();
        for (reservation, asked) in
            reservations.filter_map(|own| Some((own, self.0.get(&own.spec.name)?)))
        {
            for id in state.jobs().active() {
                record_cut_limit(timeline, state, reservation, id);
                if let Some(end) = new_end(before, state, id) {
                    timeline.starts_beside_reservations += 1;
                    check_job(before, state, reservation, asked, id, end)?;
                }
            }
        }
        Ok(())
    }
}

/// Remembers the time limit of a job that leaves the queue while others wait, if the job accepts one that short.
fn record_backfilled_limit(
    timeline: &mut Timeline,
    before: &State,
    state: &State,
    id: JobId,
) -> Option<()> {
    let (job, definition) = state.jobs().get(id)?;
    let least = definition.spec.start_limits.min_time?;
    let was_queued = before
        .jobs()
        .get(id)
        .is_none_or(|(job, _)| job.allocation.is_none());
    let limit = job
        .allocation
        .as_ref()?
        .time_limit
        .filter(|&limit| was_queued && limit >= least)?;
    let known = timeline
        .cut_limits
        .entry(key_of(job, &definition)?)
        .or_insert(limit);
    *known = limit.min(*known);
    Some(())
}

/// Remembers a time limit that ends just before the reservation begins or ends.
fn record_cut_limit(
    timeline: &mut Timeline,
    state: &State,
    reservation: &Reservation,
    id: JobId,
) -> Option<()> {
    let ((job, definition), now) = (state.jobs().get(id)?, state.stamp().wall);
    let (allocation, span) = job
        .allocation
        .as_ref()
        .zip(reservation.spec.times.spans_after(now).next())?;
    let edge = match allocation.reservation.as_ref() == Some(&reservation.spec.name) {
        true => span.end,
        false => definition.spec.start_limits.min_time.map(|_| span.start)?,
    };
    let limit = allocation
        .time_limit
        .filter(|&limit| now.after(limit + CUT_MARGIN) >= edge)?;
    let known = timeline
        .cut_limits
        .entry(key_of(job, &definition)?)
        .or_insert(limit);
    *known = limit.min(*known);
    Some(())
}

/// Fails if a job that may now run until `end` is in a reservation for others, or runs into one.
fn check_job(
    before: &State,
    state: &State,
    reservation: &Reservation,
    asked: &ReservationSpec,
    id: JobId,
    end: Option<Timestamp>,
) -> SimResult {
    let Some((job, definition)) = state.jobs().get(id) else {
        return Ok(());
    };
    let (Some(attempt), Some(allocation)) = (job.attempt(), &job.allocation) else {
        return Ok(());
    };
    let (name, uid) = (&asked.name, definition.user.uid);
    if allocation.reservation.as_ref() == Some(name) {
        let is_admitted = uid == ADMINISTRATOR || asked.users.contains(&uid.to_string());
        return Invariant::KeptReservation.require(is_admitted, || {
            format!("job {id} of uid {uid} runs in {asked:?}")
        });
    }
    let own = allocation
        .reservation
        .as_ref()
        .and_then(|name| state.jobs().reservation(name));
    let span = asked.times.spans_after(state.stamp().wall).next();
    // An operator may have let the reservation overlap a job that was out of the queue already.
    let was_overlapped = asked.ignores_jobs
        && before
            .jobs()
            .get(id)
            .is_some_and(|(old, _)| old.allocation.is_some());
    if span.is_none_or(|span| end.is_some_and(|end| end <= span.start))
        || was_overlapped
        || own.is_some_and(|own| own.spec.is_maintenance && !asked.is_maintenance)
    {
        return Ok(());
    }
    let mut met = attempt
        .remaining
        .iter()
        .filter(|&(&node, _)| reservation.nodes.contains(node));
    met.try_for_each(|(&node, (_, held))| {
        let cores = state
            .nodes()
            .profile(node)
            .map_or(0, |profile| profile.capacity.cores);
        let left = asked
            .cores_per_node
            .map_or(0, |reserved| cores.saturating_sub(reserved));
        Invariant::KeptReservation.require(held.cores <= left, || {
            format!(
                "job {id} may use {} cores of {node:?} until {end:?}, despite {asked:?}",
                held.cores
            )
        })
    })
}
