//! A model of one command of a user. It speaks the real messages of the agents' sockets.

mod errands;
mod link;
mod session;
mod streams;

use std::time::{Duration, Instant};

use banyan_api::message::{
    self, Await, Call, CallId, FromAgent, Position, Progress, Query, Reply, Request, Response,
    ToAgent,
};
use banyan_api::stream::StreamMessage;
use banyan_api::ticket::Tickets;
use banyan_node::core::ClientId;
use banyan_overlay::frame;
use banyan_sched::{JobId, NodeId};
use banyan_store::PinId;
use bytes::Bytes;

pub use self::errands::{Errand, Findings, noise};
use self::link::Link;
use self::session::{Answer, Halt, Script, Step};
use self::streams::Streams;
use crate::agenda::{self, millis};
use crate::check::check_privacy;
use crate::machine::Machine;
use crate::net::Shared;
use crate::program::Transcript;
use crate::{Invariant, Job, Node, Sabotage, Time, Uid};

/// How often a client looks at its timers, and tries one more agent while it has none.
const TICK: Duration = millis(250);

/// Takes a response apart that must be of the given kind.
macro_rules! unpack {
    ($response:expr, $kind:ident) => {
        match $response {
            Response::$kind(content) => content,
            other => panic!("{other:?} is not {}", stringify!($kind)),
        }
    };
}
pub(crate) use unpack;

/// Names a command that has been begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub(crate) usize);

pub(crate) enum Event {
    Tick,
    Frame(ClientId, Bytes),
    Closed(ClientId),
}

/// Why a command has no response.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The instance answered with this.
    Error(message::Error),
    /// No agent spoke for as long as a client waits.
    NoAgent,
    /// The client itself was killed.
    Killed,
}

pub(crate) struct Surroundings<'a> {
    pub shared: &'a mut Shared,
    pub machines: &'a mut [Machine],
}

impl Surroundings<'_> {
    fn now(&self) -> Time {
        self.shared.agenda.now()
    }

    fn instant(&self) -> Instant {
        self.shared.origin + self.now()
    }
}

/// A command, as far as it has come.
pub struct Command {
    /// How it ended. For a foreground job, that is the job's end.
    pub outcome: Option<Result<Response, Failure>>,
    /// The id that its submission was given.
    pub job_id: Option<JobId>,
    /// The news that it has had.
    pub progress: Vec<Progress>,
    /// What its errand has read, once that has succeeded.
    pub findings: Findings,
    /// For an errand, the latest.
    pub(crate) request: Request,
    pub(crate) job: Option<Job>,
    pub(crate) user: Uid,
    pub(crate) began: Time,
    pub(crate) transcript: Transcript,
    id: Id,
    link: Link,
    /// A change is preceded by a query for its `since`, and a foreground job followed by an attach.
    call: Call,
    streams: Option<Streams>,
    /// Stream messages that overtook the job's id.
    early: Vec<(NodeId, StreamMessage)>,
    script: Option<Script>,
    /// Until when its errand idles, with no call outstanding.
    idles_until: Option<Time>,
    /// The pins that its agent has been told of.
    held: Vec<PinId>,
    tickets: Tickets,
}

fn first_call(shared: &mut Shared, request: &Request) -> Call {
    let first = match request {
        Request::Change(_) => Request::Query(Query::Position),
        request => request.clone(),
    };
    new_call(shared, Position::default(), first)
}

fn new_call(shared: &mut Shared, since: Position, request: Request) -> Call {
    Call {
        id: CallId(shared.rng.u64(..), shared.rng.u64(..)),
        since,
        request,
        ticket: None,
    }
}

