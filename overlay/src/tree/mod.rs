//! The self-healing k-ary tree, and the routing of packets along it.
//!
//! The root is the Raft leader. Each node's id and the fanout give its *ideal parent*. A node whose parent is
//! missing or silent asks other nodes to adopt it, and keeps asking its ideal parent to take it back.

mod children;
mod message;
mod parent;
mod routing;
mod search;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use bytes::Bytes;
use children::Child;
use message::{AttachRequest, RootPath};
pub use message::{EdgeId, Message};
use parent::{Parent, ParentWait};
pub use routing::Destination;
use routing::Packet;
pub use search::TreePosition;
use search::{ParentSearch, SearchReason};
use serde::{Deserialize, Serialize};

use crate::member_list::MemberListDelta;
use crate::mesh::Mesh;
use crate::tick::{TickPhase, Ticker};
use crate::{Contact, LeaderHint, MemberList, PeerId};

/// The other parts of the overlay that the tree reads.
pub struct TreeContext<'a> {
    pub member_list: &'a MemberList,
    pub mesh: &'a Mesh,
    pub ticker: &'a Ticker,
}

impl<'a> TreeContext<'a> {
    pub fn new(member_list: &'a MemberList, mesh: &'a Mesh, ticker: &'a Ticker) -> Self {
        Self {
            member_list,
            mesh,
            ticker,
        }
    }

    fn leader(&self) -> NodeId {
        self.mesh.leader().node
    }

    /// A node that is missing from the member list does not count as down, as the list may be out of date.
    fn is_suspect_or_down(&self, node: NodeId) -> bool {
        self.mesh.is_suspect(node) || self.member_list.get(node).is_some_and(|member| !member.up)
    }
}

/// What the tree asks of the rest of the overlay, or tells it.
pub enum Output {
    Send(Contact, Message),
    /// A packet for this node has arrived.
    Deliver {
        from: NodeSet,
        payload: Bytes,
    },
    /// There is a new path to the root.
    Rerouted,
    /// A message from this parent or child is overdue, so the mesh should probe it.
    Silent(NodeId),
    LeaderHint(LeaderHint),
    /// The parent's tick, with which this node should align its own.
    TickPhase(TickPhase),
    MemberList(MemberListDelta),
}

/// An edge of the tree, as seen from this node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edge {
    /// The edge's id, which is the same at both ends.
    pub id: EdgeId,
    /// The node at the other end.
    pub node: NodeId,
    /// The agent at the other end.
    pub contact: Contact,
}

/// How long a change of parent is reported on each new path. The new parent's own path may be dead already, and it
/// takes the parent a few ticks to notice. A new leader cannot recognise a repeated report, so the time is short.
const REPORT_REPARENT_FOR: Duration = Duration::from_secs(10);

/// A node's change of parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reparent {
    /// The old parent.
    pub from: NodeId,
    /// The new parent.
    pub to: NodeId,
    /// Why the node changed parent.
    #[serde(rename = "motive")]
    pub reason: ReparentReason,
}

/// Why a node changed its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ReparentReason {
    /// The old parent fell silent.
    Silence,
    /// The old parent ended the edge.
    Dropped,
    /// The old parent answered, but had no path to the root for too long.
    #[serde(rename = "Stranded")]
    NoPath,
    /// The new parent is a better one: it is the ideal parent, or the node had promised its old parent to
    /// stay a leaf and may now have children again.
    #[serde(rename = "Shape")]
    Rebalance,
}

enum TreeRole {
    Root(RootPath),
    Child(Box<Parent>),
    Orphan,
}

/// This agent's place in the tree: its parent, its children and the packets that wait for each of them. It
/// holds no state about jobs.
///
/// Statuses and packets are only queued until [`Self::flush`], so that many inputs share few messages.
pub struct Tree {
    position: TreePosition,
    role: TreeRole,
    /// The search for a new parent, if one is under way.
    search: Option<ParentSearch>,
    /// The current or most recent parent. It becomes the `from` of the next [`Reparent`].
    last_parent: Option<NodeId>,
    /// The latest change of parent, and when it happened.
    last_reparent: Option<(Reparent, Instant)>,
    /// How long the parent may take to answer. It grows when the parent answers late, and shrinks each tick.
    parent_timeout: Duration,
    timeout_margin: Duration,
    children: BTreeMap<PeerId, Child>,
    /// The nodes that asked to attach while this node had no path. They are answered again once it has one.
    deferred_requests: BTreeMap<NodeId, (Contact, AttachRequest)>,
    subtree: NodeSet,
    subtree_is_stale: bool,
    /// The path that the children were last told of.
    announced_path: Option<RootPath>,
    halting: bool,
    /// The counter from which this node's edge ids and the serial numbers of its statuses are taken.
    serial: u64,
    rng: fastrand::Rng,
    outputs: VecDeque<Output>,
}

