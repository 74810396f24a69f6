//! The client's side of a foreground job: its submission, output, input and end.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use banyan_base::NodeId;
use banyan_sched::{AttemptId, JobId, Signal, Submission, WindowSize};
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::sleep_until;

use super::{Client, ClientEvent, Error};
use crate::message::{self, Await, CallId, Change, FromClient, Progress, Request, Response};
use crate::stream::{Delivery, InputFanout, OutputCollector, Sink, StreamBody, StreamMessage};
use crate::view::EndedJobs;

/// The most stream messages that are buffered while the job's id is unknown. Further ones are dropped, and
/// their senders repeat them.
const MAX_EARLY_MESSAGES: usize = 4096;
/// The most signals that may await an answer. Further ones are dropped, much as the kernel merges signals.
const MAX_UNANSWERED_SIGNALS: usize = 16;

/// What happens to a [`Foreground`] job.
#[derive(Debug)]
pub enum ForegroundEvent {
    /// The job is queued. This event comes before any output.
    Submitted {
        /// The job's id.
        id: JobId,
        /// For an exec: the node of each task, by rank, as a hostlist.
        nodes: String,
        /// For an exec: nodes left out because they are not up, as a hostlist.
        skipped: String,
    },
    /// What the job is waiting for, as a phrase for the user.
    Waiting(String),
    /// The job's tasks take input from now on. Their first output may come before this event.
    Started,
    /// A problem that the user should be told of, as a phrase.
    Notice(String),
    /// Output of the job. Confirm it with [`Foreground::written`], or the tasks will be held up.
    Output(Delivery),
    /// The job has ended. This is the last event.
    Ended(Box<EndedJobs>),
}

/// Runs a job of the kind `Foreground` or `Exec`, whose input and output go through this client.
///
/// Create it with [`Self::submit`], and call [`Self::next_event`] until it returns
/// [`ForegroundEvent::Ended`]. Dropping it before then cancels the job.
pub struct Foreground {
    client: Client,
    /// The main call: first the submission, and then the `Attach`.
    call: CallId,
    job: Option<JobId>,
    /// Whether the leader has said which nodes have tasks that read standard input.
    knows_readers: bool,
    has_started: bool,
    nodelist: String,
    /// Stream messages that arrived before the job's id.
    early_messages: VecDeque<(NodeId, StreamMessage)>,
    /// The notices that have been returned already. After a failover, the new agent repeats them.
    shown_notices: BTreeSet<String>,
    /// The job's end, held back until its last notices have been returned.
    ended: Option<Box<EndedJobs>>,
    collector: OutputCollector,
    input_fanout: InputFanout,
    input: mpsc::Receiver<Bytes>,
}

impl Foreground {
    /// Submits a job. Its tasks read the bytes that arrive at `input`, until that channel is closed. All I/O,
    /// including the submission itself, happens during [`Self::next_event`].
    pub fn submit(
        mut client: Client,
        submission: Submission,
        input: mpsc::Receiver<Bytes>,
    ) -> Result<Self, Error> {
        client.withdraw_all();
        let call = client.begin(Request::Change(Change::Submit(Box::new(submission))))?;
        Ok(Self {
            client,
            call,
            job: None,
            knows_readers: false,
            has_started: false,
            nodelist: String::new(),
            early_messages: VecDeque::new(),
            shown_notices: BTreeSet::new(),
            ended: None,
            collector: OutputCollector::default(),
            input_fanout: InputFanout::default(),
            input,
        })
    }

    /// The job's id, once it is known.
    pub fn id(&self) -> Option<JobId> {
        self.job
    }

    /// Whether the job is known to have left the queue.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// The nodes of a job that runs a subinstance, from [`ForegroundEvent::Started`] on. Otherwise empty.
    pub fn nodelist(&self) -> &str {
        &self.nodelist
    }

    /// Confirms that the output from `node` has been written up to `end`, the end of a [`Delivery`].
    pub fn written(&mut self, node: NodeId, end: u64) {
        self.collector.written(Instant::now(), node, end);
    }

    /// Gives the job's terminal a new size.
    pub fn resize(&mut self, window: WindowSize) {
        self.input_fanout.resize(window);
    }

    /// Sends a signal to the job, if its id is known.
    pub fn signal(&mut self, signal: Signal) -> Result<(), Error> {
        if let Some(job) = self.job
            && self.client.calls.len() <= MAX_UNANSWERED_SIGNALS
        {
            let jobs = vec![job.into()];
            let change = Change::Signal { jobs, signal };
            self.client.begin(Request::Change(change))?;
        }
        Ok(())
    }

    /// Cancels the job, if its id is known. Its remaining output and its end follow as usual.
    pub fn cancel(&mut self) -> Result<(), Error> {
        if let Some(job) = self.job {
            self.client
                .begin(Request::Change(Change::Cancel(vec![job.into()])))?;
        }
        Ok(())
    }

