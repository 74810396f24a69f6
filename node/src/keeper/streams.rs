//! One attempt's output on this node, from its tasks' pipes to its sinks.

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_api::stream::{Channel, Chunk, Receipt, Segment, Sink};
use banyan_sched::{JobKind, JobSpec, Role};
use bytes::Bytes;

use super::files::pattern_for;
use super::lines::Lines;
use super::outbox::Outbox;

pub struct Streams {
    stdout: Sink,
    stderr: Sink,
    /// For standard output and error, the only rank that is heard.
    only: [Option<u32>; 2],
    /// Not on a terminal, where each echoed key must show at once.
    holds_lines: bool,
    lines: Lines,
    /// A sink that is gone has no outbox, and its output is dropped.
    outboxes: BTreeMap<Sink, Outbox>,
    paused: bool,
    /// The pipes are dry, and the writer of the files has yet to hear that it got everything.
    owes_close: bool,
}

impl Streams {
    pub fn new(spec: &JobSpec) -> Self {
        let [stdout, stderr] = [Channel::Stdout, Channel::Stderr].map(|channel| match spec.kind {
            _ if pattern_for(&spec.process, channel).is_some() => Sink::File,
            JobKind::Background { .. } => Sink::Store,
            JobKind::Foreground | JobKind::Exec => Sink::Client,
        });
        let outboxes = [stdout, stderr]
            .map(|sink| (sink, Outbox::default()))
            .into();
        Self {
            stdout,
            stderr,
            only: [spec.process.output_rank, spec.process.error_rank],
            holds_lines: spec.process.terminal.is_none()
                && !matches!(spec.process.role, Role::Relay(_)),
            lines: Lines::default(),
            outboxes,
            paused: false,
            owes_close: false,
        }
    }

    pub fn is_written(&self) -> bool {
        self.outboxes.values().all(Outbox::is_empty)
    }

    pub fn handle_read(&mut self, now: Instant, task: u32, channel: Channel, bytes: Bytes) {
        if self.only[channel as usize].is_some_and(|only| only != task) {
            return;
        }
        let chunk = match self.holds_lines {
            true => self.lines.push(now, task, channel, bytes),
            false => Some(Chunk {
                task,
                channel,
                bytes,
            }),
        };
        self.queue(chunk);
    }

    /// The pipes are dry.
    pub fn finish(&mut self) {
        let chunks = self.lines.release(None);
        self.queue(chunks);
        self.owes_close = true;
    }

    /// Says whether the sink has written more.
    pub fn handle_receipt(&mut self, sink: Sink, receipt: Receipt) -> bool {
        self.outboxes
            .get_mut(&sink)
            .is_some_and(|outbox| outbox.handle_receipt(receipt))
    }

    /// Another receiver takes over, and gets all that is not known to be written.
    pub fn restart(&mut self, sink: Sink) {
        if let Some(outbox) = self.outboxes.get_mut(&sink) {
            outbox.restart();
        }
    }

    pub fn abandon(&mut self, sink: Sink) {
        self.outboxes.remove(&sink);
    }

    pub fn abandon_all(&mut self) {
        self.outboxes.clear();
    }

    pub fn resend(&mut self) {
        self.outboxes.values_mut().for_each(Outbox::resend);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if !self.paused {
            let chunks = self.lines.release(Some(now));
            self.queue(chunks);
        }
    }

    pub fn poll_segment(&mut self, now: Instant) -> Option<(Sink, Segment)> {
        let file = self.outboxes.get(&Sink::File);
        if file.is_some_and(Outbox::is_confirmed) && std::mem::take(&mut self.owes_close) {
            let close = Segment {
                is_closed: true,
                ..Segment::default()
            };
            return Some((Sink::File, close));
        }
        self.outboxes.iter_mut().find_map(|(&sink, outbox)| {
            let (segment, base) = (outbox.poll_segment(now)?, outbox.base());
            let base = (sink == Sink::File).then_some(base);
            Some((sink, Segment { base, ..segment }))
        })
    }

    /// Whether reading must now pause, or may resume, if that has changed.
    pub fn poll_pause(&mut self, now: Instant) -> Option<bool> {
        let is_full = self.outboxes.values().any(Outbox::is_full);
        if std::mem::replace(&mut self.paused, is_full) == is_full {
            return None;
        }
        self.lines.postpone(now);
        Some(is_full)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let lines = self.lines.poll_timeout().filter(|_| !self.paused);
        self.outboxes
            .values()
            .filter_map(Outbox::poll_timeout)
            .chain(lines)
            .min()
    }

    fn queue(&mut self, chunks: impl IntoIterator<Item = Chunk>) {
        for chunk in chunks {
            let sink = if chunk.channel == Channel::Stdout {
                self.stdout
            } else {
                self.stderr
            };
            if let Some(outbox) = self.outboxes.get_mut(&sink) {
                outbox.push(chunk);
            }
        }
    }
}
