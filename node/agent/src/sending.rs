//! Sending the agent's messages through the tree.

use banyan_api::message::{Call, CallId, Error, LogPosition, Reply, Response};
use banyan_base::{NodeId, NodeSet, cbor};
use banyan_overlay::Destination;
use banyan_protocol::{BULK_BYTES, Direct, Routed, RoutedToKeeper, ToAgent, ToLeader};
use banyan_sched::{LinkId, User};
use bytes::Bytes;

/// The overlay, with the messages that agents send straight to each other.
pub type Overlay = banyan_overlay::Overlay<Direct>;
/// What is sent back for a call.
pub type Answer = Result<Response, Error>;

/// The reply to a call that no log has had a part in.
pub fn local_reply(id: CallId, result: Answer) -> Reply {
    Reply {
        id,
        position: LogPosition(0),
        version: Default::default(),
        result,
        tickets: Vec::new(),
    }
}

/// A call of one of the parent's users, which the leader passes to its own agent.
pub struct ParentsCall {
    pub path: ReturnPath,
    pub user: User,
    pub call: Call,
}

/// Where the answers to a [`ParentsCall`] go.
#[derive(Clone, Copy)]
pub struct ReturnPath {
    pub link: LinkId,
    /// The node of the client's agent, in the parent.
    pub origin: NodeId,
    pub uid: u32,
}

/// Encodes messages and sends them through the tree. `bulk` selects the channel for large payloads, which
/// waits behind control traffic.
pub trait SendRouted {
    fn send_to_leader(&mut self, message: ToLeader);
    fn send_to_agents(&mut self, nodes: impl Into<NodeSet>, message: ToAgent);
    fn send_to_keepers(&mut self, nodes: impl Into<NodeSet>, message: &RoutedToKeeper, bulk: bool);
    /// Sends from the leader, on behalf of the node `from` of another instance.
    fn send_on_behalf_of(&mut self, from: NodeId, nodes: NodeSet, message: Routed, bulk: bool);
    /// Sends an encoded [`Routed`]. Copies for nodes of other instances go to the leader, which relays them.
    fn send_encoded(&mut self, to: Destination, payload: Bytes, bulk: bool);
}

impl SendRouted for Overlay {
    fn send_to_leader(&mut self, message: ToLeader) {
        let is_call = matches!(message, ToLeader::Call(..) | ToLeader::ChildCall(_));
        let payload = cbor::encode(&Routed::Root(message));
        let bulk = is_call && payload.len() > BULK_BYTES;
        self.send(Destination::Root, payload, bulk);
    }

    fn send_to_agents(&mut self, nodes: impl Into<NodeSet>, message: ToAgent) {
        let payload = cbor::encode(&Routed::Agent(message));
        let bulk = payload.len() > BULK_BYTES;
        self.send(Destination::Nodes(nodes.into()), payload, bulk);
    }

    fn send_to_keepers(&mut self, nodes: impl Into<NodeSet>, message: &RoutedToKeeper, bulk: bool) {
        let payload = cbor::encode(&Routed::Keeper(cbor::encode(message)));
        self.send_encoded(Destination::Nodes(nodes.into()), payload, bulk);
    }

    fn send_on_behalf_of(&mut self, from: NodeId, nodes: NodeSet, message: Routed, bulk: bool) {
        let payload = cbor::encode(&Routed::From(from, Box::new(message)));
        self.send(Destination::Nodes(nodes), payload, bulk);
    }

    fn send_encoded(&mut self, mut to: Destination, payload: Bytes, bulk: bool) {
        let is_remote = |node: &NodeId| node.is_remote();
        if let Destination::Nodes(nodes) = &mut to
            && nodes.last().as_ref().is_some_and(is_remote)
        {
            let remote = NodeSet::from_iter(nodes.iter().filter(is_remote));
            *nodes -= &remote;
            let message = Routed::Root(ToLeader::Remote(remote, payload.clone()));
            self.send(Destination::Root, cbor::encode(&message), bulk);
        }
        self.send(to, payload, bulk);
    }
}
