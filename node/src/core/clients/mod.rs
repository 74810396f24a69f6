//! The local socket's clients. The agent repeats each call until the root, whoever that is, answers.

mod decoding;
mod screening;
mod turns;
mod veil;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::message::{
    Await, Call, CallId, Change, Error, ErrorKind, FromAgent, LEADER_TIMEOUT, MAX_CALL_BYTES,
    MAX_HELD_PINS, PROTOCOL, Position, Progress, Read, Reply, Request, Response,
    ToAgent as FromClient,
};
use banyan_api::stream::StreamMessage;
use banyan_overlay::{Overlay, frame};
use banyan_sched::units::format_duration;
use banyan_sched::{JobId, JobKind, NodeId, Submission, User};
use banyan_store::PinId;
use banyan_store::archive::Health;
use tracing::warn;

use self::decoding::Unreadable;
use self::screening::Screening;
pub use self::screening::Ticket;
use self::turns::Turns;
use self::veil::Veil;
use super::post::Post;
use super::{ClientId, Output, recovery};
use crate::access::{Caller, Clearance, Need, need};
use crate::protocol::{Direct, ForKeeper, ToAgent, ToRoot, rank_of};

/// The most calls that one connection may have outstanding.
const MAX_CALLS_PER_CLIENT: usize = 16_384;
/// A call that was sent more recently than this is not repeated on the beat.
const REPEAT_AFTER: Duration = Duration::from_millis(400);
/// After this long without a word from a leader, the client is told.
const NOTICE_AFTER: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// A request that is not for the root but for this agent itself.
pub enum Local {
    Recover(recovery::Request),
    Abandon(CallId),
    Read(CallId, Read),
    Examine(CallId),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It waits for its user's turn.
    Queued,
    /// The site's hook has yet to see some of its jobs.
    Screening {
        /// Whether it took an operator even before.
        was_privileged: bool,
    },
    Sent,
}

struct Connection {
    caller: Caller,
    calls: BTreeSet<CallId>,
}

struct Pending {
    /// `None` once it has gone, if the answer may still name a foreground job to hang up on.
    client: Option<ClientId>,
    caller: Caller,
    call: Box<Call>,
    bytes: usize,
    sent: Instant,
    /// When it was made, or a leader last spoke of it.
    heard: Instant,
    /// What the client was last told.
    progress: Vec<Progress>,
    stage: Stage,
}

impl Pending {
    fn starts_foreground_job(&self) -> bool {
        let Request::Change(Change::Submit(job)) = &self.call.request else {
            return false;
        };
        !matches!(job.spec.kind, JobKind::Background { .. })
    }
}

pub struct Clients {
    node: String,
    user: User,
    connected: BTreeMap<ClientId, Connection>,
    calls: BTreeMap<CallId, Pending>,
    /// Who receives each foreground job's output, and under which serial.
    attached: BTreeMap<JobId, (ClientId, u32)>,
    pins: BTreeMap<ClientId, Vec<PinId>>,
    /// Hang-ups that wait for a path to the root.
    hangups: Vec<(JobId, u32)>,
    turns: Turns,
    veil: Veil,
    screening: Option<Screening>,
    outputs: VecDeque<Output>,
}

