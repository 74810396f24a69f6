//! A run's output, input and files, on their way between its tasks and the other nodes.

use std::time::Instant;

use banyan_api::stream::{Body, Channel, Sink, StreamMessage};
use banyan_sched::{NodeId, Trouble};

use super::{OUTPUT_PATIENCE, Outputs, Phase, Run, abridge};
use crate::keeper::files::Files;
use crate::keeper::io::{Output, Written};
use crate::keeper::stdin::Stdin;
use crate::keeper::{post, post_to_keeper};
use crate::protocol::{Routed, ToAgent, ToRoot};

impl Run {
    pub fn handle_read(&mut self, now: Instant, task: u32, channel: Channel, bytes: bytes::Bytes) {
        self.streams.handle_read(now, task, channel, bytes);
    }

    /// Puts one of Banyan's own sentences in a task's standard error.
    pub(super) fn remark(&mut self, now: Instant, task: u32, clause: &str) {
        let line = format!(
            "banyan: {}: {clause}\n",
            self.order.name_of(&self.site.name)
        );
        self.handle_read(now, task, Channel::Stderr, line.into());
    }

    pub fn stdin(&mut self) -> &mut Stdin {
        &mut self.stdin
    }

    pub fn handle_files_written(&mut self, now: Instant, result: Written, out: &mut Outputs) {
        let Some(files) = &mut self.files else { return };
        match result {
            Ok(inherited) => files.handle_written(now, inherited),
            Err(cause) => {
                self.files = None;
                self.streams.abandon(Sink::File);
                self.end.trouble = Some((Trouble::Output, abridge(cause)));
                self.stop(now, out);
                return self.resend(now);
            }
        }
        if let Phase::Opening = self.phase {
            self.spawn(now, out);
        }
    }

    pub fn handle_stream(&mut self, now: Instant, from: NodeId, body: Body, out: &mut Outputs) {
        let attempt = self.order.attempt;
        match body {
            Body::Receipt(Sink::File, _) if self.order.directive.writer != Some(from) => {}
            Body::Receipt(sink, receipt) => {
                if self.streams.handle_receipt(sink, receipt) {
                    self.give_up_output_at = self
                        .give_up_output_at
                        .map(|at| at.max(now + OUTPUT_PATIENCE));
                }
            }
            Body::Output(Sink::File, segment) => {
                let is_closed = segment.is_closed;
                if let Some(files) = &mut self.files {
                    files.handle_segment(now, from, segment);
                }
                // The attempt may be forgotten before its next flush.
                if is_closed {
                    self.flush_files(out);
                }
            }
            Body::Input { offset, bytes, end } => match self.phase {
                Phase::Opening => {}
                Phase::Running(_) => {
                    out.extend(self.stdin.handle_input(attempt, offset, bytes, end))
                }
                _ => self.stdin.handle_broken(),
            },
            Body::Resize(..) if matches!(self.phase, Phase::Opening) => {}
            Body::Resize(count, window) => {
                out.extend(self.stdin.handle_resize(attempt, count, window))
            }
            Body::Output(..) | Body::InputReceipt { .. } | Body::Resized(_) => {}
        }
    }

    pub(super) fn handle_new_writer(&mut self, out: &mut Outputs) {
        self.streams.restart(Sink::File);
        if self.order.directive.writer == Some(self.site.node) {
            let (files, writes) = Files::open(&self.order, self.site.node);
            self.files = Some(files);
            out.push_back(Output::WriteFiles(self.order.attempt, writes));
        }
    }

    /// The next stream message, and its node unless it is for the root.
    fn poll_stream(&mut self, now: Instant) -> Option<(Option<NodeId>, Body)> {
        let client = self.order.directive.client;
        if let Some((node, receipt)) = self.files.as_mut().and_then(Files::poll_receipt) {
            return Some((Some(node), Body::Receipt(Sink::File, receipt)));
        }
        if let Some(receipt) = self.stdin.poll_receipt().filter(|_| client.is_some()) {
            return Some((client, receipt));
        }
        let (sink, segment) = self.streams.poll_segment(now)?;
        let to = match sink {
            Sink::Client => client,
            Sink::File => self.order.directive.writer,
            Sink::Store => None,
        };
        Some((to, Body::Output(sink, segment)))
    }

    fn flush_files(&mut self, out: &mut Outputs) {
        let writes = (self.files.as_mut()).and_then(|files| files.poll_writes(&self.order));
        out.extend(writes.map(|writes| Output::WriteFiles(self.order.attempt, writes)));
    }

    pub(super) fn flush_streams(&mut self, now: Instant, out: &mut Outputs) {
        let attempt = self.order.attempt;
        while let Some((to, body)) = self.poll_stream(now) {
            let (bulk, is_for_keeper) = match &body {
                Body::Output(sink, segment) => (!segment.is_closed, *sink == Sink::File),
                body => (false, matches!(body, Body::Receipt(..))),
            };
            if is_for_keeper && to == Some(self.site.node) {
                self.handle_stream(now, self.site.node, body, out);
                continue;
            }
            let message = StreamMessage { attempt, body };
            out.push_back(match to {
                Some(node) if is_for_keeper => post_to_keeper(node, bulk, message),
                Some(_) => post(to, bulk, &Routed::Agent(ToAgent::Stream(message))),
                None => post(to, bulk, &Routed::Root(ToRoot::Stream(message))),
            });
        }
        self.flush_files(out);
        match self.streams.poll_pause(now) {
            Some(true) => out.push_back(Output::PauseReading(attempt)),
            Some(false) => out.push_back(Output::ResumeReading(attempt)),
            None => {}
        }
    }
}
