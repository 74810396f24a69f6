//! A client's connection to an agent. It fails over to other agents as the real client does.

use std::time::Duration;

use banyan_agent::ClientId;
use banyan_api::message::{FromClient, HEARTBEAT, LEADER_TIMEOUT};
use banyan_base::cbor;

use super::{ClientContext, CommandId};
use crate::machine::limits::check_client_frame;
use crate::trace::Destination;
use crate::{Node, Time, Uid};

/// After this much silence the client dials other agents, but keeps its current connection meanwhile.
const FAILOVER_AFTER: Duration = HEARTBEAT.saturating_mul(4);

#[derive(Clone, Copy)]
struct Connection {
    node: Node,
    id: ClientId,
}

pub(super) struct AgentConnection {
    client: CommandId,
    user: Uid,
    sockets: Vec<Node>,
    next_socket: usize,
    current: Option<Connection>,
    /// Connections on which the agent's greeting has not yet arrived.
    dialled: Vec<Connection>,
    /// The previous connection. Closing a connection cancels its foreground job, so a silent connection stays
    /// open until the instance has answered on the new connection.
    replaced: Option<Connection>,
    /// How many greetings the client has received.
    connection_count: u32,
    last_heard: Time,
}

impl AgentConnection {
    pub fn new(now: Time, client: CommandId, user: Uid, sockets: Vec<Node>) -> Self {
        Self {
            client,
            user,
            sockets,
            next_socket: 0,
            current: None,
            dialled: Vec::new(),
            replaced: None,
            connection_count: 0,
            last_heard: now,
        }
    }

    /// Dials the next agent if there is no connection or it is silent. Returns false when the client should
    /// give up.
    pub fn tick(&mut self, context: &mut ClientContext) -> bool {
        let silence = context.now() - self.last_heard;
        if self.current.is_none() || silence >= FAILOVER_AFTER {
            self.dial(context);
        }
        silence < FAILOVER_AFTER + LEADER_TIMEOUT
    }

    /// Restarts the timeout after a pause, during which the client expected no frames.
    pub fn reset_timeout(&mut self, now: Time) {
        self.last_heard = now;
    }

    /// The number of the current connection, counted from 0.
    pub fn serial(&self) -> u32 {
        self.connection_count.saturating_sub(1)
    }

    pub fn agent(&self) -> Option<Node> {
        self.current.map(|connection| connection.node)
    }

    fn dial(&mut self, context: &mut ClientContext) {
        for _ in 0..self.sockets.len() {
            let node = self.sockets[self.next_socket % self.sockets.len()];
            self.next_socket += 1;
            let id = ClientId(context.shared.rng.u64(..));
            let is_dialled = self.dialled.iter().any(|dialled| dialled.node == node);
            let user = context.shared.config.sabotage.apply_to_user(self.user);
            let events = &mut context.shared.events;
            if !is_dialled && context.machines[node].accept_client(events, id, self.client, user) {
                return self.dialled.push(Connection { node, id });
            }
        }
    }

    /// Records that a frame has arrived on `id`. Returns whether `id` is the current connection, as frames on
    /// any other are ignored. The first frame on a dialled connection makes it the current one.
    pub fn handle_frame(&mut self, context: &mut ClientContext, id: ClientId) -> bool {
        if let Some(at) = self.dialled.iter().position(|dialled| dialled.id == id) {
            let greeted = self.dialled.remove(at);
            self.connection_count += 1;
            if let Some(old) = self.current.replace(greeted) {
                self.close_replaced(context);
                self.replaced = Some(old);
            }
        }
        let is_current = self.current.is_some_and(|connection| connection.id == id);
        if is_current {
            self.last_heard = context.now();
            close(context, self.dialled.drain(..));
        }
        is_current
    }

    /// Closes the connection that the current one has replaced.
    pub fn close_replaced(&mut self, context: &mut ClientContext) {
        if self.replaced.is_some() {
            context.shared.checker.jobs.record_disconnect(self.client.0);
        }
        close(context, self.replaced.take());
    }

    pub fn handle_closed(&mut self, context: &mut ClientContext, id: ClientId) {
        self.dialled.retain(|connection| connection.id != id);
        if self.current.take_if(|current| current.id == id).is_some() {
            self.last_heard = context.now();
            self.dial(context);
        }
    }

    /// Drops the message if there is no connection.
    pub fn send(&self, context: &mut ClientContext, message: &FromClient) {
        let Some(Connection { node, id }) = self.current else {
            return;
        };
        let (frame, now) = (cbor::encode(message), context.now());
        context
            .shared
            .record_result(check_client_frame(node, &frame));
        let destination = Destination::Node(Some(node));
        context.shared.trace.record(now, node, destination, &frame);
        context.machines[node].handle_client_frame(&mut context.shared.events, id, frame);
    }

    pub fn close(&mut self, context: &mut ClientContext) {
        close(context, self.dialled.drain(..));
        close(context, self.current.take());
        close(context, self.replaced.take());
    }
}

fn close(context: &mut ClientContext, connections: impl IntoIterator<Item = Connection>) {
    for Connection { node, id } in connections {
        context.machines[node].close_client(&mut context.shared.events, id);
    }
}
