//! The client's end of a foreground job's output and input.

use std::time::Instant;

use banyan_api::stream::{InputSender, OutputCollector, Sink, StreamBody, StreamMessage};
use banyan_base::NodeId;
use banyan_sched::{AttemptId, JobId};

use crate::Program;
use crate::program::{LINE_BYTES, ReceivedOutput, TaskId};

const INPUT_PIECE_BYTES: u64 = 1000 * LINE_BYTES;

pub(super) struct JobStreams {
    attempt: AttemptId,
    collector: OutputCollector,
    /// False if the program is missing. The output is then the keeper's error message, and is not checked.
    has_tasks: bool,
    pub input: InputSender,
    /// The node that reads the job's stdin, once the job has started.
    pub first_node: Option<NodeId>,
    /// The byte range of stdin that is still to be sent. `None` once the end of input has been sent too.
    unsent_input: Option<std::ops::Range<u64>>,
}

impl JobStreams {
    pub fn new(job: JobId, program: &Program) -> Self {
        let input_bytes = program.copies_input.then(|| program.output_bytes());
        Self {
            attempt: AttemptId { job, number: 1 },
            collector: OutputCollector::default(),
            has_tasks: !program.is_missing,
            input: InputSender::default(),
            first_node: None,
            unsent_input: Some(0..input_bytes.unwrap_or(0)),
        }
    }

    pub fn receive(
        &mut self,
        now: Instant,
        node: NodeId,
        message: StreamMessage,
        output: &mut ReceivedOutput,
    ) -> Result<(), String> {
        match message.body {
            _ if message.attempt.job != self.attempt.job => {}
            StreamBody::Output(Sink::Client, segment) => {
                if let Some(delivery) = self.collector.receive(now, node, segment) {
                    for chunk in delivery.chunks.iter().filter(|_| self.has_tasks) {
                        output.add_chunk(self.attempt, chunk)?;
                    }
                    self.collector.written(now, node, delivery.end);
                }
            }
            StreamBody::InputReceipt {
                written,
                received,
                closed,
            } => self.input.handle_receipt(written, received, closed),
            _ => {}
        }
        Ok(())
    }

    pub fn poll_message(&mut self, now: Instant) -> Option<(NodeId, StreamMessage)> {
        let (node, body) = match self.collector.poll_receipt() {
            Some((node, receipt)) => (node, StreamBody::Receipt(Sink::Client, receipt)),
            None => (self.first_node?, self.poll_input(now)?),
        };
        let attempt = self.attempt;
        Some((node, StreamMessage { attempt, body }))
    }

    fn poll_input(&mut self, now: Instant) -> Option<StreamBody> {
        while let Some(unsent) = self.unsent_input.take_if(|_| self.input.has_room()) {
            if unsent.is_empty() {
                self.input.end();
            } else {
                let end = unsent.end.min(unsent.start + INPUT_PIECE_BYTES);
                let reader = TaskId::new(self.attempt, 0);
                self.input.push(reader.expected_output(unsent.start..end));
                self.unsent_input = Some(end..unsent.end);
            }
        }
        self.input.poll_message(now)
    }
}
