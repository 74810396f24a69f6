//! The child's half of the tree: keeping a parent, noticing its silence, and moving to a better one.

use std::time::{Duration, Instant};

use banyan_base::NodeId;
use tracing::debug;

use super::message::{AttachRequest, ChildStatus, EdgeId, Message, ParentStatus, RootPath};
use super::routing::HopQueue;
use super::search::{ParentSearch, SearchReason};
use super::{Output, Reparent, ReparentReason, Tree, TreeContext, TreeRole};
use crate::Contact;

/// A child searches for a new parent once its status has gone unanswered for at least this long.
pub const MIN_PARENT_TIMEOUT: Duration = Duration::from_millis(250);
/// The timeout for the parent's answer doubles, up to this, each time the parent answers after the timeout.
/// So a slow machine is not slowed further by changes of parent.
const MAX_PARENT_TIMEOUT: Duration = Duration::from_secs(2);
/// Packets are not acknowledged one by one. If the parent sends nothing within this time after a packet was
/// sent to it, the child sends its status, which the parent must answer.
const SEND_STATUS_AFTER: Duration = Duration::from_millis(100);
/// How long a child waits for its parent to find a path to the root, before it searches for another parent.
const NO_PATH_TIMEOUT: Duration = Duration::from_secs(2);

/// What a child knows of its parent.
pub struct Parent {
    pub node: NodeId,
    pub contact: Contact,
    pub edge: EdgeId,
    /// The request with which this node attached.
    pub request: AttachRequest,
    pub queue: HopQueue,
    pub is_status_due: bool,
    pub wait: ParentWait,
    /// The path to the root through this parent, or else the time since which there has been none.
    path: Result<RootPath, Instant>,
    /// The serial number of the latest status from the parent.
    serial: u64,
}

/// What the child is waiting for from its parent.
#[derive(Clone, Copy, PartialEq)]
pub enum ParentWait {
    Nothing,
    /// Any message, as a sign of life after the packets that were sent at this time.
    AnyMessage(Instant),
    /// The answer to a `ChildStatus`. The parent has been silent since this time.
    Status(Instant),
    /// The answer has timed out. The child keeps the edge while it searches for another parent.
    Overdue,
}

impl Parent {
    pub fn path(&self) -> Option<RootPath> {
        self.path.ok().filter(|_| self.wait != ParentWait::Overdue)
    }
}

impl Tree {
    fn parent_mut(&mut self, from: Contact) -> Option<&mut Parent> {
        match &mut self.role {
            TreeRole::Child(parent) if parent.contact.peer == from.peer => Some(parent),
            _ => None,
        }
    }

    /// Returns whether `from` is the parent, and if so records that the parent is alive.
    pub(super) fn record_parent_contact(&mut self, from: Contact) -> bool {
        let Some(parent) = self.parent_mut(from) else {
            return false;
        };
        if std::mem::replace(&mut parent.wait, ParentWait::Nothing) == ParentWait::Overdue {
            self.parent_timeout = (self.parent_timeout * 2).min(MAX_PARENT_TIMEOUT);
        }
        true
    }

    pub(super) fn handle_parent_status(
        &mut self,
        now: Instant,
        from: Contact,
        status: ParentStatus,
    ) {
        let parent = self.parent_mut(from);
        let Some(parent) = parent.filter(|parent| parent.edge == status.edge) else {
            return self.send(from, Message::Leave(status.edge));
        };
        if (from.boot, status.serial) <= (parent.contact.boot, parent.serial) {
            return;
        }
        (parent.contact.boot, parent.serial) = (from.boot, status.serial);
        parent.path = status.path.ok_or(parent.path.err().unwrap_or(now));
        self.record_parent_contact(from);
        self.outputs.push_back(Output::TickPhase(status.phase));
        if let Some(path) = status.path {
            self.outputs.push_back(Output::LeaderHint(path.leader));
        }
        if status.halting {
            self.halt();
        }
    }

    pub(super) fn handle_detach(&mut self, from: Contact, edge: EdgeId) {
        if let Some(parent) = self.parent_mut(from)
            && parent.edge == edge
        {
            self.role = TreeRole::Orphan;
        }
    }

    /// Moves to `node`, which offers to accept `request`, if this node needs a parent or gains by the move:
    /// `node` is its ideal parent, or lets it stop being a leaf.
    pub(super) fn handle_offer(
        &mut self,
        now: Instant,
        from: Contact,
        node: NodeId,
        request: AttachRequest,
        context: &TreeContext,
    ) {
        let is_better = match &self.role {
            TreeRole::Root(_) => false,
            TreeRole::Orphan => true,
            TreeRole::Child(parent) => {
                let is_same =
                    parent.contact.peer == from.peer && parent.request.leaf == request.leaf;
                let is_ideal = node == self.position.ideal_parent(context);
                let is_better_place = !request.leaf && (is_ideal || parent.request.leaf);
                !is_same && (self.search.is_some() || is_better_place)
            }
        };
        if !is_better || request.node != self.position.node || self.halting {
            return;
        }
        debug!(%node, request.leaf, "moving to a new parent");
        let reason = match (&self.role, self.search_reason()) {
            (TreeRole::Child(_), Some(SearchReason::NoPath)) => ReparentReason::NoPath,
            (TreeRole::Child(parent), _) if parent.wait == ParentWait::Overdue => {
                ReparentReason::Silence
            }
            (TreeRole::Child(_), _) => ReparentReason::Rebalance,
            _ => ReparentReason::Dropped,
        };
        if let Some(from) = self.last_parent.replace(node)
            && from != node
        {
            let to = node;
            self.last_reparent = Some((Reparent { from, to, reason }, now));
        }
        if request.leaf {
            self.drop_children(|_| true);
        }
        self.leave_parent();
        self.serial += 1;
        self.role = TreeRole::Child(Box::new(Parent {
            node,
            contact: from,
            edge: EdgeId(self.serial),
            request,
            queue: HopQueue::default(),
            is_status_due: true,
            wait: ParentWait::Nothing,
            path: Err(now),
            serial: 0,
        }));
        self.search = None;
    }

