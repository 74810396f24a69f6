//! Keeping the council at its size: recruit a learner, let it catch up, promote it, and only
//! then remove the voter that it replaces.

mod eligibility;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use banyan_kvs::{MemberChange, MemberId};
use banyan_overlay::{PeerId, Rank, RankSet};
use banyan_sched::ClusterVersion;
use tracing::info;

use self::eligibility::Eligibility;
use super::presence::Presence;
use super::services::Moves;
use super::{Context, Gate};
use crate::core::log::contact_of;
use crate::protocol::Direct;
use crate::state::{Command, Note, Service};

/// How often the leader looks again while the council is not as it should be.
const RETRY_EVERY: Duration = Duration::from_millis(20);
const INVITE_EVERY: Duration = Duration::from_millis(250);
/// How long a new leader waits for the other founders before it replaces them.
const FOUNDER_WAIT: Duration = Duration::from_secs(2);
/// How long a new leader waits for more nodes before it makes the council smaller.
const SHRINK_WAIT: Duration = Duration::from_secs(10);
/// A recruit that has not answered, or not caught up, in these times gives way to another.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(120);

/// How much a member is worth keeping, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// Its node is down or gone, or has lost its log.
    Lost,
    /// Its node should not vote.
    Unwanted,
    Good,
}

#[derive(Clone, Copy)]
struct Member {
    id: MemberId,
    rank: Option<Rank>,
    votes: bool,
    standing: Standing,
}

struct Courtship {
    since: Instant,
    invited: Option<Instant>,
}

pub struct Seats {
    leading_since: Instant,
    eligibility: Eligibility,
    notes: Vec<Note>,
    vacant: BTreeSet<MemberId>,
    courting: BTreeMap<Rank, Courtship>,
    /// Recruits that failed, and are tried again only when there is no other.
    passed_over: RankSet,
    is_complete: bool,
    retry_at: Option<Instant>,
    gate: Gate,
}

fn largest_odd(limit: usize) -> usize {
    limit.saturating_sub(1) / 2 * 2 + 1
}

impl Seats {
    pub fn new(now: Instant) -> Self {
        let (eligibility, notes, vacant, courting, passed_over, gate) = Default::default();
        Self {
            leading_since: now,
            eligibility,
            notes,
            vacant,
            courting,
            passed_over,
            is_complete: false,
            retry_at: None,
            gate,
        }
    }

    /// Whether the council has as many working voters as the nodes allow.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Why the node may not own a service, as a sentence.
    pub fn objection(&self, cx: &Context, service: Service, rank: Rank) -> Option<String> {
        let clause = self.eligibility.against_owning(cx.state, service, rank)?;
        Some(format!("{} {clause}", cx.state.nodes.name(rank)))
    }

    pub fn handle_configured(&mut self) {
        self.eligibility = Eligibility::default();
    }

    /// Who has begun or ceased to vote, and why.
    pub fn take_notes(&mut self) -> impl Iterator<Item = Note> {
        self.notes.drain(..)
    }

    /// The node's member of the log, if it keeps up.
    pub fn caught_up_member(&self, cx: &Context, rank: Rank) -> Option<MemberId> {
        self.members(cx)
            .into_iter()
            .find(|member| member.rank == Some(rank) && cx.replica.is_caught_up(member.id))
            .map(|member| member.id)
    }

    /// Says whether that is news.
    pub fn handle_vacancy(&mut self, cx: &Context, member: MemberId, peer: PeerId) -> bool {
        cx.state
            .council
            .seats()
            .get(&member)
            .is_some_and(|seat| seat.peer == Some(peer))
            && self.vacant.insert(member)
    }

    pub fn settle(&mut self, cx: &mut Context, presence: &Presence, moves: &Moves) {
        self.eligibility
            .review(cx.state, presence, moves.get(&Service::Kvs).copied());
        let is_busy = !self.gate.is_open(cx)
            || cx.replica.is_changing()
            || self.bind_founders(cx)
            || self.upgrade(cx, presence);
        let has_work = is_busy || self.step(cx, presence.usable(), moves);
        self.is_complete &= !is_busy;
        self.retry_at = (has_work || !moves.is_empty()).then(|| cx.now + RETRY_EVERY);
    }

    fn is_allowed(&self, cx: &Context, rank: Rank) -> bool {
        self.eligibility.against_vote(cx.state, rank).is_none()
    }

    fn members(&self, cx: &Context) -> Vec<Member> {
        let members = cx.state.council.seats().iter().map(|(&id, seat)| {
            let rank = seat.peer.and_then(|peer| cx.state.nodes.of_peer(peer));
            let is_alive = cx.replica.is_caught_up(id)
                || rank.is_some_and(|rank| cx.state.nodes.up().contains(rank));
            let standing = match rank {
                _ if !is_alive || self.vacant.contains(&id) => Standing::Lost,
                Some(rank) if !self.is_allowed(cx, rank) => Standing::Unwanted,
                _ => Standing::Good,
            };
            Member {
                id,
                rank,
                votes: seat.votes,
                standing,
            }
        });
        members.collect()
    }

