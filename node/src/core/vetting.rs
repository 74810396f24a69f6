//! A voter that has just started may run on an old copy of its disk, which only the others can tell.
//! So it hears them before it takes part in an election.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use banyan_kvs::{MemberId, Position, Replica, Testimony};

use super::Core;
use super::log::contact_of;

/// How long it waits for voters that do not answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// For this long after it has heard of a longer log, it leaves the election to that one. Its holder
/// may have acknowledged entries that no other voter knows of.
const DEFER_FOR: Duration = Duration::from_secs(3);

/// Lasts until the voter first knows a leader.
pub struct Vetting {
    deadline: Instant,
    answered: BTreeSet<MemberId>,
    /// The furthest end of another voter's log, and until when that counts.
    furthest: Option<(Position, Instant)>,
    has_asked: bool,
}

impl Vetting {
    pub fn new(now: Instant) -> Self {
        Self {
            deadline: now + ANSWER_WITHIN,
            answered: BTreeSet::new(),
            furthest: None,
            has_asked: false,
        }
    }

    fn election_floor(&self, now: Instant, replica: &Replica) -> Option<Position> {
        let is_awaited =
            |voter: &MemberId| *voter != replica.id() && !self.answered.contains(voter);
        if now < self.deadline && replica.membership().voters.iter().any(is_awaited) {
            return Some(Position::MAX);
        }
        let furthest = self.furthest.filter(|&(_, until)| now < until);
        furthest.map(|(end, _)| end)
    }
}

impl Core {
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

    pub(super) fn settle_vetting(&mut self, now: Instant) {
        if self.log.as_ref().is_none_or(|log| log.vetting.is_none()) {
            return;
        }
        let is_leaving = self.expects_to_be_replaced();
        let Some(log) = &mut self.log else { return };
        log.vetting.take_if(|_| log.replica.leader().is_some());
        let Some(vetting) = &mut log.vetting else {
            return log.replica.set_election_floor(None);
        };
        let floor = match is_leaving {
            true => Some(Position::MAX),
            false => vetting.election_floor(now, &log.replica),
        };
        log.replica.set_election_floor(floor);
        if !std::mem::replace(&mut vetting.has_asked, true) {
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
        for holder in self.known_holders() {
            if witnesses.iter().all(|known| known.peer != holder.peer) {
                witnesses.push(holder);
            }
        }
        for witness in witnesses {
            self.announce_to(now, witness);
        }
    }
}
