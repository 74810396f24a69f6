//! A client's connection to some agent, kept as the real client keeps it.

use std::time::Duration;

use banyan_api::message::{HEARTBEAT, LEADER_TIMEOUT, ToAgent};
use banyan_node::core::ClientId;
use banyan_overlay::frame;

use super::{Id, Surroundings};
use crate::trace::Receiver;
use crate::{Node, Time, Uid};

/// After this silence the client looks for another agent, but keeps the one it has meanwhile.
const PATIENCE: Duration = HEARTBEAT.saturating_mul(4);

#[derive(Clone, Copy)]
struct Connection {
    node: Node,
    id: ClientId,
}

pub(super) struct Link {
    client: Id,
    user: Uid,
    sockets: Vec<Node>,
    next: usize,
    current: Option<Connection>,
    /// Connections whose greeting has not come.
    dialled: Vec<Connection>,
    /// Closing a connection cancels its foreground job, so one that fell silent stays open until
    /// the instance has answered on its successor.
    replaced: Option<Connection>,
    heard: Time,
}

impl Link {
    pub fn new(now: Time, client: Id, user: Uid, sockets: Vec<Node>) -> Self {
        Self {
            client,
            user,
            sockets,
            next: 0,
            current: None,
            dialled: Vec::new(),
            replaced: None,
            heard: now,
        }
    }

    /// Dials the next agent if one is needed. Gives false when it is time to give up.
    pub fn tick(&mut self, around: &mut Surroundings) -> bool {
        let silence = around.now() - self.heard;
        if self.current.is_none() || silence >= PATIENCE {
            self.dial(around);
        }
        silence < PATIENCE + LEADER_TIMEOUT
    }

    /// The client has been idle, and so has missed nothing.
    pub fn wake(&mut self, now: Time) {
        self.heard = now;
    }

    pub fn agent(&self) -> Option<Node> {
        self.current.map(|connection| connection.node)
    }

    fn dial(&mut self, around: &mut Surroundings) {
        for _ in 0..self.sockets.len() {
            let node = self.sockets[self.next % self.sockets.len()];
            self.next += 1;
            let id = ClientId(around.shared.rng.u64(..));
            let is_dialled = self
                .dialled
                .iter()
                .any(|connection| connection.node == node);
            if !is_dialled
                && around.machines[node].accept(
                    &mut around.shared.agenda,
                    id,
                    self.client,
                    self.user,
                )
            {
                return self.dialled.push(Connection { node, id });
            }
        }
    }

    /// Notes a frame on `id`, and says whether the client reads that connection.
    pub fn hear(&mut self, around: &mut Surroundings, id: ClientId) -> bool {
        if let Some(greeted) = self
            .dialled
            .extract_if(.., |connection| connection.id == id)
            .next()
            && let Some(old) = self.current.replace(greeted)
        {
            close(around, self.replaced.replace(old));
        }
        let is_current = self.current.is_some_and(|connection| connection.id == id);
        if is_current {
            self.heard = around.now();
            close(around, self.dialled.drain(..));
        }
        is_current
    }

    /// The instance has answered on the current connection.
    pub fn confirm(&mut self, around: &mut Surroundings) {
        close(around, self.replaced.take());
    }

    pub fn handle_closed(&mut self, around: &mut Surroundings, id: ClientId) {
        self.dialled.retain(|connection| connection.id != id);
        if self
            .current
            .take_if(|connection| connection.id == id)
            .is_some()
        {
            self.heard = around.now();
            self.dial(around);
        }
    }

    /// Says whether there was a connection to send it on.
    pub fn send(&self, around: &mut Surroundings, message: &ToAgent) -> bool {
        let Some(Connection { node, id }) = self.current else {
            return false;
        };
        let frame = frame::encode(message);
        around.shared.trace.record(
            around.shared.agenda.now(),
            node,
            Receiver::Node(Some(node)),
            &frame,
        );
        around.machines[node].hear_client(&mut around.shared.agenda, id, Some(frame));
        true
    }

    pub fn close(&mut self, around: &mut Surroundings) {
        close(
            around,
            self.dialled
                .drain(..)
                .chain(self.current.take())
                .chain(self.replaced.take()),
        );
    }
}

fn close(around: &mut Surroundings, connections: impl IntoIterator<Item = Connection>) {
    for Connection { node, id } in connections {
        around.machines[node].hear_client(&mut around.shared.agenda, id, None);
    }
}
