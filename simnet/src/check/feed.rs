//! The changes that a follower reads: one whole life for each job, in an order that its limits allow.

use std::collections::BTreeMap;

use banyan_api::view::{JobChange, JobInfo};
use banyan_sched::{JobId, JobState};

use super::jobs::Jobs;
use super::{Invariant, Verdict};

fn may_follow(before: Option<JobState>, state: JobState) -> bool {
    use JobState::{Cancelled, Completed, Failed, Pending, Running, Starting, Timeout};
    matches!(
        (before, state),
        (None | Some(Starting | Running), Pending)
            | (Some(Pending), Starting)
            | (Some(Starting), Running)
            | (Some(Running), Completed | Timeout)
            | (Some(Pending | Starting | Running), Failed | Cancelled)
    )
}

impl Jobs {
    /// Judges all changes, by a listing of all jobs when they have ended.
    pub fn check_changes(&self, listing: &[JobInfo], changes: &[JobChange]) -> Verdict {
        let listed = BTreeMap::from_iter(listing.iter().map(|info| (info.id, info)));
        let mut states = BTreeMap::<JobId, JobState>::new();
        for &JobChange { id, state, .. } in changes {
            let before = states.insert(id, state);
            Invariant::WholeWatch.require(may_follow(before, state), || {
                format!("job {id} goes from {before:?} to {state:?}")
            })?;
            let info = listed.get(&id).filter(|_| state == JobState::Starting);
            let Some((info, job)) = info.and_then(|it| Some((it, self.submission_of(it)?))) else {
                continue;
            };
            let states_of = |batch: Option<JobId>| {
                let is_in = move |it: &&JobInfo| Some(it.array.map_or(it.id, |it| it.0)) == batch;
                listing
                    .iter()
                    .filter(is_in)
                    .map(|it| states.get(&it.id).copied().unwrap_or_default())
            };
            let siblings = states_of(info.array.map(|(array, _)| array));
            let active = siblings
                .filter(|&it| it != JobState::Pending && !it.has_ended())
                .count();
            let is_in_turn = states_of(job.after).all(JobState::has_ended)
                && job.throttle.is_none_or(|most| active <= most as usize);
            Invariant::InTurn
                .require(is_in_turn, || format!("job {id} starts too soon: {job:?}"))?;
        }
        let ends = listing.iter().map(|info| (info.id, info.state));
        Invariant::WholeWatch.require(
            states.clone().into_iter().eq(BTreeMap::from_iter(ends)),
            || format!("the changes of jobs end in {states:?}, unlike their listing"),
        )
    }
}
