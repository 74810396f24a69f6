//! The parent's half of the tree: which children it accepts, what it sends them, and when it drops them.

use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};

use super::message::{AttachRequest, ChildStatus, EdgeId, Message, ParentStatus, RootPath};
use super::routing::HopQueue;
use super::{Output, Tree, TreeContext, TreeRole};
use crate::mesh::splitmix64;
use crate::{Contact, PeerId, TICK};

/// A child sends a status on every tick. It is probed after missing one tick, and dropped after two.
const PROBE_AFTER: Duration = Duration::from_millis(1500);
const DROP_AFTER: Duration = Duration::from_millis(2500);

/// What a parent knows of one child.
pub struct Child {
    pub contact: Contact,
    pub edge: EdgeId,
    /// The request with which the child attached.
    pub request: AttachRequest,
    pub subtree: NodeSet,
    pub last_heard: Instant,
    pub queue: HopQueue,
    pub is_status_due: bool,
    /// The serial number of the latest status from the child.
    serial: u64,
    /// A random number that is mixed into the id of the child's `RootPath`, so that the id changes each time
    /// the child attaches or its connection changes.
    pub nonce: u64,
    /// The member list version that the child has or was sent. If the child still reports an older version a
    /// tick after `member_list_sent_at`, the pages are sent again.
    member_list_version: u64,
    member_list_sent_at: Instant,
}

enum AttachVerdict {
    Accept,
    /// Accept, and drop this child to make room.
    Displace(PeerId),
    /// This node has no path to the root, and may accept once it has one.
    Later,
    Reject,
}

impl Tree {
    fn is_ideal_child(&self, child: NodeId) -> bool {
        child
            .ideal_parent(self.position.fanout)
            .map_or(self.is_root(), |parent| parent == self.position.node)
    }

    /// The rule that keeps loops out of the tree. On every edge, the parent has a lower id than the child, or
    /// the parent is the root, or the child has promised to stay a leaf. No loop can be made of such edges
    /// alone.
    fn may_be_parent_of(&self, request: AttachRequest) -> bool {
        let is_leaf = matches!(&self.role, TreeRole::Child(parent) if parent.request.leaf);
        let in_order = self.position.node < request.node || self.is_root() || request.leaf;
        !is_leaf && in_order && request.node != self.position.node
    }

    /// Decides whether `peer` may become a child. If there is no room, an existing child may be dropped: one
    /// with the same node id as `peer`, or else the adopted child with the highest id. That child is dropped
    /// if this node is the ideal parent of `peer`, or if `peer` has set `may_displace` and has a lower id
    /// than that child.
    fn evaluate_attach(&self, peer: PeerId, request: AttachRequest) -> AttachVerdict {
        if !self.may_be_parent_of(request) {
            return AttachVerdict::Reject;
        }
        if !self.is_attached() {
            return AttachVerdict::Later;
        }
        if self.children.contains_key(&peer) || self.children.len() < self.max_children() {
            return AttachVerdict::Accept;
        }
        let children = || self.children.values();
        let same_id = children().find(|child| child.request.node == request.node);
        let adopted = children().filter(|child| !self.is_ideal_child(child.request.node));
        match same_id.or(adopted.max_by_key(|child| child.request.node)) {
            Some(child)
                if self.is_ideal_child(request.node)
                    || (request.may_displace && request.node < child.request.node) =>
            {
                AttachVerdict::Displace(child.contact.peer)
            }
            _ => AttachVerdict::Reject,
        }
    }

    fn max_children(&self) -> usize {
        2 * self.position.fanout as usize
    }

    pub(super) fn handle_attach_request(
        &mut self,
        from: Contact,
        mut request: AttachRequest,
        context: &TreeContext,
    ) {
        // No loop can pass through the root, so its children need not promise to stay leaves.
        request.leaf &= !self.is_root();
        let answer = match self.evaluate_attach(from.peer, request) {
            AttachVerdict::Accept | AttachVerdict::Displace(_) => Message::Offer {
                node: self.position.node,
                request,
            },
            verdict => {
                let has_room = self.deferred_requests.len() < self.max_children()
                    || self.is_ideal_child(request.node);
                if matches!(verdict, AttachVerdict::Later) && !request.leaf && has_room {
                    self.deferred_requests.insert(request.node, (from, request));
                }
                Message::Decline(context.mesh.leader())
            }
        };
        self.send(from, answer);
    }

