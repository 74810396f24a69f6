//! What becomes of a packet: how long it takes, and whether it arrives.

use std::collections::BTreeSet;
use std::time::Duration;

use banyan_overlay::net::Lane;

use crate::agenda::{micros, up_to};
use crate::{Node, Time};

const LATENCY: Duration = micros(100);
const JITTER: Duration = micros(50);
/// Each machine has 10 Gbit/s in each direction.
const BITS_PER_NANOSECOND: u64 = 10;
/// The headers of UDP, IP and QUIC.
const OVERHEAD_BYTES: u64 = 80;

/// How badly the whole network behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weather {
    /// The chance that a packet is lost. A stream sends it again, and a datagram is gone.
    pub loss: f64,
    /// The chance that a frame arrives twice.
    pub duplication: f64,
    /// The most that a packet is held up.
    pub delay: Duration,
}

pub(crate) struct Wires {
    pub weather: Weather,
    /// Nothing gets from the first of each pair to the second.
    cuts: Vec<(BTreeSet<Node>, BTreeSet<Node>)>,
    ports: Vec<Port>,
    rng: fastrand::Rng,
}

/// Until when a machine's link is busy.
#[derive(Clone, Default)]
struct Port {
    control_out: Time,
    bulk_out: Time,
    incoming: Time,
}

impl Wires {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self {
            weather: Weather::default(),
            cuts: Vec::new(),
            ports: Vec::new(),
            rng,
        }
    }

    pub fn add_machine(&mut self) {
        self.ports.push(Port::default());
    }

    pub fn cut(&mut self, from: BTreeSet<Node>, to: BTreeSet<Node>) {
        self.cuts.push((from, to));
    }

    pub fn heal(&mut self) {
        self.cuts.clear();
    }

    /// When `bytes` that are sent at `now` reach the other machine, behind what was sent before.
    pub fn arrival(
        &mut self,
        now: Time,
        (from, to): (Node, Node),
        lane: Lane,
        bytes: usize,
    ) -> Time {
        let length =
            Duration::from_nanos((bytes as u64 + OVERHEAD_BYTES) * 8 / BITS_PER_NANOSECOND);
        let sender = &mut self.ports[from];
        let start = if lane == Lane::Bulk {
            sender.bulk_out.max(sender.control_out).max(now)
        } else {
            sender.control_out.max(now)
        };
        *(if lane == Lane::Bulk {
            &mut sender.bulk_out
        } else {
            &mut sender.control_out
        }) = start + length;
        // The receiver's link is booked from `now`, or one sender's backlog would idle it for all.
        let incoming = &mut self.ports[to].incoming;
        *incoming = (*incoming).max(now) + length;
        (*incoming).max(start + length) + self.latency()
    }

    pub fn latency(&mut self) -> Duration {
        LATENCY + up_to(&mut self.rng, JITTER + self.weather.delay)
    }

    /// Whether a packet that is due now gets through.
    pub fn carries(&mut self, from: Node, to: Node) -> bool {
        let is_cut = self
            .cuts
            .iter()
            .any(|(these, those)| these.contains(&from) && those.contains(&to));
        from == to || (!is_cut && self.rng.f64() >= self.weather.loss)
    }

    pub fn duplicates(&mut self) -> bool {
        self.rng.f64() < self.weather.duplication
    }
}
