//! One attempt's output on this node, from its tasks' pipes to its sinks: the client, the writer of the
//! output files, or the store.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_api::stream::{Chunk, OutputChannel, Receipt, Sink, StreamSegment};
use banyan_protocol::task_exit::TaskExit;
use banyan_sched::{AttemptId, JobKind, JobSpec, Role};
use bytes::Bytes;

use crate::io::Output;
use crate::line_buffers::LineBuffers;
use crate::observers::Observers;
use crate::output_files::pattern_for;
use crate::send_buffer::SendBuffer;

pub struct OutputStreams {
    /// The sinks of standard output and standard error.
    sinks: [Sink; 2],
    /// For standard output and standard error: if set, only this rank's output is kept.
    rank_filter: [Option<u32>; 2],
    /// False for a terminal, where each echoed key must show at once, and for a relay.
    is_line_buffered: bool,
    lines: LineBuffers,
    /// A sink that is gone has no buffer, and its output is dropped.
    send_buffers: BTreeMap<Sink, SendBuffer>,
    pub observers: Observers,
    paused: bool,
    /// The pipes are empty, and the writer of the files has yet to be told that no more output follows.
    should_send_close: bool,
}

impl OutputStreams {
    pub fn new(spec: &JobSpec) -> Self {
        let sinks = [OutputChannel::Stdout, OutputChannel::Stderr].map(|channel| match spec.kind {
            _ if pattern_for(&spec.process, channel).is_some() => Sink::File,
            JobKind::Background { .. } => Sink::Store,
            JobKind::Foreground | JobKind::Exec => Sink::Client,
        });
        // A client may ask for the tasks' exits, even if all output goes to files.
        let client = (spec.kind == JobKind::Foreground).then_some(Sink::Client);
        let all_sinks = sinks.into_iter().chain(client);
        Self {
            sinks,
            rank_filter: [spec.process.output_rank, spec.process.error_rank],
            is_line_buffered: spec.process.terminal.is_none()
                && !matches!(spec.process.role, Role::Relay(_)),
            lines: LineBuffers::default(),
            send_buffers: all_sinks
                .map(|sink| (sink, SendBuffer::default()))
                .collect(),
            observers: Observers::default(),
            paused: false,
            should_send_close: false,
        }
    }

    pub fn is_written(&self) -> bool {
        self.send_buffers.values().all(SendBuffer::is_empty) && self.observers.have_all_output()
    }

    /// Whether the job's client or its files have yet to take some output.
    pub fn awaits_reader(&self) -> bool {
        let mut buffers = self.send_buffers.iter();
        buffers.any(|(&sink, buffer)| sink != Sink::Store && !buffer.is_empty())
    }

    /// Whether standard error goes to the job's client.
    pub fn is_stderr_for_client(&self) -> bool {
        self.sinks[OutputChannel::Stderr as usize] == Sink::Client
    }

    /// Adds a whole line to the standard error of `task`, ahead of the task's own unfinished line.
    pub fn insert_line(&mut self, task: u32, line: String) {
        self.queue([Chunk {
            task,
            channel: OutputChannel::Stderr,
            bytes: line.into(),
        }]);
    }

    /// Tells the job's client of a task's exit, unless the client is gone.
    pub fn report_exit(&mut self, exit: &TaskExit) {
        if let Some(buffer) = self.send_buffers.get_mut(&Sink::Client) {
            buffer.push(exit.to_chunk());
        }
    }

    pub fn handle_task_output(
        &mut self,
        now: Instant,
        task: u32,
        channel: OutputChannel,
        bytes: Bytes,
    ) {
        if self.rank_filter[channel as usize].is_some_and(|rank| rank != task) {
            return;
        }
        let chunk = match self.is_line_buffered {
            true => self.lines.push(now, task, channel, bytes),
            false => Some(Chunk {
                task,
                channel,
                bytes,
            }),
        };
        self.queue(chunk);
    }

    /// Flushes the unfinished lines. Called once the pipes have been read to their end.
    pub fn finish(&mut self, now: Instant) {
        let chunks = self.lines.flush(None);
        self.queue(chunks);
        self.observers.finish(now);
        self.should_send_close = true;
    }

    /// Returns whether the receipt shows that the sink has written more.
    pub fn handle_receipt(&mut self, sink: Sink, receipt: Receipt) -> bool {
        self.send_buffers
            .get_mut(&sink)
            .is_some_and(|buffer| buffer.handle_receipt(receipt))
    }

    /// Starts the stream anew for a receiver that takes over. The new receiver gets all output not known to
    /// be written.
    pub fn restart(&mut self, sink: Sink) {
        if let Some(buffer) = self.send_buffers.get_mut(&sink) {
            buffer.restart();
        }
    }

    pub fn abandon(&mut self, sink: Sink) {
        self.send_buffers.remove(&sink);
    }

    pub fn abandon_all(&mut self) {
        self.send_buffers.clear();
    }

    pub fn resend(&mut self) {
        self.send_buffers.values_mut().for_each(SendBuffer::resend);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.observers.handle_timeout(now);
        if !self.paused {
            let chunks = self.lines.flush(Some(now));
            self.queue(chunks);
        }
    }

    pub fn poll_segment(&mut self, now: Instant) -> Option<(Sink, StreamSegment)> {
        let file = self.send_buffers.get(&Sink::File);
        if file.is_some_and(SendBuffer::is_confirmed) && std::mem::take(&mut self.should_send_close)
        {
            let close = StreamSegment {
                is_closed: true,
                ..StreamSegment::default()
            };
            return Some((Sink::File, close));
        }
        self.send_buffers.iter_mut().find_map(|(&sink, buffer)| {
            let (segment, base) = (buffer.poll_segment(now)?, buffer.base);
            let base = (sink == Sink::File).then_some(base);
            Some((sink, StreamSegment { base, ..segment }))
        })
    }

    /// Returns `PauseReading` if a send buffer has just become full, and `ResumeReading` if none is full any
    /// more.
    pub fn poll_pause(&mut self, now: Instant, attempt: AttemptId) -> Option<Output> {
        let is_full = self.send_buffers.values().any(SendBuffer::is_full);
        if std::mem::replace(&mut self.paused, is_full) == is_full {
            return None;
        }
        self.lines.postpone(now);
        Some(match is_full {
            true => Output::PauseReading(attempt),
            false => Output::ResumeReading(attempt),
        })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let lines = self.lines.poll_timeout().filter(|_| !self.paused);
        self.send_buffers
            .values()
            .filter_map(SendBuffer::poll_timeout)
            .chain(lines)
            .chain(self.observers.poll_timeout())
            .min()
    }

    fn queue(&mut self, chunks: impl IntoIterator<Item = Chunk>) {
        for chunk in chunks {
            self.observers.push(&chunk);
            let sink = self.sinks[chunk.channel as usize];
            if let Some(buffer) = self.send_buffers.get_mut(&sink) {
                buffer.push(chunk);
            }
        }
    }
}
