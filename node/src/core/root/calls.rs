//! Clients' calls at the leader: changes go through the log, and reads wait for a read index.

use std::collections::BTreeMap;

use banyan_api::cron::CronChange;
use banyan_api::message::{
    Await, Call, CallId, Change, Error, ErrorKind, MAX_FRAME_BYTES, Position, Progress, Query,
    Reply, Request, Response,
};
use banyan_overlay::{Destination, Rank, frame};
use banyan_sched::JobSpec;

use super::bulk::Bulk;
use super::room::{Addition, Fit, nearly_full};
use super::{Context, Root};
use crate::access::{Caller, need};
use crate::core::post::Post;
use crate::protocol::{BULK_BYTES, Routed, ToAgent};
use crate::slurm;
use crate::state::{Command, Stall};

/// Past this many reads that wait for a quorum, calls are dropped. Their agents repeat them.
const MAX_READS: usize = 65_536;

/// A call, with the node and the user that it comes from.
type Asked = (Rank, Call, Caller);

#[derive(Default)]
pub struct Calls {
    /// Changes on their way through the log, with the nodes that wait for them.
    changing: BTreeMap<CallId, Rank>,
    bulk: Bulk,
    reading: BTreeMap<u64, Asked>,
    reads: u64,
    /// Those that cannot be judged before a blob has come.
    stalled: Vec<Asked>,
}

impl Calls {
    /// Their agents repeat them.
    pub fn handle_beat(&mut self) {
        self.stalled.clear();
    }

    pub fn settle(&mut self, cx: &mut Context) {
        for call in self.bulk.settle(cx) {
            self.changing.remove(&call);
        }
    }
}

/// Such a command would pass the site's submit hook unseen.
fn has_stored_command(change: &Change) -> bool {
    let is_stored = |spec: &JobSpec| spec.process.stored.is_some();
    match change {
        Change::Submit(job) | Change::Cron(CronChange::Add(_, job)) => {
            is_stored(&job.spec) || !job.inherited.commands.is_empty()
        }
        Change::SubmitAll { inherited, jobs } => {
            jobs.iter().any(|job| is_stored(&job.spec)) || !inherited.commands.is_empty()
        }
        _ => false,
    }
}

/// A change that has taken effect was allowed then.
fn judge(cx: &mut Context, call: &Call, caller: &Caller) -> Result<(), Stall> {
    if matches!(call.request, Request::Change(_)) && cx.state.answer(call.id).is_some() {
        return Ok(());
    }
    call.request.check_version(cx.state.version())?;
    if matches!(&call.request, Request::Change(change) if has_stored_command(change)) {
        return Err(Error::refused("only the instance stores a job's command").into());
    }
    caller.judge(need(&call.request), cx.state, &mut |hash| {
        cx.blobs.get(cx.now, hash)
    })
}

pub fn reply(cx: &mut Context, to: Rank, id: CallId, result: Result<Response, Error>) {
    let reply = Reply {
        id,
        position: Position(cx.state.index),
        version: cx.state.version(),
        result,
        tickets: Vec::new(),
    };
    let payload = frame::encode(&Routed::Agent(ToAgent::Reply(Box::new(reply))));
    if payload.len() > MAX_FRAME_BYTES {
        let refusal = format!(
            "the answer would take {} bytes, and at most {MAX_FRAME_BYTES} can be sent",
            payload.len()
        );
        return self::reply(cx, to, id, Err(Error::refused(refusal)));
    }
    let is_bulk = payload.len() > BULK_BYTES;
    (cx.overlay).post(Destination::Ranks(to.into()), payload, is_bulk);
}

