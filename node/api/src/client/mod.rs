//! A client that outlives its agent: it moves to another socket and repeats its calls there.

mod connection;
mod dial;
mod error;
mod foreground;
mod link;
mod listing;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::time::Duration;

use banyan_sched::{ClusterVersion, NodeId};
use banyan_store::PinId;
use tokio::time::Instant;

pub use self::connection::encoded_size;
use self::dial::Absence;
pub use self::error::Error;
pub use self::foreground::{Foreground, ForegroundEvent};
use self::link::{Link, LinkEvent};
use crate::message::{
    self, Await, Call, CallId, FromAgent, HEARTBEAT, MAX_CALL_BYTES, MAX_HELD_PINS, Position,
    Progress, Query, Reply, Request, Response, ToAgent,
};
use crate::stream::StreamMessage;
use crate::ticket::Tickets;

/// Where an agent listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/banyan/agent.sock";
/// The environment variable that lists a client's sockets, separated by `:`.
pub const SOCKET_VARIABLE: &str = "BANYAN_SOCKET";
/// How old a position may be to serve as a change's [`Call::since`]. A busy instance remembers
/// its changes for only a few seconds.
const POSITION_LIFETIME: Duration = Duration::from_millis(250);

/// A client of one instance, through any of several agents. It needs a tokio runtime.
///
/// When its agent dies or falls silent, it turns to the next socket and repeats its calls, each of
/// which takes effect once. If no agent is there at the first call, that call fails at once. Later
/// calls wait [`LEADER_TIMEOUT`](message::LEADER_TIMEOUT) for an agent to come back.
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
    link: Link,
    /// By the id on the wire, which is that of a query as long as a change lacks its `since`.
    calls: BTreeMap<CallId, Call>,
    /// The latest id. They count up from a random one, and so keep the calls in order.
    last_id: Option<CallId>,
    pins: Vec<PinId>,
    tickets: Tickets,
    /// The latest position heard of, and when.
    position: Option<(Position, Instant)>,
    on_notice: Box<dyn FnMut(&str) + Send>,
    on_waiting: fn(&str, Duration),
}

