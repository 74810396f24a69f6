//! Checks that the jobs of a group start and stop together.

use std::collections::BTreeSet;

use banyan_sched::{Attempt, JobId};
use banyan_state::State;

use super::accounting::key_of;
use super::jobs::Submissions;
use super::{Invariant, SimResult};

fn attempt_of(state: &State, id: JobId) -> Option<&Attempt> {
    state.jobs().get(id)?.0.attempt()
}

pub(super) fn check_groups(submissions: &Submissions, before: &State, state: &State) -> SimResult {
    let is_new = |id| {
        attempt_of(state, id).is_some_and(|attempt| before.jobs().attempt(attempt.id).is_none())
    };
    let mut taken = BTreeSet::new();
    for attempt in state.jobs().running() {
        let id = attempt.id.job;
        let Some((job, definition)) = state
            .jobs()
            .get(id)
            .filter(|(_, own)| own.spec.remote_origin.is_none())
        else {
            continue;
        };
        let primary = definition.spec.group.map_or(id, |role| role.primary(id));
        let submitted = key_of(job, &definition).and_then(|(tag, _)| submissions.submission(tag));
        let components = submitted
            .filter(|_| primary == id)
            .map_or(0, |job| job.components as u64);
        let desired = &attempt.desired_state;
        let fault = if is_new(id) && !(1..=components).all(|offset| is_new(JobId(id.0 + offset))) {
            "starts without its other components"
        } else if desired.stop || desired.is_subinstance_over {
            continue;
        } else if attempt_of(state, primary).is_none() {
            "runs on without its primary"
        } else if !attempt.nodes().all(|node| taken.insert((primary, node))) {
            "shares a node with another job of its group"
        } else {
            continue;
        };
        return Err(Invariant::WholeGroup.violation(format!("job {id} {fault}")));
    }
    Ok(())
}