impl Command {
    pub(crate) fn new(
        shared: &mut Shared,
        id: Id,
        sockets: Vec<Node>,
        request: Request,
        job: Option<Job>,
    ) -> Self {
        let now = shared.agenda.now();
        shared
            .agenda
            .plan(now, agenda::Event::Client(id, Event::Tick));
        let call = first_call(shared, &request);
        Self {
            outcome: None,
            job_id: None,
            progress: Vec::new(),
            findings: Findings::default(),
            request,
            job,
            user: shared.user,
            began: now,
            transcript: Transcript::default(),
            id,
            link: Link::new(now, id, shared.user, sockets),
            call,
            streams: None,
            early: Vec::new(),
            script: None,
            idles_until: None,
            held: Vec::new(),
            tickets: Tickets::default(),
        }
    }

    pub(crate) fn for_errand(
        shared: &mut Shared,
        id: Id,
        sockets: Vec<Node>,
        errand: Errand,
    ) -> Self {
        let command = Self::new(shared, id, sockets, Request::Query(Query::Position), None);
        Self {
            script: Some(Script::new(shared, errand)),
            idles_until: Some(command.began),
            ..command
        }
    }

    /// How much output of its foreground job it has received.
    pub fn output_bytes(&self) -> u64 {
        self.transcript.total_bytes()
    }

    /// The trouble that it has been told of.
    pub fn notices(&self) -> impl Iterator<Item = &str> {
        self.progress.iter().filter_map(|news| {
            if let Progress::Notice(text) = news {
                Some(&**text)
            } else {
                None
            }
        })
    }

    pub(crate) fn handle(&mut self, around: &mut Surroundings, event: Event) {
        match event {
            _ if self.outcome.is_some() => return,
            Event::Tick => self.tick(around),
            Event::Closed(connection) => self.link.handle_closed(around, connection),
            Event::Frame(connection, frame) if self.link.hear(around, connection) => {
                around.shared.judge(check_privacy(self.user, &frame));
                let mut message = frame::decode(&frame).expect("an agent's frame decodes");
                around.shared.config.sabotage.spoil_answer(&mut message);
                self.handle_message(around, message);
            }
            Event::Frame(..) => {}
        }
        while let Some((node, message)) = self
            .streams
            .as_mut()
            .and_then(|streams| streams.poll_message(around.instant()))
        {
            self.link.send(around, &ToAgent::Stream(node, message));
        }
    }

    pub(crate) fn end(&mut self, around: &mut Surroundings, outcome: Result<Response, Failure>) {
        if self.outcome.is_none() {
            self.link.close(around);
            (self.outcome, self.streams, self.script) = (Some(outcome), None, None);
            let Shared {
                agenda,
                ledger,
                timeline,
                ..
            } = around.shared;
            let verdict = ledger.end(agenda.now(), timeline, self.id, self);
            around.shared.judge(verdict);
        }
    }

    fn tick(&mut self, around: &mut Surroundings) {
        if self.idles_until.take_if(|at| *at <= around.now()).is_some() {
            self.link.wake(around.now());
            self.resume(around, None);
        }
        if self.outcome.is_some() || (self.idles_until.is_none() && !self.link.tick(around)) {
            return self.end(around, Err(Failure::NoAgent));
        }
        let tick = agenda::Event::Client(self.id, Event::Tick);
        around.shared.agenda.plan(around.now() + TICK, tick);
    }

    /// Takes the errand's next step. Without one, the answer ends the command.
    fn resume(&mut self, around: &mut Surroundings, answer: Option<Answer>) {
        let Some(script) = &mut self.script else {
            let (_, result) = answer.expect("only an errand idles");
            return self.end(around, result.map_err(Failure::Error));
        };
        match script.resume(answer) {
            Step::Call(request) => {
                self.call = first_call(around.shared, &request);
                self.request = request;
                self.send_call(around);
            }
            Step::Pause(time) => self.idles_until = Some(around.now() + time),
            Step::End(Ok(findings)) => {
                self.findings = findings;
                self.end(around, Ok(Response::Done));
            }
            Step::End(Err(Halt::Error(error))) => self.end(around, Err(Failure::Error(error))),
            Step::End(Err(Halt::Violation(violation))) => around.shared.judge(Err(violation)),
        }
        self.send_pins(around);
    }

