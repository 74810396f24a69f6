//! Carries a running job's messages between instances: its client's streams and, for a job that spans several
//! instances, its PMI fences and the output for its files.
//!
//! A keeper or a client addresses a node of another instance by the node's position in the job. Its agent
//! sends the message to the leader, and the leaders pass it up and down the job's delegations until it
//! reaches the instance that has the node. Nothing is kept on the way, as both ends repeat what is lost.
//!
//! Node ids mean nothing outside their instance, so a [`NodeId`] in this file is one of three things:
//! - A real id, of a node in this instance.
//! - A placeholder for a position in the whole job, made by [`NodeId::from_position`].
//! - [`NodeId::REMOTE_CLIENT`], the placeholder for the client, which is in the job's origin.
//!
//! A [`RelayPacket`] holds only placeholders while it is routed. `route_from_local` replaces the sender's
//! real id on the way in, and `route` finds the receivers' real ids on the way out. For example, a child runs
//! positions 2 and 3 of a job on its nodes 7 and 9:
//!
//! ```text
//! position in the whole job      0  1  2  3
//! index in the child's layout    -  -  0  1
//! node id in the child           -  -  7  9
//! ```
//!
//! The child sends a packet from node 9 as coming from position 3. It delivers one for position 2 to node 7,
//! and passes one for position 0 up to its parent.

use std::collections::BTreeMap;

use banyan_api::stream::StreamMessage;
use banyan_base::{NodeId, NodeSet, cbor};
use banyan_protocol::{Routed, RoutedToKeeper, ToAgent};
use banyan_sched::{
    Attempt, AttemptId, DelegationId, JobId, LinkId, NodeShare, RemoteOrigin, Runner, hostlist,
};

use super::FederationManager;
use super::connections::send;
use super::wire::{RelayContent, RelayPacket, WireMessage};
use crate::leader::context::Context;
use crate::sending::SendRouted;

/// The most receivers of one packet. No job has more nodes than this, but a node set from another instance
/// could name billions.
const MAX_RECEIVERS: usize = hostlist::MAX_HOSTS;

/// The share of `attempt` at the position that `node` stands for in the whole job, if the attempt has it.
/// `node` is a placeholder. A real id and the client's placeholder have no position, and give `None`.
fn share_at(
    attempt: &Attempt,
    remote_origin: Option<&RemoteOrigin>,
    node: NodeId,
) -> Option<NodeShare> {
    let position = node.position()?;
    let index = match remote_origin.and_then(|origin| origin.span.as_ref()) {
        Some(span) => span.positions.binary_search(&position).ok()?,
        None => position as usize,
    };
    attempt.layout.share(index)
}

/// The inverse of [`share_at`]: the placeholder for a local node's position in the whole job.
fn position_of(attempt: &Attempt, remote_origin: &RemoteOrigin, node: NodeId) -> Option<NodeId> {
    let index = attempt.layout.nodes().position(|other| other == node)?;
    Some(NodeId::from_position(match &remote_origin.span {
        Some(span) => *span.positions.get(index)?,
        None => index as u32,
    }))
}

/// The attempt and the content of an encoded [`Routed`], if it is of a kind that is relayed.
fn decode_outbound(payload: &[u8]) -> Option<(AttemptId, RelayContent)> {
    let stream = match cbor::decode(payload).ok()? {
        Routed::Agent(ToAgent::Stream(stream)) => stream,
        Routed::Keeper(bytes) => match cbor::decode(&bytes).ok()? {
            RoutedToKeeper::Fence(id, message) => return Some((id, RelayContent::Fence(message))),
            RoutedToKeeper::Peer(id, message) => return Some((id, RelayContent::Peer(message))),
            RoutedToKeeper::Stream(stream) => stream,
            _ => return None,
        },
        _ => return None,
    };
    Some((stream.attempt, RelayContent::Stream(stream.body)))
}

impl FederationManager {
    /// Relays an encoded [`Routed`] from a node of this instance to nodes of others.
    /// `from` is a real id, and `to` holds placeholders.
    pub fn handle_outbound(&self, cx: &mut Context, from: NodeId, to: &NodeSet, payload: &[u8]) {
        if let Some((id, content)) = decode_outbound(payload) {
            let to = to.clone();
            self.route_from_local(cx, id, RelayPacket { from, to, content });
        }
    }

    /// Asks the leaders of the remote nodes in `awaited` whether those nodes' tasks have ended.
    pub fn query_remote_tasks_ended(
        &self,
        cx: &mut Context,
        id: AttemptId,
        from: NodeId,
        awaited: &NodeSet,
    ) {
        let to = NodeSet::from_iter(awaited.iter().filter(|&node| node.is_remote()));
        let content = RelayContent::Awaiting;
        self.route_from_local(cx, id, RelayPacket { from, to, content });
    }

    /// Routes a packet whose sender is a node of this instance, given by its node id.
    fn route_from_local(&self, cx: &mut Context, id: AttemptId, packet: RelayPacket) {
        let Some(attempt) = cx.state.jobs().attempt(id) else {
            return;
        };
        let from = match cx.state.jobs().remote_origin(id.job) {
            Some(remote_origin) => position_of(attempt, remote_origin, packet.from),
            None => Some(NodeId::REMOTE_CLIENT),
        };
        if let Some(from) = from {
            self.route(cx, id.job, RelayPacket { from, ..packet }, true);
        }
    }

