//! Keeps the council at its size. To replace a voter, the leader recruits a learner, lets it catch up,
//! promotes it, and only then removes the old voter. A *usable* node is one that can take jobs now: see
//! `Presence::usable`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use banyan_overlay::{Contact, PeerId};
use banyan_protocol::Direct;
use banyan_raft::{MemberChange, MemberId};
use banyan_sched::ClusterVersion;
use banyan_state::{ClusterEvent, Command, Service};
use tracing::info;

use super::eligibility::{Eligibility, largest_odd};
use crate::address_book::contact_of;
use crate::leader::context::{Context, InFlight};
use crate::leader::nodes::presence::Presence;

/// How often the leader checks the membership while a change to it is needed or under way.
const RETRY_EVERY: Duration = Duration::from_millis(20);
const INVITE_EVERY: Duration = Duration::from_millis(250);
/// How long a new leader waits for the other founders before it replaces them.
const FOUNDER_WAIT: Duration = Duration::from_secs(2);
/// How long a new leader waits for more nodes before it makes the council smaller.
const SHRINK_WAIT: Duration = Duration::from_secs(10);
/// A recruit is replaced by another if it does not answer, or does not catch up, within these times.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(120);

/// The nodes to which waiting calls have asked to move services.
pub type ServiceMoves = BTreeMap<Service, NodeId>;

/// How much a Raft member is worth keeping, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum MemberFitness {
    /// Its node is down or gone, or has lost its log.
    Lost,
    /// Its node should not vote.
    Unwanted,
    Good,
}

#[derive(Clone, Copy)]
struct MemberStatus {
    id: MemberId,
    node: Option<NodeId>,
    votes: bool,
    fitness: MemberFitness,
}

impl MemberStatus {
    fn is_lost(&self) -> bool {
        self.fitness == MemberFitness::Lost
    }

    fn is_good(&self) -> bool {
        self.fitness == MemberFitness::Good
    }
}

/// A node that is being added to the Raft membership as a learner or a voter.
struct Recruit {
    since: Instant,
    invited_at: Option<Instant>,
}

#[derive(Default)]
pub struct Reconfigurer {
    eligibility: Eligibility,
    events: Vec<ClusterEvent>,
    /// Members whose agents have said that they no longer have that replica.
    missing_replicas: BTreeSet<MemberId>,
    recruits: BTreeMap<NodeId, Recruit>,
    /// Recruits that failed, and are tried again only when no other node is available.
    failed_recruits: NodeSet,
    is_complete: bool,
    retry_at: Option<Instant>,
    in_flight: InFlight,
}