    /// Records who the founders are, and says whether there is any to wait for.
    fn bind_founders(&mut self, cx: &mut Context) -> bool {
        let mut is_waiting = false;
        for (&id, _) in cx
            .state
            .council
            .seats()
            .iter()
            .filter(|(_, seat)| seat.peer.is_none())
        {
            let own = (id == cx.replica.id()).then(|| cx.overlay.contact());
            is_waiting |= match own.or(cx.book.get(id)) {
                Some(contact) => self.gate.propose(cx, Command::Bind(id, contact.peer)),
                None => cx.now < self.leading_since + FOUNDER_WAIT,
            };
        }
        is_waiting
    }

    /// Proposes the highest version that every holder of the log supports, and says whether it has.
    /// A founder that was never heard from holds no log.
    fn upgrade(&mut self, cx: &mut Context, presence: &Presence) -> bool {
        let holders = (cx.state.council.seats().values()).filter_map(|seat| seat.peer);
        let versions = holders.map(|peer| presence.version_of(cx.state.nodes.of_peer(peer)?));
        let supported = versions.min().flatten().min(Some(ClusterVersion::LATEST));
        (supported.filter(|&version| version > cx.state.version()))
            .is_some_and(|version| self.gate.propose(cx, Command::Upgrade(version)))
    }

    /// Takes the next step toward the council that there should be, and says whether there is one.
    fn step(&mut self, cx: &mut Context, usable: &RankSet, moves: &Moves) -> bool {
        let (nodes, members) = (&cx.state.nodes, self.members(cx));
        let wish = |service| {
            moves
                .get(&service)
                .copied()
                .filter(|&rank| self.objection(cx, service, rank).is_none())
        };
        let (next_leader, next_owners) = (wish(Service::Kvs), Service::MOVABLE.map(wish));
        let voters: Vec<_> = members
            .iter()
            .filter(|member| member.votes)
            .copied()
            .collect();
        let good: Vec<_> = voters
            .iter()
            .filter(|voter| voter.standing == Standing::Good)
            .collect();
        let limit = cx.state.settings.council as usize;
        let listed = |ranks| self.eligibility.count_listed(cx.state, ranks);
        let unlisted = good.iter().filter(|voter| voter.rank.is_none()).count();
        let size = largest_odd((listed(nodes.all()) + unlisted).min(limit));
        let working = good.iter().filter(|voter| {
            cx.replica.is_caught_up(voter.id)
                && voter.rank.is_some_and(|rank| usable.contains(rank))
        });
        let in_reach = size.min(listed(usable));
        let has_enough = working.count()
            >= if voters.len() < size {
                largest_odd(in_reach)
            } else {
                in_reach
            };

        let seated: RankSet = good.iter().filter_map(|voter| voter.rank).collect();
        let mut recruits = Vec::from_iter(next_leader.filter(|&rank| !seated.contains(rank)));
        let missing = size.saturating_sub(good.len() + recruits.len());
        recruits.extend(self.candidates(
            cx,
            &(&(usable - &seated) - &recruits.iter().copied().collect()),
            missing,
        ));
        // An even council is less safe than the odd one below it.
        if voters.len() < size
            && (voters.len() + recruits.len()).is_multiple_of(2)
            && next_leader.is_none()
        {
            recruits.pop();
        }
        let owners = Service::MOVABLE.map(|service| cx.state.council.pinned_owner(service));
        let followers = next_owners
            .into_iter()
            .chain(owners)
            .flatten()
            .filter(|&rank| usable.contains(rank) && !seated.contains(rank));
        let learners: BTreeSet<_> = recruits.iter().copied().chain(followers).collect();

        let is_spare = |member: &&Member| {
            !member.votes
                && (member.standing == Standing::Lost
                    || member.rank.is_none_or(|rank| {
                        !learners.contains(&rank) && !owners.contains(&Some(rank))
                    }))
        };
        let surplus = self.surplus(cx, &voters, size, next_leader);
        self.is_complete = has_enough && recruits.is_empty() && surplus.is_none();
        self.courting.retain(|rank, _| learners.contains(rank));
        if let Some(member) = surplus.as_ref().or(members.iter().find(is_spare)) {
            self.remove(cx, member, &voters, next_leader);
            return true;
        }
        let mut has_work = false;
        for rank in learners {
            let member = members
                .iter()
                .find(|member| member.rank == Some(rank) && member.standing != Standing::Lost);
            has_work |= self.court(
                cx,
                rank,
                member.map(|member| member.id),
                recruits.contains(&rank),
            );
        }
        has_work || !self.is_complete
    }

    /// The best `count` of `pool`: those already courted first, then the lowest ranks.
    fn candidates(&mut self, cx: &Context, pool: &RankSet, count: usize) -> Vec<Rank> {
        let courted: RankSet = self.courting.keys().copied().collect();
        let fresh = pool - &self.passed_over;
        let tiers = [&fresh & &courted, &fresh - &courted];
        let chosen: Vec<_> = tiers
            .iter()
            .flat_map(RankSet::iter)
            .filter(|&rank| self.is_allowed(cx, rank))
            .take(count)
            .collect();
        if chosen.len() < count {
            self.passed_over = RankSet::default();
        }
        chosen
    }