/// What a client hears while it has calls outstanding.
enum Event {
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
            link: Link::new(sockets),
            calls: BTreeMap::new(),
            last_id: None,
            pins: Vec::new(),
            tickets: Tickets::default(),
            position: None,
            on_notice: Box::new(|_| {}),
            on_waiting: |_, _| {},
        }
    }

    /// A client of the agents that [`SOCKET_VARIABLE`] names.
    pub fn from_env() -> Self {
        Self::new(std::env::var_os(SOCKET_VARIABLE).unwrap_or_default())
    }

    /// Makes the first call, too, wait for an agent to appear.
    pub fn patient(mut self) -> Self {
        self.link.absence = Absence::Wait;
        self
    }

    /// Has `listener` told of every [`Progress::Notice`] during a [`Self::call`].
    pub fn on_notice(mut self, listener: impl FnMut(&str) + Send + 'static) -> Self {
        self.on_notice = Box::new(listener);
        self
    }

    /// Has `listener` told, about once a second, what a [`Self::call`] is waiting for and since how long.
    pub fn on_waiting(mut self, listener: fn(&str, Duration)) -> Self {
        self.on_waiting = listener;
        self
    }

    /// Makes a call. If the future is dropped, the next call withdraws this one.
    pub async fn call(&mut self, request: Request) -> Result<Response, Error> {
        self.watch(request, |_| {}).await
    }

    /// Like [`Self::call`], and passes on the news of the call meanwhile.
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
                Event::Reply(_, result) => return Ok(result?),
                Event::Progress(_, progress) => {
                    match &progress {
                        Progress::Notice(notice) => (self.on_notice)(notice),
                        Progress::Waiting(clause) => waiting = Some(clause.clone()),
                        _ => {}
                    }
                    on_progress(progress);
                }
                Event::Heartbeat => {
                    if let Some(clause) = waiting.as_ref().filter(|_| began.elapsed() >= HEARTBEAT)
                    {
                        (self.on_waiting)(clause, began.elapsed());
                    }
                }
                Event::Stream(..) | Event::Rerouted => {}
            }
        }
    }

    /// The first of the client's sockets.
    pub fn first_socket(&self) -> &Path {
        self.link.first_socket()
    }

    /// Whether an agent was answering when the client last looked.
    pub fn is_connected(&self) -> bool {
        self.link.is_connected()
    }

    /// The process id of the agent that the client is connected to.
    pub fn agent_pid(&self) -> Option<i32> {
        self.link.agent_pid()
    }

    /// Waits until that agent closes the connection.
    pub async fn closed(&mut self) {
        self.link.closed().await;
    }

    /// Begins a call beside those that are outstanding. It leaves, and is answered, during
    /// [`Self::next_reply`]. Calls that are outstanding together may take effect in any order.
    pub fn begin(&mut self, request: Request) -> Result<CallId, Error> {
        let fresh = self
            .position
            .filter(|(_, heard)| heard.elapsed() < POSITION_LIFETIME);
        // The answer also tells the cluster version.
        let needs_position = request.version() > ClusterVersion::V1
            || (fresh.is_none() && matches!(request, Request::Change(_)));
        let since = fresh.map(|(position, _)| position).unwrap_or_default();
        let call = Call {
            id: self.next_id()?,
            since,
            ticket: self.tickets.for_request(&request),
            request,
        };
        // With the longest position, as the real one may not be known yet.
        let longest = Call {
            since: Position(u64::MAX),
            ..call.clone()
        };
        let size = connection::encode(&ToAgent::Call(Box::new(longest))).len();
        if size > MAX_CALL_BYTES {
            return Err(Error::TooLarge(size));
        }
        let id = call.id;
        let on_wire = if needs_position { self.next_id()? } else { id };
        self.send(on_wire, call);
        Ok(id)
    }

    /// Waits for the end of any call that was [begun](Self::begin). It is cancel-safe.
    pub async fn next_reply(
        &mut self,
    ) -> Result<(CallId, Result<Response, message::Error>), Error> {
        if self.calls.is_empty() {
            return Err(Error::NoCall);
        }
        loop {
            match self.next_event().await? {
                Event::Reply(id, result) => return Ok((id, result)),
                Event::Progress(_, Progress::Notice(notice)) => (self.on_notice)(&notice),
                Event::Progress(..) | Event::Stream(..) | Event::Rerouted | Event::Heartbeat => {}
            }
        }
    }

    /// Has the agent keep a pin open, even while this client is busy with other things.
    pub(crate) async fn hold(&mut self, pin: PinId) -> Result<(), Error> {
        if self.pins.len() == MAX_HELD_PINS {
            return Err(Error::TooManyPins);
        }
        self.pins.push(pin);
        self.link.send(&ToAgent::Hold(self.pins.clone()));
        self.link.flush().await;
        Ok(())
    }

    pub(crate) fn let_go(&mut self, pins: &[PinId]) {
        if self.pins.extract_if(.., |pin| pins.contains(pin)).count() > 0 {
            self.link.send(&ToAgent::Hold(self.pins.clone()));
        }
    }

    fn next_id(&mut self) -> Result<CallId, Error> {
        let id = match self.last_id {
            Some(CallId(client, serial)) => CallId(client, serial + 1),
            None => CallId(getrandom::u64()?, getrandom::u64()? >> 1),
        };
        Ok(*self.last_id.insert(id))
    }

    fn send(&mut self, id: CallId, call: Call) {
        transmit(&mut self.link, id, &call);
        self.calls.insert(id, call);
    }

    fn withdraw_all(&mut self) {
        for id in std::mem::take(&mut self.calls).into_keys() {
            self.link.send(&ToAgent::Withdraw(id));
        }
    }

    /// Cancel-safe. Needs a call outstanding.
    async fn next_event(&mut self) -> Result<Event, Error> {
        loop {
            let event = match poll_fn(|cx| self.link.poll(cx)).await? {
                LinkEvent::Connected => {
                    if !self.pins.is_empty() {
                        self.link.send(&ToAgent::Hold(self.pins.clone()));
                    }
                    for (&id, call) in &self.calls {
                        transmit(&mut self.link, id, call);
                    }
                    Some(Event::Rerouted)
                }
                LinkEvent::Frame(frame) => self.handle_frame(frame),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }

    fn handle_frame(&mut self, frame: FromAgent) -> Option<Event> {
        match frame {
            FromAgent::Progress(id, progress) => {
                Some(Event::Progress(self.calls.get(&id)?.id, progress))
            }
            FromAgent::Reply(reply) => self.handle_reply(reply),
            FromAgent::Stream(node, message) => Some(Event::Stream(node, message)),
            FromAgent::Rerouted => Some(Event::Rerouted),
            FromAgent::Heartbeat => Some(Event::Heartbeat),
            FromAgent::Greeting { .. } | FromAgent::Refusal(_) => None,
        }
    }

    fn handle_reply(
        &mut self,
        Reply {
            id,
            position,
            version,
            result,
            tickets,
        }: Reply,
    ) -> Option<Event> {
        let mut call = self.calls.remove(&id)?;
        if position != Position::default() {
            self.position = Some((position, Instant::now()));
        }
        if result.is_ok() && id != call.id {
            if let Err(error) = call.request.check_version(version) {
                return Some(Event::Reply(call.id, Err(error)));
            }
            call.since = position;
            self.send(call.id, call);
            return None;
        }
        if let Ok(response) = &result {
            self.tickets.keep(&call.request, response, &tickets);
        }
        Some(Event::Reply(call.id, result))
    }
}

/// Under any other `id` than the call's own, this asks for a position.
fn transmit(link: &mut Link, id: CallId, call: &Call) {
    let mut call = match id == call.id {
        true => call.clone(),
        false => Call {
            id,
            since: Position::default(),
            request: Request::Query(Query::Position),
            ticket: None,
        },
    };
    // Also for a first attachment, which must outrank the hang-up of an earlier connection
    // that carried only the submission.
    if let Request::Await(Await::Attach { serial, .. }) = &mut call.request {
        *serial = link.serial();
    }
    link.send(&ToAgent::Call(Box::new(call)));
}
