//! The search for a parent: which nodes to ask, and when.

use std::time::{Duration, Instant};

use banyan_base::NodeId;

use super::TreeContext;
use super::message::AttachRequest;
use crate::{Contact, TICK};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// How long a node that has just joined asks only its ideal parent, which may have just joined too.
const NEWCOMER_WAIT: Duration = Duration::from_millis(600);
/// After searching for this long, a node also asks the leader to be its parent. It also asks any node that is
/// full to make room by dropping an adopted child with a higher id.
const DISPLACE_AFTER: Duration = Duration::from_millis(600);
/// After searching for this long, a node also asks nodes with higher ids than its own. It then offers to give
/// up its children, because a leaf can have any parent without forming a loop.
const LEAF_AFTER: Duration = Duration::from_secs(3);
const ANCESTORS_PER_ROUND: usize = 3;
const RANDOM_CANDIDATES_PER_ROUND: usize = 3;
/// The most draws for each random node to ask. A draw is discarded if its node is suspect or down.
const DRAWS_PER_CANDIDATE: usize = 8;

/// Why a node searches for a parent, from the least urgent reason to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SearchReason {
    /// The parent answers, but has had no path to the root for a while. The other nodes probably have no path
    /// either.
    NoPath,
    /// The node has just joined.
    Newcomer,
    /// The parent is gone or silent.
    Orphaned,
}

/// A node's ideal place in the tree, and the possible parents that it was told of when it joined.
#[derive(Clone, Debug)]
pub struct TreePosition {
    pub node: NodeId,
    pub fanout: u32,
    /// Possible parents and their addresses, for use while the member list is missing or out of date.
    pub hints: Vec<(NodeId, Contact)>,
}

impl TreePosition {
    pub fn ideal_parent(&self, context: &TreeContext) -> NodeId {
        let ideal = self.node.ideal_parent(self.fanout);
        ideal.unwrap_or(context.leader())
    }

    /// The identity and address of the agent that has the id `node`, from that agent's latest known boot.
    ///
    /// Three sources may disagree on which agent has the id. The mesh's news of the leader is trusted first,
    /// as the member list may be out of date. Next comes the member list, and last [`Self::hints`].
    pub fn contact(&self, node: NodeId, context: &TreeContext) -> Option<Contact> {
        let leader = context.mesh.leader();
        let leader = (leader.node == node).then_some(leader.contact);
        let listed = context.member_list.get(node).map(|member| member.contact);
        let hints = self.hints.iter();
        let hinted = hints.filter_map(|&(id, contact)| (id == node).then_some(contact));
        let current_peer = leader.or(listed).map(|contact| contact.peer);
        let known = hinted.chain(listed).chain(leader);
        known
            .filter(|contact| current_peer.is_none_or(|peer| peer == contact.peer))
            .max_by_key(|contact| contact.boot)
    }

    /// A random id below this node's own. The top level of the ideal tree is chosen with probability 1/2, the
    /// next with 1/4 and so on. The deepest level with such ids takes the remaining probability.
    pub fn random_lower_node(&self, rng: &mut fastrand::Rng) -> Option<NodeId> {
        let mut level = 0..self.fanout;
        while level.end < self.node.0 && rng.bool() {
            level = level.end..(level.end + 1).saturating_mul(self.fanout);
        }
        rng.choice(level.start..level.end.min(self.node.0))
            .map(NodeId)
    }
}

/// A search for a parent. It runs in rounds, with a growing pause between them.
pub struct ParentSearch {
    pub reason: SearchReason,
    pub next_round: Instant,
    began: Instant,
    backoff: Duration,
}

impl ParentSearch {
    pub fn new(now: Instant, reason: SearchReason) -> Self {
        Self {
            reason,
            next_round: now,
            began: now,
            backoff: FIRST_BACKOFF,
        }
    }

    /// The nodes to ask in this round, each with its request. Also schedules the next round.
    pub fn next_requests(
        &mut self,
        now: Instant,
        margin: Duration,
        position: &TreePosition,
        context: &TreeContext,
        rng: &mut fastrand::Rng,
    ) -> Vec<(NodeId, AttachRequest)> {
        let age = (now - self.began).saturating_sub(margin);
        let pause = match self.reason {
            SearchReason::NoPath => TICK,
            SearchReason::Newcomer | SearchReason::Orphaned => self.backoff,
        };
        self.next_round = now + margin + pause;
        self.backoff = self.backoff.mul_f32(1.5).min(TICK);

        let request = AttachRequest {
            node: position.node,
            leaf: false,
            may_displace: age >= DISPLACE_AFTER,
        };
        let ideal = position.ideal_parent(context);
        if self.reason == SearchReason::Newcomer
            && age < NEWCOMER_WAIT
            && !context.is_suspect_or_down(ideal)
        {
            return vec![(ideal, request)];
        }
        // After a network partition this node's view is stale, and nodes that it counts as suspect or down
        // may be alive. So a long search asks those too.
        let is_long_search = age >= LEAF_AFTER;
        let seems_up = |node: &NodeId| !context.is_suspect_or_down(*node);
        let mut nodes = Vec::new();
        let mut random_count = 1;
        if self.reason != SearchReason::NoPath {
            let leader = context.leader();
            let above = position.node.ancestors(position.fanout).chain([leader]);
            nodes.extend(above.filter(seems_up).take(ANCESTORS_PER_ROUND));
            let hinted = rng.choice(&position.hints).map(|hint| hint.0);
            nodes.extend(hinted.filter(|&node| node < position.node));
            nodes.extend(request.may_displace.then_some(leader));
            random_count = RANDOM_CANDIDATES_PER_ROUND;
        }
        let draws = std::iter::repeat_with(|| position.random_lower_node(rng))
            .take(DRAWS_PER_CANDIDATE * random_count)
            .flatten()
            .filter(|node| is_long_search || seems_up(node));
        nodes.extend(draws.take(random_count));
        nodes.sort();
        nodes.dedup();

        let mut requests = Vec::from_iter(nodes.into_iter().map(|node| (node, request)));
        if is_long_search {
            let hinted = rng.choice(&position.hints).map(|hint| hint.0);
            let id_limit = context.member_list.id_limit().0;
            let anyone = (0..random_count).map(|_| rng.choice(0..id_limit).map(NodeId));
            for node in anyone.chain([hinted]).flatten() {
                let leaf = node > position.node;
                requests.push((node, AttachRequest { leaf, ..request }));
            }
        }
        requests.retain(|&(node, _)| node != position.node);
        requests
    }
}
