//! Clients' calls at the leader: changes go through the log, and reads wait for a read index.

use banyan_api::hook_review::HookReview;
use banyan_api::message::{
    Await, Call, CallId, Change, Error, ErrorKind, Progress, Query, Request, Response,
};
use banyan_protocol::{BULK_BYTES, ToAgent, slurm};
use banyan_sched::ClusterVersion;
use banyan_state::{BlobReadError, BlobResult, Command};

use super::Leader;
use super::calls::pending::{IncomingCall, authorize_call};
use super::calls::wait_condition::WaitCondition;
use super::context::Context;
use super::storage::disk_space::{SpaceCheck, WriteKind, nearly_full_error};
use crate::sending::Answer;

/// With this many reads waiting for a quorum, further calls are dropped. Their agents repeat them.
const MAX_READS: usize = 65_536;

impl Leader {
    pub(super) fn handle_call(&mut self, cx: &mut Context, incoming: IncomingCall) {
        let (origin, id) = (incoming.origin, incoming.call.id);
        if let Request::Await(Await::Attach { job, serial }) = incoming.call.request
            && authorize_call(cx, &incoming).is_ok()
        {
            self.leases.renew(cx, job, origin, serial);
            if !incoming.caller.is_administrator() {
                cx.send_to_agents(origin, ToAgent::Attached(id, job));
            }
        }
        match &incoming.call.request {
            // Every reply carries the log position. This query accepts any position that the log has reached,
            // even from a deposed leader, so it needs no read index.
            Request::Query(Query::Position) => cx.reply(origin, id, Ok(Response::Done)),
            // An allowed change needs no read index. A change that seems denied waits for a read index below
            // and is checked again, because a deposed leader might deny it on the basis of stale state.
            // The preview of an update is a read.
            Request::Change(change)
                if !matches!(
                    change,
                    Change::Update {
                        review: Some(HookReview::Wanted(_)),
                        ..
                    }
                ) && authorize_call(cx, &incoming).is_ok() =>
            {
                self.execute_call(cx, incoming)
            }
            Request::Ping(name) => match cx.state.nodes().find(name) {
                Ok(node) if cx.state.nodes().is_up(node) => {}
                Ok(_) => {
                    let error = Error::new(ErrorKind::Unavailable, format!("{name} is down"));
                    cx.reply(origin, id, Err(error))
                }
                Err(error) => cx.reply(origin, id, Err(error)),
            },
            Request::Query(_) | Request::Await(_) if self.waiters.renew(cx.now, id, origin) => {
                self.is_dirty = true
            }
            _ if self.calls.pending_reads.len() >= MAX_READS => {}
            Request::Change(_) | Request::Query(_) | Request::Await(_) => {
                let calls = &mut self.calls;
                calls.last_read_id += 1;
                calls.pending_reads.insert(calls.last_read_id, incoming);
                cx.replica.read_index(calls.last_read_id);
            }
            // The client's own agent answers these.
            Request::Read(_) | Request::Diagnose | Request::Recover { .. } | Request::Abandon => {}
        }
    }

    pub(super) fn handle_answer(&mut self, cx: &mut Context, id: CallId, answer: Answer) {
        if let Ok(Response::Submitted { id: job, .. }) = answer {
            self.leases.open(cx.now, cx.state, job);
        }
        if let Some(origin) = self.calls.pending_changes.remove(&id) {
            cx.reply(origin, id, answer);
        }
    }

    pub fn handle_read_index(&mut self, cx: &mut Context, token: u64) {
        if let Some(incoming) = self.calls.pending_reads.remove(&token) {
            self.authorize_and_execute(cx, incoming);
        }
    }

    pub(super) fn retry_stalled(&mut self, cx: &mut Context) {
        for incoming in std::mem::take(&mut self.calls.stalled) {
            self.authorize_and_execute(cx, incoming);
        }
    }

    fn authorize_and_execute(&mut self, cx: &mut Context, incoming: IncomingCall) {
        match authorize_call(cx, &incoming) {
            Ok(()) => self.execute_call(cx, incoming),
            Err(BlobReadError::Pending) => self.calls.stalled.push(incoming),
            Err(BlobReadError::Failed(error)) => {
                cx.reply(incoming.origin, incoming.call.id, Err(error))
            }
        }
    }

