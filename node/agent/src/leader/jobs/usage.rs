//! Asks the nodes of a running job what it has used so far. They are asked only when a client queries the
//! job, and their answers never enter the log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use banyan_base::{NodeId, NodeSet};
use banyan_protocol::RoutedToKeeper;
use banyan_sched::{Attempt, AttemptId, Usage};

use crate::leader::context::Context;

/// A query does without the nodes that have not answered in this time.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
/// A job's nodes are asked at most once in this time, plus [`INTERVAL_PER_NODE`] for each node, however many
/// clients query the job. They are not asked in the job's first `MIN_INTERVAL`.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_PER_NODE: Duration = Duration::from_millis(1);

/// The answers of one attempt's nodes.
#[derive(Default)]
struct Poll {
    /// The latest answer of each node, which may be to an earlier request.
    answers: BTreeMap<NodeId, Usage>,
    /// The nodes that have not answered the latest request, and until when queries wait for them.
    awaited: Option<(NodeSet, Instant)>,
    ask_again_at: Option<Instant>,
}

#[derive(Default)]
pub struct UsagePolls(BTreeMap<AttemptId, Poll>);

impl UsagePolls {
    /// Asks those of the attempt's nodes that `can_answer`, unless they were asked recently. Returns whether
    /// [`Self::total`] is ready. If not, call this again after an answer or a timeout.
    pub fn refresh(
        &mut self,
        cx: &mut Context,
        attempt: &Attempt,
        can_answer: impl Fn(NodeId) -> bool,
    ) -> bool {
        if cx.stamp.uptime < attempt.began + MIN_INTERVAL || attempt.is_delegated() {
            return true;
        }
        let poll = self.0.entry(attempt.id).or_default();
        if poll.ask_again_at.is_none_or(|at| at <= cx.now) {
            let is_asked = |&node: &NodeId| !attempt.has_ended_on(node) && can_answer(node);
            let nodes = NodeSet::from_iter(attempt.remaining.keys().copied().filter(is_asked));
            poll.ask_again_at =
                Some(cx.now + MIN_INTERVAL + INTERVAL_PER_NODE * nodes.len() as u32);
            if !nodes.is_empty() {
                cx.send_to_keepers(nodes.clone(), RoutedToKeeper::Measure(attempt.id));
                poll.awaited = Some((nodes, cx.now + ANSWER_TIMEOUT));
            }
        }
        poll.awaited.is_none()
    }

    /// What the attempt has used on all nodes, or `None` if none has answered.
    pub fn total(&self, attempt: &Attempt) -> Option<Usage> {
        let poll = self
            .0
            .get(&attempt.id)
            .filter(|poll| !poll.answers.is_empty())?;
        let running = (poll.answers.iter()).filter(|&(&node, _)| !attempt.has_ended_on(node));
        let mut total = attempt.usage;
        running.for_each(|(_, &usage)| total.add(usage));
        Some(total)
    }

    /// Returns whether queries need wait no longer.
    pub fn handle_answer(&mut self, nodes: &NodeSet, id: AttemptId, usage: Usage) -> bool {
        let Some(poll) = self.0.get_mut(&id) else {
            return false;
        };
        poll.answers.extend(nodes.iter().map(|node| (node, usage)));
        let is_complete = |(awaited, _): &mut (NodeSet, Instant)| {
            *awaited -= nodes;
            awaited.is_empty()
        };
        poll.awaited.take_if(is_complete).is_some()
    }

    /// Returns whether any queries need wait no longer.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        let polls = self.0.values_mut();
        let expired = polls.filter_map(|poll| poll.awaited.take_if(|(_, until)| *until <= now));
        expired.count() > 0
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let polls = self.0.values();
        polls
            .filter_map(|poll| Some(poll.awaited.as_ref()?.1))
            .min()
    }

    /// Forgets the answers that are out of date, so that the other methods have few polls to look at.
    pub fn handle_tick(&mut self, now: Instant) {
        (self.0).retain(|_, poll| poll.ask_again_at.is_some_and(|at| now < at + MIN_INTERVAL));
    }
}