    fn send_pins(&mut self, around: &mut Surroundings) {
        if let Some(held) = self.script.as_ref().map(Script::held)
            && held != self.held
        {
            self.link.send(around, &ToAgent::Hold(held.clone()));
            self.held = held;
        }
    }

    fn handle_message(&mut self, around: &mut Surroundings, message: FromAgent) {
        if matches!(message, FromAgent::Greeting { .. } | FromAgent::Rerouted) {
            self.streams
                .iter_mut()
                .for_each(|streams| streams.feeder.resend());
        }
        match message {
            FromAgent::Greeting { .. } => {
                if around.shared.config.sabotage == Sabotage::NewCallIds {
                    self.call = new_call(around.shared, self.call.since, self.call.request.clone());
                }
                self.held.clear();
                self.send_pins(around);
                if self.idles_until.is_none() {
                    self.send_call(around);
                }
            }
            FromAgent::Refusal(why) => {
                self.end(around, Err(Failure::Error(message::Error::refused(why))))
            }
            FromAgent::Progress(id, progress) if id == self.call.id => {
                if let (Progress::Started { readers }, Some(streams)) =
                    (&progress, &mut self.streams)
                {
                    streams.first_node = readers.first().copied().or(streams.first_node);
                }
                self.progress.push(progress);
            }
            FromAgent::Reply(reply) if reply.id == self.call.id && self.idles_until.is_none() => {
                self.link.confirm(around);
                self.handle_reply(around, reply);
            }
            FromAgent::Stream(node, message) => {
                self.link.confirm(around);
                self.handle_stream(around, node, message);
            }
            FromAgent::Progress(..)
            | FromAgent::Reply(_)
            | FromAgent::Heartbeat
            | FromAgent::Rerouted => {}
        }
    }

    fn handle_reply(
        &mut self,
        around: &mut Surroundings,
        Reply {
            position,
            result,
            tickets,
            ..
        }: Reply,
    ) {
        if let Ok(response) = &result {
            self.tickets.keep(&self.call.request, response, &tickets);
        }
        let next = match (result, &self.call.request, &self.request) {
            (Ok(_), Request::Query(_), Request::Change(_)) => self.request.clone(),
            (Ok(Response::Submitted { id, nodes, skipped }), ..) => {
                self.job_id = Some(id);
                let verdict = around.shared.ledger.jobs.acknowledge(self.id.0, id, &nodes);
                let response = Response::Submitted { id, nodes, skipped };
                around.shared.judge(verdict);
                let Some(job) = self.job.as_ref().filter(|job| job.has_client()) else {
                    return self.end(around, Ok(response));
                };
                self.streams = Some(Streams::new(id, &job.program));
                for (node, message) in std::mem::take(&mut self.early) {
                    self.handle_stream(around, node, message);
                }
                Request::Await(Await::Attach { job: id, serial: 0 })
            }
            (result, ..) => {
                let agent = self.link.agent().expect("an agent has answered");
                return self.resume(around, Some((agent, result)));
            }
        };
        self.call = new_call(around.shared, position, next);
        self.send_call(around);
    }

    fn handle_stream(&mut self, around: &mut Surroundings, node: NodeId, message: StreamMessage) {
        let Some(streams) = &mut self.streams else {
            return self.early.push((node, message));
        };
        let verdict = streams.receive(around.instant(), node, message, &mut self.transcript);
        around
            .shared
            .judge(verdict.map_err(|why| Invariant::WholeOutput.broken(why)));
    }

    fn send_call(&mut self, around: &mut Surroundings) {
        self.call.ticket = self.tickets.for_request(&self.call.request);
        if let Request::Await(Await::Attach { serial, .. }) = &mut self.call.request {
            *serial = self.link.serial();
        }
        (self.link).send(around, &ToAgent::Call(Box::new(self.call.clone())));
    }
}