    /// Carries out a call that has been authorized.
    fn execute_call(&mut self, cx: &mut Context, incoming: IncomingCall) {
        if let Some(preview) = preview_update(cx, &incoming.call) {
            return match BlobReadError::if_ready(preview) {
                Some(answer) => cx.reply(incoming.origin, incoming.call.id, answer),
                None => self.calls.stalled.push(incoming),
            };
        }
        let (origin, call, caller) = (incoming.origin, incoming.call, incoming.caller);
        let (id, restricted_uid) = (call.id, caller.restricted_uid());
        let condition = match call.request {
            Request::Change(mut change) => {
                let instance = cx.state.instance().filter(|_| cx.is_inside_job);
                slurm::leader::annotate_change(&mut change, instance);
                let refusal = || self.disk_health.refusal(cx, &change).map(Err);
                if let Some(answer) = cx.state.answer(id).or_else(refusal) {
                    return cx.reply(origin, id, answer);
                }
                let queued = self.calls.waiting_bulk_bytes();
                match WriteKind::of(&change).map(|kind| self.disk_space.check(cx, kind, queued)) {
                    None | Some(SpaceCheck::Fits) => {}
                    // The client's agent repeats the call.
                    Some(SpaceCheck::Unknown) => {
                        let progress = Progress::Waiting("waiting for the voters' disks".into());
                        return cx.send_to_agents(origin, ToAgent::Pending(id, vec![progress]));
                    }
                    Some(SpaceCheck::Full(nodes)) => {
                        let refusal = nearly_full_error(&cx.state.nodes().hostlist(&nodes));
                        return cx.reply(origin, id, Err(refusal));
                    }
                }
                let is_bulk = match &change {
                    Change::Store(update) => update.bytes() > BULK_BYTES,
                    Change::Submit(job) => {
                        job.spec.footprint() + job.inherited.footprint() > BULK_BYTES as u64
                    }
                    _ => false,
                };
                let command = Command::Change {
                    id,
                    since: call.since,
                    user: caller.user,
                    privilege: caller.privilege,
                    origin,
                    change,
                };
                let is_accepted = match is_bulk {
                    _ if self.calls.pending_changes.contains_key(&id) => true,
                    true => self.calls.queue_bulk_change(id, command),
                    false => cx.propose(command),
                };
                if is_accepted {
                    self.calls.pending_changes.insert(id, origin);
                }
                return;
            }
            Request::Query(Query::Version(pin)) => {
                return self.version_queries.handle_call(cx, origin, id, pin);
            }
            Request::Query(query) => {
                let (mut view, _) = self.view_and_waiters();
                match view.answer_query(cx, &query, &caller) {
                    Some(answer) => return cx.reply(origin, id, answer),
                    None => Ok(WaitCondition::Query(query, caller)),
                }
            }
            Request::Await(wait) => {
                self.is_dirty = true;
                WaitCondition::new(cx, id, &caller, wait)
            }
            Request::Ping(_)
            | Request::Read(_)
            | Request::Diagnose
            | Request::Recover { .. }
            | Request::Abandon => return,
        };
        let added = condition.and_then(|condition| {
            self.waiters
                .add(cx.now, id, origin, restricted_uid, condition)
        });
        if let Err(error) = added {
            cx.reply(origin, id, Err(error));
        }
    }
}

/// The jobs for the submit hook, if the call is an update that wants them and has not been applied already.
fn preview_update(cx: &mut Context, call: &Call) -> Option<BlobResult<Response>> {
    let Request::Change(Change::Update {
        jobs,
        update,
        review: Some(HookReview::Wanted(from)),
    }) = &call.request
    else {
        return None;
    };
    let state = cx.state;
    (state.version() >= ClusterVersion::V2 && state.answer(call.id).is_none()).then(|| {
        let previews = state.preview_update(jobs, update, *from, &mut |hash| cx.blob(hash));
        previews.map(Response::UpdatePreviews)
    })
}
