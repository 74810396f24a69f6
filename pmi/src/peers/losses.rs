//! Telling all nodes of the ranks that a fault-tolerant job has lost.
//!
//! Each acknowledgement says whether its node has a rank that is not lost. So the node that loses the job's last rank
//! finds that out, and a job in which every rank crashes does not count as a success.

use std::collections::BTreeSet;
use std::time::Instant;

use super::{Body, Output, Outputs, send};
use crate::retry::Retry;

pub struct Losses {
    position: u32,
    node_count: u32,
    local_tasks: usize,
    /// The lost ranks of all nodes.
    known: BTreeSet<u32>,
    /// The lost ranks of this node.
    own: Vec<u32>,
    /// Set while some node has yet to acknowledge `own`.
    round: Option<Round>,
}

struct Round {
    silent: BTreeSet<u32>,
    has_survivor: bool,
    retry: Retry,
}

impl Losses {
    pub(super) fn new(position: u32, node_count: u32, local_tasks: usize) -> Self {
        Self {
            position,
            node_count,
            local_tasks,
            known: BTreeSet::new(),
            own: Vec::new(),
            round: None,
        }
    }

    /// The lowest of the ranks that are known to be lost.
    pub fn first(&self) -> Option<u32> {
        self.known.first().copied()
    }

    /// Records lost ranks that every node hears of by itself.
    pub fn learn(&mut self, mut ranks: Vec<u32>, out: &mut Outputs) {
        ranks.retain(|&rank| self.known.insert(rank));
        out.extend((!ranks.is_empty()).then_some(Output::Lost(ranks)));
    }

    /// Records the loss of a local rank, and tells the other nodes.
    pub fn announce(&mut self, now: Instant, rank: u32, out: &mut Outputs) {
        self.own.push(rank);
        self.learn(vec![rank], out);
        let others = (0..self.node_count).filter(|&node| node != self.position);
        send(others.clone(), Body::Lost(self.own.clone()), out);
        self.round = Some(Round {
            silent: others.collect(),
            has_survivor: self.has_survivor(),
            retry: Retry::new(now),
        });
        self.finish_round(out);
    }

    pub(super) fn handle_lost(&mut self, from: u32, ranks: Vec<u32>, out: &mut Outputs) {
        let (count, has_survivor) = (ranks.len(), self.has_survivor());
        send(
            [from],
            Body::LostAck {
                count,
                has_survivor,
            },
            out,
        );
        self.learn(ranks, out);
    }

    pub(super) fn handle_ack(
        &mut self,
        from: u32,
        count: usize,
        has_survivor: bool,
        out: &mut Outputs,
    ) {
        if let Some(round) = self.round.as_mut().filter(|_| count == self.own.len()) {
            round.has_survivor |= round.silent.remove(&from) && has_survivor;
            self.finish_round(out);
        }
    }

    pub(super) fn handle_ended(&mut self, node: u32, out: &mut Outputs) {
        self.handle_ack(node, self.own.len(), false, out);
    }

    pub(super) fn resend(&mut self, now: Instant) {
        self.round
            .iter_mut()
            .for_each(|round| round.retry = Retry::due(now));
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, out: &mut Outputs) {
        if let Some(round) = &mut self.round
            && round.retry.poll_due(now)
        {
            let silent = Vec::from_iter(round.silent.iter().copied());
            send(silent.clone(), Body::Lost(self.own.clone()), out);
            out.extend(
                round
                    .retry
                    .has_waited_long()
                    .then_some(Output::CheckEnded(silent)),
            );
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.round.as_ref().map(|round| round.retry.at)
    }

    fn has_survivor(&self) -> bool {
        self.own.len() < self.local_tasks
    }

    fn finish_round(&mut self, out: &mut Outputs) {
        let finished = self.round.take_if(|round| round.silent.is_empty());
        if finished.is_some_and(|round| !round.has_survivor) {
            out.push_back(Output::NoSurvivor);
        }
    }
}