    pub(super) fn leave_parent(&mut self) {
        if let TreeRole::Child(parent) = std::mem::replace(&mut self.role, TreeRole::Orphan) {
            self.send(parent.contact, Message::Leave(parent.edge));
        }
    }

    /// Makes a status due, and asks the ideal parent to take this node back. A node that has promised to stay
    /// a leaf also asks the leader and a random node with a lower id, under either of which it could have
    /// children again.
    pub(super) fn tick_parent(&mut self, context: &TreeContext) {
        self.parent_timeout = self.parent_timeout.mul_f32(0.7).max(MIN_PARENT_TIMEOUT);
        let TreeRole::Child(parent) = &mut self.role else {
            return;
        };
        parent.is_status_due = true;
        let (current, is_leaf) = (parent.node, parent.request.leaf);
        let ideal = Some(self.position.ideal_parent(context))
            .filter(|&node| (node != current || is_leaf) && !context.is_suspect_or_down(node));
        let lower = (is_leaf && self.search.is_none())
            .then(|| self.position.random_lower_node(&mut self.rng))
            .flatten();
        let leader = is_leaf.then_some(context.leader());
        let request = AttachRequest {
            node: self.position.node,
            leaf: false,
            may_displace: is_leaf,
        };
        for node in [ideal, lower, leader].into_iter().flatten() {
            self.request_attach(node, request, context);
        }
    }

    fn request_attach(&mut self, node: NodeId, request: AttachRequest, context: &TreeContext) {
        if let Some(contact) = self.position.contact(node, context) {
            self.send(contact, Message::AttachRequest(request));
        }
    }

    pub(super) fn parent_deadline(&self) -> Option<Instant> {
        let TreeRole::Child(parent) = &self.role else {
            return None;
        };
        match parent.wait {
            ParentWait::AnyMessage(since) => Some(since + SEND_STATUS_AFTER),
            ParentWait::Status(since) => Some(since + self.parent_timeout + self.timeout_margin),
            ParentWait::Nothing | ParentWait::Overdue => None,
        }
    }

    pub fn check_parent_deadline(&mut self, now: Instant) {
        if self.parent_deadline().is_some_and(|due| now >= due)
            && let TreeRole::Child(parent) = &mut self.role
        {
            if let ParentWait::AnyMessage(_) = parent.wait {
                parent.wait = ParentWait::Status(now - SEND_STATUS_AFTER);
                parent.is_status_due = true;
            } else {
                parent.wait = ParentWait::Overdue;
                self.outputs.push_back(Output::Silent(parent.node));
            }
        }
    }

    /// Starts, continues or ends the search for a parent, as the role requires.
    pub(super) fn search_for_parent(&mut self, now: Instant, context: &TreeContext) {
        let search_reason = match &self.role {
            _ if self.halting => None,
            TreeRole::Root(_) => None,
            TreeRole::Orphan => match self.search_reason() {
                Some(reason) => Some(reason.max(SearchReason::Newcomer)),
                None => Some(SearchReason::Orphaned),
            },
            TreeRole::Child(parent) if parent.wait == ParentWait::Overdue => {
                Some(SearchReason::Orphaned)
            }
            TreeRole::Child(parent) => {
                let is_too_long = |since| now >= since + NO_PATH_TIMEOUT + self.timeout_margin;
                parent
                    .path
                    .is_err_and(is_too_long)
                    .then_some(SearchReason::NoPath)
            }
        };
        if self.search_reason() != search_reason {
            self.search = search_reason.map(|reason| ParentSearch::new(now, reason));
        }
        if let Some(search) = &mut self.search
            && now >= search.next_round
        {
            let (margin, rng) = (self.timeout_margin, &mut self.rng);
            for (node, request) in search.next_requests(now, margin, &self.position, context, rng) {
                self.request_attach(node, request, context);
            }
        }
    }

    /// Sends the status, if due, and then the queued packets. The status goes first, so that the parent knows
    /// the subtree and can route the answers to those packets.
    pub(super) fn flush_parent(&mut self, now: Instant, context: &TreeContext) {
        let TreeRole::Child(parent) = &mut self.role else {
            return;
        };
        let mut send = |message| {
            self.outputs
                .push_back(Output::Send(parent.contact, message))
        };
        if std::mem::take(&mut parent.is_status_due) {
            self.serial += 1;
            send(Message::ChildStatus(ChildStatus {
                edge: parent.edge,
                serial: self.serial,
                request: parent.request,
                subtree: self.subtree.clone(),
                member_list_version: context.member_list.version(),
            }));
            parent.wait = match parent.wait {
                ParentWait::Nothing => ParentWait::Status(now),
                ParentWait::AnyMessage(since) => ParentWait::Status(since),
                waiting => waiting,
            };
        }
        if !parent.queue.is_empty() {
            parent.queue.drain(true, send);
            if parent.wait == ParentWait::Nothing {
                parent.wait = ParentWait::AnyMessage(now);
            }
        }
    }
}
