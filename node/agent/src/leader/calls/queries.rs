//! Answers queries from the replicated state, together with the leader's soft state.

use std::time::Instant;

use banyan_api::message::{Query, Response};
use banyan_protocol::{Caller, SchedScope};
use banyan_sched::{Forecast, Submission, User};
use banyan_state::{BlobReadError, JobDescriber, State, ViewContext};

use crate::leader::context::Context;
use crate::leader::council::reconfigurer::Reconfigurer;
use crate::leader::federation::FederationManager;
use crate::leader::jobs::grace::GraceTimers;
use crate::leader::jobs::usage::UsagePolls;
use crate::leader::nodes::presence::Presence;
use crate::scheduler::throttle_deadline;
use crate::sending::Answer;

/// The last forecast, and the time before which no other is computed.
#[derive(Default)]
pub struct ForecastCache {
    last: Forecast,
    throttled_until: Option<Instant>,
}

/// The parts of the leader from which queries and waiting calls are answered.
pub struct LeaderView<'a> {
    pub presence: &'a Presence,
    pub reconfigurer: &'a Reconfigurer,
    pub grace_timers: &'a GraceTimers,
    pub federation: &'a FederationManager,
    pub scope: &'a SchedScope,
    pub forecasts: &'a mut ForecastCache,
    pub usage_polls: &'a mut UsagePolls,
}

impl LeaderView<'_> {
    /// The soft state that descriptions of jobs and nodes need. `restricted_uid` is the caller's uid, or
    /// `None` for the administrator.
    pub fn view_context<'a>(
        &'a self,
        cx: &Context,
        restricted_uid: Option<u32>,
        forecast: Option<&'a Forecast>,
    ) -> ViewContext<'a> {
        ViewContext {
            now: cx.stamp,
            usable_nodes: self.presence.usable(),
            peer_views: self.federation.peer_views(),
            health_reports: &self.presence.health.reports,
            forecast,
            restricted_uid,
        }
    }

    fn forecast(&self, cx: &Context, state: &State) -> Forecast {
        let plan_input = state.plan_input(cx.stamp, &self.scope.blocked);
        match state.jobs().has_queued_jobs() {
            true => Forecast::new(&plan_input, state.sched_nodes(self.presence.usable())),
            false => Forecast::default(),
        }
    }

    /// Returns `None` while a blob that the answer needs is being fetched, or nodes are being asked for a
    /// job's usage.
    pub fn answer_query(
        &mut self,
        cx: &mut Context,
        query: &Query,
        caller: &Caller,
    ) -> Option<Answer> {
        let attempt = match query {
            &Query::Job(name) => cx
                .state
                .find_job(name)
                .ok()
                .and_then(|id| cx.attempt_of(id)),
            _ => None,
        };
        let (up, old_keepers) = (cx.state.nodes().up(), self.presence.old_keepers());
        let can_answer = |node| up.contains(node) && !old_keepers.contains(node);
        if attempt.is_some_and(|attempt| !self.usage_polls.refresh(cx, attempt, can_answer)) {
            return None;
        }
        let throttled_until = self.forecasts.throttled_until;
        let is_due = throttled_until.is_none_or(|until| cx.now >= until);
        match query {
            Query::Trial(submission) => {
                return Some(self.dry_run_submission(cx, submission, &caller.user));
            }
            // The pages of one listing share a forecast.
            Query::Jobs { from: 0, .. } | Query::Reports { from: 0, .. } | Query::Job(_)
                if is_due =>
            {
                self.forecasts.last = self.forecast(cx, cx.state);
                self.forecasts.throttled_until =
                    throttle_deadline(cx.now, self.forecasts.last.cost);
            }
            _ => {}
        }
        let context = self.view_context(cx, caller.restricted_uid(), Some(&self.forecasts.last));
        let (state, parents) = (cx.state, self.presence.parents());
        let mut result = state.query(query, context, parents, &mut |hash| cx.blob(hash));
        if let Ok(response) = &mut result {
            if let (Response::Job(job), Some(attempt)) = (&mut *response, attempt) {
                job.info.usage = self.usage_polls.total(attempt).or(job.info.usage);
            }
            banyan_state::access::redact(caller, response);
        }
        BlobReadError::if_ready(result)
    }

    fn dry_run_submission(&self, cx: &Context, submission: &Submission<()>, user: &User) -> Answer {
        let (uid, user, submission) = (user.uid, user.clone(), submission.clone());
        let (state, id) = cx.state.with_trial_job(cx.stamp, user, submission)?;
        let forecast = self.forecast(cx, &state);
        let view_context = self.view_context(cx, Some(uid), Some(&forecast));
        let job = JobDescriber::new(&state, view_context).describe(id);
        Ok(Response::Trial(Box::new(job.unwrap_or_default())))
    }
}
