//! A client that survives the loss of its agent: it moves to another socket and repeats its calls there.

mod accounts;
mod connection;
mod dial;
mod error;
mod foreground;
mod listing;
mod observe;
mod reconnector;
mod requests;
mod usage;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_base::{NodeId, cbor};
use banyan_sched::ClusterVersion;
use banyan_store::PinId;
use tokio::time::Instant;

use self::dial::IfNoAgent;
pub use self::error::Error;
pub use self::foreground::{Foreground, ForegroundEvent};
use self::reconnector::{Reconnector, ReconnectorEvent};
pub use self::requests::ChangingLink;
use crate::message::{
    self, Await, Call, CallId, FromClient, HEARTBEAT, LogPosition, MAX_CALL_BYTES, MAX_OPEN_PINS,
    Progress, Query, Reply, Request, Response, ToClient,
};
use crate::stream::StreamMessage;
use crate::ticket::TicketCache;

/// Where an agent listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/banyan/agent.sock";
/// The environment variable that lists a client's sockets, separated by `:`.
pub const SOCKET_VARIABLE: &str = "BANYAN_SOCKET";
/// How long after its arrival a log position may serve as a change's [`Call::since`]. A busy instance
/// remembers its answers for only a few seconds, and refuses a change whose `since` is older than those.
const POSITION_LIFETIME: Duration = Duration::from_millis(250);

/// A client of one instance, through any of several agents. It needs a tokio runtime.
///
/// When its agent dies or falls silent, the client turns to the next socket and repeats its calls, each of
/// which takes effect once. If no agent is there at the first call, that call fails at once. Later calls wait
/// [`LEADER_TIMEOUT`](message::LEADER_TIMEOUT) for an agent to come back.
///
/// ```no_run
/// use banyan_api::Client;
/// use banyan_api::message::{Change, Request};
///
/// # async fn example() -> Result<(), banyan_api::client::Error> {
/// let mut client = Client::from_env().on_notice(|notice| eprintln!("{notice}"));
/// for node in client.nodes().await? {
///     println!("{} has {} free cores", node.name, node.free_cores);
/// }
/// let undrain = Change::Undrain { hosts: "n[1-4]".into() };
/// client.call(Request::Change(undrain)).await?;
/// # Ok(())
/// # }
/// ```
pub struct Client {
    reconnector: Reconnector,
    /// The outstanding calls, by the id on the wire. While a call waits for the log position or the cluster
    /// version, a `Position` query is sent in its place, and the call is stored under the id of that query.
    calls: BTreeMap<CallId, Call>,
    /// The latest call id. Ids count up from a random start, so `calls` is in the order of sending.
    last_id: Option<CallId>,
    /// The pins that the agent must keep open for this client.
    pins: Vec<PinId>,
    tickets: TicketCache,
    /// The child instance that all calls are for.
    child: Option<String>,
    /// The latest log position from a reply, and when that reply arrived.
    position: Option<(LogPosition, Instant)>,
    on_notice: Box<dyn FnMut(&str) + Send>,
    on_waiting: fn(&str, Duration),
}

/// What can happen while a client has calls outstanding.
enum ClientEvent {
    Progress(CallId, Progress),
    Reply(CallId, Result<Response, message::Error>),
    Stream(NodeId, StreamMessage),
    /// Stream messages may have been lost.
    Rerouted,
    Heartbeat,
}

impl Client {
    /// A client of the agents at `sockets`, a list separated by `:`, or at [`DEFAULT_SOCKET`] if
    /// that is empty. It connects at its first call.
    pub fn new(sockets: impl AsRef<OsStr>) -> Self {
        let mut sockets: Vec<PathBuf> = std::env::split_paths(&sockets).collect();
        sockets.retain(|socket| !socket.as_os_str().is_empty());
        if sockets.is_empty() {
            sockets.push(DEFAULT_SOCKET.into());
        }
        Self {
            reconnector: Reconnector::new(sockets),
            calls: BTreeMap::new(),
            last_id: None,
            pins: Vec::new(),
            tickets: TicketCache::default(),
            child: None,
            position: None,
            on_notice: Box::new(|_| {}),
            on_waiting: |_, _| {},
        }
    }

    /// A client of the agents that [`SOCKET_VARIABLE`] names.
    pub fn from_env() -> Self {
        Self::new(std::env::var_os(SOCKET_VARIABLE).unwrap_or_default())
    }

    /// Makes even the first call wait for an agent to appear, instead of failing at once.
    pub fn patient(mut self) -> Self {
        self.reconnector.if_no_agent = IfNoAgent::Wait;
        self
    }

