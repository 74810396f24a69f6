//! Large orders leave a few at a time. All at once they would overflow a link's queue, and their repeats
//! would do so for ever.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use banyan_sched::JobId;

/// A link queues four times as much.
const WINDOW_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Window {
    /// The bytes of each job's orders that were sent since the last beat, and not confirmed.
    in_flight: BTreeMap<JobId, usize>,
    bytes: usize,
    /// The jobs whose orders wait, in turn and by id.
    turns: VecDeque<JobId>,
    waiting: BTreeSet<JobId>,
}

impl Window {
    pub fn is_full(&self) -> bool {
        self.bytes >= WINDOW_BYTES
    }

    pub fn is_waiting(&self, job: JobId) -> bool {
        self.waiting.contains(&job)
    }

    pub fn wait(&mut self, job: JobId) {
        if self.waiting.insert(job) {
            self.turns.push_back(job);
        }
    }

    /// The next job whose order has waited, if there is room for it.
    pub fn next(&mut self) -> Option<JobId> {
        let has_room = !self.is_full();
        let job = self.turns.pop_front_if(|_| has_room)?;
        self.waiting.take(&job)
    }

    pub fn sent(&mut self, job: JobId, bytes: usize) {
        *self.in_flight.entry(job).or_default() += bytes;
        self.bytes += bytes;
    }

    pub fn confirm(&mut self, job: JobId) {
        self.bytes -= self.in_flight.remove(&job).unwrap_or(0);
    }

    /// Orders for a node that is silent must not fill the window for good.
    pub fn handle_beat(&mut self) {
        self.in_flight.clear();
        self.bytes = 0;
    }
}
