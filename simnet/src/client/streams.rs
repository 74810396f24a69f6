//! The client's end of a foreground job's output and input.

use std::time::Instant;

use banyan_api::stream::{Body, Collector, Feeder, Sink, StreamMessage};
use banyan_sched::{AttemptId, JobId, NodeId};

use crate::Program;
use crate::program::{LINE_BYTES, TaskId, Transcript};

const INPUT_PIECE_BYTES: u64 = 1000 * LINE_BYTES;

pub(super) struct Streams {
    attempt: AttemptId,
    collector: Collector,
    /// Whether the output comes from tasks, and is not the keeper saying why there are none.
    has_tasks: bool,
    pub feeder: Feeder,
    pub first_node: Option<NodeId>,
    /// What of the input is yet to be fed, until its end has been.
    unfed: Option<std::ops::Range<u64>>,
}

impl Streams {
    pub fn new(job: JobId, program: &Program) -> Self {
        Self {
            attempt: AttemptId { job, number: 1 },
            collector: Collector::default(),
            has_tasks: !program.is_missing,
            feeder: Feeder::default(),
            first_node: None,
            unfed: Some(
                0..if program.copies_input {
                    program.output_bytes()
                } else {
                    0
                },
            ),
        }
    }

    pub fn receive(
        &mut self,
        now: Instant,
        node: NodeId,
        message: StreamMessage,
        transcript: &mut Transcript,
    ) -> Result<(), String> {
        match message.body {
            _ if message.attempt.job != self.attempt.job => {}
            Body::Output(Sink::Client, segment) => {
                if let Some(delivery) = self.collector.receive(now, node, segment) {
                    delivery
                        .chunks
                        .iter()
                        .filter(|_| self.has_tasks)
                        .try_for_each(|chunk| transcript.add_chunk(self.attempt, chunk))?;
                    self.collector.written(now, node, delivery.end);
                }
            }
            Body::InputReceipt {
                written,
                received,
                closed,
            } => self.feeder.handle_receipt(written, received, closed),
            _ => {}
        }
        Ok(())
    }

    pub fn poll_message(&mut self, now: Instant) -> Option<(NodeId, StreamMessage)> {
        let receipt = self.collector.poll_receipt();
        let receipt = receipt.map(|(node, receipt)| (node, Body::Receipt(Sink::Client, receipt)));
        let (node, body) = receipt.or_else(|| Some((self.first_node?, self.poll_input(now)?)))?;
        Some((
            node,
            StreamMessage {
                attempt: self.attempt,
                body,
            },
        ))
    }

    fn poll_input(&mut self, now: Instant) -> Option<Body> {
        while let Some(unfed) = self.unfed.take_if(|_| self.feeder.has_room()) {
            if unfed.is_empty() {
                self.feeder.end();
            } else {
                let end = unfed.end.min(unfed.start + INPUT_PIECE_BYTES);
                self.feeder.push(
                    TaskId {
                        attempt: self.attempt,
                        rank: 0,
                    }
                    .text(unfed.start..end),
                );
                self.unfed = Some(end..unfed.end);
            }
        }
        self.feeder.poll_message(now)
    }
}