    pub(super) fn handle_child_status(&mut self, now: Instant, from: Contact, status: ChildStatus) {
        let ChildStatus {
            edge,
            serial,
            request,
            subtree,
            member_list_version,
        } = status;
        if let Some(child) = self.children.get_mut(&from.peer) {
            if (from.boot, serial) <= (child.contact.boot, child.serial) {
                return;
            }
            if (from.boot, edge) == (child.contact.boot, child.edge) {
                (child.serial, child.last_heard, child.is_status_due) = (serial, now, true);
                if member_list_version > child.member_list_version
                    || now >= child.member_list_sent_at + TICK
                {
                    child.member_list_version = member_list_version;
                }
                self.subtree_is_stale |= child.subtree != subtree;
                child.subtree = subtree;
                return;
            }
        }
        let verdict = self.evaluate_attach(from.peer, request);
        self.forget_child(from.peer);
        match verdict {
            AttachVerdict::Accept => {}
            AttachVerdict::Displace(other) => {
                self.drop_children(|child| child.contact.peer == other)
            }
            AttachVerdict::Later | AttachVerdict::Reject => {
                return self.send(from, Message::Detach(edge));
            }
        }
        let child = Child {
            contact: from,
            edge,
            request,
            subtree,
            last_heard: now,
            queue: HopQueue::default(),
            is_status_due: true,
            serial,
            nonce: self.rng.u64(..),
            member_list_version,
            member_list_sent_at: now,
        };
        self.children.insert(from.peer, child);
        self.subtree_is_stale = true;
    }

    pub(super) fn handle_leave(&mut self, from: Contact, edge: EdgeId) {
        if let Some(child) = self.children.get(&from.peer)
            && (child.contact.boot, child.edge) == (from.boot, edge)
        {
            self.forget_child(from.peer);
        }
    }

    fn forget_child(&mut self, peer: PeerId) {
        self.subtree_is_stale |= self.children.remove(&peer).is_some();
    }

    pub(super) fn drop_children(&mut self, should_drop: impl Fn(&Child) -> bool) {
        for (_, child) in self.children.extract_if(.., |_, child| should_drop(child)) {
            self.outputs
                .push_back(Output::Send(child.contact, Message::Detach(child.edge)));
            self.subtree_is_stale = true;
        }
    }

    pub(super) fn check_silent_children(&mut self, now: Instant) {
        let margin = self.timeout_margin;
        for child in self.children.values() {
            if now >= child.last_heard + PROBE_AFTER + margin {
                self.outputs.push_back(Output::Silent(child.request.node));
            }
        }
        self.drop_children(|child| now >= child.last_heard + DROP_AFTER + margin);
    }

    pub(super) fn flush_children(&mut self, now: Instant, context: &TreeContext) {
        let path = self.path();
        if path.is_some() {
            for (from, request) in std::mem::take(&mut self.deferred_requests).into_values() {
                self.handle_attach_request(from, request, context);
            }
        }
        for child in self.children.values_mut() {
            let mut send = |message| self.outputs.push_back(Output::Send(child.contact, message));
            if std::mem::take(&mut child.is_status_due) {
                self.serial += 1;
                let path = path.map(|path| RootPath {
                    id: splitmix64(path.id ^ child.nonce),
                    ..path
                });
                send(Message::ParentStatus(ParentStatus {
                    edge: child.edge,
                    serial: self.serial,
                    path,
                    phase: context.ticker.phase(now),
                    halting: self.halting,
                }));
            }
            child.queue.drain(false, &mut send);
            while child.member_list_version < context.member_list.version()
                && let Some(delta) = context.member_list.delta(child.member_list_version)
            {
                (child.member_list_version, child.member_list_sent_at) = (delta.version(), now);
                send(Message::MemberList(delta));
            }
        }
    }
}
