//! Checks after a restart that this replica's log is not *stale*: restored from an old copy of its disk. Only
//! other replicas can tell, from their log summaries. A summary says where a log ends, and which entries each
//! member is known to have acknowledged.
//!
//! A voter waits for the others' log summaries before it takes part in an election. A sole voter asks a few
//! other nodes instead whether they know of other voters, which would mean that the council has since moved
//! to other nodes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use banyan_overlay::{Contact, PeerId};
use banyan_raft::{LogPosition, LogSummary, MemberId, Replica};
use banyan_state::State;

/// How long a restarted voter waits for the nodes that do not answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// For this long after hearing of a longer log, a voter helps to elect no candidate with a shorter log. The
/// owner of the longer log may have acknowledged entries that no other voter knows of.
const DEFER_FOR: Duration = Duration::from_secs(3);
/// How many nodes a sole voter asks. It picks the lowest node ids, from which the council is filled.
const NODES_ASKED: usize = 4;

/// The answers collected so far. The check lasts from the agent's start until the replica first knows a
/// leader.
pub struct StaleLogCheck {
    deadline: Instant,
    answered: BTreeSet<MemberId>,
    /// The nodes that know of no voter but this one.
    confirmed_by: BTreeSet<PeerId>,
    /// The end of the longest log that another voter has reported, and until when to defer to that log.
    longest_log: Option<(LogPosition, Instant)>,
    pub has_asked: bool,
}

impl StaleLogCheck {
    pub fn new(now: Instant) -> Self {
        Self {
            deadline: now + ANSWER_TIMEOUT,
            answered: BTreeSet::new(),
            confirmed_by: BTreeSet::new(),
            longest_log: None,
            has_asked: false,
        }
    }

    /// Extends the deadline by a pause in which the agent could hear nothing, such as a long log replay.
    pub fn handle_pause(&mut self, pause: Duration) {
        self.deadline += pause;
    }

    /// Takes the `voters` other than this agent that the node `from` remembers. Returns those to ask for a
    /// log summary, which shows whether this log is old. `nodes` is from [`nodes_to_ask`].
    pub fn handle_known_voters(
        &mut self,
        from: PeerId,
        mut voters: Vec<Contact>,
        nodes: &[Contact],
    ) -> Vec<Contact> {
        let is_asked = |peer| nodes.iter().any(|node| node.peer == peer);
        if !is_asked(from) {
            return Vec::new();
        }
        if voters.is_empty() {
            self.confirmed_by.insert(from);
        }
        // Skip the nodes that are asked anyway. Each of their answers lists voters again, so asking them here
        // would loop for ever.
        voters.retain(|voter| !is_asked(voter.peer));
        voters
    }

    /// `member` has answered this agent. An agent of an older release sends no summary.
    pub fn handle_answer(
        &mut self,
        now: Instant,
        replica: &Replica,
        member: MemberId,
        log_summary: Option<&LogSummary>,
    ) {
        self.answered.insert(member);
        if let Some(end) = log_summary.map(|summary| summary.last_position)
            && replica.membership().voters.contains(&member)
            && self.longest_log.is_none_or(|(longest, _)| end > longest)
        {
            self.longest_log = Some((end, now + DEFER_FOR));
        }
    }

    /// The position that a candidate's log must reach to get this voter's vote. This voter's own log must
    /// reach it too, if the voter is to stand. While answers are awaited it is `LogPosition::MAX`, which
    /// rules out every candidate.
    pub fn min_electable(
        &self,
        now: Instant,
        replica: &Replica,
        nodes: &[Contact],
    ) -> Option<LogPosition> {
        let is_awaited =
            |voter: &MemberId| *voter != replica.id() && !self.answered.contains(voter);
        let awaits_voter = replica.membership().voters.iter().any(is_awaited);
        let has_confirmed = |node: &Contact| self.confirmed_by.contains(&node.peer);
        if now < self.deadline && (awaits_voter || !nodes.iter().all(has_confirmed)) {
            return Some(LogPosition::MAX);
        }
        let longest = self.longest_log.filter(|&(_, until)| now < until);
        longest.map(|(end, _)| end)
    }
}

/// The nodes that a sole voter asks. Empty unless this agent is the only voter in its log.
pub fn nodes_to_ask(replica: &Replica, state: &State, own: PeerId) -> Vec<Contact> {
    let is_sole_voter = replica.membership().voters.iter().eq([&replica.id()]);
    let nodes = state.nodes().member_list().iter();
    let contacts = nodes.map(|(_, node)| node.contact);
    let others = contacts.filter(move |node| node.peer != own);
    let count = if is_sole_voter { NODES_ASKED } else { 0 };
    others.take(count).collect()
}