    /// The voter to remove, if there are too many. One that works goes only if enough others do.
    fn surplus(
        &self,
        cx: &Context,
        voters: &[Member],
        size: usize,
        next_leader: Option<Rank>,
    ) -> Option<Member> {
        let is_shrinking = size < cx.state.settings.council as usize && voters.len() % 2 == 1;
        let is_unwanted = voters
            .iter()
            .any(|voter| voter.standing == Standing::Unwanted);
        if voters.len() <= size
            || (is_shrinking
                && !is_unwanted
                && voters.len() <= cx.state.settings.council as usize
                && cx.now < self.leading_since + SHRINK_WAIT)
        {
            return None;
        }
        let keeps_up = |voter: &Member| cx.replica.is_caught_up(voter.id);
        let is_needed = |voter: &Member| {
            (
                voter.rank.is_some() && voter.rank == next_leader,
                voter.id == cx.replica.id(),
            )
        };
        let worst = *voters.iter().min_by_key(|voter| {
            (
                voter.standing,
                keeps_up(voter),
                is_needed(voter),
                std::cmp::Reverse(voter.rank),
            )
        })?;
        let others = || voters.iter().filter(|voter| voter.id != worst.id);
        let has_quorum = others().filter(|voter| keeps_up(voter)).count() > (voters.len() - 1) / 2;
        let has_enough = others()
            .filter(|voter| voter.standing == Standing::Good)
            .count()
            >= size;
        (has_quorum
            && (worst.standing == Standing::Lost || has_enough || voters.len().is_multiple_of(2)))
        .then_some(worst)
    }

    fn remove(
        &mut self,
        cx: &mut Context,
        member: &Member,
        voters: &[Member],
        next_leader: Option<Rank>,
    ) {
        let id = member.id;
        if id == cx.replica.id() {
            let able = voters
                .iter()
                .filter(|voter| voter.id != id && cx.replica.is_caught_up(voter.id));
            if let Some(successor) =
                able.max_by_key(|voter| (voter.standing, voter.rank == next_leader))
            {
                cx.replica.hand_over(successor.id);
            }
        } else if cx.propose_change(MemberChange::Remove(id), None) {
            let name = contact_of(id, cx.state, cx.book)
                .and_then(|contact| cx.state.nodes.of_peer(contact.peer));
            info!(
                "{} leaves the council",
                name.map_or("an absent member", |rank| cx.state.nodes.name(rank))
            );
            if let Some(rank) = member.rank.filter(|_| member.votes) {
                let why = match member.standing {
                    Standing::Lost => Some("is down, or has lost its log"),
                    _ => self.eligibility.against_vote(cx.state, rank),
                };
                self.notes.push(Note::new(
                    "council",
                    rank,
                    format!(
                        "it votes no more, as it {}",
                        why.unwrap_or("is one too many")
                    ),
                ));
            }
            self.vacant.remove(&id);
            self.gate.close(cx);
        }
    }

    /// Brings a node one step nearer to following the log, or to voting. Says whether it has any to go.
    fn court(
        &mut self,
        cx: &mut Context,
        rank: Rank,
        member: Option<MemberId>,
        to_vote: bool,
    ) -> bool {
        let Some((node, _)) = cx
            .state
            .nodes
            .get(rank)
            .filter(|_| to_vote || member.is_none())
        else {
            return false;
        };
        let courtship = self.courting.entry(rank).or_insert(Courtship {
            since: cx.now,
            invited: None,
        });
        if cx.now >= courtship.since + member.map_or(ANSWER_TIMEOUT, |_| CATCH_UP_TIMEOUT) {
            self.courting.remove(&rank);
            self.passed_over.insert(rank);
            return true;
        }
        let peer = node.contact.peer;
        let is_new = |id: &MemberId| {
            !cx.state.council.excludes(*id, peer) && !cx.state.council.seats().contains_key(id)
        };
        let change = match (member, cx.book.member_of(peer).filter(is_new)) {
            (Some(id), _) if cx.replica.is_caught_up(id) => Some(MemberChange::Promote(id)),
            (Some(_), _) => None,
            (None, Some(id)) => Some(MemberChange::AddLearner(id)),
            (None, None) => {
                if courtship
                    .invited
                    .is_none_or(|at| cx.now >= at + INVITE_EVERY)
                {
                    courtship.invited = Some(cx.now);
                    cx.overlay.send_direct(cx.now, node.contact, Direct::Invite);
                }
                None
            }
        };
        if change.is_some_and(|change| cx.propose_change(change, Some(peer))) {
            info!(
                "{} {}",
                node.name,
                if member.is_some() {
                    "joins the council"
                } else {
                    "begins to follow the log"
                }
            );
            self.notes.extend(
                member.map(|_| Note::new("council", rank, "it votes, as there was a seat to fill")),
            );
            self.gate.close(cx);
        }
        true
    }
}