impl Root {
    pub(super) fn handle_call(
        &mut self,
        cx: &mut Context,
        origin: Rank,
        call: Call,
        caller: Caller,
    ) {
        let id = call.id;
        if let Request::Await(Await::Attach { job, serial }) = call.request
            && judge(cx, &call, &caller).is_ok()
        {
            self.leases.renew(cx, job, origin, serial);
            if !caller.is_administrator() {
                cx.overlay.tell_agents(origin, ToAgent::Attached(id, job));
            }
        }
        match &call.request {
            // Any position that the log has reached will do, so a deposed leader's is as good.
            Request::Query(Query::Position) => reply(cx, origin, id, Ok(Response::Done)),
            // Only a leader that is sure of its office denies anything.
            Request::Change(_) if judge(cx, &call, &caller).is_ok() => {
                self.obey(cx, (origin, call, caller))
            }
            Request::Ping(name) => match cx.state.nodes.find(name) {
                Ok(rank) if cx.state.nodes.up().contains(rank) => {}
                Ok(_) => reply(
                    cx,
                    origin,
                    id,
                    Err(Error::new(
                        ErrorKind::Unavailable,
                        format!("{name} is down"),
                    )),
                ),
                Err(error) => reply(cx, origin, id, Err(error)),
            },
            Request::Query(_) | Request::Await(_) if self.waiters.renew(cx.now, id, origin) => {
                self.has_news = true
            }
            Request::Change(_) | Request::Query(_) | Request::Await(_)
                if self.calls.reading.len() < MAX_READS =>
            {
                self.calls.reads += 1;
                self.calls
                    .reading
                    .insert(self.calls.reads, (origin, call, caller));
                cx.replica.read(self.calls.reads);
            }
            _ => {}
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        cx: &mut Context,
        id: CallId,
        answer: Result<Response, Error>,
    ) {
        if let Ok(Response::Submitted { id: job, .. }) = answer {
            self.leases.open(cx.now, cx.state, job);
        }
        if let Some(origin) = self.calls.changing.remove(&id) {
            reply(cx, origin, id, answer);
        }
    }

    pub fn handle_readable(&mut self, cx: &mut Context, token: u64) {
        if let Some(asked) = self.calls.reading.remove(&token) {
            self.consider(cx, asked);
        }
    }

    pub(super) fn retry_stalled(&mut self, cx: &mut Context) {
        std::mem::take(&mut self.calls.stalled)
            .into_iter()
            .for_each(|asked| self.consider(cx, asked));
    }

    fn consider(&mut self, cx: &mut Context, asked: Asked) {
        match judge(cx, &asked.1, &asked.2) {
            Ok(()) => self.obey(cx, asked),
            Err(Stall::Coming) => self.calls.stalled.push(asked),
            Err(Stall::Failed(error)) => reply(cx, asked.0, asked.1.id, Err(error)),
        }
    }

    /// Takes a call that is allowed.
    fn obey(
        &mut self,
        cx: &mut Context,
        (
            origin,
            Call {
                id, since, request, ..
            },
            caller,
        ): Asked,
    ) {
        let answer = match request {
            Request::Change(mut change) => {
                slurm::leader::annotate_change(
                    &mut change,
                    cx.state.instance.filter(|_| cx.is_enclosed),
                );
                let answer = cx.state.answer(id).cloned();
                if let Some(answer) = answer.or_else(|| self.disks.objection(cx, &change).map(Err))
                {
                    return reply(cx, origin, id, answer);
                }
                let queued = self.calls.bulk.waiting_bytes();
                match Addition::of(&change).map(|addition| self.rooms.fit(cx, addition, queued)) {
                    None | Some(Fit::Yes) => {}
                    // Its agent repeats it.
                    Some(Fit::Unknown) => {
                        let progress = Progress::Waiting("waiting for the voters' disks".into());
                        return cx
                            .overlay
                            .tell_agents(origin, ToAgent::Pending(id, vec![progress]));
                    }
                    Some(Fit::No(ranks)) => {
                        let refusal = nearly_full(&cx.state.nodes.hostlist(&ranks));
                        return reply(cx, origin, id, Err(refusal));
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
                    since,
                    user: caller.user,
                    clearance: caller.clearance,
                    origin,
                    change,
                };
                let is_taken = match is_bulk {
                    _ if self.calls.changing.contains_key(&id) => true,
                    true => self.calls.bulk.push(id, command),
                    false => cx.propose(command),
                };
                return self.calls.changing.extend(is_taken.then_some((id, origin)));
            }
            Request::Query(Query::Version(pin)) => {
                return self.versions.handle_call(cx, origin, id, pin);
            }
            Request::Query(query) => self.answer(cx, &query, &caller).or_else(|| {
                self.waiters
                    .park(cx, id, origin, caller, query)
                    .err()
                    .map(Err)
            }),
            Request::Await(wait) => {
                self.has_news = true;
                self.waiters
                    .add(cx, id, origin, &caller, wait)
                    .err()
                    .map(Err)
            }
            _ => None,
        };
        answer
            .into_iter()
            .for_each(|answer| reply(cx, origin, id, answer));
    }
}
