//! Changes the time limits of jobs that have left the queue.

use std::time::Duration;

use super::JobTable;
use crate::accounts::Loads;
use crate::{JobCommand, JobId, JobState, ReservationTimes, Rules, Stamp, TimeLimit};

impl JobTable {
    /// Whether the active job's time limit may be shorter than its spec says, so that it could start.
    pub(super) fn has_cut_limit(&self, id: JobId) -> bool {
        self.spec(id)
            .is_some_and(|spec| spec.start_limits.min_time.is_some() || spec.is_secondary())
    }

    fn elapsed(&self, id: JobId, now: Duration) -> Duration {
        let attempt = self.attempt_of(id);
        attempt.map_or(Duration::ZERO, |attempt| attempt.elapsed(now))
    }

    /// The time limit with which the active job would end with its reservation.
    fn longest_in_reservation(&self, stamp: Stamp, id: JobId) -> Option<Duration> {
        let left = self.end_of_reservation(id, stamp.wall)?.since(stamp.wall);
        Some(Duration::from_secs(
            (self.elapsed(id, stamp.uptime) + left).as_secs(),
        ))
    }

    /// Refuses a longer time limit for a job that ends with its reservation already.
    pub(super) fn check_gains_time(
        &self,
        stamp: Stamp,
        id: JobId,
        asked: Option<Duration>,
    ) -> Result<(), String> {
        let old = self.allocation(id).and_then(|own| own.time_limit);
        match old.zip(self.longest_in_reservation(stamp, id)) {
            Some((old, most))
                if most <= old + Duration::from_secs(1)
                    && asked.is_none_or(|asked| asked > old) =>
            {
                Err(format!(
                    "job {id} ends with its reservation; make that longer first"
                ))
            }
            _ => Ok(()),
        }
    }

    /// Cuts the time limit of a job that has been suspended, so that it still ends with its reservation.
    pub(super) fn cut_to_reservation(&mut self, stamp: Stamp, id: JobId) {
        if let Some(most) = self
            .longest_in_reservation(stamp, id)
            .filter(|_| self.primary_of(id).is_none())
            && let Some(allocation) = self.allocation_mut(id)
            && allocation.time_limit.is_none_or(|limit| limit > most)
        {
            allocation.time_limit = Some(most);
            self.update_desired_state(id, |desired| desired.time_limit = Some(most));
            self.follow_time_limit(stamp, id);
        }
    }

    /// The time limit `asked` in the active job's partition, cut so that the job ends with its reservation.
    fn limit_within_reservation(
        &self,
        stamp: Stamp,
        rules: &Rules,
        id: JobId,
        asked: TimeLimit,
    ) -> Option<Duration> {
        let partition = rules.partition_index(&self.allocation(id)?.partition)?;
        rules.partitions[partition]
            .time_limit(asked)
            .into_iter()
            .chain(self.longest_in_reservation(stamp, id))
            .min()
    }

    /// Checks that an active job and its secondaries may have the time limit `asked`, and counts the new limit in
    /// `loads`.
    pub(super) fn check_time_limit(
        &self,
        loads: &mut Loads,
        rules: &Rules,
        stamp: Stamp,
        id: JobId,
        asked: TimeLimit,
    ) -> Result<(), String> {
        let elapsed = self.elapsed(id, stamp.uptime);
        let time_left = |limit: Option<Duration>| limit.map(|limit| limit.saturating_sub(elapsed));
        let end = |limit| ReservationTimes::span(stamp.wall, time_left(limit)).end;
        let old = self
            .allocation(id)
            .and_then(|allocation| allocation.time_limit);
        let new = self.limit_within_reservation(stamp, rules, id, asked);
        // A suspended job has no right to the time by which its end has slipped.
        let record = self
            .job(id)
            .filter(|job| job.state() == JobState::Suspended)
            .and_then(|job| job.records.last());
        let old_end = record.map_or(end(old), |record| {
            ReservationTimes::span(record.began, old).end
        });
        for member in self.group_of(id) {
            let in_the_way = self.allocation(member).and_then(|allocation| {
                self.reservation_in_the_way(member, &allocation.licenses, old_end, end(new))
            });
            if let Some(other) = in_the_way.filter(|_| end(new) > end(old)) {
                return Err(format!(
                    "job {member} would run into the reservation {:?}",
                    other.spec.name
                ));
            }
            let for_secondary =
                time_left(new).map(|left| left + self.elapsed(member, stamp.uptime));
            let asked = if member == id {
                asked
            } else {
                for_secondary.into()
            };
            self.change_time_limit(loads, rules, stamp.uptime, member, asked)?;
        }
        Ok(())
    }

    /// Gives an active job another time limit, if its partition, its limits and the reservations allow that. The
    /// job's deadline cuts the limit, either here or when the attempt begins.
    pub(super) fn set_time_limit(
        &mut self,
        stamp: Stamp,
        rules: &Rules,
        id: JobId,
        asked: TimeLimit,
    ) {
        self.recount(stamp.uptime);
        let mut loads = self.loads.sums.clone();
        if self
            .check_time_limit(&mut loads, rules, stamp, id, asked)
            .is_err()
        {
            return;
        }
        let time_left = self.get(id).and_then(|(job, definition)| {
            let record = job.attempt().and(job.records.last())?;
            definition.spec.start_limits.cut(None, record.began)
        });
        let uncut = self.limit_within_reservation(stamp, rules, id, asked);
        let limit = uncut.into_iter().chain(time_left).min();
        if let Some(allocation) = self.allocation_mut(id)
            && rules.partition_index(&allocation.partition).is_some()
            && std::mem::replace(&mut allocation.time_limit, limit) != limit
        {
            self.update_desired_state(id, |desired| desired.time_limit = limit);
            // A child makes its own cut, as it knows better when the tasks have started.
            self.send_command(id, JobCommand::SetTimeLimit(uncut));
            self.follow_time_limit(stamp, id);
        }
    }
}
