//! Answering queries, with what only the leader knows.

use std::time::Instant;

use banyan_api::message::{Error, Query, Response};
use banyan_sched::{Forecast, Situation, Submission, User};

use super::{Context, Root};
use crate::access::Caller;
use crate::core::scheduler::rested;
use crate::state::{Describer, Outlook, Stall, State};

/// The last forecast, and until when it is too soon for another.
#[derive(Default)]
pub struct Forecasts {
    last: Forecast,
    rests_until: Option<Instant>,
}

impl Root {
    /// Without a forecast.
    pub(super) fn outlook(&self, cx: &Context, viewer: Option<u32>) -> Outlook<'_> {
        Outlook {
            now: cx.stamp,
            usable: self.presence.usable(),
            abroad: self.kin.abroad(),
            pulses: &self.presence.chart.pulses,
            forecast: None,
            viewer,
        }
    }

    fn forecast(&self, cx: &Context, state: &State) -> Forecast {
        let situation = Situation {
            now: cx.stamp.uptime,
            rules: &state.settings.rules,
            table: &state.jobs,
            held: &self.scope.held,
        };
        match state.jobs.has_queue() {
            true => Forecast::new(&situation, state.resources(self.presence.usable())),
            false => Forecast::default(),
        }
    }

    /// Gives nothing while a blob is on its way.
    pub(super) fn answer(
        &mut self,
        cx: &mut Context,
        query: &Query,
        caller: &Caller,
    ) -> Option<Result<Response, Error>> {
        let is_due = self
            .forecasts
            .rests_until
            .is_none_or(|until| cx.now >= until);
        match query {
            Query::Trial(submission) => return Some(self.try_out(cx, submission, &caller.user)),
            // The pages of one listing share a forecast.
            Query::Jobs { from: 0, .. } | Query::Job(_) if is_due => {
                let last = self.forecast(cx, cx.state);
                let rests_until = rested(cx.now, last.cost);
                self.forecasts = Forecasts { last, rests_until };
            }
            _ => {}
        }
        let outlook = Outlook {
            forecast: Some(&self.forecasts.last),
            ..self.outlook(cx, caller.tenant())
        };
        let mut fetch = |hash| cx.blobs.get(cx.now, hash);
        let mut result = cx
            .state
            .query(query, outlook, self.presence.parents(), &mut fetch);
        result
            .iter_mut()
            .for_each(|response| caller.redact(response));
        Stall::outcome(result)
    }

    fn try_out(
        &self,
        cx: &Context,
        submission: &Submission<()>,
        user: &User,
    ) -> Result<Response, Error> {
        let (state, id) = cx
            .state
            .with_trial(cx.stamp, user.clone(), submission.clone())?;
        let forecast = self.forecast(cx, &state);
        let outlook = Outlook {
            forecast: Some(&forecast),
            ..self.outlook(cx, Some(user.uid))
        };
        let job = Describer::new(&state, outlook)
            .describe(id)
            .unwrap_or_default();
        Ok(Response::Trial(Box::new(job)))
    }
}
