//! Models the client process of one user command. The model exchanges the real protocol's messages with an
//! agent. In the simulator, a *command* is what a user runs, and not an entry of the log.

mod connection;
mod kvs_ops;
mod kvs_session;
mod streams;

use std::time::{Duration, Instant};

use banyan_agent::ClientId;
use banyan_api::message::{
    self, Await, Call, CallId, Change, FromClient, LogPosition, Progress, Query, Reply, Request,
    Response, ToClient,
};
use banyan_api::stream::StreamMessage;
use banyan_api::ticket::TicketCache;
use banyan_base::{NodeId, cbor};
use banyan_sched::JobId;
use banyan_store::PinId;
use bytes::Bytes;

use self::connection::AgentConnection;
pub use self::kvs_ops::{KvsOp, KvsResults, random_bytes};
use self::kvs_session::{CallOutcome, KvsOpError, KvsStep, KvsTask};
use self::streams::JobStreams;
use crate::check::check_privacy;
use crate::event_queue::millis;
use crate::machine::Machine;
use crate::program::ReceivedOutput;
use crate::sim::Shared;
use crate::{Invariant, Job, Node, Sabotage, Time, Uid};

/// How often a client checks its timers, and dials another agent while it has no connection.
const TICK: Duration = millis(250);

/// Extracts the content of a response, and panics unless the response is of the given variant.
macro_rules! unpack {
    ($response:expr, $kind:ident) => {
        match $response {
            Response::$kind(content) => content,
            other => panic!("{other:?} is not {}", stringify!($kind)),
        }
    };
}
pub(crate) use unpack;

/// Identifies a command that has been begun. Pass it to [`Sim::command`](crate::Sim::command) or
/// [`Sim::outcome`](crate::Sim::outcome).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommandId(pub(crate) usize);

pub(crate) enum Event {
    Tick,
    Frame(ClientId, Bytes),
    Closed(ClientId),
}

/// Why a command has no response.
#[derive(Clone, Debug, PartialEq)]
pub enum CommandFailure {
    /// The instance answered with this error.
    Error(message::Error),
    /// The client gave up, as it had heard from no agent for too long.
    NoAgent,
    /// The client itself was killed.
    Killed,
}

impl CommandFailure {
    /// The kind of the instance's error, if the instance has answered.
    pub(crate) fn error_kind(&self) -> Option<message::ErrorKind> {
        match self {
            Self::Error(error) => Some(error.kind),
            Self::NoAgent | Self::Killed => None,
        }
    }
}

/// The parts of the simulator that a client uses while it handles an event.
pub(crate) struct ClientContext<'a> {
    pub shared: &'a mut Shared,
    pub machines: &'a mut [Machine],
}

impl ClientContext<'_> {
    fn now(&self) -> Time {
        self.shared.now()
    }

    fn instant(&self) -> Instant {
        self.shared.start_instant + self.now()
    }
}

/// A simulated client that runs one command, and the results that it has got so far.
pub struct Command {
    /// The command's result, once it has ended. For a foreground job, the response describes the job's end.
    pub outcome: Option<Result<Response, CommandFailure>>,
    /// The job id, once the command's submission has been acknowledged.
    pub job_id: Option<JobId>,
    /// The progress messages that the client has received.
    pub progress: Vec<Progress>,
    /// What the command's [`KvsOp`] has read. Filled in once the operation has succeeded.
    pub kvs_results: KvsResults,
    /// The command's request. For a [`KvsOp`], the request of its latest call.
    pub(crate) request: Request,
    pub(crate) job: Option<Job>,
    pub(crate) user: Uid,
    /// The value of `-M`.
    pub(crate) child: Option<String>,
    pub(crate) began: Time,
    pub(crate) received_output: ReceivedOutput,
    id: CommandId,
    connection: AgentConnection,
    /// The call in flight, which is not always for `request`. Before a change, the client queries the log
    /// position to use as the change's `Call::since`. After a foreground submission, it attaches to the job.
    call: Call,
    streams: Option<JobStreams>,
    /// Stream messages that arrived before the reply with the job's id.
    early_messages: Vec<(NodeId, StreamMessage)>,
    kvs_task: Option<KvsTask>,
    /// When the current pause of the [`KvsOp`] ends. No call is in flight during a pause.
    idles_until: Option<Time>,
    /// The pins that the current agent has been asked to keep alive.
    reported_pins: Vec<PinId>,
    tickets: TicketCache,
}

/// The first call for a request. For a change, that is the query for the current log position.
fn first_call(shared: &mut Shared, request: &Request) -> Call {
    let first = match request {
        Request::Change(_) => Request::Query(Query::Position),
        request => request.clone(),
    };
    new_call(shared, LogPosition::default(), first)
}