impl Reconfigurer {
    /// Whether the council has as many working voters as the nodes allow.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.retry_at
    }

    /// The error message for a node that may not own the service, or `None` if it may.
    pub fn ownership_refusal(
        &self,
        cx: &Context,
        service: Service,
        node: NodeId,
    ) -> Option<String> {
        let state = cx.state;
        let reason = self.eligibility.reason_not_to_own(state, service, node)?;
        Some(format!("{} {reason}", state.nodes().name(node)))
    }

    pub fn handle_configured(&mut self) {
        self.eligibility = Eligibility::default();
    }

    /// Takes the events that say which nodes have begun or ceased to vote, and why.
    pub fn take_events(&mut self) -> impl Iterator<Item = ClusterEvent> {
        self.events.drain(..)
    }

    /// The node's Raft member, if it has one that is caught up.
    pub fn caught_up_member(&self, cx: &Context, node: NodeId) -> Option<MemberId> {
        self.members(cx)
            .into_iter()
            .find(|member| member.node == Some(node) && cx.replica.is_caught_up(member.id))
            .map(|member| member.id)
    }

    /// Records that `peer` no longer has the replica of `member`. Returns whether that was not yet known.
    pub fn handle_missing_replica(&mut self, cx: &Context, member: MemberId, peer: PeerId) -> bool {
        let known = cx.state.council().members().get(&member);
        known.is_some_and(|known| known.peer == Some(peer)) && self.missing_replicas.insert(member)
    }

    pub fn advance(&mut self, cx: &mut Context, presence: &Presence, moves: &ServiceMoves) {
        self.eligibility
            .update(cx.state, presence, moves.get(&Service::Kvs).copied());
        let is_busy = !self.in_flight.is_idle(cx)
            || cx.replica.is_reconfiguring()
            || self.bind_founders(cx)
            || self.propose_upgrade(cx, presence);
        let has_work = is_busy || self.step_membership(cx, presence.usable(), moves);
        self.is_complete &= !is_busy;
        self.retry_at = (has_work || !moves.is_empty()).then(|| cx.now + RETRY_EVERY);
    }

    fn may_vote(&self, cx: &Context, node: NodeId) -> bool {
        let reason = self.eligibility.reason_not_to_vote(cx.state, node);
        reason.is_none()
    }

    fn members(&self, cx: &Context) -> Vec<MemberStatus> {
        let nodes = cx.state.nodes();
        let members = cx.state.council().members().iter().map(|(&id, member)| {
            let node = member.peer.and_then(|peer| nodes.node_of_peer(peer));
            let is_alive =
                cx.replica.is_caught_up(id) || node.is_some_and(|node| nodes.is_up(node));
            // An agent has one replica. The leader sends nothing to itself, so it would never be told that
            // its own earlier member is missing.
            let is_own_earlier =
                member.peer == Some(cx.overlay.contact().peer) && id != cx.replica.id();
            let is_missing = is_own_earlier || self.missing_replicas.contains(&id);
            let fitness = match node {
                _ if !is_alive || is_missing => MemberFitness::Lost,
                Some(node_id) if !self.may_vote(cx, node_id) => MemberFitness::Unwanted,
                _ => MemberFitness::Good,
            };
            MemberStatus {
                id,
                node,
                votes: member.is_voter,
                fitness,
            }
        });
        members.collect()
    }

    /// Proposes to record each founder's peer id. Returns whether any founder is still to be waited for.
    fn bind_founders(&mut self, cx: &mut Context) -> bool {
        let mut is_waiting = false;
        let members = cx.state.council().members().iter();
        for (&id, _) in members.filter(|(_, member)| member.peer.is_none()) {
            let own = (id == cx.replica.id()).then(|| cx.overlay.contact());
            is_waiting |= match own.or(cx.addresses.get(id)) {
                Some(Contact { peer, .. }) => {
                    self.in_flight.propose(cx, Command::BindFounder(id, peer))
                }
                None => cx.now < cx.leading_since + FOUNDER_WAIT,
            };
        }
        is_waiting
    }

    /// Proposes the highest cluster version that every replica supports, if that is an upgrade, and returns
    /// whether it did. A founder that was never heard from has no replica, and does not count.
    fn propose_upgrade(&mut self, cx: &mut Context, presence: &Presence) -> bool {
        let version_of = |peer| presence.version_of(cx.state.nodes().node_of_peer(peer)?);
        let lowest = cx.replica_peers().map(version_of).min().flatten();
        let supported = lowest.min(Some(ClusterVersion::LATEST));
        let upgrade = supported.filter(|&version| version > cx.state.version());
        upgrade.is_some_and(|version| self.in_flight.propose(cx, Command::Upgrade(version)))
    }

    /// Takes one step toward the wanted voters and learners. Returns whether there is more to do.
    ///
    /// Each call works out the goal afresh, so a new leader can continue a change that another has begun:
    /// 1. How many voters the council should have, and how many must work for it to count as complete.
    /// 2. Which nodes should become voters, and which need a replica only to own a service.
    /// 3. Remove one member that is not needed or, if there is none, advance the nodes of step 2.
    ///
    /// For example, voter C of A, B and C goes down, and D is usable. Only two voters are good, so D is
    /// invited, added as a learner and promoted. That makes four voters, and C is removed as the surplus one.
    fn step_membership(
        &mut self,
        cx: &mut Context,
        usable: &NodeSet,
        moves: &ServiceMoves,
    ) -> bool {
        let (node_table, members) = (cx.state.nodes(), self.members(cx));
        let requested_owner = |service| {
            let node = moves.get(&service).copied();
            node.filter(|&node| self.ownership_refusal(cx, service, node).is_none())
        };
        // The leader owns `kvs`, so a request to move that service names the next leader.
        let next_leader = requested_owner(Service::Kvs);
        let next_owners = Service::MOVABLE.map(requested_owner);
        let voters = Vec::from_iter(members.iter().filter(|member| member.votes).copied());
        let good = Vec::from_iter(voters.iter().filter(|voter| voter.is_good()));
        let limit = cx.state.settings().council as usize;
        let count_eligible = |nodes| self.eligibility.count_eligible(cx.state, nodes);
        // A good voter can be missing from the node table, such as a founder that has yet to register.
        let unlisted = good.iter().filter(|voter| voter.node.is_none()).count();
        // Nodes that are down count too, so that an outage does not shrink the council.
        let size = largest_odd((count_eligible(node_table.all()) + unlisted).min(limit));
        let working = good.iter().filter(|voter| {
            cx.replica.is_caught_up(voter.id)
                && voter.node.is_some_and(|node| usable.contains(node))
        });
        // To count as complete, the council needs no more working voters than there are usable nodes. A
        // council that is still growing stops at an odd size: with two usable nodes out of three, one working
        // voter is enough.
        let in_reach = size.min(count_eligible(usable));
        let needed = match voters.len() < size {
            true => largest_odd(in_reach),
            false => in_reach,
        };
        let has_enough = working.count() >= needed;

        let voting: NodeSet = good.iter().filter_map(|voter| voter.node).collect();
        // Only a voter can lead, so the next leader is recruited even if the council is full. Another voter
        // then becomes surplus.
        let mut recruits = Vec::from_iter(next_leader.filter(|&node| !voting.contains(node)));
        let missing = size.saturating_sub(good.len() + recruits.len());
        let pool = &(usable - &voting) - &recruits.iter().copied().collect();
        recruits.extend(self.choose_recruits(cx, &pool, missing));
        // A council of even size is less safe than one with a voter fewer.
        if voters.len() < size
            && (voters.len() + recruits.len()).is_multiple_of(2)
            && next_leader.is_none()
        {
            recruits.pop();
        }
        // The owner of a movable service needs a replica, but no vote.
        let owners = Service::MOVABLE.map(|service| cx.state.council().pinned_owner(service));
        let followers = next_owners.into_iter().chain(owners).flatten();
        let followers = followers.filter(|&node| usable.contains(node) && !voting.contains(node));
        let learners: BTreeSet<_> = recruits.iter().copied().chain(followers).collect();

        // A node to which a service was moved on request (a pinned owner) keeps its replica even while its
        // node is not usable, unless the member is lost.
        let is_needed = |node| learners.contains(&node) || owners.contains(&Some(node));
        let is_unneeded_learner = |member: &&MemberStatus| {
            !member.votes && (member.is_lost() || !member.node.is_some_and(is_needed))
        };
        let surplus = self.surplus_voter(cx, &voters, size, next_leader);
        self.is_complete = has_enough && recruits.is_empty() && surplus.is_none();
        self.recruits.retain(|node, _| learners.contains(node));
        let unneeded_learner = members.iter().find(is_unneeded_learner);
        if let Some(member) = surplus.as_ref().or(unneeded_learner) {
            self.remove_member(cx, member, &voters, next_leader);
            return true;
        }
        let mut has_work = false;
        for node in learners {
            let is_live = |member: &&MemberStatus| member.node == Some(node) && !member.is_lost();
            let member = members.iter().find(is_live).map(|member| member.id);
            has_work |= self.advance_recruit(cx, node, member, recruits.contains(&node));
        }
        has_work || !self.is_complete
    }

    /// Picks up to `count` nodes of `pool`: the current recruits first, then the lowest node ids.
    fn choose_recruits(&mut self, cx: &Context, pool: &NodeSet, count: usize) -> Vec<NodeId> {
        let current: NodeSet = self.recruits.keys().copied().collect();
        let fresh = pool - &self.failed_recruits;
        let tiers = [&fresh & &current, &fresh - &current];
        let candidates = tiers.iter().flat_map(NodeSet::iter);
        let eligible = candidates.filter(|&node| self.may_vote(cx, node));
        let chosen = Vec::from_iter(eligible.take(count));
        if chosen.len() < count {
            self.failed_recruits = NodeSet::default();
        }
        chosen
    }

    /// The voter to remove, if there are too many. The voters that remain must have a caught-up majority. A
    /// voter that is not `Lost` is removed only if `size` `Good` voters remain, or to make the number of
    /// voters odd.
    fn surplus_voter(
        &self,
        cx: &Context,
        voters: &[MemberStatus],
        size: usize,
        next_leader: Option<NodeId>,
    ) -> Option<MemberStatus> {
        let limit = cx.state.settings().council as usize;
        let is_unwanted = |voter: &MemberStatus| voter.fitness == MemberFitness::Unwanted;
        let is_odd = voters.len() % 2 == 1;
        let is_shrinking = size < limit && voters.len() <= limit && is_odd;
        let may_wait = cx.now < cx.leading_since + SHRINK_WAIT && !voters.iter().any(is_unwanted);
        if voters.len() <= size || (is_shrinking && may_wait) {
            return None;
        }
        let keeps_up = |voter: &MemberStatus| cx.replica.is_caught_up(voter.id);
        let worst = *voters.iter().min_by_key(|voter| {
            let is_next_leader = voter.node.is_some() && voter.node == next_leader;
            let role = (is_next_leader, voter.id == cx.replica.id());
            (voter.fitness, keeps_up(voter), role, Reverse(voter.node))
        })?;
        let others = || voters.iter().filter(|voter| voter.id != worst.id);
        let has_quorum = others().filter(|voter| keeps_up(voter)).count() > (voters.len() - 1) / 2;
        let has_enough = others().filter(|voter| voter.is_good()).count() >= size;
        (has_quorum && (worst.is_lost() || has_enough || !is_odd)).then_some(worst)
    }

    fn remove_member(
        &mut self,
        cx: &mut Context,
        member: &MemberStatus,
        voters: &[MemberStatus],
        next_leader: Option<NodeId>,
    ) {
        let id = member.id;
        if id == cx.replica.id() {
            let is_able =
                |voter: &&MemberStatus| voter.id != id && cx.replica.is_caught_up(voter.id);
            let preference = |voter: &&MemberStatus| (voter.fitness, voter.node == next_leader);
            if let Some(transferee) = voters.iter().filter(is_able).max_by_key(preference) {
                cx.replica.transfer_leader(transferee.id);
            }
        } else if cx.propose_member_change(MemberChange::Remove(id), None) {
            let name = contact_of(id, cx.state, cx.addresses)
                .and_then(|contact| cx.state.nodes().node_of_peer(contact.peer))
                .map_or("an absent member", |node| cx.state.nodes().name(node));
            info!("{name} leaves the council");
            if let Some(node) = member.node.filter(|_| member.votes) {
                let reason = match member.fitness {
                    MemberFitness::Lost => Some("is down, or has lost its log"),
                    _ => self.eligibility.reason_not_to_vote(cx.state, node),
                };
                let reason = reason.unwrap_or("is one too many");
                let cause = format!("it votes no more, as it {reason}");
                self.events.push(ClusterEvent::new("council", node, cause));
            }
            self.missing_replicas.remove(&id);
            self.in_flight.track_proposed(cx);
        }
    }

    /// Brings a node one step nearer to being a learner or, with `to_vote`, a voter. Returns whether it has
    /// steps left.
    fn advance_recruit(
        &mut self,
        cx: &mut Context,
        node_id: NodeId,
        member: Option<MemberId>,
        to_vote: bool,
    ) -> bool {
        let has_steps = to_vote || member.is_none();
        let Some((node, _)) = cx.state.nodes().get(node_id).filter(|_| has_steps) else {
            return false;
        };
        let recruit = self.recruits.entry(node_id).or_insert(Recruit {
            since: cx.now,
            invited_at: None,
        });
        if cx.now >= recruit.since + member.map_or(ANSWER_TIMEOUT, |_| CATCH_UP_TIMEOUT) {
            self.recruits.remove(&node_id);
            self.failed_recruits.insert(node_id);
            return true;
        }
        let peer = node.contact.peer;
        let is_new = |id: &MemberId| {
            !cx.state.council().excludes(*id, peer)
                && !cx.state.council().members().contains_key(id)
        };
        let change = match (member, cx.addresses.member_of(peer).filter(is_new)) {
            (Some(id), _) if cx.replica.is_caught_up(id) => Some(MemberChange::Promote(id)),
            (Some(_), _) => None,
            (None, Some(id)) => Some(MemberChange::AddLearner(id)),
            (None, None) => {
                let invited_at = recruit.invited_at;
                if invited_at.is_none_or(|at| cx.now >= at + INVITE_EVERY) {
                    recruit.invited_at = Some(cx.now);
                    cx.send_direct(node.contact, Direct::Recruit);
                }
                None
            }
        };
        if change.is_some_and(|change| cx.propose_member_change(change, Some(peer))) {
            if member.is_some() {
                info!("{} joins the council", node.name);
                let cause = "it votes, as the council lacked a voter";
                let event = ClusterEvent::new("council", node_id, cause);
                self.events.push(event);
            } else {
                info!("{} begins to follow the log", node.name);
            }
            self.in_flight.track_proposed(cx);
        }
        true
    }
}