impl Clients {
    pub fn new(node: String, user: User, secret: [u8; 32], has_submit_hook: bool) -> Self {
        let (connected, calls, attached, pins, hangups, turns, outputs) = Default::default();
        Self {
            node,
            user,
            connected,
            calls,
            attached,
            pins,
            hangups,
            turns,
            veil: Veil(secret),
            screening: has_submit_hook.then(Screening::default),
            outputs,
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front().or_else(|| {
            let ticket = self.screening.as_mut()?.next_turn()?;
            let Pending { call, caller, .. } = self.calls.get(&ticket.call)?;
            let job = Box::new(ticket.job(&call.request)?);
            Some(Output::Screen(ticket, caller.user.clone(), job))
        })
    }

    /// The uid that runs this agent.
    pub fn administrator(&self) -> u32 {
        self.user.uid
    }

    pub fn is_waiting(&self, call: CallId) -> bool {
        self.calls.contains_key(&call)
    }

    pub fn handle_connected(&mut self, client: ClientId, user: User) {
        let uid = user.uid;
        if uid != self.user.uid && self.user.uid != 0 {
            let refusal = format!(
                "the instance on {} serves only its owner, {}, and you are uid {uid}",
                self.node, self.user.name
            );
            self.send(client, &FromAgent::Refusal(refusal));
            return self.outputs.push_back(Output::CloseClient(client));
        }
        let clearance = match uid == self.user.uid {
            true => Clearance::Administrator,
            false => Clearance::User,
        };
        let (caller, calls) = (Caller { user, clearance }, BTreeSet::new());
        self.connected.insert(client, Connection { caller, calls });
        self.send(
            client,
            &FromAgent::Greeting {
                protocol: PROTOCOL,
                node: self.node.clone(),
            },
        );
    }

    pub fn handle_frame(
        &mut self,
        now: Instant,
        client: ClientId,
        bytes: &[u8],
        overlay: &mut Overlay<Direct>,
    ) -> Option<Local> {
        self.connected.get(&client)?;
        match decoding::decode(bytes) {
            Ok(FromClient::Call(call)) => {
                let id = call.id;
                match self.admit(now, client, call, bytes.len()) {
                    Ok(()) => return self.handle_call(now, client, id, overlay),
                    Err(error) => self.send(client, &FromAgent::Reply(own_reply(id, Err(error)))),
                }
            }
            Ok(FromClient::Withdraw(call)) if self.connected[&client].calls.contains(&call) => {
                self.withdraw(call, overlay)
            }
            Ok(FromClient::Withdraw(_)) => {}
            Ok(FromClient::Hold(mut pins)) => {
                pins.truncate(MAX_HELD_PINS);
                self.pins.insert(client, pins);
            }
            Ok(FromClient::Stream(node, message)) => {
                if self
                    .attached
                    .get(&message.attempt.job)
                    .is_some_and(|&(owner, _)| owner == client)
                {
                    let is_input = matches!(message.body, banyan_api::stream::Body::Input { .. });
                    overlay.tell_keepers(rank_of(node), &ForKeeper::Stream(message), is_input);
                }
            }
            Err(Unreadable::Call(id, error)) => {
                self.send(client, &FromAgent::Reply(own_reply(id, Err(error))))
            }
            Err(Unreadable::Frame(error)) => {
                warn!("closing a client that sent a malformed frame: {error}");
                self.outputs.push_back(Output::CloseClient(client));
                self.handle_gone(client, overlay);
            }
        }
        None
    }

    /// Takes a call in, in place of any that it repeats.
    fn admit(
        &mut self,
        now: Instant,
        client: ClientId,
        mut call: Box<Call>,
        mut bytes: usize,
    ) -> Result<(), Error> {
        self.take(call.id);
        let Some(Connection { caller, calls }) = self.connected.get_mut(&client) else {
            return Ok(());
        };
        let need = need(&call.request);
        caller.judge_locally(need)?;
        if let (Some(uid), Need::OwnKeys) = (caller.tenant(), need) {
            self.veil.check_ticket(uid, &call)?;
            self.veil.confine(uid, &mut call.request);
            bytes = frame::encode(&call).len();
        }
        let room = if bytes > MAX_CALL_BYTES {
            Err(format!(
                "a request has at most {MAX_CALL_BYTES} bytes, and this one has {bytes}"
            ))
        } else if calls.len() >= MAX_CALLS_PER_CLIENT {
            Err(format!(
                "a connection has at most {MAX_CALLS_PER_CLIENT} requests outstanding"
            ))
        } else {
            caller
                .tenant()
                .map_or(Ok(()), |uid| self.turns.enter(uid, bytes))
        };
        room.map_err(Error::refused)?;
        calls.insert(call.id);
        let pending = Pending {
            client: Some(client),
            caller: caller.clone(),
            call,
            bytes,
            sent: now,
            heard: now,
            progress: Vec::new(),
            stage: Stage::Sent,
        };
        self.calls.insert(pending.call.id, pending);
        Ok(())
    }

    fn handle_call(
        &mut self,
        now: Instant,
        client: ClientId,
        call: CallId,
        overlay: &mut Overlay<Direct>,
    ) -> Option<Local> {
        let pending = self.calls.get_mut(&call)?;
        match pending.call.request {
            Request::Recover { force } => {
                return Some(Local::Recover(recovery::Request {
                    call,
                    force,
                    asked_at: now,
                }));
            }
            Request::Read(ref read) => return Some(Local::Read(call, read.clone())),
            Request::Examine => return Some(Local::Examine(call)),
            Request::Abandon => return Some(Local::Abandon(call)),
            // A user who has not submitted the job on this connection waits for the leader's word.
            Request::Await(Await::Attach { job, serial })
                if pending.caller.is_administrator()
                    || self.attached.get(&job).is_some_and(|it| it.0 == client) =>
            {
                self.attached.insert(job, (client, serial));
            }
            _ => {}
        }
        match pending.caller.tenant() {
            Some(uid) => {
                pending.stage = Stage::Queued;
                self.turns.queue(uid, call);
            }
            None => self.begin(now, call, overlay),
        }
        None
    }

    /// Begins the calls whose turns have come.
    pub fn settle(&mut self, now: Instant, overlay: &mut Overlay<Direct>) {
        while let Some(call) = self.turns.next_turn() {
            self.begin(now, call, overlay);
        }
    }

    fn begin(&mut self, now: Instant, call: CallId, overlay: &mut Overlay<Direct>) {
        let Some(pending) = self.calls.get_mut(&call) else {
            return;
        };
        pending.stage = match self
            .screening
            .as_mut()
            .is_some_and(|it| it.admit(&pending.call))
        {
            true => Stage::Screening {
                was_privileged: !matches!(need(&pending.call.request), Need::Anyone),
            },
            false => Stage::Sent,
        };
        forward(now, pending, overlay);
    }

    pub fn handle_attached(&mut self, call: CallId, job: JobId) {
        if let Some(Pending {
            client: Some(client),
            call,
            ..
        }) = self.calls.get(&call)
            && let Request::Await(Await::Attach { serial, .. }) = call.request
            && self
                .attached
                .get(&job)
                .is_none_or(|known| known.0 != *client && known.1 <= serial)
        {
            self.attached.insert(job, (*client, serial));
            self.send(*client, &FromAgent::Rerouted);
        }
    }

    pub fn handle_screened(
        &mut self,
        now: Instant,
        ticket: Ticket,
        job: Submission<()>,
        overlay: &mut Overlay<Direct>,
    ) {
        let left = self.screening.as_mut().and_then(|it| it.finish(ticket));
        let Some((left, pending)) = left.zip(self.calls.get_mut(&ticket.call)) else {
            return;
        };
        ticket.put_back(job, &mut pending.call.request);
        if left > 0 {
            return;
        }
        // What the site's hook grants needs no operator.
        if pending.stage
            == (Stage::Screening {
                was_privileged: false,
            })
        {
            pending.caller.clearance = pending.caller.clearance.max(Clearance::Operator);
        }
        (pending.stage, pending.heard) = (Stage::Sent, now);
        match frame::encode(&pending.call).len() {
            ..=MAX_CALL_BYTES => forward(now, pending, overlay),
            size => {
                let error = Error::refused(format!(
                    "a request has at most {MAX_CALL_BYTES} bytes, and the submit hook has made this one {size}"
                ));
                self.answer(ticket.call, Err(error));
            }
        }
    }

    pub fn handle_gone(&mut self, client: ClientId, overlay: &mut Overlay<Direct>) {
        for call in self
            .connected
            .remove(&client)
            .into_iter()
            .flat_map(|it| it.calls)
        {
            self.withdraw(call, overlay);
        }
        self.pins.remove(&client);
        let left = self
            .attached
            .extract_if(.., |_, (owner, _)| *owner == client);
        self.hangups
            .extend(left.map(|(job, (_, serial))| (job, serial)));
        self.send_hangups(overlay);
    }

    fn withdraw(&mut self, call: CallId, overlay: &mut Overlay<Direct>) {
        let Some(pending) = self.calls.get_mut(&call) else {
            return;
        };
        let is_sent = pending.stage == Stage::Sent;
        if is_sent && pending.starts_foreground_job() {
            if let Some(connection) = pending
                .client
                .take()
                .and_then(|it| self.connected.get_mut(&it))
            {
                connection.calls.remove(&call);
            }
            return;
        }
        if is_sent && matches!(pending.call.request, Request::Await(_)) {
            overlay.tell_root(ToRoot::Withdraw(call));
        }
        self.take(call);
    }

    fn send_hangups(&mut self, overlay: &mut Overlay<Direct>) {
        if overlay.is_attached() {
            self.hangups
                .drain(..)
                .for_each(|(job, serial)| overlay.tell_root(ToRoot::Hangup(job, serial)));
        }
    }

    pub fn handle_reply(&mut self, reply: Reply, overlay: &mut Overlay<Direct>) {
        self.turns.release(|call| call == reply.id);
        let Some(pending) = self.take(reply.id) else {
            return;
        };
        match (&reply.result, &pending.call.request, pending.client) {
            (Ok(Response::Submitted { id, .. }), _, Some(client))
                if pending.starts_foreground_job() =>
            {
                self.attached.insert(*id, (client, 0));
            }
            (Ok(Response::Submitted { id, .. }), _, None) => {
                overlay.tell_root(ToRoot::Hangup(*id, 0))
            }
            (_, Request::Await(Await::Attach { job, .. }), client)
                if self.attached.get(job).map(|it| it.0) == client =>
            {
                self.attached.remove(job);
            }
            _ => {}
        }
        self.pass_on(&pending, reply);
    }

    fn pass_on(&mut self, pending: &Pending, mut reply: Reply) {
        if let Some(uid) = pending.caller.tenant() {
            self.veil.reveal(uid, &mut reply.result);
            if let Ok(response) = &reply.result {
                reply.tickets = self.veil.tickets(uid, &pending.call, response);
            }
        }
        if let Some(client) = pending.client {
            self.send(client, &FromAgent::Reply(reply));
        }
    }

    /// Ends a call with this agent's own answer.
    pub fn answer(&mut self, id: CallId, result: Result<Response, Error>) {
        self.turns.release(|call| call == id);
        if let Some(pending) = self.take(id) {
            self.pass_on(&pending, own_reply(id, result));
        }
    }

    pub fn handle_pending(&mut self, now: Instant, call: CallId, progress: Vec<Progress>) {
        self.turns.release(|other| other == call);
        if let Some(pending) = self.calls.get_mut(&call) {
            pending.heard = now;
            self.report(call, progress);
        }
    }

    fn report(&mut self, call: CallId, progress: Vec<Progress>) {
        let Some(Pending {
            client: Some(client),
            progress: told,
            ..
        }) = self.calls.get_mut(&call)
        else {
            return;
        };
        for news in progress.iter().filter(|item| !told.contains(item)) {
            self.outputs.push_back(Output::Client(
                *client,
                frame::encode(&FromAgent::Progress(call, news.clone())),
            ));
        }
        *told = progress;
    }

    pub fn handle_pong(&mut self, now: Instant, call: CallId) {
        if let Some(pending) = self.calls.get(&call) {
            self.answer(call, Ok(Response::Pong(now - pending.sent)));
        }
    }

    pub fn handle_stream(&mut self, from: NodeId, message: StreamMessage) {
        if let Some(&(client, _)) = self.attached.get(&message.attempt.job) {
            self.outputs.push_back(Output::ClientIfRoom(
                client,
                frame::encode(&FromAgent::Stream(from, message)),
            ));
        }
    }

    pub fn handle_rerouted(&mut self, now: Instant, overlay: &mut Overlay<Direct>) {
        self.send_hangups(overlay);
        self.calls
            .values_mut()
            .for_each(|pending| forward(now, pending, overlay));
        for &(client, _) in self.attached.values() {
            self.outputs.push_back(Output::ClientIfRoom(
                client,
                frame::encode(&FromAgent::Rerouted),
            ));
        }
    }

    /// The leader was not silent; this agent was not listening.
    pub fn handle_pause(&mut self, now: Instant, pause: Duration) {
        self.calls
            .values_mut()
            .for_each(|pending| pending.heard = (pending.heard + pause).min(now));
    }

    pub fn handle_beat(&mut self, now: Instant, overlay: &mut Overlay<Direct>, disk: &Health) {
        self.turns.release(|call| !self.calls.contains_key(&call));
        for (&client, _) in self.connected.iter().filter(|(_, it)| !it.calls.is_empty()) {
            self.outputs.push_back(Output::ClientIfRoom(
                client,
                frame::encode(&FromAgent::Heartbeat),
            ));
        }
        for pins in Vec::from_iter(self.pins.values().flatten().copied()).chunks(MAX_HELD_PINS) {
            overlay.tell_root(ToRoot::Pins(pins.to_vec()));
        }
        for call in Vec::from_iter(self.calls.keys().copied()) {
            let Some(pending) = self.calls.get_mut(&call) else {
                continue;
            };
            match pending.stage {
                Stage::Screening { .. } => continue,
                Stage::Queued if overlay.is_attached() => pending.heard = now,
                _ if now >= pending.sent + REPEAT_AFTER => forward(now, pending, overlay),
                _ => {}
            }
            let (silence, limit) = (now - pending.heard, format_duration(LEADER_TIMEOUT));
            let node = match disk {
                Health::Failing(cause) => format!("{} (whose disk fails: {cause})", self.node),
                _ => self.node.clone(),
            };
            let trouble = match overlay.is_attached() {
                true => format!("the leader has not answered {node}"),
                false => format!("{node} can reach no leader"),
            };
            match &pending.call.request {
                Request::Examine => {}
                Request::Ping(node) if silence >= PING_TIMEOUT && overlay.is_attached() => {
                    let message = format!(
                        "{node} has not answered in {}",
                        format_duration(PING_TIMEOUT)
                    );
                    self.answer(call, Err(Error::new(ErrorKind::Unavailable, message)));
                }
                _ if silence >= LEADER_TIMEOUT => {
                    let message = format!(
                        "{trouble} for {limit}; a majority of the council must be up and in reach (a quorum)"
                    );
                    self.answer(call, Err(Error::new(ErrorKind::Unavailable, message)));
                }
                Request::Ping(_) | Request::Read(_) | Request::Recover { .. }
                    if overlay.is_attached() => {}
                _ if silence >= NOTICE_AFTER => {
                    self.report(
                        call,
                        vec![Progress::Notice(format!(
                            "{trouble}; waiting up to {limit} for the council to have a quorum"
                        ))],
                    );
                }
                _ => {}
            }
        }
    }

    /// The root's answer to a shutdown may have been lost, and will not be repeated.
    pub fn handle_halt(&mut self) {
        let shutdowns = self.calls.iter().filter(|(_, pending)| {
            matches!(pending.call.request, Request::Await(Await::Shutdown(_)))
        });
        for call in Vec::from_iter(shutdowns.map(|(&call, _)| call)) {
            self.answer(
                call,
                Ok(Response::Stopping {
                    abandoned: String::new(),
                }),
            );
        }
    }

    fn take(&mut self, call: CallId) -> Option<Pending> {
        let pending = self.calls.remove(&call)?;
        if let Some(screening) = &mut self.screening {
            screening.forget(call);
        }
        if let Some(uid) = pending.caller.tenant() {
            self.turns.leave(uid, call, pending.bytes);
        }
        if let Some(connection) = pending
            .client
            .and_then(|client| self.connected.get_mut(&client))
        {
            connection.calls.remove(&call);
        }
        Some(pending)
    }

    fn send(&mut self, client: ClientId, message: &FromAgent) {
        self.outputs
            .push_back(Output::Client(client, frame::encode(message)));
    }
}

fn own_reply(id: CallId, result: Result<Response, Error>) -> Reply {
    Reply {
        id,
        position: Position(0),
        version: Default::default(),
        result,
        tickets: Vec::new(),
    }
}

/// A ping goes to its node. If that is not up in this agent's roster, the root says why.
fn forward(now: Instant, pending: &mut Pending, overlay: &mut Overlay<Direct>) {
    pending.sent = now;
    let target = match &pending.call.request {
        _ if pending.stage != Stage::Sent => return,
        Request::Recover { .. } | Request::Abandon | Request::Read(_) | Request::Examine => return,
        Request::Ping(name) => overlay
            .roster()
            .iter()
            .find(|(_, member)| member.up && member.name == *name)
            .map(|(rank, _)| rank),
        _ => None,
    };
    match target {
        Some(rank) => overlay.tell_agents(rank, ToAgent::Ping(pending.call.id)),
        None => overlay.tell_root(ToRoot::Call(pending.call.clone(), pending.caller.clone())),
    }
}
