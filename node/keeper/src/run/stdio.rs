//! Routes a run's output, input and file writes between its tasks and the other nodes.

use std::time::Instant;

use banyan_api::stream::{OutputChannel, Sink, StreamBody, StreamMessage};
use banyan_base::NodeId;
use banyan_overlay::Destination;
use banyan_protocol::{Routed, RoutedToKeeper, ToAgent, ToLeader};
use banyan_sched::EndCause;

use super::{OUTPUT_TIMEOUT, Outputs, Run, RunPhase, truncate_middle};
use crate::io::{Output, WriteResult};
use crate::output_files::OutputFiles;
use crate::{send_to, send_to_keepers};

impl Run {
    /// Adds a message from Banyan itself to a task's standard error.
    pub(super) fn print_to_stderr(&mut self, now: Instant, task: u32, message: &str) {
        let node = self.request.origin_node_name(&self.context.name);
        let line = format!("banyan: {node}: {message}\n");
        self.streams
            .handle_task_output(now, task, OutputChannel::Stderr, line.into());
    }

    pub fn handle_files_written(&mut self, now: Instant, result: WriteResult, out: &mut Outputs) {
        let Some(files) = &mut self.files else { return };
        match result {
            Ok(inherited) => files.handle_written(now, inherited),
            Err(cause) => {
                self.files = None;
                self.streams.abandon(Sink::File);
                self.record_end_cause(EndCause::Output, truncate_middle(cause));
                self.stop(now, out);
                return self.resend(now);
            }
        }
        if let RunPhase::OpeningFiles = self.phase {
            self.spawn(now, out);
        }
    }

    pub fn handle_stream(
        &mut self,
        now: Instant,
        from: NodeId,
        body: StreamBody,
        out: &mut Outputs,
    ) {
        let attempt = self.request.attempt;
        match body {
            StreamBody::Receipt(Sink::File, _)
                if self.request.desired_state.writer != Some(from) => {}
            StreamBody::Receipt(Sink::Observer { call, serial }, receipt) => {
                self.streams.observers.handle_receipt(call, serial, receipt)
            }
            StreamBody::Receipt(sink, receipt) => {
                if self.streams.handle_receipt(sink, receipt)
                    && let Some(at) = &mut self.give_up_output_at
                {
                    *at = (*at).max(now + OUTPUT_TIMEOUT);
                }
            }
            StreamBody::Output(Sink::File, segment) => {
                let is_closed = segment.is_closed;
                if let Some(files) = &mut self.files {
                    files.handle_segment(now, from, segment);
                }
                // Flush now, as the attempt may be forgotten before its next flush.
                if is_closed {
                    self.flush_files(out);
                }
            }
            StreamBody::Input { offset, bytes, end } => match self.phase {
                RunPhase::OpeningFiles => {}
                RunPhase::Running(_) => self.stdin.handle_input(attempt, offset, bytes, end, out),
                _ => self.stdin.handle_broken(),
            },
            StreamBody::Resize(..) if matches!(self.phase, RunPhase::OpeningFiles) => {}
            StreamBody::Resize(count, window) => {
                let is_new = self.stdin.accept_resize(count);
                out.extend(is_new.then_some(Output::ResizeTerminal(attempt, window)));
            }
            StreamBody::Output(..) | StreamBody::InputReceipt { .. } | StreamBody::Resized(_) => {}
        }
    }

    /// Restarts the file output for a new writer, and opens the files if that writer is this node.
    pub(super) fn handle_new_writer(&mut self, out: &mut Outputs) {
        self.streams.restart(Sink::File);
        if self.request.desired_state.writer == Some(self.context.node) {
            let job = self.request.identity(&self.context);
            let (files, writes) = OutputFiles::open(&self.request, job, self.context.node);
            self.files = Some(files);
            out.push_back(Output::WriteFiles(self.request.attempt, writes));
        }
    }

    /// The next stream message and the node to send it to. The node is `None` if the message is for the
    /// leader.
    fn poll_stream(&mut self, now: Instant) -> Option<(Option<NodeId>, StreamBody)> {
        let client = self.request.desired_state.client;
        if let Some((node, receipt)) = self.files.as_mut().and_then(OutputFiles::poll_receipt) {
            return Some((Some(node), StreamBody::Receipt(Sink::File, receipt)));
        }
        if let Some(receipt) = self.stdin.poll_receipt().filter(|_| client.is_some()) {
            return Some((client, receipt));
        }
        let Some((sink, segment)) = self.streams.poll_segment(now) else {
            let (node, sink, segment) = self.streams.observers.poll_segment(now)?;
            return Some((Some(node), StreamBody::Output(sink, segment)));
        };
        let to = match sink {
            Sink::Client => client,
            Sink::File => self.request.desired_state.writer,
            Sink::Store | Sink::Observer { .. } => None,
        };
        Some((to, StreamBody::Output(sink, segment)))
    }

    fn flush_files(&mut self, out: &mut Outputs) {
        let writes = (self.files.as_mut()).and_then(|files| files.poll_writes(&self.request));
        out.extend(writes.map(|writes| Output::WriteFiles(self.request.attempt, writes)));
    }

    pub(super) fn flush_streams(&mut self, now: Instant, out: &mut Outputs) {
        let attempt = self.request.attempt;
        while let Some((to, body)) = self.poll_stream(now) {
            let (bulk, is_for_keeper) = match &body {
                StreamBody::Output(sink, segment) => (!segment.is_closed, *sink == Sink::File),
                body => (false, matches!(body, StreamBody::Receipt(..))),
            };
            if is_for_keeper && to == Some(self.context.node) {
                self.handle_stream(now, self.context.node, body, out);
                continue;
            }
            let message = StreamMessage { attempt, body };
            out.push_back(match to {
                Some(node) if is_for_keeper => {
                    send_to_keepers(node.into(), bulk, &RoutedToKeeper::Stream(message))
                }
                Some(node) => {
                    let message = Routed::Agent(ToAgent::Stream(message));
                    send_to(Destination::Nodes(node.into()), bulk, &message)
                }
                None => {
                    let message = Routed::Root(ToLeader::Stream(message));
                    send_to(Destination::Root, bulk, &message)
                }
            });
        }
        self.flush_files(out);
        out.extend(self.streams.poll_pause(now, attempt));
    }
}