fn new_call(shared: &mut Shared, since: LogPosition, request: Request) -> Call {
    Call {
        id: CallId(shared.rng.u64(..), shared.rng.u64(..)),
        since,
        request,
        ticket: None,
        child: None,
    }
}

impl Command {
    pub(crate) fn new(
        shared: &mut Shared,
        id: CommandId,
        sockets: Vec<Node>,
        request: Request,
        job: Option<Job>,
    ) -> Self {
        let now = shared.now();
        shared.events.schedule_client(now, id, Event::Tick);
        let call = first_call(shared, &request);
        Self {
            outcome: None,
            job_id: None,
            progress: Vec::new(),
            kvs_results: KvsResults::default(),
            request,
            job,
            user: shared.user,
            child: shared.name_in_parent.clone(),
            began: now,
            received_output: ReceivedOutput::default(),
            id,
            connection: AgentConnection::new(now, id, shared.user, sockets),
            call,
            streams: None,
            early_messages: Vec::new(),
            kvs_task: None,
            idles_until: None,
            reported_pins: Vec::new(),
            tickets: TicketCache::default(),
        }
    }

    /// Makes a new command run `kvs_op` in place of its request, from its first tick.
    pub(crate) fn set_kvs_op(&mut self, shared: &mut Shared, kvs_op: KvsOp) {
        self.kvs_task = Some(KvsTask::new(shared, kvs_op));
        self.idles_until = Some(self.began);
    }

    /// How many bytes of its foreground job's output the client has received.
    pub fn output_bytes(&self) -> u64 {
        self.received_output.total_bytes()
    }

    /// The notices that the client has received, such as why it is waiting.
    pub fn notices(&self) -> impl Iterator<Item = &str> {
        self.progress.iter().filter_map(|progress| match progress {
            Progress::Notice(text) => Some(&**text),
            _ => None,
        })
    }

    pub(crate) fn handle(&mut self, context: &mut ClientContext, event: Event) {
        if let Event::Frame(_, frame) = &event {
            context
                .shared
                .record_result(check_privacy(self.user, frame));
        }
        match event {
            _ if self.outcome.is_some() => return,
            Event::Tick => self.tick(context),
            Event::Closed(connection) => self.connection.handle_closed(context, connection),
            Event::Frame(connection, frame)
                if self.connection.handle_frame(context, connection) =>
            {
                let mut message = cbor::decode(&frame).expect("an agent's frame decodes");
                context.shared.config.sabotage.apply_to_reply(&mut message);
                self.handle_message(context, message);
            }
            Event::Frame(..) => {}
        }
        while let Some(streams) = &mut self.streams
            && let Some((node, message)) = streams.poll_message(context.instant())
        {
            self.connection
                .send(context, &FromClient::Stream(node, message));
        }
    }

    pub(crate) fn end(
        &mut self,
        context: &mut ClientContext,
        outcome: Result<Response, CommandFailure>,
    ) {
        if self.outcome.is_none() {
            self.connection.close(context);
            (self.outcome, self.streams, self.kvs_task) = (Some(outcome), None, None);
            let (now, shared) = (context.now(), &mut *context.shared);
            let checker = &mut shared.checker;
            let result = checker.end_command(now, &mut shared.timeline, self.id, self);
            shared.record_result(result);
        }
    }

    fn tick(&mut self, context: &mut ClientContext) {
        let now = context.now();
        if self.idles_until.take_if(|at| *at <= now).is_some() {
            self.connection.reset_timeout(now);
            self.resume(context, None);
        }
        if self.outcome.is_some() || (self.idles_until.is_none() && !self.connection.tick(context))
        {
            return self.end(context, Err(CommandFailure::NoAgent));
        }
        let events = &mut context.shared.events;
        events.schedule_client(now + TICK, self.id, Event::Tick);
    }

    /// Takes the next step of the command's [`KvsOp`]. If the command has none, `answer` ends the command.
    fn resume(&mut self, context: &mut ClientContext, answer: Option<CallOutcome>) {
        let Some(kvs_task) = &mut self.kvs_task else {
            let (_, result) = answer.expect("only a `KvsOp` pauses");
            return self.end(context, result.map_err(CommandFailure::Error));
        };
        match kvs_task.resume(answer) {
            KvsStep::Call(request) => {
                self.call = first_call(context.shared, &request);
                self.request = request;
                self.send_call(context);
            }
            KvsStep::Pause(time) => self.idles_until = Some(context.now() + time),
            KvsStep::End(Ok(kvs_results)) => {
                self.kvs_results = kvs_results;
                self.end(context, Ok(Response::Done));
            }
            KvsStep::End(Err(KvsOpError::Error(error))) => {
                self.end(context, Err(CommandFailure::Error(error)))
            }
            KvsStep::End(Err(KvsOpError::Violation(violation))) => {
                context.shared.record_result(Err(violation))
            }
        }
        self.send_pins(context);
    }

