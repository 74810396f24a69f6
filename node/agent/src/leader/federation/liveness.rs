//! Decides what to do when the other end of a link is silent. A new leader starts the timers afresh.

use std::time::Duration;

use banyan_sched::{DelegationId, Job, LinkId};
use banyan_state::federation::{LinkStep, Liveness};
use banyan_state::links::{Link, LinkStage};

use crate::leader::context::Context;
use crate::leader::jobs::grace::grace_period;

/// The other end counts as silent after this long without a message. A failover there takes less time.
const SILENT_AFTER: Duration = Duration::from_secs(4);
/// After this silence a child starts no more of its parent's jobs, well before the parent gives them up.
const LOST_AFTER: Duration = Duration::from_secs(10);
const MAX_DELEGATIONS_PER_ENTRY: usize = 8192;

pub fn liveness_after(silence: Duration) -> Liveness {
    match silence {
        _ if silence >= LOST_AFTER => Liveness::Lost,
        _ if silence >= SILENT_AFTER => Liveness::Silent,
        _ => Liveness::Alive,
    }
}

/// The step to propose, if any, for a link whose other end has been silent for `silence`.
pub fn timeout_step(cx: &Context, id: LinkId, link: &Link, silence: Duration) -> Option<LinkStep> {
    let (state, liveness) = (cx.state, liveness_after(silence));
    if liveness == Liveness::Alive || !link.is_live() {
        return None;
    } else if !link.is_parent() {
        let is_over = |delegation: &DelegationId| has_grace_expired(cx, id, *delegation, silence);
        let expired = state.delegations_to(id).filter(is_over);
        let lost = Vec::from_iter(expired.take(MAX_DELEGATIONS_PER_ENTRY));
        return (!lost.is_empty()).then_some(LinkStep::LoseDelegations(lost));
    }
    let remote_jobs = || state.jobs().remote_jobs(id);
    let is_returnable = |id| {
        let job = state.jobs().get(id);
        !state.is_running(id) && job.is_some_and(|(job, _)| !has_pending_end(job))
    };
    if *link.stage() == LinkStage::Leaving && remote_jobs().next().is_none() {
        Some(LinkStep::Disconnect(false))
    } else if liveness != Liveness::Lost {
        None
    } else if remote_jobs().any(is_returnable) {
        Some(LinkStep::ReturnToParent)
    } else {
        let should_abandon = silence >= state.settings().node_grace
            && remote_jobs().any(|job| state.has_client(job));
        should_abandon.then_some(LinkStep::Abandon)
    }
}

fn has_pending_end(job: &Job) -> bool {
    job.delegated()
        .is_some_and(|delegated| delegated.pending_end.is_some())
}

/// Whether the child's silence has outlasted the grace of every job in the delegation. As for a lost node, a
/// job's grace follows from how long it had run. A job that is ending waits only `LOST_AFTER`.
fn has_grace_expired(cx: &Context, link: LinkId, id: DelegationId, silence: Duration) -> bool {
    let (jobs, Some(delegation)) = (cx.state.jobs(), cx.state.jobs().delegation(id)) else {
        return false;
    };
    let members = (0..delegation.jobs.end - delegation.jobs.start)
        .filter_map(|offset| jobs.delegated_job(link, id, offset));
    let grace_of = |job: &Job| {
        let attempt = job.attempt();
        if attempt.is_some_and(|attempt| attempt.desired_state.stop) || has_pending_end(job) {
            return LOST_AFTER;
        }
        let began = attempt.map_or(cx.stamp.uptime, |attempt| attempt.began);
        grace_period(cx, cx.stamp.uptime.saturating_sub(began + silence))
    };
    let awaited = members.filter(|&job| jobs.awaits_child(job, link));
    let graces = awaited.filter_map(|job| Some(grace_of(jobs.get(job)?.0)));
    graces.max().is_some_and(|grace| silence >= grace)
}
