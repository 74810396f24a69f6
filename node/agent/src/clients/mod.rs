//! Serves the clients of the local socket. The agent forwards each call to the leader, and repeats it until
//! a leader answers, so a client need not notice a failover.

mod contents;
mod decoding;
mod linked;
mod namespace;
mod submit_filter;
mod throttle;
mod update_filter;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::message::{
    Await, Call, CallId, Change, Error, ErrorKind, FromClient, LEADER_TIMEOUT, MAX_CALL_BYTES,
    MAX_OPEN_PINS, PROTOCOL, Progress, Read, Reply, Request, Response, ToClient,
};
use banyan_api::stream::{Sink, StreamBody, StreamMessage};
use banyan_base::{NodeId, cbor};
use banyan_protocol::{Caller, ChildCall, Privilege, RoutedToKeeper, ToAgent, ToLeader};
use banyan_sched::units::format_duration;
use banyan_sched::{JobId, JobKind, Submission, User};
use banyan_state::access::{Permission, required_permission};
use banyan_state::federation::check_call_to_child;
use banyan_store::PinId;
use banyan_store::blob_store::StorageHealth;
use tracing::warn;

use self::decoding::DecodeError;
use self::linked::{PARENT, ParentsCalls};
use self::namespace::KeyNamespace;
use self::submit_filter::SubmitFilter;
use self::throttle::UserThrottle;
use self::update_filter::UpdateProgress;
use crate::io::{ClientId, FilterTask, Output, Setup};
use crate::recovery::RecoveryRequest;
use crate::sending::{Answer, Overlay, SendRouted, local_reply};

/// The most calls that one connection may have outstanding.
const MAX_CALLS_PER_CLIENT: usize = 16_384;
/// A call that was sent more recently than this is not repeated on the tick.
const RESEND_AFTER: Duration = Duration::from_millis(400);
/// After this long without an answer or progress from a leader, the client gets a notice.
const NOTICE_AFTER: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// A request that this agent answers itself, without forwarding it to the leader.
pub enum LocalRequest {
    Recover(RecoveryRequest),
    Abandon(CallId),
    Read(CallId, Read),
    Diagnose(CallId),
}

#[derive(Clone, Copy, PartialEq)]
enum CallStage {
    /// The call waits in the [`UserThrottle`].
    Queued,
    /// The site's submit hook has yet to see some of the call's jobs.
    Filtering {
        /// Whether the request needed a special permission even before the hook changed it.
        was_privileged: bool,
    },
    Sent,
}

struct ClientConnection {
    caller: Caller,
    calls: BTreeSet<CallId>,
}

struct PendingCall {
    /// `None` if the client has withdrawn the submission of a foreground job, or has disconnected. The call
    /// is kept because the job may exist already. If the answer names a job, the leader must be told that the
    /// job's client has hung up.
    client: Option<ClientId>,
    caller: Caller,
    call: Box<Call>,
    /// The encoded size of the call, which counts against its user's limit.
    bytes: usize,
    last_sent: Instant,
    /// When the call was made, or a leader last reported on it.
    last_heard: Instant,
    /// What the client was last told.
    progress: Vec<Progress>,
    stage: CallStage,
    /// For an update: what the submit hook has made of it so far.
    update_progress: Option<Box<UpdateProgress>>,
}

impl PendingCall {
    fn starts_foreground_job(&self) -> bool {
        let Request::Change(Change::Submit(job)) = &self.call.request else {
            return false;
        };
        !matches!(job.spec.kind, JobKind::Background { .. })
    }
}

pub struct Clients {
    node_name: String,
    agent_user: User,
    connected: BTreeMap<ClientId, ClientConnection>,
    calls: BTreeMap<CallId, PendingCall>,
    /// For each foreground job, the client that receives its output, and the serial number of that
    /// attachment. The number grows each time the client moves to another agent.
    attached: BTreeMap<JobId, (ClientId, u32)>,
    /// The pins that each client keeps open. They are renewed at the leader on every tick.
    pins: BTreeMap<ClientId, Vec<PinId>>,
    /// The foreground jobs whose clients have disconnected, each with the attachment's serial number. They
    /// are reported once there is a path to the leader.
    hangups: Vec<(JobId, u32)>,
    throttle: UserThrottle,
    namespace: KeyNamespace,
    submit_filter: Option<SubmitFilter>,
    parents_calls: ParentsCalls,
    outputs: VecDeque<Output>,
}

