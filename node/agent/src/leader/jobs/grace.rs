//! Times the grace for which a job waits for a node that is down. A new leader starts the timers afresh.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_api::message::Progress;
use banyan_base::{NodeId, NodeSet};
use banyan_sched::units::format_duration;
use banyan_sched::{AttemptId, JobId, JobKind, Tolerate};
use banyan_state::Command;

use super::dispatch::Dispatcher;
use crate::leader::context::Context;

/// A job waits as long as it has run, but at least this long and at most the instance's `node_grace`.
const MIN_GRACE: Duration = Duration::from_secs(30);
const MAX_BATCH: usize = 8192;
/// How many jobs' notices one waiting client gets at a time.
const MAX_NOTICES: usize = 8;

/// The grace of a job that has run for `age`: `min(max(age, MIN_GRACE), node_grace)`.
pub fn grace_period(cx: &Context, age: Duration) -> Duration {
    Duration::from_secs(age.as_secs())
        .max(MIN_GRACE)
        .min(cx.state.settings().node_grace)
}

/// For each share on a node that is down: when its grace began, and how long it is.
#[derive(Default)]
pub struct GraceTimers(BTreeMap<(AttemptId, NodeId), (Instant, Duration)>);

impl GraceTimers {
    pub fn handle_tick(&mut self, cx: &mut Context, dispatcher: &Dispatcher) {
        let jobs = cx.state.jobs();
        let (mut waits, mut expired) = (BTreeMap::new(), Vec::new());
        for share @ (id, node) in cx.state.shares_on(&cx.state.nodes().down()) {
            let (Some(attempt), Some((_, submission))) = (jobs.attempt(id), jobs.get(id.job))
            else {
                continue;
            };
            let (since, grace) = self.0.get(&share).copied().unwrap_or_else(|| {
                let age = cx.stamp.uptime.saturating_sub(attempt.began);
                (cx.now, grace_period(cx, age))
            });
            let has_nothing_to_lose = attempt.has_removed(node)
                || (dispatcher.is_unstarted(id.job, node) && jobs.may_requeue(id.job));
            let is_worth_waiting = !attempt.desired_state.stop
                && submission.spec.kind != JobKind::Exec
                && !has_nothing_to_lose;
            if is_worth_waiting && cx.now < since + grace {
                waits.insert(share, (since, grace));
            } else {
                waits.insert(share, (since, Duration::ZERO));
                expired.push(share);
            }
        }
        self.0 = waits;
        for shares in expired.chunks(MAX_BATCH) {
            cx.propose(Command::LoseShares(shares.to_vec()));
        }
    }

    /// The notices for a waiting client, about those of its jobs that are in a grace period.
    pub fn notices(&self, cx: &Context, is_awaited: impl Fn(JobId) -> bool) -> Vec<Progress> {
        let mut jobs: BTreeMap<JobId, (NodeSet, Duration)> = BTreeMap::new();
        for (&(attempt, node), &(_, grace)) in &self.0 {
            if is_awaited(attempt.job) && !grace.is_zero() {
                let entry = jobs.entry(attempt.job);
                entry.or_insert((NodeSet::default(), grace)).0.insert(node);
            }
        }
        let notice = |(job, (node_ids, grace))| {
            let (nodes, grace) = (cx.state.nodes().hostlist(&node_ids), format_duration(grace));
            let outcome = if cx.state.jobs().tolerate(job) == Tolerate::All {
                "goes on without"
            } else if cx.state.jobs().may_requeue(job) {
                "is requeued"
            } else {
                "fails"
            };
            Progress::Notice(format!(
                "job {job} has lost contact with {nodes}; it waits up to {grace} for a return, and then {outcome}"
            ))
        };
        jobs.into_iter().take(MAX_NOTICES).map(notice).collect()
    }
}
