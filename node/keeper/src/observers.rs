//! The copies of one attempt's output that go to `banyan attach`.
//!
//! An observer must not disturb the job. So its buffer never makes the keeper stop reading: output that does
//! not fit is left out. Only the report of the run's end waits for observers, and briefly.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use banyan_api::message::CallId;
use banyan_api::stream::{Chunk, OutputChannel, Receipt, Sink, StreamSegment};
use banyan_base::NodeId;

use crate::send_buffer::SendBuffer;

/// How much of the latest output is kept for a new observer.
const RECENT_BYTES: usize = 64 << 10;
const RECENT_CHUNKS: usize = 128;
/// Further observers wait until one has gone.
const MAX_OBSERVERS: usize = 8;
/// An observer is dropped if the leader has not renewed it for this long. That outlasts a failover.
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How long the end of a run waits for its observers to take the last output.
const END_TIMEOUT: Duration = Duration::from_secs(1);

struct Observer {
    /// The node of the client's agent.
    node: NodeId,
    serial: u32,
    expires_at: Instant,
    buffer: SendBuffer,
    /// How many bytes have been left out since the last chunk in `buffer`.
    skipped: u64,
}

#[derive(Default)]
pub struct Observers {
    recent: VecDeque<Chunk>,
    recent_bytes: usize,
    by_call: BTreeMap<CallId, Observer>,
    last_serial: u32,
    /// Set once the tasks have no more output: when to drop all observers.
    give_up_at: Option<Instant>,
}

impl Observer {
    /// Says how much output was left out, once there is room again.
    fn report_gap(&mut self, task: u32) {
        if self.skipped > 0 && !self.buffer.is_full() {
            let skipped = std::mem::take(&mut self.skipped);
            let line = format!("banyan: {skipped} bytes came too fast, and are left out here\n");
            self.buffer.push(Chunk {
                task,
                channel: OutputChannel::Stderr,
                bytes: line.into(),
            });
        }
    }
}

impl Observers {
    /// Renews an observer, or adds it and gives it the latest output.
    pub fn renew(&mut self, now: Instant, call: CallId, node: NodeId) {
        let expires_at = self.give_up_at.unwrap_or(now + LEASE_DURATION);
        if let Some(observer) = self.by_call.get_mut(&call) {
            (observer.node, observer.expires_at) = (node, expires_at);
        } else if self.by_call.len() < MAX_OBSERVERS && now < expires_at {
            let mut buffer = SendBuffer::default();
            self.recent
                .iter()
                .for_each(|chunk| buffer.push(chunk.clone()));
            self.last_serial += 1;
            let observer = Observer {
                node,
                serial: self.last_serial,
                expires_at,
                buffer,
                skipped: 0,
            };
            self.by_call.insert(call, observer);
        }
    }

    pub fn push(&mut self, chunk: &Chunk) {
        for observer in self.by_call.values_mut() {
            match observer.buffer.is_full() {
                true => observer.skipped += chunk.bytes.len() as u64,
                false => observer.buffer.push(chunk.clone()),
            }
        }
        self.recent_bytes += chunk.bytes.len();
        self.recent.push_back(chunk.clone());
        while (self.recent_bytes > RECENT_BYTES || self.recent.len() > RECENT_CHUNKS)
            && let Some(oldest) = self.recent.pop_front()
        {
            self.recent_bytes -= oldest.bytes.len();
        }
    }

    pub fn handle_receipt(&mut self, call: CallId, serial: u32, receipt: Receipt) {
        let observer = self.by_call.get_mut(&call);
        if let Some(observer) = observer.filter(|observer| observer.serial == serial) {
            observer.buffer.handle_receipt(receipt);
            observer.report_gap(self.recent.back().map_or(0, |chunk| chunk.task));
        }
    }

    /// Notes that the tasks have no more output.
    pub fn finish(&mut self, now: Instant) {
        let at = *self.give_up_at.insert(now + END_TIMEOUT);
        (self.by_call.values_mut()).for_each(|observer| observer.expires_at = at);
    }

    pub fn have_all_output(&self) -> bool {
        self.by_call
            .values()
            .all(|observer| observer.buffer.is_empty())
    }

    /// The next segment, with its sink and the node to send it to.
    pub fn poll_segment(&mut self, now: Instant) -> Option<(NodeId, Sink, StreamSegment)> {
        self.by_call.iter_mut().find_map(|(&call, observer)| {
            let sink = Sink::Observer {
                call,
                serial: observer.serial,
            };
            Some((observer.node, sink, observer.buffer.poll_segment(now)?))
        })
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.by_call.retain(|_, observer| now < observer.expires_at);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadlines =
            |observer: &Observer| [Some(observer.expires_at), observer.buffer.poll_timeout()];
        self.by_call.values().flat_map(deadlines).flatten().min()
    }
}