    /// Relays a packet from the child at `link`, which may send only for its own nodes of its own jobs.
    pub(super) fn handle_from_child(
        &self,
        cx: &mut Context,
        link: LinkId,
        delegation: DelegationId,
        offset: u64,
        packet: RelayPacket,
    ) {
        let jobs = cx.state.jobs();
        if let Some(id) = jobs.delegated_job(link, delegation, offset)
            && let Some(attempt) = cx.attempt_of(id)
            && let Some(sender) = share_at(attempt, jobs.remote_origin(id), packet.from)
            && sender.runner == Runner::Instance(link)
        {
            self.route(cx, id, packet, true);
        }
    }

    pub(super) fn handle_from_parent(
        &self,
        cx: &mut Context,
        link: LinkId,
        delegation: DelegationId,
        offset: u64,
        packet: RelayPacket,
    ) {
        if let Some(mut ids) = cx.state.jobs().remote_job_ids(link, delegation)
            && let Some(id) = ids.nth(offset as usize)
            && packet.from.is_remote()
        {
            self.route(cx, JobId(id), packet, false);
        }
    }

    /// Splits the receivers among the children, this instance's nodes and the parent, and passes the packet
    /// to each. `may_go_up` is false for a packet from the parent, which must not go back there.
    fn route(&self, cx: &mut Context, id: JobId, packet: RelayPacket, may_go_up: bool) {
        let Some((job, submission)) = cx.state.jobs().get(id) else {
            return;
        };
        let Some(attempt) = job.attempt() else { return };
        let remote_origin = submission.spec.remote_origin.as_deref();
        let mut by_child = BTreeMap::<_, NodeSet>::new();
        let (mut local, mut upward) = (Vec::new(), NodeSet::default());
        for node in packet.to.iter().take(MAX_RECEIVERS) {
            // A receiver without a share is the client or belongs to another part, so it lies toward the
            // origin.
            match share_at(attempt, remote_origin, node) {
                Some(share) if let Runner::Instance(link) = share.runner => {
                    _ = by_child.entry(link).or_default().insert(node)
                }
                Some(share) => local.push((node, share.node)),
                None => _ = upward.insert(node),
            }
        }
        let RelayPacket { from, content, .. } = packet;
        let packet_for = |to| RelayPacket {
            from,
            to,
            content: content.clone(),
        };
        for (link, to) in by_child {
            let Some((delegation, record)) =
                job.delegation().zip(cx.state.jobs().delegation_of(id))
            else {
                return;
            };
            let offset = id.0 - record.jobs.start;
            match link {
                LinkId::LOCAL => {
                    self.handle_from_parent(cx, link, delegation, offset, packet_for(to))
                }
                _ => self.forward_to_peer(cx, link, delegation, offset, packet_for(to)),
            }
        }
        match (remote_origin, &content) {
            _ if upward.is_empty() || !may_go_up => {}
            (Some(origin), _) => {
                let (link, delegation, packet) =
                    (origin.link, origin.delegation, packet_for(upward));
                match link {
                    LinkId::LOCAL => self.handle_from_child(cx, link, delegation, 0, packet),
                    _ => self.forward_to_peer(cx, link, delegation, submission.offset(id), packet),
                }
            }
            // This instance is the origin, so the only receiver further up is the client.
            (None, RelayContent::Stream(body)) => {
                let message = ToAgent::Stream(StreamMessage {
                    attempt: attempt.id,
                    body: body.clone(),
                });
                let Some(client) = attempt.desired_state.client else {
                    return;
                };
                let (message, bulk) = (Routed::Agent(message), content.is_bulk());
                cx.overlay
                    .send_on_behalf_of(from, client.into(), message, bulk);
            }
            (None, _) => {}
        }
        self.deliver_locally(cx, attempt, from, &local, content)
    }

    /// Delivers to nodes of this instance. Each pair in `nodes` is the placeholder for a node's position, and
    /// then its real id. `from` stays a placeholder, so that an answer to it is relayed too.
    fn deliver_locally(
        &self,
        cx: &mut Context,
        attempt: &Attempt,
        from: NodeId,
        nodes: &[(NodeId, NodeId)],
        content: RelayContent,
    ) {
        let Some(&(first, _)) = nodes.first() else {
            return;
        };
        let bulk = content.is_bulk();
        let message = match content {
            RelayContent::Fence(message) => RoutedToKeeper::Fence(attempt.id, message),
            RelayContent::Peer(message) => RoutedToKeeper::Peer(attempt.id, message),
            RelayContent::Stream(body) => RoutedToKeeper::Stream(StreamMessage {
                attempt: attempt.id,
                body,
            }),
            RelayContent::Departed(nodes) => RoutedToKeeper::TasksEnded(attempt.id, nodes),
            RelayContent::Awaiting => {
                let ended = nodes.iter().filter(|(_, node)| attempt.has_ended_on(*node));
                // The leader has no position, and a parent accepts a packet only from one of the child's
                // nodes. So the answer is sent in the name of a node that was asked.
                let answer = RelayPacket {
                    from: first,
                    to: from.into(),
                    content: RelayContent::Departed(ended.map(|&(position, _)| position).collect()),
                };
                return self.route(cx, attempt.id.job, answer, true);
            }
        };
        let node_ids = nodes.iter().map(|&(_, node)| node).collect();
        cx.overlay
            .send_on_behalf_of(from, node_ids, Routed::Keeper(cbor::encode(&message)), bulk);
    }

    fn forward_to_peer(
        &self,
        cx: &mut Context,
        link: LinkId,
        delegation: DelegationId,
        offset: u64,
        packet: RelayPacket,
    ) {
        if let Some(session) = self.sessions.get(&link)
            && let Some(connection) = session.connection
        {
            let message = WireMessage::Relay(delegation, offset, packet);
            send(cx, connection, &message);
        }
    }
}
