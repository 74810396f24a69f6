//! Models the physical network: how long a packet takes, and whether it arrives.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_overlay::net::Channel;

use crate::event_queue::{micros, random_duration};
use crate::{Node, Time};

const LATENCY: Duration = micros(100);
const JITTER: Duration = micros(50);
/// Each machine has 10 Gbit/s in each direction.
const BITS_PER_NANOSECOND: u64 = 10;
/// The headers of UDP, IP and QUIC.
const OVERHEAD_BYTES: u64 = 80;

/// Loss, duplication and delay that apply to the whole network. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NetworkConditions {
    /// The chance that a packet is lost. A stream's packet is then resent, but a datagram is not.
    pub loss: f64,
    /// The chance that a frame arrives twice.
    pub duplication: f64,
    /// The longest random delay that is added to a packet's latency.
    pub delay: Duration,
}

pub(crate) struct Fabric {
    pub conditions: NetworkConditions,
    /// Pairs of `(senders, receivers)` between which every packet is dropped, in that direction only.
    cuts: Vec<(BTreeSet<Node>, BTreeSet<Node>)>,
    nics: Vec<Nic>,
    rng: fastrand::Rng,
}

/// A machine's network interface. Each field is the time until which that queue is busy.
#[derive(Clone, Default)]
struct Nic {
    control_out: Time,
    bulk_out: Time,
    incoming: Time,
}

impl Fabric {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self {
            conditions: NetworkConditions::default(),
            cuts: Vec::new(),
            nics: Vec::new(),
            rng,
        }
    }

    pub fn add_machine(&mut self) {
        self.nics.push(Nic::default());
    }

    pub fn cut(&mut self, from: &[Node], to: &[Node]) {
        let set = |nodes: &[Node]| nodes.iter().copied().collect();
        self.cuts.push((set(from), set(to)));
    }

    pub fn heal(&mut self) {
        self.cuts.clear();
    }

    /// Books the bandwidth for `bytes` that are sent at `now`, and returns when they arrive. They queue
    /// behind earlier traffic, except that control frames and datagrams overtake bulk frames.
    pub fn arrival_time(
        &mut self,
        now: Time,
        from: Node,
        to: Node,
        channel: Channel,
        bytes: usize,
    ) -> Time {
        let send_time =
            Duration::from_nanos((bytes as u64 + OVERHEAD_BYTES) * 8 / BITS_PER_NANOSECOND);
        let sender = &mut self.nics[from];
        let (free_at, busy_until) = match channel {
            Channel::Bulk => (
                sender.bulk_out.max(sender.control_out),
                &mut sender.bulk_out,
            ),
            _ => (sender.control_out, &mut sender.control_out),
        };
        let start = free_at.max(now);
        *busy_until = start + send_time;
        // Book the receiver's bandwidth from `now`, and not from when the sender gets to these bytes
        // (`start`). Otherwise one sender's backlog would leave the receiver idle while other senders wait.
        let incoming = &mut self.nics[to].incoming;
        *incoming = (*incoming).max(now) + send_time;
        (*incoming).max(start + send_time) + self.latency()
    }

    pub fn latency(&mut self) -> Duration {
        LATENCY + random_duration(&mut self.rng, JITTER + self.conditions.delay)
    }

    /// Whether a packet that is due now gets through.
    pub fn delivers(&mut self, from: Node, to: Node) -> bool {
        let mut cuts = self.cuts.iter();
        let is_cut =
            cuts.any(|(senders, receivers)| senders.contains(&from) && receivers.contains(&to));
        from == to || (!is_cut && self.rng.f64() >= self.conditions.loss)
    }

    pub fn duplicates(&mut self) -> bool {
        self.rng.f64() < self.conditions.duplication
    }
}
