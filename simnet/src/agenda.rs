//! Virtual time, and all that is due to happen in it.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::{client, machine, network};

/// An instant: the time since the simulation began.
pub type Time = Duration;

/// A machine, by its number. Node 3 is named `n3`.
pub type Node = usize;

/// The name by which the instance knows a machine.
pub fn name_of(node: Node) -> String {
    format!("n{node}")
}

/// That many seconds.
pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// That many milliseconds.
pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// That many microseconds.
pub const fn micros(microseconds: u64) -> Duration {
    Duration::from_micros(microseconds)
}

/// A time from zero to `most`, to the microsecond.
pub(crate) fn up_to(rng: &mut fastrand::Rng, most: Duration) -> Duration {
    micros(rng.u64(..=most.as_micros() as u64))
}

pub(crate) enum Event {
    Network(network::Event),
    Machine(Node, machine::Event),
    Client(client::Id, client::Event),
}

/// Events happen in order of time, and at the same time in the order they were planned.
#[derive(Default)]
pub(crate) struct Agenda {
    now: Time,
    planned: u64,
    entries: BinaryHeap<Entry>,
}

struct Entry {
    /// The time in nanoseconds, and then the order of planning.
    key: (u64, u64),
    event: Event,
}

impl Agenda {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn plan(&mut self, at: Time, event: Event) {
        self.planned += 1;
        let key = (at.max(self.now).as_nanos() as u64, self.planned);
        self.entries.push(Entry { key, event });
    }

    /// Moves on to the next event, or to `limit` if there is none by then.
    pub fn advance(&mut self, limit: Time) -> Option<Event> {
        let next = self
            .entries
            .peek()
            .map(|entry| Time::from_nanos(entry.key.0));
        let due = next.filter(|&at| at <= limit);
        self.now = due.unwrap_or(limit);
        due.and_then(|_| self.entries.pop())
            .map(|entry| entry.event)
    }
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        other.key.cmp(&self.key)
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Entry {}