    /// Waits for the next event. This is cancel-safe. Do not call it after [`ForegroundEvent::Ended`].
    pub async fn next_event(&mut self) -> Result<ForegroundEvent, Error> {
        loop {
            if let Some(ended) = self.ended.take() {
                let is_new = |notice: &&String| !self.shown_notices.contains(*notice);
                let Some(notice) = ended.notices.iter().find(is_new).cloned() else {
                    return Ok(ForegroundEvent::Ended(ended));
                };
                self.shown_notices.insert(notice.clone());
                self.ended = Some(ended);
                return Ok(ForegroundEvent::Notice(notice));
            }
            let early = self.early_messages.pop_front_if(|_| self.job.is_some());
            let event = match early {
                Some((node, message)) => ClientEvent::Stream(node, message),
                None => self.exchange().await?,
            };
            if let Some(event) = self.handle(event)? {
                return Ok(event);
            }
        }
    }

    /// Sends the job's input, and acknowledgements of its output, until `self.client` has an event.
    async fn exchange(&mut self) -> Result<ClientEvent, Error> {
        loop {
            self.send_streams();
            let resend_at = self.input_fanout.poll_timeout();
            let resend = sleep_until(resend_at.unwrap_or_else(Instant::now).into());
            tokio::select! {
                event = self.client.next_event() => return event,
                input = self.input.recv(), if self.input_fanout.has_room() => self.input_fanout.push(input),
                () = resend, if resend_at.is_some() => {}
            }
        }
    }

    fn send_streams(&mut self) {
        let Some(job) = self.job else { return };
        // A foreground job is never requeued.
        let attempt = AttemptId { job, number: 1 };
        let mut send = |node, body| {
            let message = FromClient::Stream(node, StreamMessage { attempt, body });
            self.client.reconnector.send(&message)
        };
        while let Some((node, receipt)) = self.collector.poll_receipt() {
            send(node, StreamBody::Receipt(Sink::Client, receipt));
        }
        self.input_fanout.flush(Instant::now(), send);
    }

    fn handle(&mut self, event: ClientEvent) -> Result<Option<ForegroundEvent>, Error> {
        Ok(match event {
            ClientEvent::Reply(id, result) if id == self.call => self.handle_response(result?)?,
            // A signal for a job that has ended is refused. That needs no notice, as the job's end follows.
            ClientEvent::Reply(_, Err(error)) if error.kind != message::ErrorKind::Refused => {
                Some(ForegroundEvent::Notice(error.message))
            }
            ClientEvent::Progress(id, progress) if id == self.call => {
                self.handle_progress(progress)
            }
            ClientEvent::Reply(..) | ClientEvent::Progress(..) | ClientEvent::Heartbeat => None,
            ClientEvent::Stream(node, message) => self
                .handle_stream(node, message)
                .map(ForegroundEvent::Output),
            ClientEvent::Rerouted => {
                self.input_fanout.resend();
                None
            }
        })
    }

    fn handle_response(&mut self, response: Response) -> Result<Option<ForegroundEvent>, Error> {
        match (self.job, response) {
            (None, Response::Submitted { id, nodes, skipped }) => {
                self.job = Some(id);
                let attach = Await::Attach { job: id, serial: 0 };
                self.call = self.client.begin(Request::Await(attach))?;
                Ok(Some(ForegroundEvent::Submitted { id, nodes, skipped }))
            }
            (Some(_), Response::Ended(mut ended)) => {
                if self.collector.missing_bytes() > 0 {
                    let notice =
                        "the job ended before all of its output was read, and the rest is lost";
                    ended.notices.push(notice.into());
                }
                self.ended = Some(ended);
                Ok(None)
            }
            _ => Err(Error::Unexpected),
        }
    }

    fn handle_progress(&mut self, progress: Progress) -> Option<ForegroundEvent> {
        match progress {
            Progress::Waiting(message) => Some(ForegroundEvent::Waiting(message)),
            Progress::Notice(message) => Some(ForegroundEvent::Notice(message)),
            Progress::SurvivedFault(message) => (self.shown_notices.insert(message.clone()))
                .then_some(ForegroundEvent::Notice(message)),
            Progress::Started { readers, .. } if self.knows_readers => {
                self.input_fanout.retain_readers(readers);
                None
            }
            Progress::Started { readers, nodelist } => {
                self.nodelist = nodelist;
                self.input_fanout.connect(readers);
                (self.knows_readers, self.has_started) = (true, true);
                Some(ForegroundEvent::Started)
            }
        }
    }

    fn handle_stream(&mut self, node: NodeId, message: StreamMessage) -> Option<Delivery> {
        if self.job.is_none() && self.early_messages.len() < MAX_EARLY_MESSAGES {
            self.early_messages.push_back((node, message));
            return None;
        }
        if self.job != Some(message.attempt.job) {
            return None;
        }
        self.has_started = true;
        match message.body {
            StreamBody::Output(Sink::Client, segment) => {
                self.collector.receive(Instant::now(), node, segment)
            }
            body => {
                self.input_fanout.handle_receipt(node, &body);
                None
            }
        }
    }
}
