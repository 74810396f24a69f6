//! Checks the stream of job events. Each job must go through legal states to the final state that the job
//! listing shows, and must not start before its dependency and its array's throttle allow.

use std::collections::BTreeMap;

use banyan_api::view::{JobChange, JobInfo};
use banyan_sched::{JobId, JobState};

use super::jobs::{Submissions, submission_id_of};
use super::{Invariant, SimResult};

fn is_legal_transition(before: Option<JobState>, state: JobState, has_deadline: bool) -> bool {
    use JobState::{
        Cancelled, Completed, Failed, Pending, Preempted, Running, Starting, Suspended, Timeout,
    };
    matches!(
        (before, state),
        (None | Some(Starting | Running | Suspended), Pending)
            | (Some(Pending), Starting)
            | (Some(Starting | Suspended), Running)
            | (Some(Running), Suspended)
            | (Some(Running | Suspended), Completed | Timeout | Preempted)
            | (
                Some(Pending | Starting | Running | Suspended),
                Failed | Cancelled
            )
    ) || (has_deadline && (before, state) == (Some(Pending), Timeout))
}

impl Submissions {
    /// Checks all job events against a listing of all jobs, taken after they have all ended.
    pub fn check_job_events(&self, listing: &[JobInfo], changes: &[JobChange]) -> SimResult {
        let listed = BTreeMap::from_iter(listing.iter().map(|info| (info.id, info)));
        let mut states = BTreeMap::<JobId, JobState>::new();
        for &JobChange { id, state, .. } in changes {
            let before = states.insert(id, state);
            let submitted = listed.get(&id).and_then(|info| self.submission_of(info));
            let has_deadline = submitted.is_some_and(|job| job.deadline.is_some());
            Invariant::WholeWatch
                .require(is_legal_transition(before, state, has_deadline), || {
                    format!("job {id} goes from {before:?} to {state:?}")
                })?;
            let info = listed.get(&id).filter(|_| state == JobState::Starting);
            let Some((info, job)) = info.and_then(|info| Some((info, self.submission_of(info)?)))
            else {
                continue;
            };
            let states_of = |submission: Option<JobId>| {
                let is_member = move |other: &&JobInfo| Some(submission_id_of(other)) == submission;
                let members = listing.iter().filter(is_member);
                members.map(|other| states.get(&other.id).copied().unwrap_or_default())
            };
            let active = states_of(info.array.map(|(array, _)| array))
                .filter(|&sibling| sibling != JobState::Pending && !sibling.has_ended())
                .count();
            let is_in_turn = states_of(job.dependency).all(JobState::has_ended)
                && job.throttle.is_none_or(|limit| active <= limit as usize);
            Invariant::InTurn
                .require(is_in_turn, || format!("job {id} starts too soon: {job:?}"))?;
        }
        let ends = BTreeMap::from_iter(listing.iter().map(|info| (info.id, info.state)));
        Invariant::WholeWatch.require(states == ends, || {
            format!("the changes of jobs end in {states:?}, unlike their listing")
        })
    }
}