impl Clients {
    pub fn new(setup: &Setup) -> Self {
        Self {
            node_name: setup.name.clone(),
            agent_user: setup.user.clone(),
            connected: BTreeMap::new(),
            calls: BTreeMap::new(),
            attached: BTreeMap::new(),
            pins: BTreeMap::new(),
            hangups: Vec::new(),
            throttle: UserThrottle::default(),
            namespace: KeyNamespace(setup.secret),
            submit_filter: setup.has_submit_hook.then(SubmitFilter::default),
            parents_calls: ParentsCalls::default(),
            outputs: VecDeque::new(),
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front().or_else(|| {
            let task = self.submit_filter.as_mut()?.next_task()?;
            let pending = self.calls.get_mut(&task.call)?;
            if let Some(update) = pending.update_to_filter(task) {
                return Some(Output::FilterUpdate(task, Box::new(update)));
            }
            let PendingCall { call, caller, .. } = pending;
            let job = Box::new(submit_filter::job_of(task, &mut call.request)?);
            Some(Output::FilterSubmission(task, caller.user.clone(), job))
        })
    }

    /// The uid that runs this agent.
    pub fn admin_uid(&self) -> u32 {
        self.agent_user.uid
    }

    pub fn is_waiting(&self, call: CallId) -> bool {
        self.calls.contains_key(&call)
    }

    pub fn handle_connected(&mut self, client: ClientId, user: User) {
        let uid = user.uid;
        if uid != self.agent_user.uid && self.agent_user.uid != 0 {
            let refusal = format!(
                "the instance on {} serves only its owner, {}, and you are uid {uid}",
                self.node_name, self.agent_user.name
            );
            self.send(client, &ToClient::Refusal(refusal));
            return self.outputs.push_back(Output::CloseClient(client));
        }
        let privilege = match uid == self.agent_user.uid {
            true => Privilege::Administrator,
            false => Privilege::User,
        };
        let (caller, calls) = (Caller { user, privilege }, BTreeSet::new());
        self.connected
            .insert(client, ClientConnection { caller, calls });
        let greeting = ToClient::Greeting {
            protocol: PROTOCOL,
            node: self.node_name.clone(),
        };
        self.send(client, &greeting);
    }

    pub fn handle_frame(
        &mut self,
        now: Instant,
        client: ClientId,
        bytes: &[u8],
        overlay: &mut Overlay,
    ) -> Option<LocalRequest> {
        let connection = self.connected.get(&client)?;
        match decoding::decode(bytes) {
            Ok(FromClient::Call(call)) => {
                let id = call.id;
                match self.register_call(now, client, call, bytes.len()) {
                    Ok(()) => return self.handle_call(now, client, id, overlay),
                    Err(error) => self.refuse(client, id, error),
                }
            }
            Ok(FromClient::Withdraw(call)) if connection.calls.contains(&call) => {
                self.withdraw(call, overlay)
            }
            Ok(FromClient::Withdraw(_)) => {}
            Ok(FromClient::KeepPins(mut pins)) => {
                pins.truncate(MAX_OPEN_PINS);
                self.pins.insert(client, pins);
            }
            Ok(FromClient::Stream(node, message)) => {
                if self.client_for(&message) == Some(client) {
                    let is_input = matches!(message.body, StreamBody::Input { .. });
                    overlay.send_to_keepers(node, &RoutedToKeeper::Stream(message), is_input);
                }
            }
            Err(DecodeError::Call(id, error)) => self.refuse(client, id, error),
            Err(DecodeError::Frame(error)) => {
                warn!("closing a client that sent a malformed frame: {error}");
                self.outputs.push_back(Output::CloseClient(client));
                self.handle_disconnected(client, overlay);
            }
        }
        None
    }

    /// Checks a call against permissions and limits, and records it. It replaces any call with the same id.
    fn register_call(
        &mut self,
        now: Instant,
        client: ClientId,
        mut call: Box<Call>,
        mut bytes: usize,
    ) -> Result<(), Error> {
        self.remove_call(call.id);
        let Some(ClientConnection { caller, calls }) = self.connected.get_mut(&client) else {
            return Ok(());
        };
        if call.child.is_some() {
            check_call_to_child(&call.request)?;
        }
        let permission = required_permission(&call.request);
        banyan_state::access::authorize_locally(caller, permission)?;
        if let (Some(uid), Permission::OwnKeys) = (caller.restricted_uid(), permission) {
            self.namespace.check_ticket(uid, &call)?;
            self.namespace.translate_request(uid, &mut call.request);
            bytes = cbor::encode(&call).len();
        }
        let within_limits = if bytes > MAX_CALL_BYTES {
            Err(format!(
                "a request has at most {MAX_CALL_BYTES} bytes, and this one has {bytes}"
            ))
        } else if calls.len() >= MAX_CALLS_PER_CLIENT {
            Err(format!(
                "a connection has at most {MAX_CALLS_PER_CLIENT} requests outstanding"
            ))
        } else {
            caller
                .restricted_uid()
                .map_or(Ok(()), |uid| self.throttle.add_call(uid, bytes))
        };
        within_limits.map_err(Error::refused)?;
        calls.insert(call.id);
        let pending = PendingCall {
            client: Some(client),
            caller: caller.clone(),
            call,
            bytes,
            last_sent: now,
            last_heard: now,
            progress: Vec::new(),
            stage: CallStage::Sent,
            update_progress: None,
        };
        self.calls.insert(pending.call.id, pending);
        Ok(())
    }

    fn handle_call(
        &mut self,
        now: Instant,
        client: ClientId,
        call: CallId,
        overlay: &mut Overlay,
    ) -> Option<LocalRequest> {
        let pending = self.calls.get_mut(&call)?;
        let is_attached =
            |job| matches!(self.attached.get(&job), Some(&(owner, _)) if owner == client);
        match pending.call.request {
            Request::Recover { force } => {
                return Some(LocalRequest::Recover(RecoveryRequest {
                    call,
                    force,
                    requested_at: now,
                }));
            }
            Request::Read(ref read) => return Some(LocalRequest::Read(call, read.clone())),
            Request::Diagnose => return Some(LocalRequest::Diagnose(call)),
            Request::Abandon => return Some(LocalRequest::Abandon(call)),
            // The administrator, or a client that is attached already, attaches at once. Any other client
            // must wait until the leader has authorized the call: see `handle_attached`.
            Request::Await(Await::Attach { job, serial })
                if pending.caller.is_administrator() || is_attached(job) =>
            {
                self.attached.insert(job, (client, serial));
            }
            Request::Change(_) | Request::Query(_) | Request::Await(_) | Request::Ping(_) => {}
        }
        match pending.caller.restricted_uid() {
            Some(uid) => {
                pending.stage = CallStage::Queued;
                self.throttle.enqueue(uid, call);
            }
            None => self.start_call(now, call, overlay),
        }
        None
    }

    /// Starts the calls that the throttle now lets through.
    pub fn start_queued_calls(&mut self, now: Instant, overlay: &mut Overlay) {
        while let Some(call) = self.throttle.next_call() {
            self.start_call(now, call, overlay);
        }
    }

    fn start_call(&mut self, now: Instant, call: CallId, overlay: &mut Overlay) {
        let Some(pending) = self.calls.get_mut(&call) else {
            return;
        };
        pending.stage = CallStage::Sent;
        pending.begin_review(self.submit_filter.is_some());
        // A call for a child goes through the child's hook instead.
        if let Some(filter) = &mut self.submit_filter
            && pending.call.child.is_none()
            && filter.enqueue(&mut pending.call)
        {
            let permission = required_permission(&pending.call.request);
            let was_privileged = !matches!(permission, Permission::Anyone);
            pending.stage = CallStage::Filtering { was_privileged };
        }
        forward_call(now, pending, overlay);
    }

    /// The leader has allowed a user's call to attach to `job`.
    pub fn handle_attached(&mut self, call: CallId, job: JobId) {
        let attachment = self.attached.get(&job);
        if let Some(pending) = self.calls.get(&call)
            && let Some(client) = pending.client
            && let Request::Await(Await::Attach { serial, .. }) = pending.call.request
            && attachment.is_none_or(|&(owner, known)| owner != client && known <= serial)
        {
            self.attached.insert(job, (client, serial));
            self.send(client, &ToClient::Rerouted);
        }
    }

    pub fn handle_filtered(
        &mut self,
        now: Instant,
        task: FilterTask,
        job: Submission<()>,
        overlay: &mut Overlay,
    ) {
        let filter = self.submit_filter.as_mut();
        let left = filter.and_then(|filter| filter.finish(task));
        let Some((left, pending)) = left.zip(self.calls.get_mut(&task.call)) else {
            return;
        };
        submit_filter::replace_job(task, &mut pending.call.request, job);
        if left > 0 {
            return;
        }
        // The hook may add options that only an operator could ask for. To allow those, the call gets an
        // operator's privilege, unless it needed a special permission before the hook ran.
        if matches!(pending.stage, CallStage::Filtering { was_privileged } if !was_privileged) {
            pending.caller.privilege = pending.caller.privilege.max(Privilege::Operator);
        }
        self.forward_filtered(now, task.call, overlay);
    }

    /// Sends a call that the submit hook has finished with to the leader.
    fn forward_filtered(&mut self, now: Instant, call: CallId, overlay: &mut Overlay) {
        let Some(pending) = self.calls.get_mut(&call) else {
            return;
        };
        (pending.stage, pending.last_heard) = (CallStage::Sent, now);
        match cbor::encode(&pending.call).len() {
            ..=MAX_CALL_BYTES => forward_call(now, pending, overlay),
            size => {
                let error = Error::refused(format!(
                    "a request has at most {MAX_CALL_BYTES} bytes, and the submit hook has made this one {size}"
                ));
                self.answer(call, Err(error));
            }
        }
    }

    pub fn handle_disconnected(&mut self, client: ClientId, overlay: &mut Overlay) {
        let connection = self.connected.remove(&client);
        for call in connection.into_iter().flat_map(|closed| closed.calls) {
            self.withdraw(call, overlay);
        }
        self.pins.remove(&client);
        let is_detached = |_: &JobId, (owner, _): &mut (ClientId, u32)| *owner == client;
        for (job, (_, serial)) in self.attached.extract_if(.., is_detached) {
            self.hangups.push((job, serial));
        }
        self.send_hangups(overlay);
    }

    fn withdraw(&mut self, call: CallId, overlay: &mut Overlay) {
        let Some(pending) = self.calls.get_mut(&call) else {
            return;
        };
        let is_sent = pending.stage == CallStage::Sent;
        if is_sent && pending.starts_foreground_job() {
            if let Some(client) = pending.client.take()
                && let Some(connection) = self.connected.get_mut(&client)
            {
                connection.calls.remove(&call);
            }
            return;
        }
        if is_sent && matches!(pending.call.request, Request::Await(_)) {
            overlay.send_to_leader(ToLeader::Withdraw(call));
        }
        self.remove_call(call);
    }

    fn send_hangups(&mut self, overlay: &mut Overlay) {
        if overlay.is_attached() {
            for (job, serial) in self.hangups.drain(..) {
                overlay.send_to_leader(ToLeader::Hangup(job, serial));
            }
        }
    }

    pub fn handle_reply(&mut self, now: Instant, reply: Reply, overlay: &mut Overlay) {
        if let Ok(Response::UpdatePreviews(previews)) = reply.result {
            return self.handle_previews(now, reply.id, previews, overlay);
        }
        self.throttle.free_slots(|call| call == reply.id);
        let Some(pending) = self.remove_call(reply.id) else {
            return;
        };
        match (&reply.result, &pending.call.request, pending.client) {
            (Ok(Response::Submitted { id, .. }), _, Some(client))
                if pending.starts_foreground_job() =>
            {
                self.attached.insert(*id, (client, 0));
            }
            (Ok(Response::Submitted { id, .. }), _, None) => {
                overlay.send_to_leader(ToLeader::Hangup(*id, 0))
            }
            (_, Request::Await(Await::Attach { job, .. }), client)
                if self.client_of(*job) == client =>
            {
                self.attached.remove(job);
            }
            _ => {}
        }
        self.deliver_reply(&pending, reply);
    }

    fn deliver_reply(&mut self, pending: &PendingCall, mut reply: Reply) {
        if let Some(uid) = pending.caller.restricted_uid() {
            self.namespace.translate_response(uid, &mut reply.result);
            if let Ok(response) = &reply.result {
                reply.tickets = self.namespace.tickets(uid, &pending.call, response);
            }
        }
        if let Some(client) = pending.client {
            self.send(client, &ToClient::Reply(reply));
        }
    }

    /// Ends a call with this agent's own answer.
    pub fn answer(&mut self, id: CallId, result: Answer) {
        self.throttle.free_slots(|call| call == id);
        if let Some(pending) = self.remove_call(id) {
            self.deliver_reply(&pending, local_reply(id, result));
        }
    }

    pub fn handle_progress(&mut self, now: Instant, call: CallId, progress: Vec<Progress>) {
        self.throttle.free_slots(|other| other == call);
        if let Some(pending) = self.calls.get_mut(&call) {
            pending.last_heard = now;
            self.send_progress(call, progress);
        }
    }

    fn send_progress(&mut self, call: CallId, progress: Vec<Progress>) {
        if let Some(pending) = self.calls.get_mut(&call)
            && let Some(client) = pending.client
        {
            // The parent's agent takes each report as a sign of life, and passes on only what is new.
            if client == PARENT {
                return self.parents_calls.report_progress(call, progress);
            }
            let told = std::mem::replace(&mut pending.progress, progress.clone());
            for update in progress.into_iter().filter(|item| !told.contains(item)) {
                self.send(client, &ToClient::Progress(call, update));
            }
        }
    }

    pub fn handle_pong(&mut self, now: Instant, call: CallId) {
        if let Some(pending) = self.calls.get(&call) {
            self.answer(call, Ok(Response::Pong(now - pending.last_sent)));
        }
    }

    pub fn handle_stream(&mut self, from: NodeId, message: StreamMessage) {
        if let Some(client) = self.client_for(&message) {
            let frame = if_room(client, &ToClient::Stream(from, message));
            self.outputs.push_back(frame);
        }
    }

    pub fn handle_rerouted(&mut self, now: Instant, overlay: &mut Overlay) {
        self.send_hangups(overlay);
        for pending in self.calls.values_mut() {
            forward_call(now, pending, overlay);
        }
        for &(client, _) in self.attached.values() {
            self.outputs.push_back(if_room(client, &ToClient::Rerouted));
        }
    }

    /// Does not count a pause of this agent as silence of the leader.
    pub fn handle_pause(&mut self, now: Instant, pause: Duration) {
        for pending in self.calls.values_mut() {
            pending.last_heard = (pending.last_heard + pause).min(now);
        }
    }

    pub fn handle_tick(&mut self, now: Instant, overlay: &mut Overlay, disk: &StorageHealth) {
        self.expire_parents_calls(now, overlay);
        self.throttle
            .free_slots(|call| !self.calls.contains_key(&call));
        for (&client, connection) in &self.connected {
            if !connection.calls.is_empty() && client != PARENT {
                self.outputs
                    .push_back(if_room(client, &ToClient::Heartbeat));
            }
        }
        for pins in Vec::from_iter(self.pins.values().flatten().copied()).chunks(MAX_OPEN_PINS) {
            overlay.send_to_leader(ToLeader::Pins(pins.to_vec()));
        }
        for call in Vec::from_iter(self.calls.keys().copied()) {
            let Some(pending) = self.calls.get_mut(&call) else {
                continue;
            };
            match pending.stage {
                CallStage::Filtering { .. } => continue,
                CallStage::Queued if overlay.is_attached() => pending.last_heard = now,
                _ if now >= pending.last_sent + RESEND_AFTER => forward_call(now, pending, overlay),
                _ => {}
            }
            let (silence, limit) = (now - pending.last_heard, format_duration(LEADER_TIMEOUT));
            let node = match disk {
                StorageHealth::Failing(cause) => {
                    format!("{} (whose disk fails: {cause})", self.node_name)
                }
                _ => self.node_name.clone(),
            };
            let problem = match (overlay.is_attached(), &pending.call.child) {
                (true, None) => format!("the leader has not answered {node}"),
                (true, Some(child)) => format!("the child {child:.200} has not answered {node}"),
                (false, _) => format!("{node} can reach no leader"),
            };
            match &pending.call.request {
                Request::Diagnose => {}
                Request::Ping(node) if silence >= PING_TIMEOUT && overlay.is_attached() => {
                    let timeout = format_duration(PING_TIMEOUT);
                    let message = format!("{node} has not answered in {timeout}");
                    self.answer(call, Err(Error::new(ErrorKind::Unavailable, message)));
                }
                _ if silence >= LEADER_TIMEOUT => {
                    let message = format!(
                        "{problem} for {limit}; a majority of the council must be up and in reach (a quorum)"
                    );
                    self.answer(call, Err(Error::new(ErrorKind::Unavailable, message)));
                }
                Request::Ping(_) | Request::Read(_) | Request::Recover { .. }
                    if overlay.is_attached() => {}
                _ if silence >= NOTICE_AFTER => {
                    let notice = format!(
                        "{problem}; waiting up to {limit} for the council to have a quorum"
                    );
                    self.send_progress(call, vec![Progress::Notice(notice)]);
                }
                _ => {}
            }
        }
    }

    /// The instance is halting, so answers the calls that asked for the shutdown. The leader's own answer may
    /// have been lost, and is not repeated.
    pub fn handle_halt(&mut self) {
        let shutdowns = self.calls.iter().filter(|(_, pending)| {
            matches!(pending.call.request, Request::Await(Await::Shutdown(_)))
        });
        for call in Vec::from_iter(shutdowns.map(|(&call, _)| call)) {
            let abandoned = String::new();
            self.answer(call, Ok(Response::Stopping { abandoned }));
        }
    }

    fn remove_call(&mut self, call: CallId) -> Option<PendingCall> {
        let pending = self.calls.remove(&call)?;
        if let Some(submit_filter) = &mut self.submit_filter {
            submit_filter.remove(call);
        }
        if let Some(uid) = pending.caller.restricted_uid() {
            self.throttle.remove_call(uid, call, pending.bytes);
        }
        if let Some(client) = pending.client
            && let Some(connection) = self.connected.get_mut(&client)
        {
            connection.calls.remove(&call);
        }
        Some(pending)
    }

    /// Answers a call that was never recorded.
    fn refuse(&mut self, client: ClientId, call: CallId, error: Error) {
        self.send(client, &ToClient::Reply(local_reply(call, Err(error))));
    }

    /// The client at this end of the stream that `message` belongs to. A keeper has a stream for an observer
    /// only if the leader has allowed the observer's call.
    fn client_for(&self, message: &StreamMessage) -> Option<ClientId> {
        match message.body {
            StreamBody::Output(Sink::Observer { call, .. }, _)
            | StreamBody::Receipt(Sink::Observer { call, .. }, _) => self.calls.get(&call)?.client,
            _ => self.client_of(message.attempt.job),
        }
    }

    /// The client that receives the job's output.
    fn client_of(&self, job: JobId) -> Option<ClientId> {
        Some(self.attached.get(&job)?.0)
    }

    fn send(&mut self, client: ClientId, message: &ToClient) {
        match message {
            ToClient::Reply(reply) if client == PARENT => self.parents_calls.reply(reply.clone()),
            _ => (self.outputs).push_back(Output::Client(client, cbor::encode(message))),
        }
    }
}

/// A frame that the driver may drop if the client's send queue is long.
fn if_room(client: ClientId, message: &ToClient) -> Output {
    Output::ClientIfRoom(client, cbor::encode(message))
}

/// Sends a call to the leader, unless it still waits for the throttle or the submit hook, or is answered
/// locally. A ping goes straight to its node. If the member list does not show that node as up, the ping goes
/// to the leader, which says why.
fn forward_call(now: Instant, pending: &mut PendingCall, overlay: &mut Overlay) {
    pending.last_sent = now;
    let target = match &pending.call.request {
        _ if pending.stage != CallStage::Sent => return,
        Request::Recover { .. } | Request::Abandon | Request::Read(_) | Request::Diagnose => return,
        Request::Ping(name) => {
            let mut members = overlay.member_list().iter();
            members.find_map(|(node, member)| (member.up && member.name == *name).then_some(node))
        }
        Request::Change(_) | Request::Query(_) | Request::Await(_) => None,
    };
    match target {
        _ if pending.call.child.is_some() => {
            if let Some(origin) = overlay.node_id() {
                let (user, call) = (pending.caller.user.clone(), Call::clone(&pending.call));
                let call = Box::new(ChildCall { origin, user, call });
                overlay.send_to_leader(ToLeader::ChildCall(call));
            }
        }
        Some(node) => overlay.send_to_agents(node, ToAgent::Ping(pending.call.id)),
        None => {
            overlay.send_to_leader(ToLeader::Call(pending.call.clone(), pending.caller.clone()))
        }
    }
}
