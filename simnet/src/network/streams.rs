//! Frames on an open connection: two ordered lanes that send again what is lost, and datagrams.

use std::collections::VecDeque;

use banyan_overlay::net::{self, Lane, MAX_QUEUED_BYTES};
use bytes::Bytes;

use super::{Arrival, Connection, EndState, Event, Network, Serial, backoff};
use crate::Time;
use crate::agenda::{self, Agenda, secs};

/// An end whose packets have gone unanswered this long gives up.
const IDLE_TIMEOUT: Time = secs(60);

/// The frames of one lane that have yet to arrive. An event is planned for the first.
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
    fn stream(&mut self, side: usize, lane: Lane) -> &mut Stream {
        let end = &mut self.ends[side];
        if lane == Lane::Bulk {
            &mut end.bulk
        } else {
            &mut end.control
        }
    }
}

impl Network {
    pub(super) fn send(
        &mut self,
        agenda: &mut Agenda,
        now: Time,
        (serial, side): (Serial, usize),
        lane: Lane,
        frame: Bytes,
    ) {
        let Some(connection) = self.connections.get_mut(&serial) else {
            return;
        };
        if connection.ends[side].state != EndState::Open
            || self.censor.is_some_and(|bans| bans(&frame))
        {
            return;
        }
        let route = (connection.ends[side].node, connection.ends[1 - side].node);
        self.traffic[route.0].messages += 1;
        self.traffic[route.0].bytes += frame.len() as u64;
        for _ in 0..=u8::from(self.wires.duplicates()) {
            let stream = connection.stream(side, lane);
            if lane != Lane::Datagram && stream.bytes + frame.len() > MAX_QUEUED_BYTES {
                if lane == Lane::Control {
                    self.send_close(agenda, now, serial, 1 - side);
                    self.fail(serial, side, "the peer does not read");
                }
                return;
            }
            let (due, frame) = (
                self.wires.arrival(now, route, lane, frame.len()),
                frame.clone(),
            );
            if lane == Lane::Datagram {
                agenda.plan(
                    due,
                    agenda::Event::Network(Event::Datagram {
                        serial,
                        side: side as u8,
                        frame,
                    }),
                );
                continue;
            }
            if stream.frames.is_empty() {
                agenda.plan(
                    due,
                    agenda::Event::Network(Event::Stream { serial, side, lane }),
                );
            }
            stream.bytes += frame.len();
            stream.frames.push_back((due, frame));
        }
    }

    pub(super) fn handle_datagram(
        &mut self,
        agenda: &mut Agenda,
        serial: Serial,
        side: usize,
        frame: Bytes,
    ) {
        if self.gets_through(agenda, serial, side) {
            self.deliver(serial, 1 - side, frame);
        }
    }

    pub(super) fn handle_stream(
        &mut self,
        agenda: &mut Agenda,
        serial: Serial,
        side: usize,
        lane: Lane,
    ) {
        let (now, gets_through) = (agenda.now(), self.gets_through(agenda, serial, side));
        while let Some(connection) = self.connections.get_mut(&serial) {
            let is_abandoned = connection.ends[side].state == EndState::Closed;
            let stream = connection.stream(side, lane);
            let again = agenda::Event::Network(Event::Stream { serial, side, lane });
            if !gets_through {
                if !is_abandoned {
                    agenda.plan(now + backoff(stream.tries), again);
                    stream.tries = stream.tries.saturating_add(1);
                }
                return;
            }
            stream.tries = 0;
            let Some((_, frame)) = stream.frames.pop_front_if(|(due, _)| *due <= now) else {
                return stream
                    .frames
                    .front()
                    .map_or((), |(due, _)| agenda.plan(*due, again));
            };
            stream.bytes -= frame.len();
            self.deliver(serial, 1 - side, frame);
        }
    }

    /// Whether a packet from `side` reaches an end that is open. An agent that knows nothing of
    /// the connection answers with a reset, if it has the identity that made it.
    fn gets_through(&mut self, agenda: &mut Agenda, serial: Serial, side: usize) -> bool {
        let now = agenda.now();
        let Some(connection) = self.connections.get_mut(&serial) else {
            return false;
        };
        let (from, to) = (&connection.ends[side], &connection.ends[1 - side]);
        let socket = self.sockets[to.node]
            .as_ref()
            .filter(|socket| socket.address == to.address);
        let is_heard =
            socket.is_some_and(|socket| to.owner.is_some_and(|(peer, _)| peer == socket.peer));
        let answer = (is_heard && self.wires.carries(from.node, to.node)).then_some(to.state);
        let unanswered_since = &mut connection.ends[side].unanswered_since;
        match answer {
            Some(EndState::Open) => *unanswered_since = None,
            Some(EndState::Closed) => self.send_close(agenda, now, serial, side),
            _ if now > *unanswered_since.get_or_insert(now) + IDLE_TIMEOUT => {
                self.fail(serial, side, "timed out")
            }
            _ => {}
        }
        answer == Some(EndState::Open)
    }

    fn deliver(&mut self, serial: Serial, side: usize, frame: Bytes) {
        let end = &self.connections[&serial].ends[side];
        if let Some((_, id)) = end.owner {
            self.traffic[end.node].messages += 1;
            self.traffic[end.node].bytes += frame.len() as u64;
            self.arrivals
                .push_back((end.node, Arrival::Event(net::Event::Frame(id, frame))));
        }
    }
}
