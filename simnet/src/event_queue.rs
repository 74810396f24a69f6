//! Virtual time, and the queue of events that drives the simulation.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{client, machine, network};

/// An instant: the time since the simulation began.
pub type Time = Duration;

/// The index of a simulated machine, unique across all instances. Machine 3 is named `n3`. It is not the
/// node id that an instance assigns.
pub type Node = usize;

/// The machine's host name, such as `n3`.
pub fn node_name(node: Node) -> String {
    format!("n{node}")
}

/// The hostlist of these machines, such as `n1,n3`.
pub(crate) fn hostlist_of(nodes: &[Node]) -> String {
    Vec::from_iter(nodes.iter().copied().map(node_name)).join(",")
}

/// Short for [`Duration::from_secs`].
pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Short for [`Duration::from_millis`].
pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Short for [`Duration::from_micros`].
pub const fn micros(microseconds: u64) -> Duration {
    Duration::from_micros(microseconds)
}

/// A uniformly random duration in `0..=max`, in whole microseconds.
pub(crate) fn random_duration(rng: &mut fastrand::Rng, max: Duration) -> Duration {
    micros(rng.u64(..=max.as_micros() as u64))
}

pub(crate) enum Event {
    Network(network::Event),
    Machine(Node, machine::Event),
    Client(client::CommandId, client::Event),
}

/// Pending events in order of time. Events with the same time happen in the order in which they were
/// scheduled, which keeps a run deterministic.
#[derive(Default)]
pub(crate) struct EventQueue {
    now: Time,
    sequence: u64,
    entries: BTreeMap<(Time, u64), Event>,
}

impl EventQueue {
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn schedule_network(&mut self, at: Time, event: network::Event) {
        self.schedule(at, Event::Network(event));
    }

    pub fn schedule_machine(&mut self, at: Time, node: Node, event: machine::Event) {
        self.schedule(at, Event::Machine(node, event));
    }

    pub fn schedule_client(&mut self, at: Time, id: client::CommandId, event: client::Event) {
        self.schedule(at, Event::Client(id, event));
    }

    /// A time in the past counts as now.
    fn schedule(&mut self, at: Time, event: Event) {
        self.sequence += 1;
        let key = (at.max(self.now), self.sequence);
        self.entries.insert(key, event);
    }

    /// Moves the clock to the next event and returns that event. If none is due by `limit`, moves the clock
    /// to `limit`.
    pub fn advance(&mut self, limit: Time) -> Option<Event> {
        let next = self.entries.first_entry();
        let due = next.filter(|entry| entry.key().0 <= limit);
        self.now = due.as_ref().map_or(limit, |entry| entry.key().0);
        due.map(|entry| entry.remove())
    }
}
