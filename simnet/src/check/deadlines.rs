//! Checks jobs that have a deadline.

use std::time::Duration;

use banyan_api::view::JobInfo;
use banyan_sched::{JobId, JobSpec};

use super::timeline::Timeline;
use super::{Invariant, SimResult};
use crate::machine::true_wall_time;
use crate::{Job, secs};

/// The shortest time limit that a deadline leaves a job.
const MIN_LIMIT: Duration = secs(1);

/// Fails if the job runs with a time limit that ends after its deadline, by the clock of the job's log.
/// `submitted` is `None` for a remote job.
pub(super) fn check_time_limit(
    id: JobId,
    job: &banyan_sched::Job,
    spec: &JobSpec,
    submitted: Option<&Job>,
) -> SimResult {
    let asked = submitted.and_then(|job| job.deadline).map(true_wall_time);
    let (Some(deadline), Some(attempt), Some((start, ..))) = (
        asked.or(spec.start_limits.deadline),
        job.attempt(),
        job.last_start(),
    ) else {
        return Ok(());
    };
    let limit = attempt.desired_state.time_limit;
    let is_in_time =
        limit.is_some_and(|limit| limit <= MIN_LIMIT || start.after(limit) <= deadline);
    Invariant::InTime.require(is_in_time, || {
        format!("job {id} has the limit {limit:?} from {start:?} on, but must end by {deadline:?}")
    })
}

impl Timeline {
    /// Whether the job has ended so near to its deadline that the deadline explains a timeout.
    pub(super) fn explains_missed_deadline(&self, job: &Job, info: &JobInfo) -> bool {
        job.deadline.is_some_and(|deadline| {
            // One clock may have cut the limit, another measured it, and a third dated the end. The cut rounds
            // down to whole seconds.
            let earliest = deadline
                .mul_f64(1.0 - 3.0 * self.max_drift)
                .saturating_sub(MIN_LIMIT);
            self.has_wrong_clocks || info.end_time >= Some(true_wall_time(earliest))
        })
    }
}
