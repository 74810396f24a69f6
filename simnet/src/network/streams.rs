//! Models frames on an open connection: a control stream and a bulk stream, which keep their order and
//! resend lost packets, and datagrams, which do neither.

use std::collections::VecDeque;

use banyan_overlay::net::{self, Channel, MAX_QUEUED_BYTES};
use bytes::Bytes;

use super::{Arrival, Connection, EndId, EndState, Event, Network, backoff};
use crate::Time;
use crate::event_queue::{EventQueue, secs};

/// An end closes the connection once its packets have gone unanswered for this long.
const IDLE_TIMEOUT: Time = secs(60);

/// The frames in flight on one stream, each with its arrival time. Only the first has an event scheduled.
#[derive(Default)]
pub(super) struct Stream {
    frames: VecDeque<(Time, Bytes)>,
    bytes: usize,
    tries: u8,
}

impl Stream {
    /// When the last frame should arrive.
    pub fn last_due(&self) -> Option<Time> {
        self.frames.back().map(|(due, _)| *due)
    }
}

impl Connection {
    fn stream(&mut self, side: usize, channel: Channel) -> &mut Stream {
        match channel {
            Channel::Bulk => &mut self.ends[side].bulk,
            _ => &mut self.ends[side].control,
        }
    }
}

impl Network {
    pub(super) fn send(
        &mut self,
        events: &mut EventQueue,
        now: Time,
        sender: EndId,
        channel: Channel,
        frame: Bytes,
    ) {
        let EndId { serial, side } = sender;
        let Some(connection) = self.connections.get_mut(&serial) else {
            return;
        };
        let is_dropped = self.drop_filter.is_some_and(|filter| filter(&frame));
        if connection.ends[side].state != EndState::Open || is_dropped {
            return;
        }
        let (from, to) = (connection.ends[side].node, connection.ends[1 - side].node);
        self.traffic[from].messages += 1;
        self.traffic[from].bytes += frame.len() as u64;
        for _ in 0..=u8::from(self.fabric.duplicates()) {
            let stream = connection.stream(side, channel);
            if channel != Channel::Datagram && stream.bytes + frame.len() > MAX_QUEUED_BYTES {
                if channel == Channel::Control {
                    self.send_close(events, now, sender.opposite());
                    self.fail(sender, "the peer does not read");
                }
                return;
            }
            let due = self
                .fabric
                .arrival_time(now, from, to, channel, frame.len());
            if channel == Channel::Datagram {
                events.schedule_network(due, Event::Datagram(sender, frame.clone()));
                continue;
            }
            if stream.frames.is_empty() {
                events.schedule_network(due, Event::Stream(sender, channel));
            }
            stream.bytes += frame.len();
            stream.frames.push_back((due, frame.clone()));
        }
    }

    pub(super) fn handle_datagram(&mut self, events: &mut EventQueue, sender: EndId, frame: Bytes) {
        if self.gets_through(events, sender) {
            self.deliver(sender.opposite(), frame);
        }
    }

    pub(super) fn handle_stream(
        &mut self,
        events: &mut EventQueue,
        sender: EndId,
        channel: Channel,
    ) {
        let now = events.now();
        let gets_through = self.gets_through(events, sender);
        while let Some(connection) = self.connections.get_mut(&sender.serial) {
            let is_abandoned = connection.ends[sender.side].state == EndState::Closed;
            let stream = connection.stream(sender.side, channel);
            let again = Event::Stream(sender, channel);
            if !gets_through {
                if !is_abandoned {
                    events.schedule_network(now + backoff(stream.tries), again);
                    stream.tries = stream.tries.saturating_add(1);
                }
                return;
            }
            stream.tries = 0;
            let Some((_, frame)) = stream.frames.pop_front_if(|(due, _)| *due <= now) else {
                if let Some(&(due, _)) = stream.frames.front() {
                    events.schedule_network(due, again);
                }
                return;
            };
            stream.bytes -= frame.len();
            self.deliver(sender.opposite(), frame);
        }
    }

    /// Whether a packet from `sender` reaches an open end. An agent that has restarted with the same peer id
    /// no longer knows its old connections, so it answers their packets with a reset.
    fn gets_through(&mut self, events: &mut EventQueue, sender: EndId) -> bool {
        let (now, EndId { serial, side }) = (events.now(), sender);
        let Some(connection) = self.connections.get_mut(&serial) else {
            return false;
        };
        let (from, to) = (&connection.ends[side], &connection.ends[1 - side]);
        let is_listening = self.sockets[to.node].as_ref().is_some_and(|socket| {
            socket.address == to.address && to.owner.is_some_and(|(peer, _)| peer == socket.peer)
        });
        let answer = (is_listening && self.fabric.delivers(from.node, to.node)).then_some(to.state);
        let unanswered_since = &mut connection.ends[side].unanswered_since;
        match answer {
            Some(EndState::Open) => *unanswered_since = None,
            Some(EndState::Closed) => self.send_close(events, now, sender),
            _ if now > *unanswered_since.get_or_insert(now) + IDLE_TIMEOUT => {
                self.fail(sender, "timed out")
            }
            _ => {}
        }
        answer == Some(EndState::Open)
    }

    fn deliver(&mut self, receiver: EndId, frame: Bytes) {
        let end = &self.connections[&receiver.serial].ends[receiver.side];
        if let Some((_, id)) = end.owner {
            self.traffic[end.node].messages += 1;
            self.traffic[end.node].bytes += frame.len() as u64;
            self.arrivals
                .push_back((end.node, Arrival::Event(net::Event::Frame(id, frame))));
        }
    }
}