impl Tree {
    /// `serial` must exceed every serial number that an earlier tree has used in this boot.
    pub fn new(now: Instant, position: TreePosition, serial: u64, rng: fastrand::Rng) -> Self {
        Self {
            subtree: position.node.into(),
            position,
            role: TreeRole::Orphan,
            search: Some(ParentSearch::new(now, SearchReason::Newcomer)),
            last_parent: None,
            last_reparent: None,
            parent_timeout: parent::MIN_PARENT_TIMEOUT,
            timeout_margin: Duration::ZERO,
            children: BTreeMap::new(),
            deferred_requests: BTreeMap::new(),
            subtree_is_stale: false,
            announced_path: None,
            halting: false,
            serial,
            rng,
            outputs: VecDeque::new(),
        }
    }

    pub fn node_id(&self) -> NodeId {
        self.position.node
    }

    pub fn is_root(&self) -> bool {
        matches!(self.role, TreeRole::Root(_))
    }

    /// The Raft term in which this node is the root, or `None` if it is not the root.
    pub fn term(&self) -> Option<u64> {
        match &self.role {
            TreeRole::Root(path) => Some(path.leader.term),
            TreeRole::Child(_) | TreeRole::Orphan => None,
        }
    }

    pub fn is_attached(&self) -> bool {
        self.path().is_some()
    }

    /// Whether this node is searching for a parent because it has none that answers.
    pub fn is_orphaned(&self) -> bool {
        self.search_reason()
            .is_some_and(|reason| reason != SearchReason::NoPath)
    }

    pub fn is_halting(&self) -> bool {
        self.halting
    }

    pub fn parent(&self) -> Option<Edge> {
        let TreeRole::Child(parent) = &self.role else {
            return None;
        };
        Some(Edge {
            id: parent.edge,
            node: parent.node,
            contact: parent.contact,
        })
    }

    pub fn children(&self) -> impl Iterator<Item = Edge> {
        self.children.values().map(|child| Edge {
            id: child.edge,
            node: child.request.node,
            contact: child.contact,
        })
    }

    /// This node and all below it, as of the last flush.
    pub fn subtree(&self) -> &NodeSet {
        &self.subtree
    }

    pub fn recent_reparent(&self, now: Instant) -> Option<Reparent> {
        let (reparent, time) = self.last_reparent?;
        (now < time + REPORT_REPARENT_FOR).then_some(reparent)
    }

    pub fn fanout(&self) -> u32 {
        self.position.fanout
    }

    /// Changes the fanout. The current edges stay until each node has found its new ideal parent.
    pub fn set_fanout(&mut self, fanout: u32) {
        self.position.fanout = fanout.max(2);
    }

    pub fn set_timeout_margin(&mut self, margin: Duration) {
        self.timeout_margin = margin;
    }

    pub fn set_hints(&mut self, now: Instant, hints: Vec<(NodeId, Contact)>) {
        self.position.hints = hints;
        self.search_now(now);
    }

    /// Starts the search's next round at once, because there is news of which nodes to ask.
    pub fn search_now(&mut self, now: Instant) {
        if let Some(search) = &mut self.search {
            search.next_round = now;
        }
    }

    pub fn become_root(&mut self, leader: LeaderHint) {
        self.leave_parent();
        (self.last_parent, self.last_reparent) = (None, None);
        let id = self.rng.u64(..);
        self.role = TreeRole::Root(RootPath { id, leader });
    }

    /// Gives up the role of root, and drops the children with lower ids than this node. Under any node but
    /// the root, such children could form a loop.
    pub fn stop_being_root(&mut self) {
        if self.is_root() {
            let node = self.position.node;
            self.drop_children(|child| child.request.node < node);
            self.role = TreeRole::Orphan;
        }
    }

    /// Tells this subtree that the instance is stopping.
    pub fn halt(&mut self) {
        if !std::mem::replace(&mut self.halting, true) {
            self.make_child_statuses_due();
        }
    }

    /// Ends every edge and tells the other ends, so that they need not wait for a timeout.
    pub fn leave(&mut self) {
        self.drop_children(|_| true);
        self.leave_parent();
        self.halting = true;
    }

    pub fn send_packet(&mut self, to: Destination, payload: Bytes, bulk: bool) {
        let from = self.position.node.into();
        self.route(Packet { from, to, payload }, bulk, None, true);
    }

    pub fn handle_message(
        &mut self,
        now: Instant,
        from: Contact,
        message: Message,
        context: &TreeContext,
    ) {
        match message {
            Message::AttachRequest(request) => self.handle_attach_request(from, request, context),
            Message::Offer { node, request } => {
                self.handle_offer(now, from, node, request, context)
            }
            Message::Decline(leader) => self.outputs.push_back(Output::LeaderHint(leader)),
            Message::ChildStatus(status) => self.handle_child_status(now, from, status),
            Message::ParentStatus(status) => self.handle_parent_status(now, from, status),
            Message::Detach(edge) => self.handle_detach(from, edge),
            Message::Leave(edge) => self.handle_leave(from, edge),
            Message::MemberList(delta) => {
                if self.record_parent_contact(from) {
                    self.outputs.push_back(Output::MemberList(delta));
                }
            }
            Message::Packets {
                upward,
                bulk,
                packets,
            } => {
                let is_on_edge = match self.children.get_mut(&from.peer) {
                    Some(child) if upward => {
                        child.last_heard = now;
                        true
                    }
                    _ => !upward && self.record_parent_contact(from),
                };
                if is_on_edge {
                    for packet in packets {
                        self.route(packet, bulk, Some(from.peer), upward);
                    }
                }
            }
        }
    }

