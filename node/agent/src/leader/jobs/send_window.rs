//! Sends large run requests a few at a time. Sent all at once, they would overflow a connection's send queue,
//! and so would every round of repeats.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use banyan_sched::JobId;

/// A quarter of a connection's send queue.
const WINDOW_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct SendWindow {
    /// For each job, the bytes of the requests that were sent since the last tick and are not confirmed.
    in_flight: BTreeMap<JobId, usize>,
    bytes: usize,
    /// The jobs whose requests wait, in order. `waiting` has the same jobs, for look-up.
    queue: VecDeque<JobId>,
    waiting: BTreeSet<JobId>,
}

impl SendWindow {
    pub fn is_full(&self) -> bool {
        self.bytes >= WINDOW_BYTES
    }

    pub fn is_waiting(&self, job: JobId) -> bool {
        self.waiting.contains(&job)
    }

    pub fn enqueue(&mut self, job: JobId) {
        if self.waiting.insert(job) {
            self.queue.push_back(job);
        }
    }

    /// The next job whose request is waiting, if the window has room.
    pub fn dequeue(&mut self) -> Option<JobId> {
        let has_room = !self.is_full();
        let job = self.queue.pop_front_if(|_| has_room)?;
        self.waiting.take(&job)
    }

    pub fn record_sent(&mut self, job: JobId, bytes: usize) {
        *self.in_flight.entry(job).or_default() += bytes;
        self.bytes += bytes;
    }

    pub fn confirm(&mut self, job: JobId) {
        self.bytes -= self.in_flight.remove(&job).unwrap_or(0);
    }

    /// Empties the window, so that requests to a silent node cannot fill it for good.
    pub fn handle_tick(&mut self) {
        self.in_flight.clear();
        self.bytes = 0;
    }
}
