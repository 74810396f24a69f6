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
    /// How many agents have greeted it.
    connections: u32,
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
            connections: 0,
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

    /// Numbers the connections from 0.
    pub fn serial(&self) -> u32 {
        self.connections.saturating_sub(1)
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
            let user = around.shared.config.sabotage.spoil_user(self.user);
            if !is_dialled
                && around.machines[node].accept(&mut around.shared.agenda, id, self.client, user)
            {
                return self.dialled.push(Connection { node, id });
            }
        }
    }

    /// Notes a frame on `id`, and says whether the client reads that connection.
    pub fn hear(&mut self, around: &mut Surroundings, id: ClientId) -> bool {
        if let Some(at) = self
            .dialled
            .iter()
            .position(|connection| connection.id == id)
        {
            let greeted = self.dialled.remove(at);
            self.connections += 1;
            if let Some(old) = self.current.replace(greeted) {
                self.confirm(around);
                self.replaced = Some(old);
            }
        }
        let is_current = self.current.is_some_and(|connection| connection.id == id);
        if is_current {
            self.heard = around.now();
            close(around, self.dialled.drain(..));
        }
        is_current
    }

    /// Closes the connection that the current one has replaced.
    pub fn confirm(&mut self, around: &mut Surroundings) {
        if self.replaced.is_some() {
            around.shared.ledger.jobs.hang_up(self.client.0);
        }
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

    /// Drops the message if there is no connection.
    pub fn send(&self, around: &mut Surroundings, message: &ToAgent) {
        let Some(Connection { node, id }) = self.current else {
            return;
        };
        let frame = frame::encode(message);
        around.shared.trace.record(
            around.shared.agenda.now(),
            node,
            Receiver::Node(Some(node)),
            &frame,
        );
        around.machines[node].hear_client(&mut around.shared.agenda, id, Some(frame));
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