    fn send_pins(&mut self, context: &mut ClientContext) {
        if let Some(open_pins) = self.kvs_task.as_ref().map(KvsTask::open_pins)
            && open_pins != self.reported_pins
        {
            self.connection
                .send(context, &FromClient::KeepPins(open_pins.clone()));
            self.reported_pins = open_pins;
        }
    }

    fn handle_message(&mut self, context: &mut ClientContext, message: ToClient) {
        if let Some(streams) = &mut self.streams
            && matches!(message, ToClient::Greeting { .. } | ToClient::Rerouted)
        {
            streams.input.resend();
        }
        match message {
            ToClient::Greeting { .. } => {
                if context.shared.config.sabotage == Sabotage::NewCallIds {
                    self.call =
                        new_call(context.shared, self.call.since, self.call.request.clone());
                }
                self.reported_pins.clear();
                self.send_pins(context);
                if self.idles_until.is_none() {
                    self.send_call(context);
                }
            }
            ToClient::Refusal(why) => {
                let failure = CommandFailure::Error(message::Error::refused(why));
                self.end(context, Err(failure));
            }
            ToClient::Progress(id, progress) if id == self.call.id => {
                if let (Progress::Started { readers, .. }, Some(streams)) =
                    (&progress, &mut self.streams)
                {
                    streams.first_node = readers.first().copied().or(streams.first_node);
                }
                self.progress.push(progress);
            }
            ToClient::Reply(reply) if reply.id == self.call.id && self.idles_until.is_none() => {
                self.connection.close_replaced(context);
                self.handle_reply(context, reply);
            }
            ToClient::Stream(node, message) => {
                self.connection.close_replaced(context);
                self.handle_stream(context, node, message);
            }
            ToClient::Progress(..)
            | ToClient::Reply(_)
            | ToClient::Heartbeat
            | ToClient::Rerouted => {}
        }
    }

    fn handle_reply(&mut self, context: &mut ClientContext, reply: Reply) {
        if let Ok(response) = &reply.result {
            self.tickets
                .insert(&self.call.request, response, &reply.tickets);
        }
        let next = match (reply.result, &self.call.request, &self.request) {
            (Ok(_), Request::Query(_), Request::Change(_)) => self.request.clone(),
            (Ok(Response::Submitted { id, nodes, skipped }), ..) => {
                self.job_id = Some(id);
                let submissions = &mut context.shared.checker.jobs;
                let checked = submissions.acknowledge(self.id.0, id, &nodes);
                let response = Response::Submitted { id, nodes, skipped };
                context.shared.record_result(checked);
                let Some(job) = self.job.as_ref().filter(|job| job.has_client()) else {
                    return self.end(context, Ok(response));
                };
                self.streams = Some(JobStreams::new(id, &job.program));
                for (node, message) in std::mem::take(&mut self.early_messages) {
                    self.handle_stream(context, node, message);
                }
                Request::Await(Await::Attach { job: id, serial: 0 })
            }
            (result, ..) => {
                let agent = self.connection.agent().expect("an agent has answered");
                return self.resume(context, Some((agent, result)));
            }
        };
        self.call = new_call(context.shared, reply.position, next);
        self.send_call(context);
    }

    fn handle_stream(&mut self, context: &mut ClientContext, node: NodeId, message: StreamMessage) {
        let Some(streams) = &mut self.streams else {
            return self.early_messages.push((node, message));
        };
        let result = streams.receive(context.instant(), node, message, &mut self.received_output);
        let result = result.map_err(|why| Invariant::WholeOutput.violation(why));
        context.shared.record_result(result);
    }

    fn send_call(&mut self, context: &mut ClientContext) {
        self.call.ticket = self.tickets.for_request(&self.call.request);
        if let Request::Await(Await::Attach { serial, .. }) = &mut self.call.request {
            *serial = self.connection.serial();
        }
        let mut call = Box::new(self.call.clone());
        call.child.clone_from(&self.child);
        if let Request::Change(Change::EditAccounts(change)) = &mut call.request {
            let shared = &mut *context.shared;
            shared
                .checker
                .record_edits(call.id, self.user, &change.edits);
            shared.config.sabotage.apply_to_edits(&mut change.edits);
        }
        (context.shared.config.sabotage).apply_to_request(&mut call.request);
        let message = FromClient::Call(call);
        self.connection.send(context, &message);
    }
}