    /// Handles the possible loss of messages to or from `peer`. If `peer` is a child, it gets a new
    /// `RootPath` id, which makes all nodes in its subtree repeat their unconfirmed messages. If `peer` is
    /// the parent, it is sent a new status.
    pub fn handle_connection_change(&mut self, peer: PeerId) {
        if let Some(child) = self.children.get_mut(&peer) {
            (child.nonce, child.is_status_due) = (self.rng.u64(..), true);
        } else if let TreeRole::Child(parent) = &mut self.role {
            parent.is_status_due |= parent.contact.peer == peer;
        }
    }

    pub fn handle_tick(&mut self, now: Instant, context: &TreeContext) {
        self.check_silent_children(now);
        self.tick_parent(context);
    }

    /// Handles a pause in which this agent did not run. Hearing nothing from other nodes during the pause
    /// does not show that they have failed.
    pub fn handle_pause(&mut self, now: Instant) {
        for child in self.children.values_mut() {
            child.last_heard = now;
        }
        if let TreeRole::Child(parent) = &mut self.role
            && parent.wait != ParentWait::Overdue
        {
            (parent.wait, parent.is_status_due) = (ParentWait::Nothing, true);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let next_round = self.search.as_ref().map(|search| search.next_round);
        self.parent_deadline().into_iter().chain(next_round).min()
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Recomputes the subtree and the path to the root. Makes a status due for the parent if the subtree has
    /// changed, and for the children if the path has.
    pub fn propagate_changes(&mut self) {
        if std::mem::take(&mut self.subtree_is_stale) {
            let mut subtree = NodeSet::from(self.position.node);
            for child in self.children.values() {
                subtree |= &child.subtree;
            }
            if let TreeRole::Child(parent) = &mut self.role {
                parent.is_status_due |= subtree != self.subtree;
            }
            self.subtree = subtree;
        }
        let path = self.path();
        if std::mem::replace(&mut self.announced_path, path) != path {
            self.make_child_statuses_due();
            self.outputs.extend(path.map(|_| Output::Rerouted));
        }
    }

    /// Sends the attach requests, statuses and packets that have become due since the last call.
    pub fn flush(&mut self, now: Instant, context: &TreeContext) {
        self.propagate_changes();
        self.search_for_parent(now, context);
        self.flush_parent(now, context);
        self.flush_children(now, context);
    }

    fn path(&self) -> Option<RootPath> {
        match &self.role {
            TreeRole::Root(path) => Some(*path),
            TreeRole::Child(parent) => parent.path(),
            TreeRole::Orphan => None,
        }
    }

    fn search_reason(&self) -> Option<SearchReason> {
        self.search.as_ref().map(|search| search.reason)
    }

    fn make_child_statuses_due(&mut self) {
        for child in self.children.values_mut() {
            child.is_status_due = true;
        }
    }

    fn send(&mut self, to: Contact, message: Message) {
        self.outputs.push_back(Output::Send(to, message));
    }

    /// Delivers a packet here if it is for this node, and queues it for each child, other than `sender`,
    /// whose subtree has some of its destinations. For any remaining destinations, the packet goes to the
    /// parent if `may_climb`. A packet that came from the parent may not climb again, so it cannot loop.
    fn route(&mut self, packet: Packet, bulk: bool, sender: Option<PeerId>, may_climb: bool) {
        let Packet { from, to, payload } = packet;
        let deliver = || Output::Deliver {
            from: from.clone(),
            payload: payload.clone(),
        };
        let to = match to {
            Destination::Root if self.is_root() => return self.outputs.push_back(deliver()),
            Destination::Root => Destination::Root,
            Destination::Nodes(mut nodes) => {
                if nodes.remove(self.position.node) {
                    self.outputs.push_back(deliver());
                }
                let mut elsewhere = nodes.clone();
                for child in self.children.values_mut() {
                    let below = &nodes & &child.subtree;
                    if !below.is_empty() && Some(child.contact.peer) != sender {
                        elsewhere -= &below;
                        let (from, to, payload) =
                            (from.clone(), Destination::Nodes(below), payload.clone());
                        child.queue.push(Packet { from, to, payload }, bulk);
                    }
                }
                if elsewhere.is_empty() {
                    return;
                }
                Destination::Nodes(elsewhere)
            }
        };
        if may_climb && let TreeRole::Child(parent) = &mut self.role {
            parent.queue.push(Packet { from, to, payload }, bulk);
        }
    }
}
