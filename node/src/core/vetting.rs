//! A voter that has just started may run on an old copy of its disk, which only the others can tell.
//! So it hears them before it takes part in an election. A sole voter asks a few other nodes instead
//! whether the council has moved.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use banyan_kvs::{MemberId, Position, Testimony};
use banyan_overlay::{Contact, PeerId};

use super::Core;
use super::log::{LogCopy, contact_of};

/// How long it waits for voters that do not answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// For this long after it has heard of a longer log, it leaves the election to that one. Its holder
/// may have acknowledged entries that no other voter knows of.
const DEFER_FOR: Duration = Duration::from_secs(3);
/// How many nodes a sole voter asks. They have the lowest ranks, from which the council is filled.
const NODES_ASKED: usize = 4;

/// Lasts until the voter first knows a leader.
pub struct Vetting {
    deadline: Instant,
    answered: BTreeSet<MemberId>,
    /// The nodes that know of no voter but this one.
    confirmed_by: BTreeSet<PeerId>,
    /// The furthest end of another voter's log, and until when that counts.
    furthest: Option<(Position, Instant)>,
    has_asked: bool,
}

impl Vetting {
    pub fn new(now: Instant) -> Self {
        Self {
            deadline: now + ANSWER_WITHIN,
            answered: BTreeSet::new(),
            confirmed_by: BTreeSet::new(),
            furthest: None,
            has_asked: false,
        }
    }

    /// The agent has heard nothing meanwhile, as when it was replaying a long log.
    pub fn handle_pause(&mut self, pause: Duration) {
        self.deadline += pause;
    }

    fn election_floor(&self, now: Instant, log: &LogCopy, own: PeerId) -> Option<Position> {
        let is_awaited =
            |voter: &MemberId| *voter != log.replica.id() && !self.answered.contains(voter);
        let awaits_voter = log.replica.membership().voters.iter().any(is_awaited);
        let awaits_node =
            nodes_to_ask(log, own).any(|node| !self.confirmed_by.contains(&node.peer));
        if now < self.deadline && (awaits_voter || awaits_node) {
            return Some(Position::MAX);
        }
        let furthest = self.furthest.filter(|&(_, until)| now < until);
        furthest.map(|(end, _)| end)
    }
}

/// There are none unless this agent is the sole voter of its log.
fn nodes_to_ask(log: &LogCopy, own: PeerId) -> impl Iterator<Item = Contact> {
    let is_sole_voter = log
        .replica
        .membership()
        .voters
        .iter()
        .eq([&log.replica.id()]);
    let nodes = log.state.nodes.roster().iter();
    let contacts = nodes.map(|(_, node)| node.contact);
    let others = contacts.filter(move |node| node.peer != own);
    others.take(if is_sole_voter { NODES_ASKED } else { 0 })
}

impl Core {
    /// The node `from` remembers these voters. Any other than this agent can tell if its log is old.
    pub(super) fn handle_known_voters(
        &mut self,
        now: Instant,
        from: PeerId,
        mut voters: Vec<Contact>,
    ) {
        let own = self.overlay.contact().peer;
        let Some(log) = &mut self.log else { return };
        let was_asked = nodes_to_ask(log, own).any(|node| node.peer == from);
        let Some(vetting) = log.vetting.as_mut().filter(|_| was_asked) else {
            return;
        };
        voters.retain(|voter| voter.peer != own);
        if voters.is_empty() {
            vetting.confirmed_by.insert(from);
        }
        // Those that it has asked answer with voters again, and must not be asked for ever.
        let is_new = |voter: &Contact| nodes_to_ask(log, own).all(|node| node.peer != voter.peer);
        for voter in Vec::from_iter(voters.into_iter().filter(is_new)) {
            self.announce_to(now, voter);
        }
    }

    /// `member` has answered this agent. One of an older release gives no testimony.
    pub(super) fn handle_witness(
        &mut self,
        now: Instant,
        member: MemberId,
        testimony: Option<&Testimony>,
    ) {
        let Some(log) = &mut self.log else { return };
        if let Some(testimony) = testimony {
            log.replica.handle_testimony(testimony);
        }
        let Some(vetting) = &mut log.vetting else {
            return;
        };
        vetting.answered.insert(member);
        if let Some(&Testimony { end, .. }) = testimony
            && log.replica.membership().voters.contains(&member)
            && vetting.furthest.is_none_or(|(furthest, _)| end > furthest)
        {
            vetting.furthest = Some((end, now + DEFER_FOR));
        }
    }

    /// To be called before each step of the log, as a sole voter elects itself in one of them.
    pub(super) fn set_election_floor(&mut self, now: Instant) {
        if self.log.as_ref().is_none_or(|log| log.vetting.is_none()) {
            return;
        }
        let (is_leaving, own) = (self.expects_to_be_replaced(), self.overlay.contact().peer);
        let Some(log) = &mut self.log else { return };
        log.vetting.take_if(|_| log.replica.leader().is_some());
        let floor = log.vetting.as_ref().and_then(|vetting| match is_leaving {
            true => Some(Position::MAX),
            false => vetting.election_floor(now, log, own),
        });
        log.replica.set_election_floor(floor);
    }

    /// Asks at once after a start, when the log has been replayed.
    pub(super) fn begin_vetting(&mut self, now: Instant) {
        let vetting = self.log.as_mut().and_then(|log| log.vetting.as_mut());
        if vetting.is_some_and(|vetting| !std::mem::replace(&mut vetting.has_asked, true)) {
            self.ask_witnesses(now);
        }
    }

    /// Each answers with its testimony.
    pub(super) fn ask_witnesses(&mut self, now: Instant) {
        let Some(log) = self.log.as_ref().filter(|log| log.vetting.is_some()) else {
            return;
        };
        let voters = log.replica.membership().voters.iter();
        let mut witnesses =
            Vec::from_iter(voters.filter_map(|&voter| contact_of(voter, &log.state, &self.book)));
        let nodes = nodes_to_ask(log, self.overlay.contact().peer);
        for holder in self.known_holders().into_iter().chain(nodes) {
            if witnesses.iter().all(|known| known.peer != holder.peer) {
                witnesses.push(holder);
            }
        }
        for witness in witnesses {
            self.announce_to(now, witness);
        }
    }
}