    /// Sends all calls to the child `name` of the agents' instance, which must have joined with
    /// [`allows_calls`](crate::federation::JoinOptions::allows_calls). A child's child is named like `eu/east`.
    /// Only listings and requests about background jobs can go there, and without an operator's rights.
    pub fn in_child(mut self, name: impl Into<String>) -> Self {
        (self.child, self.position) = (Some(name.into()), None);
        self
    }

    /// Calls `listener` for every [`Progress::Notice`] during a [`Self::call`].
    pub fn on_notice(mut self, listener: impl FnMut(&str) + Send + 'static) -> Self {
        self.on_notice = Box::new(listener);
        self
    }

    /// Calls `listener` about once a second while a [`Self::call`] waits, with what the call is waiting for
    /// and the time since the call began.
    pub fn on_waiting(mut self, listener: fn(&str, Duration)) -> Self {
        self.on_waiting = listener;
        self
    }

    /// Sends a request and awaits its response. If the future is dropped, the next call withdraws this one.
    ///
    /// Each request whose response carries data also has a method with a typed reply, such as [`Self::submit`].
    pub async fn call(&mut self, request: Request) -> Result<Response, Error> {
        self.watch(request, |_| {}).await
    }

    /// Like [`Self::call`], but also passes each [`Progress`] of the call to `on_progress`.
    pub async fn watch(
        &mut self,
        request: Request,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<Response, Error> {
        self.withdraw_all();
        self.begin(request)?;
        let (began, mut waiting) = (Instant::now(), None);
        loop {
            match self.next_event().await? {
                ClientEvent::Reply(_, result) => return Ok(result?),
                ClientEvent::Progress(_, progress) => {
                    match &progress {
                        Progress::Notice(notice) => (self.on_notice)(notice),
                        Progress::Waiting(message) => waiting = Some(message.clone()),
                        Progress::SurvivedFault(_) | Progress::Started { .. } => {}
                    }
                    on_progress(progress);
                }
                ClientEvent::Heartbeat => {
                    if let Some(message) = &waiting
                        && began.elapsed() >= HEARTBEAT
                    {
                        (self.on_waiting)(message, began.elapsed());
                    }
                }
                ClientEvent::Stream(..) | ClientEvent::Rerouted => {}
            }
        }
    }

    /// The first of the client's sockets.
    pub fn first_socket(&self) -> &Path {
        self.reconnector.first_socket()
    }

    /// Whether an agent was answering when the client last looked.
    pub fn is_connected(&self) -> bool {
        self.reconnector.is_connected()
    }

    /// The process id of the agent that the client is connected to.
    pub fn agent_pid(&self) -> Option<i32> {
        self.reconnector.agent_pid()
    }

    /// Waits until the current agent closes the connection.
    pub async fn closed(&mut self) {
        self.reconnector.closed().await;
    }

    /// Begins a call without waiting for those that are outstanding. The call is sent, and answered, during
    /// [`Self::next_reply`]. Calls that are outstanding together may take effect in any order.
    pub fn begin(&mut self, request: Request) -> Result<CallId, Error> {
        let fresh = self
            .position
            .filter(|(_, received_at)| received_at.elapsed() < POSITION_LIFETIME);
        // The reply to a `Position` query also has the cluster version, against which a request that needs
        // more than version 1 is checked.
        let needs_position = request.version() > ClusterVersion::V1
            || self.child.is_some()
            || (fresh.is_none() && matches!(request, Request::Change(_)));
        let since = fresh.map(|(position, _)| position).unwrap_or_default();
        let call = Call {
            id: self.next_id()?,
            since,
            ticket: self.tickets.for_request(&request),
            child: self.child.clone(),
            request,
        };
        // Check the call's size with the position whose encoding is longest, as the real one may not be known
        // yet.
        let longest = Call {
            since: LogPosition(u64::MAX),
            ..call.clone()
        };
        let size = cbor::encode(&FromClient::Call(Box::new(longest))).len();
        if size > MAX_CALL_BYTES {
            return Err(Error::TooLarge(size));
        }
        let id = call.id;
        let on_wire = if needs_position { self.next_id()? } else { id };
        self.send(on_wire, call);
        Ok(id)
    }

    /// Waits for the reply to any call that was [begun](Self::begin). This is cancel-safe.
    pub async fn next_reply(
        &mut self,
    ) -> Result<(CallId, Result<Response, message::Error>), Error> {
        if self.calls.is_empty() {
            return Err(Error::NoCall);
        }
        loop {
            match self.next_event().await? {
                ClientEvent::Reply(id, result) => return Ok((id, result)),
                ClientEvent::Progress(_, Progress::Notice(notice)) => (self.on_notice)(&notice),
                ClientEvent::Progress(..)
                | ClientEvent::Stream(..)
                | ClientEvent::Rerouted
                | ClientEvent::Heartbeat => {}
            }
        }
    }

    /// Asks the agent to keep a pin open, even while this client is busy with other things.
    pub(crate) async fn keep_pin(&mut self, pin: PinId) -> Result<(), Error> {
        if self.pins.len() == MAX_OPEN_PINS {
            return Err(Error::TooManyPins);
        }
        self.pins.push(pin);
        self.send_pins();
        self.reconnector.flush().await;
        Ok(())
    }

    pub(crate) fn drop_pins(&mut self, pins: &[PinId]) {
        if self.pins.extract_if(.., |pin| pins.contains(pin)).count() > 0 {
            self.send_pins();
        }
    }

    fn send_pins(&mut self) {
        let message = FromClient::KeepPins(self.pins.clone());
        self.reconnector.send(&message);
    }

    fn next_id(&mut self) -> Result<CallId, Error> {
        let id = match self.last_id {
            Some(CallId(client, serial)) => CallId(client, serial + 1),
            None => CallId(getrandom::u64()?, getrandom::u64()? >> 1),
        };
        Ok(*self.last_id.insert(id))
    }

    fn send(&mut self, id: CallId, call: Call) {
        transmit(&mut self.reconnector, id, &call);
        self.calls.insert(id, call);
    }

    fn withdraw_all(&mut self) {
        for id in std::mem::take(&mut self.calls).into_keys() {
            self.reconnector.send(&FromClient::Withdraw(id));
        }
    }

    /// Waits for the next event. This is cancel-safe, and needs a call to be outstanding.
    async fn next_event(&mut self) -> Result<ClientEvent, Error> {
        loop {
            let event = match poll_fn(|cx| self.reconnector.poll(cx)).await? {
                ReconnectorEvent::Connected => {
                    if !self.pins.is_empty() {
                        self.send_pins();
                    }
                    for (&id, call) in &self.calls {
                        transmit(&mut self.reconnector, id, call);
                    }
                    Some(ClientEvent::Rerouted)
                }
                ReconnectorEvent::Frame(frame) => self.handle_frame(frame),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }

    fn handle_frame(&mut self, frame: ToClient) -> Option<ClientEvent> {
        match frame {
            ToClient::Progress(id, progress) => {
                Some(ClientEvent::Progress(self.calls.get(&id)?.id, progress))
            }
            ToClient::Reply(reply) => self.handle_reply(reply),
            ToClient::Stream(node, message) => Some(ClientEvent::Stream(node, message)),
            ToClient::Rerouted => Some(ClientEvent::Rerouted),
            ToClient::Heartbeat => Some(ClientEvent::Heartbeat),
            ToClient::Greeting { .. } | ToClient::Refusal(_) => None,
        }
    }

    fn handle_reply(&mut self, reply: Reply) -> Option<ClientEvent> {
        let (id, position, result) = (reply.id, reply.position, reply.result);
        let mut call = self.calls.remove(&id)?;
        if position != LogPosition::default() {
            self.position = Some((position, Instant::now()));
        }
        // This answers the `Position` query that was sent in the call's place, so send the call itself now.
        if result.is_ok() && id != call.id {
            if let Err(error) = call.check_version(reply.version) {
                return Some(ClientEvent::Reply(call.id, Err(error)));
            }
            call.since = position;
            self.send(call.id, call);
            return None;
        }
        if let Ok(response) = &result {
            self.tickets.insert(&call.request, response, &reply.tickets);
        }
        Some(ClientEvent::Reply(call.id, result))
    }
}

/// Sends `call`. If `id` is not the call's own id, it sends a `Position` query with that id instead.
fn transmit(reconnector: &mut Reconnector, id: CallId, call: &Call) {
    let mut call = match id == call.id {
        true => call.clone(),
        false => Call {
            id,
            since: LogPosition::default(),
            request: Request::Query(Query::Position),
            ticket: None,
            child: call.child.clone(),
        },
    };
    // Even the first `Attach` gets the connection's serial number, and not 0. An earlier connection may have
    // carried only the submission. When that one closes, it cancels the job unless the job is attached with a
    // higher serial number.
    if let Request::Await(Await::Attach { serial, .. }) = &mut call.request {
        *serial = reconnector.serial();
    }
    reconnector.send(&FromClient::Call(Box::new(call)));
}
